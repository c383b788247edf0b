//! What `exclude`, `columns` and `where` withhold stays withheld, and a mistake in them is told.

mod planted;

use std::fs;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::support::*;

/// A waltee with these keys for the source, and a file target `feed` with these.
fn fleet(primary: &Cluster, source: &str, feed: &str) -> Fleet {
    let mut fleet = Fleet::new();
    fleet.add_source("dane", primary);
    set(&mut fleet, "sources.dane", source);
    add_target(
        &mut fleet,
        "feed",
        &format!("kind = 'file'\ndirectory = 'feed'\n{feed}"),
    );
    fleet
}

fn set(fleet: &mut Fleet, section: &str, keys: &str) {
    (fleet.section(section)).extend(keys.parse::<toml::Table>().unwrap());
}

fn add_target(fleet: &mut Fleet, name: &str, keys: &str) {
    fleet.set("targets", name, toml::Table::new());
    set(
        fleet,
        &format!("targets.{name}"),
        &format!("database = 'postgres'\n{keys}"),
    );
}

fn start(fleet: &mut Fleet) {
    fleet.start();
    let mut show = fleet.command(&["target", "show", "feed"]);
    wait_until("the feed to stream", || {
        String::from_utf8_lossy(&show.output().unwrap().stdout).contains("streaming")
    });
}

fn stop(fleet: &mut Fleet, signal: Signal) {
    fleet.process().signal(signal);
    fleet.process().wait();
}

/// Commits a row that no test withholds, and returns its text.
fn mark(primary: &Cluster) -> String {
    primary.sql("CREATE TABLE IF NOT EXISTS marks (id text PRIMARY KEY)");
    primary.value("INSERT INTO marks VALUES (gen_random_uuid()) RETURNING id")
}

/// Returns all that the feed holds, once it has caught up.
fn fed(fleet: &Fleet, primary: &Cluster) -> String {
    let mark = mark(primary);
    wait_for("the feed to catch up", || {
        let files = files_under(&fleet.path("feed"));
        let texts = files.iter().filter_map(|it| fs::read_to_string(it).ok());
        Some(texts.collect::<String>()).filter(|it| it.contains(&mark))
    })
}

fn streamed(format: &Format, server: &impl Endpoint, slot: &str, end: Lsn) -> String {
    let transactions = format.read(server, slot, Lsn(0)).until(end);
    let messages = transactions.iter().flat_map(|it| &it.messages);
    messages.map(|it| it.text() + "\n").collect()
}

/// Returns the messages of the faults of one kind, once they meet `condition`.
fn faults(fleet: &Fleet, kind: &str, condition: impl Fn(&str) -> bool) -> String {
    let messages = |status: &Value| {
        let all = status["sources"][0]["faults"]
            .as_array()
            .into_iter()
            .flatten();
        let of_kind = all.filter(|it| it["kind"] == kind);
        of_kind
            .map(|it| it["message"].to_string())
            .collect::<String>()
    };
    messages(&fleet.wait_for(kind, |status| condition(&messages(status))))
}

#[track_caller]
fn assert_lacks(what: &str, text: &str, word: &str) {
    let leak = text.lines().find(|line| line.contains(word));
    assert_eq!(leak, None, "{what} has {word}");
}

#[track_caller]
fn assert_has(text: &str, words: &[&str]) {
    for word in words {
        assert!(text.contains(word), "{word} is not in: {text:.4000}");
    }
}

#[test]
fn another_spelling_withholds_and_is_an_error_until_it_is_corrected() {
    let primary = Cluster::start();
    primary.sql(
        r#"CREATE TABLE party (id int PRIMARY KEY, ssn text, dob text); CREATE TABLE vault (it text);
        CREATE TABLE cases (id int PRIMARY KEY, sealed bool, note text);
        CREATE TABLE fees (id int PRIMARY KEY, due text, card text);
        CREATE TABLE "Twin" (it text); CREATE TABLE twin (it text)"#,
    );
    let mut fleet = fleet(
        &primary,
        "exclude = ['party.ssn', 'public.party.DOB', 'postgres.public.vault', 'public.Twin']",
        "where = { 'public.Cases.Sealed' = false }\ncolumns = ['PUBLIC.fees.due']",
    );
    let rights = [
        "party.ssn",
        "party.dob",
        "vault",
        "cases.sealed",
        "fees.due",
    ];
    let rights = rights.map(|it| format!("write it as public.{it},"));
    let rights = rights.each_ref().map(String::as_str);
    let checked = run_failing(&mut fleet.command(&["check"]));
    assert_has(&checked, &rights);
    start(&mut fleet);
    primary.sql(
        r#"INSERT INTO party VALUES (1, 'secret', 'secret'); INSERT INTO vault VALUES ('secret');
        INSERT INTO cases VALUES (1, true, 'secret'), (2, false, 'unsealed');
        INSERT INTO fees VALUES (1, 'tomorrow', 'secret');
        INSERT INTO "Twin" VALUES ('secret'); INSERT INTO twin VALUES ('lower case')"#,
    );
    let fed = fed(&fleet, &primary);
    assert_lacks("the feed", &fed, "secret");
    assert_has(&fed, &["unsealed", "tomorrow", "lower case"]);
    assert_has(
        &faults(&fleet, "data_held_back", |it| !it.is_empty()),
        &rights,
    );
    assert_has(&fleet.process().log(), &rights);

    set(&mut fleet, "sources.dane", "exclude = ['public.party.ssn']");
    let keys = "where = { 'public.cases.sealed' = false }\ncolumns = ['public.fees.due']";
    set(&mut fleet, "targets.feed", keys);
    fleet.reload();
    fleet.wait_until_sound(1);
    run(&mut fleet.command(&["check"]));
}

