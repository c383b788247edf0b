//! A source with every kind of consumer, and a load whose transactions can be counted at each.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use serde_json::Value;
use tempfile::TempDir;

use super::*;

pub const DOCKET: &str = "CREATE TABLE docket (id int PRIMARY KEY, entry text);
    CREATE TABLE tally (id int PRIMARY KEY, filed int); INSERT INTO tally VALUES (1, 0)";

/// Returns the ids that a cluster's `docket` has.
pub fn entries(cluster: &Cluster) -> Vec<u64> {
    numbers(&cluster.value("SELECT id FROM docket ORDER BY id"))
}

fn numbers(lines: &str) -> Vec<u64> {
    lines.lines().map(|it| it.parse().unwrap()).collect()
}

/// A clerk who adds the next entry to `docket` and counts it, in one transaction after another.
pub struct Filing {
    stop: Arc<AtomicBool>,
    clerk: Option<JoinHandle<()>>,
}

impl Filing {
    pub const ONE: &str = "WITH t AS (UPDATE tally SET filed = filed + 1 RETURNING filed) \
        INSERT INTO docket SELECT filed, md5(filed::text) FROM t";

    /// Returns when the first entry is filed.
    pub fn start(primary: &Cluster) -> Self {
        let (mut client, stop) = (primary.connect(), Arc::new(AtomicBool::new(false)));
        client.sql(Self::ONE);
        let stopped = stop.clone();
        let clerk = Some(thread::spawn(move || {
            while !stopped.load(Ordering::Relaxed) {
                client.sql(Self::ONE);
                thread::sleep(Duration::from_millis(10));
            }
        }));
        Self { stop, clerk }
    }
}

impl Drop for Filing {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
        let outcome = self.clerk.take().unwrap().join();
        assert!(outcome.is_ok() || thread::panicking());
    }
}

/// The targets `cir` (a mirror), `audit`, `trail` (files) and `bus` (NATS), and where they write.
pub struct Court {
    pub central: Cluster,
    nats: Nats,
    trail: TempDir,
}

impl Court {
    pub const TARGETS: [&str; 4] = ["cir", "audit", "trail", "bus"];

    pub fn new() -> Self {
        Self {
            central: Cluster::start(),
            nats: Nats::start(""),
            trail: scratch(),
        }
    }

    /// The source must have a `standby`.
    pub fn add_targets(&self, waltee: &mut Waltee) {
        let postgres = format!(
            "kind = 'postgres'\nconninfo = '{}'",
            self.central.conninfo()
        );
        waltee.add_target("cir", &postgres);
        waltee.add_target("audit", &format!("{postgres}\nmode = 'history'"));
        let directory = self.trail.path().display();
        waltee.add_target(
            "trail",
            &format!("kind = 'file'\ndirectory = '{directory}'"),
        );
        let url = self.nats.address();
        waltee.add_target("bus", &format!("kind = 'nats'\nurl = 'nats://{url}'"));
    }

    #[track_caller]
    pub fn wait_until_streaming(&self, waltee: &Waltee) {
        wait_until("all targets to stream", || {
            let shown = waltee.wait_for_target("streaming");
            shown.matches("streaming").count() == Self::TARGETS.len()
        });
        let copied = "SELECT count(*) >= 2 AND bool_and(state = 'consistent') \
            FROM waltee.tables WHERE target = 'cir'";
        self.central.wait_for_value(copied, "t");
    }

    /// Subscribes the database `subscriber` to the hosts and ports of `publisher`.
    pub fn subscribe(&self, publisher: &str) {
        self.central.sql("CREATE DATABASE subscriber");
        let mut client = self.subscriber();
        client.sql(&format!("{DOCKET}; DELETE FROM tally"));
        client.sql(&format!(
            "CREATE SUBSCRIPTION central CONNECTION '{publisher} user=postgres dbname=postgres' PUBLICATION everything"
        ));
        let ready = "SELECT count(*) FROM pg_subscription_rel WHERE srsubstate = 'r'";
        wait_until("the subscription's copy", || client.value(ready) == "2");
    }

    pub fn subscriber(&self) -> Client {
        self.central.login().database("subscriber").connect()
    }

    /// Returns the version of the first entry in the mirror and at the subscriber, which a copy would change.
    pub fn first_versions(&self) -> [String; 2] {
        let sql = "SELECT xmin, ctid, tableoid FROM docket ORDER BY id LIMIT 1";
        [self.central.value(sql), self.subscriber().value(sql)]
    }

    /// The lines of the files, finished or not, and those of the NATS stream.
    pub fn feeds(&self) -> [Vec<Value>; 2] {
        let mut files = files_under(self.trail.path());
        files.retain(|it| it.to_string_lossy().contains(".jsonl"));
        let text: String = (files.iter())
            .map(|it| fs::read_to_string(it).unwrap_or_default())
            .collect();
        let lines = text.split_inclusive('\n').filter(|it| it.ends_with('\n'));
        let messages = self.nats.messages("waltee_bus");
        [
            lines.map(|it| serde_json::from_str(it).unwrap()).collect(),
            (messages
                .iter()
                .map(|it| serde_json::from_slice(&it.body).unwrap()))
            .collect(),
        ]
    }

    /// Waits for the last of `ids` at the audit table and the feeds, each of which must then have these alone.
    #[track_caller]
    pub fn assert_logged(&self, ids: &[u64]) {
        let sql = "SELECT new_row->>'id' FROM waltee.history \
            WHERE table_name = 'docket' AND operation = 'insert' ORDER BY lsn, ordinal";
        let inserted = |lines: Vec<Value>| -> Vec<u64> {
            let ours = lines.iter().filter(|it| it["new"]["entry"].is_string());
            ours.filter_map(|it| it["new"]["id"].as_u64()).collect()
        };
        let found = wait_for("the audit table and the feeds", || {
            let audit = numbers(&self.central.value(sql));
            let [file, nats] = (audit.last() == ids.last()).then(|| self.feeds().map(inserted))?;
            (file.last() == ids.last() && nats.last() == ids.last()).then_some([audit, file, nats])
        });
        assert_eq!(found, [ids; 3]);
    }

    /// Returns the text of an entry of `docket` as the audit table has it now, or why that cannot know.
    pub fn audited_entry(&self, id: u64) -> String {
        let sql = format!(
            "SELECT waltee.row_as_of('default', 'public.docket', '{id}', now()) ->> 'entry'"
        );
        wait_for("the trail to reach the present", || {
            let answer = self.central.connect().try_sql(&sql);
            let answer = answer.map_or_else(|error| error.to_string(), |rows| rows.text());
            Some(answer).filter(|it| !it.contains("reaches only to"))
        })
    }

    /// Returns the audit table's entries that concern the source as a whole.
    pub fn audited_breaks(&self) -> String {
        (self.central).value("SELECT operation FROM waltee.history WHERE table_name = ''")
    }

    /// Waits until the mirror and the subscriber have the rows of `primary`.
    #[track_caller]
    pub fn assert_mirrored(&self, primary: &Cluster) {
        let sql =
            "SELECT count(*), sum(hashtext(d::text)), (SELECT filed FROM tally) FROM docket d";
        let (expected, mut subscriber) = (primary.value(sql), self.subscriber());
        self.central.wait_for_value(sql, &expected);
        wait_until("the subscriber", || subscriber.value(sql) == expected);
    }
}
