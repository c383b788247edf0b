//! How transactions stand at the end of a seed: from `pg_xact`, `pg_multixact` and the WAL since.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use super::adopt::{Fate, Judge};
use super::creation::Past;
use super::seed::Seed;
use super::tuple::{Hint, Tuple};
use crate::wal::{PAGE_SIZE, Xid, multixact_updates};

const PAGES_PER_FILE: usize = 32;

/// What the WAL told from the redo point on. The files have all that came before.
#[derive(Default)]
pub struct Recent {
    /// For each 64 xids, a bit for those that ended and one for those that committed. The backup
    /// of a large cluster spans very many.
    fates: FxHashMap<u32, (u64, u64)>,
    pub updaters: FxHashMap<u32, Xid>,
}

impl Recent {
    pub fn end(&mut self, xid: Xid, committed: bool) {
        let bits = self.fates.entry(xid.0 / 64).or_default();
        bits.0 |= 1 << (xid.0 % 64);
        bits.1 |= u64::from(committed) << (xid.0 % 64);
    }

    fn fate(&self, xid: Xid) -> Option<Fate> {
        let &(ended, committed) = self.fates.get(&(xid.0 / 64))?;
        let is_in = |bits: u64| bits >> (xid.0 % 64) & 1 != 0;
        is_in(ended).then_some(match is_in(committed) {
            true => Fate::Committed,
            false => Fate::Aborted,
        })
    }
}

pub struct SeedJudge<'a> {
    seed: &'a Seed,
    recent: &'a Recent,
    /// Every transaction before this has ended, with a record or by a crash.
    horizon: Xid,
    pub past: Past,
    /// Files that must be read, and files that lack what they must have. While either holds one,
    /// the verdicts are void.
    pub unread: BTreeSet<String>,
    pub deficient: Option<String>,
}

impl<'a> SeedJudge<'a> {
    pub fn new(seed: &'a Seed, recent: &'a Recent, horizon: Xid) -> Self {
        Self {
            seed,
            recent,
            horizon,
            past: Past::default(),
            unread: BTreeSet::new(),
            deficient: None,
        }
    }

    /// Like [`Judge::fate`], for a transaction that need not have written to a catalog.
    pub fn look_up(&mut self, xid: Xid) -> Fate {
        if let Some(fate) = self.recent.fate(xid) {
            return fate;
        }
        let ended = xid.precedes(self.horizon);
        let bits = self
            .bytes("pg_xact", xid.0 as usize / 4, ended)
            .map_or(0, |[byte]| byte);
        match bits >> (xid.0 % 4 * 2) & 3 {
            1 => Fate::Committed,
            2 => Fate::Aborted,
            _ if ended => Fate::Aborted,
            _ => Fate::Open,
        }
    }

    /// Adds to the past what the tuple's hint bits spared the judge.
    pub fn note_hints(&mut self, tuple: &Tuple) {
        for hint in tuple.hinted_aborts() {
            let aborted = match hint {
                Hint::Unknown(xid) => Some(xid),
                Hint::Multixact(id) => self.updater(id),
                Hint::Committed | Hint::Void => None,
            };
            self.past.aborted.extend(aborted);
        }
    }

    /// The bytes at `offset` in a directory's files, taken as one. Only a recent page may be absent.
    fn bytes<const N: usize>(
        &mut self,
        dir: &str,
        offset: usize,
        required: bool,
    ) -> Option<[u8; N]> {
        const FILE_SIZE: usize = PAGE_SIZE * PAGES_PER_FILE;
        let path = format!("{dir}/{:04X}", offset / FILE_SIZE);
        let Some(file) = self.seed.file(&path) else {
            self.unread.insert(path);
            return None;
        };
        let bytes = file.and_then(|file| file.get(offset % FILE_SIZE..)?.first_chunk().copied());
        if bytes.is_none() && required {
            self.deficient = Some(path);
        }
        bytes
    }

    fn stored_updater(&mut self, multixact: u32) -> Option<Xid> {
        // Members come in groups of four statuses and four xids, and no group spans a page.
        const GROUP: usize = 20;
        const GROUPS_PER_PAGE: usize = PAGE_SIZE / GROUP;
        const MAX_MEMBERS: u32 = 1 << 18;
        const MEMBERS: &str = "pg_multixact/members";
        let first =
            u32::from_le_bytes(self.bytes("pg_multixact/offsets", multixact as usize * 4, true)?);
        // A tuple's header says that the multixact has an updater, so the search ends within it.
        for member in (0..MAX_MEMBERS)
            .map(|n| first.wrapping_add(n) as usize)
            .filter(|_| first != 0)
        {
            let (group, within) = (member / 4, member % 4);
            let start = group / GROUPS_PER_PAGE * PAGE_SIZE + group % GROUPS_PER_PAGE * GROUP;
            let [status] = self.bytes(MEMBERS, start + within, true)?;
            if multixact_updates(status.into()) {
                return self
                    .bytes(MEMBERS, start + 4 + within * 4, true)
                    .map(u32::from_le_bytes)
                    .map(Xid);
            }
        }
        self.deficient = Some(MEMBERS.into());
        None
    }
}

impl Judge for SeedJudge<'_> {
    fn fate(&mut self, xid: Xid) -> Fate {
        let fate = self.look_up(xid);
        if fate == Fate::Aborted {
            self.past.aborted.insert(xid);
        }
        fate
    }

    fn updater(&mut self, multixact: u32) -> Option<Xid> {
        let recent = self.recent.updaters.get(&multixact).copied();
        let updater = recent.or_else(|| self.stored_updater(multixact))?;
        self.past.updaters.insert(multixact, updater);
        Some(updater)
    }
}
