//! `waltee target verify`, and a mirror that verifies itself.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::*;

/// The lines of `verify` that name a row.
fn rows_named(lines: &[Value]) -> BTreeSet<String> {
    let rows = lines.iter().filter(|it| it.get("key").is_some());
    rows.map(|it| {
        json!([
            it["source"],
            it["table"],
            it["kind"],
            it["key"],
            it["columns"],
            it["count"]
        ])
        .to_string()
    })
    .collect()
}

fn pgbench(county: &County) -> Process {
    let mut pgbench = county.primary.program("pgbench");
    Process::spawn(pgbench.args(["--no-vacuum", "--client=2", "--rate=200", "--time=3600"]))
}

/// pgbench's tables, with the first thousand accounts alone so that they are quick to read.
fn under_load(setup: &str) -> (Hub, Vec<Process>) {
    let hub = merged(2, "", setup);
    for county in &hub.counties {
        run(county.primary.program("pgbench").args([
            "--initialize",
            "--quiet",
            "--init-steps=dtp",
        ]));
        county.primary.script(
            "INSERT INTO pgbench_branches VALUES (1, 0); INSERT INTO pgbench_tellers SELECT generate_series(1, 10), 1, 0;
            INSERT INTO pgbench_accounts SELECT generate_series(1, 100000, 100), 1, 0;",
        );
    }
    let loads = hub.counties.iter().map(pgbench).collect();
    hub.settle("cir");
    (hub, loads)
}

#[test]
fn a_true_mirror_under_load_raises_no_alarm() {
    let (hub, mut loads) = under_load("");
    let mut positions = BTreeSet::new();
    for _ in 0..scaled(10) {
        let (code, lines) = verify(&hub, "");
        assert_eq!(code, 0, "{lines:#?}");
        assert_eq!(lines.iter().filter(|it| it["kind"] == "table").count(), 8);
        positions.insert(lines[0]["position"].to_string());
    }
    assert!(loads.iter_mut().all(Process::is_running) && positions.len() > scaled(5));
}

#[test]
fn each_of_a_thousand_planted_differences_is_named_and_only_those_rows_are_mended() {
    let (hub, mut loads) = under_load(
        "CREATE TABLE fees (id int PRIMARY KEY, fee numeric(8,2), due date, note text, tags text[]);
        INSERT INTO fees SELECT n, n / 7.0, date '2020-01-01' + n, E'a\\tb ' || n, '{x,NULL}' FROM generate_series(1, 5000) n;
        CREATE TABLE visits AS SELECT n / 2 AS door, 'in' AS way FROM generate_series(0, 999) n;",
    );
    hub.central.sql("ALTER TABLE fees ALTER id TYPE bigint, ALTER fee TYPE numeric(12,4), ALTER due TYPE timestamp");
    assert_eq!(verify(&hub, "").0, 0);

    let (mut rng, mut numbers, mut expected) = (rng(), Vec::from_iter(1..=5000), BTreeSet::new());
    rng.shuffle(&mut numbers);
    let changes = [
        ("fee", "fee + 0.0001"),
        ("due", "due + interval '1 us'"),
        ("note", "note || ' '"),
        ("note", "NULL"),
        ("note", "replace(note, E'\\t', '\\t')"),
        ("tags", "'{x,\"NULL\"}'"),
    ];
    let mut target = hub.central.connect();
    for (count, id) in numbers.into_iter().take(1000).enumerate() {
        let (county, (column, value)) = (
            ["dane", "rock"][rng.usize(..2)],
            changes[rng.usize(..changes.len())],
        );
        let (fee, door) = (
            format!("county = '{county}' AND id = {id}"),
            format!("county = '{county}' AND door = {count}"),
        );
        let (key, visit) = (
            json!({"id": id.to_string()}),
            json!({"door": count.to_string(), "way": "in"}),
        );
        let (sql, table, kind, key, columns, times) = match rng.u8(..6) {
            _ if count < 50 => (
                format!("DELETE FROM visits WHERE {door}"),
                "visits",
                "missing",
                visit,
                vec![],
                2,
            ),
            _ if count < 100 => (
                format!("INSERT INTO visits SELECT * FROM visits WHERE {door} LIMIT 1"),
                "visits",
                "extra",
                visit,
                vec![],
                1,
            ),
            0 => (
                format!("DELETE FROM fees WHERE {fee}"),
                "fees",
                "missing",
                key,
                vec![],
                1,
            ),
            1 => (
                format!("INSERT INTO fees VALUES ('{county}', -{id})"),
                "fees",
                "extra",
                json!({"id": format!("-{id}")}),
                vec![],
                1,
            ),
            _ => (
                format!("UPDATE fees SET {column} = {value} WHERE {fee}"),
                "fees",
                "different",
                key,
                vec![column],
                1,
            ),
        };
        target.sql(&sql);
        expected.insert(
            json!([county, format!("public.{table}"), kind, key, columns, times]).to_string(),
        );
    }
    let (code, lines) = verify(&hub, "");
    assert_eq!((code, expected.len()), (1, 1000));
    assert_eq!(
        Vec::from_iter(rows_named(&lines).symmetric_difference(&expected)),
        [""; 0]
    );

    let before = target.value("SELECT pg_current_xact_id()");
    let (code, lines) = verify(&hub, "--repair");
    assert_eq!((code, rows_named(&lines)), (0, expected.clone()));
    let mended = expected
        .iter()
        .filter(|it| it.contains("public.fees") && !it.contains("extra"))
        .count();
    assert_central(
        &hub,
        &format!("SELECT count(*) FROM fees WHERE xmin::text::bigint > {before}"),
        &mended.to_string(),
    );
    assert!(loads.iter_mut().all(Process::is_running));
    hub.assert_merged("fees", "id, trim_scale(fee), due::timestamp, note, tags");
    hub.assert_merged("visits", "door, way");
}

