//! The cluster's roles and databases, for logins.

use crate::change::Database;
use crate::datum::Name;
use crate::wal::{Oid, Timestamp};

/// The committed roles and databases as of the last decoded record.
#[derive(Clone, Default)]
pub struct Directory {
    pub roles: Vec<Role>,
    pub databases: Vec<DatabaseAccess>,
}

/// A row of `pg_authid`. It has no `Debug`, so that the verifier cannot reach a log.
#[derive(Clone)]
pub struct Role {
    pub oid: Oid,
    pub name: Name,
    pub superuser: bool,
    pub login: bool,
    pub replication: bool,
    /// `rolpassword`: a SCRAM verifier or an MD5 hash.
    pub password: Option<Vec<u8>>,
    pub valid_until: Option<Timestamp>,
    /// The roles whose privileges it has through one membership.
    pub inherits: Vec<Oid>,
}

/// A database, and who may connect to it.
#[derive(Clone)]
pub struct DatabaseAccess {
    pub database: Database,
    /// `datallowconn`, and not left invalid by an interrupted `DROP DATABASE`.
    pub open: bool,
    /// The roles that were granted CONNECT. [`Oid::INVALID`] stands for PUBLIC.
    pub connect: Vec<Oid>,
}
