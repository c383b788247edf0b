//! Why a stream stops. The change log keeps the bytes, so it resumes once the cause is gone.

use crate::change::{Column, Table};
use crate::datum::{EncodingError, SendError};
use crate::wal::Lsn;
use crate::wire::{SqlError, SqlState};

pub type Result<T = ()> = std::result::Result<T, SqlError>;

pub fn unsupported(message: impl Into<String>) -> SqlError {
    SqlError::new(SqlState::FEATURE_NOT_SUPPORTED, message)
}

pub fn gap(cause: &str, lsn: Lsn) -> SqlError {
    let message = format!(
        "the WAL cannot be decoded from {lsn} on: {cause}; changes may be missing there, so create \
         a new slot and copy the tables again"
    );
    SqlError::new(SqlState::NOT_IN_PREREQUISITE_STATE, message)
}

pub fn fault(table: Option<&Table>, cause: &str, lsn: Lsn) -> SqlError {
    let message = match table {
        Some(table) => format!(
            "cannot decode a change to table {table} at {lsn}: {cause}; to go on without the \
             table, add \"{table}\" to the source's `exclude`"
        ),
        None => format!(
            "cannot decode a change at {lsn}: {cause}; to go on without its transaction, start \
             the stream after that"
        ),
    };
    SqlError::new(SqlState::DATA_CORRUPTED, message)
}

/// Returns the error for a value that is still opaque when a format must print it.
pub fn unknown_type(table: &Table, column: &Column, lsn: Lsn) -> SqlError {
    let (name, ty) = (&column.name, &column.type_name);
    let ty = format!("{}.{}", ty.schema, ty.name);
    unsupported(format!(
        "cannot print column \"{name}\" of table {table} at {lsn}: waltee does not know the text \
         form of type {ty}; leave the table or column out (by publication or column list, or with \
         \"{table}.{name}\" in the source's `exclude`), or add \"{ty}\" to the source's \
         `hex_types` to get its stored bytes as hex"
    ))
}

/// Adds to `error` where it was met.
pub fn in_column(error: SqlError, table: &Table, column: &Column, lsn: Lsn) -> SqlError {
    let name = &column.name;
    let message = format!("{error} (column \"{name}\" of table {table} at {lsn})");
    SqlError::new(error.state, message)
}

impl From<SendError> for SqlError {
    fn from(error: SendError) -> Self {
        match error {
            SendError::Encoding(error) => error.into(),
            SendError::Malformed => {
                let message =
                    format!("cannot send a value in binary: {error}; turn the option binary off");
                Self::new(SqlState::DATA_CORRUPTED, message)
            }
        }
    }
}

impl From<EncodingError> for SqlError {
    fn from(error: EncodingError) -> Self {
        let state = match error {
            EncodingError::Unsupported { .. } => SqlState::FEATURE_NOT_SUPPORTED,
            EncodingError::Invalid { .. } => SqlState::CHARACTER_NOT_IN_REPERTOIRE,
            EncodingError::Untranslatable { .. } => SqlState::UNTRANSLATABLE_CHARACTER,
        };
        Self::new(state, error.to_string())
    }
}
