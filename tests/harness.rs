//! The harness must see differences, or no other test means anything. Native slots stand on both
//! sides here.

use crate::support::*;

#[test]
fn two_native_slots_agree_across_a_crash() {
    for major in majors() {
        let mut primary = Cluster::builder().major(major).start();
        primary.sql("CREATE PUBLICATION everything FOR ALL TABLES");
        let formats = [Format::test_decoding(), Format::pgoutput("everything")];
        let all_twins = formats.map(|format| Twins::new(&primary, &primary, format));
        primary.script(
            "CREATE TYPE stage AS ENUM ('filed');
             CREATE TABLE cases (id int PRIMARY KEY, stage stage);
             INSERT INTO cases VALUES (1, 'filed');
             TRUNCATE cases;",
        );
        primary.crash();
        primary.start_again();

        for mut twins in all_twins {
            assert_eq!(twins.assert_same().len(), 6);
            assert_eq!(twins.assert_same_or_silent(), []);
        }
    }
}

#[test]
fn a_missing_transaction_is_a_difference() {
    let primary = Cluster::start();
    primary.sql("CREATE TABLE cases (id int)");
    let mut twins = Twins::new(&primary, &primary, Format::test_decoding());
    primary.sql("INSERT INTO cases VALUES (1)");
    let (slot, end) = (&twins.slot, primary.flush());
    primary.sql(&format!(
        "SELECT pg_replication_slot_advance('{slot}', '{end}')"
    ));

    let report = twins.open().catch_up(drop).unwrap_err();
    assert!(report.contains("waltee: None"), "{report}");
}

#[test]
fn bytes_positions_and_definitions_all_count() {
    let primary = Cluster::start();
    primary.sql("CREATE TABLE cases (id int); CREATE PUBLICATION everything FOR ALL TABLES");
    let format = Format::pgoutput("everything");
    let start = format.create_slot(&primary, "reader");
    primary.script(
        "INSERT INTO cases VALUES (1);
         ALTER TABLE cases RENAME id TO number;
         INSERT INTO cases VALUES (1);
         INSERT INTO cases VALUES (2);",
    );
    let units = format
        .read(&primary, "reader", start)
        .until(primary.flush());
    let inserts: Vec<_> = units.iter().map(|unit| &unit.messages[1]).collect();

    let differs_with = |change: &dyn Fn(&mut Message)| {
        let mut changed = units[0].clone();
        change(&mut changed.messages[1]);
        difference(Some(&units[0]), Some(&changed)).is_some()
    };
    assert!(!differs_with(&|m| m.data = inserts[1].data.clone()));
    assert!(differs_with(&|m| m.data = inserts[2].data.clone()));
    assert!(differs_with(&|m| m.lsn = inserts[1].lsn));
    assert!(differs_with(
        &|m| m.definitions = inserts[1].definitions.clone()
    ));
}

#[test]
fn a_standby_follows_and_is_promoted() {
    let primary = Cluster::start();
    let standby = primary.standby(&primary);
    primary.sql("CREATE TABLE cases AS SELECT 7 AS id");
    standby.catch_up_with(&primary);
    standby.promote();
    assert_eq!(standby.value("DELETE FROM cases RETURNING id"), "7");
}
