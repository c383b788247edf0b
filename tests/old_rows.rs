//! Whole old rows from page images, and decoding at `wal_level = replica`.

use std::collections::BTreeMap;

use crate::support::*;

fn steps() -> impl Iterator<Item = &'static str> {
    include_str!("old_rows.sql").split("-- step\n")
}

/// The two sides are different clusters, whose xids and positions may differ.
fn format() -> Format {
    (Format::test_decoding().option("include-xids", "off"))
        .option("include-timestamp", "off")
        .option("skip-empty-xacts", "on")
}

fn lines(server: &impl Endpoint, end: Lsn) -> Vec<String> {
    let units = format().read(server, "slot", Lsn(0)).until(end);
    units
        .iter()
        .flat_map(|unit| &unit.messages)
        .map(Message::text)
        .collect()
}

fn primary(major: u32, wal_level: &str, identity: &str) -> Cluster {
    let primary = Cluster::builder()
        .major(major)
        .setting("wal_level", wal_level);
    let primary = primary.setting("autovacuum", "off").start();
    primary.sql(&format!(
        "CREATE FUNCTION keep(name text) RETURNS void LANGUAGE plpgsql
         AS $$ BEGIN EXECUTE format('ALTER TABLE %I REPLICA IDENTITY {identity}', name); END $$"
    ));
    primary
}

fn native(major: u32, identity: &str) -> Vec<String> {
    let primary = primary(major, "logical", identity);
    format().create_slot(&primary, "slot");
    steps().for_each(|step| drop(primary.script(step)));
    lines(&primary, primary.flush())
}

#[track_caller]
fn assert_same(native: &[String], ours: &[String]) {
    for (number, (native, ours)) in native.iter().zip(ours).enumerate() {
        assert_eq!(ours, native, "message {number}");
    }
    assert_eq!(ours.len(), native.len());
}

#[test]
fn the_changes_are_those_of_native_decoding_across_kills_and_a_failover() {
    for major in server_majors() {
        let (keys, whole) = (native(major, "DEFAULT"), native(major, "FULL"));
        for (wal_level, old_rows, native) in [
            ("replica", "identity", &keys),
            ("replica", "full", &whole),
            ("logical", "full", &whole),
        ] {
            let mut primary = primary(major, wal_level, "DEFAULT");
            let mut waltee = Waltee::builder(&primary).set("old_rows", old_rows).start();
            format().create_slot(&waltee, "slot");
            let mut standby = Some(primary.standby(&waltee));
            for (number, step) in steps().enumerate() {
                primary.script(step);
                match number {
                    0 => waltee.stop(),
                    1 | 3 => waltee.kill(),
                    _ => {
                        let promoted = standby.take().unwrap();
                        promoted.catch_up_with(&primary);
                        primary.crash();
                        promoted.promote();
                        primary = promoted;
                        waltee.stop();
                        waltee.set("primary", primary.conninfo());
                    }
                }
                waltee.start_again();
            }
            assert_same(native, &lines(&waltee, primary.flush()));
        }
    }
}

#[test]
fn a_source_that_changes_its_level_carries_on() {
    let mut primary = primary(NEWEST, "logical", "DEFAULT");
    let waltee = Waltee::start(&primary);
    format().create_slot(&waltee, "slot");
    for (step, next) in steps().zip(["replica", "replica", "logical", "logical"]) {
        primary.script(step);
        primary.sql(&format!("ALTER SYSTEM SET wal_level = {next}"));
        primary.restart();
    }
    assert_same(&native(NEWEST, "DEFAULT"), &lines(&waltee, primary.flush()));
}

#[test]
fn a_recording_at_replica_replays_with_whole_rows() {
    let (primary, files) = (primary(NEWEST, "replica", "DEFAULT"), scratch());
    let recording = files.path().join("recording");
    record(&primary, &recording, || {
        steps().for_each(|step| drop(primary.script(step)))
    });
    let mut replay = waltee_command();
    replay
        .args(["replay", "--old-rows=full"])
        .args(format().flags());
    let ours: Vec<_> = run(replay.arg(recording))
        .lines()
        .map(|line| line.replace("[public.", "["))
        .collect();
    assert_same(&native(NEWEST, "FULL"), &ours);
}

