//! How a checkpoint stores the catalog, and how a recording stores a seed.

use std::io::Read;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_bytes::{ByteBuf, Bytes};

use super::distinct::Distinct;
use super::versions::RowVersions;
use super::{creation, id, keys, outline, pages, pool, seed, status, tuple, versions};
use crate::change::stored::{ReplicaIdentity, SchemaColumn, TableKind};
use crate::datum::Name;
use crate::stored::{RelFile, Stores, Stream, stored};
use crate::wal::{self, Lsn, Major, Oid, Xid};

/// A record gives a tuple in at most three pieces, each with a length of 16 bits.
const LARGEST_TUPLE: usize = 4 << 16;

/// What several databases share is stored once, and referred to by its number. So is each tuple, in
/// the [`Tuples`] that come before it.
#[derive(Serialize, Deserialize)]
pub struct Catalog<'a> {
    major: Major,
    logical: bool,
    pages: Stream<'a, Pages<u32>>,
    files: Vec<(RelFile, Option<CatalogId>, u32)>,
    rows: Stream<'a, RowIndex>,
    indexes: Vec<((Oid, IndexId), u32)>,
    xacts: Xacts,
}

#[derive(Deserialize)]
pub struct CatalogV1<'a> {
    major: Major,
    logical: bool,
    files: Stream<'a, (RelFile, Option<CatalogId>, Pages<Tuple>)>,
    indexes: Stream<'a, ((Oid, IndexId), RowIndexV1)>,
    xacts: Xacts,
}

pub type Tuples<'a> = Stream<'a, &'a Bytes>;
type Pages<Tuple> = Vec<(u32, Option<Vec<Option<Tuple>>>)>;
type RowIndexV1 = Vec<(u64, Vec<Version>)>;

#[derive(Default, Serialize, Deserialize)]
struct RowIndex {
    committed: Vec<(u64, Option<u32>)>,
    changing: Vec<(u64, Vec<Version>)>,
}

/// What the catalog knows of transactions.
#[derive(Serialize, Deserialize)]
struct Xacts {
    written: Vec<(Xid, Vec<RowKey>)>,
    creations: Vec<Creation>,
    aborted: AbortedXids,
    generation: u64,
    shared_generation: u64,
}

impl<'a> Catalog<'a> {
    pub fn of(catalog: &'a super::Catalog) -> (Tuples<'a>, Self) {
        let (by_file, indexes) = (&catalog.pages.by_file, &catalog.versions.indexes);
        let pages = Distinct::of(by_file.values().map(|it| &it.pages));
        let rows = Distinct::of(indexes.values());
        let on_pages =
            (pages.values.iter()).flat_map(|it| it.values().flatten().flatten().flatten());
        let in_rows =
            (rows.values.iter()).flat_map(|it| it.values().filter_map(RowVersions::committed));
        let tuples = Arc::new(Distinct::of(
            on_pages.chain(in_rows).map(tuple::Tuple::bytes),
        ));
        let file = |(name, file): (_, &pages::CatalogFile)| {
            let number = pages.number(&file.pages);
            (Stores::of(name), Stores::of(&file.catalog), number)
        };
        let index = |(name, index): (_, &Arc<_>)| (Stores::of(name), rows.number(index));
        let (for_pages, for_rows) = (tuples.clone(), tuples.clone());
        let stored = Self {
            major: catalog.major,
            logical: catalog.logical,
            files: by_file.iter().map(file).collect(),
            indexes: indexes.iter().map(index).collect(),
            pages: Stream::new(
                (pages.values.into_iter()).map(move |it| numbered_pages(it, &for_pages)),
            ),
            rows: Stream::new(
                (rows.values.into_iter()).map(move |it| numbered_rows(it, &for_rows)),
            ),
            xacts: Xacts {
                written: Stores::of(&catalog.versions.written),
                creations: Stores::of(&catalog.creations),
                aborted: Stores::of(&catalog.aborted),
                generation: catalog.generation,
                shared_generation: catalog.shared_generation,
            },
        };
        let in_order = (0..tuples.values.len()).map(move |it| Bytes::new(tuples.values[it]));
        (Stream::new(in_order), stored)
    }

    /// Reads stored [`Tuples`] one by one, so that their bytes are never all in memory twice.
    pub fn read_tuples(mut input: impl Read) -> Option<Vec<tuple::Tuple>> {
        let mut buffer = vec![0; LARGEST_TUPLE];
        let (count, _) = postcard::from_io::<usize, _>((&mut input, &mut buffer)).ok()?;
        let read = |_| {
            postcard::from_io::<Tuple, _>((&mut input, &mut buffer))
                .ok()?
                .0
                .load()
        };
        (0..count).map(read).collect()
    }

