//! From an accepted socket to a client that has logged in.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::sleep;
use tracing::{info, warn};

use super::access::Tls;
use super::activity::Sender;
use super::connections::{Connections, MAX_LOGGING_IN, Permit};
use super::own_login::{OwnLogin, OwnPassword};
use super::settings::SessionSettings;
use super::shared::explain;
use super::{Access, Failure, Shared, Writes, roles};
use crate::catalog::Directory;
use crate::change::Database;
use crate::datum::Name;
use crate::store::stored::LOGIN_SECRET;
use crate::store::{LogStatus, SourceDir};
use crate::wal::Timestamp;
use crate::wire::scram::{ClientKey, Exchange, Verifier, random};
use crate::wire::{
    Connection, ProtocolError, ReplicationMode, Socket, SqlState, Startup, StartupPacket, backend,
};

/// The time from connecting to having shown the password.
const LOGIN_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a login waits for the roles to be loaded, before it goes on without them.
const ROLES_WAIT: Duration = Duration::from_secs(2);
/// How much longer it waits after a restart, for them to be brought up to date.
const BACKLOG_WAIT: Duration = Duration::from_secs(3);
/// How long a client that has shown its password waits for its database to be known.
const DATABASE_WAIT: Duration = Duration::from_secs(30);
/// How long the decoder gets to catch up before a password is checked, and before a database is
/// refused.
const PASSWORD_LAG: Duration = Duration::from_millis(100);
const DATABASE_LAG: Duration = Duration::from_secs(5);

/// Authenticates the clients of one port.
pub struct Authenticator {
    pub shared: Arc<Shared>,
    access: Access,
    tls: Option<Tls>,
    connections: Connections,
    decoy_secret: [u8; 32],
    pub own_login: OwnLogin,
}

/// A client that has been let in.
pub struct LoggedIn {
    pub user: Name,
    pub mode: ReplicationMode,
    /// A physical connection has none.
    pub database: Option<Database>,
    pub settings: SessionSettings,
    /// The settings in the startup packet.
    pub requested: Vec<(String, String)>,
    /// The key from the client's password, if it showed one and there is a standby to use it on.
    pub key: Option<ClientKey>,
    pub writes: Writes,
}

/// A client's proven identity, and the roles against which it was checked.
type Identity = (Startup, Option<ClientKey>, Option<Arc<Directory>>);

impl Authenticator {
    pub fn new(access: Access, tls: Option<Tls>, shared: Arc<Shared>) -> Result<Self> {
        let decoy_secret = decoy_secret(&shared.dir)?;
        Ok(Self {
            shared,
            access,
            tls,
            connections: Connections::new(u32::from_ne_bytes(random()?)),
            decoy_secret,
            own_login: OwnLogin::default(),
        })
    }

    pub fn register(&self, peer: SocketAddr) -> Option<Permit> {
        let secret = u32::from_ne_bytes(random().ok()?);
        self.connections
            .register(peer, secret, self.access.allows(peer.ip()))
    }

    /// Logs a client in, or returns `None` if it came only to cancel a command. `opened` gets the
    /// connection as soon as a refusal could be sent over it.
    pub async fn log_in(
        &self,
        socket: TcpStream,
        peer: IpAddr,
        permit: &Permit,
        opened: &mut Option<Connection>,
    ) -> Result<Option<LoggedIn>, Failure> {
        let identified = tokio::select! {
            identified = self.identify(socket, peer, opened) => identified?,
            () = sleep(LOGIN_TIMEOUT) => {
                let message = format!("the login took longer than {LOGIN_TIMEOUT:?}");
                return Err(Failure::fatal(SqlState::QUERY_CANCELED, message));
            }
            () = permit.evicted.cancelled() => {
                let message = format!("more than {MAX_LOGGING_IN} clients are logging in; try again");
                return Err(Failure::fatal(SqlState::TOO_MANY_CONNECTIONS, message));
            }
        };
        let Some((startup, key, directory)) = identified else {
            return Ok(None);
        };
        let admit = |directory| roles::admit(directory, &startup.user);
        let role = directory.as_deref().map(admit).transpose()?;
        let superuser = role.is_some_and(|it| it.superuser);
        permit.activity.update(|status| {
            (status.user, status.role) = (startup.user.clone(), role.map(|it| it.oid));
            status.sender = (startup.mode != ReplicationMode::Ordinary).then(Sender::default);
        });
        permit.mark_logged_in(startup.mode, self.access.max_connections)?;
        let database = match startup.mode {
            ReplicationMode::Physical => None,
            ReplicationMode::Logical | ReplicationMode::Ordinary => {
                Some(self.database(&startup).await?)
            }
        };
        (permit.activity).update(|status| status.database = database.as_ref().map(|it| it.oid));
        let has_sql = database.is_some() && self.shared.standby.is_some();
        let profile = self.shared.primary.profile.borrow();
        Ok(Some(LoggedIn {
            settings: SessionSettings::new(
                &profile,
                &startup,
                database.as_ref(),
                superuser,
                has_sql,
            )?,
            key: key.filter(|_| has_sql),
            requested: startup.settings,
            writes: self.access.writes,
            user: startup.user,
            mode: startup.mode,
            database,
        }))
    }

