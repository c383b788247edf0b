//! The live stream at the edge: the walsender's messages to batches of coded WAL.

use std::io;
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::sync::mpsc;
use tokio::task::block_in_place;
use tokio::time::{Instant, timeout_at};

use super::cache::{Directory, EdgeCache, Holdings, Summary};
use super::codec::{Effort, Encoder, Unfinished, Wal};
use super::forward::{BATCH_SIZE, BATCH_TIME, Packer, run_codec};
use super::frames::FrameKind;
use super::messages::{self, Live};
use super::session::Session;
use crate::wal::Lsn;
use crate::wire::{Frame, FromSender};

/// How long the start of a record waits for its rest. No commit can be behind it.
const HOLD_TIME: Duration = Duration::from_millis(50);
/// A batch of this size is part of a backlog.
const BACKLOG: usize = 96 << 10;
/// A walsender's messages have 128 KiB of WAL at most.
const MESSAGE_LIMIT: usize = 4 << 20;
/// When to try for the cache again, if another stream has it or if an end cannot keep it.
const RETRY_IF_BUSY: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_secs(60);

pub struct LiveSender<'a> {
    packer: Packer<'a>,
    encoder: Encoder,
    uses_codec: bool,
    cache: CacheLease<'a>,
    /// The WAL that is yet to be sent, which begins at `start`.
    wal: BytesMut,
    start: Lsn,
    wal_end: Lsn,
    /// When that was last empty, or some of it was sent.
    moved_at: Instant,
}

impl<'a> LiveSender<'a> {
    pub fn new(packer: Packer<'a>, live: &Live, cache: CacheLease<'a>) -> Self {
        Self {
            packer,
            encoder: Encoder::default(),
            uses_codec: live.uses_codec,
            cache,
            wal: BytesMut::new(),
            start: Lsn::ZERO,
            wal_end: Lsn::ZERO,
            moved_at: Instant::now(),
        }
    }

    /// Runs until the primary closes. `input` was read already, and starts with a message.
    ///
    /// WAL that comes after a pause is sent at once. Otherwise it is gathered until [`BATCH_TIME`]
    /// has passed since the last batch.
    pub async fn run(
        mut self,
        mut primary: impl AsyncRead + Unpin,
        mut input: BytesMut,
    ) -> Result<()> {
        let mut read = async |input: &mut BytesMut| {
            input.reserve(BATCH_SIZE);
            matches!(primary.read_buf(input).await, Ok(1..))
        };
        let mut open = true;
        while open {
            let gather_until = Instant::now() + BATCH_TIME;
            self.take_messages(&mut input).await?;
            let held_until = self.moved_at + HOLD_TIME;
            open = match self.wal.is_empty() {
                true => read(&mut input).await,
                false => timeout_at(held_until, read(&mut input))
                    .await
                    .unwrap_or(true),
            };
            while open && input.len() < BATCH_SIZE && Instant::now() < gather_until {
                open = timeout_at(gather_until, read(&mut input))
                    .await
                    .unwrap_or(true);
            }
        }
        self.take_messages(&mut input).await?;
        self.send_wal(Unfinished::Pass).await
    }

    /// Sends the whole messages in `input`, in their order.
    async fn take_messages(&mut self, input: &mut BytesMut) -> Result<()> {
        let mut others = BytesMut::new();
        while let Some(frame) = Frame::split(input, MESSAGE_LIMIT)? {
            let copied = (frame.tag == b'd').then(|| FromSender::parse(frame.body.clone()));
            match copied {
                Some(Ok(FromSender::Data(header, wal))) if !wal.is_empty() => {
                    self.packer.send_data(&others.split()).await?;
                    if header.start != self.start + self.wal.len() as u64 {
                        self.send_wal(Unfinished::Pass).await?;
                    }
                    if self.wal.is_empty() {
                        (self.start, self.moved_at) = (header.start, Instant::now());
                    }
                    self.wal.extend_from_slice(&wal);
                    self.wal_end = header.wal_end;
                }
                _ => {
                    self.send_wal(Unfinished::Pass).await?;
                    frame.write(&mut others);
                }
            }
        }
        self.packer.send_data(&others).await?;
        self.send_wal(Unfinished::Hold).await?;
        if self.moved_at.elapsed() >= HOLD_TIME {
            self.send_wal(Unfinished::Pass).await?;
        }
        Ok(())
    }

    async fn send_wal(&mut self, unfinished: Unfinished) -> Result<()> {
        while !self.wal.is_empty() {
            self.cache.renew().await?;
            let began = std::time::Instant::now();
            let effort = match self.wal.len() {
                _ if !self.uses_codec => Effort::None,
                BACKLOG.. if !self.packer.has_time() => Effort::Fast,
                _ => Effort::Full,
            };
            let wal = Wal {
                start: self.start,
                wal_end: self.wal_end,
                bytes: &self.wal,
            };
            let cache = &mut self.cache.directory;
            let encode = || Ok(self.encoder.encode(wal, unfinished, effort, cache)?);
            let (batch, length) = match run_codec(wal.bytes.len(), encode) {
                Ok(Some(encoded)) => encoded,
                Ok(None) => break,
                Err(cause) => {
                    // The centre cannot decode an empty batch, and so does with less next time.
                    self.packer.send(FrameKind::Wal, Vec::new(), began).await?;
                    return Err(cause);
                }
            };
            self.wal.advance(length);
            self.start += length as u64;
            let compressed = self.packer.compress(&batch.streams.verbatim)?;
            let payload = messages::write_batch(&batch, &compressed)?;
            self.packer.send(FrameKind::Wal, payload, began).await?;
            self.moved_at = Instant::now();
        }
        Ok(())
    }
}

/// The edge's cache, which one stream has at a time, and only if its centre keeps one too.
pub struct CacheLease<'a> {
    session: &'a Session,
    cache: Option<&'a EdgeCache>,
    answers: mpsc::Receiver<Holdings>,
    directory: Option<Directory>,
    ask_at: Option<Instant>,
}

impl<'a> CacheLease<'a> {
    pub fn new(
        session: &'a Session,
        cache: Option<&'a EdgeCache>,
        answers: mpsc::Receiver<Holdings>,
    ) -> Self {
        Self {
            session,
            cache,
            answers,
            directory: None,
            ask_at: Some(Instant::now()),
        }
    }

    /// Tries for the cache, if it is time to. The stream waits a round trip for the centre's answer.
    async fn renew(&mut self) -> Result<()> {
        if self.ask_at.take_if(|at| *at <= Instant::now()).is_none() {
            return Ok(());
        }
        let Some(cache) = self.cache else {
            let nothing = messages::write(&Summary::default())?;
            return self.session.send(FrameKind::Summary, nothing).await;
        };
        let pause = match block_in_place(|| cache.open()) {
            Ok((mut directory, summary)) => {
                self.session
                    .send(FrameKind::Summary, messages::write(&summary)?)
                    .await?;
                let holdings = self.answers.recv().await;
                let holdings = holdings.context("the centre did not say what it holds")?;
                if holdings.slots > 0 {
                    block_in_place(|| directory.agree(&holdings));
                    self.directory = Some(directory);
                    return Ok(());
                }
                RETRY
            }
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => RETRY_IF_BUSY,
            Err(cause) => {
                cache.complain(&cause);
                RETRY
            }
        };
        self.ask_at = Some(Instant::now() + pause);
        Ok(())
    }
}
