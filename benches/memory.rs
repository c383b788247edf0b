//! Peak memory under large transactions, and the time to restart. It reads Linux's `/proc`.

use crate::support::*;
use crate::{
    Digest, ROUNDS, medians, peak_mebibytes, pgoutput, print_heading, print_times, quiet_primary,
    timed,
};

/// Writes at a given size, and returns how many transactions it committed.
type Workload = fn(&Cluster, usize) -> usize;

const WORKLOADS: [(&str, usize, Workload); 4] = [
    ("rows in one transaction", 5_000_000, rows),
    ("savepoints in one transaction", 100_000, savepoints),
    ("open transactions of 5000 rows", 500, open_transactions),
    ("bytes in one value", 500_000_000, value),
];

pub fn measure() {
    print_heading(
        "Peak resident memory: a walsender, all of waltee",
        "waltee/native",
    );
    for (what, size, workload) in WORKLOADS {
        for size in [scaled(size / 10), scaled(size)] {
            let [native, waltee] = peaks(size, workload);
            let (what, ratio) = (format!("{size} {what}"), waltee / native);
            println!("{what:<52} {native:>6.0} MiB {waltee:>6.0} MiB {ratio:>14.2}");
        }
    }
    print_heading("From a restart to the next transaction", "native/waltee");
    for rows in [scaled(500_000), scaled(5_000_000)] {
        restart(rows);
    }
}

/// The catalog's memory, with 200 tables in each of 100 databases.
pub fn many_databases() {
    const TABLES_EACH: usize = 200;
    let (primary, databases) = (quiet_primary().start(), scaled(100));
    for number in 0..databases {
        primary.sql(&format!("CREATE DATABASE court_{number}"));
        let table = |n| {
            format!(
                "CREATE TABLE t{n} (id int PRIMARY KEY, county text, filed date, fee numeric, note text);"
            )
        };
        let mut client = primary
            .login()
            .database(&format!("court_{number}"))
            .connect();
        client.sql(&String::from_iter((0..TABLES_EACH).map(table)));
    }
    primary.sql("CHECKPOINT");
    println!(
        "\n{databases} databases with {} tables",
        databases * TABLES_EACH
    );
    let mut waltee = Waltee::builder(&primary).stopped();
    let mut rows: [Vec<_>; 2] = Default::default();
    for _ in 0..ROUNDS {
        for row in &mut rows {
            let (time, ()) = timed(|| {
                waltee.start_again();
                waltee.wait_for_log("decoding from");
            });
            waltee.wait_until_decoded(&primary);
            // Each run is to write a checkpoint.
            let checkpoints = || files_under(&waltee.source_dir().join("checkpoints"));
            let before = checkpoints();
            primary.script("SELECT pg_switch_wal(); CHECKPOINT;");
            let is_new = |it: &std::path::PathBuf| it.extension().is_none() && !before.contains(it);
            wait_until("a checkpoint", || checkpoints().iter().any(is_new));
            row.push([
                time.as_secs_f64(),
                peak_mebibytes(&waltee.process().id().to_string()),
            ]);
            waltee.stop();
        }
        std::fs::remove_dir_all(waltee.data_dir()).unwrap();
    }
    for (what, rounds) in ["First start", "Restart"].into_iter().zip(rows) {
        let [time, peak] = medians(&rounds);
        println!("{what:<52} {time:>8.1} s {peak:>6.0} MiB");
    }
}

struct Site {
    waltee: Waltee,
    twins: Twins,
    primary: Cluster,
}

impl Site {
    fn start() -> Self {
        let connections = (scaled(500) + 20).to_string();
        let primary = quiet_primary()
            .setting("max_connections", &connections)
            .start();
        primary.sql(
            "CREATE TABLE docket (id int, entry text);
             ALTER TABLE docket ALTER entry SET STORAGE EXTERNAL;
             CREATE PUBLICATION everything FOR ALL TABLES",
        );
        let waltee = Waltee::start(&primary);
        let twins = Twins::new(&primary, &waltee, pgoutput());
        Self {
            waltee,
            twins,
            primary,
        }
    }

    /// Reads both slots, which must agree, and leaves them open.
    fn read_both(&self, transactions: usize) -> [Units; 2] {
        let mut native = self.twins.read_native();
        let expected = Digest::of(&mut native.stream, transactions);
        let mut waltee = self.twins.read_waltee();
        assert_eq!(Digest::of(&mut waltee.stream, transactions), expected);
        [native, waltee]
    }
}

/// The peaks of native's walsender and of waltee, once both have sent the whole workload.
fn peaks(size: usize, workload: Workload) -> [f64; 2] {
    let mut site = Site::start();
    let _streams = site.read_both(workload(&site.primary, size));
    let walsender = "SELECT active_pid FROM pg_replication_slots WHERE slot_type = 'logical'";
    let waltee = site.waltee.process().id().to_string();
    [site.primary.value(walsender), waltee].map(|pid| peak_mebibytes(&pid))
}

fn insert(rows: usize) -> String {
    format!("INSERT INTO docket SELECT n, repeat('entry ', 16) FROM generate_series(1, {rows}) n")
}

fn rows(primary: &Cluster, count: usize) -> usize {
    primary.script(&insert(count));
    1
}

fn savepoints(primary: &Cluster, count: usize) -> usize {
    let one = "SAVEPOINT s; INSERT INTO docket VALUES (1, 'entry'); RELEASE s;\n";
    primary.script(&format!("BEGIN; {} COMMIT;", one.repeat(count)));
    1
}

fn open_transactions(primary: &Cluster, count: usize) -> usize {
    let mut clients: Vec<_> = (0..count).map(|_| primary.connect()).collect();
    let mut on_each = |sql: &str| clients.iter_mut().for_each(|client| drop(client.sql(sql)));
    on_each("BEGIN");
    (0..5).for_each(|_| on_each(&insert(1000)));
    on_each("COMMIT");
    count
}

fn value(primary: &Cluster, bytes: usize) -> usize {
    primary.script(&format!(
        "INSERT INTO docket VALUES (1, repeat('x', {bytes}))"
    ));
    1
}

/// The consumer has confirmed a long history, throughout which one transaction has been open.
/// waltee is killed; native decoding merely gets a new walsender.
fn restart(rows: usize) {
    let mut site = Site::start();
    let mut old = site.primary.connect();
    old.sql(&format!("BEGIN; {}", insert(1)));
    let transactions = rows.div_ceil(100);
    (site.primary).script(&format!("{};\n", insert(100)).repeat(transactions));
    let end = site.primary.flush();
    for stream in site.read_both(transactions) {
        stream.finish(end);
    }
    site.twins.position = end;

    site.waltee.kill();
    old.sql("COMMIT");
    let (native, expected) = timed(|| Digest::of(&mut site.twins.read_native().stream, 1));
    let (waltee, digest) = timed(|| {
        site.waltee.start_again();
        Digest::of(&mut site.twins.read_waltee().stream, 1)
    });
    assert_eq!(digest, expected);
    let what = format!("{rows} rows since the oldest transaction began");
    print_times(&what, native, waltee);
}