/// With `WALTEE_REMAKE_FIXTURES`, these take the place of the recordings on which the decoder's
/// determinism is tested.
#[test]
fn recordings_of_interleaved_sessions_replay_at_either_level() {
    for wal_level in ["logical", "replica"] {
        let (primary, files) = (primary(NEWEST, wal_level, "DEFAULT"), scratch());
        let recording = files.path().join("recording");
        record(&primary, &recording, || {
            steps().for_each(|step| drop(primary.script(step)));
            Interleaving::new(&primary, fastrand::Rng::with_seed(1)).run(600);
            primary.sql(
                "CREATE TABLE parts (n int PRIMARY KEY) PARTITION BY HASH (n);
                 DO $$ BEGIN FOR n IN 0..19 LOOP EXECUTE format(
                     'CREATE TABLE p%s PARTITION OF parts FOR VALUES WITH (MODULUS 20, REMAINDER %s)', n, n);
                 END LOOP; END $$",
            );
            primary.sql("TRUNCATE parts");
            primary.sql("CREATE TABLE last AS SELECT 'the end' AS line");
        });
        let mut replay = waltee_command();
        replay
            .args(["replay", "--old-rows=full"])
            .args(format().flags());
        assert!(run(replay.arg(&recording)).contains("line[text]:'the end'"));

        if std::env::var_os("WALTEE_REMAKE_FIXTURES").is_some() {
            let fixture = format!(
                "{}/fixtures/interleaved/{wal_level}",
                env!("CARGO_MANIFEST_DIR")
            );
            std::fs::create_dir_all(&fixture).unwrap();
            for name in ["seed", "wal.zst"] {
                std::fs::copy(recording.join(name), format!("{fixture}/{name}")).unwrap();
            }
        }
    }
}

#[test]
fn listed_tables_get_whole_rows_from_the_restart_that_lists_them() {
    let primary = Cluster::start();
    let mut waltee = Waltee::start(&primary);
    primary.sql(
        "CREATE TABLE listed (id int PRIMARY KEY, stage text, scan text);
         ALTER TABLE listed ALTER scan SET STORAGE external;
         CREATE TABLE other (LIKE listed INCLUDING ALL);
         INSERT INTO listed VALUES (1, 'filed', repeat('x', 9000)); INSERT INTO other TABLE listed;
         CREATE SCHEMA audit; CREATE TABLE audit.events AS SELECT 7 AS id",
    );
    format().create_slot(&waltee, "slot");
    lines(&waltee, primary.flush());
    waltee.stop();
    waltee.set("old_rows", "full");
    waltee.set("old_rows_tables", vec!["public.listed", "audit.*"]);
    waltee.start_again();

    primary.sql("UPDATE listed SET stage = 'heard'; DELETE FROM other; DELETE FROM audit.events");
    let scan = "scan[text]:unchanged-toast-datum";
    let update = format!(
        "table public.listed: UPDATE: old-key: id[integer]:1 stage[text]:'filed' {scan} \
         new-tuple: id[integer]:1 stage[text]:'heard' {scan}"
    );
    assert_eq!(
        lines(&waltee, primary.flush())[1..4],
        [
            &update,
            "table public.other: DELETE: id[integer]:1",
            "table audit.events: DELETE: id[integer]:7"
        ]
    );
}

/// A primary that keeps its WAL, with one row in `cases`, and a waltee with a slot.
fn primary_with_a_case() -> (Cluster, Waltee) {
    let primary = Cluster::with_small_segments().setting("wal_keep_size", "1GB");
    let primary = primary.start();
    primary.sql("CREATE TABLE cases (id int PRIMARY KEY, stage text)");
    primary.sql("INSERT INTO cases VALUES (1, 'filed')");
    let waltee = Waltee::builder(&primary).set("keep_history", "0").start();
    format().create_slot(&waltee, "slot");
    (primary, waltee)
}

#[track_caller]
fn assert_whole_delete(primary: &Cluster, waltee: &Waltee) {
    primary.sql("DELETE FROM cases");
    let lines = lines(waltee, primary.flush());
    let delete = "table public.cases: DELETE: id[integer]:1 stage[text]:'filed'";
    assert_eq!(lines[lines.len() - 2], delete);
}

#[test]
fn the_restart_that_turns_them_on_waits_for_a_primary_that_is_away() {
    let (primary, mut waltee) = primary_with_a_case();
    let oldest = || waltee.segments()[0].with_extension("");
    let first = oldest();
    primary.write_filings(4);
    wait_until("the oldest WAL to be trimmed", || oldest() > first);
    waltee.stop();

    primary.hba("host replication all 127.0.0.1/32 reject");
    waltee.set("old_rows", "full");
    waltee.start_again();
    waltee.wait_for_log("there is no stream from the primary yet");
    primary.hba("host replication all 127.0.0.1/32 trust");
    assert_whole_delete(&primary, &waltee);
}

