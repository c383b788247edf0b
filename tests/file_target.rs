//! `kind = "file"`: rotated JSON lines, each transaction exactly once.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::support::*;

const KEYS: &str = "kind = 'file'\ndirectory = 'data/trail'\ntables = ['public.*']\n";

fn directory(waltee: &Waltee) -> PathBuf {
    waltee.data_dir().join("trail/default")
}

fn files(dir: &Path, extension: &str) -> Vec<PathBuf> {
    let all = fs::read_dir(dir).unwrap().map(|it| it.unwrap().path());
    let mut found: Vec<_> = all
        .filter(|it| it.extension().is_some_and(|it| it == extension))
        .collect();
    found.sort();
    found
}

/// The lines of the finished files, each of which must hold whole transactions.
fn finished(dir: &Path) -> Vec<Value> {
    let read = |path| {
        let text = fs::read_to_string(path).unwrap();
        let lines: Vec<Value> = text
            .lines()
            .map(|it| serde_json::from_str(it).unwrap())
            .collect();
        assert_eq!(
            [&lines[0]["op"], &lines[lines.len() - 1]["op"]],
            ["begin", "commit"]
        );
        lines
    };
    files(dir, "jsonl").into_iter().flat_map(read).collect()
}

fn inserted(lines: &[Value]) -> Vec<u64> {
    lines
        .iter()
        .filter_map(|it| it["new"]["id"].as_u64())
        .collect()
}

/// Waits until the target has synced all that `primary` has committed.
fn wait_until_synced(waltee: &Waltee, primary: &Cluster) {
    let end = primary.flush();
    wait_until("the lines to be synced", || {
        let shown = waltee.wait_for_target("streaming");
        let line = shown.lines().nth(1).unwrap();
        Lsn::parse(line.split_whitespace().nth(2).unwrap()) >= end
    });
}

fn inserted_in(file: &Path) -> Vec<u64> {
    let text = fs::read_to_string(file).unwrap();
    let lines = text.lines().map(|it| serde_json::from_str(it).unwrap());
    inserted(&Vec::from_iter(lines))
}

#[test]
fn every_change_is_written_once_through_kills_and_power_cuts() {
    let primary = Cluster::start();
    primary.sql("CREATE TABLE docket (id int PRIMARY KEY, entry text)");
    let keys = format!("{KEYS}rotate_size = '100kB'\nrotate_after = '2s'");
    let (mut waltee, disk) = Disk::start(Waltee::builder(&primary).target("trail", &keys));
    waltee.wait_for_target("streaming");
    let (dir, collected, mut rng) = (directory(&waltee), scratch(), rng());
    // As a reader would, it takes each finished file away.
    let collect = || {
        for file in files(&dir, "jsonl") {
            let (copy, content) = (
                collected.path().join(file.file_name().unwrap()),
                fs::read(&file).unwrap(),
            );
            // The simulated disk does not know of the removal, and may bring the file back.
            assert!(
                fs::read(&copy).ok().is_none_or(|it| it == content),
                "{file:?} has changed"
            );
            fs::write(copy, content).unwrap();
            fs::remove_file(file).unwrap();
        }
    };
    let mut total = 0;
    for round in 0..scaled(6) {
        let mut client = primary.connect();
        for _ in 0..10 {
            let first = total + 1;
            total += rng.u64(1..400);
            client.sql(&format!(
                "INSERT INTO docket SELECT generate_series({first}, {total}), 'filed'"
            ));
        }
        let seen = files(collected.path(), "jsonl").len();
        wait_until("another file", || {
            collect();
            files(collected.path(), "jsonl").len() > seen
        });
        waltee.kill();
        if round % 2 == 1 {
            disk.write_back_some(&mut rng);
            disk.cut_power(&mut waltee);
        }
        waltee.start_again();
    }
    wait_until("the last change", || {
        collect();
        inserted(&finished(collected.path())).last() == Some(&total)
    });
    let lines = finished(collected.path());
    assert_eq!(inserted(&lines), Vec::from_iter(1..=total));
    assert!(
        lines
            .iter()
            .all(|it| it["source"] == "default" && it["time"].is_string())
    );
    for (index, file) in files(collected.path(), "jsonl").iter().enumerate() {
        assert!(
            file.ends_with(format!("{:012}.jsonl", index + 1)),
            "{file:?}"
        );
    }
}

#[test]
fn no_part_of_a_transaction_stays_that_stops_the_target() {
    let primary = Cluster::start();
    primary
        .sql("CREATE EXTENSION seg; CREATE TABLE docket (id int); CREATE TABLE plats (extent seg)");
    let keys = format!("{KEYS}rotate_after = '1s'");
    let waltee = Waltee::builder(&primary).target("trail", &keys).start();
    waltee.wait_for_target("streaming");
    primary.sql("INSERT INTO docket VALUES (1)");
    primary.sql(
        "INSERT INTO docket SELECT generate_series(100, 5000); INSERT INTO plats VALUES ('1 .. 2')",
    );
    primary.sql("INSERT INTO docket VALUES (2)");
    waltee.wait_for_target("public.plats");
    let dir = directory(&waltee);
    let all = [files(&dir, "jsonl"), files(&dir, "open")].concat();
    let text: String = all
        .iter()
        .map(|it| fs::read_to_string(it).unwrap())
        .collect();
    assert_eq!(text.lines().count(), 3, "{text:.1000}");

    run(&mut waltee.tool(&["target", "skip", "trail"]));
    wait_until("the next transaction", || {
        inserted(&finished(&dir)) == [1, 2]
    });
}

