//! Keeps a source's `exclude`, `columns` and `where` on the data that they name, through DDL, and
//! checks all the settings that name tables against the catalog.
//!
//! The decoder's thread reads the schema events of each stretch of the change log in which the
//! catalog changed, and adds them to a [`NameHistory`]. A reader that gets to such a stretch first
//! does that itself, so the history covers every transaction before anyone is given it.

mod inventory;
mod review;
mod stored;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::watch;

pub use self::inventory::{INVENTORY_QUERY, parse_inventory};
use self::stored::NAMES;
use crate::alerts::{AlertKind, Alerts};
use crate::catalog::Catalog;
use crate::change::Outcome;
use crate::format::note_names;
use crate::names::{Entry, NameHistory, Pattern, Redaction, Setting, SharedHistory};
use crate::store::{self, ChangeLog, Cursor, LogStatus, SourceDir, Spool, disk};
use crate::stored::Stores;
use crate::wal::{Lsn, Timeline};

/// A restart reads the change log of at most this much WAL again.
const SAVE_DISTANCE: u64 = 256 << 20;
/// The pause after a review of the catalog is this many times as long as that and its saving.
const REVIEW_PAUSE: u32 = 20;
/// A stalled decoder keeps a new target waiting this long. Unchecked entries withhold more.
const LONGEST_WAIT: Duration = Duration::from_secs(5);

/// Clones share everything.
#[derive(Clone)]
pub struct Withholding(Arc<Shared>);

struct Shared {
    path: PathBuf,
    log: ChangeLog,
    alerts: Alerts,
    /// Whether the decoder has anything to do here.
    active: AtomicBool,
    /// The history covers the transactions before this position.
    covered: AtomicU64,
    history: watch::Sender<Arc<NameHistory>>,
    /// Whether the present entries have been compared with the catalog.
    reviewed: watch::Sender<bool>,
    state: Mutex<State>,
}

/// The content of the file.
#[derive(Default)]
struct Record {
    timeline: Option<Timeline>,
    /// The schema events before this position have been read.
    scanned: Lsn,
    history: Arc<NameHistory>,
}

#[derive(Default)]
struct State {
    record: Record,
    entries: Vec<Entry>,
    /// Why the file cannot be used.
    damage: Option<String>,
    cursor: Option<Cursor>,
    /// The catalog's generation, and the end of the last stretch in which that changed.
    generation: Option<u64>,
    changed_until: Lsn,
    review_due: bool,
    next_review: Option<Instant>,
    /// What the file has been scanned to, or `None` if it lacks a change.
    saved: Option<Lsn>,
    save_failed: bool,
}

impl Withholding {
    /// Reads what the source has stored. Only [`Self::follow`] ever writes.
    pub fn open(dir: &SourceDir, log: ChangeLog, alerts: Alerts) -> Self {
        let (path, mut state) = (dir.names(), State::default());
        match NAMES.load_as::<stored::Record, Record>(&path) {
            Ok(record) => state.record = record.unwrap_or_default(),
            Err(error) => {
                state.damage = Some(format!(
                    "{error}, so what was renamed cannot be withheld; give exclude, columns and where the present names, remove the file, and restart waltee"
                ))
            }
        }
        Self(Arc::new(Shared {
            path,
            log,
            alerts,
            active: AtomicBool::new(false),
            covered: AtomicU64::new(0),
            history: watch::Sender::new(state.record.history.clone()),
            reviewed: watch::Sender::new(true),
            state: Mutex::new(state),
        }))
    }

    pub fn history(&self) -> SharedHistory {
        self.0.history.subscribe()
    }

    /// Returns the `exclude` with which the source last ran.
    pub fn stored_redaction(&self) -> Redaction {
        let history = self.0.history.borrow().clone();
        let exclude = (history.entries.keys()).filter(|(setting, _)| *setting == Setting::Exclude);
        Redaction {
            exclude: exclude.map(|(_, text)| Pattern::of_stored(text)).collect(),
            hex_types: Vec::new(),
            history: Some(self.history()),
        }
    }

