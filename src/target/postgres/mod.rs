//! A PostgreSQL database as a target.

use std::convert::Infallible;

use super::{Halt, Worker};
use crate::upstream::Conninfo;

#[derive(Clone, Debug)]
pub struct PostgresConfig {
    pub conninfo: Conninfo,
    pub mode: Mode,
    /// The column that holds the source's name, and leads each key.
    pub source_column: Option<String>,
    /// The most connections on which one source applies changes, or copies.
    pub workers: usize,
    /// Whether the rows that a source has at the start are copied.
    pub copy: bool,
    pub follow_drops: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Keep a copy of each table.
    Mirror,
    /// Append each change to the table of this schema and name.
    History((String, String)),
}

impl Mode {
    pub fn is_mirror(&self) -> bool {
        *self == Self::Mirror
    }
}

pub(super) async fn run(_: &Worker, _: &PostgresConfig) -> Result<Infallible, Halt> {
    Err(Halt::stop(
        "this waltee cannot write to PostgreSQL",
        "remove the target",
    ))
}

pub(super) async fn recopy(_: &Worker, _: &PostgresConfig, _: Option<&str>) -> Result<(), Halt> {
    Err(Halt::stop(
        "this waltee cannot write to PostgreSQL",
        "remove the target",
    ))
}
