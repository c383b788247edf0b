//! `spare_of`: what a spare takes, what waits for it, and who is refused.

use std::path::Path;

use nix::sys::signal::Signal;

use super::*;

const OWNERS: &str = "SELECT count(*) FROM pg_replication_slots WHERE slot_name ~ '^waltee_owner_'";
/// Requests of a spare, in postcard's encoding.
const JOIN: [u8; 2] = [1, 7];
const COPY: [u8; 1] = [2];
const FOLLOW: [u8; 1] = [3];

/// A primary, its waltee with an entry that the slot `queue` has yet to confirm, and a second
/// waltee that has not started.
fn county(cluster: ClusterBuilder) -> (Cluster, Waltee, Waltee) {
    let primary = cluster.start();
    primary.sql(DOCKET);
    let (first, spare) = (Waltee::start(&primary), Waltee::builder(&primary));
    Format::test_decoding().create_slot(&first, "queue");
    primary.sql(Filing::ONE);
    (primary, first, spare.stopped())
}

fn wait_until_sound(waltee: &Waltee) {
    wait_for_status(&waltee.data_dir(), "no faults", |status| {
        status["sources"][0]["health"] == "ok" && status["sources"][0]["streaming"] == true
    });
}

#[test]
fn a_late_spare_has_the_values_pages_and_names_that_a_lagging_slot_needs() {
    let (primary, mut first, mut spare) = county(Cluster::builder());
    primary.sql("CREATE TABLE sealed (note text)");
    for waltee in [&mut first, &mut spare] {
        waltee.set("toast", "fill");
        waltee.set("old_rows", "full");
        waltee.set("keep_history", "0");
        waltee.set("exclude", vec!["public.sealed"]);
    }
    first.restart();
    let mut expected = vec![outdate_a_value(&primary, &mut first)];
    primary.sql("ALTER TABLE sealed RENAME TO renamed; INSERT INTO renamed VALUES ('secret')");
    let mut open = primary.connect();
    open.sql("BEGIN; INSERT INTO docket VALUES (7, 'open')");
    first.wait_until_decoded(&primary);
    first.restart();

    start_spare(&mut spare, &first);
    assert_eq!(primary.walsenders().len(), 1);
    let refusal = spare.login().physical().try_connect().unwrap_err();
    assert!(refusal.message.contains("is a spare"), "{refusal}");
    let refusal = run_failing(&mut spare.tool(&["slot", "drop", "queue"]));
    assert!(refusal.contains("run this there"), "{refusal}");
    expected.push(renumber(&primary, 200));
    primary.sql("ALTER TABLE renamed RENAME TO hidden");
    spare.wait_until_decoded(&primary);
    destroy(&mut first);
    open.sql("COMMIT; INSERT INTO hidden VALUES ('secret')");
    expected.push(renumber(&primary, 400));
    take_over(&mut spare);

    assert!(read_updates(&spare, "queue", &primary) == expected);
    let mut stream = Format::test_decoding().read(&spare, "queue", Lsn(0));
    let units = stream.until(primary.flush());
    assert_eq!(ids_in(&units), [1, 100, 200, 7]);
    assert!(!format!("{units:?}").contains("secret"));
}

#[test]
fn the_primary_keeps_wal_for_a_spare_until_that_has_been_away_too_long() {
    let (primary, mut first, mut spare) = county(Cluster::with_small_segments());
    first.set("keep_history", "0");
    first.restart();
    spare.set("toast", "fill");
    start_spare(&mut spare, &first);
    wait_for_fault(&spare, "spare_unready", "(toast)");
    assert!(run(&mut configured(&spare, &["check"])).contains("(toast)"));
    spare.stop();
    spare.unset("toast");
    let before = primary.flush();
    primary.write_filings(3);
    primary.sql(Filing::ONE);
    assert_eq!(read_ids(&first, "queue", &primary), [1, 2]);
    first.restart();
    wait_for_fault(&first, "spare_absent", "keeps WAL for it");
    assert!(primary.acknowledged() <= before);

    first.set("spare_timeout", "1s");
    first.restart();
    wait_for_fault(&first, "spare_lost", "no longer keeps WAL");
    primary.sql(Filing::ONE);
    let needed = primary.value(&format!("SELECT pg_walfile_name('{before}')"));
    wait_until("both to remove the WAL", || {
        primary.write_filings(1);
        primary.wait_until_acknowledged();
        primary.sql("CHECKPOINT");
        let dirs = [
            primary.data().join("pg_wal"),
            first.source_dir().join("wal"),
        ];
        (dirs.iter()).all(|dir| !dir.join(&needed).exists())
    });

    // It cannot take over now, and leaves the first alone.
    spare.unset("spare_of");
    spare.spawn();
    wait_for_fault(&spare, "spare_unready", "put spare_of back");
    spare.stop();
    first.set("spare_timeout", "10min");
    first.restart();
    start_spare(&mut spare, &first);
    spare.wait_for_log("no longer has the WAL that it lacks");
    wait_until_sound(&first);
    wait_until_sound(&spare);
    destroy(&mut first);
    take_over(&mut spare);
    assert_eq!(read_ids(&spare, "queue", &primary), [3]);
}

