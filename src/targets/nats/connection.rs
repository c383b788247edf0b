//! As much of the NATS client protocol as a publisher needs: requests with headers, and replies.
//!
//! It never reconnects or resends. What was sent before a failure is for the caller to find out.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::{Buf, Bytes, BytesMut};
use serde::Deserialize;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName};
use tokio_rustls::rustls::{ClientConfig, RootCertStore};

use crate::targets::config::{NatsLogin, NatsServer};
use crate::wire::Socket;

/// How long the server may be silent while something is expected of it.
const TIMEOUT: Duration = Duration::from_secs(20);
const LONGEST_LINE: usize = 64 << 10;
/// The protocol's largest payload, in the base64 of an answer that quotes it.
const LONGEST_REPLY: usize = 96 << 20;
/// The capacity that the output buffer keeps after larger requests.
const OUTPUT_CAPACITY: usize = 4 << 20;

pub struct NatsConnection {
    socket: Box<dyn Socket>,
    input: BytesMut,
    output: Vec<u8>,
    /// How much of `output` has been written.
    written: usize,
    inbox: String,
    /// The limit on this connection, which an account may lower. It is -1 if there is none.
    pub max_payload: i64,
}

/// An `-ERR` from the server. After one for a missing permission, the connection is still of use.
#[derive(Debug, thiserror::Error)]
#[error("it says {0:.300}")]
pub struct ServerError(String);

#[derive(Debug, PartialEq, Eq)]
pub enum NatsReply {
    Body(Bytes),
    /// Nothing listens on the request's subject.
    NoResponders,
}

#[derive(Debug, PartialEq, Eq)]
enum Frame {
    Info(Bytes),
    Ping,
    Pong,
    Reply(NatsReply),
}

#[derive(Deserialize)]
struct Info {
    max_payload: i64,
    #[serde(default)]
    headers: bool,
    #[serde(default)]
    tls_required: bool,
    #[serde(default)]
    tls_available: bool,
}

impl Info {
    fn parse(json: &[u8]) -> Result<Self> {
        serde_json::from_slice(json).map_err(|_| not_nats())
    }
}

impl NatsConnection {
    pub async fn open(server: &NatsServer, roots: Option<&Path>) -> Result<Self> {
        in_time(Self::log_in(server, roots)).await?
    }

    async fn log_in(server: &NatsServer, roots: Option<&Path>) -> Result<Self> {
        let socket = TcpStream::connect((&*server.host, server.port)).await?;
        socket.set_nodelay(true)?;
        let random = getrandom::u64().map_err(|error| anyhow!("no random numbers: {error}"))?;
        let mut this = Self {
            socket: Box::new(socket),
            input: BytesMut::new(),
            output: Vec::new(),
            written: 0,
            inbox: format!("_INBOX.{random:016x}"),
            max_payload: 0,
        };
        let Frame::Info(info) = this.next_frame(false).await? else {
            return Err(not_nats());
        };
        let info = Info::parse(&info)?;
        ensure!(
            info.headers,
            "it is too old for message ids; use nats-server 2.9 or later"
        );
        ensure!(
            server.tls || !info.tls_required,
            "it requires TLS; start the url with tls://"
        );
        if server.tls {
            ensure!(
                info.tls_required || info.tls_available,
                "it does not offer TLS"
            );
            // Nothing that came before the handshake may pass for a part of the session.
            this.input.clear();
            this.socket = encrypt(this.socket, &server.host, roots).await?;
        }

        // With `protocol`, the server sends another INFO if the account has a limit of its own.
        let mut greeting = json!({
            "name": "waltee", "lang": "rust", "version": env!("CARGO_PKG_VERSION"),
            "protocol": 1,
            "verbose": false, "headers": true, "no_responders": true, "tls_required": server.tls,
        });
        match &server.login {
            NatsLogin::None => {}
            NatsLogin::Token(token) => greeting["auth_token"] = json!(token),
            NatsLogin::Password { user, password } => {
                (greeting["user"], greeting["pass"]) = (json!(user), json!(password));
            }
        }
        this.output = format!("CONNECT {greeting}\r\nSUB {} 1\r\nPING\r\n", this.inbox).into();
        while this.next_frame(false).await? != Frame::Pong {}
        Ok(this)
    }

    /// Returns the bytes that `headers` take of the payload limit.
    pub fn size_of(headers: &str) -> usize {
        "NATS/1.0\r\n\r\n".len() + headers.len()
    }

    /// Queues a request. Each of `headers` ends with CRLF.
    pub fn request(&mut self, subject: &str, headers: &str, body: &[u8]) {
        let size = Self::size_of(headers);
        let (inbox, total) = (&self.inbox, size + body.len());
        let head = format!("HPUB {subject} {inbox} {size} {total}\r\nNATS/1.0\r\n{headers}\r\n");
        for part in [head.as_bytes(), body, b"\r\n"] {
            self.output.extend_from_slice(part);
        }
    }

    /// Sends what is queued, and waits for one reply.
    pub async fn reply(&mut self) -> Result<NatsReply> {
        loop {
            if let Frame::Reply(reply) = self.next_frame(true).await? {
                return Ok(reply);
            }
        }
    }

    /// Keeps the connection alive while no reply is due, until it fails. Cancel-safe.
    pub async fn idle(&mut self) -> anyhow::Error {
        loop {
            match self.next_frame(false).await {
                Ok(Frame::Reply(_)) => {
                    return anyhow!("two listeners answered one message; only the stream may");
                }
                Ok(_) => {}
                Err(error) => return error,
            }
        }
    }

