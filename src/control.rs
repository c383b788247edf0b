//! The control socket, through which `waltee status` and other commands reach a running waltee.
//!
//! It is a Unix socket in the data directory, which only the owner can enter. A connection carries
//! one JSON value each way: a [`ControlRequest`], and a [`Reply`]. Before the reply to a request
//! to verify comes a line for each finding.

use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, BufReader, Write};
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use futures_util::stream::{FuturesUnordered, StreamExt};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, to_value};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{sleep, timeout};
use tracing::{Instrument, error_span, warn};

use crate::config::Fingerprints;
use crate::serve::SlotRequest;
use crate::source::{AdoptRequest, Overview, Phase, Reloading};
use crate::store::{SlotName, disk};
use crate::targets::control::Order;
use crate::targets::verify::{self, Finding, VerifyRequest};

/// A source's name has no dot, so it cannot collide with this.
const SOCKET: &str = "waltee.sock";
const REQUEST_LIMIT: u64 = 4096;
/// How many requests are answered at once. A slow one must not hold up `waltee status`.
const MAX_PENDING: usize = 32;
const TIMEOUT: Duration = Duration::from_secs(30);
/// While there is no finding, an empty line tells each end this often that the other is there.
const HEARTBEAT: Duration = Duration::from_secs(1);
const QUEUED_FINDINGS: usize = 256;

#[derive(Serialize, Deserialize)]
pub enum ControlRequest {
    /// Returns the status report.
    Status,
    /// Acts on the slots of the named source, and returns them.
    Slots(String, SlotRequest),
    /// Returns the targets of the named source, after giving one of them an order if there is one.
    Targets(String, Option<(String, Order)>),
    /// Compares the named source with a target, for as long as the connection lasts.
    Verify(String, VerifyRequest),
    /// Returns the configuration that is in force, as a [`RunningConfig`].
    Config,
    /// Reads the configuration file again, and returns when its changes are in force.
    Reload,
    /// Takes the named source across an upgrade or back, and returns the report.
    Adopt(String, AdoptRequest),
}

/// What `waltee check` has to know of the configuration that is in force.
#[derive(Serialize, Deserialize)]
pub struct RunningConfig {
    pub fingerprints: Fingerprints,
    pub sources: Vec<RunningSource>,
}

/// A source that has not failed, and so has its port and its slot on the primary.
#[derive(Serialize, Deserialize)]
pub struct RunningSource {
    pub name: String,
    pub listen: SocketAddr,
    pub slot: SlotName,
}

/// A request that only the owner of the sources can carry out, with the way back for its answer.
pub enum ProcessOrder {
    Reload(oneshot::Sender<Result<Reloading>>),
    Adopt(String, AdoptRequest, oneshot::Sender<Result<String>>),
}

/// What a running waltee answers requests from.
#[derive(Clone)]
pub struct Process {
    pub overview: watch::Receiver<Overview>,
    pub orders: mpsc::Sender<ProcessOrder>,
}

impl Process {
    async fn order<T>(
        &self,
        order: impl FnOnce(oneshot::Sender<Result<T>>) -> ProcessOrder,
    ) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        self.orders.send(order(reply)).await.ok();
        answer.await.context("waltee is stopping")?
    }
}

/// The answer, which is `None` if the source is not running, or why the request was refused.
type Reply<T> = Result<Option<T>, String>;

impl ControlRequest {
    /// Asks the waltee in `data_dir`. Returns `None` if it or the source is not running.
    pub fn send<T: DeserializeOwned>(&self, data_dir: &Path) -> Result<Option<T>> {
        self.send_with(data_dir, |_| Ok(()))
    }

