//! What the trail lacks is an entry, and no answer is given across it.

use super::*;

const CASES: &str =
    "CREATE TABLE cases (id int PRIMARY KEY, fee int); CREATE TABLE rooms (id int PRIMARY KEY)";

fn case(audit: &mut Audit, id: u32) -> Sample {
    audit.sample("cases", &format!(r#"{{"id": {id}}}"#))
}

#[test]
fn a_skip_a_rewrite_and_a_gap_are_entries_and_end_what_is_known() {
    let mut audit = Audit::start("SELECT", "");
    audit.source.sql(&format!(
        "{CASES}; INSERT INTO cases VALUES (1, 1), (2, 2); INSERT INTO rooms VALUES (1)"
    ));
    let mut known = vec![case(&mut audit, 1), case(&mut audit, 9)];
    audit
        .hub
        .central
        .sql("ALTER TABLE waltee.history ADD CHECK (new_row ->> 'fee' <> '666')");
    audit.source.sql("UPDATE cases SET fee = 666 WHERE id = 1");
    audit.hub.wait_for_state("audit", "dane", "stopped");
    run(&mut audit.hub.target("skip audit --source dane"));
    audit.source.sql("UPDATE cases SET fee = 3 WHERE id = 2");
    let skipped = case(&mut audit, 1);
    known.extend([case(&mut audit, 2), audit.sample("rooms", r#"{"id": 1}"#)]);
    audit
        .source
        .sql("ALTER TABLE cases ALTER fee TYPE bigint USING fee + 1");
    let rewritten = case(&mut audit, 2);
    audit.source.sql("INSERT INTO rooms VALUES (3)");
    audit.settle();

    // The target goes on from a later position than the trail's.
    audit.hub.stop();
    audit.source.sql("DELETE FROM rooms");
    let (lost, end) = (
        audit.sample("rooms", r#"{"id": 1}"#),
        audit.hub.counties[0].primary.flush(),
    );
    audit
        .hub
        .central
        .sql(&format!("UPDATE waltee.positions SET lsn = '{end}'"));
    audit.source.sql("INSERT INTO rooms VALUES (2)");
    known.push(audit.sample("rooms", r#"{"id": 2}"#));
    audit.hub.start();
    audit.settle();

    audit.assert_knows(&known);
    audit.assert_doubts(&skipped, "was skipped");
    audit.assert_doubts(&rewritten, "was rewritten");
    audit.assert_doubts(&lost, "has a gap");
    assert_eq!(
        audit.entries(
            "operation, detail -> 'tables'",
            "row_key IS NULL AND operation <> 'table_created'"
        ),
        "skipped|[\"public.cases\"]\ncolumn_retyped|\ntable_rewritten|\ngap|"
    );
}

#[test]
fn what_a_failover_took_back_is_an_entry_and_counts_no_longer() {
    let mut audit = Audit::start(
        &format!("{CASES}; INSERT INTO cases VALUES (1, 1), (2, 2)"),
        "baseline = true",
    );
    let mut known = vec![case(&mut audit, 1)];
    let county = &mut audit.hub.counties[0];
    let mut heir = county.standby.take().unwrap();
    heir.catch_up_with(&county.primary);
    heir.stop();
    let orphan = audit.source.value("ALTER TABLE cases RENAME fee TO cost; UPDATE cases SET cost = 0 WHERE id = 1 RETURNING xmin");
    let undone = case(&mut audit, 1);
    audit.settle();
    audit.hub.stop();
    heir.start_again();
    heir.promote();
    audit.source = heir.connect();
    audit.hub.counties[0].primary = heir;
    audit.hub.sections = audit.hub.sections.replace("baseline = true", "");
    audit.source.sql("UPDATE cases SET fee = 20 WHERE id = 2");
    known.extend([case(&mut audit, 1), case(&mut audit, 2)]);
    audit.hub.start();
    audit.hub.wait_for_state("audit", "dane", "stopped");
    run(&mut audit.hub.target("skip audit --source dane"));
    // The old timeline's position may lie beyond the new one's end.
    let resumed = "SELECT count(*) FROM waltee.history WHERE new_row ->> 'fee' = '20'";
    audit.hub.central.wait_for_value(resumed, "1");
    audit.assert_knows(&known);
    audit.assert_doubts(&undone, "a failover has taken back");
    assert_eq!(audit.entries("xid", "operation = 'taken_back'"), orphan);
}

#[test]
fn the_end_of_an_old_timeline_is_not_taken_for_the_present() {
    let primary = Cluster::with_small_segments().setting("wal_keep_size", "1GB");
    let (mut primary, central) = (primary.start(), Cluster::start());
    let conninfo = central.conninfo();
    let keys = format!(
        "kind = 'postgres'\nmode = 'history'\nconninfo = '{conninfo}'\ntables = ['public.cases']"
    );
    primary.sql(CASES);
    let mut waltee = Waltee::builder(&primary).target("audit", &keys).start();
    let heir = primary.standby(&primary);
    waltee.wait_for_target("streaming");
    waltee.stop();
    primary.write_filings(6);
    heir.catch_up_with(&primary);
    primary.stop();
    heir.promote();
    heir.write_filings(3);
    heir.sql("INSERT INTO cases VALUES (1, 1)");
    let now = heir.value("SELECT clock_timestamp()");

    let link = Wan::slow(&heir, 20_000_000, std::time::Duration::ZERO);
    waltee.set("primary", link.conninfo());
    waltee.start_again();
    let inserts = format!(
        "SELECT (SELECT count(*) FROM waltee.history WHERE operation = 'insert') \
         FROM waltee.history_trails WHERE complete_until >= '{now}'"
    );
    let found = wait_for("the trail to be complete", || {
        Some(central.sql(&inserts).text()).filter(|it| !it.is_empty())
    });
    assert_eq!(found, "1");
}

#[test]
fn a_change_to_a_large_object_is_an_entry_even_where_it_is_not_decoded() {
    let mut audit = Audit::start(CASES, "");
    let file = |id| format!("INSERT INTO cases VALUES ({id}, lo_from_bytea({id}, 'scan')::int)");
    audit.source.sql(&file(101));
    audit.settle();
    audit.hub.stop();
    audit.hub.source_keys = "large_objects = true".into();
    audit.hub.start();
    audit
        .source
        .sql(&format!("{}; SELECT lo_unlink(101)", file(102)));
    audit.settle();
    assert_eq!(
        audit.entries(
            "operation, detail - 'cause'",
            "operation <> 'table_created'"
        ),
        r#"lo_changed|{}
insert|
lo_create|{"oid": 102}
lo_write|{"oid": 102, "length": 4, "offset": 0}
insert|
lo_unlink|{"oid": 101}"#
    );
    // The unnumbered event leaves the insert the position that it has in a feed.
    assert_eq!(audit.entries("ordinal", "new_row ->> 'id' = '101'"), "1");
}

#[test]
fn a_baseline_follows_whatever_changes_rows_without_telling_them() {
    let mut audit = Audit::start(
        "CREATE TYPE mood AS ENUM ('calm'); CREATE UNLOGGED TABLE rooms (id int PRIMARY KEY, fee int);
         CREATE TABLE cases (id int PRIMARY KEY, mood mood); INSERT INTO cases VALUES (1, 'calm'); INSERT INTO rooms VALUES (1, 1)",
        "baseline = true",
    );
    let mut known = Vec::new();
    for sql in [
        "ALTER TYPE mood RENAME VALUE 'calm' TO 'still'",
        "ALTER TABLE cases ADD fee serial",
    ] {
        audit.source.sql(sql);
        known.push(case(&mut audit, 1));
        audit.settle();
    }
    audit
        .source
        .sql("ALTER TABLE cases REPLICA IDENTITY NOTHING; UPDATE cases SET id = 2");
    let unidentified = case(&mut audit, 1);
    audit.settle();
    audit
        .source
        .sql("ALTER TABLE cases REPLICA IDENTITY DEFAULT; ALTER TABLE rooms SET LOGGED");
    known.extend([
        case(&mut audit, 1),
        case(&mut audit, 2),
        audit.sample("rooms", r#"{"id": 1}"#),
    ]);
    audit.settle();
    audit.assert_knows(&known);
    audit.assert_doubts(&unidentified, "do not tell their rows");
}

#[test]
fn a_table_that_it_has_not_seen_whole_is_not_taken_for_empty() {
    let mut audit = Audit::start(&format!("{CASES}; INSERT INTO cases VALUES (1, 1)"), "");
    audit.source.sql("INSERT INTO rooms VALUES (1)");
    let (unseen, at) = (case(&mut audit, 1), audit.now());
    audit.source.sql("ALTER TABLE cases RENAME TO archive; CREATE TABLE cases (LIKE archive INCLUDING ALL); CREATE TABLE fresh (LIKE cases INCLUDING ALL)");
    let mut absent = Sample {
        at,
        ..audit.sample("fresh", r#"{"id": 1}"#)
    };
    audit.assert_knows([&absent]);
    audit.assert_doubts(&unseen, "in the trail only since");
    audit.source.sql("DROP TABLE fresh");
    absent.at = audit.now();
    audit.assert_knows([&absent]);

    audit.hub.stop();
    audit.source.sql(
        "CREATE TABLE fees (id int PRIMARY KEY) PARTITION BY LIST (id); CREATE TABLE fees_1 PARTITION OF fees FOR VALUES IN (1);
         CREATE UNLOGGED TABLE fees_2 PARTITION OF fees FOR VALUES IN (2); INSERT INTO fees VALUES (1), (2)",
    );
    audit.hub.sections += "\nbaseline = true\ntables = ['public.f*']\n";
    audit.hub.start();
    audit.settle();
    let [logged, unlogged] = [1, 2].map(|id| audit.sample("fees", &format!(r#"{{"id": {id}}}"#)));
    audit.assert_knows([&logged]);
    audit.assert_doubts(&unlogged, "is unlogged");
    audit.assert_doubts(&absent, "may have taken its name");
}

#[test]
fn a_new_partition_whose_rows_are_in_no_wal_ends_what_is_known_of_absent_rows() {
    let mut audit = Audit::start("SELECT", "");
    audit.source.sql(
        "CREATE EXTENSION file_fdw; CREATE SERVER files FOREIGN DATA WRAPPER file_fdw;
         CREATE UNLOGGED TABLE loose (id int NOT NULL); INSERT INTO loose VALUES (2)",
    );
    for (table, sql) in [
        ("created", "CREATE UNLOGGED TABLE created_2 PARTITION OF created FOR VALUES IN (2); INSERT INTO created VALUES (2)"),
        ("attached", "ALTER TABLE attached ATTACH PARTITION loose FOR VALUES IN (2)"),
        ("nested", "CREATE TABLE nested_2 PARTITION OF nested FOR VALUES IN (2) PARTITION BY LIST (id);
            CREATE UNLOGGED TABLE nested_2_2 PARTITION OF nested_2 DEFAULT; INSERT INTO nested VALUES (2)"),
        ("remote", "CREATE FOREIGN TABLE remote_2 PARTITION OF remote FOR VALUES IN (2) SERVER files OPTIONS (program 'echo 2')"),
    ] {
        audit.source.sql(&format!(
            "CREATE TABLE {table} (id int) PARTITION BY LIST (id);
             CREATE TABLE {table}_1 PARTITION OF {table} (PRIMARY KEY (id)) FOR VALUES IN (1); INSERT INTO {table} VALUES (1)"
        ));
        let absent = audit.sample(table, r#"{"id": 2}"#);
        audit.source.sql(sql);
        let [logged, unlogged] = [1, 2].map(|id| audit.sample(table, &format!(r#"{{"id": {id}}}"#)));
        audit.assert_knows([&absent, &logged]);
        audit.assert_doubts(&unlogged, "is unlogged or foreign");
    }
}
