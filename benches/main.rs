//! The release build of waltee against native logical decoding, on the same WAL in the same run.
//!
//! `cargo bench` prints the table of speeds. `docs/performance.md` lists the others, which are
//! chosen by name. `WALTEE_SCALE` scales every workload.

#[expect(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../tests/support/mod.rs"]
mod support;

// The link's codec is timed on its own, and the library exports nothing.
#[allow(dead_code, unused_imports, reason = "the program uses the rest")]
#[path = "../src/edge"]
mod edge {
    pub mod codec;
    pub mod compression;
}
#[allow(dead_code, unused_imports, reason = "the program uses the rest")]
#[path = "../src/wal/mod.rs"]
mod wal;

mod audit;
mod backlog;
mod clients;
mod consumers;
mod decoding;
mod fleet;
mod latency;
mod link;
mod memory;
mod old_rows;
mod snapshots;
mod target;
mod values;
mod verify;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use support::*;

/// A figure is the median of so many rounds.
const ROUNDS: usize = 3;

fn main() -> ExitCode {
    let mut words = std::env::args()
        .skip(1)
        .filter(|word| !word.starts_with('-'));
    let (choice, names): (_, Vec<_>) = (words.next(), words.collect());
    let mut workloads = backlog::WORKLOADS.to_vec();
    workloads.retain(|it| names.is_empty() || names.iter().any(|name| name == it.name));
    match choice.as_deref() {
        None => {
            decoding::measure(&workloads);
            latency::measure();
        }
        Some("decoding") => decoding::measure(&workloads),
        Some("latency") => latency::measure(),
        Some("scaling") => decoding::measure_scaling(&workloads),
        Some("link") => link::measure(&names),
        Some("fleet") => fleet::measure(),
        Some("clients") => clients::measure(),
        Some("consumers") => consumers::measure(),
        Some("memory") => memory::measure(),
        Some("catalog") => memory::many_databases(),
        Some("snapshots") => snapshots::measure(),
        Some("target") => target::measure(&workloads),
        Some("values") => values::measure(),
        Some("row-as-of") => audit::measure_row_as_of(),
        Some("triggers") => audit::measure_triggers(),
        Some("command") => audit::measure_command(),
        Some("store") => audit::store(&names[0]).unwrap(),
        Some("verify") => verify::measure(),
        Some("old-rows") => old_rows::measure(),
        Some(other) => {
            eprintln!("there is no benchmark {other}: docs/performance.md lists them");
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

/// Prints the round, of native's time and waltee's, whose ratio is the median.
fn print_medians(what: &str, mut rounds: Vec<[Duration; 2]>) {
    rounds.sort_by(|a, b| {
        a[0].div_duration_f64(a[1])
            .total_cmp(&b[0].div_duration_f64(b[1]))
    });
    let [native, waltee] = rounds[rounds.len() / 2];
    print_times(what, native, waltee);
}

/// Returns the median of each figure.
fn medians<const N: usize>(rounds: &[[f64; N]]) -> [f64; N] {
    std::array::from_fn(|column| {
        let mut figures: Vec<_> = rounds.iter().map(|round| round[column]).collect();
        figures.sort_by(f64::total_cmp);
        figures[figures.len() / 2]
    })
}

fn peak_mebibytes(pid: &str) -> f64 {
    process_status(pid, "VmHWM:") / 1024.0
}

fn process_status(pid: &str, field: &str) -> f64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let number = status
        .split_whitespace()
        .skip_while(|&word| word != field)
        .nth(1);
    number.unwrap().parse().unwrap()
}
