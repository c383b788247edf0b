//! A source that outlives its servers: upgrades, a spare, failover, and the chores of a fleet.

mod chores;
mod court;
mod upgrade;

use crate::support::*;
use court::{Court, DOCKET, Filing, entries};

/// Returns the ids that a slot's stream inserts into `docket`, up to what `primary` has now.
#[track_caller]
fn read_ids(waltee: &impl Endpoint, slot: &str, primary: &Cluster) -> Vec<u64> {
    let end = primary.flush();
    let mut stream = Format::test_decoding().read(waltee, slot, Lsn(0));
    let units = stream.until(end);
    stream.finish(end);
    assert!(units.is_sorted_by(|a, b| a.end < b.end));
    ids_in(&units)
}

fn ids_in(units: &[Unit]) -> Vec<u64> {
    let lines = units.iter().flat_map(|it| &it.messages).map(Message::text);
    let id = |line: String| {
        let values = line.strip_prefix("table public.docket: INSERT: id[integer]:")?;
        values.split(' ').next()?.parse().ok()
    };
    lines.filter_map(id).collect()
}

/// A subcommand that reads the config file, as it is for waltee's present settings.
fn configured(waltee: &Waltee, words: &[&str]) -> std::process::Command {
    waltee.command();
    let mut command = waltee_command();
    command
        .args(words)
        .arg("--config")
        .arg(waltee.config_file());
    command
}