#[test]
fn an_entry_that_names_nothing_is_a_warning_at_the_start_after_ddl_and_after_a_reload() {
    let primary = Cluster::start();
    primary.sql("CREATE TABLE cases (id int PRIMARY KEY, dob text); CREATE TABLE marks (id text)");
    let source =
        "exclude = ['public.cases.dbo']\nold_rows = 'full'\nold_rows_tables = ['public.\"caes\"']";
    let mut fleet = fleet(&primary, source, "");
    let told = [
        "public.cases.dbo in exclude names nothing, and the nearest name is public.cases.dob",
        "in old_rows_tables names nothing, and the nearest name is public.cases",
    ];
    assert_has(&run(&mut fleet.command(&["check"])), &told);
    start(&mut fleet);
    assert_has(
        &faults(&fleet, "name_unmatched", |it| !it.is_empty()),
        &told,
    );
    primary.sql("ALTER TABLE cases ADD dbo text DEFAULT 'secret'; CREATE TABLE caes ()");
    fleet.wait_until_sound(1);
    assert_lacks("the feed", &fed(&fleet, &primary), "secret");

    primary.sql("DROP TABLE caes");
    faults(&fleet, "name_unmatched", |it| it.contains(told[1]));
    set(&mut fleet, "targets.feed", "tables = ['public.mark']");
    fleet.reload();
    let told =
        "public.mark in tables of target feed names nothing, and the nearest name is public.marks;";
    faults(&fleet, "name_unmatched", |it| it.contains(told));
}

#[test]
fn a_feed_gets_no_value_from_outside_where() {
    let primary = Cluster::start();
    primary.sql(
        "CREATE TABLE cases (id int PRIMARY KEY, sealed bool, note text);
        CREATE TABLE loose (sealed bool, note text); INSERT INTO loose VALUES (false, 'loose');
        ALTER TABLE cases REPLICA IDENTITY FULL; ALTER TABLE loose REPLICA IDENTITY FULL;
        INSERT INTO cases VALUES (1, false, 'open'), (2, true, 'secret')",
    );
    for deliver in ["changes", "transactions"] {
        let keys = format!(
            "where = {{ '*.cases.sealed' = false, '*.loose.sealed' = false }}\ndeliver = '{deliver}'"
        );
        let mut fleet = fleet(&primary, &format!("slot = '{deliver}'"), &keys);
        start(&mut fleet);
        primary.script(
            "UPDATE cases SET id = 3, sealed = true, note = 'secret' WHERE id = 1;
            UPDATE cases SET id = 1, sealed = false, note = 'open' WHERE id = 3;
            UPDATE loose SET sealed = true, note = 'secret';
            UPDATE loose SET sealed = false, note = 'loose';
            UPDATE cases SET note = 'secret too' WHERE id = 2;",
        );
        let fed = fed(&fleet, &primary);
        assert_lacks("the feed", &fed, "secret");
        let lines = fed
            .lines()
            .filter_map(|it| serde_json::from_str::<Value>(it).ok());
        let updates = lines.filter(|it| it["op"] == "update");
        let updates = updates.map(|it| json!([it["key"], it["old"], it["new"], it["left"]]));
        let loose = json!({"sealed": false, "note": "loose"});
        assert_eq!(
            updates.collect::<Vec<_>>(),
            [
                json!([{"id": 1}, null, {}, true]),
                json!([{"id": 1}, null, {"id": 1, "sealed": false, "note": "open"}, null]),
                json!([null, loose, {}, true]),
                json!([null, null, loose, null]),
            ]
        );
    }
}

