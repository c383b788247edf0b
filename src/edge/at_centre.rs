//! The centre's side of a session: waltee's commands and status updates go out, and the primary's
//! bytes come in.

use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Result, bail};
use bytes::BytesMut;
use tokio::io::{AsyncRead, AsyncWrite, split};
use tokio::task::block_in_place;
use tokio::time::timeout;

use super::cache::{CentreCache, CentrePages, Holdings, Summary};
use super::codec::{self, Decoder};
use super::compression::Window;
use super::forward::{Packer, Unpacker, both_ways, read_batch, run_codec};
use super::frames::FrameKind;
use super::messages::{self, Live, OFFER, Progress, Welcome};
use super::session::{Mode, Session};
use crate::wal::Timestamp;
use crate::wire::{Frame, FromReceiver, ReplicationCommand, StatusUpdate, XLogData};

/// waltee's own messages on a replication connection are short.
const MESSAGE_LIMIT: usize = 1 << 20;
const FAREWELL: Duration = Duration::from_secs(1);

/// Runs until either end closes, or the session fails. It sets `welcome` if the edge sends one.
pub async fn run(
    session: &Session,
    local: impl AsyncRead + AsyncWrite,
    welcome: &OnceLock<Welcome>,
    cache: &CentreCache,
) -> Result<()> {
    let (reading, writing) = split(local);
    let sending = send(session, reading, welcome, cache);
    both_ways(session, sending, receive(session, writing, welcome, cache)).await
}

async fn send(
    session: &Session,
    mut local: impl AsyncRead + Unpin,
    welcome: &OnceLock<Welcome>,
    cache: &CentreCache,
) -> Result<()> {
    session.send(FrameKind::Data, OFFER).await?;
    let (mut packer, mut batch) = (Packer::at_centre(session)?, Vec::new());
    let mut reporter = None;
    loop {
        let open = read_batch(&mut local, &mut batch).await;
        let has_codec = welcome
            .get()
            .is_some_and(|it| it.codec_version == codec::VERSION);
        let goes_live = reporter.is_none() && starts_live_stream(&batch);
        if goes_live && !has_codec {
            block_in_place(|| cache.discard());
        } else if goes_live {
            let uses_codec = cache.trusts_codec();
            session.set_mode(Mode::Live);
            session
                .send(FrameKind::Live, messages::write(&Live { uses_codec })?)
                .await?;
            reporter = Some(Reporter::default());
        }
        match &mut reporter {
            Some(reporter) => reporter.send(session, &mut packer, &batch).await?,
            None => packer.send_data(&batch).await?,
        }
        if !open {
            return Ok(());
        }
    }
}

/// Whether `batch` is the receiver's `START_REPLICATION`. A fetch of older WAL names no slot. The
/// command comes alone, since the one before it had to be answered first.
fn starts_live_stream(batch: &[u8]) -> bool {
    let command = || {
        let mut rest = BytesMut::from(batch.starts_with(b"Q").then_some(batch)?);
        let query = Frame::split(&mut rest, MESSAGE_LIMIT).ok()??;
        let command = ReplicationCommand::parse(query.text().ok()?).ok()?;
        command.filter(|_| rest.is_empty())
    };
    matches!(
        command(),
        Some(ReplicationCommand::StartPhysical { slot: Some(_), .. })
    )
}

/// Sends the receiver's messages, of which most are status updates.
///
/// A commit may be waiting for any new position, and nothing in the stream tells whether one is. So
/// each is sent without delay, in a few bytes. Only those that say nothing new are dropped.
#[derive(Default)]
struct Reporter {
    input: BytesMut,
    last: StatusUpdate,
    /// The edge is repeating `last` to the primary.
    is_repeated: bool,
}

