//! What the fuzz target `link` runs.

use std::hint::black_box;

use super::cache::{Holdings, Summary};
use super::codec::{Batch, Decoder, Effort, Encoder, MemoryCache, Streams, Unfinished, Wal};
use super::compression::{Decompressor, Window};
use super::messages::{self, Progress, Resume};
use crate::wal::{Lsn, record_crc};

/// The input as each message of the link, as the streams of batches, and as WAL that must come back.
pub fn link(input: &[u8]) {
    black_box(messages::read::<Summary>(input).map(|it| it.used()).ok());
    black_box(messages::read::<Holdings>(input).ok());
    black_box(messages::read::<Resume>(input).ok());
    black_box(
        messages::read::<Progress>(input)
            .map(|it| it.after(Default::default()))
            .ok(),
    );
    let mut decompressor = Decompressor::new(Window::FROM_EDGE).expect("memory");
    black_box(messages::read_batch(input, &mut decompressor).ok());

    // Each piece is a record with the right CRC.
    let mut wal = Vec::new();
    for piece in input.split(|&byte| byte == 0xEE) {
        let Some((&[info, manager], payload)) = piece.split_first_chunk() else {
            continue;
        };
        let mut record = (24 + payload.len() as u32).to_le_bytes().to_vec();
        record.extend([
            9, 0, 0, 0, 8, 0, 0, 0, 0, 0, 0, 0, info, manager, 0, 0, 0, 0, 0, 0,
        ]);
        record.extend(payload);
        let crc = record_crc(&record);
        record[20..24].copy_from_slice(&crc.to_le_bytes());
        wal.extend(record);
        wal.resize(wal.len().next_multiple_of(8), 0);
    }
    let (start, wal_end, bytes) = (Lsn(40), Lsn(40), &wal[..]);
    let wal = Wal {
        start,
        wal_end,
        bytes,
    };
    let (mut decoder, [mut ours, mut theirs]) = (Decoder::default(), [4; 2].map(MemoryCache::new));
    let encoded = Encoder::default().encode(wal, Unfinished::Pass, Effort::Full, &mut theirs);
    if let Some((batch, length)) = encoded.expect("any WAL is encoded") {
        let decoded = decoder
            .decode(batch, &mut ours)
            .expect("what was encoded is decoded");
        assert!(decoded.bytes == &bytes[..length]);
    }

    // A decoder that has learnt those records then reads the input as more of them.
    for piece in input.split(|&byte| byte == 0xED).take(8) {
        let (modelled, verbatim) = (piece.to_vec(), input.to_vec());
        let (digest, streams) = ([0; 16], Streams { modelled, verbatim });
        black_box(decoder.decode(Batch { digest, streams }, &mut ours).is_ok());
    }
}
