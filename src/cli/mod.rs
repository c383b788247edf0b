//! The command line: one file per subcommand.

use std::process::ExitCode;

use clap::Parser;

#[derive(Parser)]
#[command(version, about)]
struct Arguments {}

/// Runs the `waltee` command line with the arguments of this process.
pub fn main() -> ExitCode {
    Arguments::parse();
    ExitCode::SUCCESS
}
