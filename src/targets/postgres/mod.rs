//! A PostgreSQL database as a target.
//!
//! `apply` reads the feed into a sink, which is a `history` or a `mirror`, and hands what that
//! makes of it to the `pipeline`. There it commits together with the position, in the `ledger`.

mod apply;
mod batch;
mod copy;
mod history;
mod layout;
mod ledger;
mod mirror;
mod pipeline;
mod scope;
mod types;

pub(super) use self::apply::run;
use self::ledger::Ledger;
use super::{Halt, Worker};
use crate::apply::Session;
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

/// Has one table of the worker's source copied again, or all of them.
pub(super) async fn recopy(
    worker: &Worker,
    config: &PostgresConfig,
    table: Option<&str>,
) -> Result<(), Halt> {
    if worker.source.standby.is_none() {
        let remedy = "set standby for the source, and restart waltee";
        return Err(Halt::stop(
            "a copy is read from the source's standby",
            remedy,
        ));
    }
    let (session, ledger) = (Session::open(&config.conninfo).await?, Ledger::of(worker));
    ledger::install(&session).await?;
    match table {
        Some(table) => ledger.order_copy(&session, table).await,
        None => ledger.start_over(&session, worker, config).await,
    }
}
