//! A source that outlives its servers: upgrades, a spare, failover, and the chores of a fleet.

mod chores;
mod failback;
mod runbook;
mod spare;
mod takeovers;
mod upgrade;

use crate::support::*;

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

/// Starts `spare`, and waits until it could take over from `first`.
#[track_caller]
fn start_spare(spare: &mut Waltee, first: &Waltee) {
    spare.set("spare_of", first.conninfo());
    spare.spawn();
    spare.wait_for_log("as its spare");
}

#[track_caller]
fn take_over(spare: &mut Waltee) {
    spare.unset("spare_of");
    run(&mut configured(spare, &["reload"]));
}

/// Kills waltee, and deletes all that it has.
fn destroy(waltee: &mut Waltee) {
    waltee.kill();
    std::fs::remove_dir_all(waltee.data_dir()).unwrap();
}

fn either(a: &impl Endpoint, b: &impl Endpoint) -> String {
    format!("host=127.0.0.1,127.0.0.1 port={},{}", a.port(), b.port())
}

/// A new text of 32 `n` bytes that does not compress.
fn long(n: u32) -> String {
    format!("(SELECT string_agg(md5(random()::text), '') FROM generate_series(1, {n}))")
}

/// Doubles an entry's id, and returns what a stream with whole old and new rows has of that.
fn renumber(primary: &Cluster, id: u32) -> String {
    let entry = primary.value(&format!(
        "UPDATE docket SET id = 2 * id WHERE id = {id} RETURNING entry"
    ));
    let row = |id| format!("id[integer]:{id} entry[text]:'{entry}'");
    let (old, new) = (row(id), row(2 * id));
    format!("table public.docket: UPDATE: old-key: {old} new-tuple: {new}")
}

/// Returns the updates of `docket` that a slot has yet to confirm.
fn read_updates(waltee: &Waltee, slot: &str, primary: &Cluster) -> Vec<String> {
    let mut stream = Format::test_decoding().read(waltee, slot, Lsn(0));
    let units = stream.until(primary.flush());
    let lines = units.iter().flat_map(|it| &it.messages).map(Message::text);
    (lines.filter(|it| it.starts_with("table public.docket: UPDATE"))).collect()
}

/// Leaves an update in the change log whose long value is in a retired file of the TOAST store,
/// and an entry with the id 200 and another long value. Returns that update.
fn outdate_a_value(primary: &Cluster, waltee: &mut Waltee) -> String {
    primary.sql(&format!("INSERT INTO docket VALUES (100, {})", long(4000)));
    let update = renumber(primary, 100);
    let first_files = wait_for("the TOAST store", || {
        waltee.wait_until_decoded(primary);
        Some(files_under(&waltee.source_dir().join("toast"))).filter(|it| !it.is_empty())
    });
    primary.sql("DELETE FROM docket WHERE id = 200");
    primary.sql(&format!("INSERT INTO docket VALUES (200, {})", long(400)));
    for _checkpoint in 0..2 {
        waltee.wait_until_decoded(primary);
        waltee.restart();
    }
    let files = files_under(&waltee.source_dir().join("toast"));
    assert!(files.len() > first_files.len(), "{files:?}");
    update
}
