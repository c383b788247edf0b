//! Encrypted frames: a length in two bytes, then a Noise message that holds a kind and a payload.
//!
//! Each direction numbers its frames, and the number is the nonce. So a frame that is changed,
//! dropped, repeated or moved fails to decrypt, and ends the link.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use snow::StatelessTransportState;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader, ReadHalf, WriteHalf, split};
use tokio::time::timeout;

use super::rate::{Priority, RateLimiter};
use crate::wire::Socket;

/// An end that has had nothing to send for this long sends an empty frame. It is longer than the
/// receiver waits to ping an idle primary, so the live stream needs none.
pub const HEARTBEAT: Duration = Duration::from_secs(6);
/// An end that waits this long for a byte gives the link up.
const SILENCE_LIMIT: Duration = Duration::from_secs(15);

pub const LONGEST_PAYLOAD: usize = 16 << 10;
/// The kind, and the authentication tag.
const OVERHEAD: usize = 1 + 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrameKind {
    /// The next bytes of the zstd stream, if any.
    Data = 0,
    /// The connection inside was closed, as opposed to cut.
    End = 1,
    /// To the edge: connect. From it: connected, and one byte for whether that was on its machine.
    /// Or, either way, a `Resume`.
    Open = 2,
    /// Why the edge did not connect.
    Refusal = 3,

    // The first release knows only those above. `messages.rs` has what these hold.
    Welcome = 4,
    /// How many of the session's frames have been used.
    Receipt = 5,
    /// The start of a message that is too long for one frame.
    More = 6,
    Live = 7,
    /// The two halves of the agreement on the cache.
    Summary = 8,
    Holdings = 9,
    Wal = 10,
    /// A status update, and one that asks for a reply.
    Status = 11,
    Ping = 12,
}

impl FrameKind {
    #[rustfmt::skip]
    const ALL: [Self; 13] = [
        Self::Data, Self::End, Self::Open, Self::Refusal, Self::Welcome, Self::Receipt, Self::More,
        Self::Live, Self::Summary, Self::Holdings, Self::Wal, Self::Status, Self::Ping,
    ];
}

/// A connection on which the handshake is done.
pub struct Link {
    pub sender: FrameWriter,
    pub receiver: FrameReader,
}

impl Link {
    pub fn new(socket: Box<dyn Socket>, keys: StatelessTransportState) -> Self {
        let (keys, (reading, writing)) = (Arc::new(keys), split(socket));
        Self {
            sender: FrameWriter {
                socket: writing,
                limiter: None,
                priority: Priority::Bulk,
                cipher: Cipher::new(keys.clone()),
            },
            receiver: FrameReader {
                socket: BufReader::new(reading),
                cipher: Cipher::new(keys),
            },
        }
    }
}

/// One direction's nonce, and its current frame both plain and encrypted.
struct Cipher {
    keys: Arc<StatelessTransportState>,
    nonce: u64,
    plain: Vec<u8>,
    sealed: Vec<u8>,
}

impl Cipher {
    fn new(keys: Arc<StatelessTransportState>) -> Self {
        Self {
            keys,
            nonce: 0,
            plain: Vec::new(),
            sealed: Vec::new(),
        }
    }

    /// Returns the frame with its length.
    fn seal(&mut self, kind: FrameKind, payload: &[u8]) -> Result<&[u8]> {
        self.plain.clear();
        self.plain.push(kind as u8);
        self.plain.extend_from_slice(payload);
        self.sealed.resize(2 + payload.len() + OVERHEAD, 0);
        let (length, message) = self.sealed.split_at_mut(2);
        length.copy_from_slice(&u16::try_from(message.len())?.to_be_bytes());
        let written = self.keys.write_message(self.nonce, &self.plain, message);
        written.map_err(|cause| anyhow!("cannot encrypt: {cause}"))?;
        self.nonce += 1;
        Ok(&self.sealed)
    }

    fn open(&mut self) -> Result<(FrameKind, &[u8])> {
        self.plain.resize(self.sealed.len(), 0);
        let read = (self.keys).read_message(self.nonce, &self.sealed, &mut self.plain);
        self.plain.truncate(read.map_err(|_| altered())?);
        self.nonce += 1;
        let (&byte, payload) = self.plain.split_first().context("a frame has no kind")?;
        match FrameKind::ALL.into_iter().find(|&kind| kind as u8 == byte) {
            Some(kind) => Ok((kind, payload)),
            None => bail!("a frame is of the unknown kind {byte}"),
        }
    }
}

pub struct FrameWriter {
    socket: WriteHalf<Box<dyn Socket>>,
    pub limiter: Option<RateLimiter>,
    pub priority: Priority,
    cipher: Cipher,
}

impl FrameWriter {
    /// Sends `payload` in as many frames as it takes, and at least one.
    pub async fn send(&mut self, kind: FrameKind, mut payload: &[u8]) -> Result<()> {
        loop {
            let (first, rest) = payload.split_at(payload.len().min(LONGEST_PAYLOAD));
            let mut frame = self.cipher.seal(kind, first)?;
            while !frame.is_empty() {
                let allowed = match &self.limiter {
                    Some(limiter) => limiter.admit(frame.len(), self.priority).await,
                    None => frame.len(),
                };
                let (now, later) = frame.split_at(allowed);
                self.socket.write_all(now).await?;
                frame = later;
            }
            if rest.is_empty() {
                return Ok(());
            }
            payload = rest;
        }
    }
}

pub struct FrameReader {
    socket: BufReader<ReadHalf<Box<dyn Socket>>>,
    cipher: Cipher,
}

impl FrameReader {
    pub async fn next(&mut self) -> Result<(FrameKind, &[u8])> {
        self.fill(2).await?;
        let length = usize::from(u16::from_be_bytes(self.cipher.sealed[..].try_into()?));
        ensure!(length <= LONGEST_PAYLOAD + OVERHEAD, altered());
        self.fill(length).await?;
        self.cipher.open()
    }

    /// Silence is timed from byte to byte, and only while reading. So neither a slow link nor a
    /// slow reader at this end is taken for a dead link.
    async fn fill(&mut self, length: usize) -> Result<()> {
        self.cipher.sealed.resize(length, 0);
        let mut rest = &mut self.cipher.sealed[..];
        while !rest.is_empty() {
            match timeout(SILENCE_LIMIT, self.socket.read_buf(&mut rest)).await {
                Ok(read) => ensure!(read? > 0, "it was cut"),
                Err(_) => bail!("it was silent for {} s", SILENCE_LIMIT.as_secs()),
            }
        }
        Ok(())
    }
}

fn altered() -> anyhow::Error {
    anyhow!("bytes were altered on the way")
}
