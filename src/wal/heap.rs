//! Records that write rows.

use nom::Parser;
use nom::number::complete::{le_u8, le_u16, le_u32};

use super::record::manager;
use super::{Body, InvalidWal, Major, Parsed, Record, RelFile};

/// A change to the rows of one file.
#[derive(Clone, Copy, Debug)]
pub struct HeapRecord<'a> {
    pub file: RelFile,
    /// The page that gets the new tuples, or else the one changed.
    pub page: u32,
    /// The page starts empty.
    pub initializes: bool,
    /// The new tuples are here for logical decoding, whole and even if a page image is too. It is
    /// never so for a catalog, where an image or the old tuple may stand in for them.
    pub logical: bool,
    pub op: HeapOp<'a>,
    data: &'a [u8],
}

/// An offset is a tuple's place on its page, from one.
#[derive(Clone, Copy, Debug)]
pub enum HeapOp<'a> {
    Insert {
        offset: u16,
        /// Made by `ON CONFLICT`, and void unless a `Confirm` follows.
        speculative: bool,
    },
    MultiInsert {
        count: u16,
        /// Empty if the page starts empty, and so is filled in order.
        offsets: &'a [[u8; 2]],
        /// It ends the batch whose TOAST chunks were written before the first.
        last: bool,
    },
    Update {
        old_offset: u16,
        new_offset: u16,
        /// The new tuple takes its first or last bytes from the old one.
        prefix: bool,
        suffix: bool,
        /// The multixact that the old tuple's `xmax` became, if others held locks on it.
        multixact: Option<u32>,
        old: Option<OldTuple<'a>>,
    },
    Delete {
        offset: u16,
        /// It withdraws a speculative insert.
        speculative: bool,
        multixact: Option<u32>,
        old: Option<OldTuple<'a>>,
    },
    Confirm,
    /// Overwrites a catalog tuple's values, outside any transaction.
    InPlace {
        offset: u16,
    },
}

/// A tuple without the fields of its header that say where it is and who wrote it.
#[derive(Clone, Copy, Debug)]
pub struct LoggedTuple<'a> {
    /// `t_infomask2`, `t_infomask` and `t_hoff`.
    pub header: &'a [u8; 5],
    /// The NULL bitmap, padding and values.
    pub body: &'a [u8],
}

#[derive(Clone, Copy, Debug)]
pub struct OldTuple<'a> {
    pub tuple: LoggedTuple<'a>,
    /// The columns outside the replica identity are NULL.
    pub key_only: bool,
}

impl<'a> HeapRecord<'a> {
    /// `None` for a record that writes no rows.
    #[inline(always)]
    pub fn parse(
        record: &Record,
        body: &Body<'a>,
        major: Major,
    ) -> Result<Option<Self>, InvalidWal> {
        let operation = match (record.manager, record.info & OPERATION) {
            (manager::HEAP, INSERT) => insert(body.main),
            (manager::HEAP, UPDATE | HOT_UPDATE) => update(body.main),
            (manager::HEAP, DELETE) => delete(body.main),
            (manager::HEAP, CONFIRM) => confirm(body.main),
            (manager::HEAP, IN_PLACE) => in_place(body.main),
            (manager::HEAP2, MULTI_INSERT) => multi_insert(body.main),
            _ => return Ok(None),
        };
        let (Ok((_, (op, logical))), Some((file, page, data))) = (operation, body.first) else {
            return Err(record.misshapen(major));
        };
        Ok(Some(Self {
            file: RelFile::from_bytes(file),
            page,
            initializes: record.info & INITIALIZES != 0,
            logical,
            op,
            data,
        }))
    }

    /// The new tuple of an update, less the bytes that it shares with the old one, and how many
    /// those are at its start and at its end.
    pub fn difference(&self) -> Option<(usize, LoggedTuple<'a>, usize)> {
        let HeapOp::Update { prefix, suffix, .. } = self.op else {
            return None;
        };
        let size = |present| nom::combinator::cond(present, le_u16::<_, ()>);
        let (rest, (prefix, suffix)) = (size(prefix), size(suffix)).parse(self.data).ok()?;
        let bytes = |size: Option<u16>| size.map_or(0, usize::from);
        Some((bytes(prefix), LoggedTuple::parse(rest)?, bytes(suffix)))
    }

