//! Slots and the commands around them, as stock clients use them.

use crate::support::*;

fn court(primary: Cluster) -> (Cluster, Waltee) {
    primary.sql(
        "CREATE TABLE filing (n int PRIMARY KEY); CREATE PUBLICATION filings FOR TABLE filing",
    );
    let waltee = Waltee::start(&primary);
    (primary, waltee)
}

/// The numbers of the filings that test_decoding's text inserts.
fn filings(text: &str) -> Vec<u32> {
    let number = |line: &str| line.split_once("INSERT: n[integer]:")?.1.parse().ok();
    text.lines().filter_map(number).collect()
}

fn text(units: &[Unit]) -> String {
    let messages = units.iter().flat_map(|unit| &unit.messages);
    messages.map(|message| message.text() + "\n").collect()
}

/// What a consumer that remembers nothing gets from the slot.
fn pending(primary: &Cluster, waltee: &Waltee, slot: &str) -> Vec<u32> {
    let mut units = Format::test_decoding().read(waltee, slot, Lsn(0));
    let found = units.until(primary.flush());
    units.stream.finish();
    filings(&text(&found))
}

fn slot_command(waltee: &Waltee, arguments: &[&str]) -> std::process::Command {
    let mut command = waltee_command();
    command
        .arg("slot")
        .args(arguments)
        .arg("--config")
        .arg(waltee.config_file());
    command
}

#[test]
fn pg_recvlogical_creates_reads_resumes_and_drops_a_slot() {
    for major in majors() {
        let (primary, mut waltee) = court(Cluster::builder().major(major).start());
        let client = |waltee: &Waltee, arguments: &[&str]| {
            let mut command = primary.program_for(waltee, "pg_recvlogical");
            command
                .args(["--dbname=postgres", "--slot=audit", "--no-loop"])
                .args(arguments);
            command
        };
        let read = |waltee: &Waltee| {
            let end = format!("--endpos={}", primary.flush());
            filings(&run(&mut client(waltee, &["--start", "--file=-", &end])))
        };
        primary.sql("INSERT INTO filing VALUES (1)");
        run(&mut client(&waltee, &["--create-slot"]));
        run(&mut client(&waltee, &["--create-slot", "--if-not-exists"]));
        primary.sql("INSERT INTO filing VALUES (2), (3)");
        assert_eq!(read(&waltee), [2, 3]);

        waltee.stop();
        primary.sql("INSERT INTO filing VALUES (4)");
        waltee.start_again();
        assert_eq!(read(&waltee), [4]);
        assert_eq!(read(&waltee), [0; 0]);

        run(&mut client(&waltee, &["--drop-slot"]));
        let refusal = run_failing(&mut client(&waltee, &["--start", "--file=-"]));
        assert!(refusal.contains("\"audit\" does not exist"), "{refusal}");
    }
}

#[test]
fn psycopg2_reads_pgoutput_and_resumes_after_what_it_acknowledged() {
    const CLIENT: &str = r#"
import sys, psycopg2, psycopg2.extras as extras
primary = psycopg2.connect(sys.argv[1])
primary.autocommit = True
def connect():
    return psycopg2.connect(sys.argv[2], connection_factory=extras.LogicalReplicationConnection).cursor()
def read_one_transaction():
    cursor = connect()
    cursor.start_replication("audit", options={"proto_version": "1", "publication_names": "filings"})
    def consume(message):
        if message.payload[:1] == b"I":
            print(message.payload[-1:].decode())
        if message.payload[:1] == b"C":
            cursor.send_feedback(flush_lsn=message.data_start, force=True)
            raise extras.StopReplication
    try:
        cursor.consume_stream(consume)
    except extras.StopReplication:
        cursor.connection.close()
connect().create_replication_slot("audit", output_plugin="pgoutput")
for n in (1, 2):
    primary.cursor().execute("INSERT INTO filing VALUES (%s)", [n])
read_one_transaction()
read_one_transaction()
connect().drop_replication_slot("audit")
"#;
    let (primary, waltee) = court(Cluster::start());
    let output = run(python().args(["-c", CLIENT, &primary.conninfo(), &waltee.conninfo()]));
    assert_eq!(output.trim(), "1\n2");
    assert_eq!(
        waltee.logical().error("DROP_REPLICATION_SLOT audit").code,
        "42704"
    );
}

