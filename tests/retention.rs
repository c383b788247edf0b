//! What is kept, for whom, and for how long.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use crate::support::*;

fn size(dir: &Path) -> u64 {
    let files = fs::read_dir(dir).unwrap();
    (files.filter_map(|file| Some(file.ok()?.metadata().ok()?.len()))).sum()
}

/// The position at which the oldest segment in the spool starts.
fn spool_start(waltee: &Waltee) -> Lsn {
    let path = waltee.segments().remove(0);
    let number = &path.file_stem().unwrap().to_str().unwrap()[16..];
    Lsn(u64::from_str_radix(number, 16).unwrap() * MIB)
}

/// Reads and confirms all that a slot has, and gives the number of inserted rows.
fn consume(primary: &Cluster, waltee: &Waltee, slot: &str) -> usize {
    let (end, mut units) = (
        primary.flush(),
        Format::test_decoding().read(waltee, slot, Lsn(0)),
    );
    let mut rows = 0;
    while let Some(unit) = units.try_next(end).unwrap() {
        rows += (unit
            .messages
            .iter()
            .filter(|it| it.data.starts_with(b"table ")))
        .count();
    }
    units.finish(end);
    rows
}

/// Waits until the spool has let go of `position`. The decoder takes a checkpoint when new WAL
/// is followed by a pause.
fn wait_until_trimmed_past(primary: &Cluster, waltee: &Waltee, position: Lsn) {
    let mut next_write = Instant::now();
    wait_until("the spool to be trimmed", || {
        if next_write <= Instant::now() {
            primary.sql("SELECT pg_current_xact_id(), pg_switch_wal()");
            next_write = Instant::now() + Duration::from_secs(3);
        }
        spool_start(waltee) > position
    });
}

#[test]
fn a_stalled_consumer_keeps_changes_here_and_no_wal_anywhere() {
    let primary = Cluster::with_small_segments().start();
    let waltee = Waltee::builder(&primary).set("keep_history", "0").start();
    let log = waltee.source_dir().join("log");
    waltee.logical().create_slot("stalled", "test_decoding");
    primary.write_filings(40);
    let end = primary.wait_until_acknowledged();
    wait_until_trimmed_past(&primary, &waltee, end);
    assert!(primary.acknowledged() >= end);

    let held = size(&log);
    assert_eq!(consume(&primary, &waltee, "stalled"), 40 * 900);
    wait_until("the log to be trimmed", || size(&log) < held / 2);
}

#[test]
fn history_is_kept_for_its_time() {
    let primary = Cluster::with_small_segments().start();
    let waltee = Waltee::builder(&primary).set("keep_history", "2 days");
    let waltee = waltee.start();
    primary.write_filings(6);
    primary.wait_until_acknowledged();
    let segments = waltee.segments();
    for (path, hours) in segments.iter().zip([50, 49, 47]) {
        let written = SystemTime::now() - Duration::from_secs(hours * 3600);
        fs::File::open(path).unwrap().set_modified(written).unwrap();
    }
    let start = spool_start(&waltee);
    wait_until_trimmed_past(&primary, &waltee, Lsn(start.0 + MIB));
    assert_eq!(waltee.segments()[0], segments[2]);
}

#[test]
fn at_the_cap_history_goes_first_and_then_the_hindmost_consumer() {
    let primary = Cluster::with_small_segments().start();
    let waltee = Waltee::builder(&primary).set("max_size", "48MB").start();
    let start = waltee.logical().create_slot("hindmost", "test_decoding");
    waltee.logical().create_slot("diligent", "test_decoding");
    primary.write_filings(28);
    assert_eq!(consume(&primary, &waltee, "diligent"), 28 * 900);
    wait_until_trimmed_past(&primary, &waltee, start);
    assert!(!waltee.log().contains("lost its place"));

    primary.write_filings(20);
    assert_eq!(consume(&primary, &waltee, "diligent"), 20 * 900);
    primary.write_filings(20);
    let loss = waltee.wait_for_log("lost its place");
    wait_for_fault(&waltee, "slot_lost", "create it again");
    assert!(
        loss.contains("ERROR") && loss.contains("\"hindmost\""),
        "{loss}"
    );
    let log = waltee.log();
    let earlier = log[..log.find(&loss).unwrap()].lines();
    let warns = |line: &&str| line.contains("WARN") && line.contains("\"hindmost\"");
    assert!(earlier.filter(warns).count() > 0, "{log}");

    let command = Format::test_decoding().command("hindmost", Lsn(0));
    let error = waltee.logical().error(&command);
    assert!(error.message.contains("max_size"), "{error:?}");
    assert_eq!(consume(&primary, &waltee, "diligent"), 20 * 900);
    let used = || ["wal", "log"].map(|part| size(&waltee.source_dir().join(part)));
    wait_until("the cap to hold", || used().iter().sum::<u64>() <= 48 * MIB);
}

#[test]
fn a_standby_keeps_its_place_beyond_the_cap_and_across_a_restart() {
    let primary = Cluster::with_small_segments().start();
    let waltee = Waltee::builder(&primary).set("max_size", "8MB");
    let mut waltee = waltee.set("keep_history", "0").start();
    let mut standby = primary.standby(&waltee);
    waltee.wait_for_log("created slot standby_walreceiver");
    standby.stop();
    waltee.restart();

    primary.write_filings(20);
    let end = primary.wait_until_acknowledged();
    primary.sql("CHECKPOINT");
    let warning = waltee.wait_for_log("over max_size");
    assert!(warning.contains("standby_walreceiver"), "{warning}");
    standby.start_again();
    standby.catch_up_with(&primary);
    assert_eq!(standby.filings(), primary.filings());
    assert!(!waltee.log().contains("fetching the WAL"));
    wait_until_trimmed_past(&primary, &waltee, end);
}

#[test]
fn a_failed_decoder_neither_stops_the_relay_nor_fills_the_disk() {
    let primary = Cluster::with_small_segments().start();
    let mut waltee = Waltee::builder(&primary).set("max_size", "8MB").start();
    let start = waltee.logical().create_slot("reader", "test_decoding");
    waltee.stop();
    for file in fs::read_dir(waltee.source_dir().join("checkpoints")).unwrap() {
        fs::write(file.unwrap().path(), "damaged").unwrap();
    }
    waltee.start_again();
    waltee.wait_for_log("decoding has stopped");

    let standby = primary.standby(&waltee);
    primary.write_filings(12);
    standby.catch_up_with(&primary);
    assert_eq!(standby.filings(), primary.filings());
    waltee.wait_for_log("the failed decoder needs");
    wait_until("the spool to be trimmed", || spool_start(&waltee) > start);
}

#[test]
fn a_full_disk_is_still_trimmed() {
    let primary = Cluster::with_small_segments().start();
    let (waltee, disk) = Disk::start(Waltee::builder(&primary).set("keep_history", "0"));
    let log = waltee.source_dir().join("log");
    let (mut client, format) = (waltee.logical(), Format::test_decoding());
    client.create_slot("reader", "test_decoding");
    primary.write_filings(40);
    let end = primary.wait_until_acknowledged();
    wait_until_trimmed_past(&primary, &waltee, end);

    disk.set_full(true);
    primary.write_filings(1);
    waltee.wait_for_log("No space left on device");
    let (held, mut units) = (size(&log), format.read(&waltee, "reader", Lsn(0)));
    while units.try_next(end).unwrap().is_some() {}
    units.finish(end);
    wait_until("the log to be trimmed", || size(&log) < held / 2);
    disk.set_full(false);
    assert_eq!(consume(&primary, &waltee, "reader"), 900);
}
