//! From a connection string to a session: the choice of host, the socket and its encryption.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::BytesMut;
use postgres_protocol::message::frontend;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream, lookup_host};
use tokio::time::timeout;

use super::conninfo::Host;
use super::{Conninfo, tls};
use crate::edge::{Dial, Edge};
use crate::wire::{Socket, SqlState};

/// A socket on which the startup packet is due.
pub(super) struct Channel {
    pub server: Host,
    pub socket: Box<dyn Socket>,
    /// What SCRAM binds the login to, under TLS.
    pub binding: Option<Vec<u8>>,
}

/// The kind of server, as it reports it at login, for `target_session_attrs`.
#[derive(Clone, Copy)]
pub(super) struct ServerRole {
    standby: bool,
    read_only: bool,
}

impl ServerRole {
    pub fn new<'a>(parameter: impl Fn(&str) -> Option<&'a str>) -> Self {
        let standby = parameter("in_hot_standby") == Some("on");
        let read_only = standby || parameter("default_transaction_read_only") == Some("on");
        Self { standby, read_only }
    }

    fn satisfies(self, target: &str) -> bool {
        match target {
            "primary" => !self.standby,
            "standby" => self.standby,
            "read-write" => !self.read_only,
            "read-only" => self.read_only,
            _ => true,
        }
    }
}

impl Conninfo {
    /// Runs `log_in` on each host in turn, until it succeeds on one of the wanted kind that `check_host`.
    pub(super) async fn connect<T, F>(
        &self,
        log_in: impl Fn(Channel) -> F,
        check_host: impl Fn(&T) -> Result<()>,
    ) -> Result<T>
    where
        F: Future<Output = Result<(T, ServerRole)>>,
    {
        let targets = match self.option("target_session_attrs") {
            Some("prefer-standby") => vec!["standby", "any"],
            target => vec![target.unwrap_or("any")],
        };
        let mut failures = Vec::new();
        for target in targets {
            failures.clear();
            for server in &self.servers {
                let attempt = timeout(self.connect_timeout, self.connect_to(server, &log_in));
                let failure = match attempt.await {
                    Ok(Ok((session, role))) if role.satisfies(target) => match check_host(&session)
                    {
                        Ok(()) => return Ok(session),
                        Err(error) => error,
                    },
                    Ok(Ok(_)) => anyhow!("it does not fit target_session_attrs={target}"),
                    Ok(Err(error)) => error,
                    Err(_) => anyhow!(
                        "no answer in {} s; check the host, the port and the firewall",
                        self.connect_timeout.as_secs()
                    ),
                };
                failures.push(format!("{server}: {failure:#}"));
            }
        }
        bail!("cannot connect to {}", failures.join("; nor to "))
    }

    /// Under `allow` and `prefer`, a refusal is followed by a try with the other encryption.
    pub(super) async fn connect_to<T, F>(
        &self,
        server: &Host,
        log_in: &impl Fn(Channel) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let tries: &[bool] = match self.sslmode() {
            _ if server.unix_socket().is_some() || server.edge.is_some() => &[false],
            "disable" => &[false],
            "allow" => &[false, true],
            "prefer" => &[true, false],
            _ => &[true],
        };
        let mut refusal = None;
        for &encrypt in tries {
            let mut socket = self.open(server).await?;
            let encrypted = encrypt && (self.has_direct_tls() || offers_tls(&mut socket).await?);
            if encrypted {
                match tls::connect(self, &server.host, socket).await {
                    Ok(stream) => socket = Box::new(stream),
                    Err(error) => {
                        refusal.get_or_insert(error);
                        continue;
                    }
                }
            } else if !tries.contains(&false) {
                break;
            }
            let binding = tls::end_point(&*socket);
            let channel = Channel {
                server: server.clone(),
                socket,
                binding: binding.filter(|_| self.option("channel_binding") != Some("disable")),
            };
            match log_in(channel).await {
                Err(error) if SqlState::of(&error) == Some(SqlState::INVALID_AUTHORIZATION) => {
                    let error = with_remedy(error);
                    refusal.get_or_insert(match server.edge {
                        Some(_) => anyhow!("{error}, from the edge's address and without TLS"),
                        None => error,
                    });
                }
                Err(error) => return Err(with_remedy(error)),
                Ok(session) => {
                    if self.sslmode() == "prefer" && tries.len() > 1 {
                        self.log_encryption(server, encrypted, refusal);
                    }
                    return Ok(session);
                }
            }
        }
        let no_tls = || anyhow!("the server has no TLS; set ssl = on there, or lower sslmode");
        Err(refusal.unwrap_or_else(no_tls))
    }

