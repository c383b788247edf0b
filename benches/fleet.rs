//! Many sources, each a cluster of its own, merged into four PostgreSQL targets by one waltee.
//!
//! A transaction's delay runs from just before it is sent to its primary until just after a query
//! at the target has seen it. So it is overstated, by up to the time between two looks.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{fs, thread};

use crate::support::*;

const TARGETS: usize = 4;
const PER_SECOND: u32 = 10;
const LENGTH: Duration = Duration::from_secs(40);
/// How long the targets get, after the last transaction, before the rest counts as not applied.
const GRACE: Duration = Duration::from_secs(20);
const LOOK_EVERY: Duration = Duration::from_millis(50);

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
    let readers = warm_up(&mut fleet, &primaries, &central, &databases);

    let (process, done) = (fleet.process().id(), AtomicBool::new(false));
    let (cpu_before, start) = (cpu_seconds(process), Instant::now());
    let (sent, seen, cpu) = thread::scope(|scope| {
        let done = &done;
        let watchers: Vec<_> = (readers.into_iter())
            .map(|it| scope.spawn(move || watch(it, count, done)))
            .collect();
        let writers: Vec<_> = (primaries.iter().enumerate())
            .map(|(n, primary)| {
                let (client, offset) = (
                    primary.connect(),
                    Duration::from_secs(1) / PER_SECOND * n as u32 / count as u32,
                );
                scope.spawn(move || write(client, start + offset))
            })
            .collect();
        let sent: Vec<_> = writers.into_iter().map(|it| it.join()).collect();
        let cpu = (cpu_seconds(process) - cpu_before) / start.elapsed().as_secs_f64();
        let total: usize = sent.iter().flatten().map(Vec::len).sum();
        wait_for_all(&central, &databases, total, done);
        let seen: Vec<_> = watchers.into_iter().map(|it| it.join().unwrap()).collect();
        (
            sent.into_iter().map(Result::unwrap).collect::<Vec<_>>(),
            seen,
            cpu,
        )
    });

    let mut delays = Vec::new();
    for (sent, seen) in seen.iter().flat_map(|target| sent.iter().zip(target)) {
        let delay = |(n, sent): (usize, &Instant)| {
            seen.get(n)
                .map_or(f64::INFINITY, |it| (*it - *sent).as_secs_f64())
        };
        delays.extend(sent.iter().enumerate().map(delay));
    }
    delays.sort_by(f64::total_cmp);
    let share = delays.partition_point(|&delay| delay <= 1.0) as f64 / delays.len() as f64;
    let rate = (delays.len() / TARGETS / count) as f64 / LENGTH.as_secs_f64();
    let quantile = |share: f64| delays[((delays.len() - 1) as f64 * share) as usize] * 1000.0;
    println!("\n{count} sources into {TARGETS} PostgreSQL targets, for {LENGTH:?}");
    println!("transactions a second, each source   {rate:.1} of {PER_SECOND}");
    println!("applied within a second              {:.2}%", share * 100.0);
    println!(
        "delay: median, 99%, most             {:.0}, {:.0}, {:.0} ms",
        quantile(0.5),
        quantile(0.99),
        quantile(1.0)
    );
    println!(
        "waltee: peak resident memory         {} MiB",
        status(process, "VmHWM:") / 1024
    );
    println!(
        "waltee: threads                      {}",
        status(process, "Threads:")
    );
    println!("waltee: cores busy                   {cpu:.2}");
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
fn write(mut client: Client, start: Instant) -> Vec<Instant> {
    let mut sent = Vec::new();
    for n in 1..=LENGTH.as_secs() as u32 * PER_SECOND {
        let due = start + Duration::from_secs(1) / PER_SECOND * (n - 1);
        thread::sleep(due.saturating_duration_since(Instant::now()));
        if start.elapsed() > LENGTH {
            break;
        }
        sent.push(Instant::now());
        client.sql(&format!("INSERT INTO filings VALUES ({n}, repeat(md5('{n}'), 6)); UPDATE docket SET filings = {n}"));
    }
    sent
}

/// Gives, for each source, the time at which each transaction was first seen.
fn watch(mut client: Client, sources: usize, done: &AtomicBool) -> Vec<Vec<Instant>> {
    let mut seen = vec![Vec::new(); sources];
    let query = "SELECT string_agg(filings::text, ' ' ORDER BY substr(county, 8)::int) FROM docket";
    loop {
        let last = done.load(Ordering::SeqCst);
        let (counts, now) = (client.value(query), Instant::now());
        for (times, count) in seen.iter_mut().zip(counts.split(' ')) {
            times.resize(count.parse().unwrap(), now);
        }
        if last {
            return seen;
        }
        thread::sleep(LOOK_EVERY);
    }
}

fn wait_for_all(central: &Cluster, databases: &[String], total: usize, done: &AtomicBool) {
    let deadline = Instant::now() + GRACE;
    for name in databases {
        let has_all = || {
            let rows = (central.login().database(name).try_connect())
                .and_then(|mut it| it.try_sql("SELECT count(*) FROM filings WHERE id > 0"));
            rows.is_ok_and(|rows| rows.text() == total.to_string())
        };
        while !has_all() && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(500));
        }
    }
    done.store(true, Ordering::SeqCst);
}

fn status(process: u32, field: &str) -> u64 {
    let status = fs::read_to_string(format!("/proc/{process}/status")).unwrap();
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix(field))
        .unwrap();
    line.split_whitespace().next().unwrap().parse().unwrap()
}

/// Linux counts it in hundredths of a second.
fn cpu_seconds(process: u32) -> f64 {
    let stat = fs::read_to_string(format!("/proc/{process}/stat")).unwrap();
    let fields = stat.rsplit_once(')').unwrap().1.split_whitespace();
    fields
        .skip(11)
        .take(2)
        .map(|it| it.parse::<f64>().unwrap())
        .sum::<f64>()
        / 100.0
}
