//! The layouts of the catalogs that waltee keeps, from `catalog/pg_*.h`.

use super::columns::{CatalogRow, Columns, catalogs, is_in, plain, sql, vector_values};
use super::id::CatalogId;
use super::tuple::Tuple;
use crate::change::{Actions, Database, Publication, ReplicaIdentity, TableKind};
use crate::datum::{Encoding, TypeLayout};
use crate::wal::{Major, Oid};

catalogs! {
    PgClass in Class {
        pub oid: oid, pub relname: name, pub relnamespace: oid,
        pub reltype: oid, skip reloftype: oid, skip relowner: oid, skip relam: oid,
        pub relfilenode: oid, pub reltablespace: oid,
        skip relpages: int4, skip reltuples: float4, skip relallvisible: int4,
        skip relallfrozen: int4 = 18..,
        pub reltoastrelid: oid, skip relhasindex: bool, skip relisshared: bool,
        pub relpersistence: char, pub relkind: char,
        skip relnatts: int2, skip relchecks: int2, skip relhasrules: bool,
        skip relhastriggers: bool, skip relhassubclass: bool, skip relrowsecurity: bool,
        skip relforcerowsecurity: bool, skip relispopulated: bool,
        pub relreplident: char, pub relispartition: bool, pub relrewrite: oid,
    }
    PgAttribute in Attribute {
        pub attrelid: oid, pub attname: name, pub atttypid: oid,
        skip attstattarget: int4 = ..=15,
        pub attlen: int2, pub attnum: int2,
        skip attndims: int4 = ..=15,
        skip attcacheoff: int4 = ..=17,
        pub atttypmod: int4,
        skip attndims: int2 = 16..,
        skip attbyval: bool, pub attalign: char, skip attstorage: char, skip attcompression: char,
        pub attnotnull: bool, pub atthasdef: bool, pub atthasmissing: bool,
        skip attidentity: char, pub attgenerated: char, pub attisdropped: bool,
        skip attislocal: bool,
        skip attinhcount: int4 = ..=15,
        skip attinhcount: int2 = 16..,
        skip attstattarget: int2 = 16..=16,
        skip attcollation: oid,
        skip attstattarget: int2 = 17..,
        skip attacl: _aclitem, skip attoptions: _text, skip attfdwoptions: _text,
        pub attmissingval: anyarray,
    }
    PgType in Type {
        pub oid: oid, pub typname: name, pub typnamespace: oid, skip typowner: oid,
        pub typlen: int2, skip typbyval: bool, pub typtype: char, skip typcategory: char,
        skip typispreferred: bool, skip typisdefined: bool, pub typdelim: char, pub typrelid: oid,
        pub typsubscript: regproc, pub typelem: oid, skip typarray: oid,
        skip typinput: regproc, pub typoutput: regproc, skip typreceive: regproc,
        pub typsend: regproc, skip typmodin: regproc, pub typmodout: regproc,
        skip typanalyze: regproc, pub typalign: char, pub typstorage: char, skip typnotnull: bool,
        pub typbasetype: oid, pub typtypmod: int4,
    }
    PgProc in Proc {
        pub oid: oid, pub proname: name, pub pronamespace: oid, skip proowner: oid,
        pub prolang: oid, skip procost: float4, skip prorows: float4, skip provariadic: oid,
        skip prosupport: regproc, skip prokind: char, skip prosecdef: bool,
        skip proleakproof: bool, skip proisstrict: bool, skip proretset: bool,
        skip provolatile: char, skip proparallel: char, skip pronargs: int2,
        skip pronargdefaults: int2, skip prorettype: oid, pub proargtypes: oidvector,
        skip proallargtypes: _oid, skip proargmodes: _char, skip proargnames: _text,
        skip proargdefaults: pg_node_tree, skip protrftypes: _oid, pub prosrc: text,
    }
    PgNamespace in Namespace { pub oid: oid, pub nspname: name, }
    PgIndex in Index {
        pub indexrelid: oid, pub indrelid: oid, skip indnatts: int2, pub indnkeyatts: int2,
        skip indisunique: bool,
        skip indnullsnotdistinct: bool = 15..,
        pub indisprimary: bool, skip indisexclusion: bool, pub indimmediate: bool,
        skip indisclustered: bool, pub indisvalid: bool, skip indcheckxmin: bool,
        skip indisready: bool, pub indislive: bool, pub indisreplident: bool,
        pub indkey: int2vector,
    }
    PgEnum in Enum {
        pub oid: oid, pub enumtypid: oid, pub enumsortorder: float4, pub enumlabel: name,
    }
    PgRange in Range { pub rngtypid: oid, pub rngsubtype: oid, pub rngmultitypid: oid, }
    PgInherits in Inherits {
        pub inhrelid: oid, pub inhparent: oid, skip inhseqno: int4, pub inhdetachpending: bool,
    }
    PgPublication in Publication {
        pub oid: oid, pub pubname: name, skip pubowner: oid, pub puballtables: bool,
        skip puballsequences: bool = 19..,
        pub pubinsert: bool, pub pubupdate: bool, pub pubdelete: bool, pub pubtruncate: bool,
        pub pubviaroot: bool,
        pub pubgencols: char = 18..,
    }
    PgPublicationRel in PublicationRel {
        skip oid: oid, pub prpubid: oid, pub prrelid: oid,
        pub prexcept: bool = 19..,
        pub prqual: pg_node_tree = 15..,
        pub prattrs: int2vector = 15..,
    }
    PgPublicationNamespace in PublicationNamespace {
        skip oid: oid = 15.., pub pnpubid: oid = 15.., pub pnnspid: oid = 15..,
    }
    PgCollation in Collation {
        pub oid: oid, pub collname: name, pub collnamespace: oid, skip collowner: oid,
        skip collprovider: char, skip collisdeterministic: bool, pub collencoding: int4,
    }
    PgOperator in Operator {
        pub oid: oid, pub oprname: name, pub oprnamespace: oid, skip oprowner: oid,
        skip oprkind: char, skip oprcanmerge: bool, skip oprcanhash: bool,
        pub oprleft: oid, pub oprright: oid,
    }
    PgTsConfig in TsConfig { pub oid: oid, pub cfgname: name, pub cfgnamespace: oid, }
    PgTsDict in TsDict { pub oid: oid, pub dictname: name, pub dictnamespace: oid, }

    /// `datcollate` moved and changed its type, so an underscore tells the older one apart.
    PgDatabase in Database {
        pub oid: oid, pub datname: name, pub datdba: oid, pub encoding: int4,
        pub datcollate_: name = ..=14,
        skip datctype: name = ..=14,
        pub datlocprovider: char = 15..,
        skip datistemplate: bool, pub datallowconn: bool,
        skip dathasloginevt: bool = 17..,
        pub datconnlimit: int4,
        skip datlastsysoid: oid = ..=14,
        skip datfrozenxid: xid, skip datminmxid: xid, pub dattablespace: oid,
        pub datcollate: text = 15..,
        skip datctype: text = 15..,
        skip daticulocale: text = 15..=16,
        skip datlocale: text = 17..,
        skip daticurules: text = 16..,
        skip datcollversion: text = 15..,
        pub datacl: _aclitem,
    }
    PgAuthid in Authid {
        pub oid: oid, pub rolname: name, pub rolsuper: bool, pub rolinherit: bool,
        skip rolcreaterole: bool, skip rolcreatedb: bool, pub rolcanlogin: bool,
        pub rolreplication: bool, skip rolbypassrls: bool, skip rolconnlimit: int4,
        pub rolpassword: text, pub rolvaliduntil: timestamptz,
    }
    PgAuthMembers in AuthMembers {
        pub oid: oid = 16..,
        pub roleid: oid, pub member: oid, skip grantor: oid, skip admin_option: bool,
        pub inherit_option: bool = 16..,
    }
    PgReplicationOrigin in ReplicationOrigin { pub roident: oid, pub roname: text, }
    /// A row of any TOAST table.
    ToastChunk in DatabaseToast { pub chunk_id: oid, pub chunk_seq: int4, pub chunk_data: bytea, }
}

