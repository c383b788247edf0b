//! Random schedules of several sessions, decoded at `replica` and with `old_rows`.
//!
//! Each schedule runs on three servers: natively decoded with keys, natively decoded under
//! `REPLICA IDENTITY FULL`, and at `replica`. One thread takes the steps, and waits after each until
//! every statement has ended or is blocked, so all three see the same order and the same errors.

use std::time::Duration;

use bytes::Buf;
use fastrand::Rng;

use crate::support::*;

const SESSIONS: usize = 3;
const STEPS: usize = 16;
/// So many schedules follow each other on one schema, and are compared together.
const ROUND: usize = 20;

const SETUP: &str = "
    CREATE FUNCTION noise(seed int) RETURNS text LANGUAGE sql
    RETURN (SELECT string_agg(md5((seed * n)::text), '' ORDER BY n) FROM generate_series(1, 90) n);
    CREATE FUNCTION in_schema(statement text) RETURNS void LANGUAGE plpgsql AS $$ BEGIN
        EXECUTE format(statement, (SELECT max(nspname) FROM pg_namespace WHERE nspname ~ '^court'));
    END $$;
    CREATE PUBLICATION listed; CREATE PUBLICATION roots WITH (publish_via_partition_root)";

const SCHEMA: &str = "
    DROP SCHEMA IF EXISTS court, court2 CASCADE; CREATE SCHEMA court;
    CREATE TYPE stage AS ENUM ('filed', 'heard'); CREATE TYPE address AS (street text, unit int);
    CREATE TABLE cases (id int PRIMARY KEY, body text, stage stage, home address, about regclass);
    CREATE TABLE notes (LIKE cases INCLUDING ALL);
    CREATE TABLE dockets (LIKE cases INCLUDING ALL) PARTITION BY RANGE (id);
    CREATE TABLE low PARTITION OF dockets FOR VALUES FROM (0) TO (8);
    CREATE TABLE upper PARTITION OF dockets FOR VALUES FROM (8) TO (99) PARTITION BY RANGE (id);
    CREATE TABLE high PARTITION OF upper FOR VALUES FROM (8) TO (90);
    CREATE TABLE top PARTITION OF upper FOR VALUES FROM (90) TO (99);
    CREATE TABLE rest PARTITION OF dockets FOR VALUES FROM (99) TO (999);
    ALTER PUBLICATION listed SET (publish = 'insert, update, delete, truncate');
    ALTER PUBLICATION listed ADD TABLE cases, low; ALTER PUBLICATION roots ADD TABLE dockets;
    ALTER TABLE cases REPLICA IDENTITY %I; ALTER TABLE notes REPLICA IDENTITY %I;
    ALTER TABLE dockets REPLICA IDENTITY %I; ALTER TABLE upper REPLICA IDENTITY %I;
    ALTER TABLE low REPLICA IDENTITY %I; ALTER TABLE high REPLICA IDENTITY %I";

/// In these, `%T` is a table, `%K` and `%L` are keys, `%V` is a value, and `%I` is an identity.
/// An update sets `body`, since one that leaves a long value alone is a documented difference.
const DML: &[&str] = &[
    "INSERT INTO %T (id, body, stage, home, about)
     SELECT n, %V, (enum_range(NULL::stage))[n % 3 + 1],
            jsonb_populate_record(NULL::address, '{\"street\": \"Main\", \"unit\": 4, \"zip\": 7}'), 'low'
     FROM generate_series(%K, %K + 2) n ON CONFLICT (id) DO UPDATE SET body = excluded.body",
    "INSERT INTO %T (id, body, stage) VALUES (%K, %V, enum_last(NULL::stage)) ON CONFLICT DO NOTHING",
    "UPDATE %T SET body = %V WHERE id BETWEEN %K AND %K + 2",
    "UPDATE %T SET id = %L, body = %V WHERE id = %K",
    "DELETE FROM %T WHERE id BETWEEN %K AND %K + 1",
];

/// These lock out the writers of all that they change.
const LOCKING: &[&str] = &[
    "ALTER TABLE %T ADD fee int DEFAULT %K",
    "ALTER TABLE %T DROP fee",
    "ALTER TABLE %T ALTER fee TYPE numeric",
    "ALTER TABLE %T RENAME fee TO costs",
    "ALTER TABLE %T RENAME costs TO fee",
    "ALTER TABLE dockets DETACH PARTITION low",
    // The message parts it from the last, with which it might be one event.
    "SELECT pg_logical_emit_message(true, 'p', ''); TRUNCATE %T",
    "SELECT pg_logical_emit_message(true, 'p', ''); TRUNCATE notes, cases",
    "TRUNCATE notes; SELECT pg_logical_emit_message(true, 'p', '')",
    "DROP TABLE notes; CREATE TABLE notes (LIKE cases INCLUDING ALL); ALTER TABLE notes REPLICA IDENTITY %I",
    "CLUSTER cases USING cases_pkey",
    // This holds a `REINDEX CONCURRENTLY` in the middle of its swap.
    "SELECT FROM pg_index WHERE indexrelid::regclass::text ~ '_ccnew' ORDER BY indexrelid FOR UPDATE",
];

