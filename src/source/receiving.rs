//! Receiving WAL for a source that does not run.

use anyhow::{Result, bail};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use crate::store::{SlotName, Spool, SpoolWriter};
use crate::upstream::{Feedback, Primary, WalReceiver};
use crate::wal::Lsn;

/// Runs `work` while the primary's WAL comes into the spool. None of it is acknowledged, so the
/// primary still has it if that work comes to nothing.
pub async fn while_receiving<T>(
    primary: &Primary,
    spool: &Spool,
    slot: &SlotName,
    stop: &CancellationToken,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    spool.hold();
    let stop = stop.child_token();
    let (_no_standby, feedback) = watch::channel(Feedback::default());
    let writer = SpoolWriter::start(spool, stop.clone())?;
    let receiver = WalReceiver::new(primary.clone(), slot.to_string(), writer, feedback, None);
    let receiving = async {
        let _ends_the_work = stop.drop_guard_ref();
        tokio::spawn(receiver.run(stop.clone()).in_current_span()).await?
    };
    let working = async {
        let _ends_receiving = stop.drop_guard_ref();
        tokio::select! {
            outcome = work => outcome,
            () = stop.cancelled() => bail!("the connection to the primary ended"),
            reason = primary.broken() => bail!("{reason}"),
        }
    };
    let (received, outcome) = tokio::join!(receiving, working);
    received.and(outcome)
}

/// Waits until the spool has the WAL before `end`.
pub async fn received(spool: &Spool, end: Lsn) -> Result<()> {
    spool.watch().wait_for(|head| head.flushed >= end).await?;
    Ok(())
}
