//! SQL on waltee's port: whose rights it has, what it sees, and what it says of slots.

use std::thread;
use std::time::Duration;

use nix::sys::signal::Signal;

use crate::support::*;

/// Sends one statement by the extended protocol, without a Sync.
pub fn extended(client: &mut Client, name: &str, sql: Option<&str>, parameters: &[&str]) {
    if let Some(sql) = sql {
        let parse = format!("{name}\0{sql}\0\0\0");
        client.send(b'P', parse.as_bytes()).unwrap();
    }
    let mut bind = format!("\0{name}\0\0\0\0").into_bytes();
    bind.push(parameters.len() as u8);
    for parameter in parameters {
        bind.extend((parameter.len() as u32).to_be_bytes());
        bind.extend(parameter.as_bytes());
    }
    bind.extend([0, 0]);
    for (tag, body) in [(b'B', &bind[..]), (b'D', b"P\0"), (b'E', &[0; 5])] {
        client.send(tag, body).unwrap();
    }
}

pub fn sync(client: &mut Client) -> Result<Rows, Error> {
    client.send(b'S', b"").unwrap();
    client.results()
}

#[test]
fn sql_has_the_rights_of_the_clients_role_and_never_waltees() {
    let mut centre = Centre::start();
    centre.primary.sql(
        "CREATE ROLE reader LOGIN REPLICATION PASSWORD 'first';
         CREATE TABLE docket AS SELECT 1 AS id; GRANT SELECT ON docket TO reader;
         CREATE TABLE sealed AS SELECT 2 AS id;
         CREATE TABLE filing AS SELECT generate_series(1, 3) AS id; GRANT SELECT ON filing TO reader;
         ALTER TABLE filing ENABLE ROW LEVEL SECURITY; CREATE POLICY open ON filing USING (id < 3)",
    );
    centre.require_passwords();
    let reader = centre.waltee.login().user("reader").password("first");
    for mut client in [reader.connect(), reader.clone().logical().connect()] {
        let whoami = "SELECT session_user, current_user, pg_is_in_recovery() FROM docket";
        assert_eq!(client.value(whoami), "reader|reader|t");
        assert_eq!(client.value("SELECT id FROM filing"), "1\n2");
        for forbidden in [
            "SELECT * FROM sealed",
            "COPY sealed TO STDOUT",
            "SELECT * FROM pg_replication_slots, sealed",
            "SET ROLE postgres",
            "SET SESSION AUTHORIZATION postgres",
            "SELECT pg_read_binary_file('PG_VERSION', 0, 9, false)",
        ] {
            assert_eq!(client.error(forbidden).code, "42501", "{forbidden}");
        }
    }
    // The standby would let this role in without a password.
    let renamed = reader.clone().parameter("options", "-c user=postgres");
    let refusal = renamed.try_connect().unwrap_err();
    assert!(refusal.message.contains("parameter \"user\""), "{refusal}");

    let mut early = reader.clone().logical().connect();
    centre.primary.sql("ALTER ROLE reader PASSWORD 'second'");
    let stale = early.error("SELECT 1");
    assert!(stale.message.contains("connect again"), "{stale}");

    // waltee has the password of this role, and must not lend it to a client that showed none.
    centre.waltee.set("trust_loopback", true);
    centre.waltee.restart();
    (centre.standby).hba("host all all all scram-sha-256");
    let refusal = centre.waltee.login().try_connect().unwrap_err();
    assert!(refusal.message.contains("trust_loopback off"), "{refusal}");
}

