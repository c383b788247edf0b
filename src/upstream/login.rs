//! Logging in for physical replication.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use bytes::{Buf, Bytes};
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{
    ChannelBinding, SCRAM_SHA_256, SCRAM_SHA_256_PLUS, ScramSha256,
};
use postgres_protocol::message::frontend;

use super::Conninfo;
use super::connect::{Channel, Role};
use super::error::ServerError;
use crate::wire::{Connection, ProtocolError};

/// WAL comes in messages of 128 KiB and a base backup in smaller ones.
const MESSAGE_LIMIT: usize = 16 << 20;

// The requests in an Authentication message.
pub(super) const OK: u32 = 0;
const CLEARTEXT: u32 = 3;
const MD5: u32 = 5;
pub(super) const SASL: u32 = 10;
pub(super) const SASL_CONTINUE: u32 = 11;
pub(super) const SASL_FINAL: u32 = 12;

/// Gives a connection that is ready for a command.
pub(super) async fn log_in(conninfo: &Conninfo, channel: Channel) -> Result<(Connection, Role)> {
    let password = conninfo.password(&channel.server, "replication");
    let mut connection = Connection::new(channel.socket, MESSAGE_LIMIT);
    let parameters = [
        ("user", conninfo.user()),
        ("database", "replication"),
        ("replication", "true"),
        ("application_name", conninfo.application_name()),
        ("options", conninfo.option("options").unwrap_or_default()),
    ];
    frontend::startup_message(parameters, connection.outbox.buffer())?;
    authenticate(conninfo, &mut connection, password, channel.binding).await?;

    let mut status = BTreeMap::new();
    loop {
        let frame = connection.inbox.next().await?;
        match frame.tag {
            b'S' => {
                let text = String::from_utf8_lossy(&frame.body);
                if let Some((name, value)) = text.trim_end_matches('\0').split_once('\0') {
                    status.insert(name.to_owned(), value.to_owned());
                }
            }
            b'K' | b'N' => {}
            b'Z' => break,
            b'E' => bail!(ServerError::parse(&frame.body)),
            tag => bail!(ProtocolError::Unexpected(tag)),
        }
    }
    let role = Role::new(|name| status.get(name).map(String::as_str));
    Ok((connection, role))
}

async fn authenticate(
    conninfo: &Conninfo,
    connection: &mut Connection,
    password: Option<String>,
    binding: Option<Vec<u8>>,
) -> Result<()> {
    let (method, data) = request(connection).await?;
    let offers = |name: &str| {
        data.split(|&byte| byte == 0)
            .any(|it| it == name.as_bytes())
    };
    let bound = method == SASL && binding.is_some() && offers(SCRAM_SHA_256_PLUS);
    ensure!(
        bound || conninfo.option("channel_binding") != Some("require"),
        "channel_binding=require needs TLS and scram-sha-256 in pg_hba.conf"
    );
    let password = || password.ok_or_else(|| conninfo.missing_password());
    let out = connection.outbox.buffer();
    match method {
        OK => return Ok(()),
        CLEARTEXT => frontend::password_message(password()?.as_bytes(), out)?,
        MD5 => {
            let salt = data.clone().try_get_u32()?.to_be_bytes();
            let hash = md5_hash(conninfo.user().as_bytes(), password()?.as_bytes(), salt);
            frontend::password_message(hash.as_bytes(), out)?;
        }
        SASL if bound || offers(SCRAM_SHA_256) => {
            let (mechanism, binding) = match binding {
                Some(it) if bound => (SCRAM_SHA_256_PLUS, ChannelBinding::tls_server_end_point(it)),
                Some(_) => (SCRAM_SHA_256, ChannelBinding::unrequested()),
                None => (SCRAM_SHA_256, ChannelBinding::unsupported()),
            };
            let mut scram = ScramSha256::new(password()?.as_bytes(), binding);
            frontend::sasl_initial_response(mechanism, scram.message(), out)?;
            scram.update(&expect(connection, SASL_CONTINUE).await?)?;
            frontend::sasl_response(scram.message(), connection.outbox.buffer())?;
            scram.finish(&expect(connection, SASL_FINAL).await?)?;
        }
        _ => bail!("waltee lacks this authentication method; use scram-sha-256 in pg_hba.conf"),
    }
    expect(connection, OK).await.map(drop)
}

/// Sends what is pending, and reads an Authentication message.
pub(super) async fn request(connection: &mut Connection) -> Result<(u32, Bytes)> {
    connection.outbox.flush().await?;
    let mut frame = connection.inbox.next().await?;
    match frame.tag {
        b'R' => Ok((frame.body.try_get_u32()?, frame.body)),
        b'E' => bail!(ServerError::parse(&frame.body)),
        tag => bail!(ProtocolError::Unexpected(tag)),
    }
}

pub(super) async fn expect(connection: &mut Connection, wanted: u32) -> Result<Bytes> {
    let (found, data) = request(connection).await?;
    ensure!(
        found == wanted,
        ProtocolError::Malformed("authentication request")
    );
    Ok(data)
}
