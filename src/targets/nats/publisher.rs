//! Publishing lines in batches. A position is confirmed only when the stream has acknowledged
//! every message before it.
//!
//! A stream that refuses one message may store the next. So wherever a refusal is to be expected, a
//! message is sent only when the one before it has been acknowledged.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::time::{Duration, Instant};

use tokio::time::sleep;

use super::acked::{AckedIds, GAP};
use super::jetstream::{JetStream, Message, Refusal, unavailable};
use super::naming::{self, MessageId};
use crate::change::Transaction;
use crate::store::{Ancestry, TimelineHistory};
use crate::targets::NatsConfig;
use crate::targets::TargetState;
use crate::targets::feed::Feed;
use crate::targets::filter::Audience;
use crate::targets::halt::{Halt, Result, Skippable};
use crate::targets::lines::{BatchEnd, FeedOutput, Line, LineFeeder};
use crate::targets::output::drive;
use crate::targets::worker::{FeedProgress, Worker};

/// A batch ends at this many messages or bytes.
const BATCH_MESSAGES: usize = 1024;
const BATCH_BYTES: usize = 1 << 20;
/// The acknowledged ids are saved after this long, or this many messages.
const SAVE_INTERVAL: Duration = Duration::from_secs(1);
const SAVE_MESSAGES: usize = 8192;
/// The stream's settings are read again after this long, and before a batch of this many messages.
const SETTINGS_INTERVAL: Duration = Duration::from_secs(1);
const LARGE_BATCH: usize = 16;
/// The server's own storage limit shows only by a refusal, and breaks the order if room is made
/// during that batch. So messages go one at a time for this long after a failure, and after clients
/// were seen to remove messages.
const UNBATCHED_FOR: Duration = Duration::from_secs(10);
/// A run's batches grow by one for this many acknowledgements, so that removals are seen early.
const ACKS_PER_GROWTH: usize = 8;
/// While the stream's readers make room within this time, a refused message is simply sent again.
const RESEND_FOR: Duration = Duration::from_secs(1);
const RESEND_PAUSE: Duration = Duration::from_millis(20);

struct Publisher<'a> {
    stream: JetStream<'a>,
    acked: AckedIds,
    history: TimelineHistory,
    ancestry: Ancestry,
    subject_prefix: String,
    id_prefix: String,
    /// When `acked` was last saved, and how many messages were acknowledged since.
    saved_at: Instant,
    unsaved: usize,
    /// The messages that are yet to be acknowledged, and the size of their bodies.
    queue: VecDeque<(MessageId, Message)>,
    queued_bytes: usize,
    settings_read_at: Instant,
    acked_at: Option<Instant>,
    acks: usize,
    unbatched_since: Option<Instant>,
}

pub async fn run(worker: &Worker, config: &NatsConfig) -> Result<Infallible> {
    let has_failed = matches!(worker.status.borrow().state, TargetState::Waiting(_));
    let source = naming::token(&worker.source.name);
    let subject_prefix = format!("{}.{source}", config.subject);
    let id_prefix = format!("{}:{source}:", worker.config.name);
    let subjects = format!("{subject_prefix}.>");
    let mut stream = JetStream::open(config, true).await.map_err(unavailable)?;
    let feed = Feed::open(worker, worker.slot.position(), Audience::Reader).await?;
    let mut publisher = Publisher {
        acked: AckedIds::open(worker, config, &mut stream, &subjects, &id_prefix).await?,
        history: worker.source.spool.history(),
        ancestry: worker.ancestry()?,
        stream,
        subject_prefix,
        id_prefix,
        saved_at: Instant::now(),
        unsaved: 0,
        queue: VecDeque::new(),
        queued_bytes: 0,
        settings_read_at: Instant::now(),
        acked_at: None,
        acks: 0,
        unbatched_since: has_failed.then(Instant::now),
    };
    if worker.skip() == Some(Skippable::Cluster) {
        LineFeeder::new(worker).write_gap(feed.position().lsn, GAP, &mut publisher)?;
        publisher.flush(feed.progress(), BatchEnd::Stopped).await?;
        worker.state().skip = None;
    }
    drive(worker, feed, publisher).await
}

