//! Small disks, dead files, passing shortages, and damage that must stop only what it hits.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use crate::support::*;

const DOCKET: &str = "CREATE TABLE docket (id int PRIMARY KEY, n int, note text);
    INSERT INTO docket SELECT g, 0, repeat('n', 300) FROM generate_series(1, 3000) g";

/// A cluster with one database, since a small disk brings many checkpoints of the catalog.
/// A vacuum would image more pages between two checkpoints than such a disk holds.
pub fn small_cluster() -> Cluster {
    let primary = Cluster::with_small_segments().setting("autovacuum", "off");
    let primary = primary.start();
    for template in ["template0", "template1"] {
        primary.sql(&format!("ALTER DATABASE {template} IS_TEMPLATE false"));
        primary.sql(&format!("DROP DATABASE {template}"));
    }
    primary.sql("CHECKPOINT");
    primary
}

fn size(dir: &Path) -> u64 {
    let names = fs::read_dir(dir).unwrap().flatten();
    (names.filter_map(|it| Some(it.metadata().ok()?.len()))).sum()
}

/// The lines for rows that a slot of `test_decoding` has.
fn rows(primary: &Cluster, waltee: &Waltee, slot: &str) -> Vec<String> {
    let mut stream = Format::test_decoding().read(waltee, slot, Lsn(0));
    let transactions = stream.until(primary.flush());
    let lines = transactions.iter().flat_map(|it| &it.messages);
    (lines
        .map(Message::text)
        .filter(|it| it.starts_with("table ")))
    .collect()
}

/// Changes each row of `docket`, and checks its old row against the table.
fn assert_old_rows(primary: &Cluster, waltee: &Waltee) {
    waltee.logical().create_slot("old", "test_decoding");
    let expected = primary.sql(
        "WITH changed AS (UPDATE docket SET n = n + 1 RETURNING *)
        SELECT format('old-key: id[integer]:%s n[integer]:%s ', id, n - 1) FROM changed",
    );
    let (found, expected) = (rows(primary, waltee, "old"), expected.text());
    assert_eq!((found.len(), expected.lines().count()), (3000, 3000));
    for (found, expected) in found.iter().zip(expected.lines()) {
        assert!(found.contains(expected), "{found} lacks {expected}");
    }
}

fn wait_until_well(waltee: &Waltee, max_size: u64) {
    wait_for_status(&waltee.data_dir(), "a well source within its cap", |it| {
        let source = &it["sources"][0];
        source["health"] == "ok" && source["disk"]["used_bytes"].as_u64().unwrap() <= max_size
    });
}

/// Returns waltee after it has worked off 240 MiB on a disk of 24 MiB.
fn work_off_backlog(old_rows: &str) -> (Cluster, Waltee, Disk) {
    let primary = small_cluster();
    primary.sql(DOCKET);
    let builder = Waltee::builder(&primary).set("max_size", "8MiB");
    let (mut waltee, disk) = Disk::start_small(builder.set("old_rows", old_rows), 24 * MIB);
    waltee.wait_for_log("decoding from");
    waltee.wait_until_decoded(&primary);
    waltee.stop();
    let start = primary.flush();
    while primary.flush().0 - start.0 < 240 * MIB {
        primary.sql("CHECKPOINT");
        primary.write_filings(1);
        primary.sql("UPDATE docket SET n = n + 1");
    }
    waltee.start_again();
    // A slow machine takes longer for all of it than one wait may.
    for done in (20..=240).step_by(20) {
        wait_until("the backlog to shrink", || {
            primary.acknowledged().0 >= start.0 + done * MIB
        });
    }
    waltee.wait_until_decoded(&primary);
    wait_until_well(&waltee, 8 * MIB);
    assert!(!waltee.log().contains("anew"), "{}", waltee.log());
    (primary, waltee, disk)
}

#[test]
fn a_backlog_of_ten_times_the_disk_is_worked_off() {
    let (primary, waltee, _disk) = work_off_backlog("identity");
    waltee.logical().create_slot("after", "test_decoding");
    primary.write_filings(1);
    assert_eq!(rows(&primary, &waltee, "after").len(), 900);
}

#[test]
fn a_backlog_of_ten_times_the_disk_is_worked_off_with_old_rows() {
    let (primary, waltee, _disk) = work_off_backlog("full");
    assert_old_rows(&primary, &waltee);
}

