//! Looking at the physical path from both ends: the primary's slot and waltee's files.

use std::fs;
use std::path::PathBuf;

use super::{Cluster, ClusterBuilder, Endpoint, Lsn, Waltee};

pub const MIB: u64 = 1 << 20;

impl Cluster {
    /// A cluster whose segments are of one [`MIB`], so that a test crosses many of them.
    pub fn with_small_segments() -> ClusterBuilder {
        Self::builder().initdb("--wal-segsize=1")
    }

    /// Writes rows whose WAL and decoded form each take about so many MiB.
    #[track_caller]
    pub fn write_filings(&self, mebibytes: u64) {
        self.sql("CREATE TABLE IF NOT EXISTS filing (id serial PRIMARY KEY, body text)");
        let insert = "INSERT INTO filing (body) \
            SELECT repeat(md5(random()::text), 32) FROM generate_series(1, 900)";
        let mut client = self.connect();
        for _ in 0..mebibytes {
            client.sql(insert);
        }
    }

    /// A digest of the rows that [`Self::write_filings`] wrote.
    #[track_caller]
    pub fn filings(&self) -> String {
        self.value("SELECT count(*) || ' ' || sum(hashtext(id || body)) FROM filing")
    }

    /// How far waltee has acknowledged this primary's WAL.
    #[track_caller]
    pub fn acknowledged(&self) -> Lsn {
        let query = "SELECT restart_lsn FROM pg_replication_slots WHERE slot_name = 'waltee'";
        Lsn::parse(&self.value(query))
    }

    /// Waits until waltee has acknowledged all that was written, and returns that position.
    #[track_caller]
    pub fn wait_until_acknowledged(&self) -> Lsn {
        let end = self.flush();
        let query = format!(
            "SELECT bool_or(flush_lsn >= pg_current_wal_flush_lsn() AND flush_lsn >= '{end}') \
             FROM pg_stat_replication JOIN pg_replication_slots ON pid = active_pid \
             WHERE slot_name = 'waltee'"
        );
        self.wait_for_value(&query, "t");
        end
    }

    /// The process ids of the walsenders.
    #[track_caller]
    pub fn walsenders(&self) -> Vec<String> {
        let pids = self.sql("SELECT pid FROM pg_stat_replication").text();
        pids.lines().map(Into::into).collect()
    }
}

impl Waltee {
    /// The segment files in the spool, by name.
    pub fn segments(&self) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.source_dir().join("wal")).unwrap();
        let paths = entries.map(|entry| entry.unwrap().path());
        let is_segment = |path: &PathBuf| path.file_stem().unwrap().len() == 24;
        let mut segments: Vec<_> = paths.filter(is_segment).collect();
        segments.sort();
        segments
    }

    /// Asserts that each segment in the spool is the primary's, as far as it goes.
    #[track_caller]
    pub fn assert_spool_matches(&self, primary: &Cluster) {
        for path in self.segments() {
            let original = primary.data().join("pg_wal");
            let ours = fs::read(&path).unwrap();
            let theirs = fs::read(original.join(path.file_stem().unwrap())).unwrap();
            let complete = path.extension().is_some() || ours.len() == theirs.len();
            assert!(complete && theirs.starts_with(&ours), "{path:?} differs");
        }
    }
}
