//! Sharing framed messages among the streams that have the same options.
//!
//! The first stream to need the batch at a position makes it, and leaves it for the others together
//! with the [`Pump`], which whoever needs the next batch takes over. Only the last few batches are
//! kept, so a stream that falls behind gets a pump of its own and delays nobody. A batch that ends
//! within a transaction is not shared.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::pump::{Batch, LARGE_BATCH_SIZE, Pump, PumpSource, Pumped};
use super::{Failure, blocking};
use crate::format::{self, Consumer, Encoder};
use crate::store::{LogHead, LogRead};
use crate::wal::{Lsn, Timeline};
use crate::wire::SqlError;

const KEPT_BATCHES: usize = 64;
/// After a transaction too large to share, a stream keeps its own pump for so many bytes. A new
/// one has to read a file of the log from its start, which must not happen for each such transaction.
const UNSHARED_BYTES: usize = 32 << 20;

/// All that decides what a consumer is sent.
pub struct StreamOptions {
    pub plugin: String,
    pub options: Vec<(String, Option<String>)>,
    pub consumer: Consumer,
}

/// The groups of one source's streams.
pub struct FanOut {
    pub(super) source: PumpSource,
    groups: Mutex<Vec<Weak<Group>>>,
}

/// The streams with the same options. Each holds one reference to it.
struct Group {
    source: PumpSource,
    options: StreamOptions,
    /// The batches that some member has yet to take, in the order in which they were asked for.
    recent: Mutex<VecDeque<Arc<SharedBatch>>>,
}

struct SharedBatch {
    start: (Timeline, Lsn),
    /// The batch and the pump after it, or `None` if it turned out not to be fit for sharing.
    made: OnceCell<Option<(Batch, IdlePump)>>,
    times_taken: AtomicUsize,
}

/// A pump that the first to need it takes.
type IdlePump = Arc<Mutex<Option<Pump>>>;

/// One stream's source of batches.
pub struct Member {
    group: Arc<Group>,
    timeline: Timeline,
    position: Lsn,
    is_in_transaction: bool,
    /// What is left of [`UNSHARED_BYTES`].
    unshared_bytes: usize,
    /// It stands at `position`. Within a transaction no other member has it.
    pump: IdlePump,
}

impl StreamOptions {
    pub fn encoder(&self) -> Result<Encoder, SqlError> {
        format::open(&self.plugin, &self.options, self.consumer.clone())
    }

    /// The major and the redaction are the source's, and so the same for all.
    fn gives_same_stream(&self, other: &Self) -> bool {
        let (a, b) = (&self.consumer, &other.consumer);
        (&self.plugin, &self.options, &a.search_path)
            == (&other.plugin, &other.options, &b.search_path)
            && (a.database, a.client_encoding, a.two_phase_from)
                == (b.database, b.client_encoding, b.two_phase_from)
    }
}

impl FanOut {
    pub fn new(source: PumpSource) -> Self {
        let groups = Mutex::default();
        Self { source, groups }
    }

    pub(super) fn join(&self, options: StreamOptions, timeline: Timeline, position: Lsn) -> Member {
        let mut groups = self.groups.lock();
        groups.retain(|it| it.strong_count() > 0);
        let mut known = groups.iter().filter_map(Weak::upgrade);
        let known = known.find(|it| it.options.gives_same_stream(&options));
        let group = known.unwrap_or_else(|| {
            let (source, recent) = (self.source.clone(), Mutex::default());
            let group = Arc::new(Group {
                source,
                options,
                recent,
            });
            groups.push(Arc::downgrade(&group));
            group
        });
        Member {
            group,
            timeline,
            position,
            is_in_transaction: false,
            unshared_bytes: 0,
            pump: IdlePump::default(),
        }
    }
}

impl Member {
    pub fn restart(&mut self, timeline: Timeline, position: Lsn) {
        (self.timeline, self.position) = (timeline, position);
        (self.is_in_transaction, self.pump) = (false, IdlePump::default());
    }

