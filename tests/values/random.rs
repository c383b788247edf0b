//! Random work on documents and large objects, against what a trigger on the source recorded.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use serde_json::Value;

use super::large_objects::CUT;
use super::{LONG, OBJECTS, assert_mirrored, changes, json};
use crate::support::*;

const SESSIONS: u32 = 3;
const VALUES: [&str; 6] = ["brief", "notes", "scan", "detail", "tags", "party"];

/// Each version of a row has a stamp, under which `truth` has its values as text.
const SCHEMA: &str = "
    CREATE TYPE party AS (role text, statement text);
    CREATE TABLE docs (id int PRIMARY KEY, stamp int, fee int,
        brief text, notes text, scan bytea, detail jsonb, tags text[], party party);
    ALTER TABLE docs ALTER scan SET STORAGE external;
    CREATE TABLE truth (stamp int PRIMARY KEY, doc json);
    CREATE TABLE scans (session int, scan oid PRIMARY KEY);
    CREATE SEQUENCE stamps;
    CREATE FUNCTION stamp() RETURNS trigger LANGUAGE plpgsql
        AS $$ BEGIN NEW.stamp := nextval('stamps'); RETURN NEW; END $$;
    CREATE FUNCTION record() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        INSERT INTO truth VALUES (NEW.stamp, json_build_object('brief', NEW.brief, 'notes', NEW.notes,
            'scan', NEW.scan::text, 'detail', NEW.detail::text, 'tags', NEW.tags::text, 'party', NEW.party::text));
        RETURN NULL; END $$;
    CREATE TRIGGER stamp BEFORE INSERT OR UPDATE ON docs FOR EACH ROW EXECUTE FUNCTION stamp();
    CREATE TRIGGER record AFTER INSERT OR UPDATE ON docs FOR EACH ROW EXECUTE FUNCTION record();";

/// Sessions that each work on rows and objects of their own, so that none waits for another.
struct Workload {
    rng: Rng,
    /// Each with the number of its transaction and savepoints that are open.
    sessions: Vec<(Client, usize)>,
}

impl Workload {
    fn connect(&mut self, primary: &Cluster) {
        self.sessions = (0..SESSIONS).map(|_| (primary.connect(), 0)).collect();
    }

    fn run(&mut self, steps: usize) {
        for _ in 0..steps {
            let session = self.rng.u32(..SESSIONS);
            let depth = self.sessions[session as usize].1;
            let (sql, depth) = match (self.rng.u32(..100), depth) {
                (0..2, _) => {
                    self.maintain();
                    continue;
                }
                (2..4, 0) => ("VACUUM docs, pg_largeobject".into(), 0),
                (4, _) => ("CHECKPOINT".into(), depth),
                (5..30, 0) => ("BEGIN".into(), 1),
                (5..13, _) => ("SAVEPOINT s".into(), depth + 1),
                (13..18, 2..) => ("ROLLBACK TO s; RELEASE s".into(), depth - 1),
                (18..21, 2..) => ("RELEASE s".into(), depth - 1),
                (21..28, _) => ("COMMIT".into(), 0),
                (28..30, _) => ("ROLLBACK".into(), 0),
                (30..55, _) => (self.on_object(session), depth),
                _ => (self.on_row(session), depth),
            };
            let (client, open) = &mut self.sessions[session as usize];
            client.sql(&sql);
            *open = depth;
        }
    }

    fn commit_all(&mut self) {
        for (client, depth) in self.sessions.iter_mut().filter(|it| it.1 > 0) {
            client.sql("COMMIT");
            *depth = 0;
        }
    }

    fn maintain(&mut self) {
        self.commit_all();
        let sql = self.rng.choice([
            "VACUUM FULL docs",
            "CLUSTER docs USING docs_pkey",
            "ALTER TABLE docs ALTER fee TYPE int USING fee + 0",
            "VACUUM FULL pg_largeobject, pg_largeobject_metadata",
            "VACUUM FREEZE docs",
            "TRUNCATE docs; INSERT INTO docs (id, brief) SELECT n, long(99) FROM generate_series(0, 11) n",
        ]);
        self.sessions[0].0.sql(sql.unwrap());
    }