    /// Writes all that is queued, then reads one frame. Replies are small, so the server can hold
    /// those of a batch until it is written. Cancel-safe.
    async fn next_frame(&mut self, expects_reply: bool) -> Result<Frame> {
        while let Some(rest @ [_, ..]) = self.output.get(self.written..) {
            self.written += in_time(self.socket.write(rest)).await??;
        }
        if self.written > 0 {
            in_time(self.socket.flush()).await??;
            self.output.clear();
            self.output.shrink_to(OUTPUT_CAPACITY);
            self.written = 0;
        }
        loop {
            if let Some(frame) = split(&mut self.input)? {
                match &frame {
                    Frame::Ping => self.output.extend_from_slice(b"PONG\r\n"),
                    Frame::Info(info) => self.max_payload = Info::parse(info)?.max_payload,
                    _ => {}
                }
                return Ok(frame);
            }
            self.input.reserve(16 << 10);
            let read = self.socket.read_buf(&mut self.input);
            let read = match expects_reply {
                true => in_time(read).await??,
                false => read.await?,
            };
            ensure!(read > 0, "it closed the connection");
        }
    }
}

/// Takes a frame off `input`, if it holds a whole one.
fn split(input: &mut BytesMut) -> Result<Option<Frame>> {
    let Some(end) = memchr::memchr(b'\n', input) else {
        ensure!(input.len() <= LONGEST_LINE, not_nats());
        return Ok(None);
    };
    let line = str::from_utf8(input[..end].trim_ascii_end()).map_err(|_| not_nats())?;
    let (verb, rest) = line.split_once(' ').unwrap_or((line, ""));
    let frame = match verb {
        "PING" => Frame::Ping,
        "PONG" => Frame::Pong,
        "INFO" => Frame::Info(Bytes::copy_from_slice(rest.as_bytes())),
        "-ERR" => {
            let error = ServerError(rest.to_owned());
            input.advance(end + 1);
            bail!(error)
        }
        "MSG" | "HMSG" => {
            let mut sizes = rest.rsplit(' ').map(|it| it.parse::<usize>().ok());
            let total = sizes.next().flatten().filter(|&it| it <= LONGEST_REPLY);
            let headers = match verb {
                "MSG" => Some(0),
                _ => sizes.next().flatten(),
            };
            let (headers, total) =
                (headers.zip(total).filter(|(a, b)| a <= b)).ok_or_else(not_nats)?;
            let length = end + 1 + total + 2;
            if input.len() < length {
                return Ok(None);
            }
            let message = input.split_to(length).freeze().slice(end + 1..);
            let reply = match message.starts_with(b"NATS/1.0 503") {
                true => NatsReply::NoResponders,
                false => NatsReply::Body(message.slice(headers..total)),
            };
            return Ok(Some(Frame::Reply(reply)));
        }
        _ => return Err(not_nats()),
    };
    input.advance(end + 1);
    Ok(Some(frame))
}

async fn encrypt(
    socket: Box<dyn Socket>,
    host: &str,
    roots: Option<&Path>,
) -> Result<Box<dyn Socket>> {
    let certificates = match roots {
        Some(path) => (CertificateDer::pem_file_iter(path).and_then(Iterator::collect))
            .with_context(|| format!("cannot read certificates from {}", path.display()))?,
        None => rustls_native_certs::load_native_certs().certs,
    };
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates);
    #[allow(deprecated, reason = "it lacks only post-quantum key exchange")]
    let provider = Arc::new(tokio_rustls::rustls::crypto::ring::default_provider());
    let config = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    let name = ServerName::try_from(host.to_owned()).context("TLS cannot use this host name")?;
    let handshake = TlsConnector::from(Arc::new(config)).connect(name, socket);
    let advice = "check tls_root_cert and the server's certificate";
    let socket = (handshake.await).map_err(|error| anyhow!("TLS failed: {error}; {advice}"))?;
    Ok(Box::new(socket))
}

async fn in_time<T>(future: impl Future<Output = T>) -> Result<T> {
    let late = |_| anyhow!("it did not answer within {} s", TIMEOUT.as_secs());
    timeout(TIMEOUT, future).await.map_err(late)
}

fn not_nats() -> anyhow::Error {
    anyhow!("it does not speak the NATS protocol; check the url")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_are_the_same_however_the_bytes_arrive() {
        let bytes = b"PING\r\nMSG _INBOX.1 1 4\r\na\r\nb\r\nHMSG _INBOX.1 1 16 16\r\nNATS/1.0 503\r\n\r\n\r\n";
        for piece in 1..=bytes.len() {
            let (mut input, mut frames) = (BytesMut::new(), Vec::new());
            for chunk in bytes.chunks(piece) {
                input.extend_from_slice(chunk);
                frames.extend(std::iter::from_fn(|| split(&mut input).unwrap()));
            }
            let body = Frame::Reply(NatsReply::Body("a\r\nb".into()));
            assert_eq!(
                frames,
                [Frame::Ping, body, Frame::Reply(NatsReply::NoResponders)]
            );
        }
    }

    #[test]
    fn what_is_not_a_frame_is_refused() {
        let endless = "x".repeat(LONGEST_LINE + 1);
        for text in [
            "HTTP/1.1 400\r\n",
            "MSG a 1 99999999999\r\n",
            "HMSG a 1 9 3\r\n",
            "MSG\r\n",
            &endless,
        ] {
            assert!(split(&mut BytesMut::from(text)).is_err(), "{text:.30}");
        }
    }
}
