//! Which messages the stream has already.
//!
//! JetStream drops a repeated id only within its duplicate window, and waltee may be away for
//! longer. So it notes on disk how far the stream had acknowledged, and after a failure reads back
//! what the stream has taken since. The window is left to cover what was still on its way.
//!
//! A stream may have removed some of those messages. One that is left can show that they were
//! stored, and they are then not published again, which would put them after later ones.

use std::collections::BTreeSet;
use std::path::PathBuf;

use tracing::warn;

use super::jetstream::{JetStream, unavailable};
use super::naming::MessageId;
use super::stored::{NOTE_FORMAT, StoredNote};
use crate::store::disk;
use crate::targets::NatsConfig;
use crate::targets::halt::{Halt, Result, Skippable};
use crate::targets::lines::Line;
use crate::targets::worker::Worker;
use crate::wal::Lsn;

/// Far more than is published between two notes, but for the parts of one huge change.
const MOST_READ_BACK: usize = 1 << 18;
pub const GAP: &str = "the stream's last message is from before the source's change log starts, so the source may be another cluster now";

pub struct AckedIds {
    path: PathBuf,
    saved: StoredNote,
    /// The last message that is stored or on its way, with all before it.
    through: Option<MessageId>,
    /// The last message that the stream has acknowledged, with all before it.
    acked: Option<MessageId>,
    /// Later ones that are stored. There may be gaps between them.
    ahead: BTreeSet<MessageId>,
}

impl AckedIds {
    /// The target's messages fit `subjects`, and their ids begin with `prefix`.
    pub async fn open(
        worker: &Worker,
        config: &NatsConfig,
        stream: &mut JetStream<'_>,
        subjects: &str,
        prefix: &str,
    ) -> Result<Self> {
        let (source, database) = (&worker.source, worker.slot.database());
        let dir = source.dir.targets();
        let path = dir.join(&worker.config.name);
        let remedy = "remove it and run waltee target retry, which may repeat some messages";
        let found = (NOTE_FORMAT.load(&path)).map_err(|error| Halt::stop(error, remedy))?;
        let found = found.filter(|it: &StoredNote| it.stream == config.stream);
        if found.is_none() {
            let last = stream.last(subjects).await.map_err(unavailable)?;
            let last = last.and_then(|it| MessageId::parse(it.id.strip_prefix(prefix)?));
            if last.is_some_and(|it| Some(it.lsn) < source.log.start()) {
                worker.pass_gap(GAP.into())?;
            }
        }
        let mut note = found.unwrap_or(StoredNote {
            stream: config.stream.clone(),
            through: None,
            sequence: stream.sequence,
        });
        let mut through = note.through.map(MessageId::from_stored);
        if stream.sequence < note.sequence {
            warn!(
                "the stream {} ends at message {}, though it had acknowledged {}: it was made anew or has lost messages, and they are not published again",
                config.stream, stream.sequence, note.sequence
            );
            note.sequence = stream.sequence;
        }
        let (mut ahead, mut sequence) = (BTreeSet::new(), note.sequence);
        for _ in 0..MOST_READ_BACK {
            let next = stream.next_after(sequence, subjects).await;
            let Some(message) = next.map_err(unavailable)? else {
                break;
            };
            if let Some(id) = message.id.strip_prefix(prefix).and_then(MessageId::parse) {
                if message.prior_acked {
                    through = through.max(Some(id));
                }
                ahead.insert(id);
            }
            sequence = message.sequence;
        }
        ahead.retain(|&it| Some(it) > through);
        if ahead.is_empty() {
            (note.through, note.sequence) = (through.map(MessageId::stored), sequence);
        }

        // The slot cannot tell of orphans that were published but not yet confirmed.
        let (history, ancestry) = (source.spool.history(), worker.ancestry()?);
        let undone_by = |id: &MessageId| {
            let timeline = ancestry.own_timeline(id.timeline, id.lsn)?;
            let failover = source.failover_since(timeline, database);
            failover.filter(|it| it.undid(id.lsn))
        };
        let is_orphan = |id: &MessageId| undone_by(id).is_some();
        if let Some(orphan) = through.iter().chain(&ahead).find(|it| is_orphan(it)) {
            let skippable = Skippable::Fork(history.timeline());
            if worker.skip() != Some(skippable) {
                let cause = format!(
                    "a failover has undone transactions that were published, such as the one at {}",
                    orphan.lsn
                );
                let remedy = "tell the consumers, and go on with waltee target skip";
                return Err(Halt::stop(cause, remedy).at(skippable));
            }
            if let Some(failover) = through.as_ref().and_then(undone_by) {
                let lsn = Lsn(failover.fork.0.saturating_sub(1));
                let timeline = ancestry.continued_timeline(lsn, &history);
                through = Some(MessageId::new(timeline, lsn, Line::Commit, 0));
            }
            (note.through, note.sequence) = (through.map(MessageId::stored), stream.sequence);
            ahead.retain(|it| !is_orphan(it));
        }
        disk::create_dir(&dir).map_err(Halt::waiting)?;
        NOTE_FORMAT.save(&path, &note).map_err(Halt::waiting)?;
        Ok(Self {
            path,
            through,
            acked: through,
            saved: note,
            ahead,
        })
    }

    /// Whether the message is yet to be published, which the caller then does. Ids must ascend.
    pub fn admit(&mut self, id: MessageId) -> bool {
        if Some(id) <= self.through {
            return false;
        }
        self.through = Some(id);
        while self.ahead.first().is_some_and(|&it| it < id) {
            self.ahead.pop_first();
        }
        let is_new = !self.ahead.remove(&id);
        if is_new && !self.ahead.is_empty() {
            warn!("the stream lacks the message {id} and has later ones, so it comes out of order");
        }
        is_new
    }

    /// Notes that the stream has acknowledged this message, and all before it.
    pub fn acknowledge(&mut self, id: MessageId) {
        self.acked = Some(id);
    }

    /// Saves the note. The stream must have acknowledged every message that was admitted.
    pub fn save_all(&mut self, sequence: u64) -> Result<()> {
        self.acked = self.through;
        match self.ahead.is_empty() {
            true => self.write(sequence),
            false => self.save(),
        }
    }

    /// Saves the note while messages are in flight or queued.
    pub fn save(&mut self) -> Result<()> {
        self.write(self.saved.sequence)
    }

    fn write(&mut self, sequence: u64) -> Result<()> {
        let through = self.acked.map(MessageId::stored);
        if (through, sequence) != (self.saved.through, self.saved.sequence) {
            let note = StoredNote {
                stream: self.saved.stream.clone(),
                through,
                sequence,
            };
            NOTE_FORMAT.save(&self.path, &note).map_err(Halt::waiting)?;
            self.saved = note;
        }
        Ok(())
    }
}

/// However a run ends, the next must not repeat what a work queue has handed out and removed.
impl Drop for AckedIds {
    fn drop(&mut self) {
        if let Err(error) = self.save() {
            warn!("{error}");
        }
    }
}
