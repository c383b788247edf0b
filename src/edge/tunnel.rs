//! The central end: a socket that leads through an edge to its primary.

use std::io;
use std::path::PathBuf;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use anyhow::{Error, Result, anyhow};
use futures_util::future::BoxFuture;
use tokio::io::{AsyncRead, AsyncWrite, DuplexStream, ReadBuf, duplex};
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tracing::{Instrument, info, warn};

use super::cache::CentreCache;
use super::frames::{FrameKind, Link};
use super::messages::{self, Resume, Token, Welcome};
use super::session::Session;
use super::{Address, EdgeKey, at_centre, handshake};
use crate::backoff::Backoff;
use crate::text::one_line;
use crate::wire::Socket;

const BUFFER: usize = 128 << 10;
const FIRST_RETRY: Duration = Duration::from_millis(50);
const SLOWEST_RETRY: Duration = Duration::from_secs(2);
/// How long one attempt to resume may take.
const RESUME_TIMEOUT: Duration = Duration::from_secs(10);

/// Makes a TCP connection to the edge, each time that it is called.
pub type Dial = Box<dyn Fn() -> BoxFuture<'static, Result<Box<dyn Socket>>> + Send + Sync>;

/// An edge, as a source's configuration names it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Edge {
    pub address: Address,
    /// It is read for each connection, so a new key needs no restart.
    pub key_file: PathBuf,
}

impl Edge {
    /// Has the edge connect to its primary.
    pub async fn open_tunnel(&self, dial: Dial, cache: CentreCache) -> Result<Tunnel> {
        let edge = self.clone();
        let dialler = Dialler { edge, dial };
        let (link, answer) = dialler.open(&[]).await??;
        let (near, mut far) = duplex(BUFFER);
        let failure = Arc::new(OnceLock::new());
        let report = failure.clone();
        let carry = async move {
            let (session, welcome) = (Session::default(), OnceLock::new());
            let work = at_centre::run(&session, &mut far, &welcome, &cache);
            let linking = dialler.keep_linked(&session, &welcome, link);
            // The cause is in place before `far` is dropped, which is what the reader notices.
            if let Err(cause) = session.run(work, linking).await {
                report.get_or_init(|| broken(&cause).to_string());
            }
        };
        Ok(Tunnel {
            beside_primary: answer == [1],
            stream: Some(near),
            task: tokio::spawn(carry.in_current_span()),
            failure,
        })
    }
}

/// Makes the links of one session.
struct Dialler {
    edge: Edge,
    dial: Dial,
}

impl Dialler {
    /// Returns a link and the edge's answer to `request`. The inner error is the edge's refusal.
    async fn open(&self, request: &[u8]) -> Result<Result<(Link, Vec<u8>)>> {
        let socket = (self.dial)().await?;
        let key = EdgeKey::load(&self.edge.key_file)?;
        let mut link = handshake::initiate(socket, &key, request).await?;
        Ok(
            match link.receiver.next().await.map_err(|cause| broken(&cause))? {
                (FrameKind::Open, answer) => {
                    let answer = answer.to_vec();
                    Ok((link, answer))
                }
                (FrameKind::Refusal, why) => Err(anyhow!(one_line(String::from_utf8_lossy(why)))),
                (kind, _) => Err(anyhow!("the edge answered with a frame of kind {kind:?}")),
            },
        )
    }

    /// Carries `session` over `link` and those that follow it, and returns why there is none.
    async fn keep_linked(
        &self,
        session: &Session,
        welcome: &OnceLock<Welcome>,
        mut link: Link,
    ) -> Error {
        loop {
            let cause = session.carry(link).await;
            let (Some(patience), Some(welcome)) = (session.patience(), welcome.get()) else {
                return cause;
            };
            let resuming = async {
                warn!("{}; trying to resume", broken(&cause));
                timeout(patience, self.resume(session, welcome.token)).await
            };
            link = tokio::select! {
                biased;
                () = session.closed() => return cause,
                resumed = resuming => match resumed {
                    Ok(Ok(link)) => link,
                    Ok(Err(refusal)) => return anyhow!("{cause:#}, and {refusal:#}"),
                    Err(_) => return anyhow!("{cause:#}, and it stayed so for {} s", patience.as_secs()),
                },
            };
            info!("the link to the edge is resumed");
        }
    }

    /// Tries until the edge answers.
    async fn resume(&self, session: &Session, token: Token) -> Result<Link> {
        let received = session.received();
        let request = messages::write(&Resume { token, received })?;
        let mut backoff = Backoff::new(FIRST_RETRY, SLOWEST_RETRY);
        loop {
            if let Ok(Ok(answered)) = timeout(RESUME_TIMEOUT, self.open(&request)).await {
                let (link, answer) = answered?;
                session.rewind(messages::read::<Resume>(&answer)?.received)?;
                return Ok(link);
            }
            backoff.wait().await;
        }
    }
}

fn broken(cause: &Error) -> Error {
    anyhow!("the link to the edge failed: {cause:#}")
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
