//! The ways in which a command can fail.

use std::io;

use crate::store::{Lease, SlotError, disk};
use crate::wal::Lsn;
use crate::wire::{ProtocolError, SqlError, SqlState};

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// The client is told, and may send another command.
    #[error(transparent)]
    Error(#[from] SqlError),
    /// The client is told, and the connection is closed.
    #[error(transparent)]
    Fatal(SqlError),
    /// The client has gone.
    #[error(transparent)]
    Closed(io::Error),
}

impl Failure {
    pub fn error(state: SqlState, message: impl ToString) -> Self {
        Self::Error(SqlError::new(state, message.to_string()))
    }

    pub fn fatal(state: SqlState, message: impl Into<String>) -> Self {
        Self::Fatal(SqlError::new(state, message))
    }

    /// Shows operators what has ended a slot's stream at `position`. A client may leave as it likes.
    pub fn record(&self, lease: &Lease, position: Lsn) {
        if !matches!(self, Self::Closed(_)) {
            lease.set_error(position, self.for_log());
        }
    }

    /// Returns the message as one line of bounded length, whatever text of the client's it quotes.
    pub fn for_log(&self) -> String {
        let printable = |c: char| if c.is_control() { '?' } else { c };
        self.to_string().chars().take(1000).map(printable).collect()
    }
}

impl From<ProtocolError> for Failure {
    fn from(error: ProtocolError) -> Self {
        Self::Fatal(error.into())
    }
}

/// For the errors of the client's connection only.
impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        (error.downcast::<ProtocolError>()).map_or_else(Self::Closed, Self::from)
    }
}

impl From<SlotError> for SqlError {
    fn from(error: SlotError) -> Self {
        let state = match error {
            SlotError::InvalidName(..) => SqlState::INVALID_NAME,
            SlotError::NameTooLong(_) => SqlState::NAME_TOO_LONG,
            SlotError::Exists(_) => SqlState::DUPLICATE_OBJECT,
            SlotError::TooMany(_) => SqlState::CONFIGURATION_LIMIT_EXCEEDED,
            SlotError::Missing(_) => SqlState::UNDEFINED_OBJECT,
            SlotError::InUse(..) => SqlState::OBJECT_IN_USE,
            SlotError::Lost(..) | SlotError::SawOrphans(..) => SqlState::NOT_IN_PREREQUISITE_STATE,
        };
        Self::new(state, error.to_string())
    }
}

impl From<SlotError> for Failure {
    fn from(error: SlotError) -> Self {
        Self::Error(error.into())
    }
}

impl From<disk::Error> for Failure {
    fn from(error: disk::Error) -> Self {
        let state = match error {
            disk::Error::Damaged { .. } => SqlState::DATA_CORRUPTED,
            _ => SqlState::IO_ERROR,
        };
        Self::error(state, error)
    }
}

/// Starts `work` off the threads that serve sockets. It runs to its end even if this is dropped.
pub fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> impl Future<Output = T> {
    let task = tokio::task::spawn_blocking(work);
    async move {
        match task.await.map_err(|error| error.try_into_panic()) {
            Ok(value) => value,
            Err(Ok(panic)) => std::panic::resume_unwind(panic),
            // The runtime is shutting down, and drops this task too.
            Err(Err(_)) => std::future::pending().await,
        }
    }
}
