//! What frames hold beside zstd's stream, in postcard's encoding.
//!
//! The first release knows none of this, and ends a link at a frame that it does not know. So the
//! centre begins its zstd stream with an [`OFFER`], which any zstd passes over, and neither end
//! uses a newer kind of frame before the other has shown that it knows them.

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::codec::{Batch, LONGEST_BATCH, Streams};
use super::compression::Decompressor;
use crate::wal::{Lsn, Timestamp};
use crate::wire::StatusUpdate;

/// A skippable frame of zstd: its magic, its length, and a name.
pub const OFFER: &[u8] = b"\x50\x2A\x4D\x18\x06\0\0\0waltee";

/// The name of a session, which only its two ends know.
pub type Token = [u8; 16];

/// The edge's answer to the [`OFFER`].
#[derive(Serialize, Deserialize)]
pub struct Welcome {
    pub token: Token,
    pub codec_version: u8,
}

/// In an `Open` frame, in either direction: go on with this session.
#[derive(Serialize, Deserialize)]
pub struct Resume {
    pub token: Token,
    /// How many of its frames the sender has.
    pub received: u64,
}

/// The centre's notice that its next command starts the live stream.
#[derive(Serialize, Deserialize)]
pub struct Live {
    pub uses_codec: bool,
}

/// A status update, by how far it has moved since the last.
#[derive(Default, Serialize, Deserialize)]
pub struct Progress {
    flushed: i64,
    applied: i64,
}

impl Progress {
    pub fn between(last: StatusUpdate, next: StatusUpdate) -> Self {
        Self {
            flushed: next.flushed.0.wrapping_sub(last.flushed.0) as i64,
            applied: next.applied.0.wrapping_sub(last.applied.0) as i64,
        }
    }

    /// waltee reports nothing as written that is not flushed.
    pub fn after(&self, last: StatusUpdate) -> StatusUpdate {
        let flushed = Lsn(last.flushed.0.wrapping_add_signed(self.flushed));
        StatusUpdate {
            written: flushed,
            flushed,
            applied: Lsn(last.applied.0.wrapping_add_signed(self.applied)),
            time: Timestamp::now(),
            reply_requested: false,
        }
    }
}

/// A batch of WAL. The rest of the frame is its modelled stream.
#[derive(Serialize, Deserialize)]
struct BatchHeader<'a> {
    digest: [u8; 16],
    /// The verbatim stream, as the next piece of zstd's.
    #[serde(with = "serde_bytes")]
    compressed: &'a [u8],
}

pub fn write(message: &impl Serialize) -> Result<Vec<u8>> {
    Ok(postcard::to_stdvec(message)?)
}

/// Bytes after the message are left for later releases.
pub fn read<'a, T: Deserialize<'a>>(payload: &'a [u8]) -> Result<T> {
    postcard::from_bytes(payload).context("a frame is malformed")
}

pub fn write_batch(batch: &Batch, compressed: &[u8]) -> Result<Vec<u8>> {
    let digest = batch.digest;
    let mut payload = write(&BatchHeader { digest, compressed })?;
    payload.extend_from_slice(&batch.streams.modelled);
    Ok(payload)
}

pub fn read_batch(payload: &[u8], decompressor: &mut Decompressor) -> Result<Batch> {
    let parsed = postcard::take_from_bytes(payload).context("a frame is malformed")?;
    let (
        BatchHeader {
            digest,
            mut compressed,
        },
        modelled,
    ) = parsed;
    let mut verbatim = Vec::new();
    while let Some(piece) = decompressor.next(&mut compressed)? {
        verbatim.extend_from_slice(piece);
        ensure!(verbatim.len() <= 2 * LONGEST_BATCH, "a batch is too long");
    }
    let modelled = modelled.to_vec();
    let streams = Streams { modelled, verbatim };
    Ok(Batch { digest, streams })
}
