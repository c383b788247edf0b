//! A release's data directory, feed and targets are opened, and everything goes on from them.
//!
//! `state.tar.zst` holds what [`super::making`] lists, and in `expected.json` what the release
//! itself delivered when it went on from there.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::site::Site;
use super::{keep, making, releases};
use crate::support::*;

#[test]
fn released_state_is_opened_and_goes_on() {
    for release in releases() {
        let (state, expected) = unpack(&release);
        assert_covers("", &deliver(state.path()), &expected);
    }
}

#[test]
fn released_state_outlives_kills_while_it_is_first_opened() {
    let mut rng = rng();
    for release in releases() {
        let (state, expected) = unpack(&release);
        let (mut site, expected) = (Site::restore(state.path()), &expected["running"]);
        for round in 0..scaled(4) {
            let most = 1 << (round % 5);
            kill_after_writes(&mut site.waltee, rng.usize(most..most * 2));
            site.waltee.start_again();
            assert_covers("streams", &site.streams(), &expected["streams"]);
            site.waltee.kill();
            site.reset_data_dir();
        }
        site.add_targets();
        for writes in [1, 2, 4, 8] {
            kill_after_writes(&mut site.waltee, writes);
        }
        assert_covers("", &site.go_on(), expected);
    }
}

#[test]
fn new_state_is_opened_and_goes_on() {
    let state = scratch();
    making::make(state.path());
    let delivered = deliver(state.path()).to_string();
    fs::write(state.path().join("expected.json"), delivered).unwrap();
    keep("state.tar.zst", || pack(state.path()));
}

#[test]
fn only_new_members_are_let_through() {
    let old = json!({"rows": [{"id": 1, "key": {"a": 1}}], "note": null});
    let change = |edit: fn(&mut Value)| {
        let mut new = old.clone();
        edit(&mut new);
        first_difference("", &new, &old)
    };
    assert_eq!(change(|it| it["rows"][0]["more"] = json!(2)), None);
    let harmful: [fn(&mut Value); 5] = [
        |it| it["rows"][0]["id"] = json!("1"),
        |it| it["rows"][0]["key"]["b"] = json!(2),
        |it| it["rows"].as_array_mut().unwrap().clear(),
        |it| it["rows"].as_array_mut().unwrap().push(json!({})),
        |it| drop(it.as_object_mut().unwrap().remove("note")),
    ];
    assert!(harmful.into_iter().all(|edit| change(edit).is_some()));
}

fn deliver(state: &Path) -> Value {
    let mut site = Site::restore(state);
    let offline = site.offline();
    site.reset_data_dir();
    site.add_targets();
    json!({"offline": offline, "running": site.go_on()})
}

/// Starts waltee, and kills it once its files have been seen to change so many times, or have
/// stopped changing.
fn kill_after_writes(waltee: &mut Waltee, mut writes: usize) {
    const QUIET: Duration = Duration::from_secs(1);
    let dir = waltee.data_dir();
    let look = || {
        let stamp = |path| Some((fs::metadata(&path).ok()?.modified().ok()?, path));
        Vec::from_iter(files_under(&dir).into_iter().filter_map(stamp))
    };
    let (mut seen, mut changed) = (look(), Instant::now());
    waltee.spawn();
    while writes > 0 && changed.elapsed() < QUIET {
        let now = look();
        if now != seen {
            (seen, changed, writes) = (now, Instant::now(), writes - 1);
        }
    }
    waltee.kill();
}

#[track_caller]
fn assert_covers(path: &str, found: &Value, expected: &Value) {
    if let Some(difference) = first_difference(path, found, expected) {
        panic!("{difference}");
    }
}

/// Objects may have gained members, unless they are rows or keys. All else must be the same.
fn first_difference(path: &str, found: &Value, expected: &Value) -> Option<String> {
    let is_row = [".key", ".old", ".new"].iter().any(|it| path.ends_with(it));
    match (found, expected) {
        (Value::Object(found), Value::Object(expected)) if !is_row => {
            expected.iter().find_map(|(name, expected)| {
                let path = format!("{path}.{name}");
                match found.get(name) {
                    Some(found) => first_difference(&path, found, expected),
                    None => Some(format!("{path} is missing")),
                }
            })
        }
        (Value::Array(found), Value::Array(expected)) => {
            let mut pairs = found.iter().zip(expected).enumerate();
            let (ours, theirs) = (found.len(), expected.len());
            let count = || format!("{path} has {ours} items, and the release gave {theirs}");
            pairs
                .find_map(|(n, (one, other))| first_difference(&format!("{path}[{n}]"), one, other))
                .or_else(|| (ours != theirs).then(count))
        }
        _ if path.ends_with(".key") && is_corrected_key(found, expected) => None,
        _ => (found != expected).then(|| {
            let (found, expected) = (found.to_string(), expected.to_string());
            format!("{path} differs\n  release: {expected:.600}\n      now: {found:.600}")
        }),
    }
}

/// Release 1 gave the primary key of a table under `old_rows`, though its replica identity was an
/// index. In the fixture that index is on `code`, which is the `id` after a "P".
fn is_corrected_key(found: &Value, released: &Value) -> bool {
    *released == json!({"id": released["id"]})
        && *found == json!({"code": format!("P{}", released["id"])})
}

/// The databases of a cluster are nearly alike, which only a long window can make use of.
fn pack(state: &Path) -> Vec<u8> {
    let mut tar = Command::new("tar");
    tar.args(["--sort=name", "--owner=0", "--group=0", "--numeric-owner"]);
    let archive = tar.arg("-cC").arg(state).arg(".").output().unwrap();
    assert!(archive.status.success(), "tar failed");
    let mut encoder = zstd::Encoder::new(Vec::new(), 19).unwrap();
    encoder.long_distance_matching(true).unwrap();
    encoder.window_log(27).unwrap();
    std::io::copy(&mut &archive.stdout[..], &mut encoder).unwrap();
    encoder.finish().unwrap()
}

fn unpack(release: &Path) -> (TempDir, Value) {
    println!("{}", release.display());
    let (state, archive) = (scratch(), tempfile::NamedTempFile::new().unwrap());
    let packed = File::open(release.join("state.tar.zst")).unwrap();
    zstd::stream::copy_decode(packed, archive.as_file()).unwrap();
    let mut tar = Command::new("tar");
    tar.args(["--no-same-owner", "-xf"]).arg(archive.path());
    run(tar.arg("-C").arg(state.path()));
    let expected = fs::read(state.path().join("expected.json")).unwrap();
    let mut expected = serde_json::from_slice(&expected).unwrap();
    correct_headers(&mut expected);
    (state, expected)
}

/// Release 1 sent `Nats-Expected-Stream`, for which a mirror of the stream refused every message.
fn correct_headers(expected: &mut Value) {
    for message in expected["running"]["bus"].as_array_mut().unwrap() {
        let headers = message["headers"].as_object_mut().unwrap();
        headers.remove("Nats-Expected-Stream");
    }
}
