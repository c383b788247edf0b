//! A directory of SQL files as the workload of twin slots.
//!
//! Files named `*setup.sql` run first. Each other file then runs in its own copy of the database
//! that they leave, so that what one file breaks does not hide what the next would show.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::{env, fs};

use crate::support::*;

const OWN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/sql");
const TEMPLATE: &str = "workload";

/// `scripts/differential` names another directory in `WALTEE_SQL`. From 19 on, native decoding
/// also works if `WALTEE_WAL_LEVEL` is `replica`.
#[test]
fn sql_files_decode_as_natively() {
    let directory = env::var_os("WALTEE_SQL").map_or(OWN.into(), PathBuf::from);
    let mut differing = Vec::new();
    let wal_level = env::var("WALTEE_WAL_LEVEL").unwrap_or("logical".into());
    for major in server_majors() {
        let cluster = Cluster::builder()
            .major(major)
            .setting("wal_level", &wal_level);
        let run = Run::new(cluster, built_in_formats());
        differing.extend(run.compare(&directory, |_| true));
    }
    assert!(differing.is_empty(), "differences in {differing:#?}");
}

#[test]
fn sql_files_decode_as_wal2json_does() {
    let version = |number| {
        (Format::new("wal2json").option("format-version", number))
            .option("include-xids", "on")
            .option("include-timestamp", "on")
            .option("include-lsn", "on")
    };
    let formats = vec![version("1"), version("2").option("include-pk", "on")];
    let run = Run::new(Cluster::builder().wal2json(), formats);
    assert_eq!(run.compare(Path::new(OWN), |_| true), [""; 0]);
}

#[test]
fn small_segments_with_checksums_and_pglz_images() {
    let cluster = Cluster::builder().major(majors()[0]);
    let cluster = cluster.initdb("--wal-segsize=1").initdb("--data-checksums");
    assert_storage_is_read(cluster.setting("wal_compression", "on"));
}

#[test]
fn large_segments_and_lz4_images() {
    let cluster = Cluster::builder().initdb("--wal-segsize=64");
    assert_storage_is_read(cluster.setting("wal_compression", "lz4"));
}

#[test]
fn no_checksums_and_zstd_images() {
    let mut cluster = Cluster::builder().setting("wal_compression", "zstd");
    if majors().iter().any(|&major| major >= 18) {
        cluster = cluster.initdb("--no-data-checksums");
    }
    assert_storage_is_read(cluster);
}

/// Runs the files that depend most on how pages and WAL are stored.
fn assert_storage_is_read(cluster: ClusterBuilder) {
    let chosen = |name: &str| ["setup.sql", "dml.sql", "rewrites.sql"].contains(&name);
    let run = Run::new(cluster, vec![Format::test_decoding()]);
    assert_eq!(run.compare(Path::new(OWN), chosen), [""; 0]);
}

fn built_in_formats() -> Vec<Format> {
    let pgoutput = Format::pgoutput("everything").option("messages", "on");
    vec![Format::test_decoding(), pgoutput]
}

struct Run {
    waltee: Waltee,
    primary: Cluster,
    formats: Vec<Format>,
}

impl Run {
    fn new(cluster: ClusterBuilder, formats: Vec<Format>) -> Self {
        let primary = cluster.start();
        primary.sql(&format!("CREATE DATABASE {TEMPLATE}"));
        // To publish updates and deletes would forbid them on tables with no key.
        (primary.login().database(TEMPLATE).connect()).sql(
            "CREATE PUBLICATION everything FOR ALL TABLES WITH (publish = 'insert, truncate')",
        );
        let waltee = Waltee::start(&primary);
        Self {
            waltee,
            primary,
            formats,
        }
    }

