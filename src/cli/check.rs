//! `waltee check`: what a configuration still lacks on the real servers.

use anyhow::{Result, ensure};

use super::process::{allow_many_files, block_on, print};
use super::run::Settings;
use crate::ops::{self, Findings};

/// Try a configuration on the real servers, and print the setting or GRANT for each thing missing
#[derive(clap::Args)]
#[command(arg_required_else_help = true)]
pub struct Arguments {
    #[command(flatten)]
    settings: Settings,
    /// Only this source, and its targets
    #[arg(long, value_name = "NAME")]
    source: Option<String>,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let mut config = arguments.settings.config()?;
    if let Some(name) = &arguments.source {
        config.keep_only(name)?;
    }
    allow_many_files();
    let findings = block_on(async { Ok(ops::check(&config).await) })?;
    print(&ops::describe(&findings))?;
    let errors: usize = findings.iter().map(Findings::errors).sum();
    ensure!(errors == 0, "errors: {errors}; mend them, and check again");
    Ok(())
}
