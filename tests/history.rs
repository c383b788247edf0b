//! `waltee log`.

use serde_json::Value;

use crate::support::*;

fn log(waltee: &Waltee, options: &[&str]) -> String {
    run(waltee.tool(&["log"]).args(options))
}

/// The changes that people are shown, without the lines of their transactions.
fn changes(waltee: &Waltee, options: &[&str]) -> Vec<String> {
    let text = log(waltee, options);
    text.lines()
        .filter_map(|it| it.strip_prefix("  "))
        .map(Into::into)
        .collect()
}

fn decoding(primary: &Cluster) -> Waltee {
    let waltee = Waltee::start(primary);
    waltee.logical().create_slot("probe", "test_decoding");
    waltee
}

#[test]
fn it_finds_what_happened_to_a_case_whether_or_not_waltee_runs() {
    let primary = Cluster::start();
    primary.sql(
        "CREATE EXTENSION seg;
         CREATE TABLE cases (no text PRIMARY KEY, status text) PARTITION BY HASH (no);
         CREATE TABLE cases_0 PARTITION OF cases FOR VALUES WITH (MODULUS 1, REMAINDER 0);
         CREATE TABLE fees (no text, amount int, plat seg); ALTER TABLE fees REPLICA IDENTITY FULL",
    );
    let mut waltee = decoding(&primary);
    primary.sql("INSERT INTO cases VALUES ('CF1', 'open'), ('CF2', E'it''s\\n\\x1b[2J'); INSERT INTO fees VALUES ('CF1', 90)");
    let (before, earlier) = (primary.flush().to_string(), primary.value("SELECT now()"));
    let xid = primary.value("UPDATE fees SET amount = 0 RETURNING pg_current_xact_id()");
    let (after, later) = (primary.flush().to_string(), primary.value("SELECT now()"));
    primary.sql("BEGIN; DELETE FROM cases; ROLLBACK");
    primary.sql("BEGIN; DELETE FROM cases; PREPARE TRANSACTION 'p'");
    primary.sql("ROLLBACK PREPARED 'p'");
    primary
        .sql("UPDATE cases SET no = 'CF9' WHERE no = 'CF1'; ALTER TABLE fees RENAME amount TO due");
    primary.sql("INSERT INTO fees VALUES ('CF3', 1, '1 .. 2')");
    waltee.wait_until_decoded(&primary);

    let filed = "INSERT public.cases_0: no='CF1', status='open'";
    let renumbered = "UPDATE public.cases_0 (no='CF1'): no='CF9', status='open'";
    let waived = "UPDATE public.fees (no='CF1', amount='90', plat=NULL): amount='0' (was '90')";
    let charged = "INSERT public.fees: no='CF1', amount='90', plat=NULL";
    for running in [true, false] {
        let found = |options: &[&str]| changes(&waltee, options);
        assert_eq!(
            found(&["--table", "cases", "--key", "CF1"]),
            [filed, renumbered]
        );
        assert_eq!(
            found(&["--key", "no=CF1"]),
            [filed, charged, waived, renumbered]
        );
        assert_eq!(found(&["--key", "no=CF1", "--key", "amount=0"]), [waived]);
        assert_eq!(
            found(&["--key", "CF2"]),
            [r"INSERT public.cases_0: no='CF2', status='it''s\n\u{1b}[2J'"]
        );
        assert_eq!(found(&["--xid", &xid, "--source", "default"]), [waived]);
        assert_eq!(found(&["--from", &before, "--to", &after]), [waived]);
        assert_eq!(found(&["--since", &earlier, "--until", &later]), [waived]);
        assert_eq!(
            found(&["--table", "public.f*", "--from", &after]),
            [
                "TABLE public.fees column renamed: amount to due",
                "INSERT public.fees: no='CF3', due='1', plat=(stored as 0000803f0000004001010000)"
            ]
        );
        for (options, typed_as_in_sql) in [
            (["--key", "no=CF1"], ["--key", "no = 'CF1'"]),
            (["--key", "amount=0"], ["--key", "\"amount\"= 0"]),
            (["--key", "CF2"], ["--key", "status='it''s\n\x1b[2J'"]),
            (["--table", "fees"], ["--table", "\"public\".\"fees\""]),
            (["--source", "default"], ["--database", "\"postgres\""]),
        ] {
            assert_eq!(found(&typed_as_in_sql), found(&options));
        }
        assert_eq!(log(&waltee, &["--table", "fees", "--key", "no=CF2"]), "");
        assert_eq!(log(&waltee, &["--table", "cases", "--xid", &xid]), "");
        assert!(
            log(&waltee, &["--xid", &xid])
                .starts_with(&format!("default/postgres: transaction {xid} at "))
        );
        if running {
            waltee.kill();
        }
    }

    let text = log(&waltee, &["--json", "--key", "no=CF3"]);
    let lines: Vec<Value> = text
        .lines()
        .map(|it| serde_json::from_str(it).unwrap())
        .collect();
    assert_eq!(
        lines.iter().map(|it| &it["op"]).collect::<Vec<_>>(),
        ["begin", "insert", "commit"]
    );
    assert_eq!(
        lines[1]["new"]["plat"]["stored"],
        "0000803f0000004001010000"
    );
    assert_eq!(lines[1]["source"], "default");

    let warned = Process::spawn(&mut waltee.tool(&["log", "--since", "2001-01-01"])).success();
    assert!(warned.contains("keeps no history from before"), "{warned}");
    for (options, complaint) in [
        (["--source", "rock"], "has no source \"rock\""),
        (["--since", "Tuesday"], "2h ago"),
        (
            ["--database", "template1"],
            "no database template1; the nearest name is postgres",
        ),
        (["--database", "Postgres"], "write it as postgres"),
        (["--table", "PUBLIC.CASES"], "write it as public.cases"),
        (["--table", "feez"], "the nearest name is public.fees"),
        (["--key", "NO=CF1"], "no column NO; write it as no"),
        (["--key", "fees.due=1"], "no column fees.due"),
        (["--xid", "0/1"], "a transaction's number"),
    ] {
        let refusal = run_failing(waltee.tool(&["log"]).args(options));
        assert!(refusal.contains(complaint), "{refusal}");
    }
}

