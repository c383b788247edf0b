//! `waltee edge`: the link, its key, and links that are slow, cut or silent.

use std::fs;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;

use crate::support::*;

fn primary() -> Cluster {
    let primary = Cluster::with_small_segments().setting("autovacuum", "off");
    let primary = primary.setting("wal_keep_size", "1GB").start();
    primary.sql("CREATE TABLE scan (id serial PRIMARY KEY, image bytea)");
    primary
}

/// Writes so many kB that no compression can shrink, ten to a transaction.
fn scan(primary: &Cluster, kilobytes: usize) {
    let (mut client, mut rng) = (primary.connect(), fastrand::Rng::new());
    for _ in 0..kilobytes / 10 {
        let hex: String = (0..20_000).map(|_| rng.digit(16)).collect();
        client.sql(&format!("INSERT INTO scan (image) VALUES ('\\x{hex}')"));
    }
}

fn dial(edge: &Edge) -> TcpStream {
    let socket = TcpStream::connect((Ipv4Addr::LOCALHOST, edge.port())).unwrap();
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    socket
}

#[track_caller]
fn assert_dropped_unanswered(mut socket: &TcpStream) {
    match socket.read(&mut [0]) {
        Ok(read) => assert_eq!(read, 0),
        Err(error) => assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset),
    }
}

#[track_caller]
fn assert_refused(waltee: WalteeBuilder, expected: &str) {
    let refusal = waltee.stopped().refusal();
    assert!(refusal.contains(expected), "{refusal}");
}

#[test]
fn the_seed_the_stream_and_a_base_backup_travel_compressed_and_encrypted() {
    for major in server_majors() {
        let primary = Cluster::with_small_segments().major(major).start();
        let inside = Wan::to(&primary);
        let mut edge = Edge::start(&inside);
        let wan = Wan::to(&edge);
        inside.tap();
        wan.tap();
        let mut waltee = edge.waltee(&wan).start();
        let mut twins = Twins::new(&primary, &waltee, Format::test_decoding());
        let standby = primary.standby(&waltee);
        primary.write_filings(2);
        twins.assert_same();
        standby.catch_up_with(&primary);
        assert_eq!(standby.filings(), primary.filings());

        for word in ["application_name", "START_REPLICATION", "BASE_BACKUP"] {
            assert!(inside.has_carried(word) && !wan.has_carried(word), "{word}");
        }
        let (plain, sent) = (inside.bytes(), wan.bytes());
        assert!(plain > 20 * MIB && sent < plain / 5, "{sent} for {plain}");

        waltee.stop();
        primary.wait_for_value("SELECT count(*) FROM pg_stat_replication", "0");
        edge.process.signal(Signal::SIGTERM);
        let log = edge.process.success();
        assert!(!log.contains("WARN"), "{log}");
    }
}

#[test]
fn a_slow_link_with_cuts_loses_nothing_and_sends_nothing_again_for_a_lagging_consumer() {
    let primary = primary();
    let mut edge = Edge::start(&primary);
    // The catalog is copied over a fast link, which saves the test some seconds.
    let mut waltee = edge.waltee(&edge).start();
    let [mut current, mut lagging] =
        [(); 2].map(|()| Twins::new(&primary, &waltee, Format::test_decoding()));
    let standby = primary.standby(&waltee);
    let wan = Wan::slow(&edge, 1_500_000, Duration::from_millis(80));
    waltee.set("edge", format!("127.0.0.1:{}", wan.port()));
    waltee.restart();

    let (cuts, mut rng) = (scaled(3), rng());
    let kilobytes = 300 * cuts;
    scan(&primary, kilobytes);
    for cut in 0..cuts {
        let mark = wan.bytes() + rng.u64(100_000..200_000);
        wait_until("the stream to flow", || wan.bytes() > mark);
        match cut % 3 {
            1 => edge.kill_and_restart(),
            _ => wan.cut(),
        }
    }
    let messages = current.assert_same();
    standby.catch_up_with(&primary);
    let digest = "SELECT count(*) || ' ' || sum(hashtext(id || image::text)) FROM scan";
    assert_eq!(standby.value(digest), primary.value(digest));
    waltee.assert_spool_matches(&primary);
    assert!(wan.connections() > cuts);

    // A cut costs what was on its way, and at worst a block of zstd and a message of WAL that had
    // arrived in part, each of 128 KiB.
    let (written, crossed) = (1000 * kilobytes as u64, wan.bytes());
    println!("{written} bytes written, {cuts} cuts, {crossed} bytes on the link");
    assert!(crossed < written * 11 / 10 + 290_000 * cuts as u64);

    // With the edge gone, no byte can be sent again.
    let end = primary.wait_until_acknowledged();
    edge.process.signal(Signal::SIGTERM);
    edge.process.success();
    let units = lagging.read_waltee().until(end);
    let late: Vec<_> = units.into_iter().flat_map(|unit| unit.messages).collect();
    assert!(late == messages && late.len() >= 3 * kilobytes / 10);
    edge.kill_and_restart();
    lagging.assert_same();
}

