//! The harness: throwaway clusters, waltee processes, a client, and twin slots.
//!
//! ```text
//! let primary = Cluster::start();
//! let waltee = Waltee::start(&primary);
//! let mut twins = Twins::new(&primary, &waltee, Format::test_decoding());
//! primary.script("CREATE TABLE t (n int); INSERT INTO t VALUES (1);");
//! twins.assert_same();
//! ```
//!
//! Whatever goes wrong panics, except in the methods named `try_*`. Everything is stopped and
//! removed when dropped, and shows the end of its log if the test is failing.

mod centre;
mod client;
mod cluster;
mod court;
mod disk;
mod edge;
mod files;
mod fleet;
mod following;
mod format;
mod hub;
mod interleaving;
mod lsn;
mod nats;
#[path = "../../src/cli/demo/postgres.rs"]
mod postgres;
mod program;
mod raw;
mod shell;
mod spool;
mod stream;
mod twins;
mod upgrade;
mod waltee;
mod wan;

use std::str::FromStr;
use std::time::{Duration, Instant};
use std::{env, thread};

pub use centre::Centre;
pub use client::{Client, Endpoint, Error, Login, Rows};
pub use cluster::{
    Cluster, ClusterBuilder, MAJORS, NEWEST, NEWEST_SERVER, OLDEST, copy_tree, installation,
    majors, server_majors,
};
pub use court::{Court, DOCKET, Filing, entries};
pub use disk::Disk;
pub use edge::{Edge, keygen};
pub use files::{files_under, flip_byte};
pub use fleet::{Fleet, http_get, item, wait_for_fault, wait_for_status};
pub use following::{Busy, End, EndOnPanic, assert_same_units};
pub use format::{Format, Message, Unit, Units};
pub use hub::{County, Hub};
pub use interleaving::Interleaving;
pub use lsn::Lsn;
pub use nats::{Nats, Published};
pub use postgres::{Installation, Port, Server};
pub use program::{STORE_TRANSACTIONS, shell_target};
pub use raw::Raw;
pub use shell::Shell;
pub use spool::MIB;
pub use stream::{Frame, Stream};
pub use twins::{Twins, difference};
pub use waltee::{Process, Waltee, WalteeBuilder, record, waltee_command};
pub use wan::Wan;

/// How long any one wait may take. It only bounds a failing test, so it is generous.
pub const TIMEOUT: Duration = Duration::from_secs(90);

/// Waits until `probe` gives a value.
#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(value) = probe() {
            return value;
        }
        let waited = started.elapsed();
        assert!(waited < TIMEOUT, "timed out waiting for {what}");
        thread::sleep((waited / 8).clamp(Duration::from_millis(2), Duration::from_millis(200)));
    }
}

/// Waits until `condition` holds.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, || condition().then_some(()));
}

/// Runs a command, which must succeed, and returns what it printed.
#[track_caller]
pub fn run(command: &mut std::process::Command) -> String {
    match postgres::run(command) {
        Ok(output) => output,
        Err(error) => panic!("{error:#}"),
    }
}

/// Runs a command, which must fail without a panic, and returns its complaint.
#[track_caller]
pub fn run_failing(command: &mut std::process::Command) -> String {
    Process::spawn(command).failure()
}

/// A Python that has psycopg2.
#[track_caller]
pub fn python() -> std::process::Command {
    (postgres::roots().map(|root| root.join("python/bin/python3")))
        .chain(["/usr/bin/python3".into(), "python3".into()])
        .find(|path| postgres::run(postgres::command(path).args(["-c", "import psycopg2"])).is_ok())
        .map(postgres::command)
        .expect("no Python has psycopg2: run scripts/install-postgres psycopg2")
}

/// A directory that is removed when dropped.
pub fn scratch() -> tempfile::TempDir {
    tempfile::TempDir::with_prefix("waltee-test-").unwrap()
}

/// Random numbers from `WALTEE_SEED`. The seed is fixed by default, so that CI repeats.
pub fn rng() -> fastrand::Rng {
    let seed = variable("WALTEE_SEED").unwrap_or(1);
    println!("WALTEE_SEED={seed}");
    fastrand::Rng::with_seed(seed)
}

/// The length of a randomised test or a benchmark: `usual` times `WALTEE_SCALE`.
pub fn scaled(usual: usize) -> usize {
    (usual as f64 * variable("WALTEE_SCALE").unwrap_or(1.0)).ceil() as usize
}

fn variable<T: FromStr>(name: &str) -> Option<T> {
    let text = env::var(name).ok()?;
    Some((text.parse()).unwrap_or_else(|_| panic!("{name}={text} is not a number")))
}

fn show_log_if_failing(whose: &str, log: impl FnOnce() -> String) {
    if thread::panicking() {
        let log = log();
        let lines: Vec<_> = log.lines().collect();
        println!("---- the end of the log of {whose}");
        for line in &lines[lines.len().saturating_sub(25)..] {
            println!("{line:.400}");
        }
    }
}

#[track_caller]
pub fn assert_says(report: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(report.contains(phrase), "no {phrase:?} in:\n{report}");
    }
}
