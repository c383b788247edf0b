//! The catalog as of an LSN, seeded once from raw files and then kept from the WAL.

mod directory;

pub use directory::{DatabaseAccess, Directory, Role};
