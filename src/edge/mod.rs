//! The compressed and encrypted link between waltee and a `waltee edge` beside the primary.
//!
//! Each connection to the primary is a [`session`], whose encrypted [`frames`] travel over a TCP
//! connection of its own, the link. That begins with a [`handshake`]. If it is cut, the [`tunnel`]
//! makes another, and the session goes on. At either end ([`at_edge`], [`at_centre`]) bytes are
//! gathered for a moment and go through one zstd stream.
//!
//! When the receiver starts the [`live`] stream, its WAL goes through the [`codec`], with a
//! [`cache`] of pages if the edge keeps one. That session is not resumed: when its link breaks, the
//! edge frees the walsender, and the receiver asks again for the WAL after the spool's last byte.

mod address;
mod at_centre;
mod at_edge;
mod cache;
mod codec;
mod compression;
mod forward;
mod frames;
#[cfg(any(fuzzing, test))]
pub mod fuzz;
mod handshake;
mod key;
mod level;
mod live;
mod messages;
mod rate;
mod resumption;
mod server;
mod session;
mod tunnel;

pub use address::Address;
pub use cache::{CentreCache, EdgeCache};
pub use key::EdgeKey;
pub use rate::Rate;
pub use server::EdgeServer;
pub use tunnel::{Dial, Edge};
