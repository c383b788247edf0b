//! A cache of how to decode each relation file, so that a row costs no catalog lookup.

use std::collections::hash_map::Entry;
use std::hash::Hash;
use std::num::NonZeroUsize;
use std::sync::Arc;

use lru::LruCache;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::pages::HeapPages;
use super::{DecoderSettings, TableScope, toast};
use crate::catalog::{Catalog, Contents, Relation, View};
use crate::change::Table;
use crate::datum::Encoding;
use crate::store::entry::{self, Definition, DefinitionId, Stamp};
use crate::wal::{Oid, RelFile, Xid};

const CAPACITY: NonZeroUsize = NonZeroUsize::new(4096).unwrap();
const RECENT_SLOTS: usize = 61;

/// How to treat the rows that are written to a file.
#[derive(Clone)]
pub enum Plan {
    Table(Arc<TablePlan>),
    /// A table whose definition depends on whose subtransaction the writer is.
    Undecided,
    /// `is_kept` says whether its values go to the TOAST store.
    Toast {
        is_kept: bool,
    },
    Rewrite(Oid),
    RewrittenToast {
        is_kept: bool,
    },
    LargeObjectPages,
    LargeObjectMetadata,
    Ignore,
    /// The catalog does not explain the file.
    Unknown,
}

impl Plan {
    /// Whether the file's pages must be kept. A TOAST table does not say whose
    /// it is, and a file of a database that is being created is not known yet.
    #[inline]
    pub fn needs_pages(&self, pages: &HeapPages) -> bool {
        let scope = &pages.scope;
        match self {
            Self::Table(plan) => {
                plan.relation.table.full_old_rows || matches!(scope, TableScope::All)
            }
            Self::LargeObjectPages | Self::LargeObjectMetadata => pages.large_objects,
            Self::Rewrite(table) if *table < Oid::FIRST_UNPINNED => true,
            Self::Undecided
            | Self::Toast { .. }
            | Self::Rewrite(_)
            | Self::RewrittenToast { .. } => *scope != TableScope::None,
            Self::Unknown => true,
            Self::Ignore => false,
        }
    }
}

pub struct TablePlan {
    pub relation: Relation,
    pub definition: Arc<Definition>,
}

/// The catalog's generation and the transaction's `catalog_mark`. A plan holds until one changes.
pub type Validity = (u64, u64);

/// The generation of plans for deferred rows. No catalog's is this high, so they serve nobody else.
pub const NO_GENERATION: u64 = u64::MAX;

pub struct Plans {
    settings: DecoderSettings,
    /// A direct-mapped cache in front of `files`, where a lookup costs as much as a short row.
    recent: Box<[Option<(RelFile, Validity, Plan)>; RECENT_SLOTS]>,
    files: LruCache<RelFile, (Validity, Plan), FxBuildHasher>,
    /// The catalog's generation when `files` was last emptied. Outdated plans that stayed would be
    /// freed much later, and leave holes among the catalog's tuples.
    files_generation: u64,
    tables: LastDefinitions,
    databases: FxHashMap<Oid, Definition>,
    databases_generation: u64,
}

/// The last definition of each table, by database and OID. Most DDL concerns other tables, and an
/// unchanged definition keeps its id.
type LastDefinitions = LruCache<(Oid, Oid), Arc<Definition>, FxBuildHasher>;

impl Plans {
    pub fn new(settings: DecoderSettings) -> Self {
        Self {
            settings,
            recent: Box::new([const { None }; RECENT_SLOTS]),
            files: empty_cache(),
            files_generation: 0,
            tables: empty_cache(),
            databases: FxHashMap::default(),
            databases_generation: 0,
        }
    }

    pub fn settings(&self) -> &DecoderSettings {
        &self.settings
    }

    #[inline]
    pub fn of_file(
        &mut self,
        file: RelFile,
        view: View,
        validity: Validity,
        counter: &mut u64,
    ) -> &Plan {
        let slot = file.rel_number.0 as usize % RECENT_SLOTS;
        if !matches!(self.recent[slot], Some((known, valid, _)) if (known, valid) == (file, validity))
        {
            self.recent[slot] = Some((file, validity, self.look_up(file, view, validity, counter)));
        }
        self.recent[slot]
            .as_ref()
            .map_or(&Plan::Unknown, |it| &it.2)
    }