/// These change what writers see without locking them out. Native decoding's caches make its output
/// depend on when they commit, so they commit only while no other transaction is open.
const UNLOCKING: &[&str] = &[
    "ALTER TYPE stage RENAME VALUE 'filed' TO 'lodged'",
    "ALTER TYPE stage RENAME VALUE 'lodged' TO 'filed'",
    "ALTER TYPE address DROP ATTRIBUTE unit",
    "ALTER TYPE address ADD ATTRIBUTE unit int",
    "ALTER TYPE address ADD ATTRIBUTE zip int",
    "SELECT in_schema('ALTER SCHEMA %1$I RENAME TO court2')",
    "SELECT in_schema('ALTER SCHEMA %1$I RENAME TO court')",
    "ALTER PUBLICATION listed ADD TABLE notes WHERE (id > %K)",
    "ALTER PUBLICATION listed SET TABLE cases, high",
    "ALTER PUBLICATION listed SET (publish = 'insert, delete, truncate')",
    "ALTER PUBLICATION listed SET (publish = 'insert, update, delete, truncate')",
    "ALTER TABLE dockets ATTACH PARTITION low FOR VALUES FROM (0) TO (8)",
    // Native pgoutput goes on with a root's old name until something invalidates the partition.
    "ALTER TABLE dockets RENAME TO calendars; ALTER PUBLICATION roots SET (publish_via_partition_root)",
    "ALTER TABLE calendars RENAME TO dockets; ALTER PUBLICATION roots SET (publish_via_partition_root)",
];

/// These cannot run in a transaction block.
const UTILITY: &[&str] = &[
    "REINDEX INDEX CONCURRENTLY cases_pkey",
    "REINDEX TABLE CONCURRENTLY low",
    "CREATE INDEX CONCURRENTLY extra ON cases (stage)",
    "DROP INDEX CONCURRENTLY extra",
    "VACUUM %T",
    "CHECKPOINT",
];

struct Session {
    client: Client,
    pid: String,
    /// How many savepoints its open transaction has, if there is one.
    savepoints: Option<usize>,
    has_unlocking: bool,
    is_blocked: bool,
}

/// A server, and the sessions that run the schedules on it.
struct Site {
    primary: Cluster,
    identity: &'static str,
    sessions: Vec<Session>,
    /// It is in another database, so that no `CONCURRENTLY` waits for it.
    monitor: Client,
    /// Each statement of the round, and each error.
    trace: Vec<String>,
}

impl Site {
    fn new(wal_level: &str, identity: &'static str) -> Self {
        let primary = (Cluster::builder().setting("wal_level", wal_level))
            .setting("autovacuum", "off")
            .setting("search_path", "court, court2, public")
            .setting("deadlock_timeout", "1min")
            .start();
        primary.sql(SETUP);
        let session = |_| {
            let mut client = primary.login().parameter("lock_timeout", "1ms").connect();
            let pid = client.value("SELECT pg_backend_pid()");
            Session {
                client,
                pid,
                savepoints: None,
                has_unlocking: false,
                is_blocked: false,
            }
        };
        Self {
            sessions: (0..SESSIONS).map(session).collect(),
            monitor: primary.login().database("template1").connect(),
            primary,
            identity,
            trace: Vec::new(),
        }
    }

    fn round(&mut self, mut rng: Rng) -> Lsn {
        self.trace.clear();
        self.primary.sql(&SCHEMA.replace("%I", self.identity));
        for _ in 0..ROUND {
            (0..STEPS).for_each(|_| self.step(&mut rng));
            while let Some(index) = self
                .sessions
                .iter()
                .position(|it| it.savepoints.is_some() && !it.is_blocked)
            {
                self.end(index, "COMMIT");
            }
        }
        self.primary.flush()
    }

