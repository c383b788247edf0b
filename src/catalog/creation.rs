//! `CREATE DATABASE ... STRATEGY wal_log`, which logs an image of each of the template's pages.
//!
//! No record names the template, and `pg_class` may come last, so the images of every file that
//! is a catalog's in some database are kept until the commit sorts them out. The pages hold dead
//! tuples too, with nothing in their headers to say so.

use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

use super::adopt::{Fate, Judge, Place, standing};
use super::{Catalog, CatalogError};
use crate::wal::{Oid, RelFile, RelationMap, Xid};

#[derive(Serialize, Deserialize)]
pub struct Creation {
    xid: Xid,
    database: Oid,
    tablespace: Oid,
    map: RelationMap,
}

/// What it takes to judge a catalog tuple whose transactions have all ended.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Past {
    /// The transactions that wrote to a catalog and aborted.
    pub aborted: FxHashSet<Xid>,
    /// The multixacts on catalog tuples whose updater was open or had aborted.
    pub updaters: FxHashMap<u32, Xid>,
}

impl Past {
    /// No tuple holds an xid before `oldest` any more, and it may be reused.
    pub fn forget_before(&mut self, oldest: Xid) {
        self.aborted.retain(|xid| !xid.precedes(oldest));
        self.updaters.retain(|_, xid| !xid.precedes(oldest));
    }
}

/// A template has no open transactions.
impl Judge for &Past {
    fn fate(&mut self, xid: Xid) -> Fate {
        if self.aborted.contains(&xid) {
            Fate::Aborted
        } else {
            Fate::Committed
        }
    }

    fn updater(&mut self, multixact: u32) -> Option<Xid> {
        self.updaters.get(&multixact).copied()
    }
}

impl Catalog {
    pub(super) fn begin_creation(&mut self, xid: Xid, database: Oid, tablespace: Oid) {
        let map = RelationMap::default();
        self.creations.push(Creation {
            xid,
            database,
            tablespace,
            map,
        });
        let numbers: Vec<_> = self.mirror.names().map(|file| file.number).collect();
        for number in numbers {
            self.mirror.track(RelFile {
                tablespace,
                database,
                number,
            });
        }
    }

    pub(super) fn map_creation(&mut self, database: Oid, map: &RelationMap) {
        for creation in self
            .creations
            .iter_mut()
            .filter(|it| it.database == database)
        {
            creation.map = map.clone();
        }
    }

    /// Ends the creations by any of `xids`.
    pub(super) fn end_creations(
        &mut self,
        xids: &FxHashSet<Xid>,
        committed: bool,
    ) -> Result<(), CatalogError> {
        let ended: Vec<_> = self
            .creations
            .extract_if(.., |it| xids.contains(&it.xid))
            .collect();
        for Creation {
            database,
            tablespace,
            map,
            ..
        } in ended
        {
            if committed {
                let past = self.past.clone();
                let place = Place {
                    database,
                    tablespace,
                    map: &map,
                };

                let files = place.catalog_files(&self.mirror, self.major, |tuple, _| {
                    standing(tuple, &mut &past).is_some()
                });
                self.adopt(&files, &mut &past)?;
            }
            self.mirror
                .retain(|name, file| name.database != database || file.kind.is_some());
        }
        Ok(())
    }
}
