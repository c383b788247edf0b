//! The client's side of TLS, by the rules of libpq's `fe-secure-openssl.c`.

use std::any::Any;
use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::pin::Pin;

use anyhow::{Context, Result, anyhow, bail, ensure};
use openssl::nid::Nid;
use openssl::ssl::{Ssl, SslContext, SslContextBuilder, SslMethod, SslVerifyMode, SslVersion};
use openssl::x509::verify::X509VerifyFlags;
use openssl::x509::{X509Ref, X509VerifyResult};
use tokio_openssl::SslStream;

use super::Conninfo;
use crate::wire::Socket;
use crate::wire::tls::{self, NamedFile};

type Encrypted = SslStream<Box<dyn Socket>>;

const ADVICE: &str = "check sslmode, sslrootcert and the server's certificate";

/// Shakes hands with `host`. The files are read each time, so new certificates need no restart.
pub async fn connect(
    conninfo: &Conninfo,
    host: &str,
    socket: Box<dyn Socket>,
) -> Result<Encrypted> {
    let mut ssl = Ssl::new(&*context(conninfo)?)?;
    if conninfo.option("sslsni") != Some("0") && host.parse::<IpAddr>().is_err() {
        ssl.set_hostname(host)?;
    }
    let mut stream = SslStream::new(ssl, socket)?;
    if let Err(error) = Pin::new(&mut stream).connect().await {
        let verdict = stream.ssl().verify_result();
        let verifies = stream.ssl().verify_mode() != SslVerifyMode::NONE;
        let cause = match error.ssl_error() {
            _ if verifies && verdict != X509VerifyResult::OK => verdict.error_string().to_owned(),
            Some(stack) => tls::reason(stack).to_owned(),
            None => error.to_string(),
        };
        bail!("TLS failed: {cause}; {ADVICE}");
    }
    ensure!(
        !conninfo.has_direct_tls() || stream.ssl().selected_alpn_protocol().is_some(),
        "TLS failed: the server did not agree to PostgreSQL's protocol; leave sslnegotiation unset"
    );
    let certificate = stream.ssl().peer_certificate();
    let certificate = certificate.context("TLS failed: the server showed no certificate")?;
    ensure!(
        conninfo.sslmode() != "verify-full" || is_valid_for(&certificate, host),
        "TLS failed: the certificate is not valid for name \"{host}\"; {ADVICE}"
    );
    Ok(stream)
}

/// Returns what SCRAM binds a login to, if `socket` came from [`connect`].
pub fn end_point(socket: &dyn Socket) -> Option<Vec<u8>> {
    let stream = (socket as &dyn Any).downcast_ref::<Encrypted>()?;
    tls::end_point(&*stream.ssl().peer_certificate()?)
}

fn context(conninfo: &Conninfo) -> Result<SslContext> {
    let mut context = SslContext::builder(SslMethod::tls_client())?;
    tls::tune(&mut context);
    context.set_alpn_protos(tls::ALPN)?;
    let version = |option| {
        conninfo.option(option).map(|name| match name {
            "TLSv1" => SslVersion::TLS1,
            "TLSv1.1" => SslVersion::TLS1_1,
            "TLSv1.2" => SslVersion::TLS1_2,
            _ => SslVersion::TLS1_3,
        })
    };
    let oldest = version("ssl_min_protocol_version").unwrap_or(SslVersion::TLS1_2);
    context.set_min_proto_version(Some(oldest))?;
    if let Some(newest) = version("ssl_max_protocol_version") {
        context.set_max_proto_version(Some(newest))?;
    }
    let (verifies, revokes) = match conninfo.file("sslrootcert", ".postgresql/root.crt") {
        Some(path) if path == Path::new("system") => {
            context.set_default_verify_paths()?;
            (true, false)
        }
        Some(path) if path.exists() => {
            load_roots(&mut context, &path)?;
            (true, load_revocations(&mut context, conninfo)?)
        }
        missing => {
            let mode = conninfo.sslmode();
            let missing = missing.map(|it| format!("sslrootcert {} is missing", it.display()));
            ensure!(
                !mode.starts_with("verify"),
                "sslmode={mode} needs root certificates{}; set sslrootcert to a file or system",
                missing.map_or(String::new(), |it| format!(", and {it}"))
            );
            if let Some(missing) = missing {
                conninfo.warn_once(format!("{missing}, so TLS does not verify the server"));
            }
            (false, false)
        }
    };
    if verifies {
        context.set_verify(SslVerifyMode::PEER);
    }
    if !revokes && (conninfo.option("sslcrl").or(conninfo.option("sslcrldir"))).is_some() {
        conninfo.warn_once(format!(
            "TLS to {conninfo} checks no revocation list; sslcrl and sslcrldir must be readable, and sslrootcert must be a file"
        ));
    }
    present_certificate(&mut context, conninfo)?;
    Ok(context.build())
}

