//! The audit table, and `waltee.row_as_of` against the source's own rows.

mod holes;
mod random;

use crate::support::*;

/// A value that is stored out of line.
const LONG: &str = "(SELECT string_agg(md5(random()::text), '') FROM generate_series(1, 90))";

/// A source with a standby, which has run `schema`, and an audit table at the centre.
struct Audit {
    hub: Hub,
    source: Client,
}

/// What a row was at some time, as the source had it.
struct Sample {
    table: String,
    key: String,
    at: String,
    row: String,
}

impl Audit {
    fn prepare(schema: &str, keys: &str) -> Self {
        let central = Cluster::builder().major(OLDEST).start();
        let primary = Cluster::start();
        let mut source = primary.connect();
        source.sql(schema);
        // The stream starts at a checkpoint, so only a baseline can have these rows.
        source.sql("CHECKPOINT");
        let mut hub = Hub::new([primary], central).with_standbys();
        hub.add_target("audit", &format!("mode = 'history'\n{keys}"));
        Self { hub, source }
    }

    fn start(schema: &str, keys: &str) -> Self {
        let mut audit = Self::prepare(schema, keys);
        audit.hub.start();
        audit.settle();
        audit
    }

    /// Waits until the trail has all that was committed, and the baselines that it takes.
    fn settle(&self) {
        self.hub.settle("audit");
        let has_all = "SELECT listed IS NOT NULL AND NOT EXISTS (SELECT FROM (SELECT DISTINCT ON (table_oid) * FROM waltee.history_tables \
            ORDER BY table_oid, number DESC) t WHERE baseline_due AND state = 'followed' AND NOT partitioned) FROM waltee.history_trails";
        if self.hub.sections.contains("baseline = true") {
            self.hub.central.wait_for_value(has_all, "t");
        }
    }

    fn now(&mut self) -> String {
        self.source.value("SELECT clock_timestamp()")
    }

    /// `key` is a JSON object.
    fn sample(&mut self, table: &str, key: &str) -> Sample {
        let row = self.source.value(&format!(
            "SELECT coalesce((SELECT (SELECT jsonb_object_agg(key, value) FROM jsonb_each_text(to_jsonb(t))) \
            FROM {table} t WHERE to_jsonb(t) @> '{key}')::text, 'NULL')"
        ));
        let (table, key, at) = (format!("public.{table}"), key.to_owned(), self.now());
        Sample {
            table,
            key,
            at,
            row,
        }
    }

    /// Returns the row, `NULL`, or the error.
    fn answer(&self, sample: &Sample) -> String {
        answer(&mut self.hub.central.connect(), sample)
    }

    /// Waits until each trail reaches the present, which `row_as_of` does only for some seconds.
    fn wait_until_complete(&self) {
        let now = self.hub.central.value("SELECT now()");
        let sql = format!("SELECT bool_and(complete_until >= '{now}') FROM waltee.history_trails");
        self.hub.central.wait_for_value(&sql, "t");
    }

    #[track_caller]
    fn assert_knows<'a>(&self, samples: impl IntoIterator<Item = &'a Sample>) {
        self.wait_until_complete();
        let mut central = self.hub.central.connect();
        for sample in samples {
            let Sample {
                table,
                key,
                at,
                row,
            } = sample;
            assert_eq!(answer(&mut central, sample), *row, "{table} {key} at {at}");
        }
    }

    #[track_caller]
    fn assert_doubts(&self, sample: &Sample, reason: &str) {
        let answer = self.answer(sample);
        assert!(
            answer.starts_with("error") && answer.contains(reason),
            "{answer}"
        );
    }

    fn entries(&self, columns: &str, condition: &str) -> String {
        let sql = format!(
            "SELECT {columns} FROM waltee.history WHERE {condition} ORDER BY epoch NULLS FIRST, lsn, ordinal"
        );
        self.hub.central.sql(&sql).text()
    }
}

fn answer(central: &mut Client, Sample { table, key, at, .. }: &Sample) -> String {
    let sql = format!(
        "SELECT coalesce(waltee.row_as_of('dane', '{table}', '{key}', '{at}')::text, 'NULL')"
    );
    (central.try_sql(&sql)).map_or_else(|error| format!("error: {error}"), |rows| rows.text())
}

