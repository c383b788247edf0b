//! The rows that a feed starts with.
//!
//! They are one transaction, just before the position of their snapshot, and a new feed's stream begins
//! there. If a baseline was cut short where a reader may have seen a part of it, the stream goes on from
//! its position to that of a new one. So a reader that upserts ends with exactly the source's rows.

use super::feed::{Feed, FeedItem};
use super::filter::Audience;
use super::halt::{Halt, Result};
use super::lines::{BatchEnd, FeedOutput, LineFeeder};
use super::postgres::Baseline;
use super::stored::BaselineState;
use super::worker::Worker;
use crate::change::{Change, Event, Outcome, Transaction};
use crate::wal::{Lsn, Xid};

pub struct FeedBaseline<'a> {
    worker: &'a Worker,
    snapshot: Baseline<'a>,
}

impl<'a> FeedBaseline<'a> {
    /// Takes the snapshot, and has the feed pause at its position.
    pub async fn take_if_due(
        worker: &'a Worker,
        feed: &mut Feed<'a>,
        output: &impl FeedOutput,
    ) -> Result<Option<Self>> {
        if !worker.config.baseline {
            return Ok(None);
        }
        let remedy = "remove it and run waltee target retry, which delivers the baseline again";
        let state = match output.has_baseline() {
            Some(true) => BaselineState::Delivered,
            _ => BaselineState::load(&worker.source.dir, &worker.config.name)
                .map_err(|error| Halt::stop(error, remedy))?,
        };
        if state == BaselineState::Delivered {
            worker.status.send_modify(|it| it.copying = None);
            return Ok(None);
        }
        let snapshot = Baseline::take(worker, feed.position()).await?;
        if state == BaselineState::DueFirst(feed.position().lsn) {
            *feed = Feed::at(worker, snapshot.position, Audience::Reader);
            if output.has_baseline().is_none() {
                worker
                    .slot
                    .reset(worker.slot.database(), snapshot.position)?;
                save(worker, BaselineState::Due)?;
            }
        }
        feed.set_limit(snapshot.position.lsn);
        Ok(Some(Self { worker, snapshot }))
    }

    pub fn is_reached(&self, feed: &Feed) -> bool {
        feed.position().lsn >= self.snapshot.position.lsn
    }

    pub async fn deliver(self, feed: &mut Feed<'_>, output: &mut impl FeedOutput) -> Result<()> {
        let Self { worker, snapshot } = self;
        let (end_lsn, progress) = (snapshot.position.lsn, feed.progress());
        // No record starts there, since records are aligned.
        let lsn = Lsn(end_lsn.0.saturating_sub(1));
        let txn = Transaction {
            lsn,
            end_lsn,
            first_lsn: lsn,
            xid: Xid::INVALID,
            time: snapshot.time,
            database: snapshot.database.clone(),
            origin: None,
            context: None,
            outcome: Outcome::Commit,
        };
        let (mut lines, mut ordinal) = (LineFeeder::new(worker), 0);
        lines.json.is_baseline = true;
        snapshot.show_total(snapshot.tables.iter());
        for listed in &snapshot.tables {
            let in_table = |halt: Halt| halt.stopping(listed.oid, &listed.lineage);
            let planned = snapshot.plan(listed).await.map_err(in_table)?;
            let mut rows = snapshot.rows(&planned);
            while let Some(new) = rows.next().await.map_err(in_table)? {
                let (xid, table) = (txn.xid, &planned.table);
                let event = Event {
                    lsn,
                    xid,
                    origin: 0,
                    moves: false,
                    change: Change::Insert { table, new },
                };
                ordinal += 1;
                worker.source.require_lease()?;
                (lines.write(FeedItem::Event(&txn, event, ordinal), output)).map_err(in_table)?;
                if output.is_full(true) {
                    let flushed = output.flush(progress, BatchEnd::InTransaction).await;
                    flushed.map_err(in_table)?;
                }
            }
        }
        drop(snapshot);
        lines.write(FeedItem::End(&txn), output)?;
        output.flush(progress, BatchEnd::Baseline).await?;
        save(worker, BaselineState::Delivered)?;
        worker.status.send_modify(|it| it.copying = None);
        worker.confirm(progress);
        feed.set_limit(Lsn::MAX);
        Ok(())
    }
}

fn save(worker: &Worker, state: BaselineState) -> Result<()> {
    (state.save(&worker.source.dir, &worker.config.name)).map_err(Halt::waiting)
}