#[test]
fn commands_are_answered_as_postgresql_answers_them() {
    for major in majors() {
        let (primary, waltee) = court(Cluster::builder().major(major).start());
        let mut commands = vec![
            "SHOW wal_segment_size",
            "SHOW data_directory_mode",
            "SHOW server_version",
            "SHOW no_such_setting",
            "SELECT pg_catalog.set_config('search_path', '', false);",
            "SET search_path = \"Dane County\", public; SHOW search_path",
            "SET client_encoding TO 'latin1'; SHOW client_encoding",
            "SET client_encoding TO 'morse'",
            "SET server_version = '9.4'",
            "",
            "CREATE_REPLICATION_SLOT a PHYSICAL",
            "CREATE_REPLICATION_SLOT a LOGICAL pgoutput NOEXPORT_SNAPSHOT",
            "CREATE_REPLICATION_SLOT \"../a\" PHYSICAL",
            "CREATE_REPLICATION_SLOT \"A\" PHYSICAL",
            "CREATE_REPLICATION_SLOT b PHYSICAL RESERVE_WAL RESERVE_WAL",
            "CREATE_REPLICATION_SLOT b",
            "START_REPLICATION SLOT a LOGICAL 0/0",
            "START_REPLICATION SLOT b LOGICAL 0/0",
            "DROP_REPLICATION_SLOT b",
        ];
        if major >= 15 {
            commands.extend(["READ_REPLICATION_SLOT a", "READ_REPLICATION_SLOT b"]);
        }
        if major >= 17 {
            commands.push("ALTER_REPLICATION_SLOT a (FAILOVER true)");
        }
        commands.push("DROP_REPLICATION_SLOT \"a\" WAIT;");

        let (mut native, mut ours) = (primary.logical(), waltee.logical());
        for command in commands {
            let answer = |client: &mut Client| client.try_sql(command).map_err(|error| error.code);
            assert_eq!(answer(&mut ours), answer(&mut native), "{major}: {command}");
        }
        for name in [
            "server_version",
            "server_encoding",
            "client_encoding",
            "integer_datetimes",
        ] {
            assert_eq!(ours.parameters[name], native.parameters[name]);
        }
        let (native, ours) = (native.sql("IDENTIFY_SYSTEM"), ours.sql("IDENTIFY_SYSTEM"));
        for column in ["systemid", "timeline", "dbname"] {
            assert_eq!(ours.get(column), native.get(column));
        }
    }
}

#[test]
fn what_cannot_be_honoured_is_said_and_the_session_goes_on() {
    let (_primary, waltee) = court(Cluster::start());
    let login = waltee
        .login()
        .logical()
        .parameter("TimeZone", "America/Chicago");
    let mut client = login
        .parameter("options", "-c datestyle=ISO -c extra_float_digits=3")
        .connect();
    assert_eq!(client.parameters["TimeZone"], "UTC");
    client.sql("SET bytea_output = escape");
    let warnings: Vec<_> = client
        .notices
        .iter()
        .map(|it| it.message.split(':').next().unwrap())
        .collect();
    assert_eq!(
        warnings,
        ["TimeZone stays \"UTC\"", "bytea_output stays \"hex\""]
    );

    for refused in [
        "SELECT * FROM filing",
        "CREATE_REPLICATION_SLOT a LOGICAL pgoutput USE_SNAPSHOT",
    ] {
        assert_eq!(client.error(refused).code, "0A000");
    }
    for (tag, body) in [
        (b'P', &b"\0SELECT 1\0\0\0"[..]),
        (b'E', b"\0\0\0\0\0"),
        (b'S', b""),
    ] {
        client.send(tag, body).unwrap();
    }
    assert_eq!(client.results().unwrap_err().code, "0A000");

    let unknown = client.error("CREATE_REPLICATION_SLOT a LOGICAL decoderbufs");
    assert!(unknown.message.contains("use one of pgoutput"), "{unknown}");

    let created = client.sql("CREATE_REPLICATION_SLOT a LOGICAL pgoutput");
    assert_eq!(created.get("snapshot_name"), None);
    assert_eq!(
        client
            .error("START_REPLICATION SLOT a LOGICAL 0/0 (proto_version '9')")
            .code,
        "0A000"
    );
    assert_eq!(client.value("SHOW bytea_output"), "hex");
}

