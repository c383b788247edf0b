//! PostgreSQL's frontend/backend protocol. Only [`Connection`] does I/O.

pub mod backend;
mod command;
mod connection;
mod error;
mod frame;
mod guest;
mod lexer;
pub mod scram;
mod startup;
mod statement;
mod streaming;

pub use command::{Command, CommandOption};
pub use connection::{Connection, Socket};
pub use error::{ProtocolError, SqlError, SqlState};
pub use frame::Frame;
pub use guest::{ClientLogin, StandbySession};
pub use lexer::Token;
pub use startup::{CancelKey, Mode, Opening, Startup, parse_bool};
pub use statement::Statement;
pub use streaming::{
    EpochXid, FromReceiver, FromSender, HotStandbyFeedback, Keepalive, StatusUpdate, XLogData,
};