    fn value(&mut self, column: &str) -> String {
        let text = format!("long({})", self.rng.choice([1, 20, 70, 100, 250]).unwrap());
        match column {
            _ if self.rng.u8(..10) == 0 => "NULL".into(),
            // Some of these end with a full chunk.
            "scan" => format!("substr(long(99), 1, {})::bytea", 998 * self.rng.u32(1..9)),
            "detail" => format!("jsonb_build_object('text', {text}, 'page', 7)"),
            "tags" => format!("ARRAY[{text}, NULL, 'a b']"),
            "party" => format!("ROW('plaintiff', {text})::party"),
            _ => text,
        }
    }

    fn on_row(&mut self, session: u32) -> String {
        let id = session + SESSIONS * self.rng.u32(..5);
        let column = self.rng.choice(VALUES).unwrap();
        match self.rng.u8(..20) {
            0..5 => format!(
                "INSERT INTO docs VALUES ({id}, 0, 0, {}) ON CONFLICT (id) DO UPDATE SET {column} = excluded.{column}",
                VALUES.map(|it| self.value(it)).join(", ")
            ),
            5..9 => format!(
                "UPDATE docs SET {column} = {} WHERE id = {id}",
                self.value(column)
            ),
            9 => format!("DELETE FROM docs WHERE id = {id}"),
            10 => format!("UPDATE docs SET fee = 0 WHERE id % {SESSIONS} = {session}"),
            _ => format!("UPDATE docs SET fee = fee + 1 WHERE id = {id}"),
        }
    }

    fn on_object(&mut self, session: u32) -> String {
        let rng = &mut self.rng;
        let one = format!(
            "(SELECT scan FROM scans WHERE session = {session} ORDER BY md5(scan || '{}') LIMIT 1)",
            rng.u32(..)
        );
        let mut offset = || 2048 * rng.u32(..6) + rng.choice([0, 0, 1, 700, 2047]).unwrap();
        let (at, later) = (offset(), offset());
        let data = match rng.u8(..4) {
            0 => format!("decode(repeat('00', {}), 'hex')", rng.u32(1..3000)),
            1 => "'x'".into(),
            _ => format!("long({})::bytea", rng.choice([5, 30, 64, 800]).unwrap()),
        };
        let calls = match rng.u8(..10) {
            0..2 => {
                return format!("INSERT INTO scans VALUES ({session}, lo_from_bytea(0, {data}))");
            }
            2 => return format!("DELETE FROM scans WHERE scan = {one} RETURNING lo_unlink(scan)"),
            3..5 => format!("cut(scan, {at})"),
            5 => format!("cut(scan, {at}), cut(scan, {later})"),
            6 => format!("cut(scan, {at}), lo_put(scan, {later}, {data})"),
            7 => format!("lo_put(scan, {at}, {data}), cut(scan, {later})"),
            _ => format!("lo_put(scan, {at}, {data})"),
        };
        format!("SELECT {calls} FROM {one} one")
    }
}

/// Checks every row of `docs` in the stream, and that the stream has every version after `first`.
fn assert_true(lines: &[Value], primary: &Cluster, first: u64) {
    let truth = primary.value("SELECT json_object_agg(stamp, doc) FROM truth");
    let truth: BTreeMap<u64, Value> = serde_json::from_str(&truth).unwrap();
    let mut seen = BTreeSet::new();
    for line in lines.iter().filter(|it| it["table"] == "docs") {
        for (side, row) in ["old", "new"].map(|it| (it, &line[it])) {
            let Some(stamp) = row["stamp"].as_u64() else {
                continue;
            };
            for column in VALUES {
                let is_true = row.get(column) == Some(&truth[&stamp][column]);
                assert!(
                    is_true,
                    "{side} {column} at {}, with {} unchanged",
                    line["position"], line["unchanged"]
                );
            }
            assert!(side == "old" || seen.insert(stamp), "{stamp} came twice");
        }
    }
    assert!(seen.iter().eq(truth.range(first + 1..).map(|it| it.0)));
}