pub const RELKIND_RELATION: u8 = b'r';
pub const RELKIND_TOASTVALUE: u8 = b't';
pub const RELKIND_MATVIEW: u8 = b'm';
pub const RELKIND_PARTITIONED_TABLE: u8 = b'p';
pub const RELKIND_COMPOSITE_TYPE: u8 = b'c';
pub const RELKIND_FOREIGN_TABLE: u8 = b'f';
pub const RELPERSISTENCE_PERMANENT: u8 = b'p';
pub const RELPERSISTENCE_UNLOGGED: u8 = b'u';
pub const RELPERSISTENCE_TEMP: u8 = b't';
pub const ATTRIBUTE_GENERATED_STORED: u8 = b's';
pub const ATTRIBUTE_GENERATED_VIRTUAL: u8 = b'v';
pub const TYPTYPE_COMPOSITE: u8 = b'c';
pub const TYPTYPE_ENUM: u8 = b'e';
pub const TYPTYPE_MULTIRANGE: u8 = b'm';
pub const TYPTYPE_RANGE: u8 = b'r';

impl PgClass<'_> {
    /// Returns the kind of a relation whose changes are in the logical stream.
    pub fn table_kind(&self) -> Option<TableKind> {
        let is_decoded = self.relpersistence == RELPERSISTENCE_PERMANENT
            && self.oid >= Oid::FIRST_UNPINNED
            && self.relrewrite == Oid::INVALID;
        match self.relkind {
            RELKIND_RELATION if is_decoded => Some(TableKind::Ordinary),
            RELKIND_PARTITIONED_TABLE if is_decoded => Some(TableKind::Partitioned),
            RELKIND_MATVIEW if is_decoded => Some(TableKind::MaterializedView),
            _ => None,
        }
    }

    pub fn is_unlogged_table(&self) -> bool {
        (self.relkind, self.relpersistence, self.relrewrite)
            == (RELKIND_RELATION, RELPERSISTENCE_UNLOGGED, Oid::INVALID)
    }

    pub fn replica_identity(&self) -> ReplicaIdentity {
        const REPLICA_IDENTITY_DEFAULT: u8 = b'd';
        const REPLICA_IDENTITY_FULL: u8 = b'f';
        const REPLICA_IDENTITY_INDEX: u8 = b'i';
        match self.relreplident {
            REPLICA_IDENTITY_DEFAULT => ReplicaIdentity::Default,
            REPLICA_IDENTITY_FULL => ReplicaIdentity::Full,
            REPLICA_IDENTITY_INDEX => ReplicaIdentity::Index,
            _ => ReplicaIdentity::Nothing,
        }
    }
}

