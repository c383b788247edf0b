//! Kills, power cuts and damaged files. Nothing may be lost, repeated or invented.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;
use std::{fs, iter, thread};

use fastrand::Rng;

use crate::support::*;

const BULK: &str = "INSERT INTO bulk SELECT repeat('exhibit ', 200) FROM generate_series(1, 500)";
/// A record longer than the WAL buffers. A crash tears it, unless a commit has flushed it by then.
const TORN: &str = "SELECT pg_logical_emit_message(true, 'torn', repeat('x', 1500000))";

#[test]
fn kills_and_primary_crashes_lose_and_repeat_nothing() {
    let primary = Cluster::with_small_segments().start();
    let waltee = cramped(&primary).stopped();
    endure(primary, waltee, scaled(25), None);
}

#[test]
fn power_cuts_lose_and_repeat_nothing() {
    let primary = Cluster::with_small_segments().start();
    let (waltee, disk) = Disk::stopped(cramped(&primary));
    endure(primary, waltee, scaled(15), Some(disk));
}

#[test]
fn damage_to_any_file_is_healed_or_reported_by_file_and_offset() {
    let primary = Cluster::with_small_segments().start();
    let mut waltee = Waltee::start(&primary);
    let twins = Twins::new(&primary, &waltee, Format::test_decoding());
    // After the restart a checkpoint covers the first part, and the rest is only in the spool.
    primary.write_filings(1);
    twins.read_waltee().until(primary.flush());
    waltee.restart();
    primary.write_filings(3);
    let end = primary.wait_until_acknowledged();
    let native = twins.read_native().until(end);
    waltee.kill();

    let (data, saved) = (waltee.data_dir(), scratch());
    let intact = saved.path().join("data");
    copy_tree(&data, &intact, &|_| {});
    let mut reported = Vec::new();
    for file in files_under(&data) {
        fs::remove_dir_all(&data).unwrap();
        copy_tree(&intact, &data, &|_| {});
        let offset = match fs::metadata(&file).unwrap().len() {
            0 => continue,
            length => length / 8,
        };
        flip_byte(&file, offset);
        match read_or_complaint(&mut waltee, &twins, end) {
            Ok(units) => assert!(units == native, "{file:?} changed the stream"),
            Err(complaint) => {
                let named = format!("{} is damaged at offset ", file.display());
                assert!(complaint.contains(&named), "{file:?}: {complaint}");
                reported.push(file.clone());

                // Meeting the damage must not have destroyed anything.
                flip_byte(&file, offset);
                let units = read_or_complaint(&mut waltee, &twins, end).unwrap();
                assert!(units == native, "the stream changed after {file:?}");
            }
        }
    }
    for kind in ["log", "wal"] {
        let directory = waltee.source_dir().join(kind);
        let seen = reported.iter().any(|file| file.starts_with(&directory));
        assert!(seen, "no damage in {kind} was noticed, only {reported:?}");
    }
}

/// Starts waltee for one reading of its slot, unless it exits or the reader gets an error.
fn read_or_complaint(waltee: &mut Waltee, twins: &Twins, end: Lsn) -> Result<Vec<Unit>, String> {
    let read = || {
        let mut units = twins.try_read_waltee_from(twins.position)?;
        iter::from_fn(|| units.try_next(end).transpose()).collect::<Result<_, Error>>()
    };
    waltee.spawn();
    wait_for("a stream or a complaint", || {
        if !waltee.process().is_running() {
            return Some(Err(waltee.process().failure()));
        }
        match read() {
            Err(error) if is_temporary(&error) => None,
            outcome => {
                waltee.kill();
                Some(outcome.map_err(|error| error.to_string()))
            }
        }
    })
}

/// Whether an error says only that waltee is down, or not yet up.
fn is_temporary(error: &Error) -> bool {
    const CANNOT_CONNECT_NOW: &str = "57P03";
    error.is_disconnect() || error.code == CANNOT_CONNECT_NOW
}

/// With little room, checkpoints and trimming are frequent enough to be struck too.
fn cramped(primary: &Cluster) -> WalteeBuilder {
    (Waltee::builder(primary).set("max_size", "32MB")).set("keep_history", "0")
}