    fn step(&mut self, rng: &mut Rng) {
        let index = rng.usize(..SESSIONS);
        let session = &mut self.sessions[index];
        let (statements, savepoints) = match (session.savepoints, rng.u8(..100)) {
            _ if session.is_blocked => return,
            (None, 0..70) => (&["BEGIN"][..], Some(0)),
            (None, 70..85) => (UTILITY, None),
            (Some(_), 0..9) => return self.end(index, "COMMIT"),
            (Some(_), 9..12) => return self.end(index, "ROLLBACK"),
            (Some(count), 12..32) => (&["SAVEPOINT s"][..], Some(count + 1)),
            (Some(count @ 1..), 32..37) => (&["RELEASE s"][..], Some(count - 1)),
            (Some(count @ 1..), 37..41) => (&["ROLLBACK TO s"][..], Some(count)),
            (open @ Some(_), 41..56) => (UNLOCKING, open),
            (open @ Some(_), 56..68) => (LOCKING, open),
            (open, _) => (DML, open),
        };
        session.savepoints = savepoints;
        session.has_unlocking |= statements == UNLOCKING;
        let value = [
            format!("noise({})", rng.u8(1..)),
            format!("'{}'", rng.u8(..)),
        ];
        let sql = (rng.choice(statements).unwrap())
            .replace(
                "%T",
                rng.choice(["cases", "cases", "notes", "dockets", "low", "high"])
                    .unwrap(),
            )
            .replace("%K", &rng.u8(..14).to_string())
            .replace("%L", &rng.u8(..14).to_string())
            .replace("%V", &value[usize::from(rng.u8(..4) > 0)]);
        let may_wait = [UTILITY, LOCKING].contains(&statements) && rng.u8(..3) > 0;
        self.run(index, &sql, may_wait);
    }

    fn end(&mut self, index: usize, verb: &str) {
        let busy = self
            .sessions
            .iter()
            .filter(|it| it.savepoints.is_some() || it.is_blocked);
        let races = busy.count() > 1 && self.sessions[index].has_unlocking;
        (
            self.sessions[index].savepoints,
            self.sessions[index].has_unlocking,
        ) = (None, false);
        self.run(index, if races { "ROLLBACK" } else { verb }, false);
    }

    /// Only one statement at a time may wait for a lock, so that none races with another.
    fn run(&mut self, index: usize, sql: &str, may_wait: bool) {
        self.trace.push(format!("{index}: {sql}"));
        let may_wait = may_wait && self.sessions.iter().all(|it| !it.is_blocked);
        let (sql, session) = (sql.replace("%I", self.identity), &mut self.sessions[index]);
        if may_wait {
            session.client.sql("SET lock_timeout = 0");
            session
                .client
                .send(b'Q', format!("{sql}\0").as_bytes())
                .unwrap();
            session.is_blocked = true;
        } else {
            let outcome = session.client.try_sql(&sql).map(drop);
            self.conclude(index, outcome);
        }
        while let Some(index) = self.sessions.iter().position(|it| it.is_blocked) {
            let session = &mut self.sessions[index];
            let pid = &session.pid;
            let state = self.monitor.value(&format!(
                "SELECT CASE WHEN pg_blocking_pids({pid}) <> '{{}}' THEN 'blocked' ELSE query || state END
                 FROM pg_stat_get_activity({pid})"
            ));
            match state.as_str() {
                "blocked" => break,
                // The statement may not have reached the server yet.
                _ if state.ends_with("active") || state.starts_with("SET lock") => {
                    std::thread::sleep(Duration::from_micros(300));
                }
                _ => {
                    let outcome = session.client.results().map(drop);
                    session.is_blocked = false;
                    self.conclude(index, outcome);
                    self.sessions[index].client.sql("RESET lock_timeout");
                }
            }
        }
    }

    fn conclude(&mut self, index: usize, outcome: Result<(), Error>) {
        let (Err(error), session) = (outcome, &mut self.sessions[index]) else {
            return;
        };
        self.trace.push(format!("{index}: error {}", error.code));
        session.savepoints = session.savepoints.filter(|&count| count > 0);
        session.has_unlocking &= session.savepoints.is_some();
        (session.client).sql(session.savepoints.map_or("ROLLBACK", |_| "ROLLBACK TO s"));
    }
}

/// Each format, with the name of its slot.
fn formats() -> impl Iterator<Item = (Format, String)> {
    let text = Format::new("test_decoding").option("include-xids", "off");
    let formats = [text, Format::pgoutput("listed"), Format::pgoutput("roots")];
    let named = |(number, format): (_, Format)| {
        (format.parameter("search_path", ""), format!("slot{number}"))
    };
    formats.into_iter().enumerate().map(named)
}

fn create_slots(server: &impl Endpoint) {
    formats().for_each(|(format, slot)| _ = format.create_slot(server, &slot));
}

