//! The SQL functions that create, copy and read slots, against the primary's own.

use std::fs;

use crate::queries::{extended, sync};
use crate::support::*;

const BINARY: &str = "'proto_version', '1', 'publication_names', 'everything', 'messages', 'on'";

/// Each has the same outcome on the primary and on waltee.
const CREATING: &[&str] = &[
    "SELECT slot_name FROM pg_create_logical_replication_slot('twin_text', 'test_decoding')",
    "SELECT pg_create_logical_replication_slot('twin_binary', 'pgoutput')::text LIKE '(twin_binary,0/%'",
    "SELECT (pg_catalog.pg_create_logical_replication_slot(plugin => 'pgoutput', temporary := true, slot_name => 'twin_c')).slot_name",
    "SELECT 'init' FROM pg_create_logical_replication_slot('twin_d', 'test_decoding', false, true)",
    "SELECT pg_create_logical_replication_slot('twin_d', 'pgoutput') WHERE NOT EXISTS (SELECT FROM pg_replication_slots WHERE slot_name = 'twin_d')",
    "SELECT made.* FROM generate_series(1, 2) n, pg_create_physical_replication_slot('twin_p' || n) WITH ORDINALITY made",
    "SELECT lsn <= pg_current_wal_lsn() FROM pg_create_physical_replication_slot('twin_r', true)",
    "SELECT * FROM pg_copy_physical_replication_slot('twin_r', 'twin_s', true)",
    "SELECT c.slot_name, lsn = confirmed_flush_lsn FROM pg_copy_logical_replication_slot('twin_d', 'twin_e', false, 'pgoutput') c
     JOIN pg_replication_slots s ON s.slot_name = 'twin_d'",
    "SELECT pg_create_logical_replication_slot(NULL, 'pgoutput') IS NULL",
    "SELECT slot_name, plugin, slot_type, temporary, active, active_pid = pg_backend_pid(), two_phase, restart_lsn IS NULL
     FROM pg_replication_slots WHERE slot_name LIKE 'twin%' ORDER BY 1",
    "SELECT pg_create_logical_replication_slot('twin_d', 'pgoutput')",
    "SELECT pg_create_logical_replication_slot('Twin', 'pgoutput')",
    "SELECT pg_create_logical_replication_slot('twin_x')",
    "SELECT pg_copy_logical_replication_slot('twin_r', 'twin_x')",
    "SELECT pg_copy_physical_replication_slot('twin_p1', 'twin_x')",
    "SELECT pg_copy_physical_replication_slot('twin_none', 'twin_x')",
    "SET ROLE low; SELECT pg_create_physical_replication_slot('twin_x')",
];

const READING: &[&str] = &[
    "SELECT * FROM pg_logical_slot_peek_changes('twin_text', NULL, NULL)",
    "SELECT * FROM pg_logical_slot_peek_binary_changes('twin_binary', NULL, NULL, BINARY)",
    "SELECT data FROM pg_logical_slot_peek_changes('twin_text', 'MIDDLE', NULL, VARIADIC ARRAY['include-xids', '0'])",
    "SELECT lsn FROM PG_LOGICAL_SLOT_PEEK_CHANGES('twin_text', upto_nchanges => 4, upto_lsn => pg_current_wal_lsn(), VARIADIC options => '{}')",
    "SELECT * FROM pg_logical_slot_peek_changes('twin_text', NULL, NULL) WITH ORDINALITY AS c (a, b, c, n) ORDER BY c LIMIT 3 OFFSET 2",
    "COPY (SELECT * FROM pg_logical_slot_peek_binary_changes('twin_binary', NULL, 2, BINARY)) TO STDOUT",
    "SELECT pg_logical_slot_peek_changes('twin_text', NULL, 1)",
    "SELECT (pg_logical_slot_peek_changes('twin_text', NULL, 1)).* LIMIT 2",
    "SELECT * FROM ROWS FROM (pg_logical_slot_peek_changes('twin_text', NULL, 1)) WITH ORDINALITY AS c",
    "WITH pg_replication_slots AS (SELECT plugin FROM pg_replication_slots WHERE NOT temporary) SELECT count(plugin) FROM pg_replication_slots",
    "SELECT count(plugin) FROM (SELECT 1 AS offset) o JOIN (SELECT) u ON o.offset = 1, postgres.pg_catalog.pg_replication_slots WHERE NOT temporary",
    "SELECT FROM pg_logical_slot_get_changes('twin_text', NULL, 1) /* a /* b */ WHERE false",
    "SELECT FROM pg_logical_slot_get_changes('twin_text', NULL, 1); selec",
    "SELECT 1 AS one, (pg_logical_slot_peek_changes('twin_text', NULL, 1)).data AS data",
    "SELECT slot_name, (SELECT count(*) FROM pg_logical_slot_peek_changes(slot_name, NULL, NULL))
     FROM pg_replication_slots WHERE plugin = 'test_decoding' ORDER BY 1",
    "SET LOCAL enable_material = off; SELECT count(*) FROM generate_series(1, 3) n
     LEFT JOIN pg_logical_slot_peek_changes('twin_text', NULL, NULL) ON length(data) > n",
    "PREPARE peek (name) AS SELECT count(*) FROM pg_logical_slot_peek_changes($1, NULL, NULL); EXECUTE peek ('twin_text')",
    "BEGIN; DECLARE \"C\" CURSOR FOR SELECT data FROM pg_logical_slot_peek_changes('twin_text', NULL, NULL)",
    "FETCH 2 FROM \"C\"",
    "EXECUTE peek ('twin_text')",
    "FETCH ALL FROM \"C\"",
    "COMMIT",
    "SELECT * FROM pg_logical_slot_peek_changes('twin_binary', NULL, NULL, BINARY)",
    "SELECT * FROM pg_logical_slot_peek_changes('twin_none', NULL, NULL)",
    "SELECT * FROM pg_logical_slot_peek_changes('twin_r', NULL, NULL)",
    "SELECT * FROM pg_logical_slot_peek_changes(NULL, NULL, NULL)",
    "SELECT * FROM pg_logical_slot_peek_changes('twin_text', NULL, NULL, 'odd')",
    "SELECT * FROM pg_logical_slot_peek_changes('twin_text', NULL, NULL, 'no', 'such')",
    "SET ROLE low; SELECT * FROM pg_logical_slot_peek_changes('twin_text', NULL, NULL)",
    "SELECT * FROM pg_logical_slot_get_changes('twin_text', NULL, NULL) WHERE false",
    "SELECT * FROM pg_logical_slot_get_changes('twin_text', NULL, 1)",
    "BEGIN; SELECT * FROM pg_logical_slot_get_changes('twin_text', 'MIDDLE', NULL) LIMIT 1; ROLLBACK",
    "SELECT slot_name FROM pg_copy_logical_replication_slot('twin_text', 'twin_copy')",
    "SELECT * FROM pg_logical_slot_get_changes('twin_text', NULL, NULL)",
    "SELECT * FROM pg_logical_slot_get_changes('twin_text', NULL, NULL)",
    "SELECT * FROM pg_logical_slot_get_binary_changes('twin_copy', NULL, NULL)",
];

