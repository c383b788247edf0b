//! How a checkpoint stores the decoder's state, in each version of [`CHECKPOINT`].

use std::io::Read;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::{
    TableScope, alterations, deferred, definitions, large_objects, pages, render, subtransactions,
    toast, transactions,
};
use crate::catalog::Viewer;
use crate::catalog::stored::*;
use crate::change::stored::{Kept, LargeObjectEvent, Prepared};
use crate::store::entry;
use crate::store::stored::{Definition, Spilled, Stamp, ValuePlace};
use crate::stored::{Cluster, RelFile, Stores, pin, stored};
use crate::wal::{Lsn, Oid, Xid};

pub type StateV2<'a> = (Tuples<'a>, State<Catalog<'a>, WaitingV2>);

/// The versions differ in the catalog, and in what is `waiting` for a commit, to which version 2
/// adds the rest.
#[derive(Serialize, Deserialize)]
pub struct State<Catalog, Waiting> {
    cluster: Cluster,
    position: Lsn,
    catalog: Catalog,
    transactions: Transactions,
    preexisting: Vec<Xid>,
    waiting: Waiting,
    pages: HeapPages,
    counter: u64,
}

#[derive(Serialize, Deserialize)]
pub struct WaitingV2 {
    deferring: Deferring,
    history: History,
    minimal_since: Option<Lsn>,
    toast: ToastStore,
    large_objects: bool,
    undecoded_writers: Vec<Xid>,
}

impl super::State {
    pub fn stored(&self) -> StateV2<'_> {
        let (tuples, catalog) = Catalog::of(&self.catalog);
        let state = State {
            cluster: Stores::of(&self.cluster),
            position: self.position,
            catalog,
            transactions: Stores::of(&self.transactions),
            preexisting: Stores::of(&self.preexisting),
            waiting: WaitingV2 {
                deferring: Stores::of(&self.deferring),
                history: self.catalog.stored_history(),
                minimal_since: self.minimal_since,
                toast: Stores::of(&self.toast),
                large_objects: self.pages.large_objects,
                undecoded_writers: Stores::of(&self.undecoded_writers),
            },
            pages: Stores::of(&self.pages),
            counter: self.counter,
        };
        (tuples, state)
    }

    /// Reads the state in a checkpoint of the given version.
    pub fn load(version: u32, input: &mut dyn Read) -> Option<Self> {
        let mut bytes = Vec::new();
        if version == 1 {
            input.read_to_end(&mut bytes).ok()?;
            let stored = postcard::from_bytes::<StateV1>(&bytes).ok()?;
            let (state, truncations) = stored.split(CatalogV1::load)?;
            return migrate_v1(state, truncations);
        }
        let tuples = Catalog::read_tuples(&mut *input)?;
        input.read_to_end(&mut bytes).ok()?;
        let stored = postcard::from_bytes::<State<Catalog, WaitingV2>>(&bytes).ok()?;
        let (mut state, waiting) = stored.split(|catalog| catalog.load(&tuples))?;
        state.catalog.load_history(waiting.history)?;
        (state.deferring, state.minimal_since) = (waiting.deferring.load()?, waiting.minimal_since);
        (state.toast, state.pages.large_objects) = (waiting.toast.load()?, waiting.large_objects);
        state.undecoded_writers = waiting.undecoded_writers.load()?;
        Some(state)
    }
}

impl<Catalog, Waiting> State<Catalog, Waiting> {
    fn split(
        self,
        load: impl FnOnce(Catalog) -> Option<crate::catalog::Catalog>,
    ) -> Option<(super::State, Waiting)> {
        let state = super::State {
            cluster: self.cluster.load()?,
            position: self.position,
            catalog: load(self.catalog)?,
            transactions: self.transactions.load()?,
            preexisting: self.preexisting.load()?,
            deferring: Default::default(),
            minimal_since: None,
            pages: self.pages.load()?,
            toast: Default::default(),
            undecoded_writers: Default::default(),
            counter: self.counter,
        };
        Some((state, self.waiting))
    }
}

