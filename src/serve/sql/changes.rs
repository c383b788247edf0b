//! The SQL functions that read a slot.
//!
//! Only the server can work out a call's arguments, so the statement is first rehearsed under a
//! savepoint, with each call giving no rows. The rows of each then go to the server in batches, into
//! a cursor, which spills to its disk as a native function's result does. A slot moves only after
//! the statement has run with them and succeeded.

use std::pin::pin;

use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::FutureExt;
use serde_json::json;

use super::backend::{Backend, Outcome, Side, unavailable};
use super::calls::Call;
use super::exchange::{Delivery, RelayCall};
use super::journal::Obstacle;
use super::sessions::{LoadedChanges, SlotSpan};
use super::state::set_json;
use super::statement::Effects;
use super::substitutes::{ANSWERS, Function};
use crate::datum::Encoding;
use crate::format::{Encoder, Sink};
use crate::serve::pump::{Framing, Pump};
use crate::serve::session::cancelled;
use crate::serve::settings::resolve_search_path;
use crate::serve::shared::check_running;
use crate::serve::slots::save_if_room;
use crate::serve::{Failure, blocking, timelines};
use crate::store::{Lease, LogRead, SlotError};
use crate::wal::{Lsn, Xid};
use crate::wire::{Frame, SqlError, SqlState};

/// The setting through which a batch reaches its cursor.
const BATCH: &str = "waltee.batch";
/// How many calls a transaction may have whose rows are still to be read.
const MAX_LOADED: usize = 1000;

/// Messages as the rows of a result.
#[derive(Default)]
struct Rows {
    buffer: Vec<u8>,
    /// The position and the xid of each message in the buffer, and where it ends.
    index: Vec<(Lsn, Xid, usize)>,
    /// How many of those belong to entries of the log that have ended.
    ended: usize,
    open: Lsn,
    /// How many more the client wants at least, if it has said.
    wanted: Option<i64>,
}

