//! Sources of mixed majors under load, through crashes of both sides.

use super::*;

/// pgbench keeps these equal in every transaction, so no reader may ever see them differ.
const TORN: &str = "SELECT count(*) FROM \
    (SELECT county, sum(bbalance) FROM pgbench_branches GROUP BY 1) b JOIN \
    (SELECT county, sum(tbalance) FROM pgbench_tellers GROUP BY 1) t USING (county) \
    WHERE b.sum <> t.sum";

#[test]
fn three_majors_under_pgbench_merge_exactly_through_crashes_ddl_and_truncate() {
    let primaries = [
        Cluster::builder().major(OLDEST),
        Cluster::builder().wal2json(),
        Cluster::builder().major(NEWEST),
    ];
    let primaries = primaries.map(|builder| {
        let primary = builder.start();
        run(primary.program("pgbench").args(["--initialize", "--quiet"]));
        primary
    });
    let central = Cluster::builder().major(NEWEST_SERVER).start();
    let mut hub = Hub::new(primaries, central).with_standbys();
    let load = |county: &County| {
        let mut pgbench = county.primary.program("pgbench");
        // In the simple protocol, statements outlive the changes of type below.
        Process::spawn(pgbench.args(["--no-vacuum", "--client=2", "--rate=100", "--time=3600"]))
    };
    let mut loads: Vec<_> = hub.counties.iter().map(load).collect();
    hub.add_target("cir", BY_COUNTY);
    hub.start();
    hub.wait_for_state("cir", "dane", "copying");
    hub.kill();
    hub.start();
    hub.settle("cir");

    let migrations = [
        "ALTER TABLE pgbench_tellers ADD window_no int DEFAULT 7",
        "ALTER TABLE pgbench_history RENAME filler TO remark; TRUNCATE pgbench_history",
        "ALTER TABLE pgbench_history ALTER delta TYPE bigint USING delta * 2",
    ];
    let mut random = rng();
    for round in 0..scaled(3).max(3) {
        for (number, county) in hub.counties.iter().enumerate() {
            match round < 3 {
                true => county.primary.sql(migrations[(round + number) % 3]),
                false => county.primary.sql("TRUNCATE pgbench_history"),
            };
        }
        for _ in 0..random.usize(5..30) {
            assert_central(&hub, TORN, "0");
        }
        if round % 2 == 0 {
            hub.kill();
            hub.start();
        } else {
            hub.central.crash();
            hub.central.start_again();
        }
        assert_central(&hub, TORN, "0");
    }
    hub.settle("cir");
    assert!(loads.iter_mut().all(Process::is_running));
    drop(loads);
    for county in &hub.counties {
        let busy = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'pgbench'";
        county.primary.wait_for_value(busy, "0");
    }
    hub.settle("cir");
    hub.assert_merged("pgbench_accounts", "aid, bid, abalance, filler");
    hub.assert_merged("pgbench_branches", "bid, bbalance, filler");
    hub.assert_merged("pgbench_tellers", "tid, bid, tbalance, filler, window_no");
    hub.assert_merged("pgbench_history", "tid, bid, aid, delta, mtime, remark");
    let key = "SELECT pg_get_constraintdef(oid) FROM pg_constraint \
        WHERE conrelid = 'pgbench_accounts'::regclass AND contype = 'p'";
    assert_central(&hub, key, "PRIMARY KEY (county, aid)");
}

#[test]
fn a_target_that_is_down_holds_the_log_and_delays_no_other() {
    let mut hub = hub(1);
    let mut other = Cluster::start();
    hub.source_keys = "keep_history = '0'".into();
    hub.add_target("cir", "copy = false");
    hub.sections += &format!(
        "[targets.away]\nkind = 'postgres'\nconninfo = '{}'\ndatabase = 'postgres'\ncopy = false",
        other.conninfo()
    );
    other.stop();
    hub.start();
    hub.wait_for_state("away", "dane", "waiting: cannot connect to the target");
    dane(&hub).sql(&format!("{CASES}; INSERT INTO cases VALUES (1, 'open')"));
    hub.settle("cir");
    assert_central(&hub, "TABLE cases", "1|open");

    hub.kill();
    hub.start();
    let mut slots = waltee_command();
    let slots = run(slots
        .args(["slot", "list", "--data-dir"])
        .arg(hub.data_dir()));
    assert!(slots.contains("target_away"), "{slots}");
    other.start_again();
    other.wait_for_value("SELECT to_regclass('cases') IS NOT NULL", "t");
    assert_eq!(other.sql("TABLE cases").text(), "1|open");
}

#[test]
fn a_target_stops_at_a_table_where_it_cannot_tell_its_rows_from_those_of_another() {
    for (keys, source) in [(BY_COUNTY, 0), ("", 1)] {
        let mut hub = hub(source + 1);
        let name = hub.counties[source].name;
        hub.add_target("cir", &format!("{keys}\ncopy = false\nsources = 'dane'"));
        hub.start();
        dane(&hub).sql(&format!("{CASES}; INSERT INTO cases VALUES (1, 'open')"));
        hub.settle_one("cir", &hub.counties[0]);
        hub.stop();
        hub.add_target("late", &format!("{keys}\ncopy = false\nsources = '{name}'"));
        hub.start();
        hub.settle_one("late", &hub.counties[source]);
        let change = ["INSERT INTO cases VALUES (2, 'open')", CASES][source];
        hub.counties[source].primary.sql(change);
        let line = hub.wait_for_state("late", name, "stopped");
        assert!(line.contains("by target cir for source dane"), "{line}");
        assert_central(&hub, "SELECT status FROM cases WHERE case_no = 1", "open");
    }
}