#[test]
fn the_old_first_finds_that_it_was_replaced_and_can_become_the_spare() {
    let (mut primary, mut first, mut spare) = county(Cluster::builder());
    let trails = [scratch(), scratch()];
    for (waltee, trail) in [&mut first, &mut spare].into_iter().zip(&trails) {
        let directory = trail.path().display();
        waltee.add_target(
            "trail",
            &format!("kind = 'file'\ndirectory = '{directory}'"),
        );
    }
    first.restart();
    first.wait_for_target("streaming");
    start_spare(&mut spare, &first);
    assert!(files_under(trails[1].path()).is_empty());

    // It is frozen, as a machine that has lost its power seems to the primary.
    first.process().signal(Signal::SIGSTOP);
    take_over(&mut spare);
    primary.sql(Filing::ONE);
    assert_eq!(read_ids(&spare, "queue", &primary), [1, 2]);
    first.kill();
    std::fs::remove_dir_all(trails[0].path().join("default")).unwrap();
    spare.stop();
    primary.stop();
    first.start_again();
    wait_for_fault(&first, "spare_absent", "the spare is away");
    wait_for_status(&first.data_dir(), "the doubt", |status| {
        status.to_string().contains("no target runs")
    });
    primary.start_again();
    wait_for_fault(&first, "replaced", "set spare_of");
    assert!(first.login().physical().try_connect().is_err());
    assert!(files_under(trails[0].path()).is_empty());
    assert!(run_failing(&mut configured(&first, &["check"])).contains("has taken over"));

    // The two change places again, while both run.
    spare.start_again();
    first.set("spare_of", spare.conninfo());
    run(&mut configured(&first, &["reload"]));
    first.wait_for_log("as its spare");
    primary.sql(Filing::ONE);
    take_over(&mut first);
    wait_for_fault(&spare, "replaced", "writes to no target");
    assert_eq!(read_ids(&first, "queue", &primary), [3]);
    first.wait_for_target("streaming");
    assert_eq!(primary.value(OWNERS), "1");
}

#[test]
fn a_frozen_first_holds_up_no_target_and_writes_to_none_when_it_thaws() {
    let (primary, mut first, mut spare) = county(Cluster::builder());
    let (central, shared, own) = (Cluster::start(), scratch(), [scratch(), scratch()]);
    let files = |dir: &Path| format!("kind = 'file'\ndirectory = '{}'", dir.display());
    let audit = format!(
        "kind = 'postgres'\nmode = 'history'\nconninfo = '{}'",
        central.conninfo()
    );
    for (waltee, own) in [&mut first, &mut spare].into_iter().zip(&own) {
        waltee.add_target("audit", &audit);
        waltee.add_target("shared", &files(shared.path()));
        waltee.add_target("own", &files(own.path()));
    }
    let filed = |dir: &Path| {
        let texts = files_under(dir)
            .into_iter()
            .filter_map(|it| std::fs::read_to_string(it).ok());
        texts
            .map(|it| it.matches("\"table\":\"docket\"").count())
            .sum::<usize>()
    };
    first.restart();
    wait_until("all targets to stream", || {
        first
            .wait_for_target("streaming")
            .matches("streaming")
            .count()
            == 3
    });
    start_spare(&mut spare, &first);

    first.process().signal(Signal::SIGSTOP);
    primary.sql(Filing::ONE);
    take_over(&mut spare);
    let audited =
        "SELECT string_agg(new_row->>'id', ' ') FROM waltee.history WHERE table_name = 'docket'";
    central.wait_for_value(audited, "2");
    spare.wait_for_target("is locked by another target");
    first.process().signal(Signal::SIGCONT);
    wait_for_fault(&first, "replaced", "writes to no target");
    assert_eq!(filed(own[0].path()), 0);
    wait_until("the feeds", || {
        filed(shared.path()) == 1 && filed(own[1].path()) == 1
    });
    assert_eq!(central.value(audited), "2");
}

