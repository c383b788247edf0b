//! `global/pg_control`, as far as decoding needs it.

use super::headers::{CheckPoint14, CheckPoint19, ControlFileData, PG_CONTROL_VERSION_19, take};
use super::{Lsn, SystemId, WalLevel};

#[derive(Clone, Copy, Debug)]
pub struct ControlFile {
    pub system_identifier: SystemId,
    /// It is part of the name of each tablespace's directory.
    pub catalog_version_no: u32,
    /// On a standby, no page in the files is ahead of this.
    pub min_recovery_point: Lsn,
    pub wal_level: WalLevel,
    pub xlog_seg_size: u32,
}

impl ControlFile {
    pub fn parse(file: &[u8]) -> Option<Self> {
        let older: ControlFileData<CheckPoint14, ()> = take(&mut &*file)?;
        match older.pg_control_version {
            ..PG_CONTROL_VERSION_19 => Some(Self::of(older)),
            _ => take(&mut &*file).map(Self::of::<CheckPoint19, u32>),
        }
    }

    fn of<CheckPoint, Pages>(data: ControlFileData<CheckPoint, Pages>) -> Self {
        Self {
            system_identifier: SystemId(data.system_identifier),
            catalog_version_no: data.catalog_version_no,
            min_recovery_point: data.minRecoveryPoint,
            wal_level: WalLevel::new(data.wal_level),
            xlog_seg_size: data.xlog_seg_size,
        }
    }
}
