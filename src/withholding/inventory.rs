//! A database's tables as a server lists them, where the decoder's catalog is not the one that counts.

use anyhow::{Context, Result};

use crate::names::{Inventory, InventoryTable};
use crate::wal::Oid;

/// It gives one value: JSON in UTF-8, and in hex, which no client's encoding can change.
pub const INVENTORY_QUERY: &str = "SELECT pg_catalog.encode(pg_catalog.convert_to(pg_catalog.json_build_array(
        d.oid::int8, d.datname, ARRAY(
            SELECT pg_catalog.json_build_array(c.oid::int8, n.nspname, c.relname,
                (SELECT i.inhparent::int8 FROM pg_catalog.pg_inherits i WHERE i.inhrelid = c.oid AND c.relispartition),
                ARRAY(SELECT a.attname FROM pg_catalog.pg_attribute a
                    WHERE a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped ORDER BY a.attnum))
            FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
            WHERE c.relkind IN ('r', 'p', 'm') AND c.relpersistence <> 't' AND c.oid >= 16384)
    )::text, 'UTF8'), 'hex') FROM pg_catalog.pg_database d WHERE d.datname = pg_catalog.current_database()";

/// A table's OID, schema, name, parent and columns.
type ListedTable = (u32, String, String, Option<u32>, Vec<String>);

/// Reads the answer to [`INVENTORY_QUERY`].
pub fn parse_inventory(hex: &str) -> Result<Inventory> {
    let malformed = "the server's list of tables is malformed";
    let byte = |digits| u8::from_str_radix(str::from_utf8(digits).ok()?, 16).ok();
    let json: Option<Vec<u8>> = hex.as_bytes().chunks(2).map(byte).collect();
    let (oid, name, tables): (u32, String, Vec<ListedTable>) =
        serde_json::from_slice(&json.context(malformed)?).context(malformed)?;
    let table = |(oid, schema, name, parent, columns): ListedTable| {
        let table = InventoryTable {
            name: (schema, name),
            parent: parent.map(Oid),
            columns,
        };
        (Oid(oid), table)
    };
    Ok(Inventory {
        oid: Oid(oid),
        name,
        tables: tables.into_iter().map(table).collect(),
    })
}
