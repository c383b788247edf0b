//! The physical path: standbys and PostgreSQL's own tools on waltee's port.

use std::fs;
use std::time::Duration;

use crate::support::*;

#[test]
fn standbys_made_through_the_port_share_one_stream() {
    for major in majors() {
        let primary = Cluster::builder().major(major).start();
        let waltee = Waltee::start(&primary);
        let standbys = [primary.standby(&waltee), primary.standby(&waltee)];
        primary.write_filings(20);
        for standby in &standbys {
            standby.catch_up_with(&primary);
            assert_eq!(standby.filings(), primary.filings());
        }
        primary.wait_for_value("SELECT count(*) FROM pg_stat_replication", "1");
    }
}

#[test]
fn a_standby_that_is_behind_needs_only_a_new_conninfo() {
    let primary = Cluster::with_small_segments().start();
    let options = ["--write-recovery-conf", "--create-slot", "--slot=central"];
    let mut standby = primary.backup(&primary, &options);
    primary.write_filings(5);
    primary.sql("CHECKPOINT");
    let waltee = Waltee::builder(&primary).set("keep_history", "0").start();

    let settings = format!(
        "primary_conninfo = '{}'\nprimary_slot_name = central",
        waltee.conninfo()
    );
    standby.write_file("postgresql.auto.conf", settings);
    standby.start_again();
    standby.catch_up_with(&primary);
    assert_eq!(standby.filings(), primary.filings());
    waltee.wait_for_log("fetching the WAL from");
    primary.wait_for_value("SELECT count(*) FROM pg_stat_replication", "1");
}

#[test]
fn wal_that_nobody_has_any_more_is_refused_by_name() {
    let primary = Cluster::with_small_segments().start();
    let early = primary.flush();
    primary.write_filings(3);
    primary.sql("CHECKPOINT");
    let waltee = Waltee::start(&primary);
    let error = (waltee.physical()).error(&format!("START_REPLICATION {early}"));
    assert_eq!(error.code, "58P01", "{error:?}");
    assert!(error.message.contains("already been removed"), "{error:?}");
}

#[test]
fn pg_receivewal_gets_the_primarys_segments() {
    for major in majors() {
        let primary = Cluster::with_small_segments().major(major).start();
        primary.set("wal_keep_size", "1GB");
        let waltee = Waltee::start(&primary);
        let archive = scratch();
        let receivewal = || {
            let mut command = primary.program_for(&waltee, "pg_receivewal");
            command.args(["--no-loop", "--slot=archive", "--directory"]);
            command.arg(archive.path());
            command
        };
        run(receivewal().arg("--create-slot"));
        let _receiver = Process::spawn(receivewal().arg("--no-sync"));
        wait_until("pg_receivewal to begin", || {
            fs::read_dir(archive.path()).unwrap().count() > 0
        });
        primary.write_filings(3);
        let last = primary.value("SELECT pg_walfile_name(pg_switch_wal())");
        wait_until("the last segment", || archive.path().join(&last).exists());

        let names = (fs::read_dir(archive.path()).unwrap()).map(|it| it.unwrap().file_name());
        let complete: Vec<_> = names.filter(|name| name.len() == 24).collect();
        assert!(complete.len() >= 3, "{complete:?}");
        for name in complete {
            let original = fs::read(primary.data().join("pg_wal").join(&name)).unwrap();
            assert!(fs::read(archive.path().join(name)).unwrap() == original);
        }
    }
}

#[test]
fn base_backups_pass_through_whole_and_incremental() {
    let primary = Cluster::builder().major(NEWEST);
    let primary = primary.setting("summarize_wal", "on").start();
    let waltee = Waltee::start(&primary);
    let full = primary.backup(&waltee, &[]);
    primary.write_filings(1);
    let manifest = full.data().join("backup_manifest");
    let option = format!("--incremental={}", manifest.display());
    let incremental = primary.backup(&waltee, &[&option]);
    for backup in [&full, &incremental] {
        run(primary.program("pg_verifybackup").arg(backup.data()));
    }
    let label = fs::read_to_string(incremental.data().join("backup_label")).unwrap();
    assert!(label.contains("INCREMENTAL FROM LSN"), "{label}");

    let mut client = waltee.physical();
    let error = client.error("BASE_BACKUP (CHECKPOINT 'whenever')");
    assert!(error.message.contains("whenever"), "{error:?}");
    assert_eq!(client.sql("IDENTIFY_SYSTEM").get("timeline"), Some("1"));
}

