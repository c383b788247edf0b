//! Physical replication from the spool.

use std::sync::Arc;

use bytes::Bytes;
use tracing::info;

use super::physical_slot::PhysicalSlot;
use super::standbys::{Reporter, StandbyName};
use super::{ClientEvent, ClientSession, CopyStream, Failure, Shared, blocking};
use crate::store::{Follow, ReadError, SlotName, SpoolReader, Switch, TimelineHistory};
use crate::wal::{Lsn, PAGE_SIZE, Timeline, Timestamp};
use crate::wire::backend::{self, ColumnType};
use crate::wire::{SqlState, StatusUpdate, XLogData};

/// The most WAL in one message.
const MESSAGE_SIZE: u64 = 256 << 10;

impl ClientSession {
    pub(super) fn timeline_history(&mut self, timeline: Timeline) -> Result<(), Failure> {
        let name = TimelineHistory::file_name(timeline);
        let history = self.shared.spool.history_of(timeline);
        let Some(history) = history.filter(|it| !it.file().is_empty()) else {
            let message = format!("the primary has no history file {name}");
            return Err(Failure::error(SqlState::UNDEFINED_FILE, message));
        };
        let out = self.connection.outbox.buffer();
        let columns = ["filename", "content"].map(|name| (name, ColumnType::Text));
        backend::row_description(out, &columns);
        backend::data_row(out, &[Some(name.as_bytes()), Some(history.file())]);
        self.complete("TIMELINE_HISTORY");
        Ok(())
    }

    pub(super) async fn start_physical(
        &mut self,
        slot: Option<SlotName>,
        start: Lsn,
        timeline: Option<Timeline>,
    ) -> Result<(), Failure> {
        let shared = self.shared.clone();
        let history = shared.spool.history();
        let timeline = timeline.unwrap_or(history.timeline());
        let mut switch = end_of(&history, timeline)?;
        if let Some(Switch { at, .. }) = switch.filter(|switch| switch.at < start) {
            let application = self.login.settings.application_name();
            let name = slot.map_or(
                StandbyName::Application(application.into()),
                StandbyName::Slot,
            );
            shared.standbys.note_past_fork(name, at);
            let message = format!(
                "requested starting point {start} on timeline {timeline} is not in this server's history, which left that timeline at {at}; a standby needs pg_rewind or a new base backup"
            );
            return Err(Failure::error(SqlState::NOT_IN_PREREQUISITE_STATE, message));
        }
        if switch.is_none_or(|switch| start < switch.at) {
            let mut slot = PhysicalSlot::take(self, slot, start).await?;
            let reached = ensure_available(&shared, start).await;
            reached.inspect_err(|failure| failure.record(&slot.lease, start))?;
            slot.persist();
            info!("streaming WAL from {start} on timeline {timeline}");
            let mut sender = PhysicalSender {
                reporter: shared.standbys.reporter(self.id(), slot.client()),
                stream: self.stream(start),
                is_spare: *slot.lease.name() == SlotName::of_spare(),
                shared,
                slot,
                timeline,
                history,
                switch,
                reader: None,
                status: StatusUpdate::default(),
            };
            let (outcome, lease) = (sender.run().await, &sender.slot.lease);
            switch = outcome.inspect_err(|failure| failure.record(lease, sender.stream.sent()))?;
            drop(sender.reporter);
            sender.slot.release().await;
        }
        if let Some(Switch { at, next }) = switch {
            self.row(&[
                ("next_tli", ColumnType::Int8, Some(next.to_string())),
                ("next_tli_startpos", ColumnType::Text, Some(at.to_string())),
            ]);
        }
        self.complete("START_STREAMING");
        self.complete("START_REPLICATION");
        Ok(())
    }
}

/// Returns where `timeline` ends, unless it is the current one.
fn end_of(history: &TimelineHistory, timeline: Timeline) -> Result<Option<Switch>, Failure> {
    if history.contains(timeline) {
        return Ok(history.end_of(timeline));
    }
    let message = format!("requested timeline {timeline} is not in this server's history");
    Err(Failure::error(SqlState::NOT_IN_PREREQUISITE_STATE, message))
}

/// Makes sure that the WAL at `start` is in the spool, or on its way there.
async fn ensure_available(shared: &Shared, start: Lsn) -> Result<(), Failure> {
    if start > shared.spool.head().written
        && let Some((_, end)) = shared.primary.position().await
        && end < start
    {
        let message = format!(
            "requested starting point {start} is ahead of the primary's WAL, which ends at {end}"
        );
        return Err(Failure::error(SqlState::NOT_IN_PREREQUISITE_STATE, message));
    }
    shared.primary.backfill(start).await.map_err(|error| {
        let kept = shared.spool.start();
        let message = format!(
            "waltee's WAL starts at {kept}: {error:#}; restore the missing WAL from an archive, or take a new base backup"
        );
        Failure::error(SqlState::UNDEFINED_FILE, message)
    })
}