    #[inline(never)]
    fn look_up(
        &mut self,
        file: RelFile,
        view: View,
        validity: Validity,
        counter: &mut u64,
    ) -> Plan {
        if validity.0 > self.files_generation && validity.0 != NO_GENERATION {
            self.files.clear();
            self.files_generation = validity.0;
        }
        let Self {
            files,
            tables,
            settings,
            ..
        } = self;
        let old_rows = &settings.old_rows;
        let is_kept = |oid| toast::covers(&settings.toast, view, oid);
        let mut make = || match view.contents(file) {
            Some(Contents::Table(oid)) => {
                match view.decided(|| table_plan(tables, old_rows, file.db_oid, oid, view, counter))
                {
                    Some(plan) => plan.map_or(Plan::Unknown, Plan::Table),
                    None => Plan::Undecided,
                }
            }
            Some(Contents::Toast(oid)) => Plan::Toast {
                is_kept: is_kept(oid),
            },
            Some(Contents::Rewrite(table)) => Plan::Rewrite(table),
            Some(Contents::RewrittenToast(oid)) => Plan::RewrittenToast {
                is_kept: is_kept(oid),
            },
            Some(Contents::LargeObjectPages) => Plan::LargeObjectPages,
            Some(Contents::LargeObjectMetadata) => Plan::LargeObjectMetadata,
            Some(Contents::Internal) => Plan::Ignore,
            None => Plan::Unknown,
        };
        let cached = files.get_or_insert_mut(file, || (validity, make()));
        if cached.0 != validity {
            *cached = (validity, make());
        }
        cached.1.clone()
    }

    /// Returns the plans of a `TRUNCATE`'s tables, or else writes a fault to `out`.
    pub fn of_truncated(
        &mut self,
        database: Oid,
        tables: &[Oid],
        view: View,
        counter: &mut u64,
        stamp: Stamp,
        out: &mut Vec<u8>,
    ) -> Option<Vec<Arc<TablePlan>>> {
        let plan = |&oid| {
            let plan = table_plan(
                &mut self.tables,
                &self.settings.old_rows,
                database,
                oid,
                view,
                counter,
            );
            if plan.is_none() {
                let cause =
                    format!("the catalog knows no table with OID {oid}, which was truncated");
                entry::write_fault(out, stamp, None, &cause);
            }
            plan
        };
        tables.iter().map(plan).collect()
    }

    #[inline]
    pub fn database(
        &mut self,
        oid: Oid,
        catalog: &Catalog,
        counter: &mut u64,
    ) -> Option<&Definition> {
        if std::mem::replace(&mut self.databases_generation, catalog.shared_generation())
            != catalog.shared_generation()
        {
            self.databases.clear();
        }
        Some(match self.databases.entry(oid) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(entry) => {
                let database = catalog.view(oid, Xid::INVALID).database()?;
                entry.insert(Definition::of_database(next_id(counter), &database))
            }
        })
    }
}

#[cold]
fn table_plan(
    known: &mut LastDefinitions,
    old_rows: &TableScope,
    database: Oid,
    oid: Oid,
    view: View,
    counter: &mut u64,
) -> Option<Arc<TablePlan>> {
    let mut relation = view.relation(oid)?;
    mark_full_old_rows(&mut relation.table, old_rows, view.database()?.encoding);
    let new = Arc::new(Definition::of_table(next_id(counter), &relation.table));
    let last = known.get_or_insert_mut((database, oid), || new.clone());
    if !last.is_like(&new) {
        *last = new;
    }
    Some(Arc::new(TablePlan {
        relation,
        definition: last.clone(),
    }))
}

fn mark_full_old_rows(table: &mut Table, old_rows: &TableScope, encoding: Encoding) {
    table.full_old_rows = old_rows.covers(|| table.names(encoding));
    if let Some(parent) = &mut table.parent {
        mark_full_old_rows(Arc::make_mut(parent), old_rows, encoding);
    }
}

pub fn next_id(counter: &mut u64) -> DefinitionId {
    *counter += 1;
    DefinitionId(*counter)
}

/// Returns a cache of [`CAPACITY`] that takes its memory as it fills.
fn empty_cache<K: Hash + Eq, V>() -> LruCache<K, V, FxBuildHasher> {
    let mut cache = LruCache::unbounded_with_hasher(FxBuildHasher);
    cache.resize(CAPACITY);
    cache
}
