//! The change log and the slots on a disk that forgets and fails.

use std::fs;

use crate::support::*;

/// So many mebibytes of change log are synced ahead of a checkpoint.
const SYNCED_AHEAD: usize = 70;

fn primary() -> Cluster {
    let primary = Cluster::with_small_segments().start();
    primary.sql("CREATE TABLE filings (body text)");
    primary
}

/// Makes much change log, from too little WAL to bring a checkpoint.
fn fill_log(primary: &Cluster, mebibytes: usize) {
    let mut session = primary.connect();
    for _ in 0..mebibytes {
        session.sql("INSERT INTO filings VALUES (repeat('x', 1 << 20))");
    }
}

#[test]
fn what_was_synced_ahead_of_a_checkpoint_survives_a_power_cut() {
    let primary = primary();
    let (mut waltee, disk) = Disk::start(Waltee::builder(&primary));
    let mut twins = Twins::new(&primary, &waltee, Format::test_decoding());
    fill_log(&primary, SYNCED_AHEAD);
    waltee.wait_until_decoded(&primary);
    waltee.stop();
    disk.cut_power(&mut waltee);
    waltee.start_again();
    assert!(twins.assert_same().len() >= SYNCED_AHEAD * 3);
}

#[test]
fn a_sync_that_fails_ahead_of_a_checkpoint_stops_decoding() {
    let primary = primary();
    let (mut waltee, disk) = Disk::start(Waltee::builder(&primary));
    let mut twins = Twins::new(&primary, &waltee, Format::test_decoding());
    disk.fail_once(&waltee.source_dir().join("log"));
    fill_log(&primary, SYNCED_AHEAD);
    primary.write_filings(2);
    waltee.wait_for_log("decoding has stopped: cannot sync");
    disk.cut_power(&mut waltee);
    waltee.start_again();
    assert!(twins.assert_same().len() >= SYNCED_AHEAD * 3);
}

#[test]
fn a_sync_that_fails_at_a_failover_stops_decoding() {
    let mut primary = primary();
    let (mut waltee, disk) = Disk::start(Waltee::builder(&primary));
    let promoted = primary.standby(&waltee);
    waltee.logical().create_slot("clerk", "test_decoding");
    primary.sql("INSERT INTO filings VALUES ('filed')");
    promoted.catch_up_with(&primary);
    waltee.stop();
    primary.crash();
    promoted.promote();
    promoted.sql("INSERT INTO filings VALUES ('served')");

    disk.fail_once(&waltee.source_dir().join("log"));
    waltee.set("primary", promoted.conninfo());
    waltee.start_again();
    waltee.wait_for_log("decoding has stopped: cannot sync");
    waltee.restart();
    let mut units = Format::test_decoding().read(&waltee, "clerk", Lsn(0));
    let messages = (units.until(promoted.flush()).into_iter()).flat_map(|unit| unit.messages);
    let body = |text: String| Some(text.split('\'').nth(1)?.to_owned());
    let bodies: Vec<_> = messages.filter_map(|it| body(it.text())).collect();
    assert_eq!(bodies, ["filed", "served"]);
}

#[test]
fn a_slot_that_was_written_before_a_kill_does_not_go_back_at_a_later_power_cut() {
    let primary = primary();
    let (mut waltee, disk) = Disk::start(Waltee::builder(&primary));
    waltee.logical().create_slot("clerk", "test_decoding");
    primary.sql("INSERT INTO filings VALUES ('filed')");
    waltee.wait_until_decoded(&primary);
    let (file, end) = (waltee.source_dir().join("slots/clerk"), primary.flush());
    let before = fs::read(&file).unwrap();

    disk.set_stalled(true);
    let _moving = Process::spawn(&mut waltee.tool(&["slot", "move", "clerk", &end.to_string()]));
    wait_until("the slot's write", || fs::read(&file).unwrap() != before);
    waltee.kill();
    disk.set_stalled(false);
    waltee.start_again();
    let is_moved = |it: &Waltee| run(&mut it.tool(&["slot", "list"])).contains(&end.to_string());
    assert!(is_moved(&waltee));
    disk.cut_power(&mut waltee);
    waltee.start_again();
    assert!(is_moved(&waltee));
}

#[test]
fn names_that_a_kill_left_unsynced_survive_a_later_power_cut() {
    let primary = primary();
    let keys = "kind = 'file'\ndirectory = 'data/lines'";
    let (mut waltee, disk) = Disk::start(Waltee::builder(&primary));
    waltee.logical().create_slot("clerk", "test_decoding");
    waltee.kill();
    let (slots, lines) = (
        waltee.source_dir().join("slots"),
        waltee.data_dir().join("lines"),
    );
    fs::rename(slots.join("clerk"), slots.join("judge")).unwrap();
    waltee.start_again();
    disk.cut_power(&mut waltee);
    assert!(slots.join("judge").exists() && !slots.join("clerk").exists());

    fs::create_dir_all(lines.join("default")).unwrap();
    waltee.add_target("trail", keys);
    waltee.start_again();
    waltee.wait_for_target("streaming");
    disk.cut_power(&mut waltee);
    assert!(lines.join("default").exists());
}

#[test]
fn a_log_that_is_kept_without_its_checkpoints_survives_a_power_cut() {
    let primary = primary();
    let (mut waltee, disk) = Disk::start(Waltee::builder(&primary));
    let twins = Twins::new(&primary, &waltee, Format::test_decoding());
    fill_log(&primary, 20);
    waltee.wait_until_decoded(&primary);
    waltee.kill();
    fs::remove_dir_all(waltee.source_dir().join("checkpoints")).unwrap();
    waltee.start_again();
    waltee.wait_for_log("read the catalog anew");
    waltee.wait_until_decoded(&primary);
    waltee.stop();
    disk.cut_power(&mut waltee);
    waltee.start_again();
    let mut units = twins.read_waltee();
    for _ in 0..20 {
        let unit = units.try_next(primary.flush()).unwrap().unwrap();
        assert!(unit.messages[1].text().len() > MIB as usize);
    }
}