#[test]
fn a_role_that_the_client_takes_holds_for_all_of_its_sql() {
    let centre = Centre::start();
    let (primary, waltee) = (&centre.primary, &centre.waltee);
    primary.sql(
        "CREATE ROLE low; CREATE ROLE copier REPLICATION; CREATE TABLE sealed AS SELECT 1 AS id;
         REVOKE EXECUTE ON FUNCTION pg_drop_replication_slot FROM PUBLIC",
    );
    let mut clients = [primary.logical(), waltee.logical()];
    for client in &mut clients {
        client.create_slot("twin", "pgoutput");
    }
    let who = "SELECT current_user FROM pg_replication_slots LIMIT 1";
    let advance = "SELECT slot_name FROM pg_replication_slot_advance('twin', pg_current_wal_lsn())";
    for sql in [
        "SET LOCAL ROLE low; SELECT id FROM sealed, pg_replication_slots LIMIT 1",
        "SET LOCAL ROLE low; WHO",
        "WHO",
        "SET LOCAL ROLE low; BEGIN; WHO",
        "WHO",
        "COMMIT; SET LOCAL ROLE low; WHO",
        "SET ROLE low; WHO; SELECT 1 / 0",
        "WHO",
        "SET ROLE copier; SELECT pg_replication_slot_advance('missing', '0/1')",
        "WHO",
        "SET role TO missing",
        "SET role TO low",
        "SHOW role",
        advance,
        "SET ROLE copier",
        "SELECT pg_drop_replication_slot('twin')",
        advance,
        "RESET role",
        "WHO",
    ] {
        let [native, ours] = clients.each_mut().map(|client| {
            let outcome = client.try_sql(&sql.replace("WHO", who));
            let outcome = outcome.map(|it| it.rows).map_err(|it| it.code);
            (outcome, client.notices.len())
        });
        assert_eq!(ours, native, "{sql}");
    }

    let low = waltee.login().parameter("options", "-c role=low");
    for mut client in [low.connect(), low.clone().logical().connect()] {
        assert_eq!(client.value(who), "low");
    }
    let mut client = waltee.logical();
    let refusal =
        client.error("SELECT set_config('session_authorization', 'low', false); SHOW role");
    assert_eq!(refusal.code, "55P02");
    assert_eq!(client.value(who), "postgres");
}

#[test]
fn a_transaction_with_a_snapshot_does_not_wait_for_the_replay_that_it_blocks() {
    let centre = Centre::start();
    let (primary, waltee) = (&centre.primary, &centre.waltee);
    primary.sql("CREATE TABLE docket AS SELECT 1 AS id");
    let mut client = waltee.connect();
    client.sql("BEGIN ISOLATION LEVEL REPEATABLE READ; TABLE docket");
    primary.sql("ALTER TABLE docket ADD COLUMN court int DEFAULT 2");
    waltee.wait_until_decoded(primary);
    assert_eq!(client.value("TABLE docket"), "1");
    assert_eq!(client.value("COMMIT AND CHAIN; TABLE docket"), "1|2");
}

#[test]
fn what_waltee_holds_of_a_clients_sql_is_bounded() {
    let centre = Centre::start();
    let mut client = centre.waltee.connect();
    assert_eq!(client.sql(&"SELECT;".repeat(1000)).tags.len(), 1000);
    assert_eq!(client.error(&"a;".repeat(1001)).code, "54000");

    // To the server these are one name.
    let [long, other] = ["a", "b"].map(|end| "n".repeat(63) + end);
    let count = "SELECT count(*) FROM pg_replication_slots WHERE slot_name = 'audit'";
    extended(&mut client, &long, Some(count), &[]);
    assert_eq!(sync(&mut client).unwrap().text(), "0");
    centre.waltee.logical().create_slot("audit", "pgoutput");
    extended(&mut client, &other, None, &[]);
    assert_eq!(sync(&mut client).unwrap().text(), "1");
}

#[test]
fn a_client_without_a_password_may_not_use_waltees_unix_socket() {
    let mut centre = Centre::start();
    let sockets = centre.standby.directory("sockets").display().to_string();
    centre.standby.set("unix_socket_directories", &sockets);
    centre.standby.restart();
    let port = centre.standby.port();
    (centre.waltee).set(
        "standby",
        format!("host={sockets} port={port} user=postgres"),
    );
    centre.waltee.restart();
    let refusal = centre.waltee.login().try_connect().unwrap_err();
    assert!(refusal.message.contains("Unix socket"), "{refusal}");
}

