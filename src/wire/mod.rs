//! PostgreSQL's frontend/backend protocol.

mod error;

pub use error::{SqlError, SqlState};
