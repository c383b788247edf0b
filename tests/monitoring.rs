//! `waltee status`, the `http` port, JSON logs and completions.

use std::io::{Read, Write};
use std::process::Command;

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::support::*;

/// Waits until the one source's status meets `condition`, and gives it.
#[track_caller]
fn wait_for_source(waltee: &Waltee, what: &str, condition: impl Fn(&Value) -> bool) -> Value {
    wait_for_status(&waltee.data_dir(), what, |it| condition(&it["sources"][0]))["sources"][0]
        .take()
}

fn lsn(progress: &Value) -> Lsn {
    progress["position"].as_str().map_or(Lsn(0), Lsn::parse)
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_default()
}

fn metric(fleet: &Fleet, series: &str) -> Option<f64> {
    let (_, text) = fleet.get("/metrics");
    let mut lines = text.lines();
    Some(
        lines
            .find_map(|it| it.strip_prefix(series))?
            .trim()
            .parse()
            .unwrap(),
    )
}

#[test]
fn status_tells_who_is_behind_and_what_that_holds() {
    let primary = Cluster::with_small_segments().start();
    let mut waltee = Waltee::start(&primary);
    let mut standby = primary.standby(&waltee);
    let format = Format::test_decoding();
    let start = format.create_slot(&waltee, "idle");
    format.create_slot(&waltee, "eager");
    let began = std::time::Instant::now();
    primary.write_filings(3);
    let end = primary.flush();
    let mut eager = format.read(&waltee, "eager", Lsn(0));
    eager.until(end);
    eager.stream.confirm(end);

    let consumer = |source: &Value, name| item(&source["consumers"], "name", name).clone();
    let source = wait_for_source(&waltee, "all but one to catch up", |it| {
        ["received", "decoded", "replayed"]
            .iter()
            .all(|stage| lsn(&it[stage]) >= end)
            && lsn(&consumer(it, "eager")["progress"]) >= end
            && number(&consumer(it, "idle")["progress"]["lag_seconds"]) > 2.0
    });
    let (idle, mib) = (consumer(&source, "idle"), MIB as f64);
    assert_eq!(
        (&idle["state"], &idle["kind"]),
        (&"idle".into(), &"logical".into())
    );
    assert_eq!(lsn(&idle["progress"]), start);
    assert!(number(&idle["progress"]["lag_bytes"]) >= (end.0 - start.0) as f64);
    assert!(number(&idle["progress"]["lag_seconds"]) < began.elapsed().as_secs_f64() + 5.0);
    assert!(number(&source["wan"]["received_bytes"]) > 3.0 * mib);
    let held = item(&source["disk"]["holders"], "name", "idle");
    assert!(number(&held["bytes"]) > 2.0 * mib, "{held}");
    assert!(
        held["reason"].to_string().contains("not connected"),
        "{held}"
    );
    assert!(number(&source["disk"]["used_bytes"]) > 5.0 * mib);

    primary.sql("SELECT pg_switch_wal()");
    let end = primary.value("SELECT pg_current_wal_flush_lsn()");
    wait_for_source(&waltee, "no lag after a switch", |it| {
        lsn(&it["decoded"]) >= Lsn::parse(&end) && it["decoded"]["lag_seconds"] == 0.0
    });

    standby.stop();
    wait_for_fault(&waltee, "standby_absent", "waltee slot drop standby_");
    let mut status = waltee_command();
    status
        .args(["status", "--config"])
        .arg(waltee.config_file());
    let table = run(&mut status);
    let row = table
        .lines()
        .find(|line| line.contains(" idle ") && line.contains("logical"));
    assert!(row.unwrap().contains(&start.to_string()), "{table}");
    assert!(
        table.contains("slot idle") && table.contains("WARNING: default: nothing streams"),
        "{table}"
    );

    waltee.stop();
    assert!(run_failing(&mut status).contains("waltee is not running"));
    let day_ago = std::time::SystemTime::now() - std::time::Duration::from_secs(86_400);
    for segment in waltee.segments() {
        std::fs::File::open(segment)
            .unwrap()
            .set_modified(day_ago)
            .unwrap();
    }
    waltee.set("keep_history", "2 days");
    waltee.start_again();
    wait_for_source(&waltee, "the lag to outlive a restart", |it| {
        number(&consumer(it, "idle")["progress"]["lag_seconds"]) >= 86_400.0
    });
}

#[test]
fn a_fault_of_the_primary_or_the_disk_shows_for_as_long_as_it_lasts() {
    let mut primary = Cluster::with_small_segments().start();
    let (waltee, disk) = Disk::start(Waltee::builder(&primary));
    let recovers = || {
        wait_for_source(&waltee, "no fault", |it| {
            it["health"] == "ok" && it["streaming"] == true
        })
    };
    recovers();
    primary.stop();
    wait_for_fault(&waltee, "primary_unavailable", "check that PostgreSQL runs");
    primary.start_again();
    recovers();

    disk.set_full(true);
    primary.write_filings(2);
    wait_for_fault(&waltee, "disk_full", "free some space");
    disk.set_full(false);
    recovers();

    disk.set_stalled(true);
    primary.write_filings(1);
    wait_for_fault(&waltee, "disk_slow", "check the disk");
    disk.set_stalled(false);
    recovers();
}

