//! Whether transactions committed, for tuples that were not followed record by record.

use std::collections::BTreeSet;

use rustc_hash::{FxHashMap, FxHashSet};

use super::files::ServerFiles;
use super::tuple::{Hint, Tuple};
use crate::wal::headers::{MultiXactId, MultiXactStatusForUpdate};
use crate::wal::{PAGE_SIZE, Xid, feature};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum XactStatus {
    InProgress,
    Committed,
    Aborted,
}

/// Tells what tuples' hint bits leave open.
pub trait XactStatusSource {
    fn status(&mut self, xid: Xid) -> XactStatus;

    /// Returns the member of a multixact that changed the tuple, or `None` if that one is known to
    /// have committed.
    fn updater(&mut self, multixact: MultiXactId) -> Option<Xid>;

    /// Returns `None` for a dead tuple, and otherwise its `xmin` and `xmax` if they are in progress.
    fn open_writers(&mut self, tuple: &Tuple) -> Option<(Option<Xid>, Option<Xid>)> {
        let mut resolve = |hint| match hint {
            Hint::Committed => (XactStatus::Committed, Xid::INVALID),
            Hint::Invalid => (XactStatus::Aborted, Xid::INVALID),
            Hint::Unknown(xid) => (self.status(xid), xid),
            Hint::Multixact(id) => match self.updater(id) {
                Some(xid) => (self.status(xid), xid),
                None => (XactStatus::Committed, Xid::INVALID),
            },
        };
        let (inserted, xmin) = resolve(tuple.inserter());
        let (deleted, xmax) = resolve(tuple.deleter());
        let open = |status, xid| (status == XactStatus::InProgress).then_some(xid);
        (inserted != XactStatus::Aborted && deleted != XactStatus::Committed)
            .then(|| (open(inserted, xmin), open(deleted, xmax)))
    }
}

/// All that it takes to judge a catalog tuple whose transactions have ended, as a template's have.
#[derive(Clone, Default)]
pub struct AbortedXids {
    /// The transactions that wrote to a catalog and aborted.
    pub xids: FxHashSet<Xid>,
    /// The multixacts on catalog tuples whose updater was in progress or had aborted.
    pub updaters: FxHashMap<MultiXactId, Xid>,
}

impl AbortedXids {
    /// No tuple holds an xid before `oldest` any more, and it may be reused.
    pub fn forget_before(&mut self, oldest: Xid) {
        self.xids.retain(|xid| !xid.precedes(oldest));
        self.updaters.retain(|_, xid| !xid.precedes(oldest));
    }
}

impl XactStatusSource for AbortedXids {
    fn status(&mut self, xid: Xid) -> XactStatus {
        match self.xids.contains(&xid) {
            true => XactStatus::Aborted,
            false => XactStatus::Committed,
        }
    }

    fn updater(&mut self, multixact: MultiXactId) -> Option<Xid> {
        self.updaters.get(&multixact).copied()
    }
}

/// What the WAL told from a seed's redo point on. The files have all that came before.
#[derive(Default)]
pub struct RecentXacts {
    /// For each 64 xids, a bit for those that ended and one for those that committed. The backup
    /// of a large cluster spans very many.
    statuses: FxHashMap<u32, (u64, u64)>,
    pub updaters: FxHashMap<MultiXactId, Xid>,
}

impl RecentXacts {
    pub fn end(&mut self, xid: Xid, committed: bool) {
        let bits = self.statuses.entry(xid.0 / u64::BITS).or_default();
        bits.0 |= 1 << (xid.0 % u64::BITS);
        bits.1 |= u64::from(committed) << (xid.0 % u64::BITS);
    }

    fn status(&self, xid: Xid) -> Option<XactStatus> {
        let &(ended, committed) = self.statuses.get(&(xid.0 / u64::BITS))?;
        let is_in = |bits: u64| bits >> (xid.0 % u64::BITS) & 1 != 0;
        is_in(ended).then_some(match is_in(committed) {
            true => XactStatus::Committed,
            false => XactStatus::Aborted,
        })
    }
}

const MEMBERS: &str = "pg_multixact/members";

/// How transactions stand at the end of a seed: from `pg_xact`, `pg_multixact` and the WAL since.
pub struct CommitLog<'a> {
    files: &'a ServerFiles,
    recent: &'a RecentXacts,
    /// Every transaction before this has ended, with a record or by a crash.
    horizon: Xid,
    pub aborted: AbortedXids,
    /// Files that must be read, and a file that lacks what it must have. While there is either,
    /// the statuses are void.
    pub unread: BTreeSet<String>,
    pub deficient: Option<String>,
}

impl<'a> CommitLog<'a> {
    pub fn new(files: &'a ServerFiles, recent: &'a RecentXacts, horizon: Xid) -> Self {
        Self {
            files,
            recent,
            horizon,
            aborted: AbortedXids::default(),
            unread: BTreeSet::new(),
            deficient: None,
        }
    }

