//! A random workload: DML, DDL, savepoints and prepared transactions over several connections.
//!
//! One thread takes turns among the connections and avoids tables that others have locked, so the
//! seed decides the order of everything.

use fastrand::Rng;

use super::{Client, Endpoint, Error, Login};

const CONNECTIONS: usize = 4;
const TABLES: usize = 6;
const KEYS: u32 = 60;

/// Column types, each with a default. A constant one is added without a rewrite.
const COLUMNS: [&str; 10] = [
    "int DEFAULT 7",
    "text",
    "bool DEFAULT true",
    "int8 DEFAULT txid_current()",
    "numeric DEFAULT random() * 1000",
    "timestamptz DEFAULT now()",
    "int2[] DEFAULT '{1,NULL,3}'",
    r#"jsonb DEFAULT '{"sealed": false}'"#,
    "text DEFAULT repeat('compressible ', 500)",
    "text DEFAULT noise(100)",
];

const CATALOGS: [&str; 4] = ["pg_class", "pg_attribute", "pg_type", "pg_index"];

/// Runs the workload a step at a time, across restarts of the primary too.
pub struct Interleaving {
    rng: Rng,
    login: Login,
    sessions: [Option<Session>; CONNECTIONS],
    /// Makes names unique.
    step: usize,
    /// Native two-phase decoding shows only part of a transaction that it finds rolled back.
    pub rolls_back_prepared: bool,
}

struct Session {
    client: Client,
    /// How many savepoints the open transaction has, if there is one.
    savepoints: Option<usize>,
}

impl Interleaving {
    /// Prepares the database, with the publication `everything`.
    pub fn new(primary: &impl Endpoint, rng: Rng) -> Self {
        primary.connect().sql(
            "CREATE PUBLICATION everything FOR ALL TABLES;
             CREATE FUNCTION noise(hashes int) RETURNS text LANGUAGE sql
             RETURN (SELECT string_agg(md5(random()::text), '') FROM generate_series(1, hashes))",
        );
        Self {
            rng,
            login: primary.login().parameter("lock_timeout", "10ms"),
            sessions: Default::default(),
            step: 0,
            rolls_back_prepared: true,
        }
    }

    /// Takes `steps` steps, and commits what is then open.
    pub fn run(&mut self, steps: usize) {
        (0..steps).for_each(|_| self.step());
        self.finish();
    }

    /// Runs a statement on one of the connections.
    pub fn step(&mut self) {
        self.step += 1;
        let index = self.rng.usize(..CONNECTIONS);
        let connect = || {
            let (client, savepoints) = (self.login.try_connect().ok()?, None);
            Some(Session { client, savepoints })
        };
        let Some(mut session) = self.sessions[index].take().or_else(connect) else {
            return;
        };
        let outcome = (self.choose(&mut session))
            .and_then(|sql| session.client.try_sql(&sql).map(drop))
            .or_else(|error| session.recover(&error));
        self.sessions[index] = outcome.is_ok().then_some(session);
    }

    /// Commits all open and prepared transactions.
    pub fn finish(&mut self) {
        for mut session in self.sessions.iter_mut().filter_map(Option::take) {
            // The connection may date from before a crash.
            let _ = session.client.try_sql("COMMIT");
        }
        let mut client = self.login.connect();
        for gid in client.value("SELECT gid FROM pg_prepared_xacts").lines() {
            client.sql(&format!("COMMIT PREPARED '{gid}'"));
        }
    }

    fn choose(&mut self, session: &mut Session) -> Result<String, Error> {
        let (sql, savepoints) = match (session.savepoints, self.rng.u8(..100)) {
            (None, 0..40) => ("BEGIN".into(), Some(0)),
            (None, 40..60) => (self.end_prepared(&mut session.client)?, None),
            (None, 60) => ("CHECKPOINT".into(), None),
            (None, 61..65) => (self.vacuum(), None),
            (Some(_), 0..12) => ("COMMIT".into(), None),
            (Some(_), 12..14) => ("ROLLBACK".into(), None),
            (Some(_), 14..17) => (format!("PREPARE TRANSACTION 'g{}'", self.step), None),
            (Some(count), 17..29) => ("SAVEPOINT s".into(), Some(count + 1)),
            (Some(count @ 1..), 29..34) => ("RELEASE s".into(), Some(count - 1)),
            (Some(count @ 1..), 34..40) => ("ROLLBACK TO s".into(), Some(count)),
            (unchanged, _) => (self.on_table(&mut session.client)?, unchanged),
        };
        session.savepoints = savepoints;
        Ok(sql)
    }