    /// The new tuple of a single insert or an update, if the record holds it whole.
    #[inline]
    pub fn new_tuple(&self) -> Option<LoggedTuple<'a>> {
        match self.op {
            HeapOp::Insert { .. }
            | HeapOp::Update {
                prefix: false,
                suffix: false,
                ..
            } => LoggedTuple::parse(self.data),
            _ => None,
        }
    }

    /// The new tuples that the record holds whole. It ends early if the data does.
    #[inline]
    pub fn new_tuples(&self) -> impl Iterator<Item = LoggedTuple<'a>> + use<'a> {
        let (mut single, mut data, op) = (self.new_tuple(), self.data, self.op);
        std::iter::from_fn(move || match op {
            HeapOp::MultiInsert { .. } => {
                let (size, rest) = data.split_first_chunk()?;
                let size = 5 + usize::from(u16::from_le_bytes(*size));
                data = rest.get(size.next_multiple_of(2)..).unwrap_or_default();
                LoggedTuple::parse(rest.get(..size)?)
            }
            _ => single.take(),
        })
    }

    /// Where on the page the new tuples go.
    #[inline]
    pub fn new_offsets(&self) -> impl Iterator<Item = u16> + use<'a> {
        let (consecutive, listed) = match self.op {
            HeapOp::Insert { offset, .. }
            | HeapOp::Update {
                new_offset: offset, ..
            } => (Some(offset..=offset), &[][..]),
            HeapOp::MultiInsert { count, .. } if self.initializes => (Some(1..=count), &[][..]),
            HeapOp::MultiInsert { offsets, .. } => (None, offsets),
            _ => (None, &[][..]),
        };
        consecutive
            .into_iter()
            .flatten()
            .chain(listed.iter().copied().map(u16::from_le_bytes))
    }

    /// The page and offset of the tuple that an update or a delete supersedes.
    pub fn old_place(&self, body: &Body) -> Option<(u32, u16)> {
        match self.op {
            HeapOp::Update { old_offset, .. } => {
                let other = body.blocks().find(|block| block.id == 1 && block.main_fork);
                Some((other.map_or(self.page, |block| block.number), old_offset))
            }
            HeapOp::Delete { offset, .. } => Some((self.page, offset)),
            _ => None,
        }
    }

    /// The values that an in-place update writes.
    pub fn new_values(&self) -> &'a [u8] {
        self.data
    }
}

impl<'a> LoggedTuple<'a> {
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (header, body) = bytes.split_first_chunk()?;
        Some(Self { header, body })
    }

    pub fn columns(self) -> usize {
        usize::from(u16::from_le_bytes([self.header[0], self.header[1]]) & 0x07FF)
    }

    /// Whether some value is out of line.
    #[inline]
    pub fn has_external(self) -> bool {
        self.header[2] & 0x04 != 0
    }

    /// The NULL bitmap with its padding, and the values.
    #[inline]
    pub fn split(self) -> Option<(&'a [u8], &'a [u8])> {
        const FIXED_HEADER: usize = 23;
        self.body
            .split_at_checked(usize::from(self.header[4]).checked_sub(FIXED_HEADER)?)
    }
}

const OPERATION: u8 = 0x70;
const INITIALIZES: u8 = 0x80;

const INSERT: u8 = 0x00;
const DELETE: u8 = 0x10;
const UPDATE: u8 = 0x20;
const TRUNCATE: u8 = 0x30;
const HOT_UPDATE: u8 = 0x40;
const CONFIRM: u8 = 0x50;
const IN_PLACE: u8 = 0x70;
/// Of the second heap resource manager.
const MULTI_INSERT: u8 = 0x50;

