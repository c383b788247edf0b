//! Many sources in one process, and SIGHUP.

use std::net::TcpListener;

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::support::*;

fn site(names: &[&str]) -> (Cluster, Fleet) {
    let (primary, mut fleet) = (Cluster::start(), Fleet::new());
    primary.sql("CREATE TABLE docket (id int PRIMARY KEY)");
    names
        .iter()
        .for_each(|name| fleet.add_source(name, &primary));
    fleet.start();
    fleet.wait_until_sound(names.len());
    (primary, fleet)
}

fn open_stream(fleet: &Fleet, source: &str) -> Units {
    let format = Format::test_decoding();
    format.create_slot(fleet.source(source), "audit");
    format.read(fleet.source(source), "audit", Lsn(0))
}

/// Fails if the stream's connection was ever broken.
#[track_caller]
fn assert_flows(stream: &mut Units, primary: &Cluster, id: u32) {
    primary.sql(&format!("INSERT INTO docket VALUES ({id})"));
    let units = stream.until(primary.flush());
    let mut lines = units.iter().flat_map(|it| &it.messages).map(Message::text);
    assert!(lines.any(|line| line.ends_with(&format!("id[integer]:{id}"))));
}

fn source<'a>(status: &'a Value, name: &str) -> &'a Value {
    item(&status["sources"], "name", name)
}

#[test]
fn sources_come_change_and_go_while_another_streams() {
    let (primary, mut fleet) = site(&["dane", "rock"]);
    let mut dane = open_stream(&fleet, "dane");
    let rock = open_stream(&fleet, "rock");

    fleet.add_source("iowa", &primary);
    fleet.set("sources.rock", "max_size", "1GB");
    assert!(fleet.reload().contains("go on: 1, that start: 2"));
    assert!(rock.stream.error().message.contains("waltee is stopping"));
    let status = fleet.wait_until_sound(3);
    assert_eq!(source(&status, "rock")["disk"]["limit_bytes"], 1 << 30);
    let mut rock = Format::test_decoding().read(fleet.source("rock"), "audit", Lsn(0));
    assert_flows(&mut rock, &primary, 1);
    assert_flows(&mut open_stream(&fleet, "iowa"), &primary, 2);
    assert!(run(&mut fleet.command(&["slot", "list", "--source", "rock"])).contains("active"));

    let removed = fleet.section("sources").remove("rock").unwrap();
    fleet.reload();
    let status = fleet.wait_until_sound(2);
    let leftover = item(&status["faults"], "kind", "leftover")["message"].to_string();
    assert!(leftover.contains("data/rock") && leftover.contains("drop waltee's slot"));
    wait_until("the port to close", || {
        fleet.source("rock").login().try_connect().is_err()
    });

    fleet.set("sources", "rock", removed);
    fleet.reload();
    assert_eq!(fleet.wait_until_sound(3)["faults"], serde_json::json!([]));
    assert_flows(&mut dane, &primary, 3);
    fleet.process().signal(Signal::SIGTERM);
    fleet.process().success();
}

#[test]
fn two_sources_swap_their_ports_in_a_burst_of_reloads() {
    let (primary, mut fleet) = site(&["dane", "rock"]);
    drop(open_stream(&fleet, "dane"));
    for _ in 0..5 {
        let [dane, rock] =
            ["sources.dane", "sources.rock"].map(|it| fleet.section(it)["listen"].clone());
        fleet.set("sources.dane", "listen", rock);
        fleet.set("sources.rock", "listen", dane);
        assert!(fleet.reload().contains("that start: 2"));
    }
    fleet.wait_until_sound(2);
    let mut moved = Format::test_decoding().read(fleet.source("rock"), "audit", Lsn(0));
    assert_flows(&mut moved, &primary, 1);
}