#[test]
fn a_stopped_decoder_shows_and_a_reload_starts_it_again() {
    let primary = Cluster::start();
    let mut waltee = Waltee::start(&primary);
    wait_for_source(&waltee, "decoding", |it| !it["decoded"].is_null());
    waltee.stop();
    let checkpoints = waltee.source_dir().join("checkpoints");
    for file in files_under(&checkpoints) {
        std::fs::write(file, "damaged").unwrap();
    }
    waltee.start_again();
    wait_for_fault(&waltee, "decoder_stopped", "restore the file");
    std::fs::remove_dir_all(checkpoints).unwrap();
    waltee.process().signal(Signal::SIGHUP);
    wait_for_source(&waltee, "decoding", |it| {
        it["health"] == "ok" && !it["decoded"].is_null()
    });
}

#[test]
fn a_consumers_error_shows_until_it_gets_further() {
    let primary = Cluster::start();
    primary.sql("CREATE EXTENSION seg; CREATE TABLE plats (extent seg); CREATE PUBLICATION every FOR ALL TABLES; CREATE PUBLICATION nothing");
    let mut fleet = Fleet::new();
    fleet.add_source("dane", &primary);
    fleet.start();
    Format::pgoutput("every").create_slot(fleet.source("dane"), "audit");
    primary.sql("INSERT INTO plats VALUES ('1..2')");
    let refusal = Format::pgoutput("every").refusal(fleet.source("dane"), "audit");
    let status = fleet.wait_for("the fault", |it| it["sources"][0]["health"] == "error");
    let fault = &status["sources"][0]["faults"][0];
    assert_eq!(
        (&fault["kind"], &fault["consumer"]),
        (&"consumer_stopped".into(), &"audit".into())
    );
    assert!(
        fault["message"]
            .as_str()
            .unwrap()
            .contains(&refusal.message),
        "{fault}"
    );

    assert_eq!(
        fleet.get("/healthz"),
        (503, "dane: consumer_stopped\n".into())
    );
    let faults = r#"waltee_faults{source="dane",kind="consumer_stopped",severity="error"}"#;
    let up = r#"waltee_consumer_up{source="dane",kind="logical",name="audit"}"#;
    assert_eq!(
        [metric(&fleet, faults), metric(&fleet, up)],
        [Some(1.0), Some(0.0)]
    );
    for path in ["/", "/sources/dane"] {
        let (_, page) = fleet.get(path);
        assert!(
            page.contains("stopped by an error") && !page.contains("extent"),
            "{page}"
        );
    }

    let mut stream = Format::pgoutput("nothing").read(fleet.source("dane"), "audit", Lsn(0));
    let end = primary.flush();
    stream.until(end);
    fleet.wait_until_sound(1);
    assert_eq!(fleet.get("/healthz"), (200, "ok\n".into()));
    assert_eq!(
        [metric(&fleet, faults), metric(&fleet, up)],
        [None, Some(1.0)]
    );
    let position = metric(&fleet, r#"waltee_source_position_bytes{source="dane"}"#);
    assert!(position.unwrap() >= end.0 as f64);
}

#[test]
fn the_http_port_only_reads_and_outlasts_slow_clients() {
    let (primary, mut fleet) = (Cluster::start(), Fleet::new());
    fleet.add_source("dane", &primary);
    fleet.start();
    fleet.wait_until_sound(1);
    let mut slow: Vec<_> = (0..100).map(|_| fleet.connect_http()).collect();
    slow[99].write_all(b"GET /metrics HTT").unwrap();
    assert_eq!(fleet.get("/healthz").0, 200);
    assert_eq!(
        fleet.request("HEAD / HTTP/1.0\r\n\r\n"),
        (200, String::new())
    );
    assert_eq!(fleet.request("POST / HTTP/1.0\r\n\r\n").0, 405);
    assert_eq!(fleet.request("nonsense\r\n\r\n").0, 400);
    for path in ["/favicon.ico", "/sources/", "/sources/../waltee.toml"] {
        assert_eq!(fleet.get(path).0, 404, "{path}");
    }
    for mut socket in slow {
        let closed = socket.read_to_end(&mut Vec::new()).map_err(|it| it.kind());
        assert!(
            matches!(closed, Ok(_) | Err(std::io::ErrorKind::ConnectionReset)),
            "{closed:?}"
        );
    }
}

#[test]
fn every_line_of_a_json_log_is_json() {
    let (primary, mut fleet) = (Cluster::start(), Fleet::new());
    fleet.add_source("dane", &primary);
    let mut command = fleet.command(&["run", "--log-format", "json"]);
    let mut waltee = Process::spawn(&mut command);
    let line: Value = serde_json::from_str(&waltee.wait_for_log("listening on")).unwrap();
    assert_eq!(
        (&line["level"], &line["spans"][0]["name"]),
        (&"INFO".into(), &"source".into())
    );
    assert_eq!(line["spans"][0]["id"], "dane");
    let refusal = run_failing(&mut command);
    waltee.signal(Signal::SIGTERM);
    for line in waltee.success().lines().chain(refusal.lines()) {
        let line: Value = serde_json::from_str(line).unwrap();
        assert!(
            line["message"].is_string() && line["timestamp"].is_string(),
            "{line}"
        );
    }
}

#[test]
fn bash_completes_commands_and_flags() {
    let script = run(waltee_command().args(["completions", "bash"]));
    let ask =
        "COMP_WORDS=(waltee status --j); COMP_CWORD=2; _waltee waltee --j status; echo $COMPREPLY";
    let mut bash = Command::new("bash");
    let dir = scratch();
    std::fs::write(dir.path().join("try"), format!("{script}\n{ask}")).unwrap();
    assert_eq!(run(bash.arg(dir.path().join("try"))).trim(), "--json");
}
