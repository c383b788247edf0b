//! The errors with which a standby refuses what a primary would run.

use crate::wire::{Frame, SqlState};

/// The refusals that have no code of their own, by the start of the name of the C function that
/// raises them.
const ROUTINES: [(SqlState, &[&str]); 3] = [
    (
        SqlState::NOT_IN_PREREQUISITE_STATE,
        &[
            "pg_current_wal",
            "pg_switch_wal",
            "pg_walfile_name",
            "pg_create_restore",
            "pg_log_standby",
            "LockAcquireExtended",
        ],
    ),
    (
        SqlState::INTERNAL_ERROR,
        &["XLogBeginInsert", "GetNewTransactionId", "GetNewObjectId"],
    ),
    (
        SqlState::FEATURE_NOT_SUPPORTED,
        // An unlogged table, and a default isolation of SERIALIZABLE.
        &["get_relation_info", "GetSerializableTransactionSnapshot"],
    ),
];

pub fn is_refusal(error: &Frame) -> bool {
    let (code, routine) = (error.field(b'C'), error.field(b'R').unwrap_or_default());
    let raises = |names: &[&str]| names.iter().any(|it| routine.starts_with(it.as_bytes()));
    code == Some(SqlState::READ_ONLY_TRANSACTION.code())
        || (ROUTINES.iter()).any(|(state, names)| code == Some(state.code()) && raises(names))
}

/// Adds a remedy to a refusal, which does not say that this port is no primary's.
pub fn with_remedy(refusal: &Frame) -> Frame {
    const REMEDY: &[u8] =
        b"; waltee runs SQL on a standby, so set the source's writes to \"primary\", or run this on the primary";
    let mut body = Vec::new();
    for field in refusal.body.split(|&byte| byte == 0) {
        body.extend_from_slice(field);
        if field.starts_with(b"M") {
            body.extend_from_slice(REMEDY);
        }
        body.push(0);
    }
    body.pop();
    let (tag, body) = (refusal.tag, body.into());
    Frame { tag, body }
}