/// The three wait out the same quarter of a minute.
#[test]
fn a_silent_link_and_a_silent_stranger_are_dropped_but_a_stalled_backup_is_not() {
    let primary = primary();
    scan(&primary, 1000);
    let edge = Edge::start(&primary);
    let wan = Wan::to(&edge);
    let waltee = edge.waltee(&wan).start();
    let mut twins = Twins::new(&primary, &waltee, Format::test_decoding());

    let other = edge.waltee(&edge).set("slot", "other").start();
    other.logical().create_slot("seeded", "test_decoding");
    let mut backup = other.physical();
    let command = match primary.major {
        14 => "BASE_BACKUP FAST NOWAIT\0",
        _ => "BASE_BACKUP (CHECKPOINT 'fast', WAIT false)\0",
    };
    backup.send(b'Q', command.as_bytes()).unwrap();
    while backup.receive().unwrap().0 != b'd' {}

    let stranger = dial(&edge);
    wan.silence();
    scan(&primary, 100);
    waltee.wait_for_log("the link to the edge failed: it was silent for 15 s");
    // The edge must let go too, or its walsender would keep the slot.
    edge.process.wait_for_log("it was silent for 15 s");
    twins.assert_same();
    assert_dropped_unanswered(&stranger);

    let tags = std::iter::repeat_with(|| backup.receive().unwrap().0);
    assert!(tags.take_while(|&tag| tag != b'Z').all(|tag| tag != b'E'));
    assert!(!other.log().contains("silent"), "{}", other.log());
}

#[test]
fn a_cut_in_the_copy_of_the_catalog_is_got_over() {
    let primary = primary();
    let edge = Edge::start(&primary);
    let wan = Wan::slow(&edge, 8_000_000, Duration::from_millis(5));
    let mut waltee = edge.waltee(&wan).stopped();
    waltee.spawn();
    // The catalog takes several times this, and there is next to no WAL.
    wait_until("the copy to be under way", || wan.bytes() > 100_000);
    wan.cut();
    waltee.wait_for_log("the link to the edge failed");
    let mut twins = Twins::new(&primary, &waltee, Format::test_decoding());
    scan(&primary, 10);
    twins.assert_same();
}

#[test]
fn an_altered_byte_ends_the_link_and_never_reaches_the_spool() {
    let primary = primary();
    let edge = Edge::start(&primary);
    let wan = Wan::to(&edge);
    let waltee = edge.waltee(&wan).start();
    let mut twins = Twins::new(&primary, &waltee, Format::test_decoding());
    // A short connection for a query may be the one that is hit.
    wait_until("the stream of WAL to be hit", || {
        wan.damage();
        scan(&primary, 10);
        waltee.log().contains("bytes were altered on the way")
    });
    twins.assert_same();
    primary.wait_until_acknowledged();
    waltee.assert_spool_matches(&primary);
}

#[test]
fn only_a_peer_with_the_key_reaches_the_primary() {
    let primary = primary();
    let inside = Wan::to(&primary);
    let edge = Edge::start(&inside);
    let dir = scratch();
    let wrong = dir.path().join("rock.key");
    keygen(&wrong);
    let waltee = edge.waltee(&edge);
    let waltee = waltee.set("edge_key_file", wrong.display().to_string());
    assert_refused(waltee, "the edge holds another key");
    edge.process.wait_for_log("it holds another key");

    assert!(edge.login().try_connect().is_err());
    let mut browser = dial(&edge);
    browser.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
    assert_dropped_unanswered(&browser);
    let idle: Vec<_> = (0..100).map(|_| dial(&edge)).collect();
    assert_dropped_unanswered(&idle[0]);
    assert_eq!(inside.connections(), 0);

    let _waltee = edge.waltee(&edge).start();
    primary.wait_until_acknowledged();
    assert!(edge.process.log().matches("refused").count() < 10);
}

