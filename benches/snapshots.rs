//! What a slot's snapshot costs under load: the client's wait, and the relay's pause.

use crate::support::*;
use crate::{print_heading, quiet_primary, timed};

pub fn measure() {
    let mut centre = Centre::of(quiet_primary());
    (centre.waltee).env("RUST_LOG", "info,waltee::store::spool::snapshot=debug");
    centre.waltee.restart();
    centre.primary.pgbench_tables(true);
    let _load = centre.primary.pgbench_load(200);
    let clients = [centre.primary.logical(), centre.waltee.logical()];
    let [native, waltee] = clients.map(|mut client| {
        let waits = (0..scaled(200)).map(|_| {
            client.sql("BEGIN READ ONLY ISOLATION LEVEL REPEATABLE READ");
            let create = "CREATE_REPLICATION_SLOT copy LOGICAL pgoutput USE_SNAPSHOT";
            let (wait, _) = timed(|| client.sql(create));
            client.sql("COMMIT");
            client.sql("DROP_REPLICATION_SLOT copy");
            wait.as_secs_f64() * 1000.0
        });
        median_and_most(waits)[0]
    });
    let log = centre.waltee.log();
    let pauses = log.lines().filter_map(|line| {
        let (_, rest) = line.split_once("paused the relay for ")?;
        Some(rest.split_once(" ms")?.0.parse().unwrap())
    });
    let [median, longest] = median_and_most(pauses);

    print_heading("A snapshot under pgbench load", "native/waltee");
    let (what, ratio) = ("Creating a slot with one, median", native / waltee);
    println!("{what:<52} {native:>7.1} ms {waltee:>7.1} ms {ratio:>14.2}");
    println!("{:<63} {median:>7.1} ms", "The relay's pause, median");
    println!("{:<63} {longest:>7.1} ms", "The relay's pause, longest");
}

fn median_and_most(values: impl Iterator<Item = f64>) -> [f64; 2] {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    [values[values.len() / 2], values[values.len() - 1]]
}
