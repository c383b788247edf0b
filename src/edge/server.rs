//! The edge itself: a listener that joins peers who hold the key to one primary.

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{sleep, timeout};
use tracing::{Instrument, info, info_span, warn};

use super::cache::EdgeCache;
use super::frames::{FrameKind, Link};
use super::rate::RateLimiter;
use super::resumption::Sessions;
use super::session::Session;
use super::{Address, EdgeKey, Rate, at_edge, handshake, messages};

/// The number of peers that may be in their handshake, and the time that each gets.
const MAX_HANDSHAKES: usize = 64;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// A source needs one link, and one more for each base backup, seed or fetch of older WAL.
const MAX_LINKS: usize = 16;
/// This is shorter than waltee's `connect_timeout`, so that it gets to hear the reason.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Refused peers get one line of the log in this time.
const LOG_INTERVAL: Duration = Duration::from_secs(10);
/// How much may wait unsent in the kernel. Beyond it, a slow link shows as time spent sending.
#[cfg(target_os = "linux")]
const UNSENT: u32 = 32 << 10;

pub struct EdgeServer {
    key: EdgeKey,
    primary: Address,
    limiter: Option<RateLimiter>,
    cache: Option<EdgeCache>,
    links: Semaphore,
    sessions: Sessions,
}

impl EdgeServer {
    pub fn new(
        key: EdgeKey,
        primary: Address,
        max_rate: Option<Rate>,
        cache: Option<EdgeCache>,
    ) -> Self {
        Self {
            key,
            primary,
            limiter: max_rate.map(RateLimiter::new),
            cache,
            links: Semaphore::new(MAX_LINKS),
            sessions: Sessions::default(),
        }
    }

    /// Serves for ever. Dropping the future cuts every link.
    pub async fn serve(self, listener: TcpListener) {
        let server = Arc::new(self);
        let (mut handshakes, mut links) = (JoinSet::new(), JoinSet::new());
        let mut pending = Handshakes::default();
        loop {
            tokio::select! {
                // A flood of new connections must not keep a proven peer waiting.
                biased;
                Some(_) = links.join_next() => {}
                Some(ended) = handshakes.join_next() => match ended {
                    Ok((peer, Ok((link, request)))) => {
                        let serving = server.clone().serve_link(link, request);
                        links.spawn(serving.instrument(info_span!("link", %peer)));
                    }
                    Ok((peer, Err(cause))) => pending.log_refusal(format!("refused {peer}: {cause:#}")),
                    Err(_) => {}
                },
                accepted = listener.accept() => match accepted {
                    Ok((socket, peer)) => {
                        let server = server.clone();
                        let task = handshakes.spawn(async move { (peer, server.admit(socket).await) });
                        pending.add(peer, task);
                    }
                    Err(cause) => {
                        pending.log_refusal(format!("cannot accept a connection: {cause}"));
                        sleep(Duration::from_millis(100)).await;
                    }
                },
            }
        }
    }

    async fn admit(&self, socket: TcpStream) -> Result<(Link, Vec<u8>)> {
        socket.set_nodelay(true)?;
        #[cfg(target_os = "linux")]
        socket2::SockRef::from(&socket).set_tcp_notsent_lowat(UNSENT)?;
        let handshake = handshake::respond(Box::new(socket), &self.key);
        let late = |_| anyhow!("it showed no key in {} s", HANDSHAKE_TIMEOUT.as_secs());
        timeout(HANDSHAKE_TIMEOUT, handshake).await.map_err(late)?
    }

    async fn serve_link(self: Arc<Self>, mut link: Link, request: Vec<u8>) {
        link.sender.limiter = self.limiter.clone();
        if let Ok(resume) = messages::read(&request) {
            if let Some(link) = self.sessions.resume(&resume, link).await {
                let why = "the edge no longer has the connection, since it was restarted or gave up waiting";
                refuse(link, why).await;
            }
            return;
        }
        let connected = async {
            let permit = self.links.try_acquire().map_err(|_| {
                anyhow!("the edge has its limit of {MAX_LINKS} connections; wait for one to end")
            })?;
            anyhow::Ok((permit, self.connect().await?))
        };
        let (_permit, (primary, beside)) = match connected.await {
            Ok(connected) => connected,
            Err(cause) => return refuse(link, &cause.to_string()).await,
        };
        match beside {
            true => info!("connected"),
            false => warn!("connected, to another machine: that hop is not encrypted"),
        }
        let served = async {
            link.sender.send(FrameKind::Open, &[beside.into()]).await?;
            let (session, mut listing) = (Session::default(), self.sessions.list()?);
            let work = at_edge::run(&session, listing.token, primary, self.cache.as_ref());
            session.run(work, listing.keep_linked(&session, link)).await
        };
        match served.await {
            Ok(()) => info!("closed"),
            Err(cause) => warn!("the link failed: {cause:#}"),
        }
    }

    /// Connects to the primary, and returns whether that is on this machine.
    async fn connect(&self) -> Result<(TcpStream, bool)> {
        let Address { host, port } = &self.primary;
        let connecting = async {
            let socket = timeout(CONNECT_TIMEOUT, TcpStream::connect((&host[..], *port))).await??;
            socket.set_nodelay(true)?;
            let (ours, theirs) = (socket.local_addr()?.ip(), socket.peer_addr()?.ip());
            std::io::Result::Ok((socket, theirs.is_loopback() || theirs == ours))
        };
        connecting.await.map_err(|cause| {
            let primary = &self.primary;
            anyhow!(
                "the edge cannot reach {primary}: {cause}; check that PostgreSQL runs and listens there"
            )
        })
    }
}

