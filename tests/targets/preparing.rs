//! A target that nobody has prepared, one made from `waltee target schema`, and one from `pg_dump`.

use super::*;

const TYPES: &str = "CREATE EXTENSION hstore; CREATE SCHEMA lib; CREATE EXTENSION ltree SCHEMA lib;
    CREATE TYPE lib.plea AS ENUM ('guilty', 'it''s not'); CREATE DOMAIN money2 AS numeric(8,2);
    CREATE DOMAIN fine AS money2 CHECK (VALUE > 0); CREATE TYPE term AS RANGE (subtype = time);
    CREATE TYPE ruling AS (plea lib.plea, fines fine[], term term);
    CREATE TABLE rulings (id serial PRIMARY KEY, plea lib.plea, fine fine, ruling ruling, terms term_multirange,
        tags hstore, path lib.ltree, kind regclass);
    CREATE INDEX by_fine ON rulings (fine);";
const RULING: &str =
    "INSERT INTO rulings VALUES (DEFAULT, 'guilty', 1.25, ('it''s not', '{1.5}', '[09:00,10:00)'),
    '{[09:00,10:00)}', 'a=>1', 'a.b', 'rulings');";

#[test]
fn types_are_made_and_followed_with_no_preparation() {
    let hub = merged(2, "", &format!("{TYPES} {RULING}"));
    let made = "county text, id integer, plea lib.plea, fine numeric(8,2), ruling ruling, terms term_multirange, tags hstore, path lib.ltree, kind text";
    assert_eq!(columns(&hub, "rulings"), made);
    dane(&hub).script(&format!(
        "ALTER TYPE lib.plea ADD VALUE 'mute' BEFORE 'guilty'; ALTER TYPE lib.plea ADD VALUE 'other' AFTER 'guilty';
        {RULING} UPDATE rulings SET plea = 'mute' WHERE id = 1;
        CREATE EXTENSION citext; CREATE TYPE later AS ENUM ('b', 'a'); CREATE TABLE pleas AS SELECT 'a'::later AS l, 'Ab'::citext AS c;"
    ));
    assert_equal(&hub);
    let query = "SELECT enum_range(NULL::lib.plea), enum_range(NULL::later), (SELECT count(*) FROM pleas WHERE c = 'aB')";
    assert_central(&hub, query, &dane(&hub).sql(query).text());
}

#[test]
fn a_type_at_the_target_is_judged_by_what_it_is_and_not_by_its_name() {
    let hub = merged(1, "", "");
    hub.central.sql(
        "CREATE DOMAIN fee AS numeric(6,0); CREATE DOMAIN code AS varchar(2); CREATE TYPE plea AS ENUM ('z', 'a');
        CREATE TABLE fees (county text, id smallint, fee fee, fees fee[], code code, at timestamp(0), odds real)",
    );
    dane(&hub).script(
        "CREATE DOMAIN fee AS numeric(8,3); CREATE TYPE plea AS ENUM ('a', 'z');
        CREATE TABLE fees (id int PRIMARY KEY, fee fee, fees fee[], code text, at timestamp, odds float8, plea plea);
        INSERT INTO fees VALUES (70000, 1.235, '{0.5}', 'ab   ', '2020-01-01 09:00:00.5', 0.123456789012, 'z');",
    );
    assert_equal(&hub);
    assert_central(&hub, "SELECT plea > 'a' FROM fees", "t");
}

#[test]
fn a_column_that_the_target_computes_never_shows_a_false_value() {
    let hub = merged(1, "", "");
    hub.central.sql(
        "CREATE TABLE fees (county text, id int, total int GENERATED ALWAYS AS (id * 2) STORED)",
    );
    dane(&hub).script("CREATE TABLE fees (id int PRIMARY KEY, total int); INSERT INTO fees VALUES (1, 2); UPDATE fees SET total = 3;");
    let line = hub.wait_for_state("cir", "dane", "stopped");
    assert!(
        line.contains("row (id)=(1)") && line.contains("DROP EXPRESSION"),
        "{line}"
    );
    hub.central
        .sql("ALTER TABLE fees ALTER total DROP EXPRESSION");
    run(&mut hub.target("retry cir"));
    assert_equal(&hub);
}