#[test]
fn a_spare_that_was_away_takes_the_rest_from_the_primary_unless_it_was_retired() {
    let (primary, mut first, mut spare) = county(Cluster::with_small_segments());
    start_spare(&mut spare, &first);
    spare.stop();
    primary.sql(Filing::ONE);
    primary.write_filings(3);
    first.wait_until_decoded(&primary);
    primary.sql("CHECKPOINT");
    primary.sql("CHECKPOINT");
    destroy(&mut first);
    spare.unset("spare_of");
    spare.start_again();
    assert_eq!(read_ids(&spare, "queue", &primary), [1, 2]);

    start_spare(&mut first, &spare);
    first.stop();
    // After a takeover the primary names its owner for good, so this stands for a first retirement.
    run(&mut spare.tool(&["slot", "drop", "waltee_spare"]));
    primary.sql(&OWNERS.replace("count(*)", "pg_drop_replication_slot(slot_name)"));
    first.unset("spare_of");
    first.spawn();
    wait_for_fault(&first, "spare_unready", "it was retired");
    primary.sql(Filing::ONE);
    assert_eq!(read_ids(&spare, "queue", &primary), [3]);
}

#[test]
fn a_first_that_has_lost_its_files_takes_nothing_from_its_spare() {
    let (primary, mut first, mut spare) = county(Cluster::builder());
    start_spare(&mut spare, &first);
    let mut second = Waltee::builder(&primary)
        .set("spare_of", first.conninfo())
        .stopped();
    second.spawn();
    wait_for_fault(&second, "spare_unready", "has a spare already");
    second.stop();

    destroy(&mut first);
    let drop_slot = wait_for("the refusal", || {
        let refusal = first.refusal();
        Some(
            refusal
                .split_once("afresh run ")?
                .1
                .split_once(" there")?
                .0
                .to_owned(),
        )
    });
    primary.wait_for_value("SELECT count(*) FROM pg_stat_replication", "0");
    primary.sql(&drop_slot);
    first.start_again();
    wait_for_fault(&spare, "spare_unready", "has started afresh");
    assert!(spare.source_dir().join("slots/queue").exists());

    // The spare is given up for a new one, which is then retired.
    spare.stop();
    start_spare(&mut second, &first);
    assert_eq!(primary.value(OWNERS), "1");
    second.stop();
    run(&mut first.tool(&["slot", "drop", "waltee_spare"]));
    primary.wait_for_value(OWNERS, "0");
    primary.wait_until_acknowledged();
    wait_until_sound(&first);
}

#[test]
fn a_spare_follows_a_failover_and_an_upgrade() {
    let (mut primary, mut first, mut spare) = county(Cluster::builder().major(majors()[0]));
    let mut promoted = primary.standby(&first);
    for waltee in [&mut first, &mut spare] {
        waltee.set("primary", either(&primary, &promoted) + " user=postgres");
    }
    first.restart();
    start_spare(&mut spare, &first);
    promoted.catch_up_with(&primary);
    primary.stop();
    promoted.promote();
    promoted.sql(Filing::ONE);
    spare.wait_until_decoded(&promoted);
    assert_eq!(promoted.value(OWNERS), "1");

    promoted.stop();
    let mut new = promoted.upgrade(Cluster::builder().fresh(), &[]);
    new.start_again();
    new.sql(Filing::ONE);
    let refusal = run_failing(&mut configured(&spare, &["adopt"]));
    assert!(refusal.contains("on its first"), "{refusal}");
    run(&mut configured(&first, &["adopt"]));
    wait_until("the spare's second copy", || {
        let log = spare.log();
        (log.split_once("adopted another cluster")).is_some_and(|it| it.1.contains("as its spare"))
    });
    destroy(&mut first);
    new.sql(Filing::ONE);
    take_over(&mut spare);
    assert_eq!(read_ids(&spare, "queue", &new), [1, 2, 3, 4]);
    assert!(spare.source_dir().join("ancestry").exists());
}

