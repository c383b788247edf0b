//! Many sources, each a cluster of its own, merged into four PostgreSQL targets by one waltee.
//!
//! A transaction's delay runs from just before it is sent to its primary until just after a query
//! at the target has seen it. So it is overstated, by up to the time between two looks.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::time::{Duration, Instant};
use std::{fs, thread};

use crate::support::*;
use crate::{ROUNDS, medians, peak_mebibytes, process_status};

const TARGETS: usize = 4;
const PER_SECOND: u32 = 10;
/// Each source commits so many transactions in a round.
const PER_ROUND: u32 = 12 * PER_SECOND;
const LOOK_EVERY: Duration = Duration::from_millis(50);
/// The floor has so many transactions at a time at each target.
const PLAIN_WRITERS: usize = 2;

const SCHEMA: &str = "CREATE TABLE filings (id int PRIMARY KEY, entry text); \
    CREATE TABLE docket (id int PRIMARY KEY, filings int)";

pub fn measure() {
    let count = scaled(72);
    let small = || {
        Cluster::builder()
            .setting("shared_buffers", "2MB")
            .setting("autovacuum", "off")
    };
    let central = (Cluster::builder()
        .major(NEWEST)
        .setting("max_connections", &(count * TARGETS * 3 + 30).to_string()))
    .setting(
        "max_active_replication_origins",
        &(count * TARGETS).to_string(),
    )
    .setting("shared_buffers", "256MB")
    .start();
    let primaries: Vec<_> = (0..count).map(|_| small().start()).collect();
    let mut fleet = Fleet::new();
    for (n, primary) in primaries.iter().enumerate() {
        primary.sql(SCHEMA);
        fleet.add_source(&format!("county_{n}"), primary);
    }
    let databases: Vec<_> = (0..TARGETS).map(|n| format!("central_{n}")).collect();
    for name in &databases {
        central.sql(&format!("CREATE DATABASE {name}"));
        fleet.add_target(name, &format!("{} dbname={name}", central.conninfo()));
    }
    let mut site = Site {
        readers: warm_up(&mut fleet, &primaries, &central, &databases),
        writers: primaries.iter().map(Cluster::connect).collect(),
        committed: primaries.iter().map(|_| AtomicU32::new(0)).collect(),
    };

    let pid = fleet.process().id().to_string();
    let (cpu_before, start) = (cpu_seconds(&pid), Instant::now());
    let through_waltee = [(); ROUNDS].map(|()| site.round(&mut []));
    let cores = (cpu_seconds(&pid) - cpu_before) / start.elapsed().as_secs_f64();
    let (peak, threads) = (peak_mebibytes(&pid), process_status(&pid, "Threads:"));
    site.assert_agreement();
    drop(fleet);
    let mut plain = Vec::new();
    for (name, first) in (databases.iter()).flat_map(|it| (0..PLAIN_WRITERS).map(move |n| (it, n)))
    {
        let open = |source| PlainSession::open(&central, name, source);
        plain.push((first..count).step_by(PLAIN_WRITERS).map(open).collect());
    }
    let plainly = [(); ROUNDS].map(|()| site.round(&mut plain));
    site.assert_agreement();

    println!("\n{count} sources into {TARGETS} PostgreSQL targets");
    println!("{:<28} a second   in 1 s  median ms   99% ms  most ms", "");
    for (what, rounds) in [
        ("Through waltee", through_waltee),
        ("Floor: written directly", plainly),
    ] {
        let [rate, share, median, high, most] = medians(&rounds);
        println!("{what:<28} {rate:>8.1} {share:>7.2}% {median:>10.0} {high:>8.0} {most:>8.0}");
    }
    println!("waltee: {peak:.0} MiB at the peak, {threads} threads, {cores:.2} cores busy");
}

struct Site {
    /// A client of each primary, and how many transactions it has committed.
    writers: Vec<Client>,
    committed: Vec<AtomicU32>,
    /// A client of each target.
    readers: Vec<Client>,
}

impl Site {
    /// Returns each source's transactions a second, the percentage that was applied within a second,
    /// and the median, 99th percentile and longest delay. `plain` are sessions that stand in for waltee.
    fn round(&mut self, plain: &mut [Vec<PlainSession>]) -> [f64; 5] {
        let (committed, count) = (&self.committed, self.writers.len());
        let (before, start, done) = (
            committed[0].load(SeqCst),
            Instant::now(),
            AtomicBool::new(false),
        );
        let (sent, seen) = thread::scope(|scope| {
            for sessions in plain {
                let done = &done;
                scope.spawn(move || apply_plainly(sessions, committed, before, done));
            }
            let watchers =
                (self.readers.iter_mut()).map(|it| scope.spawn(move || watch(it, count, before)));
            let watchers = Vec::from_iter(watchers);
            let writers = self.writers.iter_mut().enumerate().map(|(n, client)| {
                let offset = Duration::from_secs(1) / PER_SECOND * n as u32 / count as u32;
                scope.spawn(move || write(client, start + offset, &committed[n]))
            });
            let sent = Vec::from_iter(Vec::from_iter(writers).into_iter().map(|it| it.join()));
            let seen = Vec::from_iter(watchers.into_iter().map(|it| it.join()));
            done.store(true, SeqCst);
            (sent, seen)
        });
        let sent: Vec<_> = sent.into_iter().map(Result::unwrap).collect();
        let mut delays = Vec::new();
        for seen in seen.into_iter().map(Result::unwrap) {
            let pairs = sent.iter().flatten().zip(seen.iter().flatten());
            delays.extend(pairs.map(|(sent, seen)| (*seen - *sent).as_secs_f64() * 1000.0));
        }
        delays.sort_by(f64::total_cmp);
        let length = *sent.iter().flatten().max().unwrap() - start;
        let prompt = delays.partition_point(|&delay| delay <= 1000.0) as f64 / delays.len() as f64;
        let [median, high, most] =
            [0.5, 0.99, 1.0].map(|it| delays[((delays.len() - 1) as f64 * it) as usize]);
        [
            f64::from(PER_ROUND) / length.as_secs_f64(),
            prompt * 100.0,
            median,
            high,
            most,
        ]
    }

