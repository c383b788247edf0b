//! The spool on a disk that tears, forgets, stalls and fails.

use std::fs;
use std::path::Path;
use std::thread;
use std::time::Duration;

use crate::support::*;

/// A primary that keeps all its WAL, to compare the spool with.
fn primary() -> ClusterBuilder {
    Cluster::with_small_segments().setting("wal_keep_size", "1GB")
}

/// Where waltee's WAL ends, as it says on its port.
fn spool_end(waltee: &Waltee) -> Lsn {
    let system = waltee.physical().sql("IDENTIFY_SYSTEM");
    Lsn::parse(system.get("xlogpos").unwrap())
}

fn edit(path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(path).unwrap();
    change(&mut bytes);
    fs::write(path, bytes).unwrap();
}

#[test]
fn a_torn_tail_is_received_again() {
    let primary = primary().start();
    let mut waltee = Waltee::start(&primary);
    let tears: [fn(&mut Vec<u8>); 5] = [
        |bytes| bytes.truncate(bytes.len() - 3),
        |bytes| bytes.resize(MIB as usize, 0),
        |bytes| bytes.extend([0x5A; 5000]),
        // In the record that began two segments earlier, and after it.
        |bytes| bytes[100] ^= 1,
        |bytes| *bytes.iter_mut().nth_back(20).unwrap() ^= 1,
    ];
    for tear in tears {
        primary.sql("SELECT pg_switch_wal()");
        primary.sql("SELECT pg_logical_emit_message(true, 'exhibit', repeat('x', 2200000))");
        primary.wait_until_acknowledged();
        waltee.kill();
        edit(waltee.segments().last().unwrap(), tear);
        waltee.start_again();
        primary.wait_until_acknowledged();
        waltee.assert_spool_matches(&primary);
        assert!(!waltee.log().contains("differs"), "{}", waltee.log());
    }
}

#[test]
fn what_was_acknowledged_survives_power_cuts() {
    let primary = primary().start();
    let (mut waltee, disk) = Disk::start(Waltee::builder(&primary));
    let mut twins = Twins::new(&primary, &waltee, Format::test_decoding());
    let mut rng = rng();
    for _ in 0..scaled(6) {
        primary.write_filings(1);
        let acknowledged = primary.wait_until_acknowledged();
        thread::scope(|scope| {
            scope.spawn(|| primary.write_filings(2));
            // Chooses the moment of the cut.
            thread::sleep(Duration::from_millis(rng.u64(0..60)));
            disk.cut_power(&mut waltee);
        });
        let segment = primary.acknowledged().0 / MIB * MIB;

        waltee.set("primary", format!("host=127.0.0.1 port={}", waltee.port()));
        waltee.start_again();
        let end = spool_end(&waltee);
        assert!(end >= acknowledged && end.0 >= segment, "{end}");
        waltee.set("primary", primary.conninfo());
        waltee.restart();
        twins.assert_same();
    }
    primary.wait_until_acknowledged();
    waltee.assert_spool_matches(&primary);
}

#[test]
fn a_slow_disk_holds_up_acknowledgements_but_no_standby_or_keepalive() {
    let primary = primary().setting("wal_sender_timeout", "2s").start();
    let (waltee, disk) = Disk::start(Waltee::builder(&primary));
    let standby = primary.standby(&waltee);
    standby.catch_up_with(&primary);
    primary.wait_for_value("SELECT count(*) FROM pg_stat_replication", "1");
    let walsenders = primary.walsenders();

    disk.set_stalled(true);
    let before = primary.flush();
    primary.write_filings(3);
    standby.catch_up_with(&primary);
    let now = primary.value("SELECT now()");
    let outlived = format!("SELECT reply_time - '{now}' > '3s' FROM pg_stat_replication");
    primary.wait_for_value(&outlived, "t");
    assert!(primary.acknowledged() <= before);

    disk.set_stalled(false);
    primary.wait_until_acknowledged();
    assert_eq!(primary.walsenders(), walsenders);
}

#[test]
fn a_full_disk_stops_acknowledgements_until_there_is_room() {
    let primary = primary().setting("wal_sender_timeout", "2s").start();
    let (waltee, disk) = Disk::start(Waltee::builder(&primary));
    let mut twins = Twins::new(&primary, &waltee, Format::test_decoding());
    primary.write_filings(1);
    let stored = primary.wait_until_acknowledged();
    let units = twins.read_waltee().until(stored);
    let walsenders = primary.walsenders();

    disk.set_full(true);
    let before = primary.flush();
    primary.write_filings(12);
    waltee.wait_for_log("No space left on device");
    let now = primary.value("SELECT now()");
    let outlived = format!("SELECT reply_time - '{now}' > '3s' FROM pg_stat_replication");
    primary.wait_for_value(&outlived, "t");
    assert!(primary.acknowledged() <= before);
    assert!(twins.read_waltee().until(stored) == units);

    disk.set_full(false);
    primary.wait_until_acknowledged();
    assert_eq!(primary.walsenders(), walsenders);
    waltee.assert_spool_matches(&primary);
    twins.assert_same();
}

#[test]
fn a_standbys_new_slot_is_stored_once_there_is_room() {
    let primary = primary().start();
    let (mut waltee, disk) = Disk::start(Waltee::builder(&primary));
    let from = primary.wait_until_acknowledged();
    disk.set_full(true);
    let mut stream = (waltee.physical()).stream(&format!("START_REPLICATION SLOT east {from}"));
    waltee.wait_for_log("the slot ends with this stream");

    disk.set_full(false);
    wait_until("the slot to be stored", || {
        stream.confirm(from);
        waltee.log().contains("created slot east")
    });
    disk.cut_power(&mut waltee);
    waltee.start_again();
    assert!(run(&mut waltee.tool(&["slot", "list"])).contains("east"));
}

#[test]
fn a_failed_sync_is_final_and_acknowledges_nothing() {
    let primary = primary().start();
    let (mut waltee, disk) = Disk::start(Waltee::builder(&primary));
    let mut twins = Twins::new(&primary, &waltee, Format::test_decoding());
    primary.wait_until_acknowledged();
    disk.set_failing(true);
    let before = primary.flush();
    primary.write_filings(1);
    let log = waltee.process().failure();
    let last = log.lines().last().unwrap();
    assert!(
        last.contains("cannot sync") && last.contains(".partial"),
        "{log}"
    );
    assert!(primary.acknowledged() < before);

    disk.set_failing(false);
    disk.cut_power(&mut waltee);
    waltee.start_again();
    twins.assert_same();
}

#[test]
fn damage_to_an_old_segment_is_reported_and_stops_only_its_readers() {
    let primary = primary().start();
    let mut waltee = Waltee::start(&primary);
    let from = primary.flush();
    primary.write_filings(5);
    primary.wait_until_acknowledged();
    waltee.stop();
    let damaged = waltee.segments().into_iter().nth_back(3).unwrap();
    edit(&damaged, |bytes| bytes.truncate(70_000));
    waltee.start_again();

    let reader = (waltee.physical()).stream(&format!("START_REPLICATION {from}"));
    let expected = format!("{} is damaged at offset 70000", damaged.display());
    let error = reader.error();
    assert!(error.message.contains(&expected), "{error:?}");
    primary.standby(&waltee).catch_up_with(&primary);
}