#[test]
fn both_protocols_copy_and_cancel_work_as_on_a_server() {
    let mut centre = Centre::start();
    let (primary, waltee) = (&centre.primary, &centre.waltee);
    primary.pgbench_tables(true);
    for mode in ["simple", "extended", "prepared"] {
        let mut pgbench = primary.program_for(waltee, "pgbench");
        run(pgbench.args(["-nS", "-c2", "-t20", "-M", mode]));
    }
    let copy = "COPY pgbench_accounts TO STDOUT";
    assert!(waltee.connect().sql(copy) == primary.sql(copy));

    // Ordinary connections have their own settings, and others those of the stream.
    let noon = "SELECT timestamptz '2024-03-01 12:00Z'";
    let local = waltee.login().parameter("TimeZone", "America/Chicago");
    assert_eq!(local.connect().value(noon), "2024-03-01 06:00:00-06");
    let mut logical = local.logical().connect();
    assert_eq!(logical.value(noon), "2024-03-01 12:00:00+00");
    logical.sql("SET search_path TO a, \"B c\"");
    let path = "SELECT current_setting('search_path')";
    assert_eq!(logical.value(path), "a, \"B c\"");
    assert_eq!(logical.value("SHOW search_path"), "a, \"B c\"");
    assert_eq!(logical.value("SHOW max_wal_senders"), "16");

    let mut client = waltee.connect();
    assert_eq!(client.parameters["in_hot_standby"], "off");
    client.sql("SET application_name = clerk");
    assert_eq!(client.parameters["application_name"], "clerk");
    extended(&mut client, "", Some("SELECT 1 / $1::int"), &["0"]);
    extended(&mut client, "", Some("SELECT 'skipped'"), &[]);
    assert_eq!(sync(&mut client).unwrap_err().code, "22012");
    extended(&mut client, "", Some("COPY (SELECT 7) TO STDOUT"), &[]);
    assert_eq!(sync(&mut client).unwrap().text(), "7");
    let serializable = "BEGIN ISOLATION LEVEL SERIALIZABLE READ ONLY";
    let level = format!("{serializable} DEFERRABLE; SHOW transaction_isolation; COMMIT");
    assert_eq!(client.value(&level), "repeatable read");
    assert!(client.notices[0].message.contains("no SERIALIZABLE"));
    assert_eq!(waltee.connect().error(serializable).code, "0A000");
    let write = client.error("CREATE PUBLICATION everything FOR ALL TABLES");
    assert_eq!(write.code, "25006");
    assert!(write.message.ends_with("on the primary"), "{write}");

    let sleeping = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'";
    for signal in [Signal::SIGINT, Signal::SIGKILL] {
        let mut psql = primary.program_for(waltee, "psql");
        let mut psql = Process::spawn(psql.args(["-Xc", "SELECT pg_sleep(600)"]));
        centre.standby.wait_for_value(sleeping, "1");
        psql.signal(signal);
        centre.standby.wait_for_value(sleeping, "0");
        if signal == Signal::SIGINT {
            assert!(psql.failure().contains("due to user request"));
        }
    }

    // An ordinary connection ends with the standby. One for replication outlives it.
    centre.standby.restart();
    assert_eq!(client.error("SELECT 1").code, "57P01");
    assert_eq!(logical.value(path), "a, \"B c\"");

    centre.standby.promote();
    let mut psql = centre.primary.program_for(&centre.waltee, "psql");
    run(psql.arg("-Xc\\copy pgbench_history (tid) FROM PROGRAM 'echo 5'"));
    assert_eq!(centre.standby.value("SELECT tid FROM pgbench_history"), "5");
}

#[test]
fn sql_never_lags_the_stream_and_a_standby_in_trouble_is_named() {
    let mut centre = Centre::start();
    let (primary, waltee, standby) = (&centre.primary, &centre.waltee, &centre.standby);
    let format = Format::test_decoding();
    format.create_slot(waltee, "audit");
    let mut stream = format.read(waltee, "audit", Lsn(0));
    let (mut client, mut copier) = (waltee.connect(), waltee.logical());
    let mut fall_behind = |table: &str| {
        standby.sql("SELECT pg_wal_replay_pause()");
        standby.wait_for_value("SELECT pg_get_wal_replay_pause_state()", "paused");
        primary.sql(&format!("CREATE TABLE {table} AS SELECT 1"));
        assert_eq!(stream.until(primary.flush()).len(), 1);
    };
    fall_behind("docket");
    client.send(b'Q', b"TABLE docket\0").unwrap();
    let early = client.receive_within(Duration::from_millis(300));
    assert_eq!(early.unwrap(), None);
    standby.sql("SELECT pg_wal_replay_resume()");
    assert_eq!(client.results().unwrap().text(), "1");

    copier.sql("BEGIN ISOLATION LEVEL REPEATABLE READ");
    fall_behind("filing");
    let create = "CREATE_REPLICATION_SLOT copy LOGICAL pgoutput";
    let errors = thread::scope(|scope| {
        let snapshot = scope.spawn(|| copier.error(&format!("{create} USE_SNAPSHOT")));
        // The relay goes on meanwhile.
        let received = format!("SELECT pg_last_wal_receive_lsn() >= '{}'", primary.flush());
        standby.wait_for_value(&received, "t");
        [client.error("TABLE filing"), snapshot.join().unwrap()]
    });
    for error in errors {
        assert!(error.message.contains("did not keep up"), "{error}");
    }
    assert_eq!(copier.error("SHOW max_wal_senders").code, "25P02");

    centre.standby.stop();
    let mut client = centre.waltee.logical();
    let refused = centre.waltee.login().try_connect().unwrap_err();
    for error in [client.error("SELECT 1"), client.error(create), refused] {
        assert!(error.message.contains("standby is out of reach"), "{error}");
    }
    client.sql("SELECT pg_catalog.set_config('search_path', '', false)");
    client.create_slot("copy", "pgoutput");
}

