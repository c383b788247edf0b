//! The spool's handling of files and timelines, on bytes that need not be WAL. Torn tails are
//! tested on real WAL, in `tests/relay.rs`.

use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use tempfile::TempDir;
use tokio_util::sync::CancellationToken;

use super::*;
use crate::wal::{Major, SystemId};

const MIB: u64 = 1 << 20;
const FIRST: Timeline = Timeline(1);

fn spool_at(start: u64) -> (TempDir, Spool) {
    let dir = tempfile::tempdir().unwrap();
    let cluster = Cluster {
        system_id: SystemId(7),
        major: Major::NEWEST,
        segment_size: SegmentSize::try_from(MIB).unwrap(),
    };
    let spool = Spool::create(
        dir.path(),
        cluster,
        &TimelineHistory::root(FIRST),
        Lsn(start),
    )
    .unwrap();
    (dir, spool)
}

/// Bytes that tell their position and timeline.
fn wal(timeline: u32, range: Range<u64>) -> Vec<u8> {
    range.map(|at| (at % 251) as u8 ^ timeline as u8).collect()
}

fn history(timeline: u32, parent_end: u64) -> TimelineHistory {
    let file = format!("1\t{}\tno recovery target specified\n", Lsn(parent_end));
    TimelineHistory::parse(Timeline(timeline), file.as_bytes()).unwrap()
}

/// Switches to `history` if there is one, and appends that timeline's WAL up to `end`.
async fn extend(spool: &Spool, history: Option<TimelineHistory>, end: u64) {
    let mut writer = SpoolWriter::start(spool, CancellationToken::new()).unwrap();
    if let Some(history) = history {
        writer.switch(history).await.unwrap();
    }
    let mut lengths = [100, 30_000, 131_072].into_iter().cycle();
    while writer.end().0 < end {
        let (at, history) = (writer.end(), spool.history());
        let timeline = history.timeline_at(at);
        let limit = history.end_of(timeline).map_or(end, |it| it.at.0.min(end));
        let piece = wal(timeline.0, at.0..limit.min(at.0 + lengths.next().unwrap()));
        writer.append(&mut Bytes::from(piece)).await.unwrap();
    }
    writer.close().await.unwrap();
}

fn read_all(reader: &mut SpoolReader) -> Result<Vec<u8>, ReadError> {
    let (mut all, mut buffer) = (Vec::new(), vec![0; 70_000]);
    loop {
        match reader.read(&mut buffer)? {
            0 => return Ok(all),
            length => all.extend(&buffer[..length]),
        }
    }
}

fn contents(spool: &Spool) -> Vec<u8> {
    let mut reader = spool.reader(spool.head().timeline, spool.start(), Follow::Flushed);
    read_all(&mut reader).unwrap()
}

#[tokio::test]
async fn only_the_unfinished_segment_is_partial() {
    let (dir, spool) = spool_at(MIB + 40);
    extend(&spool, None, 3 * MIB + 500).await;
    assert!(contents(&spool) == wal(1, MIB..3 * MIB + 500));
    let names = [
        "000000010000000000000001",
        "000000010000000000000002",
        "000000010000000000000003.partial",
        "manifest",
    ];
    assert_eq!(disk::list(dir.path()).unwrap(), names);
}

#[tokio::test]
async fn a_hold_stops_only_the_readers_of_settled_wal() {
    let (_dir, spool) = spool_at(MIB);
    spool.hold();
    spool.release(FIRST, Lsn(MIB + 10));
    extend(&spool, None, MIB + 500).await;
    let mut reader = spool.reader(FIRST, Lsn(MIB), Follow::Settled);
    assert_eq!(read_all(&mut reader).unwrap().len(), 10);
    assert_eq!(contents(&spool).len(), 500);
    assert!(!reader.wait(Duration::from_millis(1)).await);
    let waiter = tokio::spawn(async move { reader.wait(Duration::from_secs(60)).await });
    tokio::task::yield_now().await;
    spool.release(FIRST, Lsn(MIB + 11));
    assert!(waiter.await.unwrap());
}

#[tokio::test]
async fn a_fork_behind_the_end_stops_only_the_readers_beyond_it() {
    let (dir, spool) = spool_at(MIB);
    let fork = 2 * MIB + 800;
    extend(&spool, None, 4 * MIB + 100).await;
    let mut behind = spool.reader(FIRST, Lsn(2 * MIB), Follow::Written);
    behind.read(&mut [0; 800]).unwrap();
    let mut beyond = spool.reader(FIRST, Lsn(fork + 1), Follow::Written);

    extend(&spool, Some(history(2, fork)), 3 * MIB).await;
    assert!(read_all(&mut behind).unwrap() == wal(2, fork..3 * MIB));
    let error = read_all(&mut beyond).unwrap_err();
    assert!(matches!(error, ReadError::Forked { at, .. } if at.0 == fork));
    let reopened = Spool::open(dir.path()).unwrap();
    assert_eq!(
        reopened.history_of(FIRST),
        Some(TimelineHistory::root(FIRST))
    );
    assert!(contents(&reopened) == [wal(1, MIB..fork), wal(2, fork..3 * MIB)].concat());
}

