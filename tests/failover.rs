//! Promotions: the relay, other standbys and logical slots across a timeline switch.

use std::time::Duration;

use crate::support::*;

fn primary(major: u32) -> Cluster {
    let primary = Cluster::with_small_segments().major(major);
    let primary = primary.setting("wal_keep_size", "1GB").start();
    primary.sql("CREATE TABLE docket (entry text)");
    primary
}

fn enter(primary: &Cluster, entry: &str) {
    primary.sql(&format!("INSERT INTO docket VALUES ('{entry}')"));
}

fn either(first: &Cluster, second: &Cluster) -> String {
    let ports = format!("{},{}", first.port(), second.port());
    format!("host=127.0.0.1,127.0.0.1 port={ports} user=postgres")
}

fn timeline(waltee: &Waltee) -> String {
    let system = waltee.physical().sql("IDENTIFY_SYSTEM");
    system.get("timeline").unwrap().to_owned()
}

/// Reads and confirms a slot up to `end`, and gives the docket entries among the changes.
fn consume(waltee: &Waltee, slot: &str, end: Lsn) -> Vec<String> {
    let mut units = Format::test_decoding().read(waltee, slot, Lsn(0));
    let messages = units.until(end).into_iter().flat_map(|unit| unit.messages);
    units.finish(end);
    let entry = |text: String| {
        Some(
            text.strip_prefix("table public.docket")?
                .split('\'')
                .nth(1)?
                .into(),
        )
    };
    messages.filter_map(|it| entry(it.text())).collect()
}

/// Waits until the decoder is on `promoted`'s timeline, which a new slot has to.
fn wait_for_switch(waltee: &Waltee, promoted: &Cluster) -> Lsn {
    let end = promoted.wait_until_acknowledged();
    let command = "CREATE_REPLICATION_SLOT probe TEMPORARY LOGICAL test_decoding";
    waltee.logical().sql(command);
    end
}

#[test]
fn slots_and_other_standbys_continue_on_the_promoted_standby() {
    for major in server_majors() {
        let mut primary = primary(major);
        let mut waltee = Waltee::start(&primary);
        let (promoted, other) = (primary.standby(&waltee), primary.standby(&waltee));
        for slot in ["current", "behind"] {
            waltee.logical().create_slot(slot, "test_decoding");
        }
        enter(&primary, "filed");
        primary.sql("BEGIN; INSERT INTO docket VALUES ('prepared'); PREPARE TRANSACTION 'p'");
        let mut open = primary.connect();
        open.sql("BEGIN; INSERT INTO docket VALUES ('never committed')");
        assert_eq!(consume(&waltee, "current", primary.flush()), ["filed"]);
        promoted.catch_up_with(&primary);
        primary.crash();
        promoted.promote();
        enter(&promoted, "served");

        waltee.set("primary", promoted.conninfo());
        waltee.restart();
        promoted.sql("COMMIT PREPARED 'p'");
        promoted.write_filings(2);
        let end = wait_for_switch(&waltee, &promoted);
        assert_eq!(consume(&waltee, "current", end), ["served", "prepared"]);
        let all = ["filed", "served", "prepared"];
        assert_eq!(consume(&waltee, "behind", end), all);
        other.catch_up_with(&promoted);
        assert_eq!(other.filings(), promoted.filings());

        let history = |server: &mut Client| server.sql("TIMELINE_HISTORY 2");
        let expected = history(&mut promoted.physical());
        assert_eq!(history(&mut waltee.physical()), expected);
        let mut twins = Twins::new(&promoted, &waltee, Format::test_decoding());
        enter(&promoted, "heard");
        twins.assert_same();
        promoted.standby(&waltee).catch_up_with(&promoted);
    }
}

