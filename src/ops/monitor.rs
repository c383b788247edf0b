//! The tasks that watch the sources and answer for them.

use std::net::SocketAddr;
use std::path::Path;

use anyhow::Result;
use tokio::sync::{mpsc, watch};
use tokio::task::{AbortHandle, JoinSet, spawn_blocking};

use super::HttpPort;
use super::watcher::Watcher;
use crate::control::{ControlRequest, ProcessOrder, RunningConfig};
use crate::source::Overview;

/// Owns the tasks, which end when it is dropped.
pub struct Monitor {
    watcher: Watcher,
    tasks: JoinSet<()>,
    http: Option<(SocketAddr, AbortHandle)>,
}

/// Returns the configuration of the waltee that runs in `data_dir`, if one does.
pub async fn running_config(data_dir: &Path) -> Result<Option<RunningConfig>> {
    let data_dir = data_dir.to_owned();
    spawn_blocking(move || ControlRequest::Config.send(&data_dir)).await?
}

impl Monitor {
    pub fn start(overview: watch::Receiver<Overview>, orders: mpsc::Sender<ProcessOrder>) -> Self {
        let watcher = Watcher::new(overview);
        let mut tasks = JoinSet::new();
        tasks.spawn(watcher.clone().track_lag());
        tasks.spawn(watcher.clone().update_charts());
        tasks.spawn(watcher.clone().serve_control(orders));
        Self {
            watcher,
            tasks,
            http: None,
        }
    }

    /// Returns the address as it is configured.
    pub fn http_address(&self) -> Option<SocketAddr> {
        self.http.as_ref().map(|&(address, _)| address)
    }

    /// Serves on `port`, and no longer on the one before.
    pub fn serve_http(&mut self, port: Option<HttpPort>) {
        let watcher = self.watcher.clone();
        let serve = |port: HttpPort| (port.address, self.tasks.spawn(port.serve(watcher)));
        if let Some((_, earlier)) = std::mem::replace(&mut self.http, port.map(serve)) {
            earlier.abort();
        }
    }
}
