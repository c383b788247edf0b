//! The names that scripts, configuration files and dashboards rely on.
//!
//! Each is a line of `interface.txt`, found by running the program. A later build may add lines,
//! and must not lose any.

use std::collections::BTreeSet;
use std::fs;

use nix::sys::signal::Signal;
use serde_json::Value;

use super::{keep, releases};
use crate::support::*;

type Facts = BTreeSet<String>;

#[test]
fn released_names_are_all_still_there() {
    let facts = survey();
    for release in releases() {
        let pinned = fs::read_to_string(release.join("interface.txt")).unwrap();
        let lost: Vec<_> = pinned.lines().filter(|it| !facts.contains(*it)).collect();
        assert!(!pinned.is_empty(), "{release:?} pins nothing");
        assert!(lost.is_empty(), "{release:?} had\n{}", lost.join("\n"));
    }
}

#[test]
fn the_survey_finds_names_of_each_kind() {
    let facts = survey();
    for expected in [
        "command waltee slot create --plugin: default pgoutput",
        "command waltee slot move: argument 2",
        "command waltee replay -o: takes a value",
        "key targets.nats.url",
        "metric waltee_wan_bytes_total counter",
        "metric waltee_wan_bytes_total direction=sent",
        "route /healthz 200",
        "status .sources[].replayed.lag_bytes integer",
        "log .spans[].name string",
    ] {
        assert!(facts.contains(expected), "no {expected:?} in {facts:#?}");
    }
    assert_every_key_is_among(&facts);
    keep("interface.txt", || {
        String::from_iter(facts.iter().map(|it| format!("{it}\n")))
    });
}

fn survey() -> Facts {
    let mut facts = Facts::new();
    survey_command(&[], &mut facts);
    survey_running(&mut facts);
    facts
}

/// Reads a command's help, and that of its subcommands.
fn survey_command(words: &[&str], facts: &mut Facts) {
    let help = run(waltee_command().args(words).arg("-h"));
    let command = [&["command", "waltee"], words].concat().join(" ");
    let (mut section, mut subject, mut arguments) = ("", String::new(), 0);
    for line in help.lines() {
        let head = line.trim_start().split("  ").next().unwrap();
        if !line.starts_with(' ') {
            section = line;
        } else if section == "Commands:" && head != "help" {
            survey_command(&[words, &[head]].concat(), facts);
        } else if section == "Arguments:" && head.starts_with(['<', '[']) {
            arguments += 1;
            subject = format!("{command}: argument {arguments}");
            facts.insert(subject.clone());
        } else if head.starts_with('-') {
            let takes = if head.contains('<') { "a" } else { "no" };
            for flag in head.split([' ', ',']).filter(|it| it.starts_with('-')) {
                subject = format!("{command} {flag}");
                facts.insert(format!("{subject}: takes {takes} value"));
            }
        }
        for (opening, name) in [("[default: ", "default"), ("[possible values: ", "may be")] {
            if let Some((_, rest)) = line.split_once(opening) {
                let values = rest.split(']').next().unwrap().split(", ");
                facts.extend(values.map(|value| format!("{subject}: {name} {value}")));
            }
        }
    }
    facts.insert(command);
}

