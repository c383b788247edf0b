//! Consumers that are slow, stalled or idle, and transactions that are huge.

use std::time::Duration;

use crate::support::*;

/// Rows that come to about 1 kB each in any format.
fn file(primary: &Cluster, rows: usize) {
    primary.sql(&format!(
        "INSERT INTO filing SELECT n, repeat('x', 1000) FROM generate_series(1, {rows}) n"
    ));
}

fn court(builder: ClusterBuilder) -> (Cluster, Waltee) {
    let primary = builder.start();
    primary.sql("CREATE TABLE filing (n int, body text); CREATE TABLE quiet (n int)");
    primary.sql("CREATE PUBLICATION quiet FOR TABLE quiet");
    let waltee = Waltee::start(&primary);
    (primary, waltee)
}

#[test]
fn a_giant_transaction_drops_neither_connection() {
    let (primary, waltee) = court(Cluster::builder().setting("wal_sender_timeout", "5s"));
    let walsender = || primary.value("SELECT pid FROM pg_stat_replication");
    let format = Format::new("test_decoding").parameter("wal_sender_timeout", "5s");
    format.create_slot(&waltee, "audit");
    let (before, rows) = (walsender(), scaled(1_000_000));
    let mut stream = format.read(&waltee, "audit", Lsn(0)).stream;
    std::thread::scope(|scope| {
        scope.spawn(|| {
            primary.sql(&format!(
                "INSERT INTO quiet SELECT generate_series(1, {rows})"
            ))
        });
        let (mut inserts, mut announced) = (0, Lsn(0));
        let commit = loop {
            match stream.frame() {
                Frame::Data { lsn, data } if data.starts_with(b"COMMIT") => break lsn,
                Frame::Data { data, .. } => inserts += usize::from(data.starts_with(b"table")),
                Frame::Keepalive { lsn, .. } => announced = lsn,
                Frame::Done => panic!("the stream ended"),
            }
        };
        assert_eq!(inserts, rows);
        assert!(
            announced < commit,
            "a keepalive passed a commit that was not sent"
        );
    });
    assert_eq!(walsender(), before);
}

#[test]
fn a_stalled_consumer_delays_nobody_and_holds_nothing_on_the_primary() {
    let (primary, waltee) = court(Cluster::builder());
    let format = Format::test_decoding().parameter("wal_sender_timeout", "0");
    format.create_slot(&waltee, "stalled");
    format.create_slot(&waltee, "brisk");
    let mut stalled = format.read(&waltee, "stalled", Lsn(0));
    let standby = primary.standby(&waltee);

    // Far more than the sockets between them hold.
    (0..4).for_each(|_| file(&primary, 10_000));
    let end = primary.flush();
    let brisk = format.read(&waltee, "brisk", Lsn(0)).until(end);
    standby.catch_up_with(&primary);
    let released = format!(
        "SELECT restart_lsn >= '{end}' FROM pg_replication_slots WHERE slot_name = 'waltee'"
    );
    primary.wait_for_value(&released, "t");
    assert!(brisk.len() >= 4 && stalled.until(end) == brisk);
}

#[test]
fn a_request_for_a_reply_is_answered_in_the_middle_of_a_transaction() {
    let (primary, waltee) = court(Cluster::builder());
    let format = Format::test_decoding();
    format.create_slot(&waltee, "audit");
    file(&primary, 40_000);
    let mut stream = format.read(&waltee, "audit", Lsn(0)).stream;
    while !stream.data().1.starts_with(b"table") {}
    stream
        .client
        .send(b'd', &[&b"r"[..], &[0; 32], &[1]].concat())
        .unwrap();
    while let Frame::Data { data, .. } = stream.frame_within(TIMEOUT).unwrap().unwrap() {
        assert!(
            !data.starts_with(b"COMMIT"),
            "the reply waited for the commit"
        );
    }
}

#[test]
fn a_consumer_of_an_idle_table_advances_unasked() {
    let (primary, waltee) = court(Cluster::builder());
    let format = Format::pgoutput("quiet");
    format.create_slot(&waltee, "quiet");
    let mut stream = format.read(&waltee, "quiet", Lsn(0)).stream;
    file(&primary, 100);
    let end = primary.flush();
    loop {
        match stream.frame_within(TIMEOUT).unwrap().unwrap() {
            Frame::Keepalive {
                lsn,
                reply_requested: false,
            } if lsn >= end => break,
            Frame::Keepalive { .. } => {}
            other => panic!("a consumer of an idle table got {other:?}"),
        }
    }
    stream.confirm(end);
    stream.finish();
    let slots = run(waltee_command()
        .args(["slot", "list", "--data-dir"])
        .arg(waltee.data_dir()));
    assert!(slots.contains(&format!(" {end} ")), "{slots}");
}

#[test]
fn a_silent_client_is_cut_off_and_one_that_replies_is_not() {
    let (_primary, waltee) = court(Cluster::builder());
    let format = Format::test_decoding().parameter("wal_sender_timeout", "2s");
    let [mut silent, mut polite] = ["silent", "polite"].map(|slot| {
        format.create_slot(&waltee, slot);
        format.read(&waltee, slot, Lsn(0)).stream
    });
    let mut requests = 0;
    while requests < 4 {
        let frame = polite
            .frame_within(Duration::from_secs(60))
            .unwrap()
            .unwrap();
        requests += usize::from(matches!(
            frame,
            Frame::Keepalive {
                reply_requested: true,
                ..
            }
        ));
    }
    let error = silent.client.results().unwrap_err();
    assert!(
        error.message.contains("neither read nor replied for 2s"),
        "{error}"
    );
    format.read(&waltee, "silent", Lsn(0));
}