fn run_on(major: u32, wal_level: &str, old_rows: &str) {
    let builder = Cluster::builder()
        .major(major)
        .setting("wal_level", wal_level);
    let mut primary = builder.setting("hot_standby_feedback", "on").start();
    primary.script(&format!("{LONG} {CUT} {SCHEMA}"));
    if major >= 17 {
        primary.sql("ALTER TABLE docs ALTER notes SET COMPRESSION lz4");
    }
    let (rng, sessions) = (rng(), Vec::new());
    let mut workload = Workload { rng, sessions };
    workload.connect(&primary);
    workload.run(60);
    workload.commit_all();

    let central = Cluster::start();
    let mut waltee = Waltee::start(&primary);
    let mut standby = primary.standby(&waltee);
    standby.set("wal_retrieve_retry_interval", "100ms");
    waltee.stop();
    waltee.set("standby", standby.conninfo());
    waltee.set("toast", "fill");
    waltee.set("old_rows", old_rows);
    waltee.set("large_objects", true);
    let keys = "tables = ['public.docs']\nlarge_objects = true";
    waltee.add_target(
        "cir",
        &format!(
            "kind = 'postgres'\nconninfo = '{}'\n{keys}",
            central.conninfo()
        ),
    );
    waltee.start_again();
    json().create_slot(&waltee, "reader");
    let (mut restored, restored_at) = (primary.backup(&primary, &[]), primary.flush());
    restored.start_again();
    let first = primary
        .value("SELECT coalesce(max(stamp), 0) FROM truth")
        .parse()
        .unwrap();

    let rounds = scaled(4);
    for round in 0..rounds {
        workload.run(50);
        match workload.rng.bool() {
            true => waltee.kill(),
            false => waltee.stop(),
        }
        workload.run(30);
        waltee.start_again();
        if round == rounds / 2 {
            standby.catch_up_with(&primary);
            primary.crash();
            standby.promote();
            primary = standby;
            waltee.set("primary", primary.conninfo());
            waltee.restart();
            standby = primary.standby(&waltee);
            waltee.set("standby", standby.conninfo());
            waltee.restart();
            workload.connect(&primary);
        }
    }
    workload.commit_all();

    assert_true(&changes(&waltee, &primary), &primary, first);
    let verify = || waltee.tool(&["target", "verify", "cir"]).output().unwrap();
    // The mirror may still be copying what a rewrite has made stale.
    let verified = wait_for("a verdict", || {
        Some(verify()).filter(|it| it.status.code() != Some(2))
    });
    assert!(verified.status.success(), "{verified:?}");
    assert_mirrored(&primary, &central, "default");

    // No rewrite computes other values, so each schema change counts as made.
    let topoff = || {
        waltee.tool(&[
            "topoff",
            "--into",
            &restored.conninfo(),
            "--from",
            &restored_at.to_string(),
        ])
    };
    let dry_run = run(topoff().arg("--dry-run"));
    let places = dry_run
        .split("--ddl-done ")
        .skip(1)
        .flat_map(|it| it.split(':').next());
    run(topoff().args(places.map(|it| format!("--ddl-done={it}"))));
    for query in [OBJECTS, "SELECT md5(docs::text) FROM docs ORDER BY id"] {
        assert_eq!(restored.sql(query).text(), primary.sql(query).text());
    }
    assert!(!primary.sql(OBJECTS).rows.is_empty());
}

#[test]
fn rows_are_whole_and_objects_equal_at_logical() {
    let old_rows = ["identity", "full"].into_iter().cycle();
    (majors().into_iter().zip(old_rows)).for_each(|(major, it)| run_on(major, "logical", it));
}

#[test]
fn rows_are_whole_and_objects_equal_at_replica() {
    let old_rows = ["full", "identity"].into_iter().cycle();
    (majors().into_iter().zip(old_rows)).for_each(|(major, it)| run_on(major, "replica", it));
}
