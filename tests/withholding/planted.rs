//! Marked secrets are planted among random DDL and DML, and looked for in every output.

use super::*;

/// The marks of values that the source excludes, of those that the targets leave out, and of the
/// names that excluded tables and columns are given.
const EXCLUDED: &str = "topsecret";
const FILTERED: &str = "classified";
const HIDDEN: &str = "hidden";

const EXCLUDE: &str = "exclude = ['app.vault', 'app.ledger', 'app.party.ssn']";
const COLUMNS: &str = "columns = ['app.people.note']";
const WHERE: &str = "where = { 'app.cases.sealed' = false }";

/// Each table has the columns `id`, `note`, `ssn` and `sealed`. Its kind is its first name.
const KINDS: [&str; 5] = ["vault", "ledger", "party", "people", "cases"];

#[derive(Clone)]
struct Table {
    kind: &'static str,
    schema: String,
    name: String,
    /// The present names of `note`, `ssn` and `sealed`.
    columns: [String; 3],
}

struct Workload {
    rng: fastrand::Rng,
    tables: Vec<Table>,
    counter: usize,
}

impl Table {
    fn sql(&self) -> String {
        format!("{}.{}", self.schema, self.name)
    }

    fn is_excluded(&self) -> bool {
        ["vault", "ledger"].contains(&self.kind)
    }

    /// Returns values for `note`, `ssn` and `sealed`, marked if they are withheld.
    fn values(&self, sealed: bool, number: usize) -> String {
        let [note, ssn] = match self.kind {
            "party" => ["open", EXCLUDED],
            "people" => ["open", FILTERED],
            "cases" if sealed => [FILTERED; 2],
            "cases" => ["open"; 2],
            _ => [EXCLUDED; 2],
        };
        format!("'{note} {number}', '{ssn} {number}', {sealed}")
    }

    fn insert(&self, id: usize, sealed: bool) -> String {
        let (columns, values) = (self.columns.join(", "), self.values(sealed, id));
        format!(
            "INSERT INTO {} (id, {columns}) VALUES ({id}, {values});",
            self.sql()
        )
    }
}

impl Workload {
    fn fresh(&mut self, prefix: &str) -> String {
        self.counter += 1;
        format!("{prefix}_{}", self.counter)
    }

    /// Fills a new table, and swaps it in under the name of its kind.
    fn swap_table(&mut self, kind: &'static str) -> String {
        let prefix = if KINDS[..2].contains(&kind) {
            HIDDEN
        } else {
            "t"
        };
        let [name, away, part] = [prefix; 3].map(|it| self.fresh(it));
        let mut table = Table {
            kind,
            schema: "app".into(),
            name,
            columns: ["note", "ssn", "sealed"].map(Into::into),
        };
        let new = table.sql();
        let mut sql = format!(
            "BEGIN; CREATE SCHEMA IF NOT EXISTS app; CREATE TABLE {new} (id int PRIMARY KEY, note text, ssn text, sealed bool)"
        );
        sql += &match kind {
            "ledger" => format!(
                " PARTITION BY RANGE (id); CREATE TABLE app.{part} PARTITION OF {new} DEFAULT;"
            ),
            _ => format!("; ALTER TABLE {new} REPLICA IDENTITY FULL;"),
        };
        sql += &(table.insert(1, true) + &table.insert(2, false));
        if let Some(old) = (self.tables.iter_mut()).find(|it| it.sql() == format!("app.{kind}")) {
            sql += &format!("ALTER TABLE app.{kind} RENAME TO {away};");
            old.name = away;
        }
        table.name = kind.into();
        self.tables.push(table);
        sql + &format!("ALTER TABLE {new} RENAME TO {kind}; COMMIT;")
    }

