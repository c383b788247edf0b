//! A catalog tuple as it lies on its page, from `access/htup_details.h`.

use std::mem::offset_of;
use std::sync::Arc;

use crate::datum::HeapTuple;
use crate::wal::headers::*;
use crate::wal::{Oid, Xid};

/// The bytes of a tuple, at least as many as its `t_hoff`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Tuple(Arc<[u8]>);

/// What a tuple's header says of the transaction that inserted or deleted it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hint {
    Committed,
    /// It aborted, or there is none.
    Invalid,
    Unknown(Xid),
    /// It is the updater among this multixact's members.
    Multixact(MultiXactId),
}

impl Tuple {
    pub fn new(bytes: &[u8]) -> Option<Self> {
        Self::from_shared(super::pool::share(bytes))
    }

    pub fn from_shared(bytes: Arc<[u8]>) -> Option<Self> {
        let t_hoff = take::<HeapTupleHeaderData>(&mut &*bytes)?.t_hoff.into();
        (SizeofHeapTupleHeader..=bytes.len())
            .contains(&t_hoff)
            .then_some(Self(bytes))
    }

    pub fn bytes(&self) -> &Arc<[u8]> {
        &self.0
    }

    /// Makes the tuple that `xmin` logged, from its pieces from the `xl_heap_header` on.
    pub fn logged(xmin: Xid, pieces: &[&[u8]]) -> Option<Self> {
        let size: usize = pieces.iter().map(|it| it.len()).sum();
        let mut bytes = Vec::with_capacity(T_INFOMASK2 + size);
        bytes.extend(xmin.0.to_le_bytes());
        bytes.resize(T_INFOMASK2, 0);
        pieces
            .iter()
            .for_each(|piece| bytes.extend_from_slice(piece));
        // With its `xmin` it equals no other, so the pool has nothing for it.
        Self::from_shared(bytes.into())
    }

    /// Returns the tuple as it is once `xmax` has updated or deleted it.
    pub fn superseded_by(&self, xmax: Xid) -> Self {
        let mut bytes = self.0.to_vec();
        let mut set =
            |offset: usize, value: &[u8]| bytes[offset..][..value.len()].copy_from_slice(value);
        let t_infomask = self.header().t_infomask & !HEAP_XMAX_BITS;
        set(
            offset_of!(HeapTupleHeaderData, t_xmax),
            &xmax.0.to_le_bytes(),
        );
        set(
            offset_of!(HeapTupleHeaderData, t_infomask),
            &t_infomask.to_le_bytes(),
        );
        Self(bytes.into())
    }

    /// Returns the transactions that only a hint bit shows to have aborted. Hint bits are not
    /// logged, so another server's copy of the tuple may lack them.
    pub fn hinted_aborts(&self) -> impl Iterator<Item = Hint> {
        let infomask = self.header().t_infomask;
        let without = |bit: u16| (infomask & bit != 0).then_some(infomask & !bit);
        let inserter = without(HEAP_XMIN_INVALID).map(|infomask| self.inserter_by(infomask));
        let deleter = without(HEAP_XMAX_INVALID).map(|infomask| self.deleter_by(infomask));
        inserter.into_iter().chain(deleter)
    }

    pub fn with_values(&self, values: &[u8]) -> Self {
        Self(
            [&self.0[..self.header().t_hoff.into()], values]
                .concat()
                .into(),
        )
    }

    /// Returns the tuple with zeros for its xids, its TID and the OID that is its first value. Many
    /// tuples differ in nothing else, and share the result.
    pub fn without_first_oid(&self) -> Self {
        let mut bytes = self.0.to_vec();
        bytes[..T_INFOMASK2].fill(0);
        let values = bytes[self.header().t_hoff.into()..].iter_mut();
        values.take(size_of::<Oid>()).for_each(|it| *it = 0);
        Self(super::pool::share(&bytes))
    }

    pub fn values(&self) -> &[u8] {
        &self.0[self.header().t_hoff.into()..]
    }

    pub fn heap_tuple(&self) -> Option<HeapTuple<'_>> {
        HeapTuple::from_infomask(&self.0[T_INFOMASK2..]).ok()
    }

    pub fn xmin(&self) -> Xid {
        self.header().t_xmin
    }

    pub fn inserter(&self) -> Hint {
        self.inserter_by(self.header().t_infomask)
    }

    pub fn deleter(&self) -> Hint {
        self.deleter_by(self.header().t_infomask)
    }

    fn inserter_by(&self, infomask: u16) -> Hint {
        // A frozen tuple has both bits, and keeps an xmin that may since have been reused.
        match self.xmin() {
            _ if infomask & HEAP_XMIN_COMMITTED != 0 => Hint::Committed,
            xmin if infomask & HEAP_XMIN_INVALID != 0 || xmin == Xid::INVALID => Hint::Invalid,
            xmin if !xmin.is_normal() => Hint::Committed,
            xmin => Hint::Unknown(xmin),
        }
    }

    fn deleter_by(&self, infomask: u16) -> Hint {
        // `HEAP_XMAX_IS_LOCKED_ONLY`.
        let locked_only = infomask & HEAP_XMAX_LOCK_ONLY != 0
            || infomask & (HEAP_XMAX_IS_MULTI | HEAP_LOCK_MASK) == HEAP_XMAX_EXCL_LOCK;
        let t_xmax = self.header().t_xmax;
        match t_xmax {
            xmax if infomask & HEAP_XMAX_INVALID != 0 || xmax == 0 || locked_only => Hint::Invalid,
            xmax if infomask & HEAP_XMAX_IS_MULTI != 0 => Hint::Multixact(xmax),
            _ if infomask & HEAP_XMAX_COMMITTED != 0 => Hint::Committed,
            xmax => Hint::Unknown(Xid(xmax)),
        }
    }

    fn header(&self) -> HeapTupleHeaderData {
        take(&mut &*self.0).expect("the header was checked when the tuple was made")
    }
}
