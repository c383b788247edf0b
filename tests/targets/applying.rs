//! Changes arriving at a PostgreSQL target.

use super::*;

#[test]
fn keyless_rows_toast_changed_keys_and_odd_names_come_out_right() {
    let mut hub = streaming(2, "");
    let odd = "\"Odd \"\"schema\"\"\".\"t'; DROP TABLE cases; --\"";
    everywhere(
        &hub,
        &format!(
            r#"CREATE TYPE mood AS ENUM ('calm', 'tense');
            CREATE TABLE notes (n numeric, body text, extra json, spot point, tone mood);
            ALTER TABLE notes REPLICA IDENTITY FULL;
            CREATE TABLE filings (id int PRIMARY KEY, body text, pages int,
                twice int GENERATED ALWAYS AS (pages * 2) STORED, tags text[], code char(3));
            CREATE SCHEMA "Odd ""schema""";
            CREATE TABLE {odd} ("a""b" text PRIMARY KEY, "$1" bytea, v bit(3));
            INSERT INTO notes SELECT 1.0, {LONG}, '{{"a": 1}}', '(1,2)', 'calm' FROM generate_series(1, 3);
            INSERT INTO notes VALUES (1.00), (1.0), (NULL), (NULL);
            INSERT INTO filings SELECT n, {LONG}, 1 FROM generate_series(1, 4) n;
            INSERT INTO {odd} VALUES (E'\\''"\n', '\x00ff', '101'), ('NULL', NULL, NULL);"#
        ),
    );
    hub.settle("cir");
    // What happens meanwhile reaches the target as one batch.
    hub.stop();
    dane(&hub).script(&format!(
        r#"UPDATE notes SET tone = 'tense' WHERE ctid = (SELECT min(ctid) FROM notes WHERE body > '');
        DELETE FROM notes WHERE n::text = '1.00';
        DELETE FROM notes WHERE ctid = (SELECT min(ctid) FROM notes WHERE n IS NULL);
        INSERT INTO notes VALUES (5), (5); DELETE FROM notes WHERE ctid = (SELECT min(ctid) FROM notes WHERE n = 5);
        UPDATE filings SET pages = 2, tags = '{{"a,b",NULL}}', code = 'x' WHERE id = 1;
        UPDATE filings SET body = body || '!' WHERE id = 2; UPDATE filings SET pages = 3 WHERE id = 2;
        INSERT INTO filings VALUES (9, {LONG}, 1); UPDATE filings SET pages = 4 WHERE id = 9;
        DELETE FROM filings WHERE id = 4; INSERT INTO filings VALUES (4, 'again', 1);
        UPDATE filings SET id = 30 WHERE id = 3; UPDATE filings SET pages = 5 WHERE id = 30;
        UPDATE {odd} SET v = '010';
        BEGIN; INSERT INTO filings VALUES (40); PREPARE TRANSACTION 'kept'; COMMIT PREPARED 'kept';
        BEGIN; INSERT INTO filings VALUES (41); PREPARE TRANSACTION 'undone'; ROLLBACK PREPARED 'undone';"#
    ));
    rock(&hub).sql("TRUNCATE notes");
    hub.start();
    hub.settle("cir");
    hub.assert_merged("notes", "n, body, extra, spot, tone");
    hub.assert_merged("filings", "id, body, pages, twice, tags, code");
    hub.assert_merged(odd, r#""a""b", "$1", v"#);
    let origins = "SELECT roname FROM pg_replication_origin WHERE roname LIKE '%/0' ORDER BY 1";
    assert_central(&hub, origins, "waltee/cir/dane/0\nwaltee/cir/rock/0");
}

#[test]
fn a_backlog_goes_over_several_connections_in_order_and_a_giant_transaction_whole() {
    let mut hub = streaming(1, "workers = 3");
    dane(&hub).sql(&format!(
        "{CASES}; CREATE TABLE tally (id int PRIMARY KEY, cases int); INSERT INTO tally VALUES (1, 0)"
    ));
    hub.settle("cir");
    hub.stop();
    let file = |from: &str, count: usize| {
        format!(
            "INSERT INTO cases SELECT {from} + n, repeat('x', 2000) FROM generate_series(1, {count}) n;
            UPDATE cases SET status = 'y' || status WHERE case_no = {from} - 50;
            UPDATE tally SET cases = cases + {count};"
        )
    };
    let (small, giant) = (file("i * 100", 100), file("100000", 6000));
    dane(&hub).sql(&format!(
        "DO $$ BEGIN FOR i IN 1..80 LOOP {small} COMMIT; END LOOP; END $$"
    ));
    dane(&hub).sql(&giant);

    // While the first batch waits for this lock, the next ones write what does not depend on it.
    let mut blocker = hub.central.connect();
    blocker.sql("BEGIN; SELECT FROM tally FOR UPDATE");
    hub.start();
    let waiting = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'advisory' AND backend_xid IS NOT NULL";
    hub.central.wait_for_value(waiting, "2");
    assert_central(&hub, "SELECT count(*) FROM cases", "0");
    blocker.sql("COMMIT");
    wait_until("the backlog to be applied", || {
        let seen = hub
            .central
            .sql("SELECT (SELECT count(*) FROM cases), cases FROM tally")
            .text();
        let (rows, tally) = seen.split_once('|').unwrap();
        assert_eq!(rows, tally);
        rows == "14000"
    });
    hub.assert_merged("cases", "case_no, md5(status)");
}

#[test]
fn a_deadlock_is_retried() {
    let hub = streaming(1, "");
    dane(&hub).sql(&format!(
        "{CASES}; INSERT INTO cases VALUES (1, 'open'), (2, 'open')"
    ));
    hub.settle("cir");
    let mut clerk = hub.central.connect();
    clerk.sql(
        "SET deadlock_timeout = '1min'; BEGIN; SELECT FROM cases WHERE case_no = 2 FOR UPDATE",
    );
    // waltee takes case 1, waits here, and then finds the clerk waiting for it.
    let mut gate = hub.central.connect();
    gate.sql("BEGIN; SELECT FROM cases WHERE case_no = 1 FOR UPDATE");
    dane(&hub).sql("DELETE FROM cases WHERE case_no = 1; UPDATE cases SET status = 'closed'");
    let waiting = "SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock'";
    hub.central.wait_for_value(waiting, "1");
    std::thread::scope(|scope| {
        scope.spawn(|| clerk.sql("SELECT FROM cases WHERE case_no = 1 FOR UPDATE; COMMIT"));
        hub.central.wait_for_value(waiting, "2");
        gate.sql("COMMIT");
    });
    hub.settle("cir");
    hub.process().wait_for_log("deadlock detected");
    hub.assert_merged("cases", "case_no, status");
}

#[test]
fn a_plain_role_writes_to_its_own_tables_with_their_constraints_in_force() {
    let mut hub = hub(1);
    let schema = "CREATE TABLE cases (case_no int PRIMARY KEY, docket int UNIQUE);
        CREATE TABLE filings (id int PRIMARY KEY, case_no int REFERENCES cases);
        CREATE TABLE rooms (id int PRIMARY KEY, door int UNIQUE);
        INSERT INTO cases VALUES (1, 1); INSERT INTO filings VALUES (1, 1);
        INSERT INTO rooms VALUES (1, 1), (2, 2);";
    dane(&hub).script(schema);
    hub.central.script(&format!(
        "CREATE ROLE loader LOGIN; CREATE SCHEMA waltee AUTHORIZATION loader; {schema}
        GRANT ALL ON cases, filings, rooms TO loader; GRANT CREATE ON SCHEMA public TO loader;"
    ));
    hub.add_target("cir", "copy = false");
    hub.sections = hub.sections.replace("user=postgres", "user=loader");
    hub.start();
    dane(&hub).script(
        "BEGIN; INSERT INTO cases VALUES (2, 2); UPDATE filings SET case_no = 2;
        DELETE FROM cases WHERE case_no = 1; COMMIT;
        BEGIN; UPDATE rooms SET door = 0 WHERE id = 1; UPDATE rooms SET door = 1 WHERE id = 2;
        UPDATE rooms SET door = 2 WHERE id = 1; COMMIT;",
    );
    hub.settle("cir");
    assert_central(&hub, "SELECT * FROM cases, filings", "2|2|1|2");
    assert_central(&hub, "TABLE rooms ORDER BY id", "1|2\n2|1");
}

#[test]
fn another_encoding_is_converted_in_the_copy_and_in_the_stream() {
    let primary = Cluster::builder()
        .initdb("--encoding=LATIN1")
        .initdb("--locale=C");
    let mut hub = Hub::new([primary.start()], Cluster::start()).with_standbys();
    dane(&hub).script("CREATE TABLE año (señal text PRIMARY KEY); INSERT INTO año VALUES ('§ 1')");
    hub.add_target("cir", "tables = ['public.año']");
    hub.start();
    hub.settle("cir");
    dane(&hub).script("INSERT INTO año VALUES ('§ 2'); ALTER TABLE año ADD más text DEFAULT 'sí'");
    hub.settle("cir");
    assert_eq!(
        hub.central
            .script("SELECT señal, más FROM año ORDER BY 1")
            .trim(),
        "§ 1|sí\n§ 2|sí"
    );
}

#[test]
fn history_has_each_change_once() {
    let mut hub = hub(1);
    hub.add_target("audit", "mode = 'history'");
    hub.start();
    dane(&hub).script(&format!(
        "{CASES}; INSERT INTO cases VALUES (1, {LONG}); UPDATE cases SET case_no = 2;"
    ));
    hub.kill();
    hub.start();
    let xid = dane(&hub).script(
        "ALTER TABLE cases REPLICA IDENTITY FULL; INSERT INTO cases VALUES (3, 'say \"open\"');
        UPDATE cases SET status = NULL WHERE case_no = 3 RETURNING xmin; TRUNCATE cases;",
    );
    hub.central.crash();
    hub.central.start_again();
    hub.settle("audit");
    let sql = "SELECT source, operation, table_name, old_row, left(new_row::text, 48) \
        FROM waltee.history WHERE committed_at > now() - interval '1h' ORDER BY lsn, ordinal";
    let expected = r#"dane|table_created|cases||
dane|insert|cases||{"status": "c4ca4238a0b923820dcc509a6f75849bc81e
dane|update|cases|{"case_no": "1"}|{"case_no": "2"}
dane|key_changed|cases||
dane|insert|cases||{"status": "say \"open\"", "case_no": "3"}
dane|update|cases|{"status": "say \"open\"", "case_no": "3"}|{"status": null, "case_no": "3"}
dane|truncate|cases||"#;
    assert_central(&hub, sql, expected);
    let last =
        "SELECT xid FROM waltee.history WHERE operation = 'update' ORDER BY lsn DESC LIMIT 1";
    assert_central(&hub, last, xid.trim());
}

#[test]
fn the_net_effect_of_random_changes_is_that_of_the_changes() {
    let mut hub = hub(1);
    hub.central.sql("CREATE DATABASE partial");
    let only_ones = "where = { '*.*.n' = 1 }\ntables = ['public.whole', 'public.keyless']";
    hub.add_target("partial", &format!("copy = false\n{only_ones}"));
    hub.sections = hub.sections.replace("dbname=postgres", "dbname=partial");
    hub.add_target("cir", &format!("{BY_COUNTY}\ncopy = false"));
    hub.start();
    dane(&hub).script(
        "CREATE TABLE keyed (id int PRIMARY KEY, n int, a text, b text);
        CREATE TABLE whole (LIKE keyed INCLUDING ALL); ALTER TABLE whole REPLICA IDENTITY FULL;
        CREATE TABLE keyless (LIKE keyed); ALTER TABLE keyless REPLICA IDENTITY FULL;",
    );
    let mut random = rng();
    for _ in 0..scaled(4) {
        let mut script = String::new();
        for _ in 0..300 {
            let table = random.choice(["keyed", "whole", "keyless"]).unwrap();
            let [id, other, n] = [6, 6, 3].map(|bound| random.u8(..bound));
            let long = format!("{other} || {LONG}");
            let text = random.choice(["NULL", "'short'", &long]).unwrap();
            let row = format!("ctid = (SELECT min(ctid) FROM {table} WHERE id = {id})");
            let free = format!("NOT EXISTS (SELECT FROM {table} WHERE id = {other})");
            script += &match random.u8(..8) {
                0 | 1 => format!(
                    "INSERT INTO {table} VALUES ({id}, {n}, {text}, {long}) ON CONFLICT DO NOTHING;"
                ),
                2 => format!("DELETE FROM {table} WHERE {row};"),
                3 => format!("UPDATE {table} SET id = {other} WHERE {row} AND {free};"),
                4 => format!("UPDATE {table} SET a = {text} WHERE {row};"),
                5 => format!("UPDATE {table} SET b = {text} WHERE {row};"),
                _ => format!("UPDATE {table} SET n = {n} WHERE id = {id};"),
            };
        }
        hub.stop();
        dane(&hub).script(&script);
        hub.start();
        hub.settle("cir");
        for table in ["keyed", "whole", "keyless"] {
            hub.assert_merged(table, "id, n, md5(a), md5(b)");
        }
        let (end, mut partial) = (
            dane(&hub).flush(),
            hub.central.login().database("partial").connect(),
        );
        wait_until("the partial copy", || {
            hub.wait_for_state("partial", "dane", "streaming");
            partial.value(&format!("SELECT lsn >= '{end}' FROM waltee.positions")) == "t"
        });
        for table in ["whole", "keyless"] {
            let rows = |condition| {
                format!("SELECT id, n, md5(a), md5(b) FROM {table} {condition} ORDER BY 1, 2, 3, 4")
            };
            assert_eq!(
                partial.sql(&rows("")).text(),
                dane(&hub).sql(&rows("WHERE n = 1")).text()
            );
        }
        assert!(!hub.process().log().contains("change by change"));
    }
}

#[test]
fn rows_that_share_a_deferred_key_for_a_while_are_never_confused() {
    let hub = streaming(1, "");
    dane(&hub).script(
        "CREATE TABLE rooms (id int PRIMARY KEY DEFERRABLE INITIALLY DEFERRED, use text);
        ALTER TABLE rooms REPLICA IDENTITY FULL; INSERT INTO rooms VALUES (1, 'old');",
    );
    hub.settle("cir");
    dane(&hub).sql("INSERT INTO rooms VALUES (1, 'new'); DELETE FROM rooms WHERE use = 'old'");
    dane(&hub).script(
        "BEGIN; INSERT INTO rooms VALUES (1, 'newer'), (2, 'hall'); UPDATE rooms SET id = 3 WHERE use = 'new';
        UPDATE rooms SET id = 3 - id WHERE id < 3; COMMIT;",
    );
    hub.settle("cir");
    hub.assert_merged("rooms", "id, use");
}

#[test]
fn under_old_rows_a_row_is_still_found_by_its_identity_index() {
    let mut hub = hub(1);
    hub.source_keys = "old_rows = 'full'".into();
    hub.add_target("cir", &format!("{BY_COUNTY}\ncopy = false"));
    hub.start();
    hub.settle("cir");
    dane(&hub).script(&format!(
        "CREATE TABLE motions (docket int NOT NULL, status text, body text);
        CREATE UNIQUE INDEX by_docket ON motions (docket);
        ALTER TABLE motions REPLICA IDENTITY USING INDEX by_docket;
        INSERT INTO motions SELECT n, 'filed', {LONG} FROM generate_series(1, 3) n;"
    ));
    hub.settle("cir");
    dane(&hub).script(
        "UPDATE motions SET status = 'granted' WHERE docket = 1;
        UPDATE motions SET docket = 20 WHERE docket = 2;
        DELETE FROM motions WHERE docket = 3;",
    );
    hub.settle("cir");
    hub.assert_merged("motions", "docket, status, md5(body)");
    assert_central(&hub, "SELECT key FROM waltee.tables", r#"["docket"]"#);
}

#[test]
fn many_inserts_store_what_few_do() {
    let values = [
        ("bool", "'t', 'f'"),
        ("int2", "'-32768', '32767'"),
        ("int8", "'-9223372036854775808', '0'"),
        ("float4", "'NaN', '-0', '1e-45', '-Infinity'"),
        ("float8", "'5e-324', '0.1', 'Infinity'"),
        (
            "numeric",
            "'NaN', '-Infinity', '0.000', '1e100', '-12345.678900'",
        ),
        ("numeric(8,2)", "'1', '-0.005'"),
        ("text", r"'', '\N', E'a\tb\n', 'Ærø'"),
        ("varchar(4)", "'ab  ', ''"),
        ("char(4)", "'ab', ''"),
        ("mood", "'calm', 'tense'"),
        ("bytea", r"'', '\x00ff', '\x' || repeat('5c', 3000)"),
        ("uuid", "md5('a')"),
        ("json", r#"' {"a": 1,"a" :2}', 'null'"#),
        ("jsonb", r#"'{"a": [1.50, null]}', '"\u00e9"'"#),
        ("date", "'4713-01-01 BC', 'infinity', '5874897-12-31'"),
        ("time(2)", "'24:00', '01:02:03.456'"),
        ("timetz", "'01:02:03.456789-15:59:59', '00:00+05:30'"),
        ("timestamp", "'-infinity', '0001-12-31 23:59:59.999999 BC'"),
        (
            "timestamptz(3)",
            "'294276-12-30 00:00+00', '1883-01-01 12:00:00.0005-05:50:36'",
        ),
        ("inet", "'::ffff:1.2.3.4/120', '10.0.0.1'"),
    ];
    let mut hub = streaming(2, "");
    let each = |text: &dyn Fn(usize, &str, &str) -> String| {
        let parts = values.iter().enumerate();
        Vec::from_iter(parts.map(|(n, it)| text(n, it.0, it.1))).join(", ")
    };
    let columns = each(&|n, kind, _| format!("c{n} {kind}"));
    everywhere(&hub, &format!(
        "CREATE TYPE mood AS ENUM ('calm', 'tense');
        CREATE TABLE exhibits (id int PRIMARY KEY, {columns});
        CREATE TABLE ruled (id int PRIMARY KEY); CREATE TABLE fees (id int PRIMARY KEY, due int);
        CREATE TABLE doubled (id int GENERATED ALWAYS AS IDENTITY, twice int GENERATED ALWAYS AS (2 * id) STORED);"
    ));
    hub.settle("cir");
    hub.central.set("log_statement", "mod");
    hub.central.sql(
        "CREATE TABLE noted (id int); ALTER TABLE fees ADD CHECK (due < 1000);
        CREATE RULE note AS ON INSERT TO ruled DO ALSO INSERT INTO noted VALUES (NEW.id);
        ALTER TABLE ruled ENABLE ALWAYS RULE note",
    );
    hub.stop();
    let row = each(&|_, kind, texts| format!("(ARRAY[{texts}]::text[])[n % 6]::{kind}"));
    everywhere(
        &hub,
        &format!(
            "INSERT INTO exhibits SELECT n, {row} FROM generate_series(1, 300) n;
        INSERT INTO ruled SELECT generate_series(1, 300);
        INSERT INTO doubled SELECT FROM generate_series(1, 300);"
        ),
    );
    hub.start();
    hub.settle("cir");
    hub.assert_merged(
        "exhibits",
        &format!("id, {}", each(&|n, _, _| format!("c{n}"))),
    );
    hub.assert_merged("doubled", "id, twice");
    assert_central(&hub, "SELECT count(*) FROM noted", "600");
    assert!(hub.central.log().contains("COPY \"public\".\"exhibits\""));

    // A row that the target refuses is named, and stops its table alone.
    dane(&hub)
        .sql("INSERT INTO fees SELECT n, 5 * n FROM generate_series(1, 200) n; DELETE FROM ruled");
    hub.central
        .wait_for_value("SELECT count(*) FROM ruled", "300");
    let shown = run(&mut hub.target("show cir --source dane"));
    assert!(shown.contains("fees") && shown.contains("200"), "{shown}");
    assert_central(&hub, "SELECT count(*) FROM fees", "0");
}
