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
