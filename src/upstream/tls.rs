//! The client's side of TLS, as `sslmode` and its companions ask for it.

use std::any::Any;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::client::danger::{
    HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier,
};
use tokio_rustls::rustls::crypto::{self, WebPkiSupportedAlgorithms};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use tokio_rustls::rustls::server::ParsedCertificate;
use tokio_rustls::rustls::{
    self, CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
};
use x509_cert::Certificate;
use x509_cert::der::{Decode, Encode};

use super::Conninfo;
use crate::wire::{Socket, scram};

type Encrypted = TlsStream<Box<dyn Socket>>;

/// Shakes hands with `host`. The files are read each time, so new certificates need no restart.
pub async fn connect(
    conninfo: &Conninfo,
    host: &str,
    socket: Box<dyn Socket>,
) -> Result<Encrypted> {
    #[allow(deprecated, reason = "it lacks only post-quantum key exchange")]
    let provider = Arc::new(crypto::ring::default_provider());
    let verifier = CertificateVerifier::new(conninfo, provider.signature_verification_algorithms)?;
    let versions: &[_] = match conninfo.option("ssl_min_protocol_version") {
        Some("TLSv1.3") => &[&rustls::version::TLS13],
        _ => rustls::ALL_VERSIONS,
    };
    let builder = ClientConfig::builder_with_provider(provider)
        .with_protocol_versions(versions)?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    let mut config = match conninfo.file("sslcert", ".postgresql/postgresql.crt") {
        None => builder.with_no_client_auth(),
        Some(certificate) => {
            let path = conninfo.file("sslkey", ".postgresql/postgresql.key");
            let path = path.context("sslcert has no key; add sslkey")?;
            let key = PrivateKeyDer::from_pem_file(&path).with_context(|| {
                format!("cannot read an unencrypted key from {}", path.display())
            })?;
            builder
                .with_client_auth_cert(certificates(&certificate)?, key)
                .context("cannot use sslcert with sslkey")?
        }
    };
    config.enable_sni = conninfo.option("sslsni") != Some("0");
    let name = ServerName::try_from(host.to_owned()).context("TLS cannot use this host name")?;
    let handshake = TlsConnector::from(Arc::new(config)).connect(name, socket);
    let advice = "check sslmode, sslrootcert and the server's certificate";
    (handshake.await).map_err(|error| anyhow!("TLS failed: {error}; {advice}"))
}

/// Returns what SCRAM binds a login to, if `socket` came from [`connect`].
pub fn end_point(socket: &dyn Socket) -> Option<Vec<u8>> {
    let (_, session) = (socket as &dyn Any).downcast_ref::<Encrypted>()?.get_ref();
    scram::end_point(session.peer_certificates()?.first()?)
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let all: Vec<_> = CertificateDer::pem_file_iter(path)
        .and_then(Iterator::collect)
        .with_context(|| format!("cannot read certificates from {}", path.display()))?;
    if all.is_empty() {
        bail!("{} holds no certificate in PEM form", path.display());
    }
    Ok(all)
}

/// Checks as much as libpq would: the chain if there are roots, and the name under `verify-full`.
#[derive(Debug)]
struct CertificateVerifier {
    roots: Option<Vec<CertificateDer<'static>>>,
    check_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl CertificateVerifier {
    fn new(conninfo: &Conninfo, algorithms: WebPkiSupportedAlgorithms) -> Result<Self> {
        let mode = conninfo.option("sslmode").unwrap_or_default();
        let roots = match conninfo.file("sslrootcert", ".postgresql/root.crt") {
            Some(path) if path == Path::new("system") => {
                Some(rustls_native_certs::load_native_certs().certs)
            }
            Some(path) => Some(certificates(&path)?),
            None if mode.starts_with("verify") => {
                bail!("sslmode={mode} needs root certificates; set sslrootcert to a file or system")
            }
            None => None,
        };
        Ok(Self {
            roots,
            check_name: mode == "verify-full",
            algorithms,
        })
    }
}

impl ServerCertVerifier for CertificateVerifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let Some(roots) = &self.roots else {
            return Ok(ServerCertVerified::assertion());
        };
        let parsed = ParsedCertificate::try_from(certificate)?;
        if roots.iter().any(|root| root == certificate) {
            // A self-signed certificate is its own root, which webpki does not provide for.
            let validity = *decode(certificate)?.tbs_certificate().validity();
            let [from, until] = [validity.not_before, validity.not_after];
            let period = from.to_unix_duration().as_secs()..=until.to_unix_duration().as_secs();
            if !period.contains(&now.as_secs()) {
                return Err(CertificateError::Expired.into());
            }
        } else {
            let mut store = RootCertStore::empty();
            store.add_parsable_certificates(roots.iter().cloned());
            let algorithms = self.algorithms.all;
            rustls::client::verify_server_cert_signed_by_trust_anchor(
                &parsed,
                &store,
                intermediates,
                now,
                algorithms,
            )?;
        }
        if self.check_name && !has_only_common_name(&decode(certificate)?, &name.to_str()) {
            rustls::client::verify_server_name(&parsed, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signed, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        // By the bare key, since webpki cannot parse the version 1 certificates that are common.
        let certificate = decode(certificate)?;
        let key = certificate.tbs_certificate().subject_public_key_info();
        let key = key.to_der().map_err(|_| CertificateError::BadEncoding)?;
        crypto::verify_tls13_signature_with_raw_key(message, &key.into(), signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

fn decode(certificate: &[u8]) -> Result<Certificate, CertificateError> {
    Certificate::from_der(certificate).map_err(|_| CertificateError::BadEncoding)
}

/// libpq falls back on the common name of a certificate that has no alternative names, and the
/// recipes in PostgreSQL's manual make such certificates.
fn has_only_common_name(certificate: &Certificate, host: &str) -> bool {
    let signed = certificate.tbs_certificate();
    let alternatives = signed.get_extension::<x509_cert::ext::pkix::SubjectAltName>();
    let name = signed.subject().common_name().ok().flatten();
    matches!(alternatives, Ok(None)) && name.is_some_and(|it| it.value().eq_ignore_ascii_case(host))
}
