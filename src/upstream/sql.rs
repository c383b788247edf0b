//! Ordinary connections, which are tokio-postgres's once the socket is open.

use std::convert::Infallible;
use std::future::{Ready, ready};
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use anyhow::Result;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_postgres::config::{ChannelBinding, SslMode, SslNegotiation};
use tokio_postgres::{Client, Config, tls};

use super::Conninfo;
use super::connect::{Channel, Role};
use crate::wire::SqlError;

impl Conninfo {
    /// Connects to `database`, or to the configured one. Dropping the client disconnects.
    pub async fn sql(&self, database: Option<&str>) -> Result<Client> {
        let database = database.unwrap_or(self.database());
        self.connect(|channel| self.log_in(channel, database), |_| Ok(()))
            .await
    }

    pub(super) async fn log_in(&self, channel: Channel, database: &str) -> Result<(Client, Role)> {
        let mut config = Config::new();
        config.user(&self.user).dbname(database);
        config.application_name(self.application_name());
        // This makes tokio-postgres ask `AsItIs` for the channel binding, and send nothing.
        config.ssl_mode(SslMode::Require);
        config.ssl_negotiation(SslNegotiation::Direct);
        if self.option("channel_binding") == Some("require") {
            config.channel_binding(ChannelBinding::Require);
        }
        if let Some(options) = self.option("options") {
            config.options(options);
        }
        if let Some(password) = self.password(&channel.server, database) {
            config.password(password);
        }
        let connected = config.connect_raw(channel, AsItIs).await;
        let (client, connection) = connected.map_err(SqlError::from_sql)?;
        let role = Role::new(|name| connection.parameter(name));
        // If the connection fails, so does the client's next call.
        tokio::spawn(connection);
        Ok((client, role))
    }
}

/// The "handshake" of a channel that is already as encrypted as it will be.
struct AsItIs;

impl tls::TlsConnect<Channel> for AsItIs {
    type Stream = Channel;
    type Error = Infallible;
    type Future = Ready<Result<Channel, Infallible>>;

    fn connect(self, channel: Channel) -> Self::Future {
        ready(Ok(channel))
    }
}

impl tls::TlsStream for Channel {
    fn channel_binding(&self) -> tls::ChannelBinding {
        let bound = tls::ChannelBinding::tls_server_end_point;
        (self.binding.clone()).map_or_else(tls::ChannelBinding::none, bound)
    }
}

impl AsyncRead for Channel {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_read(context, buffer)
    }
}

impl AsyncWrite for Channel {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}
