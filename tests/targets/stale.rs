//! What cannot be followed change by change is copied again, and what must stop stops one table.

use super::*;

#[test]
fn rows_that_change_with_no_row_in_the_wal_are_stale_until_they_are_copied() {
    let setup = format!(
        "{CASES}; CREATE TABLE visits AS SELECT generate_series(1, 5) AS door; CREATE TABLE drafts AS TABLE visits;
        CREATE MATERIALIZED VIEW doors AS TABLE visits; CREATE UNIQUE INDEX ON doors (door); CREATE TABLE gone AS TABLE visits;"
    );
    let mut hub = merged(1, "", &setup);
    hub.counties[0].standby.as_mut().unwrap().stop();
    dane(&hub).script(
        "DELETE FROM visits WHERE door = 1; REFRESH MATERIALIZED VIEW CONCURRENTLY doors; ALTER TABLE drafts SET UNLOGGED;
        DELETE FROM drafts WHERE door = 2; ALTER TABLE gone SET UNLOGGED; INSERT INTO cases VALUES (1, 'open');",
    );
    hub.central
        .wait_for_value("SELECT status FROM cases", "open");
    let stale = serde_json::json!([
        "public.doors",
        "public.drafts",
        "public.gone",
        "public.visits"
    ]);
    wait_for_status(&hub.data_dir(), "stale tables", |status| {
        let source = &status["sources"][0];
        item(&source["consumers"], "name", "cir")["stale_tables"] == stale
            && !item(&source["faults"], "kind", "table_stale").is_null()
    });
    assert_central(&hub, "SELECT count(*) FROM visits, drafts", "25");

    hub.counties[0].standby.as_mut().unwrap().start_again();
    dane(&hub).script("DROP TABLE gone; ALTER TABLE drafts RENAME TO filed; ALTER TABLE filed RENAME door TO room; ALTER TABLE filed SET LOGGED;");
    assert_equal(&hub);
    assert!(!hub.show("cir", "dane").contains("stale"));
    assert_central(&hub, "SELECT to_regclass('drafts') IS NULL", "t");
}

#[test]
fn a_table_that_is_outdated_all_the_time_is_copied_at_a_bounded_rate() {
    let hub = merged(1, "", "CREATE TABLE counter AS SELECT 0 AS n");
    let copies = || {
        hub.process()
            .log()
            .matches("the copy is consistent")
            .count()
    };
    let (started, before, mut session) =
        (std::time::Instant::now(), copies(), dane(&hub).connect());
    wait_until("three more copies", || {
        session.sql("UPDATE counter SET n = n + 1");
        copies() >= before + 3
    });
    assert!(
        started.elapsed().as_secs() >= 2,
        "each copy is followed by a second's rest"
    );
    assert_equal(&hub);
}

#[test]
fn one_table_stops_while_the_others_stream_and_only_its_changes_are_skipped() {
    let mut hub = merged(
        1,
        "",
        &format!(
            "{CASES}; CREATE TABLE fees (id int PRIMARY KEY); CREATE TABLE fines (LIKE fees INCLUDING ALL)"
        ),
    );
    hub.central.sql("ALTER TABLE fees ADD CHECK (id > 0); ALTER TABLE fines ADD CONSTRAINT positive CHECK (id > 0)");
    dane(&hub).script(
        "BEGIN; INSERT INTO cases VALUES (1, 'open'); INSERT INTO fees VALUES (1), (-1); INSERT INTO fines VALUES (-1); COMMIT;
        INSERT INTO fees VALUES (2); ALTER TABLE fines ADD due date DEFAULT '2020-01-01'; INSERT INTO fines VALUES (2); INSERT INTO cases VALUES (2, 'open');",
    );
    hub.central
        .wait_for_value("SELECT count(*) FROM cases", "2");
    hub.kill();
    hub.start();
    let line = wait_for("two stops", || {
        Some(hub.show("cir", "dane")).filter(|it| it.contains("1 more"))
    });
    assert!(line.contains("table public.fees, row (id)=(-1)"), "{line}");
    let refusal = run_failing(&mut hub.target("skip cir --table public.cases"));
    assert!(refusal.contains("no stopped table"), "{refusal}");

    run(&mut hub.target("skip cir --table public.fees"));
    hub.central.wait_for_value("SELECT id FROM fees", "2");
    hub.wait_for_state("cir", "dane", "stopped: transaction");
    hub.central
        .sql("ALTER TABLE fines DROP CONSTRAINT positive");
    run(&mut hub.target("retry cir"));
    hub.settle("cir");
    hub.assert_merged("fines", "id, due");
    let (code, lines) = verify(&hub, "");
    assert_eq!(
        (
            code,
            lines.iter().filter(|it| it["kind"] == "missing").count()
        ),
        (1, 2)
    );
}

#[test]
fn any_row_that_fits_at_the_source_is_copied_and_streamed_in_its_encoding() {
    let cluster = || {
        Cluster::builder()
            .initdb("--encoding=WIN1252")
            .initdb("--locale=C")
            .start()
    };
    let mut hub = Hub::new([cluster()], cluster()).with_standbys();
    let wide =
        Vec::from_iter((0..1500).map(|n| format!("c{n} int DEFAULT -2000000000"))).join(", ");
    // The byte 0x81 has no form in UTF-8.
    let rows = "INSERT INTO wide DEFAULT VALUES; INSERT INTO notes VALUES (convert_from('\\x6181', 'WIN1252'));";
    dane(&hub).script(&format!(
        "CREATE TABLE wide (id serial PRIMARY KEY, {wide}); CREATE TABLE notes (note text); {rows}"
    ));
    hub.add_target("cir", BY_COUNTY);
    hub.start();
    hub.settle("cir");
    dane(&hub).script(&format!("{rows} UPDATE wide SET c1499 = id"));
    hub.settle("cir");
    hub.assert_merged("wide", "id, c0, c200, c1499");
    hub.assert_merged("notes", "convert_to(note, 'WIN1252')");
    assert_eq!(verify(&hub, "").0, 0);
}

#[test]
fn a_copy_and_a_backlog_over_many_tables_stay_within_the_target_s_lock_table() {
    let central = Cluster::builder()
        .setting("max_locks_per_transaction", "10")
        .setting("max_connections", "20");
    let mut hub = Hub::new([Cluster::start()], central.start()).with_standbys();
    let each = |sql: &str| String::from_iter((0..150).map(|n| sql.replace('#', &n.to_string())));
    dane(&hub).script(&each("CREATE TABLE t# (id int PRIMARY KEY, note text);"));
    hub.add_target("cir", BY_COUNTY);
    hub.start();
    hub.settle("cir");
    hub.stop();
    dane(&hub).script(&each("INSERT INTO t# VALUES (#);"));
    hub.start();
    hub.settle("cir");
    assert_eq!(verify(&hub, "").0, 0);
    assert!(!hub.central.log().contains("out of shared memory"));
}
