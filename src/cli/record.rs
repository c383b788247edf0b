//! `waltee record`: save a catalog seed and a stretch of WAL.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::process::{STOP_SIGNALS, block_on, cancel_on};
use crate::source;
use crate::upstream::Conninfo;

/// Save a primary's catalog and its WAL, until Ctrl-C, for `waltee replay`
#[derive(clap::Args)]
pub struct Arguments {
    /// The primary, as a libpq string or URI
    #[arg(long, value_name = "CONNINFO")]
    primary: String,
    /// A new directory for the recording
    #[arg(long, value_name = "DIR")]
    output: PathBuf,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let primary = Conninfo::parse(&arguments.primary, Path::new("")).context("--primary")?;
    block_on(async {
        let finish = cancel_on(STOP_SIGNALS)?;
        source::record(primary.of_primary(), &arguments.output, finish).await
    })
}
