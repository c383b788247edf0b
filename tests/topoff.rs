//! `waltee topoff`, after real recoveries to a point in time.

use crate::support::*;

/// A primary, a waltee that keeps its history, and a base backup.
struct Site {
    primary: Cluster,
    waltee: Waltee,
    restored: Cluster,
}

impl Site {
    fn new(major: u32, schema: &str) -> Self {
        let primary = Cluster::with_small_segments()
            .major(major)
            .setting("wal_keep_size", "1GB")
            .start();
        primary.script(schema);
        let waltee = Waltee::start(&primary);
        waltee.logical().create_slot("probe", "test_decoding");
        let restored = primary.backup(&primary, &[]);
        Self {
            primary,
            waltee,
            restored,
        }
    }

    /// Runs one transaction, and gives its xid.
    fn commit(&self, sql: &str) -> String {
        self.primary
            .script(&format!(
                "BEGIN; {sql}; SELECT pg_current_xact_id(); COMMIT;"
            ))
            .trim()
            .to_owned()
    }

    /// Recovers the backup to just before that transaction.
    fn restore_before(&mut self, xid: &str) {
        self.waltee.wait_until_decoded(&self.primary);
        let archive = self.primary.data().join("pg_wal");
        let settings = format!(
            "restore_command = 'cp {}/%f %p'\nrecovery_target_xid = '{xid}'\n\
             recovery_target_inclusive = off\nrecovery_target_action = promote\n",
            archive.display()
        );
        self.restored.write_file("postgresql.auto.conf", settings);
        self.restored.write_file("recovery.signal", "");
        self.restored.start_again();
        self.restored
            .wait_for_value("SELECT pg_is_in_recovery()", "f");
    }

    fn command(&self, options: &[&str]) -> std::process::Command {
        let mut command = self
            .waltee
            .tool(&["topoff", "--into", &self.restored.conninfo()]);
        command.args(options);
        command
    }

    #[track_caller]
    fn top_off(&self, options: &[&str]) -> String {
        run(&mut self.command(options))
    }

    #[track_caller]
    fn refusal(&self, options: &[&str], complaint: &str) -> String {
        let output = run_failing(&mut self.command(options));
        assert!(output.contains(complaint), "{output}");
        output
    }

    fn rows(&self, table: &str) -> String {
        rows(&self.restored, table)
    }

    #[track_caller]
    fn assert_same(&self, table: &str) {
        assert_eq!(self.rows(table), rows(&self.primary, table), "{table}");
    }
}

fn rows(cluster: &Cluster, table: &str) -> String {
    cluster.value(&format!(
        "SELECT coalesce(string_agg(t::text, ' ' ORDER BY t::text), '') FROM {table} t"
    ))
}