impl PgAttribute<'_> {
    pub fn layout(&self) -> TypeLayout {
        TypeLayout::new(self.attlen, self.attalign)
    }
}

impl PgType<'_> {
    /// Whether SQL spells it `element[]`, as `format_type` decides. `name` has elements too.
    pub fn is_array(&self) -> bool {
        const F_ARRAY_SUBSCRIPT_HANDLER: Oid = Oid(6179);
        const TYPSTORAGE_PLAIN: u8 = b'p';
        self.typelem != Oid::INVALID
            && self.typsubscript == F_ARRAY_SUBSCRIPT_HANDLER
            && self.typstorage != TYPSTORAGE_PLAIN
    }
}

impl<'a> PgProc<'a> {
    /// Returns the symbol of a function that is written in C.
    pub fn symbol(&self) -> Option<&'a [u8]> {
        const INTERNAL_LANGUAGE_ID: Oid = Oid(12);
        const C_LANGUAGE_ID: Oid = Oid(13);
        plain(self.prosrc).filter(|_| matches!(self.prolang, INTERNAL_LANGUAGE_ID | C_LANGUAGE_ID))
    }

    pub fn argument_types(&self) -> impl Iterator<Item = Oid> {
        let types = vector_values(plain(self.proargtypes).unwrap_or_default());
        types.map(u32::from_le_bytes).map(Oid)
    }
}

impl PgIndex<'_> {
    /// Returns the `attnum` of each key column, without those that are only included.
    pub fn key(&self) -> Vec<i16> {
        let columns = vector_values(plain(self.indkey).unwrap_or_default());
        let count = usize::try_from(self.indnkeyatts).unwrap_or(0);
        columns.map(i16::from_le_bytes).take(count).collect()
    }
}

impl PgPublication<'_> {
    pub fn describe(self) -> Publication {
        const PUBLISH_GENCOLS_STORED: u8 = b's';
        Publication {
            oid: self.oid,
            name: self.pubname.into(),
            all_tables: self.puballtables,
            actions: Actions {
                insert: self.pubinsert,
                update: self.pubupdate,
                delete: self.pubdelete,
                truncate: self.pubtruncate,
            },
            via_partition_root: self.pubviaroot,
            generated_columns: self.pubgencols == PUBLISH_GENCOLS_STORED,
        }
    }
}

impl PgDatabase<'_> {
    /// Whether a `DROP DATABASE` has begun, so that its files may be gone.
    pub fn is_invalid(&self) -> bool {
        const DATCONNLIMIT_INVALID_DB: i32 = -2;
        self.datconnlimit == DATCONNLIMIT_INVALID_DB
    }

    pub fn describe(&self) -> Database {
        const COLLPROVIDER_BUILTIN: u8 = b'b';
        const COLLPROVIDER_ICU: u8 = b'i';
        let locale = plain(self.datcollate).unwrap_or(self.datcollate_);
        Database {
            oid: self.oid,
            name: self.datname.into(),
            encoding: Encoding(self.encoding.try_into().unwrap_or(u8::MAX)),
            bytewise_collation: match self.datlocprovider {
                COLLPROVIDER_BUILTIN => true,
                COLLPROVIDER_ICU => false,
                _ => matches!(locale, b"C" | b"POSIX"),
            },
        }
    }
}

#[cfg(test)]
impl super::Catalog {
    /// Checks the layouts against this catalog's own `pg_attribute` and `pg_type`.
    pub fn assert_layouts(&self) {
        const TEMPLATE1: Oid = Oid(1);
        let (view, text) = (self.view(TEMPLATE1, crate::wal::Xid::INVALID), |it| {
            str::from_utf8(it).unwrap()
        });
        for (catalog, ours) in layouts(self.major) {
            let (_, oid) = CatalogId::all().find(|it| it.0 == catalog).unwrap();
            let typname = |it: &PgAttribute| view.get::<PgType>(it.atttypid).unwrap().typname;
            let theirs = view
                .attributes(oid)
                .map(|it| (text(it.attname), text(typname(&it))));
            let ours: Vec<_> = ours
                .iter()
                .map(|it| (it.0.trim_end_matches('_'), it.1))
                .collect();
            assert_eq!(
                ours,
                theirs.take(ours.len()).collect::<Vec<_>>(),
                "in {}",
                self.major
            );
        }
    }
}
