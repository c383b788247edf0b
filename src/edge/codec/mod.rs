//! A codec for WAL, which gives back the very bytes and does no I/O.
//!
//! [`batch`] finds the records in a stretch of WAL. [`record`] codes each against the last of its
//! kind, and an [`image`] against the page's last one, which a [`PageCache`] may hold, and what the
//! [`journal`] has seen done to it since. All of that goes through one adaptive [`model`] into a
//! [`range`] coder. Long [`value`]s, and bytes that are not understood, form a second stream for a
//! general compressor.
//!
//! An [`Encoder`] and its [`Decoder`] learn from each batch, so they must see the same ones in the
//! same order. What they know of PostgreSQL only predicts: if it is wrong, a batch is longer. And
//! each carries a digest, without which the decoder gives out nothing.
//!
//! **Every context, constant and table size here is part of the link's protocol.** A change that
//! alters what is written needs a new [`VERSION`], which a test of a recorded batch enforces.

mod batch;
mod cache;
mod history;
mod image;
mod journal;
#[cfg(any(fuzzing, test))]
mod memory;
mod model;
mod page;
mod range;
mod record;
mod shape;
#[cfg(test)]
mod tests;
mod value;
mod word;

pub use batch::{Batch, Decoder, Encoder, LONGEST_BATCH, Unfinished, Wal};
pub use cache::{PageCache, PageId, Slot};
#[cfg(any(fuzzing, test))]
pub use memory::MemoryCache;
pub use page::Page;
pub use range::Streams;
pub use record::Images;
pub use value::Effort;

/// Ends whose versions differ use zstd alone.
pub const VERSION: u8 = 1;