    /// Logs a fall-back to plain text, once until a connection to that server is encrypted again.
    fn log_encryption(&self, server: &Host, encrypted: bool, refusal: Option<anyhow::Error>) {
        let subject = format!("the connection to {server} is in plain text");
        let remedy = "sslmode=require forbids that";
        match refusal {
            _ if encrypted => self.logged().retain(|(it, _)| *it != subject),
            Some(cause) => {
                if self.logged().insert((subject.clone(), cause.to_string())) {
                    tracing::warn!("{subject}, after a try with TLS: {cause:#}; {remedy}");
                }
            }
            None => {
                if self.logged().insert((subject.clone(), String::new())) {
                    self.notice(format!("{subject}, since the server has no TLS; {remedy}"));
                }
            }
        }
    }

    /// Every socket to a server is opened here.
    async fn open(&self, server: &Host) -> Result<Box<dyn Socket>> {
        if let Some(edge) = &server.edge {
            return self.open_tunnel(edge).await;
        }
        if let Some(path) = server.unix_socket() {
            let stream = UnixStream::connect(path).await;
            let stream = stream.map_err(|error| unreachable(error, "PostgreSQL"))?;
            return Ok(self.traffic().count(stream));
        }
        let addresses = match server.address {
            Some(address) => vec![SocketAddr::new(address, server.port)],
            None => look_up(&server.host, server.port).await?,
        };
        self.open_tcp(&addresses, "PostgreSQL").await
    }

    /// TLS inside the link would leave nothing to compress. The link is encrypted and its far end
    /// proven, so it meets any `sslmode`, provided that it ends on the server's own machine.
    async fn open_tunnel(&self, edge: &Edge) -> Result<Box<dyn Socket>> {
        let way = Arc::new((self.clone(), edge.address.clone()));
        let dial: Dial = Box::new(move || {
            let way = way.clone();
            Box::pin(async move {
                let (conninfo, address) = &*way;
                let addresses = look_up(&address.host, address.port).await?;
                conninfo.open_tcp(&addresses, "waltee edge").await
            })
        });
        let tunnel = edge.open_tunnel(dial, self.page_cache().clone()).await?;
        let mode = self.sslmode();
        ensure!(
            tunnel.beside_primary || ["disable", "allow", "prefer"].contains(&mode),
            "sslmode={mode}, but the edge reaches the primary over a network in the clear; run it on the primary's machine, or set sslmode=prefer"
        );
        Ok(Box::new(tunnel))
    }

    async fn open_tcp(&self, addresses: &[SocketAddr], program: &str) -> Result<Box<dyn Socket>> {
        let stream = TcpStream::connect(addresses).await;
        let stream = stream.map_err(|error| unreachable(error, program))?;
        stream.set_nodelay(true)?;
        let options = socket2::SockRef::from(&stream);
        if let Some(keepalive) = &self.keepalive {
            let set = options.set_tcp_keepalive(keepalive);
            set.context("cannot apply the keepalives options")?;
        }
        #[cfg(target_os = "linux")]
        options.set_tcp_user_timeout(self.tcp_user_timeout)?;
        Ok(self.traffic().count(stream))
    }
}

/// Adds the remedy to a refused login.
fn with_remedy(error: anyhow::Error) -> anyhow::Error {
    let remedy = match SqlState::of(&error) {
        Some(SqlState::INVALID_PASSWORD) => "check the user and the password",
        Some(SqlState::INVALID_AUTHORIZATION) => {
            "the role needs LOGIN, and pg_hba.conf must admit it both for replication and to a database, with sslcert and sslkey if it asks for a certificate"
        }
        Some(SqlState::INSUFFICIENT_PRIVILEGE) => {
            "the role needs REPLICATION (ALTER ROLE ... REPLICATION) and CONNECT on the database"
        }
        Some(SqlState::INVALID_CATALOG_NAME) => "set dbname to any database that the role may use",
        Some(SqlState::TOO_MANY_CONNECTIONS) => {
            "raise max_wal_senders or max_connections there; at wal_level = minimal, first set that to logical"
        }
        _ => return error,
    };
    anyhow!("{error}; {remedy}")
}

async fn look_up(host: &str, port: u16) -> Result<Vec<SocketAddr>> {
    let found = lookup_host((host, port)).await.map(Iterator::collect);
    found.map_err(|error| anyhow!("{error}; check the host name"))
}

fn unreachable(error: std::io::Error, program: &str) -> anyhow::Error {
    anyhow!("{error}; check that {program} runs and listens there")
}

/// Reads exactly one byte of answer, so that nothing sent in the clear is taken as encrypted.
async fn offers_tls(socket: &mut Box<dyn Socket>) -> Result<bool> {
    let mut request = BytesMut::new();
    frontend::ssl_request(&mut request);
    socket.write_all(&request).await?;
    match socket.read_u8().await {
        Ok(b'S') => Ok(true),
        Ok(b'N') => Ok(false),
        _ => bail!("it does not answer as PostgreSQL does; check the port and the server's log"),
    }
}