    /// Takes the entries of the source and of all its targets, before any reader that has them.
    pub fn configure(&self, entries: Vec<Entry>) {
        let mut state = self.state();
        if state.entries == entries && state.generation.is_some() {
            return;
        }
        let State { record, .. } = &mut *state;
        if record.history.entries.is_empty() {
            (record.timeline, record.scanned) = (None, self.0.log.head().borrow().decoded);
        }
        let history = Arc::make_mut(&mut record.history);
        let changed = history.configure(&entries);
        if history.entries.is_empty() {
            *history = NameHistory::default();
            (state.damage, state.cursor) = (None, None);
        }
        state.saved = state.saved.filter(|_| !changed);
        (state.generation, state.next_review) = (None, None);
        self.0.reviewed.send_replace(entries.is_empty());
        state.entries = entries;
        (self.0.alerts).set(
            AlertKind::DataHeldBack,
            Vec::from_iter(state.damage.clone()),
        );
        self.0.active.store(true, Ordering::Release);
        self.publish(&state);
    }

    /// Makes the history cover the transaction at `lsn`, or all of the log if that ends sooner. It
    /// may block on the disk. After an error, nothing may be delivered.
    #[inline]
    pub fn cover(&self, lsn: Lsn) -> Result<()> {
        match lsn.0 < self.0.covered.load(Ordering::Acquire) {
            true => Ok(()),
            false => self.scan(&mut self.state()),
        }
    }

    /// Waits until the entries have been compared with the catalog.
    pub async fn reviewed(&self) {
        let mut reviewed = self.0.reviewed.subscribe();
        drop(tokio::time::timeout(LONGEST_WAIT, reviewed.wait_for(|it| *it)).await);
    }

    /// Waits until the history covers a snapshot at `lsn`, which may be ahead of the decoder.
    pub async fn cover_snapshot(&self, lsn: Lsn) -> Result<()> {
        if self.0.history.borrow().entries.is_empty() {
            return Ok(());
        }
        let mut heads = self.0.log.head();
        let stopped = |status: &LogStatus| matches!(status, LogStatus::Stopped(_));
        let head = heads.wait_for(|it| it.decoded >= lsn || stopped(&it.status));
        let head = head.await?.clone();
        if let (LogStatus::Stopped(reason), true) = (head.status, head.decoded < lsn) {
            bail!("what is withheld is not known at {lsn}, as {reason}");
        }
        let this = self.clone();
        tokio::task::spawn_blocking(move || this.cover(lsn)).await?
    }

    /// The decoder calls this with its catalog at `position`, before it publishes the log up to
    /// there. It has `resumed` if it has just started, or gone back for a failover.
    pub fn follow(&self, catalog: &Catalog, position: Lsn, spool: &Spool, resumed: bool) {
        if !self.0.active.load(Ordering::Acquire) {
            return;
        }
        let mut guard = self.state();
        let state = &mut *guard;
        if state.damage.is_some() {
            self.0.reviewed.send_replace(true);
            return;
        }
        let generation = Some(catalog.generation());
        if std::mem::replace(&mut state.generation, generation) != generation || resumed {
            (state.changed_until, state.review_due) = (position, true);
        }
        if !state.record.history.entries.is_empty() {
            self.advance(state, position, spool, resumed);
        }
        let started = Instant::now();
        if resumed || state.next_review.is_none_or(|it| it <= started) {
            if std::mem::take(&mut state.review_due) {
                self.review(state, catalog, position);
            }
            self.save(state);
            state.next_review = Some(started + started.elapsed() * REVIEW_PAUSE);
        }
        let has_work = !state.entries.is_empty() || state.save_failed;
        self.0.active.store(has_work, Ordering::Release);
    }

