//! Templates, command targets, and feeds that start with the rows that are there.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

use crate::support::*;

fn read(path: &Path) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

/// Returns all that a file target has written. A file may be renamed between the listing and the reading.
fn written(dir: &Path) -> String {
    let is_lines = |it: &PathBuf| !it.file_name().unwrap().to_string_lossy().starts_with('.');
    let mut files = Vec::from_iter(
        fs::read_dir(dir)
            .into_iter()
            .flatten()
            .map(|it| it.unwrap().path())
            .filter(is_lines),
    );
    files.sort();
    files.iter().map(|it| read(it)).collect()
}

#[test]
fn a_program_gets_every_transaction_in_order_through_kills_of_both() {
    let (primary, dir, mut rng) = (Cluster::start(), scratch(), rng());
    let (out, template) = (dir.path().join("a b; $c"), dir.path().join("ids.txt"));
    fs::write(
        &template,
        "{{ new.id if op == 'insert' else op }}{{ '\\n' if op == 'commit' else ' ' }}",
    )
    .unwrap();
    primary.sql("CREATE TABLE docket (id int PRIMARY KEY)");
    let keys = format!(
        "{}template = {template:?}",
        shell_target(STORE_TRANSACTIONS, &out)
    );
    let mut waltee = Waltee::builder(&primary).target("tran", &keys).start();
    waltee.wait_for_target("streaming");
    let (mut client, mut expected, mut next) = (primary.connect(), Vec::new(), 0);
    for _ in 0..scaled(12) {
        let (mut burst, had) = (String::new(), read(&out).len());
        for _ in 0..100 {
            let ids = next..next + rng.u32(1..5);
            burst += &format!(
                "BEGIN; INSERT INTO docket SELECT generate_series({}, {}); COMMIT;",
                ids.start,
                ids.end - 1
            );
            next = ids.end;
            expected.push(format!(
                "begin {}commit",
                String::from_iter(ids.map(|it| format!("{it} ")))
            ));
        }
        client.sql(&burst);
        wait_until("the program to store something", || read(&out).len() > had);
        if rng.bool() {
            waltee.kill();
            waltee.start_again();
        } else if let Ok(pid) = read(&out.with_extension("pid")).trim().parse() {
            kill(Pid::from_raw(pid), Signal::SIGKILL).unwrap();
        }
    }
    client
        .sql("SELECT pg_logical_emit_message(false, 'alone', ''); INSERT INTO docket VALUES (-1)");
    expected.extend(["begin message commit", "begin -1 commit"].map(String::from));
    wait_until("the last transaction", || {
        read(&out).contains("begin -1 commit")
    });
    // A new program may start earlier than the last one ended, and never later.
    let (mut following, mut repeats) = (0, 0);
    for line in read(&out).lines() {
        let index = expected.iter().position(|it| it == line).expect(line);
        assert!(
            index <= following,
            "{line} came before {}",
            expected[following]
        );
        repeats += usize::from(index < following);
        following = index + 1;
    }
    println!("{} transactions, with {repeats} steps back", expected.len());
    assert_eq!(following, expected.len());
}

