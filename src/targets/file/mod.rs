//! `kind = "file"`: JSON lines in numbered files, each transaction exactly once.

mod series;

use std::convert::Infallible;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use tokio::task::yield_now;
use tokio::time::timeout;

use self::series::Series;
use super::lines::Lines;
use super::{Feed, Halt, Item, Worker};

/// The longest that a line or a new position waits to be synced. It bounds what a restart repeats.
const SYNC_INTERVAL: Duration = Duration::from_millis(500);
/// How many entries of the log are read between two looks at the clock.
const STRIDE: usize = 4096;

#[derive(Clone, Debug)]
pub struct FileConfig {
    /// It gets a subdirectory for each source.
    pub directory: PathBuf,
    pub rotate_size: u64,
    pub rotate_after: Duration,
}

pub(super) async fn run(worker: &Worker, config: &FileConfig) -> Result<Infallible, Halt> {
    let mut series = Series::open(worker, config)?;
    let mut feed = Feed::open(worker, series.position()).await?;
    series.commit(feed.position())?;
    let mut lines = Lines::new(&worker.source);
    let (mut synced, mut time) = (Instant::now(), None);
    loop {
        let due = synced.elapsed() >= SYNC_INTERVAL;
        let mut read = || {
            for _ in 0..STRIDE {
                let deliver = |item: Item| {
                    lines.write(item, |_, _, line| series.append(line))?;
                    if let Item::End(txn) = item {
                        series.end_unit();
                        time = Some(txn.time);
                    }
                    Ok(())
                };
                if !feed.step(deliver)? {
                    return Ok(false);
                } else if !feed.is_in_unit() && (due || series.is_full()) {
                    break;
                }
            }
            Ok(true)
        };
        let more: Result<_, Halt> = read();
        // What came before an obstacle is delivered, unless the files themselves are the obstacle.
        let stopped = matches!(more, Err(Halt::Stopped(_)));
        let due = due || series.is_full();
        if series.is_sound() && (stopped || due && more.is_ok() && !feed.is_in_unit()) {
            series.commit(feed.position())?;
            worker.confirm(feed.position(), time);
            synced = Instant::now();
        }
        if more? {
            yield_now().await;
        } else {
            series.flush()?;
            timeout(SYNC_INTERVAL, feed.wait())
                .await
                .unwrap_or(Ok(()))?;
        }
    }
}