    /// Like [`Self::send`], and calls `each` with the findings.
    pub fn send_with<T: DeserializeOwned>(
        &self,
        data_dir: &Path,
        mut each: impl FnMut(Finding) -> io::Result<()>,
    ) -> Result<Option<T>> {
        let mut exchange = || {
            let absent = [io::ErrorKind::NotFound, io::ErrorKind::ConnectionRefused];
            let mut socket = match with_address(data_dir, std::os::unix::net::UnixStream::connect) {
                Err(cause) if absent.contains(&cause.kind()) => return Ok(Ok(None)),
                connected => connected?,
            };
            socket.set_read_timeout(Some(TIMEOUT))?;
            socket.write_all(&serde_json::to_vec(self)?)?;
            socket.shutdown(std::net::Shutdown::Write)?;
            let (mut lines, mut line) = (BufReader::new(socket), Vec::new());
            loop {
                line.clear();
                match lines.read_until(b'\n', &mut line).map(|_| &line[..]) {
                    Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {
                        return Err(io::Error::other("deadline has elapsed"));
                    }
                    Ok(b"\n") => {}
                    Ok(finding @ [.., b'\n']) => each(serde_json::from_slice(finding)?)?,
                    reply => return Ok(serde_json::from_slice::<Reply<T>>(reply?)?),
                }
            }
        };
        let path = data_dir.join(SOCKET);
        let reply = exchange()
            .with_context(|| format!("cannot reach waltee through {}", path.display()))?;
        reply.map_err(|refusal| anyhow!(refusal))
    }

    fn may_take_long(&self) -> bool {
        matches!(self, Self::Verify(..) | Self::Reload | Self::Adopt(..))
    }

    async fn answer<T: Serialize>(
        self,
        process: &Process,
        status: impl Future<Output = Result<T>>,
        findings: mpsc::Sender<Finding>,
    ) -> Result<Option<Value>> {
        let overview = process.overview.borrow().clone();
        let running = |name: &str| {
            let source = overview.sources.iter().find(|it| it.config.name == name)?;
            let Phase::Running(handles) = source.phase() else {
                return None;
            };
            Some((handles.shared.clone(), handles.targets.clone()))
        };
        let answer = match self {
            Self::Status => Some(to_value(status.await?)),
            Self::Config => {
                let sources = (overview.sources.iter())
                    .filter(|it| !matches!(it.phase(), Phase::Failed(_) | Phase::Replaced));
                let sources = sources.map(|it| RunningSource {
                    name: it.config.name.clone(),
                    listen: it.config.access.listen,
                    slot: it.config.slot.clone(),
                });
                Some(to_value(RunningConfig {
                    fingerprints: overview.fingerprints.clone(),
                    sources: sources.collect(),
                }))
            }
            Self::Reload => {
                let reloading = process.order(ProcessOrder::Reload).await?;
                Some(to_value(reloading.finish().await))
            }
            Self::Adopt(source, request) => {
                let state = overview.sources.iter().find(|it| it.config.name == source);
                let state = state.context("the running waltee has no such source")?;
                let adopt = |reply| ProcessOrder::Adopt(source.clone(), request.clone(), reply);
                Some(to_value(
                    match request.survey(&state.config, &state.dir).await? {
                        Some(done) => done,
                        None => process.order(adopt).await?,
                    },
                ))
            }
            Self::Slots(source, request) => {
                let mut configs = overview.sources.iter().map(|it| &it.config);
                let first = configs
                    .find(|it| it.name == source)
                    .and_then(|it| it.spare_of.as_ref());
                if let (Some(first), false) = (first, matches!(request, SlotRequest::List)) {
                    bail!(
                        "source {source} is a spare, and has the slots of {first}; run this there"
                    );
                }
                let Some((shared, _)) = running(&source) else {
                    return Ok(None);
                };
                let slots = request.run(&shared.slots, Some(&shared));
                let slots = slots.instrument(error_span!("source", id = %source));
                let slots = shared.stop.run_until_cancelled(slots).await;
                slots.transpose()?.map(to_value)
            }
            Self::Targets(source, order) => {
                let Some((shared, targets)) = running(&source) else {
                    return Ok(None);
                };
                if let Some((target, order)) = order {
                    match shared
                        .stop
                        .run_until_cancelled(targets.order(&target, order))
                        .await
                    {
                        Some(outcome) => outcome.map_err(anyhow::Error::msg)?,
                        None => return Ok(None),
                    }
                }
                Some(to_value(targets.list()))
            }
            Self::Verify(source, request) => {
                let Some((shared, targets)) = running(&source) else {
                    return Ok(None);
                };
                let pair = targets
                    .pair(&request.target)
                    .context("no such target reads this source")?;
                let parent = error_span!("source", id = %source);
                let span = error_span!(parent: &parent, "target", id = %request.target);
                let verified = verify::run(&pair, &request, findings).instrument(span);
                shared
                    .stop
                    .run_until_cancelled(verified)
                    .await
                    .transpose()?
                    .map(|()| to_value(true))
            }
        };
        Ok(answer.transpose()?)
    }
}