#[test]
fn slots_are_created_copied_and_read_as_on_the_primary() {
    for major in server_majors() {
        let centre = Centre::of(Cluster::builder().major(major).setting("autovacuum", "off"));
        let primary = &centre.primary;
        primary.sql(
            "CREATE TABLE docket (id int PRIMARY KEY, title text); CREATE ROLE low;
             CREATE PUBLICATION everything FOR ALL TABLES",
        );
        let mut clients = [primary.connect(), centre.waltee.connect()];
        let mut compare = |sql: &str| {
            let outcome = |client: &mut Client| client.try_sql(sql).map_err(|it| it.code);
            let [native, ours] = clients.each_mut().map(outcome);
            assert_eq!(ours, native, "{sql}");
        };
        CREATING.iter().for_each(|sql| compare(sql));
        primary.sql("INSERT INTO docket VALUES (1, '<a & b>, \u{e9}'), (2, NULL)");
        primary.sql("BEGIN; SAVEPOINT s; UPDATE docket SET id = 3 WHERE id = 2; COMMIT");
        let middle = primary.flush().to_string();
        primary.sql("SELECT pg_logical_emit_message(false, 'lone', 'message')");
        primary.sql("DELETE FROM docket; SELECT pg_logical_emit_message(true, 'inner', 'message')");
        for sql in READING {
            compare(&sql.replace("BINARY", BINARY).replace("MIDDLE", &middle));
        }

        primary.sql("INSERT INTO docket SELECT generate_series(1, 5)");
        let get = "SELECT data FROM pg_logical_slot_get_changes($1, $2, $3, $4, $5) LIMIT $6";
        let arguments = ["twin_text", "FF/0", "100", "include-xids", "0", "3"];
        let [native, ours] = clients.each_mut().map(|client| {
            extended(client, "get", Some(get), &arguments);
            let first = sync(client).unwrap();
            extended(client, "get", None, &arguments);
            (first, sync(client).unwrap())
        });
        assert_eq!(ours, native);
        assert_eq!((ours.0.rows.len(), ours.1.rows.len()), (3, 0));
        assert_eq!(centre.standby.value("TABLE pg_replication_slots"), "");
    }
}

