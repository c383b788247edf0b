//! How fast backlogs are decoded to pgoutput, and at what cost to the primary.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use crate::backlog::{BULK, Backlog, CONSUMERS, Ending, OLTP, Workload, slot};
use crate::support::*;
use crate::{ROUNDS, medians, pgoutput, print_heading, print_medians, timed};

/// For what takes a fraction of a second, and so varies more.
const SHORT_ROUNDS: usize = 9;

pub fn measure(workloads: &[Workload]) {
    for &workload in workloads {
        let size = scaled(workload.size);
        let mut backlog = Backlog::new(workload, size);
        backlog.assert_agreement();
        let megabytes = (backlog.end.0 - backlog.start.0) / 1_000_000;
        let Workload { name, unit, .. } = workload;
        print_heading(
            &format!("{name}: {size} {unit}s, {megabytes} MB of WAL"),
            "native/waltee",
        );

        measure_clients(&mut backlog, 1);
        if name == OLTP.name {
            measure_clients(&mut backlog, CONSUMERS);
        }
        if name == OLTP.name || name == BULK.name {
            measure_alone(&backlog);
        }
    }
}

/// Whether the cost of each row stays the same at ten times the size. Native decoding takes no
/// part: on 100,000 tables it needs more than a quarter of an hour.
pub fn measure_scaling(workloads: &[Workload]) {
    let print = |what: &str, [time, cpu, plain, peak]: [f64; 4]| {
        println!("{what:<32} {time:>10.2} {cpu:>10.2} {plain:>12.2} {peak:>10.2}");
    };
    println!("\nBacklog to one client, µs for each     time   user CPU  plain write  peak, MiB");
    for &workload in workloads {
        let sizes = [1, 10].map(|times| scaled(times * workload.size));
        let mut backlogs = sizes.map(|size| (Backlog::new(workload, size), size));
        // The sizes take turns, since a shared machine's speed drifts from minute to minute.
        let rounds = [(); ROUNDS]
            .map(|()| (backlogs.each_mut()).map(|(backlog, size)| cost_of_each(backlog, *size)));
        for (index, size) in sizes.into_iter().enumerate() {
            let what = format!("{}: {size} {}s", workload.name, workload.unit);
            print(&what, medians(&rounds.map(|round| round[index])));
        }
        let ratios = rounds.map(|[small, large]| std::array::from_fn(|it| large[it] / small[it]));
        print("  larger / smaller", medians(&ratios));
    }
}

/// Returns the microseconds for each of `size` units, in all, outside the kernel and for a plain
/// write, and then waltee's peak memory.
fn cost_of_each(backlog: &mut Backlog, size: usize) -> [f64; 4] {
    let each = |time: Duration| time.as_secs_f64() * 1e6 / size as f64;
    let reading = backlog.read_waltee(1, Ending::Stop);
    let plain = backlog.write_plainly(reading.waltee_written);
    [
        each(reading.time),
        each(reading.waltee_cpu),
        each(plain),
        reading.waltee_mebibytes,
    ]
}

fn measure_clients(backlog: &mut Backlog, count: usize) {
    let mut rows: [Vec<_>; 5] = Default::default();
    for _ in 0..ROUNDS {
        let native = backlog.read_native(count);
        let [stopped, killed] =
            [Ending::Stop, Ending::Kill].map(|it| backlog.read_waltee(count, it));
        let round = [
            [native.time, stopped.time],
            [native.time, killed.time],
            [native.time, backlog.move_plainly(&stopped, count)],
            [native.primary_cpu, stopped.primary_cpu],
            [backlog.physical_cpu(), stopped.primary_cpu],
        ];
        (rows.iter_mut().zip(round)).for_each(|(row, pair)| row.push(pair));
    }
    let labels = [
        &format!(
            "Backlog to {count} client{}",
            if count > 1 { "s" } else { "" }
        ),
        "  after kill -9",
        "  floor: moving the same bytes, with no decoding",
        "  CPU on the primary",
        "  the same, against one physical walsender",
    ];
    (labels.into_iter().zip(rows)).for_each(|(label, row)| print_medians(label, row));
}

/// `waltee replay` runs on one thread, over the same segment files as the others.
fn measure_alone(backlog: &Backlog) {
    let (primary, archive) = (&backlog.primary, scratch());
    let segments = format!(
        "SELECT name FROM pg_ls_waldir() WHERE name <= pg_walfile_name('{}')",
        backlog.end
    );
    for name in primary.value(&segments).lines() {
        fs::hard_link(
            primary.data().join("pg_wal").join(name),
            archive.path().join(name),
        )
        .unwrap();
    }
    assert_replay_equals_peek(backlog, archive.path());

    let replayed = || timed(|| run(replay(backlog, archive.path()).stdout(Stdio::null()))).0;
    let peeked = |_| [timed(|| peek(primary, "count(*)")).0, replayed()];
    print_medians(
        "Decoding alone, against peek_binary_changes",
        (0..SHORT_ROUNDS).map(peeked).collect(),
    );
    let dumped = |_| [waldump(backlog, archive.path()), replayed()];
    print_medians(
        "Decoding alone, against pg_waldump -q",
        (0..SHORT_ROUNDS).map(dumped).collect(),
    );
}

fn assert_replay_equals_peek(backlog: &Backlog, archive: &Path) {
    let output = replay(backlog, archive).output().unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    let ours = ring::digest::digest(&ring::digest::SHA256, &output.stdout);
    let ours: String = ours.as_ref().iter().map(|b| format!("{b:02x}")).collect();
    let theirs = r"encode(sha256(string_agg(data || '\x0a', '')), 'hex')";
    assert_eq!(ours, peek(&backlog.primary, theirs));
}

/// An aggregate keeps the output inside the server, so that only decoding is timed.
fn peek(primary: &Cluster, aggregate: &str) -> String {
    primary.value(&format!(
        "SET work_mem = '2GB';
         SELECT {aggregate} FROM pg_logical_slot_peek_binary_changes(
             '{}', NULL, NULL, 'proto_version', '1', 'publication_names', 'everything')",
        slot(0)
    ))
}

fn replay(backlog: &Backlog, archive: &Path) -> Command {
    let mut command = waltee_command();
    command.arg("replay").args(pgoutput().flags());
    command
        .arg("--backup")
        .arg(backlog.backup())
        .arg("--wal")
        .arg(archive);
    command
}

fn waldump(backlog: &Backlog, archive: &Path) -> Duration {
    let mut command = backlog.primary.program("pg_waldump");
    command.args([
        "-q",
        &format!("--start={}", backlog.start),
        &format!("--end={}", backlog.end),
    ]);
    timed(|| run(command.arg("--path").arg(archive))).0
}