    fn end_prepared(&mut self, client: &mut Client) -> Result<String, Error> {
        let gids = client.try_sql("SELECT gid FROM pg_prepared_xacts ORDER BY gid")?;
        let roll_back = self.rolls_back_prepared && self.rng.u8(..4) == 0;
        let verb = if roll_back { "ROLLBACK" } else { "COMMIT" };
        let gids = gids.text();
        let gid = self.rng.choice(gids.lines().collect::<Vec<_>>());
        Ok(gid.map_or(String::new(), |gid| format!("{verb} PREPARED '{gid}'")))
    }

    fn vacuum(&mut self) -> String {
        let kind = self.pick(&["", "FREEZE", "ANALYZE", "FULL"]);
        match self.rng.bool() {
            true => format!("VACUUM {kind} {}", self.pick(&CATALOGS)),
            false => format!("VACUUM {kind} t{}", self.rng.usize(..TABLES)),
        }
    }

    fn on_table(&mut self, client: &mut Client) -> Result<String, Error> {
        let table = format!("t{}", self.rng.usize(..TABLES));
        let state = client.try_sql(&format!(
            "SELECT (SELECT string_agg(attname, ' ' ORDER BY attnum) FROM pg_attribute
                     WHERE attrelid = to_regclass('{table}') AND attnum > 1 AND NOT attisdropped)
                        AS columns,
                    string_agg(mode, ' ') AS locks
             FROM pg_locks
             WHERE relation = to_regclass('{table}') AND pid IS DISTINCT FROM pg_backend_pid()"
        ))?;
        let Some(columns) = state.get("columns") else {
            return Ok(format!(
                "CREATE TABLE {table} AS SELECT n AS id, 'x' AS c FROM generate_series(1, 3) n;
                 ALTER TABLE {table} ADD PRIMARY KEY (id)"
            ));
        };
        let columns: Vec<_> = columns.split(' ').collect();
        Ok(match state.get("locks") {
            Some(locks) if locks.contains("AccessExclusive") => String::new(),
            None if self.rng.u8(..3) == 0 => self.ddl(&table, &columns),
            _ => self.dml(&table, &columns),
        })
    }

    fn dml(&mut self, table: &str, columns: &[&str]) -> String {
        let (key, other_key) = (self.rng.u32(..KEYS), self.rng.u32(..KEYS));
        let column = self.pick(columns);
        let rows = format!("id BETWEEN {key} AND {key} + 3");
        match self.rng.u8(..10) {
            0..3 => format!(
                "INSERT INTO {table} (id) SELECT generate_series({key}, {key} + 5)
                 ON CONFLICT DO NOTHING"
            ),
            3..5 => format!(
                "INSERT INTO {table} (id) VALUES ({key})
                 ON CONFLICT (id) DO UPDATE SET {column} = DEFAULT"
            ),
            5 | 6 => format!("UPDATE {table} SET {column} = DEFAULT WHERE {rows}"),
            7 => format!("UPDATE {table} SET {column} = NULL WHERE {rows}"),
            8 => format!("UPDATE {table} SET id = {other_key} WHERE id = {key}"),
            _ => format!("DELETE FROM {table} WHERE {rows}"),
        }
    }

    fn ddl(&mut self, table: &str, columns: &[&str]) -> String {
        let (column, new) = (self.pick(columns), format!("c{}", self.step));
        let alteration = match self.rng.u8(..20) {
            0..8 if columns.len() < 8 => format!("ADD {new} {}", self.pick(&COLUMNS)),
            0..10 if columns.len() > 1 => format!("DROP {column}"),
            0..13 => format!("RENAME {column} TO {new}"),
            13 | 14 => format!("ALTER {column} TYPE text"),
            15 | 16 => format!("REPLICA IDENTITY {}", self.pick(&["FULL", "DEFAULT"])),
            17 => format!("RENAME TO t{}", self.rng.usize(..TABLES)),
            18 => return format!("TRUNCATE {table}"),
            _ => return format!("DROP TABLE {table}"),
        };
        format!("ALTER TABLE {table} {alteration}")
    }

    fn pick<'a>(&mut self, choices: &[&'a str]) -> &'a str {
        choices[self.rng.usize(..choices.len())]
    }
}

impl Session {
    /// Backs out of a statement that met another connection's work.
    fn recover(&mut self, error: &Error) -> Result<(), Error> {
        // A lost connection, a duplicate key, a lock or deadlock, too many prepared transactions,
        // a shutdown, and a table that is missing or present.
        let expected = [
            "08", "23505", "55P03", "40P01", "53200", "57", "42P01", "42P07",
        ];
        assert!(
            expected.iter().any(|code| error.code.starts_with(code)),
            "the workload failed with {error}"
        );
        self.savepoints = self.savepoints.filter(|&count| count > 0);
        let undo = match self.savepoints {
            Some(_) => "ROLLBACK TO s",
            None => "ROLLBACK",
        };
        self.client.try_sql(undo).map(drop)
    }
}
