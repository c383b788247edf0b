//! Why a change could not be applied. The remedy is for the caller to add.

use crate::wire::SqlError;

/// The classes and states of SQLSTATE that are transient: connections, resources, shutdowns,
/// I/O, a server in recovery, and objects that others hold.
const TRANSIENT: [&str; 8] = ["08", "53", "57", "58", "25006", "25P04", "55006", "55P03"];
const OUT_OF_MEMORY: &str = "53200";
const TRANSACTION_ROLLBACK: &str = "40";

pub type Result<T> = std::result::Result<T, ApplyError>;

#[derive(Debug, thiserror::Error)]
pub enum ApplyError {
    /// The server is away or busy, and a later attempt may succeed.
    #[error("{0}")]
    Unavailable(String),
    /// A deadlock or a serialization failure rolled the transaction back.
    #[error("{0}")]
    Conflict(String),
    /// The server refused a statement, and would do so again.
    #[error("{0}")]
    Rejected(String),
    /// The transaction needs more locks or memory than the server has.
    #[error("{0}")]
    TooLarge(String),
    #[error("the row is not at the target")]
    MissingRow,
    /// It holds the names of the columns that the target generates.
    #[error("the target computes {0}, and does not arrive at the source's values")]
    ComputedOtherwise(String),
    #[error("several rows at the target have that key")]
    DuplicateKey,
    #[error("table {table} at the target has no column \"{column}\"")]
    MissingColumn { table: String, column: String },
    #[error("the table has no replica identity, so the WAL does not tell which row was changed")]
    NoReplicaIdentity,
    #[error("a value that is needed is not in the WAL")]
    MissingValue,
    /// The source's encoding cannot be converted to UTF-8.
    #[error("{0}")]
    UnsupportedEncoding(String),
    /// A value is not valid in the source's encoding.
    #[error("{0}")]
    InvalidText(String),
}

impl From<tokio_postgres::Error> for ApplyError {
    fn from(error: tokio_postgres::Error) -> Self {
        let state = error.code().map(|state| state.code().to_owned());
        let text = format!("{:#}", SqlError::from_sql(error));
        match state {
            None => Self::Unavailable(format!("lost the target: {text}")),
            Some(state) if state.starts_with(TRANSACTION_ROLLBACK) => Self::Conflict(text),
            Some(state) if state == OUT_OF_MEMORY => Self::TooLarge(text),
            Some(state) if TRANSIENT.iter().any(|it| state.starts_with(it)) => {
                Self::Unavailable(format!("the target says: {text}"))
            }
            Some(_) => Self::Rejected(text),
        }
    }
}
