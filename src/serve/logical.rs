//! Logical replication from the change log.
//!
//! The next batch is encoded on another thread, or taken from a stream with the same options, while
//! the last one goes out. So a consumer's pace sets only its own, and its connection is served throughout.

use std::pin::pin;
use std::sync::Arc;

use tracing::info;

use super::fan_out::{Member, StreamOptions};
use super::pump::Pumped;
use super::shared::check_running;
use super::slots::save_if_room;
use super::{ClientEvent, ClientSession, CopyStream, Failure, Shared, timelines};
use crate::datum::{Encoding, Name};
use crate::format::{self, Encoder, Introduced};
use crate::store::{Lease, LogRead, SlotName};
use crate::wal::Lsn;
use crate::wire::{CommandOption, SqlError, SqlState};

impl ClientSession {
    pub(super) async fn start_logical(
        &mut self,
        name: &SlotName,
        requested: Lsn,
        options: Vec<CommandOption>,
    ) -> Result<(), Failure> {
        let lease = self.acquire_logical(name).await?;
        let timeline = self.readable_log().await?.timeline;
        let shared = self.shared.clone();
        lease.update_in_memory(|slot| slot.set_streaming(true));
        timelines::follow_lease(&shared, &lease, timeline).await?;
        let start = lease.update_in_memory(|slot| slot.start(requested));
        let text = |value: Vec<u8>| String::from_utf8_lossy(&value).into_owned();
        let pair = |it: CommandOption| (it.name, it.value.map(text));
        let options: Vec<_> = options.into_iter().map(pair).collect();
        let settings = &self.login.settings;
        let reader = (
            settings.client_encoding(),
            settings.search_path(&self.login.user),
        );
        let checked = self.check_options(&lease, start, options, reader);
        let checked = checked.map_err(Failure::from);
        let (options, _) = checked.inspect_err(|failure| failure.record(&lease, start))?;
        save_if_room(&lease).await?;

        info!("streaming slot {name} from {start}");
        let mut sender = LogicalSender {
            stream: self.stream(start),
            lease: &lease,
            introduced: Introduced::default(),
        };
        let member = shared.fan_out.join(options, timeline, start);
        let outcome = sender.run(&shared, member).await;
        outcome.inspect_err(|failure| failure.record(&lease, sender.stream.sent()))?;
        lease.update_in_memory(|slot| slot.set_streaming(false));
        save_if_room(&lease).await?;
        self.complete("COPY 0");
        self.complete("START_REPLICATION");
        Ok(())
    }

    /// Takes a slot from which this session can decode.
    pub(super) async fn acquire_logical(&self, name: &SlotName) -> Result<Arc<Lease>, Failure> {
        let database = self.database()?.oid;
        let lease = self.acquire(name).await?;
        let fault = match lease.slot().logical {
            Some(logical) if logical.database == database => return Ok(lease),
            Some(_) => "was not created in this database",
            None => "is physical, and cannot be used for logical decoding",
        };
        let message = format!("replication slot \"{name}\" {fault}");
        Err(Failure::error(SqlState::NOT_IN_PREREQUISITE_STATE, message))
    }

    /// Turns the slot to two-phase if the options ask for that and are sound.
    pub(super) fn check_options(
        &self,
        lease: &Lease,
        start: Lsn,
        options: Vec<(String, Option<String>)>,
        (client_encoding, search_path): (Encoding, Vec<Name>),
    ) -> Result<(StreamOptions, Encoder), SqlError> {
        let (plugin, two_phase) =
            (lease.slot().logical.map(|it| (it.plugin, it.two_phase))).unwrap_or_default();
        let two_phase =
            two_phase.or(format::asks_for_two_phase(&plugin, &options).then_some(start));
        let consumer = format::Consumer {
            major: self.shared.spool.cluster().major,
            database: Some(self.database()?.oid),
            client_encoding: Some(client_encoding),
            search_path,
            redaction: self.shared.redaction.clone(),
            two_phase_from: two_phase,
        };
        let options = StreamOptions {
            plugin,
            options,
            consumer,
        };
        let encoder = options.encoder()?;
        lease.update_in_memory(|slot| slot.logical.as_mut().map(|it| it.two_phase = two_phase));
        Ok((options, encoder))
    }
}

