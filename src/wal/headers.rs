//! PostgreSQL's structs and constants under their own names, header by header.
//!
//! Each struct is declared as in C, so that the compiler pads it as C's does. One that PostgreSQL
//! logs without its trailing padding (`SizeOfHeapInsert`, for instance) is `packed`. A flexible
//! array at a struct's end is left to the parser.

#![allow(non_camel_case_types, non_snake_case, non_upper_case_globals)]

use zerocopy::{FromBytes, Immutable, Unalign};

use super::{Lsn, Oid, RelFile, Timestamp, Xid};

const _: () = assert!(cfg!(all(
    target_endian = "little",
    target_pointer_width = "64"
)));

/// Takes a `T` from the start of `input`.
#[inline(always)]
pub fn take<T: FromBytes>(input: &mut &[u8]) -> Option<T> {
    let value;
    (value, *input) = T::read_from_prefix(input).ok()?;
    Some(value)
}

/// Takes an array from the start of `input`, without copying it.
#[inline(always)]
pub fn take_array<'a, T: FromBytes + Immutable>(
    input: &mut &'a [u8],
    count: usize,
) -> Option<&'a [Unalign<T>]> {
    let items;
    (items, *input) = FromBytes::ref_from_prefix_with_elems(input, count).ok()?;
    Some(items)
}

/// Takes an `int` and an array of that many items.
#[inline(always)]
pub fn take_counted<'a, T: FromBytes + Immutable>(
    input: &mut &'a [u8],
) -> Option<&'a [Unalign<T>]> {
    let count: u32 = take(input)?;
    take_array(input, count as usize)
}