#[test]
fn a_slot_reads_only_its_own_database() {
    let (primary, waltee) = court(Cluster::start());
    primary.sql("CREATE DATABASE probate");
    let probate = Format::test_decoding().database("probate");
    probate.create_slot(&waltee, "audit");
    primary.sql("INSERT INTO filing VALUES (1)");
    let mut writer = primary.login().database("probate").connect();
    writer.sql("CREATE TABLE filing (n int); INSERT INTO filing VALUES (2)");

    let start = "START_REPLICATION SLOT audit LOGICAL 0/0";
    assert_eq!(waltee.logical().error(start).code, "55000");
    assert_eq!(waltee.physical().error(start).code, "55000");
    let units = probate
        .read(&waltee, "audit", Lsn(0))
        .until(primary.flush());
    assert_eq!(filings(&text(&units)), [2]);
}

#[test]
fn a_slot_has_one_user_and_a_temporary_one_ends_with_its_session() {
    let (primary, waltee) = court(Cluster::start());
    let (mut owner, mut other) = (waltee.logical(), waltee.logical());
    owner.sql("CREATE_REPLICATION_SLOT scratch TEMPORARY LOGICAL test_decoding");
    assert_eq!(other.error("DROP_REPLICATION_SLOT scratch").code, "55006");
    primary.sql("INSERT INTO filing VALUES (1)");
    let mut stream = owner.stream("START_REPLICATION SLOT scratch LOGICAL 0/0");
    assert!(stream.data().1.starts_with(b"BEGIN"));
    let (owner, result) = stream.finish();
    assert_eq!(result.tags, ["COPY 0", "START_REPLICATION"]);
    drop(owner);
    assert_eq!(
        other.error("DROP_REPLICATION_SLOT scratch WAIT").code,
        "42704"
    );

    other.create_slot("audit", "test_decoding");
    let start = "START_REPLICATION SLOT audit LOGICAL 0/0";
    let stream = waltee.logical().stream(start);
    assert_eq!(other.error(start).code, "55006");
    other
        .send(b'Q', b"DROP_REPLICATION_SLOT audit WAIT\0")
        .unwrap();
    waltee.wait_for_log("waiting to drop slot audit");
    stream.finish();
    assert_eq!(other.results().unwrap().tags, ["DROP_REPLICATION_SLOT"]);
}

#[test]
fn psql_cancels_a_command_that_waits() {
    let (primary, waltee) = court(Cluster::start());
    let mut owner = waltee.physical();
    owner.sql("CREATE_REPLICATION_SLOT busy TEMPORARY PHYSICAL");
    let mut psql = primary.program_for(&waltee, "psql");
    psql.args([
        "-X",
        "replication=database",
        "-c",
        "DROP_REPLICATION_SLOT busy WAIT",
    ]);
    let mut psql = Process::spawn(&mut psql);
    waltee.wait_for_log("waiting to drop slot busy");
    psql.signal(nix::sys::signal::Signal::SIGINT);
    assert!(psql.failure().contains("canceling statement"));
}

#[test]
fn a_confirmed_position_outlives_a_kill_and_covers_only_what_was_sent() {
    let (primary, mut waltee) = court(Cluster::start());
    let format = Format::test_decoding();
    format.create_slot(&waltee, "audit");
    primary.script("INSERT INTO filing VALUES (1); INSERT INTO filing VALUES (2);");
    let mut units = format.read(&waltee, "audit", Lsn(0));
    let first = units.until(primary.flush())[0].end;
    units.finish(first);
    waltee.kill();
    waltee.start_again();
    assert_eq!(pending(&primary, &waltee, "audit"), [2]);

    let mut units = format.read(&waltee, "audit", Lsn(0));
    units.until(primary.flush());
    units.finish(Lsn(u64::MAX));
    primary.sql("INSERT INTO filing VALUES (3)");
    assert_eq!(pending(&primary, &waltee, "audit"), [3]);
}

