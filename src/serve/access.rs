//! Who may reach a port, and how.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};
use ipnet::IpNet;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{ServerConfig, crypto};

use crate::wire::{SqlError, SqlState, scram};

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
}

/// `tls_cert` and `tls_key`, both in PEM.
#[derive(Clone, Debug)]
pub struct TlsFiles {
    pub cert: PathBuf,
    pub key: PathBuf,
}

pub(super) struct Tls {
    pub acceptor: TlsAcceptor,
    /// What SCRAM binds a login to.
    pub binding: Option<Vec<u8>>,
}

impl Access {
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
        let (cert, key) = (self.cert.display(), self.key.display());
        let pem =
            std::fs::read(&self.cert).with_context(|| format!("cannot read tls_cert {cert}"))?;
        let chain = CertificateDer::pem_slice_iter(&pem).collect::<Result<Vec<_>, _>>();
        let chain = chain.unwrap_or_default();
        let Some(binding) = chain.first().map(|leaf| scram::end_point(leaf)) else {
            bail!("tls_cert {cert} holds no certificate; give a PEM file, the server's own first");
        };
        let pem = std::fs::read(&self.key).with_context(|| format!("cannot read tls_key {key}"))?;
        // The parser's error may quote the key.
        let private = PrivateKeyDer::from_pem_slice(&pem).map_err(|_| {
            anyhow!("tls_key {key} holds no private key; give a PEM file with no passphrase")
        })?;
        #[allow(deprecated, reason = "it lacks only post-quantum key exchange")]
        let provider = Arc::new(crypto::ring::default_provider());
        let config = ServerConfig::builder_with_provider(provider);
        let config = config
            .with_safe_default_protocol_versions()?
            .with_no_client_auth();
        let mut config = (config.with_single_cert(chain, private))
            .with_context(|| format!("tls_key {key} does not fit tls_cert {cert}"))?;
        config.alpn_protocols = vec![b"postgresql".into()];
        config.send_tls13_tickets = 0;
        let acceptor = Arc::new(config).into();
        Ok(Tls { acceptor, binding })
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