impl RelayCall<'_> {
    /// Gives the server the rows that a statement will read. It fails if its `rehearsal` does.
    pub(super) async fn load_changes(
        &mut self,
        effects: &Effects,
        portal: &[u8],
        rehearsal: &[Frame],
    ) -> Result<Outcome, Failure> {
        self.relay.transaction.journal.obstruct(Obstacle::Slot);
        self.unload_changes(portal).await?;
        self.begin_implicit().await?;
        let Some(calls) = self.rehearse(effects, rehearsal).await? else {
            return Ok(Outcome::Failed);
        };
        let mut consumed = Vec::new();
        for call in calls {
            let Function::Read { consumes, binary } = call.function else {
                continue;
            };
            call.check_allowed(&mut self.relay.backend).await?;
            let slot = call.slot("slot_name")?;
            if consumed.contains(&slot) {
                let message = format!(
                    "a statement cannot read slot \"{slot}\" again after it has consumed from it; use two statements"
                );
                return Err(Failure::error(SqlState::FEATURE_NOT_SUPPORTED, message));
            }
            consumed.extend(consumes.then_some(slot));
            let mut loaded = self.load(&call, binary).await?;
            loaded.portal = effects.cursor.is_none().then(|| portal.to_vec());
            let all = &mut self.relay.transaction.loaded;
            for outdated in all.iter_mut().filter(|it| it.call == loaded.call) {
                outdated.answer = None;
            }
            all.push(loaded);
        }
        let loaded = self.relay.transaction.loaded.iter();
        let answers = loaded.filter_map(|it| it.answer.clone()).collect();
        (self.relay.backend.query_value(&set_json(ANSWERS, &answers))).await?;
        Ok(Outcome::Done)
    }

    /// Frees the rows of a portal that has run to its end, or is being replaced.
    pub(super) async fn unload_changes(&mut self, portal: &[u8]) -> Result<(), Failure> {
        let is_own = |it: &mut LoadedChanges| it.portal.as_deref() == Some(portal);
        let own: Vec<_> = self
            .relay
            .transaction
            .loaded
            .extract_if(.., is_own)
            .collect();
        for loaded in own {
            (self.relay.backend.close(b'P', loaded.cursor.as_bytes())).await?;
        }
        Ok(())
    }

    /// Returns what a call has read, provided that its rows were there for it.
    pub(super) fn take_answer(&mut self, call: &Call) -> Result<SlotSpan, Failure> {
        let mut loaded = self.relay.transaction.loaded.iter_mut();
        let found = loaded.find(|it| it.call == call.recorded && it.answer.is_some());
        let loaded = found.ok_or_else(|| {
            let message = format!(
                "waltee cannot tell this call of {} in advance: its arguments change from run to run, depend on a slot's rows, or repeat; work them out in a statement before",
                call.name
            );
            Failure::error(SqlState::FEATURE_NOT_SUPPORTED, message)
        })?;
        loaded.answer = None;
        Ok(loaded.span.clone())
    }

    /// Moves slots past what was read from them: all of them, or none.
    pub(super) async fn consume(&mut self) -> Result<(), Failure> {
        let (backend, transaction) = (&mut self.relay.backend, &mut self.relay.transaction);
        let spans = std::mem::take(&mut transaction.unconsumed);
        if !spans.is_empty() && transaction.implicit && backend.side == Side::Primary {
            // The commit that ends the statement must not fail after a slot has moved.
            let checked = backend.ask(b"SET CONSTRAINTS ALL IMMEDIATE", &[]).await?;
            checked.map_err(|error| SqlError::parse(&error))?;
        }
        let mut leases = Vec::new();
        for span in spans {
            let lease = match self.session.acquire(&span.slot).await {
                // The same statement may have dropped it.
                Err(SlotError::Missing(_)) => continue,
                acquired => acquired?,
            };
            let slot = lease.slot();
            if (slot.timeline, slot.position) != (span.timeline, span.from) {
                let message = format!(
                    "replication slot \"{}\" was moved while this statement read it; run it again",
                    span.slot
                );
                return Err(Failure::error(SqlState::OBJECT_IN_USE, message));
            }
            leases.push((lease, span.through));
        }
        for (lease, through) in leases {
            lease.update(|slot| {
                slot.position = through;
                slot.confirm(through, through);
            });
        }
        Ok(())
    }

    /// Returns the calls that the statement makes, or `None` if the client has been sent its error.
    async fn rehearse(
        &mut self,
        effects: &Effects,
        rehearsal: &[Frame],
    ) -> Result<Option<Vec<Call>>, Failure> {
        let backend = &mut self.relay.backend;
        backend.query_value("SAVEPOINT waltee").await?;
        backend.query_value(&set_json(ANSWERS, &json!([]))).await?;
        for message in rehearsal {
            if self.exchange(message, Delivery::OnlyError).await?.outcome == Outcome::Failed {
                return Ok(None);
            }
        }
        let backend = &mut self.relay.backend;
        if let Some(cursor) = &effects.cursor {
            (backend.query_with(&[b"MOVE ALL FROM ", &cursor[..]].concat(), &[])).await?;
        }
        let calls = Call::take_all(backend).await?;
        backend.roll_back_to_savepoint().await?;
        Ok(Some(calls))
    }

    async fn load(&mut self, call: &Call, binary: bool) -> Result<LoadedChanges, Failure> {
        if self.relay.transaction.loaded.len() >= MAX_LOADED {
            let message =
                format!("a transaction may have {MAX_LOADED} reads of slots open; end it");
            return Err(Failure::error(SqlState::PROGRAM_LIMIT_EXCEEDED, message));
        }
        let (shared, name) = (self.session.shared.clone(), call.slot("slot_name")?);
        let lease = self.session.acquire_logical(&name).await?;
        let timeline = self.session.readable_log().await?.timeline;
        timelines::follow_lease(&shared, &lease, timeline).await?;
        let (from, (encoder, encoding)) = (
            lease.slot().position,
            self.encoder(call, binary, &lease).await?,
        );
        let end = shared.last_record_end().await.map_err(unavailable)?;
        let upto = call.lsn("upto_lsn")?.filter(|&it| it != Lsn::ZERO);
        let mut pump = Pump::new(&shared.fan_out.source, encoder, timeline, from);
        pump.set_limit(upto.map_or(end, |it| it.min(end)));
        let mut rows = Rows {
            wanted: call.optional("upto_nchanges")?.filter(|&it| it != 0),
            ..Rows::default()
        };

        self.relay.cursor_count += 1;
        let cursor = format!("waltee {}", self.relay.cursor_count);
        declare(&mut self.relay.backend, &cursor).await?;
        let (activity, mut heads) = (self.session.permit.activity.clone(), shared.log.head());
        let mut cancel = pin!(activity.cancel.notified());
        let (mut batches, mut delivered) = (0, Lsn::ZERO);
        let failed_over = || {
            let message =
                "the primary failed over while this statement read the slot; run it again";
            Failure::error(SqlState::SERIALIZATION_FAILURE, message)
        };
        let through = loop {
            let running = check_running(&heads.borrow_and_update());
            let (batch, read, text);
            (batch, read, text, pump, rows) = blocking(move || {
                let (batch, read) = pump.batch_in(&mut rows);
                let text = rows.take_text(&batch.messages);
                (batch, read, text, pump, rows)
            })
            .await;
            let read = read?;
            if cancel.as_mut().now_or_never().is_some() {
                return Err(cancelled());
            }
            if !text.is_empty() {
                append(&mut self.relay.backend, &cursor, &text).await?;
                lease.count(batch.transactions, batch.messages.len() as u64);
                (batches, delivered) = (batches + 1, delivered.max(batch.delivered));
            }
            match read {
                LogRead::More => {}
                LogRead::Switched => return Err(failed_over()),
                LogRead::CaughtUp if pump.is_at_limit() => break batch.through,
                LogRead::CaughtUp => {
                    running?;
                    let changed = heads.changed().map(|_| Ok(()));
                    self.session.cancellable(changed).await?;
                }
            }
        };
        let backend = &mut self.relay.backend;
        backend.query_value(&format!("SET {BATCH} = ''")).await?;
        (backend.query_value(&format!("MOVE ABSOLUTE 0 FROM \"{cursor}\""))).await?;

        // What a client has seen must be on disk first, should a failover undo it.
        let noted = lease.update_in_memory(|slot| {
            (slot.timeline == timeline).then(|| slot.send(delivered, through))
        });
        noted.ok_or_else(failed_over)?;
        save_if_room(&lease).await?;
        let answer = json!({ "call": call.recorded, "cursor": cursor, "batches": batches, "encoding": encoding.name() });
        Ok(LoadedChanges {
            call: call.recorded.clone(),
            cursor,
            answer: Some(answer),
            portal: None,
            span: SlotSpan {
                slot: name,
                timeline,
                from,
                through,
            },
        })
    }

    /// Returns the encoder for a call, and the encoding of its output if that is text.
    async fn encoder(
        &mut self,
        call: &Call,
        binary: bool,
        lease: &Lease,
    ) -> Result<(Encoder, Encoding), Failure> {
        let unsupported = |message: &str| Failure::error(SqlState::FEATURE_NOT_SUPPORTED, message);
        if call.recorded.get("options").is_some_and(|it| it.is_null()) {
            return Err(Failure::error(
                SqlState::NULL_VALUE_NOT_ALLOWED,
                "options array must not be null",
            ));
        }
        let words: Vec<Option<String>> = call.optional("options")?.unwrap_or_default();
        let words: Option<Vec<_>> = words.into_iter().collect();
        let words = words.ok_or_else(|| unsupported("array must not contain nulls"))?;
        let (pairs, []) = words.as_chunks() else {
            return Err(unsupported("array must have even number of elements"));
        };
        let options: Vec<_> = pairs
            .iter()
            .cloned()
            .map(|[name, value]| (name, Some(value)))
            .collect();

        let (slot, backend) = (lease.slot(), &mut self.relay.backend);
        let plugin = slot.logical.map(|it| it.plugin).unwrap_or_default();
        let encoding = match plugin.as_str() {
            "pgoutput" if !binary => {
                return Err(unsupported(&format!(
                    "logical decoding output plugin \"pgoutput\" produces binary output, but function \"{}(name,pg_lsn,integer,text[])\" expects textual data",
                    call.name
                )));
            }
            "waltee" => Encoding::UTF8,
            _ => self.session.database()?.encoding,
        };
        let path = backend.query_value("SHOW search_path").await?;
        let path = resolve_search_path(&path.unwrap_or_default(), &self.session.login.user);
        let reader = (backend.dialect().client_encoding, path);
        let (_, encoder) = self
            .session
            .check_options(lease, slot.position, options, reader)?;
        Ok((encoder, encoding))
    }
}

