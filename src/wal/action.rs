//! The records that matter to decoding and write no rows.

use zerocopy::Unalign;

use super::headers::*;
use super::{
    Body, DatabaseDir, InvalidWal, Lsn, Major, Oid, Record, RelFile, XactOp, XactRecord, Xid,
    feature,
};

/// A record by its type. Each variant is named after PostgreSQL's `XLOG_` constant.
#[derive(Clone)]
pub enum Action<'a> {
    /// A commit, an abort or a prepare.
    Xact(XactRecord<'a>),
    /// It names the top-level transaction of up to 64 subtransactions, for standbys.
    XactAssignment {
        xtop: Xid,
        xsub: Vec<Xid>,
    },
    HeapTruncate {
        db_id: Oid,
        relids: Vec<Oid>,
        cascade: bool,
        restart_seqs: bool,
    },
    LogicalMessage(LogicalMessage<'a>),
    /// `AccessExclusiveLock`s: one that was just taken, or all that are held at a checkpoint.
    StandbyLock(Vec<xl_standby_lock>),

    /// A relation's main fork is created.
    SmgrCreate(RelFile),
    /// A relation's main fork is cut to this many pages.
    SmgrTruncate(RelFile, BlockNumber),
    /// A database's directory is copied, with no page logged.
    DbaseCreateFileCopy {
        from: DatabaseDir,
        to: DatabaseDir,
    },
    /// A database's directory is made, and an image of each page will follow.
    DbaseCreateWalLog(DatabaseDir),
    DbaseDrop {
        db_id: Oid,
        tablespace_ids: Vec<Oid>,
    },
    RelmapUpdate {
        db_id: Oid,
        map: RelationMap,
    },
    MultixactCreateId {
        mid: MultiXactId,
        updater: Option<Xid>,
    },

    Checkpoint(CheckpointRecord),
    /// A standby was promoted, which ended all transactions but the prepared ones.
    EndOfRecovery,
    /// Every transaction before this one has ended.
    RunningXacts {
        oldest_running_xid: Xid,
    },
    /// The server started with other settings.
    ParameterChange(WalLevel),
    FpwChange,
    /// The base backup that started at this position is complete.
    BackupEnd(Lsn),

    /// Any other record, which may still write rows or carry page images.
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WalLevel {
    Minimal,
    Replica,
    Logical,
}

/// An `xl_logical_message`, from `pg_logical_emit_message`.
#[derive(Clone, Copy, Debug)]
pub struct LogicalMessage<'a> {
    pub db_id: Oid,
    pub transactional: bool,
    pub prefix: &'a [u8],
    pub message: &'a [u8],
}

/// What decoding uses of a `CheckPoint`.
#[derive(Clone, Copy, Debug)]
pub struct CheckpointRecord {
    /// It was taken at shutdown or after crash recovery, so only prepared transactions are open.
    pub shutdown: bool,
    pub redo: Lsn,
    pub full_page_writes: bool,
    pub next_xid: Xid,
    pub next_oid: Oid,
    /// No tuple holds an older xid that is not frozen.
    pub oldest_xid: Xid,
    /// A shutdown checkpoint has none.
    pub oldest_active_xid: Option<Xid>,
}

/// A `pg_filenode.map`: the file numbers of the catalogs that `pg_class` cannot locate, by OID.
#[derive(Clone, Debug, Default)]
pub struct RelationMap {
    pub mappings: Vec<(Oid, Oid)>,
}

impl WalLevel {
    pub(super) fn new(number: i32) -> Self {
        match number {
            WAL_LEVEL_LOGICAL.. => Self::Logical,
            WAL_LEVEL_REPLICA => Self::Replica,
            _ => Self::Minimal,
        }
    }
}

impl CheckpointRecord {
    fn new<Levels, Offset>(checkpoint: CheckPoint<Levels, Offset>, shutdown: bool) -> Self {
        Self {
            shutdown,
            redo: checkpoint.redo,
            full_page_writes: checkpoint.fullPageWrites != 0,
            // `XidFromFullTransactionId`.
            next_xid: Xid(checkpoint.nextXid as u32),
            next_oid: checkpoint.nextOid,
            oldest_xid: checkpoint.oldestXid,
            oldest_active_xid: Some(checkpoint.oldestActiveXid).filter(|xid| xid.is_normal()),
        }
    }
}

impl RelationMap {
    pub fn parse(mut file: &[u8]) -> Option<Self> {
        let header = take::<RelMapFile>(&mut file).filter(|it| it.magic == RELMAPPER_FILEMAGIC)?;
        let mappings = take_array::<RelMapping>(&mut file, header.num_mappings as usize)?;
        let mappings = mappings.iter().map(Unalign::get);
        let mappings = mappings.map(|it| (it.mapoid, it.mapfilenumber)).collect();
        Some(Self { mappings })
    }

    /// `RelationMapOidToFilenumber`.
    pub fn filenumber(&self, catalog: Oid) -> Option<Oid> {
        let mapping = self.mappings.iter().find(|(oid, _)| *oid == catalog);
        mapping.map(|&(_, filenumber)| filenumber)
    }
}

impl<'a> Action<'a> {
    #[inline(always)]
    pub fn parse(record: &Record, body: &Body<'a>, major: Major) -> Result<Self, InvalidWal> {
        let (info, main) = (record.info, body.main_data);
        let end = |op| XactRecord::parse_end(main, op, record.xid, info, major).map(Self::Xact);
        let action = match (record.rmid, info & XLOG_XACT_OPMASK) {
            (RM_XACT_ID, XLOG_XACT_COMMIT | XLOG_XACT_COMMIT_PREPARED) => end(XactOp::Commit),
            (RM_XACT_ID, XLOG_XACT_ABORT | XLOG_XACT_ABORT_PREPARED) => end(XactOp::Abort),
            _ => parse_rare(record.rmid, info, main, major),
        };
        action.ok_or_else(|| record.unexpected_layout(major))
    }
}

fn parse_rare(rmid: u8, info: u8, mut input: &[u8], major: Major) -> Option<Action<'_>> {
    fn to_vec<T: Copy>(items: &[Unalign<T>]) -> Vec<T> {
        items.iter().map(Unalign::get).collect()
    }
    let input = &mut input;
    Some(match (rmid, info) {
        (RM_XACT_ID, XLOG_XACT_PREPARE) => Action::Xact(match major.has(feature::DROPPED_STATS) {
            true => XactRecord::parse_prepare::<[u32; 2]>(input)?,
            false => XactRecord::parse_prepare::<()>(input)?,
        }),
        (RM_XACT_ID, XLOG_XACT_ASSIGNMENT) => Action::XactAssignment {
            xtop: take(input)?,
            xsub: to_vec(take_counted(input)?),
        },
        (RM_HEAP_ID, XLOG_HEAP_TRUNCATE) => {
            let xlrec: xl_heap_truncate = take(input)?;
            Action::HeapTruncate {
                db_id: xlrec.dbId,
                relids: to_vec(take_array(input, xlrec.nrelids as usize)?),
                cascade: xlrec.flags & XLH_TRUNCATE_CASCADE != 0,
                restart_seqs: xlrec.flags & XLH_TRUNCATE_RESTART_SEQS != 0,
            }
        }
        (RM_LOGICALMSG_ID, XLOG_LOGICAL_MESSAGE) => {
            let xlrec: xl_logical_message = take(input)?;
            let prefix = input.split_off(..xlrec.prefix_size)?;
            Action::LogicalMessage(LogicalMessage {
                db_id: xlrec.dbId,
                transactional: xlrec.transactional != 0,
                prefix: prefix.strip_suffix(&[0]).unwrap_or(prefix),
                message: input.split_off(..xlrec.message_size)?,
            })
        }
        (RM_XLOG_ID, XLOG_CHECKPOINT_SHUTDOWN | XLOG_CHECKPOINT_ONLINE) => {
            let shutdown = info == XLOG_CHECKPOINT_SHUTDOWN;
            Action::Checkpoint(match major.has(feature::EFFECTIVE_WAL_LEVEL) {
                true => CheckpointRecord::new(take::<CheckPoint19>(input)?, shutdown),
                false => CheckpointRecord::new(take::<CheckPoint14>(input)?, shutdown),
            })
        }
        (RM_XLOG_ID, XLOG_BACKUP_END) => Action::BackupEnd(take(input)?),
        (RM_XLOG_ID, XLOG_PARAMETER_CHANGE) => {
            Action::ParameterChange(WalLevel::new(take::<xl_parameter_change>(input)?.wal_level))
        }
        (RM_XLOG_ID, XLOG_FPW_CHANGE) => Action::FpwChange,
        (RM_XLOG_ID, XLOG_END_OF_RECOVERY) => Action::EndOfRecovery,
        (RM_SMGR_ID, XLOG_SMGR_CREATE) => match take::<xl_smgr_create>(input)? {
            xlrec if xlrec.forkNum == MAIN_FORKNUM => Action::SmgrCreate(xlrec.rlocator),
            _ => Action::Other,
        },
        (RM_SMGR_ID, XLOG_SMGR_TRUNCATE) => match take::<xl_smgr_truncate>(input)? {
            xlrec if xlrec.flags & SMGR_TRUNCATE_HEAP == 0 => Action::Other,
            xlrec => Action::SmgrTruncate(xlrec.rlocator, xlrec.blkno),
        },
        (RM_DBASE_ID, XLOG_DBASE_CREATE_FILE_COPY) => {
            let xlrec: xl_dbase_create_file_copy_rec = take(input)?;
            Action::DbaseCreateFileCopy {
                from: (xlrec.src_db_id, xlrec.src_tablespace_id),
                to: (xlrec.db_id, xlrec.tablespace_id),
            }
        }
        (RM_DBASE_ID, XLOG_DBASE_CREATE_WAL_LOG) if major.has(feature::DBASE_CREATE_WAL_LOG) => {
            let xlrec: xl_dbase_create_wal_log_rec = take(input)?;
            Action::DbaseCreateWalLog((xlrec.db_id, xlrec.tablespace_id))
        }
        (RM_DBASE_ID, XLOG_DBASE_CREATE_WAL_LOG | XLOG_DBASE_DROP) => Action::DbaseDrop {
            db_id: take(input)?,
            tablespace_ids: to_vec(take_counted(input)?),
        },
        (RM_MULTIXACT_ID, XLOG_MULTIXACT_CREATE_ID) => {
            let mid = match major.has(feature::WIDE_MULTIXACT_OFFSETS) {
                true => take::<xl_multixact_create<u64>>(input)?.mid,
                false => take::<xl_multixact_create<u32>>(input)?.mid,
            };
            let members = to_vec::<MultiXactMember>(take_counted(input)?);
            let updater = members
                .iter()
                .find(|it| it.status > MultiXactStatusForUpdate);
            let updater = updater.map(|member| member.xid);
            Action::MultixactCreateId { mid, updater }
        }
        (RM_RELMAP_ID, XLOG_RELMAP_UPDATE) => Action::RelmapUpdate {
            db_id: take::<xl_relmap_update>(input)?.dbid,
            map: RelationMap::parse(input)?,
        },
        (RM_STANDBY_ID, XLOG_STANDBY_LOCK) => Action::StandbyLock(to_vec(take_counted(input)?)),
        (RM_STANDBY_ID, XLOG_RUNNING_XACTS) => Action::RunningXacts {
            oldest_running_xid: take::<xl_running_xacts>(input)?.oldestRunningXid,
        },
        _ => Action::Other,
    })
}