impl FeedOutput for Publisher<'_> {
    const LINE_END: &'static [u8] = b"";

    fn write(&mut self, txn: &Transaction, line: Line, json: &[u8]) -> Result<()> {
        let timeline = self.ancestry.continued_timeline(txn.lsn, &self.history);
        for (copy, subject) in (0..).zip(naming::subjects(&self.subject_prefix, txn, line)) {
            let id = MessageId::new(timeline, txn.lsn, line, copy);
            let text = self.id_text(id);
            if json.len() > self.stream.max_body(&text, "") {
                self.enqueue_parts(&subject, id, json);
            } else {
                self.enqueue(id, subject, text, String::new(), json);
            }
        }
        Ok(())
    }

    fn is_full(&self, _: bool) -> bool {
        self.queue.len() >= BATCH_MESSAGES || self.queued_bytes >= BATCH_BYTES
    }

    async fn flush(&mut self, read: FeedProgress, end: BatchEnd) -> Result<Option<FeedProgress>> {
        while !self.queue.is_empty() {
            self.publish_batch().await?;
            if !self.queue.is_empty() && self.saved_at.elapsed() >= SAVE_INTERVAL {
                self.acked.save()?;
                self.saved_at = Instant::now();
            }
        }
        let due = self.unsaved >= SAVE_MESSAGES || self.saved_at.elapsed() >= SAVE_INTERVAL;
        if due || end.must_be_durable() {
            self.acked.save_all(self.stream.sequence)?;
            (self.saved_at, self.unsaved) = (Instant::now(), 0);
        }
        Ok(Some(read))
    }

    async fn wait(&mut self) -> Result<()> {
        tokio::select! {
            error = self.stream.connection.idle() => Err(unavailable(error)),
            () = sleep(SAVE_INTERVAL), if self.unsaved > 0 => Ok(()),
        }
    }
}

impl Publisher<'_> {
    /// Sends the first messages of the queue, and takes them off it if the stream stores them.
    async fn publish_batch(&mut self) -> Result<()> {
        if self.batch_length() >= LARGE_BATCH
            || self.settings_read_at.elapsed() >= SETTINGS_INTERVAL
        {
            if self.stream.refresh().await.map_err(unavailable)? {
                return Err(Halt::Retry);
            }
            self.settings_read_at = Instant::now();
            if self.stream.is_drained {
                self.unbatched_since = Some(Instant::now());
            }
        }
        let count = self.batch_length();
        let batch = self.queue.range(..count).map(|(_, message)| message);
        for message in batch.clone() {
            (self.stream.require_subject(&message.subject)).map_err(unavailable)?;
        }
        if let Some(refusal) = self.stream.publish(batch).await.map_err(unavailable)? {
            return self.await_room(refusal, count).await;
        }
        for (id, message) in self.queue.drain(..count) {
            self.acked.acknowledge(id);
            self.queued_bytes -= message.body.len();
        }
        self.unsaved += count;
        self.acks += count;
        self.acked_at = Some(Instant::now());
        Ok(())
    }

    fn batch_length(&self) -> usize {
        let is_unbatched = (self.unbatched_since).is_some_and(|it| it.elapsed() < UNBATCHED_FOR);
        if is_unbatched || !self.stream.takes_batches() {
            return 1;
        }
        let mut bytes = 0;
        let batch = self
            .queue
            .iter()
            .take(BATCH_MESSAGES.min(1 + self.acks / ACKS_PER_GROWTH))
            .take_while(|(_, message)| {
                let has_room = bytes < BATCH_BYTES;
                bytes += message.body.len();
                has_room
            });
        batch.count()
    }

    /// Pauses before a lone message is sent again, or else ends the run.
    async fn await_room(&mut self, refusal: Refusal, batch_length: usize) -> Result<()> {
        if refusal.overtaken {
            let reason = refusal.reason;
            let cause = format!("{reason:#}, and it has stored others that may be later ones");
            let remedy = "tell the consumers that messages come out of order, which their ids show, then run waltee target retry";
            return Err(Halt::stop(cause, remedy));
        }
        if batch_length > 1 || self.acked_at.is_none_or(|it| it.elapsed() >= RESEND_FOR) {
            return Err(unavailable(refusal.reason));
        }
        self.unbatched_since = Some(Instant::now());
        sleep(RESEND_PAUSE).await;
        Ok(())
    }

    /// Adds a message to the queue, unless the stream has it. `text` is its id in full.
    fn enqueue(
        &mut self,
        id: MessageId,
        subject: String,
        text: String,
        headers: String,
        body: &[u8],
    ) {
        if self.acked.admit(id) {
            self.queued_bytes += body.len();
            let message = Message {
                subject,
                id: text,
                headers,
                body: body.to_vec(),
            };
            self.queue.push_back((id, message));
        }
    }

    /// Splits a line that is too long for one message. A part's id says where it ends,
    /// so none is lost if the limit changes before a retry.
    fn enqueue_parts(&mut self, subject: &str, last: MessageId, json: &[u8]) {
        let total = json.len();
        let headers = |offset| format!("Waltee-Offset: {offset}\r\nWaltee-Length: {total}\r\n");
        let id = |end| MessageId {
            end: end as u64,
            ..last
        };
        let longest_id = self.id_text(id(total));
        let room = self.stream.max_body(&longest_id, &headers(total)).max(1);
        for (offset, part) in (0..).step_by(room).zip(json.chunks(room)) {
            let end = offset + part.len();
            let id = if end == total { last } else { id(end) };
            self.enqueue(
                id,
                subject.to_owned(),
                self.id_text(id),
                headers(offset),
                part,
            );
        }
    }

    fn id_text(&self, id: MessageId) -> String {
        format!("{}{id}", self.id_prefix)
    }
}