/// One running stream.
struct LogicalSender<'a> {
    stream: CopyStream<'a>,
    lease: &'a Arc<Lease>,
    introduced: Introduced,
}

impl LogicalSender<'_> {
    /// Streams until the client ends the stream.
    async fn run(&mut self, shared: &Shared, mut member: Member) -> Result<(), Failure> {
        let mut heads = shared.log.head();
        loop {
            let head = heads.borrow_and_update().clone();
            let Some(pumped) = self.serve_until(member.next(&head)).await? else {
                return Ok(());
            };
            let goes_on = match self.send(pumped)? {
                LogRead::More => true,
                LogRead::CaughtUp => {
                    check_running(&head)?;
                    self.stream.note_caught_up();
                    self.serve_until(heads.changed()).await?.is_some()
                }
                LogRead::Switched => self.switch(shared, &mut member).await?,
            };
            if !goes_on {
                return Ok(());
            }
        }
    }

    /// Serves the connection until `work` is done and all that was queued has gone out. Returns
    /// `None` if the client ends the stream first.
    async fn serve_until<T>(
        &mut self,
        work: impl Future<Output = T>,
    ) -> Result<Option<T>, Failure> {
        let (mut work, mut stopped) = (pin!(work), pin!(self.lease.stopped()));
        let mut outcome = None;
        while outcome.is_none() || !self.stream.has_room() {
            tokio::select! {
                biased;
                error = &mut stopped => return Err(error.into()),
                // It comes before the socket, so that the next batch is made while the last is written.
                value = &mut work, if outcome.is_none() => outcome = Some(value),
                event = self.stream.next() => match event? {
                    ClientEvent::Status(status) => {
                        let sent = self.stream.sent();
                        self.lease.update(|slot| slot.confirm(status.flushed, sent));
                    }
                    ClientEvent::Feedback(_) | ClientEvent::Drained => {}
                    ClientEvent::Done => return Ok(None),
                },
            }
        }
        Ok(outcome)
    }

    fn send(&mut self, (batch, end): Pumped) -> Result<LogRead, Failure> {
        self.lease
            .update_in_memory(|slot| slot.send(batch.delivered, batch.through));
        let (mut from, mut size) = (0, batch.messages.len());
        for (range, introduction) in &batch.introductions {
            if !self.introduced.insert(introduction) {
                self.stream
                    .send(batch.messages.slice(from..range.start), Lsn::ZERO);
                (from, size) = (range.end, size - range.len());
            }
        }
        self.lease.count(batch.transactions, size as u64);
        self.stream
            .send(batch.messages.slice(from..), batch.through);
        if size == 0 || !matches!(end, Ok(LogRead::More)) {
            self.stream.announce();
        }
        match end {
            Ok(LogRead::CaughtUp) => self.lease.clear_error(Lsn::MAX),
            Ok(_) => self.lease.clear_error(batch.through),
            Err(_) => {}
        }
        end
    }

    /// Goes on along the new timeline, unless the consumer was sent what that has undone. Returns
    /// `false` if the client ends the stream first.
    async fn switch(&mut self, shared: &Shared, member: &mut Member) -> Result<bool, Failure> {
        let Some(head) = self.serve_until(shared.readable_log()).await? else {
            return Ok(false);
        };
        let timeline = head?.timeline;
        let fork = timelines::follow_lease(shared, self.lease, timeline).await?;
        self.stream.rewind(fork.unwrap_or(Lsn::MAX));
        member.restart(timeline, self.stream.sent());
        Ok(true)
    }
}
