//! The Debezium engine.

use std::collections::BTreeMap;
use std::io::{self, PipeWriter};
use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, thread};

use serde_json::{Value, json};

use crate::site::{self, Site};
use crate::support::*;

/// A JVM starts slowly on a busy machine.
const PATIENCE: Duration = Duration::from_secs(300);

/// Without `writes = "primary"`, the publication has to exist.
const EVERYTHING: (&str, &str) = ("publication.name", "everything");

struct Engine {
    process: Process,
    keep_running: PipeWriter,
}

impl Engine {
    fn start(waltee: &Waltee, home: &Path, more: &[(&str, &str)]) -> Self {
        let mut properties = json!({
            "name": "central",
            "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
            "database.hostname": "127.0.0.1",
            "database.port": waltee.port().to_string(),
            "database.dbname": "postgres",
            "database.user": "debezium",
            "database.password": "secret",
            "plugin.name": "pgoutput",
            "topic.prefix": "courts",
            "converter.schemas.enable": "false",
            "offset.storage": "org.apache.kafka.connect.storage.FileOffsetBackingStore",
            "offset.storage.file.filename": home.join("offsets"),
            "offset.flush.interval.ms": "200",
            "snapshot.fetch.size": "500",
            "retriable.restart.connector.wait.ms": "500",
        });
        for &(name, value) in more {
            properties[name] = value.into();
        }
        let (input, keep_running) = io::pipe().unwrap();
        let mut python = site::program("python/bin/python");
        python.args(["-c", include_str!("debezium.py"), &properties.to_string()]);
        python.arg(home.join("events")).stdin(input);
        python.env("JAVA_TOOL_OPTIONS", "-XX:TieredStopAtLevel=1");
        let process = Process::spawn(python.current_dir(home));
        Self {
            process,
            keep_running,
        }
    }

    fn stop(mut self) {
        drop(self.keep_running);
        self.process.success();
    }

    /// Waits until the events so far are `enough`, and gives them.
    fn wait_for(&mut self, home: &Path, enough: impl Fn(&[Value]) -> bool) -> Vec<Value> {
        let (mut events, started) = (Vec::new(), Instant::now());
        while !enough(&events) {
            assert!(self.process.is_running(), "Debezium has stopped");
            assert!(
                started.elapsed() < PATIENCE,
                "Debezium's events do not come"
            );
            thread::sleep(Duration::from_millis(200));
            let text = fs::read_to_string(home.join("events")).unwrap_or_default();
            let whole = text.split_inclusive('\n').filter(|it| it.ends_with('\n'));
            let new = whole.skip(events.len());
            events.extend(new.map(|it| serde_json::from_str::<Value>(it).unwrap()));
        }
        events
    }
}

fn rows<'a>(events: &'a [Value], table: &'a str) -> impl Iterator<Item = &'a Value> {
    let events = events
        .iter()
        .filter(move |it| it["source"]["table"] == table);
    events.map(|event| &event["after"])
}

/// Makes sure that the engine has come as far as the primary has now.
fn catch_up(engine: &mut Engine, primary: &Cluster, home: &Path) -> Vec<Value> {
    let id = primary.value("INSERT INTO marker DEFAULT VALUES RETURNING id");
    let id: u64 = id.parse().unwrap();
    engine.wait_for(home, |events| {
        rows(events, "marker").any(|it| it["id"] == id)
    })
}