#[test]
fn the_hindmost_replay_position_and_the_oldest_xmin_reach_the_primary() {
    let primary = Cluster::builder().setting("hot_standby_feedback", "on");
    let primary = primary.start();
    let waltee = Waltee::start(&primary);
    let (reading, paused) = (primary.standby(&waltee), primary.standby(&waltee));
    reading.catch_up_with(&primary);
    let mut reader = reading.connect();
    reader.sql("BEGIN ISOLATION LEVEL REPEATABLE READ");
    let xmin = reader.value("SELECT pg_snapshot_xmin(pg_current_snapshot())");
    primary.write_filings(1);
    paused.catch_up_with(&primary);
    paused.sql("SELECT pg_wal_replay_pause()");
    paused.wait_for_value("SELECT pg_get_wal_replay_pause_state()", "paused");
    primary.write_filings(1);
    reading.catch_up_with(&primary);

    let replayed = paused.value("SELECT pg_last_wal_replay_lsn()");
    primary.wait_for_value("SELECT replay_lsn FROM pg_stat_replication", &replayed);
    primary.wait_for_value("SELECT xmin FROM pg_replication_slots", &xmin);
    reader.sql("COMMIT");
    let moved = format!("SELECT xmin::text::int > {xmin} FROM pg_replication_slots");
    primary.wait_for_value(&moved, "t");
}

#[test]
fn a_standby_carries_on_through_restarts_of_all_three() {
    let mut primary = Cluster::with_small_segments().start();
    let mut waltee = Waltee::start(&primary);
    let mut standby = primary.standby(&waltee);
    let faults: [fn(&mut Cluster, &mut Waltee, &mut Cluster); 5] = [
        |_, waltee, _| waltee.restart(),
        |primary, _, _| primary.restart(),
        |_, _, standby| standby.restart(),
        |_, waltee, _| {
            waltee.kill();
            waltee.start_again();
        },
        |primary, _, _| {
            primary.crash();
            primary.start_again();
        },
    ];
    for fault in faults {
        primary.write_filings(2);
        fault(&mut primary, &mut waltee, &mut standby);
        standby.catch_up_with(&primary);
        assert_eq!(standby.filings(), primary.filings());
    }
}

#[test]
fn stored_wal_is_served_while_the_primary_is_away() {
    let mut primary = Cluster::start();
    let mut waltee = Waltee::start(&primary);
    let mut standby = primary.backup(&waltee, &["--write-recovery-conf"]);
    primary.write_filings(2);
    let (filings, end) = (primary.filings(), primary.wait_until_acknowledged());
    primary.stop();
    waltee.restart();
    waltee.wait_for_log("cannot connect to 127.0.0.1");

    standby.start_again();
    standby.wait_for_value(&format!("SELECT pg_last_wal_replay_lsn() >= '{end}'"), "t");
    assert_eq!(standby.filings(), filings);
    let error = waltee.physical().error("BASE_BACKUP");
    assert!(error.message.contains("cannot connect"), "{error:?}");
    primary.start_again();
    standby.catch_up_with(&primary);
}

#[test]
fn a_stalled_standby_delays_neither_another_nor_the_primary() {
    let primary = Cluster::start();
    let waltee = Waltee::start(&primary);
    let standby = primary.standby(&waltee);
    let from = primary.wait_until_acknowledged();
    let mut stalled = (waltee.physical()).stream(&format!("START_REPLICATION {from}"));
    primary.write_filings(30);
    let end = primary.wait_until_acknowledged();
    standby.catch_up_with(&primary);

    let mut position = from;
    while position < end {
        let (start, wal) = stalled.data();
        assert_eq!(start, position);
        position.0 += wal.len() as u64;
    }
}

