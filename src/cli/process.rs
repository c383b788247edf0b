//! What subcommands need of the process: a runtime, signals, standard output and open files.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

/// The signals that ask a command to stop.
pub const STOP_SIGNALS: [SignalKind; 2] = [SignalKind::terminate(), SignalKind::interrupt()];

/// Runs a command on a new runtime. It does not wait for what is left then, such as a name lookup.
pub fn block_on<T>(command: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Runtime::new().context("cannot start threads")?;
    let outcome = runtime.block_on(command);
    runtime.shutdown_timeout(Duration::from_millis(200));
    outcome
}

/// Returns a token that any of the signals cancels. It must be called inside a runtime.
pub fn cancel_on(kinds: impl IntoIterator<Item = SignalKind>) -> io::Result<CancellationToken> {
    let stop = CancellationToken::new();
    for kind in kinds {
        let (mut signal, stop) = (signal(kind)?, stop.clone());
        tokio::spawn(async move {
            signal.recv().await;
            stop.cancel();
        });
    }
    Ok(stop)
}

/// Writes to standard output. A reader that has seen enough may close it.
pub fn print(text: &str) -> Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => Ok(written?),
    }
}

/// Raises the limit on open files, whose usual 1024 is for programs that use select(). If that
/// fails, waltee says so when it matters.
pub fn allow_many_files() {
    if let Ok((_, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        setrlimit(Resource::RLIMIT_NOFILE, hard, hard).ok();
    }
}