impl deferred::Deferred {
    pub fn write(&self, stamp: entry::Stamp, out: &mut Vec<u8>) {
        entry::write_deferred(out, stamp, &Deferred::of(self));
    }
}

stored! {
    struct Transactions for transactions::Transactions {
        open: Vec<(Xid, Box<OpenXact>)>, subtransactions: Subtransactions,
    }
    transient { spares, memory };
    struct OpenXact for transactions::OpenXact {
        first_lsn: Lsn, spill_key: Lsn, database: Oid, wrote: bool, spilled: Option<Spilled>,
        events: ByteBuf, definitions: Definitions, chunks: ToastChunks,
        pending_delete: Option<PendingDelete>, adopted: Option<Box<OpenXact>>, speculative: ByteBuf,
        catalog_mark: u64, alterations: Alterations, prepared: Option<Prepared>, runs: Vec<Xid>,
    }
    transient { is_full, memory };
    struct Subtransactions for subtransactions::Subtransactions { runs: Vec<(u32, (u32, Xid))> };
    struct Definitions for definitions::Definitions { by_id: Vec<Box<Definition>> }
    transient { earlier };
    struct ToastChunks for render::ToastChunks { values: Vec<(Oid, ByteBuf)>, lost: bool }
    transient { references };
    struct PendingDelete for deferred::PendingDelete {
        file: RelFile, stamp: Stamp, header: [u8; 5], body: ByteBuf,
    }
    transient { validity, awaited }
    retired { key_only: bool };
    struct Alterations for alterations::Alterations {
        database: Oid, xid: Xid, origin: u16, tables: Vec<(Oid, Altered)>,
    };
    struct Altered for alterations::Altered {
        before: Option<Outline>, first: Lsn, last: Lsn, edits: Vec<(Aspect, Lsn)>, recomputed: bool,
    };
    struct HeapPages for pages::HeapPages {
        scope: OldRows, cache: PageCache, checkpoints: Vec<(Lsn, Lsn)>,
    }
    transient { old, large_objects };
    struct PageCache for pages::PageCache {
        index: Vec<((RelFile, u32), (u32, u32))>, files: Vec<Spilled>, first: u32,
    }
    transient { recent, writer };

    struct Deferring for deferred::Deferring { spans: Vec<(Xid, (Lsn, Lsn))> };
    enum Deferred for deferred::Deferred {
        Row(row: DeferredRow),
        Edit { database: Oid, effect: Option<Effect> },
        Recomputed { database: Oid, table: Oid },
        Lock { table: Oid },
        Truncate { database: Oid, table: Oid },
        LargeObject(edit: LargeObjectEdit),
    };
    struct DeferredRow for deferred::DeferredRow {
        file: RelFile, validity: (u64, u64), op: RowOp, old: ByteBuf, new: ByteBuf,
        chunks: RowValues,
    };
    struct RowValues for render::ToastChunks {
        values: Vec<(Oid, ByteBuf)>, references: Vec<(Oid, ByteBuf)>, lost: bool,
    };
    enum RowOp for deferred::RowOp { Insert, Update, Delete };
    enum LargeObjectEdit for large_objects::LargeObjectEdit {
        Event(event: LargeObjectEvent),
        PutPage { oid: Oid, pageno: u32, before: Option<u32>, data: ByteBuf, kept: Kept },
        DeletePage { oid: Oid, pageno: u32 },
    };

    struct ToastStore for toast::ToastStore {
        scope: OldRows, tables: Vec<(RelFile, ToastTable)>, open: Vec<(Xid, XactValues)>,
        files: StoreFiles, misses: Vec<(String, Miss)>,
    }
    transient { awaits_fill, is_full };
    struct XactValues for toast::XactValues {
        partial: Option<PartialValue>, written: Vec<WrittenValue>, referred: Vec<Lsn>,
        misses: Vec<(String, bool)>,
    };
    enum FillState for toast::FillState { Unneeded, Wanted, Done };
    struct PartialValue for toast::PartialValue {
        file: RelFile, id: Oid, tid: (u32, u16), size: u64, is_copied: bool,
    };
    struct WrittenValue for toast::WrittenValue {
        file: RelFile, id: Oid, tid: (u32, u16), is_deleted: bool,
    };
    struct StoreFiles for toast::StoreFiles {
        live: Vec<Lsn>, released: Vec<Lsn>, retired: Vec<Lsn>, referred_until: Vec<(Lsn, Lsn)>,
        freed: u64, is_recovered: bool,
    }
    transient { writer };
    struct Miss for toast::Miss { first: Lsn, last: Lsn, was_filled: bool };
}

