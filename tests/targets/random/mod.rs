//! Three counties take the same random migrations, each at its own pace and under writes, while
//! waltee and the target are killed. The oracle is each county's own tables.

mod schema;

use std::collections::BTreeSet;
use std::io::Write;

use fastrand::Rng;

use super::oracle::{table_difference, tables, values};
use super::*;
use schema::{FAMILIES, LONG_TEXT, Migration, SETUP, Schema};

/// No county is further ahead of another than this many migrations.
const LEAD: usize = 4;
const STATEMENTS_PER_CHECK: usize = 120;

/// Each column of each table, under its own name and those of the tables above it.
const COLUMNS: &str = "SELECT c.relname, coalesce(up.relid, c.oid)::regclass, attname, format_type(atttypid, atttypmod) \
    FROM pg_class c JOIN pg_attribute ON attrelid = c.oid LEFT JOIN pg_partition_ancestors(c.oid) up ON true \
    WHERE relkind = 'r' AND relnamespace = 'public'::regnamespace AND attnum > 0 AND NOT attisdropped";

struct Run {
    hub: Hub,
    rng: Rng,
    follows_drops: bool,
    migrations: Vec<Migration>,
    /// Each county's session, and how many of the migrations it has.
    sessions: Vec<(Client, usize)>,
    /// All that was run, for a failure to show.
    history: Vec<String>,
    compared: usize,
    conflicts: usize,
}

#[test]
fn random_migrations_at_three_paces_leave_each_county_its_tables() {
    let mut run = Run::start(rng());
    let mut statements = 0;
    while statements < scaled(600) {
        let until = statements + STATEMENTS_PER_CHECK;
        while statements < until {
            let county = run.rng.usize(..3);
            statements += run.transaction(county);
        }
        if run.rng.u8(..3) == 0 {
            run.level();
        }
        run.check();
    }
    run.level();
    run.check();
    let (migrations, compared, conflicts) = (run.migrations.len(), run.compared, run.conflicts);
    println!(
        "{statements} statements, {migrations} migrations, {compared} tables equal, {conflicts} stopped by a conflict"
    );
    assert!(compared > 4 * conflicts);
}

impl Run {
    fn start(mut rng: Rng) -> Self {
        let primaries =
            [OLDEST, NEWEST, NEWEST_SERVER].map(|major| Cluster::builder().major(major).start());
        let central = Cluster::builder()
            .setting("deadlock_timeout", "50ms")
            .start();
        let (mut hub, follows_drops) = (Hub::new(primaries, central).with_standbys(), rng.bool());
        everywhere(&hub, &format!("{SETUP} {LONG_TEXT}"));
        hub.add_target(
            "cir",
            &format!("{BY_COUNTY}\nworkers = 2\nfollow_drops = {follows_drops}"),
        );
        hub.start();
        let mut sessions = Vec::from_iter(hub.counties.iter().map(|it| (it.primary.connect(), 1)));
        for (session, _) in &mut sessions {
            session.sql(&format!("SELECT setseed({})", rng.f64()));
        }
        let migrations = vec![Migration {
            sql: String::new(),
            stands_alone: false,
            after: Schema::new(),
        }];
        Self {
            hub,
            rng,
            follows_drops,
            migrations,
            sessions,
            history: Vec::new(),
            compared: 0,
            conflicts: 0,
        }
    }

    fn sql(&mut self, county: usize, sql: &str) {
        self.history
            .push(format!("{}: {sql}", self.hub.counties[county].name));
        self.sessions[county].0.sql(sql);
    }