#[test]
fn the_restart_that_follows_a_failover_can_turn_them_on() {
    let (mut primary, mut waltee) = primary_with_a_case();
    let promoted = primary.standby(&waltee);
    promoted.catch_up_with(&primary);
    promoted.promote();
    primary.sql("CHECKPOINT");
    waltee.wait_until_decoded(&primary);
    waltee.stop();
    primary.stop();

    waltee.set("primary", promoted.conninfo());
    waltee.set("old_rows", "full");
    waltee.start_again();
    waltee.wait_for_log("timeline 2 forked");
    assert_whole_delete(&promoted, &waltee);
}

#[test]
fn a_page_that_was_never_imaged_stops_the_consumer() {
    let primary = Cluster::builder().setting("wal_level", "replica").start();
    primary.script(
        "CREATE TABLE cases (id int PRIMARY KEY); INSERT INTO cases VALUES (1); CHECKPOINT;",
    );
    let waltee = Waltee::start(&primary);
    format().create_slot(&waltee, "slot");
    primary.set("full_page_writes", "off");
    primary.script("CHECKPOINT; DELETE FROM cases;");
    let message = format().refusal(&waltee, "slot").message;
    assert!(
        message.contains("public.cases") && message.contains("full_page_writes"),
        "{message}"
    );
}

/// The table has more pages than the mirror's cache.
#[test]
fn under_concurrent_writers_each_old_row_is_the_last_new_one() {
    let primary = Cluster::builder().setting("wal_level", "replica").start();
    primary
        .sql("CREATE TABLE fees (id int PRIMARY KEY, fee int, note text) WITH (fillfactor = 10)");
    let mut waltee = Waltee::builder(&primary).set("old_rows", "full").start();
    format().create_slot(&waltee, "slot");
    primary.sql("INSERT INTO fees SELECT n, 0, repeat('x', 400) FROM generate_series(1, 3000) n");
    primary.write_file(
        "writer.sql",
        "\\set id random(1, 3000)\n\\set dice random(1, 200)
         BEGIN; UPDATE fees SET fee = fee + 1 WHERE id = :id;
         SAVEPOINT s; DELETE FROM fees WHERE id = :id;
         \\if :dice > 40\n ROLLBACK TO s;\n \\endif
         INSERT INTO fees VALUES (:id, :dice, 'anew') ON CONFLICT (id) DO UPDATE SET note = :dice || left(fees.note, 399);
         COMMIT;
         \\if :dice = 1\n CHECKPOINT;\n \\elif :dice = 2\n VACUUM fees;\n \\endif\n",
    );
    for _ in 0..2 {
        let mut pgbench = primary.program("pgbench");
        pgbench.args([
            "-n",
            "-c4",
            &format!("-t{}", scaled(200)),
            &format!("--random-seed={}", rng().u32(..)),
        ]);
        run(pgbench.arg("-f").arg(primary.data().join("writer.sql")));
        waltee.restart();
    }

    let mut rows = BTreeMap::new();
    let id = |row: &str| row.split(' ').next().unwrap().to_owned();
    for line in lines(&waltee, primary.flush()) {
        let Some((operation, rest)) = line
            .strip_prefix("table public.fees: ")
            .and_then(|it| it.split_once(": "))
        else {
            continue;
        };
        let (old, new) = match operation {
            "INSERT" => (None, Some(rest)),
            "DELETE" => (Some(rest), None),
            _ => rest
                .strip_prefix("old-key: ")
                .unwrap()
                .split_once(" new-tuple: ")
                .unzip(),
        };
        old.inspect(|&old| assert_eq!(rows.remove(&id(old)).as_deref(), Some(old)));
        new.inspect(|&new| assert_eq!(rows.insert(id(new), new.to_owned()), None));
    }
    let table = primary.value(
        "SELECT format('id[integer]:%s fee[integer]:%s note[text]:%L', id, fee, note) FROM fees",
    );
    assert_eq!(
        rows,
        table.lines().map(|row| (id(row), row.to_owned())).collect()
    );
}

