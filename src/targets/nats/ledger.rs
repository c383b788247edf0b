//! Which messages the stream has already.
//!
//! JetStream drops a repeated id only within its duplicate window, and waltee may be away for
//! longer. So it notes on disk how far the stream had acknowledged, and after a failure reads back
//! what the stream has taken since. The window is left to cover what was still on its way.

use std::collections::BTreeSet;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use tracing::warn;

use super::jetstream::Stream;
use super::naming::Id;
use super::{NatsConfig, away};
use crate::store::disk::{self, Format};
use crate::targets::lines::Line;
use crate::targets::{Halt, Obstacle, Worker};
use crate::wal::Lsn;

const NOTE: Format = Format {
    name: "nats-target",
    version: 1,
};
/// Far more than is published between two notes, but for the parts of one huge change.
const MOST_READ_BACK: usize = 1 << 18;

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Note {
    stream: String,
    /// Every message up to this one is stored,
    through: Option<Id>,
    /// and any later one that is stored has a higher sequence number than this.
    sequence: u64,
}

pub struct Ledger {
    path: PathBuf,
    saved: Note,
    /// The last message that is stored or on its way, with all before it.
    through: Option<Id>,
    /// Later ones that are stored. There may be gaps between them.
    ahead: BTreeSet<Id>,
}

impl Ledger {
    /// The target's messages fit `subjects`, and their ids begin with `prefix`.
    pub async fn open(
        worker: &Worker,
        config: &NatsConfig,
        stream: &mut Stream<'_>,
        subjects: &str,
        prefix: &str,
    ) -> Result<Self, Halt> {
        let dir = worker.source.dir.path().join("targets");
        let path = dir.join(&worker.config.name);
        let found: Option<Note> = NOTE.load(&path).map_err(|error| {
            Halt::stop(
                error,
                "remove it and run waltee target retry, which may repeat some messages",
            )
        })?;
        let mut note = found
            .filter(|it| it.stream == config.stream)
            .unwrap_or(Note {
                stream: config.stream.clone(),
                through: None,
                sequence: stream.sequence,
            });
        if stream.sequence < note.sequence {
            warn!(
                "the stream {} ends at message {}, though it had acknowledged {}: it was made anew or has lost messages, and they are not published again",
                config.stream, stream.sequence, note.sequence
            );
            note.sequence = stream.sequence;
        }
        let (mut ahead, mut sequence) = (BTreeSet::new(), note.sequence);
        for _ in 0..MOST_READ_BACK {
            let Some((next, id)) = stream.next_after(sequence, subjects).await.map_err(away)?
            else {
                break;
            };
            let id = id.strip_prefix(prefix).and_then(Id::parse);
            ahead.extend(id.filter(|&it| Some(it) > note.through));
            sequence = next;
        }

        // The slot cannot tell of orphans that were published but not yet confirmed.
        let history = worker.source.spool.history();
        let undone = |id: &Id| history.timeline_at(id.lsn) != id.timeline;
        if let Some(orphan) = note.through.iter().chain(&ahead).find(|it| undone(it)) {
            let obstacle = Obstacle::Fork(history.timeline());
            if worker.skip.get() != Some(obstacle) {
                let cause = format!(
                    "a failover has undone transactions that were published, such as the one at {}",
                    orphan.lsn
                );
                let remedy = "tell the consumers, and go on with waltee target skip";
                return Err(Halt::stop(cause, remedy).at(obstacle));
            }
            if let Some(through) = note.through.filter(undone) {
                let fork = worker.source.spool.fork_from(through.timeline);
                let lsn = Lsn(fork.unwrap_or_default().0.saturating_sub(1));
                let timeline = history.timeline_at(lsn);
                note.through = Some(Id::new(timeline, lsn, Line::Commit, 0));
            }
            note.sequence = stream.sequence;
            ahead.retain(|it| !undone(it));
        }
        disk::create_dir(&dir).map_err(Halt::waiting)?;
        NOTE.save(&path, &note).map_err(Halt::waiting)?;
        Ok(Self {
            path,
            through: note.through,
            saved: note,
            ahead,
        })
    }

    /// Whether the message is yet to be published, which the caller then does. Ids must ascend.
    pub fn admit(&mut self, id: Id) -> bool {
        if Some(id) <= self.through {
            return false;
        }
        self.through = Some(id);
        while self.ahead.first().is_some_and(|&it| it < id) {
            self.ahead.pop_first();
        }
        !self.ahead.remove(&id)
    }

    /// Blocks. It is called when the stream has acknowledged all that was admitted.
    pub fn save(&mut self, sequence: u64) -> Result<(), Halt> {
        if self.through != self.saved.through {
            self.saved.through = self.through;
            if self.ahead.is_empty() {
                self.saved.sequence = sequence;
            }
            NOTE.save(&self.path, &self.saved).map_err(Halt::waiting)?;
        }
        Ok(())
    }
}
