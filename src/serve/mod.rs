//! The port on which a source speaks as PostgreSQL.
//!
//! [`Port`] accepts a connection, `login` authenticates it, and a [`ClientSession`] runs its
//! commands. A stream of either kind talks to its client through a [`CopyStream`], and `sql` takes
//! the rest to the standby.

mod access;
mod activity;
mod base_backup;
mod connections;
mod copy_stream;
mod failure;
mod fan_out;
mod logical;
mod login;
mod operator;
mod own_login;
mod physical;
mod physical_slot;
mod port;
mod pump;
mod roles;
mod session;
mod settings;
mod shared;
mod slots;
mod spare;
mod sql;
mod standbys;
mod stored;
mod timelines;

pub use self::access::{Access, TlsFiles, Writes};
use self::copy_stream::{ClientEvent, CopyStream};
use self::failure::{Failure, blocking};
pub use self::fan_out::FanOut;
pub use self::operator::{LogicalOptions, SlotPosition, SlotRequest};
pub use self::port::Port;
pub use self::pump::PumpSource;
use self::session::ClientSession;
pub use self::shared::Shared;
pub use self::spare::Spare;
#[cfg(any(fuzzing, test))]
pub use self::sql::fuzz;
pub use self::standbys::Standbys;
