//! A slot's snapshot and its stream hold each row once between them.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use crate::support::*;

const BEGIN: &str = "BEGIN READ ONLY ISOLATION LEVEL REPEATABLE READ";
const DOCKET: &str = "CREATE TABLE docket (id bigserial, entry text)";
const INSERT: &str = "INSERT INTO docket DEFAULT VALUES;";
const OPTIONS: [&str; 5] = [
    "USE_SNAPSHOT",
    "EXPORT_SNAPSHOT",
    "(SNAPSHOT 'use')",
    "(SNAPSHOT 'export')",
    "",
];

fn create(slot: &str, option: &str) -> String {
    format!("CREATE_REPLICATION_SLOT {slot} LOGICAL test_decoding {option}")
}

/// Creates a slot, and gives a session that has its snapshot.
fn snapshot(waltee: &Waltee, slot: &str, option: &str) -> Client {
    let mut creator = waltee.logical();
    if option.to_lowercase().contains("use") {
        creator.sql(BEGIN);
        let created = creator.sql(&create(slot, option));
        assert_eq!(created.get("snapshot_name"), None);
        return creator;
    }
    let created = creator.sql(&create(slot, option));
    import(waltee, &created)
}

fn import(waltee: &Waltee, created: &Rows) -> Client {
    let (mut importer, name) = (waltee.connect(), created.get("snapshot_name").unwrap());
    importer.sql(&format!("{BEGIN}; SET TRANSACTION SNAPSHOT '{name}'"));
    importer
}

fn ids(client: &mut Client) -> Vec<u64> {
    let lines = client.value("COPY (SELECT id FROM docket ORDER BY 1) TO STDOUT");
    lines.lines().map(|id| id.parse().unwrap()).collect()
}

/// Checks that the copy and the slot's stream add up to the table.
#[track_caller]
fn assert_exact(centre: &Centre, slot: &str, mut copied: Vec<u64>) {
    let mut stream = Format::test_decoding().read(&centre.waltee, slot, Lsn(0));
    for unit in stream.until(centre.primary.flush()) {
        copied.extend(unit.messages.iter().filter_map(|message| {
            let text = message.text();
            let (id, _) = text.split_once("id[bigint]:")?.1.split_once(' ')?;
            id.parse::<u64>().ok()
        }));
    }
    copied.sort();
    let all = ids(&mut centre.primary.connect());
    let (found, wanted) = (copied.len(), all.len());
    assert!(copied == all, "{slot} has {found} rows of {wanted}");
}

/// Ends the writers also when the test fails.
struct Stop<'a>(&'a AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

#[test]
fn copies_that_start_at_once_under_load_are_each_exact() {
    for major in server_majors() {
        let centre = Centre::of(Cluster::builder().major(major).initdb("--wal-segsize=1"));
        let (primary, waltee, stopped) = (&centre.primary, &centre.waltee, AtomicBool::new(false));
        primary.sql(DOCKET);
        let copies: Vec<_> = thread::scope(|scope| {
            let _stop = Stop(&stopped);
            // The WAL also ends inside long records, and inside the padding after a switch.
            for (work, pause) in [
                (INSERT, 0.001),
                (
                    "SET synchronous_commit = off; INSERT INTO docket DEFAULT VALUES;",
                    0.001,
                ),
                (
                    "SELECT pg_logical_emit_message(false, 'p', repeat('x', 200000));",
                    0.1,
                ),
                ("SELECT pg_switch_wal();", 0.5),
            ] {
                let (mut writer, stopped) = (primary.connect(), &stopped);
                scope.spawn(move || {
                    while !stopped.load(Ordering::Relaxed) {
                        writer.sql(&format!("{work} SELECT pg_sleep({pause})"));
                    }
                });
            }
            let copier = |kind: usize| {
                let copy = move |round| {
                    let slot = format!("copy_{kind}_{round}");
                    (ids(&mut snapshot(waltee, &slot, OPTIONS[kind])), slot)
                };
                scope.spawn(move || (0..scaled(3)).map(copy).collect::<Vec<_>>())
            };
            let copiers = std::array::from_fn::<_, { OPTIONS.len() }, _>(copier);
            (copiers.into_iter().flat_map(|it| it.join().unwrap())).collect()
        });
        let sizes = || copies.iter().map(|(copied, _)| copied.len());
        assert!(sizes().min() < sizes().max(), "nothing was written");
        for (copied, slot) in copies {
            assert_exact(&centre, &slot, copied);
        }
    }
}

