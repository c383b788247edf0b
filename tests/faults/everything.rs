//! A source with an edge's cache, a standby, whole old rows, filled values and each kind of target.

use std::collections::BTreeMap;
use std::fs;
use std::thread;
use std::time::Duration;

use serde_json::Value;
use tempfile::TempDir;

use crate::support::*;

/// A brief's body is out of line, and repeats its stamp.
const BRIEFS: &str = "CREATE TABLE briefs (id int PRIMARY KEY, revision int, stamp text, body text);
    ALTER TABLE briefs ALTER body SET STORAGE external;
    INSERT INTO briefs SELECT n, 0, md5(n::text), repeat(md5(n::text), 70) FROM generate_series(0, 39) n";
const REPEATS: usize = 70;
/// Counts a revision of one brief, and leaves its body alone two times in three.
const REVISE: &str = "UPDATE briefs SET revision = revision + 1,
        stamp = CASE WHEN filed % 3 = 0 THEN md5(filed::text) ELSE stamp END,
        body = CASE WHEN filed % 3 = 0 THEN repeat(md5(filed::text), 70) ELSE body END
    FROM tally WHERE briefs.id = filed % 40";

pub struct CachingEdge {
    edge: Edge,
    cache: TempDir,
}

impl CachingEdge {
    /// Also returns a waltee that goes through it.
    pub fn start(primary: &Cluster) -> (Self, WalteeBuilder) {
        let cache = scratch();
        let directory = cache.path().to_str().unwrap();
        let edge = Edge::with_flags(primary, &["--cache-dir", directory, "--cache-size", "8MB"]);
        let waltee = (edge.waltee(&edge).set("max_size", "128MB")).set("keep_history", "0");
        (Self { edge, cache }, waltee)
    }
}

pub struct Everything {
    edge: CachingEdge,
    standby: Cluster,
    court: Court,
    /// The command target's program and its file.
    program: TempDir,
}

impl Everything {
    pub fn turn_on(edge: CachingEdge, primary: &Cluster, waltee: &mut Waltee) -> Self {
        primary.sql(&format!("{DOCKET}; {BRIEFS}"));
        waltee.wait_for_log("decoding from");
        let standby = primary.standby(waltee);
        standby.set("wal_retrieve_retry_interval", "100ms");
        standby.set("hot_standby_feedback", "on");
        // PostgreSQL can stall on a recycled segment when its stream is cut: see the runbook.
        standby.set("wal_recycle", "off");
        // `old_rows` needs the WAL since the last checkpoint that was decoded, and the backup made one.
        waltee.wait_until_decoded(primary);
        waltee.set("standby", standby.conninfo());
        // Native decoding is the oracle of the other tables, and has neither.
        for (key, value) in [("old_rows", "full"), ("toast", "fill")] {
            waltee.set(key, value);
            waltee.set(&format!("{key}_tables"), vec!["public.briefs"]);
        }
        let (court, program) = (Court::new(), scratch());
        court.add_targets(waltee);
        waltee.restart();
        court.wait_until_streaming(waltee);

        let template = program.path().join("template");
        let ids =
            "{{ new.id if op == 'insert' else '' }}{{ 'commit\\n' if op == 'commit' else '' }}";
        fs::write(&template, ids).unwrap();
        let command = shell_target(STORE_TRANSACTIONS, &program.path().join("out"));
        waltee.add_target("tran", &format!("{command}template = {template:?}"));
        waltee.restart();
        wait_until("the program", || {
            let shown = waltee.wait_for_target("streaming");
            shown.matches("streaming").count() > Court::TARGETS.len()
        });
        Self {
            edge,
            standby,
            court,
            program,
        }
    }

    /// Keeps the slowest readers within `max_size`, however short waltee's lives are.
    pub fn catch_up(&self, primary: &Cluster, waltee: &Waltee) {
        let now = primary.flush();
        self.standby.catch_up_with(primary);
        let is_there = |line: &&str| {
            let words = Vec::from_iter(line.split_whitespace());
            matches!(words[..], [_, _, position, "streaming"] if Lsn::parse(position) >= now)
        };
        wait_until("every target", || {
            let shown = waltee.wait_for_target("streaming");
            shown.lines().filter(is_there).count() > Court::TARGETS.len()
        });
    }

    pub fn assert_whole(&self, primary: &Cluster, waltee: &Waltee) {
        let (all, central) = (entries(primary), &self.court.central);
        self.court.assert_logged(&all);
        self.assert_program_has(&all);
        self.catch_up(primary, waltee);
        let briefs = "SELECT id, revision, stamp, md5(body) FROM briefs ORDER BY id";
        assert_eq!(central.sql(briefs).text(), primary.sql(briefs).text());
        run(&mut waltee.tool(&["target", "verify", "cir"]));

        let audited = central.value(
            "SELECT jsonb_build_object('old', old_row, 'new', new_row) FROM waltee.history \
            WHERE table_name = 'briefs' AND operation = 'update' ORDER BY lsn",
        );
        let audited = audited.lines().map(|it| serde_json::from_str(it).unwrap());
        let feeds = self.court.feeds().map(|mut lines| {
            lines.retain(|it| it["table"] == "briefs");
            lines
        });
        for updates in feeds.into_iter().chain([audited.collect()]) {
            assert_eq!(updates.len(), all.len());
            assert_revisions(&updates);
        }
        for cache in [self.edge.cache.path(), &waltee.source_dir().join("cache")] {
            assert!(
                !files_under(cache).is_empty(),
                "{}",
                self.edge.edge.process.log()
            );
        }
        println!("{} entries agree at every target", all.len());
    }

    /// A new program may start earlier than the last one ended, and never later.
    fn assert_program_has(&self, ids: &[u64]) {
        let stored = wait_for("the program to have the last entry", || {
            let text = fs::read_to_string(self.program.path().join("out")).ok()?;
            let lines = text
                .lines()
                .filter_map(|it| it.strip_suffix("commit")?.parse().ok());
            Some(Vec::<u64>::from_iter(lines)).filter(|it| it.last() == ids.last())
        });
        assert_eq!(stored.first(), ids.first());
        assert!(stored.is_sorted_by(|a, b| *b <= a + 1), "{stored:?}");
    }
}

/// Files an entry and revises a brief in one transaction after another, through the primary's crashes.
pub fn file(primary: &Login, working: &End) {
    let mut client = None;
    while !working.is_now() {
        client = client.or_else(|| primary.try_connect().ok());
        let outcome = (client.as_mut()).map(|it| it.try_sql(&format!("{}; {REVISE}", Filing::ONE)));
        if let Some(Err(error)) = outcome {
            assert!(error.is_temporary(), "{error}");
            client = None;
        }
        // After a kill a NATS target reads its last messages back, at a round trip for each.
        thread::sleep(Duration::from_millis(250));
    }
}

/// Each update must have whole rows, of which the old one is what the last update left.
fn assert_revisions(updates: &[Value]) {
    let mut rows = BTreeMap::new();
    for update in updates {
        let (old, new) = (&update["old"], &update["new"]);
        for row in [old, new] {
            assert_eq!(row["body"], row["stamp"].as_str().unwrap().repeat(REPEATS));
        }
        let is_first = || old["revision"] == 0 || old["revision"] == "0";
        let last = rows.insert(new["id"].to_string(), new);
        assert!(last.map_or_else(is_first, |it| it == old), "{update}");
    }
}