impl Reporter {
    async fn send(
        &mut self,
        session: &Session,
        packer: &mut Packer<'_>,
        batch: &[u8],
    ) -> Result<()> {
        self.input.extend_from_slice(batch);
        let mut frames = Vec::new();
        while let Some(frame) = Frame::split(&mut self.input, MESSAGE_LIMIT)? {
            frames.push(frame);
        }
        let status_in = |frame: &Frame| match FromReceiver::parse(&frame.body) {
            Ok(FromReceiver::Status(it)) if frame.tag == b'd' && it.written == it.flushed => {
                Some(it)
            }
            _ => None,
        };
        for run in frames.chunk_by(|a, b| status_in(a).is_some() == status_in(b).is_some()) {
            let mut statuses = run.iter().filter_map(status_in).peekable();
            if statuses.peek().is_none() {
                let mut bytes = BytesMut::new();
                run.iter().for_each(|frame| frame.write(&mut bytes));
                packer.send_data(&bytes).await?;
                self.is_repeated = false;
            }
            while let Some(status) = statuses.next() {
                let is_new =
                    (status.flushed, status.applied) != (self.last.flushed, self.last.applied);
                let kind = match status.reply_requested {
                    true => FrameKind::Ping,
                    false if statuses.peek().is_none() && (is_new || !self.is_repeated) => {
                        FrameKind::Status
                    }
                    false => continue,
                };
                session
                    .send(
                        kind,
                        messages::write(&Progress::between(self.last, status))?,
                    )
                    .await?;
                (self.last, self.is_repeated) = (status, true);
            }
        }
        Ok(())
    }
}

async fn receive(
    session: &Session,
    local: impl AsyncWrite + Unpin,
    welcome: &OnceLock<Welcome>,
    cache: &CentreCache,
) -> Result<()> {
    let mut local = Unpacker::new(Window::FROM_EDGE, local)?;
    if let (FrameKind::Welcome, payload) = session.peek().await? {
        welcome.set(messages::read(&payload)?).ok();
        session.set_mode(Mode::Resumable);
        session.receive().await?;
    } else {
        session.set_mode(Mode::Plain);
    }
    let (mut decoder, mut pages) = (None, None);
    loop {
        match session.receive().await? {
            (FrameKind::Data, payload) => local.data(&payload).await?,
            (FrameKind::Wal, payload) if local.is_open() => {
                let decoder = decoder.get_or_insert_with(Decoder::default);
                receive_wal(&payload, decoder, &mut pages, cache, &mut local).await?;
            }
            (FrameKind::Wal, _) => pages = None,
            (FrameKind::Summary, payload) => {
                let summary: Summary = messages::read(&payload)?;
                let holdings: Option<Holdings>;
                (pages, holdings) = block_in_place(|| cache.open(&summary)).unzip();
                if summary.slots > 0 {
                    let holdings = messages::write(&holdings.unwrap_or_default())?;
                    session.send(FrameKind::Holdings, holdings).await?;
                }
            }
            (FrameKind::End, _) => {
                // Without this the edge would take the closing for a cut, and wait.
                if session.mode() == Mode::Resumable {
                    timeout(FAREWELL, session.send(FrameKind::End, Vec::new()))
                        .await
                        .ok();
                }
                return Ok(());
            }
            (kind, _) => bail!("a frame of kind {kind:?} is out of place"),
        }
    }
}

/// Passes on a batch as one `XLogData`, once it has matched its digest. The primary's clock, which
/// the receiver has no use for, does not cross the link.
async fn receive_wal(
    payload: &[u8],
    decoder: &mut Decoder,
    pages: &mut Option<CentrePages>,
    cache: &CentreCache,
    local: &mut Unpacker<impl AsyncWrite + Unpin>,
) -> Result<()> {
    if pages.is_some() && cache.is_crowded_out() {
        bail!("the cache is given up, so that WAL is asked for again");
    }
    // A byte of a batch can stand for a hundred of WAL.
    let decoded = run_codec(16 * payload.len(), || {
        let batch = messages::read_batch(payload, &mut local.decompressor)?;
        Ok(decoder.decode(batch, pages)?)
    });
    let wal = match decoded {
        Ok(wal) => wal,
        Err(cause) => {
            block_in_place(|| cache.fail(pages.take()));
            bail!("{cause:#}; the cache is emptied, and that WAL is asked for again");
        }
    };
    let (start, wal_end, time) = (wal.start, wal.wal_end, Timestamp::now());
    let mut header = [0; XLogData::HEADER_SIZE];
    XLogData {
        start,
        wal_end,
        time,
    }
    .write_header(wal.bytes.len(), &mut header);
    local.write(&header).await;
    local.write(wal.bytes).await;
    cache.count(decoder.take_images());

    let unwritten = pages.as_ref().and_then(|it| it.unwritten.as_ref());
    if let Some(cause) = unwritten.map(ToString::to_string) {
        block_in_place(|| cache.fail(pages.take()));
        bail!("cannot keep a page: {cause}; the cache is emptied, and is not used for a minute");
    }
    Ok(())
}
