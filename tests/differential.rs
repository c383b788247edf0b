//! Concurrent workloads, on which waltee must agree with native decoding.

use std::fs;

use crate::support::*;

const PGBENCH_DDL: &str = "
BEGIN;
ALTER TABLE pgbench_history ADD note text DEFAULT 'added';
INSERT INTO pgbench_history (tid) VALUES (0);
ALTER TABLE pgbench_history RENAME note TO remark;
UPDATE pgbench_history SET remark = 'renamed' WHERE tid = 0;
ALTER TABLE pgbench_history DROP remark;
CREATE TABLE latest AS SELECT * FROM pgbench_history WHERE tid = 0;
DELETE FROM pgbench_history WHERE tid = 0;
DROP TABLE latest;
COMMIT;
VACUUM FULL pgbench_tellers;";

#[test]
fn pgbench_with_concurrent_ddl_feeds_a_standby_and_both_formats_over_one_stream() {
    for major in server_majors() {
        let primary = Cluster::builder().major(major).start();
        run(primary.program("pgbench").args(["--initialize", "--quiet"]));
        primary.sql(
            "ALTER TABLE pgbench_history REPLICA IDENTITY FULL;
             CREATE PUBLICATION everything FOR ALL TABLES",
        );
        let waltee = Waltee::start(&primary);
        let standby = primary.standby(&waltee);
        let mut live = Twins::new(&primary, &waltee, Format::pgoutput("everything"));
        let mut late = Twins::new(&primary, &waltee, Format::test_decoding());

        let (scripts, transactions) = (scratch(), scaled(400));
        fs::write(scripts.path().join("ddl.sql"), PGBENCH_DDL).unwrap();
        let mut pgbench = primary.program("pgbench");
        pgbench.current_dir(&scripts);
        pgbench.args(["--builtin=tpcb-like@30", "--file=ddl.sql@1"]);
        pgbench.args(["--client=4", &format!("--transactions={transactions}")]);
        let messages = live.assert_same_during(|| drop(run(&mut pgbench)));
        assert!(messages > 4 * transactions * 5);
        let decoded = late.assert_same();
        assert!(decoded.iter().any(|m| m.text().contains("remark[text]")));

        standby.catch_up_with(&primary);
        for table in ["accounts", "branches", "tellers", "history"] {
            let digest = format!(
                "SELECT count(*), md5(string_agg(t::text, '' ORDER BY t)) FROM pgbench_{table} t"
            );
            assert_eq!(standby.value(&digest), primary.value(&digest));
        }

        let _consumers = (live.read_waltee(), late.read_waltee());
        let streaming = "SELECT status FROM pg_stat_wal_receiver";
        assert_eq!(standby.value(streaming), "streaming");
        let senders = "SELECT slot_name FROM pg_stat_replication
                       LEFT JOIN pg_replication_slots ON active_pid = pid";
        primary.wait_for_value(senders, "waltee");
    }
}

#[test]
fn random_interleavings() {
    let mut rng = rng();
    for major in server_majors() {
        let primary = Cluster::builder().major(major).start();
        let mut workload = Interleaving::new(&primary, rng.fork());
        let waltee = Waltee::start(&primary);
        let mut live = Twins::new(&primary, &waltee, Format::test_decoding());
        let mut late = Twins::new(&primary, &waltee, Format::pgoutput("everything"));

        let messages = live.assert_same_during(|| workload.run(scaled(3000)));
        println!("PostgreSQL {major}: {messages} messages agree");
        late.assert_same();
    }
}

#[test]
fn random_interleavings_in_two_phases() {
    let primary = Cluster::start();
    let mut workload = Interleaving::new(&primary, rng());
    workload.rolls_back_prepared = false;
    let waltee = Waltee::start(&primary);
    let mut twins = Twins::new(&primary, &waltee, Format::test_decoding().two_phase());

    workload.run(scaled(2000));
    let messages = twins.assert_same();
    assert!(messages.iter().any(|m| m.data.starts_with(b"PREPARE")));
}

#[test]
fn a_catalog_seeded_amid_random_work_is_exact() {
    let primary = Cluster::start();
    let mut workload = Interleaving::new(&primary, rng());
    let slots = "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots";
    for _round in 0..scaled(3) {
        let waltee = std::thread::scope(|scope| {
            let starting = scope.spawn(|| {
                let waltee = Waltee::start(&primary);
                Format::test_decoding().create_slot(&waltee, "once_seeded");
                waltee
            });
            while !starting.is_finished() {
                workload.step();
            }
            starting.join().unwrap()
        });
        // A native slot that is created amid DDL can miss some of it, and is then no oracle.
        workload.finish();
        let mut twins = Twins::new(&primary, &waltee, Format::test_decoding());
        workload.run(400);
        twins.assert_same();

        drop(waltee);
        primary.wait_for_value("SELECT bool_or(active) FROM pg_replication_slots", "f");
        primary.sql(slots);
    }
}

#[test]
fn databases_are_created_renamed_moved_and_dropped_while_streaming() {
    for major in server_majors() {
        let primary = Cluster::builder().major(major).start();
        let waltee = Waltee::start(&primary);
        // A database may be younger than a waltee that is still starting.
        primary.sql("CREATE DATABASE model TEMPLATE template0");
        waltee.login().database("model").logical().connect();
        let mut bystander = Twins::new(&primary, &waltee, Format::test_decoding());
        let vault = primary.directory("vault").display().to_string();
        primary.sql(&format!("CREATE TABLESPACE vault LOCATION '{vault}'"));

        let sql_in =
            |database: &str, sql: &str| primary.login().database(database).connect().sql(sql);
        let assert_decoded = |database: &str| {
            let format = Format::test_decoding().database(database);
            let mut twins = Twins::new(&primary, &waltee, format);
            sql_in(database, "INSERT INTO cases (stage) VALUES ('filed')");
            sql_in(
                database,
                "ALTER TABLE cases ADD x int; UPDATE cases SET x = 1; ALTER TABLE cases DROP x",
            );
            twins.assert_same();
            twins.drop_slots();
        };

        sql_in(
            "model",
            "CREATE TYPE stage AS ENUM ('filed');
             CREATE TABLE cases (id serial PRIMARY KEY, stage stage)",
        );
        assert_decoded("model");
        // The copies take along catalog rows that never committed.
        sql_in(
            "model",
            "BEGIN; ALTER TABLE cases RENAME stage TO never; ROLLBACK",
        );

        let mut options = vec!["", "TABLESPACE vault"];
        options.extend((major >= 15).then_some("STRATEGY file_copy"));
        for option in options {
            primary.sql(&format!("CREATE DATABASE county TEMPLATE model {option}"));
            assert_decoded("county");
            primary.sql("ALTER DATABASE county RENAME TO district");
            assert_decoded("district");
            let elsewhere = if option.contains("vault") {
                "pg_default"
            } else {
                "vault"
            };
            primary.sql(&format!(
                "ALTER DATABASE district SET TABLESPACE {elsewhere}"
            ));
            assert_decoded("district");
            primary.sql("DROP DATABASE district");
        }

        primary.sql("CREATE TABLE untouched AS SELECT 1");
        assert_eq!(bystander.assert_same().len(), 3);
    }
}