#[test]
fn an_operator_lists_and_drops_slots_whether_or_not_waltee_runs() {
    let (_primary, mut waltee) = court(Cluster::start());
    let mut client = waltee.logical();
    let position = client.create_slot("audit", "pgoutput").to_string();
    client.sql("CREATE_REPLICATION_SLOT archive PHYSICAL");
    client.sql("CREATE_REPLICATION_SLOT scratch TEMPORARY PHYSICAL");
    let list = |waltee: &Waltee| -> Vec<String> {
        let words = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ");
        run(&mut slot_command(waltee, &["list"]))
            .lines()
            .skip(1)
            .map(words)
            .collect()
    };
    let audit = format!("default audit pgoutput {position} idle");
    assert_eq!(
        list(&waltee),
        [
            "default archive physical - idle",
            &audit,
            "default scratch physical - active, temporary"
        ]
    );
    for (arguments, reason) in [
        (["drop", "scratch"], "is active"),
        (["drop", "../wal"], "invalid character"),
        (["drop", "missing"], "does not exist"),
        (["resume", "audit"], "nothing to resume"),
    ] {
        let refusal = run_failing(&mut slot_command(&waltee, &arguments));
        assert!(refusal.contains(reason), "{refusal}");
    }
    run(&mut slot_command(&waltee, &["drop", "archive"]));

    waltee.kill();
    assert_eq!(list(&waltee), [audit]);
    run(&mut slot_command(&waltee, &["drop", "audit"]));
    waltee.start_again();
    assert_eq!(list(&waltee), [""; 0]);
}

#[test]
fn sockets_that_an_earlier_waltee_left_behind_do_no_harm() {
    let (_primary, mut waltee) = court(Cluster::start());
    waltee.logical().create_slot("audit", "pgoutput");
    waltee.kill();
    for name in ["control.sock", "targets.sock"] {
        std::os::unix::net::UnixListener::bind(waltee.source_dir().join(name)).unwrap();
    }
    assert!(run(&mut slot_command(&waltee, &["list"])).contains("audit"));
    for command in [&["status"][..], &["target", "show"]] {
        let refusal = run_failing(&mut waltee.tool(command));
        assert!(refusal.contains("waltee is not running"), "{refusal}");
    }

    waltee.start_again();
    run(&mut slot_command(
        &waltee,
        &["create", "copy", "--physical"],
    ));
    assert!(run(&mut waltee.tool(&["status"])).contains("copy"));
    assert!(run(&mut waltee.tool(&["target", "show"])).contains("TARGET"));
}

#[test]
fn a_failover_that_loses_transactions_stops_only_the_slots_that_were_sent_them() {
    let (mut primary, mut waltee) = court(Cluster::start());
    primary.sql("CREATE TABLE quiet (id int); CREATE PUBLICATION quiet FOR TABLE quiet");
    let (everything, quiet) = (Format::test_decoding(), Format::pgoutput("quiet"));
    everything.create_slot(&waltee, "witness");
    everything.create_slot(&waltee, "absent");
    quiet.create_slot(&waltee, "bystander");
    let mut standby = primary.standby(&waltee);
    primary.sql("INSERT INTO filing VALUES (1)");
    standby.catch_up_with(&primary);
    standby.stop();

    primary.sql("INSERT INTO filing SELECT generate_series(1000, 2000)");
    let old_end = primary.flush();
    for (format, slot) in [(&everything, "witness"), (&quiet, "bystander")] {
        let mut units = format.read(&waltee, slot, Lsn(0));
        units.until(old_end);
        units.finish(old_end);
    }
    primary.stop();
    waltee.stop();
    standby.start_again();
    standby.promote();
    standby.sql("INSERT INTO filing VALUES (2); INSERT INTO quiet VALUES (1)");
    assert!(standby.flush() < old_end);
    waltee.set("primary", standby.conninfo());
    waltee.start_again();
    waltee.wait_for_log("timeline 2 forked");

    assert_eq!(pending(&standby, &waltee, "absent"), [1, 2]);
    assert_eq!(
        quiet
            .read(&waltee, "bystander", old_end)
            .until(standby.flush())
            .len(),
        1
    );
    waltee.restart();
    let refusal = waltee
        .logical()
        .error(&everything.command("witness", old_end));
    assert!(
        refusal.message.contains("waltee slot resume witness"),
        "{refusal}"
    );

    run(&mut slot_command(&waltee, &["resume", "witness"]));
    let units = everything
        .read(&waltee, "witness", old_end)
        .until(standby.flush());
    assert_eq!(filings(&text(&units)), [2]);
}

