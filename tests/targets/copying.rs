//! The initial copy, and later ones.

use super::*;

#[test]
fn a_copy_that_is_cut_off_keeps_its_chunks_and_shows_nothing_until_it_is_consistent() {
    let mut hub = hub(1);
    // With one row to a page, `exhibits` has three chunks.
    dane(&hub).script(
        "CREATE TABLE exhibits (id int, body text) WITH (fillfactor = 10);
        ALTER TABLE exhibits REPLICA IDENTITY FULL;
        INSERT INTO exhibits SELECT n, repeat('x', 500) FROM generate_series(1, 2500) n;",
    );
    hub = hub.with_standbys();
    hub.add_target(
        "cir",
        &format!("{BY_COUNTY}\nworkers = 2\ntables = ['public.none']"),
    );
    hub.start();
    hub.settle("cir");
    hub.stop();
    hub.central.script(
        "CREATE FUNCTION gate() RETURNS trigger LANGUAGE plpgsql AS
            $$ BEGIN PERFORM pg_advisory_xact_lock_shared(NEW.number); RETURN NEW; END $$;
        CREATE TRIGGER gate BEFORE INSERT ON waltee.chunks FOR EACH ROW EXECUTE FUNCTION gate();
        ALTER TABLE waltee.chunks ENABLE ALWAYS TRIGGER gate;",
    );
    let mut gate = hub.central.connect();
    gate.sql("SELECT pg_advisory_lock(1)");
    hub.sections = hub.sections.replace("public.none", "public.*");
    hub.start();
    let done = "SELECT string_agg(number::text, ' ' ORDER BY number) FROM waltee.chunks";
    wait_until("two chunks", || hub.central.sql(done).text() == "0 2");
    hub.wait_for_state("cir", "dane", "copying: 11.5 MiB of 19.5 MiB");
    assert_central(&hub, "SELECT to_regclass('exhibits') IS NULL", "t");
    hub.kill();
    let stage = hub
        .central
        .value("SELECT 'waltee.stage_' || id FROM waltee.copies");
    // A row that is copied again would lose this mark.
    hub.central
        .sql(&format!("UPDATE {stage} SET c1 = 'kept' WHERE c0 = '7'"));
    hub.central.crash();
    hub.central.start_again();

    dane(&hub).script(
        "UPDATE exhibits SET body = 'changed' WHERE id IN (1, 1500, 2400);
        DELETE FROM exhibits WHERE id IN (2, 1501, 2401); VACUUM exhibits;
        INSERT INTO exhibits VALUES (0, 'new'), (0, 'new');",
    );
    hub.start();
    hub.settle("cir");
    assert_central(&hub, "SELECT body FROM exhibits WHERE id = 7", "kept");
    hub.assert_merged("exhibits", "id, CASE id WHEN 7 THEN '' ELSE body END");
    assert_central(
        &hub,
        "SELECT count(*) FROM pg_tables WHERE tablename LIKE 'stage%'",
        "0",
    );
}