fn load_roots(context: &mut SslContextBuilder, path: &Path) -> Result<()> {
    let setting = "sslrootcert";
    let file = NamedFile { setting, path };
    context.set_ca_file(file.checked()?).map_err(|error| {
        let reason = tls::reason(&error);
        anyhow!("cannot read certificates from {file} ({reason}); give a PEM file")
    })
}

/// Returns whether there are revocation lists. If so, each authority of the chain must have one.
fn load_revocations(context: &mut SslContextBuilder, conninfo: &Conninfo) -> Result<bool> {
    let directory = conninfo.option("sslcrldir").map(Path::new);
    let file = match directory {
        Some(_) => conninfo.option("sslcrl").map(Into::into),
        None => conninfo.file("sslcrl", ".postgresql/root.crl"),
    };
    let file = file.filter(|path| path.to_str().is_some());
    if file.is_none() && directory.is_none() {
        return Ok(false);
    }
    if let Err(error) = context.load_verify_locations(file.as_deref(), directory) {
        let path = file.as_deref().or(directory).unwrap_or(Path::new(""));
        let (path, reason) = (path.display(), tls::reason(&error));
        conninfo.warn_once(format!(
            "TLS ignores the revocation list {path} ({reason}); give a PEM file"
        ));
        return Ok(false);
    }
    let whole_chain = X509VerifyFlags::CRL_CHECK | X509VerifyFlags::CRL_CHECK_ALL;
    context.cert_store_mut().set_flags(whole_chain)?;
    Ok(true)
}

fn present_certificate(context: &mut SslContextBuilder, conninfo: &Conninfo) -> Result<()> {
    let Some(chain) = conninfo.client_certificate() else {
        return Ok(());
    };
    if let Ok(false) = chain.try_exists() {
        let chain = chain.display();
        conninfo.warn_once(format!(
            "sslcert {chain} is missing, so TLS presents no certificate"
        ));
        return Ok(());
    }
    let key = conninfo.file("sslkey", ".postgresql/postgresql.key");
    let key = key.context("sslcert has no key; add sslkey")?;
    let [chain, key] =
        [("sslcert", &chain), ("sslkey", &key)].map(|(setting, path)| NamedFile { setting, path });
    let metadata = (key.path.metadata()).with_context(|| format!("cannot read {key}"))?;
    let forbidden = if metadata.uid() == 0 { 0o037 } else { 0o077 };
    ensure!(
        metadata.is_file() && metadata.mode() & forbidden == 0,
        "{key} must be a file that others cannot read; give it mode 0600, or 0640 if root owns it"
    );
    let passphrase = conninfo.option("sslpassword").unwrap_or_default();
    tls::present(context, chain, key, passphrase)
}

/// The common name counts only if no alternative name is of the host's kind: name or address.
fn is_valid_for(certificate: &X509Ref, host: &str) -> bool {
    let address = host.parse().ok().map(|address| match address {
        IpAddr::V4(it) => it.octets().to_vec(),
        IpAddr::V6(it) => it.octets().to_vec(),
    });
    let mut has_same_kind = false;
    for name in certificate.subject_alt_names().iter().flatten() {
        let matches = match (name.dnsname(), name.ipaddress()) {
            (Some(pattern), _) => {
                has_same_kind |= address.is_none();
                name_matches(pattern.as_bytes(), host)
            }
            (_, Some(octets)) => {
                has_same_kind |= address.is_some();
                address.as_deref() == Some(octets)
            }
            _ => false,
        };
        if matches {
            return true;
        }
    }
    let mut common_names = certificate.subject_name().entries_by_nid(Nid::COMMONNAME);
    !has_same_kind
        && (common_names.next()).is_some_and(|it| name_matches(it.data().as_slice(), host))
}

/// A leading `*` stands for exactly one label.
fn name_matches(pattern: &[u8], host: &str) -> bool {
    match (pattern.strip_prefix(b"*."), host.split_once('.')) {
        (Some(domain), Some((label, rest))) => {
            !label.is_empty() && !domain.is_empty() && domain.eq_ignore_ascii_case(rest.as_bytes())
        }
        _ => pattern.eq_ignore_ascii_case(host.as_bytes()),
    }
}