    /// Runs a transaction of writes and migrations, and returns how many those were.
    fn transaction(&mut self, county: usize) -> usize {
        match self.rng.u16(..300) {
            0 | 1 => {
                self.history.push("waltee is killed".into());
                self.hub.kill();
                self.hub.start();
            }
            2 => {
                self.history.push("the target is killed".into());
                self.hub.central.crash();
                self.hub.central.start_again();
            }
            _ => {}
        }
        let (before, last) = (
            self.sessions[county].1,
            self.sessions.iter().map(|it| it.1).min().unwrap(),
        );
        while self.migrations.len() <= last + LEAD {
            let next = self.migrations.last().unwrap().after.migrate(&mut self.rng);
            self.migrations.push(next);
        }
        if before < last + LEAD && self.migrations[before].stands_alone && self.rng.bool() {
            self.migrate(county);
            return 1;
        }
        let count = self.rng.usize(1..5);
        self.sql(county, "BEGIN");
        for _ in 0..count {
            let next = self.sessions[county].1;
            if next < last + LEAD && !self.migrations[next].stands_alone && self.rng.u8(..6) == 0 {
                self.migrate(county);
            } else {
                let sql = self.migrations[next - 1].after.write(&mut self.rng);
                self.sql(county, &sql);
            }
        }
        if self.rng.u8(..15) == 0 {
            self.sql(county, "ROLLBACK");
            self.sessions[county].1 = before;
        } else {
            self.sql(county, "COMMIT");
        }
        count
    }

    fn migrate(&mut self, county: usize) {
        let sql = self.migrations[self.sessions[county].1].sql.clone();
        self.sql(county, &sql);
        self.sessions[county].1 += 1;
    }

    /// Brings all counties to the same migration, where none can conflict with another.
    fn level(&mut self) {
        let first = self.sessions.iter().map(|it| it.1).max().unwrap();
        for county in 0..3 {
            while self.sessions[county].1 < first {
                self.migrate(county);
            }
        }
    }

    /// Returns each county's tables of which another county has a column with an unrelated type.
    fn true_conflicts(&mut self) -> Vec<BTreeSet<String>> {
        let columns = |(session, _): &mut (Client, usize)| {
            let column = |line: &String| {
                let [table, shown_in, column, kind] = line.split('|').collect::<Vec<_>>()[..]
                else {
                    panic!("{line}")
                };
                let family = FAMILIES
                    .iter()
                    .position(|all| all.iter().any(|it| it.0 == kind));
                (
                    table.to_owned(),
                    shown_in.to_owned(),
                    column.to_owned(),
                    family.unwrap(),
                )
            };
            Vec::from_iter(values(session, COLUMNS).iter().map(column))
        };
        let all: Vec<_> = self.sessions.iter_mut().map(columns).collect();
        // Tables that any county has under one parent have their columns in common.
        let related = |table: &String| {
            let mut names = BTreeSet::from([table]);
            for _ in 0..4 {
                for (table, shown_in, ..) in all.iter().flatten() {
                    if names.contains(table) || names.contains(shown_in) {
                        names.extend([table, shown_in]);
                    }
                }
            }
            BTreeSet::from_iter(names.into_iter().cloned())
        };
        let conflicts = |own: &Vec<(String, String, String, usize)>| {
            let is_disputed = |(table, _, column, family): &&(String, String, String, usize)| {
                let names = related(table);
                all.iter()
                    .flatten()
                    .any(|it| names.contains(&it.0) && it.2 == *column && it.3 != *family)
            };
            own.iter()
                .filter(is_disputed)
                .map(|it| it.0.clone())
                .collect()
        };
        all.iter().map(conflicts).collect()
    }

    /// Waits until each county's tables stream or are in a true conflict, and returns the latter.
    fn settle(&mut self) -> Vec<Vec<String>> {
        let (conflicts, mut target) = (self.true_conflicts(), self.hub.central.connect());
        let ends: Vec<_> = self
            .hub
            .counties
            .iter()
            .map(|it| it.primary.flush())
            .collect();
        let mut settled = |(county, end): (&County, &Lsn)| {
            let name = county.name;
            let sql = format!(
                "SELECT state, lineage -> 0 ->> 1, CASE details #>> '{{stop,is_conflict}}' WHEN 'false' THEN details #>> '{{stop,cause}}' END \
                FROM waltee.tables WHERE source = '{name}' AND state IN ('copying', 'resuming', 'stopped') \
                UNION ALL SELECT 'behind', '', '' WHERE NOT EXISTS (SELECT FROM waltee.positions WHERE source = '{name}' AND lsn >= '{end}' AND listed IS NOT NULL)"
            );
            let rows = target.try_sql(&sql).ok()?.text();
            assert!(rows.lines().all(|it| it.ends_with('|')), "{rows}");
            rows.lines()
                .map(|it| Some(it.strip_prefix("stopped|")?.replace('|', "")))
                .collect::<Option<Vec<_>>>()
        };
        wait_for("all tables to stream but for true conflicts", || {
            let stopped: Vec<_> = self
                .hub
                .counties
                .iter()
                .zip(&ends)
                .map(&mut settled)
                .collect::<Option<_>>()?;
            let is_excused = |(tables, conflicts): (&Vec<String>, &BTreeSet<String>)| {
                tables.iter().all(|it| conflicts.contains(it))
            };
            stopped
                .iter()
                .zip(&conflicts)
                .all(is_excused)
                .then_some(stopped)
        })
    }