/// Runs waltee with every key set, and reads its status, its port and its log.
fn survey_running(facts: &mut Facts) {
    let (primary, nats) = (Cluster::start(), Nats::start(""));
    let (edge, mut fleet) = (Edge::start(&primary), Fleet::new());
    let standby = primary.standby(&primary);
    primary.sql("CREATE DATABASE central");
    configure(&mut fleet, &primary, &standby, &edge, &nats);
    let mut waltee = Process::spawn(&mut fleet.command(&["run", "--log-format", "json"]));
    wait_until("waltee to serve", || {
        assert!(waltee.is_running(), "waltee refused its configuration");
        let client = fleet.source("dane").login().physical().try_connect();
        client.is_ok_and(|mut client| client.try_sql("IDENTIFY_SYSTEM").is_ok())
    });
    survey_keys(&fleet.config, facts);

    standby.set("primary_conninfo", &fleet.source("dane").conninfo());
    wait_until("decoding to start", || {
        let reader = Format::test_decoding().login(fleet.source("dane"));
        reader.try_connect().is_ok()
    });
    Format::test_decoding().create_slot(fleet.source("dane"), "reader");
    primary.sql("CREATE TABLE cases (id int PRIMARY KEY, kind text)");
    fleet.wait_for("every consumer to have a position", |status| {
        let source = &status["sources"][0];
        let has_position = |name| item(&source["consumers"], "name", name)["progress"].is_object();
        source["replayed"].is_object() && ["reader", "file", "nats"].into_iter().all(has_position)
    });
    for route in ["/", "/sources/dane", "/metrics", "/healthz"] {
        wait_until(route, || fleet.get(route).0 == 200);
        facts.insert(format!("route {route} 200"));
    }

    // A reload that is refused is a fault that belongs to no source.
    fleet.config.insert("misspelt".into(), true.into());
    fleet.command(&[]);
    waltee.signal(Signal::SIGHUP);
    let status = fleet.wait_for("two faults", |status| {
        let waiting = item(&status["sources"][0]["faults"], "consumer", "waiting");
        waiting.is_object() && status["faults"][0].is_object()
    });
    survey_json("status ", &status, facts);
    survey_metrics(&fleet.get("/metrics").1, facts);
    let line = waltee.wait_for_log(r#"[{"id":"dane","name":"source"}]"#);
    survey_json("log ", &serde_json::from_str(&line).unwrap(), facts);

    let (mut spare, first) = (Fleet::new(), fleet.source("dane").conninfo());
    spare.add_source("dane", &primary);
    (spare.section("sources.dane")).insert("spare_of".into(), first.into());
    spare.start();
    let status = spare.wait_for("a spare", |it| it["sources"][0]["spare_of"].is_string());
    survey_json("status ", &status, facts);
    survey_keys(&spare.config, facts);
}

/// Sets every key. The target `waiting` asks for TLS of a server that has none, and so has a fault.
fn configure(fleet: &mut Fleet, primary: &Cluster, standby: &Cluster, edge: &Edge, nats: &Nats) {
    let tls = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    fs::write(fleet.path("tls.crt"), tls.cert.pem()).unwrap();
    fs::write(fleet.path("tls.key"), tls.signing_key.serialize_pem()).unwrap();
    fs::write(fleet.path("line.txt"), "{{ op }}\n").unwrap();
    fs::copy(&edge.key_file, fleet.path("edge.key")).unwrap();
    let (standby, edge) = (standby.conninfo(), format!("127.0.0.1:{}", edge.port()));
    let defaults = toml::toml! { keep_history = "2h" };
    fleet.config.insert("defaults".into(), defaults.into());
    fleet.add_source("dane", primary);
    fleet.section("sources.dane").extend(toml::toml! {
        standby = standby
        edge = edge
        edge_key_file = "edge.key"
        wait_for_standby = false
        spare_timeout = "5min"
        keep_history = "1d 12h"
        max_size = "1.5 GB"
        tls_cert = "tls.crt"
        tls_key = "tls.key"
        allow = ["127.0.0.0/8"]
        allow_plaintext = false
        max_connections = 50
        writes = "primary"
        exclude = ["public.sealed", "public.party.ssn"]
        hex_types = ["public.seg"]
        old_rows = "full"
        old_rows_tables = ["public.cases", "audit.*"]
        toast = "fill"
        toast_tables = ["public.cases"]
        large_objects = false
    });
    let central = primary.conninfo() + " dbname=central";
    let [url, tls_url] = ["nats", "tls"].map(|scheme| format!("{scheme}://{}", nats.address()));
    let audit = central.clone();
    *fleet.section("targets") = toml::toml! {
        [postgres]
        kind = "postgres"
        conninfo = central
        mode = "mirror"
        source_column = "county"
        workers = 1
        max_copies = 4
        copy = false
        follow_drops = true
        verify_every = "1d"

        [history]
        kind = "postgres"
        conninfo = audit
        mode = "history"
        history_table = "public.changes"
        baseline = false

        [file]
        kind = "file"
        directory = "trail"
        rotate_size = "1MB"
        rotate_after = "90min"
        extension = "txt"
        context = false
        template = "line.txt"
        baseline = false

        [command]
        kind = "command"
        command = ["sed", "--unbuffered", "--quiet", "s/^commit$/ok/p"]
        template = "line.txt"
        timeout = "2min"
        baseline = false
        context = true

        [nats]
        kind = "nats"
        url = url
        stream = "courts"
        subject = "courts.changes"
        template = "line.txt"
        baseline = false
        context = true

        [waiting]
        kind = "nats"
        url = tls_url
        tls_root_cert = "tls.crt"
    };
    let shared = toml::toml! {
        database = "postgres"
        sources = ["dane"]
        tables = ["public.case*"]
        operations = ["insert", "update", "delete", "truncate"]
        columns = ["public.cases.kind"]
        where = { "public.cases.kind" = ["CF", "CM"] }
        deliver = "transactions"
        large_objects = false
    };
    for (_, target) in fleet.section("targets") {
        target.as_table_mut().unwrap().extend(shared.clone());
    }
}

/// Lists the keys of a configuration that waltee has accepted. It refuses those it does not know.
fn survey_keys(config: &toml::Table, facts: &mut Facts) {
    facts.extend(config.keys().map(|key| format!("key {key}")));
    let source = config["sources"]["dane"].as_table().unwrap();
    facts.extend(source.keys().map(|key| format!("key sources.NAME.{key}")));
    let targets = config.get("targets").map(|it| it.as_table().unwrap());
    for target in targets.into_iter().flat_map(|it| it.values()) {
        let kind = target["kind"].as_str().unwrap();
        let keys = target.as_table().unwrap().keys();
        facts.extend(keys.map(|key| format!("key targets.{kind}.{key}")));
    }
}

/// A key that the survey lacks would not be pinned with the next release. waltee lists its keys
/// when it refuses one.
fn assert_every_key_is_among(facts: &Facts) {
    let home = scratch();
    let source = "[sources.dane]\nprimary = 'host=127.0.0.1'\nlisten = '127.0.0.1:6432'\n";
    let target = |kind| {
        let section = format!("{source}[targets.t]\nkind = '{kind}'\n");
        (format!("targets.{kind}."), section)
    };
    let others = [("", ""), ("sources.NAME.", source)].map(|(a, b)| (a.into(), b.into()));
    for (prefix, section) in ["postgres", "file", "nats", "command"]
        .map(target)
        .into_iter()
        .chain(others)
    {
        let path = home.path().join("waltee.toml");
        fs::write(&path, format!("data_dir = 'd'\n{section}no_such_key = 1")).unwrap();
        let refusal = run_failing(waltee_command().args(["run", "--config"]).arg(path));
        let (_, keys) = refusal.split_once("the keys here are ").expect(&refusal);
        let unset = (keys.trim_end().split(", "))
            .filter(|it| !facts.contains(&format!("key {prefix}{it}")));
        let unset = Vec::from_iter(unset);
        assert!(
            unset.is_empty(),
            "the survey does not set {prefix}{unset:?}"
        );
    }
}

/// Lists each member with its type. One that is null shows only that it exists.
fn survey_json(path: &str, value: &Value, facts: &mut Facts) {
    let kind = match value {
        Value::Null => return,
        Value::Bool(_) => "boolean",
        Value::Number(number) if number.is_f64() => "number",
        Value::Number(_) => "integer",
        Value::String(_) => "string",
        Value::Array(items) => {
            for item in items {
                survey_json(&format!("{path}[]"), item, facts);
            }
            "array"
        }
        Value::Object(members) => {
            for (name, member) in members {
                facts.insert(format!("{path}.{name}"));
                survey_json(&format!("{path}.{name}"), member, facts);
            }
            "object"
        }
    };
    facts.insert(format!("{} {kind}", path.trim_end()));
}

/// Lists each metric's type and labels, and the values of the labels that always have the same.
fn survey_metrics(text: &str, facts: &mut Facts) {
    for line in text.lines() {
        if let Some(declaration) = line.strip_prefix("# TYPE ") {
            facts.insert(format!("metric {declaration}"));
        } else if let Some((name, rest)) = line.split_once('{').filter(|_| !line.starts_with('#')) {
            for label in rest.split('}').next().unwrap().split(',') {
                let (label, value) = label.split_once('=').unwrap();
                facts.insert(format!("metric {name} label {label}"));
                if ["stage", "direction"].contains(&label) {
                    facts.insert(format!("metric {name} {label}={}", value.trim_matches('"')));
                }
            }
        }
    }
}
