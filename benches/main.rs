//! The release build of waltee against native logical decoding, on the same WAL in the same run.
//!
//! `cargo bench` measures decoding, `cargo bench -- memory` memory and restarts, and
//! `cargo bench -- link` the bytes on the WAN. `WALTEE_SCALE` scales every workload.

#[expect(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../tests/support/mod.rs"]
mod support;

mod decoding;
mod link;
mod memory;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use support::*;

fn main() -> ExitCode {
    let choice = std::env::args().skip(1).find(|word| !word.starts_with('-'));
    match choice.as_deref() {
        None | Some("decoding") => decoding::measure(),
        Some("link") => link::measure(),
        Some("memory") => memory::measure(),
        Some(other) => {
            eprintln!("there is no benchmark {other}: choose decoding, link or memory");
            return ExitCode::FAILURE;
        }
    }
    ExitCode::SUCCESS
}

/// A primary that writes no WAL of its own accord while it is measured.
fn quiet_primary() -> ClusterBuilder {
    (Cluster::builder().setting("autovacuum", "off"))
        .setting("max_wal_size", "16GB")
        .setting("checkpoint_timeout", "1d")
}

fn pgoutput() -> Format {
    Format::pgoutput("everything")
}

/// Stands for a pgoutput stream, and costs the reader little enough not to hide the server.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Digest {
    messages: usize,
    checksum: u32,
}

impl Digest {
    /// Reads so many transactions. When Relation messages come is free to differ.
    fn of(stream: &mut Stream, mut transactions: usize) -> Self {
        let mut digest = Self::default();
        while transactions > 0 {
            let Frame::Data { lsn, data } = stream.frame() else {
                continue;
            };
            if data[0] != b'R' {
                digest.messages += 1;
                digest.checksum = crc32c::crc32c_append(digest.checksum ^ lsn.0 as u32, &data);
            }
            transactions -= usize::from(data[0] == b'C');
        }
        digest
    }
}

fn timed<T>(work: impl FnOnce() -> T) -> (Duration, T) {
    let started = Instant::now();
    let result = work();
    (started.elapsed(), result)
}

fn print_heading(what: &str, ratio: &str) {
    println!("\n{what:<52} {:>10} {:>10} {ratio:>14}", "native", "waltee");
}

fn print_times(what: &str, native: Duration, waltee: Duration) {
    let (native, waltee) = (native.as_secs_f64(), waltee.as_secs_f64());
    let ratio = native / waltee;
    println!("{what:<52} {native:>8.2} s {waltee:>8.2} s {ratio:>14.2}");
}