#[test]
fn debezium_copies_streams_and_resumes() {
    for major in majors() {
        let logging = Cluster::builder().setting("log_connections", "on");
        let (mut centre, home) = (Centre::of(logging.major(major)), scratch());
        let home = home.path();
        centre.primary.pgbench_tables(true);
        centre.primary.sql(
            "DELETE FROM pgbench_accounts WHERE aid > 3000;
             ALTER TABLE pgbench_history ADD id serial PRIMARY KEY;
             CREATE TABLE marker (id serial PRIMARY KEY);
             CREATE ROLE debezium LOGIN REPLICATION PASSWORD 'secret' IN ROLE pg_read_all_data;
             CREATE PUBLICATION everything FOR ALL TABLES",
        );
        centre.require_passwords();
        let load = centre.primary.pgbench_load(10);

        let mut engine = Engine::start(&centre.waltee, home, &[EVERYTHING]);
        let events = engine.wait_for(home, |events| events.iter().any(|it| it["op"] == "c"));
        let history = |events: &[Value]| -> Vec<_> {
            (rows(events, "pgbench_history").map(|row| row["id"].as_u64().unwrap())).collect()
        };
        assert!(
            events
                .iter()
                .any(|it| it["op"] == "r" && it["source"]["table"] == "pgbench_history")
        );
        (centre.primary).sql("ALTER TABLE marker ADD note text DEFAULT 'added'");
        let events = catch_up(&mut engine, &centre.primary, home);
        assert_eq!(rows(&events, "marker").last().unwrap()["note"], "added");
        let mut once = history(&events);
        once.sort();
        assert!(once.is_sorted_by(|a, b| a < b), "a row came twice");
        let copied = |events: &[Value]| events.iter().filter(|it| it["op"] == "r").count();
        let first_copy = copied(&events);
        engine.stop();

        let trusting = [EVERYTHING, ("offset.mismatch.strategy", "trust_offset")];
        let mut engine = Engine::start(&centre.waltee, home, &trusting);
        catch_up(&mut engine, &centre.primary, home);
        centre.waltee.kill();
        centre.waltee.start_again();
        catch_up(&mut engine, &centre.primary, home);
        drop(load);
        centre.primary.wait_for_pgbench();
        engine.stop();

        let mut engine = Engine::start(
            &centre.waltee,
            home,
            &[EVERYTHING, ("slot.drop.on.stop", "true")],
        );
        let events = catch_up(&mut engine, &centre.primary, home);
        engine.stop();
        assert_eq!(copied(&events), first_copy);
        for (table, key, value) in [
            ("pgbench_accounts", "aid", "abalance"),
            ("pgbench_branches", "bid", "bbalance"),
            ("pgbench_tellers", "tid", "tbalance"),
            ("pgbench_history", "id", "delta"),
        ] {
            let latest = rows(&events, table).map(|row| (row[key].as_u64(), &row[value]));
            let lines: Vec<_> = (latest.collect::<BTreeMap<_, _>>().iter())
                .map(|(key, value)| format!("{}|{value}", key.unwrap()))
                .collect();
            let sql = format!("SELECT {key}, {value} FROM {table} ORDER BY 1");
            assert!(
                lines.join("\n") == centre.primary.value(&sql),
                "{table} differs"
            );
        }
        let mut client = centre.waltee.login().password("postgres").connect();
        assert_eq!(
            client.value("SELECT count(plugin) FROM pg_replication_slots"),
            "0"
        );
        assert!(!centre.primary.log().contains("user=debezium"));
    }
}

/// As after a first copy that was interrupted, there is a slot and no snapshot to go with it.
#[test]
fn debezium_copies_for_a_slot_that_exists() {
    let (centre, home) = (Centre::start(), scratch());
    centre.primary.sql(
        "CREATE TABLE marker (id serial PRIMARY KEY); INSERT INTO marker DEFAULT VALUES;
         CREATE ROLE debezium LOGIN REPLICATION IN ROLE pg_read_all_data;
         CREATE PUBLICATION everything FOR ALL TABLES",
    );
    centre.waltee.logical().create_slot("debezium", "pgoutput");
    let mut engine = Engine::start(&centre.waltee, home.path(), &[EVERYTHING]);
    engine.wait_for(home.path(), |events| !events.is_empty());
    let events = catch_up(&mut engine, &centre.primary, home.path());
    assert!(events.iter().map(|it| &it["op"]).eq(["r", "c"]));
}

/// It creates its own publication, and here also writes a heartbeat.
#[test]
fn debezium_runs_with_its_default_settings() {
    let site = Site::start(Cluster::builder());
    let (primary, home) = (&site.centre.primary, site.home.path());
    primary.sql(
        "CREATE ROLE debezium LOGIN SUPERUSER PASSWORD 'secret'; CREATE TABLE marker (id serial PRIMARY KEY);
         CREATE TABLE beat (id serial PRIMARY KEY)",
    );
    let mut engine = Engine::start(&site.centre.waltee, home, &[]);
    engine.wait_for(home, |events| !events.is_empty());
    site.change_docket();
    let events = catch_up(&mut engine, primary, home);
    engine.stop();
    let mut docket = BTreeMap::new();
    for event in events.iter().filter(|it| it["source"]["table"] == "docket") {
        match &event["after"] {
            Value::Null => docket.remove(&event["before"]["id"].as_u64()),
            row => docket.insert(
                row["id"].as_u64(),
                format!("{}|{}", row["id"], row["title"].as_str().unwrap()),
            ),
        };
    }
    assert_eq!(
        Vec::from_iter(docket.into_values()).join("\n"),
        site.docket()
    );
    assert_eq!(
        primary.value("SELECT pubname FROM pg_publication"),
        "dbz_publication"
    );

    let heartbeat = [
        ("heartbeat.interval.ms", "200"),
        ("heartbeat.action.query", "INSERT INTO beat DEFAULT VALUES"),
    ];
    let mut engine = Engine::start(&site.centre.waltee, home, &heartbeat);
    catch_up(&mut engine, primary, home);
    engine.wait_for(home, |events| rows(events, "beat").count() > 2);
    engine.stop();
}