/// With no `max_size`, history would keep all that the standby has let go of.
fn drain_after_a_standby_filled_the_disk(wait_for_standby: bool) {
    let primary = small_cluster();
    let (mut waltee, _disk) = Disk::start_small(Waltee::builder(&primary), 24 * MIB);
    let mut standby = primary.standby(&waltee);
    waltee.wait_for_log("created slot standby_walreceiver");
    waltee.wait_for_log("decoding from");
    waltee.set("wait_for_standby", wait_for_standby);
    standby.stop();
    waltee.restart();
    primary.write_filings(26);
    wait_for_fault(&waltee, "disk_full", "free some space");

    waltee.kill();
    waltee.start_again();
    wait_for_fault(&waltee, "disk_full", "free some space");
    standby.start_again();
    standby.catch_up_with(&primary);
    assert_eq!(standby.filings(), primary.filings());
    waltee.wait_until_decoded(&primary);
    waltee.wait_for_log("history goes before its time");
}

#[test]
fn a_disk_full_of_undecoded_wal_drains_when_the_standby_is_back() {
    drain_after_a_standby_filled_the_disk(true);
}

#[test]
fn a_disk_full_of_decoded_wal_drains_when_the_standby_is_back() {
    drain_after_a_standby_filled_the_disk(false);
}

#[test]
fn a_stopped_decoder_on_a_small_disk_does_not_stop_the_relay() {
    let primary = small_cluster();
    let (mut waltee, _disk) = Disk::start_small(Waltee::builder(&primary), 16 * MIB);
    waltee.wait_for_log("decoding from");
    waltee.wait_until_decoded(&primary);
    waltee.stop();
    for file in files_under(&waltee.source_dir().join("checkpoints")) {
        fs::write(file, "damaged").unwrap();
    }
    waltee.start_again();
    primary.write_filings(30);
    primary.wait_until_acknowledged();
    waltee.wait_for_log("given up for the relay's sake");
}

#[test]
fn a_transaction_larger_than_the_disk_stops_the_decoder_and_not_the_standby() {
    let primary = small_cluster();
    let builder = Waltee::builder(&primary).set("max_size", "8MiB");
    let (mut waltee, _disk) = Disk::start_small(builder, 24 * MIB);
    let standby = primary.standby(&waltee);
    waltee.wait_for_log("created slot standby_walreceiver");
    waltee.logical().create_slot("reader", "test_decoding");
    // The primary keeps the WAL that waltee gives up.
    primary.sql("SELECT pg_create_physical_replication_slot('archive', true)");
    primary.sql("CREATE TABLE draft AS SELECT repeat('d', 1000) FROM generate_series(1, 30000)");
    standby.catch_up_with(&primary);
    wait_for_fault(&waltee, "decoder_stopped", "enlarge the disk");

    waltee.env("DISK_CAPACITY", (1000 * MIB).to_string());
    waltee.set("max_size", "300MiB");
    waltee.restart();
    assert_eq!(rows(&primary, &waltee, "reader").len(), 30000);
}

#[test]
fn the_spill_of_an_ended_transaction_and_the_pages_of_a_dropped_table_go() {
    let primary = small_cluster();
    primary.sql(DOCKET);
    // The first checkpoint stays as history, and so would any file of pages that it named.
    primary.sql("CHECKPOINT");
    let builder = Waltee::builder(&primary).set("old_rows", "full");
    let mut waltee = builder.set("max_size", "64MiB").start();
    waltee.wait_for_log("decoding from");
    let [spill, pages] = ["spill", "pages"].map(|part| waltee.source_dir().join(part));
    primary.sql("UPDATE docket SET n = n + 1");
    let mut clerk = primary.connect();
    clerk.sql(
        "BEGIN; CREATE TABLE draft AS SELECT repeat('d', 1000) FROM generate_series(1, 12000)",
    );
    waltee.wait_until_decoded(&primary);
    waltee.restart();
    assert!(size(&spill) > 10 * MIB && size(&pages) > 10 * MIB);

    clerk.sql("ROLLBACK");
    waltee.wait_until_decoded(&primary);
    wait_until("the dead files to go", || {
        size(&spill) == 0 && size(&pages) < 7 * MIB
    });
    waltee.kill();
    waltee.start_again();
    assert_old_rows(&primary, &waltee);
}

#[test]
fn open_transactions_count_against_the_cap() {
    let primary = small_cluster();
    let waltee = Waltee::builder(&primary).set("max_size", "8MiB").start();
    waltee.wait_for_log("decoding from");
    let mut clerk = primary.connect();
    clerk.sql(
        "BEGIN; CREATE TABLE draft AS SELECT repeat('d', 1000) FROM generate_series(1, 10000)",
    );
    primary.flush();
    wait_for_fault(&waltee, "retention", "end the large transactions");
    let wal = waltee.source_dir().join("wal");
    wait_until("history to make way", || size(&wal) < 4 * MIB);
    clerk.sql("ROLLBACK");
    primary.flush();
    wait_until_well(&waltee, 8 * MIB);
}

