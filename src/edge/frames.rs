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

use super::rate::RateLimiter;
use crate::wire::Socket;

/// An end that has had nothing to send for this long sends an empty frame.
pub const HEARTBEAT: Duration = Duration::from_secs(3);
/// An end that waits this long for a byte gives the link up.
const SILENCE_LIMIT: Duration = Duration::from_secs(15);

const LONGEST_PAYLOAD: usize = 16 << 10;
/// The kind, and the authentication tag.
const OVERHEAD: usize = 1 + 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrameKind {
    /// The next bytes of the zstd stream, if any.
    Data = 0,
    /// The connection inside was closed, as opposed to cut.
    End = 1,
    /// To the edge: connect. From it: connected, and one byte for whether that was on its machine.
    Open = 2,
    /// Why the edge did not connect.
    Refusal = 3,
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
        let mut kinds = [
            FrameKind::Data,
            FrameKind::End,
            FrameKind::Open,
            FrameKind::Refusal,
        ]
        .into_iter();
        match kinds.find(|&kind| kind as u8 == byte) {
            Some(kind) => Ok((kind, payload)),
            None => bail!("a frame is of the unknown kind {byte}"),
        }
    }
}

pub struct FrameWriter {
    socket: WriteHalf<Box<dyn Socket>>,
    pub limiter: Option<RateLimiter>,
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
                    Some(limiter) => limiter.admit(frame.len()).await,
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
