//! `waltee check`: running what it prints leaves nothing to print.

use crate::support::*;

/// The statements among the fixes that `output` gives for the subjects that start so.
fn statements(output: &str, subject: &str) -> String {
    let mut current = "";
    let fixes = output.lines().filter(|line| {
        current = if line.starts_with(' ') { current } else { line };
        let is_sql = ["    ALTER ", "    GRANT "]
            .iter()
            .any(|it| line.starts_with(it));
        is_sql && current.starts_with(subject)
    });
    fixes.map(|line| format!("{line}\n")).collect()
}

#[track_caller]
fn assert_clean(fleet: &Fleet) {
    let output = run(&mut fleet.command(&["check"]));
    assert!(
        output.lines().all(|line| line.ends_with(": ok")),
        "{output}"
    );
}

#[test]
fn its_fixes_make_a_primary_fit() {
    for major in server_majors() {
        let mut primary = (Cluster::builder()
            .major(major)
            .setting("wal_level", "minimal"))
        .setting("max_wal_senders", "0")
        .setting("max_replication_slots", "0")
        .setting("full_page_writes", "off")
        .start();
        primary.sql("CREATE ROLE \"County Clerk\" LOGIN");
        let mut fleet = Fleet::new();
        fleet.add_source("dane", &primary);
        fleet.set(
            "sources.dane",
            "primary",
            format!("{} user='County Clerk'", primary.conninfo()),
        );
        let output = run_failing(&mut fleet.command(&["check"]));
        assert!(output.contains("errors: 6;"), "{output}");
        primary.script(&statements(&output, "source dane"));
        primary.restart();
        assert_clean(&fleet);
        assert!(!fleet.path("data").exists());
        assert_eq!(
            primary.value("SELECT count(*) FROM pg_replication_slots"),
            "0"
        );
        fleet.start();
        fleet.wait_until_sound(1);
        assert_clean(&fleet);
    }
}

#[test]
fn it_gives_the_line_for_pg_hba_and_finds_what_is_taken_or_away() {
    let (primary, mut fleet) = (Cluster::start(), Fleet::new());
    fleet.add_source("dane", &primary);
    fleet.add_source("rock", &Port::reserve().unwrap());
    primary.logical().create_slot("dane", "test_decoding");
    primary.write_file("pg_hba.conf", "host all all 127.0.0.1/32 trust\n");
    primary.sql("SELECT pg_reload_conf()");
    wait_until("the reload", || {
        primary.login().physical().try_connect().is_err()
    });
    let _taken = std::net::TcpListener::bind(("127.0.0.1", fleet.source("dane").number)).unwrap();
    let output = run_failing(&mut fleet.command(&["check"]));
    for expected in [
        "reload: host replication \"postgres\" 127.0.0.1/32 scram-sha-256",
        "slot \"dane\" is in use for something else",
        "source dane: cannot listen on",
        "check that PostgreSQL runs",
        "errors: 4;",
    ] {
        assert!(output.contains(expected), "{expected}: {output}");
    }
}

#[test]
fn its_fixes_make_a_standby_and_a_target_work() {
    let (primary, central, mut fleet) = (Cluster::start(), Cluster::start(), Fleet::new());
    primary.sql(
        "CREATE ROLE copier LOGIN; CREATE SCHEMA \"Court\";
         CREATE TABLE \"Court\".cases (id int PRIMARY KEY); CREATE TABLE notes (note text);
         INSERT INTO \"Court\".cases VALUES (1); ALTER TABLE notes ENABLE ROW LEVEL SECURITY",
    );
    central.sql("CREATE ROLE merger LOGIN");
    fleet.add_source("dane", &primary);
    fleet.start();
    let standby = primary.standby(&primary);
    fleet.add_target("cir", &format!("{} user=merger", central.conninfo()));
    fleet.set("targets.cir", "copy", true);
    let check = |fleet: &Fleet| run_failing(&mut fleet.command(&["check"]));
    assert!(check(&fleet).contains("set the source's key standby"));
    fleet.set("sources.dane", "standby", central.conninfo());
    assert!(check(&fleet).contains("it is not in recovery"));

    fleet.set("sources.dane", "standby", standby.conninfo());
    standby.wait_for_value("SELECT status FROM pg_stat_wal_receiver", "streaming");
    standby.script(&statements(&check(&fleet), "source dane: standby"));
    let port = fleet.source("dane").number.to_string();
    standby.wait_for_value("SELECT sender_port FROM pg_stat_wal_receiver", &port);
    fleet.set(
        "sources.dane",
        "standby",
        format!("{} user=copier", standby.conninfo()),
    );
    let output = check(&fleet);
    primary.script(&statements(&output, "source dane: primary"));
    central.script(&statements(&output, "target cir"));
    standby.catch_up_with(&primary);
    assert_clean(&fleet);

    fleet.reload();
    central.wait_for_value(
        "SELECT county, id FROM \"Court\".cases WHERE id = 1",
        &central.sql("SELECT 'dane', 1").text(),
    );
    primary.sql("INSERT INTO notes VALUES ('filed'); UPDATE notes SET note = 'served'");
    central.wait_for_value("SELECT note FROM notes", "served");
    assert_clean(&fleet);
}

#[test]
fn it_warns_of_a_table_with_no_key_unless_its_old_rows_are_whole() {
    let (primary, central, mut fleet) = (Cluster::start(), Cluster::start(), Fleet::new());
    primary.sql(
        "CREATE TABLE counts (n int); CREATE TABLE notes (note text);
         CREATE TABLE memos (id int PRIMARY KEY, memo text); ALTER TABLE memos REPLICA IDENTITY NOTHING",
    );
    fleet.add_source("dane", &primary);
    fleet.add_target("cir", &central.conninfo());
    let warned_of = |fleet: &Fleet, outcome: &str| {
        let output = run(&mut fleet.command(&["check"]));
        let warning = |it| format!("\"{it}\" has no key, so an UPDATE or DELETE there {outcome}");
        let tables = ["counts", "memos", "notes"].into_iter();
        Vec::from_iter(tables.filter(|it| output.contains(&warning(*it))))
    };
    assert_eq!(warned_of(&fleet, "stops"), ["counts", "memos", "notes"]);
    fleet.set("sources.dane", "old_rows", "full");
    assert_eq!(warned_of(&fleet, "stops"), ["notes"]);

    let standby = primary.standby(&primary);
    fleet.set("sources.dane", "standby", standby.conninfo());
    fleet.set("sources.dane", "toast", "fill");
    fleet.set("sources.dane", "old_rows_tables", vec!["public.notes"]);
    assert_eq!(warned_of(&fleet, "has a mirror copy"), ["counts", "memos"]);
}

#[test]
fn it_reaches_the_primary_through_its_edge() {
    let (primary, mut fleet) = (Cluster::start(), Fleet::new());
    let edge = Edge::start(&primary);
    fleet.add_source("dane", &primary);
    fleet.set("sources.dane", "edge", format!("127.0.0.1:{}", edge.port()));
    fleet.set(
        "sources.dane",
        "edge_key_file",
        edge.key_file.to_str().unwrap(),
    );
    assert_clean(&fleet);

    run(waltee_command().arg("keygen").arg(fleet.path("other.key")));
    fleet.set("sources.dane", "edge_key_file", "other.key");
    let output = run_failing(&mut fleet.command(&["check"]));
    let mut errors = output.lines().filter(|line| line.contains("ERROR"));
    assert!(
        errors.next().is_some_and(|line| line.contains("key")),
        "{output}"
    );
    assert_eq!(errors.next(), None, "{output}");
}
