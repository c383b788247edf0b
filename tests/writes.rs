//! `writes = "primary"`: what a standby cannot run goes to the primary, as the client's role.

use crate::queries::{extended, sync};
use crate::support::*;

const SETUP: &str = "CREATE ROLE owner LOGIN REPLICATION PASSWORD 'secret'; CREATE ROLE low; GRANT low TO owner;
    CREATE TABLE sealed (id int); CREATE DATABASE native OWNER owner; CREATE DATABASE ours OWNER owner";

fn start() -> (Centre, Edge, Wan) {
    let mut centre = Centre::start();
    centre.primary.script(SETUP);
    centre.primary.hba("host all owner all scram-sha-256");
    let edge = Edge::start(&centre.primary);
    let wan = Wan::to(&edge);
    edge.lead(&mut centre.waltee, &wan);
    centre.waltee.set("writes", "primary");
    centre.require_passwords();
    (centre, edge, wan)
}

fn owner(server: &impl Endpoint, database: &str) -> Login {
    server
        .login()
        .user("owner")
        .password("secret")
        .database(database)
}

/// Each has the same outcome in one session on the primary and in one through waltee.
const STATEMENTS: &[&str] = &[
    "SELECT pg_is_in_recovery()",
    "CREATE TABLE beat (id serial PRIMARY KEY, who name DEFAULT current_user, note text UNIQUE DEFERRABLE INITIALLY DEFERRED)",
    "SET statement_timeout = 90000; CREATE PUBLICATION own FOR TABLE beat;",
    "SHOW statement_timeout",
    "CREATE PUBLICATION own",
    "INSERT INTO beat (note) VALUES ('first') RETURNING *",
    "TABLE beat",
    "SELECT currval('beat_id_seq'), txid_current() > 0, pg_logical_emit_message(true, 'beat', 'now') > '0/0'",
    // Only the standby's refusal tells that these write.
    "CREATE FUNCTION beat(n int) RETURNS int BEGIN ATOMIC INSERT INTO beat (note) VALUES (n); SELECT CASE WHEN true THEN n END; END",
    "SELECT CASE WHEN n < 3 THEN n ELSE beat(n) END FROM generate_series(1, 4) n",
    "WITH gone AS (DELETE FROM beat WHERE note = '3' RETURNING id) TABLE gone",
    "DO $$BEGIN PERFORM beat(5); END$$",
    "SELECT note FROM beat ORDER BY id FOR UPDATE",
    // A transaction reads, and then writes.
    "BEGIN ISOLATION LEVEL REPEATABLE READ READ WRITE",
    "SET LOCAL app.tenant = 'dane'; SELECT count(*) FROM beat",
    "SAVEPOINT before; SELECT 1 / 0",
    "ROLLBACK TO before",
    "INSERT INTO beat (note) VALUES (current_setting('app.tenant') || current_setting('transaction_isolation'))",
    "SELECT count(*) FROM beat",
    "ROLLBACK",
    "SELECT count(*) FROM beat; INSERT INTO beat (note) VALUES ('lost'); SELECT 1 / 0",
    "INSERT INTO beat (note) VALUES ('first'); SELECT 1",
    "BEGIN READ ONLY; INSERT INTO beat DEFAULT VALUES",
    "COMMIT",
    "BEGIN ISOLATION LEVEL SERIALIZABLE; SELECT count(*) FROM beat; COMMIT",
    // Nothing of a query runs unless all of it can be parsed.
    "DELETE FROM beat /* see /data/*.csv */ WHERE false",
    "BEGIN; INSERT INTO beat (note) VALUES ('unparsed'); COMMIT; selec 1",
    "BEGIN",
    "SELECT 1; COMMIT; selec 1",
    "SELECT 1",
    "ROLLBACK; BEGIN",
    "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; INSERT INTO beat (note) VALUES ('parsed'); COMMIT; SELECT 1",
    // These would catch the standby's refusal.
    "DO $$BEGIN PERFORM beat(6); EXCEPTION WHEN others THEN NULL; END$$",
    "CREATE FUNCTION try(n int) RETURNS bool LANGUAGE plpgsql AS 'BEGIN RETURN beat(n) > 0; EXCEPTION WHEN others THEN RETURN false; END'",
    "CREATE FUNCTION wrapped(n int) RETURNS bool LANGUAGE sql AS 'SELECT try(n)'",
    "SELECT try(7)",
    "SELECT 1; SELECT wrapped(8)",
    "CREATE FUNCTION unquoted(n int) RETURNS bool STABLE RETURN try(n); CREATE OPERATOR <!> (RIGHTARG = int, FUNCTION = try)",
    "CREATE VIEW tried AS SELECT <!> 21; CREATE VIEW über AS SELECT unquoted(22); CREATE VIEW deep AS SELECT wrapped(23)",
    "CREATE FUNCTION reads() RETURNS bool LANGUAGE sql AS 'TABLE deep'",
    "CREATE TYPE pair AS (n int); CREATE FUNCTION tries(pair) RETURNS bool RETURN try($1.n)",
    "SELECT unquoted(19)",
    "SELECT <!> 20",
    "TABLE tried",
    "TABLE über",
    "SELECT reads()",
    "SELECT p.tries FROM unnest('{(24)}'::pair[]) p",
    "SET SESSION CHARACTERISTICS AS TRANSACTION ISOLATION LEVEL SERIALIZABLE",
    "SELECT 1",
    "BEGIN; SELECT count(*) FROM beat; COMMIT",
    "SET default_transaction_read_only = on",
    "BEGIN ISOLATION LEVEL SERIALIZABLE READ WRITE; INSERT INTO beat (note) VALUES ('serial'); COMMIT",
    "RESET default_transaction_isolation; RESET default_transaction_read_only",
    // The session's state goes both ways.
    "SET synchronous_commit = off; SELECT set_config('app.tenant', 'rock', false)",
    "PREPARE add (text) AS INSERT INTO beat (note) VALUES ($1 || current_setting('app.tenant'))",
    "PREPARE count AS SELECT count(*) FROM beat",
    "EXECUTE add ('a'); EXECUTE count",
    "EXECUTE count",
    "DEALLOCATE add; RESET app.tenant",
    "EXECUTE add ('b')",
    "SET ROLE low",
    "INSERT INTO beat DEFAULT VALUES",
    "RESET ROLE",
    "GRANT ALL ON beat, beat_id_seq TO low; SET ROLE low; INSERT INTO beat DEFAULT VALUES",
    "SELECT current_user, * FROM beat ORDER BY id",
    "RESET ROLE; CREATE TEMP TABLE scratch AS SELECT 1; CREATE UNLOGGED TABLE loose AS SELECT 2",
    "TABLE scratch",
    "TABLE loose",
    "DISCARD ALL",
    "TABLE scratch",
    "CREATE ROLE high SUPERUSER",
    "VACUUM beat",
    "SELECT current_setting('app.tenant'), * FROM beat ORDER BY id",
];