#[test]
fn a_bad_update_is_undone_and_the_good_work_after_it_is_kept() {
    for major in majors() {
        let mut site = Site::new(
            major,
            "CREATE TABLE cases (id serial PRIMARY KEY, status text, fee int);
             CREATE TABLE docket (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, case_id int REFERENCES cases, entry text);
             CREATE FUNCTION enter() RETURNS trigger LANGUAGE plpgsql AS
                 $$BEGIN INSERT INTO docket (case_id, entry) VALUES (new.id, 'filed'); RETURN NULL; END$$;
             CREATE TRIGGER enter AFTER INSERT ON cases FOR EACH ROW EXECUTE FUNCTION enter();
             INSERT INTO cases (status, fee) VALUES ('open', 100), ('open', 200);",
        );
        site.commit("INSERT INTO cases (status, fee) VALUES ('open', 300)");
        // This one begins before the mistake and commits after it.
        let mut slow = site.primary.connect();
        slow.sql("BEGIN; INSERT INTO cases (status, fee) VALUES ('open', 400)");
        site.commit("UPDATE cases SET fee = 0");
        slow.sql("COMMIT");
        let closing = site.commit("UPDATE cases SET status = 'closed' WHERE id = 2");
        site.commit(
            "INSERT INTO cases (status, fee) SELECT 'open', 500 FROM generate_series(1, 100)",
        );
        site.commit("UPDATE docket SET entry = 'amended' WHERE id = 1");

        site.waltee.wait_until_decoded(&site.primary);
        let found = run(&mut site
            .waltee
            .tool(&["log", "--table", "cases", "--key", "id=1"]));
        let bad = found.split_whitespace().nth(2).unwrap();
        site.restore_before(bad);
        let before = "(1,open,100) (2,open,200) (3,open,300)";
        assert_eq!(site.rows("cases"), before);

        let dependent =
            format!("depends on skipped {bad}: UPDATE public.cases (id='2'): sets only status");
        let report = site.top_off(&["--skip-xid", bad, "--dry-run"]);
        assert_says(&report, &[&closing, &dependent, "would apply 204 changes"]);
        assert_eq!(site.rows("cases"), before);
        assert_eq!(
            site.restored
                .value("SELECT to_regnamespace('waltee') IS NULL"),
            "t"
        );

        let report = site.top_off(&["--skip-xid", bad]);
        assert_says(
            &report,
            &[&dependent, "applied 204 changes", "1 change depended"],
        );
        let first = "(SELECT * FROM cases WHERE id < 5)";
        assert_eq!(
            site.rows(first),
            "(1,open,100) (2,closed,200) (3,open,300) (4,open,400)"
        );
        assert_says(&site.top_off(&["--skip-xid", bad]), &["applied 0 changes"]);

        // Work went on meanwhile. The next run remembers what was skipped.
        site.commit("UPDATE cases SET status = 'appealed' WHERE id = 3");
        site.waltee.wait_until_decoded(&site.primary);
        site.waltee.stop();
        assert_says(
            &site.top_off(&[]),
            &["applied 1 change", "(id='3'): sets only status"],
        );
        assert_eq!(
            site.rows(first),
            "(1,open,100) (2,closed,200) (3,appealed,300) (4,open,400)"
        );
        site.assert_same("(SELECT * FROM cases WHERE id > 4)");
        site.assert_same("docket");
        assert_eq!(
            site.restored
                .value("INSERT INTO cases DEFAULT VALUES RETURNING id"),
            "105"
        );
        assert_eq!(site.restored.value("SELECT max(id) FROM docket"), "105");
        site.restored
            .connect()
            .error("UPDATE docket SET id = 0 WHERE id = 1");
    }
}

#[test]
fn each_kind_of_dependence_on_a_skipped_transaction_is_reported() {
    let mut site = Site::new(
        NEWEST,
        "CREATE TABLE cases (id int PRIMARY KEY, status text, fee int);
         CREATE TABLE docket (case_id int REFERENCES cases);
         CREATE TABLE notes (n int, note text); ALTER TABLE notes REPLICA IDENTITY FULL;
         CREATE TABLE rooms (n int PRIMARY KEY); CREATE SEQUENCE receipts;
         INSERT INTO cases SELECT generate_series(1, 5), 'open', 10;
         INSERT INTO notes VALUES (1, 'a'), (1, 'a'); INSERT INTO rooms VALUES (1);",
    );
    let bad = site.commit(
        "INSERT INTO cases VALUES (6, 'bad', 0); DELETE FROM cases WHERE id IN (1, 2);
         UPDATE cases SET id = 30 WHERE id = 3; UPDATE cases SET fee = 0 WHERE id IN (4, 5);
         UPDATE notes SET note = 'bad'; TRUNCATE rooms",
    );
    site.commit(
        "UPDATE cases SET fee = 1 WHERE id = 6; INSERT INTO docket VALUES (6);
         INSERT INTO cases VALUES (1, 'refiled', 11); UPDATE cases SET status = 'closed' WHERE id = 30;
         DELETE FROM cases WHERE id = 4; UPDATE cases SET id = 50 WHERE id = 5; UPDATE cases SET status = 'stayed' WHERE id = 50;
         UPDATE notes SET n = 2; INSERT INTO rooms VALUES (2)",
    );
    site.restore_before(&bad);
    assert_says(
        &site.top_off(&["--skip-xid", &bad]),
        &[
            "UPDATE public.cases (id='6'): left out",
            "INSERT public.cases (id='1'): replaces",
            "UPDATE public.cases (id='30'): sets only status",
            "DELETE public.cases (id='4'): applied",
            "INSERT public.rooms (n='2'): applied as it is",
            "9 changes depended",
            "foreign key docket_case_id_fkey of public.docket is broken by 1 row, such as with (6)",
            "were not moved: public.receipts",
        ],
    );
    assert_eq!(
        site.rows("cases"),
        "(1,refiled,11) (2,open,10) (3,closed,10) (50,stayed,10)"
    );
    assert_eq!(
        [site.rows("notes"), site.rows("rooms")],
        ["(2,a) (2,a)", "(1) (2)"]
    );
}