#[test]
fn a_standby_of_another_cluster_is_refused() {
    let (primary, other) = (Cluster::start(), Cluster::builder().fresh().start());
    let waltee = Waltee::builder(&primary).standby(&other).start();
    let refusal = waltee.login().try_connect().unwrap_err();
    assert!(refusal.message.contains("it is of cluster"), "{refusal}");
}

/// Each has the same outcome on the primary and on waltee, given twin slots.
const ABOUT_SLOTS: &[&str] = &[
    "SELECT slot_name, plugin, slot_type, datoid, database, temporary, active, active_pid, wal_status, two_phase
     FROM pg_replication_slots WHERE slot_name LIKE 'twin%' ORDER BY 1",
    "select * from pg_catalog.pg_replication_slots where false",
    "SELECT pg_replication_slots.slot_name, r.pid FROM (pg_replication_slots LEFT JOIN pg_stat_replication r
     ON r.pid = active_pid) WHERE pg_replication_slots.plugin = 'wal;2json' OR slot_name = 'twin_a'",
    "SELECT count(*) FROM pg_database d, \"pg_replication_slots\" s WHERE d.oid = s.datoid -- ;",
    "WITH s AS (TABLE pg_replication_slots) SELECT count(plugin) FROM s",
    "SELECT pg_replication_slot_advance('twin_a', 'END')",
    "SELECT * FROM pg_replication_slot_advance('twin_b', 'END')",
    "SELECT m.end_lsn FROM pg_replication_slots s, pg_replication_slot_advance(s.slot_name, 'END') m
     WHERE plugin IS NOT NULL",
    "SELECT confirmed_flush_lsn, pg_current_wal_lsn() >= confirmed_flush_lsn FROM pg_replication_slots
     WHERE plugin IS NOT NULL",
    "SELECT pg_replication_slot_advance('twin_a', '0/1')",
    "SELECT pg_replication_slot_advance('twin_p', 'END')",
    "SELECT pg_drop_replication_slot(NULL) IS DISTINCT FROM NULL AND false",
    "BEGIN; SELECT pg_drop_replication_slot('twin_none'); SELECT 1",
    "SELECT 1",
    "ROLLBACK; PREPARE twins AS SELECT count(*) FROM pg_replication_slots WHERE slot_name LIKE 'twin%'",
    "select pg_drop_replication_slot('twin_p'); EXECUTE twins",
    "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_name LIKE 'twin%'",
    "EXECUTE twins",
    "SHOW wal_level",
];

#[test]
fn slots_answer_to_sql_as_the_primarys_do() {
    for major in server_majors() {
        let mut centre = Centre::of(Cluster::builder().major(major));
        centre.standby.set("wal_level", "replica");
        centre.standby.restart();
        let (primary, waltee) = (&centre.primary, &centre.waltee);
        let mut clients = [primary.logical(), waltee.logical()];
        for client in &mut clients {
            client.create_slot("twin_a", "pgoutput");
            let two_phase = if major >= 15 { "TWO_PHASE" } else { "" };
            client.create_slot("twin_b", &format!("test_decoding {two_phase}"));
            client.sql("CREATE_REPLICATION_SLOT twin_p PHYSICAL");
        }
        let end = primary.flush().to_string();
        centre.standby.catch_up_with(primary);
        for sql in ABOUT_SLOTS {
            let outcome = |client: &mut Client| match client.try_sql(&sql.replace("END", &end)) {
                Ok(rows) => Ok((rows.columns, rows.rows)),
                Err(error) => Err(error.code),
            };
            let [native, ours] = clients.each_mut().map(outcome);
            assert_eq!(ours, native, "{sql}");
        }

        // As Debezium asks, with a prepared statement that has to see each change.
        let mut client = waltee.connect();
        let find = "select slot_name, active from pg_replication_slots where slot_name = $1 and database = $2";
        let twin = ["twin_a", "postgres"];
        extended(&mut client, "find", Some(find), &twin);
        assert_eq!(sync(&mut client).unwrap().text(), "");
        let format = Format::test_decoding();
        format.create_slot(waltee, "twin_a");
        let stream = format.read(waltee, "twin_a", Lsn(0));
        extended(&mut client, "find", None, &twin);
        assert_eq!(sync(&mut client).unwrap().text(), "twin_a|t");
        let remove = "select pg_drop_replication_slot($1)";
        extended(&mut client, "drop", Some(remove), &twin[..1]);
        extended(&mut client, "find", None, &twin);
        assert_eq!(sync(&mut client).unwrap_err().code, "55006");
        stream.finish(Lsn(0));
        extended(&mut client, "drop", None, &twin[..1]);
        extended(&mut client, "find", None, &twin);
        assert_eq!(sync(&mut client).unwrap().tags, ["SELECT 1", "SELECT 0"]);
        assert_eq!(centre.standby.value("TABLE pg_replication_slots"), "");
    }
}