#[test]
fn a_full_disk_is_waited_out_and_a_file_that_was_tampered_with_stops_it() {
    let primary = Cluster::start();
    primary.sql("CREATE TABLE docket (id int)");
    let (mut waltee, disk) = Disk::start(Waltee::builder(&primary).target("trail", KEYS));
    waltee.wait_for_target("streaming");
    let dir = directory(&waltee);
    let open = dir.join("000000000001.jsonl.open");
    let commits = || {
        fs::read_to_string(&open)
            .unwrap_or_default()
            .matches("\"commit\"")
            .count()
    };
    let retry = |waltee: &Waltee| run(&mut waltee.tool(&["target", "retry", "trail"]));
    primary.sql("INSERT INTO docket VALUES (1)");
    wait_until_synced(&waltee, &primary);
    waltee.stop();

    let content = fs::read(&open).unwrap();
    fs::write(&open, &content[..10]).unwrap();
    waltee.start_again();
    waltee.wait_for_target("000000000001.jsonl.open is damaged");
    fs::write(&open, content).unwrap();
    let (mark, aside) = (dir.join(".position"), dir.join("aside"));
    fs::rename(&mark, &aside).unwrap();
    retry(&waltee);
    waltee.wait_for_target("does not account for");
    fs::rename(&aside, &mark).unwrap();

    primary.sql("INSERT INTO docket VALUES (2)");
    waltee.wait_until_decoded(&primary);
    disk.set_full(true);
    retry(&waltee);
    waltee.wait_for_target("free some space");
    disk.set_full(false);
    wait_until("both transactions", || commits() == 2);
}

#[test]
fn an_open_file_that_is_taken_away_is_restored() {
    let primary = Cluster::start();
    primary.sql("CREATE TABLE docket (id int)");
    let waltee = Waltee::builder(&primary).target("trail", KEYS).start();
    waltee.wait_for_target("streaming");
    let open = directory(&waltee).join("000000000001.jsonl.open");
    let aside = waltee.data_dir().join("trail/aside");
    let mishaps: [&dyn Fn(); 4] = [
        &|| fs::remove_file(&open).unwrap(),
        &|| fs::rename(&open, &aside).unwrap(),
        &|| {
            fs::write(&aside, "").unwrap();
            fs::rename(&aside, &open).unwrap();
        },
        &|| {
            let mut file = fs::OpenOptions::new().append(true).open(&open).unwrap();
            std::io::Write::write_all(&mut file, b"a stray line\n").unwrap();
        },
    ];
    primary.sql("INSERT INTO docket VALUES (0)");
    wait_until_synced(&waltee, &primary);
    for (id, mishap) in (1..).zip(mishaps) {
        mishap();
        primary.sql(&format!("INSERT INTO docket VALUES ({id})"));
        wait_until_synced(&waltee, &primary);
        assert_eq!(inserted_in(&open), Vec::from_iter(0..=id));
    }
    waltee.wait_for_log("is restored");
}

#[test]
fn lines_that_cannot_be_restored_stop_it_and_each_remedy_works() {
    let primary = Cluster::start();
    primary.sql("CREATE TABLE docket (id int)");
    let mut waltee = Waltee::builder(&primary).target("trail", KEYS).start();
    waltee.wait_for_target("streaming");
    let (dir, aside) = (directory(&waltee), waltee.data_dir().join("trail/aside"));
    let open = dir.join("000000000001.jsonl.open");
    let retry = |waltee: &Waltee| run(&mut waltee.tool(&["target", "retry", "trail"]));
    primary.sql("INSERT INTO docket VALUES (1)");
    wait_until_synced(&waltee, &primary);

    // This is logrotate's copytruncate. The file may grow past its old length before that is seen.
    let copy = fs::read_to_string(&open).unwrap();
    fs::write(&open, "").unwrap();
    primary.sql("INSERT INTO docket VALUES (2), (3)");
    waltee.wait_for_target("put the file back");
    assert!(!fs::read(&open).unwrap().contains(&0));
    fs::write(&open, copy.replace("docket", "rocket")).unwrap();
    waltee.restart();
    waltee.wait_for_target("not the ones that were synced");
    fs::write(&open, copy).unwrap();
    retry(&waltee);
    wait_until_synced(&waltee, &primary);
    assert_eq!(inserted_in(&open), [1, 2, 3]);

    fs::rename(&dir, &aside).unwrap();
    primary.sql("INSERT INTO docket VALUES (4)");
    waltee.wait_for_target("was moved or removed");
    fs::rename(&aside, &dir).unwrap();
    retry(&waltee);
    wait_until_synced(&waltee, &primary);
    assert_eq!(inserted_in(&open), [1, 2, 3, 4]);

    fs::write(&open, "").unwrap();
    primary.sql("INSERT INTO docket VALUES (5)");
    waltee.wait_for_target("move the directory away");
    fs::rename(&dir, &aside).unwrap();
    retry(&waltee);
    wait_until_synced(&waltee, &primary);
    assert_eq!(inserted_in(&open), [5]);
    waltee.wait_for_log("its files start at number 1");
}
