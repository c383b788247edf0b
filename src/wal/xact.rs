//! The records of `access/xact.h` that end a transaction.

use zerocopy::{FromBytes, Unalign};

use super::headers::*;
use super::{Lsn, Major, Oid, RelFile, Timestamp, Xid, feature};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum XactOp {
    Commit,
    /// It may be the abort of a subtransaction, with those inside it.
    Abort,
    Prepare,
}

/// A commit, abort or prepare record, as `xl_xact_parsed_commit` has it.
#[derive(Clone, Copy)]
pub struct XactRecord<'a> {
    pub op: XactOp,
    /// The transaction that ends. `COMMIT PREPARED` and `ROLLBACK PREPARED` run in another.
    pub xid: Xid,
    /// Below `wal_level=logical`, only the prepare of a two-phase transaction has its name.
    pub twophase_gid: Option<&'a [u8]>,
    pub db_id: Oid,
    /// `origin_timestamp` if the session had set one, and otherwise `xact_time`.
    pub time: Timestamp,
    pub xact_time: Timestamp,
    pub origin_lsn: Lsn,
    subxacts: &'a [Unalign<Xid>],
    xlocators: &'a [Unalign<RelFile>],
}

impl<'a> XactRecord<'a> {
    /// Returns the transaction, and then the subtransactions that end with it.
    #[inline]
    pub fn xids(&self) -> impl Iterator<Item = Xid> + Clone + use<'a> {
        std::iter::once(self.xid).chain(self.subxacts.iter().map(Unalign::get))
    }

    /// Whether `xid` is one of [`Self::xids`], which are in the order of their assignment.
    #[inline]
    pub fn includes(&self, xid: Xid) -> bool {
        let distance = |xid: Xid| xid.0.wrapping_sub(self.xid.0);
        xid == self.xid
            || (self
                .subxacts
                .binary_search_by_key(&distance(xid), |it| distance(it.get())))
            .is_ok()
    }

    /// Returns the files that are unlinked when the transaction ends.
    #[inline]
    pub fn dropped_files(&self) -> impl Iterator<Item = RelFile> + use<'a> {
        self.xlocators.iter().map(Unalign::get)
    }

    /// Reads an `xl_xact_commit` or `xl_xact_abort`, as `ParseCommitRecord` does.
    #[inline(always)]
    pub(super) fn parse_end(
        mut input: &'a [u8],
        op: XactOp,
        xid: Xid,
        info: u8,
        major: Major,
    ) -> Option<Self> {
        let input = &mut input;
        let xact_time = take(input)?;
        let mut parsed = Self {
            op,
            xid,
            twophase_gid: None,
            db_id: Oid::INVALID,
            time: xact_time,
            xact_time,
            origin_lsn: Lsn::ZERO,
            subxacts: &[],
            xlocators: &[],
        };
        if info & XLOG_XACT_HAS_INFO == 0 {
            return Some(parsed);
        }
        let xinfo: u32 = take(input)?;
        if xinfo & XACT_XINFO_HAS_DBINFO != 0 {
            parsed.db_id = take::<xl_xact_dbinfo>(input)?.dbId;
        }
        if xinfo & XACT_XINFO_HAS_SUBXACTS != 0 {
            parsed.subxacts = take_counted(input)?;
        }
        if xinfo & XACT_XINFO_HAS_RELFILELOCATORS != 0 {
            parsed.xlocators = take_counted(input)?;
        }
        if xinfo & XACT_XINFO_HAS_DROPPED_STATS != 0 {
            match major.has(feature::WIDE_STATS_ITEMS) {
                true => _ = take_counted::<xl_xact_stats_item<[u32; 2]>>(input)?,
                false => _ = take_counted::<xl_xact_stats_item<Oid>>(input)?,
            }
        }
        if xinfo & XACT_XINFO_HAS_INVALS != 0 {
            take_counted::<SharedInvalidationMessage>(input)?;
        }
        if xinfo & XACT_XINFO_HAS_TWOPHASE != 0 {
            parsed.xid = take(input)?;
        }
        if xinfo & XACT_XINFO_HAS_GID != 0 {
            let terminated = input.split_off(..=memchr::memchr(0, input)?)?;
            parsed.twophase_gid = terminated.strip_suffix(&[0]);
        }
        if xinfo & XACT_XINFO_HAS_ORIGIN != 0 {
            let origin: xl_xact_origin = take(input)?;
            (parsed.origin_lsn, parsed.time) = (origin.origin_lsn, origin.origin_timestamp);
        }
        Some(parsed)
    }

    /// Reads an `xl_xact_prepare`, as `ParsePrepareRecord` does.
    pub(super) fn parse_prepare<Stats: FromBytes>(mut input: &'a [u8]) -> Option<Self> {
        let xlrec: xl_xact_prepare<Stats> = take(&mut input)?;
        let gid = input.split_off(..usize::from(xlrec.gidlen).next_multiple_of(MAXIMUM_ALIGNOF))?;
        Some(Self {
            op: XactOp::Prepare,
            xid: xlrec.xid,
            twophase_gid: gid.split(|&byte| byte == 0).next(),
            db_id: xlrec.database,
            time: match xlrec.origin_timestamp {
                Timestamp(0) => xlrec.prepared_at,
                at_origin => at_origin,
            },
            xact_time: xlrec.prepared_at,
            origin_lsn: xlrec.origin_lsn,
            subxacts: take_array(&mut input, xlrec.nsubxacts as usize)?,
            xlocators: &[],
        })
    }
}
