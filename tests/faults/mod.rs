//! Kills, power cuts and damaged files. Nothing may be lost, repeated or invented.

mod everything;

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;
use std::{fs, iter, thread};

use fastrand::Rng;

use crate::support::*;
use everything::{CachingEdge, Everything};

const BULK: &str = "INSERT INTO bulk SELECT repeat('exhibit ', 200) FROM generate_series(1, 500)";
/// A record longer than the WAL buffers. A crash tears it, unless a commit has flushed it by then.
const TORN: &str = "SELECT pg_logical_emit_message(true, 'torn', repeat('x', 1500000))";

#[test]
fn kills_and_primary_crashes_lose_and_repeat_nothing() {
    let primary = Cluster::with_small_segments().start();
    let waltee = cramped(&primary).stopped();
    endure(primary, waltee, scaled(18), None, None);
}

#[test]
fn power_cuts_lose_and_repeat_nothing() {
    let primary = Cluster::with_small_segments().start();
    let (waltee, disk) = Disk::stopped(cramped(&primary));
    endure(primary, waltee, scaled(12), Some(disk), None);
}

#[test]
fn kills_with_every_feature_on_lose_and_repeat_nothing() {
    let primary = Cluster::with_small_segments().start();
    let (edge, builder) = CachingEdge::start(&primary);
    endure(primary, builder.stopped(), scaled(10), None, Some(edge));
}

#[test]
fn power_cuts_with_every_feature_on_lose_and_repeat_nothing() {
    let primary = Cluster::with_small_segments().start();
    let (edge, builder) = CachingEdge::start(&primary);
    let (waltee, disk) = Disk::stopped(builder);
    endure(primary, waltee, scaled(6), Some(disk), Some(edge));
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
            Err(error) if error.is_temporary() => None,
            outcome => {
                waltee.kill();
                Some(outcome.map_err(|error| error.to_string()))
            }
        }
    })
}

/// With little room, checkpoints and trimming are frequent enough to be struck too.
fn cramped(primary: &Cluster) -> WalteeBuilder {
    (Waltee::builder(primary).set("max_size", "32MB")).set("keep_history", "0")
}

/// Kills waltee again and again under a random workload, cuts the power of its disk if it has a
/// simulated one, and crashes the primary now and then. A consumer must get what native gives.
/// With an edge, [`Everything`] is on.
fn endure(
    mut primary: Cluster,
    mut waltee: Waltee,
    kills: usize,
    disk: Option<Disk>,
    edge: Option<CachingEdge>,
) {
    let (mut rng, busy) = (rng(), Busy(primary.port()));
    primary.sql("CREATE DATABASE busy");
    let mut workload = Interleaving::new(&busy, rng.fork());
    busy.connect().sql("CREATE TABLE bulk (exhibit text)");
    // These sleeps wait for nothing: they choose the moment of the fault.
    let pause = |rng: &mut Rng, most| thread::sleep(Duration::from_millis(rng.u64(..most)));

    // The first deaths come while the data directory is made and the catalog seeded.
    for _ in 0..kills.div_ceil(10) {
        waltee.spawn();
        pause(&mut rng, 300);
        strike(&mut waltee, disk.as_ref(), &mut rng);
    }
    waltee.start_again();
    let everything = edge.map(|edge| Everything::turn_on(edge, &primary, &mut waltee));
    let twins = Twins::new(&primary, &waltee, Format::test_decoding().database("busy"));

    let (working, end, reached) = (End::unknown(), End::unknown(), AtomicU64::new(0));
    let (ports, login) = ([waltee.port()], primary.login());
    let received = thread::scope(|scope| {
        let _release = [&end, &working].map(EndOnPanic);
        let consumer =
            scope.spawn(|| twins.follow(&ports, &end, |it| _ = reached.fetch_max(it.0, SeqCst)));
        let worker = scope.spawn(|| {
            while !working.is_now() {
                workload.step();
                // Leaves waltee time to catch up between its deaths.
                thread::sleep(Duration::from_millis(if everything.is_some() {
                    10
                } else {
                    2
                }));
            }
            workload.finish();
        });
        let clerk = everything
            .is_some()
            .then(|| scope.spawn(|| everything::file(&login, &working)));

        let mut bulk = busy.connect();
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
                    bulk = busy.connect();
                    // On a slow machine the consumer would otherwise outgrow `max_size`.
                    let now = primary.flush().0;
                    wait_until("the consumer", || {
                        consumer.is_finished() || reached.load(SeqCst) >= now
                    });
                    if let Some(everything) = &everything {
                        everything.catch_up(&primary, &waltee);
                        // A target's slot is saved only after seconds, or by a clean stop.
                        if kill % 24 == 23 {
                            waltee.restart();
                        }
                    }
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
        working.set_now();
        iter::once(worker)
            .chain(clerk)
            .for_each(|it| it.join().unwrap());
        end.set(primary.flush());
        consumer.join().unwrap()
    });

    let native = twins.read_native().until(end.get());
    assert_same_units(&native, &received);
    everything.inspect(|it| it.assert_whole(&primary, &waltee));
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
