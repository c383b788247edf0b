//! How `waltee slot` reaches a running source: a Unix socket in the source's directory, which
//! only the owner can enter. A connection carries one JSON value each way.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::operator::{self, OPERATOR, Position, Reading};
use super::{Failure, Shared, blocking, slots};
use crate::store::{Condition, Listed, Slots, SourceDir, disk};
use crate::wire::SqlState;

const SOCKET: &str = "control.sock";
const REQUEST_LIMIT: u64 = 4096;
const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    ListSlots,
    DropSlot(String),
    ResumeSlot(String),
    CreateSlot(String, Option<Reading>, Position),
    MoveSlot(String, Position),
}

/// The slots as they stand after the request, or why it was refused.
type Reply = Result<Vec<Listed>, String>;

/// Answers requests for ever. The port goes on without the socket if it cannot be made.
pub(super) async fn serve(shared: &Shared) {
    loop {
        match Listener::bind(&shared.dir) {
            Ok(listener) => listener.serve(shared).await,
            Err(error) => warn!("{error:#}; waltee slot cannot reach this source (retrying)"),
        }
        sleep(TIMEOUT).await;
    }
}

struct Listener {
    socket: UnixListener,
    path: PathBuf,
}

impl Listener {
    /// The data directory is locked, so a socket that is there already is left from a crash.
    fn bind(dir: &SourceDir) -> Result<Self> {
        let path = dir.path().join(SOCKET);
        disk::remove(&path)?;
        let socket = with_address(dir.path(), |address| UnixListener::bind(address))
            .and_then(|socket| {
                fs::set_permissions(&path, Permissions::from_mode(0o600)).map(|()| socket)
            })
            .with_context(|| format!("cannot listen on {}", path.display()))?;
        Ok(Self { socket, path })
    }

    async fn serve(&self, shared: &Shared) {
        loop {
            let answered = async {
                let (socket, _) = self.socket.accept().await?;
                timeout(TIMEOUT, answer(socket, shared)).await?
            };
            if let Err(cause) = answered.await {
                warn!("a request on {} failed: {cause}", self.path.display());
                sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

impl Request {
    /// Asks the waltee that runs the source. Gives `None` if none listens.
    pub async fn send(&self, dir: &SourceDir) -> Result<Option<Vec<Listed>>> {
        let path = dir.path().join(SOCKET);
        let reaching = || format!("cannot reach waltee through {}", path.display());
        let absent = [io::ErrorKind::NotFound, io::ErrorKind::ConnectionRefused];
        let socket =
            match with_address(dir.path(), |it| std::os::unix::net::UnixStream::connect(it)) {
                Err(cause) if absent.contains(&cause.kind()) => return Ok(None),
                connected => connected.with_context(reaching)?,
            };
        let exchange = async {
            socket.set_nonblocking(true)?;
            let mut socket = UnixStream::from_std(socket)?;
            socket.write_all(&serde_json::to_vec(self)?).await?;
            socket.shutdown().await?;
            let mut reply = Vec::new();
            socket.read_to_end(&mut reply).await?;
            io::Result::<Reply>::Ok(serde_json::from_slice(&reply)?)
        };
        let reply = timeout(TIMEOUT, exchange).await.with_context(reaching)?;
        reply
            .with_context(reaching)?
            .map(Some)
            .map_err(|refusal| anyhow!(refusal))
    }

    /// `running` is the source, unless it is stopped.
    pub async fn execute(&self, slots: &Slots, running: Option<&Shared>) -> Result<Vec<Listed>> {
        let running = running.context("waltee must be running to place a slot; start it");
        match self {
            Self::ListSlots => {}
            Self::CreateSlot(name, reading, at) => {
                operator::create(running?, &name.parse()?, reading.as_ref(), *at).await?;
            }
            Self::MoveSlot(name, to) => {
                let lease = slots::acquire(slots, &name.parse()?, OPERATOR).await?;
                operator::place(running?, lease, *to).await?;
            }
            Self::DropSlot(name) | Self::ResumeSlot(name) => self.change(slots, name).await?,
        }
        Ok(slots.list())
    }

    async fn change(&self, slots: &Slots, name: &str) -> Result<(), Failure> {
        let lease = slots::acquire(slots, &name.parse()?, OPERATOR).await?;
        if let Self::DropSlot(_) = self {
            blocking(move || lease.remove()).await?;
            info!("an operator dropped slot {name}");
            return Ok(());
        }
        let slot = lease.slot();
        let Condition::SawOrphans { fork } = slot.condition else {
            slot.check(lease.name())?;
            let message = format!(
                "replication slot \"{name}\" is not stopped, so there is nothing to resume"
            );
            return Err(Failure::error(SqlState::NOT_IN_PREREQUISITE_STATE, message));
        };
        lease.update(|slot| {
            if slot.condition != Condition::Lost {
                slot.condition = Condition::Sound;
            }
        });
        blocking(move || lease.save()).await?;
        info!("an operator resumed slot {name}, which had stopped at the fork at {fork}");
        Ok(())
    }
}

async fn answer(mut socket: UnixStream, shared: &Shared) -> io::Result<()> {
    let mut request = Vec::new();
    (&mut socket)
        .take(REQUEST_LIMIT)
        .read_to_end(&mut request)
        .await?;
    let reply: Reply = match serde_json::from_slice::<Request>(&request) {
        Ok(request) => request
            .execute(&shared.slots, Some(shared))
            .await
            .map_err(|error| error.to_string()),
        Err(_) => Err("the running waltee does not know this request; use the same version".into()),
    };
    socket.write_all(&serde_json::to_vec(&reply)?).await
}

/// A socket's address holds about 100 bytes. A longer path goes through its open directory.
fn with_address<T>(dir: &Path, open: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    let path = dir.join(SOCKET);
    if path.as_os_str().len() < 100 {
        return open(&path);
    }
    let dir = File::open(dir)?;
    open(format!("/proc/self/fd/{}/{SOCKET}", dir.as_raw_fd()).as_ref())
}