    fn advance(&self, state: &mut State, position: Lsn, spool: &Spool, resumed: bool) {
        let (record, timeline) = (&mut state.record, spool.head().timeline);
        if resumed {
            (record.scanned, state.cursor) = (record.scanned.min(position), None);
        }
        match record.timeline {
            Some(known) if known == timeline => {}
            // Until the decoder has gone back, the log still holds what lies past the fork.
            Some(known) => {
                if let Some(fork) = spool.fork_from(known).filter(|&fork| position <= fork) {
                    Arc::make_mut(&mut record.history).cut_back(fork);
                    (record.timeline, state.saved) = (Some(timeline), None);
                    self.publish(state);
                } else if self.0.log.head().borrow().timeline == timeline {
                    (record.timeline, state.saved) = (Some(timeline), None);
                }
            }
            None if record.scanned == Lsn::ZERO => {
                (record.timeline, record.scanned) = (Some(timeline), position);
            }
            None => record.timeline = Some(timeline),
        }
        // If this fails, each reader that needs the stretch tries again, and reports the error.
        if state.record.scanned < state.changed_until {
            drop(self.scan(state));
        }
        if state.record.scanned >= state.changed_until {
            state.record.scanned = state.record.scanned.max(position);
        }
        let (log, scanned) = (&self.0.log, state.record.scanned);
        (state.cursor).take_if(|it| log.locate(it.position()) != log.locate(scanned));
        self.0.covered.store(scanned.0, Ordering::Release);
    }

    fn review(&self, state: &mut State, catalog: &Catalog, position: Lsn) {
        let databases = match state.entries.is_empty() {
            true => Vec::new(),
            false => catalog.inventories(),
        };
        if !state.record.history.entries.is_empty() {
            let history = Arc::make_mut(&mut state.record.history);
            if review::update(history, &state.entries, &databases, position) {
                state.saved = None;
            }
            history.trim(self.0.log.start().unwrap_or_default());
            self.publish(state);
        }
        let history = &state.record.history;
        let [held, unmatched] = review::faults(history, &state.entries, &databases, position);
        self.0.alerts.set(AlertKind::DataHeldBack, held);
        self.0.alerts.set(AlertKind::NameUnmatched, unmatched);
        self.0.reviewed.send_replace(true);
    }

    /// Reads the log's schema events up to its head.
    fn scan(&self, state: &mut State) -> Result<()> {
        if let Some(damage) = &state.damage {
            bail!("{damage}");
        }
        let (log, record) = (&self.0.log, &mut state.record);
        let Some(start) = log.start().filter(|_| !record.history.entries.is_empty()) else {
            return Ok(());
        };
        let from = record.scanned.max(start);
        let mut cursor = state.cursor.take().unwrap_or_else(|| log.cursor(from));
        let (mut history, mut changed) = (record.history.clone(), false);
        let unreadable = "the change log cannot be read for renames of what is withheld";
        while let Some(entry) = cursor.next().context(unreadable)? {
            if let store::Entry::Event(txn, event) = entry
                && txn.lsn >= from
                && !matches!(txn.outcome, Outcome::Prepare(_))
            {
                changed |= note_names(&mut history, txn, &event);
            }
        }
        (record.history, record.scanned) = (history, from.max(cursor.position()));
        let scanned = record.scanned;
        state.cursor = Some(cursor);
        if changed {
            (state.saved, state.review_due) = (None, true);
            self.publish(state);
        }
        self.0.covered.store(scanned.0, Ordering::Release);
        Ok(())
    }

    /// The file never claims a stretch whose events it lacks. So if it is behind, after a crash or
    /// on a full disk, the next run reads that stretch again, and nothing has to wait for it.
    fn save(&self, state: &mut State) {
        let (record, path) = (&state.record, &self.0.path);
        let is_recent = |saved| record.scanned.since(saved) < SAVE_DISTANCE;
        if state.saved.is_some_and(is_recent) {
            return;
        }
        let outcome = match record.history.entries.is_empty() {
            true if !path.exists() => Ok(()),
            true => disk::remove(path),
            false => NAMES.save(path, &stored::Record::of(record)),
        };
        if let (Err(error), false) = (&outcome, state.save_failed) {
            tracing::warn!("{error} (retrying)");
        }
        state.save_failed = outcome.is_err();
        state.saved = outcome.ok().map(|()| record.scanned);
    }

    fn publish(&self, state: &State) {
        let Record {
            scanned, history, ..
        } = &state.record;
        self.0.history.send_replace(history.clone());
        let covered = match history.entries.is_empty() {
            _ if state.damage.is_some() => Lsn::ZERO,
            true => Lsn::MAX,
            false => *scanned,
        };
        self.0.covered.store(covered.0, Ordering::Release);
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.state.lock()
    }
}
