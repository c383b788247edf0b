//! The records of `access/heapam_xlog.h` that write rows.

use zerocopy::{Unalign, transmute};

use super::headers::*;
use super::{Body, InvalidWal, Major, Record, RelFile};

/// A change to the tuples of one relation file.
#[derive(Clone, Copy)]
pub struct HeapRecord<'a> {
    pub file: RelFile,
    /// Block 0: the page that gets the new tuples, or else the one that is changed.
    pub blkno: BlockNumber,
    /// `XLOG_HEAP_INIT_PAGE`: the page starts empty.
    pub init_page: bool,
    /// `XLH_INSERT_` or `XLH_UPDATE_CONTAINS_NEW_TUPLE`: the new tuples are whole, and are here
    /// even if a page image is too. It is never set for a catalog, or below `wal_level=logical`.
    pub contains_new_tuple: bool,
    pub op: HeapOp<'a>,
    /// The data of block 0.
    data: &'a [u8],
}

#[derive(Clone, Copy)]
pub enum HeapOp<'a> {
    /// `xl_heap_insert`.
    Insert {
        offnum: OffsetNumber,
        /// `ON CONFLICT` made it, and it counts only if a `Confirm` follows.
        is_speculative: bool,
    },
    /// `xl_heap_multi_insert`.
    MultiInsert {
        ntuples: u16,
        /// This is empty under `init_page`, where the page is filled in order.
        offsets: &'a [Unalign<OffsetNumber>],
        /// It ends the batch, whose TOAST chunks were all written before its first record.
        last_in_multi: bool,
    },
    /// `xl_heap_update`, HOT or not.
    Update {
        old_offnum: OffsetNumber,
        new_offnum: OffsetNumber,
        prefix_from_old: bool,
        suffix_from_old: bool,
        /// The old tuple's `xmax`, if locks that others hold on it made that a multixact.
        multixact: Option<MultiXactId>,
        old: Option<OldTuple<'a>>,
    },
    /// `xl_heap_delete`.
    Delete {
        offnum: OffsetNumber,
        /// `XLH_DELETE_IS_SUPER`: it withdraws a speculative insert.
        is_super: bool,
        /// `XLH_DELETE_IS_PARTITION_MOVE`: an `UPDATE` takes the row to another partition.
        is_partition_move: bool,
        multixact: Option<MultiXactId>,
        old: Option<OldTuple<'a>>,
    },
    /// `xl_heap_confirm`: the preceding speculative insert succeeded.
    Confirm,
    /// `xl_heap_inplace`: a catalog tuple's values are overwritten, outside any transaction.
    Inplace { offnum: OffsetNumber },
}

/// A tuple as the WAL has it, without the fields that say where it is and who wrote it.
#[derive(Clone, Copy, Debug)]
pub struct LoggedTuple<'a> {
    /// An `xl_heap_header`.
    pub header: &'a [u8; SizeOfHeapHeader],
    /// The NULL bitmap, padding and values.
    pub body: &'a [u8],
}

/// The old tuple that the replica identity puts in an update or a delete.
#[derive(Clone, Copy, Debug)]
pub struct OldTuple<'a> {
    pub tuple: LoggedTuple<'a>,
    /// `CONTAINS_OLD_KEY` and not `CONTAINS_OLD_TUPLE`: the other columns are NULL.
    pub key_only: bool,
}

/// An update's new tuple without the bytes of its values that it shares with the old one.
pub struct TupleDelta<'a> {
    pub prefixlen: usize,
    pub middle: LoggedTuple<'a>,
    pub suffixlen: usize,
}

impl<'a> HeapRecord<'a> {
    /// Returns `None` for a record that writes no rows.
    #[inline(always)]
    pub fn parse(
        record: &Record,
        body: &Body<'a>,
        major: Major,
    ) -> Result<Option<Self>, InvalidWal> {
        let mut main = body.main_data;
        let parsed = match (record.rmid, record.info & XLOG_HEAP_OPMASK) {
            (RM_HEAP_ID, XLOG_HEAP_INSERT) => insert(main),
            (RM_HEAP_ID, XLOG_HEAP_UPDATE | XLOG_HEAP_HOT_UPDATE) => update(main),
            (RM_HEAP_ID, XLOG_HEAP_DELETE) => delete(main),
            (RM_HEAP_ID, XLOG_HEAP_CONFIRM) => Some((HeapOp::Confirm, false)),
            (RM_HEAP_ID, XLOG_HEAP_INPLACE) => take(&mut main)
                .map(|xl_heap_inplace { offnum }| (HeapOp::Inplace { offnum }, false)),
            (RM_HEAP2_ID, XLOG_HEAP2_MULTI_INSERT) => multi_insert(main),
            _ => return Ok(None),
        };
        let (Some((op, contains_new_tuple)), Some((file, blkno, data))) =
            (parsed, body.first_block)
        else {
            return Err(record.unexpected_layout(major));
        };
        Ok(Some(Self {
            file: transmute!(*file),
            blkno,
            init_page: record.info & XLOG_HEAP_INIT_PAGE != 0,
            contains_new_tuple,
            op,
            data,
        }))
    }

