//! PostgreSQL's major versions, and all that differs between them.
//!
//! [`Major`] has no order, so no other file can compare versions: it asks [`Major::has`] for one
//! of the [`feature`]s below. The catalogs' columns, in `catalog/rows.rs`, name their majors too.

use super::Major;

/// The majors that waltee decodes, oldest first, each with its `XLOG_PAGE_MAGIC`
/// (`access/xlog_internal.h`).
const DECODED: [(u16, u16); 6] = [
    (14, 0xD10D),
    (15, 0xD110),
    (16, 0xD113),
    (17, 0xD116),
    (18, 0xD118),
    (19, 0xD122),
];

/// A difference between majors: the first that has it.
#[derive(Clone, Copy)]
pub struct Feature(u16);

impl Feature {
    /// Returns the first `server_version_num` that has it, for a server that is asked in SQL.
    pub fn server_version_num(self) -> i32 {
        i32::from(self.0) * 10_000
    }
}

pub mod feature {
    use super::Feature;

    // The WAL.

    /// `bimg_info` names one of three compression methods, and its flags are renumbered.
    pub const BKPIMAGE_COMPRESSION_METHODS: Feature = Feature(15);
    /// `XLOG_DBASE_CREATE_WAL_LOG` took the number of `XLOG_DBASE_DROP`.
    pub const DBASE_CREATE_WAL_LOG: Feature = Feature(15);
    /// Commit, abort and prepare records list dropped statistics.
    pub const DROPPED_STATS: Feature = Feature(15);
    /// `xl_xact_stats_item` has a 64-bit object id.
    pub const WIDE_STATS_ITEMS: Feature = Feature(18);
    /// One record prunes and freezes, and its flags say which arrays it has.
    pub const PRUNE_FREEZE: Feature = Feature(17);
    /// `xl_heap_prune` has 16 bits of flags, and no `reason`.
    pub const WIDE_PRUNE_FLAGS: Feature = Feature(19);
    /// `XLP_BKP_REMOVABLE` is gone, and `XLP_FIRST_IS_OVERWRITE_CONTRECORD` has its bit.
    pub const NO_BKP_REMOVABLE: Feature = Feature(19);
    /// `MultiXactOffset` has 64 bits, and the files of members have long names.
    pub const WIDE_MULTIXACT_OFFSETS: Feature = Feature(19);
    /// At `wal_level = replica`, a transaction is logged as at `logical` if a logical slot exists
    /// when it begins. `CheckPoint` tells whether one does.
    pub const EFFECTIVE_WAL_LEVEL: Feature = Feature(19);
    /// A table's new file may be written while the table is not locked.
    pub const REPACK_CONCURRENTLY: Feature = Feature(19);

    // The catalog.

    /// A role's membership has its own `inherit_option`.
    pub const INHERIT_OPTION: Feature = Feature(16);
    /// `RelationGetIndexList` records a deferrable primary key.
    pub const DEFERRABLE_PKINDEX: Feature = Feature(17);

    // Values.

    /// `"char"` prints a byte above 127 as an octal escape.
    pub const OCTAL_CHAR_OUTPUT: Feature = Feature(15);
    /// `jsonpath` puts a number in parentheses when an accessor follows it.
    pub const JSONPATH_NUMBER_PARENTHESES: Feature = Feature(15);
    /// `AclMode` has 64 bits.
    pub const WIDE_ACL_MODE: Feature = Feature(16);
    /// The SQL/JSON constructors and `system_user` are keywords.
    pub const JSON_CONSTRUCTOR_KEYWORDS: Feature = Feature(16);
    /// The SQL/JSON query functions, `json` and `merge_action` are keywords.
    pub const JSON_QUERY_KEYWORDS: Feature = Feature(17);
    pub const INFINITE_INTERVALS: Feature = Feature(17);
    /// `pg_lsn` prints its lower half with eight digits.
    pub const PADDED_LSNS: Feature = Feature(19);
    /// `pg_ndistinct` and `pg_dependencies` print as arrays of JSON objects.
    pub const STATISTICS_AS_JSON_ARRAYS: Feature = Feature(19);

    // Output plugins.

    /// pgoutput sends a prepared transaction at its prepare on any two-phase slot.
    pub const PGOUTPUT_TWO_PHASE: Feature = Feature(15);
    /// pgoutput sends nothing of a transaction that has nothing to publish.
    pub const PGOUTPUT_SKIPS_EMPTY_XACTS: Feature = Feature(15);
    /// For test_decoding's `skip-empty-xacts`, a transaction with a message is not empty.
    pub const MESSAGES_BEGIN_XACTS: Feature = Feature(17);
    /// pgoutput warns of a missing publication, and does not fail.
    pub const SKIPS_MISSING_PUBLICATIONS: Feature = Feature(18);
    /// A publication's list of every column differs from no list.
    pub const LITERAL_COLUMN_LISTS: Feature = Feature(18);

    // Commands and settings.

    /// `IDENTIFY_SYSTEM` gives the timeline as `int8`.
    pub const INT8_TIMELINE: Feature = Feature(16);
    pub const TRANSACTION_TIMEOUT: Feature = Feature(17);
    /// A partition has the identity columns of its root.
    pub const PARTITIONS_SHARE_IDENTITY: Feature = Feature(17);
}

impl Major {
    pub const OLDEST: Self = Self(DECODED[0].0);
    pub const NEWEST: Self = Self(DECODED[DECODED.len() - 1].0);

    /// Returns the majors that waltee decodes, oldest first.
    pub fn decoded() -> impl DoubleEndedIterator<Item = Self> {
        DECODED.into_iter().map(|(number, _)| Self(number))
    }

    /// Names the majors that waltee decodes, for a message: "14 to 19".
    pub fn decoded_range() -> String {
        format!("{} to {}", Self::OLDEST, Self::NEWEST)
    }

    pub fn is_decoded(self) -> bool {
        self.page_magic().is_some()
    }

    /// Returns `XLOG_PAGE_MAGIC`, if waltee decodes this major.
    pub fn page_magic(self) -> Option<u16> {
        let known = DECODED.iter().find(|(number, _)| *number == self.0);
        known.map(|(_, magic)| *magic)
    }

    /// Whether `pg_upgrade` leads from `other` to this one, and not back.
    pub fn succeeds(self, other: Self) -> bool {
        self.0 > other.0
    }

    pub fn has(self, feature: Feature) -> bool {
        self.0 >= feature.0
    }
}