/// Declares a cursor whose next row is always the value that [`BATCH`] has when it is first fetched.
async fn declare(backend: &mut Backend, cursor: &str) -> Result<(), Failure> {
    let next = format!("SELECT current_setting('{BATCH}')");
    let declare = format!(
        "DECLARE \"{cursor}\" SCROLL CURSOR FOR \
         WITH RECURSIVE batches (batch) AS ({next} UNION ALL {next} FROM batches) TABLE batches"
    );
    backend.query_value(&format!("SET {BATCH} = ''")).await?;
    backend.query_value(&declare).await.map(drop)
}

async fn append(backend: &mut Backend, cursor: &str, batch: &str) -> Result<(), Failure> {
    let set = format!("SELECT set_config('{BATCH}', $1, false) IS NULL");
    backend
        .query_with(set.as_bytes(), &[batch.as_bytes()])
        .await?;
    let fetch = format!("MOVE NEXT FROM \"{cursor}\"");
    backend.query_value(&fetch).await.map(drop)
}

impl Rows {
    /// Returns the batch for `messages`: `lsn,xid,base64` for each, with spaces in between.
    fn take_text(&mut self, messages: &[u8]) -> String {
        let (mut text, mut start) = (String::new(), 0);
        for (lsn, xid, end) in self.index.drain(..) {
            text += &format!("{lsn},{xid},");
            // A message that was too large has been cut off, and its batch has failed.
            BASE64_STANDARD.encode_string(messages.get(start..end).unwrap_or_default(), &mut text);
            text.push(' ');
            start = end;
        }
        text.pop();
        self.ended = 0;
        text
    }
}

impl Sink for Rows {
    fn buffer(&mut self) -> &mut Vec<u8> {
        &mut self.buffer
    }

    fn open(&mut self, lsn: Lsn) {
        self.open = lsn;
    }

    fn close(&mut self, _: usize) {
        self.index
            .push((self.open, Xid::INVALID, self.buffer.len()));
        self.wanted = self.wanted.map(|it| it - 1);
    }
}

impl Framing for Rows {
    /// A stream gives no position with a message that leads up to another, and a row has that one's.
    fn end_entry(&mut self, lsn: Lsn, xid: Xid) {
        for row in &mut self.index[self.ended..] {
            (row.0, row.1) = (if row.0 == Lsn::ZERO { lsn } else { row.0 }, xid);
        }
        self.ended = self.index.len();
    }

    fn is_satisfied(&self) -> bool {
        self.wanted.is_some_and(|it| it <= 0)
    }
}