#[test]
fn a_program_that_fails_hangs_or_miscounts_shows_in_the_status_and_loses_nothing() {
    let (primary, dir) = (Cluster::start(), scratch());
    let (out, script) = (dir.path().join("out"), dir.path().join("out.sh"));
    fs::write(&script, "echo 'the queue is down' >&2; exit 3").unwrap();
    let keys = format!("{}timeout = '1s'", shell_target(r#". "$1.sh""#, &out));
    let waltee = Waltee::builder(&primary).target("tran", &keys).start();
    waltee.wait_for_target("has ended (exit status: 3), and last said: the queue is down");
    waltee.wait_for_log("the program says: the queue is down");
    primary.sql("CREATE TABLE docket AS SELECT 'filed' AS entry");
    waltee.wait_until_decoded(&primary);
    for (text, state) in [
        ("sleep 1000", "has not answered ok within its timeout of 1s"),
        (
            "read line; printf 'ok\\nok\\nok\\nok\\n'; cat > /dev/null",
            "has answered ok more often",
        ),
        (STORE_TRANSACTIONS, "streaming"),
    ] {
        fs::write(dir.path().join("next"), text).unwrap();
        fs::rename(dir.path().join("next"), &script).unwrap();
        waltee.wait_for_target(state);
    }
    assert!(read(&out).contains("filed"));
}

#[test]
fn a_failover_stops_a_program_that_was_given_an_orphan_and_has_not_answered() {
    for is_killed in [false, true] {
        let (mut primary, dir) = (Cluster::start(), scratch());
        let (out, mut heir) = (dir.path().join("out"), primary.standby(&primary));
        let keys = shell_target(r#"cat >> "$1"; true"#, &out);
        let mut waltee = Waltee::builder(&primary)
            .set(
                "primary",
                format!(
                    "host=127.0.0.1,127.0.0.1 port={},{} user=postgres",
                    primary.port(),
                    heir.port()
                ),
            )
            .target("tran", &keys)
            .start();
        waltee.wait_for_target("streaming");
        heir.catch_up_with(&primary);
        heir.stop();
        primary.sql("CREATE TABLE docket AS SELECT 'orphan' AS entry");
        wait_until("the program to be given it", || {
            read(&out).contains("orphan")
        });
        if is_killed {
            waltee.kill();
        }
        primary.stop();
        heir.start_again();
        heir.promote();
        if is_killed {
            waltee.start_again();
        }
        waltee.wait_for_target("that a failover has undone");
        run(&mut waltee.tool(&["target", "skip", "tran", "--source", "default"]));
        heir.sql("CREATE TABLE docket AS SELECT 'heir' AS entry");
        wait_until("the new primary's row", || read(&out).contains("heir"));
    }
}

#[test]
fn a_mistake_in_a_template_names_its_line_and_loses_nothing() {
    let (primary, nats, dir) = (Cluster::start(), Nats::start(""), scratch());
    let template = dir.path().join("tran.xml");
    let write = |value: &str| {
        fs::write(
            &template,
            format!("{{% if op == 'insert' -%}}\n<e>{{{{ {value} }}}}</e>{{% endif %}}"),
        )
        .unwrap()
    };
    let files = format!(
        "kind = 'file'\ndirectory = {:?}\ntemplate = {template:?}\nextension = 'xml'\nrotate_size = '30B'",
        dir.path()
    );
    let bus = format!(
        "kind = 'nats'\nurl = 'nats://{}'\ntemplate = {template:?}",
        nats.address()
    );
    let mut waltee = Waltee::builder(&primary)
        .target("files", &files)
        .target("bus", &bus)
        .stopped();
    write("new.party | uper");
    assert!(
        waltee
            .refusal()
            .contains("tran.xml, line 2: unknown filter: uper")
    );
    write("new.party | fixed(5)");
    waltee.start_again();
    wait_until("both to stream", || {
        waltee
            .wait_for_target("streaming")
            .matches("streaming")
            .count()
            == 2
    });
    primary.script("CREATE TABLE t (party text); INSERT INTO t VALUES ('A & B'); INSERT INTO t VALUES ('x'), ('<too long>');");
    waltee.wait_for_target("tran.xml, line 2: invalid operation: a value is longer");
    write("new.party +");
    waltee.process().signal(Signal::SIGHUP);
    waltee.wait_for_log("tran.xml, line 2: syntax error");
    write("new.party");
    waltee.process().signal(Signal::SIGHUP);
    let expected = "<e>A &amp; B</e><e>x</e><e>&lt;too long&gt;</e>";
    let finished = dir.path().join("default/000000000001.xml");
    wait_until("the file", || read(&finished) == expected);
    wait_until("the messages", || nats.messages("waltee_bus").len() == 3);
    assert_eq!(nats.messages("waltee_bus")[0].body, b"<e>A &amp; B</e>");
    assert_eq!(
        run(&mut waltee.tool(&["log", "--template", template.to_str().unwrap()])),
        expected
    );
}

#[test]
fn a_feed_can_go_without_the_context_and_still_tell_a_repair() {
    let (primary, dir) = (Cluster::start(), scratch());
    let keys = format!(
        "kind = 'file'\ndirectory = {:?}\ncontext = false",
        dir.path()
    );
    let waltee = Waltee::builder(&primary).target("agency", &keys).start();
    waltee.wait_for_target("streaming");
    primary.sql("CREATE TABLE docket (entry text)");
    for (context, entry) in [
        (r#"{"user": "SECRET"}"#, "filed"),
        (r#"{"waltee": "undo", "user": "SECRET"}"#, "mended"),
    ] {
        primary.sql(&format!("SELECT pg_logical_emit_message(true, 'waltee.context', '{context}'); INSERT INTO docket VALUES ('{entry}')"));
    }
    let text = wait_for("the feed", || {
        Some(written(&dir.path().join("default"))).filter(|it| it.contains("mended"))
    });
    let has = |entry, member| {
        text.lines()
            .any(|it| it.contains(entry) && it.contains(member))
    };
    assert!(
        !text.contains("SECRET") && !has("filed", "context"),
        "{text}"
    );
    assert!(has("mended", r#""context":{"waltee":"undo"}"#), "{text}");
}

/// Returns the table that a reader of the lines has in the end. `is_exact` forbids any repeat.
fn replay(lines: &[Value], is_exact: bool) -> BTreeMap<u64, String> {
    let mut rows = BTreeMap::new();
    for line in lines.iter().filter(|it| it.get("key").is_some()) {
        let was_there = rows.remove(&line["key"]["id"].as_u64().unwrap()).is_some();
        assert!(!is_exact || was_there == (line["op"] != "insert"), "{line}");
        if let Some(id) = line["new"]["id"].as_u64() {
            rows.insert(id, line["new"].to_string());
        }
    }
    rows
}

#[test]
fn a_feed_starts_with_the_existing_rows_and_its_stream_joins_them_exactly() {
    let (mut centre, nats, dir) = (Centre::start(), Nats::start(""), scratch());
    let mut client = centre.primary.connect();
    client.sql(
        "CREATE TABLE cases (id int PRIMARY KEY, sealed bool, fee real, filed bigint, ssn text) PARTITION BY HASH (id);
         CREATE TABLE cases_0 PARTITION OF cases FOR VALUES WITH (MODULUS 1, REMAINDER 0); ALTER TABLE cases_0 REPLICA IDENTITY FULL;
         CREATE TABLE other AS SELECT 'SECRET' AS word;
         INSERT INTO cases SELECT n, n % 10 = 0, 0.1, n, 'SECRET' FROM generate_series(1, 1500) n",
    );
    let common =
        "baseline = true\ntables = ['public.cases']\nwhere = { 'public.cases.sealed' = false }\n";
    let out = dir.path().join("out");
    // The first program stores its baseline and dies before it answers.
    let forgetful = STORE_TRANSACTIONS.replace(
        "echo ok",
        r#"[ -e "$1.died" ] || { touch "$1.died"; exit 1; }; echo ok"#,
    );
    let waltee = &mut centre.waltee;
    waltee.set("exclude", vec!["public.cases.ssn"]);
    waltee.add_target(
        "files",
        &format!("{common}kind = 'file'\ndirectory = {:?}", dir.path()),
    );
    waltee.add_target(
        "bus",
        &format!("{common}kind = 'nats'\nurl = 'nats://{}'", nats.address()),
    );
    waltee.add_target(
        "tran",
        &format!("{common}{}", shell_target(&forgetful, &out)),
    );
    waltee.restart();
    let mut step = 0;
    wait_until("every baseline to be delivered", || {
        step += 1;
        client.sql(&format!(
            "DELETE FROM cases WHERE id = {step}; UPDATE cases SET filed = -id WHERE id = 1500 - {step}; INSERT INTO cases VALUES (2000 + {step}, false)"
        ));
        step > 20
            && run(&mut waltee.tool(&["target", "show"]))
                .matches("streaming")
                .count()
                == 3
            && read(&out).matches("\"baseline\"").count() > 2000
    });
    waltee.kill();
    waltee.start_again();
    client.sql("INSERT INTO cases VALUES (9999, false)");
    let rows = client.sql("SELECT id, jsonb_build_object('id', id, 'sealed', sealed, 'fee', fee, 'filed', filed::text) FROM cases WHERE NOT sealed").text();
    let rows = rows.lines().map(|it| it.split_once('|').unwrap());
    let expected: BTreeMap<u64, _> = rows
        .map(|(id, row)| {
            (
                id.parse().unwrap(),
                serde_json::from_str::<Value>(row).unwrap().to_string(),
            )
        })
        .collect();
    let bus = || {
        String::from_iter(
            nats.messages("waltee_bus")
                .iter()
                .map(|it| String::from_utf8_lossy(&it.body) + "\n"),
        )
    };
    let feeds: [(&dyn Fn() -> String, bool); 3] = [
        (&|| written(&dir.path().join("default")), true),
        (&bus, true),
        (&|| read(&out), false),
    ];
    for (feed, is_exact) in feeds {
        let text = wait_for("the last row", || {
            Some(feed()).filter(|it| it.contains("\"id\":9999") && it.ends_with('\n'))
        });
        let lines = Vec::from_iter(
            text.lines()
                .map(|it| serde_json::from_str::<Value>(it).unwrap()),
        );
        assert!(!text.contains("SECRET"));
        assert_eq!(
            [&lines[1]["baseline"], &lines[1]["root"]["table"]],
            [&Value::from(true), &"cases".into()]
        );
        assert!(replay(&lines, is_exact) == expected);
    }
}