#[test]
fn a_row_is_followed_across_partitions_and_changes_of_key() {
    // One family has a key of its own, one has a key in each partition, and one has none.
    let family = |name: &str, key: &str, each: &str| {
        let partition = |status| {
            format!(
            "CREATE TABLE {name}_{status} (fee int, note text, status text NOT NULL, id int NOT NULL);
             ALTER TABLE {name} ATTACH PARTITION {name}_{status} FOR VALUES IN ('{status}');
             ALTER TABLE {name}_{status} {each};"
        )
        };
        format!(
            "CREATE TABLE {name} (id int, status text, fee int, note text {key}) PARTITION BY LIST (status);
             CREATE TABLE {name}_open PARTITION OF {name} FOR VALUES IN ('open'); ALTER TABLE {name}_open {each};
             {} {} INSERT INTO {name} SELECT generate_series(1, 5), 'open', 100;",
            partition("closed"), partition("stayed")
        )
    };
    let schema = [
        family(
            "a",
            ", PRIMARY KEY (status, id)",
            "REPLICA IDENTITY DEFAULT",
        ),
        family("b", "", "ADD PRIMARY KEY (id)"),
        family("c", "", "REPLICA IDENTITY FULL"),
    ];
    let mut site = Site::new(NEWEST, &schema.concat());
    let for_each = |sql: &str| ["a", "b", "c"].map(|it| sql.replace('@', it)).join(";");
    let bad = site.commit(&for_each(
        "UPDATE @ SET fee = 0 WHERE id IN (1, 2); UPDATE @ SET status = 'stayed', fee = 0 WHERE id IN (3, 4);
         INSERT INTO @ VALUES (6, 'open', 0)",
    ));
    site.commit(&for_each(
        "UPDATE @ SET status = 'closed' WHERE id IN (1, 5, 6)",
    ));
    site.commit(&for_each(
        "UPDATE @ SET id = 10 WHERE id = 1; UPDATE @ SET status = 'stayed', note = 'moved' WHERE id = 10;
         DELETE FROM @ WHERE id = 2; INSERT INTO @ VALUES (2, 'closed', 0, 'anew');
         UPDATE @ SET note = 'noted' WHERE id = 3; DELETE FROM @ WHERE id = 4",
    ));
    site.restore_before(&bad);
    assert_says(
        &site.top_off(&["--skip-xid", &bad]),
        &[
            "INSERT public.b_closed (id='1'), which moves a row from public.b_open: sets only status",
        ],
    );
    for table in ["a", "b", "c"] {
        assert_eq!(
            site.rows(&format!("(SELECT * FROM {table})")),
            "(10,stayed,100,moved) (2,closed,0,anew) (3,open,100,noted) (5,closed,100,)",
            "{table}"
        );
    }
}