    /// Returns the status of a transaction that need not have written to a catalog (`clog.c`).
    pub fn look_up(&mut self, xid: Xid) -> XactStatus {
        const CLOG_BITS_PER_XACT: u32 = 2;
        const CLOG_XACTS_PER_BYTE: u32 = 4;
        const CLOG_XACT_BITMASK: u8 = (1 << CLOG_BITS_PER_XACT) - 1;
        const TRANSACTION_STATUS_COMMITTED: u8 = 0x01;
        const TRANSACTION_STATUS_ABORTED: u8 = 0x02;
        if let Some(status) = self.recent.status(xid) {
            return status;
        }
        let ended = xid.precedes(self.horizon);
        let byteno = (xid.0 / CLOG_XACTS_PER_BYTE) as usize;
        let [byte] = self.slru("pg_xact", byteno, ended).unwrap_or_default();
        match byte >> (xid.0 % CLOG_XACTS_PER_BYTE * CLOG_BITS_PER_XACT) & CLOG_XACT_BITMASK {
            TRANSACTION_STATUS_COMMITTED => XactStatus::Committed,
            TRANSACTION_STATUS_ABORTED => XactStatus::Aborted,
            _ if ended => XactStatus::Aborted,
            _ => XactStatus::InProgress,
        }
    }

    /// Adds to `aborted` the transactions that the tuple's hint bits kept from being looked up.
    pub fn note_hints(&mut self, tuple: &Tuple) {
        for hint in tuple.hinted_aborts() {
            let aborted = match hint {
                Hint::Unknown(xid) => Some(xid),
                Hint::Multixact(id) => self.updater(id),
                Hint::Committed | Hint::Invalid => None,
            };
            self.aborted.xids.extend(aborted);
        }
    }

    /// Returns the bytes at `offset` in an SLRU directory. Only a recent page may be absent.
    fn slru<const N: usize>(
        &mut self,
        dir: &str,
        offset: usize,
        required: bool,
    ) -> Option<[u8; N]> {
        const SLRU_PAGES_PER_SEGMENT: usize = 32;
        const SEGMENT: usize = PAGE_SIZE * SLRU_PAGES_PER_SEGMENT;
        let has_long_names =
            dir == MEMBERS && self.files.major.has(feature::WIDE_MULTIXACT_OFFSETS);
        let digits = if has_long_names { 15 } else { 4 };
        let path = format!("{dir}/{:0digits$X}", offset / SEGMENT);
        let Some(file) = self.files.get(&path) else {
            self.unread.insert(path);
            return None;
        };
        let bytes = file.and_then(|file| file.get(offset % SEGMENT..)?.first_chunk().copied());
        if bytes.is_none() && required {
            self.deficient = Some(path);
        }
        bytes
    }

    /// Reads the members as `GetMultiXactIdMembers` does (`multixact.c`).
    fn stored_updater(&mut self, multixact: MultiXactId) -> Option<Xid> {
        // A group is a byte of status for each member, and then their xids. None spans a page.
        const MEMBERS_PER_MEMBERGROUP: usize = 4;
        const MEMBERGROUP_SIZE: usize = MEMBERS_PER_MEMBERGROUP * (1 + size_of::<Xid>());
        const MEMBERGROUPS_PER_PAGE: usize = PAGE_SIZE / MEMBERGROUP_SIZE;
        const MAX_BACKENDS: u32 = 1 << 18;
        const OFFSETS: &str = "pg_multixact/offsets";
        let entry = |size| multixact as usize * size;
        let (first, last) = match self.files.major.has(feature::WIDE_MULTIXACT_OFFSETS) {
            // No server lives to make more members, and a greater number could overflow here.
            true => (
                u64::from_le_bytes(self.slru(OFFSETS, entry(size_of::<u64>()), true)?),
                u64::MAX >> 8,
            ),
            false => (
                u32::from_le_bytes(self.slru(OFFSETS, entry(size_of::<u32>()), true)?).into(),
                u32::MAX.into(),
            ),
        };
        // A tuple's header says that the multixact has an updater, so the search ends within it.
        for member in (0..MAX_BACKENDS).filter(|_| first != 0) {
            let member = (first.wrapping_add(member.into()) & last) as usize;
            let (group, within) = (
                member / MEMBERS_PER_MEMBERGROUP,
                member % MEMBERS_PER_MEMBERGROUP,
            );
            let page = group / MEMBERGROUPS_PER_PAGE * PAGE_SIZE;
            let start = page + group % MEMBERGROUPS_PER_PAGE * MEMBERGROUP_SIZE;
            let [status] = self.slru(MEMBERS, start + within, true)?;
            if u32::from(status) > MultiXactStatusForUpdate {
                let xid = start + MEMBERS_PER_MEMBERGROUP + within * size_of::<Xid>();
                return self
                    .slru(MEMBERS, xid, true)
                    .map(u32::from_le_bytes)
                    .map(Xid);
            }
        }
        self.deficient = Some(MEMBERS.into());
        None
    }
}

impl XactStatusSource for CommitLog<'_> {
    fn status(&mut self, xid: Xid) -> XactStatus {
        let status = self.look_up(xid);
        if status == XactStatus::Aborted {
            self.aborted.xids.insert(xid);
        }
        status
    }

    fn updater(&mut self, multixact: MultiXactId) -> Option<Xid> {
        let recent = self.recent.updaters.get(&multixact).copied();
        let updater = recent.or_else(|| self.stored_updater(multixact))?;
        self.aborted.updaters.insert(multixact, updater);
        Some(updater)
    }
}
