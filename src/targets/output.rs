//! Driving a feed into an output that takes JSON lines: read, flush, confirm, wait.

use std::convert::Infallible;

use super::baseline::FeedBaseline;
use super::feed::Feed;
use super::halt::{Halt, Result};
use super::lines::{BatchEnd, FeedOutput, LineFeeder};
use super::worker::Worker;

/// A batch ends after this many entries of the log, even if it is not full.
const BATCH_ENTRIES: usize = 1 << 14;

/// Writes the feed to `output`, and confirms what that reports as durable.
pub async fn drive<'a>(
    worker: &'a Worker,
    mut feed: Feed<'a>,
    mut output: impl FeedOutput,
) -> Result<Infallible> {
    let mut lines = LineFeeder::new(worker);
    let mut baseline = FeedBaseline::take_if_due(worker, &mut feed, &output).await?;
    loop {
        if let Some(baseline) = baseline.take_if(|it| it.is_reached(&feed)) {
            baseline.deliver(&mut feed, &mut output).await?;
        }
        let more = read_batch(&mut feed, &mut lines, &mut output);
        let end = match more {
            Ok(_) if feed.is_in_transaction() => BatchEnd::InTransaction,
            Ok(_) => BatchEnd::BetweenTransactions,
            Err(Halt::Stopped(_)) => BatchEnd::Stopped,
            Err(halt) => return Err(halt),
        };
        worker.source.require_lease()?;
        if let Some(durable) = output.flush(feed.progress(), end).await? {
            worker.confirm(durable);
        }
        match more? || baseline.as_ref().is_some_and(|it| it.is_reached(&feed)) {
            true => tokio::task::yield_now().await,
            false => tokio::select! {
                woken = feed.wait() => woken?,
                woken = output.wait() => woken?,
            },
        }
    }
}

/// Returns whether the feed may have more.
fn read_batch(feed: &mut Feed, lines: &mut LineFeeder, out: &mut impl FeedOutput) -> Result<bool> {
    for _ in 0..BATCH_ENTRIES {
        if !feed.step(|item| lines.write(item, out))? {
            return Ok(false);
        } else if out.is_full(feed.is_in_transaction()) {
            break;
        }
    }
    Ok(true)
}
