//! Records that end a transaction.

use nom::Parser;
use nom::bytes::complete::take_till;
use nom::combinator::cond;
use nom::number::complete::{le_u8, le_u16, le_u32};

use super::{Lsn, Major, Oid, Parsed, RelFile, Timestamp, Xid, field};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Commit,
    /// Of a whole transaction, or of a subtransaction and those inside it.
    Abort,
    Prepare,
}

/// A commit, abort or prepare record.
#[derive(Clone, Copy, Debug)]
pub struct Ending<'a> {
    pub verdict: Verdict,
    /// The transaction that ends. `COMMIT PREPARED` and `ROLLBACK PREPARED` run in another.
    pub xid: Xid,
    /// The name of a two-phase transaction. Below `wal_level=logical` only its prepare has it.
    pub gid: Option<&'a [u8]>,
    pub database: Oid,
    /// The time at the origin, if the session had set one.
    pub time: Timestamp,
    pub origin_lsn: Lsn,
    subtransactions: &'a [[u8; 4]],
    dropped: &'a [[u8; 12]],
}

impl<'a> Ending<'a> {
    /// The transaction, and the subtransactions that share its fate.
    #[inline]
    pub fn xids(&self) -> impl Iterator<Item = Xid> + Clone + use<'a> {
        let subtransactions = self.subtransactions.iter();
        std::iter::once(self.xid).chain(subtransactions.map(|xid| Xid(u32::from_le_bytes(*xid))))
    }

    /// Whether `xid` is one of [`Self::xids`], which are in the order of their assignment.
    #[inline]
    pub fn includes(&self, xid: Xid) -> bool {
        let age = |xid: u32| xid.wrapping_sub(self.xid.0);
        let search = |all: &[[u8; 4]]| {
            all.binary_search_by_key(&age(xid.0), |it| age(u32::from_le_bytes(*it)))
        };
        xid == self.xid || search(self.subtransactions).is_ok()
    }

    /// The files that go with the transaction's end.
    #[inline]
    pub fn dropped_files(&self) -> impl Iterator<Item = RelFile> + use<'a> {
        self.dropped.iter().map(RelFile::from_bytes)
    }
}

pub(super) const OPERATION: u8 = 0x70;
pub(super) const COMMIT: u8 = 0x00;
pub(super) const PREPARE: u8 = 0x10;
pub(super) const ABORT: u8 = 0x20;
pub(super) const COMMIT_PREPARED: u8 = 0x30;
pub(super) const ABORT_PREPARED: u8 = 0x40;
pub(super) const ASSIGNMENT: u8 = 0x50;

/// A commit or abort: a time, then the sections that a word of flags announces.
#[inline(always)]
pub(super) fn completion(
    input: &[u8],
    verdict: Verdict,
    xid: Xid,
    info: u8,
    major: Major,
) -> Parsed<'_, Ending<'_>> {
    const HAS_FLAGS: u8 = 0x80;
    const DATABASE: u32 = 1 << 0;
    const SUBTRANSACTIONS: u32 = 1 << 1;
    const FILES: u32 = 1 << 2;
    const INVALIDATIONS: u32 = 1 << 3;
    const TWO_PHASE: u32 = 1 << 4;
    const ORIGIN: u32 = 1 << 5;
    const GID: u32 = 1 << 7;
    const STATISTICS: u32 = 1 << 8;

    let (input, (time, flags)) =
        (field::timestamp, cond(info & HAS_FLAGS != 0, le_u32)).parse(input)?;
    let has = |section| flags.unwrap_or(0) & section != 0;
    let (input, (database, subtransactions, dropped, _, _, _, prepared, gid, origin)) = (
        cond(has(DATABASE), (field::oid, field::oid)),
        cond(has(SUBTRANSACTIONS), field::counted),
        cond(has(FILES), field::counted),
        cond(has(STATISTICS) && major < Major::V18, field::counted::<12>),
        cond(has(STATISTICS) && major >= Major::V18, field::counted::<16>),
        cond(has(INVALIDATIONS), field::counted::<16>),
        cond(has(TWO_PHASE), field::xid),
        cond(has(GID), (take_till(|byte| byte == 0), le_u8)),
        cond(has(ORIGIN), (field::lsn, field::timestamp)),
    )
        .parse(input)?;
    let (origin_lsn, time) = origin.unwrap_or((Lsn::ZERO, time));
    let ending = Ending {
        verdict,
        xid: prepared.unwrap_or(xid),
        gid: gid.map(|(gid, _)| gid),
        database: database.map_or(Oid::INVALID, |(database, _)| database),
        time,
        origin_lsn,
        subtransactions: subtransactions.unwrap_or_default(),
        dropped: dropped.unwrap_or_default(),
    };
    Ok((input, ending))
}

/// A prepare: the header of the two-phase state file, then its sections, each padded to eight.
pub(super) fn prepare(input: &[u8], major: Major) -> Parsed<'_, Ending<'_>> {
    let (input, _magic_and_size) = field::bytes(input, 8)?;
    let (input, (xid, database, time, _owner, subtransactions)) =
        (field::xid, field::oid, field::timestamp, field::oid, le_u32).parse(input)?;
    // The counts of files, of statistics (from 15 on) and of invalidations, and a padded flag.
    let (input, _) = field::bytes(input, if major == Major::V14 { 14 } else { 22 })?;
    let (input, (gid_size, origin_lsn, origin_time)) =
        (le_u16, field::lsn, field::timestamp).parse(input)?;
    let (input, gid) = field::bytes(input, usize::from(gid_size).next_multiple_of(8))?;
    let (input, subtransactions) = field::items(input, subtransactions)?;
    let ending = Ending {
        verdict: Verdict::Prepare,
        xid,
        gid: gid.split(|&byte| byte == 0).next(),
        database,
        time: if origin_time.0 == 0 {
            time
        } else {
            origin_time
        },
        origin_lsn,
        subtransactions,
        dropped: &[],
    };
    Ok((input, ending))
}
