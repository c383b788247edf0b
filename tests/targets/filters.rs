//! Filters, and what the source leaves out or cannot print.

use super::*;

#[test]
fn a_filter_gives_the_matching_changes_or_their_whole_transactions() {
    let mut hub = hub(1);
    hub.source_keys = "exclude = ['public.parties.ssn', 'public.secrets']".into();
    let felonies = "tables = ['public.cases']\nwhere = { 'public.cases.kind' = ['CF', 'FA'] }";
    let targets = [
        ("everything", String::new()),
        ("deletes", "operations = ['delete', 'truncate']".into()),
        ("felonies", felonies.into()),
        (
            "whole",
            format!("{felonies}\noperations = 'insert'\ndeliver = 'transactions'"),
        ),
        (
            "statuses",
            "tables = '*.cas*'\ncolumns = ['public.cases.status']".into(),
        ),
    ];
    for (name, keys) in &targets {
        hub.add_target(
            name,
            &format!("mode = 'history'\nhistory_table = 'audit.{name}'\n{keys}"),
        );
    }
    hub.start();
    dane(&hub).script(
        "CREATE TABLE cases (id int PRIMARY KEY, kind text, status text);
        ALTER TABLE cases REPLICA IDENTITY FULL;
        CREATE TABLE parties (id int PRIMARY KEY, ssn text); CREATE TABLE secrets (id int);
        BEGIN; INSERT INTO parties VALUES (1, 'x'); INSERT INTO secrets VALUES (1);
        INSERT INTO cases VALUES (1, 'CF', 'open'); COMMIT;
        BEGIN; INSERT INTO parties VALUES (2, 'x'); INSERT INTO cases VALUES (2, 'TR', 'open'); COMMIT;
        UPDATE cases SET kind = 'CM' WHERE id = 1; UPDATE cases SET status = 'closed' WHERE id = 2;
        DELETE FROM parties WHERE id = 2;",
    );
    let expected = [
        "insert parties 1, insert cases 1, insert parties 2, insert cases 2, update cases 1, update cases 2, delete parties 2",
        "delete parties 2",
        "insert cases 1, update cases 1",
        "insert parties 1, insert cases 1",
        "insert cases 1, insert cases 2, update cases 2",
    ];
    for ((name, _), expected) in targets.iter().zip(expected) {
        hub.settle(name);
        let sql = format!(
            "SELECT string_agg(concat_ws(' ', operation, table_name, coalesce(new_row, old_row) ->> 'id'), \
            ', ' ORDER BY lsn, ordinal) FROM audit.{name} WHERE detail IS NULL"
        );
        assert_central(&hub, &sql, expected);
    }
    let keys =
        |name| format!("SELECT DISTINCT jsonb_object_keys(new_row) FROM audit.{name} ORDER BY 1");
    assert_central(&hub, &keys("statuses"), "id\nstatus");
    assert_central(&hub, &keys("everything"), "id\nkind\nstatus");
}

#[test]
fn a_filtered_mirror_holds_the_matching_rows_and_follows_its_settings() {
    let mut hub = hub(1).with_standbys();
    hub.source_keys = "exclude = ['public.cases.ssn']".into();
    dane(&hub).script(
        "CREATE TABLE cases (id int PRIMARY KEY, sealed bool, ssn text, note text);
        INSERT INTO cases VALUES (1, false, 'x', 'a'), (2, true, 'x', 'b'), (3, false, 'x', 'c'), (4, true, 'x', 'd');",
    );
    hub.add_target("cir", "where = { 'public.cases.sealed' = false }");
    hub.start();
    hub.settle("cir");
    assert_central(&hub, "TABLE cases ORDER BY id", "1|f|a\n3|f|c");
    dane(&hub).script(
        "UPDATE cases SET sealed = NOT sealed WHERE id < 3; DELETE FROM cases WHERE id = 4;
        UPDATE cases SET note = 'e' WHERE id = 3; INSERT INTO cases VALUES (5, true), (6, false);
        ALTER TABLE cases DROP ssn; ALTER TABLE cases ADD ssn text DEFAULT 'x';",
    );
    hub.settle("cir");
    assert_central(&hub, "TABLE cases ORDER BY id", "2|f|b\n3|f|e\n6|f|");

    hub.stop();
    hub.sections = hub.sections.replace("= false", "= true");
    hub.start();
    hub.settle("cir");
    assert_central(&hub, "TABLE cases ORDER BY id", "1|t|a\n5|t|");
}

#[test]
fn a_value_that_cannot_be_printed_stops_only_the_targets_that_need_it() {
    let mut hub = hub(1);
    hub.add_target("cir", "copy = false");
    hub.add_target("audit", "mode = 'history'\ncolumns = ['public.plots.id']");
    hub.start();
    dane(&hub).script(
        "CREATE EXTENSION seg; CREATE TABLE plots (id int PRIMARY KEY, shape seg);
        INSERT INTO plots VALUES (1, '1..2');",
    );
    let line = hub.wait_for_state("cir", "dane", "stopped");
    for part in [
        "public.plots",
        "(id)=(1)",
        "\"shape\"",
        "add \"public.seg\" to the source's hex_types",
    ] {
        assert!(line.contains(part), "{line}");
    }
    hub.settle("audit");
    assert_central(
        &hub,
        "SELECT new_row FROM waltee.history WHERE operation = 'insert'",
        r#"{"id": "1"}"#,
    );
    hub.stop();
    hub.source_keys = "hex_types = ['seg']".into();
    hub.start();
    hub.settle("cir");
    assert_central(
        &hub,
        "SELECT left(shape, 18) FROM plots",
        "\\x0000803f00000040",
    );
}

