//! Whatever goes in comes out, on the recorded WAL of every major.

use std::mem::offset_of;
use std::path::Path;

use fastrand::Rng;

use super::*;
use crate::wal::headers::*;
use crate::wal::{Lsn, PAGE_SIZE, RelFile};

const RECORDINGS: [&str; 7] = [
    "14/recording",
    "15/recording",
    "16/recording",
    "17/recording",
    "18/recording",
    "interleaved/logical",
    "interleaved/replica",
];

fn fixture(name: &str) -> std::path::PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("fixtures")
        .join(name)
}

fn rng() -> Rng {
    let seed = std::env::var("WALTEE_SEED").map_or(1, |it| it.parse().unwrap());
    println!("WALTEE_SEED={seed}");
    Rng::with_seed(seed)
}

/// Returns a recording's WAL, and its start as the addresses of its first pages tell it.
fn recorded(name: &str) -> (Lsn, Vec<u8>) {
    let file = std::fs::File::open(fixture(name).join("wal.zst")).unwrap();
    let wal = zstd::decode_all(file).unwrap();
    let address = |at: usize| u64::from_le_bytes(*wal[at + 8..].first_chunk().unwrap());
    let is_page =
        |&at: &usize| address(at + PAGE_SIZE).wrapping_sub(address(at)) == PAGE_SIZE as u64;
    let first = (0..PAGE_SIZE).step_by(8).find(is_page).unwrap();
    (Lsn(address(first) - first as u64), wal)
}

/// Both ends, with a cache each.
#[derive(Default)]
struct Ends {
    encoder: Encoder,
    decoder: Decoder,
    caches: [MemoryCache; 2],
    batches: Vec<Batch>,
}

impl Ends {
    fn with_slots(slots: usize) -> Self {
        Self {
            caches: [(); 2].map(|()| MemoryCache::new(slots)),
            ..Self::default()
        }
    }

    /// Sends `wal` in pieces that end where `next` says, and returns the size of the two streams.
    #[track_caller]
    fn send(
        &mut self,
        start: Lsn,
        wal: &[u8],
        mut next: impl FnMut() -> (usize, Unfinished, Effort),
    ) -> [usize; 2] {
        let (mut at, mut end, mut sizes) = (0, 0, [0; 2]);
        while at < wal.len() {
            let (more, unfinished, effort) = next();
            end = wal.len().min(end + more);
            let unfinished = if end == wal.len() {
                Unfinished::Pass
            } else {
                unfinished
            };
            let piece = Wal {
                start: start + at as u64,
                wal_end: start + (end + more / 2) as u64,
                bytes: &wal[at..end],
            };
            let encoded = self
                .encoder
                .encode(piece, unfinished, effort, &mut self.caches[0]);
            let Some((batch, length)) = encoded.unwrap() else {
                assert!(unfinished == Unfinished::Hold);
                continue;
            };
            sizes[0] += batch.streams.modelled.len();
            sizes[1] += batch.streams.verbatim.len();
            self.batches.push(batch.clone());
            let decoded = self.decoder.decode(batch, &mut self.caches[1]).unwrap();
            let bytes = &piece.bytes[..length];
            assert!(decoded == Wal { bytes, ..piece }, "at {}", piece.start);
            at += length;
        }
        sizes
    }
}

fn as_a_walsender_does() -> (usize, Unfinished, Effort) {
    (128 << 10, Unfinished::Hold, Effort::Full)
}

fn at_any_byte(rng: &mut Rng) -> (usize, Unfinished, Effort) {
    let longest = [9, 500, 20_000, 20_000, 400_000][rng.usize(..5)];
    let unfinished = [Unfinished::Hold, Unfinished::Pass][rng.usize(..2)];
    let effort = match rng.u8(..20) {
        0 => Effort::None,
        1..8 => Effort::Fast,
        _ => Effort::Full,
    };
    (rng.usize(1..longest), unfinished, effort)
}

#[test]
fn the_wal_of_every_major_is_understood_and_cached_pages_cost_little() {
    for name in &RECORDINGS[..5] {
        let ((start, wal), mut ends) = (recorded(name), Ends::with_slots(1000));
        let [modelled, verbatim] = ends.send(start, &wal, as_a_walsender_does);
        assert!(
            verbatim < wal.len() / 3,
            "{name}: {verbatim} passed through"
        );
        let cold = ends.decoder.take_images();

        let mut warm = Ends {
            caches: ends.caches,
            ..Ends::default()
        };
        let [again, _] = warm.send(start, &wal, as_a_walsender_does);
        assert!(cold.all > 20 && warm.decoder.take_images().cached == cold.all);
        assert!(again < modelled * 3 / 4, "{name}: {again} after {modelled}");
    }
}