    async fn identify(
        &self,
        socket: TcpStream,
        peer: IpAddr,
        opened: &mut Option<Connection>,
    ) -> Result<Option<Identity>, Failure> {
        let (mut socket, tls, packet) = negotiate(self.tls.as_ref(), socket).await?;
        let packet = match packet {
            Some(packet) => packet,
            None => read_packet(&mut socket).await,
        };
        let connection = opened.insert(Connection::new(socket, StartupPacket::LIMIT));
        let packet = packet?;
        self.access.admit(
            peer,
            tls.is_some() || matches!(packet, StartupPacket::Cancel(_)),
        )?;
        let startup = match packet {
            StartupPacket::Startup(startup) => startup,
            StartupPacket::Cancel(key) => {
                self.connections.cancel(key);
                return Ok(None);
            }
            _ => return Err(ProtocolError::Malformed("request for encryption").into()),
        };
        if let Some(extensions) = &startup.negotiate {
            backend::negotiate_protocol_version(connection.outbox.buffer(), extensions);
        }
        let trusted = self.access.trusts(peer);
        let known = self.shared.directory(ROLES_WAIT).await.is_some()
            && self.shared.wait_for_backlog(BACKLOG_WAIT).await;
        if known && !trusted {
            let received = self.shared.spool.head().written;
            self.shared.catch_up(received, PASSWORD_LAG).await;
        }
        let directory = self.shared.directory.borrow().clone().filter(|_| known);
        let mut key = None;
        if !trusted {
            let binding = tls.and_then(|tls| tls.binding.as_deref());
            let check =
                self.check_password(connection, binding, &startup.user, directory.as_deref());
            key = Some(check.await?);
        }
        backend::authentication(connection.outbox.buffer(), backend::AUTH_REQ_OK, "");
        Ok(Some((startup, key, directory)))
    }

    /// Runs the same exchange, with the same refusal, whether or not the role can log in.
    async fn check_password(
        &self,
        connection: &mut Connection,
        binding: Option<&[u8]>,
        user: &Name,
        directory: Option<&Directory>,
    ) -> Result<ClientKey, Failure> {
        let decoy = Verifier::decoy(&self.decoy_secret, user);
        let verifier = self.verifier(user, directory).await;
        let mechanisms = Exchange::mechanisms(binding).join("\0") + "\0\0";
        let response = request(connection, backend::AUTH_REQ_SASL, &mechanisms).await?;
        let against = verifier.clone().unwrap_or(decoy);
        let exchange = Exchange::begin(against, binding, &random::<18>()?, &response)?;
        let proof = request(
            connection,
            backend::AUTH_REQ_SASL_CONT,
            exchange.challenge(),
        )
        .await?;
        let reason = match (exchange.finish(&proof)?, verifier) {
            (Some((signature, key)), Ok(_)) => {
                let out = connection.outbox.buffer();
                backend::authentication(out, backend::AUTH_REQ_SASL_FIN, &signature);
                return Ok(key);
            }
            (None, Ok(_)) => "the password is wrong",
            (_, Err(reason)) => reason,
        };
        info!("refusing role {user:?}: {reason}");
        let mut message = format!("password authentication failed for user \"{user}\"");
        if directory.is_none() {
            let cause = match self.shared.status() {
                LogStatus::Running => "waltee is still catching up on the roles; try again".into(),
                status => explain(&status),
            };
            message += &format!(
                "; only the role in waltee's own primary setting can log in, because {cause}"
            );
        }
        Err(Failure::fatal(SqlState::INVALID_PASSWORD, message))
    }