#[test]
fn with_wait_for_standby_nothing_gets_ahead_of_the_standby() {
    let mut primary = Cluster::start();
    let waltee = Waltee::builder(&primary).set("wait_for_standby", true);
    let waltee = waltee.start();
    let mut standby = primary.standby(&waltee);
    let mut twins = Twins::new(&primary, &waltee, Format::test_decoding());
    primary.write_filings(1);
    twins.assert_same();

    standby.stop();
    let before = primary.flush();
    primary.write_filings(1);
    let end = primary.flush();
    // This reader flushes but does not replay, so it is no standby.
    let mut archiver = (waltee.physical()).stream(&format!("START_REPLICATION {before}"));
    while matches!(archiver.data(), (start, wal) if start.0 + (wal.len() as u64) < end.0) {}
    let status = [
        &b"r"[..],
        &end.0.to_be_bytes(),
        &end.0.to_be_bytes(),
        &[0; 17],
    ];
    archiver.client.send(b'd', &status.concat()).unwrap();
    let mut consumer = twins.read_waltee();
    while let Some(frame) = (consumer.stream.frame_within(Duration::from_millis(500))).unwrap() {
        let early = matches!(frame, Frame::Keepalive { lsn, .. } if lsn <= before);
        assert!(early, "{frame:?}");
    }
    drop(consumer);
    assert!(primary.acknowledged() <= before);

    // A primary that shuts down waits for acknowledgements, but is not kept waiting for ever.
    primary.restart();
    standby.start_again();
    primary.wait_until_acknowledged();
    twins.assert_same();
}

/// Connects as a standby of this name would, and reports an `xmin`.
fn report_xmin(waltee: &Waltee, name: &str, from: Lsn, xmin: u32) -> Stream {
    let login = waltee
        .login()
        .physical()
        .parameter("application_name", name);
    send_xmin(
        login.connect().stream(&format!("START_REPLICATION {from}")),
        xmin,
    )
}

fn send_xmin(mut stream: Stream, xmin: u32) -> Stream {
    let feedback = [&b"h"[..], &[0; 8], &xmin.to_be_bytes(), &[0; 12]];
    stream.client.send(b'd', &feedback.concat()).unwrap();
    stream
}

#[test]
fn an_older_xmin_counts_though_it_comes_late_or_is_yet_to_come_back() {
    let primary = Cluster::start();
    let mut waltee = Waltee::start(&primary);
    let xid = || -> u32 {
        primary
            .value("SELECT pg_current_xact_id()")
            .parse()
            .unwrap()
    };
    let [oldest, older, newer] = [xid(), xid(), xid()];
    let from = primary.wait_until_acknowledged();
    let held = |xmin: u32| {
        primary.wait_for_value("SELECT xmin FROM pg_replication_slots", &xmin.to_string());
    };
    let _quick = report_xmin(&waltee, "quick", from, newer);
    held(newer);
    let _late = report_xmin(&waltee, "late", from, oldest);
    held(oldest);

    waltee.kill();
    primary.wait_for_value("SELECT active FROM pg_replication_slots", "f");
    // Only what waltee has saved can bring the xmin back.
    primary.sql("SELECT pg_drop_replication_slot('waltee')");
    waltee.start_again();
    let _quick = report_xmin(&waltee, "quick", from, newer);
    held(oldest);
    let _late = report_xmin(&waltee, "late", from, older);
    held(older);
}

#[test]
fn the_xmin_of_a_dropped_slot_does_not_pass_to_a_new_one_of_its_name() {
    let primary = Cluster::start();
    let waltee = Waltee::start(&primary);
    let [older, newer] = [(); 2].map(|()| primary.value("SELECT pg_current_xact_id()"));
    let from = primary.wait_until_acknowledged();
    let held = |xmin| primary.wait_for_value("SELECT xmin FROM pg_replication_slots", xmin);
    let _other = report_xmin(&waltee, "other", from, newer.parse().unwrap());
    let drops: [&dyn Fn(); 2] = [
        &|| drop(waltee.physical().sql("DROP_REPLICATION_SLOT east WAIT")),
        &|| drop(run(&mut waltee.tool(&["slot", "drop", "east"]))),
    ];
    waltee
        .physical()
        .sql("CREATE_REPLICATION_SLOT east PHYSICAL");
    for drop_slot in drops {
        let stream = (waltee.physical()).stream(&format!("START_REPLICATION SLOT east {from}"));
        let stream = send_xmin(stream, older.parse().unwrap());
        held(&older);
        stream.finish();
        drop_slot();
        waltee
            .physical()
            .sql("CREATE_REPLICATION_SLOT east PHYSICAL");
        held(&newer);
    }
}

