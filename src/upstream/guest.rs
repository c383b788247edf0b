//! Logging in to the standby as one of waltee's clients.
//!
//! Of waltee's own connection string, only the address and the encryption are used: never its
//! password, its password file or its `options`. The standby has the primary's SCRAM verifiers,
//! so the key that the client's proof revealed is good there too.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::{Buf, BufMut, BytesMut};
use postgres_protocol::message::frontend;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use super::connect::Channel;
use super::conninfo::Server;
use super::login::{OK, SASL, SASL_CONTINUE, SASL_FINAL, expect, request};
use super::{Conninfo, ServerError};
use crate::wire::scram::Attempt;
use crate::wire::{ClientLogin, Connection, ProtocolError, StandbySession};

/// A row is one message, which PostgreSQL keeps under 1 GiB.
const MESSAGE_LIMIT: usize = 1 << 30;

pub(super) async fn log_in(
    conninfo: &Arc<Conninfo>,
    server: &Server,
    guest: &ClientLogin,
) -> Result<StandbySession> {
    // Over these, the standby would recognise waltee, and take its word for the role.
    let vouches = server.unix_socket().is_some()
        || (conninfo.file("sslcert", ".postgresql/postgresql.crt")).is_some();
    ensure!(
        guest.key.is_some() || !vouches,
        "a client that gave no password may not use waltee's Unix socket or client certificate; turn trust_loopback off, or give `standby` a TCP address and no certificate"
    );
    let log_in = |channel| start(conninfo, channel, guest);
    let started = timeout(
        conninfo.connect_timeout,
        conninfo.connect_to(server, &log_in),
    );
    let mut connection = (started.await).map_err(|_| anyhow!("it does not answer"))??;

    let (mut parameters, mut key) = (Vec::new(), (0, 0));
    loop {
        let mut frame = connection.inbox.next().await?;
        match frame.tag {
            b'S' => {
                let text = String::from_utf8_lossy(&frame.body);
                let mut parts = text.split('\0').map(str::to_owned);
                parameters.extend(parts.next().zip(parts.next()));
            }
            b'K' => key = (frame.body.try_get_i32()?, frame.body.try_get_i32()?),
            b'N' => {}
            b'Z' => break,
            b'E' => bail!(ServerError::parse(&frame.body)),
            tag => bail!(ProtocolError::Unexpected(tag)),
        }
    }
    let (conninfo, server) = (conninfo.clone(), server.clone());
    Ok(StandbySession {
        connection,
        parameters,
        cancel: Box::new(move || Box::pin(cancel(conninfo.clone(), server.clone(), key))),
    })
}

async fn start(conninfo: &Conninfo, channel: Channel, guest: &ClientLogin) -> Result<Connection> {
    let mut connection = Connection::new(channel.socket, MESSAGE_LIMIT);
    // Names are bytes, in whatever encoding they were created.
    let options = guest.options();
    let parameters: [&[u8]; 7] = [
        b"user",
        &guest.user,
        b"database",
        &guest.database,
        b"options",
        options.as_bytes(),
        b"\0",
    ];
    let (body, out) = (parameters.join(&0), connection.outbox.buffer());
    out.put_u32(u32::try_from(body.len() + 8)?);
    out.put_u32(3 << 16);
    out.put_slice(&body);

    let (method, mechanisms) = request(&mut connection).await?;
    let attempt = match (method, &guest.key) {
        (OK, _) => None,
        (_, None) => bail!(
            "it wants a password, and the client was let in without one; turn trust_loopback off, or trust the role in the standby's pg_hba.conf"
        ),
        (SASL, Some(key)) => {
            let mut nonce = [0; 18];
            getrandom::fill(&mut nonce).map_err(|cause| anyhow!("{cause}"))?;
            Some(Attempt::new(key, &mechanisms, channel.binding, &nonce))
        }
        _ => bail!(
            "it wants the password itself, which waltee never learns; use scram-sha-256 in the standby's pg_hba.conf"
        ),
    };
    ensure!(
        attempt.as_ref().is_some_and(Attempt::is_bound)
            || conninfo.option("channel_binding") != Some("require"),
        "channel_binding=require needs TLS and scram-sha-256 in pg_hba.conf"
    );
    if let Some(attempt) = attempt {
        let (mechanism, first) = attempt.opening();
        frontend::sasl_initial_response(mechanism, first.as_bytes(), connection.outbox.buffer())?;
        let (proof, signature) = (attempt
            .answer(&expect(&mut connection, SASL_CONTINUE).await?)?)
        .context("the role's password there is not the one that the client gave; connect again")?;
        frontend::sasl_response(proof.as_bytes(), connection.outbox.buffer())?;
        let signed = expect(&mut connection, SASL_FINAL).await? == signature.as_bytes();
        ensure!(signed, ProtocolError::Malformed("SCRAM signature"));
        expect(&mut connection, OK).await?;
    }
    Ok(connection)
}

/// The server closes the connection once it has acted, so the request cannot hit a later statement.
async fn cancel(conninfo: Arc<Conninfo>, server: Server, (process, secret): (i32, i32)) {
    let send = |mut channel: Channel| async move {
        let mut request = BytesMut::new();
        frontend::cancel_request(process, secret, &mut request);
        channel.socket.write_all(&request).await?;
        channel.socket.flush().await?;
        channel.socket.read_u8().await.ok();
        Ok(())
    };
    let sent = timeout(
        conninfo.connect_timeout,
        conninfo.connect_to(&server, &send),
    );
    if let Ok(Err(error)) = sent.await {
        tracing::warn!("cannot cancel a statement on the standby: {error:#}");
    }
}