#[test]
fn the_printed_schema_is_the_one_that_the_mirror_would_make() {
    let mut hub = hub(2).with_standbys();
    everywhere(
        &hub,
        &format!(
            "{TYPES} {RULING} CREATE TABLE docket (id int) PARTITION BY LIST (id); CREATE TABLE d1 PARTITION OF docket DEFAULT;"
        ),
    );
    rock(&hub).script(
        "ALTER TABLE rulings ALTER id TYPE bigint, ADD note text; INSERT INTO docket VALUES (1);",
    );
    hub.start();
    for county in &hub.counties {
        county
            .standby
            .as_ref()
            .unwrap()
            .catch_up_with(&county.primary);
    }
    hub.stop();
    hub.add_target("cir", BY_COUNTY);
    let script = run(waltee_command()
        .args(["target", "schema", "cir", "--config"])
        .arg(hub.config_file()));
    assert!(
        script.contains(
            "-- CREATE INDEX by_fine ON public.rulings USING btree (fine); -- dane, rock"
        ),
        "{script}"
    );
    hub.central.script(&script);
    let dump = |hub: &Hub| {
        run(hub
            .central
            .program("pg_dump")
            .args(["--schema-only", "--exclude-schema=waltee"]))
    };
    let statements = |dump: String| {
        Vec::from_iter(
            dump.lines()
                .filter(|it| !it.starts_with('\\'))
                .map(String::from),
        )
    };
    let before = statements(dump(&hub));
    hub.start();
    assert_equal(&hub);
    assert_eq!(statements(dump(&hub)), before);
}

#[test]
fn a_dump_of_the_schema_works_as_it_is_and_the_mirror_can_take_over() {
    let mut hub = hub(1).with_standbys();
    dane(&hub).script(&format!(
        "{TYPES} {RULING} CREATE SEQUENCE tickets INCREMENT -5;
        CREATE TABLE filings (id int GENERATED ALWAYS AS IDENTITY, year int, pages int, fee int GENERATED ALWAYS AS (pages * 2) STORED,
            ruling int REFERENCES rulings, PRIMARY KEY (id, year)) PARTITION BY LIST (year);
        CREATE TABLE filings_24 PARTITION OF filings FOR VALUES IN (2024); INSERT INTO filings (year, pages, ruling) VALUES (2024, 1, 1);
        CREATE TABLE seats (seat int PRIMARY KEY DEFERRABLE, juror text UNIQUE DEFERRABLE); ALTER TABLE seats REPLICA IDENTITY FULL;
        INSERT INTO seats VALUES (1, 'a'), (2, 'b'), (3, 'c');"
    ));
    hub.central
        .script(&run(dane(&hub).program("pg_dump").arg("--schema-only")));
    hub.add_target("cir", "");
    hub.start();
    assert_equal(&hub);
    dane(&hub).script(&format!(
        "{RULING} UPDATE filings SET pages = 5; UPDATE filings SET id = DEFAULT; UPDATE seats SET seat = 4 - seat;
        CREATE TABLE filings_25 PARTITION OF filings FOR VALUES IN (2025); UPDATE filings SET year = 2025;
        ALTER TABLE filings ADD clerk text DEFAULT 'none'; INSERT INTO filings (year, pages) VALUES (2024, 7);
        ALTER TABLE filings DETACH PARTITION filings_24; SELECT nextval('tickets'), nextval('tickets'); ALTER SEQUENCE rulings_id_seq RESTART 1001;"
    ));
    assert_equal(&hub);
    let is_ahead = "SELECT (SELECT last_value <= -6 FROM tickets) AND (SELECT last_value >= 3 FROM filings_id_seq) \
        AND (SELECT last_value = 1001 AND NOT is_called FROM rulings_id_seq)";
    hub.central.wait_for_value(is_ahead, "t");
    hub.stop();
    hub.central.script(&format!(
        "{RULING} INSERT INTO filings (year, pages) VALUES (2025, 1)"
    ));
    assert_central(&hub, "SELECT count(DISTINCT id) FROM filings", "2");
}

#[test]
fn what_a_dba_does_to_a_column_is_kept_and_never_changes_a_value() {
    let hub = merged(
        2,
        "",
        "CREATE TABLE fees (id int PRIMARY KEY, fee numeric, code varchar(4), clerk text, memo text); INSERT INTO fees VALUES (1, 1.25, 'a', 'x')",
    );
    dane(&hub).sql("INSERT INTO fees VALUES (2, 2.25, 'b', 'y')");
    hub.settle("cir");
    hub.central.sql(
        "ALTER TABLE fees ALTER fee TYPE numeric(8,2), ALTER code TYPE varchar(4) COLLATE \"POSIX\", ALTER memo SET DEFAULT 'false';
        CREATE INDEX by_clerk ON fees (clerk); CREATE VIEW clerks AS SELECT clerk FROM fees",
    );
    dane(&hub).sql("INSERT INTO fees VALUES (3, 1.2345, 'c', 'z')");
    assert_equal(&hub);
    everywhere(
        &hub,
        "ALTER TABLE fees ALTER code TYPE varchar(9), DROP memo; ALTER TABLE fees RENAME clerk TO deputy; INSERT INTO fees VALUES (4)",
    );
    assert_equal(&hub);
    assert_central(
        &hub,
        "SELECT DISTINCT collation for (code), memo FROM fees",
        "\"POSIX\"|",
    );
    assert_central(
        &hub,
        "SELECT pg_get_indexdef('by_clerk'::regclass, 1, true), count(clerk) FROM clerks",
        "deputy|4",
    );
}