async fn refuse(mut link: Link, why: &str) {
    warn!("{why}");
    link.sender
        .send(FrameKind::Refusal, why.as_bytes())
        .await
        .ok();
}

/// The handshakes under way, oldest first, and the log's account of those that failed.
#[derive(Default)]
struct Handshakes {
    waiting: VecDeque<(IpAddr, AbortHandle)>,
    last_logged: Option<Instant>,
    unlogged: u64,
}

impl Handshakes {
    /// Room is made at the cost of the address with the most, so that it crowds out only itself.
    fn add(&mut self, peer: SocketAddr, handshake: AbortHandle) {
        self.waiting.retain(|(_, it)| !it.is_finished());
        self.waiting.push_back((peer.ip(), handshake));
        if self.waiting.len() <= MAX_HANDSHAKES {
            return;
        }
        let count = |address| self.waiting.iter().filter(|it| it.0 == address).count();
        let newest_first = self.waiting.iter().enumerate().rev();
        let loser = newest_first.max_by_key(|(_, it)| count(it.0));
        if let Some((index, _)) = loser
            && let Some((address, handshake)) = self.waiting.remove(index)
        {
            handshake.abort();
            self.log_refusal(format!(
                "refused {address}: too many have yet to show the key"
            ));
        }
    }

    fn log_refusal(&mut self, refusal_text: String) {
        if (self.last_logged).is_some_and(|at| at.elapsed() < LOG_INTERVAL) {
            self.unlogged += 1;
            return;
        }
        match std::mem::take(&mut self.unlogged) {
            0 => warn!("{refusal_text}"),
            unlogged => warn!("{refusal_text} (and {unlogged} refusals were not logged)"),
        }
        self.last_logged = Some(Instant::now());
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;
    use crate::edge::tunnel::{Dial, Edge, Tunnel};
    use crate::wire::Socket;

    /// Starts an edge, and gives a way to open tunnels and the listener that stands for its primary.
    async fn start() -> (impl AsyncFn() -> Result<Tunnel>, TcpListener) {
        let bind = async || TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (listener, primary) = (bind().await, bind().await);
        let address = |it: &TcpListener| it.local_addr().unwrap().to_string().parse().unwrap();
        let dir = tempfile::tempdir().unwrap();
        let edge = Edge {
            address: address(&listener),
            key_file: dir.path().join("dane.key"),
        };
        EdgeKey::generate(&edge.key_file).unwrap();
        let server = EdgeServer::new(
            EdgeKey::load(&edge.key_file).unwrap(),
            address(&primary),
            None,
            None,
        );
        tokio::spawn(server.serve(listener));
        let open = async move || {
            let _kept = &dir;
            let address = edge.address.to_string();
            let dial: Dial = Box::new(move || {
                let connecting = TcpStream::connect(address.clone());
                Box::pin(async { Ok(Box::new(connecting.await?) as Box<dyn Socket>) })
            });
            edge.open_tunnel(dial, Default::default()).await
        };
        (open, primary)
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn the_last_words_of_either_end_arrive() {
        let (open, primary) = start().await;
        let mut words = vec![0; 1 << 20];
        fastrand::fill(&mut words);
        for central_speaks in [true, false] {
            let mut speaker: Box<dyn Socket> = Box::new(open().await.unwrap());
            let mut hearer: Box<dyn Socket> = Box::new(primary.accept().await.unwrap().0);
            if !central_speaks {
                std::mem::swap(&mut speaker, &mut hearer);
            }
            let mut heard = Vec::new();
            let speaking = async {
                speaker.write_all(&words).await?;
                speaker.shutdown().await
            };
            tokio::try_join!(speaking, hearer.read_to_end(&mut heard)).unwrap();
            assert!(heard == words);
        }
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn links_are_limited_and_a_dropped_one_makes_room() {
        let (open, primary) = start().await;
        let mut tunnels = Vec::new();
        for _ in 0..MAX_LINKS {
            tunnels.push(open().await.unwrap());
        }
        let refusal = open().await.map(drop).unwrap_err().to_string();
        assert!(refusal.contains("limit of 16 connections"), "{refusal}");
        tunnels.swap_remove(0);
        let (mut first, _) = primary.accept().await.unwrap();
        assert_eq!(first.read(&mut [0]).await.unwrap(), 0);
        let room = async { while open().await.is_err() {} };
        timeout(Duration::from_secs(60), room).await.unwrap();
    }

    #[tokio::test]
    async fn a_crowd_from_one_address_does_not_push_out_another() {
        let (mut pending, mut tasks) = (Handshakes::default(), JoinSet::new());
        let [lone, crowd] = [1, 2].map(|host| SocketAddr::from(([127, 0, 0, host], 1)));
        for peer in [lone].into_iter().chain([crowd; 2 * MAX_HANDSHAKES]) {
            pending.add(peer, tasks.spawn(std::future::pending::<()>()));
        }
        assert_eq!(pending.waiting.len(), MAX_HANDSHAKES);
        assert_eq!(pending.waiting[0].0, lone.ip());
    }
}
