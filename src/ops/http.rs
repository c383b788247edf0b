//! The `http` port. It changes nothing, and a connection carries one request.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, anyhow};
use bytes::Bytes;
use http_body_util::Full;
use hyper::header::{self, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{sleep, timeout};
use tracing::{debug, info, warn};

use super::report::{Health, Report};
use super::watcher::Watcher;
use super::{metrics, page};

/// A connection beyond these displaces the oldest, so slow clients cannot keep a prompt one out.
const MAX_CONNECTIONS: usize = 64;
const LARGEST_REQUEST: usize = 16 << 10;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(30);

const TEXT: &str = "text/plain; charset=utf-8";
const HTML: &str = "text/html; charset=utf-8";
const METRICS: &str = "text/plain; version=0.0.4; charset=utf-8";
const POLICY: &str =
    "default-src 'none'; style-src 'unsafe-inline'; img-src data:; base-uri 'none'";

type Response = hyper::Response<Full<Bytes>>;

/// A bound port. Clients that come before it is served wait.
pub struct HttpPort {
    listener: TcpListener,
    pub(super) address: SocketAddr,
}

impl HttpPort {
    /// Binds the port. It must be called inside a runtime.
    pub fn bind(address: SocketAddr) -> Result<Self> {
        let bind = || {
            let listener = std::net::TcpListener::bind(address)?;
            listener.set_nonblocking(true)?;
            TcpListener::from_std(listener)
        };
        let listener = bind().map_err(|cause| {
            anyhow!("http: cannot listen on {address}: {cause}; free that port, or choose another")
        })?;
        Ok(Self { listener, address })
    }

    pub(super) async fn serve(self, watcher: Watcher) {
        let address = self.listener.local_addr().unwrap_or(self.address);
        info!("the status page is at http://{address}/");
        let (mut connections, mut by_age) = (JoinSet::new(), VecDeque::<AbortHandle>::new());
        loop {
            match self.listener.accept().await {
                Ok((socket, _)) => {
                    by_age.push_back(connections.spawn(serve_connection(socket, watcher.clone())))
                }
                Err(cause) => {
                    warn!("http: cannot accept a connection: {cause}");
                    sleep(Duration::from_secs(1)).await;
                }
            }
            while connections.try_join_next().is_some() {}
            by_age.retain(|task| !task.is_finished());
            let excess = by_age.len().saturating_sub(MAX_CONNECTIONS);
            by_age.drain(..excess).for_each(|oldest| oldest.abort());
        }
    }
}

async fn serve_connection(socket: TcpStream, watcher: Watcher) {
    let service = service_fn(|request: hyper::Request<_>| {
        let (method, path) = (request.method().clone(), request.uri().path().to_owned());
        answer(method, path, &watcher)
    });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new())
        .keep_alive(false)
        .half_close(true);
    http.header_read_timeout(REQUEST_TIMEOUT)
        .max_buf_size(LARGEST_REQUEST);
    let connection = http.serve_connection(TokioIo::new(socket), service);
    if let Ok(Err(cause)) = timeout(CONNECTION_TIMEOUT, connection).await {
        debug!("http: {cause}");
    }
}

async fn answer(method: Method, path: String, watcher: &Watcher) -> Result<Response, Infallible> {
    if ![Method::GET, Method::HEAD].contains(&method) {
        let mut refusal = respond(StatusCode::METHOD_NOT_ALLOWED, TEXT, "read only\n");
        (refusal.headers_mut()).insert(header::ALLOW, HeaderValue::from_static("GET, HEAD"));
        return Ok(refusal);
    }
    let source = path.strip_prefix("/sources/").map(str::to_owned);
    if source.is_none() && !["/", "/metrics", "/healthz"].contains(&&*path) {
        return Ok(not_found());
    }
    let page = |html| respond(StatusCode::OK, HTML, html);
    let show = move |report: Report, watcher: &Watcher| match (&*path, source) {
        (_, Some(name)) => match report.sources.iter().find(|it| it.name == name) {
            Some(source) => page(page::source(source, &watcher.charts())),
            None => not_found(),
        },
        ("/metrics", _) => respond(StatusCode::OK, METRICS, metrics::render(&report)),
        ("/healthz", _) => health(&report),
        _ => page(page::fleet(&report, &watcher.charts())),
    };
    let failed = |_| respond(StatusCode::INTERNAL_SERVER_ERROR, TEXT, "see the log\n");
    Ok(watcher.report(show).await.unwrap_or_else(failed))
}

fn health(report: &Report) -> Response {
    let errors = (report.all_faults().into_iter()).filter(|(_, it)| it.severity == Health::Error);
    let lines = errors.map(|(source, it)| format!("{}: {}\n", source.unwrap_or("waltee"), it.kind));
    match lines.collect::<String>() {
        lines if lines.is_empty() => respond(StatusCode::OK, TEXT, "ok\n"),
        lines => respond(StatusCode::SERVICE_UNAVAILABLE, TEXT, lines),
    }
}

fn not_found() -> Response {
    let text = "not found; try /, /metrics or /healthz\n";
    respond(StatusCode::NOT_FOUND, TEXT, text)
}

fn respond(status: StatusCode, kind: &'static str, body: impl Into<Bytes>) -> Response {
    let mut response = Response::new(Full::new(body.into()));
    *response.status_mut() = status;
    for (name, value) in [
        (header::CONTENT_TYPE, kind),
        (header::CACHE_CONTROL, "no-store"),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ] {
        (response.headers_mut()).insert(name, HeaderValue::from_static(value));
    }
    response
}
