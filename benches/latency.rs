//! How long a commit takes to reach a consumer and a standby, at 1000 transactions a second.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytes::Buf;

use crate::ROUNDS;
use crate::support::*;
use crate::{pgoutput, print_heading, quiet_primary};

const RATE: usize = 1000;
const SECONDS: usize = 5;
/// PostgreSQL counts time from 2000.
const EPOCH: Duration = Duration::from_secs(946_684_800);

pub fn measure() {
    let primary = quiet_primary().start();
    prepare(&primary);
    let mut standby = primary.backup(&primary, &["--write-recovery-conf"]);
    let mut waltee = Waltee::builder(&primary).stopped();
    print_heading(
        "99th percentile at 1000 transactions a second",
        "waltee-native",
    );

    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        let native = to_consumer(&primary, &primary);
        waltee.start_again();
        rounds.push([native, to_consumer(&primary, &waltee)]);
        waltee.stop();
    }
    print_differences("Commit to consumer", rounds);

    // A standby that a real deployment would trust syncs its WAL.
    standby.start_again();
    standby.set("fsync", "on");
    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        standby.set("primary_conninfo", &primary.conninfo());
        let native = to_standby(&primary, &standby, primary.port());
        waltee.start_again();
        standby.set("primary_conninfo", &waltee.conninfo());
        rounds.push([native, to_standby(&primary, &standby, waltee.port())]);
        waltee.stop();
    }
    print_differences("Age of the standby's last replayed commit", rounds);
}

pub fn prepare(primary: &Cluster) {
    primary.sql("CREATE TABLE docket (entry text); CREATE PUBLICATION everything FOR ALL TABLES");
    primary.write_file(
        "entry.sql",
        "INSERT INTO docket VALUES (repeat('entry ', 16))",
    );
}

fn to_consumer(primary: &Cluster, server: &impl Endpoint) -> Duration {
    let delays = delays(primary, server, RATE, scaled(RATE * SECONDS));
    delays[delays.len() * 99 / 100]
}

/// From the time in each commit record to the arrival of its message, shortest first.
pub fn delays(
    primary: &Cluster,
    server: &impl Endpoint,
    rate: usize,
    transactions: usize,
) -> Vec<Duration> {
    let mut client = server.logical();
    client.sql("CREATE_REPLICATION_SLOT latency TEMPORARY LOGICAL pgoutput NOEXPORT_SNAPSHOT");
    let mut stream = client.stream(&pgoutput().command("latency", Lsn(0)));
    let mut delays = Vec::new();
    under_load(primary, rate, transactions, || {
        while delays.len() < transactions {
            if let [b'C', _flags, commit @ ..] = &stream.data().1[..] {
                let committed =
                    UNIX_EPOCH + EPOCH + Duration::from_micros((&commit[16..]).get_u64());
                delays.push(
                    SystemTime::now()
                        .duration_since(committed)
                        .unwrap_or_default(),
                );
            }
        }
    });
    drop(stream);
    primary.wait_for_value(
        "SELECT count(*) FROM pg_replication_slots WHERE temporary",
        "0",
    );
    delays.sort();
    delays
}

/// Sampled inside the standby. On both sides it includes the wait for the next commit.
fn to_standby(primary: &Cluster, standby: &Cluster, port: u16) -> Duration {
    standby.wait_for_value(
        "SELECT sender_port FROM pg_stat_wal_receiver",
        &port.to_string(),
    );
    standby.catch_up_with(primary);
    let (transactions, mut seconds) = (scaled(RATE * SECONDS), String::new());
    under_load(primary, RATE, transactions + RATE, || {
        let flowing = "SELECT now() - pg_last_xact_replay_timestamp() < '20 ms' AND pg_sleep(0.2) IS NOT NULL";
        standby.wait_for_value(flowing, "t");
        seconds = standby.value(&format!(
            "SELECT extract(epoch FROM percentile_disc(0.99) WITHIN GROUP (ORDER BY age))
             FROM (SELECT pg_sleep(0.002), clock_timestamp() - pg_last_xact_replay_timestamp() AS age
                   FROM generate_series(1, {})) AS samples",
            transactions / 4
        ));
    });
    Duration::from_secs_f64(seconds.parse().unwrap())
}

fn under_load(primary: &Cluster, rate: usize, transactions: usize, meanwhile: impl FnOnce()) {
    let mut pgbench = primary.program("pgbench");
    pgbench.args([
        "--no-vacuum",
        &format!("--rate={rate}"),
        &format!("-t{transactions}"),
    ]);
    let mut pgbench = Process::spawn(pgbench.arg("--file").arg(primary.data().join("entry.sql")));
    meanwhile();
    pgbench.success();
}

fn print_differences(what: &str, rounds: Vec<[Duration; 2]>) {
    let mut rounds: Vec<_> = rounds
        .iter()
        .map(|round| round.map(|it| it.as_secs_f64() * 1e3))
        .collect();
    rounds.sort_by(|a, b| (a[1] - a[0]).total_cmp(&(b[1] - b[0])));
    let [native, waltee] = rounds[rounds.len() / 2];
    println!(
        "{what:<52} {native:>7.2} ms {waltee:>7.2} ms {:>+11.2} ms",
        waltee - native
    );
}