    fn check(&mut self) {
        self.history.push("all is checked".into());
        let (stopped, mut target) = (self.settle(), self.hub.central.connect());
        let (_, verified) = verify(&self.hub, "");
        for ((county, (source, _)), stopped) in self
            .hub
            .counties
            .iter()
            .zip(&mut self.sessions)
            .zip(stopped)
        {
            let (rows, shown) = (
                format!("county = '{}'", county.name),
                self.hub.show("cir", county.name),
            );
            let above = |it: &String| {
                format!(
                    "SELECT '{it}' UNION SELECT relid::text FROM pg_partition_ancestors('{it}')"
                )
            };
            let excused: Vec<_> = stopped
                .iter()
                .flat_map(|it| values(source, &above(it)))
                .collect();
            for table in tables(source).iter().filter(|it| !excused.contains(it)) {
                if let Some(difference) = table_difference(source, &mut target, table, &rows) {
                    panic!("{difference}");
                }
                self.compared += 1;
            }
            self.conflicts += stopped.len();

            let own = "SELECT relname FROM pg_class WHERE relnamespace = 'public'::regnamespace AND relkind IN ('r', 'p')";
            let (names, unlogged) = (
                values(source, own),
                values(source, &format!("{own} AND relpersistence = 'u'")),
            );
            for table in values(&mut target, own) {
                let has_rows = target
                    .value(&format!("SELECT EXISTS (SELECT FROM {table} WHERE {rows})"))
                    == "t";
                let is_stale = shown
                    .split("stale: ")
                    .nth(1)
                    .is_some_and(|it| it.contains(&format!("public.{table}")));
                assert!(
                    !has_rows || !unlogged.contains(&table) || is_stale,
                    "{table} is unlogged: {shown}"
                );
                assert!(
                    !has_rows
                        || is_stale
                        || names.contains(&table)
                        || !self.follows_drops
                        || !stopped.is_empty(),
                    "{table} has rows where {rows}"
                );
            }

            let lines = || verified.iter().filter(|it| it["source"] == county.name);
            let logged = values(
                source,
                &format!("{own} AND relkind = 'r' AND relpersistence = 'p'"),
            );
            for table in logged.iter().filter(|it| !stopped.contains(it)) {
                let is_equal = lines()
                    .any(|it| it["table"] == format!("public.{table}") && it["verdict"] == "equal");
                assert!(is_equal, "{table} of {}: {verified:#?}", county.name);
            }
            assert!(
                lines().all(|it| it["verdict"] != "different"),
                "{verified:#?}"
            );
        }
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let mut file = tempfile::NamedTempFile::with_prefix("waltee-statements-").unwrap();
            let mappings = "SELECT source, source_oid, state, lineage, table_name, columns, details FROM waltee.tables WHERE state <> 'dropped' ORDER BY 1, 2";
            let mappings = self
                .hub
                .central
                .login()
                .try_connect()
                .and_then(|mut it| it.try_sql(mappings))
                .map(|it| it.text());
            writeln!(
                file,
                "{}\n{}\n{}",
                self.history.join("\n"),
                mappings.unwrap_or_default(),
                self.hub.process().log()
            )
            .unwrap();
            println!(
                "the statements, the mappings and the log are in {}",
                file.keep().unwrap().1.display()
            );
        }
    }
}