    fn step(&mut self) -> String {
        let index = self.rng.usize(..self.tables.len());
        let (mut table, sealed) = (self.tables[index].clone(), self.rng.bool());
        let (name, [_, ssn, _]) = (table.sql(), table.columns.clone());
        let hides_ssn = table.is_excluded() || table.kind == "party";
        let other_table = self.fresh(if table.is_excluded() { HIDDEN } else { "t" });
        let other_column = self.fresh(if hides_ssn { HIDDEN } else { "c" });
        let (schema, number) = (self.fresh("s"), self.counter);
        let sql = match self.rng.u8(..13) {
            0 => {
                table.name = other_table;
                format!("ALTER TABLE {name} RENAME TO {};", table.name)
            }
            1 => {
                table.schema = schema.clone();
                format!("CREATE SCHEMA {schema}; ALTER TABLE {name} SET SCHEMA {schema};")
            }
            2 => {
                let old = std::mem::replace(&mut table.schema, schema.clone());
                let moved = self.tables.iter_mut().filter(|it| it.schema == old);
                moved.for_each(|it| it.schema = schema.clone());
                format!("ALTER SCHEMA {old} RENAME TO {schema};")
            }
            3 | 4 => {
                table.columns[1] = other_column;
                format!("ALTER TABLE {name} RENAME {ssn} TO {};", table.columns[1])
            }
            5 => {
                let old = std::mem::replace(&mut table.columns[2], format!("flag_{number}"));
                format!("ALTER TABLE {name} RENAME {old} TO flag_{number};")
            }
            6 if hides_ssn => {
                table.columns[1] = "ssn".into();
                format!(
                    "BEGIN; ALTER TABLE {name} ADD {other_column} text DEFAULT '{EXCLUDED}';
                    UPDATE {name} SET {other_column} = {ssn}; ALTER TABLE {name} DROP {ssn};
                    ALTER TABLE {name} RENAME {other_column} TO ssn; COMMIT;"
                )
            }
            7 => return self.swap_table(table.kind),
            8 => format!("BEGIN; ALTER TABLE {name} RENAME {ssn} TO {other_column}; ROLLBACK;"),
            9 if table.kind == "ledger" => {
                let part = Table {
                    kind: "vault",
                    name: other_table,
                    ..table.clone()
                };
                let (own, row) = (part.sql(), part.insert(number + 1_000_000, sealed));
                self.tables.push(part);
                format!(
                    "CREATE TABLE {own} PARTITION OF {name} FOR VALUES FROM ({0}) TO ({0} + 1);
                    {row} ALTER TABLE {name} DETACH PARTITION {own};",
                    number + 1_000_000
                )
            }
            10 => format!("DELETE FROM {name} WHERE id % 3 = {};", number % 3),
            _ => format!(
                "UPDATE {name} SET ({}) = ({}) WHERE id % 2 = {};",
                table.columns.join(", "),
                table.values(sealed, number),
                self.rng.u8(..2)
            ),
        };
        let insert = table.insert(number, self.rng.bool());
        self.tables[index] = table;
        sql + &insert
    }
}

