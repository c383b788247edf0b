//! waltee's own format, which has no native twin: the expected lines are those of its manual.

use serde_json::{Value, json};

use crate::support::*;

/// A primary, and a slot in waltee that reads it as JSON lines.
struct Reader {
    waltee: Waltee,
    primary: Cluster,
    format: Format,
    position: Lsn,
}

impl Reader {
    fn start(major: u32, format: Format) -> Self {
        let primary = Cluster::builder().major(major).start();
        let waltee = Waltee::start(&primary);
        let position = format.create_slot(&waltee, "reader");
        Self {
            waltee,
            primary,
            format,
            position,
        }
    }

    fn read(&self, from: Lsn, end: Lsn) -> Vec<Value> {
        let units = self.format.read(&self.waltee, "reader", from).until(end);
        let messages = units.iter().flat_map(|unit| &unit.messages);
        messages
            .map(|message| serde_json::from_slice(&message.data).unwrap())
            .collect()
    }

    /// The lines of `sql`.
    fn lines(&mut self, sql: &str) -> Vec<Value> {
        self.primary.script(sql);
        let from = std::mem::replace(&mut self.position, self.primary.flush());
        self.read(from, self.position)
    }

    /// Checks the changes of `sql`, less the members that differ from run to run. Their schema is
    /// `public` unless it is given.
    #[track_caller]
    fn expect(&mut self, sql: &str, expected: Value) {
        let mut lines = self.lines(sql);
        lines.retain(|line| line.get("position").is_some());
        for line in &mut lines {
            assert_eq!(
                (&line["v"], &line["database"]),
                (&json!(1), &json!("postgres"))
            );
            line.as_object_mut().unwrap().retain(|name, value| {
                !["v", "database", "position", "xid", "oid"].contains(&name.as_str())
                    && (name != "schema" || value != "public")
            });
        }
        assert_eq!(Value::from(lines), expected, "{sql}");
    }
}

fn column(name: &str, ty: &str, not_null: bool) -> Value {
    json!({"name": name, "type": ty, "not_null": not_null})
}

#[test]
fn rows_keep_every_digit_and_tell_unchanged_from_null() {
    let mut reader = Reader::start(NEWEST, Format::new("waltee"));
    reader.lines(
        "CREATE DOMAIN count AS int;
         CREATE TABLE docket (id int PRIMARY KEY, big bigint, fee numeric, ratio float8, odd real, n count,
                              open bool, doc jsonb, brief text, twice int GENERATED ALWAYS AS (id * 2) VIRTUAL);
         ALTER TABLE docket ALTER brief SET STORAGE EXTERNAL;",
    );
    let brief = "\"§\"\n".repeat(2000);
    let row = |id| {
        json!({"id": id, "big": "9007199254740993", "fee": "0.10000000000000000000001", "ratio": 1e100,
               "odd": "NaN", "n": 3, "open": true, "doc": null})
    };
    let whole = |id| {
        let mut row = row(id);
        row["brief"] = json!(brief);
        row
    };
    reader.expect(
        r#"INSERT INTO docket VALUES (1, 9007199254740993, 0.10000000000000000000001, 1e100, 'NaN', 3, true, NULL, repeat(E'"§"\n', 2000));
           UPDATE docket SET n = 3; UPDATE docket SET id = 2;"#,
        json!([
            {"op": "insert", "table": "docket", "key": {"id": 1}, "new": whole(1)},
            {"op": "update", "table": "docket", "key": {"id": 1}, "new": row(1), "unchanged": ["brief"]},
            {"op": "update", "table": "docket", "key": {"id": 1}, "new": row(2), "unchanged": ["brief"]},
        ]),
    );
    reader.lines("ALTER TABLE docket REPLICA IDENTITY FULL");
    reader.expect(
        r"DELETE FROM docket; TRUNCATE docket CASCADE;
          SELECT pg_logical_emit_message(false, 'audit', '§'), pg_logical_emit_message(true, 'audit', '\xff'::bytea);",
        json!([
            {"op": "delete", "table": "docket", "key": {"id": 2}, "old": whole(2)},
            {"op": "truncate", "tables": [{"schema": "public", "table": "docket"}], "cascade": true, "restart_identity": false},
            {"op": "message", "transactional": false, "prefix": "audit", "content": "§"},
            {"op": "message", "transactional": true, "prefix": "audit", "content": {"hex": "ff"}},
        ]),
    );
}

