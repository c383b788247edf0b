//! Stops, and what `waltee target` does about them.

use super::*;

#[test]
fn a_change_that_cannot_be_applied_stops_its_source_until_retry_skip_or_recopy() {
    let mut hub = hub(2).with_standbys();
    everywhere(
        &hub,
        &format!("{CASES}; INSERT INTO cases VALUES (1, 'open')"),
    );
    hub.add_target("cir", BY_COUNTY);
    hub.start();
    hub.settle("cir");
    let refusal = run_failing(&mut hub.target("skip cir --source dane"));
    assert!(refusal.contains("nothing to skip"), "{refusal}");

    hub.central
        .sql("ALTER TABLE cases ADD CONSTRAINT known CHECK (status <> 'lost')");
    hub.stop();
    let xid = dane(&hub).script(
        "INSERT INTO cases VALUES (2, 'open');
        BEGIN; INSERT INTO cases VALUES (3, 'open'); INSERT INTO cases VALUES (4, 'lost') RETURNING xmin; COMMIT;
        INSERT INTO cases VALUES (5, 'open');",
    );
    hub.start();
    let line = hub.wait_for_state("cir", "dane", "stopped");
    let transaction = format!("transaction {} at ", xid.trim());
    for part in [
        &transaction,
        "table public.cases, row (case_no)=(4)",
        "constraint \"known\"",
    ] {
        assert!(line.contains(part), "{line}");
    }
    let of_dane =
        "SELECT string_agg(case_no::text, ' ' ORDER BY case_no) FROM cases WHERE county = 'dane'";
    assert_central(&hub, of_dane, "1 2");
    rock(&hub).sql("INSERT INTO cases VALUES (2, 'open')");
    hub.settle_one("cir", &hub.counties[1]);
    hub.central.sql("ALTER TABLE cases DROP CONSTRAINT known");
    run(&mut hub.target("retry cir"));
    hub.settle("cir");
    hub.assert_merged("cases", "case_no, status");

    hub.central
        .sql("DELETE FROM cases WHERE county = 'dane' AND case_no = 1");
    dane(&hub).script("UPDATE cases SET status = 'closed'; INSERT INTO cases VALUES (6, 'open');");
    let line = hub.wait_for_state("cir", "dane", "stopped");
    assert!(
        line.contains("row (case_no)=(1): the row is not at the target"),
        "{line}"
    );
    let refusal = run_failing(&mut hub.target("skip cir"));
    assert!(
        refusal.contains("choose a source with --source: dane, rock"),
        "{refusal}"
    );
    run(&mut hub.target("skip cir --source dane"));
    hub.settle("cir");
    assert_central(&hub, of_dane, "2 3 4 5 6");
    assert_central(
        &hub,
        "SELECT count(*) FROM cases WHERE status = 'closed'",
        "0",
    );

    let refusal = run_failing(&mut hub.target("recopy cir --source dane --table public.case"));
    assert!(refusal.contains("follows no table"), "{refusal}");
    let refusal = run_failing(&mut hub.target("recopy cir --source dane --table Public.Cases"));
    assert!(refusal.contains("write it as public.cases"), "{refusal}");
    run(&mut hub.target(r#"recopy cir --source dane --table public."cases""#));
    hub.settle("cir");
    hub.assert_merged("cases", "case_no, status");
    run(&mut hub.target("recopy cir --source dane --table public.cases"));
    hub.settle("cir");
    hub.assert_merged("cases", "case_no, status");
}

#[test]
fn a_target_that_was_given_orphans_stops_and_one_that_was_not_goes_on() {
    let mut hub = hub(1).with_standbys();
    let mut other = Cluster::start();
    hub.add_target("cir", "copy = false");
    hub.sections += &format!(
        "[targets.away]\nkind = 'postgres'\nconninfo = '{}'\ndatabase = 'postgres'\ncopy = false",
        other.conninfo()
    );
    hub.start();
    dane(&hub).sql(&format!("{CASES}; INSERT INTO cases VALUES (1, 'shared')"));
    other.wait_for_value("SELECT to_regclass('cases') IS NOT NULL", "t");
    other.stop();
    let promoted = hub.counties[0].standby.take().unwrap();
    promoted.catch_up_with(dane(&hub));
    promoted.promote();
    dane(&hub).sql("INSERT INTO cases VALUES (2, 'orphan')");
    hub.settle("cir");
    hub.stop();

    hub.counties[0].primary = promoted;
    dane(&hub).sql("INSERT INTO cases VALUES (3, 'after')");
    other.start_again();
    hub.start();
    let line = hub.wait_for_state("cir", "dane", "stopped");
    assert!(line.contains("that a failover has undone"), "{line}");
    let statuses = "SELECT string_agg(status, ' ' ORDER BY case_no) FROM cases";
    other.wait_for_value(statuses, "shared after");
    run(&mut hub.target("skip cir"));
    hub.settle("cir");
    assert_central(&hub, statuses, "shared orphan after");
}

#[test]
fn a_target_that_falls_too_far_behind_loses_its_place_and_is_copied_again() {
    let primary = Cluster::with_small_segments().start();
    let mut hub = Hub::new([primary], Cluster::start()).with_standbys();
    hub.source_keys = "max_size = '8MB'".into();
    hub.add_target("cir", BY_COUNTY);
    hub.start();
    dane(&hub).sql(CASES);
    hub.settle("cir");
    hub.central.stop();
    for part in 0..12 {
        dane(&hub).sql(&format!(
            "INSERT INTO cases SELECT {part} * 1000 + n, repeat(md5(n::text), 32) FROM generate_series(1, 1000) n"
        ));
    }
    hub.process().wait_for_log("\"target_cir\" lost its place");
    hub.central.start_again();
    let line = hub.wait_for_state("cir", "dane", "stopped");
    assert!(line.contains("waltee target recopy"), "{line}");
    run(&mut hub.target("recopy cir"));
    hub.settle("cir");
    dane(&hub).sql("DELETE FROM cases WHERE case_no > 10");
    hub.settle("cir");
    hub.assert_merged("cases", "case_no, status");
}

#[test]
fn a_later_format_or_another_source_under_the_same_name_is_refused() {
    let mut hub = streaming(1, "");
    hub.settle("cir");
    for (change, expected) in [
        (
            "UPDATE waltee.format SET version = 3",
            "has format 3, and this waltee knows up to 2",
        ),
        (
            "UPDATE waltee.format SET version = 2; UPDATE waltee.positions SET basis = 'system 1'",
            "was filled from \"system 1\"",
        ),
    ] {
        hub.stop();
        hub.central.sql(change);
        hub.start();
        let line = hub.wait_for_state("cir", "dane", "stopped");
        assert!(line.contains(expected), "{line}");
    }
}

#[test]
fn a_new_copy_is_advised_only_for_a_mirror() {
    let mut hub = hub(1);
    hub.add_target("cir", "copy = false");
    hub.add_target("audit", "mode = 'history'");
    hub.start();
    hub.settle("cir");
    hub.settle("audit");
    hub.stop();
    hub.central
        .sql("UPDATE waltee.positions SET basis = 'system 1'");
    hub.start();
    for (target, advised) in [("cir", true), ("audit", false)] {
        let line = hub.wait_for_state(target, "dane", "stopped");
        assert_eq!(line.contains("waltee target recopy"), advised, "{line}");
    }
}
