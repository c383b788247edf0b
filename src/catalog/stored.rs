//! How a checkpoint stores the catalog, and how a recording stores a seed.

use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_bytes::ByteBuf;

use super::files::ServerFiles;
use super::{creation, id, keys, outline, pages, pool, seed, status, tuple, versions};
use crate::change::stored::{ReplicaIdentity, SchemaColumn, TableKind};
use crate::datum::Name;
use crate::stored::{RelFile, Stores, Stream, pair, stored};
use crate::wal::{self, Lsn, Major, Oid, Xid};

#[derive(Serialize, Deserialize)]
pub struct Catalog<'a> {
    major: Major,
    logical: bool,
    pages: Stream<'a, (RelFile, CatalogFile)>,
    indexes: Stream<'a, ((Oid, IndexId), RowIndex<'a>)>,
    written: Vec<(Xid, Vec<RowKey>)>,
    creations: Vec<Creation>,
    aborted: AbortedXids,
    generation: u64,
    shared_generation: u64,
}

type RowIndex<'a> = Stream<'a, (u64, Vec<Version>)>;

impl<'a> Catalog<'a> {
    pub fn of(catalog: &'a super::Catalog) -> Self {
        let index = |(id, rows): (_, &'a versions::RowIndex)| {
            (Stores::of(id), Stream::new(rows.iter().map(pair)))
        };
        Self {
            major: catalog.major,
            logical: catalog.logical,
            pages: Stream::new(catalog.pages.by_file.iter().map(pair)),
            indexes: Stream::new(catalog.versions.indexes.iter().map(index)),
            written: Stores::of(&catalog.versions.written),
            creations: Stores::of(&catalog.creations),
            aborted: Stores::of(&catalog.aborted),
            generation: catalog.generation,
            shared_generation: catalog.shared_generation,
        }
    }

    pub fn load(self) -> Option<super::Catalog> {
        let index = |(id, rows): ((Oid, IndexId), RowIndex)| Some((id.load()?, rows.load()?));
        Some(super::Catalog {
            major: self.major,
            logical: self.logical,
            pages: pages::CatalogPages {
                by_file: self.pages.load()?,
            },
            versions: versions::Versions {
                indexes: self.indexes.items().map(index).collect::<Option<_>>()?,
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

type Page = Vec<Option<Tuple>>;

stored! {
    struct CatalogFile for pages::CatalogFile {
        catalog: Option<CatalogId>, pages: Vec<(u32, Option<Page>)>,
    };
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
        Self {
            major: seed.files.major,
            catalog_version: seed.files.catalog_version,
            start: seed.start,
            oldest_running: seed.oldest_running,
            files: Stores::of(&seed.files.by_path),
        }
    }

    fn load(self) -> Option<seed::Seed> {
        Some(seed::Seed {
            start: self.start,
            oldest_running: self.oldest_running,
            files: ServerFiles {
                major: self.major,
                catalog_version: self.catalog_version,
                by_path: self.files.load()?,
            },
            // Only a seed that has succeeded is stored.
            doubts_images: false,
        })
    }
}