#[test]
fn schema_events_come_in_order_among_the_changes() {
    for major in server_majors() {
        let mut reader = Reader::start(major, Format::new("waltee").option("include-types", "on"));
        let insert = |table, name: &str| {
            json!({"op": "insert", "table": table, "types": {"id": "integer", name: "character varying(9)"},
                   "key": {"id": 1}, "new": {"id": 1, name: "a"}})
        };
        reader.expect(
            "BEGIN; CREATE TABLE foo (id int PRIMARY KEY, f1 varchar(9)); INSERT INTO foo VALUES (1, 'a');
             SAVEPOINT s; ALTER TABLE foo ADD undone int; ROLLBACK TO s; DELETE FROM foo;
             ALTER TABLE foo RENAME f1 TO f2; ALTER TABLE foo RENAME TO docket; INSERT INTO docket VALUES (1, 'a'); COMMIT;",
            json!([
                {"op": "table_created", "table": "foo", "primary_key": ["id"], "partitioned": false,
                 "columns": [column("id", "integer", true), column("f1", "character varying(9)", false)]},
                insert("foo", "f1"),
                {"op": "delete", "table": "foo", "types": {"id": "integer", "f1": "character varying(9)"}, "key": {"id": 1}},
                {"op": "column_renamed", "table": "foo", "column": {"name": "f2"}, "was": {"name": "f1"}},
                {"op": "table_renamed", "table": "docket", "was": {"schema": "public", "table": "foo"}},
                insert("docket", "f2"),
            ]),
        );
        reader.expect(
            "ALTER TABLE docket ADD fee int NOT NULL DEFAULT 5; ALTER TABLE docket DROP f2;
             ALTER TABLE docket ALTER fee TYPE numeric(8, 2); CREATE INDEX ON docket (fee); ANALYZE docket;",
            json!([
                {"op": "column_added", "table": "docket", "column": column("fee", "integer", true), "existing_value": "5"},
                {"op": "column_dropped", "table": "docket", "column": {"name": "f2"}},
                {"op": "column_retyped", "table": "docket", "column": column("fee", "numeric(8,2)", true), "was": column("fee", "integer", true)},
                {"op": "table_rewritten", "table": "docket", "recomputed": true},
            ]),
        );
        reader.expect(
            "ALTER TABLE docket DROP CONSTRAINT foo_pkey; ALTER TABLE docket ADD PRIMARY KEY (id, fee);
             ALTER TABLE docket REPLICA IDENTITY NOTHING;",
            json!([
                {"op": "key_changed", "table": "docket", "primary_key": [], "replica_identity": "default", "identity_columns": []},
                {"op": "key_changed", "table": "docket", "primary_key": ["id", "fee"], "replica_identity": "default", "identity_columns": ["id", "fee"]},
                {"op": "key_changed", "table": "docket", "primary_key": ["id", "fee"], "replica_identity": "nothing", "identity_columns": []},
            ]),
        );
        let cases = json!({"schema": "public", "table": "cases"});
        reader.expect(
            "CREATE TABLE cases (id int, fee numeric(8, 2)) PARTITION BY LIST (id);
             ALTER TABLE cases ATTACH PARTITION docket DEFAULT; INSERT INTO cases VALUES (2, 1);
             ALTER TABLE cases DETACH PARTITION docket; DROP TABLE cases;
             CREATE SCHEMA archive; ALTER TABLE docket SET SCHEMA archive; ALTER SCHEMA archive RENAME TO vault;
             CREATE TEMP TABLE scratch (id int); DROP SCHEMA vault CASCADE;",
            json!([
                {"op": "table_created", "table": "cases", "primary_key": [], "partitioned": true,
                 "columns": [column("id", "integer", false), column("fee", "numeric(8,2)", false)]},
                {"op": "partition_attached", "table": "docket", "parent": cases},
                {"op": "insert", "table": "docket", "root": cases, "types": {"id": "integer", "fee": "numeric(8,2)"}, "new": {"id": 2, "fee": "1.00"}},
                {"op": "partition_detached", "table": "docket", "parent": cases},
                {"op": "table_dropped", "table": "cases"},
                {"op": "table_renamed", "schema": "archive", "table": "docket", "was": {"schema": "public", "table": "docket"}},
                {"op": "table_renamed", "schema": "vault", "table": "docket", "was": {"schema": "archive", "table": "docket"}},
                {"op": "table_dropped", "schema": "vault", "table": "docket"},
            ]),
        );
    }
}

#[test]
fn positions_rise_and_are_the_same_on_every_reading() {
    let mut reader = Reader::start(NEWEST, Format::new("waltee"));
    let start = reader.position;
    let all = reader.lines(include_str!("formats/workload.sql"));
    let positions: Vec<_> = all
        .iter()
        .filter_map(|line| line["position"].as_str())
        .collect();
    assert!(positions.len() > 30 && positions.is_sorted_by(|a, b| a < b));
    let begin = all
        .iter()
        .find(|line| line["origin"]["lsn"] == "AB/CD")
        .unwrap();
    assert_eq!(
        (&begin["origin"]["name"], &begin["time"]),
        (&json!("county"), &json!("2020-01-02 03:04:05.6+00"))
    );

    reader.waltee.restart();
    assert_eq!(reader.read(start, reader.position), all);
    reader.format = reader.format.option("origin", "none");
    let local = reader.read(start, reader.position);
    assert!(
        local
            .iter()
            .all(|line| all.contains(line) && !line.to_string().contains("county"))
    );
    assert!(local.iter().any(|line| line["new"]["note"] == "local"));
}

#[test]
fn a_two_phase_slot_tells_of_each_step() {
    let mut reader = Reader::start(NEWEST, Format::new("waltee").two_phase());
    reader.lines("CREATE TABLE docket (id int)");
    let lines = reader.lines(
        "BEGIN; INSERT INTO docket VALUES (1); PREPARE TRANSACTION 'kept';
         BEGIN; INSERT INTO docket VALUES (2); PREPARE TRANSACTION 'vacated';
         ROLLBACK PREPARED 'vacated'; COMMIT PREPARED 'kept';",
    );
    let steps: Vec<_> = lines
        .iter()
        .map(|line| json!([line["op"], line["gid"]]))
        .collect();
    let expected = json!([
        ["begin", "kept"],
        ["insert", null],
        ["prepare", "kept"],
        ["begin", "vacated"],
        ["insert", null],
        ["prepare", "vacated"],
        ["rollback_prepared", "vacated"],
        ["commit_prepared", "kept"],
    ]);
    assert_eq!(Value::from(steps), expected);
    assert_eq!(lines[0]["xid"], lines[7]["xid"]);

    for (name, value) in [("format-version", "2"), ("include-type", "on")] {
        let error = Format::new("waltee")
            .option(name, value)
            .refusal(&reader.waltee, "reader");
        assert!(error.message.contains(name), "{error}");
    }
}
