//! All the sources of one process.
//!
//! A mistake on this machine (the data directory, a port, a certificate) stops the start. So does
//! any primary's, the first time that waltee runs. After that, sources fail one by one, and the
//! process ends when the last has.

use anyhow::{Context, Result};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::Config;
use super::opening::Opening;
use crate::store::DataDir;

/// Runs the sources until `stop`, or until none is left.
pub async fn run(config: Config, stop: CancellationToken) -> Result<()> {
    let mut data_dir = DataDir::inspect(&config.data_dir)?;
    let mut openings = Vec::new();
    for source in config.sources {
        let (name, dir) = (source.name.clone(), data_dir.source(&source.name));
        let opening = Opening::bind(source, dir).await;
        openings.push(opening.with_context(|| place(&name))?);
    }
    if openings.iter().all(Opening::is_new) {
        match stop.run_until_cancelled(check_all(openings)).await {
            Some(checked) => openings = checked?,
            None => return Ok(()),
        }
    }
    data_dir.create()?;

    let mut sources = JoinSet::new();
    for opening in openings {
        let name = opening.name().to_owned();
        let span = tracing::error_span!("source", name = %name);
        // A task of its own, so that even a panic stays within its source.
        let source = tokio::spawn(opening.run(stop.child_token()).instrument(span));
        sources.spawn(async move {
            let outcome = source.await.unwrap_or_else(|panic| Err(panic.into()));
            outcome.with_context(|| place(&name))
        });
    }
    let mut failed = 0;
    while let Some(outcome) = sources.join_next().await {
        match outcome? {
            Err(error) if sources.is_empty() => return Err(error),
            Err(error) => tracing::error!("{error:#} (this source stays down until a restart)"),
            Ok(()) => continue,
        }
        failed += 1;
    }
    anyhow::ensure!(failed == 0, "stopped; {failed} of the sources had failed");
    tracing::info!("stopped");
    Ok(())
}

async fn check_all(openings: Vec<Opening>) -> Result<Vec<Opening>> {
    let mut checks = JoinSet::new();
    for mut opening in openings {
        checks.spawn(async move {
            let checked = opening.check().await;
            checked.with_context(|| place(opening.name()))?;
            Ok(opening)
        });
    }
    checks.join_all().await.into_iter().collect()
}

fn place(name: &str) -> String {
    format!("source \"{name}\"")
}