#[test]
fn it_reads_whole_transactions_while_they_are_written_and_tells_of_damage() {
    let primary = Cluster::start();
    primary.sql("CREATE TABLE docket (id int, entry text)");
    let mut waltee = decoding(&primary);
    for round in 1..=3 {
        primary.sql("INSERT INTO docket SELECT generate_series(1, 2000), repeat('x', 200)");
        wait_until("the transaction to show", || {
            let count = changes(&waltee, &["--table", "docket"]).len();
            assert_eq!(count % 2000, 0);
            count == round * 2000
        });
    }
    waltee.stop();
    let file = files_under(&waltee.source_dir().join("log")).pop().unwrap();
    flip_byte(&file, file.metadata().unwrap().len() - 1000);
    let output = run_failing(&mut waltee.tool(&["log"]));
    assert!(
        output.contains("INSERT") && output.contains("fails its checksum"),
        "{output:.300}"
    );
}

#[test]
fn each_change_has_its_context_whenever_in_the_transaction_that_came() {
    let primary = Cluster::start();
    primary.sql("CREATE TABLE cases (id int PRIMARY KEY, note text)");
    let waltee = decoding(&primary);
    let format = Format::new("waltee");
    let start = format.create_slot(&waltee, "reader");
    let context =
        |text| format!("SELECT pg_logical_emit_message(true, 'waltee.context', '{text}');");
    let insert =
        |ids| format!("INSERT INTO cases SELECT generate_series({ids}), repeat('x', 1000);");
    // The first transaction spans many blocks of the log before its context comes.
    for transaction in [
        insert("1, 1000") + &context(r#"{"user": "ann"}"#),
        context("bob, by hand")
            + &insert("1001, 1001")
            + &context(r#"{"user": "cy"}"#)
            + &insert("1002, 1002"),
        insert("1003, 1003") + "SAVEPOINT s;" + &context("withdrawn") + "ROLLBACK TO s;",
    ] {
        primary.script(&format!("BEGIN; {transaction} COMMIT;"));
    }
    waltee.wait_until_decoded(&primary);

    let contexts = |lines: Vec<Value>| {
        let inserts = lines.iter().filter(|it| it["op"] == "insert");
        let mut all = Vec::from_iter(inserts.map(|it| it["context"].to_string()));
        all.dedup();
        all.join(" ")
    };
    let logged = |options: &[&str]| {
        let text = log(&waltee, &[&["--json"], options].concat());
        contexts(
            text.lines()
                .map(|it| serde_json::from_str(it).unwrap())
                .collect(),
        )
    };
    let expected = r#"{"user":"ann"} "bob, by hand" {"user":"cy"} null"#;
    assert_eq!(logged(&[]), expected);
    let units = format.read(&waltee, "reader", start).until(primary.flush());
    let messages = units.iter().flat_map(|unit| &unit.messages);
    assert_eq!(
        contexts(
            messages
                .map(|it| serde_json::from_slice(&it.data).unwrap())
                .collect()
        ),
        expected
    );
    assert_eq!(logged(&["--context", "user=cy"]), r#"{"user":"cy"}"#);
    assert_eq!(logged(&["--context", "bob"]), r#""bob, by hand""#);
    assert_eq!(
        changes(&waltee, &["--key", "1"])[0],
        r#"CONTEXT {"user": "ann"}"#
    );
}
