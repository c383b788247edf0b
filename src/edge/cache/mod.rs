//! The cache of pages at both ends of the link.
//!
//! Each end has a [`file`] of numbered slots. The edge's [`directory`] decides which page goes
//! where, and the [`centre`] does as each batch says. Before the first, they come to an
//! [`agreement`] on which slots are the same at both.
//!
//! Nothing here is ever synced, and no error is fatal. A page is checked when it is read, and the
//! WAL that was made from it against its digest, so whatever befalls the files only costs bytes.

mod agreement;
mod centre;
mod directory;
mod file;
mod stored;
#[cfg(test)]
mod tests;

pub use agreement::{Holdings, Summary};
pub use centre::{CentreCache, CentrePages};
pub use directory::{Directory, EdgeCache};
