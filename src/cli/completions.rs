//! `waltee completions`: a script that teaches a shell the command line.

use anyhow::Result;
use clap_complete::Shell;

/// Print a script that completes waltee's commands and flags in a shell
#[derive(clap::Args)]
pub struct Arguments {
    shell: Shell,
}

pub fn run(arguments: Arguments, mut command: clap::Command) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(arguments.shell, &mut command, "waltee", &mut script);
    super::process::print(&String::from_utf8(script)?)
}