    /// Prints a line for each file, and returns those that differ.
    fn compare(mut self, directory: &Path, chosen: impl Fn(&str) -> bool) -> Vec<String> {
        let mut names: Vec<_> = (fs::read_dir(directory).unwrap())
            .map(|entry| entry.unwrap().file_name().into_string().unwrap())
            .filter(|name| name.ends_with(".sql") && chosen(name))
            .collect();
        names.sort_by_key(|name| (!name.ends_with("setup.sql"), name.clone()));

        let (major, mut total, mut differing) = (self.primary.major, 0, Vec::new());
        for (number, name) in names.iter().enumerate() {
            let mut database = TEMPLATE.to_owned();
            if !name.ends_with("setup.sql") {
                database = format!("file_{number}");
                (self.primary).sql(&format!("CREATE DATABASE {database} TEMPLATE {TEMPLATE}"));
            }
            let compare = || self.compare_file(&directory.join(name), &database);
            let outcome = catch_unwind(AssertUnwindSafe(compare));
            match outcome.unwrap_or_else(|_| Err("see the panic above".into())) {
                Ok(count) => {
                    println!("{major} {name}: {count} messages agree");
                    total += count;
                }
                Err(report) => {
                    println!("{major} {name} DIFFERS: {report}");
                    differing.push(format!("{major} {name}"));
                    self = self.with_new_waltee();
                }
            }
            if database != TEMPLATE {
                // What a file leaves behind, such as a subscription, may prevent this.
                let drop = format!("DROP DATABASE {database} (FORCE)");
                let _ = self.primary.connect().try_sql(&drop);
            }
        }
        let (files, bad) = (names.len(), differing.len());
        println!("PostgreSQL {major}: {total} messages agree; {bad} of {files} files differ");
        assert!(total > 0 || bad > 0, "there was nothing to compare");
        differing
    }

    fn compare_file(&self, file: &Path, database: &str) -> Result<usize, String> {
        let all_twins: Vec<_> = (self.formats.iter())
            .map(|format| format.clone().database(database))
            .map(|format| Twins::new(&self.primary, &self.waltee, format))
            .collect();
        self.execute(file, database);

        let (mut count, mut reports) = (0, Vec::new());
        for mut twins in all_twins {
            let mut comparison = twins.open();
            match comparison.catch_up(|unit| count += unit.messages.len()) {
                Ok(()) => {
                    comparison.finish();
                    twins.drop_slots();
                }
                Err(report) => reports.push(report),
            }
        }
        match reports.is_empty() {
            true => Ok(count),
            false => Err(reports.join("\n")),
        }
    }

    /// Our own files must run without error. Others may well be tests of errors.
    fn execute(&self, file: &Path, database: &str) {
        let (mut psql, scratch) = (self.primary.psql(), scratch());
        psql.current_dir(&scratch)
            .args(["-o/dev/null", "-d", database]);
        psql.env("PGOPTIONS", "-c statement_timeout=60s");
        psql.arg("-f").arg(file);
        if file.starts_with(OWN) {
            run(psql.arg("-vON_ERROR_STOP=1"));
        } else {
            psql.output().unwrap();
        }

        // A transaction left prepared would keep the next slots from being created.
        let mut client = self.primary.login().database(database).connect();
        let endings = "SELECT format('COMMIT PREPARED %L', gid) FROM pg_prepared_xacts";
        for ending in client.value(endings).lines() {
            client.sql(ending);
        }
    }

    /// Starts afresh, since the decoder may have stopped.
    fn with_new_waltee(mut self) -> Self {
        let log = self.waltee.log();
        let trouble = |line: &&str| ["WARN", "ERROR", "panic"].iter().any(|w| line.contains(w));
        for line in log.lines().filter(trouble).take(5) {
            println!("  waltee's log: {line}");
        }
        drop(self.waltee);
        (self.primary).wait_for_value(
            "SELECT count(*) FROM pg_replication_slots WHERE active",
            "0",
        );
        (self.primary).sql("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots");
        self.waltee = Waltee::start(&self.primary);
        self
    }
}
