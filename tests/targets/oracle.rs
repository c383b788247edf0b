//! Comparing a county's tables with the target's by plain SQL, and running `waltee target verify`.

use serde_json::Value;

use super::*;

/// Each logged table and materialized view, with the partitioned ones above them.
const TABLES: &str = "SELECT oid::regclass::text FROM pg_class c WHERE relkind IN ('r', 'p', 'm') \
    AND oid >= 16384 AND relpersistence = 'p' AND relispopulated AND relnamespace::regnamespace::text <> 'repack' \
    AND (relkind <> 'p' OR EXISTS (SELECT FROM pg_partition_tree(c.oid) WHERE isleaf)) ORDER BY 1";

/// The first column of each row.
pub fn values(client: &mut Client, sql: &str) -> Vec<String> {
    client.sql(sql).text().lines().map(String::from).collect()
}

pub fn tables(source: &mut Client) -> Vec<String> {
    values(source, TABLES)
}

/// The quoted name of each column that has values, its type, and whether that is a composite.
fn stored_columns(client: &mut Client, table: &str) -> Vec<(String, String, bool)> {
    let sql = format!(
        "SELECT quote_ident(attname), format_type(atttypid, -1), typtype = 'c' \
        FROM pg_attribute JOIN pg_type t ON t.oid = atttypid WHERE attrelid = to_regclass($${table}$$) \
        AND attnum > 0 AND NOT attisdropped AND attgenerated <> 'v' ORDER BY attnum"
    );
    let column = |line: &String| {
        let parts: Vec<_> = line.split('|').collect();
        (parts[0].into(), parts[1].into(), parts[2] == "t")
    };
    values(client, &sql).iter().map(column).collect()
}

/// Returns some of the rows that only one side has. The target's values are read back at the
/// source, under the source's types without their limits, so that a wider column is no difference.
pub fn table_difference(
    source: &mut Client,
    target: &mut Client,
    table: &str,
    rows: &str,
) -> Option<String> {
    let held = stored_columns(target, table);
    let (mut sent, mut read, mut own) = (Vec::new(), Vec::new(), Vec::new());
    for (n, (name, kind, is_composite)) in stored_columns(source, table).iter().enumerate() {
        let by_fields = *is_composite && held.iter().any(|it| it.0 == *name && it.2);
        sent.push(format!(
            "to_jsonb({name}{})",
            if by_fields { "" } else { "::text" }
        ));
        read.push(match by_fields {
            true => format!("CASE WHEN r -> {n} <> 'null' THEN jsonb_populate_record(NULL::{kind}, r -> {n}) END::text"),
            false => format!("(r ->> {n})::{kind}::text"),
        });
        own.push(format!("{name}::text"));
    }
    let [sent, read, own] = [sent, read, own].map(|it| it.join(", "));
    let sql = format!("SELECT coalesce(jsonb_agg(ARRAY[{sent}]), '[]') FROM {table} WHERE {rows}");
    let compared = target.try_sql(&sql).and_then(|found| {
        source.try_sql(&format!(
            "WITH theirs AS (SELECT ARRAY[{read}] AS v FROM jsonb_array_elements($rows${}$rows$) r), \
            ours AS (SELECT ARRAY[{own}] AS v FROM {table}) \
            (SELECT 'missing', ARRAY(SELECT left(unnest(v), 40)) FROM (TABLE ours EXCEPT ALL TABLE theirs) t ORDER BY 2 LIMIT 3) UNION ALL \
            (SELECT 'extra', ARRAY(SELECT left(unnest(v), 40)) FROM (TABLE theirs EXCEPT ALL TABLE ours) t ORDER BY 2 LIMIT 3)",
            found.text()
        ))
    });
    let text = compared.map_or_else(|error| error.to_string(), |it| it.text());
    (!text.is_empty()).then(|| format!("{table} ({own}) where {rows}:\n{text}"))
}

/// Runs `waltee target verify cir --json` with more words. Returns its exit code and its lines.
pub fn verify(hub: &Hub, words: &str) -> (i32, Vec<Value>) {
    let output = hub
        .target(format!("verify cir --json {words}").trim_end())
        .output()
        .unwrap();
    let lines = serde_json::Deserializer::from_slice(&output.stdout).into_iter();
    (
        output.status.code().unwrap(),
        lines.map(Result::unwrap).collect(),
    )
}

/// Waits for the target `cir`, and checks that it has each county's tables. `verify` must agree.
#[track_caller]
pub fn assert_equal(hub: &Hub) {
    hub.settle("cir");
    hub.counties
        .iter()
        .for_each(|county| assert_county(hub, county));
    let (code, lines) = verify(hub, "");
    assert_eq!(code, 0, "{lines:#?}");
}

/// Checks that the target has one county's tables, as they are now.
#[track_caller]
pub fn assert_county(hub: &Hub, county: &County) {
    let (mut source, mut target) = (county.primary.connect(), hub.central.connect());
    let rows = match hub.sections.contains(BY_COUNTY) {
        true => format!("county = '{}'", county.name),
        false => "true".into(),
    };
    for table in tables(&mut source) {
        if let Some(difference) = table_difference(&mut source, &mut target, &table, &rows) {
            panic!("{difference}");
        }
    }
}