    /// Returns the new tuple of an update as a difference from the old one.
    pub fn delta(&self) -> Option<TupleDelta<'a>> {
        let HeapOp::Update {
            prefix_from_old,
            suffix_from_old,
            ..
        } = self.op
        else {
            return None;
        };
        let mut data = self.data;
        let mut length = |is_logged| match is_logged {
            true => take::<u16>(&mut data).map(usize::from),
            false => Some(0),
        };
        Some(TupleDelta {
            prefixlen: length(prefix_from_old)?,
            suffixlen: length(suffix_from_old)?,
            middle: LoggedTuple::parse(data)?,
        })
    }

    /// Returns the new tuple of a single insert or an update, if the record holds it whole.
    #[inline]
    pub fn new_tuple(&self) -> Option<LoggedTuple<'a>> {
        match self.op {
            HeapOp::Insert { .. }
            | HeapOp::Update {
                prefix_from_old: false,
                suffix_from_old: false,
                ..
            } => LoggedTuple::parse(self.data),
            _ => None,
        }
    }

    /// Returns the new tuples that the record holds whole. It ends early if the data does.
    #[inline]
    pub fn new_tuples(&self) -> impl Iterator<Item = LoggedTuple<'a>> + use<'a> {
        let (mut single, mut data, op) = (self.new_tuple(), self.data, self.op);
        std::iter::from_fn(move || match op {
            // Each `xl_multi_insert_tuple` is `datalen` and an `xl_heap_header`, SHORTALIGNed.
            HeapOp::MultiInsert { .. } => {
                let size = SizeOfHeapHeader + usize::from(take::<u16>(&mut data)?);
                let tuple = data.get(..size)?;
                let aligned = size.next_multiple_of(align_of::<u16>());
                data = data.get(aligned..).unwrap_or_default();
                LoggedTuple::parse(tuple)
            }
            _ => single.take(),
        })
    }

    /// Returns where on the page the new tuples go.
    #[inline]
    pub fn new_offnums(&self) -> impl Iterator<Item = OffsetNumber> + use<'a> {
        let (consecutive, listed) = match self.op {
            HeapOp::Insert { offnum, .. }
            | HeapOp::Update {
                new_offnum: offnum, ..
            } => (Some(offnum..=offnum), &[][..]),
            HeapOp::MultiInsert { ntuples, .. } if self.init_page => (Some(1..=ntuples), &[][..]),
            HeapOp::MultiInsert { offsets, .. } => (None, offsets),
            _ => (None, &[][..]),
        };
        (consecutive.into_iter().flatten()).chain(listed.iter().map(Unalign::get))
    }

    /// Returns the TID of the tuple that an update or a delete supersedes.
    pub fn old_tid(&self, body: &Body) -> Option<(BlockNumber, OffsetNumber)> {
        // An update refers to the old tuple's page as block 1, unless that is the new one's too.
        const OLD_PAGE: u8 = 1;
        match self.op {
            HeapOp::Update { old_offnum, .. } => {
                let other = body.blocks().find(|it| it.id == OLD_PAGE && it.main_fork);
                Some((other.map_or(self.blkno, |block| block.blkno), old_offnum))
            }
            HeapOp::Delete { offnum, .. } => Some((self.blkno, offnum)),
            _ => None,
        }
    }

    /// Returns the values that an in-place update writes.
    pub fn inplace_values(&self) -> &'a [u8] {
        self.data
    }
}

