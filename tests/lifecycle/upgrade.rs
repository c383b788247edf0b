//! `waltee adopt`, and going on without it.

use std::fs;

use super::*;

fn adopt(waltee: &Waltee, options: &[&str]) -> std::process::Command {
    let mut command = configured(waltee, &["adopt", "--source", "default"]);
    command.args(options);
    command
}

fn old_county(cluster: ClusterBuilder) -> (Cluster, Waltee) {
    county(cluster.major(majors()[0]))
}

/// A primary with an entry that the slot `queue` has yet to confirm.
fn county(cluster: ClusterBuilder) -> (Cluster, Waltee) {
    let primary = cluster.start();
    primary.sql(DOCKET);
    let waltee = Waltee::start(&primary);
    Format::test_decoding().create_slot(&waltee, "queue");
    primary.sql(Filing::ONE);
    (primary, waltee)
}

/// Stops `primary`, and starts its upgrade to the newest major on the same port.
fn upgraded(primary: &mut Cluster) -> Cluster {
    primary.stop();
    let mut new = primary.upgrade(Cluster::builder().fresh(), &[]);
    new.start_again();
    new
}

/// Every file of the source but those of the spool, with its content.
fn stored(waltee: &Waltee) -> Vec<(Vec<u8>, std::path::PathBuf)> {
    let mut files = files_under(&waltee.data_dir());
    files.retain(|it| !it.starts_with(waltee.source_dir().join("wal")));
    files
        .into_iter()
        .map(|it| (fs::read(&it).unwrap(), it))
        .collect()
}

/// Takes every kind of consumer through each of the [`majors`]. With `is_running`, waltee stays up
/// and the consumers in the central database fall behind.
fn carry_all_consumers(options: &[&str], is_running: bool) {
    let Centre {
        mut primary,
        mut standby,
        mut waltee,
    } = Centre::of(Cluster::builder().major(majors()[0]));
    primary.sql(&format!(
        "{DOCKET}; CREATE PUBLICATION everything FOR ALL TABLES"
    ));
    primary.sql(Filing::ONE);
    standby.catch_up_with(&primary);
    let mut court = Court::new();
    court.add_targets(&mut waltee);
    run(&mut configured(&waltee, &["reload"]));
    court.wait_until_streaming(&waltee);
    court.subscribe(&format!("host=127.0.0.1 port={}", waltee.port()));
    Format::test_decoding().create_slot(&waltee, "lagging");
    let versions = court.first_versions();

    let mut load = Filing::start(&primary);
    for &major in majors().iter().skip(usize::from(majors().len() > 1)) {
        if is_running {
            court.central.stop();
        }
        primary.sql(Filing::ONE);
        drop(load);
        primary.stop();
        standby.stop();
        if !is_running {
            waltee.stop();
        }
        primary = primary.upgrade(Cluster::builder().fresh().major(major), options);
        primary.start_again();
        load = Filing::start(&primary);
        if is_running && majors().len() > 1 {
            wait_for_fault(&waltee, "primary_upgraded", "waltee adopt --source default");
        }
        assert!(run(&mut adopt(&waltee, &[])).contains("slots and targets carried over: 6"));
        match is_running {
            true => court.central.start_again(),
            false => waltee.start_again(),
        }
        let mut next = primary.backup(&waltee, &["--write-recovery-conf"]);
        next.swap_ports(&mut standby);
        standby = next;
        standby.start_again();
        standby.set("hot_standby_feedback", "on");
    }
    drop(load);

    let all = entries(&primary);
    assert_eq!(read_ids(&waltee, "lagging", &primary), all[1..]);
    court.assert_logged(&all[1..]);
    court.assert_mirrored(&primary);
    assert_eq!(court.first_versions(), versions);
    assert_eq!(court.central.value("SELECT count(*) FROM waltee.gaps"), "0");
    let upgrades = (majors().len() - 1).max(1);
    let breaks = court.audited_breaks();
    assert!(
        (1..=upgrades).any(|it| breaks == vec!["cluster_adopted"; it].join("\n")),
        "{breaks}"
    );
    assert_eq!(court.audited_entry(2), primary.value("SELECT md5('2')"));
    run(&mut waltee.tool(&["target", "verify", "cir"]));
    let found = run(&mut waltee.tool(&["log", "--table", "docket"]));
    assert_eq!(found.matches("INSERT").count(), all.len(), "{found}");
    let mut twins = Twins::new(&primary, &waltee, Format::pgoutput("everything"));
    primary.sql(Filing::ONE);
    twins.assert_same();
    assert!(!waltee.data_dir().join("default.previous").exists());
}

