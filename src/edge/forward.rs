//! Carrying one connection over one link, in both directions.
//!
//! Nothing is queued. While the link takes no more, the connection is not read, and the other
//! way round; the two directions do not wait for each other.

use std::pin::pin;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use bytes::BufMut;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, split};
use tokio::task::block_in_place;
use tokio::time::timeout;

use super::codec::{Compressor, Decompressor, Window};
use super::frames::{FrameKind, FrameReader, FrameWriter, HEARTBEAT, Link};
use super::level::LevelTuner;

/// How long a byte waits for others to share its frame. Timers add up to a millisecond.
const BATCH_TIME: Duration = Duration::from_millis(4);
/// The size of a zstd block.
const BATCH_SIZE: usize = 128 << 10;
/// A batch of this size may keep the highest level busy for milliseconds.
const SLOW_BATCH: usize = 16 << 10;
/// How long the other end gets to read what was sent before the connection closed.
const LINGER: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
pub enum Side {
    Edge,
    Central,
}

/// Runs until the other end has closed, or the link fails.
pub async fn run(link: Link, local: impl AsyncRead + AsyncWrite, side: Side) -> Result<()> {
    let (outward, inward) = match side {
        Side::Edge => (Window::FROM_EDGE, Window::TO_EDGE),
        Side::Central => (Window::TO_EDGE, Window::FROM_EDGE),
    };
    let tuner = matches!(side, Side::Edge).then(|| LevelTuner::new(Instant::now()));
    let (reading, writing) = split(local);
    let Link { sender, receiver } = link;
    let mut receiving = pin!(receive(receiver, writing, inward));
    tokio::select! {
        outcome = &mut receiving => outcome,
        sent = send(reading, sender, outward, tuner) => {
            // Closing with input unread would reset the link, and a server's last words could be
            // lost. So the other end closes first, once it has them.
            let received = timeout(LINGER, receiving).await;
            match (sent, received) {
                (Err(_), Ok(received)) => received,
                (sent, _) => sent,
            }
        }
    }
}

async fn send(
    mut local: impl AsyncRead + Unpin,
    mut link: FrameWriter,
    window: Window,
    mut tuner: Option<LevelTuner>,
) -> Result<()> {
    let mut compressor = Compressor::new(window, tuner.as_ref().map_or(1, LevelTuner::level))?;
    let (mut batch, mut out) = (Vec::with_capacity(BATCH_SIZE), Vec::new());
    loop {
        let open = read_batch(&mut local, &mut batch).await;
        let began = Instant::now();
        match batch.len() {
            0 => {}
            SLOW_BATCH.. if tuner.is_some() => {
                block_in_place(|| compressor.compress(&batch, &mut out))?;
            }
            _ => compressor.compress(&batch, &mut out)?,
        }
        let compressed = Instant::now();
        link.send(FrameKind::Data, &out).await?;
        if !open {
            return link.send(FrameKind::End, &[]).await;
        }
        out.clear();
        let now = Instant::now();
        if let Some(tuner) = &mut tuner
            && let Some(level) = tuner.record(compressed - began, now - compressed, now)
        {
            tracing::debug!("compressing at level {level}");
            compressor.set_level(level, &mut out)?;
        }
    }
}

/// Reads the next batch, which is empty if a heartbeat is due. Returns whether more may follow.
async fn read_batch(local: &mut (impl AsyncRead + Unpin), batch: &mut Vec<u8>) -> bool {
    batch.clear();
    let mut room = batch.limit(BATCH_SIZE);
    // A connection that fails has ended too, and what came before that still counts.
    match timeout(HEARTBEAT, local.read_buf(&mut room)).await {
        Ok(Ok(1..)) => {}
        Ok(_) => return false,
        Err(_) => return true,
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

async fn receive(
    mut link: FrameReader,
    mut local: impl AsyncWrite + Unpin,
    window: Window,
) -> Result<()> {
    let mut decompressor = Decompressor::new(window)?;
    // When the connection has gone, the sending half finds that out too, and tells the other end.
    let mut open = true;
    loop {
        match link.next().await? {
            (FrameKind::Data, mut payload) => {
                while open && let Some(piece) = decompressor.next(&mut payload)? {
                    open = local.write_all(piece).await.is_ok();
                }
            }
            (FrameKind::End, _) => return Ok(()),
            (kind, _) => bail!("a frame of kind {kind:?} is out of place"),
        }
    }
}