#[test]
fn the_rate_is_capped_and_a_full_link_gets_more_effort() {
    let primary = primary();
    let fast = Edge::start(&primary);
    let mut waltee = fast.waltee(&fast).start();
    let mut twins = Twins::new(&primary, &waltee, Format::test_decoding());
    waltee.stop();
    scan(&primary, 800);

    let edge = Edge::with_flags(&primary, &["--max-rate", "2Mbit"]);
    let wan = Wan::to(&edge);
    waltee.set("edge", format!("127.0.0.1:{}", wan.port()));
    waltee.set("edge_key_file", edge.key_file.display().to_string());
    let began = Instant::now();
    waltee.start_again();
    primary.wait_until_acknowledged();
    let sent = wan.bytes_from_server() as f64;
    let allowed = 250_000.0 * (began.elapsed().as_secs_f64() + 0.05);
    assert!((800_000.0..allowed).contains(&sent), "{sent} of {allowed}");
    edge.process.wait_for_log("compressing at level 12");
    twins.assert_same();
}

#[test]
fn a_failover_leaves_the_edge_for_a_host_that_has_none() {
    let mut primary = primary();
    let edge = Edge::start(&primary);
    let mut waltee = edge.waltee(&edge).start();
    let promoted = primary.standby(&waltee);
    let ports = format!("{},{}", primary.port(), promoted.port());
    let hosts = format!("host=127.0.0.1,127.0.0.1 port={ports} user=postgres");
    waltee.set("primary", hosts);
    waltee.stop();
    let refusal = waltee.refusal();
    assert!(refusal.contains("one entry for each host"), "{refusal}");
    let through = format!("127.0.0.1:{}", edge.port());
    waltee.set("edge", vec![&through[..], "direct"]);
    waltee.start_again();
    waltee.wait_for_log(&format!("via {through} at"));

    waltee.logical().create_slot("clerk", "test_decoding");
    scan(&primary, 10);
    promoted.catch_up_with(&primary);
    primary.crash();
    waltee.wait_for_log("the edge cannot reach");
    promoted.promote();
    scan(&promoted, 10);
    let end = promoted.wait_until_acknowledged();
    let switched = "CREATE_REPLICATION_SLOT probe TEMPORARY LOGICAL test_decoding";
    waltee.logical().sql(switched);
    let units = Format::test_decoding()
        .read(&waltee, "clerk", Lsn(0))
        .until(end);
    let messages = units.iter().flat_map(|unit| &unit.messages);
    assert_eq!(
        messages.filter(|it| it.text().contains("INSERT")).count(),
        2
    );
}

#[test]
fn the_link_stands_in_for_tls_and_the_password_is_still_asked_for() {
    let primary = primary();
    primary.sql("CREATE ROLE replicator SUPERUSER LOGIN PASSWORD 'sealed'");
    primary.hba("host all,replication replicator all scram-sha-256");
    let edge = Edge::start(&primary);
    let with = |options: &str| {
        let conninfo = edge.conninfo_with(&format!("user=replicator {options}"));
        edge.waltee(&edge).set("primary", conninfo)
    };
    assert_refused(with("password=wrong"), "password authentication failed");
    assert_refused(with("channel_binding=require"), "which an edge replaces");
    let mut waltee = with("password=sealed sslmode=verify-full").start();
    waltee.logical().create_slot("clerk", "test_decoding");
    waltee.stop();

    primary.hba("hostnossl all,replication replicator all reject");
    assert_refused(with(""), "from the edge's address and without TLS");
    assert_refused(edge.waltee(&primary), "no edge answers there");
}

#[test]
fn a_bad_key_file_or_flag_is_named() {
    let dir = scratch();
    let key = dir.path().join("dane.key");
    keygen(&key);
    let written = fs::read(&key).unwrap();
    assert_eq!(key.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let again = run_failing(waltee_command().arg("keygen").arg(&key));
    assert!(again.contains("exists already"), "{again}");
    assert_eq!(fs::read(&key).unwrap(), written);

    let (taken, nowhere) = (std::net::TcpListener::bind("127.0.0.1:0"), Port::reserve());
    let (taken, nowhere) = (taken.unwrap(), nowhere.unwrap());
    let primary = format!("--primary=127.0.0.1:{}", nowhere.number);
    let refuses = |flags: &[&str], expected: &str| {
        let mut command = waltee_command();
        command.arg("edge").args(flags).arg("--key-file").arg(&key);
        let refusal = run_failing(command.arg(format!("--listen={}", taken.local_addr().unwrap())));
        assert!(refusal.contains(expected), "{refusal}");
        assert!(!refusal.contains("s3cret") && refusal.lines().count() == 1);
    };
    refuses(&[&primary], "cannot listen on");
    refuses(
        &["--primary=host=dane password=s3cret"],
        "a host and a port",
    );
    refuses(&[&primary, "--max-rate=2Mb"], "such as 1.5Mbit");
    fs::set_permissions(&key, fs::Permissions::from_mode(0o644)).unwrap();
    refuses(&[&primary], "chmod 600");
    fs::remove_file(&key).unwrap();
    refuses(&[&primary], "waltee keygen");
}
