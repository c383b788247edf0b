//! `waltee keygen`: make the key for a link to an edge.

use std::path::PathBuf;

use anyhow::Result;

use crate::edge::EdgeKey;

/// Write a new key, for `waltee edge --key-file` and a source's `edge_key_file`
#[derive(clap::Args)]
pub struct Arguments {
    /// The file to create
    file: PathBuf,
}

pub fn run(arguments: Arguments) -> Result<()> {
    EdgeKey::generate(&arguments.file)
}
