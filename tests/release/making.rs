//! Makes the stored state of a site that is about to be upgraded.
//!
//! | In the directory | Content |
//! |---|---|
//! | `data/` | waltee's data directory, with transactions open, prepared and spilled |
//! | `feed/` | A file target's directory |
//! | `mirror.sql`, `audit.sql`, `restored.sql` | Dumps of two targets and of a top-off |
//! | `bus.json` | The subjects and bodies in a NATS target's stream |
//! | `primary/` | The primary from a little later, when the open transactions had ended |
//! | `end` | The position of the primary by then |

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use super::workload::{self, CENTRAL_DATABASES, STREAM, TARGETS, changes};
use crate::support::*;

pub fn make(state: &Path) {
    let (mut primary, mut waltee) = fail_over();
    let standby = primary.standby(&waltee);
    standby.set("hot_standby_feedback", "on");
    waltee.set("standby", standby.conninfo());
    create_slots(&primary, &waltee);
    run_targets(&primary, &mut waltee, state);

    // The targets are away, so they will have to read all of this from the stored log.
    primary.sql(&changes(4));
    primary.sql("UPDATE notes SET body = 'amended'");
    in_annex(&primary).sql(&format!("{}; TRUNCATE notes", changes(1)));
    let mut open = leave_open(&primary, &waltee);
    waltee.restart();
    // The kill leaves WAL and changes beyond the last checkpoint.
    primary.sql(&changes(11));
    waltee.wait_until_decoded(&primary);
    waltee.kill();
    for part in ["spill", "pages", "orphans", "targets", "checkpoints"] {
        let files = files_under(&waltee.source_dir().join(part));
        assert!(!files.is_empty(), "{part} is empty");
    }
    copy_tree(&waltee.data_dir(), &state.join("data"), &|_| {});

    let endings = [
        format!("ROLLBACK TO undone; {}; COMMIT", changes(12)),
        format!("{}; COMMIT", changes(13)),
        "ROLLBACK".into(),
        format!("{}; COMMIT", changes(3)),
    ];
    for (session, ending) in open.iter_mut().zip(endings) {
        session.sql(&ending);
    }
    primary.script("COMMIT PREPARED 'kept'; ROLLBACK PREPARED 'undone';");
    primary.sql(&changes(14));
    fs::write(state.join("end"), primary.flush().to_string()).unwrap();
    primary.stop();
    save_primary(&primary, &state.join("primary"));
}

fn in_annex(primary: &Cluster) -> Client {
    primary.login().database("annex").connect()
}

/// Returns a promoted standby, and a waltee that decoded a transaction which that one lacks.
/// The slots `orphaned` and `resumed` were sent it, and `behind` was not.
fn fail_over() -> (Cluster, Waltee) {
    let mut first = (Cluster::with_small_segments().major(NEWEST))
        .setting("wal_keep_size", "1GB")
        .setting("autovacuum", "off")
        .start();
    first.sql("CREATE DATABASE annex STRATEGY file_copy");
    // Each database's catalog is in every checkpoint.
    for template in ["template0", "template1"] {
        first.sql(&format!("ALTER DATABASE {template} IS_TEMPLATE false"));
        first.sql(&format!("DROP DATABASE {template}"));
    }
    first.sql(workload::SCHEMA);
    in_annex(&first).sql(workload::SCHEMA);
    first.sql("CHECKPOINT");
    let mut waltee = workload::waltee(&first);
    waltee.start_again();
    let (promoted, format) = (first.standby(&waltee), Format::test_decoding());
    for slot in ["behind", "orphaned", "resumed"] {
        format.create_slot(&waltee, slot);
    }
    first.sql(&changes(1));
    promoted.catch_up_with(&first);
    promoted.set("primary_conninfo", "");
    promoted.wait_for_value("SELECT count(*) FROM pg_stat_wal_receiver", "0");
    first.sql(&changes(20));
    for slot in ["orphaned", "resumed"] {
        consume(&waltee, slot, &format, first.flush());
    }

    waltee.stop();
    first.crash();
    promoted.promote();
    waltee.set("primary", promoted.conninfo());
    waltee.start_again();
    wait_for_fault(&waltee, "slot_orphaned", "waltee slot resume");
    waltee.wait_until_decoded(&promoted);
    run(&mut waltee.tool(&["slot", "resume", "resumed"]));
    (promoted, waltee)
}

fn consume(server: &impl Endpoint, slot: &str, format: &Format, end: Lsn) {
    let mut units = format.read(server, slot, Lsn(0));
    units.until(end);
    units.finish(end);
}

/// Makes the slots, and has each confirm one transaction.
fn create_slots(primary: &Cluster, waltee: &Waltee) {
    run(&mut waltee.tool(&["slot", "create", "archive", "--physical"]));
    for slot in workload::slots() {
        slot.format.create_slot(waltee, slot.name);
        if slot.has_twin {
            slot.format.create_slot(primary, slot.name);
        }
    }
    primary.sql(&changes(2));
    let end = primary.flush();
    for slot in workload::slots() {
        consume(waltee, slot.name, &slot.format, end);
        if slot.has_twin {
            consume(primary, slot.name, &slot.format, end);
        }
    }
}