/// A [`TableScope`], under the name of the first setting that had one.
#[derive(Serialize, Deserialize)]
pub enum OldRows {
    Identity,
    All,
    Of(Vec<String>),
}

impl Stores<TableScope> for OldRows {
    fn of(scope: &TableScope) -> Self {
        match scope {
            TableScope::None => Self::Identity,
            TableScope::All => Self::All,
            TableScope::Of(patterns) => Self::Of(patterns.clone()),
        }
    }

    fn load(self) -> Option<TableScope> {
        Some(match self {
            Self::Identity => TableScope::None,
            Self::All => TableScope::All,
            Self::Of(patterns) => TableScope::Of(patterns),
        })
    }
}

#[derive(Serialize, Deserialize)]
pub struct ToastTable {
    values: Vec<(Oid, ValuePlace, (u32, u16))>,
    fill: FillState,
}

impl Stores<toast::ToastTable> for ToastTable {
    fn of(table: &toast::ToastTable) -> Self {
        let values = table
            .iter()
            .map(|(id, place, tid)| (id, Stores::of(&place), tid));
        Self {
            values: values.collect(),
            fill: Stores::of(&table.fill),
        }
    }

    fn load(self) -> Option<toast::ToastTable> {
        let mut table = toast::ToastTable::default();
        table.fill = self.fill.load()?;
        for (id, place, tid) in self.values {
            table.insert(id, place.load()?, tid);
        }
        Some(table)
    }
}

type StateV1<'a> = State<CatalogV1<'a>, Vec<(Xid, TruncationV1)>>;

/// Version 1 kept a `TRUNCATE` that might get more tables as an event in the transaction's buffer.
#[derive(Deserialize)]
struct TruncationV1 {
    tables: Vec<Oid>,
    start: usize,
    end: usize,
    spilled: Option<Spilled>,
}

/// Version 1 deferred nothing, and followed DDL at once at every level.
fn migrate_v1(
    mut state: super::State,
    truncations: Vec<(Xid, TruncationV1)>,
) -> Option<super::State> {
    for (xid, truncation) in truncations {
        let top = state.transactions.top_of(xid);
        let last = (truncation.end, truncation.spilled.load()?);
        let open = state.transactions.get(top);
        if let Some(open) = open.filter(|it| (it.events.len(), it.spilled) == last) {
            let stamp = entry::events(open.events.get(truncation.start..)?)
                .next()?
                .stamp;
            open.events.truncate(truncation.start);
            for table in truncation.tables {
                let database = open.database;
                deferred::Deferred::Truncate { database, table }.write(stamp, &mut open.events);
            }
            state.deferring.add(top, stamp.lsn);
        }
    }
    for (top, open) in state.transactions.iter_mut() {
        if let Some(delete) = &open.pending_delete {
            state.deferring.add(top, delete.stamp.lsn);
        }
        if !state.catalog.is_logical() {
            (open.alterations).flush(&state.catalog, Viewer::All, &mut open.events);
        }
    }
    Some(state)
}

#[cfg(test)]
use crate::{change::stored::*, store::stored::*};
pin!(state: CHECKPOINT, CatalogId, IndexId, Aspect, TableKind, ReplicaIdentity, OldRows, FillState, StateV2, Checkpoint);
pin!(deferred: ENTRIES, RowOp, Subject, Aspect, LargeObjectEvent, LargeObjectEdit, Deferred);