/// Pages are full of small numbers, many of which could be a record's header.
#[test]
fn a_false_header_in_the_rest_of_a_record_that_was_cut_hides_no_other() {
    const PIECE: usize = 4 * PAGE_SIZE;
    let (start, mut wal) = recorded("18/recording");
    // A walsender cuts a record only where a page starts.
    let first = PAGE_SIZE - start.0 as usize % PAGE_SIZE;
    let images_found = |wal: &[u8]| {
        let (mut ends, mut first) = (Ends::default(), Some(first));
        let piece = || {
            (
                first.take().unwrap_or(PIECE),
                Unfinished::Pass,
                Effort::Full,
            )
        };
        ends.send(start, wal, piece);
        ends.decoder.take_images().all
    };
    let (expected, mut planted) = (images_found(&wal), 0);
    for page in (first..wal.len() - PAGE_SIZE).step_by(PIECE) {
        let xlp_rem_len = u32::from_le_bytes(*wal[page + 16..].first_chunk().unwrap());
        if xlp_rem_len >= 24 {
            let header = [20_000, start.0].map(u64::to_le_bytes);
            wal[page + 24..][..16].copy_from_slice(header.as_flattened());
            planted += 1;
        }
    }
    assert!(planted > 10 && expected > 50, "{planted}, {expected}");
    assert_eq!(images_found(&wal), expected);
}

/// The images of 14 have other flags, and no record but one with an image may reach a new page.
#[test]
fn the_major_is_learnt_from_a_page_that_passes_through() {
    let (start, wal) = recorded("14/recording");
    let mut whole = Ends::default();
    whole.send(start, &wal, as_a_walsender_does);
    let all = whole.decoder.take_images().all;

    // Each page's header is sent apart, so none is ever part of a record that is understood.
    let (mut apart, first) = (Ends::default(), PAGE_SIZE - start.0 as usize % PAGE_SIZE);
    let mut lengths = [first]
        .into_iter()
        .chain([24, PAGE_SIZE - 24].into_iter().cycle());
    let piece = || (lengths.next().unwrap(), Unfinished::Pass, Effort::Full);
    apart.send(start, &wal, piece);
    let found = apart.decoder.take_images().all;
    assert!(found > all / 10, "{found} of {all}");
}

#[test]
fn every_fixture_comes_back_cut_at_any_byte() {
    let (mut rng, mut ends) = (rng(), Ends::with_slots(40));
    // One pair of ends meets them all, so each finds the pages and the templates of another.
    for name in RECORDINGS {
        let ((start, wal), skip) = (recorded(name), rng.usize(..PAGE_SIZE));
        ends.send(start + skip as u64, &wal[skip..], || at_any_byte(&mut rng));
    }
}

#[test]
fn damaged_wal_comes_back_as_it_is() {
    let (mut rng, mut ends) = (rng(), Ends::with_slots(200));
    for name in &RECORDINGS[..5] {
        let (start, mut wal) = recorded(name);
        for _ in 0..100 {
            let (at, length) = (rng.usize(..wal.len() - 2 * PAGE_SIZE), rng.usize(..3000));
            let page = at + (start + at as u64).0.wrapping_neg() as usize % PAGE_SIZE;
            match rng.u8(..5) {
                0 => wal[at] ^= 1 << rng.u8(..8),
                1 => wal[at..at + length].fill(0),
                2 => rng.fill(&mut wal[at..at + length]),
                3 => wal.copy_within(at..at + length, page),
                _ => wal[page + rng.usize(..24)] ^= 1 << rng.u8(..8),
            }
        }
        ends.send(start, &wal, || at_any_byte(&mut rng));
    }
}

/// Damage fails a record's CRC, and so reaches little of the codec. These records pass it.
#[test]
fn records_with_damaged_contents_and_the_right_crc_come_back() {
    let (mut rng, mut ends) = (rng(), Ends::with_slots(200));
    for name in &RECORDINGS[..5] {
        let (start, mut wal) = recorded(name);
        // Where each byte that is not of a page header lies. No recording leaves its segment.
        let is_content = |&at: &usize| (start.0 as usize + at) % PAGE_SIZE >= 24;
        let places: Vec<usize> = (0..wal.len()).filter(is_content).collect();
        let (mut rest, mut damaged) = (&places[..], 0);
        while let Some(header) = rest.first_chunk::<4>() {
            let length = u32::from_le_bytes(header.map(|at| wal[at])) as usize;
            let Some(record) = rest.get(..length).filter(|_| length > 24) else {
                break;
            };
            let mut bytes: Vec<u8> = record.iter().map(|&at| wal[at]).collect();
            for _ in 0..rng.u8(..3) {
                let reach = [100, 400, length][rng.usize(..3)].min(length);
                bytes[rng.usize(24..reach)] ^= 1 << rng.u8(..8);
            }
            let crc = crate::wal::record_crc(&bytes);
            bytes[20..24].copy_from_slice(&crc.to_le_bytes());
            record
                .iter()
                .zip(bytes)
                .for_each(|(&at, byte)| wal[at] = byte);
            (rest, damaged) = (
                &rest[length.next_multiple_of(8).min(rest.len())..],
                damaged + 1,
            );
        }
        assert!(damaged > 100, "{name}: {damaged}");
        ends.send(start, &wal, as_a_walsender_does);
    }
}