/// A hub of one county, whose target has a dump of what `setup` made, and is not yet configured.
fn dumped(setup: &str, restoring: &str) -> Hub {
    let hub = hub(1).with_standbys();
    dane(&hub).script(setup);
    let dump = run(dane(&hub)
        .program("pg_dump")
        .args(["--schema-only", "--no-owner"]));
    hub.central.script(&format!("{restoring}\n{dump}"));
    hub
}

#[test]
fn under_foreign_keys_a_copy_goes_in_their_order_and_never_cascades() {
    let mut hub = dumped(
        "CREATE TABLE parties (case_no int); CREATE TABLE cases (case_no int PRIMARY KEY, fee int);
        ALTER TABLE parties ADD FOREIGN KEY (case_no) REFERENCES cases ON DELETE CASCADE;
        INSERT INTO cases VALUES (1, 1); INSERT INTO parties VALUES (1);",
        "CREATE ROLE loader LOGIN; ALTER DATABASE postgres OWNER TO loader; GRANT ALL ON SCHEMA public TO loader; SET ROLE loader;",
    );
    hub.add_target("cir", "");
    hub.sections = hub.sections.replace("user=postgres", "user=loader");
    hub.start();
    assert_equal(&hub);
    dane(&hub).sql("ALTER TABLE cases ALTER fee TYPE int USING fee * 100");
    let line = hub.wait_for_state("cir", "dane", "stopped");
    assert!(
        line.contains("parties_case_no_fkey") && line.contains("session_replication_role"),
        "{line}"
    );
    assert_central(&hub, "TABLE parties", "1");
    hub.central
        .sql("ALTER TABLE parties DROP CONSTRAINT parties_case_no_fkey");
    run(&mut hub.target("retry cir"));
    assert_equal(&hub);
}

#[test]
fn a_dump_s_defaults_views_and_expressions_show_nothing_false() {
    let mut hub = dumped(
        "CREATE TYPE plea AS ENUM ('none');
        CREATE TABLE cases (id int PRIMARY KEY, plea plea, sealed bool NOT NULL DEFAULT false);
        CREATE VIEW unanswered AS SELECT id FROM cases WHERE plea = 'none'; INSERT INTO cases VALUES (1, 'none', true);",
        "",
    );
    hub.source_keys = "exclude = ['public.cases.sealed']".into();
    hub.add_target("cir", "");
    hub.start();
    hub.settle("cir");
    dane(&hub).script(
        "ALTER TYPE plea RENAME VALUE 'none' TO 'mute'; INSERT INTO cases VALUES (2, 'mute', true)",
    );
    hub.settle("cir");
    assert_central(
        &hub,
        "SELECT id, sealed FROM unanswered JOIN cases USING (id) ORDER BY id",
        "1|\n2|",
    );
}

#[test]
fn a_virtual_column_that_the_target_computes_by_an_old_expression_stops_its_table() {
    let cluster = || Cluster::builder().major(NEWEST).start();
    let mut hub = Hub::new([cluster()], cluster());
    hub.add_target("cir", "copy = false");
    hub.start();
    let table =
        "CREATE TABLE fees (id int PRIMARY KEY, due int GENERATED ALWAYS AS (id * 2) VIRTUAL)";
    hub.central.sql(table);
    dane(&hub).script(&format!(
        "{table}; INSERT INTO fees VALUES (1); ALTER TABLE fees ALTER due SET NOT NULL"
    ));
    hub.settle("cir");
    dane(&hub).script(
        "ALTER TABLE fees ALTER due SET EXPRESSION AS (id * 3); INSERT INTO fees VALUES (2)",
    );
    let line = hub.wait_for_state("cir", "dane", "stopped");
    assert!(line.contains("new expression for column \"due\""), "{line}");
    hub.central.sql("ALTER TABLE fees DROP due");
    run(&mut hub.target("retry cir"));
    hub.settle("cir");
    assert_central(&hub, "TABLE fees ORDER BY id", "1\n2");
}