    /// Returns the next batch. It says `CaughtUp` only if that reaches `head`. If this is cancelled,
    /// the member cannot go on.
    pub async fn next(&mut self, head: &LogHead) -> Pumped {
        let members = Arc::strong_count(&self.group);
        let is_current =
            [head.timeline, self.group.source.spool.head().timeline] == [self.timeline; 2];
        if members == 1 {
            self.group.recent.lock().clear();
        }
        if members == 1 || self.unshared_bytes > 0 || !is_current {
            return self.make(None).await;
        } else if self.position >= head.decoded {
            let through = self.position;
            return (
                Batch {
                    through,
                    ..Batch::default()
                },
                Ok(LogRead::CaughtUp),
            );
        }
        let (recent, limit) = self.group.batch_at((self.timeline, self.position));
        let mut own = None;
        let made = recent.made.get_or_init(|| async {
            let (batch, end) = own.insert(self.make(Some(limit)).await);
            let is_shareable = matches!(end, Ok(LogRead::More | LogRead::CaughtUp))
                && !self.is_in_transaction
                && batch.through > recent.start.1
                && batch.messages.len() <= LARGE_BATCH_SIZE;
            is_shareable.then(|| (batch.clone(), self.pump.clone()))
        });
        let made = made.await;
        if made.is_none() || recent.times_taken.fetch_add(1, Relaxed) + 1 >= members {
            self.group
                .recent
                .lock()
                .retain(|it| !Arc::ptr_eq(it, &recent));
        }
        match (own, made) {
            (Some(own), _) => own,
            (None, None) => self.make(None).await,
            (None, Some((batch, pump))) => {
                (self.position, self.pump) = (batch.through, pump.clone());
                match batch.through >= head.decoded {
                    true => (batch.clone(), Ok(LogRead::CaughtUp)),
                    false => (batch.clone(), Ok(LogRead::More)),
                }
            }
        }
    }

    /// Makes the next batch. With `shared_until` it is meant for sharing, and ends there at the latest.
    async fn make(&mut self, shared_until: Option<Lsn>) -> Pumped {
        let idle = self.pump.lock().take();
        let mut pump = match idle.map_or_else(|| self.new_pump(), Ok) {
            Ok(pump) => pump,
            Err(failure) => return (Batch::default(), Err(failure)),
        };
        pump.set_limit(shared_until.unwrap_or(Lsn::MAX));
        let pumping = blocking(move || (pump.batch(shared_until.is_some()), pump));
        let ((batch, mut end), pump) = pumping.await;
        if pump.is_at_limit() && matches!(end, Ok(LogRead::CaughtUp)) {
            end = Ok(LogRead::More);
        }
        (self.position, self.is_in_transaction) = (batch.through, pump.is_in_transaction());
        self.unshared_bytes = match self.is_in_transaction {
            true => UNSHARED_BYTES,
            false => self.unshared_bytes.saturating_sub(batch.messages.len()),
        };
        self.pump = Arc::new(Mutex::new(Some(pump)));
        (batch, end)
    }

    fn new_pump(&self) -> Result<Pump, Failure> {
        let encoder = self.group.options.encoder()?;
        Ok(Pump::new(
            &self.group.source,
            encoder,
            self.timeline,
            self.position,
        ))
    }
}

impl Group {
    /// Returns the batch that begins at `start`, which may have yet to be made. It should then end
    /// where another begins or ends, so that its maker falls in with the others.
    fn batch_at(&self, start: (Timeline, Lsn)) -> (Arc<SharedBatch>, Lsn) {
        let mut recent = self.recent.lock();
        let bounds = recent
            .iter()
            .filter(|it| it.start.0 == start.0)
            .flat_map(|it| {
                let made = it.made.get().and_then(Option::as_ref);
                [it.start.1, made.map_or(Lsn::ZERO, |it| it.0.through)]
            });
        let limit = bounds.filter(|&it| it > start.1).min().unwrap_or(Lsn::MAX);
        if let Some(found) = recent.iter().find(|it| it.start == start) {
            return (found.clone(), limit);
        }
        if recent.len() >= KEPT_BATCHES {
            recent.pop_front();
        }
        let (made, times_taken) = Default::default();
        let new = Arc::new(SharedBatch {
            start,
            made,
            times_taken,
        });
        recent.push_back(new.clone());
        (new, limit)
    }
}