#[test]
fn a_mistake_in_a_target_gets_its_line_and_a_remedy() {
    let home = scratch();
    let source = |name, port| {
        format!(
            "[sources.{name}]\nprimary = 'host=/nonexistent port={port}'\nlisten = '127.0.0.1:0'\n"
        )
    };
    let start = format!(
        "data_dir = 'data'\n{}{}",
        source("dane", 1),
        source("rock", 2)
    );
    let good = "kind = 'postgres'\nconninfo = 'host=/nonexistent'\ndatabase = 'courts'";
    for (name, keys, expected) in [
        ("cir", "", "line 8: several sources need a source_column"),
        ("CIR", "", "line 8: a target's name"),
        (
            "cir",
            "sources = ['dame']",
            "line 12: sources: there is no source \"dame\"",
        ),
        ("cir", "worker = 2", "did you mean \"workers\"?"),
        (
            "cir",
            "sources = 'dane'\ntables = ['cases']",
            "line 13: tables: write names such as",
        ),
        (
            "cir",
            "sources = 'dane'\nwhere = 'kind = 1'",
            "line 13: where: write it as",
        ),
        (
            "cir",
            "sources = 'dane'\noperations = []",
            "operations is empty",
        ),
        (
            "cir",
            "mode = 'history'\ncopy = true",
            "do not go with mode",
        ),
    ] {
        let file = home.path().join("waltee.toml");
        std::fs::write(&file, format!("{start}[targets.{name}]\n{good}\n{keys}")).unwrap();
        let error = run_failing(waltee_command().args(["run", "--config"]).arg(file));
        assert!(error.contains(expected), "{keys}: {error}");
    }
}

#[test]
fn a_row_that_comes_to_match_is_added_beside_its_equal() {
    let keys = "columns = ['public.fees.note']\nwhere = { 'public.fees.due' = true }";
    let hub = streaming(1, keys);
    dane(&hub).script(&format!(
        "CREATE TABLE fees (note text, due bool); ALTER TABLE fees REPLICA IDENTITY FULL;
        INSERT INTO fees VALUES ({LONG}, true), ({LONG}, false);
        UPDATE fees SET due = true WHERE NOT due;"
    ));
    hub.settle("cir");
    assert_central(&hub, "SELECT length(note) FROM fees", "12800\n12800");
}

#[test]
fn a_row_that_comes_to_match_without_its_long_value_is_copied() {
    let mut hub = hub(1).with_standbys();
    hub.add_target("cir", "where = { 'public.fees.due' = true }");
    hub.start();
    hub.settle("cir");
    dane(&hub).script(&format!(
        "CREATE TABLE fees (id int PRIMARY KEY, note text, due bool);
        INSERT INTO fees VALUES (1, {LONG}, false); UPDATE fees SET due = true;"
    ));
    hub.settle("cir");
    assert_central(&hub, "SELECT length(note) FROM fees", "12800");
}

#[test]
fn names_in_quotes_hold_for_the_copy_and_the_stream() {
    let mut hub = hub(1).with_standbys();
    hub.source_keys =
        r#"exclude = ['"v1.2"."Party".ssn', 'public."Sealed"', 'PUBLIC.cases.status']"#.into();
    dane(&hub).script(&format!(
        r#"{CASES}; CREATE SCHEMA "v1.2"; CREATE TABLE "Sealed" (id int PRIMARY KEY);
        CREATE TABLE "v1.2"."Party" (id int PRIMARY KEY, ssn text, note text);
        INSERT INTO "v1.2"."Party" VALUES (1, 'x', 'copied');"#
    ));
    hub.add_target("cir", r#"source_column = '"County"'"#);
    hub.add_target(
        "audit",
        "mode = 'history'\nhistory_table = '\"a.b\".\"Changes\"'\ntables = '*.Party'",
    );
    hub.start();
    hub.settle("cir");
    hub.settle("audit");
    dane(&hub).script(
        r#"INSERT INTO "v1.2"."Party" VALUES (2, 'x', 'streamed');
        INSERT INTO "Sealed" VALUES (1); INSERT INTO cases VALUES (1, 'open');"#,
    );
    hub.settle("cir");
    hub.settle("audit");
    let party = r#"SELECT to_jsonb(p) - 'County' FROM "v1.2"."Party" p WHERE "County" = 'dane' ORDER BY id"#;
    assert_central(
        &hub,
        party,
        "{\"id\": 1, \"note\": \"copied\"}\n{\"id\": 2, \"note\": \"streamed\"}",
    );
    assert_central(&hub, r#"SELECT to_regclass('"Sealed"') IS NULL"#, "t");
    let audited = r#"SELECT string_agg(DISTINCT key, ' ' ORDER BY key) FROM "a.b"."Changes", jsonb_object_keys(new_row) key"#;
    assert_central(&hub, audited, "id note");
    hub.process()
        .wait_for_log(r#"in exclude does not match "public.cases.status""#);
}
