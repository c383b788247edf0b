//! The compressed and encrypted link between waltee and a `waltee edge` beside the primary.
//!
//! Each connection to the primary is a TCP connection of its own to the edge. It begins with a
//! [`handshake`], after which both ends run the same [`forward`]: bytes are gathered for a moment,
//! go through one zstd stream, and travel in encrypted [`frames`].
//!
//! The link knows nothing of PostgreSQL and resends nothing. When it breaks, so does the
//! connection inside it, and the receiver asks again for the WAL after the spool's last byte.

mod address;
mod codec;
mod forward;
mod frames;
mod handshake;
mod key;
mod level;
mod rate;
mod server;
mod tunnel;

pub use address::Address;
pub use key::EdgeKey;
pub use rate::Rate;
pub use server::EdgeServer;
pub use tunnel::Edge;
