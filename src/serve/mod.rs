//! The port on which a source speaks as PostgreSQL.
//!
//! [`Port`] accepts a connection, `login` lets it in, and a [`Session`] runs its commands. A
//! stream of either kind talks to its client through a [`Link`], and `sql` takes the rest to the
//! standby.

mod access;
mod base_backup;
mod failure;
mod hold;
mod link;
mod logical;
mod login;
mod operator;
mod physical;
mod port;
mod pump;
mod roles;
mod roster;
mod session;
mod settings;
mod shared;
mod slots;
mod sql;
mod standbys;
mod timelines;

pub use self::access::{Access, TlsFiles};
use self::failure::{Failure, blocking};
use self::link::{Heard, Link};
pub use self::operator::{Position, Reading, SlotRequest};
pub use self::port::Port;
use self::session::Session;
pub use self::shared::Shared;
pub use self::standbys::Standbys;
