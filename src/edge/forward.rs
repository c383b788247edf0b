//! What both ends do to carry a connection: gather its bytes, compress them, and close in order.
//!
//! While the session takes no more, the connection is not read, and the other way round; the two
//! directions do not wait for each other.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use bytes::BufMut;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::task::block_in_place;
use tokio::time::timeout;

use super::compression::{Compressor, Decompressor, Window};
use super::frames::FrameKind;
use super::level::LevelTuner;
use super::session::Session;

/// How long a byte waits for others to share its frame. Timers add up to a millisecond.
pub const BATCH_TIME: Duration = Duration::from_millis(4);
/// The size of a zstd block.
pub const BATCH_SIZE: usize = 128 << 10;
/// A large transfer is read in larger batches, since each ends in a frame that is not full.
const LONGEST_READ: usize = 4 * BATCH_SIZE;
/// A batch of this size may keep a thread busy for milliseconds.
const SLOW_BATCH: usize = 16 << 10;
/// How long the other end gets to read what was sent before the connection closed.
const LINGER: Duration = Duration::from_secs(60);

/// Runs both directions until the other end has closed, or the session fails.
pub async fn both_ways(
    session: &Session,
    sending: impl Future<Output = Result<()>>,
    receiving: impl Future<Output = Result<()>>,
) -> Result<()> {
    let mut receiving = pin!(receiving);
    let sending = async {
        sending.await?;
        session.send(FrameKind::End, Vec::new()).await
    };
    tokio::select! {
        outcome = &mut receiving => outcome,
        sent = sending => match sent {
            Err(cause) if !session.has_failed() => Err(cause),
            // What has arrived is still passed on.
            Err(_) => receiving.await,
            // Closing with input unread would reset the link, and a server's last words could be
            // lost. So the other end closes first, once it has them.
            Ok(()) => {
                timeout(LINGER, receiving).await.ok();
                Ok(())
            }
        },
    }
}

/// Reads the next batch. Returns whether more may follow.
pub async fn read_batch(local: &mut (impl AsyncRead + Unpin), batch: &mut Vec<u8>) -> bool {
    batch.clear();
    batch.reserve(LONGEST_READ);
    let mut room = batch.limit(LONGEST_READ);
    // A connection that fails has ended too, and what came before that still counts.
    if !matches!(local.read_buf(&mut room).await, Ok(1..)) {
        return false;
    }
    let fill = async {
        while room.has_remaining_mut() {
            if !matches!(local.read_buf(&mut room).await, Ok(1..)) {
                return false;
            }
        }
        true
    };
    timeout(BATCH_TIME, fill).await.unwrap_or(true)
}

/// Does work on so many bytes, and lets other tasks move to another thread if that is slow.
fn compute<T>(bytes: usize, work: impl FnOnce() -> T) -> T {
    match bytes {
        SLOW_BATCH.. => block_in_place(work),
        _ => work(),
    }
}

/// Runs the codec on so many bytes. A bug in it is an error, which the stream can get round.
pub fn run_codec<T>(bytes: usize, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let outcome = compute(bytes, || catch_unwind(AssertUnwindSafe(work)));
    outcome.unwrap_or_else(|_| Err(anyhow!("the codec panicked, which is a bug")))
}

/// The sending end of zstd's stream.
pub struct Packer<'a> {
    session: &'a Session,
    compressor: Compressor,
    /// Only the edge has one.
    tuner: Option<LevelTuner>,
    /// The end of a zstd frame, which goes before the next piece.
    unsent: Vec<u8>,
}

impl<'a> Packer<'a> {
    pub fn at_edge(session: &'a Session) -> Result<Self> {
        let tuner = LevelTuner::new(Instant::now());
        Self::new(session, Window::FROM_EDGE, Some(tuner))
    }

    pub fn at_centre(session: &'a Session) -> Result<Self> {
        Self::new(session, Window::TO_EDGE, None)
    }

    fn new(session: &'a Session, window: Window, tuner: Option<LevelTuner>) -> Result<Self> {
        Ok(Self {
            session,
            compressor: Compressor::new(window, tuner.as_ref().map_or(1, LevelTuner::level))?,
            tuner,
            unsent: Vec::new(),
        })
    }

    /// Whether the link, and not this machine, has lately been the limit.
    pub fn has_time(&self) -> bool {
        self.tuner.as_ref().is_some_and(LevelTuner::has_time)
    }

    /// Sends bytes of the connection, if there are any.
    pub async fn send_data(&mut self, bytes: &[u8]) -> Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        let began = Instant::now();
        let compressed = self.compress(bytes)?;
        self.send(FrameKind::Data, compressed, began).await
    }

    /// Returns the next piece of the stream, which must be sent before any other.
    pub fn compress(&mut self, bytes: &[u8]) -> Result<Vec<u8>> {
        if bytes.is_empty() {
            return Ok(Vec::new());
        }
        let mut piece = std::mem::take(&mut self.unsent);
        compute(bytes.len(), || self.compressor.compress(bytes, &mut piece))?;
        // It may be kept until its receipt.
        piece.shrink_to_fit();
        Ok(piece)
    }

    /// Sends a message on which work `began` then, and adapts the level to how long each part took.
    pub async fn send(&mut self, kind: FrameKind, payload: Vec<u8>, began: Instant) -> Result<()> {
        let made = Instant::now();
        self.session.send(kind, payload).await?;
        let now = Instant::now();
        if let Some(tuner) = &mut self.tuner
            && let Some(level) = tuner.record(made - began, now - made, now)
        {
            tracing::debug!("compressing at level {level}");
            self.compressor.set_level(level, &mut self.unsent)?;
        }
        Ok(())
    }
}

/// The receiving end of zstd's stream, and the connection that it leads to.
pub struct Unpacker<W> {
    pub decompressor: Decompressor,
    /// When the connection has gone, the sending half finds that out too, and tells the other end.
    local: Option<W>,
}

impl<W: AsyncWrite + Unpin> Unpacker<W> {
    pub fn new(window: Window, local: W) -> Result<Self> {
        Ok(Self {
            decompressor: Decompressor::new(window)?,
            local: Some(local),
        })
    }

    pub fn is_open(&self) -> bool {
        self.local.is_some()
    }

    /// Passes on the payload of a `Data` frame.
    pub async fn data(&mut self, mut payload: &[u8]) -> Result<()> {
        while self.local.is_some()
            && let Some(piece) = self.decompressor.next(&mut payload)?
        {
            write(&mut self.local, piece).await;
        }
        Ok(())
    }

    pub async fn write(&mut self, bytes: &[u8]) {
        write(&mut self.local, bytes).await;
    }
}

async fn write(local: &mut Option<impl AsyncWrite + Unpin>, bytes: &[u8]) {
    if let Some(open) = local
        && open.write_all(bytes).await.is_err()
    {
        *local = None;
    }
}