#[test]
fn a_commit_that_finds_no_descriptor_for_its_spill_waits_for_one() {
    let primary = Cluster::start();
    let mut waltee = Waltee::start(&primary);
    let mut twins = Twins::new(&primary, &waltee, Format::test_decoding());
    let mut clerk = primary.connect();
    clerk.sql("BEGIN; CREATE TABLE draft AS SELECT repeat('d', 1000) FROM generate_series(1, 999)");
    waltee.wait_until_decoded(&primary);
    let pid = waltee.process().id().to_string();
    let limit = |files| run(Command::new("prlimit").args(["--pid", &pid, files]));

    limit("--nofile=3:");
    clerk.sql("COMMIT");
    waltee.wait_for_log("Too many open files");
    limit("--nofile=1024:");
    assert!(twins.assert_same().len() > 999);
}

#[test]
fn a_damaged_slot_stops_only_itself_until_it_is_restored_or_removed() {
    let primary = small_cluster();
    let mut waltee = Waltee::builder(&primary).set("keep_history", "0").start();
    for slot in ["restored", "removed", "sound"] {
        waltee.logical().create_slot(slot, "test_decoding");
    }
    waltee.stop();
    let [restored, removed] =
        ["restored", "removed"].map(|it| waltee.source_dir().join("slots").join(it));
    let intact = fs::read(&restored).unwrap();
    fs::write(&restored, vec![0; intact.len()]).unwrap();
    fs::write(&removed, "").unwrap();
    waltee.start_again();
    primary.write_filings(2);
    assert_eq!(rows(&primary, &waltee, "sound").len(), 1800);
    wait_for_fault(&waltee, "slot_damaged", "is damaged at offset 0");
    let error = Format::test_decoding().refusal(&waltee, "restored");
    assert!(error.message.contains("restored is damaged"), "{error:?}");
    let error = (waltee.logical()).error("CREATE_REPLICATION_SLOT removed LOGICAL test_decoding");
    assert!(error.message.contains("removed is damaged"), "{error:?}");

    fs::remove_file(&removed).unwrap();
    waltee.logical().create_slot("removed", "test_decoding");
    fs::write(&restored, intact).unwrap();
    waltee.restart();
    assert_eq!(rows(&primary, &waltee, "restored").len(), 1800);
    wait_until_well(&waltee, u64::MAX);
}

#[test]
fn a_database_that_cannot_be_read_stops_only_itself() {
    let primary = Cluster::start();
    let file_of = |database: &str, catalog: &str| {
        primary.sql(&format!("CREATE DATABASE {database}"));
        let mut client = primary.login().database(database).connect();
        let path = client.value(&format!("SELECT pg_relation_filepath('{catalog}')"));
        primary.sql("CHECKPOINT");
        primary.data().join(path)
    };
    let missing = file_of("missing", "pg_type");
    let emptied = file_of("emptied", "pg_class");
    let garbled = file_of("garbled", "pg_attribute");
    let barred = file_of("barred", "pg_namespace");
    fs::remove_file(missing).unwrap();
    fs::write(emptied, "").unwrap();
    fs::write(garbled, [0xFF; 8192]).unwrap();
    fs::set_permissions(barred, fs::Permissions::from_mode(0o000)).unwrap();

    let mut waltee = Waltee::start(&primary);
    let mut twins = Twins::new(&primary, &waltee, Format::test_decoding());
    primary.write_filings(1);
    assert!(twins.assert_same().len() > 900);
    waltee.restart();
    for database in ["missing", "emptied", "garbled", "barred"] {
        let named = format!("database \"{database}\"");
        wait_for_status(&waltee.data_dir(), &named, |it| {
            let mut faults = it["sources"][0]["faults"].as_array().unwrap().iter();
            faults.any(|it| {
                it["kind"] == "database_unreadable"
                    && it["message"].as_str().unwrap().contains(&named)
            })
        });
        let refusal = waltee.login().database(database).logical().try_connect();
        assert!(refusal.is_err_and(|it| it.message.contains(&named)));
        primary.sql(&format!("DROP DATABASE {database}"));
    }
    wait_until_well(&waltee, u64::MAX);
}
