//! Values that an update leaves alone, from the WAL and from a server's files.

use serde_json::{Value, json};

use super::{LONG, changes, json, parse};
use crate::support::*;

const CASES: &str = "CREATE TABLE cases (id int PRIMARY KEY, fee int, brief text);
    INSERT INTO cases SELECT n, 0, long(300) FROM generate_series(1, 3) n;";

fn primary() -> Cluster {
    let primary = Cluster::builder().setting("autovacuum", "off").start();
    primary.script(&format!("{LONG} {CASES}"));
    primary
}

/// Updates a row, and gives what its new row must then be.
fn update(primary: &Cluster, id: u32) -> Value {
    let sql = format!("UPDATE cases SET fee = fee + 1 WHERE id = {id} RETURNING to_json(cases)");
    serde_json::from_str(&primary.value(&sql)).unwrap()
}

fn updates(lines: Vec<Value>) -> Vec<Value> {
    let updates = lines.into_iter().filter(|it| it["op"] == "update");
    updates.map(|it| it["new"].clone()).collect()
}

fn size(dir: std::path::PathBuf) -> u64 {
    let files = files_under(&dir).into_iter();
    files.map(|it| it.metadata().map_or(0, |it| it.len())).sum()
}

#[test]
fn a_value_is_found_after_the_standby_has_vacuumed_it_away() {
    let primary = primary();
    let standby = primary.standby(&primary);
    let mut waltee = Waltee::builder(&primary).standby(&standby).start();
    json().create_slot(&waltee, "reader");
    waltee.stop();

    let expected = [update(&primary, 1), update(&primary, 3)];
    primary.script(
        "UPDATE cases SET brief = long(400) WHERE id = 1; DELETE FROM cases WHERE id > 1; VACUUM cases;
         INSERT INTO cases SELECT n, 0, long(200) FROM generate_series(4, 9) n; CHECKPOINT;",
    );
    standby.catch_up_with(&primary);
    standby.sql("CHECKPOINT");
    waltee.set("toast", "fill");
    waltee.start_again();
    assert_eq!(updates(changes(&waltee, &primary))[..2], expected);
}

#[test]
fn a_value_that_is_not_there_stays_unchanged_until_a_standby_is_set() {
    let primary = primary();
    primary.sql("CREATE TABLE other AS TABLE cases");
    let builder = Waltee::builder(&primary).set("toast", "fill");
    let mut waltee = builder.set("toast_tables", vec!["public.cases"]).start();
    json().create_slot(&waltee, "reader");
    let check = run(waltee_command()
        .args(["check", "--config"])
        .arg(waltee.config_file()));
    assert!(
        check.contains("the TOAST store takes about 40.0 KiB"),
        "{check}"
    );
    assert!(check.contains("set the source's key standby"), "{check}");

    primary.sql("INSERT INTO cases VALUES (4, 0, long(300))");
    let (_, new) = (update(&primary, 1), update(&primary, 4));
    let lines = changes(&waltee, &primary);
    assert_eq!(lines[1]["unchanged"], json!(["brief"]));
    assert_eq!(lines[2]["new"], new);
    wait_for_fault(&waltee, "toast_missing", "table public.cases");
    wait_for_fault(&waltee, "toast_missing", "set standby");

    let mut standby = primary.standby(&waltee);
    standby.stop();
    waltee.set("standby", standby.conninfo());
    waltee.restart();
    wait_for_fault(&waltee, "toast_unfilled", "cannot be read from the standby");
    standby.start_again();
    wait_for_status(&waltee.data_dir(), "the fill", |status| {
        let toast = &status["sources"][0]["toast"];
        toast["unfilled_tables"] == 0 && toast["values"] == 4
    });
    let old = update(&primary, 1);
    primary.sql("UPDATE other SET fee = 1 WHERE id = 1");
    let lines = changes(&waltee, &primary);
    assert_eq!(lines[3]["new"], old);
    assert_eq!(lines[4]["unchanged"], json!(["brief"]));
}