#[test]
fn the_port_passes_the_tests_for_a_primary() {
    let centre = Centre::start();
    let (primary, waltee) = (&centre.primary, &centre.waltee);
    for mut clients in [
        [primary.connect(), waltee.connect()],
        [primary.logical(), waltee.logical()],
    ] {
        for sql in [
            "show transaction_read_only",
            "SELECT current_setting('transaction_read_only'), pg_catalog.current_setting('IN_HOT_STANDBY', true)",
            "SELECT name, setting FROM pg_settings WHERE name IN ('in_hot_standby', 'transaction_read_only', 'work_mem') ORDER BY 1",
            "SELECT setting FROM pg_settings WHERE name LIKE 'transaction_read%'",
            "SHOW in_hot_standby",
            "BEGIN READ ONLY; SELECT 1",
            "SHOW transaction_read_only",
            "COMMIT; BEGIN; SHOW transaction_read_only",
            "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ WRITE, DEFERRABLE",
            "SELECT pg_export_snapshot() IS NULL",
            "COMMIT; SET default_transaction_read_only = on",
            "SHOW transaction_read_only",
        ] {
            let [native, ours] = clients.each_mut().map(|client| client.sql(sql));
            assert_eq!(ours, native, "{sql}");
        }
    }
    let [native, ours] = [primary.connect(), waltee.connect()].map(|mut client| {
        extended(&mut client, "", Some("SHOW transaction_read_only"), &[]);
        sync(&mut client).unwrap()
    });
    assert_eq!(ours, native);
}

