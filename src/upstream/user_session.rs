//! A session on the standby or the primary for one of waltee's clients.
//!
//! Of waltee's own connection string, only the address and the encryption are used: never its
//! password, its password file or its `options`. Both servers have the same SCRAM verifiers, so the
//! key that the client's proof revealed is good at either.

use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use bytes::BytesMut;
use postgres_protocol::message::frontend;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use super::connect::Channel;
use super::conninfo::{Conninfo, Host};
use super::login::{BackendInfo, Credential, authenticate, await_ready};
use crate::datum::Name;
use crate::wire::Connection;
use crate::wire::scram::ClientKey;

/// A row is one message, which PostgreSQL keeps under 1 GiB.
const MESSAGE_LIMIT: usize = 1 << 30;

/// The role to log in as. The session has its rights and no others.
pub struct ClientLogin {
    pub user: Name,
    pub database: Name,
    /// `None` if the client was let in without a password.
    pub key: Option<ClientKey>,
    pub settings: Vec<(String, String)>,
}

/// An ordinary session that is ready for a query.
pub struct UserSession {
    pub connection: Connection,
    pub info: BackendInfo,
    conninfo: Arc<Conninfo>,
    server: Host,
}

impl UserSession {
    pub(super) async fn open(
        conninfo: Arc<Conninfo>,
        server: Host,
        login: &ClientLogin,
    ) -> Result<Self> {
        // Over these, the standby would recognise waltee, and take its word for the role.
        let identifies_waltee =
            server.unix_socket().is_some() || conninfo.client_certificate().is_some();
        ensure!(
            login.key.is_some() || !identifies_waltee,
            "a client that gave no password may not use waltee's Unix socket or client certificate; turn trust_loopback off, or give `standby` a TCP address and no certificate"
        );
        let options = options(&login.settings);
        let (user, database, options) = (&*login.user, &*login.database, options.as_bytes());
        let startup = [b"user", user, b"database", database, b"options", options];
        let credential = Credential::Client(login.key.as_ref());
        let log_in = |to| authenticate(&conninfo, to, &startup, credential, MESSAGE_LIMIT);
        let connecting = conninfo.connect_to(&server, &log_in);
        let connected = timeout(conninfo.connect_timeout, connecting).await;
        let mut connection = connected.map_err(|_| anyhow!("it does not answer"))??;
        Ok(Self {
            info: await_ready(&mut connection).await?,
            connection,
            conninfo,
            server,
        })
    }

    /// Returns the process id of the backend.
    pub fn process(&self) -> u32 {
        self.info.cancel_key.0.cast_unsigned()
    }

    /// Sends a CancelRequest, and waits until the server has acted on it and closed the
    /// connection, so that it cannot hit a later statement.
    pub async fn cancel(&self) {
        let (process, secret) = self.info.cancel_key;
        let send = |mut channel: Channel| async move {
            let mut request = BytesMut::new();
            frontend::cancel_request(process, secret, &mut request);
            channel.socket.write_all(&request).await?;
            channel.socket.flush().await?;
            channel.socket.read_u8().await.ok();
            Ok(())
        };
        let sending = self.conninfo.connect_to(&self.server, &send);
        if let Ok(Err(error)) = timeout(self.conninfo.connect_timeout, sending).await {
            tracing::warn!("cannot cancel a statement on {}: {error:#}", self.server);
        }
    }
}

/// Writes settings as the `options` of a startup packet. As parameters of their own, they could
/// pass for `user` or `replication`.
fn options(settings: &[(String, String)]) -> String {
    let mut options = String::new();
    for (name, value) in settings {
        options.push_str(" -c ");
        for character in format!("{name}={value}").chars() {
            if matches!(character, '\\' | ' ' | '\t'..='\r') {
                options.push('\\');
            }
            options.push(character);
        }
    }
    options
}
