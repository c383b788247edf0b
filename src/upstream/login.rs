//! Logging in to a server, as waltee's own role or as one of its clients.

use anyhow::{Context, Result, bail, ensure};
use bytes::BufMut;
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{
    ChannelBinding, SCRAM_SHA_256, SCRAM_SHA_256_PLUS, ScramSha256,
};
use postgres_protocol::message::backend::{self, Message};
use postgres_protocol::message::frontend;
use tokio_postgres::fallible_iterator::FallibleIterator;

use super::Conninfo;
use super::connect::Channel;
use crate::wire::scram::{ClientExchange, ClientKey, random};
use crate::wire::{Connection, Frame, ProtocolError, SqlError, SqlState};

const OUT_OF_ORDER: ProtocolError = ProtocolError::Malformed("authentication request");

/// The secret that proves a role to the server.
#[derive(Clone, Copy)]
pub(super) enum Credential<'a> {
    /// The password of the connection string's role, for replication.
    Own,
    /// That role's password, which the server must ask for.
    Trial(&'a str),
    /// A client's key, or `None` if it was let in without a password.
    Client(Option<&'a ClientKey>),
}

/// The messages that a server sends between authentication and its first ReadyForQuery.
#[derive(Default)]
pub struct BackendInfo {
    pub parameters: Vec<(String, String)>,
    /// The process id and the secret for a CancelRequest.
    pub(super) cancel_key: (i32, i32),
}

impl Conninfo {
    /// Returns whether the first server that judges this password accepts it for replication.
    pub async fn try_password(&self, password: &str) -> Option<bool> {
        let startup = self.replication_startup();
        let log_in = |channel| async {
            let credential = Credential::Trial(password);
            match authenticate(self, channel, &startup, credential, 1 << 16).await {
                Ok(connection) => leave(connection).await,
                Err(error) if SqlState::of(&error) == Some(SqlState::INVALID_PASSWORD) => {
                    return Ok(false);
                }
                Err(error) => return Err(error),
            }
            Ok(true)
        };
        for server in &self.servers {
            if let Ok(accepted) = self.connect_to(server, &log_in).await {
                return Some(accepted);
            }
        }
        None
    }

    /// Returns the startup parameters of a physical replication connection.
    pub(super) fn replication_startup(&self) -> Vec<&[u8]> {
        let startup = [
            ["user", self.user()],
            ["database", "replication"],
            ["replication", "true"],
            ["application_name", self.application_name()],
            ["options", self.option("options").unwrap_or_default()],
        ];
        startup.into_iter().flatten().map(str::as_bytes).collect()
    }
}

/// Ends an authenticated connection so that the server logs no broken one.
async fn leave(mut connection: Connection) {
    if await_ready(&mut connection).await.is_ok() {
        frontend::terminate(connection.outbox.buffer());
        connection.outbox.close().await.ok();
    }
}

/// Sends the startup packet and answers the server's requests. `startup` alternates names and
/// values, which are bytes because a role's name is in whatever encoding it was created.
pub(super) async fn authenticate(
    conninfo: &Conninfo,
    channel: Channel,
    startup: &[&[u8]],
    credential: Credential<'_>,
    message_limit: usize,
) -> Result<Connection> {
    let has_nul = startup.iter().any(|it| it.contains(&0));
    ensure!(!has_nul, "string contains embedded null");
    let mut connection = Connection::new(channel.socket, message_limit);
    let mut body = startup.join(&0);
    body.extend([0, 0]);
    let out = connection.outbox.buffer();
    out.put_u32(u32::try_from(body.len() + 8)?);
    out.put_u32(3 << 16);
    out.put_slice(&body);

    let request = next_request(&mut connection).await?;
    let offered: Vec<_> = match &request {
        Message::AuthenticationSasl(body) => body.mechanisms().collect()?,
        _ => Vec::new(),
    };
    let plus = channel.binding.is_some() && offered.contains(&SCRAM_SHA_256_PLUS);
    ensure!(
        plus || conninfo.option("channel_binding") != Some("require"),
        "channel_binding=require needs TLS and scram-sha-256 in pg_hba.conf"
    );
    let scram = plus || offered.contains(&SCRAM_SHA_256);
    let password = || match credential {
        Credential::Trial(password) => Ok(password.to_owned()),
        _ => (conninfo.password(&channel.server, "replication"))
            .ok_or_else(|| conninfo.missing_password()),
    };
    match (&request, credential) {
        (Message::AuthenticationOk, Credential::Trial(_)) => {
            leave(connection).await;
            bail!("it asks for no password")
        }
        (Message::AuthenticationOk, _) => return Ok(connection),
        (Message::AuthenticationCleartextPassword, Credential::Own | Credential::Trial(_)) => {
            frontend::password_message(password()?.as_bytes(), connection.outbox.buffer())?;
        }
        (Message::AuthenticationMd5Password(body), Credential::Own | Credential::Trial(_)) => {
            let user = conninfo.user().as_bytes();
            let hash = md5_hash(user, password()?.as_bytes(), body.salt());
            frontend::password_message(hash.as_bytes(), connection.outbox.buffer())?;
        }
        (_, Credential::Own | Credential::Trial(_)) if scram => {
            let binding = match channel.binding {
                Some(it) if plus => ChannelBinding::tls_server_end_point(it),
                Some(_) => ChannelBinding::unrequested(),
                None => ChannelBinding::unsupported(),
            };
            let mut scram = ScramSha256::new(password()?.as_bytes(), binding);
            scram.update(&start_sasl(&mut connection, plus, scram.message()).await?)?;
            scram.finish(&finish_sasl(&mut connection, scram.message()).await?)?;
        }
        (_, Credential::Client(Some(key))) if scram => {
            let scram = ClientExchange::new(key, plus, channel.binding, &random::<18>()?);
            let first = scram.first_message();
            let challenge = start_sasl(&mut connection, plus, first.as_bytes()).await?;
            let (proof, signature) = scram.answer(&challenge)?.context(
                "the role's password there is not the one that the client gave; connect again",
            )?;
            let last = finish_sasl(&mut connection, proof.as_bytes()).await?;
            let signed = last == signature.as_bytes();
            ensure!(signed, ProtocolError::Malformed("SCRAM signature"));
        }
        (_, Credential::Own | Credential::Trial(_)) => {
            bail!("waltee lacks this authentication method; use scram-sha-256 in pg_hba.conf")
        }
        (_, Credential::Client(None)) => bail!(
            "it wants a password, and the client was let in without one; turn trust_loopback off, or trust the role in the standby's pg_hba.conf"
        ),
        (_, Credential::Client(Some(_))) => bail!(
            "it wants the password itself, which waltee never learns; use scram-sha-256 in its pg_hba.conf"
        ),
    }
    match next_request(&mut connection).await? {
        Message::AuthenticationOk => Ok(connection),
        _ => bail!(OUT_OF_ORDER),
    }
}

/// Reads until an authenticated connection is ready for a command.
pub(super) async fn await_ready(connection: &mut Connection) -> Result<BackendInfo> {
    let mut info = BackendInfo::default();
    loop {
        let frame = connection.inbox.next().await?;
        match frame.parse()? {
            // The parsed body refuses a value that is not UTF-8, as a role's name may be.
            Message::ParameterStatus(_) => {
                let text = String::from_utf8_lossy(&frame.body);
                let mut parts = text.split('\0').map(str::to_owned);
                info.parameters.extend(parts.next().zip(parts.next()));
            }
            Message::BackendKeyData(key) => info.cancel_key = (key.process_id(), key.secret_key()),
            Message::NoticeResponse(_) => {}
            Message::ReadyForQuery(_) => return Ok(info),
            _ => return Err(unexpected(&frame)),
        }
    }
}

/// Returns the server's error if `frame` is one, and else a protocol violation.
pub(super) fn unexpected(frame: &Frame) -> anyhow::Error {
    match frame.tag {
        backend::ERROR_RESPONSE_TAG => SqlError::parse(frame).into(),
        tag => ProtocolError::Unexpected(tag).into(),
    }
}

/// Sends the client's first SCRAM message, and returns the server's challenge.
async fn start_sasl(connection: &mut Connection, plus: bool, first: &[u8]) -> Result<Vec<u8>> {
    let mechanism = [SCRAM_SHA_256, SCRAM_SHA_256_PLUS][usize::from(plus)];
    frontend::sasl_initial_response(mechanism, first, connection.outbox.buffer())?;
    match next_request(connection).await? {
        Message::AuthenticationSaslContinue(body) => Ok(body.data().into()),
        _ => bail!(OUT_OF_ORDER),
    }
}

/// Sends the client's proof, and returns the server's signature.
async fn finish_sasl(connection: &mut Connection, proof: &[u8]) -> Result<Vec<u8>> {
    frontend::sasl_response(proof, connection.outbox.buffer())?;
    match next_request(connection).await? {
        Message::AuthenticationSaslFinal(body) => Ok(body.data().into()),
        _ => bail!(OUT_OF_ORDER),
    }
}

/// Sends what is queued, and reads an Authentication message.
async fn next_request(connection: &mut Connection) -> Result<Message> {
    connection.outbox.flush().await?;
    let frame = connection.inbox.next().await?;
    ensure!(frame.tag == backend::AUTHENTICATION_TAG, unexpected(&frame));
    Ok(frame.parse()?)
}
