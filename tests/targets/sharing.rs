//! One county's DDL never changes what a reader sees of another's.

use super::*;

/// Runs each migration in one county and then in the other, and compares both after each.
fn migrate_in_turn(hub: &Hub, migrations: &[&str]) {
    for migration in migrations {
        for county in &hub.counties {
            println!("{}: {migration}", county.name);
            county.primary.script(migration);
            assert_equal(hub);
        }
    }
}

#[test]
fn swapped_tables_and_columns_are_replacements_and_leave_what_a_dba_has_built() {
    let hub = merged(
        2,
        "follow_drops = true",
        &format!(
            "{CASES}; INSERT INTO cases VALUES (1, 'open'), (2, 'closed'); CREATE TABLE archive (LIKE cases INCLUDING ALL)"
        ),
    );
    hub.central.sql("CREATE VIEW open_cases AS SELECT county, case_no FROM cases WHERE status = 'OPEN'; CREATE INDEX by_status ON cases (status)");
    migrate_in_turn(
        &hub,
        &[
            "BEGIN; ALTER TABLE cases ADD fresh text; UPDATE cases SET fresh = upper(status);
            ALTER TABLE cases RENAME status TO former; ALTER TABLE cases RENAME fresh TO status; COMMIT;
            ALTER TABLE cases DROP former;",
            "INSERT INTO archive VALUES (7, 'OPEN'); BEGIN; ALTER TABLE cases RENAME TO t; ALTER TABLE archive RENAME TO cases;
            ALTER TABLE t RENAME TO archive; COMMIT;",
            "CREATE SCHEMA next; CREATE TABLE next.cases (LIKE cases, CONSTRAINT next_key PRIMARY KEY (case_no)); INSERT INTO next.cases VALUES (8, 'OPEN');
            DROP TABLE cases; ALTER TABLE next.cases SET SCHEMA public; UPDATE cases SET case_no = 9;",
        ],
    );
    assert_central(&hub, "TABLE open_cases ORDER BY 1", "dane|9\nrock|9");
    assert_central(
        &hub,
        "SELECT indrelid::regclass FROM pg_index WHERE indexrelid = 'by_status'::regclass",
        "cases",
    );
    assert_eq!(
        columns(&hub, "cases"),
        "county text, case_no integer, status text"
    );
    assert_central(&hub, "SELECT to_regclass('next.cases') IS NULL", "t");
}

#[test]
fn a_renamed_schema_label_or_field_is_one_county_s_alone() {
    let hub = merged(
        2,
        "",
        "CREATE SCHEMA court; CREATE TYPE plea AS ENUM ('guilty', 'none'); CREATE TYPE place AS (room int, wing text);
        CREATE TABLE court.pleas (id int PRIMARY KEY, plea plea, earlier plea[], at place);
        INSERT INTO court.pleas VALUES (1, 'none', '{none,guilty}', (1, 'east')), (2, 'guilty', NULL, NULL);",
    );
    migrate_in_turn(
        &hub,
        &[
            "ALTER TYPE plea RENAME VALUE 'none' TO 'no contest'",
            "ALTER TYPE place ADD ATTRIBUTE floor int; INSERT INTO court.pleas (id, at) VALUES (3, (2, 'a,b', 3))",
            "ALTER TYPE place RENAME ATTRIBUTE wing TO side",
            "ALTER SCHEMA court RENAME TO circuit; UPDATE circuit.pleas SET plea = 'no contest'",
        ],
    );
    assert_central(
        &hub,
        "SELECT DISTINCT (at).side FROM circuit.pleas WHERE id = 3",
        "a,b",
    );
}

#[test]
fn a_shared_column_is_retyped_only_if_every_value_keeps_its_meaning() {
    let hub = merged(
        2,
        "",
        &format!(
            "{CASES}; CREATE TABLE hearings (id int PRIMARY KEY, fee numeric(8,3), odds real, starts time);
            INSERT INTO hearings VALUES (1, 1.235, 0.1, '09:00')"
        ),
    );
    migrate_in_turn(
        &hub,
        &[
            "ALTER TABLE hearings ALTER fee TYPE numeric(8,1)",
            "ALTER TABLE hearings ALTER odds TYPE float8",
        ],
    );
    assert_eq!(
        columns(&hub, "hearings"),
        "county text, id integer, fee numeric(8,1), odds double precision, starts time without time zone"
    );

    let zone = "SET timezone = 'America/Chicago'; ALTER TABLE hearings ALTER starts TYPE timetz; INSERT INTO cases VALUES (1, 'open')";
    dane(&hub).script(zone);
    let line = hub.wait_for_state("cir", "dane", "stopped");
    assert!(
        line.contains("table public.hearings") && line.contains("the other tables go on"),
        "{line}"
    );
    hub.central.wait_for_value("TABLE cases", "dane|1|open");
    assert_county(&hub, &hub.counties[1]);
    assert_eq!(verify(&hub, "").0, 2);
    rock(&hub).script(zone);
    for county in ["dane", "rock"] {
        hub.wait_until_going("cir", county);
    }
    assert_equal(&hub);
    assert!(columns(&hub, "hearings").ends_with("starts time with time zone"));
}

