//! What is new in PostgreSQL 19.

use std::{fs, thread};

use crate::support::*;

fn primary(wal_level: &str) -> Cluster {
    let cluster = Cluster::builder().major(19).setting("autovacuum", "off");
    cluster.setting("wal_level", wal_level).start()
}

#[test]
fn publications_leave_out_what_they_except_and_may_have_sequences() {
    let primary = primary("logical");
    primary.sql(
        "CREATE TABLE open (id serial PRIMARY KEY); CREATE TABLE sealed (id int PRIMARY KEY);
         CREATE TABLE heir () INHERITS (sealed);
         CREATE TABLE juvenile (id int PRIMARY KEY) PARTITION BY RANGE (id);
         CREATE TABLE middle PARTITION OF juvenile DEFAULT PARTITION BY RANGE (id); CREATE TABLE leaf PARTITION OF middle DEFAULT;
         CREATE PUBLICATION most FOR ALL TABLES EXCEPT (TABLE sealed, juvenile);
         CREATE PUBLICATION roots FOR ALL SEQUENCES, ALL TABLES EXCEPT (TABLE ONLY sealed) WITH (publish_via_partition_root);
         CREATE PUBLICATION counters FOR ALL SEQUENCES; CREATE PUBLICATION listed FOR TABLE leaf",
    );
    let waltee = Waltee::start(&primary);
    let lists = ["most", "roots", "most,listed,counters"];
    let mut twins = lists.map(|it| Twins::new(&primary, &waltee, Format::pgoutput(it)));
    let write = "INSERT INTO open DEFAULT VALUES; INSERT INTO sealed VALUES (1); INSERT INTO heir VALUES (2);
        INSERT INTO leaf VALUES (3); TRUNCATE open, sealed, juvenile";
    primary.sql(write);
    let inserts = |twins: &mut Twins| {
        twins
            .assert_same()
            .iter()
            .filter(|it| it.data[0] == b'I')
            .count()
    };
    assert_eq!(twins.each_mut().map(inserts), [1, 3, 2]);
    for change in [
        "ALTER PUBLICATION most SET ALL TABLES EXCEPT (TABLE open, juvenile)",
        "ALTER PUBLICATION most SET ALL TABLES; ALTER PUBLICATION roots SET ALL TABLES EXCEPT (TABLE juvenile)",
    ] {
        primary.sql(change);
        primary.sql(write);
        twins.iter_mut().for_each(|it| drop(it.assert_same()));
    }
}