#[test]
fn every_consumer_goes_on_through_upgrades_by_copy_while_waltee_runs() {
    carry_all_consumers(&[], true);
}

#[test]
fn every_consumer_goes_on_through_upgrades_by_link_while_waltee_is_stopped() {
    carry_all_consumers(&["--link"], false);
}

#[test]
fn writes_and_ddl_from_before_the_adoption_are_decoded_as_natively() {
    assert_adopted_and_decoded_as_natively(majors()[0], Cluster::builder());
}

/// This step changes the layout of checkpoints, of `pg_control` and of multixacts.
#[test]
fn postgres_19_is_adopted_from_18() {
    assert_adopted_and_decoded_as_natively(18, Cluster::builder().major(19));
}

fn assert_adopted_and_decoded_as_natively(from: u32, to: ClusterBuilder) {
    let (mut old, waltee) = county(Cluster::builder().major(from));
    old.sql("CREATE TYPE mood AS ENUM ('calm'); CREATE TABLE gone (m mood, note text)");
    old.stop();
    let mut new = old.upgrade(to.fresh(), &[]);
    new.start_again();
    new.sql("SELECT pg_create_logical_replication_slot('native', 'test_decoding')");
    new.script(
        "INSERT INTO gone VALUES ('calm', 'before'); ALTER TABLE gone RENAME note TO remark;
         ALTER TYPE mood RENAME VALUE 'calm' TO 'still'; INSERT INTO gone VALUES ('still', 'after');
         DROP TABLE gone; CHECKPOINT; VACUUM;
         BEGIN; ALTER TABLE docket DROP entry; ROLLBACK; INSERT INTO docket VALUES (2, 'x');
         ALTER TABLE docket ADD fee int; INSERT INTO docket VALUES (3, 'y', 1);",
    );
    let mut open = new.connect();
    open.sql("BEGIN; CREATE TABLE late (n int); INSERT INTO late VALUES (1)");
    run(&mut adopt(&waltee, &[]));
    open.sql("INSERT INTO late VALUES (2); COMMIT");
    let again = run(&mut adopt(&waltee, &[]));
    assert!(again.contains("already"), "{again}");

    let (end, format) = (new.flush(), Format::test_decoding());
    let ours = format.read(&waltee, "queue", Lsn(0)).until(end);
    let native = format.read(&new, "native", Lsn(0)).until(end);
    assert_eq!(ids_in(&ours), [1, 2, 3]);
    assert_eq!(ours[ours.len() - native.len()..], native);
    let refusal = run_failing(&mut adopt(&waltee, &["--undo"]));
    assert!(refusal.contains("too late"), "{refusal}");
}

#[test]
fn whole_values_and_old_rows_reach_a_lagging_slot_from_both_sides_of_it() {
    let (mut old, mut waltee) = old_county(Cluster::builder());
    waltee.set("toast", "fill");
    waltee.set("old_rows", "full");
    waltee.set("keep_history", "0");
    waltee.restart();
    let mut expected = vec![outdate_a_value(&old, &mut waltee), renumber(&old, 200)];
    let new = upgraded(&mut old);
    expected.push(renumber(&new, 400));
    run(&mut adopt(&waltee, &[]));
    expected.push(renumber(&new, 800));
    new.sql("DELETE FROM docket WHERE id > 1");
    for _checkpoint in 0..2 {
        waltee.wait_until_decoded(&new);
        waltee.restart();
    }
    assert!(read_updates(&waltee, "queue", &new) == expected);

    // Once the slot has passed them, the values of both clusters go.
    read_ids(&waltee, "queue", &new);
    let toast = waltee.source_dir().join("toast");
    wait_until("the values to be freed", || {
        new.sql(Filing::ONE);
        read_ids(&waltee, "queue", &new);
        new.sql("SELECT pg_switch_wal()");
        waltee.wait_until_decoded(&new);
        files_under(&toast).is_empty()
    });
}

