//! Whole values: `toast = "fill"` and `large_objects`.

mod large_objects;
mod random;
mod toast;

use serde_json::Value;

use crate::support::*;

/// `long(n)` is a new text of 96 n bytes, which packs to about a third.
const LONG: &str = "CREATE FUNCTION long(n int) RETURNS text LANGUAGE sql VOLATILE
    AS $$ SELECT string_agg(repeat(md5(random()::text), 3), '') FROM generate_series(1, n) $$;";

/// The digest of each large object, at a source or at a restore of one.
const OBJECTS: &str =
    "SELECT oid, md5(lo_get(oid)), lomowner::regrole FROM pg_largeobject_metadata ORDER BY 1";

fn json() -> Format {
    Format::new("waltee")
}

fn parse(lines: &str) -> Vec<Value> {
    let lines = lines
        .lines()
        .map(|it| serde_json::from_str::<Value>(it).unwrap());
    lines.filter(|it| it.get("position").is_some()).collect()
}

/// The changes in the slot `reader`, up to the primary's present position.
fn changes(waltee: &Waltee, primary: &Cluster) -> Vec<Value> {
    let units = json().read(waltee, "reader", Lsn(0)).until(primary.flush());
    let lines = units.iter().flat_map(|it| &it.messages).map(Message::text);
    parse(&Vec::from_iter(lines).join("\n"))
}

/// Checks that a mirror has just the large objects of one source.
#[track_caller]
fn assert_mirrored(primary: &Cluster, central: &Cluster, source: &str) {
    let expected = "SELECT oid, md5(lo_get(oid)) FROM pg_largeobject_metadata ORDER BY 1";
    let found = format!(
        "SELECT oid, md5(waltee.lo_get(source, oid)) FROM waltee.large_objects WHERE source = '{source}' ORDER BY 1"
    );
    assert_eq!(central.sql(&found).text(), primary.sql(expected).text());
}