#[test]
fn a_column_that_takes_the_name_of_a_listed_or_tested_one_opens_nothing() {
    let primary = Cluster::start();
    primary.sql(
        "CREATE TABLE party (id int PRIMARY KEY, name text, ssn text);
        CREATE TABLE cases (id int PRIMARY KEY, sealed bool, paid bool, note text)",
    );
    let keys = "columns = ['public.party.name']\nwhere = { 'public.cases.sealed' = false }";
    let mut fleet = fleet(&primary, "", keys);
    start(&mut fleet);
    primary.script(
        "ALTER TABLE party DROP name; ALTER TABLE party RENAME ssn TO name;
        ALTER TABLE cases RENAME sealed TO closed; ALTER TABLE cases RENAME paid TO sealed;
        INSERT INTO party VALUES (1, 'secret');
        INSERT INTO cases VALUES (1, true, false, 'secret'), (2, false, false, 'unsealed');",
    );
    let before = fed(&fleet, &primary);
    assert_lacks("the feed", &before, "secret");
    assert_has(&before, &["unsealed"]);
    faults(&fleet, "name_unmatched", |it| {
        it.contains("of public.party.name by") && it.contains("of public.cases.closed by")
    });

    let keys = "columns = ['public.party.\"name\"']\nwhere = { 'public.cases.closed' = false }";
    set(&mut fleet, "targets.feed", keys);
    fleet.reload();
    fleet.wait_until_sound(1);
    primary.sql("INSERT INTO party VALUES (2, 'released'); INSERT INTO cases VALUES (3, false, true, 'paid')");
    assert_has(&fed(&fleet, &primary), &["released", ":\"paid\""]);
}

#[test]
fn a_partition_gets_the_entries_that_hold_for_its_parent_by_an_earlier_name() {
    let primary = Cluster::start();
    let columns = "(id int PRIMARY KEY, note text, ssn text, sealed bool)";
    let tables = ["vault", "party", "people", "cases"];
    for name in tables {
        primary.sql(&format!(
            "CREATE TABLE {name} {columns} PARTITION BY LIST (id)"
        ));
    }
    let mut fleet = fleet(
        &primary,
        "exclude = ['public.vault', 'public.party.ssn']",
        "columns = ['public.people.note']\nwhere = { 'public.cases.sealed' = false }",
    );
    start(&mut fleet);
    for (name, values) in tables.into_iter().zip([
        "'secret', 'secret', false",
        "'open party', 'secret', false",
        "'open people', 'secret', false",
        "'secret', 'secret', true",
    ]) {
        primary.script(&format!(
            "ALTER TABLE {name} RENAME TO {name}_0;
            CREATE TABLE {name}_1 PARTITION OF {name}_0 FOR VALUES IN (1);
            INSERT INTO {name}_1 VALUES (1, {values});
            CREATE TABLE {name}_2 {columns} PARTITION BY LIST (id);
            ALTER TABLE {name}_0 ATTACH PARTITION {name}_2 FOR VALUES IN (2);
            ALTER TABLE {name}_0 DETACH PARTITION {name}_2;
            CREATE TABLE {name}_3 PARTITION OF {name}_2 DEFAULT;
            INSERT INTO {name}_3 VALUES (3, {values});"
        ));
    }
    // A name that the parent gets after a partition has left says nothing of that partition.
    primary.script(&format!(
        "INSERT INTO cases_3 VALUES (4, 'open case', '', false);
        CREATE TABLE shelf {columns} PARTITION BY LIST (id);
        CREATE TABLE box PARTITION OF shelf DEFAULT;
        ALTER TABLE shelf DETACH PARTITION box;
        ALTER TABLE shelf RENAME TO vault;
        INSERT INTO box VALUES (1, 'open box');"
    ));
    let feed = fed(&fleet, &primary);
    assert_lacks("the feed", &feed, "secret");
    assert_has(
        &feed,
        &["open party", "open people", "open case", "open box"],
    );
}

