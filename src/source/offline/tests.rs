//! Recovery rests on this: the same seed and WAL give the same changes at the same positions,
//! whenever the decoder spills, checkpoints or restarts.

use std::path::Path;

use fastrand::Rng;
use tokio_util::sync::CancellationToken;

use super::Replay;
use crate::decode::{Decoder, DecoderSettings, Files, State, TableScope};
use crate::store::{ChangeLog, Checkpoint, Checkpoints, LogWriter, SourceDir, Spill};
use crate::wal::{Lsn, Major, Timeline};

fn recording(name: &str) -> Replay {
    let dir = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures");
    Replay::of_recording(&dir.join(name)).unwrap()
}

/// Returns every entry of the log. Without `rng`, decoding runs straight through.
fn decode(name: &str, settings: &DecoderSettings, mut rng: Option<Rng>) -> Vec<String> {
    let Replay {
        state,
        wal: mut recorded,
        mut earlier,
        ..
    } = recording(name);
    let (start, mut wal, mut buffer) = (state.position(), Vec::new(), [0; 1 << 16]);
    while let read @ 1.. = recorded.read(&mut buffer).unwrap() {
        wal.extend_from_slice(&buffer[..read]);
    }
    let (scratch, stop) = (tempfile::tempdir().unwrap(), CancellationToken::new());
    let (dir, timeline) = (SourceDir::new(scratch.path(), "dane"), Timeline(1));
    let mut open = |state| {
        let [spill, pages] = [dir.spill(), dir.pages()].map(|dir| Spill::open(dir, &stop).unwrap());
        let read = |buffer: &mut [u8]| earlier.read(buffer);
        let earlier = move |_| anyhow::Ok(read);
        let toast = Spill::at(dir.toast(), &stop);
        let files = Files {
            spill,
            pages,
            toast,
        };
        let mut decoder = Decoder::new(state, files, settings.clone(), earlier).unwrap();
        decoder.fit_pages(0);
        decoder.fit_toast(1 << 20);
        decoder
    };
    let (log, mut decoder) = (ChangeLog::new(dir.log()), open(state));
    let mut writer = LogWriter::create(&log, start, &stop).unwrap();
    let mut checkpoints = Checkpoints::open(dir.checkpoints()).unwrap();
    let mut offset = 0;
    while offset < wal.len() {
        // Half of the pieces are a few records long, so that they end inside statements.
        let longest = |rng: &mut Rng| if rng.bool() { 400 } else { wal.len() / 1000 };
        let size = rng.as_mut().map_or(wal.len(), |rng| {
            let most = longest(rng);
            rng.usize(1..most)
        });
        let mut piece = &wal[offset..wal.len().min(offset + size)];
        offset += piece.len();
        if decoder.skip_until_consistent(&mut piece).unwrap() {
            decoder.decode(piece, &mut writer).unwrap();
        }
        match rng.as_mut().map(|rng| rng.u16(..1000)) {
            Some(0..3) => {
                decoder.compact_pages(u64::MAX).unwrap();
                (writer.close_before(decoder.reclaim_toast(u64::MAX).unwrap())).unwrap();
                let checkpoint = Checkpoint {
                    position: decoder.state().position(),
                    timeline,
                    log: writer.sync().unwrap(),
                    spilled: decoder.sync().unwrap(),
                };
                checkpoints
                    .save(&checkpoint, &decoder.state().stored())
                    .unwrap();
                decoder.pin(checkpoints.spilled()).unwrap();
            }
            Some(3..5) if checkpoints.newest().is_some() => {
                let Checkpoint {
                    position,
                    log: mark,
                    ..
                } = *checkpoints.newest().unwrap();
                decoder = open(checkpoints.load(position, State::load).unwrap());
                decoder.pin(checkpoints.spilled()).unwrap();
                writer = LogWriter::recover(&log, mark, position, &stop).unwrap();
                offset = position.since(start) as usize;
            }
            Some(500..) => decoder.spill_all().unwrap(),
            _ => {}
        }
    }
    writer.publish(timeline, Lsn::MAX).unwrap();
    let (mut cursor, mut entries) = (log.cursor(start), Vec::new());
    while let Some(entry) = cursor.next().unwrap() {
        entries.push(format!("{entry:?}"));
    }
    entries
}

fn assert_deterministic(name: &str, settings: DecoderSettings) {
    let number = |name, default| std::env::var(name).map_or(default, |it| it.parse().unwrap());
    let (first, count) = (
        number("WALTEE_SEED", 1.0),
        number("WALTEE_SCALE", 1.0_f64) * 2.0,
    );
    let straight = decode(name, &settings, None);
    assert!(straight.len() > 1000, "{}", straight.len());
    for seed in (first as u64..).take(count.ceil() as usize) {
        let disturbed = decode(name, &settings, Some(Rng::with_seed(seed)));
        for (expected, found) in straight.iter().zip(&disturbed) {
            assert_eq!(found, expected, "with WALTEE_SEED={seed}");
        }
        assert_eq!(disturbed.len(), straight.len(), "with WALTEE_SEED={seed}");
    }
}

#[test]
fn decoding_is_deterministic_at_logical() {
    assert_deterministic("interleaved/logical", DecoderSettings::default());
}

#[test]
fn decoding_is_deterministic_at_replica() {
    assert_deterministic("interleaved/replica", DecoderSettings::default());
}

#[test]
fn decoding_is_deterministic_with_old_rows() {
    let settings = DecoderSettings {
        old_rows: TableScope::All,
        ..DecoderSettings::default()
    };
    assert_deterministic("interleaved/logical", settings.clone());
    assert_deterministic("interleaved/replica", settings);
}

#[test]
fn decoding_is_deterministic_with_the_toast_store() {
    let settings = DecoderSettings {
        old_rows: TableScope::All,
        toast: TableScope::All,
        large_objects: true,
    };
    assert_deterministic("interleaved/replica", settings);
}

#[test]
fn the_catalogs_have_the_columns_that_each_server_lists() {
    for major in Major::decoded() {
        let replay = recording(&format!("{major}/recording"));
        replay.state.catalog().assert_layouts();
    }
}
