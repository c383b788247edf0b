//! Connections to the primary and its standby.
//!
//! A [`Conninfo`] leads to an ordinary SQL client or to a replication [`ReplicationSession`]. The
//! [`WalReceiver`] keeps one session streaming into the spool, and [`Primary`] is the handle through
//! which the rest of a source reaches the same server.

mod connect;
mod conninfo;
mod fence;
mod lease;
mod leftovers;
mod login;
mod preflight;
mod primary;
mod probe;
mod receiver;
mod session;
mod spare;
mod sql;
mod standby;
mod stream;
mod synchronous;
mod tls;
mod traffic;
mod user_session;

pub use conninfo::Conninfo;
pub use fence::{Fence, Replaced};
pub use lease::OwnerLease;
pub use leftovers::{Leftover, Servers, rewind_remedy};
pub use preflight::{Preflight, READ_FILE};
pub use primary::{Primary, ReceiverState, WrongCluster};
pub use receiver::WalReceiver;
pub use session::{Persistency, ReplicationSession};
pub use spare::{
    FirstState, SPARE_VERSION, SpareLink, SpareReply, SpareRequest, parse_spare_message,
    write_spare_message,
};
pub use standby::Standby;
pub use stream::{Feedback, Horizons};
pub use synchronous::CommitWait;
pub use traffic::Traffic;
pub use user_session::{ClientLogin, UserSession};
