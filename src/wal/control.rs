//! `global/pg_control`, as far as decoding a base backup needs it.

use nom::Parser;
use nom::number::complete::{le_u32, le_u64};

use super::{Lsn, SystemId, field};

#[derive(Clone, Copy, Debug)]
pub struct ControlFile {
    pub system_id: SystemId,
    /// It is part of the name of each tablespace's directory.
    pub catalog_version: u32,
    /// `minRecoveryPoint`: on a standby, no page in the files is ahead of it.
    pub consistent_from: Lsn,
    /// Whether `wal_level` is `logical`.
    pub logical: bool,
    pub segment_size: u32,
}

impl ControlFile {
    /// These fields are in the same places from 14 to 18.
    pub fn parse(file: &[u8]) -> Option<Self> {
        let skip = |size| move |input| field::bytes(input, size);
        let (_, (system_id, _, catalog_version, _, consistent_from, _, wal_level, _, segment_size)) =
            (
                le_u64,
                skip(4),
                le_u32,
                skip(120),
                field::lsn,
                skip(28),
                le_u32,
                skip(52),
                le_u32,
            )
                .parse(file)
                .ok()?;
        Some(Self {
            system_id: SystemId(system_id),
            catalog_version,
            consistent_from,
            logical: wal_level >= super::LOGICAL_LEVEL,
            segment_size,
        })
    }
}