#[test]
fn partitions_are_followed_though_the_counties_differ_on_them() {
    let hub = merged(
        2,
        "",
        "CREATE TABLE docket (id int, year int, PRIMARY KEY (id, year)) PARTITION BY RANGE (year);
        CREATE TABLE docket_old PARTITION OF docket FOR VALUES FROM (0) TO (2020) PARTITION BY HASH (id);
        CREATE TABLE docket_old_0 PARTITION OF docket_old FOR VALUES WITH (MODULUS 1, REMAINDER 0);
        CREATE TABLE docket_rest PARTITION OF docket DEFAULT; INSERT INTO docket VALUES (1, 2010), (2, 2030);
        CREATE TABLE loose (year int NOT NULL, id int NOT NULL); INSERT INTO loose VALUES (2021, 3);",
    );
    migrate_in_turn(
        &hub,
        &[
            "ALTER TABLE loose ADD fee int; ALTER TABLE loose DROP fee;
            ALTER TABLE docket ATTACH PARTITION loose FOR VALUES FROM (2020) TO (2022); UPDATE docket SET year = 2020 WHERE id = 2",
            "ALTER TABLE docket ADD judge text DEFAULT 'none'; ALTER TABLE docket RENAME id TO case_no",
            "ALTER TABLE docket DETACH PARTITION docket_old; INSERT INTO docket VALUES (4, 2010)",
            "ALTER TABLE docket RENAME TO calendar; DROP TABLE docket_rest; ALTER TABLE calendar ADD fee int DEFAULT 5",
        ],
    );
    assert_central(
        &hub,
        "SELECT DISTINCT tableoid::regclass, case_no FROM calendar ORDER BY 2",
        "loose|2\nloose|3",
    );
}

#[test]
fn a_long_circle_of_renames_moves_each_table_s_rows() {
    let each = |sql: &str| {
        String::from_iter((0..40).rev().map(|n| {
            sql.replace('#', &n.to_string())
                .replace('+', &(n + 1).to_string())
        }))
    };
    let hub = merged(2, "", &each("CREATE TABLE day_# AS SELECT # AS n;"));
    dane(&hub)
        .sql(&(each("ALTER TABLE day_# RENAME TO day_+;") + "ALTER TABLE day_40 RENAME TO day_0"));
    assert_equal(&hub);
}

#[test]
fn rows_that_move_to_a_new_name_keep_their_readers_and_policies() {
    let hub = merged(
        2,
        "",
        &format!("{CASES}; INSERT INTO cases VALUES (1, 'open'), (2, 'sealed')"),
    );
    hub.central.sql(
        "CREATE ROLE clerk; GRANT SELECT (county, status) ON cases TO clerk; CREATE INDEX ON cases (lower(status));
        ALTER TABLE cases ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
        CREATE POLICY unsealed ON cases FOR SELECT USING (status <> 'sealed')",
    );
    dane(&hub).sql("ALTER TABLE cases RENAME TO matters");
    assert_equal(&hub);
    let mut clerk = hub.central.connect();
    clerk.sql("SET ROLE clerk");
    assert_eq!(
        clerk.sql("SELECT county, status FROM matters").text(),
        "dane|open"
    );
    assert!(
        clerk
            .error("SELECT case_no FROM matters")
            .to_string()
            .contains("permission denied")
    );
    assert_central(
        &hub,
        "SELECT count(*) FROM pg_indexes WHERE tablename = 'matters'",
        "2",
    );
    let forced = "SELECT relforcerowsecurity FROM pg_class WHERE relname = 'matters'";
    assert_central(&hub, forced, "t");
}

#[test]
fn a_new_partition_of_one_county_spares_the_rows_that_another_has_left_under_its_name() {
    let mut hub = hub(2).with_standbys();
    let table = "CREATE TABLE docket (year int) PARTITION BY LIST (year);";
    everywhere(&hub, table);
    hub.central
        .sql(&table.replace("(year int)", "(county text, year int)"));
    hub.add_target("cir", BY_COUNTY);
    hub.start();
    let partition = |year| {
        format!(
            "CREATE TABLE late PARTITION OF docket FOR VALUES IN ({year}); INSERT INTO docket VALUES ({year})"
        )
    };
    for (county, sql) in [
        (rock(&hub), partition(2020)),
        (rock(&hub), "DROP TABLE late".into()),
        (dane(&hub), partition(2021)),
    ] {
        county.script(&sql);
        assert_equal(&hub);
    }
    let kept = hub
        .central
        .value("SELECT tablename FROM pg_tables WHERE tablename LIKE 'dropped%late'");
    assert_central(&hub, &format!("TABLE {kept}"), "rock|2020");
}

#[test]
fn a_column_that_an_earlier_table_has_left_pads_no_value() {
    let hub = merged(
        2,
        "",
        "CREATE TABLE fees AS SELECT 1.5::numeric(8,4) AS fee",
    );
    dane(&hub).script("ALTER TABLE fees RENAME TO fines; CREATE TABLE fees AS SELECT 2 AS id");
    rock(&hub).sql("ALTER TABLE fees RENAME TO fines");
    hub.settle("cir");
    hub.central
        .sql("ALTER TABLE fees ADD IF NOT EXISTS fee numeric(8,4)");
    dane(&hub).sql("ALTER TABLE fees ADD fee int DEFAULT 7");
    assert_equal(&hub);
}
