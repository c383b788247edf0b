//! `kind = "nats"`, against a real server.

use std::io::{BufRead, BufReader, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::time::Duration;

use serde_json::{Value, json};

use crate::support::*;

const WINDOW: Duration = Duration::from_millis(100);
/// It lies well between three long rows and four, with the short ones around them. NATS 2.9 drops
/// its oldest message for one that fits only without the record's overhead.
const MAX_BYTES: u64 = 13_500;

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

/// Creates the target's stream, whose duplicate window is too short to hide a repeat.
fn create_stream(nats: &Nats, mut settings: Value) {
    settings["name"] = json!("waltee_bus");
    settings["subjects"] = json!(["waltee.bus.>"]);
    settings["duplicate_window"] = json!(WINDOW.as_nanos() as u64);
    nats.call("CREATE.waltee_bus", settings);
}

/// Takes messages off the stream up to the next commit.
fn drain(nats: &Nats) -> Vec<Published> {
    let mut messages = vec![nats.take("waltee_bus")];
    while !messages.last().unwrap().subject.ends_with(".commit") {
        messages.push(nats.take("waltee_bus"));
    }
    messages
}

/// Returns the line that was published in parts.
fn joined(messages: &[Published]) -> Value {
    let parts = messages
        .iter()
        .filter(|it| it.headers.contains_key("Waltee-Offset"));
    let bodies: Vec<_> = parts.map(|it| &it.body[..]).collect();
    serde_json::from_slice(&bodies.concat()).unwrap()
}

/// Settings that put clients who do not log in into an account with these further settings.
fn account(settings: &str) -> String {
    format!(
        "accounts {{ courts {{ users: [{{user: clerk, password: x}}], {settings} }} }}\nno_auth_user: clerk"
    )
}

/// Relays to `nats`, and has it refuse the first insert into `late`, as a server does whose storage
/// is full for a moment. Returns the relay's address.
fn refuse_one_insert(nats: &Nats) -> String {
    let (listener, server) = (TcpListener::bind("127.0.0.1:0").unwrap(), nats.address());
    let address = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        let (mut has_refused, mut in_insert) = (false, false);
        for client in listener.incoming().map(Result::unwrap) {
            let mut server = TcpStream::connect(&server).unwrap();
            let (mut from, mut to) = (server.try_clone().unwrap(), client.try_clone().unwrap());
            std::thread::spawn(move || std::io::copy(&mut from, &mut to));
            for mut line in BufReader::new(client).lines().map_while(Result::ok) {
                in_insert |= line.contains(".late.insert ");
                if in_insert && !has_refused && line.starts_with("Nats-Msg-Id") {
                    line = format!("{:x<1$}", "Nats-Expected-Stream: ", line.len());
                    has_refused = true;
                }
                server.write_all(format!("{line}\r\n").as_bytes()).unwrap();
            }
            drop(server.shutdown(Shutdown::Both));
        }
    });
    address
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
            std::thread::sleep(Duration::from_nanos(3 * window));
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

#[test]
fn a_stream_that_is_drained_at_its_limit_gets_each_message_in_order() {
    let per_subject =
        json!({"discard": "new", "max_msgs_per_subject": 7, "discard_new_per_subject": true});
    for (server, settings) in [
        (
            String::new(),
            json!({"discard": "new", "max_bytes": MAX_BYTES}),
        ),
        (String::new(), per_subject),
        (account("jetstream { max_file: 12000 }"), json!({})),
    ] {
        let (primary, nats) = (Cluster::start(), Nats::start(&server));
        primary.sql("CREATE TABLE docket (id int, entry text)");
        create_stream(&nats, settings.clone());
        let waltee = publisher(&primary, &nats, "");
        // A short row fits where the long one before it does not.
        primary.sql(
            "INSERT INTO docket SELECT n, repeat('x', n % 2 * 3000) FROM generate_series(1, 60) n",
        );
        waltee.wait_for_target("refuses a message");
        let messages = drain(&nats);
        assert_eq!(inserted(&messages), Vec::from_iter(1..=60), "{settings}");
        assert_eq!(messages.len(), 62, "{settings}");
    }
}

#[test]
fn a_limit_that_is_set_later_is_noticed() {
    let (primary, nats) = (Cluster::start(), Nats::start(""));
    primary.sql("CREATE TABLE docket (id int, entry text)");
    let _waltee = publisher(&primary, &nats, "");
    let mut settings = nats.call("INFO.waltee_bus", json!({}))["config"].take();
    (settings["discard"], settings["max_bytes"]) = (json!("new"), json!(MAX_BYTES));
    nats.call("UPDATE.waltee_bus", settings);
    primary.sql(
        "INSERT INTO docket SELECT n, repeat('x', n % 2 * 3000) FROM generate_series(1, 70) n",
    );
    assert_eq!(inserted(&drain(&nats)), Vec::from_iter(1..=70));
}

