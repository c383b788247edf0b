//! The command line: one file per subcommand.

mod adopt;
mod check;
mod completions;
mod demo;
mod edge;
mod keygen;
mod log;
mod operator;
mod orphans;
mod process;
mod record;
mod reload;
mod replay;
mod run;
mod slot;
mod status;
mod target;
mod topoff;
mod undo;

use std::process::ExitCode;

use clap::error::{ContextKind, ContextValue};
use clap::{CommandFactory, Parser, Subcommand};
use tracing_subscriber::EnvFilter;
use tracing_subscriber::filter::LevelFilter;

use crate::text::one_line;

#[derive(Parser)]
#[command(version, about)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// How the log on standard error is written
    #[arg(long, value_name = "FORMAT", global = true, default_value = "text")]
    log_format: LogFormat,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

#[derive(Subcommand)]
enum Command {
    Run(run::Arguments),
    Check(check::Arguments),
    Status(status::Arguments),
    Reload(reload::Arguments),
    Adopt(adopt::Arguments),
    Slot(slot::Arguments),
    Target(target::Arguments),
    Log(log::Arguments),
    Undo(undo::Arguments),
    Topoff(topoff::Arguments),
    Record(record::Arguments),
    Replay(replay::Arguments),
    Edge(edge::Arguments),
    Keygen(keygen::Arguments),
    Completions(completions::Arguments),
    /// Show waltee at work, on throwaway PostgreSQL servers
    Demo,
}

/// Runs the `waltee` command line with the arguments of this process.
pub fn main() -> ExitCode {
    let arguments = Arguments::try_parse().unwrap_or_else(|error| redact(error).exit());
    start_logging(arguments.log_format);
    let outcome = match arguments.command {
        Command::Run(arguments) => run::run(arguments),
        Command::Check(arguments) => check::run(arguments),
        Command::Status(arguments) => status::run(arguments),
        Command::Reload(arguments) => reload::run(arguments),
        Command::Adopt(arguments) => adopt::run(arguments),
        Command::Slot(arguments) => slot::run(arguments),
        Command::Target(arguments) => match target::run(arguments) {
            Ok(code) => return code,
            Err(error) => Err(error),
        },
        Command::Log(arguments) => log::run(arguments),
        Command::Undo(arguments) => undo::run(arguments),
        Command::Topoff(arguments) => topoff::run(arguments),
        Command::Record(arguments) => record::run(arguments),
        Command::Replay(arguments) => replay::run(arguments),
        Command::Edge(arguments) => edge::run(arguments),
        Command::Keygen(arguments) => keygen::run(arguments),
        Command::Completions(arguments) => completions::run(arguments, Arguments::command()),
        Command::Demo => demo::run(),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let message = one_line(error);
            match arguments.log_format {
                LogFormat::Text => eprintln!("waltee: {message}"),
                LogFormat::Json => tracing::error!("{message}"),
            }
            ExitCode::FAILURE
        }
    }
}

fn start_logging(format: LogFormat) {
    let filter = EnvFilter::builder()
        .with_default_directive(LevelFilter::INFO.into())
        .from_env_lossy();
    let log = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_target(false)
        .with_writer(std::io::stderr)
        .log_internal_errors(false);
    match format {
        LogFormat::Text => log.init(),
        LogFormat::Json => (log.json().flatten_event(true).with_current_span(false)).init(),
    }
}

/// Keeps clap from echoing a connection string, and its password, that lacks its quotes or flag.
fn redact(mut error: clap::Error) -> clap::Error {
    for kind in [ContextKind::InvalidArg, ContextKind::InvalidSubcommand] {
        if let Some(ContextValue::String(word)) = error.get(kind)
            && word.contains(['=', '@'])
        {
            let advice = "a connection string goes after its flag, in quotes\n";
            error = clap::Error::raw(error.kind(), advice);
        }
    }
    error
}