/// Answers requests for ever. `status` gathers the status report.
pub async fn serve<T: Serialize, F: Future<Output = Result<T>>>(
    process: Process,
    status: impl Fn() -> F,
) {
    let data_dir = process.overview.borrow().data_dir.clone();
    let listener = loop {
        match Listener::bind(&data_dir) {
            Ok(listener) => break listener,
            Err(error) => warn!("{error:#}; commands cannot reach this waltee (retrying)"),
        }
        sleep(TIMEOUT).await;
    };
    let mut pending = FuturesUnordered::new();
    loop {
        let outcome = tokio::select! {
            accepted = listener.socket.accept(), if pending.len() < MAX_PENDING => {
                accepted.map(|(it, _)| pending.push(reply(it, &process, status())))
            }
            Some(replied) = pending.next() => replied,
        };
        if let Err(cause) = outcome {
            warn!("a request on {} failed: {cause}", listener.path.display());
            sleep(Duration::from_millis(100)).await;
        }
    }
}

async fn reply<T: Serialize>(
    mut socket: UnixStream,
    process: &Process,
    status: impl Future<Output = Result<T>>,
) -> io::Result<()> {
    let (mut request, mut limited) = (Vec::new(), (&mut socket).take(REQUEST_LIMIT));
    timeout(TIMEOUT, limited.read_to_end(&mut request)).await??;
    let (sender, findings) = mpsc::channel(QUEUED_FINDINGS);
    let reply: Reply<Value> = match serde_json::from_slice::<ControlRequest>(&request) {
        Ok(request) if request.may_take_long() => {
            let answer = async { Ok(request.answer(process, status, sender).await) };
            tokio::try_join!(answer, write_findings(findings, &mut socket))?
                .0
                .map_err(|it| format!("{it:#}"))
        }
        Ok(request) => (timeout(TIMEOUT, request.answer(process, status, sender)).await?)
            .map_err(|it| it.to_string()),
        Err(_) => Err("the running waltee does not know this request; use the same version".into()),
    };
    timeout(TIMEOUT, socket.write_all(&serde_json::to_vec(&reply)?)).await?
}

async fn write_findings(
    mut findings: mpsc::Receiver<Finding>,
    socket: &mut UnixStream,
) -> io::Result<()> {
    loop {
        let mut line = match timeout(HEARTBEAT, findings.recv()).await {
            Ok(None) => return Ok(()),
            Ok(Some(finding)) => serde_json::to_vec(&finding)?,
            Err(_) => Vec::new(),
        };
        line.push(b'\n');
        socket.write_all(&line).await?;
    }
}

/// Removes the socket's file when it is dropped.
struct Listener {
    socket: UnixListener,
    path: PathBuf,
}

impl Listener {
    /// The data directory is locked, so a socket that is there already is left from a crash.
    fn bind(data_dir: &Path) -> Result<Self> {
        let path = data_dir.join(SOCKET);
        disk::remove(&path)?;
        let failed = || format!("cannot listen on {}", path.display());
        let socket = with_address(data_dir, UnixListener::bind).with_context(failed)?;
        fs::set_permissions(&path, Permissions::from_mode(0o600)).with_context(failed)?;
        Ok(Self { socket, path })
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// A socket's address holds about 100 bytes. A longer path goes through its open directory.
fn with_address<T>(dir: &Path, open: impl FnOnce(PathBuf) -> io::Result<T>) -> io::Result<T> {
    let path = dir.join(SOCKET);
    if path.as_os_str().len() < 100 {
        return open(path);
    }
    let dir = File::open(dir)?;
    open(format!("/proc/self/fd/{}/{SOCKET}", dir.as_raw_fd()).into())
}