#[test]
fn what_a_stream_has_discarded_does_not_come_again_after_a_kill() {
    let (primary, nats) = (Cluster::start(), Nats::start(""));
    create_stream(&nats, json!({"max_msgs_per_subject": 1}));
    primary.sql("CREATE TABLE docket (id int)");
    let mut waltee = publisher(&primary, &nats, "");
    let note = waltee.source_dir().join("targets/bus");
    wait_until("the note", || note.exists());
    let last = || nats.call("INFO.waltee_bus", json!({}))["state"]["last_seq"].take();
    // With the slot and the note put back, it is as if the kill came before they were saved.
    waltee.stop();
    let slot = waltee.source_dir().join("slots");
    let slots = std::fs::read_dir(slot)
        .unwrap()
        .map(|it| it.unwrap().path());
    let stale = slots
        .chain([note])
        .map(|it| (std::fs::read(&it).unwrap(), it));
    let stale: Vec<_> = stale.collect();
    waltee.start_again();
    primary.sql("INSERT INTO docket SELECT generate_series(1, 20)");
    wait_until("the transaction", || last() == 22);
    waltee.kill();
    for (content, path) in stale {
        std::fs::write(path, content).unwrap();
    }
    std::thread::sleep(3 * WINDOW);
    waltee.start_again();
    primary.sql("INSERT INTO docket VALUES (21)");
    wait_until("the next transaction", || last().as_u64() >= Some(25));
    assert_eq!(inserted(&drain(&nats)), [21]);
    assert_eq!(last(), 25);
}

#[test]
fn a_message_that_is_overtaken_all_the_same_stops_the_target_and_is_not_lost() {
    let (primary, nats) = (Cluster::start(), Nats::start(""));
    primary.sql("CREATE TABLE docket (id int); CREATE TABLE late (id int)");
    let keys = format!("kind = 'nats'\nurl = 'nats://{}'", refuse_one_insert(&nats));
    let waltee = Waltee::builder(&primary).target("bus", &keys).start();
    waltee.wait_for_target("streaming");
    // Batches start small.
    primary.sql("INSERT INTO docket SELECT NULL FROM generate_series(1, 50)");
    published(&nats, "waltee_bus", 1);
    primary.sql("INSERT INTO late VALUES (1), (2)");
    waltee.wait_for_target("out of order");
    run(&mut waltee.tool(&["target", "retry", "bus"]));
    primary.sql("INSERT INTO docket VALUES (3)");
    assert_eq!(inserted(&published(&nats, "waltee_bus", 3)), [2, 1, 3]);
}

#[test]
fn a_change_is_cut_to_whichever_limit_is_lowest() {
    let large = "max_payload: 64MB\nmax_pending: 128MB".to_owned();
    for (server, settings, length) in [
        (
            account("jetstream: on, limits { max_payload: 2048 }"),
            json!({}),
            20_000,
        ),
        (
            String::new(),
            json!({"discard": "new", "max_bytes": 6000}),
            20_000,
        ),
        (large, json!({}), 32 << 20),
    ] {
        let (primary, nats) = (Cluster::start(), Nats::start(&server));
        primary.sql("CREATE TABLE briefs (text text)");
        create_stream(&nats, settings);
        let _waltee = publisher(&primary, &nats, "");
        primary.sql(&format!(
            "INSERT INTO briefs VALUES (repeat('x', {length}))"
        ));
        let line = joined(&drain(&nats));
        assert_eq!(line["new"]["text"].as_str().map(str::len), Some(length));
    }
}

#[test]
fn the_stream_can_be_mirrored_and_sourced_and_no_other_gets_its_messages() {
    let (primary, nats) = (Cluster::start(), Nats::start("max_payload: 4096"));
    let create = |it: Value| nats.call(&format!("CREATE.{}", it["name"].as_str().unwrap()), it);
    let subjects = ["waltee.bus.*.*", "waltee.bus.*.public.>"];
    create(json!({"name": "waltee_bus", "subjects": subjects}));
    create(json!({"name": "stranger", "subjects": ["waltee.bus.*.sealed.>"]}));
    create(json!({"name": "copy", "mirror": {"name": "waltee_bus"}}));
    create(json!({"name": "agency", "sources": [{"name": "copy"}]}));
    primary.sql("CREATE TABLE briefs (text text); CREATE SCHEMA sealed; CREATE TABLE sealed.t ()");
    let waltee = publisher(&primary, &nats, "");
    primary.sql("INSERT INTO briefs VALUES ('short'), (repeat('x', 2000))");
    let bodies = |stream| Vec::from_iter(published(&nats, stream, 1).iter().map(body));
    assert_eq!(bodies("waltee_bus").len(), 4);
    assert_eq!(bodies("copy"), bodies("waltee_bus"));
    assert_eq!(bodies("agency"), bodies("waltee_bus"));

    primary.sql("INSERT INTO sealed.t DEFAULT VALUES");
    waltee.wait_for_target("does not take the message");
    assert!(nats.messages("stranger").is_empty());
}

#[test]
fn a_user_who_may_not_ask_about_the_account_still_publishes() {
    let settings = r#"authorization { users: [
        {user: clerk, password: x, permissions: {publish: ["waltee.>", "$JS.API.STREAM.>"]}}
    ] }
    no_auth_user: clerk"#;
    let (primary, nats) = (Cluster::start(), Nats::start(settings));
    primary.sql("CREATE TABLE docket (id int)");
    let waltee = publisher(&primary, &nats, "");
    waltee.wait_for_log("one message at a time");
    primary.sql("INSERT INTO docket VALUES (1), (2)");
    assert_eq!(inserted(&published(&nats, "waltee_bus", 1)), [1, 2]);
}

#[test]
fn a_stream_that_clients_drain_keeps_its_order_at_the_servers_own_limit() {
    let (primary, nats) = (
        Cluster::start(),
        Nats::with_store("max_file_store: 100000", ""),
    );
    primary.sql("CREATE TABLE docket (id int)");
    let _waltee = publisher(&primary, &nats, "");
    primary.sql("INSERT INTO docket VALUES (0)");
    drain(&nats);
    primary.sql("INSERT INTO docket SELECT generate_series(1, 600)");
    assert_eq!(inserted(&drain(&nats)), Vec::from_iter(1..=600));
}
