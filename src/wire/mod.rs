//! PostgreSQL's frontend/backend protocol. Only [`Connection`] does I/O.

pub mod backend;
mod command;
mod connection;
mod error;
mod frame;
mod lexer;
pub mod scram;
mod startup;
mod statement;
mod streaming;

pub use command::{Command, CommandOption};
pub use connection::{Connection, Socket};
pub use error::{SqlError, SqlState};
pub use frame::{Frame, ProtocolError, write as write_frame};
pub use lexer::Token;
pub use startup::{CancelKey, Mode, Opening, Startup, parse_bool};
pub use statement::Statement;
pub use streaming::{
    EpochXid, FromReceiver, FromSender, HotStandbyFeedback, Keepalive, StatusUpdate, XLogData,
};
