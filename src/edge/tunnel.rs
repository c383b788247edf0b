//! The central end: a socket that leads through an edge to its primary.

use std::io;
use std::path::PathBuf;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};

use anyhow::{Result, bail};
use tokio::io::{AsyncRead, AsyncWrite, DuplexStream, ReadBuf, duplex};
use tokio::task::JoinHandle;

use super::forward::{self, Side};
use super::frames::FrameKind;
use super::{Address, EdgeKey, handshake};
use crate::wire::Socket;

const BUFFER: usize = 128 << 10;

/// An edge, as a source's configuration names it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Edge {
    pub address: Address,
    /// It is read for each connection, so a new key needs no restart.
    pub key_file: PathBuf,
}

impl Edge {
    /// Has the edge at the other end of `socket` connect to its primary.
    pub async fn open_tunnel(&self, socket: Box<dyn Socket>) -> Result<Tunnel> {
        let mut link = handshake::initiate(socket, &EdgeKey::load(&self.key_file)?).await?;
        let beside_primary = match link.receiver.next().await.map_err(broken)? {
            (FrameKind::Open, local) => local == [1],
            (FrameKind::Refusal, why) => {
                bail!(String::from_utf8_lossy(why).replace(char::is_control, " "))
            }
            (kind, _) => bail!("the edge answered with a frame of kind {kind:?}"),
        };
        let (near, mut far) = duplex(BUFFER);
        let failure = Arc::new(OnceLock::new());
        let report = failure.clone();
        let task = tokio::spawn(async move {
            // The cause is in place before `far` is dropped, which is what the reader notices.
            if let Err(cause) = forward::run(link, &mut far, Side::Central).await {
                report.get_or_init(|| broken(cause).to_string());
            }
        });
        Ok(Tunnel {
            beside_primary,
            stream: Some(near),
            task,
            failure,
        })
    }
}

fn broken(cause: anyhow::Error) -> anyhow::Error {
    anyhow::anyhow!("the link to the edge failed: {cause:#}")
}

/// Shutting it down closes both directions, and waits until the edge has all that was written.
pub struct Tunnel {
    /// The edge is on the primary's machine, so nothing crosses a network in the clear.
    pub beside_primary: bool,
    stream: Option<DuplexStream>,
    task: JoinHandle<()>,
    failure: Arc<OnceLock<String>>,
}

impl Tunnel {
    fn stream(&mut self) -> io::Result<Pin<&mut DuplexStream>> {
        let stream = self.stream.as_mut();
        Ok(Pin::new(stream.ok_or(io::ErrorKind::NotConnected)?))
    }

    fn check(&self) -> io::Result<()> {
        (self.failure.get()).map_or(Ok(()), |why| Err(io::Error::other(why.as_str())))
    }
}

impl AsyncRead for Tunnel {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(self.stream()?.poll_read(context, buffer))?;
        if buffer.filled().len() == before {
            self.check()?;
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Tunnel {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = ready!(self.stream()?.poll_write(context, bytes));
        Poll::Ready(written.or_else(|closed| self.check().and(Err(closed))))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream = None;
        if !self.task.is_finished() {
            ready!(Pin::new(&mut self.task).poll(context))?;
        }
        Poll::Ready(self.check())
    }
}
