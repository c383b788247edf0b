//! The listener, and the life of one connection.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use futures_util::stream::{FuturesUnordered, StreamExt};
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tracing::{Instrument, debug, error, info_span, warn};

use super::access::Tls;
use super::connections::{MAX_LOGGING_IN, Permit};
use super::login::{Authenticator, negotiate, read_packet};
use super::{Access, ClientSession, Failure, Shared, blocking, timelines};
use crate::store::Slots;
use crate::wire::backend::{self, Severity};
use crate::wire::{Connection, SqlError, SqlState};

/// The least time between two rounds of saving slots, which bounds the syncs that consumers cause.
const SAVE_PAUSE: Duration = Duration::from_millis(50);
/// How long a client gets to take its last message, and a failing resource to recover.
const GRACE: Duration = Duration::from_secs(1);

/// A bound port. Clients that come before [`Port::serve`] wait.
pub struct Port {
    listener: TcpListener,
    access: Access,
    tls: Option<Tls>,
}

impl Port {
    pub async fn bind(access: Access) -> Result<Self> {
        let tls = access.load_tls()?;
        let listener = TcpListener::bind(access.listen).await.map_err(|cause| {
            let address = access.listen;
            anyhow!(
                "cannot listen on {address}: {cause}; free that port, or choose another address"
            )
        })?;
        Ok(Self {
            listener,
            access,
            tls,
        })
    }

    pub fn address(&self) -> std::io::Result<SocketAddr> {
        self.listener.local_addr()
    }

    /// Tells every client `reason`, as a server does that is starting. One that has a list of
    /// hosts then tries the next.
    pub async fn refuse(&self, reason: &str) -> Infallible {
        let refuse = async |socket, peer: SocketAddr| {
            let (mut socket, tls, packet) = negotiate(self.tls.as_ref(), socket).await?;
            if packet.is_none() {
                drop(read_packet(&mut socket).await);
            }
            let refusal = self.access.admit(peer.ip(), tls.is_some()).err();
            let refusal = refusal.unwrap_or(SqlError::new(SqlState::CANNOT_CONNECT_NOW, reason));
            close_with_error(Connection::new(socket, 0), &refusal).await
        };
        let mut clients = FuturesUnordered::new();
        loop {
            tokio::select! {
                accepted = self.listener.accept(), if clients.len() < MAX_LOGGING_IN => match accepted {
                    Ok((socket, peer)) => clients.push(timeout(GRACE * 5, refuse(socket, peer))),
                    Err(_) => sleep(GRACE / 10).await,
                },
                Some(_) = clients.next() => {}
            }
        }
    }

    /// Serves until `stop`, then ends every session and saves the slots.
    pub async fn serve(self, shared: Arc<Shared>) -> Result<()> {
        let (slots, stop) = (shared.slots.clone(), shared.stop.clone());
        let authenticator = Arc::new(Authenticator::new(self.access, self.tls, shared)?);
        let mut sessions = JoinSet::new();
        tokio::select! {
            () = accept(self.listener, &authenticator, &mut sessions) => {}
            () = timelines::follow_timelines(&authenticator.shared) => {}
            () = authenticator.own_login.follow(&authenticator.shared) => {}
            () = save_slots(&slots) => {}
            () = stop.cancelled() => {}
        }
        while sessions.join_next().await.is_some() {}
        Ok(blocking(move || slots.save()).await?)
    }
}

async fn accept(
    listener: TcpListener,
    authenticator: &Arc<Authenticator>,
    sessions: &mut JoinSet<()>,
) {
    loop {
        match listener.accept().await {
            Ok((socket, peer)) => {
                if let Some(permit) = authenticator.register(peer) {
                    let span = info_span!("client", pid = permit.activity.id, %peer);
                    let serve_client = serve_client(authenticator.clone(), socket, peer, permit);
                    sessions.spawn(serve_client.instrument(span));
                }
            }
            Err(cause) => {
                warn!("cannot accept a connection: {cause}");
                sleep(GRACE / 10).await;
            }
        }
        while sessions.try_join_next().is_some() {}
    }
}

async fn save_slots(slots: &Slots) {
    loop {
        slots.unsaved().await;
        let save = || {
            let slots = slots.clone();
            blocking(move || slots.save())
        };
        while let Err(cause) = save().await {
            error!("{cause}; the positions of slots are not being saved");
            sleep(GRACE * 5).await;
        }
        sleep(SAVE_PAUSE).await;
    }
}

async fn serve_client(
    authenticator: Arc<Authenticator>,
    socket: TcpStream,
    peer: SocketAddr,
    permit: Permit,
) {
    let stop = &authenticator.shared.stop;
    // An idle session may hold a temporary slot, so a peer that vanished has to be noticed.
    let probes = TcpKeepalive::new().with_time(Duration::from_secs(60));
    let tuned = (socket.set_nodelay(true)).and(SockRef::from(&socket).set_tcp_keepalive(&probes));
    if let Err(cause) = tuned {
        return debug!("{cause}");
    }
    let mut opened = None;
    let logged_in = tokio::select! {
        logged_in = authenticator.log_in(socket, peer.ip(), &permit, &mut opened) => logged_in,
        () = stop.cancelled() => Err(shutting_down()),
    };
    let (connection, outcome) = match (opened, logged_in) {
        (Some(connection), Ok(Some(login))) => {
            let terminated = permit.activity.terminated.clone();
            let mut session =
                ClientSession::new(connection, authenticator.shared.clone(), login, permit);
            let outcome = tokio::select! {
                outcome = session.run() => outcome,
                () = stop.cancelled() => Err(shutting_down()),
                () = terminated.cancelled() => {
                    let message = "terminating connection due to administrator command";
                    Err(Failure::fatal(SqlState::ADMIN_SHUTDOWN, message))
                }
            };
            (Some(session.connection), outcome)
        }
        (connection, logged_in) => (connection, logged_in.map(drop)),
    };
    if let Err(failure) = outcome {
        match &failure {
            Failure::Closed(_) => debug!("{failure}"),
            _ if stop.is_cancelled() => {}
            _ => warn!("{}", failure.for_log()),
        }
        if let (Some(connection), Failure::Error(error) | Failure::Fatal(error)) =
            (connection, failure)
        {
            let grace = GRACE / if stop.is_cancelled() { 10 } else { 1 };
            let _ = timeout(grace, close_with_error(connection, &error)).await;
        }
    }
}

/// Sends a FATAL error, and reads to the end: closing with input unread would reset the connection,
/// and could take the error with it.
async fn close_with_error(mut connection: Connection, error: &SqlError) -> std::io::Result<()> {
    backend::error(connection.outbox.buffer(), Severity::Fatal, error);
    connection.outbox.close().await?;
    connection.inbox.discard().await
}

fn shutting_down() -> Failure {
    let message = "terminating connection because waltee is stopping";
    Failure::fatal(SqlState::ADMIN_SHUTDOWN, message)
}