#[test]
fn a_session_behaves_as_one_on_the_primary() {
    let (centre, _edge, _wan) = start();
    let logins = [
        owner(&centre.primary, "native"),
        owner(&centre.waltee, "ours"),
    ];
    let mut clients = logins.each_ref().map(Login::connect);
    for sql in STATEMENTS {
        let outcome = |client: &mut Client| client.try_sql(sql).map_err(|it| (it.code, it.message));
        let [native, ours] = clients.each_mut().map(outcome);
        assert_eq!(ours, native, "{sql}");
    }

    // As JDBC does it: statements are prepared once, and a transaction begins within a batch.
    let [native, ours] = clients.each_mut().map(|client| {
        let mut results = Vec::new();
        extended(client, "count", Some("SELECT count(*) FROM beat"), &[]);
        results.push(sync(client).unwrap());
        for (note, is_first) in [("10", true), ("11", false)] {
            extended(client, "", Some("BEGIN"), &[]);
            extended(client, "count", None, &[]);
            results.push(sync(client).unwrap());
            extended(
                client,
                "beat",
                is_first.then_some("SELECT beat($1)"),
                &[note],
            );
            extended(client, "count", None, &[]);
            results.push(sync(client).unwrap());
            extended(client, "commit", is_first.then_some("COMMIT"), &[]);
            results.push(sync(client).unwrap());
            extended(client, "count", None, &[]);
            results.push(sync(client).unwrap());
        }
        extended(
            client,
            "",
            Some("INSERT INTO beat (note) VALUES ($1)"),
            &["12"],
        );
        extended(client, "", Some("SELECT 1 / 0"), &[]);
        assert_eq!(sync(client).unwrap_err().code, "22012");
        client.send(b'Q', b"COPY beat (note) FROM STDIN\0").unwrap();
        client.send(b'd', b"copied\n").unwrap();
        client.send(b'c', b"").unwrap();
        results.push(client.results().unwrap());
        results.push(client.sql("SELECT note FROM beat ORDER BY id"));
        results
    });
    assert_eq!(ours, native);

    let [_, ours] = logins;
    let mut replication = ours.logical().connect();
    replication.sql("ALTER PUBLICATION own SET (publish = 'insert')");
    assert_eq!(
        replication.value("SELECT pubupdate FROM pg_publication"),
        "f"
    );
    let [_, mut listener] = clients;
    listener.sql("LISTEN filings");
    replication.sql("NOTIFY filings");
    let sender = |client: &mut Client| loop {
        if let (b'A', body) = client.receive().unwrap() {
            break u32::from_be_bytes(body[..4].try_into().unwrap()).to_string();
        }
    };
    // The primary's pids mean nothing on the port, but a session knows its own notifications.
    assert_eq!(sender(&mut listener), "0");
    let own = listener.value("SELECT pg_backend_pid()");
    listener.send(b'Q', b"NOTIFY filings\0").unwrap();
    assert_eq!(sender(&mut listener), own);
}