#[test]
fn it_refuses_what_it_cannot_prove_and_changes_nothing() {
    let small = || Cluster::builder().initdb("--wal-segsize=1");
    let (mut old, mut waltee) = old_county(small());
    let refuses = |waltee: &Waltee, options: &[&str], words: &str| {
        let before = stored(waltee);
        let refusal = run_failing(&mut adopt(waltee, options));
        assert!(refusal.contains(words), "{refusal}");
        assert!(stored(waltee) == before, "{words}: files have changed");
    };
    waltee.wait_until_decoded(&old);
    waltee.stop();
    refuses(&waltee, &[], "still the cluster that waltee has");
    refuses(&waltee, &["--undo"], "nothing to take back");

    // waltee misses an entry and the shutdown.
    old.sql(Filing::ONE);
    old.stop();
    let mut new = old.upgrade(small().fresh(), &[]);
    new.start_again();
    refuses(&waltee, &[], "--old-wal");
    let old_wal = old.data().join("pg_wal").display().to_string();
    let with_old_wal = ["--old-wal", &old_wal];

    let mut stranger = small().fresh().start();
    stranger.sql(DOCKET);
    waltee.set("primary", stranger.conninfo());
    refuses(&waltee, &with_old_wal, "correct \"primary\"");
    let slots = "SELECT count(*) FROM pg_replication_slots";
    assert_eq!(stranger.value(slots), "0");
    stranger.stop();
    waltee.set("primary", new.conninfo());

    let segment = new.value("SELECT pg_walfile_name(pg_current_wal_lsn())");
    let segment = new.data().join("pg_wal").join(segment);
    new.sql(Filing::ONE);
    new.sql("SELECT pg_switch_wal()");
    new.sql(Filing::ONE);
    let away = new.data().join("away");
    fs::rename(&segment, &away).unwrap();
    refuses(&waltee, &[], "from the archive");
    fs::rename(&away, &segment).unwrap();

    run(&mut adopt(&waltee, &[]));
    waltee.start_again();
    assert_eq!(read_ids(&waltee, "queue", &new), [1, 2, 3, 4]);
}

#[test]
fn it_refuses_the_upgrade_of_a_copy_that_went_its_own_way() {
    let (mut primary, waltee) = old_county(Cluster::builder());
    primary.stop();
    let mut twin = Cluster::start_copy_of(&primary.data());
    primary.start_again();
    primary.wait_for_value("SELECT state FROM pg_stat_replication", "streaming");
    primary.sql("INSERT INTO docket VALUES (2, 'ours')");
    twin.sql("INSERT INTO docket VALUES (2, 'hers')");
    primary.stop();
    twin.stop();
    let mut stranger = twin.upgrade(Cluster::builder(), &[]);
    stranger.swap_ports(&mut primary);
    stranger.start_again();
    let refusal = run_failing(&mut adopt(&waltee, &[]));
    assert!(refusal.contains("is not the old cluster's"), "{refusal}");
}

#[test]
fn it_is_taken_back_and_done_again_after_a_failover() {
    let (mut first, mut waltee) = old_county(Cluster::builder());
    let mut old = first.standby(&waltee);
    old.catch_up_with(&first);
    first.stop();
    old.promote();
    waltee.set("primary", old.conninfo());
    let central = Cluster::start();
    let audit = format!(
        "kind = 'postgres'\nmode = 'history'\nconninfo = '{}'",
        central.conninfo()
    );
    waltee.add_target("audit", &audit);
    waltee.restart();
    waltee.wait_for_target("streaming");
    old.sql(Filing::ONE);

    let mut new = upgraded(&mut old);
    run(&mut adopt(&waltee, &[]));
    let timeline = "SELECT timeline FROM waltee.positions";
    central.wait_for_value(timeline, "1");
    let report = run(&mut adopt(&waltee, &["--undo"]));
    assert!(
        report.contains("went back") && !report.contains("keep it"),
        "{report}"
    );
    assert!(run(&mut adopt(&waltee, &["--undo"])).contains("already"));
    new.stop();
    old.swap_ports(&mut new);
    old.start_again();
    old.sql(Filing::ONE);
    assert_eq!(read_ids(&waltee, "queue", &old), [1, 2, 3]);
    central.wait_for_value(timeline, "2");

    let new = upgraded(&mut old);
    new.sql(Filing::ONE);
    run(&mut adopt(&waltee, &[]));
    assert_eq!(read_ids(&waltee, "queue", &new), [4]);
    let audited = "SELECT string_agg(new_row->>'id', ' ' ORDER BY lsn) FROM waltee.history WHERE table_name = 'docket'";
    central.wait_for_value(audited, "2 3 4");
    let breaks = "SELECT DISTINCT operation FROM waltee.history WHERE table_name = ''";
    assert_eq!(central.value(breaks), "cluster_adopted");
}

#[test]
fn it_is_not_taken_back_past_a_promotion_that_waltee_has_yet_to_follow() {
    let (mut old, mut waltee) = old_county(Cluster::builder());
    let mut new = upgraded(&mut old);
    run(&mut adopt(&waltee, &[]));
    let promoted = new.standby(&new);
    new.wait_until_acknowledged();
    new.stop();
    waltee.stop();
    promoted.promote();
    promoted.sql(Filing::ONE);
    waltee.set("primary", promoted.conninfo());

    let refusal = run_failing(&mut adopt(&waltee, &["--undo"]));
    assert_says(&refusal, &["has been promoted", "start waltee"]);
    waltee.start_again();
    waltee.wait_until_decoded(&promoted);
    assert!(run_failing(&mut adopt(&waltee, &["--undo"])).contains("too late"));
    assert_eq!(read_ids(&waltee, "queue", &promoted), [1, 2]);
}

