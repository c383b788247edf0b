//! A feed's items as JSON lines, or as what its template makes of those, and the outputs that take them.

use std::sync::Arc;

use super::feed::FeedItem;
use super::halt::{Halt, Result};
use super::worker::{FeedProgress, Worker};
use crate::change::{Change, Context, Event, Outcome, Transaction};
use crate::format::{LineWriter, Template};
use crate::wal::Lsn;
use crate::wire::SqlError;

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
    /// After the baseline, which must become durable with everything before it.
    Baseline,
}

/// A destination for a feed's lines. It may have any number of transactions in flight.
pub trait FeedOutput {
    /// What follows each JSON line. Nothing is added to what a template gives.
    const LINE_END: &'static [u8] = b"\n";
    /// Whether a message outside any transaction comes between a `begin` and a `commit` too.
    const FRAMES_MESSAGES: bool = false;

    /// Adds a line, or what the template has made of it, to the batch.
    fn write(&mut self, txn: &Transaction, line: Line, text: &[u8]) -> Result<()>;

    /// Returns whether it has its baseline, if it keeps that with its lines and shows no part of one.
    fn has_baseline(&self) -> Option<bool> {
        None
    }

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

impl BatchEnd {
    pub fn must_be_durable(self) -> bool {
        matches!(self, Self::Stopped | Self::Baseline)
    }
}

pub struct LineFeeder {
    pub json: LineWriter,
    template: Option<Arc<Template>>,
    /// Whether the current transaction's `begin` line has been written.
    begun: bool,
    /// A JSON line, and what the template makes of it.
    buffers: [Vec<u8>; 2],
}

impl LineFeeder {
    pub fn new(worker: &Worker) -> Self {
        let mut json = LineWriter::new(&worker.source.name, worker.source.spool.cluster().major);
        json.withholds_context = !worker.config.context;
        Self {
            json,
            template: worker.config.template.clone(),
            begun: false,
            buffers: Default::default(),
        }
    }

    pub fn write<O: FeedOutput>(&mut self, item: FeedItem, output: &mut O) -> Result<()> {
        match item {
            FeedItem::Event(
                _,
                Event {
                    change: Change::Message { prefix, .. },
                    ..
                },
                _,
            ) if self.json.withholds_context && prefix == Context::PREFIX.as_bytes() => Ok(()),
            FeedItem::Event(txn, event, ordinal) => {
                let is_framed = O::FRAMES_MESSAGES || txn.outcome != Outcome::Message;
                if is_framed && !std::mem::replace(&mut self.begun, true) {
                    self.write_line(txn, Line::Begin, output, |json, out| json.begin(txn, out))?;
                }
                let line = Line::Change(&event.change, ordinal);
                self.write_line(txn, line, output, |json, out| {
                    json.event(txn, &event, ordinal, out)
                })
            }
            FeedItem::End(txn) | FeedItem::Skipped(txn, _) => {
                if std::mem::take(&mut self.begun) {
                    self.write_line(txn, Line::Commit, output, |json, out| json.commit(txn, out))?;
                }
                output.end_transaction(txn);
                Ok(())
            }
        }
    }

    /// Adds a line to the batch which says that changes before `lsn` may be missing.
    pub fn write_gap(&mut self, lsn: Lsn, cause: &str, output: &mut impl FeedOutput) -> Result<()> {
        let txn = Transaction::gap(Lsn(lsn.0.saturating_sub(1)), lsn, cause.to_owned());
        self.write_line(&txn, Line::Gap, output, |json, out| {
            json.gap(txn.lsn, cause, out);
            Ok(())
        })?;
        output.end_transaction(&txn);
        Ok(())
    }

    #[inline]
    fn write_line<O: FeedOutput>(
        &mut self,
        txn: &Transaction,
        line: Line,
        output: &mut O,
        encode: impl FnOnce(&mut LineWriter, &mut Vec<u8>) -> Result<(), SqlError>,
    ) -> Result<()> {
        for buffer in &mut self.buffers {
            buffer.clear();
            buffer.shrink_to(LINE_CAPACITY);
        }
        let [json, rendered] = &mut self.buffers;
        let remedy = "or leave the table out, then run waltee target skip";
        encode(&mut self.json, json).map_err(|error| Halt::stop(error, remedy))?;
        let Some(template) = &self.template else {
            json.extend_from_slice(O::LINE_END);
            return output.write(txn, line, json);
        };
        let remedy = "try the template with waltee log --template, mend it, and reload waltee";
        (template.render(json, rendered)).map_err(|error| Halt::stop(error, remedy))?;
        match rendered.is_empty() {
            true => Ok(()),
            false => output.write(txn, line, rendered),
        }
    }
}
