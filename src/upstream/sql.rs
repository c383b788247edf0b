//! Ordinary connections, which are tokio-postgres's once the socket is open.

use std::convert::Infallible;
use std::future::{Ready, ready};

use anyhow::Result;
use tokio::io::{Empty, empty};
use tokio_postgres::config::{ChannelBinding, SslMode, SslNegotiation};
use tokio_postgres::{Client, Config, tls};

use super::Conninfo;
use super::connect::{Channel, ServerRole};
use crate::wire::{Socket, SqlError};

impl Conninfo {
    /// Connects to `database`, or to the configured one. Dropping the client disconnects.
    pub async fn sql(&self, database: Option<&str>) -> Result<Client> {
        let database = database.unwrap_or(self.database());
        self.connect(|channel| self.log_in(channel, database), |_| Ok(()))
            .await
    }

    /// Connects to the one of its hosts that prints as `server`, whatever kind of server that is.
    pub async fn sql_on(&self, server: &str) -> Result<Client> {
        self.only(server).sql(None).await
    }

    pub(super) async fn log_in(
        &self,
        channel: Channel,
        database: &str,
    ) -> Result<(Client, ServerRole)> {
        let mut config = Config::new();
        config.user(&self.user).dbname(database);
        config.application_name(self.application_name());
        // This makes tokio-postgres ask `NoHandshake` for the channel binding, and send nothing.
        config.ssl_mode(SslMode::Require);
        config.ssl_negotiation(SslNegotiation::Direct);
        config.channel_binding(match self.option("channel_binding") {
            Some("require") => ChannelBinding::Require,
            Some("disable") => ChannelBinding::Disable,
            _ => ChannelBinding::Prefer,
        });
        if let Some(options) = self.option("options") {
            config.options(options);
        }
        if let Some(password) = self.password(&channel.server, database) {
            config.password(password);
        }
        let connected = config
            .connect_raw(empty(), NoHandshake(channel.socket))
            .await;
        let (client, connection) = connected.map_err(SqlError::from_sql)?;
        let role = ServerRole::new(|name| connection.parameter(name));
        // If the connection fails, so does the client's next call.
        tokio::spawn(connection);
        Ok((client, role))
    }
}

/// Hands tokio-postgres a socket that is already as encrypted as it will be, as the result of a
/// TLS handshake on a placeholder.
struct NoHandshake(Box<dyn Socket>);

impl tls::TlsConnect<Empty> for NoHandshake {
    type Stream = Box<dyn Socket>;
    type Error = Infallible;
    type Future = Ready<Result<Self::Stream, Infallible>>;

    fn connect(self, _: Empty) -> Self::Future {
        ready(Ok(self.0))
    }
}

impl tls::TlsStream for Box<dyn Socket> {
    fn channel_binding(&self) -> tls::ChannelBinding {
        let bound = tls::ChannelBinding::tls_server_end_point;
        super::tls::end_point(&**self).map_or_else(tls::ChannelBinding::none, bound)
    }
}