    pub fn load(self, tuples: &[tuple::Tuple]) -> Option<super::Catalog> {
        let tuple = |number: u32| tuples.get(number as usize).cloned();
        let committed = |(key, number): (u64, Option<u32>)| {
            Some((key, RowVersions::Committed(load_option(number, tuple)?)))
        };
        let index = |rows: RowIndex| {
            let changing = rows.changing.into_iter().map(Stores::load);
            shared_index(rows.committed.into_iter().map(committed).chain(changing))
        };
        let pages = self.pages.items().map(|it| shared_pages(it, tuple));
        let pages: Vec<_> = pages.collect::<Option<_>>()?;
        let rows: Vec<_> = self.rows.items().map(index).collect::<Option<_>>()?;
        let files = self.files.into_iter();
        let files = files.map(|(name, id, number)| (name, id, pages.get(number as usize).cloned()));
        let indexes = self.indexes.into_iter();
        let indexes = indexes.map(|(name, number)| (name, rows.get(number as usize).cloned()));
        self.xacts.load(self.major, self.logical, files, indexes)
    }
}

impl CatalogV1<'_> {
    pub fn load(self) -> Option<super::Catalog> {
        let files = self.files.items();
        let files = files.map(|(name, id, pages)| (name, id, shared_pages(pages, Tuple::load)));
        let index = |rows: RowIndexV1| shared_index(rows.into_iter().map(Stores::load));
        let indexes = self.indexes.items().map(|(name, rows)| (name, index(rows)));
        self.xacts.load(self.major, self.logical, files, indexes)
    }
}

impl Xacts {
    fn load(
        self,
        major: Major,
        logical: bool,
        files: impl Iterator<Item = (RelFile, Option<CatalogId>, Option<Arc<pages::Pages>>)>,
        indexes: impl Iterator<Item = ((Oid, IndexId), Option<Arc<versions::RowIndex>>)>,
    ) -> Option<super::Catalog> {
        let files = files.map(|(name, id, pages)| {
            let (catalog, pages) = (id.load()?, pages?);
            Some((name.load()?, pages::CatalogFile { catalog, pages }))
        });
        let indexes = indexes.map(|(name, rows)| name.load().zip(rows));
        Some(super::Catalog {
            major,
            logical,
            pages: pages::CatalogPages {
                by_file: files.collect::<Option<_>>()?,
            },
            versions: versions::Versions {
                indexes: indexes.collect::<Option<_>>()?,
                written: self.written.load()?,
                history: Default::default(),
            },
            creations: self.creations.load()?,
            aborted: self.aborted.load()?,
            generation: self.generation,
            shared_generation: self.shared_generation,
        })
    }
}

fn numbered_pages(pages: &pages::Pages, tuples: &Distinct<[u8]>) -> Pages<u32> {
    let number = |tuple: &Option<tuple::Tuple>| Some(tuples.number(tuple.as_ref()?.bytes()));
    let page = |items: &Vec<_>| items.iter().map(number).collect();
    let pages = pages.iter();
    Vec::from_iter(pages.map(|(&blkno, it)| (blkno, it.as_ref().map(page))))
}

fn numbered_rows(rows: &versions::RowIndex, tuples: &Distinct<[u8]>) -> RowIndex {
    let mut stored = RowIndex::default();
    for (&key, versions) in rows {
        let number = versions.committed().map(|it| tuples.number(it.bytes()));
        match versions {
            RowVersions::Committed(_) => stored.committed.push((key, number)),
            RowVersions::Changing(_) => stored.changing.push((key, Stores::of(versions))),
        }
    }
    stored
}

fn load_option<S, M>(stored: Option<S>, load: impl Fn(S) -> Option<M>) -> Option<Option<M>> {
    stored.map_or(Some(None), |it| load(it).map(Some))
}

fn shared_pages<T>(
    pages: Pages<T>,
    tuple: impl Fn(T) -> Option<tuple::Tuple> + Copy,
) -> Option<Arc<pages::Pages>> {
    let page = |items: Vec<Option<T>>| {
        let mut tuples = Vec::with_capacity(items.len());
        for item in items {
            tuples.push(load_option(item, tuple)?);
        }
        Some(tuples)
    };
    let pages = pages
        .into_iter()
        .map(|(blkno, it)| Some((blkno, load_option(it, page)?)));
    let mut pages = Arc::new(pages.collect::<Option<_>>()?);
    pages::PAGES.share(&mut pages);
    Some(pages)
}

fn shared_index(
    rows: impl Iterator<Item = Option<(u64, RowVersions)>>,
) -> Option<Arc<versions::RowIndex>> {
    let mut index = Arc::new(rows.collect::<Option<_>>()?);
    versions::INDEXES.share(&mut index);
    Some(index)
}

