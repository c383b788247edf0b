//! `kind = "nats"`: one JetStream message for each JSON line.
//!
//! Messages go out in batches. A position is confirmed only when the stream has acknowledged
//! every message before it.

mod connection;
mod jetstream;
mod ledger;
mod naming;
mod server;

use std::convert::Infallible;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use tokio::task::yield_now;
use tokio::time::sleep;

use self::jetstream::Stream;
use self::ledger::Ledger;
use self::naming::Id;
use self::server::Server;
use super::lines::{Line, Lines};
use super::{Feed, Halt, Item, Worker};
use crate::change::Transaction;
use crate::store::TimelineHistory;

/// A batch ends at this many messages, bytes, or entries of the log.
const BATCH_MESSAGES: usize = 1024;
const BATCH_BYTES: usize = 1 << 20;
const BATCH_ENTRIES: usize = 16_384;
/// The ledger is saved after this long, or this many messages.
const SAVE_INTERVAL: Duration = Duration::from_secs(1);
const SAVE_MESSAGES: usize = 8192;

#[derive(Clone, Debug)]
pub struct NatsConfig {
    pub servers: Vec<Server>,
    pub tls_root_cert: Option<PathBuf>,
    pub stream: String,
    /// What every subject starts with.
    pub subject: String,
}

impl NatsConfig {
    /// Logs in and asks about the stream, but creates and publishes nothing.
    pub async fn probe(&self) -> anyhow::Result<()> {
        Stream::open(self, false).await.map(drop)
    }
}

pub(super) async fn run(worker: &Worker, config: &NatsConfig) -> Result<Infallible, Halt> {
    let source = naming::token(&worker.source.name);
    let stem = format!("{}.{source}", config.subject);
    let prefix = format!("{}:{source}:", worker.config.name);
    let mut stream = Stream::open(config, true).await.map_err(away)?;
    let mut feed = Feed::open(worker, worker.confirmed()).await?;
    let ledger = Ledger::open(worker, config, &mut stream, &format!("{stem}.>"), &prefix).await?;
    let mut publisher = Publisher {
        history: worker.source.spool.history(),
        stream,
        ledger,
        stem,
        prefix,
    };
    let mut lines = Lines::new(&worker.source);
    let (mut saved, mut unsaved, mut time) = (Instant::now(), 0, None);
    loop {
        let mut read = || {
            for _ in 0..BATCH_ENTRIES {
                let deliver = |item: Item| {
                    if let Item::End(txn) = item {
                        time = Some(txn.time);
                    }
                    lines.write(item, |txn, line, json| {
                        publisher.publish(txn, line, json);
                        Ok(())
                    })
                };
                if !feed.step(deliver)? {
                    return Ok(false);
                } else if publisher.is_full() {
                    break;
                }
            }
            Ok(true)
        };
        let more: Result<_, Halt> = read();
        let Publisher { stream, ledger, .. } = &mut publisher;
        // What came before an obstacle is delivered.
        if let Ok(_) | Err(Halt::Stopped(_)) = more {
            unsaved += stream.unsettled;
            stream.settle().await.map_err(away)?;
            if more.is_err() || unsaved >= SAVE_MESSAGES || saved.elapsed() >= SAVE_INTERVAL {
                ledger.save(stream.sequence)?;
                (saved, unsaved) = (Instant::now(), 0);
            }
            worker.confirm(feed.position(), time);
        }
        if more? {
            yield_now().await;
            continue;
        }
        tokio::select! {
            woken = feed.wait() => woken?,
            error = stream.connection.idle() => return Err(away(error)),
            () = sleep(SAVE_INTERVAL), if unsaved > 0 => {}
        }
    }
}

struct Publisher<'a> {
    stream: Stream<'a>,
    ledger: Ledger,
    history: TimelineHistory,
    /// What the source's subjects and ids start with.
    stem: String,
    prefix: String,
}

impl Publisher<'_> {
    fn is_full(&self) -> bool {
        self.stream.unsettled >= BATCH_MESSAGES || self.stream.connection.backlog() >= BATCH_BYTES
    }

    fn publish(&mut self, txn: &Transaction, line: Line, json: &[u8]) {
        let timeline = self.history.timeline_at(txn.lsn);
        for (copy, subject) in (0..).zip(naming::subjects(&self.stem, txn, line)) {
            let id = Id::new(timeline, txn.lsn, line, copy);
            let text = self.spell(id);
            if json.len() > self.stream.room(&text, "") {
                self.publish_parts(&subject, id, json);
            } else if self.ledger.admit(id) {
                self.stream.publish(&subject, &text, "", json);
            }
        }
    }

    /// A part is named by where it ends, so none is lost if the limit changes before a retry.
    fn publish_parts(&mut self, subject: &str, last: Id, json: &[u8]) {
        let total = json.len();
        let headers = |offset| format!("Waltee-Offset: {offset}\r\nWaltee-Length: {total}\r\n");
        let id = |end| Id {
            end: end as u64,
            ..last
        };
        let room = self
            .stream
            .room(&self.spell(id(total)), &headers(total))
            .max(1);
        for (offset, part) in (0..).step_by(room).zip(json.chunks(room)) {
            let end = offset + part.len();
            let id = if end == total { last } else { id(end) };
            if self.ledger.admit(id) {
                (self.stream).publish(subject, &self.spell(id), &headers(offset), part);
            }
        }
    }

    fn spell(&self, id: Id) -> String {
        format!("{}{id}", self.prefix)
    }
}

fn away(error: anyhow::Error) -> Halt {
    Halt::waiting(format!("cannot publish to NATS: {error:#}"))
}