#[test]
fn reads_stay_on_the_standby_and_what_cannot_move_is_refused() {
    let (mut centre, _edge, wan) = start();
    let mut client = owner(&centre.waltee, "ours").connect();
    client.sql("CREATE TABLE beat (n int); INSERT INTO beat VALUES (1)");
    let big = "COPY (SELECT md5(n::text) FROM generate_series(1, 50000) n) TO STDOUT";
    let before = wan.bytes();
    client.sql(big);
    assert!(wan.bytes() < before + 100_000);

    for (first, code) in [
        ("SELECT clock_timestamp()", "40001"),
        (big, "25006"),
        ("SELECT pg_advisory_lock(1)", "25006"),
        ("SELECT pg_export_snapshot()", "25006"),
        (
            "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE, DEFERRABLE",
            "25006",
        ),
    ] {
        client.sql(&format!("BEGIN; {first}"));
        assert_eq!(
            client.error("INSERT INTO beat VALUES (2)").code,
            code,
            "{first}"
        );
        assert_eq!(client.error("SELECT 1").code, "25P02");
        client.sql("COMMIT");
    }
    for (sql, code) in [
        (
            r"SET standard_conforming_strings = off; SELECT 'c:\new'",
            "0A000",
        ),
        (
            "INSERT INTO beat VALUES (2); SELECT pg_terminate_backend(1)",
            "0A000",
        ),
        (
            "DO $$BEGIN INSERT INTO beat VALUES (2); PERFORM pg_create_physical_replication_slot('stray'); END$$",
            "25006",
        ),
        (
            "DO $$BEGIN INSERT INTO beat VALUES (2); PERFORM pg_cancel_backend(0); END$$",
            "25006",
        ),
    ] {
        assert_eq!(client.error(sql).code, code, "{sql}");
    }
    // Slots are waltee's on either server.
    client.sql("INSERT INTO beat VALUES (3); SELECT pg_create_logical_replication_slot('feed', 'test_decoding')");
    client.sql("CREATE TEMP TABLE once (n int UNIQUE INITIALLY DEFERRED)");
    let at_commit =
        "INSERT INTO once SELECT 1 FROM pg_logical_slot_get_changes('feed', NULL, NULL)";
    assert_eq!(client.error(at_commit).code, "23505");
    client.sql("DROP TABLE once");
    client.sql("INSERT INTO beat SELECT count(*) * 10 FROM pg_logical_slot_get_changes('feed', NULL, NULL) WHERE data LIKE 'table%'");
    assert_eq!(client.value("SELECT n FROM beat ORDER BY 1"), "1\n3\n10");
    assert_eq!(
        centre
            .primary
            .value("SELECT slot_name FROM pg_replication_slots"),
        "waltee"
    );
    let mut elsewhere = owner(&centre.waltee, "postgres").connect();
    assert_eq!(
        elsewhere.error("INSERT INTO sealed VALUES (1)").code,
        "42501"
    );

    // Reads go on without the primary, and so do writes when it is back.
    centre.primary.stop();
    assert_eq!(client.value("SELECT count(*) FROM beat"), "3");
    assert_eq!(client.error("DELETE FROM beat").code, "57P03");
    centre.primary.start_again();
    assert_eq!(client.sql("DELETE FROM beat").tags, ["DELETE 3"]);

    // The primary trusts this role, but the client has not shown that it is that role.
    centre.waltee.set("trust_loopback", true);
    centre.waltee.restart();
    let refusal = centre
        .waltee
        .connect()
        .error("INSERT INTO sealed VALUES (1)");
    assert!(refusal.message.contains("gave no password"), "{refusal}");
}

