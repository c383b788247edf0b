//! The bytes that cross the WAN: a native standby and subscriber, against waltee with an edge.

mod county;
mod sites;
mod speed;

use std::fs;

use sites::{Bytes, Sites, pgbench};

use crate::support::*;
use crate::{latency, quiet_primary, timed};

/// Identifiers, numbers and hashes, which compress to about half at best.
const FILINGS: &str = "INSERT INTO filing SELECT gen_random_uuid(), clock_timestamp(), random(), \
    md5(random()::text) || md5(random()::text) || md5(random()::text) FROM generate_series(1, 10)";
/// Like a scanned document, which is compressed already.
const SCANS: &str = "INSERT INTO scan SELECT string_agg(sha512(random()::text::bytea), '') \
    FROM generate_series(1, 256)";

const TABLES: &str = "
    CREATE TABLE filing (id uuid PRIMARY KEY, filed timestamptz, fee float8, digest text);
    CREATE TABLE scan (image bytea)";
const DIGEST: &str = "SELECT concat_ws(' ',
    (SELECT sum(aid::int8 * abalance) FROM pgbench_accounts), (SELECT count(*) FROM pgbench_history),
    (SELECT sum(hashtext(digest)) FROM filing), (SELECT sum(hashtext(md5(image))) FROM scan))";

/// Runs the parts that are named, or all.
pub fn measure(names: &[String]) {
    let parts: [(&str, fn()); 4] = [
        ("court", || county::measure(&county::COURT)),
        ("permits", || county::measure(&county::PERMITS)),
        ("others", measure_others),
        ("delay", measure_delay),
    ];
    for name in names {
        let is_known = parts.iter().any(|part| part.0 == name);
        assert!(is_known, "there is no part {name}: docs/edge.md lists them");
    }
    for (name, part) in parts {
        if names.is_empty() || names.iter().any(|it| it == name) {
            part();
        }
    }
}

/// From a commit to its consumer, with and without an edge.
fn measure_delay() {
    let primary = quiet_primary().start();
    latency::prepare(&primary);
    let edge = Edge::start(&primary);
    println!("\nMedian delay from commit to consumer");
    for (name, waltee) in [
        ("no edge", Waltee::builder(&primary)),
        ("an edge", edge.waltee(&edge)),
    ] {
        let mut waltee = waltee.start();
        for rate in [10, 300] {
            let delays = latency::delays(&primary, &waltee, rate, scaled(rate * 15));
            println!(
                "{rate:>4} a second, with {name}: {:.2?}",
                delays[delays.len() / 2]
            );
        }
        waltee.stop();
    }
}

/// Workloads that a cache does little for, through an edge that has none.
fn measure_others() {
    let load = |cluster: &Cluster| {
        let scale = format!("--scale={}", scaled(1));
        run(cluster.program("pgbench").args(["--initialize", &scale]));
        cluster.sql(TABLES);
    };
    let sites = Sites::start(load, &[]);
    let primary = &sites.primary;
    println!("\nPostgreSQL {}", primary.value("SHOW server_version"));
    println!(
        "{:<24} {:>15} {:>12} {:>6} {:>10} {:>13} {:>8} {:>11}",
        "",
        "wal_compression",
        "transactions",
        "tps",
        "standby MB",
        "subscriber MB",
        "edge MB",
        "native/edge"
    );
    print_row("Base backup", ["", "", ""].map(Into::into), sites.backups);
    let scripts = scratch();
    let script = |name: &str, sql: &str| {
        let path = scripts.path().join(name);
        fs::write(&path, sql).unwrap();
        format!("--file={}", path.display())
    };
    // Only the first change to a page after a checkpoint logs its image. So the second and third
    // workloads, on pages that the first has touched, are WAL with next to no images.
    let workloads = [
        ("pgbench", 15_000, "--builtin=tpcb-like".into()),
        ("pgbench, warm", 3000, "--builtin=tpcb-like".into()),
        ("pgbench, warm, 50/s", 300, "--rate=50".into()),
        ("UUIDs and hashes", 1500, script("filings", FILINGS)),
        ("Random 16 kB values", 200, script("scans", SCANS)),
    ];
    for (name, transactions, option) in workloads {
        for compression in ["off", "zstd"] {
            primary.set("wal_compression", compression);
            if !name.contains("warm") {
                primary.sql("CHECKPOINT");
            }
            let (mut time, mut done) = Default::default();
            let bytes = sites.count(DIGEST, || {
                (time, done) =
                    timed(|| pgbench(primary, transactions, &["--protocol=prepared", &option]));
            });
            let rate = format!("{:.0}", done as f64 / time.as_secs_f64());
            print_row(name, [compression.into(), done.to_string(), rate], bytes);
        }
    }
}

fn print_row(name: &str, [compression, transactions, rate]: [String; 3], bytes: Bytes) {
    let [standby, subscriber, edge] = bytes.map(|bytes| bytes as f64 / 1e6);
    let ratio = (standby + subscriber) / edge;
    println!(
        "{name:<24} {compression:>15} {transactions:>12} {rate:>6} {standby:>10.3} {subscriber:>13.3} {edge:>8.3} {ratio:>11.1}"
    );
}