#[test]
fn filters_are_honoured_and_what_cannot_be_compared_is_said() {
    let keys = "tables = ['public.c*']\ncolumns = ['public.cases.status']\nwhere = { 'public.cases.status' = 'open' }";
    let setup = format!(
        "{CASES}; ALTER TABLE cases ADD ssn text; INSERT INTO cases VALUES (1, 'open', 'x'), (2, 'sealed', 'y');
        CREATE TABLE courts AS SELECT 1 AS id; CREATE TABLE other AS SELECT 1 AS id;"
    );
    let mut hub = merged(1, keys, &setup);
    let (code, lines) = verify(&hub, "--source dane --table public.cases");
    assert_eq!(
        (code, lines.len(), &lines[0]["rows"]),
        (0, 2, &json!(1)),
        "{lines:#?}"
    );
    hub.central
        .sql("INSERT INTO cases VALUES ('dane', 2, 'sealed')");
    let output = hub.target("verify cir").output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(
        output.status.code() == Some(1)
            && text.contains("dane: public.cases: row (case_no)=(2) is extra"),
        "{text}"
    );
    assert_eq!(verify(&hub, "--repair").0, 0);

    let assert_unknown = |hub: &Hub, words: &str, problem: &str| {
        let (code, lines) = verify(hub, words);
        assert!(
            code == 2 && json!(lines).to_string().contains(problem),
            "{code} {lines:#?}"
        );
    };
    assert_unknown(&hub, "--table public.other", "follows no table");
    dane(&hub).sql("ALTER TABLE courts SET UNLOGGED");
    hub.wait_for_state("cir", "dane", "stale: public.courts");
    assert_unknown(&hub, "", "no such table that is logged");
    hub.counties[0].standby.as_mut().unwrap().stop();
    assert_unknown(&hub, "", "cannot connect to the standby");
    hub.stop();
    assert_eq!(verify(&hub, "").0, 2);
}

#[test]
fn a_mirror_verifies_itself_and_a_difference_is_a_fault_until_it_is_mended() {
    let mut hub = merged(
        1,
        "",
        &format!("{CASES}; INSERT INTO cases VALUES (1, 'open'), (2, 'secret')"),
    );
    let port = Port::reserve().unwrap();
    hub.stop();
    hub.top_keys = format!("http = '127.0.0.1:{}'", port.number);
    hub.sections += "verify_every = '1s'\n";
    hub.start();
    let wait_for_verdict = |hub: &Hub, verdict: &str| {
        let check = |status: &Value| {
            item(&status["sources"][0]["consumers"], "name", "cir")["checks"][0].clone()
        };
        let status = wait_for_status(&hub.data_dir(), verdict, |status| {
            check(status)["verdict"] == verdict
        });
        (
            check(&status),
            item(&status["sources"][0]["faults"], "kind", "table_differs").clone(),
        )
    };
    let (check, fault) = wait_for_verdict(&hub, "equal");
    assert_eq!(
        (&check["table"], &check["rows"], fault),
        (&json!("public.cases"), &json!(2), Value::Null)
    );

    hub.central.sql("DELETE FROM cases WHERE case_no = 2");
    let (check, fault) = wait_for_verdict(&hub, "different");
    assert_eq!(fault["severity"], "error");
    let (metrics, page) = (
        http_get(&port, "/metrics").1,
        http_get(&port, "/sources/dane").1,
    );
    let series =
        "waltee_table_check_differences{source=\"dane\",name=\"cir\",table=\"public.cases\"} 1";
    assert!(
        metrics.contains(series) && metrics.contains("waltee_table_check_time_seconds{"),
        "{metrics}"
    );
    let day = &check["time"].as_str().unwrap()[..10];
    assert!(
        page.contains("different") && page.contains(day) && !page.contains("secret"),
        "{page}"
    );

    hub.stop();
    hub.sections = hub.sections.replace("'1s'", "'1h'");
    hub.start();
    wait_for_verdict(&hub, "different");
    assert_eq!(verify(&hub, "--repair").0, 0);
    assert_eq!(wait_for_verdict(&hub, "equal").1, Value::Null);
}
