//! `kind = "nats"`, against a real server.

use serde_json::{Value, json};

use crate::support::*;

fn publisher(primary: &Cluster, nats: &Nats, keys: &str) -> Waltee {
    let keys = format!("kind = 'nats'\nurl = 'nats://{}'\n{keys}", nats.address());
    let waltee = Waltee::builder(primary).target("bus", &keys).start();
    waltee.wait_for_target("streaming");
    waltee
}

/// The stream's messages, once so many transactions are in it.
fn published(nats: &Nats, stream: &str, transactions: usize) -> Vec<Published> {
    wait_until("the transactions to be published", || {
        let info = nats.call(&format!("INFO.{stream}"), json!({"subjects_filter": ">"}));
        let mut subjects = info["state"]["subjects"].as_object().into_iter().flatten();
        subjects.any(|(name, count)| {
            name.ends_with(".commit") && count.as_u64() >= Some(transactions as u64)
        })
    });
    nats.messages(stream)
}

fn body(message: &Published) -> Value {
    serde_json::from_slice(&message.body).unwrap()
}

fn inserted(messages: &[Published]) -> Vec<u64> {
    messages
        .iter()
        .filter_map(|it| body(it)["new"]["id"].as_u64())
        .collect()
}

#[test]
fn names_stay_text_and_a_large_change_comes_in_parts() {
    let (primary, nats) = (Cluster::start(), Nats::start("max_payload: 4096"));
    let odd = "\"a.b\".\"> * é\r\nPUB %\"";
    primary.sql(&format!(
        "CREATE SCHEMA \"a.b\"; CREATE TABLE {odd} (id int)"
    ));
    let _waltee = publisher(&primary, &nats, "");
    primary.sql(&format!(
        "CREATE TABLE briefs (text text); INSERT INTO {odd} VALUES (1); TRUNCATE {odd}, briefs;
         SELECT pg_logical_emit_message(true, 'clerk', 'note')"
    ));
    primary
        .sql("INSERT INTO briefs SELECT string_agg(n || '§', '') FROM generate_series(1, 5000) n");
    let messages = published(&nats, "waltee_bus", 2);

    let (parts, whole): (Vec<_>, Vec<_>) = messages
        .iter()
        .partition(|it| it.headers.contains_key("Waltee-Offset"));
    let subjects: Vec<_> = whole
        .iter()
        .map(|it| it.subject.strip_prefix("waltee.bus.default.").unwrap())
        .collect();
    let odd = "a%2Eb.%3E%20%2A%20%C3%A9%0D%0APUB%20%25";
    let [insert, truncate] = ["insert", "truncate"].map(|op| format!("{odd}.{op}"));
    let first = [
        "begin",
        "public.briefs.table_created",
        &insert,
        &truncate,
        "public.briefs.truncate",
        "message",
        "commit",
    ];
    assert_eq!(subjects, [&first[..], &["begin", "commit"]].concat());
    assert_eq!(body(whole[2])["table"], "> * é\r\nPUB %");

    let mut joined = Vec::new();
    for part in &parts {
        assert_eq!(part.subject, "waltee.bus.default.public.briefs.insert");
        assert_eq!(part.headers["Waltee-Offset"], joined.len().to_string());
        joined.extend(&part.body);
    }
    assert!(
        parts.len() > 5
            && parts
                .iter()
                .all(|it| it.headers["Waltee-Length"] == joined.len().to_string())
    );
    let line: Value = serde_json::from_slice(&joined).unwrap();
    assert_eq!(line["new"]["text"], primary.value("TABLE briefs"));
}

#[test]
fn nothing_is_repeated_or_lost_though_outages_outlast_the_duplicate_window() {
    let (primary, mut nats) = (Cluster::start(), Nats::start(""));
    let window = 100_000_000;
    nats.call(
        "CREATE.courts",
        json!({"name": "courts", "subjects": ["courts.>"], "duplicate_window": window}),
    );
    primary.sql("CREATE TABLE docket (id int)");
    let mut waltee = publisher(&primary, &nats, "stream = 'courts'\nsubject = 'courts'");
    let stored = |nats: &Nats| nats.call("INFO.courts", json!({}))["state"]["last_seq"].as_u64();
    let (rounds, mut total, mut rng) = (scaled(4), 0, rng());
    for round in 0..rounds {
        let (before, first) = (stored(&nats), total + 1);
        total += rng.u64(200..600);
        primary.sql(&format!(
            "INSERT INTO docket SELECT generate_series({first}, {total})"
        ));
        wait_until("a part to be published", || stored(&nats) > before);
        if round % 2 == 0 {
            waltee.kill();
            std::thread::sleep(std::time::Duration::from_nanos(3 * window));
            waltee.start_again();
        } else {
            nats.stop();
            waltee.wait_for_target("cannot publish to NATS");
            nats.start_again();
        }
    }
    let messages = published(&nats, "courts", rounds);
    assert_eq!(inserted(&messages), Vec::from_iter(1..=total));
    assert_eq!(messages.len(), total as usize + 2 * rounds);
    assert!(messages.is_sorted_by(|a, b| a.headers["Nats-Msg-Id"] < b.headers["Nats-Msg-Id"]));
}