    async fn verifier(
        &self,
        user: &Name,
        directory: Option<&Directory>,
    ) -> Result<Verifier, &'static str> {
        let is_own = **user == *self.shared.primary.conninfo().user().as_bytes();
        let stopped = matches!(self.shared.status(), LogStatus::Stopped(_));
        if is_own && (directory.is_none() || stopped) {
            match self.own_login.password(&self.shared).await {
                OwnPassword::Configured(verifier) => return Ok(verifier),
                OwnPassword::Retired => {
                    return Err(
                        "the password that waltee has for it is retired; give it the new one",
                    );
                }
                OwnPassword::Decoded => {}
            }
        }
        let directory = directory.ok_or("the primary's roles are not known")?;
        roles::verifier(directory, user, Timestamp::now())
    }

    async fn database(&self, startup: &Startup) -> Result<Database, Failure> {
        let connect = |it: &Directory| roles::connect(it, &startup.user, &startup.database);
        let unknown =
            || Failure::fatal(SqlState::CANNOT_CONNECT_NOW, explain(&self.shared.status()));
        let directory = self.shared.directory(DATABASE_WAIT).await;
        if let Ok(database) = connect(directory.as_deref().ok_or_else(unknown)?) {
            return Ok(database);
        }
        // The database or the grant may be only a moment old.
        let directory = self.shared.current_directory(DATABASE_LAG).await;
        Ok(connect(directory.as_deref().ok_or_else(unknown)?)?)
    }
}

/// Negotiates encryption. A connection in the clear shows only by a packet of another kind,
/// which is returned. Nothing is read ahead, so no byte that came in the clear can pass for one
/// that came through TLS.
pub(super) async fn negotiate(
    tls: Option<&Tls>,
    mut socket: TcpStream,
) -> io::Result<Negotiated<'_>> {
    let mut first = [0];
    socket.peek(&mut first).await?;
    if first == [StartupPacket::TLS_HANDSHAKE] {
        let refuse = |cause| io::Error::new(io::ErrorKind::InvalidData, cause);
        let Some(tls) = tls else {
            return Err(refuse("TLS is not configured"));
        };
        let socket = tls.accept(socket).await?;
        if socket.ssl().selected_alpn_protocol().is_none() {
            return Err(refuse("direct TLS requires ALPN"));
        }
        return Ok((Box::new(socket), Some(tls), None));
    }
    // A client may ask for each kind of encryption once.
    for _ in 0..2 {
        match (read_packet(&mut socket).await, tls) {
            (Ok(StartupPacket::SslRequest), Some(tls)) => {
                socket.write_all(b"S").await?;
                let socket = tls.accept(socket).await?;
                return Ok((Box::new(socket), Some(tls), None));
            }
            (Ok(StartupPacket::SslRequest | StartupPacket::GssEncRequest), _) => {
                socket.write_all(b"N").await?
            }
            (packet, _) => return Ok((Box::new(socket), None, Some(packet))),
        }
    }
    Ok((Box::new(socket), None, None))
}

type Negotiated<'a> = (
    Box<dyn Socket>,
    Option<&'a Tls>,
    Option<Result<StartupPacket, Failure>>,
);

/// Loads or creates the secret. Trouble with its file is no reason to keep standbys out.
fn decoy_secret(dir: &SourceDir) -> io::Result<[u8; 32]> {
    let path = dir.path().join(LOGIN_SECRET.name);
    match LOGIN_SECRET.load(&path) {
        Ok(Some(secret)) => return Ok(secret),
        Ok(None) => {}
        Err(error) => warn!("{error}; it is replaced"),
    }
    let secret = random()?;
    if let Err(error) = LOGIN_SECRET.save(&path, &secret) {
        warn!("{error}");
    }
    Ok(secret)
}

pub(super) async fn read_packet(
    socket: &mut (impl AsyncRead + Unpin),
) -> Result<StartupPacket, Failure> {
    let mut length = [0; 4];
    socket.read_exact(&mut length).await?;
    let mut body = vec![0; StartupPacket::body_size(length)?];
    socket.read_exact(&mut body).await?;
    Ok(StartupPacket::parse(&body)?)
}

/// Sends an Authentication message, and returns the body of the client's answer.
async fn request(connection: &mut Connection, kind: u32, data: &str) -> Result<Bytes, Failure> {
    backend::authentication(connection.outbox.buffer(), kind, data);
    connection.outbox.flush().await?;
    let frame = connection.inbox.next().await?;
    match frame.tag {
        b'p' => Ok(frame.body),
        b'X' => Err(Failure::Closed(io::ErrorKind::UnexpectedEof.into())),
        tag => Err(ProtocolError::Unexpected(tag).into()),
    }
}
