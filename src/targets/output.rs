//! Driving a feed into an output that takes JSON lines: read, flush, confirm, wait.

use std::convert::Infallible;

use super::feed::{Feed, FeedItem};
use super::halt::{Halt, Result};
use super::worker::{FeedProgress, Worker};
use crate::change::{Change, Outcome, Transaction};
use crate::format::LineWriter;
use crate::wal::Lsn;

/// A batch ends after this many entries of the log, even if it is not full.
const BATCH_ENTRIES: usize = 1 << 14;
/// The capacity that the buffer for one line keeps after a larger line.
const LINE_CAPACITY: usize = 1 << 20;

/// What a line is about. A change comes with its number in the transaction.
#[derive(Clone, Copy)]
pub enum Line<'a> {
    Begin,
    Change(&'a Change<'a>, u64),
    Commit,
    /// Changes may be missing before this line, which belongs to no transaction.
    Gap,
}

/// Where in the feed a batch ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum BatchEnd {
    InTransaction,
    BetweenTransactions,
    /// At a transaction that stops the target. Everything before it should become durable.
    Stopped,
}

/// A destination for a feed's lines. It may have any number of transactions in flight.
pub trait FeedOutput {
    /// Adds a line, with no newline, to the batch.
    fn write(&mut self, txn: &Transaction, line: Line, json: &[u8]) -> Result<()>;

    /// Follows the last line of each transaction, and of a message that was written outside one.
    fn end_transaction(&mut self, _: &Transaction) {}

    /// Whether the batch should end here.
    fn is_full(&self, in_transaction: bool) -> bool;

    /// Sends the batch, with which the feed has been `read` so far, and waits if too much is in
    /// flight. Returns how far the output is durable, if that may have moved. It may lag `read`.
    async fn flush(&mut self, read: FeedProgress, end: BatchEnd) -> Result<Option<FeedProgress>>;

    /// While the feed is idle, waits until a flush would have something to do, such as to report
    /// an acknowledgement. It must be cancel-safe.
    async fn wait(&mut self) -> Result<()>;
}

/// Writes the feed to `output`, and confirms what that reports as durable.
pub async fn drive(
    worker: &Worker,
    mut feed: Feed<'_>,
    mut output: impl FeedOutput,
) -> Result<Infallible> {
    let mut lines = LineFeeder {
        json: LineWriter::new(&worker.source.name, worker.source.spool.cluster().major),
        begun: false,
        buffer: Vec::new(),
    };
    loop {
        let more = read_batch(&mut feed, &mut lines, &mut output);
        let end = match more {
            Ok(_) if feed.is_in_transaction() => BatchEnd::InTransaction,
            Ok(_) => BatchEnd::BetweenTransactions,
            Err(Halt::Stopped(_)) => BatchEnd::Stopped,
            Err(halt) => return Err(halt),
        };
        if let Some(durable) = output.flush(feed.progress(), end).await? {
            worker.confirm(durable);
        }
        match more? {
            true => tokio::task::yield_now().await,
            false => tokio::select! {
                woken = feed.wait() => woken?,
                woken = output.wait() => woken?,
            },
        }
    }
}

/// Adds a line to the batch which says that changes before `lsn` may be missing.
pub fn write_gap(
    worker: &Worker,
    output: &mut impl FeedOutput,
    lsn: Lsn,
    cause: &str,
) -> Result<()> {
    let (source, mut json) = (&worker.source, Vec::new());
    let txn = Transaction::gap(Lsn(lsn.0.saturating_sub(1)), lsn, cause.to_owned());
    LineWriter::new(&source.name, source.spool.cluster().major).gap(txn.lsn, cause, &mut json);
    output.write(&txn, Line::Gap, &json)?;
    output.end_transaction(&txn);
    Ok(())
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

struct LineFeeder {
    json: LineWriter,
    /// Whether the current transaction's `begin` line has been written.
    begun: bool,
    buffer: Vec<u8>,
}

impl LineFeeder {
    fn write(&mut self, item: FeedItem, output: &mut impl FeedOutput) -> Result<()> {
        let mut write = |txn, line| {
            self.buffer.clear();
            self.buffer.shrink_to(LINE_CAPACITY);
            let encoded = match (line, &item) {
                (Line::Begin, _) => self.json.begin(txn, &mut self.buffer),
                (_, FeedItem::Event(_, event, n)) => {
                    self.json.event(txn, event, *n, &mut self.buffer)
                }
                (_, FeedItem::End(_)) => self.json.commit(txn, &mut self.buffer),
            };
            let remedy = "or leave the table out, then run waltee target skip";
            encoded.map_err(|error| Halt::stop(error, remedy))?;
            output.write(txn, line, &self.buffer)
        };
        match &item {
            FeedItem::Event(txn, event, ordinal) => {
                if txn.outcome != Outcome::Message && !std::mem::replace(&mut self.begun, true) {
                    write(txn, Line::Begin)?;
                }
                write(txn, Line::Change(&event.change, *ordinal))
            }
            FeedItem::End(txn) => {
                if std::mem::take(&mut self.begun) {
                    write(txn, Line::Commit)?;
                }
                output.end_transaction(txn);
                Ok(())
            }
        }
    }
}