#[test]
fn schema_events_keep_their_place_around_a_subtransactions_rows() {
    let primary = Cluster::builder().setting("wal_level", "replica").start();
    let waltee = Waltee::start(&primary);
    let json = Format::new("waltee");
    json.create_slot(&waltee, "slot");
    primary.sql("BEGIN; CREATE TABLE t (n int); SAVEPOINT s; INSERT INTO t VALUES (1); RELEASE s; DROP TABLE t; COMMIT");
    let units = json.read(&waltee, "slot", Lsn(0)).until(primary.flush());
    let op = |message: &Message| {
        serde_json::from_slice::<serde_json::Value>(&message.data).unwrap()["op"].clone()
    };
    let ops: Vec<_> = units
        .iter()
        .flat_map(|unit| &unit.messages)
        .map(op)
        .collect();
    assert_eq!(
        ops,
        [
            "begin",
            "table_created",
            "insert",
            "table_dropped",
            "commit"
        ]
    );
}

#[test]
fn a_target_follows_a_primary_at_wal_level_replica() {
    let county = Cluster::builder().setting("wal_level", "replica").start();
    let mut hub = Hub::new([county], Cluster::start()).with_standbys();
    (hub.counties[0].primary).sql(
        "CREATE TABLE cases (id int PRIMARY KEY, stage text);
         INSERT INTO cases SELECT generate_series(1, 500), 'filed'",
    );
    hub.add_target("cir", "source_column = \"county\"");
    hub.start();
    hub.settle("cir");
    hub.counties[0].primary.script(
        "CHECKPOINT; UPDATE cases SET stage = 'heard' WHERE id % 2 = 0;
         UPDATE cases SET id = -id WHERE id % 3 = 0; DELETE FROM cases WHERE id % 5 = 0;",
    );
    hub.settle("cir");
    hub.assert_merged("cases", "id, stage");
}

