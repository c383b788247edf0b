//! The codec alone, with zstd and with its cache in memory, by the CPU time of one thread.

use std::fs;

use crate::edge::codec::{Batch, Decoder, Effort, Encoder, MemoryCache, Unfinished, Wal};
use crate::edge::compression::{Compressor, Decompressor, Window};
use crate::support::{Cluster, Lsn};

const SEGMENT: u64 = 16 << 20;
/// A walsender's longest message.
const MESSAGE: usize = 128 << 10;

/// Codes the WAL of the rounds between `ends` in each way that an edge may, and prints the speeds.
pub fn measure(primary: &Cluster, ends: &[Lsn]) {
    println!(
        "\n{:<44} {:>11} {:>11} {:>10}",
        "MB of WAL a second, on one core", "encoding", "decoding", "WAL/bytes"
    );
    // An edge starts at level 6, and goes down to 1 while it cannot keep up.
    let few = &ends[..ends.len().min(5)];
    for (name, effort, slots, level, ends) in [
        ("zstd alone, level 6", Effort::None, 0, 6, few),
        ("A backlog, warm cache", Effort::Fast, usize::MAX, 6, ends),
        ("A backlog, no cache, level 6", Effort::Fast, 0, 6, few),
        ("A backlog, no cache, level 1", Effort::Fast, 0, 1, few),
        (
            "Time to spare, warm cache",
            Effort::Full,
            usize::MAX,
            6,
            ends,
        ),
        ("Time to spare, no cache", Effort::Full, 0, 6, few),
    ] {
        let mut link = Link::new(effort, slots, level);
        let rounds = ends.windows(2).map(|bounds| {
            link.carry(
                crate::wal::Lsn(bounds[0].0),
                &read(primary, bounds[0], bounds[1]),
            )
        });
        let rounds: Vec<_> = rounds.collect();
        let last_quarter = &rounds[rounds.len() * 3 / 4..];
        let [wal, bytes, encoding, decoding] =
            [0, 1, 2, 3].map(|it| last_quarter.iter().map(|round| round[it]).sum::<f64>());
        let [encodes, decodes] = [encoding, decoding].map(|seconds| wal / 1e6 / seconds);
        println!(
            "{name:<44} {encodes:>11.0} {decodes:>11.0} {:>10.1}",
            wal / bytes
        );
    }
}

/// Both ends, with nothing between them.
struct Link {
    effort: Effort,
    edge: (Encoder, MemoryCache, Compressor),
    centre: (Decoder, MemoryCache, Decompressor),
}

impl Link {
    fn new(effort: Effort, slots: usize, level: i32) -> Self {
        let compressor = Compressor::new(Window::FROM_EDGE, level).unwrap();
        let decompressor = Decompressor::new(Window::FROM_EDGE).unwrap();
        Self {
            effort,
            edge: (Encoder::default(), MemoryCache::new(slots), compressor),
            centre: (Decoder::default(), MemoryCache::new(slots), decompressor),
        }
    }

    /// Returns the size of `wal` and of its batches, and the seconds to encode and to decode them.
    fn carry(&mut self, start: crate::wal::Lsn, wal: &[u8]) -> [f64; 4] {
        let began = cpu_seconds();
        let batches = self.encode(start, wal);
        let encoded = cpu_seconds();
        let size = |it: &Batch| it.streams.modelled.len() + it.streams.verbatim.len();
        let bytes: usize = batches.iter().map(size).sum();
        assert_eq!(self.decode(batches), wal.len());
        let decoded = cpu_seconds();
        [
            wal.len() as f64,
            bytes as f64,
            encoded - began,
            decoded - encoded,
        ]
    }

    fn encode(&mut self, mut start: crate::wal::Lsn, mut rest: &[u8]) -> Vec<Batch> {
        let ((encoder, cache, compressor), mut batches) = (&mut self.edge, Vec::new());
        while !rest.is_empty() {
            let wal = Wal {
                start,
                wal_end: start,
                bytes: &rest[..rest.len().min(MESSAGE)],
            };
            let mut encode = |it| encoder.encode(wal, it, self.effort, cache).unwrap();
            let (mut batch, length) = encode(Unfinished::Hold)
                .or_else(|| encode(Unfinished::Pass))
                .unwrap();
            let verbatim = std::mem::take(&mut batch.streams.verbatim);
            (compressor.compress(&verbatim, &mut batch.streams.verbatim)).unwrap();
            batches.push(batch);
            (start, rest) = (start + length as u64, &rest[length..]);
        }
        batches
    }

    /// Returns how much WAL has matched its digest.
    fn decode(&mut self, batches: Vec<Batch>) -> usize {
        let (decoder, cache, decompressor) = &mut self.centre;
        let decode = |mut batch: Batch| {
            let compressed = std::mem::take(&mut batch.streams.verbatim);
            let mut rest = &compressed[..];
            while let Some(piece) = decompressor.next(&mut rest).unwrap() {
                batch.streams.verbatim.extend(piece);
            }
            decoder.decode(batch, cache).unwrap().bytes.len()
        };
        batches.into_iter().map(decode).sum()
    }
}

fn read(primary: &Cluster, start: Lsn, end: Lsn) -> Vec<u8> {
    let mut wal = Vec::new();
    for segment in start.0 / SEGMENT..end.0.div_ceil(SEGMENT) {
        let name = format!("pg_wal/00000001{:08X}{:08X}", segment >> 8, segment & 0xFF);
        wal.extend(fs::read(primary.data().join(name)).unwrap());
    }
    wal[(start.0 % SEGMENT) as usize..][..(end.0 - start.0) as usize].to_vec()
}

fn cpu_seconds() -> f64 {
    let counts = fs::read_to_string("/proc/thread-self/schedstat").unwrap();
    counts.split(' ').next().unwrap().parse::<f64>().unwrap() / 1e9
}