#[test]
fn a_full_stream_is_waited_for_and_the_ids_alone_make_a_retry_harmless() {
    let (primary, nats) = (Cluster::start(), Nats::start(""));
    let stream = |most: i32| json!({"name": "waltee_bus", "subjects": ["waltee.>"], "max_msgs": most, "discard": "new"});
    nats.call("CREATE.waltee_bus", stream(5));
    primary.sql("CREATE TABLE docket (id int)");
    let mut waltee = publisher(&primary, &nats, "");
    primary.sql("INSERT INTO docket SELECT generate_series(1, 20)");
    waltee.wait_for_target("the stream waltee_bus refuses a message: maximum messages exceeded");
    waltee.kill();
    std::fs::remove_file(waltee.source_dir().join("targets/bus")).unwrap();
    nats.call("UPDATE.waltee_bus", stream(-1));
    waltee.start_again();
    assert_eq!(
        inserted(&published(&nats, "waltee_bus", 1)),
        Vec::from_iter(1..=20)
    );
}

#[test]
fn it_logs_in_over_tls_and_says_why_it_cannot() {
    let (primary, home) = (Cluster::start(), scratch());
    let issued = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let (certificate, key) = (home.path().join("cert.pem"), home.path().join("key.pem"));
    std::fs::write(&certificate, issued.cert.pem()).unwrap();
    std::fs::write(&key, issued.signing_key.serialize_pem()).unwrap();
    let nats = Nats::start(&format!(
        "tls {{ cert_file: {certificate:?}, key_file: {key:?}, timeout: 30 }}
         authorization {{ user: clerk, password: \"s3@led\", timeout: 30 }}"
    ));
    let (address, root) = (nats.address(), format!("tls_root_cert = {certificate:?}"));
    let keys =
        |login: &str, more: &str| format!("kind = 'nats'\nurl = '{login}@{address}'\n{more}");
    let waltee = Waltee::builder(&primary)
        .target("sound", &keys("tls://clerk:s3%40led", &root))
        .target("mistyped", &keys("tls://clerk:s3cret", &root))
        .target("untrusting", &keys("tls://clerk:s3%40led", ""))
        .target("plain", &keys("nats://clerk:s3%40led", ""))
        .start();
    for text in [
        "created the stream waltee_sound",
        "Authorization Violation",
        "TLS failed",
        "it requires TLS",
    ] {
        waltee.wait_for_log(text);
    }
    let verdicts = run_failing(
        waltee_command()
            .args(["check", "--config"])
            .arg(waltee.config_file()),
    );
    assert!(verdicts.contains("Authorization Violation"), "{verdicts}");
    assert!(!waltee.log().contains("s3"), "{}", waltee.log());
}

#[test]
fn a_failover_that_undoes_what_was_published_takes_an_operator() {
    let (mut primary, nats) = (Cluster::start(), Nats::start(""));
    primary.sql("CREATE TABLE docket (id int)");
    let mut waltee = publisher(&primary, &nats, "");
    let mut standby = primary.standby(&primary);
    primary.sql("INSERT INTO docket VALUES (1)");
    standby.catch_up_with(&primary);
    standby.set("primary_conninfo", "");
    standby.stop();
    primary.sql("INSERT INTO docket VALUES (2)");
    published(&nats, "waltee_bus", 2);
    waltee.kill();
    primary.crash();
    standby.start_again();
    standby.promote();
    standby.sql("SELECT pg_create_physical_replication_slot('waltee', true)");
    standby.sql("INSERT INTO docket VALUES (3)");
    waltee.set("primary", standby.conninfo());
    waltee.start_again();
    waltee.wait_for_target("failover has undone");
    run(&mut waltee.tool(&["target", "skip", "bus"]));
    assert_eq!(inserted(&published(&nats, "waltee_bus", 3)), [1, 2, 3]);
}
