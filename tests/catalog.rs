//! Seeding the catalog, and keeping it through what the WAL does not spell out.

use crate::support::*;

const TABLE: &str = "CREATE TABLE foo (id int PRIMARY KEY, f1 int)";

#[test]
fn a_row_is_read_with_its_own_transactions_ddl() {
    let primary = Cluster::start();
    primary.sql("CREATE TABLE foo (f1 int)");
    let waltee = Waltee::start(&primary);
    let mut twins = Twins::new(&primary, &waltee, Format::test_decoding());
    primary.script(
        "BEGIN; ALTER TABLE foo RENAME f1 TO f2; INSERT INTO foo(f2) VALUES (1); COMMIT;
         CREATE TABLE bar AS SELECT f2 + 1 AS next FROM foo;",
    );
    let lines: Vec<_> = twins.assert_same().iter().map(Message::text).collect();
    assert_eq!(lines[1], "table public.foo: INSERT: f2[integer]:1");
    assert_eq!(lines[4], "table public.bar: INSERT: next[integer]:2");
}

#[test]
fn the_catalog_is_read_from_the_standby_or_else_from_the_primary() {
    let primary = Cluster::start();
    primary.sql(TABLE);
    let mut standby = primary.standby(&primary);
    primary.sql("ALTER TABLE foo RENAME f1 TO f2");
    primary.sql("VACUUM FULL pg_attribute");
    for (round, reads_standby) in [true, false].into_iter().enumerate() {
        let builder = Waltee::builder(&primary).set("slot", format!("waltee_{round}"));
        let waltee = builder.standby(&standby).start();
        let read = waltee.wait_for_log(": read the catalog from");
        let server = if reads_standby { &standby } else { &primary };
        assert!(read.contains(&format!(":{}:", server.port())), "{read}");

        let mut twins = Twins::new(&primary, &waltee, Format::test_decoding());
        primary.sql(&format!("INSERT INTO foo VALUES ({round}, 1)"));
        twins.assert_same();
        if reads_standby {
            standby.stop();
        }
    }
}

#[test]
fn an_old_prepared_transaction_is_named_and_its_ddl_counts_once_it_commits() {
    for major in server_majors() {
        let mut primary = Cluster::builder().major(major).start();
        primary.sql(TABLE);
        // The lock makes the updated row's xmax a multixact, and the restart puts that on disk.
        primary.script(
            "BEGIN; SELECT FROM pg_class WHERE relname = 'foo' FOR KEY SHARE; PREPARE TRANSACTION 'lock';
             BEGIN; ALTER TABLE foo ADD f3 text DEFAULT 'x'; INSERT INTO foo VALUES (1);
             PREPARE TRANSACTION 'ddl';
             COMMIT PREPARED 'lock';",
        );
        let xid = primary.value("SELECT transaction FROM pg_prepared_xacts");
        primary.restart();

        let waltee = Waltee::start(&primary);
        waltee.wait_for_log(&format!("the stream starts when transaction {xid} ends"));
        primary.sql("COMMIT PREPARED 'ddl'");
        let mut twins = Twins::new(&primary, &waltee, Format::test_decoding());
        primary
            .script("INSERT INTO foo VALUES (2); ALTER TABLE foo RENAME TO bar; DELETE FROM bar;");
        assert!(twins.assert_same()[1].text().ends_with("f3[text]:'x'"));
    }
}

#[test]
fn a_new_database_inherits_none_of_its_templates_aborted_ddl() {
    let primary = Cluster::start();
    primary.sql("CREATE DATABASE model");
    let in_model = |sql: &str| primary.login().database("model").connect().sql(sql);
    in_model(TABLE);
    in_model("BEGIN; ALTER TABLE foo ADD before_the_seed int; ROLLBACK");
    let waltee = Waltee::start(&primary);
    Format::test_decoding().create_slot(&waltee, "once_seeded");
    in_model("VACUUM FULL pg_namespace");
    in_model("BEGIN; ALTER TABLE foo RENAME f1 TO after_the_seed; ROLLBACK");
    primary.sql("CREATE DATABASE county TEMPLATE model STRATEGY wal_log");

    let mut twins = Twins::new(
        &primary,
        &waltee,
        Format::test_decoding().database("county"),
    );
    let mut county = primary.login().database("county").connect();
    county.sql("INSERT INTO foo VALUES (1, 2); ALTER TABLE foo ADD x int; UPDATE foo SET x = 3");
    twins.assert_same();
}

#[test]
fn ddl_that_a_crash_cut_short_never_counts() {
    let mut primary = Cluster::start();
    primary.sql(TABLE);
    let waltee = Waltee::start(&primary);
    let mut twins = Twins::new(&primary, &waltee, Format::test_decoding());
    let mut doomed = primary.connect();
    doomed.sql("BEGIN; SAVEPOINT s; ALTER TABLE foo RENAME f1 TO lost; INSERT INTO foo VALUES (1)");
    primary.flush();
    primary.crash();
    primary.start_again();
    primary.script(
        "INSERT INTO foo VALUES (1); ALTER TABLE foo RENAME f1 TO f2; UPDATE foo SET f2 = 2;",
    );
    twins.assert_same();
}

