//! `waltee reload`: have the running waltee read its configuration file again.

use anyhow::{Context, Result, ensure};

use super::operator::DataDirFlags;
use super::process::print;
use crate::control::ControlRequest;
use crate::source::Reloaded;

/// Reload the configuration file, wait until it is in force, and print what changed
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    data_dir: DataDirFlags,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let root = arguments.data_dir.path()?;
    let reloaded = ControlRequest::Reload.send(&root);
    let Reloaded { changes, failures } =
        (reloaded.context("the configuration is not reloaded")?)
            .with_context(|| format!("waltee is not running in {}", root.display()))?;
    match &changes[..] {
        [] => print("reloaded; nothing changed\n")?,
        changes => print(&format!("reloaded\n{}\n", changes.join("\n")))?,
    }
    ensure!(failures.is_empty(), failures.join("; "));
    Ok(())
}
