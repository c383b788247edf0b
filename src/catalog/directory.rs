//! The cluster's roles and databases, for logins, and its tables, for the settings that name them.

use super::Catalog;
use super::rows::*;
use super::view::View;
use crate::change::Database;
use crate::datum::{Name, TypeLayout, array_elements};
use crate::names::{Inventory, InventoryTable, utf8};
use crate::wal::{Oid, Timestamp, Xid, feature};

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
            roles: view.all().map(|row| view.role(row)).collect(),
            databases: view.all().map(|row| view.access(row)).collect(),
        }
    }

    /// Returns the committed tables of each database, with those that are not logged.
    pub fn inventories(&self) -> Vec<Inventory> {
        let databases = self.view(Oid::INVALID, Xid::INVALID).all::<PgDatabase>();
        let inventory = |it: Database| self.view(it.oid, Xid::INVALID).inventory(&it);
        databases.map(|row| inventory(row.describe())).collect()
    }
}

/// A value that cannot be read grants nothing.
impl<'a> View<'a> {
    fn inventory(self, database: &Database) -> Inventory {
        let text = |name: &[u8]| utf8(name, database.encoding);
        let is_table = |class: &PgClass| {
            [RELKIND_RELATION, RELKIND_PARTITIONED_TABLE, RELKIND_MATVIEW].contains(&class.relkind)
                && class.relpersistence != RELPERSISTENCE_TEMP
                && class.oid >= Oid::FIRST_UNPINNED
        };
        let table = |class: PgClass| {
            let columns = self.attributes(class.oid).filter(|it| !it.attisdropped);
            let table = InventoryTable {
                name: (
                    text(self.schema_name(class.relnamespace)?),
                    text(class.relname),
                ),
                parent: self.partitioned_parent(&class),
                columns: columns.map(|it| text(it.attname)).collect(),
            };
            Some((class.oid, table))
        };
        Inventory {
            oid: database.oid,
            name: text(&database.name),
            tables: self.all().filter(is_table).filter_map(table).collect(),
        }
    }

    fn role(self, row: PgAuthid<'a>) -> Role {
        let inherits = |grant: &PgAuthMembers| match self.major().has(feature::INHERIT_OPTION) {
            true => grant.inherit_option,
            false => row.rolinherit,
        };
        let password = row.rolpassword.and_then(|stored| self.detoast(stored));
        Role {
            oid: row.oid,
            name: row.rolname.into(),
            superuser: row.rolsuper,
            login: row.rolcanlogin,
            replication: row.rolreplication,
            password: password.map(Into::into),
            valid_until: row.rolvaliduntil,
            inherits: self
                .under(row.oid)
                .filter(inherits)
                .map(|it| it.roleid)
                .collect(),
        }
    }

    fn access(self, row: PgDatabase<'a>) -> DatabaseAccess {
        const ACL_ID_PUBLIC: Oid = Oid::INVALID;
        const ROLE_PG_DATABASE_OWNER: Oid = Oid(6171);
        const ACL_CONNECT: u32 = 1 << 11;
        // An `AclItem` is `ai_grantee`, `ai_grantor` and `ai_privs`, whose low half has the rights.
        let grantee = |item: &[u8]| match item.as_chunks().0.first_chunk()?.map(u32::from_le_bytes)
        {
            [_, _, ai_privs] if ai_privs & ACL_CONNECT == 0 => None,
            [ai_grantee, ..] if Oid(ai_grantee) == ROLE_PG_DATABASE_OWNER => Some(row.datdba),
            [ai_grantee, ..] => Some(Oid(ai_grantee)),
        };
        let aclitem = match self.major().has(feature::WIDE_ACL_MODE) {
            true => TypeLayout::new(size_of::<(Oid, Oid, u64)>() as i16, b'd'),
            false => TypeLayout::new(size_of::<(Oid, Oid, u32)>() as i16, b'i'),
        };
        let granted = |acl| {
            let acl = self.detoast(acl)?;
            let items = array_elements(&acl, aclitem).ok()?;
            Some(items.into_iter().flatten().filter_map(grantee).collect())
        };
        let connect = row.datacl.map_or(Some(vec![ACL_ID_PUBLIC]), granted);
        DatabaseAccess {
            database: row.describe(),
            open: row.datallowconn && !row.is_invalid(),
            connect: connect.unwrap_or_default(),
        }
    }
}
