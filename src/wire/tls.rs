//! What both ends of a TLS connection share. OpenSSL does the work, as it does in PostgreSQL, so
//! both take the same certificates.

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use openssl::error::ErrorStack;
use openssl::hash::MessageDigest;
use openssl::nid::Nid;
use openssl::pkey::PKey;
use openssl::ssl::{SslContextBuilder, SslMode, SslOptions};
use openssl::x509::X509Ref;

/// The list of protocols for ALPN, each after its length.
pub const ALPN: &[u8] = b"\x0apostgresql";

/// A file, and the setting that names it.
#[derive(Clone, Copy)]
pub struct NamedFile<'a> {
    pub setting: &'a str,
    pub path: &'a Path,
}

impl NamedFile<'_> {
    /// Returns the path once it is known to be readable, and text, as the `openssl` crate demands.
    pub fn checked(&self) -> Result<&Path> {
        std::fs::File::open(self.path).with_context(|| format!("cannot read {self}"))?;
        let text = self.path.to_str().map(Path::new);
        text.with_context(|| format!("the path of {self} is not UTF-8; rename it"))
    }
}

impl std::fmt::Display for NamedFile<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {}", self.setting, self.path.display())
    }
}

/// Prepares a context for sockets that never block, and that hold no buffers while idle.
pub fn tune(context: &mut SslContextBuilder) {
    context.set_mode(
        SslMode::ACCEPT_MOVING_WRITE_BUFFER
            | SslMode::ENABLE_PARTIAL_WRITE
            | SslMode::RELEASE_BUFFERS,
    );
    context.set_options(
        SslOptions::NO_COMPRESSION | SslOptions::NO_RENEGOTIATION | SslOptions::NO_TICKET,
    );
    context.set_read_ahead(true);
}

/// Has a context present a chain of certificates in PEM, with a key in PEM or DER.
pub fn present(
    context: &mut SslContextBuilder,
    chain: NamedFile,
    key: NamedFile,
    passphrase: &str,
) -> Result<()> {
    let loaded = context.set_certificate_chain_file(chain.checked()?);
    loaded.map_err(|error| {
        let reason = reason(&error);
        anyhow!("{chain} holds no certificate that can be used ({reason}); give a PEM file, its owner's first")
    })?;
    let bytes = std::fs::read(key.path).with_context(|| format!("cannot read {key}"))?;
    // Without a callback, OpenSSL would ask at the terminal.
    let answer = |room: &mut [u8]| {
        let length = passphrase.len().min(room.len());
        room[..length].copy_from_slice(&passphrase.as_bytes()[..length]);
        Ok(length)
    };
    let pem = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    let private = PKey::private_key_from_pem_callback(pem, answer);
    let private = private.or_else(|_| PKey::private_key_from_der(&bytes));
    let private = private.map_err(|_| {
        anyhow!("{key} holds no private key that can be opened; give one with no passphrase, or for sslkey the right sslpassword")
    })?;
    let fitted = (context.set_private_key(&private)).and_then(|()| context.check_private_key());
    fitted.map_err(|error| anyhow!("{key} does not fit {chain}: {}", reason(&error)))
}

/// Returns the `tls-server-end-point` binding (RFC 5929) of a certificate, if the algorithm of its
/// signature names a hash.
pub fn end_point(certificate: &X509Ref) -> Option<Vec<u8>> {
    let signature = certificate.signature_algorithm().object().nid();
    let hash = match signature.signature_algorithms()?.digest {
        Nid::UNDEF => return None,
        Nid::MD5 | Nid::SHA1 => MessageDigest::sha256(),
        other => MessageDigest::from_nid(other)?,
    };
    Some(certificate.digest(hash).ok()?.to_vec())
}

/// Returns OpenSSL's first reason, without its codes and source lines.
pub fn reason(error: &ErrorStack) -> &'static str {
    let reason = error.errors().iter().find_map(|it| it.reason());
    reason.unwrap_or("OpenSSL gives no reason")
}