#[test]
fn values_that_reach_a_file_outside_the_wal_or_the_scope_are_read_when_needed() {
    let mut centre = Centre::start();
    centre.waltee.set("toast", "fill");
    centre.waltee.set("toast_tables", vec!["public.cases"]);
    centre.waltee.restart();
    let Centre {
        primary, waltee, ..
    } = &centre;
    let space = primary.directory("space");
    primary.script(&format!(
        "{LONG} CREATE TABLE drafts (id int PRIMARY KEY, fee int, brief text);
         INSERT INTO drafts VALUES (1, 0, long(300)); CREATE TABLESPACE space LOCATION '{}';",
        space.display()
    ));
    json().create_slot(waltee, "reader");
    let mut expected = Vec::new();
    for step in ["drafts RENAME TO cases", "cases SET TABLESPACE space"] {
        primary.sql(&format!("ALTER TABLE {step}"));
        expected.push(update(primary, 1));
        waltee.wait_until_decoded(primary);
    }
    assert_eq!(updates(changes(waltee, primary)), expected);

    for strategy in ["file_copy", "wal_log"] {
        let mut template = primary.login().database("template1").connect();
        template.sql(&format!(
            "CREATE DATABASE {strategy} TEMPLATE postgres STRATEGY {strategy}"
        ));
        let format = json().database(strategy);
        format.create_slot(waltee, strategy);
        let mut copy = primary.login().database(strategy).connect();
        let brief = copy.value("UPDATE cases SET fee = 9 RETURNING brief");
        let units = format.read(waltee, strategy, Lsn(0)).until(primary.flush());
        let lines = units.iter().flat_map(|it| &it.messages).map(Message::text);
        let lines = parse(&Vec::from_iter(lines).join("\n"));
        assert_eq!(lines[0]["new"]["brief"], brief);
    }
}

#[test]
fn a_value_is_stored_once_and_freed_when_no_row_and_no_change_needs_it() {
    let primary = Cluster::builder().setting("autovacuum", "off").start();
    let builder = Waltee::builder(&primary).set("toast", "fill");
    let waltee = builder.set("keep_history", "0s").start();
    let (store, log) = (
        waltee.source_dir().join("toast"),
        waltee.source_dir().join("log"),
    );
    json().create_slot(&waltee, "reader");
    primary.script(&format!(
        "{LONG} CREATE TABLE cases (id int PRIMARY KEY, fee int, brief text);
         ALTER TABLE cases ALTER brief SET STORAGE external;
         INSERT INTO cases VALUES (1, 0, long(1000)), (2, 0, long(30000));"
    ));
    let expected: Vec<_> = (0..20).map(|_| update(&primary, 1)).collect();
    waltee.wait_until_decoded(&primary);
    assert!((96 * 31_000..97 * 31_000).contains(&size(store.clone())));
    assert!(size(log) < 20_000);

    // The reader has yet to be given what these remove.
    primary.script(
        "BEGIN; INSERT INTO cases VALUES (3, 0, long(20000)); ROLLBACK;
         DELETE FROM cases WHERE id = 2; VACUUM FULL cases;",
    );
    wait_for_status(&waltee.data_dir(), "a checkpoint", |it| {
        it["sources"][0]["toast"]["values"] == 1
    });
    assert_eq!(updates(changes(&waltee, &primary)), expected);

    let end = primary.flush();
    let mut units = json().read(&waltee, "reader", Lsn(0));
    units.until(end);
    units.finish(end);
    wait_until("the store to shrink", || size(store.clone()) < 2 * 96_100);
    let last = update(&primary, 1);
    assert_eq!(updates(changes(&waltee, &primary)), [last]);
}

