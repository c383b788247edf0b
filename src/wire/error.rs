//! SQL errors, whether sent to a client or received from a server.

use super::frame::{Frame, ProtocolError};

use crate::text::one_line;

/// The five-character class of an error, on which clients branch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SqlState([u8; 5]);

impl SqlState {
    pub const WARNING: Self = Self(*b"01000");
    pub const CONNECTION_FAILURE: Self = Self(*b"08006");
    pub const PROTOCOL_VIOLATION: Self = Self(*b"08P01");
    pub const FEATURE_NOT_SUPPORTED: Self = Self(*b"0A000");
    pub const NULL_VALUE_NOT_ALLOWED: Self = Self(*b"22004");
    pub const CHARACTER_NOT_IN_REPERTOIRE: Self = Self(*b"22021");
    pub const INVALID_PARAMETER_VALUE: Self = Self(*b"22023");
    pub const UNTRANSLATABLE_CHARACTER: Self = Self(*b"22P05");
    pub const ACTIVE_TRANSACTION: Self = Self(*b"25001");
    pub const READ_ONLY_TRANSACTION: Self = Self(*b"25006");
    pub const IN_FAILED_TRANSACTION: Self = Self(*b"25P02");
    pub const INVALID_AUTHORIZATION: Self = Self(*b"28000");
    pub const INVALID_PASSWORD: Self = Self(*b"28P01");
    pub const INVALID_CATALOG_NAME: Self = Self(*b"3D000");
    pub const SERIALIZATION_FAILURE: Self = Self(*b"40001");
    pub const INSUFFICIENT_PRIVILEGE: Self = Self(*b"42501");
    pub const SYNTAX_ERROR: Self = Self(*b"42601");
    pub const INVALID_NAME: Self = Self(*b"42602");
    pub const NAME_TOO_LONG: Self = Self(*b"42622");
    pub const DUPLICATE_COLUMN: Self = Self(*b"42701");
    pub const UNDEFINED_OBJECT: Self = Self(*b"42704");
    pub const DUPLICATE_OBJECT: Self = Self(*b"42710");
    pub const DUPLICATE_FUNCTION: Self = Self(*b"42723");
    pub const UNDEFINED_FUNCTION: Self = Self(*b"42883");
    pub const DUPLICATE_DATABASE: Self = Self(*b"42P04");
    pub const DUPLICATE_SCHEMA: Self = Self(*b"42P06");
    pub const DUPLICATE_TABLE: Self = Self(*b"42P07");
    pub const INVALID_TABLE_DEFINITION: Self = Self(*b"42P16");
    pub const TOO_MANY_CONNECTIONS: Self = Self(*b"53300");
    pub const CONFIGURATION_LIMIT_EXCEEDED: Self = Self(*b"53400");
    pub const PROGRAM_LIMIT_EXCEEDED: Self = Self(*b"54000");
    pub const NOT_IN_PREREQUISITE_STATE: Self = Self(*b"55000");
    pub const OBJECT_IN_USE: Self = Self(*b"55006");
    pub const CANT_CHANGE_RUNTIME_PARAM: Self = Self(*b"55P02");
    pub const QUERY_CANCELED: Self = Self(*b"57014");
    pub const ADMIN_SHUTDOWN: Self = Self(*b"57P01");
    pub const CANNOT_CONNECT_NOW: Self = Self(*b"57P03");
    pub const IO_ERROR: Self = Self(*b"58030");
    pub const UNDEFINED_FILE: Self = Self(*b"58P01");
    pub const DATA_CORRUPTED: Self = Self(*b"XX001");
    pub const INTERNAL_ERROR: Self = Self(*b"XX000");

    pub fn code(&self) -> &[u8] {
        &self.0
    }

    /// Returns the state of an error that a server reported.
    pub fn of(error: &anyhow::Error) -> Option<Self> {
        Some(error.downcast_ref::<SqlError>()?.state)
    }

    fn from_code(code: &[u8]) -> Self {
        code.try_into().map_or(Self::INTERNAL_ERROR, Self)
    }
}

/// An ErrorResponse. Its message is one line, and in waltee's own it gives cause and remedy.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct SqlError {
    pub state: SqlState,
    pub message: String,
}

impl SqlError {
    pub fn new(state: SqlState, message: impl Into<String>) -> Self {
        let message = message.into();
        Self { state, message }
    }

    /// Reads a server's ErrorResponse.
    pub fn parse(frame: &Frame) -> Self {
        let [state, message, detail] = [b'C', b'M', b'D'].map(|kind| frame.field(kind));
        let message = String::from_utf8_lossy(message.unwrap_or_default());
        let detail = detail.map(String::from_utf8_lossy);
        Self::from_fields(state.unwrap_or_default(), &message, detail.as_deref())
    }

    /// Converts an error of tokio-postgres, to a `SqlError` if the server reported it.
    pub fn from_sql(error: tokio_postgres::Error) -> anyhow::Error {
        let Some(sent) = error.as_db_error() else {
            return error.into();
        };
        Self::from_fields(sent.code().code().as_bytes(), sent.message(), sent.detail()).into()
    }

    fn from_fields(code: &[u8], message: &str, detail: Option<&str>) -> Self {
        let detail = detail.map(|it| format!(" ({})", it.trim_end_matches('.')));
        let message = format!("{message}{}", detail.unwrap_or_default());
        let state = SqlState::from_code(code);
        Self::new(state, one_line(message))
    }
}

impl From<ProtocolError> for SqlError {
    fn from(error: ProtocolError) -> Self {
        Self::new(SqlState::PROTOCOL_VIOLATION, error.to_string())
    }
}
