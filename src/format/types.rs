//! The built-in types that formats treat in their own ways.

use crate::wal::Oid;

pub const BOOL: Oid = Oid(16);
pub const BYTEA: Oid = Oid(17);
pub const NAME: Oid = Oid(19);
pub const INT8: Oid = Oid(20);
pub const INT2: Oid = Oid(21);
pub const INT4: Oid = Oid(23);
pub const TEXT: Oid = Oid(25);
pub const OID: Oid = Oid(26);
pub const FLOAT4: Oid = Oid(700);
pub const FLOAT8: Oid = Oid(701);
pub const BPCHAR: Oid = Oid(1042);
pub const VARCHAR: Oid = Oid(1043);
pub const DATE: Oid = Oid(1082);
pub const TIME: Oid = Oid(1083);
pub const TIMESTAMP: Oid = Oid(1114);
pub const TIMESTAMPTZ: Oid = Oid(1184);
pub const BIT: Oid = Oid(1560);
pub const VARBIT: Oid = Oid(1562);
pub const NUMERIC: Oid = Oid(1700);
pub const UUID: Oid = Oid(2950);

pub fn is_number(oid: Oid) -> bool {
    matches!(oid, INT2 | INT4 | INT8 | OID | FLOAT4 | FLOAT8 | NUMERIC)
}
