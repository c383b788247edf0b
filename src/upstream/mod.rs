//! Connections to the primary and its standby.
//!
//! A [`Conninfo`] leads to an ordinary SQL client or to a replication [`ReplicationSession`]. The
//! [`WalReceiver`] keeps one session streaming into the spool, and [`Primary`] is the handle through
//! which the rest of a source reaches the same server.

mod connect;
mod conninfo;
mod login;
mod preflight;
mod primary;
mod probe;
mod receiver;
mod session;
mod sql;
mod standby;
mod standby_session;
mod stream;
mod tls;
mod traffic;

pub use conninfo::Conninfo;
pub use preflight::{Preflight, READ_FILE};
pub use primary::{Primary, ReceiverState, WrongCluster};
pub use receiver::WalReceiver;
pub use session::{Persistency, ReplicationSession};
pub use standby::Standby;
pub use standby_session::{ClientLogin, StandbySession};
pub use stream::Feedback;
pub use traffic::Traffic;

// SHIM: use the names on the left.
pub use {
    Persistency as Tenure, ReceiverState as Contact, ReplicationSession as Session,
    WalReceiver as Receiver,
};

// SHIM: use `Persistency::Persistent`.
#[allow(non_upper_case_globals)]
impl Persistency {
    pub const Durable: Self = Self::Persistent;
}

// SHIM: use `with_persistency`.
impl WalReceiver {
    pub fn with_tenure(self, persistency: Persistency) -> Self {
        self.with_persistency(persistency)
    }
}

// SHIM: use `receiver_state`.
impl Primary {
    pub fn contact(&self) -> ReceiverState {
        self.receiver_state()
    }
}

// SHIM: use `wire::SqlError`.
pub type ServerError = crate::wire::SqlError;
