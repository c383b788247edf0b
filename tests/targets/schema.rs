//! Schema changes, which counties make on different days.

use super::*;

#[test]
fn counties_get_the_same_migration_on_different_days() {
    let hub = streaming(2, "");
    everywhere(
        &hub,
        "CREATE TABLE cases (case_no int PRIMARY KEY, state varchar(6), fee numeric(4,1), a int, b int);
        INSERT INTO cases VALUES (1, 'open', 1.5, 1, 2);",
    );
    hub.settle("cir");
    let migration = "ALTER TABLE cases ADD court text NOT NULL DEFAULT 'circuit';
        ALTER TABLE cases RENAME state TO status; ALTER TABLE cases ALTER status TYPE varchar(20);
        ALTER TABLE cases ALTER fee TYPE numeric(8,1);
        ALTER TABLE cases RENAME a TO c; ALTER TABLE cases RENAME b TO a; ALTER TABLE cases RENAME c TO b;
        ALTER TABLE cases RENAME TO matters;
        INSERT INTO matters VALUES (2, 'under advisement', 12345.6, 3, 4, 'appeals');
        CREATE TABLE rooms (id int); INSERT INTO rooms VALUES (1); ALTER TABLE rooms RENAME id TO door;
        ALTER TABLE rooms ADD PRIMARY KEY (door); ALTER TABLE rooms RENAME TO courtrooms;
        UPDATE courtrooms SET door = 2;";
    dane(&hub).script(migration);
    hub.settle("cir");
    rock(&hub).script("INSERT INTO cases VALUES (3, 'closed', 2.5, 5, 6); UPDATE cases SET a = 9 WHERE case_no = 1");
    hub.settle("cir");
    assert_county(&hub, &hub.counties[0]);
    assert_county(&hub, &hub.counties[1]);
    let sql = "SELECT county, case_no, state, fee, a, b FROM cases ORDER BY case_no";
    assert_central(&hub, sql, "rock|1|open|1.5|9|2\nrock|3|closed|2.5|5|6");

    rock(&hub).script(migration);
    hub.settle("cir");
    hub.assert_merged("matters", "case_no, status, fee, a, b, court");
    hub.assert_merged("courtrooms", "door");
    assert_eq!(
        columns(&hub, "matters"),
        "county text, case_no integer, fee numeric(8,1), a integer, b integer, court text, status character varying(20)"
    );
    assert_central(&hub, "SELECT to_regclass('cases') IS NULL", "t");
}

#[test]
fn keys_may_differ_between_counties_for_a_while() {
    let hub = streaming(2, "");
    everywhere(
        &hub,
        &format!("{CASES}; INSERT INTO cases VALUES (1, 'open')"),
    );
    hub.settle("cir");
    let key = "SELECT pg_get_constraintdef(oid) FROM pg_constraint WHERE conrelid = 'cases'::regclass AND contype = 'p'";
    let migration = "ALTER TABLE cases ADD year int DEFAULT 2024, DROP CONSTRAINT cases_pkey, ADD PRIMARY KEY (case_no, year);
        INSERT INTO cases VALUES (1, 'new', 2025); UPDATE cases SET status = 'old' WHERE year = 2024;";
    dane(&hub).script(migration);
    hub.settle("cir");
    rock(&hub).sql("UPDATE cases SET status = 'closed'; INSERT INTO cases VALUES (2, 'open')");
    hub.settle("cir");
    hub.assert_merged("cases", "case_no, status");
    assert_central(&hub, key, "");
    rock(&hub).script(migration);
    hub.settle("cir");
    hub.assert_merged("cases", "case_no, status, year");
    assert_central(&hub, key, "PRIMARY KEY (county, case_no, year)");
}

