//! PostgreSQL's frontend/backend protocol. Only [`Connection`] touches a socket.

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
pub mod tls;

pub use command::{CommandOption, ReplicationCommand};
pub use connection::{Connection, Inbox, Socket};
pub use error::{SqlError, SqlState};
pub use frame::{Frame, ProtocolError, write as write_frame};
pub use lexer::{Dialect, Token};
pub use startup::{CancelKey, ReplicationMode, Startup, StartupPacket, parse_bool};
pub use statement::SettingStatement;
pub use streaming::{
    EpochXid, FromReceiver, FromSender, HotStandbyFeedback, Keepalive, StatusUpdate, XLogData,
};