#[test]
fn fetching_older_wal_goes_on_after_a_restart_and_a_cut() {
    let primary = Cluster::with_small_segments().setting("wal_keep_size", "1GB");
    let primary = primary.start();
    let early = primary.flush();
    primary.write_filings(7);
    primary.sql("CHECKPOINT");
    let wan = Wan::slow(&primary, 40_000_000, Duration::ZERO);
    let mut waltee = Waltee::start(&wan);
    waltee.logical().create_slot("seeded", "test_decoding");
    let ask = |waltee: &Waltee| {
        let mut client = waltee.physical();
        let query = format!("START_REPLICATION {early}\0");
        client.send(b'Q', query.as_bytes()).unwrap();
        client
    };
    let gathered = waltee.source_dir().join("wal/backfill");
    let wait_for_segments = |count| {
        wait_until("older WAL to come", || {
            fs::read_dir(&gathered).is_ok_and(|it| it.count() > count)
        });
    };
    let _first = ask(&waltee);
    wait_for_segments(2);
    waltee.kill();
    waltee.start_again();
    let mut second = ask(&waltee);
    wait_for_segments(4);
    wan.cut();
    assert_eq!(second.receive().unwrap().0, b'W');

    let log = waltee.log();
    let starts = log.split("fetching the WAL from ").skip(1);
    let starts: Vec<_> = starts
        .map(|it| Lsn::parse(it.split(' ').next().unwrap()))
        .collect();
    assert!(
        starts[0].0 > early.0 + MIB && starts[1] > starts[0],
        "{log}"
    );
    waltee.assert_spool_matches(&primary);
    assert!(!gathered.exists());
}

#[test]
fn commits_that_wait_for_a_missing_standby_are_warned_of() {
    let primary = Cluster::builder().setting("synchronous_commit", "local");
    let primary = primary
        .setting("synchronous_standby_names", "FIRST 1 (other, Waltee)")
        .start();
    primary.sql("CREATE ROLE clerk LOGIN; ALTER ROLE clerk SET synchronous_commit = remote_apply");
    let waltee = Waltee::start(&primary);
    wait_for_fault(&waltee, "commits_wait", "remote_apply");
    let check = || {
        run(waltee_command()
            .args(["check", "--config"])
            .arg(waltee.config_file()))
    };
    assert!(check().contains("WARNING: synchronous_standby_names"));

    let commit = || {
        let mut clerk = primary.login().user("clerk").connect();
        clerk.sql("CREATE TEMP TABLE t (); SELECT pg_logical_emit_message(true, 'a', 'b')");
    };
    let standby = primary.standby(&waltee);
    commit();
    wait_for_status(&waltee.data_dir(), "the warning to go", |status| {
        item(&status["sources"][0]["faults"], "kind", "commits_wait").is_null()
    });
    drop(standby);
    primary.set("synchronous_standby_names", "other");
    assert!(!check().contains("synchronous_standby_names"));
}

#[test]
fn a_restarted_standby_gives_a_snapshot_at_once() {
    let mut centre = Centre::of(Cluster::builder().setting("autovacuum", "off"));
    centre.standby.restart();
    centre
        .standby
        .wait_for_value("SELECT status FROM pg_stat_wal_receiver", "streaming");
    let end = centre.primary.value("SELECT pg_current_wal_flush_lsn()");
    let create = "CREATE_REPLICATION_SLOT copy LOGICAL pgoutput EXPORT_SNAPSHOT";
    let created = centre.waltee.logical().sql(create);
    assert!(created.get("snapshot_name").is_some());
    assert!(Lsn::parse(created.get("consistent_point").unwrap()) >= Lsn::parse(&end));
}

#[test]
fn a_session_keeps_no_memory_of_a_large_row() {
    let mut centre = Centre::start();
    let status = format!("/proc/{}/status", centre.waltee.process().id());
    let resident_kib = || -> u64 {
        let status = fs::read_to_string(&status).unwrap();
        let mut words = status.split_whitespace().skip_while(|&it| it != "VmRSS:");
        words.nth(1).unwrap().parse().unwrap()
    };
    let mut client = centre.waltee.connect();
    let before = resident_kib();
    client.sql("SELECT repeat('x', 80000000)");
    // This session is never idle for long.
    wait_until("the memory to be given back", || {
        client.sql("SELECT 1");
        resident_kib() < before + 60_000
    });
}
