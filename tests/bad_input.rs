//! Each mistake at start gets one line with its cause and fix, and changes nothing.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::support::*;

/// Every file below `path`, with its content.
fn files(path: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    match fs::read_dir(path) {
        Ok(entries) => (entries.flat_map(|entry| files(&entry.unwrap().path()))).collect(),
        Err(_) => Vec::from_iter(fs::read(path).map(|content| (path.to_owned(), content)))
            .into_iter()
            .collect(),
    }
}

#[track_caller]
fn assert_one_line(complaint: &str, expected: &[&str]) {
    assert_eq!(complaint.lines().count(), 1, "{complaint}");
    for text in expected {
        assert!(complaint.contains(text), "{complaint}");
    }
}

#[track_caller]
fn assert_refused(waltee: &Waltee, primary: &Cluster, expected: &[&str]) {
    let slots = || primary.sql("SELECT slot_name FROM pg_replication_slots");
    let state = || {
        (
            waltee.data_dir().exists(),
            files(&waltee.data_dir()),
            slots(),
        )
    };
    let before = state();
    assert_one_line(&waltee.refusal(), expected);
    assert!(state() == before, "the refused start changed something");
}

#[test]
fn mistakes_in_the_settings() {
    let primary = Cluster::start();
    let with = |key, value: &str| Waltee::builder(&primary).set(key, value).stopped();
    let typo = ["waltee.toml, line", "did you mean \"standby\"?"];
    assert_refused(&with("stanby", "host=a"), &primary, &typo);
    assert_refused(&with("max_size", "lots"), &primary, &["\"500GB\""]);
    assert_refused(&with("listen", "6432"), &primary, &["127.0.0.1:6432"]);

    let run = |arguments: &[&str]| run_failing(waltee_command().arg("run").args(arguments));
    assert_one_line(&run(&["--config", "absent.toml"]), &["absent.toml"]);
    assert_one_line(&run(&["--primary", "host=a"]), &["--listen", "--data-dir"]);
    let unquoted = run(&["--primary", "host=a", "password=s3cret"]);
    assert_one_line(&unquoted, &["in quotes"]);
    assert!(!unquoted.contains("s3cret"), "{unquoted}");
}

#[test]
fn a_port_in_use() {
    let primary = Cluster::start();
    let address = format!("127.0.0.1:{}", primary.port());
    let waltee = Waltee::builder(&primary).set("listen", &*address).stopped();
    assert_refused(&waltee, &primary, &[&address, "in use"]);
}

#[test]
fn a_primary_that_is_absent_silent_or_not_postgresql() {
    let primary = Cluster::start();
    let at = |port: u16| {
        let conninfo = format!("host=127.0.0.1 port={port} connect_timeout=1 password=s3cret");
        Waltee::builder(&primary).set("primary", conninfo).stopped()
    };
    let absent = Port::reserve().unwrap();
    let expected = [
        &absent.number.to_string(),
        "refused",
        "check that PostgreSQL",
    ];
    assert_refused(&at(absent.number), &primary, &expected);

    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let waltee = at(listener.local_addr().unwrap().port());
    std::thread::scope(|scope| {
        let _server = scope.spawn(|| {
            let (mut client, _) = listener.accept().unwrap();
            client.write_all(b"HTTP/1.1 400 Bad Request\r\n").unwrap();
            client
        });
        assert_refused(&waltee, &primary, &["does not answer as PostgreSQL"]);
    });
    assert_refused(&waltee, &primary, &["no answer in 1 s", "firewall"]);
}

#[test]
fn a_primary_with_the_wrong_settings() {
    for (name, value, expected) in [
        ("full_page_writes", "off", "SET full_page_writes = on"),
        ("max_replication_slots", "0", "raise max_replication_slots"),
        ("max_wal_senders", "0", "raise max_wal_senders"),
    ] {
        let primary = Cluster::builder().setting(name, value).start();
        assert_refused(&Waltee::builder(&primary).stopped(), &primary, &[expected]);
    }
}

#[test]
fn a_role_that_lacks_a_right_is_told_the_statement_that_gives_it() {
    let primary = Cluster::start();
    primary.sql("CREATE ROLE \"Night Clerk\" LOGIN");
    let conninfo = format!("{} user='Night Clerk'", primary.conninfo());
    let mut waltee = Waltee::builder(&primary).set("primary", conninfo).stopped();
    assert_refused(&waltee, &primary, &["ALTER ROLE ... REPLICATION"]);
    primary.sql("ALTER ROLE \"Night Clerk\" REPLICATION");
    assert_refused(&waltee, &primary, &["GRANT EXECUTE"]);

    let complaint = waltee.refusal();
    primary.sql(&complaint[complaint.find("GRANT").unwrap()..]);
    waltee.start_again();
    waltee.logical().create_slot("reader", "test_decoding");
}

#[test]
fn a_slot_that_belongs_to_someone_else() {
    let primary = Cluster::start();
    let _first = Waltee::start(&primary);
    primary.wait_until_acknowledged();
    let mut second = Waltee::builder(&primary).stopped();
    assert_refused(&second, &primary, &["set \"slot\" to another name"]);
    second.set("slot", "waltee_2");
    second.start_again();
    primary.wait_for_value(
        "SELECT count(*) FROM pg_replication_slots WHERE active",
        "2",
    );
}

#[test]
fn a_data_directory_that_is_locked_or_somebody_elses() {
    let primary = Cluster::start();
    let mut waltee = Waltee::builder(&primary).stopped();
    fs::create_dir(waltee.data_dir()).unwrap();
    fs::write(waltee.data_dir().join("PG_VERSION"), "18").unwrap();
    assert_refused(&waltee, &primary, &["not a waltee data directory"]);
    fs::remove_dir_all(waltee.data_dir()).unwrap();

    waltee.start_again();
    assert_one_line(&waltee.refusal(), &["locked by another waltee"]);
    waltee.logical().create_slot("reader", "test_decoding");
    waltee.stop();
    for path in files(&waltee.data_dir()).keys() {
        let mode = |path: &Path| path.metadata().unwrap().permissions().mode() & 0o777;
        let modes = (mode(path.parent().unwrap()), mode(path));
        assert_eq!(modes, (0o700, 0o600), "{path:?}");
    }

    let stranger = Cluster::builder().fresh().start();
    waltee.set("primary", stranger.conninfo());
    assert_refused(&waltee, &stranger, &["belongs to cluster"]);
}

#[test]
fn another_cluster_that_appears_later_ends_the_source() {
    let mut primary = Cluster::start();
    let mut stranger = Cluster::builder().fresh().start();
    let mut waltee = Waltee::start(&primary);
    waltee.stop();
    primary.stop();
    stranger.stop();
    waltee.set("primary", stranger.conninfo());
    waltee.start_again();
    stranger.start_again();
    let log = waltee.process().failure();
    assert_one_line(log.lines().last().unwrap(), &["belongs to cluster"]);
    assert_eq!(
        stranger.value("SELECT count(*) FROM pg_replication_slots"),
        "0"
    );
}

#[test]
fn a_damaged_or_newer_file_is_named() {
    let primary = Cluster::start();
    let mut waltee = Waltee::start(&primary);
    waltee.stop();
    let path = waltee.source_dir().join("wal/manifest");
    let good = fs::read(&path).unwrap();
    let version = "waltee spool ".len();
    for (offset, expected) in [(version, "version 3"), (good.len() - 6, "at offset")] {
        let mut bad = good.clone();
        bad[offset] ^= 2;
        fs::write(&path, bad).unwrap();
        assert_refused(&waltee, &primary, &["wal/manifest", expected]);
    }
}
