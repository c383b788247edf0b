//! Errors as a client sees them.

/// The five-character class of an error, on which clients branch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SqlState(&'static str);

impl SqlState {
    pub const FEATURE_NOT_SUPPORTED: Self = Self("0A000");
    pub const CHARACTER_NOT_IN_REPERTOIRE: Self = Self("22021");
    pub const INVALID_PARAMETER_VALUE: Self = Self("22023");
    pub const UNTRANSLATABLE_CHARACTER: Self = Self("22P05");
    pub const SYNTAX_ERROR: Self = Self("42601");
    pub const INVALID_NAME: Self = Self("42602");
    pub const UNDEFINED_OBJECT: Self = Self("42704");
    pub const NOT_IN_PREREQUISITE_STATE: Self = Self("55000");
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
}