#[test]
fn repack_concurrently_adds_no_change_and_loses_none() {
    for wal_level in ["logical", "replica"] {
        let primary = primary(wal_level);
        primary.sql(
            "CREATE TABLE docket (id int PRIMARY KEY, n int, scan text); ALTER TABLE docket ALTER scan SET STORAGE EXTERNAL;
             INSERT INTO docket SELECT n, 0, repeat('x', n * 10) FROM generate_series(1, 300) n",
        );
        let waltee = Waltee::start(&primary);
        let mut twins = Twins::new(&primary, &waltee, Format::test_decoding());
        let json = Format::new("waltee");
        json.create_slot(&waltee, "json");

        // The lock holds the command up before its last step, so these reach its new file late.
        let mut writer = primary.connect();
        writer.sql("BEGIN; LOCK docket IN ACCESS SHARE MODE");
        thread::scope(|scope| {
            let repack = scope.spawn(|| primary.sql("REPACK (CONCURRENTLY) docket"));
            let waiting =
                "SELECT count(*) FROM pg_locks WHERE relation = 'docket'::regclass AND NOT granted";
            primary.wait_for_value(waiting, "1");
            writer.sql(
                "INSERT INTO docket SELECT n, 0, repeat('y', 3000) FROM generate_series(301, 400) n;
                 UPDATE docket SET n = 1 WHERE id % 3 = 0; DELETE FROM docket WHERE id % 7 = 0; COMMIT",
            );
            repack.join().unwrap();
        });
        primary.sql("UPDATE docket SET n = 2, id = -id WHERE id % 5 = 0; DELETE FROM docket WHERE id % 11 = 0");
        twins.assert_same();
        let units = json.read(&waltee, "json", Lsn(0)).until(primary.flush());
        let lines: Vec<_> = units
            .iter()
            .flat_map(|it| &it.messages)
            .map(Message::text)
            .collect();
        let rewrites: Vec<_> = lines
            .iter()
            .filter(|it| it.contains("table_rewritten"))
            .collect();
        assert!(
            matches!(rewrites[..], [only] if only.contains(r#""recomputed":false"#)),
            "{rewrites:?}"
        );
    }
}

/// The oracle is a second server, at `logical`, that runs the same statements.
#[test]
fn logical_logging_goes_on_and_off_amid_transactions() {
    let (dynamic, steady) = (primary("replica"), primary("logical"));
    let waltee = Waltee::start(&dynamic);
    let format = Format::new("test_decoding").option("include-xids", "off");
    format.create_slot(&waltee, "ours");
    format.create_slot(&steady, "native");
    let mut sessions = [
        [(); 2].map(|()| dynamic.connect()),
        [(); 2].map(|()| steady.connect()),
    ];
    let mut run = |session: usize, sql: &str| {
        sessions
            .iter_mut()
            .for_each(|it| drop(it[session].sql(sql)))
    };
    run(
        0,
        "CREATE TABLE a (id int PRIMARY KEY, note text); CREATE TABLE b (LIKE a INCLUDING ALL)",
    );
    let work = |table: &str| {
        format!(
            "SAVEPOINT s; INSERT INTO {table} SELECT n, md5(n::text) FROM generate_series(1, 5) n;
             ALTER TABLE {table} ADD extra int DEFAULT 7; SAVEPOINT t; UPDATE {table} SET id = -id WHERE id < 3;
             SAVEPOINT u; TRUNCATE {table}; ROLLBACK TO u; DELETE FROM {table} WHERE id = 4;
             ALTER TABLE {table} DROP extra; TRUNCATE {table}; RELEASE s;
             DO $$BEGIN FOR n IN 1..70 LOOP BEGIN INSERT INTO {table} VALUES (n); EXCEPTION WHEN others THEN END; END LOOP; END$$;
             DELETE FROM {table};"
        )
    };
    let mut straddle = |level: &str| {
        run(0, &format!("BEGIN; {}", work("a")));
        thread::scope(|scope| {
            // A slot is not made until the open transaction has ended.
            scope.spawn(|| {
                dynamic.sql(match level {
                    "logical" => "SELECT pg_create_logical_replication_slot('cause', 'pgoutput')",
                    _ => "SELECT pg_drop_replication_slot('cause')",
                })
            });
            dynamic.wait_for_value("SHOW effective_wal_level", level);
            run(1, &format!("BEGIN; {} COMMIT", work("b")));
            run(0, &format!("{} COMMIT", work("a")));
        });
        run(0, &format!("BEGIN; {} COMMIT", work("a")));
    };
    straddle("logical");
    straddle("replica");

    let texts = |units: Vec<Unit>| {
        Vec::from_iter(units.iter().flat_map(|it| &it.messages).map(Message::text))
    };
    let native = texts(format.read(&steady, "native", Lsn(0)).until(steady.flush()));
    let ours = texts(format.read(&waltee, "ours", Lsn(0)).until(dynamic.flush()));
    assert!(native.len() > 1000);
    assert_eq!(ours, native);
}

/// Its first record is then an `XLOG_XACT_ASSIGNMENT` with no xid.
#[test]
fn a_transaction_that_begins_in_nested_savepoints_starts_where_it_does_natively() {
    let primary = primary("replica");
    primary.sql("CREATE TABLE docket (id int)");
    let waltee = Waltee::start(&primary);
    let mut twins = Twins::new(&primary, &waltee, Format::test_decoding());
    primary.sql("BEGIN; SAVEPOINT a; SAVEPOINT b; INSERT INTO docket VALUES (1); COMMIT");
    assert_eq!(twins.assert_same().len(), 3);
}

/// The flag with which a page says so has another bit in 19.
#[test]
fn a_record_that_a_crash_tore_is_passed_over() {
    let mut primary = Cluster::with_small_segments().major(19).start();
    let mut waltee = Waltee::start(&primary);
    let mut twins = Twins::new(&primary, &waltee, Format::test_decoding());
    waltee.stop();
    primary.sql("SELECT pg_logical_emit_message(true, 'torn', repeat('x', 1 << 20))");
    let last = primary.value("SELECT pg_walfile_name(pg_current_wal_insert_lsn())");
    primary.crash();
    fs::remove_file(primary.data().join("pg_wal").join(last)).unwrap();
    primary.start_again();
    waltee.start_again();
    primary.sql("CREATE TABLE docket AS SELECT 1");
    assert_eq!(twins.assert_same().len(), 3);
}

#[test]
fn a_subscriber_gets_sequences_and_no_excepted_table_and_is_told_what_it_cannot_have() {
    let mut centre = Centre::of(Cluster::builder().major(19));
    centre.waltee.set("writes", "primary");
    centre.require_passwords();
    let (primary, subscriber) = (&centre.primary, primary("logical"));
    let tables = "CREATE TABLE open (id serial PRIMARY KEY); CREATE TABLE sealed (id int)";
    subscriber.sql(tables);
    primary.sql(tables);
    let write = "INSERT INTO open DEFAULT VALUES; INSERT INTO sealed VALUES (1)";
    primary.sql(write);
    primary.sql(
        "SELECT setval('open_id_seq', 70);
         CREATE PUBLICATION most FOR ALL SEQUENCES, ALL TABLES EXCEPT (TABLE sealed)",
    );
    subscriber.sql(&format!(
        "CREATE SUBSCRIPTION central CONNECTION '{} password=postgres' PUBLICATION most WITH (retain_dead_tuples)",
        centre.waltee.conninfo()
    ));
    (centre.waltee.process()).wait_for_log("set retain_dead_tuples = false");
    subscriber.sql("ALTER SUBSCRIPTION central DISABLE");
    subscriber.wait_for_value("SELECT count(pid) FROM pg_stat_subscription", "0");
    subscriber.sql("ALTER SUBSCRIPTION central SET (retain_dead_tuples = false)");
    subscriber.sql("ALTER SUBSCRIPTION central ENABLE");
    subscriber.wait_for_value("SELECT last_value FROM open_id_seq", "70");
    centre.primary.sql(write);
    subscriber.wait_for_value("SELECT id FROM open ORDER BY 1", "1\n71");
    assert_eq!(subscriber.value("TABLE sealed"), "");
}