#[test]
fn it_takes_what_a_mirror_takes_and_marks_its_writes() {
    let mut site = Site::new(
        NEWEST,
        "CREATE TABLE calendar (slot int PRIMARY KEY DEFERRABLE, fee int, twice int GENERATED ALWAYS AS (fee * 2) STORED);
         ALTER TABLE calendar REPLICA IDENTITY FULL; INSERT INTO calendar SELECT n, n FROM generate_series(1, 4) n;
         CREATE TABLE seats (id int PRIMARY KEY, seat text UNIQUE, n int GENERATED ALWAYS AS IDENTITY);
         INSERT INTO seats VALUES (1, 'a'), (2, 'b');",
    );
    let bad = site.commit("UPDATE calendar SET fee = 0 WHERE slot = 2");
    site.commit("UPDATE calendar SET slot = slot + 1");
    site.commit(
        "UPDATE seats SET seat = 'c' WHERE id = 1; UPDATE seats SET seat = 'a' WHERE id = 2;
         UPDATE seats SET seat = 'b' WHERE id = 1",
    );
    site.commit("UPDATE seats SET n = DEFAULT WHERE id = 2");
    site.restore_before(&bad);
    site.restored
        .sql("SELECT pg_create_logical_replication_slot('after', 'test_decoding')");
    site.top_off(&["--skip-xid", &bad]);
    assert_eq!(site.rows("calendar"), "(2,1,2) (3,2,4) (4,3,6) (5,4,8)");
    site.assert_same("seats");
    let unmarked = "SELECT count(*) FILTER (WHERE NOT marked), count(*) > 0 FROM (
        SELECT bool_or(data LIKE '%waltee.context%topoff%') AS marked FROM pg_logical_slot_peek_changes('after', NULL, NULL)
        GROUP BY xid::text HAVING bool_or(data LIKE 'table public.%')) each";
    assert_eq!(site.restored.sql(unmarked).text(), "0|t");
}

#[test]
fn it_stops_at_each_schema_change_until_that_is_made_by_hand() {
    let mut site = Site::new(NEWEST, "CREATE TABLE cases (id int PRIMARY KEY, cost int);");
    let first = site.commit("INSERT INTO cases VALUES (1, 10)");
    let (rename, create) = (
        "ALTER TABLE cases RENAME cost TO fee",
        "CREATE TABLE closed AS TABLE cases",
    );
    site.commit(&format!(
        "INSERT INTO cases VALUES (2, 20); {rename}; INSERT INTO cases VALUES (3, 30)"
    ));
    site.primary.sql("VACUUM FULL cases");
    site.commit("CREATE INDEX ON cases (fee)");
    site.commit(create);
    site.restore_before(&first);

    assert_eq!(
        site.top_off(&["--dry-run"]).matches("would stop").count(),
        2
    );
    let place = |stop: String| stop.split_whitespace().last().unwrap().to_owned();
    let renamed = place(site.refusal(&[], "column renamed: cost to fee"));
    assert_eq!(site.rows("cases"), "(1,10) (2,20)");
    site.refusal(&["--ddl-done", "F/0"], "no schema changes begin there");
    site.refusal(&["--ddl-done", &renamed], "has no column \"fee\"");
    site.restored.sql(rename);
    let created = place(site.refusal(&["--ddl-done", &renamed], "TABLE public.closed created"));
    let both = format!("{renamed},{created}");
    site.restored.sql(create);
    site.refusal(&["--ddl-done", &both], "must be empty");
    site.restored.sql("TRUNCATE closed");
    site.top_off(&["--ddl-done", &both]);
    site.assert_same("cases");
    site.assert_same("closed");
}