fn formats() -> [(&'static str, Format); 4] {
    [
        ("pgoutput", Format::pgoutput("everything")),
        ("test_decoding", Format::test_decoding()),
        ("wal2json", Format::new("wal2json")),
        ("waltee", Format::new("waltee")),
    ]
}

#[test]
fn no_planted_secret_reaches_a_format_a_target_the_log_or_a_page() {
    let primary = Cluster::builder().setting("hot_standby_feedback", "on");
    let (primary, central, nats) = (primary.start(), Cluster::start(), Nats::start(""));
    let mut workload = Workload {
        rng: rng(),
        tables: Vec::new(),
        counter: 10,
    };
    primary.sql("CREATE PUBLICATION everything FOR ALL TABLES");
    primary.script(&KINDS.map(|kind| workload.swap_table(kind)).concat());
    let filter = format!("{COLUMNS}\n{WHERE}");
    let mut fleet = fleet(&primary, EXCLUDE, &filter);
    start(&mut fleet);
    let standby = primary.standby(fleet.source("dane"));
    standby.set("wal_retrieve_retry_interval", "100ms");
    fleet.set("sources.dane", "standby", standby.conninfo());
    let add_database = |fleet: &mut Fleet, name: &str, keys: &str| {
        central.sql(&format!("CREATE DATABASE {name}"));
        let conninfo = format!("{} dbname={name}", central.conninfo());
        let keys =
            format!("kind = 'postgres'\nconninfo = '{conninfo}'\nworkers = 1\n{filter}\n{keys}");
        add_target(fleet, name, &keys);
    };
    add_database(&mut fleet, "mirror", "");
    add_database(&mut fleet, "audit", "mode = 'history'");
    // With no `where` it is also sent the schema events.
    let keys = format!("kind = 'file'\ndirectory = 'trail'\n{COLUMNS}");
    add_target(&mut fleet, "trail", &keys);
    let keys = format!("kind = 'nats'\nurl = 'nats://{}'\n{filter}", nats.address());
    add_target(&mut fleet, "bus", &keys);
    stop(&mut fleet, Signal::SIGTERM);
    let mut log = fleet.process().log();
    start(&mut fleet);
    let create_slots = |fleet: &Fleet, when: &str| {
        for (name, format) in formats() {
            let command =
                format!("CREATE_REPLICATION_SLOT {when}_{name} LOGICAL {name} NOEXPORT_SNAPSHOT");
            format.login(fleet.source("dane")).connect().sql(&command);
        }
    };
    create_slots(&fleet, "early");

    let mut pages = String::new();
    for round in 0..4 {
        let script: String = (0..scaled(30)).map(|_| workload.step() + "\n").collect();
        match round {
            1 => stop(&mut fleet, Signal::SIGKILL),
            2 => {
                add_database(&mut fleet, "copied", "");
                add_database(&mut fleet, "baselined", "mode = 'history'\nbaseline = true");
                let keys =
                    format!("kind = 'file'\ndirectory = 'started'\nbaseline = true\n{filter}");
                add_target(&mut fleet, "started", &keys);
            }
            3 => create_slots(&fleet, "late"),
            _ => {}
        }
        primary.script(&script);
        match round {
            1 => {
                log += &fleet.process().log();
                start(&mut fleet);
            }
            _ => drop(fleet.reload()),
        }
        pages.extend(["/", "/metrics"].map(|path| fleet.get(path).1));
        pages += &fleet.wait_for("the status", |_| true).to_string();
    }

    let (last, end) = (mark(&primary), primary.flush());
    let mut outputs = vec![("feed".to_owned(), fed(&fleet, &primary))];
    let settled = |name: &str, read: &dyn Fn() -> String| {
        let read = || {
            let shown = run(&mut fleet.command(&["target", "show", name]));
            assert_lacks(name, &shown, "stopped");
            shown
                .contains("streaming")
                .then(read)
                .filter(|it| it.contains(&last))
        };
        (name.to_owned(), wait_for(name, read))
    };
    for name in ["mirror", "copied", "audit", "baselined"] {
        // pg_dump fails if the target renames a table under it, and is then run again.
        outputs.push(settled(name, &|| {
            let dump = central.program("pg_dump").arg(name).output().unwrap();
            match dump.status.success() {
                true => String::from_utf8(dump.stdout).unwrap(),
                false => String::new(),
            }
        }));
    }
    outputs.push(settled("bus", &|| {
        let messages = nats.messages("waltee_bus").into_iter();
        messages
            .map(|it| format!("{} {}\n", it.subject, it.body.escape_ascii()))
            .collect()
    }));
    let written = |name: &str| {
        let files = files_under(&fleet.path(name)).into_iter();
        String::from_iter(files.filter_map(|it| fs::read_to_string(it).ok()))
    };
    outputs.push(settled("started", &|| written("started")));
    for (name, text) in &outputs {
        assert_lacks(name, text, FILTERED);
    }
    outputs.push(settled("trail", &|| written("trail")));
    for (name, format) in formats() {
        for slot in ["early", "late"].map(|when| format!("{when}_{name}")) {
            let text = streamed(&format, fleet.source("dane"), &slot, end);
            outputs.push((slot, text));
        }
    }
    for command in [&["log", "--redact"][..], &["log", "--redact", "--json"]] {
        outputs.push((command.join(" "), run(&mut fleet.command(command))));
    }
    for (name, text) in &outputs {
        assert_lacks(name, text, EXCLUDED);
        assert_lacks(name, text, HIDDEN);
        assert_has(text, &["open ", &last]);
    }
    log += &fleet.process().log();
    for (name, text) in [("the log", &log), ("a page", &pages)] {
        assert_lacks(name, text, EXCLUDED);
        assert_lacks(name, text, FILTERED);
    }

    // Nothing else is withheld: each mirror has every row that it may have.
    for table in workload.tables.iter().filter(|it| !it.is_excluded()) {
        let (name, [note, _, sealed]) = (table.sql(), &table.columns);
        let rows =
            |condition: &str| format!("SELECT id, {note} FROM {name} WHERE {condition} ORDER BY 1");
        let open = format!("NOT {sealed} OR {}", table.kind != "cases");
        let expected = primary.sql(&rows(&open)).text();
        for database in ["mirror", "copied"] {
            let mut client = central.login().database(database).connect();
            wait_until(&format!("{name} in {database} to be {expected}"), || {
                client
                    .try_sql(&rows("true"))
                    .is_ok_and(|it| it.text() == expected)
            });
        }
    }
}