macro_rules! c_structs {
    ($($(#[$attribute:meta])* struct $name:ident $(<$($part:ident),+>)? { $($field:ident: $type:ty),* $(,)? })*) => {$(
        #[derive(Clone, Copy, FromBytes, Immutable)]
        #[repr(C)]
        $(#[$attribute])*
        pub struct $name $(<$($part),+>)? { $(pub $field: $type),* }
    )*};
}

/// C's `bool`, for which any byte is valid.
type Bool = u8;
pub type BlockNumber = u32;
pub type OffsetNumber = u16;
pub type MultiXactId = u32;

// pg_config.h, c.h, utils/memutils.h
pub const MAXIMUM_ALIGNOF: usize = 8;
pub const MaxAllocSize: usize = 0x3FFF_FFFF;

// access/xlog_internal.h
c_structs! {
    struct XLogPageHeaderData {
        xlp_magic: u16, xlp_info: u16, xlp_tli: u32, xlp_pageaddr: Lsn, xlp_rem_len: u32,
    }
    struct XLogLongPageHeaderData {
        std: XLogPageHeaderData, xlp_sysid: u64, xlp_seg_size: u32, xlp_xlog_blcksz: u32,
    }
    struct xl_parameter_change {
        MaxConnections: i32, max_worker_processes: i32, max_wal_senders: i32,
        max_prepared_xacts: i32, max_locks_per_xact: i32, wal_level: i32, wal_log_hints: Bool,
        track_commit_timestamp: Bool,
    }
}
pub const XLP_FIRST_IS_CONTRECORD: u16 = 0x0001;
pub const XLP_LONG_HEADER: u16 = 0x0002;
pub const XLP_FIRST_IS_OVERWRITE_CONTRECORD: u16 = 0x0008;
/// From `feature::NO_BKP_REMOVABLE` on, this is the bit of the flag above.
pub const XLP_BKP_REMOVABLE: u16 = 0x0004;

// access/xlog.h
pub const WAL_LEVEL_REPLICA: i32 = 1;
pub const WAL_LEVEL_LOGICAL: i32 = 2;

// access/xlogrecord.h
c_structs! {
    struct XLogRecord {
        xl_tot_len: u32, xl_xid: Xid, xl_prev: Lsn, xl_info: u8, xl_rmid: u8, xl_crc: u32,
    }
    struct XLogRecordBlockHeader { id: u8, fork_flags: u8, data_length: u16 }
    #[repr(packed)]
    struct XLogRecordBlockImageHeader { length: u16, hole_offset: u16, bimg_info: u8 }
}
pub const XLR_RMGR_INFO_MASK: u8 = 0xF0;
pub const XLR_MAX_BLOCK_ID: u8 = 32;
pub const XLR_BLOCK_ID_TOPLEVEL_XID: u8 = 252;
pub const XLR_BLOCK_ID_ORIGIN: u8 = 253;
pub const XLR_BLOCK_ID_DATA_LONG: u8 = 254;
pub const XLR_BLOCK_ID_DATA_SHORT: u8 = 255;
pub const BKPBLOCK_FORK_MASK: u8 = 0x0F;
pub const BKPBLOCK_HAS_IMAGE: u8 = 0x10;
pub const BKPBLOCK_SAME_REL: u8 = 0x80;
pub const BKPIMAGE_HAS_HOLE: u8 = 0x01;
/// PostgreSQL 14 has this flag in place of the next three.
pub const BKPIMAGE_IS_COMPRESSED: u8 = 0x02;
pub const BKPIMAGE_COMPRESS_PGLZ: u8 = 0x04;
pub const BKPIMAGE_COMPRESS_LZ4: u8 = 0x08;
pub const BKPIMAGE_COMPRESS_ZSTD: u8 = 0x10;

// access/rmgrlist.h
pub const RM_XLOG_ID: u8 = 0;
pub const RM_XACT_ID: u8 = 1;
pub const RM_SMGR_ID: u8 = 2;
pub const RM_DBASE_ID: u8 = 4;
pub const RM_MULTIXACT_ID: u8 = 6;
pub const RM_RELMAP_ID: u8 = 7;
pub const RM_STANDBY_ID: u8 = 8;
pub const RM_HEAP2_ID: u8 = 9;
pub const RM_HEAP_ID: u8 = 10;
pub const RM_BTREE_ID: u8 = 11;
pub const RM_HASH_ID: u8 = 12;
pub const RM_LOGICALMSG_ID: u8 = 21;

// catalog/pg_control.h
c_structs! {
    /// `levels` is `wal_level` and `logicalDecodingEnabled`. Before 19 it is nothing, since
    /// `wal_level` alone lies in the padding after `fullPageWrites`.
    struct CheckPoint<Levels, MultiXactOffset> {
        redo: Lsn, ThisTimeLineID: u32, PrevTimeLineID: u32, fullPageWrites: Bool, levels: Levels,
        nextXid: u64, nextOid: Oid, nextMulti: MultiXactId, nextMultiOffset: MultiXactOffset,
        oldestXid: Xid,
        oldestXidDB: Oid, oldestMulti: MultiXactId, oldestMultiDB: Oid, time: i64,
        oldestCommitTsXid: Xid, newestCommitTsXid: Xid, oldestActiveXid: Xid,
    }
    /// The fields after `xlog_seg_size` are left out. `slru_pages_per_segment` is nothing before 19.
    struct ControlFileData<CheckPoint, Pages> {
        system_identifier: u64, pg_control_version: u32, catalog_version_no: u32, state: i32,
        time: i64, checkPoint: Lsn, checkPointCopy: CheckPoint, unloggedLSN: Lsn,
        minRecoveryPoint: Lsn, minRecoveryPointTLI: u32, backupStartPoint: Lsn,
        backupEndPoint: Lsn, backupEndRequired: Bool, wal_level: i32, wal_log_hints: Bool,
        MaxConnections: i32, max_worker_processes: i32, max_wal_senders: i32,
        max_prepared_xacts: i32, max_locks_per_xact: i32, track_commit_timestamp: Bool,
        maxAlign: u32, floatFormat: f64, blcksz: u32, relseg_size: u32,
        slru_pages_per_segment: Pages, xlog_blcksz: u32, xlog_seg_size: u32,
    }
}
pub type CheckPoint14 = CheckPoint<(), u32>;
pub type CheckPoint19 = CheckPoint<[u32; 2], u64>;
/// The least `PG_CONTROL_VERSION` of 19.
pub const PG_CONTROL_VERSION_19: u32 = 1900;
pub const XLOG_CHECKPOINT_SHUTDOWN: u8 = 0x00;
pub const XLOG_CHECKPOINT_ONLINE: u8 = 0x10;
pub const XLOG_SWITCH: u8 = 0x40;
pub const XLOG_BACKUP_END: u8 = 0x50;
pub const XLOG_PARAMETER_CHANGE: u8 = 0x60;
pub const XLOG_FPW_CHANGE: u8 = 0x80;
pub const XLOG_END_OF_RECOVERY: u8 = 0x90;

// access/heapam_xlog.h
c_structs! {
    #[repr(packed)]
    struct xl_heap_insert { offnum: OffsetNumber, flags: u8 }
    struct xl_heap_multi_insert { flags: u8, ntuples: u16 }
    struct xl_heap_delete { xmax: u32, offnum: OffsetNumber, infobits_set: u8, flags: u8 }
    #[repr(packed)]
    struct xl_heap_update {
        old_xmax: u32, old_offnum: OffsetNumber, old_infobits_set: u8, flags: u8, new_xmax: u32,
        new_offnum: OffsetNumber,
    }
    struct xl_heap_truncate { dbId: Oid, nrelids: u32, flags: u8 }
    /// The invalidations that follow from 18 on are left out.
    struct xl_heap_inplace { offnum: OffsetNumber }
    /// As it is up to PostgreSQL 16.
    struct xl_heap_prune { snapshotConflictHorizon: Xid, nredirected: u16, ndead: u16 }
    struct xlhp_freeze_plan {
        xmax: Xid, t_infomask2: u16, t_infomask: u16, frzflags: u8, ntuples: u16,
    }
    struct xlhp_freeze_plans { nplans: u16, plans: [xlhp_freeze_plan; 0] }
    #[repr(packed)]
    struct xl_heap_header { t_infomask2: u16, t_infomask: u16, t_hoff: u8 }
}
pub const SizeOfHeapHeader: usize = size_of::<xl_heap_header>();
pub const XLOG_HEAP_OPMASK: u8 = 0x70;
pub const XLOG_HEAP_INIT_PAGE: u8 = 0x80;
pub const XLOG_HEAP_INSERT: u8 = 0x00;
pub const XLOG_HEAP_DELETE: u8 = 0x10;
pub const XLOG_HEAP_UPDATE: u8 = 0x20;
pub const XLOG_HEAP_TRUNCATE: u8 = 0x30;
pub const XLOG_HEAP_HOT_UPDATE: u8 = 0x40;
pub const XLOG_HEAP_CONFIRM: u8 = 0x50;
pub const XLOG_HEAP_LOCK: u8 = 0x60;
pub const XLOG_HEAP_INPLACE: u8 = 0x70;
/// It is `XLOG_HEAP2_PRUNE` up to PostgreSQL 16.
pub const XLOG_HEAP2_PRUNE_ON_ACCESS: u8 = 0x10;
pub const XLOG_HEAP2_PRUNE_VACUUM_SCAN: u8 = 0x20;
pub const XLOG_HEAP2_MULTI_INSERT: u8 = 0x50;
pub const XLHP_HAS_FREEZE_PLANS: u16 = 1 << 4;
pub const XLHP_HAS_REDIRECTIONS: u16 = 1 << 5;
pub const XLHP_HAS_DEAD_ITEMS: u16 = 1 << 6;
pub const XLHP_HAS_NOW_UNUSED_ITEMS: u16 = 1 << 7;
pub const XLH_INSERT_LAST_IN_MULTI: u8 = 1 << 1;
pub const XLH_INSERT_IS_SPECULATIVE: u8 = 1 << 2;
pub const XLH_INSERT_CONTAINS_NEW_TUPLE: u8 = 1 << 3;
pub const XLH_UPDATE_CONTAINS_OLD_TUPLE: u8 = 1 << 2;
pub const XLH_UPDATE_CONTAINS_OLD_KEY: u8 = 1 << 3;
pub const XLH_UPDATE_CONTAINS_NEW_TUPLE: u8 = 1 << 4;
pub const XLH_UPDATE_PREFIX_FROM_OLD: u8 = 1 << 5;
pub const XLH_UPDATE_SUFFIX_FROM_OLD: u8 = 1 << 6;
pub const XLH_DELETE_CONTAINS_OLD_TUPLE: u8 = 1 << 1;
pub const XLH_DELETE_CONTAINS_OLD_KEY: u8 = 1 << 2;
pub const XLH_DELETE_IS_SUPER: u8 = 1 << 3;
pub const XLH_DELETE_IS_PARTITION_MOVE: u8 = 1 << 4;
pub const XLH_TRUNCATE_CASCADE: u8 = 1 << 0;
pub const XLH_TRUNCATE_RESTART_SEQS: u8 = 1 << 1;
pub const XLHL_XMAX_IS_MULTI: u8 = 0x01;
pub const XLHL_XMAX_LOCK_ONLY: u8 = 0x02;
pub const XLHL_XMAX_EXCL_LOCK: u8 = 0x04;
pub const XLHL_XMAX_KEYSHR_LOCK: u8 = 0x08;
pub const XLHL_KEYS_UPDATED: u8 = 0x10;

// access/nbtxlog.h, access/hash_xlog.h
pub const XLOG_BTREE_INSERT_LEAF: u8 = 0x00;
pub const XLOG_BTREE_INSERT_UPPER: u8 = 0x10;
pub const XLOG_HASH_INSERT: u8 = 0x20;

// access/htup_details.h
c_structs! {
    /// `t_choice` is spelt out as its `HeapTupleFields`.
    #[repr(packed)]
    struct HeapTupleHeaderData {
        t_xmin: Xid, t_xmax: u32, t_cid: u32, t_ctid: [u16; 3], t_infomask2: u16, t_infomask: u16,
        t_hoff: u8,
    }
}
pub const SizeofHeapTupleHeader: usize = size_of::<HeapTupleHeaderData>();
pub const T_XMAX: usize = std::mem::offset_of!(HeapTupleHeaderData, t_xmax);
pub const T_CTID: usize = std::mem::offset_of!(HeapTupleHeaderData, t_ctid);
/// The offset in a tuple of the first field that `xl_heap_header` logs.
pub const T_INFOMASK2: usize = std::mem::offset_of!(HeapTupleHeaderData, t_infomask2);
pub const HEAP_HASEXTERNAL: u16 = 0x0004;
pub const HEAP_XMAX_KEYSHR_LOCK: u16 = 0x0010;
pub const HEAP_XMAX_EXCL_LOCK: u16 = 0x0040;
pub const HEAP_XMAX_LOCK_ONLY: u16 = 0x0080;
pub const HEAP_XMIN_COMMITTED: u16 = 0x0100;
pub const HEAP_XMIN_INVALID: u16 = 0x0200;
pub const HEAP_XMAX_COMMITTED: u16 = 0x0400;
pub const HEAP_XMAX_INVALID: u16 = 0x0800;
pub const HEAP_XMAX_IS_MULTI: u16 = 0x1000;
pub const HEAP_LOCK_MASK: u16 = HEAP_XMAX_EXCL_LOCK | HEAP_XMAX_KEYSHR_LOCK;
pub const HEAP_XMAX_BITS: u16 = HEAP_XMAX_COMMITTED
    | HEAP_XMAX_INVALID
    | HEAP_XMAX_IS_MULTI
    | HEAP_LOCK_MASK
    | HEAP_XMAX_LOCK_ONLY;
pub const HEAP_NATTS_MASK: u16 = 0x07FF;
pub const HEAP_KEYS_UPDATED: u16 = 0x2000;
pub const HEAP_HOT_UPDATED: u16 = 0x4000;

impl HeapTupleHeaderData {
    /// `fix_infomask_from_infobits`, for a tuple that gets a new `xmax`.
    pub fn set_infobits(&mut self, infobits: u8) {
        let mask = |bit, mask| if infobits & bit != 0 { mask } else { 0 };
        self.t_infomask = self.t_infomask & !HEAP_XMAX_BITS
            | mask(XLHL_XMAX_IS_MULTI, HEAP_XMAX_IS_MULTI)
            | mask(XLHL_XMAX_LOCK_ONLY, HEAP_XMAX_LOCK_ONLY)
            | mask(XLHL_XMAX_EXCL_LOCK, HEAP_XMAX_EXCL_LOCK)
            | mask(XLHL_XMAX_KEYSHR_LOCK, HEAP_XMAX_KEYSHR_LOCK);
        self.t_infomask2 = self.t_infomask2 & !(HEAP_KEYS_UPDATED | HEAP_HOT_UPDATED)
            | mask(XLHL_KEYS_UPDATED, HEAP_KEYS_UPDATED);
    }
}

// storage/bufpage.h, storage/itemid.h, storage/off.h
c_structs! {
    struct PageHeaderData {
        pd_lsn: [u32; 2], pd_checksum: u16, pd_flags: u16, pd_lower: u16, pd_upper: u16,
        pd_special: u16, pd_pagesize_version: u16, pd_prune_xid: Xid,
    }
    /// The bit fields `lp_off:15`, `lp_flags:2` and `lp_len:15`.
    struct ItemIdData { bits: u32 }
}
pub const LP_NORMAL: u32 = 1;
pub const MaxOffsetNumber: usize = super::PAGE_SIZE / size_of::<ItemIdData>();

impl ItemIdData {
    pub fn new(lp_off: usize, lp_flags: u32, lp_len: usize) -> Self {
        let bits = lp_off as u32 & 0x7FFF | (lp_flags & 0b11) << 15 | (lp_len as u32) << 17;
        Self { bits }
    }

    pub fn lp_off(self) -> usize {
        (self.bits & 0x7FFF) as usize
    }

    pub fn lp_flags(self) -> u32 {
        self.bits >> 15 & 0b11
    }

    pub fn lp_len(self) -> usize {
        (self.bits >> 17) as usize
    }
}

// access/xact.h, storage/sinval.h
c_structs! {
    struct xl_xact_dbinfo { dbId: Oid, tsId: Oid }
    struct xl_xact_origin { origin_lsn: Lsn, origin_timestamp: Timestamp }
    struct xl_xact_stats_item<ObjectId> { kind: i32, dboid: Oid, objid: ObjectId }
    /// `nstats` is `ncommitstats` and `nabortstats`, or nothing before `feature::DROPPED_STATS`.
    struct xl_xact_prepare<Stats> {
        magic: u32, total_len: u32, xid: Xid, database: Oid, prepared_at: Timestamp, owner: Oid,
        nsubxacts: u32, ncommitrels: u32, nabortrels: u32, nstats: Stats, ninvalmsgs: u32,
        initfileinval: Bool, gidlen: u16, origin_lsn: Lsn, origin_timestamp: Timestamp,
    }
}
/// A union, of which only the size matters here.
pub type SharedInvalidationMessage = [u32; 4];
pub const XLOG_XACT_OPMASK: u8 = 0x70;
pub const XLOG_XACT_HAS_INFO: u8 = 0x80;
pub const XLOG_XACT_COMMIT: u8 = 0x00;
pub const XLOG_XACT_PREPARE: u8 = 0x10;
pub const XLOG_XACT_ABORT: u8 = 0x20;
pub const XLOG_XACT_COMMIT_PREPARED: u8 = 0x30;
pub const XLOG_XACT_ABORT_PREPARED: u8 = 0x40;
pub const XLOG_XACT_ASSIGNMENT: u8 = 0x50;
pub const XACT_XINFO_HAS_DBINFO: u32 = 1 << 0;
pub const XACT_XINFO_HAS_SUBXACTS: u32 = 1 << 1;
pub const XACT_XINFO_HAS_RELFILELOCATORS: u32 = 1 << 2;
pub const XACT_XINFO_HAS_INVALS: u32 = 1 << 3;
pub const XACT_XINFO_HAS_TWOPHASE: u32 = 1 << 4;
pub const XACT_XINFO_HAS_ORIGIN: u32 = 1 << 5;
pub const XACT_XINFO_HAS_GID: u32 = 1 << 7;
pub const XACT_XINFO_HAS_DROPPED_STATS: u32 = 1 << 8;

// catalog/storage_xlog.h, common/relpath.h
c_structs! {
    struct xl_smgr_create { rlocator: RelFile, forkNum: i32 }
    struct xl_smgr_truncate { blkno: BlockNumber, rlocator: RelFile, flags: u32 }
}
pub const XLOG_SMGR_CREATE: u8 = 0x10;
pub const XLOG_SMGR_TRUNCATE: u8 = 0x20;
pub const SMGR_TRUNCATE_HEAP: u32 = 0x0001;
pub const MAIN_FORKNUM: i32 = 0;

// commands/dbcommands_xlog.h
c_structs! {
    struct xl_dbase_create_file_copy_rec {
        db_id: Oid, tablespace_id: Oid, src_db_id: Oid, src_tablespace_id: Oid,
    }
    struct xl_dbase_create_wal_log_rec { db_id: Oid, tablespace_id: Oid }
}
pub const XLOG_DBASE_CREATE_FILE_COPY: u8 = 0x00;
/// Before `feature::DBASE_CREATE_WAL_LOG`, this is the number of `XLOG_DBASE_DROP`.
pub const XLOG_DBASE_CREATE_WAL_LOG: u8 = 0x10;
pub const XLOG_DBASE_DROP: u8 = 0x20;

// access/multixact.h
c_structs! {
    /// `nmembers` is left to the parser, with the members.
    struct xl_multixact_create<MultiXactOffset> { mid: MultiXactId, moff: MultiXactOffset }
    struct MultiXactMember { xid: Xid, status: u32 }
}
pub const XLOG_MULTIXACT_CREATE_ID: u8 = 0x20;
/// The strongest lock. A greater status is that of an update or a delete.
pub const MultiXactStatusForUpdate: u32 = 0x03;

// utils/relmapper.h, and relmapper.c for the file
c_structs! {
    struct xl_relmap_update { dbid: Oid, tsid: Oid, nbytes: i32 }
    struct RelMapFile { magic: u32, num_mappings: u32 }
    struct RelMapping { mapoid: Oid, mapfilenumber: Oid }
}
pub const XLOG_RELMAP_UPDATE: u8 = 0x00;
pub const RELMAPPER_FILEMAGIC: u32 = 0x0059_2717;

// storage/standbydefs.h, storage/lockdefs.h
c_structs! {
    struct xl_standby_lock { xid: Xid, dbOid: Oid, relOid: Oid }
    struct xl_running_xacts {
        xcnt: i32, subxcnt: i32, subxid_overflow: Bool, nextXid: Xid, oldestRunningXid: Xid,
        latestCompletedXid: Xid,
    }
}
pub const XLOG_STANDBY_LOCK: u8 = 0x00;
pub const XLOG_RUNNING_XACTS: u8 = 0x10;

// replication/message.h
c_structs! {
    struct xl_logical_message {
        dbId: Oid, transactional: Bool, prefix_size: usize, message_size: usize,
    }
}
pub const XLOG_LOGICAL_MESSAGE: u8 = 0x00;