#[test]
fn a_bad_file_is_refused_whole() {
    let (primary, mut fleet) = site(&["dane", "rock"]);
    let mut rock = open_stream(&fleet, "rock");
    let good = fleet.config.clone();
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = taken.local_addr().unwrap().to_string();
    for (section, key, value, expected) in [
        (
            "sources.dane",
            "max_sise",
            "1GB",
            "did you mean \"max_size\"?",
        ),
        ("sources.dane", "listen", &taken, "cannot listen on"),
        ("sources.dane", "tls_cert", "none.crt", "tls_key"),
        ("", "http", &taken, "http: cannot listen on"),
        ("", "data_dir", "other", "data_dir cannot change"),
    ] {
        fleet.config = good.clone();
        fleet.section("sources").remove("rock");
        fleet.add_source("adams", &primary);
        match section {
            "" => drop(fleet.config.insert(key.into(), value.into())),
            _ => fleet.set(section, key, value),
        }
        let line = fleet.reload();
        assert!(
            line.contains("not reloaded") && line.contains(expected),
            "{line}"
        );
        let status = fleet.wait_for("the fault", |it| {
            let message = item(&it["faults"], "kind", "config_rejected")["message"].as_str();
            message.is_some_and(|message| message.contains(expected))
        });
        assert!(source(&status, "adams").is_null() && !fleet.path("data/adams").exists());
        assert!(fleet.source("adams").login().try_connect().is_err());
    }
    fleet.config = good.clone();
    fleet.set("sources.dane", "colour", "green");
    assert!(run(&mut fleet.command(&["status"])).contains("data_dir cannot change"));

    fleet.config = good;
    fleet.http = Port::reserve().unwrap();
    fleet.config["http"] = format!("127.0.0.1:{}", fleet.http.number).into();
    assert!(fleet.reload().contains("go on: 2, that start: 0"));
    assert_eq!(fleet.wait_until_sound(2)["faults"], serde_json::json!([]));
    assert_eq!(fleet.get("/healthz").0, 200);
    assert_flows(&mut rock, &primary, 1);
}

#[test]
fn a_source_that_is_down_or_has_failed_affects_no_other_and_a_reload_revives_it() {
    let (primary, mut fleet) = site(&["dane", "rock"]);
    let mut dane = open_stream(&fleet, "dane");
    let (nowhere, stranger) = (Port::reserve().unwrap(), Cluster::builder().fresh().start());
    fleet.add_source("iowa", &nowhere);
    fleet.add_source("rock", &stranger);
    fleet.reload();
    let kind = |status: &Value, name| source(status, name)["faults"][0]["kind"].clone();
    let status = fleet.wait_for("both faults", |it| {
        kind(it, "iowa") == "primary_unavailable" && kind(it, "rock") == "source_stopped"
    });
    assert_eq!(status["sources"][2]["name"], "dane", "the worst come first");
    assert_flows(&mut dane, &primary, 1);

    fleet.add_source("iowa", &primary);
    fleet.add_source("rock", &primary);
    fleet.reload();
    fleet.wait_until_sound(3);
    assert_flows(&mut dane, &primary, 2);
}

#[test]
fn targets_come_change_and_go_while_their_source_and_the_others_run() {
    let (primary, mut fleet) = site(&["dane"]);
    let mut stream = open_stream(&fleet, "dane");
    let central = Cluster::start();
    let target =
        |status: &Value, name| item(&source(status, "dane")["consumers"], "name", name).clone();
    for name in ["first", "second"] {
        central.sql(&format!("CREATE DATABASE {name}"));
        fleet.add_target(name, &format!("{} dbname={name}", central.conninfo()));
        fleet.reload();
        fleet.wait_for(name, |it| target(it, name)["state"] == "streaming");
    }
    let wait_for_rows = |database, expected: &str| {
        let mut client = central.login().database(database).connect();
        let query = "SELECT string_agg(county || id, ' ' ORDER BY id, county) FROM docket";
        wait_until(expected, || {
            client.try_sql(query).is_ok_and(|it| it.text() == expected)
        });
    };
    assert_flows(&mut stream, &primary, 1);
    wait_for_rows("second", "dane1");

    let second = fleet.section("targets").remove("second").unwrap();
    fleet.reload();
    fleet.wait_for("the slot to be left over", |it| {
        let fault = item(&source(it, "dane")["faults"], "kind", "leftover");
        fault["message"]
            .to_string()
            .contains("waltee slot drop target_second --source dane")
    });
    assert_flows(&mut stream, &primary, 2);
    wait_for_rows("first", "dane1 dane2");
    wait_for_rows("second", "dane1");

    fleet.set("targets", "second", second);
    fleet.reload();
    wait_for_rows("second", "dane1 dane2");
    fleet.set("targets.second", "workers", 2);
    fleet.add_source("rock", &primary);
    fleet.reload();
    fleet.wait_for("the new source's target", |it| {
        item(&source(it, "rock")["consumers"], "name", "second")["state"] == "streaming"
    });
    assert_flows(&mut stream, &primary, 3);
    wait_for_rows("second", "dane1 dane2 dane3 rock3");
    let log = fleet.process().log();
    assert_eq!(log.matches("stopped target second").count(), 2, "{log}");
    assert!(!log.contains("stopped target first"), "{log}");
}

#[test]
fn without_a_file_a_hangup_does_no_harm() {
    let primary = Cluster::start();
    let mut waltee = Waltee::builder(&primary).flags().start();
    waltee.process().signal(Signal::SIGHUP);
    waltee.wait_for_log("nothing to reload");
    waltee.stop();
}