#[test]
fn slots_stop_if_the_primary_failed_over_where_the_spare_could_not_see() {
    let (mut primary, mut first, mut spare) = county(Cluster::builder());
    let promoted = primary.standby(&first);
    first.set("standby", promoted.conninfo());
    start_spare(&mut spare, &first);
    promoted.catch_up_with(&primary);
    first.kill();
    primary.crash();
    promoted.promote();
    promoted.sql(Filing::ONE);
    spare.set("primary", promoted.conninfo());
    take_over(&mut spare);
    wait_for_fault(&spare, "slot_orphaned", "waltee slot resume queue");
    run(&mut spare.tool(&["slot", "resume", "queue"]));
    assert_eq!(read_ids(&spare, "queue", &promoted), [1, 2]);

    // The power returns to the county and the first, which the county still names.
    primary.start_again();
    wait_until("the first to ask the promoted standby", || {
        first.spawn();
        let status = wait_for_status(&first.data_dir(), "its verdict", |status| {
            status["sources"][0]["streaming"] == true || status.to_string().contains("replaced")
        });
        first.kill();
        status.to_string().contains("replaced")
    });
}

/// Joins as a spare does, and goes no further.
fn join(first: &Waltee) -> Client {
    let mut spare = first.login().physical().connect();
    let command = format!("WALTEE_SPARE '{}'\0", env!("CARGO_PKG_VERSION"));
    spare.send(b'Q', command.as_bytes()).unwrap();
    assert_eq!(spare.receive().unwrap().0, b'W');
    spare.send(b'd', &JOIN).unwrap();
    assert_eq!(spare.receive().unwrap().0, b'd');
    spare
}

#[test]
fn a_spare_is_retired_however_soon_its_slot_is_dropped() {
    let primary = Cluster::start();
    let first = Waltee::start(&primary);
    let mut operator = first.login().physical().connect();
    for retired in 1..=5 {
        let mut spare = join(&first);
        operator.sql("DROP_REPLICATION_SLOT waltee_spare");
        wait_until("the spare's retirement", || {
            first.log().matches("the spare is retired").count() == retired
        });
        assert_eq!(primary.value(OWNERS), "0");

        // It could not take over now, so it gets nothing until it has joined again.
        spare.send(b'd', &[COPY, FOLLOW][retired % 2]).unwrap();
        assert_eq!(spare.receive().unwrap().0, b'E');
        while spare.receive().is_ok() {}
    }
}

#[test]
fn a_retirement_that_the_primary_refuses_is_tried_again() {
    let primary = Cluster::start();
    let mut first = Waltee::start(&primary);
    drop(join(&first));
    let owner = primary.value(&OWNERS.replace("count(*)", "slot_name"));
    let command = format!("START_REPLICATION SLOT {owner} {}", primary.flush());
    let in_use = primary.login().physical().connect().stream(&command);

    run(&mut first.tool(&["slot", "drop", "waltee_spare"]));
    wait_for_fault(&first, "spare_unready", "is active for PID");
    drop(in_use);
    primary.wait_for_value(OWNERS, "0");
    wait_until_sound(&first);

    // This is what a first leaves that dies between its claim and its record of a new spare.
    first.stop();
    primary.sql(&format!(
        "SELECT pg_create_physical_replication_slot('{owner}')"
    ));
    first.start_again();
    primary.wait_for_value(OWNERS, "0");
}

#[test]
fn the_owner_is_named_as_soon_as_the_primary_has_room_for_its_slot() {
    let primary = Cluster::builder().setting("max_replication_slots", "2");
    let (primary, mut first, mut spare) = county(primary);
    start_spare(&mut spare, &first);
    first.stop();
    primary.sql(&OWNERS.replace("count(*)", "pg_drop_replication_slot(slot_name)"));
    primary.sql("SELECT pg_create_physical_replication_slot('other')");
    first.start_again();
    wait_for_fault(&first, "spare_unready", "max_replication_slots");

    primary.sql("SELECT pg_drop_replication_slot('other')");
    wait_until_sound(&first);
    destroy(&mut first);
    take_over(&mut spare);
    assert_eq!(read_ids(&spare, "queue", &primary), [1]);
}
