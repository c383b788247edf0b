//! What a failover leaves behind: standbys past the fork, slots, and transactions on the old disk.

use std::fs;

use super::*;

fn check(waltee: &Waltee) -> String {
    String::from_utf8(configured(waltee, &["check"]).output().unwrap().stdout).unwrap()
}

fn cut_off(standby: &Cluster) {
    standby.set("primary_conninfo", "");
    standby.wait_for_value("SELECT count(*) FROM pg_stat_wal_receiver", "0");
}

#[test]
fn standbys_past_the_fork_are_named_with_pg_rewind() {
    let mut centre = Centre::of(Cluster::with_small_segments().major(majors()[0]));
    let Centre {
        primary,
        standby,
        waltee,
    } = &mut centre;
    let (promoted, unlisted) = (primary.standby(primary), primary.standby(waltee));
    unlisted.set(
        "primary_conninfo",
        &(waltee.conninfo() + " application_name=annex"),
    );
    promoted.catch_up_with(primary);
    promoted.promote();
    primary.sql(DOCKET);
    standby.catch_up_with(primary);
    unlisted.catch_up_with(primary);
    assert!(!check(waltee).contains("pg_rewind"));
    primary.stop();
    waltee.set("primary", promoted.conninfo());
    waltee.restart();

    let command = format!("--source-server=\"host=127.0.0.1 port={} ", promoted.port());
    let listed = format!("standby 127.0.0.1:{} has gone on", standby.port());
    let status = wait_for_status(&waltee.data_dir(), "both standbys", |status| {
        let faults = status["sources"][0]["faults"].to_string();
        faults.contains(&listed) && faults.contains("annex\\\" is past the fork")
    });
    let fault = item(&status["sources"][0]["faults"], "kind", "standby_forked");
    assert!(
        fault["message"].as_str().unwrap().contains(&command),
        "{fault}"
    );
    let found = check(waltee);
    assert!(
        found.contains(&listed) && found.contains(&command),
        "{found}"
    );

    // One that has followed the new timeline is not past the fork, whatever its control file says.
    let mut sound = promoted.standby(waltee);
    standby.stop();
    sound.stop();
    sound.swap_ports(standby);
    sound.start_again();
    sound.catch_up_with(&promoted);
    assert!(!check(waltee).contains("pg_rewind"));
}

#[test]
fn the_slot_on_a_former_primary_is_named_until_it_is_dropped() {
    let Centre {
        mut primary,
        standby,
        mut waltee,
    } = Centre::start();
    waltee.set("primary", either(&primary, &standby) + " user=postgres");
    waltee.restart();
    primary.wait_until_acknowledged();
    standby.catch_up_with(&primary);
    primary.stop();
    let end = waltee.physical().sql("IDENTIFY_SYSTEM");
    let end = end.get("xlogpos").unwrap();
    standby.wait_for_value(&format!("SELECT pg_last_wal_replay_lsn() >= '{end}'"), "t");
    standby.promote();
    primary.write_file("standby.signal", "");
    primary.start_again();
    primary.set("primary_conninfo", &standby.conninfo());
    standby.sql(DOCKET);
    primary.catch_up_with(&standby);

    let remedy = "SELECT pg_drop_replication_slot('waltee');";
    wait_for_fault(&waltee, "leftover", remedy);
    let found = check(&waltee);
    assert!(
        found.contains(remedy) && !found.contains("pg_rewind"),
        "{found}"
    );
    primary.sql(remedy);
    assert!(!check(&waltee).contains(remedy));
    wait_for_status(&waltee.data_dir(), "the fault to go", |status| {
        item(&status["sources"][0]["faults"], "kind", "leftover").is_null()
    });
}

