//! What a reload has set going, and the wait for its outcome.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;

use super::state::{SourceState, TargetConfigs};

/// How long a reload waits for sources to stop and to start.
const LONGEST_WAIT: Duration = Duration::from_secs(30);

/// A reload that was accepted.
#[derive(Default)]
pub struct Reloading {
    /// A line for each section that was added, removed or changed.
    pub changes: Vec<String>,
    /// Each is cancelled when a run that was told to stop has ended.
    pub(super) ending: Vec<CancellationToken>,
    /// The sources that start, or whose targets change.
    pub(super) starting: Vec<(Arc<SourceState>, TargetConfigs)>,
}

/// The outcome of a reload, a line for each item.
#[derive(Serialize, Deserialize)]
pub struct Reloaded {
    pub changes: Vec<String>,
    pub failures: Vec<String>,
}

impl Reloading {
    /// Waits until the changes are in force.
    pub async fn finish(self) -> Reloaded {
        let (mut changes, mut failures) = (self.changes, Vec::new());
        let deadline = Instant::now() + LONGEST_WAIT;
        for ended in self.ending {
            timeout_at(deadline, ended.cancelled()).await.ok();
        }
        for (state, targets) in self.starting {
            let name = &state.config.name;
            match timeout_at(deadline, state.started(&targets)).await {
                Ok(Ok(())) => {}
                Ok(Err(reason)) => failures.push(format!("source {name} does not run: {reason}")),
                Err(_) => changes.push(format!(
                    "source {name} is still starting; see waltee status"
                )),
            }
        }
        Reloaded { changes, failures }
    }
}
