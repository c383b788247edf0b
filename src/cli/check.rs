//! `waltee check`: what a configuration still lacks on the real servers.

use anyhow::{Context, Result, ensure};

use super::run::Settings;
use crate::ops::{self, Verdict};

/// Try a configuration on the real servers, and print the setting or GRANT for each thing missing
#[derive(clap::Args)]
#[command(arg_required_else_help = true)]
pub struct Arguments {
    #[command(flatten)]
    settings: Settings,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let config = arguments.settings.config()?;
    super::run::allow_many_files();
    let runtime = tokio::runtime::Runtime::new().context("cannot start threads")?;
    let verdicts = runtime.block_on(ops::check(&config));
    // A name lookup may still hang.
    runtime.shutdown_background();
    super::print(&verdicts.iter().map(Verdict::to_string).collect::<String>())?;
    let errors: usize = verdicts.iter().map(Verdict::errors).sum();
    ensure!(errors == 0, "errors: {errors}; mend them, and check again");
    Ok(())
}