#[test]
fn a_multi_host_string_follows_the_promotion_and_never_goes_back() {
    let mut primary = primary(NEWEST);
    let mut waltee = Waltee::start(&primary);
    let (promoted, other) = (primary.standby(&waltee), primary.standby(&waltee));
    waltee.set("primary", either(&primary, &promoted));
    waltee.restart();
    let format = Format::test_decoding().two_phase();
    format.create_slot(&waltee, "two_phase");
    let mut units = format.read(&waltee, "two_phase", Lsn(0));
    primary.sql("BEGIN; INSERT INTO docket VALUES ('prepared'); PREPARE TRANSACTION 'p'");
    promoted.catch_up_with(&primary);
    primary.stop();
    waltee.wait_for_log("target_session_attrs=primary");

    promoted.promote();
    promoted.sql("COMMIT PREPARED 'p'");
    other.catch_up_with(&promoted);
    let units = units.until(promoted.flush());
    let texts = units
        .iter()
        .flat_map(|unit| &unit.messages)
        .map(Message::text);
    let texts: Vec<_> = texts.filter(|it| it.contains("'p")).collect();
    let expected = [
        "table public.docket",
        "PREPARE TRANSACTION",
        "COMMIT PREPARED",
    ];
    let in_order = texts
        .iter()
        .zip(expected)
        .all(|(it, start)| it.starts_with(start));
    assert!(in_order && texts.len() == 3, "{texts:?}");

    primary.start_again();
    waltee.restart();
    promoted.wait_until_acknowledged();
    assert_eq!(primary.walsenders(), [""; 0]);
    waltee.set("primary", primary.conninfo());
    waltee.restart();
    waltee.wait_for_log("it is on timeline 1, and waltee has moved on to 2");
}

#[test]
fn two_promotions_are_crossed_at_once_by_waltee_and_by_its_clients() {
    let mut first = primary(OLDEST);
    let mut waltee = Waltee::start(&first);
    let mut late = first.backup(&waltee, &["--write-recovery-conf"]);
    let mut second = first.standby(&first);
    let third = first.standby(&second);
    let start = waltee.logical().create_slot("reader", "test_decoding");
    waltee.stop();
    enter(&first, "filed");
    first.write_filings(2);
    second.catch_up_with(&first);
    first.stop();
    second.promote();
    enter(&second, "served");
    third.catch_up_with(&second);
    second.stop();
    third.promote();
    enter(&third, "heard");

    waltee.set("primary", third.conninfo());
    waltee.start_again();
    late.start_again();
    late.catch_up_with(&third);
    assert_eq!(timeline(&waltee), "3");
    let entries = consume(&waltee, "reader", third.flush());
    assert_eq!(entries, ["filed", "served", "heard"]);

    let end_of_first = |server: Client| {
        let mut stream = server.stream(&format!("START_REPLICATION {start} TIMELINE 1"));
        while stream.frame() != Frame::Done {}
        stream.client.send(b'c', b"").unwrap();
        stream.client.results().unwrap()
    };
    assert_eq!(
        end_of_first(waltee.physical()),
        end_of_first(third.physical())
    );
    let error = (waltee.physical()).error(&format!("START_REPLICATION {start} TIMELINE 4"));
    assert!(error.message.contains("not in this server's history"));
}

#[test]
fn a_fork_before_delivered_transactions_stops_only_those_who_saw_them() {
    for restart in [false, true] {
        let mut primary = primary(NEWEST);
        let mut waltee = Waltee::start(&primary);
        let promoted = primary.standby(&waltee);
        waltee.set("primary", either(&primary, &promoted));
        waltee.restart();
        for slot in ["eager", "slow"] {
            waltee.logical().create_slot(slot, "test_decoding");
        }
        enter(&primary, "filed");
        promoted.catch_up_with(&primary);
        promoted.set("primary_conninfo", "");
        promoted.wait_for_value("SELECT count(*) FROM pg_stat_wal_receiver", "0");
        let insert = "INSERT INTO docket VALUES ('orphan') RETURNING pg_current_xact_id()";
        let orphan = primary.value(insert);
        primary.write_filings(2);
        let delivered = consume(&waltee, "eager", primary.flush());
        assert_eq!(delivered, ["filed", "orphan"]);

        if restart {
            waltee.kill();
        }
        primary.crash();
        promoted.promote();
        enter(&promoted, "served");
        if restart {
            waltee.start_again();
        }
        let end = wait_for_switch(&waltee, &promoted);
        assert_eq!(consume(&waltee, "slow", end), ["filed", "served"]);
        let report = waltee.wait_for_log("waltee replay");
        assert!(report.contains(&orphan), "{report}");
        let orphans = waltee.source_dir().join("orphans/00000002");
        assert!(run(waltee_command().arg("replay").arg(orphans)).contains("\"orphan\""));

        waltee.restart();
        let command = Format::test_decoding().command("eager", Lsn(0));
        let error = waltee.logical().error(&command);
        assert!(error.message.contains("waltee slot resume"), "{error:?}");
        wait_for_fault(&waltee, "slot_orphaned", "waltee slot resume eager");
        let mut resume = waltee_command();
        resume.args(["slot", "resume", "eager", "--config"]);
        run(resume.arg(waltee.config_file()));
        assert_eq!(consume(&waltee, "eager", end), ["served"]);
    }
}