#[test]
fn creating_what_exists_fails_as_on_the_primary() {
    let centre = Centre::start();
    let (primary, waltee) = (&centre.primary, &centre.waltee);
    primary.sql(
        "CREATE SCHEMA \"Civil\"; CREATE TABLE \"Civil\".\"it's\" (id int PRIMARY KEY); CREATE TABLE docket (id int);
         CREATE TABLE fee (n int CONSTRAINT sane CHECK (n > 0) CONSTRAINT once UNIQUE); CREATE POLICY own ON fee USING (true);
         CREATE FUNCTION due(float8, numeric[], timestamptz) RETURNS int RETURN 1; CREATE PROCEDURE idle() AS '' LANGUAGE sql;
         CREATE TABLE other (); CREATE TYPE stage AS ENUM (); CREATE ROLE clerk LOGIN REPLICATION;
         CREATE PUBLICATION \"Pub\" FOR TABLE docket, \"Civil\".\"it's\"; CREATE PUBLICATION wide FOR TABLES IN SCHEMA \"Civil\";
         CREATE TRIGGER same BEFORE UPDATE ON docket FOR EACH ROW EXECUTE FUNCTION suppress_redundant_updates_trigger()",
    );
    let mut clients = [primary.connect(), waltee.connect()];
    for sql in [
        "CREATE PUBLICATION \"Pub\" WITH (publish = 'insert')",
        "SET statement_timeout = 90000; create /* ; */ publication WIDE for all tables;",
        "ALTER PUBLICATION \"Pub\" ADD TABLE public.docket",
        "ALTER PUBLICATION \"Pub\" ADD TABLE other WHERE (1 IN (1, 2)), ONLY \"Civil\" . \"it's\" (id), TABLE docket",
        "ALTER PUBLICATION wide ADD TABLE other, TABLES IN SCHEMA public, \"Civil\"",
        "CREATE TABLE docket (n int)",
        "CREATE UNLOGGED SEQUENCE \"Civil\".\"it's\"",
        "CREATE UNIQUE INDEX CONCURRENTLY \"it's_pkey\" ON \"Civil\".\"it's\" (id)",
        "CREATE SCHEMA \"Civil\"",
        "CREATE TYPE stage AS ENUM ('filed')",
        "CREATE EXTENSION plpgsql",
        "CREATE USER clerk",
        "CREATE DATABASE template1",
        "CREATE FUNCTION public.due(double precision, OUT n int, IN fees numeric(9, 2)[] = ARRAY[1, 2], at timestamp with time zone DEFAULT now()) RETURN 2",
        "CREATE PROCEDURE idle() AS '' LANGUAGE sql",
        "CREATE POLICY own ON fee",
        "ALTER TABLE fee ADD CONSTRAINT sane CHECK (n > 1)",
        "ALTER TABLE fee ADD CONSTRAINT once UNIQUE (n)",
        "ALTER TABLE \"Civil\".\"it's\" ADD PRIMARY KEY (id)",
        "ALTER TABLE ONLY docket ADD COLUMN id text",
        "CREATE TRIGGER same BEFORE UPDATE ON docket FOR EACH ROW EXECUTE FUNCTION suppress_redundant_updates_trigger()",
    ] {
        let [native, ours] = clients.each_mut().map(|client| client.error(sql));
        assert_eq!(
            (ours.code, ours.message),
            (native.code, native.message),
            "{sql}"
        );
    }
    let [_, mut client] = clients;
    extended(&mut client, "", Some("CREATE PUBLICATION wide"), &[]);
    assert_eq!(sync(&mut client).unwrap_err().code, "42710");
    // A client must not take for success what would have done something, or failed otherwise.
    for sql in [
        "CREATE PUBLICATION pub",
        "CREATE FUNCTION due(float8) RETURNS int RETURN 1",
        "CREATE PROCEDURE idle(n missing) AS '' LANGUAGE sql",
        "ALTER TABLE fee ADD PRIMARY KEY (n)",
        "CREATE TABLE IF NOT EXISTS docket ()",
        "CREATE TABLE \"Civil\".docket ()",
        "ALTER PUBLICATION \"Pub\" ADD TABLE other",
        "ALTER PUBLICATION \"Pub\" ADD TABLE docket, missing",
        "SET ROLE clerk; CREATE PUBLICATION wide",
        "SET ROLE clerk; ALTER PUBLICATION \"Pub\" ADD TABLE docket",
    ] {
        assert_eq!(client.error(sql).code, "25006", "{sql}");
    }
}

#[test]
fn a_query_sees_what_committed_before_a_position_that_the_port_gave() {
    let centre = Centre::start();
    centre.primary.sql("CREATE TABLE tick (n int)");
    let (primary, standby) = (&centre.primary, &centre.standby);
    let mut client = centre.waltee.logical();
    client.sql("TABLE tick");
    for (number, report) in [
        "SELECT pg_current_wal_lsn()",
        "IDENTIFY_SYSTEM",
        "CREATE_REPLICATION_SLOT audit LOGICAL pgoutput NOEXPORT_SNAPSHOT",
    ]
    .into_iter()
    .enumerate()
    {
        primary.sql("INSERT INTO tick VALUES (1)");
        if number == 0 {
            let end = primary.flush();
            assert!(Lsn::parse(&client.value(report)) >= end);
            continue;
        }
        standby.sql("SELECT pg_wal_replay_pause()");
        standby.wait_for_value("SELECT pg_get_wal_replay_pause_state()", "paused");
        primary.sql("INSERT INTO tick VALUES (2)");
        standby.wait_for_value(
            &format!("SELECT pg_last_wal_receive_lsn() >= '{}'", primary.flush()),
            "t",
        );
        client.sql(report);
        client.send(b'Q', b"SELECT count(*) FROM tick\0").unwrap();
        assert_eq!(
            client.receive_within(Duration::from_millis(200)).unwrap(),
            None
        );
        standby.sql("SELECT pg_wal_replay_resume()");
        assert_eq!(
            client.results().unwrap().text(),
            primary.value("SELECT count(*) FROM tick")
        );
    }
}
