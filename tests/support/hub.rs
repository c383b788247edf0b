//! The central site: one waltee with several sources, a standby of each, and a database to merge
//! them into.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use nix::sys::signal::Signal;
use tempfile::TempDir;

use super::{Cluster, Endpoint, Port, Process, scratch, wait_for, wait_until, waltee_command};

const NAMES: [&str; 3] = ["dane", "rock", "sauk"];

pub struct Hub {
    process: Option<Process>,
    pub counties: Vec<County>,
    pub central: Cluster,
    /// More keys at the top, those for every source, and the sections after, for the next start.
    pub top_keys: String,
    pub source_keys: String,
    pub sections: String,
    home: TempDir,
}

/// A source. As an endpoint, it is waltee's port for it.
pub struct County {
    pub name: &'static str,
    pub primary: Cluster,
    pub standby: Option<Cluster>,
    port: Port,
}

impl Endpoint for County {
    fn port(&self) -> u16 {
        self.port.number
    }
}

impl Hub {
    /// A hub that is not running, with sources named `dane`, `rock` and `sauk`.
    pub fn new(primaries: impl IntoIterator<Item = Cluster>, central: Cluster) -> Self {
        let county = |(name, primary)| County {
            name,
            primary,
            standby: None,
            port: Port::reserve().unwrap(),
        };
        Self {
            process: None,
            counties: NAMES.into_iter().zip(primaries).map(county).collect(),
            central,
            top_keys: String::new(),
            source_keys: String::new(),
            sections: String::new(),
            home: scratch(),
        }
    }

    /// Gives each source a standby that streams from waltee, and leaves waltee stopped.
    pub fn with_standbys(mut self) -> Self {
        self.start();
        for county in &mut self.counties {
            let standby = county.primary.standby(&*county);
            standby.set("hot_standby_feedback", "on");
            standby.set("wal_retrieve_retry_interval", "100ms");
            county.standby = Some(standby);
        }
        self.stop();
        self
    }

    /// Adds a target in the central database, with these keys beside the usual ones.
    pub fn add_target(&mut self, name: &str, keys: &str) {
        let conninfo = self.central.conninfo();
        self.sections += &format!(
            "[targets.{name}]\nkind = 'postgres'\nconninfo = '{conninfo}'\ndatabase = 'postgres'\n{keys}\n"
        );
    }

    pub fn data_dir(&self) -> PathBuf {
        self.home.path().join("data")
    }

    /// Writes the present settings to their file.
    pub fn config_file(&self) -> PathBuf {
        let mut config = format!("data_dir = 'data'\n{}\n", self.top_keys);
        for county in &self.counties {
            let (name, primary, port) = (county.name, county.primary.conninfo(), county.port());
            config += &format!(
                "[sources.{name}]\nprimary = '{primary}'\nlisten = '127.0.0.1:{port}'\ntrust_loopback = true\n{}\n",
                self.source_keys
            );
            if let Some(standby) = &county.standby {
                config += &format!("standby = '{}'\n", standby.conninfo());
            }
        }
        let file = self.home.path().join("waltee.toml");
        fs::write(&file, config + &self.sections).unwrap();
        file
    }

    /// The `waltee run` command for the present settings.
    pub fn command(&self) -> Command {
        let mut command = waltee_command();
        command.args(["run", "--config"]).arg(self.config_file());
        command
    }

    pub fn spawn(&mut self) {
        self.process = Some(Process::spawn(&mut self.command()));
    }

    /// Starts waltee, and waits until every source is decoded.
    #[track_caller]
    pub fn start(&mut self) {
        self.spawn();
        for county in &self.counties {
            let command =
                "CREATE_REPLICATION_SLOT probe TEMPORARY LOGICAL test_decoding NOEXPORT_SNAPSHOT";
            wait_until("waltee to serve", || {
                assert!(self.process.as_mut().unwrap().is_running(), "waltee exited");
                let client = county.login().logical().try_connect();
                client.is_ok_and(|mut client| client.try_sql(command).is_ok())
            });
        }
    }

    #[track_caller]
    pub fn stop(&mut self) {
        let mut process = self.process.take().unwrap();
        process.signal(Signal::SIGTERM);
        process.success();
    }

    /// `kill -9`.
    #[track_caller]
    pub fn kill(&mut self) {
        assert!(
            self.process.take().unwrap().is_running(),
            "waltee had exited"
        );
    }

    pub fn process(&self) -> &Process {
        self.process.as_ref().unwrap()
    }

    /// `waltee target` with these words.
    pub fn target(&self, words: &str) -> Command {
        let mut command = waltee_command();
        command.arg("target").args(words.split(' '));
        command.arg("--data-dir").arg(self.data_dir());
        command
    }

    /// The line of `waltee target show` for a target and a source, once waltee has one.
    pub fn show(&self, target: &str, source: &str) -> String {
        let words = format!("show {target} --source {source}");
        wait_for(&format!("waltee target {words}"), || {
            let shown = self.target(&words).output().unwrap().stdout;
            Some(String::from_utf8(shown).unwrap().lines().nth(1)?.to_owned())
        })
    }

    /// Waits until the line for a target and a source contains `text`, and returns it.
    #[track_caller]
    pub fn wait_for_state(&self, target: &str, source: &str, text: &str) -> String {
        wait_for(&format!("{target} to show {text:?} for {source}"), || {
            let line = self.show(target, source);
            let stuck = line.contains("stopped:") && !text.starts_with("stopped");
            assert!(!stuck, "{line}");
            line.contains(text).then_some(line)
        })
    }

    /// Waits until a stop has ended by itself.
    #[track_caller]
    pub fn wait_until_going(&self, target: &str, source: &str) {
        wait_until("the stop to end", || {
            !self.show(target, source).contains("stopped:")
        });
    }

    /// Waits until the target has all that `county` has committed, and no copy to make.
    #[track_caller]
    pub fn settle_one(&self, target: &str, county: &County) {
        let (end, name) = (county.primary.flush(), county.name);
        let done = format!(
            "SELECT lsn >= '{end}' AND NOT EXISTS (SELECT FROM waltee.tables t \
                WHERE (t.target, t.source) = (p.target, p.source) AND state IN ('copying', 'resuming')) \
            FROM waltee.positions p WHERE target = '{target}' AND source = '{name}'"
        );
        wait_until(&format!("{target} to catch up with {name}"), || {
            self.wait_for_state(target, name, "streaming");
            self.central.sql(&done).text() == "t" && self.show(target, name).contains("streaming")
        });
    }

    #[track_caller]
    pub fn settle(&self, target: &str) {
        for county in &self.counties {
            self.settle_one(target, county);
        }
    }

    /// Checks that each county has exactly its own rows in a table that is merged by `county`.
    #[track_caller]
    pub fn assert_merged(&self, table: &str, columns: &str) {
        for county in &self.counties {
            let digest = |cluster: &Cluster, condition: &str| {
                let rows =
                    format!("SELECT ROW({columns})::text AS r FROM {table} WHERE {condition}");
                let all = "string_agg(r, ' ' ORDER BY r COLLATE \"C\")";
                let sql = format!("SELECT count(*), left({all}, 300), md5({all}) FROM ({rows}) t");
                cluster.sql(&sql).text()
            };
            let (name, expected) = (county.name, digest(&county.primary, "true"));
            let found = digest(&self.central, &format!("county = '{name}'"));
            assert_eq!(found, expected, "{table} of {name}");
        }
    }
}
