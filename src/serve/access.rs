//! Who may reach a port, and how.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::pin::Pin;

use anyhow::{Result, bail};
use ipnet::IpNet;
use openssl::ssl::{
    AlpnError, Ssl, SslAcceptor, SslContext, SslMethod, SslSessionCacheMode, select_next_proto,
};
use tokio::net::TcpStream;
use tokio_openssl::SslStream;

use crate::wire::tls::{self, NamedFile};
use crate::wire::{SqlError, SqlState};

/// A source's settings for its port. Each field is the configuration key of its name.
#[derive(Clone, Debug)]
pub struct Access {
    pub listen: SocketAddr,
    pub tls: Option<TlsFiles>,
    /// `None` allows every address.
    pub allow: Option<Vec<IpNet>>,
    pub allow_plaintext: bool,
    pub trust_loopback: bool,
    pub max_connections: usize,
    pub writes: Writes,
}

/// What becomes of SQL that a standby cannot run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Writes {
    #[default]
    Refuse,
    Primary,
}

/// `tls_cert` and `tls_key`, both in PEM.
#[derive(Clone, Debug)]
pub struct TlsFiles {
    pub cert: PathBuf,
    pub key: PathBuf,
}

pub(super) struct Tls {
    context: SslContext,
    /// What SCRAM binds a login to.
    pub binding: Option<Vec<u8>>,
}

impl Access {
    /// Whether this port and one at `other` cannot both be bound.
    pub fn overlaps(&self, other: SocketAddr) -> bool {
        let own = self.listen;
        let everywhere = own.ip().is_unspecified() || other.ip().is_unspecified();
        own.port() == other.port() && (everywhere || own.ip() == other.ip())
    }

    /// Checks that a port could be opened with these settings, if its address is free.
    pub fn check(&self) -> Result<()> {
        self.load_tls().map(drop)
    }

    /// Loads the certificate, and refuses a port that would carry records in the clear.
    pub(super) fn load_tls(&self) -> Result<Option<Tls>> {
        if self.tls.is_none() && !self.allow_plaintext && !is_loopback(self.listen.ip()) {
            bail!(
                "listening on {} without TLS would expose the data to the network; set tls_cert and tls_key, listen on 127.0.0.1, or set allow_plaintext = true",
                self.listen
            );
        }
        self.tls.as_ref().map(TlsFiles::load).transpose()
    }

    pub(super) fn allows(&self, peer: IpAddr) -> bool {
        let holds = |network: &IpNet| network.contains(&peer.to_canonical());
        (self.allow.as_ref()).is_none_or(|networks| networks.iter().any(holds))
    }

    pub(super) fn trusts(&self, peer: IpAddr) -> bool {
        self.trust_loopback && is_loopback(peer)
    }

    /// Checks that a connection may go on to log in.
    pub(super) fn admit(&self, peer: IpAddr, encrypted: bool) -> Result<(), SqlError> {
        let message = if !self.allows(peer) {
            let host = peer.to_canonical();
            format!("host {host} is not in this source's allow list")
        } else if !encrypted && !self.allow_plaintext && !is_loopback(peer) {
            "this port requires TLS; connect with sslmode=require or stricter".to_owned()
        } else {
            return Ok(());
        };
        Err(SqlError::new(SqlState::INVALID_AUTHORIZATION, message))
    }
}

impl TlsFiles {
    fn load(&self) -> Result<Tls> {
        let mut acceptor = SslAcceptor::mozilla_intermediate_v5(SslMethod::tls_server())?;
        tls::tune(&mut acceptor);
        let files = [("tls_cert", &self.cert), ("tls_key", &self.key)];
        let [chain, key] = files.map(|(setting, path)| NamedFile { setting, path });
        tls::present(&mut acceptor, chain, key, "")?;
        acceptor.set_session_cache_mode(SslSessionCacheMode::OFF);
        acceptor.set_num_tickets(0)?;
        acceptor.set_alpn_select_callback(|_, offered| {
            select_next_proto(tls::ALPN, offered).ok_or(AlpnError::ALERT_FATAL)
        });
        let context = acceptor.build().into_context();
        let binding = context.certificate().and_then(tls::end_point);
        Ok(Tls { context, binding })
    }
}

impl Tls {
    pub async fn accept(&self, socket: TcpStream) -> io::Result<SslStream<TcpStream>> {
        let mut stream = SslStream::new(Ssl::new(&self.context)?, socket)?;
        let accepted = Pin::new(&mut stream).accept().await;
        accepted.map_err(|error| match error.ssl_error().map(tls::reason) {
            Some(reason) => {
                io::Error::new(io::ErrorKind::InvalidData, format!("TLS failed: {reason}"))
            }
            None => io::Error::new(io::ErrorKind::UnexpectedEof, error),
        })?;
        Ok(stream)
    }
}

/// A socket on `[::]` shows IPv4 peers as mapped addresses.
fn is_loopback(address: IpAddr) -> bool {
    address.to_canonical().is_loopback()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_loopback_goes_without_tls_or_a_password() {
        let mut access = Access {
            listen: "[::]:6432".parse().unwrap(),
            tls: None,
            allow: Some(
                ["127.0.0.0/8", "192.0.2.0/24"]
                    .map(|n| n.parse().unwrap())
                    .into(),
            ),
            allow_plaintext: false,
            trust_loopback: true,
            max_connections: 1,
            writes: Writes::Refuse,
        };
        let [local, near, far] = ["::ffff:127.0.0.1", "::ffff:192.0.2.7", "198.51.100.7"]
            .map(|address| address.parse().unwrap());
        assert!(access.load_tls().is_err());
        assert!(access.trusts(local) && !access.trusts(near));
        assert!(access.admit(local, false).is_ok() && access.admit(near, true).is_ok());
        assert!(access.admit(near, false).is_err() && access.admit(far, true).is_err());

        access.allow_plaintext = true;
        assert!(access.load_tls().is_ok() && access.admit(near, false).is_ok());
        assert!(access.admit(far, false).is_err());
    }
}
