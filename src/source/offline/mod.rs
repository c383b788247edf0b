//! Decoding with no server: recordings, and base backups with their archives.

mod backup;
mod recorder;
mod recording;
mod replay;
mod stored;
#[cfg(test)]
mod tests;
mod unsent;

pub use recorder::record;
pub use replay::Replay;
pub use unsent::Unsent;