/// Reads every slot up to `end`. That is done between rounds, since a walsender takes locks which a
/// schedule could meet. The servers are different clusters, so positions, times, xids and OIDs are
/// left out.
fn read(server: &impl Endpoint, end: Lsn) -> Vec<String> {
    let mut lines = Vec::new();
    for (format, slot) in formats() {
        let mut units = format.read(server, &slot, Lsn(0));
        for message in units.until(end).iter().flat_map(|unit| &unit.messages) {
            let definitions = message.definitions.iter().flat_map(|it| it.iter());
            let relations = definitions.filter(|it| it[0] == b'R');
            let relations: Vec<_> = relations.map(|it| relation(it)).collect();
            lines.push(match message.data[0] {
                _ if format.plugin == "test_decoding" => message.text(),
                tag @ (b'I' | b'U' | b'D') => {
                    let row = String::from_utf8_lossy(&message.data[5..]);
                    format!("{} {relations:?} {row}", tag as char)
                }
                tag => format!("{} {relations:?}", tag as char),
            });
        }
        units.finish(end);
    }
    lines
}

/// A Relation message without its OIDs.
fn relation(mut message: &[u8]) -> String {
    fn name(message: &mut &[u8]) -> String {
        let name = message.split_off(..=message.iter().position(|&it| it == 0).unwrap());
        String::from_utf8_lossy(name.unwrap()).into_owned()
    }
    message.advance(5);
    let mut text = name(&mut message) + &name(&mut message);
    text.push(message.get_u8().into());
    for _ in 0..message.get_u16() {
        text += &format!(" {}{}", message.get_u8(), name(&mut message));
        message.advance(8);
    }
    text
}

/// Returns each site's steps around the first place at which their traces differ.
fn disagreement(sites: &[Site; 3]) -> Option<[&[String]; 3]> {
    let traces = sites.each_ref().map(|site| &site.trace[..]);
    let differs = |&at: &usize| traces.iter().any(|it| it.get(at) != traces[0].get(at));
    let at = (0..=traces[0].len()).find(differs)?;
    Some(traces.map(|it| &it[at.saturating_sub(2)..it.len().min(at + 1)]))
}

#[test]
fn replica_and_old_rows_give_what_native_decoding_does_at_logical() {
    let mut sites = [
        ("logical", "DEFAULT"),
        ("logical", "FULL"),
        ("replica", "DEFAULT"),
    ]
    .map(|(wal_level, identity)| Site::new(wal_level, identity));
    let [keyed, whole, replica] = sites.each_ref().map(|site| &site.primary);
    [keyed, whole].into_iter().for_each(create_slots);
    // Each is the site that it reads, and the one whose native decoding it must equal.
    let ours = [(replica, 2, 0), (replica, 2, 1), (keyed, 0, 1)].map(|(primary, site, oracle)| {
        let waltee = Waltee::builder(primary).set("slot", format!("waltee{oracle}"));
        let waltee = waltee.set("old_rows", ["identity", "full"][oracle]).start();
        create_slots(&waltee);
        (waltee, site, oracle)
    });
    let (mut rng, mut changes) = (rng(), 0);
    let (rounds, mut round, mut replaced) = (scaled(8), 0, 0);
    while round < rounds {
        let schedule = rng.fork();
        let ends = std::thread::scope(|scope| {
            let run = |site| scope.spawn(|| Site::round(site, schedule.clone()));
            sites.each_mut().map(run).map(|it| it.join().unwrap())
        });
        let expected = [0, 1].map(|oracle| read(&sites[oracle].primary, ends[oracle]));
        let found = (ours.each_ref()).map(|(waltee, site, _)| read(waltee, ends[*site]));
        // On a busy machine a lock can time out on one server alone, and then the round has no oracle.
        if let Some(steps) = disagreement(&sites) {
            println!("round {round} is replaced, since the servers disagree: {steps:#?}");
            replaced += 1;
            assert!(replaced <= 1 + rounds / 20, "they disagree too often");
            continue;
        }
        let trace = sites[0].trace.join("\n");
        changes += expected[0].len();
        for ((_, site, oracle), found) in ours.iter().zip(found) {
            let expected = &expected[*oracle];
            let lines = 0..found.len().max(expected.len());
            if let Some(at) = lines
                .into_iter()
                .find(|&at| found.get(at) != expected.get(at))
            {
                let [found, expected] =
                    [&found, expected].map(|it| &it[at.saturating_sub(2)..it.len().min(at + 2)]);
                panic!(
                    "{trace}\nround {round}, site {site}, oracle {oracle}:\nnative {expected:#.400?}\nwaltee {found:#.400?}"
                );
            }
        }
        round += 1;
    }
    println!("{} schedules, {changes} messages", rounds * ROUND);
    assert!(changes > rounds * ROUND, "{changes}");
}