#[test]
fn wait_for_standby_rules_orphans_out() {
    let mut primary = primary(NEWEST);
    let waltee = Waltee::builder(&primary).set("wait_for_standby", true);
    let mut waltee = waltee.start();
    let promoted = primary.standby(&waltee);
    waltee.logical().create_slot("eager", "test_decoding");
    enter(&primary, "filed");
    assert_eq!(consume(&waltee, "eager", primary.flush()), ["filed"]);
    promoted.set("primary_conninfo", "");
    promoted.wait_for_value("SELECT count(*) FROM pg_stat_wal_receiver", "0");
    let _listening = Format::test_decoding().read(&waltee, "eager", Lsn(0));
    enter(&primary, "orphan");
    let end = primary.flush();
    wait_until("the orphan to reach the spool", || {
        let system = waltee.physical().sql("IDENTIFY_SYSTEM");
        Lsn::parse(system.get("xlogpos").unwrap()) >= end
    });

    primary.crash();
    promoted.promote();
    enter(&promoted, "served");
    waltee.set("primary", promoted.conninfo());
    waltee.restart();
    let _successor = promoted.standby(&waltee);
    let end = wait_for_switch(&waltee, &promoted);
    assert_eq!(consume(&waltee, "eager", end), ["served"]);
}

#[test]
fn decoding_and_a_base_backup_wait_for_waltee_to_follow_a_promotion() {
    let mut primary = primary(NEWEST);
    let (mut waltee, disk) = Disk::start(Waltee::builder(&primary));
    let promoted = primary.standby(&waltee);
    waltee.logical().create_slot("slow", "test_decoding");
    enter(&primary, "filed");
    promoted.catch_up_with(&primary);
    promoted.promote();
    enter(&primary, "orphan");
    waltee.wait_until_decoded(&primary);
    waltee.stop();
    primary.stop();
    enter(&promoted, "served");

    // The spool needs room to change its timeline.
    disk.set_full(true);
    waltee.set("primary", promoted.conninfo());
    wait_until("a start that hears from the primary in time", || {
        waltee.start_again();
        let has_heard = waltee.log().contains("decoding waits");
        if !has_heard {
            waltee.kill();
        }
        has_heard
    });
    assert!(!waltee.log().contains("decoding from"));
    let mut backup = promoted.program_for(&waltee, "pg_basebackup");
    backup.args([
        "--target=blackhole",
        "--wal-method=none",
        "--checkpoint=fast",
    ]);
    let mut backup = Process::spawn(&mut backup);
    waltee.wait_for_log("passing a base backup through");
    disk.set_full(false);
    backup.success();
    let entries = consume(&waltee, "slow", promoted.flush());
    assert_eq!(entries, ["filed", "served"]);
}

#[test]
fn a_slot_that_is_created_as_waltee_starts_gets_nothing_from_before() {
    let primary = primary(NEWEST);
    let mut waltee = Waltee::start(&primary);
    waltee.wait_until_decoded(&primary);
    waltee.stop();
    enter(&primary, "earlier");

    // The port is served a round trip before the receiver has its stream.
    let link = Wan::slow(&primary, 1 << 30, Duration::from_millis(100));
    waltee.set("primary", link.conninfo());
    waltee.start_again();
    waltee.logical().create_slot("new", "test_decoding");
    enter(&primary, "later");
    assert_eq!(consume(&waltee, "new", primary.flush()), ["later"]);
}

#[test]
fn a_copy_of_the_primary_that_went_its_own_way_is_refused() {
    let mut primary = primary(NEWEST);
    let mut copy = primary.backup(&primary, &[]);
    let mut waltee = Waltee::start(&primary);
    primary.write_filings(4);
    primary.wait_until_acknowledged();
    waltee.stop();
    primary.stop();

    copy.start_again();
    waltee.set("primary", copy.conninfo());
    waltee.start_again();
    waltee.wait_for_log("before the spool's");
    copy.write_filings(6);
    waltee.wait_for_log("differs from the spool's");
    waltee.assert_spool_matches(&primary);
}
