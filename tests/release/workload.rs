//! The tables, slots and targets of a fixture, and the changes that are made to them.

use crate::support::*;

/// Both databases have these tables. `parties` and `seals` are identified by an index, one beside
/// a primary key and one without any.
pub const SCHEMA: &str = "
    CREATE TYPE status AS ENUM ('open', 'closed');
    CREATE TABLE cases (id int PRIMARY KEY, status status, fee numeric, tags text[], scan bytea);
    ALTER TABLE cases ALTER scan SET STORAGE external;
    CREATE TABLE parties (id int PRIMARY KEY, code text NOT NULL UNIQUE, note text);
    ALTER TABLE parties REPLICA IDENTITY USING INDEX parties_code_key;
    CREATE TABLE seals (id int, code text NOT NULL UNIQUE, note text);
    ALTER TABLE seals REPLICA IDENTITY USING INDEX seals_code_key;
    CREATE TABLE filings (id int PRIMARY KEY, kind text, note text, secret text) PARTITION BY RANGE (id);
    CREATE TABLE filings_all PARTITION OF filings DEFAULT;
    CREATE TABLE notes (id int PRIMARY KEY, body text);
    CREATE PUBLICATION everything FOR ALL TABLES;
    CREATE PUBLICATION plain FOR TABLE cases, filings_all (id, kind) WHERE (id <> 9001);
    INSERT INTO cases SELECT n, 'open', n, '{civil}' FROM generate_series(1, 20) n;
    INSERT INTO parties SELECT n, 'P' || n, 'first' FROM generate_series(1, 20) n;
    INSERT INTO seals SELECT n, 'S' || n, 'first' FROM generate_series(1, 20) n;
    INSERT INTO filings SELECT n, 'motion', 'first', 'x' FROM generate_series(1, 20) n";

/// Inserts, updates and deletes in each table. Each `number` up to 20 has rows of its own, one of
/// which has been there from the start.
pub fn changes(number: u32) -> String {
    let (first, last) = (number * 1000, number * 1000 + 2);
    let ids = format!("generate_series({first}, {last}) n");
    format!(
        "INSERT INTO cases SELECT n, 'open', n / 7.0, '{{a,\"b c\"}}', repeat('scan', 700)::bytea FROM {ids};
         INSERT INTO parties SELECT n, 'P' || n, 'né' FROM {ids};
         INSERT INTO seals SELECT n, 'S' || n, NULL FROM {ids};
         INSERT INTO filings SELECT n, (ARRAY['motion', 'brief'])[n % 2 + 1], 'new', 'x' FROM {ids};
         UPDATE cases SET status = 'closed' WHERE id IN ({number}, {first});
         UPDATE parties SET note = 'amended' WHERE id = {number};
         UPDATE parties SET code = code || 'b' WHERE id = {first};
         UPDATE seals SET note = 'amended' WHERE id = {number};
         UPDATE seals SET code = code || 'b' WHERE id = {first};
         UPDATE filings SET note = 'amended' WHERE id = {number};
         DELETE FROM cases WHERE id = {last};
         DELETE FROM parties WHERE id = {last};
         DELETE FROM seals WHERE id = {last};
         DELETE FROM filings WHERE id = {last};
         SELECT pg_logical_emit_message(true, 'step', '{number}')"
    )
}

pub struct Slot {
    pub name: &'static str,
    pub format: Format,
    /// The primary has a slot of the same name. It reads no table under `old_rows`.
    pub has_twin: bool,
}

/// The logical slots that are made after the failover.
pub fn slots() -> Vec<Slot> {
    let json = || Format::new("waltee").option("include-types", "on");
    let two_phase = |publication| {
        let format = Format::pgoutput(publication).option("proto_version", "3");
        format.option("two_phase", "on").two_phase()
    };
    let wal2json = Format::new("wal2json").option("format-version", "2");
    let all = [
        ("text", Format::test_decoding(), false),
        ("text_two_phase", Format::test_decoding().two_phase(), false),
        ("pgoutput", Format::pgoutput("everything"), false),
        ("wal2json", wal2json.option("include-pk", "on"), false),
        ("json", json(), false),
        ("annex_json", json().database("annex"), false),
        ("twin", Format::pgoutput("plain"), true),
        ("twin_two_phase", two_phase("plain"), true),
        ("annex_twin", two_phase("plain").database("annex"), true),
    ];
    let slot = |(name, format, has_twin)| Slot {
        name,
        format,
        has_twin,
    };
    all.map(slot).into()
}

/// A stopped waltee with the settings that give the stored files their meaning.
pub fn waltee(primary: &Cluster) -> Waltee {
    let builder = Waltee::builder(primary).set("keep_history", "36500 days");
    (builder.set("old_rows", "full"))
        .set("old_rows_tables", vec!["public.parties", "public.seals"])
        .stopped()
}

/// The databases of the central server: two targets', and the one that is topped off.
pub const CENTRAL_DATABASES: [&str; 3] = ["mirror", "audit", "restored"];
pub const TARGETS: [&str; 4] = ["mirror", "audit", "feed", "bus"];
pub const STREAM: &str = "waltee_bus";

pub fn add_targets(waltee: &mut Waltee, central: &Cluster, nats: &Nats) {
    let postgres = |database| {
        let conninfo = conninfo(central, database);
        format!("kind = 'postgres'\nconninfo = '{conninfo}'\n")
    };
    let mirror = "source_column = 'county'
        tables = ['public.cases', 'public.parties', 'public.seals', 'public.fil*']
        columns = ['public.filings.kind', 'public.filings.no*']
        where = { 'public.filings.kind' = ['motion'] }";
    waltee.add_target("mirror", &(postgres("mirror") + mirror));
    waltee.add_target("audit", &(postgres("audit") + "mode = 'history'"));
    let feed = "kind = 'file'\ndirectory = 'feed'\nrotate_size = '64kB'";
    waltee.add_target("feed", feed);
    let url = nats.address();
    let bus = format!("kind = 'nats'\nurl = 'nats://{url}'\ntables = ['public.parties']");
    waltee.add_target("bus", &bus);
}

pub fn conninfo(server: &Cluster, database: &str) -> String {
    format!("{} dbname={database}", server.conninfo())
}

pub fn feed_dir(waltee: &Waltee) -> std::path::PathBuf {
    waltee.config_file().with_file_name("feed")
}

/// Tops off the database `restored`, and returns the report.
#[track_caller]
pub fn top_off(waltee: &Waltee, central: &Cluster, options: &[&str]) -> String {
    let into = conninfo(central, "restored");
    let mut command = waltee.tool(&["topoff", "--database", "postgres", "--into", &into]);
    run(command.args(options))
}

/// Waits until every target streams, and has confirmed `end`.
#[track_caller]
pub fn wait_for_targets(waltee: &Waltee, end: Lsn) {
    wait_for_status(&waltee.data_dir(), "the targets to catch up", |status| {
        let source = &status["sources"][0];
        TARGETS.iter().all(|name| {
            let target = item(&source["consumers"], "name", name);
            assert!(target["state"] != "stopped", "{}", source["faults"]);
            let position = target["progress"]["position"].as_str();
            target["state"] == "streaming" && position.is_some_and(|it| Lsn::parse(it) >= end)
        })
    });
}