#[test]
fn what_never_left_the_county_is_read_after_the_orphans_and_entered_again() {
    for major in majors() {
        let mut primary = Cluster::with_small_segments().major(major).start();
        primary.sql(DOCKET);
        let builder = Waltee::builder(&primary).set("toast", "fill");
        let mut waltee = builder
            .set("old_rows", "full")
            .set("keep_history", "0")
            .start();
        let promoted = primary.standby(&waltee);
        waltee.wait_until_decoded(&primary);
        primary.sql(&format!("INSERT INTO docket VALUES (1, {})", long(400)));
        primary.sql("SELECT pg_create_logical_replication_slot('native', 'test_decoding')");
        promoted.catch_up_with(&primary);
        cut_off(&promoted);
        primary.sql("INSERT INTO docket VALUES (10, 'orphan')");
        let mut open = primary.connect();
        open.sql(&format!(
            "BEGIN; INSERT INTO docket VALUES (11, {})",
            long(300)
        ));
        waltee.wait_until_decoded(&primary);
        // The WAL that waltee has then goes on past the last orphan.
        primary.sql("CHECKPOINT");
        primary.wait_until_acknowledged();
        waltee.stop();
        open.sql("INSERT INTO docket VALUES (12, 'unsent'); COMMIT");
        let update = renumber(&primary, 1);
        primary
            .sql("INSERT INTO docket SELECT n, repeat('x', 500) FROM generate_series(100, 4000) n");
        open.sql("BEGIN; INSERT INTO docket VALUES (13, 'never committed')");
        let rows = "SELECT md5(string_agg(d::text, '' ORDER BY id)) FROM docket d WHERE id < 5000";
        let expected = primary.value(rows);
        let native = Format::test_decoding()
            .read(&primary, "native", Lsn(0))
            .until(primary.flush());
        primary.crash();
        promoted.promote();
        waltee.set("primary", promoted.conninfo());
        waltee.start_again();
        // The source goes on, and is done with the values and the checkpoints of that time.
        promoted.sql("INSERT INTO docket VALUES (5000, 'later')");
        promoted.wait_for_value(
            "SELECT count(*) FROM pg_replication_slots WHERE active",
            "1",
        );
        run(&mut waltee.tool(&["slot", "drop", "standby_walreceiver"]));
        promoted.write_filings(3);
        waltee.wait_until_decoded(&promoted);
        waltee.restart();

        let orphans = waltee.source_dir().join("orphans/00000002");
        let replay = |wal: &std::path::Path| {
            let mut command = waltee_command();
            command.arg("replay").arg(&orphans).arg("--wal").arg(wal);
            command.arg("--plugin=test_decoding");
            command
        };
        let printed = run(&mut replay(&primary.data()));
        let is_insert = |line: &String| line.starts_with("table public.docket: INSERT");
        let lines = native.iter().flat_map(|it| &it.messages).map(Message::text);
        assert!(
            lines
                .filter(is_insert)
                .eq(printed.lines().map(String::from).filter(is_insert))
        );
        assert!(printed.contains(&update));

        let topoff = |wal: &[&str]| {
            let mut command = waltee.tool(&["topoff", "--into", &promoted.conninfo()]);
            run(command.arg("--orphans").arg(&orphans).args(wal))
        };
        topoff(&[]);
        assert_eq!(entries(&promoted), [1, 10, 5000]);
        for _again in 0..2 {
            topoff(&["--wal", primary.data().join("pg_wal").to_str().unwrap()]);
            assert_eq!(promoted.value(rows), expected);
        }

        promoted.sql("CREATE PUBLICATION everything FOR ALL TABLES");
        let published = "SELECT count(*) FROM pg_publication_tables WHERE schemaname = 'waltee'";
        assert_eq!(promoted.value(published), "0");

        let refusal = run_failing(&mut replay(scratch().path()));
        assert!(refusal.contains("does not have segment"), "{refusal}");
        let (last, size) = (native.last().unwrap().end.0 - MIB / 2, MIB);
        let segment = format!(
            "00000001{:08X}{:08X}",
            last >> 32,
            (last & 0xFFFF_FFFF) / size
        );
        let segment = primary.data().join("pg_wal").join(segment);
        let mut bytes = fs::read(&segment).unwrap();
        let page = (last % size) as usize / 8192 * 8192;
        bytes[page..page + 8192].fill(0);
        fs::write(segment, bytes).unwrap();
        let refusal = run_failing(&mut replay(&primary.data()));
        assert!(refusal.contains("missing or damaged"), "{refusal}");
    }
}