/// Runs the targets and a top-off for a while, saves what they wrote, and restarts without them.
fn run_targets(primary: &Cluster, waltee: &mut Waltee, state: &Path) {
    let (central, nats) = (Cluster::builder().major(NEWEST).start(), Nats::start(""));
    for database in CENTRAL_DATABASES {
        central.sql(&format!("CREATE DATABASE {database}"));
    }
    workload::add_targets(waltee, &central, &nats);
    waltee.restart();
    let mut mirror = central.login().database("mirror").connect();
    wait_until("the mirror's copies", || {
        let copied = mirror.try_sql("SELECT FROM waltee.tables WHERE state = 'consistent'");
        copied.is_ok_and(|it| it.rows.len() == 4)
    });
    workload::wait_for_targets(waltee, primary.flush());

    let start = primary.flush().to_string();
    let backup = run(primary.program("pg_dump").arg("--no-publications"));
    central.script(&format!("\\connect restored\n{backup}"));
    let mistake = "INSERT INTO notes VALUES (0, 'mistake') RETURNING pg_current_xact_id()";
    let mistake = primary.value(mistake);
    primary.sql("INSERT INTO notes VALUES (1, repeat('long enough to finish a file ', 3000))");
    // A transaction that NATS takes after the others is noted with all of them.
    workload::wait_for_targets(waltee, primary.flush());
    let notes = files_under(&waltee.source_dir().join("targets"));
    let read_notes = || Vec::from_iter(notes.iter().map(|it| fs::read(it).ok()));
    let before = read_notes();
    primary.sql(&changes(3));
    workload::wait_for_targets(waltee, primary.flush());
    wait_until("the NATS target's note", || read_notes() != before);
    waltee.stop();
    let options = ["--from", &start, "--skip-xid", &mistake];
    workload::top_off(waltee, &central, &options);

    // With their slots behind them, only what the targets stored keeps them from repeating.
    waltee.remove_targets();
    waltee.start_again();
    waltee.wait_until_decoded(primary);
    for target in TARGETS {
        run(&mut waltee.tool(&["slot", "move", &format!("target_{target}"), &start]));
    }

    for database in CENTRAL_DATABASES {
        let dump = run(central.program("pg_dump").arg(database));
        fs::write(state.join(format!("{database}.sql")), dump).unwrap();
    }
    copy_tree(&workload::feed_dir(waltee), &state.join("feed"), &|_| {});
    let published = nats.messages(STREAM).into_iter().map(|message| {
        let body: Value = serde_json::from_slice(&message.body).unwrap();
        json!({"subject": message.subject, "body": body})
    });
    let published = Value::from_iter(published).to_string();
    fs::write(state.join("bus.json"), published).unwrap();
}

/// Prepares three transactions, and returns the sessions of four more: one that has spilled, two
/// small ones, and one that has changed its tables' definitions.
fn leave_open(primary: &Cluster, waltee: &Waltee) -> [Client; 4] {
    for (gid, number) in [("kept", 5), ("undone", 6), ("pending", 7)] {
        let changes = changes(number);
        primary.sql(&format!("BEGIN; {changes}; PREPARE TRANSACTION '{gid}'"));
    }
    let begin = |mut session: Client, sql: String| {
        session.sql(&format!("BEGIN; {sql}"));
        session
    };
    let large = format!(
        "{}; SAVEPOINT kept;
         INSERT INTO seals SELECT n, 'L' || n, repeat('x', 1800) FROM generate_series(101, 200) n;
         UPDATE seals SET code = code || 'b' WHERE id BETWEEN 101 AND 200;
         DELETE FROM seals WHERE id BETWEEN 101 AND 190;
         SAVEPOINT undone; {}",
        changes(8),
        changes(19)
    );
    let altering = format!(
        "{}; ALTER TABLE cases ADD judge text DEFAULT 'none';
         CREATE UNIQUE INDEX seals_id_key ON seals (id); ALTER TABLE seals ALTER id SET NOT NULL;
         ALTER TABLE seals REPLICA IDENTITY USING INDEX seals_id_key;
         CREATE TABLE appeals (id int PRIMARY KEY); INSERT INTO appeals VALUES (1); {}",
        changes(2),
        changes(4)
    );
    let sessions = [
        begin(primary.connect(), large),
        begin(primary.connect(), changes(9)),
        begin(primary.connect(), changes(10)),
        begin(in_annex(primary), altering),
    ];
    waltee.wait_until_decoded(primary);
    sessions
}

/// Copies a stopped primary, without the files that tell where it ran.
fn save_primary(primary: &Cluster, to: &Path) {
    copy_tree(&primary.data(), to, &|_| {});
    fs::write(to.join("postgresql.auto.conf"), "").unwrap();
    for name in ["postmaster.opts", "backup_manifest"] {
        fs::remove_file(to.join(name)).unwrap();
    }
}