#[test]
fn a_kill_at_any_moment_of_it_loses_nothing() {
    let (mut old, mut waltee) = old_county(Cluster::builder());
    let new = upgraded(&mut old);
    waltee.stop();
    new.sql(Filing::ONE);
    let (mut rng, mut longest) = (rng(), 10);
    loop {
        let mut attempt = Process::spawn(&mut adopt(&waltee, &[]));
        std::thread::sleep(std::time::Duration::from_millis(
            rng.u64(longest / 2..longest),
        ));
        if !attempt.is_running() && attempt.wait().success() {
            break;
        }
        longest += longest / 4;
        assert!(longest < 60_000, "{}", attempt.log());
    }
    waltee.start_again();
    assert_eq!(read_ids(&waltee, "queue", &new), [1, 2]);
}

#[test]
fn without_the_old_directory_each_kind_of_target_skips_and_records_the_gap() {
    let mut centre = Centre::of(Cluster::builder().major(majors()[0]));
    centre.primary.sql(DOCKET);
    centre.standby.catch_up_with(&centre.primary);
    let (court, waltee) = (Court::new(), &mut centre.waltee);
    court.add_targets(waltee);
    waltee.restart();
    court.wait_until_streaming(waltee);
    centre.primary.sql(Filing::ONE);
    court.assert_logged(&[1]);
    let new = upgraded(&mut centre.primary);
    waltee.stop();
    centre.standby.stop();
    fs::remove_dir_all(waltee.source_dir()).unwrap();
    new.sql("INSERT INTO docket VALUES (100, 'missed'); CHECKPOINT");
    new.sql("CHECKPOINT");
    waltee.start_again();

    wait_until("every target to stop", || {
        let shown = waltee.wait_for_target("stopped");
        shown.matches("waltee target skip").count() == Court::TARGETS.len()
    });
    for target in Court::TARGETS {
        run(&mut waltee.tool(&["target", "skip", target, "--source", "default"]));
    }
    court.wait_until_streaming(waltee);
    new.sql(Filing::ONE);
    court.assert_logged(&[1, 2]);
    (court.central).wait_for_value("SELECT max(id) FROM docket WHERE id < 100", "2");
    let gaps = "SELECT target FROM waltee.gaps WHERE from_lsn < to_lsn ORDER BY 1";
    assert_eq!(court.central.value(gaps), "audit\ncir");
    waltee.restart();
    new.sql(Filing::ONE);
    court.assert_logged(&[1, 2, 3]);
    assert_eq!(court.audited_breaks(), "");
    assert_eq!(court.audited_entry(3), new.value("SELECT md5('3')"));
    for unknown in [1, 100] {
        assert!(court.audited_entry(unknown).contains("has a gap"));
    }
    for lines in court.feeds() {
        assert_eq!(lines.iter().filter(|it| it["op"] == "gap").count(), 1);
    }
}

#[test]
fn a_trail_with_a_baseline_explains_why_it_takes_another() {
    let (mut centre, central) = (
        Centre::of(Cluster::builder().major(majors()[0])),
        Cluster::start(),
    );
    centre.primary.sql(&format!("{DOCKET}; {}", Filing::ONE));
    centre.standby.catch_up_with(&centre.primary);
    let (waltee, conninfo) = (&mut centre.waltee, central.conninfo());
    waltee.add_target(
        "audit",
        &format!("kind = 'postgres'\nconninfo = '{conninfo}'\nmode = 'history'\nbaseline = true"),
    );
    waltee.restart();
    waltee.wait_for_target("streaming");
    let entries = "SELECT string_agg(operation, ' ' ORDER BY operation) FROM waltee.history \
        WHERE table_name = '' OR table_name = 'docket' AND operation = 'baseline'";
    central.wait_for_value(entries, "baseline");
    let new = upgraded(&mut centre.primary);
    waltee.stop();
    centre.standby.stop();
    fs::remove_dir_all(waltee.source_dir()).unwrap();
    new.script("CHECKPOINT; CHECKPOINT;");
    waltee.start_again();
    let mut standby = new.backup(waltee, &["--write-recovery-conf"]);
    standby.swap_ports(&mut centre.standby);
    standby.start_again();
    waltee.wait_for_target("waltee target skip");
    run(&mut waltee.tool(&["target", "skip", "audit", "--source", "default"]));
    new.sql("INSERT INTO tally VALUES (2, 0)");
    central.wait_for_value(entries, "baseline baseline gap");
}