#[test]
fn once_seeded_the_catalog_needs_no_page_images() {
    let primary = Cluster::start();
    primary.sql(TABLE);
    let waltee = Waltee::start(&primary);
    let mut twins = Twins::new(&primary, &waltee, Format::test_decoding());
    primary.set("full_page_writes", "off");
    primary.script("CHECKPOINT; ALTER TABLE foo RENAME f1 TO f2; INSERT INTO foo VALUES (1, 2);");
    twins.assert_same();
}

#[test]
fn without_its_checkpoints_waltee_seeds_again_and_admits_the_gap() {
    let primary = Cluster::start();
    primary.sql(TABLE);
    let mut waltee = Waltee::start(&primary);
    let format = Format::test_decoding();
    format.create_slot(&waltee, "early");
    waltee.stop();
    std::fs::remove_dir_all(waltee.source_dir().join("checkpoints")).unwrap();
    primary.sql("INSERT INTO foo VALUES (1)");
    waltee.start_again();

    let mut twins = Twins::new(&primary, &waltee, format.clone());
    primary.sql("INSERT INTO foo VALUES (2)");
    twins.assert_same();
    let refusal = format.refusal(&waltee, "early");
    assert!(
        refusal.message.contains("read the catalog anew"),
        "{refusal:?}"
    );
}

#[test]
fn xids_wrap_around_inside_a_transaction() {
    let mut primary = Cluster::start();
    primary.sql(TABLE);
    primary.sql("VACUUM FREEZE");
    primary.stop();
    let start = (u32::MAX - 20).to_string();
    let mut reset = primary.server_program("pg_resetwal");
    run(reset.args(["-x", &start, "-u", &start]).arg(primary.data()));
    primary.write_file("pg_xact/0FFF", vec![0; 256 << 10]);
    primary.start_again();

    let waltee = Waltee::start(&primary);
    let mut twins = Twins::new(&primary, &waltee, Format::test_decoding());
    primary.sql(
        "DO $$ BEGIN FOR n IN 1..40 LOOP BEGIN
             EXECUTE format('ALTER TABLE foo ADD c%s int', n);
             INSERT INTO foo VALUES (n, 1 / (n % 3));
         EXCEPTION WHEN division_by_zero THEN END; END LOOP; END $$",
    );
    assert_eq!(twins.assert_same().len(), 2 + 27);
    assert_eq!(primary.value("SELECT txid_current() >> 32"), "1");
}

#[test]
fn aborted_ddl_that_the_seed_knew_by_hint_bits_stays_aborted_on_a_server_without_them() {
    let mut primary = Cluster::start();
    primary.sql("CREATE DATABASE model");
    let promoted = primary.standby(&primary);
    let mut model = primary.login().database("model").connect();
    model.sql(TABLE);
    model.sql("BEGIN; ALTER TABLE foo ADD undone int; ROLLBACK");
    model.sql("SELECT count(attcompression) FROM pg_attribute; SELECT count(relam) FROM pg_class");
    primary.sql("CHECKPOINT");
    let mut waltee = Waltee::start(&primary);
    Format::test_decoding().create_slot(&waltee, "once_seeded");
    primary.stop();
    promoted.promote();
    waltee.set("primary", promoted.conninfo());
    waltee.restart();

    promoted.sql("CREATE DATABASE county TEMPLATE model");
    promoted.wait_until_acknowledged();
    let format = Format::test_decoding().database("county");
    let mut twins = Twins::new(&promoted, &waltee, format);
    let mut county = promoted.login().database("county").connect();
    county.sql("INSERT INTO foo VALUES (1, 2)");
    twins.assert_same();
}

#[test]
fn an_index_may_have_the_file_number_of_another_databases_catalog() {
    let mut primary = Cluster::start();
    primary.sql("CREATE DATABASE model");
    primary.sql("VACUUM FULL pg_namespace");
    let number = primary.value("SELECT pg_relation_filenode('pg_namespace')");
    let mut model = primary.login().database("model").connect();
    model.sql("CREATE TABLE foo AS SELECT 1 AS id");
    primary.stop();
    // As when the counter has wrapped around.
    let mut reset = primary.server_program("pg_resetwal");
    let before = (number.parse::<u32>().unwrap() - 1).to_string();
    run(reset.args(["-o", &before]).arg(primary.data()));
    primary.start_again();
    let mut model = primary.login().database("model").connect();
    model.sql("CREATE INDEX ON foo (id); CREATE INDEX ON foo (id)");
    let owner = format!("SELECT relkind FROM pg_class WHERE relfilenode = {number}");
    assert_eq!(model.value(&owner), "i");
    drop(model);

    let waltee = Waltee::start(&primary);
    let mut twins = Twins::new(&primary, &waltee, Format::test_decoding());
    primary.sql("CREATE DATABASE county TEMPLATE model");
    primary.sql("CREATE TABLE bar AS SELECT 1 AS id");
    twins.assert_same();
}