#[test]
fn part_of_a_key_cannot_be_excluded_whatever_the_old_rows_hold() {
    let primary = Cluster::start();
    primary.sql(
        r#"CREATE TABLE "Party" (no int NOT NULL, ssn text NOT NULL, UNIQUE (no, ssn));
         ALTER TABLE "Party" REPLICA IDENTITY USING INDEX "Party_no_ssn_key";
         CREATE TABLE pair (no int, ssn text, PRIMARY KEY (no, ssn));
         CREATE TABLE single (no int, ssn text PRIMARY KEY);
         ALTER TABLE pair REPLICA IDENTITY FULL; ALTER TABLE single REPLICA IDENTITY FULL"#,
    );
    let mut waltee = (Waltee::builder(&primary).set("old_rows", "full"))
        .set("old_rows_tables", vec![r#"public."Party""#])
        .start();
    format().create_slot(&waltee, "slot");
    primary.sql(r#"INSERT INTO "Party" VALUES (1, 'a'); DELETE FROM "Party""#);
    primary.sql("INSERT INTO pair VALUES (2, 'b'); INSERT INTO single VALUES (3, 'c')");
    for (entry, table) in [
        (r#"public."Party".ssn"#, "Party"),
        ("public.pair.no", "pair"),
    ] {
        waltee.set("exclude", vec![entry]);
        waltee.restart();
        let error = format().refusal(&waltee, "slot");
        assert!(
            error
                .message
                .contains(&format!("key of table public.{table};")),
            "{error}"
        );
    }
    waltee.set("exclude", vec!["public.single.ssn"]);
    waltee.restart();
    let lines = lines(&waltee, primary.flush());
    assert!(
        lines.contains(&"table public.single: INSERT: no[integer]:3".into()),
        "{lines:?}"
    );
}

fn replica_with_slot(schema: &str) -> (Cluster, Waltee) {
    let primary = primary(NEWEST, "replica", "DEFAULT");
    primary.sql(schema);
    let waltee = Waltee::start(&primary);
    format().create_slot(&waltee, "slot");
    (primary, waltee)
}

fn changes(waltee: &Waltee, primary: &Cluster) -> Vec<String> {
    let mut lines = lines(waltee, primary.flush());
    lines.retain(|line| line.starts_with("table"));
    lines
}

/// Native decoding cannot be the oracle for this, since its caches let the later name through.
#[test]
fn a_deferred_row_is_read_as_of_its_own_lsn_across_a_restart() {
    let (primary, mut waltee) = replica_with_slot(
        "CREATE TYPE stage AS ENUM ('filed'); CREATE TABLE cases (id int PRIMARY KEY, stage stage)",
    );
    let (mut clerk, mut dba) = (primary.connect(), primary.connect());
    dba.sql("BEGIN; ALTER TYPE stage RENAME VALUE 'filed' TO 'lodged'");
    clerk.sql("BEGIN; SAVEPOINT s; INSERT INTO cases VALUES (1, 'filed')");
    dba.sql("COMMIT");
    clerk.sql("ALTER TYPE stage RENAME VALUE 'lodged' TO 'entered'; SAVEPOINT s");
    clerk.sql("INSERT INTO cases VALUES (2, 'entered'); ALTER TABLE cases RENAME TO suits");
    // Enough to make the decoder sweep the catalog's history.
    for _ in 0..80 {
        dba.sql("CREATE TEMP TABLE scratch (id int PRIMARY KEY, note text); DROP TABLE scratch");
    }
    waltee.wait_until_decoded(&primary);
    waltee.restart();
    clerk.sql("COMMIT");
    let row = |id, stage| {
        format!("table public.cases: INSERT: id[integer]:{id} stage[public.stage]:'{stage}'")
    };
    let found = changes(&waltee, &primary);
    let qualified: Vec<_> = found
        .iter()
        .map(|it| it.replace("[stage]", "[public.stage]"))
        .collect();
    assert_eq!(qualified, [row(1, "filed"), row(2, "entered")]);
}

#[test]
fn truncates_are_told_apart_by_their_locks() {
    let (primary, waltee) =
        replica_with_slot("CREATE TABLE a (); CREATE TABLE b (); CREATE TABLE c ()");
    primary.sql("BEGIN; TRUNCATE a, b; TRUNCATE c; TRUNCATE c; COMMIT");
    let event = |tables| format!("table {tables}: TRUNCATE: (no-flags)");
    let expected = ["public.a, public.b", "public.c", "public.c"].map(event);
    assert_eq!(changes(&waltee, &primary), expected);
}

#[test]
fn a_delete_whose_value_has_lost_chunks_gives_its_key_or_a_fault() {
    let (primary, mut waltee) = replica_with_slot(
        "CREATE EXTENSION pg_surgery; CREATE TABLE scans (id int PRIMARY KEY, scan text);
         ALTER TABLE scans ALTER scan SET STORAGE external;
         INSERT INTO scans SELECT n, repeat('x', 3000) FROM generate_series(1, 3) n;
         SELECT heap_force_kill(reltoastrelid, '{\"(0,1)\", \"(0,2)\", \"(0,4)\", \"(1,1)\"}')
         FROM pg_class WHERE relname = 'scans'",
    );
    primary.sql("BEGIN; DELETE FROM scans WHERE id < 3; INSERT INTO scans VALUES (4); COMMIT");
    let delete = |id| format!("table public.scans: DELETE: id[integer]:{id}");
    let insert = "table public.scans: INSERT: id[integer]:4 scan[text]:null".to_owned();
    assert_eq!(changes(&waltee, &primary), [delete(1), delete(2), insert]);

    waltee.stop();
    waltee.set("old_rows", "full");
    waltee.start_again();
    primary.sql("DELETE FROM scans WHERE id = 3");
    let refusal = format().refusal(&waltee, "slot").to_string();
    assert!(refusal.contains("lacks TOAST chunks"), "{refusal}");
}

#[test]
fn a_time_at_wal_level_minimal_is_one_gap() {
    let (mut primary, mut waltee) = replica_with_slot("CREATE TABLE statutes (id int)");
    waltee.stop();
    wait_until("waltee's slot is free", || {
        (primary
            .connect()
            .try_sql("SELECT pg_drop_replication_slot('waltee')"))
        .is_ok()
    });
    for settings in [
        ["wal_level = minimal", "max_wal_senders = 0"],
        ["wal_level = replica", "max_wal_senders = 10"],
    ] {
        settings
            .iter()
            .for_each(|it| drop(primary.sql(&format!("ALTER SYSTEM SET {it}"))));
        primary.restart();
        primary.sql("BEGIN; TRUNCATE statutes; INSERT INTO statutes VALUES (1); COMMIT");
    }
    waltee.start_again();
    let refusal = format().refusal(&waltee, "slot").to_string();
    assert!(refusal.contains("wal_level = minimal"), "{refusal}");
    waltee.wait_until_decoded(&primary);
    let history = run(&mut waltee.tool(&["log", "--json"]));
    let count = |op| history.matches(&format!("\"op\":\"{op}\"")).count();
    assert_eq!(
        ["gap", "truncate", "insert"].map(count),
        [1, 1, 1],
        "{history}"
    );
}
