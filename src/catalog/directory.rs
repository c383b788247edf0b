//! The cluster's roles and databases, for logins.

use super::kind::Kind;
use super::view::describe_database;
use super::{Catalog, View, shared_rows};
use crate::change::Database;
use crate::datum::{Layout, Name, array_elements};
use crate::wal::{Major, Oid, Timestamp, Xid};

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

impl Catalog {
    pub fn directory(&self) -> Directory {
        let view = self.view(Oid::INVALID, Xid::INVALID);
        Directory {
            roles: view.all(Kind::Role).map(|row| view.role(row)).collect(),
            databases: view
                .all(Kind::Database)
                .map(|row| view.access(row))
                .collect(),
        }
    }
}

/// What cannot be read grants nothing.
impl<'a> View<'a> {
    fn role(self, row: shared_rows::Role<'a>) -> Role {
        let memberships = self.under::<shared_rows::Membership>(Kind::Membership, row.oid);
        let inherited = memberships.filter(|it| it.inherits.unwrap_or(row.inherits));
        Role {
            oid: row.oid,
            name: row.name.into(),
            superuser: row.superuser,
            login: row.login,
            replication: row.replication,
            password: row
                .password
                .and_then(|stored| self.unpack(stored))
                .map(Into::into),
            valid_until: row.valid_until,
            inherits: inherited.map(|it| it.role).collect(),
        }
    }

    fn access(self, row: shared_rows::Database<'a>) -> DatabaseAccess {
        const PUBLIC: Oid = Oid::INVALID;
        const PG_DATABASE_OWNER: Oid = Oid(6171);
        const CONNECT: u32 = 1 << 11;
        let grantee = |item: &[u8]| match item.as_chunks().0.first_chunk()?.map(u32::from_le_bytes)
        {
            [_, _, privileges] if privileges & CONNECT == 0 => None,
            [grantee, ..] if Oid(grantee) == PG_DATABASE_OWNER => Some(row.owner),
            [grantee, ..] => Some(Oid(grantee)),
        };
        let item = match self.major() {
            Major::V14 | Major::V15 => Layout::new(12, b'i'),
            _ => Layout::new(16, b'd'),
        };
        let granted = |acl| {
            let acl = self.unpack(acl)?;
            Some(
                array_elements(&acl, item)
                    .ok()?
                    .into_iter()
                    .flatten()
                    .filter_map(grantee)
                    .collect(),
            )
        };
        DatabaseAccess {
            database: describe_database(&row),
            open: row.allows_connections && !row.invalid,
            connect: row
                .acl
                .map_or(Some(vec![PUBLIC]), granted)
                .unwrap_or_default(),
        }
    }
}
