//! What `waltee topoff` was asked to do.

use crate::upstream::Conninfo;
use crate::wal::{Lsn, Xid};

pub struct TopoffOptions {
    pub into: Conninfo,
    /// The database's name at the source.
    pub database: String,
    pub skip: Vec<Xid>,
    pub from: Option<Lsn>,
    pub to: Option<Lsn>,
    pub ddl_done: Vec<Lsn>,
    pub dry_run: bool,
}