/// An operation, and whether its new tuples are there for logical decoding.
type Operation<'a> = Parsed<'a, (HeapOp<'a>, bool)>;

pub(super) fn is_truncate(info: u8) -> bool {
    info & OPERATION == TRUNCATE
}

const INSERT_LAST: u8 = 0x02;
const INSERT_SPECULATIVE: u8 = 0x04;
const INSERT_LOGICAL: u8 = 0x08;

#[inline]
fn insert(input: &[u8]) -> Operation<'_> {
    let (rest, (offset, flags)) = (le_u16, le_u8).parse(input)?;
    let op = HeapOp::Insert {
        offset,
        speculative: flags & INSERT_SPECULATIVE != 0,
    };
    Ok((rest, (op, flags & INSERT_LOGICAL != 0)))
}

#[inline]
fn multi_insert(input: &[u8]) -> Operation<'_> {
    let (rest, (flags, _padding, count)) = (le_u8, le_u8, le_u16).parse(input)?;
    let op = HeapOp::MultiInsert {
        count,
        offsets: rest.as_chunks().0,
        last: flags & INSERT_LAST != 0,
    };
    Ok((&[], (op, flags & INSERT_LOGICAL != 0)))
}

#[inline(always)]
fn update(input: &[u8]) -> Operation<'_> {
    const WHOLE_OLD: u8 = 0x04;
    const OLD_KEY: u8 = 0x08;
    const LOGICAL: u8 = 0x10;
    const PREFIX: u8 = 0x20;
    const SUFFIX: u8 = 0x40;
    let (rest, ((old_offset, multixact, flags), _new_xmax, new_offset)) =
        (superseded, le_u32, le_u16).parse(input)?;
    let (rest, old) = old_tuple(rest, flags & WHOLE_OLD != 0, flags & OLD_KEY != 0)?;
    let op = HeapOp::Update {
        old_offset,
        new_offset,
        prefix: flags & PREFIX != 0,
        suffix: flags & SUFFIX != 0,
        multixact,
        old,
    };
    Ok((rest, (op, flags & LOGICAL != 0)))
}

#[inline]
fn delete(input: &[u8]) -> Operation<'_> {
    const WHOLE_OLD: u8 = 0x02;
    const OLD_KEY: u8 = 0x04;
    const SPECULATIVE: u8 = 0x08;
    let (rest, (offset, multixact, flags)) = superseded(input)?;
    let (rest, old) = old_tuple(rest, flags & WHOLE_OLD != 0, flags & OLD_KEY != 0)?;
    let op = HeapOp::Delete {
        offset,
        speculative: flags & SPECULATIVE != 0,
        multixact,
        old,
    };
    Ok((rest, (op, false)))
}

fn confirm(input: &[u8]) -> Operation<'_> {
    Ok((input, (HeapOp::Confirm, false)))
}

fn in_place(input: &[u8]) -> Operation<'_> {
    le_u16
        .map(|offset| (HeapOp::InPlace { offset }, false))
        .parse(input)
}

/// How updates and deletes start: the old tuple's offset and multixact, and the record's flags.
#[inline(always)]
fn superseded(input: &[u8]) -> Parsed<'_, (u16, Option<u32>, u8)> {
    const XMAX_IS_MULTIXACT: u8 = 0x01;
    let (rest, (xmax, offset, bits, flags)) = (le_u32, le_u16, le_u8, le_u8).parse(input)?;
    let multixact = (bits & XMAX_IS_MULTIXACT != 0).then_some(xmax);
    Ok((rest, (offset, multixact, flags)))
}

#[inline]
fn old_tuple(input: &[u8], whole: bool, key_only: bool) -> Parsed<'_, Option<OldTuple<'_>>> {
    if !whole && !key_only {
        return Ok((input, None));
    }
    let tuple = LoggedTuple::parse(input).ok_or(nom::Err::Error(()))?;
    Ok((&[], Some(OldTuple { tuple, key_only })))
}