impl Stores<RowVersions> for Vec<Version> {
    fn of(versions: &RowVersions) -> Self {
        Stores::<Vec<versions::Version>>::of(&versions.clone().into())
    }

    fn load(self) -> Option<RowVersions> {
        Stores::<Vec<versions::Version>>::load(self).map(Into::into)
    }
}

/// Version 1 of the checkpoint had none, so it is stored apart from the [`Catalog`].
pub type History = Vec<((RowKey, Lsn), Vec<Version>)>;

impl super::Catalog {
    pub fn stored_history(&self) -> History {
        Stores::of(&self.versions.history.before)
    }

    pub fn load_history(&mut self, history: History) -> Option<()> {
        history
            .load()
            .map(|before| self.versions.history.before = before)
    }
}

stored! {
    enum CatalogId for id::CatalogId {
        Class, Attribute, Type, Proc, Namespace, Index, Enum, Range, Inherits, Publication,
        PublicationRel, PublicationRelToast, PublicationNamespace, Collation, Operator, TsConfig,
        TsDict, Database, DatabaseToast, Authid, AuthidToast, AuthMembers, ReplicationOrigin,
        ReplicationOriginToast,
    };
    enum IndexId for keys::IndexId {
        Primary(catalog: CatalogId), ClassByRelfilenode, RangeByMultirange, ProcByName,
        OperatorByName,
    };
    struct RowKey for keys::RowKey { database: Oid, index: IndexId, first: u32, second: u32 };
    struct Version for versions::Version {
        tuple: Option<Tuple>, inserter: Option<Writer>, deleter: Option<Writer>,
    };
    struct Writer for versions::Writer { xid: Xid, top: Xid };
    struct Creation for creation::Creation { xid: Xid, dir: (Oid, Oid), map: RelationMap };
    struct RelationMap for wal::RelationMap { mappings: Vec<(Oid, Oid)> };
    struct AbortedXids for status::AbortedXids { xids: Vec<Xid>, updaters: Vec<(u32, Xid)> };

    struct Outline for outline::Outline {
        schema: Name, name: Name, kind: TableKind, columns: Vec<(i16, SchemaColumn)>,
        primary_key: Vec<i16>, replica_identity: ReplicaIdentity, identity_columns: Vec<i16>,
        parent: Option<(Oid, (Name, Name))>,
    };
    enum Aspect for outline::Aspect { Table, Column(attnum: i16), Key, Parent, Rewrite, Type, Label, Unlogged, Expression(attnum: i16) };
    struct Effect for outline::Effect { subject: Subject, aspect: Aspect, renames: bool };
    enum Subject for outline::Subject { Table(oid: Oid), Schema(oid: Oid), Type(oid: Oid) };
}

/// A tuple's bytes. Each is put in the pool as it is read, since most occur many times.
pub struct Tuple(Arc<[u8]>);

impl Stores<tuple::Tuple> for Tuple {
    fn of(tuple: &tuple::Tuple) -> Self {
        Self(tuple.bytes().clone())
    }

    fn load(self) -> Option<tuple::Tuple> {
        tuple::Tuple::from_shared(self.0)
    }
}

impl Serialize for Tuple {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&self.0)
    }
}

impl<'de> Deserialize<'de> for Tuple {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        <&[u8]>::deserialize(deserializer)
            .map(pool::share)
            .map(Self)
    }
}

#[derive(Serialize, Deserialize)]
pub struct Seed {
    major: Major,
    catalog_version: u32,
    start: Lsn,
    oldest_running: Option<Xid>,
    files: Vec<(String, Option<ByteBuf>)>,
}

impl Stores<seed::Seed> for Seed {
    fn of(seed: &seed::Seed) -> Self {
        let others = seed
            .files
            .others()
            .map(|(path, it)| (path, it.map(Vec::from)));
        let segments = seed
            .files
            .segments()
            .map(|(path, it)| (path, it.map(|it| it.content().into_owned())));
        let files = others.chain(segments);
        Self {
            major: seed.files.major,
            catalog_version: seed.files.catalog_version,
            start: seed.start,
            oldest_running: seed.oldest_running,
            files: files
                .map(|(path, it)| (path.into(), it.map(Into::into)))
                .collect(),
        }
    }

    fn load(self) -> Option<seed::Seed> {
        // Only a seed that has succeeded is stored, so it has no doubts of its images.
        let mut seed = seed::Seed::new(
            self.major,
            self.catalog_version,
            self.start,
            self.oldest_running,
        );
        for (path, content) in self.files {
            seed.add(path, content.load()?);
        }
        Some(seed)
    }
}
