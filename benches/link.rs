//! The bytes that cross the WAN: a native standby and subscriber, against waltee with an edge.
//!
//! All of them follow one primary at the same time, each through a proxy that counts.

use std::fs;

use crate::support::*;
use crate::{quiet_primary, timed};

const CLIENTS: usize = 4;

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

pub fn measure() {
    let [primary, subscriber] = [(); 2].map(|()| {
        let cluster = quiet_primary().setting("wal_keep_size", "1GB").start();
        let scale = format!("--scale={}", scaled(10));
        run(cluster.program("pgbench").args(["--initialize", &scale]));
        cluster.sql(TABLES);
        cluster
    });
    primary.sql("CREATE PUBLICATION everything FOR ALL TABLES; CHECKPOINT");
    let edge = Edge::start(&primary);
    let links = [Wan::to(&primary), Wan::to(&primary), Wan::to(&edge)];
    let waltee = edge.waltee(&links[2]).start();
    waltee.logical().create_slot("seeded", "pgoutput");

    let backup = |link: &Wan, upstream: &dyn Fn() -> Cluster| {
        let before = link.bytes();
        (upstream(), link.bytes() - before)
    };
    let (native_standby, native) = backup(&links[0], &|| primary.standby(&links[0]));
    let (our_standby, ours) = backup(&links[2], &|| primary.standby(&waltee));
    subscriber.sql(&format!(
        "CREATE SUBSCRIPTION native CONNECTION '{}' PUBLICATION everything WITH (copy_data = false)",
        links[1].conninfo()
    ));
    let settle = || {
        let expected = primary.value(DIGEST);
        for standby in [&native_standby, &our_standby] {
            standby.catch_up_with(&primary);
        }
        for copy in [&native_standby, &our_standby, &subscriber] {
            copy.wait_for_value(DIGEST, &expected);
        }
        links.each_ref().map(Wan::bytes)
    };

    println!("PostgreSQL {}", primary.value("SHOW server_version"));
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
    print_row(
        "Base backup",
        ["", "", ""].map(Into::into),
        [native, 0, ours],
    );
    let scripts = scratch();
    let script = |name: &str, sql: &str| {
        let path = scripts.path().join(name);
        fs::write(&path, sql).unwrap();
        format!("--file={}", path.display())
    };
    // Only the first change to a page after a checkpoint logs its image. So the second and third
    // workloads, on pages that the first has touched, are WAL with next to no images.
    let workloads = [
        ("pgbench", 150_000, "--builtin=tpcb-like".into()),
        ("pgbench, warm", 30_000, "--builtin=tpcb-like".into()),
        ("pgbench, warm, 50/s", 3000, "--rate=50".into()),
        ("UUIDs and hashes", 15_000, script("filings", FILINGS)),
        ("Random 16 kB values", 2000, script("scans", SCANS)),
    ];
    for (name, transactions, option) in workloads {
        for compression in ["off", "zstd"] {
            primary.set("wal_compression", compression);
            if !name.contains("warm") {
                primary.sql("CHECKPOINT");
            }
            let before = settle();
            let each = scaled(transactions / CLIENTS);
            let mut pgbench = primary.program("pgbench");
            pgbench.args(["--no-vacuum", "--protocol=prepared", &option]);
            let (time, _) =
                timed(|| run(pgbench.args([format!("-c{CLIENTS}"), format!("-t{each}")])));
            let after = settle();
            let done = each * CLIENTS;
            let rate = format!("{:.0}", done as f64 / time.as_secs_f64());
            let bytes = [0, 1, 2].map(|link| after[link] - before[link]);
            print_row(name, [compression.into(), done.to_string(), rate], bytes);
        }
    }
}

fn print_row(name: &str, [compression, transactions, rate]: [String; 3], bytes: [u64; 3]) {
    let [standby, subscriber, edge] = bytes.map(|bytes| bytes as f64 / 1e6);
    let ratio = (standby + subscriber) / edge;
    println!(
        "{name:<24} {compression:>15} {transactions:>12} {rate:>6} {standby:>10.2} {subscriber:>13.2} {edge:>8.2} {ratio:>11.1}"
    );
}