/// `VACUUM FULL` keeps a value's OID, and here gives it other bytes, since it now packs them.
#[test]
fn a_value_that_takes_the_oid_of_another_is_not_taken_for_it() {
    let primary = Cluster::start();
    let waltee = Waltee::builder(&primary).set("toast", "fill").start();
    json().create_slot(&waltee, "reader");
    primary.script(&format!(
        "{LONG} CREATE TABLE cases (id int PRIMARY KEY, fee int, brief text);
         ALTER TABLE cases ALTER brief SET STORAGE external; INSERT INTO cases VALUES (1, 0, long(300));"
    ));
    let stored = "SELECT pg_column_toast_chunk_id(brief), pg_column_compression(brief) FROM cases";
    let (before, first) = (primary.sql(stored).text(), update(&primary, 1));
    primary.script("ALTER TABLE cases ALTER brief SET STORAGE extended; VACUUM FULL cases;");
    let (after, second) = (primary.sql(stored).text(), update(&primary, 1));
    assert_eq!(after, before + "pglz");
    assert_eq!(updates(changes(&waltee, &primary)), [first, second]);
}

#[test]
fn an_archive_replays_with_the_values_in_its_base_backup() {
    let primary = Cluster::builder()
        .setting("wal_level", "replica")
        .setting("wal_keep_size", "1GB");
    let primary = primary.start();
    primary.script(&format!("{LONG} {CASES}"));
    let backup = primary.backup(&primary, &[]);
    let space = primary.directory("space");
    let mut expected = vec![update(&primary, 1)];
    primary.script(&format!(
        "CREATE TABLESPACE space LOCATION '{}'; ALTER TABLE cases SET TABLESPACE space;",
        space.display()
    ));
    expected.push(update(&primary, 2));
    primary.script("DROP TABLE cases; SELECT pg_switch_wal();");
    let archive = scratch();
    let last = primary.value("SELECT pg_walfile_name(pg_current_wal_lsn() - 100)");
    for file in files_under(&primary.data().join("pg_wal")) {
        let name = file.file_name().unwrap().to_str().unwrap();
        if name.len() == last.len() && *name <= *last {
            std::fs::copy(&file, archive.path().join(name)).unwrap();
        }
    }
    let mut replay = waltee_command();
    replay
        .args(["replay", "--toast=fill", "--backup"])
        .arg(backup.data());
    assert_eq!(
        updates(parse(&run(replay.arg("--wal").arg(archive.path())))),
        expected
    );
}

#[test]
fn orphans_keep_their_values_and_the_new_timeline_has_its_own() {
    let mut primary = primary();
    let mut waltee = Waltee::builder(&primary).set("toast", "fill").start();
    json().create_slot(&waltee, "reader");
    primary.sql("INSERT INTO cases VALUES (4, 0, long(300))");
    let promoted = primary.standby(&waltee);
    promoted.catch_up_with(&primary);
    promoted.set("primary_conninfo", "");
    promoted.wait_for_value("SELECT count(*) FROM pg_stat_wal_receiver", "0");
    let mut orphans = vec![update(&primary, 4)];
    primary.sql("DELETE FROM cases WHERE id = 4; INSERT INTO cases VALUES (5, 0, long(300))");
    orphans.push(update(&primary, 5));
    waltee.wait_until_decoded(&primary);

    primary.crash();
    promoted.promote();
    promoted.sql("INSERT INTO cases VALUES (5, 0, long(300))");
    let expected = [update(&promoted, 4), update(&promoted, 5)];
    waltee.set("primary", promoted.conninfo());
    waltee.restart();
    waltee.wait_for_log("read them with");
    waltee.wait_until_decoded(&promoted);
    assert_eq!(updates(changes(&waltee, &promoted)), expected);
    let dir = waltee.source_dir().join("orphans/00000002");
    assert_eq!(
        updates(parse(&run(waltee_command().arg("replay").arg(dir)))),
        orphans
    );
}

#[test]
fn a_damaged_value_stops_its_reader() {
    let primary = Cluster::start();
    let waltee = Waltee::builder(&primary).set("toast", "fill").start();
    json().create_slot(&waltee, "reader");
    primary.script(&format!("{LONG} {CASES}"));
    waltee.wait_until_decoded(&primary);
    flip_byte(&files_under(&waltee.source_dir().join("toast"))[0], 100);
    let refusal = json().refusal(&waltee, "reader").message;
    assert!(
        refusal.contains("toast/") && refusal.contains("fails its checksum"),
        "{refusal}"
    );
}

