//! The columns that waltee uses of the cluster's shared catalogs, in every major's layout.

use super::columns::{BYTE, CatalogRow, Columns, INT4, INT8, VARLENA};
use crate::datum::{Encoding, Stored};
use crate::wal::{Major, Oid, Timestamp};

pub struct Database<'a> {
    pub oid: Oid,
    pub name: &'a [u8],
    pub owner: Oid,
    pub encoding: Encoding,
    pub bytewise_collation: bool,
    pub allows_connections: bool,
    /// A `DROP DATABASE` has begun, so its files may be gone.
    pub invalid: bool,
    pub tablespace: Oid,
    pub acl: Option<Stored<'a>>,
}

impl<'a> CatalogRow<'a> for Database<'a> {
    fn read(c: &mut Columns<'a>) -> Option<Self> {
        const INVALID_LIMIT: i32 = -2;
        let major = c.major;
        let (oid, name, owner, encoding) = (c.oid()?, c.name()?, c.oid()?, c.int4()?);
        let (provider, mut collation) = match major {
            Major::V14 => (b'c', (c.name(), c.name()?).0),
            _ => (c.char()?, None),
        };
        let (_template, allows_connections) = (c.bool()?, c.bool()?);
        c.skip(BYTE, usize::from(major >= Major::V17))?;
        let connection_limit = c.int4()?;
        c.skip(INT4, if major == Major::V14 { 3 } else { 2 })?;
        let tablespace = c.oid()?;
        if major >= Major::V15 {
            collation = c.plain(VARLENA);
            c.skip(VARLENA, if major == Major::V15 { 3 } else { 4 })?;
        }
        Some(Self {
            oid,
            name,
            owner,
            encoding: Encoding(encoding.try_into().ok()?),
            bytewise_collation: matches!(
                (provider, collation),
                (b'b', _) | (b'c', Some(b"C" | b"POSIX"))
            ),
            allows_connections,
            invalid: connection_limit == INVALID_LIMIT,
            tablespace,
            acl: c.nullable(c.acl_layout())?,
        })
    }
}

pub struct Role<'a> {
    pub oid: Oid,
    pub name: &'a [u8],
    pub superuser: bool,
    pub inherits: bool,
    pub login: bool,
    pub replication: bool,
    pub password: Option<Stored<'a>>,
    pub valid_until: Option<Timestamp>,
}

impl<'a> CatalogRow<'a> for Role<'a> {
    fn read(c: &mut Columns<'a>) -> Option<Self> {
        let (oid, name, superuser, inherits) = (c.oid()?, c.name()?, c.bool()?, c.bool()?);
        c.skip(BYTE, 2)?;
        let (login, replication, _bypass, _limit) = (c.bool()?, c.bool()?, c.bool()?, c.int4()?);
        let password = c.nullable(VARLENA)?;
        let valid_until = match c.nullable(INT8)? {
            Some(stored) => Some(i64::from_le_bytes(
                (*stored.unpack().ok()?).try_into().ok()?,
            )),
            None => None,
        };
        Some(Self {
            oid,
            name,
            superuser,
            inherits,
            login,
            replication,
            password,
            valid_until: valid_until.map(Timestamp),
        })
    }
}

pub struct Membership {
    /// From 16 on a role can be granted to a member more than once, and each grant has an OID.
    pub grant: Oid,
    pub role: Oid,
    pub member: Oid,
    /// Before 16 the member's `rolinherit` decides.
    pub inherits: Option<bool>,
}

impl CatalogRow<'_> for Membership {
    fn read(c: &mut Columns) -> Option<Self> {
        let own = if c.major >= Major::V16 {
            Some(c.oid()?)
        } else {
            None
        };
        let (role, member, _grantor, _admin) = (c.oid()?, c.oid()?, c.oid()?, c.bool()?);
        Some(Self {
            grant: own.unwrap_or(role),
            role,
            member,
            inherits: c.bool(),
        })
    }
}

pub struct Origin<'a> {
    pub id: Oid,
    pub name: Stored<'a>,
}

impl<'a> CatalogRow<'a> for Origin<'a> {
    fn read(c: &mut Columns<'a>) -> Option<Self> {
        let (id, name) = (c.oid()?, c.nullable(VARLENA)??);
        Some(Self { id, name })
    }
}

/// A row of any catalog's TOAST table.
pub struct Chunk<'a> {
    pub value: Oid,
    pub number: Oid,
    pub bytes: &'a [u8],
}

impl<'a> CatalogRow<'a> for Chunk<'a> {
    fn read(c: &mut Columns<'a>) -> Option<Self> {
        let (value, number, bytes) = (c.oid()?, c.oid()?, c.plain(VARLENA)?);
        Some(Self {
            value,
            number,
            bytes,
        })
    }
}