#[test]
fn a_statement_that_fails_consumes_nothing() {
    let centre = Centre::start();
    centre.primary.sql("CREATE TABLE docket (id int)");
    let mut client = centre.waltee.connect();
    client.sql("SELECT pg_create_logical_replication_slot('audit', 'test_decoding')");
    centre.primary.sql("INSERT INTO docket VALUES (1)");
    let get = "pg_logical_slot_get_changes('audit', NULL, NULL)";
    for (sql, code) in [
        (format!("SELECT data::int FROM {get}"), "22P02"),
        (
            format!("SELECT count(*), pg_drop_replication_slot('none') FROM {get}"),
            "42704",
        ),
        (
            format!("SELECT FROM {get} a FULL JOIN {get} b ON true"),
            "0A000",
        ),
        (
            format!(
                "SELECT FROM {}",
                get.replace("NULL)", "(random() * 1e9)::int)")
            ),
            "0A000",
        ),
    ] {
        assert_eq!(client.error(&sql).code, code, "{sql}");
        extended(&mut client, "", Some(&sql), &[]);
        assert_eq!(sync(&mut client).unwrap_err().code, code, "{sql}");
    }
    // It may fail after some of its rows have been fetched.
    let late = format!("SELECT 1 / (3 - n) FROM {get} WITH ORDINALITY c (a, b, c, n)");
    client
        .send(b'P', format!("\0{late}\0\0\0").as_bytes())
        .unwrap();
    client.send(b'B', &[0; 8]).unwrap();
    client.send(b'E', &[0, 0, 0, 0, 1]).unwrap();
    client.send(b'E', &[0; 5]).unwrap();
    assert_eq!(sync(&mut client).unwrap_err().code, "22012");
    client.sql(&format!(
        "BEGIN; DECLARE c NO SCROLL CURSOR FOR {late}; FETCH 1 FROM c"
    ));
    assert_eq!(client.error("FETCH ALL FROM c").code, "22012");
    client.sql("ROLLBACK");
    assert_eq!(
        client
            .error(&format!("DECLARE c CURSOR WITH HOLD FOR {late}"))
            .code,
        "0A000"
    );

    let stream = Format::test_decoding().read(&centre.waltee, "audit", Lsn(0));
    assert_eq!(client.error(&format!("SELECT FROM {get}")).code, "55006");
    stream.finish(Lsn(0));

    // A driver that wants one row leaves its portal suspended.
    let count = format!("\0SELECT count(*) FROM {get}\0\0\0");
    for expected in ["3", "0"] {
        for (tag, body) in [
            (b'P', count.as_bytes()),
            (b'B', &[0; 8]),
            (b'E', &[0, 0, 0, 0, 1]),
        ] {
            client.send(tag, body).unwrap();
        }
        assert_eq!(sync(&mut client).unwrap().text(), expected);
    }
    assert_eq!(client.value("SELECT count(*) FROM pg_cursors"), "0");
    centre.primary.sql("INSERT INTO docket VALUES (2)");
    for expected in [1, 0] {
        client.sql(&format!(
            "BEGIN; DECLARE c CURSOR FOR SELECT data FROM {get}"
        ));
        assert_eq!(client.sql("FETCH 1 FROM c").rows.len(), expected);
        client.sql("COMMIT");
    }

    // A portal may be run long after it was bound.
    client.sql("BEGIN");
    (client.send(
        b'P',
        b"\0SELECT count(plugin) FROM pg_replication_slots\0\0\0",
    ))
    .unwrap();
    client.send(b'B', b"bound\0\0\0\0\0\0\0\0").unwrap();
    sync(&mut client).unwrap();
    client.sql("SELECT pg_current_wal_lsn()");
    client.send(b'E', b"bound\0\0\0\0\0").unwrap();
    assert_eq!(sync(&mut client).unwrap().text(), "1");
}

#[test]
fn a_backlog_is_read_in_bounded_memory() {
    const MIB_OF_TEXT: usize = 128;
    let mut centre = Centre::start();
    centre.primary.sql("CREATE TABLE scan (text text)");
    let mut client = centre.waltee.connect();
    client.sql("SELECT pg_create_logical_replication_slot('audit', 'test_decoding')");
    let rows = MIB_OF_TEXT * 16;
    (centre.primary).sql(&format!(
        "INSERT INTO scan SELECT repeat('ab', 32 << 10) FROM generate_series(1, {rows})"
    ));
    centre.waltee.wait_until_decoded(&centre.primary);
    centre.standby.catch_up_with(&centre.primary);
    let processes = [
        centre.waltee.process().id().to_string(),
        client.value("SELECT pg_backend_pid()"),
    ];
    let peaks = || {
        processes.each_ref().map(|pid| {
            let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
            let line = status
                .lines()
                .find_map(|it| it.strip_prefix("VmHWM:"))
                .unwrap();
            line.trim_end_matches("kB").trim().parse::<usize>().unwrap() >> 10
        })
    };
    fs::write(format!("/proc/{}/clear_refs", processes[0]), "5").unwrap();
    let before = peaks();
    let read = "SELECT count(*), sum(length(data)) >> 20 FROM pg_logical_slot_get_changes('audit', NULL, NULL)
        WHERE data LIKE 'table public.scan%'";
    assert_eq!(client.value(read), format!("{rows}|{MIB_OF_TEXT}"));
    for (before, after) in before.into_iter().zip(peaks()) {
        println!("the peak went from {before} to {after} MiB");
        assert!(after < before + MIB_OF_TEXT / 4);
    }
}