/// A generic record has no main data, so its headers end with those of a block, which may be short.
#[test]
fn a_record_whose_headers_end_with_any_kind_of_block_comes_back() {
    let mut ends = Ends::with_slots(4);
    for last in [0, BKPBLOCK_SAME_REL] {
        let mut record = vec![0; size_of::<XLogRecord>()];
        record[offset_of!(XLogRecord, xl_prev)] = 8;
        for (id, fork_flags) in [(0, 0), (1, last)] {
            record.extend([id, fork_flags, 4, 0]);
            if fork_flags == 0 {
                record.extend([1; size_of::<RelFile>()]);
            }
            record.extend(u32::from(id).to_le_bytes());
        }
        record.extend(b"onetwo..");
        record[offset_of!(XLogRecord, xl_tot_len)] = record.len() as u8;
        let crc = crate::wal::record_crc(&record).to_le_bytes();
        record[offset_of!(XLogRecord, xl_crc)..][..4].copy_from_slice(&crc);
        record.resize(record.len().next_multiple_of(MAXIMUM_ALIGNOF), 0);
        let [_, verbatim] = ends.send(Lsn(40), &record, as_a_walsender_does);
        assert!(verbatim < record.len(), "it passed through");
    }
}

#[test]
fn a_wrong_page_or_an_altered_batch_gives_no_wrong_byte() {
    let ((start, wal), mut rng) = (recorded("18/recording"), rng());
    let (wal, mut first) = (&wal[..100_000], Ends::with_slots(1000));
    first.send(start, wal, as_a_walsender_does);
    let cache = first.caches[0].clone();
    let mut second = Ends {
        caches: first.caches,
        ..Ends::default()
    };
    second.send(start, wal, as_a_walsender_does);
    let mut refused = 0;
    for _ in 0..60 {
        let (mut batch, mut cache) = (second.batches[0].clone(), cache.clone());
        let slot = rng.usize(..cache.pages.len());
        let victim = match rng.u8(..3) {
            0 => &mut batch.streams.modelled[..],
            1 => &mut batch.streams.verbatim[..],
            _ => &mut cache.pages[slot].1[..],
        };
        victim[rng.usize(..victim.len())] ^= 1 << rng.u8(..8);
        match Decoder::default().decode(batch, &mut cache) {
            Ok(decoded) => assert!(decoded.bytes == wal),
            Err(_) => refused += 1,
        }
    }
    assert!(refused > 40, "{refused}");
}

/// An edge of this version may be older than its centre, so what it wrote must stay readable. The
/// file is written once for each version, and never again.
#[test]
fn the_recorded_batches_of_this_version_are_decoded() {
    type Recorded = Vec<([u8; 16], Vec<u8>, Vec<u8>)>;
    const SLOTS: usize = 1000;
    let path = fixture(&format!("codec/batches-{VERSION}.zst"));
    let Ok(file) = std::fs::File::open(&path) else {
        let (mut rng, mut ends) = (Rng::with_seed(1), Ends::with_slots(SLOTS));
        for name in ["14/recording", "18/recording", "18/recording"] {
            let (start, wal) = recorded(name);
            ends.send(start, &wal, || {
                (30_000, Unfinished::Hold, at_any_byte(&mut rng).2)
            });
        }
        let parts = |it: Batch| (it.digest, it.streams.modelled, it.streams.verbatim);
        let recorded: Recorded = ends.batches.into_iter().map(parts).collect();
        let bytes = zstd::encode_all(&postcard::to_stdvec(&recorded).unwrap()[..], 9);
        std::fs::write(&path, bytes.unwrap()).unwrap();
        panic!("this version had no file; commit the new {path:?}");
    };
    let recorded: Recorded = postcard::from_bytes(&zstd::decode_all(file).unwrap()).unwrap();
    let (mut decoder, mut cache) = (Decoder::default(), MemoryCache::new(SLOTS));
    for (digest, modelled, verbatim) in recorded {
        let streams = Streams { modelled, verbatim };
        let decoded = decoder.decode(Batch { digest, streams }, &mut cache);
        assert!(
            decoded.is_ok(),
            "the codec has changed, and needs a new VERSION"
        );
    }
    assert!(decoder.take_images().cached > 20);
}