#[test]
fn a_killed_run_and_its_successors_make_an_exact_copy() {
    let mut site = Site::new(
        OLDEST,
        r#"CREATE TABLE "odd ""name"";" (id bigserial, brief text, twice bigint GENERATED ALWAYS AS (id * 2) STORED, PRIMARY KEY (id)) PARTITION BY HASH (id);
         CREATE TABLE part PARTITION OF "odd ""name"";" FOR VALUES WITH (MODULUS 1, REMAINDER 0);
         ALTER TABLE part ALTER brief SET STORAGE EXTERNAL;
         CREATE TABLE tally (n int, at point); ALTER TABLE tally REPLICA IDENTITY FULL;
         CREATE TABLE countdown (n int GENERATED BY DEFAULT AS IDENTITY (INCREMENT -1));"#,
    );
    let first = site.commit("INSERT INTO part (brief) VALUES (repeat('§', 9000)), (NULL)");
    site.commit(
        "UPDATE part SET id = id + 1000; INSERT INTO tally VALUES (0, NULL); TRUNCATE tally",
    );
    for _ in 0..3 {
        site.commit("INSERT INTO tally SELECT n % 1000, '(1,2)' FROM generate_series(1, 2001) n");
    }
    site.primary.script(
        "BEGIN; DELETE FROM tally WHERE n = 7; PREPARE TRANSACTION 'p'; COMMIT PREPARED 'p';",
    );
    site.commit("INSERT INTO countdown SELECT FROM generate_series(1, 100)");
    site.restore_before(&first);

    let mut holder = site.restored.connect();
    holder.sql("BEGIN; LOCK countdown");
    let interrupted = Process::spawn(&mut site.command(&[]));
    site.restored
        .wait_for_value("SELECT count(*) FROM pg_locks WHERE NOT granted", "1");
    drop(interrupted);
    holder.sql("COMMIT");
    assert_says(&site.top_off(&[]), &["earlier runs have applied it up to"]);
    for table in ["part", "tally", "countdown"] {
        site.assert_same(table);
    }
    assert_eq!(
        site.restored
            .value("INSERT INTO part DEFAULT VALUES RETURNING id"),
        "1003"
    );
    assert_eq!(
        site.restored
            .value("INSERT INTO countdown DEFAULT VALUES RETURNING n"),
        "-101"
    );
}

#[test]
fn progress_that_a_later_waltee_stored_is_refused() {
    let mut site = Site::new(
        NEWEST,
        "CREATE SCHEMA waltee; CREATE TABLE waltee.topoff (n int);
         COMMENT ON TABLE waltee.topoff IS 'waltee topoff 2'; CREATE TABLE cases (id int)",
    );
    let mistake = site.commit("INSERT INTO cases VALUES (1)");
    site.restore_before(&mistake);
    site.refusal(&[], "waltee.topoff has format version 2");
}

