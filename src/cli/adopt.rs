//! `waltee adopt`: carry a source across `pg_upgrade`.

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::operator::DataDirFlags;
use super::process::{STOP_SIGNALS, block_on, cancel_on, print};
use crate::control::ControlRequest;
use crate::source::AdoptRequest;
use crate::store::DataDir;

/// Carry a source, with its slots, targets and history, across pg_upgrade
#[derive(clap::Args)]
#[command(arg_required_else_help = true)]
pub struct Arguments {
    #[command(flatten)]
    data_dir: DataDirFlags,
    /// The source, if there are several
    #[arg(long, value_name = "NAME")]
    source: Option<String>,
    /// A copy of the old cluster's pg_wal, if waltee lacks the end of that WAL
    #[arg(long, value_name = "DIR")]
    old_wal: Option<PathBuf>,
    /// Go back to the old cluster, if the new one has not been written to
    #[arg(long, conflicts_with = "old_wal")]
    undo: bool,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let request = match arguments.undo {
        true => AdoptRequest::Undo,
        false => AdoptRequest::Adopt(arguments.old_wal.map(std::path::absolute).transpose()?),
    };
    let flags = arguments.data_dir;
    let (root, name) = (flags.path()?, flags.one_source(arguments.source)?);
    let adopt = || {
        if let Some(report) = ControlRequest::Adopt(name.clone(), request.clone()).send(&root)? {
            return Ok(report);
        }
        let (config, mut data_dir) = (flags.source_config(&name)?, DataDir::inspect(&root)?);
        let dir = data_dir.source(&name);
        if dir.holds_source() {
            data_dir.create()?;
        }
        block_on(async { request.run(config, dir, cancel_on(STOP_SIGNALS)?).await })
    };
    let report: String = adopt().with_context(|| format!("source {name} stays as it was"))?;
    print(&format!("source {name}: {report}\n"))
}
