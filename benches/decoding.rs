//! How fast a backlog of pgbench transactions is decoded to pgoutput.

use std::fs;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use crate::support::*;
use crate::{Digest, pgoutput, print_heading, print_times, quiet_primary, timed};

const CLIENTS: usize = 4;
const ROUNDS: usize = 5;

pub fn measure() {
    let primary = quiet_primary().setting("shared_buffers", "256MB").start();
    run(primary
        .program("pgbench")
        .args(["--initialize", "--scale=10"]));
    primary.sql("CREATE PUBLICATION everything FOR ALL TABLES");
    primary.sql("CHECKPOINT");

    // waltee sleeps through the workload, and every round wakes a copy of it.
    let mut waltee = Waltee::start(&primary);
    let twins = Twins::new(&primary, &waltee, pgoutput());
    waltee.stop();
    let files = scratch();
    let (asleep, recording) = (files.path().join("asleep"), files.path().join("recording"));
    copy_tree(&waltee.data_dir(), &asleep, &|_| {});

    let each = scaled(150_000 / CLIENTS);
    let transactions = each * CLIENTS;
    record(&primary, &recording, || {
        let mut pgbench = primary.program("pgbench");
        pgbench.args(["--no-vacuum", "--protocol=prepared"]);
        run(pgbench.args([format!("-c{CLIENTS}"), format!("-t{each}")]));
    });
    let megabytes = (primary.flush().0 - twins.position.0) / 1_000_000;
    let version = primary.value("SHOW server_version");
    println!("PostgreSQL {version}: {transactions} pgbench transactions, {megabytes} MB of WAL");
    assert_replay_equals_peek(&primary, &twins, &recording);

    let read = |mut units: Units| Digest::of(&mut units.stream, transactions);
    let round = |_| {
        let (streamed, expected) = timed(|| read(twins.read_native()));

        fs::remove_dir_all(waltee.data_dir()).unwrap();
        copy_tree(&asleep, &waltee.data_dir(), &|_| {});
        let (first, digest) = timed(|| {
            waltee.start_again();
            read(twins.read_waltee())
        });
        assert_eq!(digest, expected);
        let (further, digest) = timed(|| read(twins.read_waltee()));
        assert_eq!(digest, expected);
        waltee.stop();

        let (peeked, _) = timed(|| peek(&primary, &twins, "count(*)"));
        let (replayed, _) = timed(|| run(replay(&recording).stdout(Stdio::null())));
        [streamed, first, further, peeked, replayed]
    };
    let [streamed, first, further, peeked, replayed] = medians((0..ROUNDS).map(round).collect());

    print_heading(&format!("Median of {ROUNDS} rounds"), "native/waltee");
    print_times(
        "Streamed: start, receive, store, decode and serve",
        streamed,
        first,
    );
    print_times("Streamed to each further consumer", streamed, further);
    print_times(
        "Decoding alone: peek_binary_changes against replay",
        peeked,
        replayed,
    );
}

fn assert_replay_equals_peek(primary: &Cluster, twins: &Twins, recording: &Path) {
    let output = replay(recording).output().unwrap();
    assert!(output.status.success());
    let ours = ring::digest::digest(&ring::digest::SHA256, &output.stdout);
    let ours: String = ours.as_ref().iter().map(|b| format!("{b:02x}")).collect();
    let theirs = r"encode(sha256(string_agg(data || '\x0a', '')), 'hex')";
    assert_eq!(ours, peek(primary, twins, theirs));
}

/// An aggregate keeps the output inside the server, so that only decoding is timed.
fn peek(primary: &Cluster, twins: &Twins, aggregate: &str) -> String {
    primary.value(&format!(
        "SET work_mem = '1GB';
         SELECT {aggregate} FROM pg_logical_slot_peek_binary_changes(
             '{}', NULL, NULL, 'proto_version', '1', 'publication_names', 'everything')",
        twins.native_slot
    ))
}

fn replay(recording: &Path) -> std::process::Command {
    let mut command = waltee_command();
    command
        .arg("replay")
        .arg(recording)
        .args(pgoutput().flags());
    command
}

fn medians<const N: usize>(mut rounds: Vec<[Duration; N]>) -> [Duration; N] {
    std::array::from_fn(|column| {
        rounds.sort_by_key(|round| round[column]);
        rounds[rounds.len() / 2][column]
    })
}