/// One running stream.
struct PhysicalSender<'a> {
    stream: CopyStream<'a>,
    shared: Arc<Shared>,
    /// It is dropped before `slot`, so that whoever then drops that slot finds its last report.
    reporter: Reporter,
    slot: PhysicalSlot,
    is_spare: bool,
    /// The timeline that is streamed, and where the spool's `history` says that it ends.
    timeline: Timeline,
    history: TimelineHistory,
    switch: Option<Switch>,
    reader: Option<SpoolReader>,
    status: StatusUpdate,
}

impl PhysicalSender<'_> {
    /// Streams until both sides have ended, and returns the end of the timeline if it has one.
    async fn run(&mut self) -> Result<Option<Switch>, Failure> {
        let mut heads = self.shared.spool.watch();
        loop {
            let head = *heads.borrow_and_update();
            if head.timeline != self.history.timeline() {
                self.history = self.shared.spool.history();
                self.switch = end_of(&self.history, self.timeline)?;
                self.reader = None;
            }
            let end = self.switch.map_or(Lsn::MAX, |switch| switch.at);
            // What was sent beyond a fork is for the standby to discard, as with PostgreSQL.
            if self.stream.sent() >= end {
                self.stream.end();
            }
            if self.stream.has_room() && self.stream.sent() < head.relayed {
                self.send(head.relayed.min(end)).await?;
                self.apply_status();
            }
            if self.stream.sent() >= head.relayed {
                self.stream.note_caught_up();
            }
            let idle = self.stream.has_room();
            tokio::select! {
                biased;
                event = self.stream.next() => match event? {
                    ClientEvent::Status(status) => {
                        self.status = status;
                        self.apply_status();
                    }
                    ClientEvent::Feedback(feedback) => {
                        self.reporter.feedback(feedback, self.slot.lease.name());
                    }
                    ClientEvent::Drained => {}
                    ClientEvent::Done => return Ok(self.switch),
                },
                _ = heads.changed(), if idle => {}
            }
        }
    }

    /// Queues one message. Like PostgreSQL's, it ends at `limit` or with a page.
    async fn send(&mut self, limit: Lsn) -> Result<(), Failure> {
        let (start, timeline) = (self.stream.sent(), self.history.timeline());
        let most = MESSAGE_SIZE - start.0 % PAGE_SIZE as u64;
        let open = || self.shared.spool.reader(timeline, start, Follow::Written);
        let mut reader = self.reader.take().unwrap_or_else(open);
        let read = move || {
            let mut message =
                vec![0; XLogData::HEADER_SIZE + limit.since(start).min(most) as usize];
            let length = reader.read(&mut message[XLogData::HEADER_SIZE..]);
            (reader, message, length)
        };
        // The newest WAL was just written, so reading it does not wait for the disk.
        let (reader, mut message, length) = match self.shared.spool.head().written.since(start) {
            behind if behind <= MESSAGE_SIZE => read(),
            _ => blocking(read).await,
        };
        let length = match length {
            Ok(length) if reader.timeline() == timeline => length,
            // The spool has switched timelines meanwhile, of which `run` hears next.
            Ok(_) | Err(ReadError::Forked { .. }) => return Ok(()),
            Err(ReadError::Disk(error)) => return Err(error.into()),
            Err(trimmed) => return Err(Failure::error(SqlState::UNDEFINED_FILE, trimmed)),
        };
        let header = XLogData {
            start,
            wal_end: limit,
            time: Timestamp::now(),
        };
        header.write_header(length, &mut message);
        message.truncate(XLogData::HEADER_SIZE + length);
        self.stream.send(Bytes::from(message), reader.position());
        self.reader = Some(reader);
        Ok(())
    }

    /// Applies the client's last status update, up to the position that has been sent.
    fn apply_status(&mut self) {
        let flushed = self.status.flushed.min(self.stream.sent());
        // Only a standby replays; an archiver or a backup reports no such position.
        if self.status.applied != Lsn::ZERO {
            self.slot.recognise_standby(flushed);
            self.shared.spool.release(self.timeline, flushed);
            self.reporter.replayed(self.status.applied);
            if let Some(switch) = self.switch.filter(|it| it.at < self.status.applied) {
                (self.shared.standbys).note_past_fork(self.slot.client(), switch.at);
            }
        }
        self.slot.persist();
        if self.is_spare {
            (self.shared.spare).note_flushed(self.timeline, flushed, self.stream.sent());
        }
        match flushed {
            Lsn::ZERO => self.slot.skip_sent(self.stream.sent()),
            flushed => self.slot.advance(self.timeline, flushed),
        }
    }
}