#[test]
fn tables_that_come_into_scope_or_are_rewritten_are_copied_by_themselves() {
    let mut hub = hub(2).with_standbys();
    everywhere(
        &hub,
        &format!(
            "{CASES}; INSERT INTO cases VALUES (1, 'open');
            CREATE TABLE fees (id int PRIMARY KEY, amount int); INSERT INTO fees VALUES (1, 5);
            CREATE SCHEMA drafts; CREATE TABLE drafts.rooms AS SELECT 1 AS id;
            CREATE TABLE events (year int PRIMARY KEY) PARTITION BY LIST (year);
            CREATE TABLE drafts.events_1 PARTITION OF events FOR VALUES IN (1);
            INSERT INTO events VALUES (1);
            CREATE UNLOGGED TABLE scratch AS SELECT 1 AS id;"
        ),
    );
    hub.add_target("cir", &format!("{BY_COUNTY}\ntables = ['public.*']"));
    hub.start();
    hub.settle("cir");
    let tables = "SELECT string_agg(tablename, ' ' ORDER BY tablename) FROM pg_tables \
        WHERE schemaname IN ('public', 'drafts')";
    assert_central(&hub, tables, "cases events events_1 fees");
    let untouched = "SELECT xmin FROM cases UNION ALL SELECT xmin FROM fees WHERE county = 'rock'";
    let before = hub.central.sql(untouched).text();

    everywhere(
        &hub,
        "ALTER TABLE drafts.rooms SET SCHEMA public; ALTER TABLE scratch SET LOGGED;
        CREATE TABLE drafts.events_2 PARTITION OF events FOR VALUES IN (2);
        INSERT INTO events VALUES (2); VACUUM FULL cases;",
    );
    dane(&hub).script(
        "ALTER TABLE fees ALTER amount TYPE int USING amount * 100; INSERT INTO fees VALUES (2, 7)",
    );
    hub.settle("cir");
    hub.assert_merged("fees", "id, amount");
    hub.assert_merged("rooms", "id");
    hub.assert_merged("scratch", "id");
    hub.assert_merged("drafts.events_1", "year");
    hub.assert_merged("drafts.events_2", "year");
    hub.assert_merged("events", "year");
    assert_central(&hub, untouched, &before);

    everywhere(
        &hub,
        "CREATE MATERIALIZED VIEW dues AS TABLE fees; CREATE UNIQUE INDEX ON dues (id)",
    );
    hub.settle("cir");
    hub.assert_merged("dues", "id, amount");
    dane(&hub).script("UPDATE fees SET amount = 0; REFRESH MATERIALIZED VIEW CONCURRENTLY dues");
    hub.settle("cir");
    hub.assert_merged("dues", "id, amount");
}

#[test]
fn rows_that_waltee_did_not_write_are_replaced_only_on_request() {
    let mut hub = hub(1).with_standbys();
    dane(&hub).sql(&format!("{CASES}; INSERT INTO cases VALUES (1, 'open')"));
    hub.central
        .sql(&format!("{CASES}; INSERT INTO cases VALUES (2, 'local')"));
    hub.add_target("cir", "");
    hub.start();
    let line = hub.wait_for_state("cir", "dane", "stopped");
    assert!(
        line.contains("rows that this target did not write"),
        "{line}"
    );
    assert_central(&hub, "TABLE cases", "2|local");
    run(&mut hub.target("recopy cir"));
    hub.settle("cir");
    assert_central(&hub, "TABLE cases", "1|open");
}

#[test]
fn without_a_standby_the_copy_says_what_it_needs_and_new_tables_stream() {
    let mut hub = hub(1);
    hub.add_target("cir", "");
    hub.start();
    hub.wait_for_state("cir", "dane", "set standby for the source");
    dane(&hub).sql(&format!("{CASES}; INSERT INTO cases VALUES (1, 'open')"));
    hub.central
        .wait_for_value("SELECT to_regclass('cases') IS NOT NULL", "t");
    assert_central(&hub, "TABLE cases", "1|open");
}

#[test]
fn a_column_that_is_renamed_during_a_copy_keeps_its_values() {
    let mut hub = hub(1).with_standbys();
    dane(&hub).sql(&format!("{CASES}; INSERT INTO cases VALUES (1, 'open')"));
    hub.add_target("cir", BY_COUNTY);
    hub.start();
    hub.settle("cir");
    // This holds the copy between its snapshot and its first chunk.
    let mut gate = hub.central.connect();
    gate.sql("BEGIN; LOCK waltee.copies IN SHARE MODE");
    run(&mut hub.target("recopy cir --source dane --table public.cases"));
    let held =
        "SELECT count(*) FROM pg_locks WHERE relation = 'waltee.copies'::regclass AND NOT granted";
    hub.central.wait_for_value(held, "1");
    dane(&hub).sql("ALTER TABLE cases RENAME status TO former; ALTER TABLE cases ADD status text");
    let replayed = "SELECT count(*) FROM pg_attribute WHERE attname = 'former'";
    let standby = hub.counties[0].standby.as_ref().unwrap();
    standby.wait_for_value(replayed, "1");
    gate.sql("COMMIT");
    hub.settle("cir");
    hub.assert_merged("cases", "case_no, former, status");
}
