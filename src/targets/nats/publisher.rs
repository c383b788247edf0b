//! Publishing lines in batches. A position is confirmed only when the stream has acknowledged
//! every message before it.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use tokio::time::sleep;

use super::acked::AckedIds;
use super::jetstream::{JetStream, unavailable};
use super::naming::{self, MessageId};
use crate::change::Transaction;
use crate::store::TimelineHistory;
use crate::targets::NatsConfig;
use crate::targets::feed::Feed;
use crate::targets::filter::Audience;
use crate::targets::halt::Result;
use crate::targets::output::{BatchEnd, FeedOutput, Line, drive};
use crate::targets::worker::{FeedProgress, Worker};

/// A batch ends at this many messages or bytes.
const BATCH_MESSAGES: usize = 1024;
const BATCH_BYTES: usize = 1 << 20;
/// The acknowledged ids are saved after this long, or this many messages.
const SAVE_INTERVAL: Duration = Duration::from_secs(1);
const SAVE_MESSAGES: usize = 8192;

struct Publisher<'a> {
    stream: JetStream<'a>,
    acked: AckedIds,
    history: TimelineHistory,
    subject_prefix: String,
    id_prefix: String,
    /// When `acked` was last saved, and how many messages were acknowledged since.
    saved_at: Instant,
    unsaved: usize,
}

pub async fn run(worker: &Worker, config: &NatsConfig) -> Result<Infallible> {
    let source = naming::token(&worker.source.name);
    let subject_prefix = format!("{}.{source}", config.subject);
    let id_prefix = format!("{}:{source}:", worker.config.name);
    let subjects = format!("{subject_prefix}.>");
    let mut stream = JetStream::open(config, true).await.map_err(unavailable)?;
    let feed = Feed::open(worker, worker.slot.position(), Audience::Reader).await?;
    let publisher = Publisher {
        acked: AckedIds::open(worker, config, &mut stream, &subjects, &id_prefix).await?,
        history: worker.source.spool.history(),
        stream,
        subject_prefix,
        id_prefix,
        saved_at: Instant::now(),
        unsaved: 0,
    };
    drive(worker, feed, publisher).await
}

impl FeedOutput for Publisher<'_> {
    fn write(&mut self, txn: &Transaction, line: Line, json: &[u8]) -> Result<()> {
        let timeline = self.history.timeline_at(txn.lsn);
        for (copy, subject) in (0..).zip(naming::subjects(&self.subject_prefix, txn, line)) {
            let id = MessageId::new(timeline, txn.lsn, line, copy);
            let text = self.id_text(id);
            if json.len() > self.stream.max_body(&text, "") {
                self.publish_parts(&subject, id, json);
            } else if self.acked.admit(id) {
                self.stream.publish(&subject, &text, "", json);
            }
        }
        Ok(())
    }

    fn is_full(&self, _: bool) -> bool {
        let bytes = self.stream.connection.queued_bytes();
        self.stream.unacknowledged >= BATCH_MESSAGES || bytes >= BATCH_BYTES
    }

    async fn flush(&mut self, read: FeedProgress, end: BatchEnd) -> Result<Option<FeedProgress>> {
        self.unsaved += self.stream.unacknowledged;
        self.stream.await_acks().await.map_err(unavailable)?;
        let due = self.unsaved >= SAVE_MESSAGES || self.saved_at.elapsed() >= SAVE_INTERVAL;
        if due || end == BatchEnd::Stopped {
            self.acked.save(self.stream.sequence)?;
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
    /// Splits a line that is too long for one message. A part's id says where it ends,
    /// so none is lost if the limit changes before a retry.
    fn publish_parts(&mut self, subject: &str, last: MessageId, json: &[u8]) {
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
            if self.acked.admit(id) {
                (self.stream).publish(subject, &self.id_text(id), &headers(offset), part);
            }
        }
    }

    fn id_text(&self, id: MessageId) -> String {
        format!("{}{id}", self.id_prefix)
    }
}
