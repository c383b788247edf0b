//! `kind = "nats"`: one JetStream message for each JSON line.

mod acked;
mod connection;
mod jetstream;
mod limits;
mod naming;
mod publisher;
mod stored;

pub use publisher::run;
