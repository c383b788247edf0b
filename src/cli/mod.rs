//! The command line: one file per subcommand.

mod demo;
mod edge;
mod keygen;
mod record;
mod replay;
mod run;
mod slot;
mod target;

use std::process::ExitCode;

use clap::error::{ContextKind, ContextValue};
use clap::{Parser, Subcommand};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tracing_subscriber::EnvFilter;
use tracing_subscriber::filter::LevelFilter;

#[derive(Parser)]
#[command(version, about)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Run(run::Arguments),
    Slot(slot::Arguments),
    Target(target::Arguments),
    Record(record::Arguments),
    Replay(replay::Arguments),
    Edge(edge::Arguments),
    Keygen(keygen::Arguments),
    /// Show waltee at work, on throwaway PostgreSQL servers
    Demo,
}

/// Runs the `waltee` command line with the arguments of this process.
pub fn main() -> ExitCode {
    let arguments = Arguments::try_parse().unwrap_or_else(|error| redact(error).exit());
    start_logging();
    let outcome = match arguments.command {
        Command::Run(arguments) => run::run(arguments),
        Command::Slot(arguments) => slot::run(arguments),
        Command::Target(arguments) => target::run(arguments),
        Command::Record(arguments) => record::run(arguments),
        Command::Replay(arguments) => replay::run(arguments),
        Command::Edge(arguments) => edge::run(arguments),
        Command::Keygen(arguments) => keygen::run(arguments),
        Command::Demo => demo::run(),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let message = format!("{error:#}").replace(char::is_control, " ");
            eprintln!("waltee: {message}");
            ExitCode::FAILURE
        }
    }
}

/// A token that SIGTERM or SIGINT cancels. It must be made inside a runtime.
fn on_signal() -> std::io::Result<CancellationToken> {
    let stop = CancellationToken::new();
    for kind in [SignalKind::terminate(), SignalKind::interrupt()] {
        let (mut signal, stop) = (signal(kind)?, stop.clone());
        tokio::spawn(async move {
            signal.recv().await;
            stop.cancel();
        });
    }
    Ok(stop)
}

fn start_logging() {
    let filter = EnvFilter::builder()
        .with_default_directive(LevelFilter::INFO.into())
        .from_env_lossy();
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_target(false)
        .with_writer(std::io::stderr)
        .log_internal_errors(false)
        .init();
}

/// A connection string without its quotes or its flag would be echoed, password and all.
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