#[tokio::test]
async fn a_switch_may_lie_ahead_of_the_spool_or_before_its_start() {
    for fork in [2 * MIB + 900, 3 * MIB, 3 * MIB + 900] {
        let (_dir, spool) = spool_at(2 * MIB);
        extend(&spool, None, 2 * MIB + 100).await;
        extend(&spool, Some(history(2, fork)), 4 * MIB).await;
        assert!(contents(&spool) == [wal(1, 2 * MIB..fork), wal(2, fork..4 * MIB)].concat());
    }
    let (_dir, spool) = spool_at(2 * MIB);
    let fork = MIB + 900;
    extend(&spool, Some(history(2, fork)), 4 * MIB).await;
    assert!(contents(&spool) == [wal(1, MIB..fork), wal(2, fork..4 * MIB)].concat());
}

#[tokio::test]
async fn a_history_may_return_to_an_abandoned_branch() {
    let (dir, spool) = spool_at(MIB);
    extend(&spool, None, 5 * MIB + 100).await;
    extend(&spool, Some(history(2, MIB + 800)), 2 * MIB).await;
    extend(&spool, Some(history(3, 6 * MIB)), 3 * MIB).await;
    assert!(contents(&Spool::open(dir.path()).unwrap()) == wal(1, MIB..3 * MIB));
}

#[tokio::test]
async fn trimming_keeps_the_end_and_a_backfill_undoes_it() {
    let (dir, spool) = spool_at(MIB);
    extend(&spool, None, 5 * MIB).await;
    spool.trim(Lsn::MAX).unwrap();
    assert_eq!(Spool::open(dir.path()).unwrap().start(), Lsn(4 * MIB));
    let error = read_all(&mut spool.reader(FIRST, Lsn(MIB), Follow::Written)).unwrap_err();
    assert!(matches!(error, ReadError::Trimmed { .. }));

    let mut unfinished = Backfill::new(&spool, Lsn(2 * MIB + 5));
    unfinished.append(&wal(1, 2 * MIB..3 * MIB + 9)).unwrap();
    unfinished.finish().unwrap();
    assert_eq!(disk::list(dir.path()).unwrap().len(), 2);

    let mut backfill = Backfill::new(&spool, Lsn(2 * MIB + 5));
    backfill.append(&wal(1, 2 * MIB..4 * MIB + 9)).unwrap();
    backfill.finish().unwrap();
    assert!(contents(&spool) == wal(1, 2 * MIB..5 * MIB));
}

#[tokio::test]
async fn a_backfill_goes_on_where_it_was_cut() {
    let (_dir, spool) = spool_at(4 * MIB);
    extend(&spool, None, 5 * MIB).await;
    let fetch = |from, range: std::ops::Range<u64>| {
        let mut backfill = Backfill::new(&spool, Lsn(from));
        assert_eq!(backfill.wanted(), Some(Lsn(range.start)));
        backfill.append(&wal(1, range)).unwrap();
        backfill
    };
    fetch(2 * MIB, 2 * MIB..3 * MIB + 9);
    Backfill::discard_unsynced(&spool).unwrap();
    fetch(2 * MIB, 3 * MIB..3 * MIB + 7);
    // Another reader needs more, and gets what the first one fetched.
    let further = fetch(MIB, MIB..2 * MIB + 5);
    assert_eq!(further.wanted(), Some(Lsn(3 * MIB + 7)));
    fetch(MIB, 3 * MIB + 7..4 * MIB).finish().unwrap();
    assert!(contents(&spool) == wal(1, MIB..5 * MIB));
}

#[tokio::test]
async fn a_short_segment_is_reported_by_file_and_offset() {
    let (dir, spool) = spool_at(MIB);
    extend(&spool, None, 3 * MIB).await;
    let path = dir.path().join("000000010000000000000001");
    disk::open(&path).unwrap().set_len(4096).unwrap();
    let error = read_all(&mut spool.reader(FIRST, Lsn(MIB), Follow::Written)).unwrap_err();
    let expected = "000000010000000000000001 is damaged at offset 4096";
    assert!(error.to_string().contains(expected), "{error}");
}
