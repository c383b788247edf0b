//! The edge's side of a session: the primary's bytes go out, and the centre's come in.

use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Result, bail};
use bytes::BytesMut;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::cache::{EdgeCache, Holdings};
use super::codec;
use super::compression::Window;
use super::forward::{Packer, Unpacker, both_ways, read_batch};
use super::frames::FrameKind;
use super::live::{CacheLease, LiveSender};
use super::messages::{self, Live, OFFER, Progress, Token, Welcome};
use super::session::{Mode, Session};
use crate::wire::StatusUpdate;

/// The centre sends a status update only when it differs from the last. The edge repeats that to
/// the primary, so that no `wal_sender_timeout` runs out while the link lives.
const REPEAT_STATUS: Duration = Duration::from_millis(250);

/// Runs until either end closes, or the session fails.
pub async fn run(
    session: &Session,
    token: Token,
    mut primary: TcpStream,
    cache: Option<&EdgeCache>,
) -> Result<()> {
    if session.peek().await?.1 == OFFER {
        session.set_mode(Mode::Resumable);
        let codec_version = codec::VERSION;
        let welcome = messages::write(&Welcome {
            token,
            codec_version,
        })?;
        session.send(FrameKind::Welcome, welcome).await?;
    } else {
        session.set_mode(Mode::Plain);
    }
    let ((reading, writing), live) = (primary.split(), OnceLock::new());
    let (holdings, answers) = mpsc::channel(1);
    let sending = send(
        session,
        reading,
        &live,
        CacheLease::new(session, cache, answers),
    );
    both_ways(session, sending, receive(session, writing, &live, holdings)).await
}

async fn send(
    session: &Session,
    mut primary: impl AsyncRead + Unpin,
    live: &OnceLock<Live>,
    cache: CacheLease<'_>,
) -> Result<()> {
    let (mut packer, mut batch) = (Packer::at_edge(session)?, Vec::new());
    loop {
        let open = read_batch(&mut primary, &mut batch).await;
        // The notice came while the primary was waiting for a command, so a message starts here.
        if let Some(live) = live.get() {
            let sender = LiveSender::new(packer, live, cache);
            return sender.run(primary, batch[..].into()).await;
        }
        packer.send_data(&batch).await?;
        if !open {
            return Ok(());
        }
    }
}

async fn receive(
    session: &Session,
    primary: impl AsyncWrite + Unpin,
    live: &OnceLock<Live>,
    holdings: mpsc::Sender<Holdings>,
) -> Result<()> {
    let mut primary = Unpacker::new(Window::TO_EDGE, primary)?;
    // Any other message may end the stream, so a status is repeated only while it is the last.
    let (mut status, mut repeats) = (StatusUpdate::default(), false);
    loop {
        let message = match repeats {
            true => timeout(REPEAT_STATUS, session.receive()).await.ok(),
            false => Some(session.receive().await),
        };
        let (progress, reply_requested) = match message.transpose()? {
            None => (Progress::default(), false),
            Some((kind @ (FrameKind::Status | FrameKind::Ping), payload)) => {
                (messages::read(&payload)?, kind == FrameKind::Ping)
            }
            Some((kind, payload)) => {
                match kind {
                    FrameKind::Data => primary.data(&payload).await?,
                    FrameKind::Live => {
                        live.set(messages::read(&payload)?).ok();
                        session.set_mode(Mode::Live);
                    }
                    FrameKind::Holdings => _ = holdings.try_send(messages::read(&payload)?),
                    FrameKind::End => return Ok(()),
                    _ => bail!("a frame of kind {kind:?} is out of place"),
                }
                repeats &= kind != FrameKind::Data;
                continue;
            }
        };
        (status, repeats) = (progress.after(status), true);
        let mut message = BytesMut::new();
        StatusUpdate {
            reply_requested,
            ..status
        }
        .write(&mut message);
        primary.write(&message).await;
    }
}
