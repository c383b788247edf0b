//! How a checkpoint stores the decoder's state, in each version of [`CHECKPOINT`].

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::{
    alterations, deferred, definitions, events, pages, render, subtransactions, transactions,
};
use crate::catalog::stored::*;
use crate::change::stored::Prepared;
use crate::store::entry;
use crate::store::stored::{Definition, Spilled, Stamp};
use crate::stored::{Cluster, RelFile, Stores, pin, stored};
use crate::wal::{Lsn, Oid, Xid};

/// The versions differ only in `deferring`.
#[derive(Serialize, Deserialize)]
pub struct State<'a, Deferring = Vec<Xid>> {
    cluster: Cluster,
    position: Lsn,
    catalog: Catalog<'a>,
    transactions: Transactions,
    preexisting: Vec<Xid>,
    deferring: Deferring,
    pages: HeapPages,
    counter: u64,
}

impl super::State {
    pub fn stored(&self) -> State<'_> {
        State {
            cluster: Stores::of(&self.cluster),
            position: self.position,
            catalog: Catalog::of(&self.catalog),
            transactions: Stores::of(&self.transactions),
            preexisting: Stores::of(&self.preexisting),
            deferring: Stores::of(&self.deferring),
            pages: Stores::of(&self.pages),
            counter: self.counter,
        }
    }

    /// Reads the state in a checkpoint of the given version.
    pub fn load(version: u32, bytes: &[u8]) -> Option<Self> {
        if version == 1 {
            let (mut state, truncations) = postcard::from_bytes::<StateV1>(bytes).ok()?.split()?;
            for (xid, truncation) in truncations {
                truncation.migrate(xid, &mut state)?;
            }
            return Some(state);
        }
        let (state, deferring) = postcard::from_bytes::<State>(bytes).ok()?.split()?;
        Some(Self {
            deferring: deferring.load()?,
            ..state
        })
    }
}

impl<Deferring> State<'_, Deferring> {
    fn split(self) -> Option<(super::State, Deferring)> {
        let state = super::State {
            cluster: self.cluster.load()?,
            position: self.position,
            catalog: self.catalog.load()?,
            transactions: self.transactions.load()?,
            preexisting: self.preexisting.load()?,
            deferring: Default::default(),
            pages: self.pages.load()?,
            counter: self.counter,
        };
        Some((state, self.deferring))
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
    transient { memory };
    struct Subtransactions for subtransactions::Subtransactions { runs: Vec<(u32, (u32, Xid))> };
    struct Definitions for definitions::Definitions { by_id: Vec<Box<Definition>> };
    struct ToastChunks for render::ToastChunks { values: Vec<(Oid, ByteBuf)>, lost: bool };
    struct PendingDelete for events::PendingDelete {
        file: RelFile, stamp: Stamp, header: [u8; 5], body: ByteBuf, key_only: bool,
    };
    struct Alterations for alterations::Alterations {
        database: Oid, xid: Xid, origin: u16, tables: Vec<(Oid, Altered)>,
    };
    struct Altered for alterations::Altered {
        before: Option<Outline>, first: Lsn, last: Lsn, edits: Vec<(Aspect, Lsn)>, recomputed: bool,
    };
    struct HeapPages for pages::HeapPages {
        scope: OldRows, cache: PageCache, checkpoints: Vec<(Lsn, Lsn)>,
    }
    transient { old };
    enum OldRows for super::OldRows { Identity, All, Of(patterns: Vec<String>) };
    struct PageCache for pages::PageCache {
        index: Vec<((RelFile, u32), (u32, u32))>, files: Vec<Spilled>, first: u32,
    }
    transient { recent, writer };

    enum Deferred for deferred::Deferred { Truncate { table: Oid, definition: u64 } };
}

type StateV1<'a> = State<'a, Vec<(Xid, TruncationV1)>>;

/// Version 1 kept a `TRUNCATE` that might get more tables as an event in the transaction's buffer.
#[derive(Deserialize)]
struct TruncationV1 {
    tables: Vec<Oid>,
    start: usize,
    end: usize,
    spilled: Option<Spilled>,
}

impl TruncationV1 {
    /// Replaces the event by a deferred one for each table, if it is still the last.
    fn migrate(self, xid: Xid, state: &mut super::State) -> Option<()> {
        let top = state.transactions.top_of(xid);
        let last = (self.end, self.spilled.load()?);
        let open = state.transactions.get(top);
        let Some(open) = open.filter(|it| (it.events.len(), it.spilled) == last) else {
            return Some(());
        };
        let event = entry::events(open.events.get(self.start..)?).next()?;
        let Some(definitions) = event.truncated_tables() else {
            return Some(());
        };
        let stamp = event.stamp;
        open.events.truncate(self.start);
        for (table, definition) in self.tables.into_iter().zip(definitions) {
            let truncate = deferred::Deferred::Truncate { table, definition };
            entry::write_deferred(&mut open.events, stamp, &Deferred::of(&truncate));
        }
        state.deferring.insert(xid);
        Some(())
    }
}

#[cfg(test)]
use crate::{change::stored::*, store::stored::*};
pin!(state: CHECKPOINT, CatalogId, IndexId, Aspect, TableKind, ReplicaIdentity, OldRows, State, Checkpoint);
pin!(deferred: ENTRIES, Deferred);