#[test]
fn a_damaged_value_that_no_change_needs_is_read_again() {
    let mut centre = Centre::start();
    centre.waltee.set("toast", "fill");
    centre.waltee.restart();
    let (primary, waltee) = (&centre.primary, &centre.waltee);
    primary.script(&format!(
        "{LONG} {CASES} INSERT INTO cases VALUES (4, 0, long(40000))"
    ));
    waltee.wait_until_decoded(primary);
    json().create_slot(waltee, "reader");
    flip_byte(&files_under(&waltee.source_dir().join("toast"))[0], 100);
    primary.sql("DELETE FROM cases WHERE id = 4");
    waltee.wait_for_log("fails its checksum");
    let expected = [update(primary, 1), update(primary, 2)];
    assert_eq!(updates(changes(waltee, primary)), expected);
}

#[test]
fn an_update_that_is_rolled_back_misses_nothing() {
    let primary = primary();
    primary.sql("CREATE TABLE other AS TABLE cases");
    let waltee = Waltee::builder(&primary).set("toast", "fill").start();
    json().create_slot(&waltee, "reader");
    primary.script(
        "BEGIN; SAVEPOINT s; UPDATE cases SET fee = 1; ROLLBACK TO s; UPDATE other SET fee = 1; COMMIT;",
    );
    wait_for_fault(&waltee, "toast_missing", "table public.other");
    assert!(!waltee.log().contains("public.cases"), "{}", waltee.log());
}

#[test]
fn an_open_transaction_keeps_no_value_that_it_does_not_refer_to() {
    let primary = Cluster::builder().setting("autovacuum", "off").start();
    let builder = Waltee::builder(&primary).set("toast", "fill");
    let waltee = builder.set("keep_history", "0s").start();
    primary.script(&format!(
        "{LONG} CREATE TABLE t (n int); CREATE TABLE cases (brief text);
         ALTER TABLE cases ALTER brief SET STORAGE external;"
    ));
    waltee.wait_until_decoded(&primary);
    primary.sql("INSERT INTO cases VALUES (long(30000))");
    waltee.wait_until_decoded(&primary);
    json().create_slot(&waltee, "reader");
    primary.script("INSERT INTO t VALUES (1); VACUUM FULL cases;");
    let store = waltee.source_dir().join("toast");
    wait_for_status(&waltee.data_dir(), "the copy", |it| {
        it["sources"][0]["toast"]["values"] == 1
    });
    let mut open = primary.connect();
    open.sql("BEGIN; INSERT INTO t VALUES (2)");
    primary.sql("DROP TABLE cases");
    wait_for_status(&waltee.data_dir(), "the drop", |it| {
        it["sources"][0]["toast"]["values"] == 0
    });
    let mut units = json().read(&waltee, "reader", Lsn(0));
    let end = primary.flush();
    units.until(end);
    units.finish(end);
    wait_until("the store to empty", || size(store.clone()) == 0);
}

#[test]
fn a_store_that_outgrows_the_disk_stops_nothing() {
    let primary = crate::disk_space::small_cluster();
    let builder = Waltee::builder(&primary).set("toast", "fill");
    let (waltee, _disk) = Disk::start_small(builder.set("max_size", "4MiB"), 16 << 20);
    waltee.wait_for_log("decoding from");
    primary.script(&format!(
        "{LONG} CREATE TABLE cases (id int PRIMARY KEY, fee int, brief text);
         ALTER TABLE cases ALTER brief SET STORAGE external; CREATE TABLE sample AS SELECT long(1000);"
    ));
    for id in 0..200 {
        primary.sql(&format!(
            "INSERT INTO cases SELECT {id}, 0, long || '' FROM sample"
        ));
    }
    waltee.wait_until_decoded(&primary);
    json().create_slot(&waltee, "reader");
    let (first, _) = (update(&primary, 0), update(&primary, 199));
    let lines = changes(&waltee, &primary);
    assert_eq!(lines[0]["new"], first);
    assert_eq!(lines[1]["unchanged"], json!(["brief"]));
    wait_for_fault(&waltee, "toast_missing", "no room");
}
