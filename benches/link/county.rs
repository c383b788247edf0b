//! A county that has run for many checkpoints, through an edge with a cache.

use super::sites::{Sites, pgbench};
use super::speed;
use crate::peak_mebibytes;
use crate::support::*;

/// Between checkpoints: ten a second, under the default `checkpoint_timeout`.
const TRANSACTIONS: usize = 3000;

pub struct County {
    name: &'static str,
    schema: &'static str,
    digest: &'static str,
}

pub const COURT: County = County {
    name: "court",
    schema: include_str!("court.sql"),
    digest: "SELECT (SELECT sum(fee) FROM cases) || ' ' || (SELECT max(id) FROM events)",
};

pub const PERMITS: County = County {
    name: "permits",
    schema: include_str!("permits.sql"),
    digest: "SELECT (SELECT sum(assessed) FROM parcels) || ' ' || (SELECT sum(serial) FROM permits)",
};

pub fn measure(county: &County) {
    let cache = scratch();
    let load =
        |cluster: &Cluster| _ = cluster.script(&format!("{}\nVACUUM ANALYZE", county.schema));
    let mut sites = Sites::start(load, &["--cache-dir", cache.path().to_str().unwrap()]);
    let mut direct = Waltee::builder(&sites.primary)
        .set("slot", "direct")
        .start();
    direct.wait_for_log("decoding from");
    let script = format!(
        "--file={}/benches/link/{}.pgbench",
        env!("CARGO_MANIFEST_DIR"),
        county.name
    );
    let round = |primary: &Cluster, rate: usize| {
        let done = pgbench(primary, TRANSACTIONS, &[&script, &format!("--rate={rate}")]);
        primary.sql("CHECKPOINT");
        done
    };

    println!(
        "\n{:<36} {:>6} {:>9} {:>10} {:>7} {:>11}",
        format!("{}, bytes a transaction", county.name),
        "a second",
        "standby",
        "subscriber",
        "edge",
        "native/edge"
    );
    sites.primary.sql("CHECKPOINT");
    let mut ends = vec![sites.primary.flush()];
    let mut row = |sites: &Sites, name: &str, rounds: usize, rate: usize| {
        let mut done = 0;
        let bytes = sites.count(county.digest, || {
            for _ in 0..rounds {
                done += round(&sites.primary, rate);
                ends.push(sites.primary.flush());
            }
        });
        let [standby, subscriber, edge] = bytes.map(|it| it as f64 / done as f64);
        let ratio = (standby + subscriber) / edge;
        println!(
            "{name:<36} {rate:>8} {standby:>9.0} {subscriber:>10.0} {edge:>7.0} {ratio:>11.1}"
        );
    };
    row(&sites, "Round 1, with a cold cache", 1, 300);
    row(&sites, "Round 2", 1, 300);
    // Their peaks are then those of the stream, and not of the seed or the base backup.
    sites.waltee.restart();
    direct.restart();
    row(&sites, "Round 3, after waltee has restarted", 1, 300);
    row(&sites, "Rounds 4 to 18", 15, 300);
    row(&sites, "Rounds 19 to 24", 6, 300);
    if county.name == COURT.name {
        row(&sites, "Round 25", 1, 10);
    }
    sites.primary.set("wal_compression", "zstd");
    row(&sites, "A round with wal_compression=zstd", 1, 300);

    let peak = |process: &Process| peak_mebibytes(&process.id().to_string());
    let (centre, direct) = (peak(sites.waltee.process()), peak(direct.process()));
    println!(
        "Peak memory: the edge {:.1} MiB; the centre {centre:.1} MiB, and {direct:.1} MiB with no edge",
        peak(&sites.edge.process)
    );
    speed::measure(&sites.primary, &ends[..=24]);
}