#[test]
fn many_open_subtransactions_leak_into_no_copy() {
    for major in server_majors() {
        let centre = Centre::of(Cluster::builder().major(major));
        let (primary, waltee) = (&centre.primary, &centre.waltee);
        primary.sql(DOCKET);
        let mut writer = primary.connect();
        let savepoints = format!("SAVEPOINT s; {INSERT}").repeat(200);
        writer.sql(&format!("BEGIN; {savepoints}"));
        primary.sql(INSERT);

        let mut used = snapshot(waltee, "used", "USE_SNAPSHOT");
        let mut sharing = snapshot(waltee, "shared", "USE_SNAPSHOT");
        assert_eq!(sharing.error("SELECT pg_export_snapshot()").code, "40001");
        let (mut exporter, query) = (waltee.logical(), create("exported", "\0"));
        exporter.send(b'Q', query.as_bytes()).unwrap();
        wait_until("the export to wait", || {
            let answer = exporter.receive_within(std::time::Duration::from_millis(20));
            assert_eq!(answer.unwrap(), None);
            (exporter.notices.iter()).any(|it| it.message.contains("64 subtransactions"))
        });
        writer.sql("COMMIT");
        let mut imported = import(waltee, &exporter.results().unwrap());
        primary.sql(INSERT);
        centre.standby.catch_up_with(primary);

        let (used, imported) = (ids(&mut used), ids(&mut imported));
        assert_eq!((used.len(), imported.len()), (1, 201));
        assert_exact(&centre, "used", used);
        assert_exact(&centre, "exported", imported);
        snapshot(waltee, "later", "USE_SNAPSHOT").sql("SELECT pg_export_snapshot()");
    }
}

#[test]
fn a_table_that_is_rewritten_after_the_snapshot_is_not_taken_for_empty() {
    let centre = Centre::start();
    let (primary, waltee) = (&centre.primary, &centre.waltee);
    primary.sql(&format!(
        "{DOCKET}; {INSERT} CREATE TABLE court AS SELECT 1"
    ));
    let copiers = [snapshot(waltee, "a", OPTIONS[0]), snapshot(waltee, "b", "")];
    primary.sql("ALTER TABLE docket ADD weight float DEFAULT random()");
    centre.standby.catch_up_with(primary);
    for mut copier in copiers {
        assert_eq!(copier.value("TABLE court"), "1");
        let error = copier.error("COPY docket TO STDOUT; COMMIT");
        assert!(error.message.contains("docket was rewritten"), "{error}");
        assert_eq!(copier.sql("COMMIT").tags, ["ROLLBACK"]);
        assert_eq!(ids(&mut copier), [1]);
    }
}

#[test]
fn a_snapshot_is_refused_where_it_would_not_hold() {
    let mut centre = Centre::start();
    let mut client = centre.waltee.logical();
    for (before, option, complaint) in [
        ("", "USE_SNAPSHOT", "inside a transaction"),
        ("BEGIN", "USE_SNAPSHOT", "REPEATABLE READ"),
        (&format!("{BEGIN}; SELECT 1"), "USE_SNAPSHOT", "before any"),
        (BEGIN, "EXPORT_SNAPSHOT", "cannot run inside"),
    ] {
        client.sql(before);
        let error = client.error(&create("copy", option));
        assert!(error.message.contains(complaint), "{error}");
        client.sql("ROLLBACK");
    }
    // An exported snapshot lasts until the next command.
    client.sql(&create("copy", ""));
    let open = "SELECT count(*) FROM pg_stat_activity WHERE state = 'idle in transaction'";
    centre.standby.wait_for_value(open, "1");
    client.sql("IDENTIFY_SYSTEM");
    centre.standby.wait_for_value(open, "0");

    centre.primary.sql(
        "CREATE TABLE party (id int, address text) PARTITION BY RANGE (id);
         CREATE TABLE party_all PARTITION OF party DEFAULT;
         CREATE ROLE reader LOGIN REPLICATION; GRANT SELECT (id) ON party TO reader",
    );
    centre.waltee.set("exclude", vec!["public.party.address"]);
    centre.waltee.restart();
    let reader = centre.waltee.login().logical().user("reader");
    reader.connect().sql(&create("narrow", ""));
    centre.primary.sql("GRANT SELECT ON party_all TO reader");
    let error = reader.connect().error(&create("wide", ""));
    assert!(error.message.contains("party_all.address"), "{error}");
}
