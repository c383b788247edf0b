//! Errors as a client sees them.

use std::io;

/// The five-character class of an error, on which clients branch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SqlState(&'static str);

impl SqlState {
    pub const WARNING: Self = Self("01000");
    pub const CONNECTION_FAILURE: Self = Self("08006");
    pub const PROTOCOL_VIOLATION: Self = Self("08P01");
    pub const FEATURE_NOT_SUPPORTED: Self = Self("0A000");
    pub const CHARACTER_NOT_IN_REPERTOIRE: Self = Self("22021");
    pub const INVALID_PARAMETER_VALUE: Self = Self("22023");
    pub const UNTRANSLATABLE_CHARACTER: Self = Self("22P05");
    pub const ACTIVE_TRANSACTION: Self = Self("25001");
    pub const READ_ONLY_TRANSACTION: Self = Self("25006");
    pub const IN_FAILED_TRANSACTION: Self = Self("25P02");
    pub const INVALID_AUTHORIZATION: Self = Self("28000");
    pub const INVALID_PASSWORD: Self = Self("28P01");
    pub const INVALID_CATALOG_NAME: Self = Self("3D000");
    pub const SERIALIZATION_FAILURE: Self = Self("40001");
    pub const INSUFFICIENT_PRIVILEGE: Self = Self("42501");
    pub const SYNTAX_ERROR: Self = Self("42601");
    pub const INVALID_NAME: Self = Self("42602");
    pub const NAME_TOO_LONG: Self = Self("42622");
    pub const UNDEFINED_OBJECT: Self = Self("42704");
    pub const DUPLICATE_OBJECT: Self = Self("42710");
    pub const TOO_MANY_CONNECTIONS: Self = Self("53300");
    pub const CONFIGURATION_LIMIT_EXCEEDED: Self = Self("53400");
    pub const PROGRAM_LIMIT_EXCEEDED: Self = Self("54000");
    pub const NOT_IN_PREREQUISITE_STATE: Self = Self("55000");
    pub const OBJECT_IN_USE: Self = Self("55006");
    pub const CANT_CHANGE_RUNTIME_PARAM: Self = Self("55P02");
    pub const QUERY_CANCELED: Self = Self("57014");
    pub const ADMIN_SHUTDOWN: Self = Self("57P01");
    pub const CANNOT_CONNECT_NOW: Self = Self("57P03");
    pub const IO_ERROR: Self = Self("58030");
    pub const UNDEFINED_FILE: Self = Self("58P01");
    pub const DATA_CORRUPTED: Self = Self("XX001");

    pub fn code(self) -> &'static str {
        self.0
    }
}

/// An error for a client. The message is one line that gives the cause and the remedy.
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

    /// From the body of a server's ErrorResponse. Only states that clients act on are kept.
    pub fn parse(body: &[u8]) -> Self {
        let kept = [
            SqlState::IN_FAILED_TRANSACTION,
            SqlState::SERIALIZATION_FAILURE,
            SqlState::INSUFFICIENT_PRIVILEGE,
            SqlState::QUERY_CANCELED,
            SqlState::ADMIN_SHUTDOWN,
        ];
        let field = |kind| super::frame::field(body, kind).unwrap_or_default();
        let state = kept.into_iter().find(|it| it.0.as_bytes() == field(b'C'));
        let state = state.unwrap_or(SqlState::NOT_IN_PREREQUISITE_STATE);
        Self::new(state, String::from_utf8_lossy(field(b'M')))
    }
}

/// The peer sent bytes that the protocol does not allow. The connection cannot go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ProtocolError {
    #[error("a message of {size} bytes is over the limit of {limit} bytes")]
    TooLong { size: usize, limit: usize },
    #[error("protocol violation: invalid {0}")]
    Malformed(&'static str),
    #[error("protocol violation: unexpected message type \"{}\"", .0.escape_ascii())]
    Unexpected(u8),
}

impl From<bytes::TryGetError> for ProtocolError {
    fn from(_: bytes::TryGetError) -> Self {
        Self::Malformed("message length")
    }
}

impl From<ProtocolError> for io::Error {
    fn from(error: ProtocolError) -> Self {
        Self::new(io::ErrorKind::InvalidData, error)
    }
}

impl From<ProtocolError> for SqlError {
    fn from(error: ProtocolError) -> Self {
        Self::new(SqlState::PROTOCOL_VIOLATION, error.to_string())
    }
}