    fn assert_agreement(&mut self) {
        let digest = "SELECT count(*), sum(hashtext(id || entry)) FROM filings";
        for (n, primary) in self.writers.iter_mut().enumerate() {
            let (expected, own) = (
                primary.sql(digest).text(),
                format!("{digest} WHERE county = 'county_{n}'"),
            );
            (self.readers.iter_mut()).for_each(|it| assert_eq!(it.sql(&own).text(), expected));
        }
    }
}

/// Starts waltee, and gives a client of each target once a row of every source has reached it.
fn warm_up(
    fleet: &mut Fleet,
    primaries: &[Cluster],
    central: &Cluster,
    databases: &[String],
) -> Vec<Client> {
    fleet.start();
    fleet.wait_for("every target to stream", |status| {
        let sources = status["sources"].as_array().unwrap().iter();
        let consumers = sources.flat_map(|it| it["consumers"].as_array().unwrap());
        consumers.filter(|it| it["state"] == "streaming").count() == primaries.len() * TARGETS
    });
    for primary in primaries {
        primary.sql("INSERT INTO filings VALUES (0, ''); INSERT INTO docket VALUES (1, 0)");
    }
    let reader = |name: &String| {
        let (mut client, all) = (
            central.login().database(name).connect(),
            primaries.len().to_string(),
        );
        wait_until("the first rows", || {
            client
                .try_sql("SELECT count(*) FROM docket")
                .is_ok_and(|it| it.text() == all)
        });
        client
    };
    databases.iter().map(reader).collect()
}

/// Gives the time at which each transaction was sent.
fn write(client: &mut Client, start: Instant, committed: &AtomicU32) -> Vec<Instant> {
    let send = |number| {
        let due = start + Duration::from_secs(1) / PER_SECOND * number;
        thread::sleep(due.saturating_duration_since(Instant::now()));
        let (sent, n) = (Instant::now(), committed.load(SeqCst) + 1);
        client.sql(&format!("INSERT INTO filings VALUES ({n}, repeat(md5('{n}'), 6)); UPDATE docket SET filings = {n}"));
        committed.store(n, SeqCst);
        sent
    };
    (0..PER_ROUND).map(send).collect()
}

/// Gives, for each source, the time at which each transaction after the first `before` was first seen.
fn watch(client: &mut Client, sources: usize, before: u32) -> Vec<Vec<Instant>> {
    let (mut seen, start) = (vec![Vec::new(); sources], Instant::now());
    let query = "SELECT string_agg(filings::text, ' ' ORDER BY substr(county, 8)::int) FROM docket";
    while seen.iter().any(|it| it.len() < PER_ROUND as usize) {
        assert!(start.elapsed() < TIMEOUT, "a target does not catch up");
        thread::sleep(LOOK_EVERY);
        let (counts, now) = (client.value(query), Instant::now());
        for (times, count) in seen.iter_mut().zip(counts.split(' ')) {
            times.resize((count.parse::<u32>().unwrap() - before) as usize, now);
        }
    }
    seen
}

/// One source's session at a target. It keeps a position there, in the transaction that has the rows.
struct PlainSession {
    client: Client,
    source: usize,
}

impl PlainSession {
    fn open(central: &Cluster, database: &str, source: usize) -> Self {
        let mut client = central.login().database(database).connect();
        client.sql(&format!(
            "SET plan_cache_mode = force_generic_plan;
             CREATE TABLE IF NOT EXISTS positions (source int PRIMARY KEY, reached int);
             INSERT INTO positions VALUES ({source}, 0);
             PREPARE apply (int, int) AS WITH
                 i AS (INSERT INTO filings (county, id, entry)
                     SELECT 'county_{source}', n, repeat(md5(n::text), 6) FROM generate_series($1 + 1, $2) n),
                 u AS (UPDATE docket SET filings = $2 WHERE county = 'county_{source}' AND id = 1)
             UPDATE positions SET reached = $2 WHERE source = {source}"
        ));
        Self { client, source }
    }
}

/// Gives a target what each session's source has committed, in turn. One statement writes it all, and
/// the commit follows its answer. Nothing is sent from a primary, stored or decoded.
fn apply_plainly(
    sessions: &mut [PlainSession],
    committed: &[AtomicU32],
    before: u32,
    done: &AtomicBool,
) {
    let mut applied = vec![before; sessions.len()];
    while !done.load(SeqCst) {
        for (PlainSession { client, source }, from) in sessions.iter_mut().zip(&mut applied) {
            let to = committed[*source].load(SeqCst);
            if *from < to {
                client.sql(&format!("BEGIN; EXECUTE apply ({from}, {to})"));
                client.sql("COMMIT");
                *from = to;
            }
        }
        thread::sleep(Duration::from_millis(1));
    }
}

/// Linux counts it in hundredths of a second.
fn cpu_seconds(process: &str) -> f64 {
    let stat = fs::read_to_string(format!("/proc/{process}/stat")).unwrap();
    let fields = stat.rsplit_once(')').unwrap().1.split_whitespace();
    fields
        .skip(11)
        .take(2)
        .map(|it| it.parse::<f64>().unwrap())
        .sum::<f64>()
        / 100.0
}