#[test]
fn what_could_go_wrong_unnoticed_is_refused() {
    let mut site = Site::new(
        NEWEST,
        "CREATE TABLE cases (id int PRIMARY KEY, fee int); CREATE TABLE loose (n int);
         CREATE TRIGGER quiet BEFORE UPDATE ON cases FOR EACH ROW EXECUTE FUNCTION suppress_redundant_updates_trigger();
         ALTER TABLE cases ENABLE ALWAYS TRIGGER quiet; INSERT INTO loose VALUES (1);",
    );
    let held = site.commit("INSERT INTO cases VALUES (1, 10)");
    site.primary
        .sql("BEGIN; INSERT INTO cases VALUES (2, 20); PREPARE TRANSACTION 'p'");
    let first = site.commit("SAVEPOINT s; INSERT INTO cases VALUES (3, 30); RELEASE s");
    let part = site.primary.value("SELECT xmin FROM cases WHERE id = 3");
    site.primary.sql("COMMIT PREPARED 'p'");
    let middle = site.primary.flush().to_string();
    site.commit("INSERT INTO cases VALUES (4, 40)");
    let update = site.commit("UPDATE cases SET fee = 11 WHERE id = 1");
    let blind = site.commit("INSERT INTO cases VALUES (5, 50); UPDATE loose SET n = 2");
    site.restore_before(&first);

    let mut onto_source = site
        .waltee
        .tool(&["topoff", "--into", &site.primary.conninfo()]);
    assert_says(
        &run_failing(&mut onto_source),
        &["may be the source itself"],
    );
    site.refusal(&[], "ROLLBACK PREPARED");
    site.restored.sql("ROLLBACK PREPARED 'p'");
    site.refusal(&["--from", "0/1"], "the history starts at");
    site.refusal(&["--database", "Postgres"], "as --database postgres");
    site.refusal(&["--skip-xid", &held], "restore to an earlier point");
    site.refusal(
        &["--skip-xid", &part],
        &format!("its whole transaction {first}"),
    );
    site.refusal(&[], "trigger quiet would fire");
    site.restored
        .sql("ALTER TABLE cases DISABLE TRIGGER quiet; DELETE FROM cases");

    site.top_off(&["--to", &middle]);
    assert_eq!(site.rows("cases"), "(2,20) (3,30)");
    site.refusal(&["--from", &middle], "leave out --from");
    assert_says(
        &site.refusal(&[], "UPDATE public.cases (id='1')"),
        &[&format!("transaction {update} at")],
    );
    assert_eq!(site.rows("cases"), "(2,20) (3,30) (4,40)");
    site.restored.sql("INSERT INTO cases VALUES (1, 10)");
    site.refusal(&[], "no replica identity");
    site.top_off(&["--skip-xid", &blind]);
    assert_eq!(site.rows("cases"), "(1,11) (2,20) (3,30) (4,40)");
}

#[test]
fn a_write_to_a_large_object_brings_nothing_that_was_skipped_or_never_told() {
    let mut site = Site::new(NEWEST, "SELECT lo_from_bytea(5, 'a long scan')");
    let first = site.commit("DO $$ BEGIN PERFORM lo_from_bytea(6, 'untold'); END $$");
    site.waltee.wait_until_decoded(&site.primary);
    site.waltee.set("large_objects", true);
    site.waltee.restart();
    let mistake = site.commit("DO $$ BEGIN PERFORM lo_put(5, 0, 'XXXXXXXXXXX'); END $$");
    site.commit("SELECT lo_put(5, 2, 'fine'), lo_put(6, 0, 'U')");
    site.restore_before(&first);
    let report = site.top_off(&["--skip-xid", &mistake]);
    let objects = "SELECT oid, encode(lo_get(oid), 'escape') FROM pg_largeobject_metadata";
    assert_eq!(site.restored.sql(objects).text(), "5|a fine scan");
    assert!(report.contains("large object 6: left out"), "{report}");
}

#[test]
fn large_objects_come_with_their_owners_or_are_reported_as_missing() {
    for is_on in [false, true] {
        let mut site = Site::new(
            NEWEST,
            "CREATE ROLE clerk; SELECT lo_from_bytea(5, 'older')",
        );
        site.waltee.set("large_objects", is_on);
        site.waltee.restart();
        let mistake = site.commit("DO $$ BEGIN PERFORM lo_create(6), lo_unlink(5); END $$");
        site.commit("SET LOCAL ROLE clerk; SELECT lo_from_bytea(7, 'scan')");
        site.commit("SELECT lo_put(6, 0, 'lost')");
        site.restore_before(&mistake);
        let report = site.top_off(&["--skip-xid", &mistake]);
        let objects = "SELECT oid, lomowner::regrole, encode(lo_get(oid), 'escape') FROM pg_largeobject_metadata ORDER BY 1";
        let (expected, said) = match is_on {
            true => (
                "5|postgres|older\n7|clerk|scan",
                "WRITE LARGE OBJECT 6: 4 bytes at 0: left out",
            ),
            false => (
                "5|postgres|older",
                "large objects were written by 2 transactions",
            ),
        };
        assert_eq!(site.restored.sql(objects).text(), expected);
        assert!(report.contains(said), "{report}");
    }
}
