//! A catalog tuple as it lies on its page.

use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::datum::HeapTuple;
use crate::wal::{LoggedTuple, Xid};

const XMAX: usize = 4;
const INFOMASK2: usize = 18;
const INFOMASK: usize = 20;
const DATA_OFFSET: usize = 22;

const XMAX_EXCLUSIVE_LOCK: u16 = 0x0040;
const XMAX_KEY_SHARE_LOCK: u16 = 0x0010;
const XMAX_LOCK_ONLY: u16 = 0x0080;
const XMIN_COMMITTED: u16 = 0x0100;
const XMIN_INVALID: u16 = 0x0200;
const XMAX_COMMITTED: u16 = 0x0400;
const XMAX_INVALID: u16 = 0x0800;
const XMAX_IS_MULTI: u16 = 0x1000;
const XMAX_BITS: u16 = XMAX_EXCLUSIVE_LOCK
    | XMAX_KEY_SHARE_LOCK
    | XMAX_LOCK_ONLY
    | XMAX_COMMITTED
    | XMAX_INVALID
    | XMAX_IS_MULTI;

/// The bytes of a tuple, at least as many as its header claims.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Tuple(Arc<[u8]>);

/// What a tuple's header says of the transaction that inserted or deleted it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hint {
    Committed,
    /// It aborted, or there is none.
    Void,
    Unknown(Xid),
    /// It is the updater among this multixact's members.
    Multixact(u32),
}

impl Tuple {
    pub fn new(bytes: &[u8]) -> Option<Self> {
        let data_offset = usize::from(*bytes.get(DATA_OFFSET)?);
        (HeapTuple::HEADER..=bytes.len())
            .contains(&data_offset)
            .then(|| Self(super::pool::share(bytes)))
    }

    /// The tuple that `xid` logged, with the first and last bytes of its values added.
    pub fn logged(xid: Xid, prefix: &[u8], logged: LoggedTuple, suffix: &[u8]) -> Option<Self> {
        let (bitmap, middle) = logged.split()?;
        let (xmin, unlogged) = (xid.0.to_le_bytes(), [0; INFOMASK2 - XMAX]);
        Self::new(
            &[
                &xmin,
                &unlogged[..],
                logged.header,
                bitmap,
                prefix,
                middle,
                suffix,
            ]
            .concat(),
        )
    }

    /// The tuple once `xid` has updated or deleted it.
    pub fn superseded_by(&self, xid: Xid) -> Self {
        let mut bytes = self.0.to_vec();
        bytes[XMAX..][..4].copy_from_slice(&xid.0.to_le_bytes());
        bytes[INFOMASK..][..2].copy_from_slice(&(self.infomask() & !XMAX_BITS).to_le_bytes());
        Self(bytes.into())
    }

    /// The transactions that only a hint bit shows to have aborted. Hint bits are not logged, so
    /// another server's copy of the tuple may lack them.
    pub fn hinted_aborts(&self) -> impl Iterator<Item = Hint> {
        let bits = self.infomask();
        let inserter = (bits & XMIN_INVALID != 0).then(|| self.inserter_by(bits & !XMIN_INVALID));
        let deleter = (bits & XMAX_INVALID != 0).then(|| self.deleter_by(bits & !XMAX_INVALID));
        inserter.into_iter().chain(deleter)
    }

    pub fn with_values(&self, values: &[u8]) -> Self {
        Self(
            [&self.0[..usize::from(self.0[DATA_OFFSET])], values]
                .concat()
                .into(),
        )
    }

    pub fn values(&self) -> &[u8] {
        &self.0[usize::from(self.0[DATA_OFFSET])..]
    }

    pub fn heap_tuple(&self) -> Option<HeapTuple<'_>> {
        HeapTuple::from_infomask(&self.0[INFOMASK2..]).ok()
    }

    pub fn xmin(&self) -> Xid {
        Xid(self.word(0))
    }

    pub fn inserter(&self) -> Hint {
        self.inserter_by(self.infomask())
    }

    pub fn deleter(&self) -> Hint {
        self.deleter_by(self.infomask())
    }

    fn inserter_by(&self, bits: u16) -> Hint {
        // A frozen tuple has both bits, and keeps an xmin that may since have been reused.
        match bits {
            _ if bits & XMIN_COMMITTED != 0 => Hint::Committed,
            _ if bits & XMIN_INVALID != 0 || self.xmin() == Xid::INVALID => Hint::Void,
            _ if !self.xmin().is_normal() => Hint::Committed,
            _ => Hint::Unknown(self.xmin()),
        }
    }

    fn deleter_by(&self, bits: u16) -> Hint {
        let xmax = self.word(XMAX);
        // The second form is that of a lock taken before a pg_upgrade from 9.2.
        let only_locked = bits & XMAX_LOCK_ONLY != 0
            || bits & (XMAX_IS_MULTI | XMAX_EXCLUSIVE_LOCK | XMAX_KEY_SHARE_LOCK)
                == XMAX_EXCLUSIVE_LOCK;
        match bits {
            _ if bits & XMAX_INVALID != 0 || xmax == 0 || only_locked => Hint::Void,
            _ if bits & XMAX_IS_MULTI != 0 => Hint::Multixact(xmax),
            _ if bits & XMAX_COMMITTED != 0 => Hint::Committed,
            _ => Hint::Unknown(Xid(xmax)),
        }
    }

    fn infomask(&self) -> u16 {
        u16::from_le_bytes([self.0[INFOMASK], self.0[INFOMASK + 1]])
    }

    fn word(&self, at: usize) -> u32 {
        u32::from_le_bytes(std::array::from_fn(|n| self.0[at + n]))
    }
}

impl Serialize for Tuple {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&self.0)
    }
}

impl<'de> Deserialize<'de> for Tuple {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::new(<&[u8]>::deserialize(deserializer)?)
            .ok_or_else(|| serde::de::Error::custom("a tuple is shorter than its header"))
    }
}