#[test]
fn exclude_follows_its_data_for_copies_and_searches_until_it_is_removed() {
    let Centre {
        standby,
        mut waltee,
        primary,
    } = Centre::of(Cluster::builder());
    waltee.set("exclude", vec!["public.vault", "public.party.ssn"]);
    waltee.restart();
    waltee.stop();
    primary.script(
        "CREATE TABLE vault (it text); ALTER TABLE vault RENAME TO cellar;
        CREATE TABLE party (id int, ssn text); ALTER TABLE party RENAME ssn TO tax_no;
        CREATE ROLE reader LOGIN REPLICATION; GRANT SELECT ON cellar TO reader;",
    );
    waltee.start_again();
    waltee.wait_until_decoded(&primary);
    waltee.kill();
    waltee.start_again();
    let format = Format::test_decoding();
    format.create_slot(&waltee, "late");
    primary.sql("INSERT INTO cellar VALUES ('secret 1'); INSERT INTO party VALUES (7, 'secret 2')");
    let seen = streamed(&format, &waltee, "late", primary.flush());
    assert_lacks("the stream", &seen, "secret");
    assert_has(&seen, &["id[integer]:7"]);
    assert_lacks(
        "a search",
        &run(&mut waltee.tool(&["log", "--redact"])),
        "secret",
    );
    assert_has(&run(&mut waltee.tool(&["log"])), &["secret 1", "secret 2"]);

    let copy = "CREATE_REPLICATION_SLOT copy TEMPORARY LOGICAL test_decoding EXPORT_SNAPSHOT";
    let reader = waltee.login().logical().user("reader");
    standby.catch_up_with(&primary);
    assert_has(&reader.connect().error(copy).message, &["cellar.it"]);
    primary.sql("REVOKE SELECT ON cellar FROM reader; GRANT SELECT ON party TO reader");
    assert_has(&reader.connect().error(copy).message, &["party.tax_no"]);

    waltee.stop();
    let file = waltee.source_dir().join("names");
    let whole = fs::read(&file).unwrap();
    fs::write(&file, &whole[..whole.len() - 1]).unwrap();
    waltee.start_again();
    assert_has(
        &format.refusal(&waltee, "late").message,
        &["names is damaged"],
    );
    waltee.stop();
    fs::write(&file, whole).unwrap();

    // A reader that is behind knows the column by the name that it has now.
    waltee.set("exclude", vec!["public.party.tax_no"]);
    waltee.start_again();
    let seen = streamed(&format, &waltee, "late", primary.flush());
    assert_has(&seen, &["secret 1"]);
    assert_lacks("the stream", &seen, "secret 2");
}

#[test]
fn a_replay_follows_what_it_excludes() {
    let (primary, home) = (Cluster::start(), scratch());
    primary.sql(
        "CREATE TABLE vault (it text) PARTITION BY LIST (it);
        CREATE TABLE shelf PARTITION OF vault DEFAULT; CREATE TABLE party (id int, ssn text)",
    );
    let recording = home.path().join("recording");
    record(&primary, &recording, || {
        primary.script(
            "ALTER TABLE vault RENAME TO cellar; INSERT INTO cellar VALUES ('secret');
            ALTER TABLE party RENAME ssn TO tax_no; INSERT INTO party VALUES (7, 'secret');",
        );
    });
    let flags = [
        "--exclude=public.vault",
        "--exclude=public.party.ssn",
        "--plugin=waltee",
    ];
    let replayed = run(waltee_command().arg("replay").arg(recording).args(flags));
    for word in ["secret", "cellar", "tax_no"] {
        assert_lacks("the replay", &replayed, word);
    }
    assert_has(&replayed, &[r#""new":{"id":7}"#]);
}

#[test]
fn a_rename_that_is_prepared_or_undone_by_a_failover_releases_nothing() {
    let mut primary = Cluster::start();
    primary.sql("CREATE TABLE party (id int, ssn text, note text)");
    let mut waltee = (Waltee::builder(&primary).set("exclude", vec!["public.party.ssn"])).start();
    let format = Format::test_decoding().two_phase();
    format.create_slot(&waltee, "early");
    primary.script(
        "BEGIN; ALTER TABLE party RENAME ssn TO tax_no; INSERT INTO party VALUES (1, 'secret', 'one');
        PREPARE TRANSACTION 'p'; ROLLBACK PREPARED 'p';
        INSERT INTO party VALUES (2, 'secret', 'two'); ALTER TABLE party RENAME ssn TO code;",
    );
    let seen = streamed(&format, &waltee, "early", primary.flush());
    assert_lacks("the stream", &seen, "secret");
    assert_has(&seen, &["'one'", "'two'"]);

    let standby = primary.standby(&waltee);
    standby.catch_up_with(&primary);
    standby.promote();
    primary.sql("ALTER TABLE party RENAME code TO lost");
    waltee.wait_until_decoded(&primary);
    primary.stop();
    waltee.set("primary", standby.conninfo());
    waltee.restart();
    standby.sql("SELECT pg_logical_emit_message(true, 'filler', repeat('x', 100000))");
    waltee.wait_until_decoded(&standby);
    format.create_slot(&waltee, "late");
    standby.sql("INSERT INTO party VALUES (3, 'secret', 'three')");
    let seen = streamed(&format, &waltee, "late", standby.flush());
    assert_lacks("the stream", &seen, "secret");
    assert_has(&seen, &["'three'"]);
}