#[test]
fn nothing_is_dropped_unless_configured_and_then_only_after_the_last_county() {
    let mut hub = hub(2);
    let keys = format!("{BY_COUNTY}\ncopy = false");
    hub.add_target("keeping", &format!("{keys}\ntables = ['kept.*']"));
    hub.add_target(
        "dropping",
        &format!("{keys}\ntables = ['gone.*']\nfollow_drops = true"),
    );
    hub.start();
    let in_both = |sql: &str| {
        ["kept", "gone"]
            .map(|schema| sql.replace('@', schema))
            .concat()
    };
    let settle = || ["keeping", "dropping"].map(|target| hub.settle(target));
    everywhere(
        &hub,
        &in_both(
            "CREATE SCHEMA @; CREATE TABLE @.a AS SELECT 1 AS x, 2 AS y; CREATE TABLE @.b AS SELECT 1 AS x;",
        ),
    );
    settle();
    let drops = in_both("ALTER TABLE @.a DROP y; DROP TABLE @.b;");
    dane(&hub).script(&drops);
    settle();
    assert_central(&hub, "TABLE gone.a ORDER BY 1", "dane|1|\nrock|1|2");
    assert_central(&hub, "TABLE gone.b", "rock|1");
    rock(&hub).script(&drops);
    settle();
    assert_eq!(columns(&hub, "gone.a"), "county text, x integer");
    assert_central(&hub, "SELECT to_regclass('gone.b') IS NULL", "t");
    assert_central(&hub, "TABLE kept.a ORDER BY 1", "dane|1|2\nrock|1|2");
    assert_central(&hub, "TABLE kept.b ORDER BY 1", "dane|1\nrock|1");
}

#[test]
fn types_that_no_column_can_share_stop_only_that_county_s_table() {
    let mut hub = hub(2).with_standbys();
    everywhere(
        &hub,
        "CREATE TABLE parties (id int PRIMARY KEY, sealed int); INSERT INTO parties VALUES (1, 1)",
    );
    hub.add_target("cir", BY_COUNTY);
    hub.start();
    hub.settle("cir");
    dane(&hub).sql("ALTER TABLE parties ALTER sealed TYPE bool USING sealed = 1");
    let line = hub.wait_for_state("cir", "dane", "stopped");
    assert!(
        line.contains("\"sealed\" is integer at the target, and boolean at the source"),
        "{line}"
    );
    rock(&hub).sql("INSERT INTO parties VALUES (2, 0)");
    hub.settle_one("cir", &hub.counties[1]);
    hub.central
        .sql("ALTER TABLE parties ALTER sealed TYPE text");
    run(&mut hub.target("retry cir"));
    hub.settle("cir");
    hub.assert_merged("parties", "id, sealed");
}

#[test]
fn without_a_copy_truncate_and_ddl_are_followed_before_any_row_changes() {
    let mut hub = hub(1);
    for table in ["emptied", "extended", "relabelled", "moved", "dropped"] {
        let sql = format!(
            "CREATE TABLE {table} (id int PRIMARY KEY, a text); INSERT INTO {table} VALUES (1, 'x')"
        );
        dane(&hub).sql(&sql);
        hub.central.sql(&sql);
    }
    dane(&hub).sql("ALTER TABLE emptied ADD ssn text");
    let keys = "copy = false\nfollow_drops = true\ncolumns = ['public.emptied.a']";
    hub.add_target("cir", keys);
    hub.start();
    hub.settle("cir");
    dane(&hub).script(
        "TRUNCATE emptied; ALTER TABLE extended ADD b int DEFAULT 7; DROP TABLE dropped;
        ALTER TABLE relabelled RENAME a TO b; ALTER TABLE moved RENAME TO arrived;
        INSERT INTO relabelled VALUES (2, 'y');",
    );
    hub.settle("cir");
    assert_central(&hub, "SELECT count(*) FROM emptied", "0");
    assert_eq!(columns(&hub, "emptied"), "id integer, a text");
    assert_central(&hub, "TABLE extended", "1|x|7");
    assert_central(&hub, "SELECT id, b FROM relabelled ORDER BY 1", "1|x\n2|y");
    assert_central(&hub, "TABLE arrived", "1|x");
    assert_central(&hub, "SELECT to_regclass('dropped') IS NULL", "t");
}
