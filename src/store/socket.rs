//! How a command reaches the running waltee: a Unix socket in the data directory, which only the
//! owner can enter. A connection carries one JSON value each way.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::disk;

const REQUEST_LIMIT: u64 = 4096;
const TIMEOUT: Duration = Duration::from_secs(30);

pub struct Socket<'a> {
    dir: &'a Path,
    name: &'static str,
}

/// Removes the socket's file when it is dropped.
struct Listener(UnixListener, PathBuf);

impl<'a> Socket<'a> {
    pub fn new(dir: &'a Path, name: &'static str) -> Self {
        Self { dir, name }
    }

    /// Answers requests for ever, one at a time. `answer` gives the reply, or why it refuses.
    pub async fn serve<Q, A, F>(&self, answer: impl Fn(Q) -> F)
    where
        Q: DeserializeOwned,
        A: Serialize,
        F: Future<Output = Result<A, String>>,
    {
        let listener = loop {
            match self.bind() {
                Ok(listener) => break listener,
                Err(error) => warn!("{error:#}; commands cannot reach this waltee (retrying)"),
            }
            sleep(TIMEOUT).await;
        };
        loop {
            let answered = async {
                let (socket, _) = listener.0.accept().await?;
                timeout(TIMEOUT, exchange(socket, &answer)).await?
            };
            if let Err(cause) = answered.await {
                warn!("a request on {} failed: {cause}", listener.1.display());
                sleep(Duration::from_millis(100)).await;
            }
        }
    }

    /// Gives `None` if no waltee listens.
    pub async fn ask<A: DeserializeOwned>(&self, request: &impl Serialize) -> Result<Option<A>> {
        let path = self.dir.join(self.name);
        let reaching = || format!("cannot reach waltee through {}", path.display());
        let absent = [io::ErrorKind::NotFound, io::ErrorKind::ConnectionRefused];
        let socket = match self.with_address(|it| std::os::unix::net::UnixStream::connect(it)) {
            Err(cause) if absent.contains(&cause.kind()) => return Ok(None),
            connected => connected.with_context(reaching)?,
        };
        let exchange = async {
            socket.set_nonblocking(true)?;
            let mut socket = UnixStream::from_std(socket)?;
            socket.write_all(&serde_json::to_vec(request)?).await?;
            socket.shutdown().await?;
            let mut reply = Vec::new();
            socket.read_to_end(&mut reply).await?;
            io::Result::<Result<A, String>>::Ok(serde_json::from_slice(&reply)?)
        };
        let reply = timeout(TIMEOUT, exchange).await.with_context(reaching)?;
        (reply.with_context(reaching)?.map(Some)).map_err(|refusal| anyhow!(refusal))
    }

    /// The data directory is locked, so a socket that is there already is left from a crash.
    fn bind(&self) -> Result<Listener> {
        let path = self.dir.join(self.name);
        disk::remove(&path)?;
        let socket = (self.with_address(|address| UnixListener::bind(address)))
            .and_then(|socket| {
                fs::set_permissions(&path, Permissions::from_mode(0o600)).map(|()| socket)
            })
            .with_context(|| format!("cannot listen on {}", path.display()))?;
        Ok(Listener(socket, path))
    }

    /// A socket's address holds about 100 bytes. A longer path goes through its open directory.
    fn with_address<T>(&self, open: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
        let path = self.dir.join(self.name);
        if path.as_os_str().len() < 100 {
            return open(&path);
        }
        let dir = File::open(self.dir)?;
        open(format!("/proc/self/fd/{}/{}", dir.as_raw_fd(), self.name).as_ref())
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.1);
    }
}

async fn exchange<Q, A, F>(mut socket: UnixStream, answer: impl Fn(Q) -> F) -> io::Result<()>
where
    Q: DeserializeOwned,
    A: Serialize,
    F: Future<Output = Result<A, String>>,
{
    let mut request = Vec::new();
    let mut limited = (&mut socket).take(REQUEST_LIMIT);
    limited.read_to_end(&mut request).await?;
    let reply = match serde_json::from_slice(&request) {
        Ok(request) => answer(request).await,
        Err(_) => Err("the running waltee does not know this request; use the same version".into()),
    };
    let reply = serde_json::to_vec(&reply)?;
    socket.write_all(&reply).await
}
