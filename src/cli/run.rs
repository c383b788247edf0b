//! `waltee run`: relay, decode and serve until told to stop.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, oneshot};
use tokio::task::block_in_place;
use tokio_util::sync::CancellationToken;

use super::process::{STOP_SIGNALS, allow_many_files, block_on, cancel_on};
use crate::config::Config;
use crate::control::ProcessOrder;
use crate::ops::{HttpPort, Monitor};
use crate::source::{Reloading, Supervisor};

/// How long stopping may take, so that a disk that hangs does not keep the process alive.
const STOP_TIMEOUT: Duration = Duration::from_secs(30);

/// Receive WAL from primaries, relay it to standbys and serve it decoded
#[derive(clap::Args)]
#[command(
    arg_required_else_help = true,
    override_usage = "waltee run --config FILE\n       \
        waltee run --primary CONNINFO [--standby CONNINFO] --listen ADDR --data-dir DIR [--trust-loopback]"
)]
pub struct Arguments {
    #[command(flatten)]
    settings: Settings,
}

#[derive(clap::Args)]
pub struct Settings {
    /// A TOML file with any number of sources and all their settings; SIGHUP reloads it
    #[arg(long, value_name = "FILE", conflicts_with_all = ["primary", "standby", "listen", "data_dir", "trust_loopback"])]
    config: Option<PathBuf>,
    /// The primary, as a libpq string or URI
    #[arg(long, value_name = "CONNINFO")]
    primary: Option<String>,
    /// A standby of that primary, near waltee
    #[arg(long, value_name = "CONNINFO")]
    standby: Option<String>,
    /// Where standbys and consumers connect, such as 127.0.0.1:6432
    #[arg(long, value_name = "ADDR")]
    listen: Option<String>,
    /// Where WAL, decoded changes and slots are kept
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Let clients on this machine in without a password
    #[arg(long)]
    trust_loopback: bool,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let file = arguments.settings.config.clone();
    let config = arguments.settings.config()?;
    allow_many_files();
    block_on(async {
        let stop = cancel_on(STOP_SIGNALS)?;
        let overdue = async {
            stop.cancelled().await;
            tokio::time::sleep(STOP_TIMEOUT).await;
        };
        tokio::select! {
            outcome = serve(config, file.as_deref(), stop.clone()) => outcome,
            () = overdue => bail!("stopping took too long; the next start recovers as after a crash"),
        }
    })
}

async fn serve(config: Config, file: Option<&Path>, stop: CancellationToken) -> Result<()> {
    let mut hangups = signal(SignalKind::hangup())?;
    let http = config.http.map(HttpPort::bind).transpose()?;
    let Some(mut fleet) = Supervisor::start(config, stop.clone()).await? else {
        return Ok(());
    };
    let (sender, mut orders) = mpsc::channel(1);
    let mut monitor = Monitor::start(fleet.overview(), sender);
    monitor.serve_http(http);
    loop {
        let order = tokio::select! {
            outcome = fleet.ended() => return outcome,
            _ = hangups.recv() => ProcessOrder::Reload(oneshot::channel().0),
            Some(order) = orders.recv() => order,
        };
        match (order, file) {
            _ if stop.is_cancelled() => {}
            (ProcessOrder::Adopt(source, request, reply), _) => {
                fleet.adopt(&source, request, reply)
            }
            (ProcessOrder::Reload(reply), Some(file)) => {
                let reloading = reload(file, &mut fleet, &mut monitor).await;
                drop(reply.send(reloading.inspect_err(|cause| fleet.reject(cause))));
            }
            (ProcessOrder::Reload(reply), None) => {
                let refusal = "there is nothing to reload without --config";
                tracing::warn!("{refusal}");
                drop(reply.send(Err(anyhow!(refusal))));
            }
        }
    }
}

/// Applies the file anew. Whatever can fail comes before the first change.
async fn reload(file: &Path, fleet: &mut Supervisor, monitor: &mut Monitor) -> Result<Reloading> {
    let config = block_in_place(|| Config::load(file))?;
    if config.http == monitor.http_address() {
        return fleet.reload(config).await;
    }
    let http = config.http.map(HttpPort::bind).transpose()?;
    let reloading = fleet.reload(config).await?;
    monitor.serve_http(http);
    Ok(reloading)
}

impl Settings {
    pub fn config(self) -> Result<Config> {
        if let Some(path) = self.config {
            return Config::load(&path);
        }
        let (Some(primary), Some(listen), Some(dir)) = (self.primary, self.listen, self.data_dir)
        else {
            bail!("give either --config, or all of --primary, --listen and --data-dir");
        };
        let standby = self.standby.as_deref();
        Config::from_flags(dir, &primary, standby, &listen, self.trust_loopback)
    }
}