#[test]
fn it_says_who_did_what_to_a_row_and_what_that_was_at_any_time() {
    let mut audit = Audit::start(
        &format!(
            "CREATE TABLE cases (no int PRIMARY KEY, fee numeric(6, 2), brief text); INSERT INTO cases VALUES (1, 90, {LONG});
             CREATE TABLE names (name text PRIMARY KEY); CREATE TABLE rates (rate numeric PRIMARY KEY); CREATE TABLE notes (note text);
             INSERT INTO names VALUES (repeat('§', 3000)); INSERT INTO rates VALUES (7.00); INSERT INTO notes VALUES ('keyless')"
        ),
        "baseline = true",
    );
    let first = audit.sample("cases", r#"{"no": 1}"#);
    audit.source.sql(r#"UPDATE cases SET fee = 0; SELECT pg_logical_emit_message(true, 'waltee.context', '{"user": "ann"}')"#);
    audit.source.sql(
        "SELECT pg_logical_emit_message(true, 'waltee.context', 'bob'); UPDATE cases SET no = 2",
    );
    let mut samples = vec![
        audit.sample("cases", r#"{"no": 1}"#),
        audit.sample("cases", r#"{"no": 2}"#),
    ];
    audit.source.sql("ALTER TABLE cases RENAME no TO id; ALTER TABLE cases ADD judge text DEFAULT 'none'; ALTER TABLE cases RENAME TO matters");
    samples.push(audit.sample("matters", r#"{"id": 2}"#));
    samples.push(audit.sample("names", &format!(r#"{{"name": "{}"}}"#, "§".repeat(3000))));
    samples.push(audit.sample("rates", r#"{"rate": 7}"#));
    audit.settle();
    audit.assert_knows(samples.iter().chain([&first]));
    assert_eq!(
        audit.entries(
            "operation, new_row ->> 'fee', context",
            r#"'{"no": "1"}' IN (row_key, old_key)"#
        ),
        "baseline|90.00|\nupdate|0.00|{\"user\": \"ann\"}\nupdate|0.00|\"bob\""
    );
    assert_eq!(
        audit.entries(
            "operation, detail -> 'was'",
            "xid <> 0 AND detail IS NOT NULL"
        ),
        "column_renamed|{\"name\": \"no\"}\ncolumn_added|\ntable_renamed|{\"table\": \"cases\", \"schema\": \"public\"}"
    );

    // Today's names find it before they were its own.
    let like_first = |table: &str, key: &str, at: &str| Sample {
        table: table.into(),
        key: key.into(),
        at: at.into(),
        row: first.row.clone(),
    };
    audit.assert_knows([&like_first(
        "Public.\"matters\"",
        r#"{"id": "01"}"#,
        &first.at,
    )]);
    for (table, key, at, reason) in [
        (
            "public.cases",
            r#"{"no": 1}"#,
            "2001-01-01",
            "in the trail only since",
        ),
        (
            "public.cases",
            r#"{"no": 1}"#,
            "2999-01-01",
            "reaches only to",
        ),
        (
            "public.cases",
            r#"{"fee": 1}"#,
            &first.at,
            "at that time is (no)",
        ),
        (
            "public.notes",
            r#"{"note": "keyless"}"#,
            &first.at,
            "has no key",
        ),
        ("cases", r#"{"no": 1}"#, &first.at, "no table cases"),
    ] {
        audit.assert_doubts(&like_first(table, key, at), reason);
    }
    let by_entry = "SELECT count(waltee.row_as_of(source, 'public.' || table_name, row_key, committed_at)) FROM waltee.history \
        WHERE table_oid = ANY (waltee.table_oids('dane', 'public.names') || waltee.table_oids('dane', 'public.rates'))";
    assert_eq!(audit.hub.central.value(by_entry), "2");

    // While the target lags, the answer is waited for or refused.
    let mut locker = audit.hub.central.connect();
    locker.sql("BEGIN; LOCK waltee.history IN SHARE MODE");
    audit.source.sql("UPDATE matters SET fee = 5");
    let (unseen, mut reader) = (
        audit.sample("matters", r#"{"id": 2}"#),
        audit.hub.central.connect(),
    );
    reader.sql("BEGIN ISOLATION LEVEL REPEATABLE READ");
    assert!(answer(&mut reader, &unseen).contains("reaches only to"));
    reader.sql("ROLLBACK");
    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| answer(&mut reader, &unseen));
        let sleepers = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'";
        audit.hub.central.wait_for_value(sleepers, "1");
        locker.sql("COMMIT");
        assert_eq!(waiting.join().unwrap(), unseen.row);
    });
}

#[test]
fn a_filter_withholds_rows_from_the_trail_and_its_answers_stay_right() {
    let mut audit = Audit::prepare(
        "CREATE TABLE cases (id int PRIMARY KEY, sealed bool, note text, ssn text); CREATE TABLE secrets (id int PRIMARY KEY);
         INSERT INTO cases VALUES (1, false, 'open', 'SECRET'), (2, true, 'SECRET', ''), (3, false, 'open', '');
         INSERT INTO secrets VALUES (1)",
        "baseline = true\nwhere = { 'public.cases.sealed' = false }\ncolumns = ['public.cases.note']",
    );
    audit.hub.source_keys = "exclude = ['public.secrets']".into();
    audit.hub.start();
    audit.settle();
    audit.source.sql("UPDATE cases SET note = 'SECRET too' WHERE id = 2; UPDATE cases SET sealed = true, note = 'SECRET' WHERE id = 1");
    audit.source.sql("UPDATE cases SET note = 'SECRET again' WHERE id = 1; ALTER TABLE cases ADD pin text DEFAULT 'SECRET'");
    audit.source.sql(
        "ALTER TABLE secrets RENAME TO \"SECRETS\"; ALTER TABLE cases RENAME ssn TO \"SECRET\"",
    );
    let answers = [
        (1, "NULL"),
        (2, "NULL"),
        (3, r#"{"id": "3", "note": "open"}"#),
    ];
    let samples = answers.map(|(id, row)| Sample {
        row: row.into(),
        ..audit.sample("cases", &format!(r#"{{"id": {id}}}"#))
    });
    audit.settle();
    audit.assert_knows(&samples);
    assert_eq!(
        audit.entries(
            "operation, row_key, new_row IS NULL",
            "row_key ->> 'id' <> '3'"
        ),
        "baseline|{\"id\": \"1\"}|f\nupdate|{\"id\": \"1\"}|t"
    );
    // A withheld row is not taken for an earlier one with its key.
    audit.source.sql(
        "TRUNCATE cases; INSERT INTO cases VALUES (3, true); UPDATE cases SET note = 'SECRET'",
    );
    audit.settle();
    assert_eq!(
        audit.entries("operation", "row_key ->> 'id' = '3'"),
        "baseline"
    );
    audit.source.sql("INSERT INTO cases VALUES (4, false)");
    let truncated = Sample {
        row: "NULL".into(),
        ..audit.sample("cases", r#"{"id": 3}"#)
    };
    audit.assert_knows([&truncated]);
    let dump = run(audit
        .hub
        .central
        .program("pg_dump")
        .args(["--data-only", "postgres"]));
    assert!(!dump.contains("SECRET"), "{dump}");
}

#[test]
fn a_released_table_is_migrated_in_place_and_can_be_partitioned_for_retention() {
    let mut audit = Audit::prepare(
        "CREATE TABLE cases (id int PRIMARY KEY, fee int); INSERT INTO cases VALUES (1, 1), (2, 2)",
        "baseline = true",
    );
    let central = &audit.hub.central;
    let released = "INSERT INTO waltee.history VALUES ('old', '0/1', 1, 7, '2020-01-01', 'insert', 'public', 'cases', NULL, '{}')";
    central.sql(&format!(
        "CREATE ROLE clerk LOGIN; CREATE SCHEMA waltee AUTHORIZATION clerk;
         CREATE TABLE waltee.history (source text NOT NULL, lsn pg_lsn NOT NULL, ordinal bigint NOT NULL, xid bigint NOT NULL,
             committed_at timestamptz NOT NULL, operation text NOT NULL, schema_name text NOT NULL, table_name text NOT NULL,
             old_row jsonb, new_row jsonb) PARTITION BY RANGE (committed_at);
         CREATE TABLE waltee.first PARTITION OF waltee.history DEFAULT; GRANT INSERT ON waltee.history TO clerk; {released}"
    ));
    let place = "SELECT pg_relation_filenode(tableoid), xmin, ctid FROM waltee.history WHERE source = 'old' LIMIT 1";
    let before = central.sql(place).text();

    // A role that may only insert goes on as before, and the status says what the owner must do.
    audit.hub.sections = audit.hub.sections.replace("user=postgres", "user=clerk");
    audit.hub.start();
    audit.source.sql("UPDATE cases SET fee = 10 WHERE id = 1");
    audit.hub.central.wait_for_value(
        "SELECT count(*) FROM waltee.history WHERE operation = 'update'",
        "1",
    );
    let early = audit.sample("cases", r#"{"id": 1}"#);
    audit.assert_doubts(&early, "has no keys");
    let status = wait_for_status(&audit.hub.data_dir(), "a fault", |it| {
        it.to_string().contains("its owner must run")
    });
    let fault = item(&status["sources"][0]["faults"], "kind", "consumer_waiting")["message"]
        .as_str()
        .unwrap();
    let remedy = fault
        .split("must run ")
        .nth(1)
        .unwrap()
        .split("; it goes on")
        .next()
        .unwrap();
    audit.hub.central.sql(remedy);
    audit.settle();
    assert_eq!(audit.hub.central.sql(place).text(), before);
    audit.hub.central.sql(released);
    let baselined = audit.sample("cases", r#"{"id": 2}"#);
    audit.assert_knows([&baselined]);

    audit.hub.central.sql(&format!("CREATE TABLE waltee.second PARTITION OF waltee.history FOR VALUES FROM ('{}') TO (MAXVALUE)", baselined.at));
    audit.source.sql("UPDATE cases SET fee = 11 WHERE id = 1");
    let [written, untouched] =
        [1, 2].map(|id| audit.sample("cases", &format!(r#"{{"id": {id}}}"#)));
    audit.settle();
    audit.hub.central.sql("DROP TABLE waltee.first");
    audit.assert_knows([&written]);
    audit.assert_doubts(&untouched, "have been removed");
    run(&mut audit
        .hub
        .target("recopy audit --source dane --table public.cases"));
    audit.settle();
    let again = audit.sample("cases", r#"{"id": 2}"#);
    audit.assert_knows([&again]);
}

#[test]
fn times_are_the_source_s_own_whatever_an_origin_says() {
    let mut audit = Audit::start(
        "CREATE TABLE cases (id int PRIMARY KEY, fee int); INSERT INTO cases VALUES (1, 1)",
        "baseline = true",
    );
    let replicated =
        |sql| format!("SELECT pg_replication_origin_xact_setup('0/1', '2001-01-01'); {sql}");
    audit.source.sql("SELECT pg_replication_origin_create('county'); SELECT pg_replication_origin_session_setup('county')");
    let mut samples = Vec::new();
    for sql in [
        "UPDATE cases SET fee = 2",
        "ALTER TABLE cases ALTER fee TYPE bigint USING fee + 1",
        "INSERT INTO cases VALUES (2, 2)",
    ] {
        samples.push(audit.sample("cases", r#"{"id": 1}"#));
        audit.source.sql(&replicated(sql));
    }
    audit.settle();
    audit.assert_knows(&samples);

    // The target's own commits have an origin, and each has a time of its own.
    let central = &audit.hub.central;
    central.sql("SELECT pg_create_logical_replication_slot('native', 'test_decoding')");
    let since = central.value("SELECT now()");
    audit.wait_until_complete();
    let times = format!(
        "SELECT max(substring(data FROM 'at (.*)[)]')::timestamptz) > '{since}' \
        FROM pg_logical_slot_peek_changes('native', NULL, NULL, 'include-timestamp', 'on') WHERE data LIKE 'COMMIT%' \
            AND xid IN (SELECT xid FROM pg_logical_slot_peek_changes('native', NULL, NULL) WHERE data LIKE '%history_trails%')"
    );
    central.wait_for_value(&times, "t");
}

#[test]
fn targets_with_different_roles_share_a_database() {
    let mut audit = Audit::start(
        "CREATE TABLE cases (id int PRIMARY KEY)",
        "tables = ['public.none']",
    );
    audit.hub.central.sql(
        "CREATE ROLE clerk LOGIN; CREATE SCHEMA own AUTHORIZATION clerk;
         GRANT USAGE, CREATE ON SCHEMA waltee TO clerk; GRANT ALL ON ALL TABLES IN SCHEMA waltee TO clerk",
    );
    audit.hub.stop();
    let first = std::mem::take(&mut audit.hub.sections);
    audit
        .hub
        .add_target("second", "mode = 'history'\nhistory_table = 'own.trail'");
    audit.hub.sections = audit.hub.sections.replace("user=postgres", "user=clerk");
    audit.hub.start();
    audit.source.sql("INSERT INTO cases VALUES (1)");
    let filed = audit.sample("cases", r#"{"id": 1}"#);
    audit.hub.settle("second");
    wait_for_status(&audit.hub.data_dir(), "the remedy", |it| {
        it.to_string().contains("run GRANT postgres TO clerk")
    });
    audit.assert_doubts(&filed, "does not know");
    audit.hub.central.sql("GRANT postgres TO clerk");
    wait_until("the answer", || audit.answer(&filed) == filed.row);
    audit.hub.stop();
    audit.hub.sections += &first;
    audit.hub.start();
    audit.assert_knows([&filed]);
}

#[test]
fn rows_that_pass_through_one_deferrable_key_are_told_apart_by_their_long_values() {
    let table = |name| {
        format!(
            "CREATE TABLE {name} (id int PRIMARY KEY DEFERRABLE, brief text); INSERT INTO {name} VALUES (1, {LONG}), (2, {LONG});"
        )
    };
    let mut audit = Audit::prepare("SELECT", "");
    audit.hub.source_keys = "old_rows = 'full'".into();
    audit.hub.start();
    audit.settle();
    audit.source.sql(&format!(
        "{}{} ALTER TABLE whole REPLICA IDENTITY FULL",
        table("whole"),
        table("partial")
    ));
    audit
        .source
        .sql("UPDATE whole SET id = id + 1; UPDATE partial SET id = id + 1");
    let [whole, partial] = ["whole", "partial"].map(|it| audit.sample(it, r#"{"id": 2}"#));
    audit.assert_knows([&whole]);
    audit.assert_doubts(&partial, "cannot be told apart");
}