#[test]
fn open_streams_go_through_a_failover_unless_they_were_sent_an_orphan() {
    let (mut primary, mut waltee) = court(Cluster::start());
    primary.sql("CREATE TABLE quiet (id int); CREATE PUBLICATION quiet FOR TABLE quiet");
    let mut standby = primary.standby(&waltee);
    let ports = format!("{},{}", primary.port(), standby.port());
    waltee.set(
        "primary",
        format!("host=127.0.0.1,127.0.0.1 port={ports} user=postgres"),
    );
    waltee.restart();
    let (everything, quiet) = (Format::test_decoding(), Format::pgoutput("quiet"));
    everything.create_slot(&waltee, "witness");
    quiet.create_slot(&waltee, "bystander");
    standby.catch_up_with(&primary);
    standby.stop();

    primary.sql("INSERT INTO filing SELECT generate_series(1000, 2000)");
    let old_end = primary.flush();
    let mut witness = everything.read(&waltee, "witness", Lsn(0));
    let mut bystander = quiet.read(&waltee, "bystander", Lsn(0));
    witness.until(old_end);
    bystander.until(old_end);
    bystander.stream.confirm(old_end);
    primary.crash();
    standby.write_file("postgresql.auto.conf", "");
    standby.start_again();
    standby.promote();
    standby.sql("INSERT INTO quiet VALUES (1)");

    let refusal = witness.stream.error();
    assert!(
        refusal.message.contains("waltee slot resume witness"),
        "{refusal}"
    );
    let commit = loop {
        if let (lsn, data) = bystander.stream.data()
            && data.starts_with(b"C")
        {
            break lsn;
        }
    };
    assert!(commit < old_end);

    // It goes on reporting its old position, which must not pass for having the new commit.
    standby.sql("INSERT INTO filing SELECT generate_series(1, 5000)");
    bystander.until(standby.flush());
    bystander.finish(old_end);
    assert_eq!(
        quiet
            .read(&waltee, "bystander", old_end)
            .until(standby.flush())
            .len(),
        1
    );
}

#[test]
fn an_operator_creates_slots_and_moves_them_both_ways() {
    let primary = Cluster::start();
    let mut waltee = Waltee::builder(&primary).set("keep_history", "1h").start();
    let slot = |line: &str| slot_command(&waltee, &line.split(' ').collect::<Vec<_>>());
    let format = Format::test_decoding();
    format.create_slot(&primary, "native");
    let create = "create audit --database postgres --plugin test_decoding";
    assert!(run(&mut slot(create)).starts_with("created slot audit at 0/"));
    primary.script(
        "CREATE TABLE t AS SELECT 1 AS n; INSERT INTO t VALUES (2); INSERT INTO t VALUES (3);",
    );
    let end = primary.flush();
    let commits =
        |units: &mut Units| -> Vec<_> { units.until(end).iter().map(|it| it.end).collect() };
    let native = commits(&mut format.read(&primary, "native", Lsn(0)));
    let read = |name: &str| {
        let mut units = format.read(&waltee, name, Lsn(0));
        let commits = commits(&mut units);
        units.finish(end);
        commits
    };
    assert_eq!((read("audit"), read("audit")), (native.clone(), vec![]));
    let moved = run(&mut slot(&format!("move audit {}", native[0])));
    assert_eq!(moved, format!("moved slot audit to {}\n", native[0]));
    assert_eq!(read("audit"), native[1..]);
    run(&mut slot("move audit oldest"));
    run(&mut slot("move audit now"));
    assert_eq!(read("audit"), []);
    run(&mut slot(
        &format!("{create} --at oldest").replace("audit", "late"),
    ));
    assert_eq!(read("late"), native);
    run(&mut slot("create spare --physical"));
    let spare = waltee.physical().sql("READ_REPLICATION_SLOT spare");
    assert!(Lsn::parse(spare.get("restart_lsn").unwrap()) >= end);

    let _busy = format.read(&waltee, "late", Lsn(0));
    for (line, complaint) in [
        (create, "already exists"),
        ("create other --database nowhere", "does not exist"),
        (
            "create other --database postgres --at 0/1",
            "oldest position kept",
        ),
        ("move audit 0/1", "oldest position kept"),
        ("move audit FF/0", "ahead of the WAL"),
        ("move audit yesterday", "oldest, now, or an LSN"),
        ("move late oldest", "is active"),
    ] {
        let refusal = run_failing(&mut slot(line));
        assert!(refusal.contains(complaint), "{line}: {refusal}");
    }
    assert!(!run(&mut slot("list")).contains("other"));

    run(&mut slot(&format!("move audit {}", native[1])));
    let mut while_stopped = slot("move audit now");
    waltee.kill();
    assert!(run_failing(&mut while_stopped).contains("must be running"));
    waltee.start_again();
    assert_eq!(
        commits(&mut format.read(&waltee, "audit", Lsn(0))),
        native[2..]
    );
}