/// Kills waltee again and again under a random workload, cuts the power of its disk if it has a
/// simulated one, and crashes the primary now and then. A consumer must get what native gives.
fn endure(mut primary: Cluster, mut waltee: Waltee, kills: usize, disk: Option<Disk>) {
    let mut rng = rng();
    let mut workload = Interleaving::new(&primary, rng.fork());
    primary.sql("CREATE TABLE bulk (exhibit text)");
    // These sleeps wait for nothing: they choose the moment of the fault.
    let pause = |rng: &mut Rng, most| thread::sleep(Duration::from_millis(rng.u64(..most)));

    // The first deaths come while the data directory is made and the catalog seeded.
    for _ in 0..kills.div_ceil(10) {
        waltee.spawn();
        pause(&mut rng, 300);
        strike(&mut waltee, disk.as_ref(), &mut rng);
    }
    waltee.start_again();
    let twins = Twins::new(&primary, &waltee, Format::test_decoding());

    let (working, end) = (AtomicBool::new(true), AtomicU64::new(u64::MAX));
    let reached = AtomicU64::new(0);
    let received = thread::scope(|scope| {
        let consumer = scope.spawn(|| consume(&twins, &reached, &end));
        let worker = scope.spawn(|| {
            while working.load(SeqCst) {
                workload.step();
                // Leaves waltee time to catch up between its deaths.
                thread::sleep(Duration::from_millis(2));
            }
            workload.finish();
        });
        let _release = OnPanic(|| {
            working.store(false, SeqCst);
            end.store(0, SeqCst);
        });

        let mut bulk = primary.connect();
        for kill in 0..kills {
            // Two transactions that spill: one lives through four kills, one never ends.
            match kill % 6 {
                0 => drop(bulk.sql(&format!("BEGIN; {BULK}"))),
                1..4 => drop(bulk.sql(BULK)),
                4 => drop(bulk.sql(&format!("COMMIT; BEGIN; {BULK}"))),
                _ => {
                    bulk.sql(TORN);
                    primary.crash();
                    primary.start_again();
                    bulk = primary.connect();
                    // On a slow machine the consumer would otherwise outgrow `max_size`.
                    let now = primary.flush().0;
                    wait_until("the consumer", || {
                        consumer.is_finished() || reached.load(SeqCst) >= now
                    });
                }
            }
            pause(&mut rng, 600);
            strike(&mut waltee, disk.as_ref(), &mut rng);
            match rng.u8(..4) {
                0 => waltee.spawn(),
                _ => waltee.start_again(),
            }
        }
        bulk.sql("COMMIT");
        working.store(false, SeqCst);
        worker.join().unwrap();
        end.store(primary.flush().0, SeqCst);
        consumer.join().unwrap()
    });

    let native = twins.read_native().until(Lsn(end.into_inner()));
    for index in 0..native.len().max(received.len()) {
        if let Some(difference) = difference(native.get(index), received.get(index)) {
            panic!("{difference}");
        }
    }
    assert!(native.len() > kills, "the workload hardly ran");
    println!("{} transactions agree after {kills} kills", native.len());
}

/// Kills waltee. Its disk loses all that was not synced, or part of it, or keeps it unsynced for
/// the next process to find.
fn strike(waltee: &mut Waltee, disk: Option<&Disk>, rng: &mut Rng) {
    waltee.kill();
    match (disk, rng.u8(..4)) {
        (None, _) | (_, 0) => {}
        (Some(disk), 1) => disk.cut_power(waltee),
        (Some(disk), _) => {
            disk.write_back_some(rng);
            disk.cut_power(waltee);
        }
    }
}

/// Reads until `end`, as a careful consumer does: it resumes from the last transaction it has.
fn consume(twins: &Twins, reached: &AtomicU64, end: &AtomicU64) -> Vec<Unit> {
    let mut received: Vec<Unit> = Vec::new();
    let read = |received: &mut Vec<Unit>| {
        let start = received.last().map_or(twins.position, |unit| unit.end);
        let mut units = twins.try_read_waltee_from(start)?;
        while units.reached() < Lsn(end.load(SeqCst)) {
            if let Some(unit) = units.try_step()? {
                let position = unit.end;
                received.push(unit);
                units.stream.try_confirm(position)?;
            }
            reached.fetch_max(units.reached().0, SeqCst);
        }
        Ok::<_, Error>(())
    };
    while end.load(SeqCst) > 0 {
        match read(&mut received) {
            Ok(()) => break,
            Err(error) if is_temporary(&error) => {
                thread::sleep(Duration::from_millis(10));
            }
            Err(error) => panic!("the consumer failed with {error}"),
        }
    }
    received
}

/// Runs a closure if it is dropped by a panic, so that other threads stop and the test ends.
struct OnPanic<F: FnMut()>(F);

impl<F: FnMut()> Drop for OnPanic<F> {
    fn drop(&mut self) {
        if thread::panicking() {
            (self.0)();
        }
    }
}