#[test]
fn a_copy_and_a_client_that_does_not_wait_fare_as_on_the_primary() {
    let (centre, _edge, _wan) = start();
    let login = owner(&centre.waltee, "ours");
    let mut client = login.connect();
    client.sql(
        "CREATE TABLE scan (text text CHECK (text <> 'bad'));
         CREATE FUNCTION echo() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN RAISE NOTICE '%', repeat(NEW.text, 100); RETURN NEW; END$$;
         CREATE TRIGGER echo BEFORE INSERT ON scan FOR EACH ROW EXECUTE FUNCTION echo()",
    );
    // The server's messages come while the client still has rows to send.
    client.send(b'Q', b"COPY scan FROM STDIN\0").unwrap();
    client.send(b'd', b"good\n").unwrap();
    client.send(b'd', b"bad\n").unwrap();
    assert_eq!(client.results().unwrap_err().code, "23514");
    assert_eq!(client.notices.len(), 2);
    client.send(b'd', b"late\n").unwrap();
    client.send(b'c', b"").unwrap();
    assert_eq!(client.value("SELECT count(*) FROM scan"), "0");

    let mut hasty = login.connect();
    (hasty.send(b'Q', b"INSERT INTO scan SELECT 'left' FROM pg_sleep(0.2)\0")).unwrap();
    hasty.send(b'X', b"").unwrap();
    drop(hasty);
    wait_until("the row", || client.value("TABLE scan") == "left");
}

#[test]
fn a_read_that_cannot_reach_a_write_stays_though_a_function_catches_errors() {
    let (centre, _edge, _wan) = start();
    let mut client = owner(&centre.waltee, "ours").connect();
    client.sql(
        "CREATE FUNCTION try(text) RETURNS int LANGUAGE plpgsql AS 'BEGIN RETURN $1::int; EXCEPTION WHEN others THEN RETURN NULL; END';
         CREATE TYPE mood AS ENUM ('calm'); CREATE FUNCTION state(mood) RETURNS int RETURN try($1::text);
         CREATE FUNCTION abroad() RETURNS int LANGUAGE sql AS 'SELECT 1 AS country';
         CREATE VIEW tried AS SELECT try('7'); CREATE MATERIALIZED VIEW kept AS TABLE tried; CREATE VIEW shown AS TABLE kept",
    );
    let on_primary = format!(
        "SELECT inet_server_port() = {} FROM ",
        centre.primary.port()
    );
    for (mode, from, expected) in [
        ("", "tried", "t"),
        ("READ ONLY", "tried", "f"),
        ("", "shown", "f"),
        ("", "abroad()", "f"),
        ("", "(SELECT 1) s (state)", "f"),
    ] {
        client.sql(&format!("BEGIN {mode}"));
        assert_eq!(
            client.value(&format!("{on_primary}{from}")),
            expected,
            "{mode} {from}"
        );
        client.sql("COMMIT");
    }
}