impl<'a> LoggedTuple<'a> {
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (header, body) = bytes.split_first_chunk()?;
        Some(Self { header, body })
    }

    pub fn to_vec(self) -> Vec<u8> {
        [self.header, self.body].concat()
    }

    /// `HeapTupleHeaderGetNatts`.
    pub fn natts(self) -> usize {
        usize::from(self.fields().t_infomask2 & HEAP_NATTS_MASK)
    }

    /// `HeapTupleHasExternal`.
    #[inline]
    pub fn has_external(self) -> bool {
        self.fields().t_infomask & HEAP_HASEXTERNAL != 0
    }

    /// Splits the body at `t_hoff`, into the NULL bitmap with its padding, and the values.
    #[inline]
    pub fn split(self) -> Option<(&'a [u8], &'a [u8])> {
        let bitmap = usize::from(self.fields().t_hoff).checked_sub(SizeofHeapTupleHeader)?;
        self.body.split_at_checked(bitmap)
    }

    #[inline]
    fn fields(self) -> xl_heap_header {
        transmute!(*self.header)
    }
}

impl<'a> TupleDelta<'a> {
    /// Returns the pieces of the whole new tuple from its `xl_heap_header` on, in order.
    #[inline]
    pub fn apply(&self, old_values: &'a [u8]) -> Option<[&'a [u8]; 5]> {
        let (bitmap, middle) = self.middle.split()?;
        let prefix = old_values.get(..self.prefixlen)?;
        let suffix = old_values.get(old_values.len().checked_sub(self.suffixlen)?..)?;
        Some([self.middle.header, bitmap, prefix, middle, suffix])
    }
}

/// An operation, and [`HeapRecord::contains_new_tuple`].
type Parsed<'a> = Option<(HeapOp<'a>, bool)>;

#[inline]
fn insert(mut input: &[u8]) -> Parsed<'_> {
    let xl_heap_insert { offnum, flags } = take(&mut input)?;
    let op = HeapOp::Insert {
        offnum,
        is_speculative: flags & XLH_INSERT_IS_SPECULATIVE != 0,
    };
    Some((op, flags & XLH_INSERT_CONTAINS_NEW_TUPLE != 0))
}

#[inline]
fn multi_insert(mut input: &[u8]) -> Parsed<'_> {
    let xl_heap_multi_insert { flags, ntuples } = take(&mut input)?;
    let listed = input.len() / size_of::<OffsetNumber>();
    let op = HeapOp::MultiInsert {
        ntuples,
        offsets: take_array(&mut input, listed)?,
        last_in_multi: flags & XLH_INSERT_LAST_IN_MULTI != 0,
    };
    Some((op, flags & XLH_INSERT_CONTAINS_NEW_TUPLE != 0))
}

#[inline(always)]
fn update(mut input: &[u8]) -> Parsed<'_> {
    let xlrec: xl_heap_update = take(&mut input)?;
    let has = |flag| xlrec.flags & flag != 0;
    let (whole, key_only) = (
        has(XLH_UPDATE_CONTAINS_OLD_TUPLE),
        has(XLH_UPDATE_CONTAINS_OLD_KEY),
    );
    let op = HeapOp::Update {
        old_offnum: xlrec.old_offnum,
        new_offnum: xlrec.new_offnum,
        prefix_from_old: has(XLH_UPDATE_PREFIX_FROM_OLD),
        suffix_from_old: has(XLH_UPDATE_SUFFIX_FROM_OLD),
        multixact: (xlrec.old_infobits_set & XLHL_XMAX_IS_MULTI != 0).then_some(xlrec.old_xmax),
        old: old_tuple(input, whole, key_only)?,
    };
    Some((op, has(XLH_UPDATE_CONTAINS_NEW_TUPLE)))
}

#[inline]
fn delete(mut input: &[u8]) -> Parsed<'_> {
    let xlrec: xl_heap_delete = take(&mut input)?;
    let has = |flag| xlrec.flags & flag != 0;
    let (whole, key_only) = (
        has(XLH_DELETE_CONTAINS_OLD_TUPLE),
        has(XLH_DELETE_CONTAINS_OLD_KEY),
    );
    let op = HeapOp::Delete {
        offnum: xlrec.offnum,
        is_super: has(XLH_DELETE_IS_SUPER),
        is_partition_move: has(XLH_DELETE_IS_PARTITION_MOVE),
        multixact: (xlrec.infobits_set & XLHL_XMAX_IS_MULTI != 0).then_some(xlrec.xmax),
        old: old_tuple(input, whole, key_only)?,
    };
    Some((op, false))
}

/// Returns `None` if the flags announce a tuple that is not there.
#[inline]
fn old_tuple(input: &[u8], whole: bool, key_only: bool) -> Option<Option<OldTuple<'_>>> {
    if !whole && !key_only {
        return Some(None);
    }
    LoggedTuple::parse(input).map(|tuple| Some(OldTuple { tuple, key_only }))
}
