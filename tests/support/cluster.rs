//! Throwaway PostgreSQL clusters.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{Seek, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::signal::Signal;

use super::postgres::Server;
use super::{Client, Endpoint, Error, Installation, Lsn, Rows, run, wait_until};

pub const MAJORS: [u32; 6] = [14, 15, 16, 17, 18, 19];
pub const OLDEST: u32 = MAJORS[0];
/// The newest major whose client programs can be installed too.
pub const NEWEST: u32 = 18;
/// The newest major of all.
pub const NEWEST_SERVER: u32 = MAJORS[MAJORS.len() - 1];

const SETTINGS: &[(&str, &str)] = &[
    ("max_prepared_transactions", "16"),
    ("max_replication_slots", "64"),
    ("max_wal_senders", "16"),
    ("wal_init_zero", "off"),
    ("wal_receiver_status_interval", "1s"),
    ("wal_retrieve_retry_interval", "100ms"),
];

/// The majors on which version-dependent tests run: `WALTEE_MAJORS`, or the oldest and newest.
pub fn majors() -> Vec<u32> {
    chosen_or([OLDEST, NEWEST])
}

/// As [`majors`], for tests that need no client program but psql, pgbench and pg_recvlogical.
pub fn server_majors() -> Vec<u32> {
    chosen_or([OLDEST, NEWEST_SERVER])
}

fn chosen_or(usual: [u32; 2]) -> Vec<u32> {
    match std::env::var("WALTEE_MAJORS") {
        Ok(list) => (list.split([' ', ',']).filter(|major| !major.is_empty()))
            .map(|major| major.parse().expect("WALTEE_MAJORS lists numbers"))
            .collect(),
        Err(_) => usual.into(),
    }
}

/// The programs of one major.
#[track_caller]
pub fn installation(major: u32) -> Installation {
    (Installation::all(major).next()).unwrap_or_else(|| {
        panic!("PostgreSQL {major} is not installed: run scripts/install-postgres {major}")
    })
}

/// A cluster that is yet to start.
pub struct ClusterBuilder {
    major: u32,
    installation: Option<Installation>,
    initdb: Vec<String>,
    settings: Vec<(String, String)>,
    fresh: bool,
}

impl ClusterBuilder {
    pub fn major(mut self, major: u32) -> Self {
        self.major = major;
        self
    }

    pub fn setting(mut self, name: &str, value: &str) -> Self {
        self.settings.push((name.into(), value.into()));
        self
    }

    /// Adds an option for `initdb`, such as `--wal-segsize=1`.
    pub fn initdb(mut self, option: &str) -> Self {
        self.initdb.push(option.into());
        self
    }

    /// Gives the cluster its own system identifier. Others are copies of a cached one.
    pub fn fresh(mut self) -> Self {
        self.fresh = true;
        self
    }

    /// Chooses the newest server that has the wal2json plugin.
    #[track_caller]
    pub fn wal2json(mut self) -> Self {
        let has_plugin = |found: &Installation| {
            let places = ["../lib/wal2json.so", "../lib/postgresql/wal2json.so"];
            places.iter().any(|place| found.bin.join(place).exists())
        };
        let (major, found) = (MAJORS.into_iter().rev())
            .find_map(|major| Some((major, Installation::all(major).find(has_plugin)?)))
            .expect("no PostgreSQL has wal2json: run scripts/install-postgres wal2json");
        let known = run(found.command("postgres").arg("--describe-config"));
        (self.major, self.installation) = (major, Some(found));
        match known.contains("output_plugin_libraries") {
            true => self.setting("output_plugin_libraries", "pgoutput,test_decoding,wal2json"),
            false => self,
        }
    }

    #[track_caller]
    pub fn start(self) -> Cluster {
        let mut cluster = self.create();
        cluster.start_again();
        cluster
    }

    #[track_caller]
    fn create(self) -> Cluster {
        let programs = (self.installation).unwrap_or_else(|| installation(self.major));
        let server = Server::new(programs).unwrap();
        match self.fresh {
            true => server.initdb(&self.initdb).unwrap(),
            false => initdb_from_cache(&server, &self.initdb),
        }
        server.configure(SETTINGS).unwrap();
        server.configure(&self.settings).unwrap();
        let major = self.major;
        Cluster { server, major }
    }
}

/// A running cluster that trusts loopback, with the superuser and database `postgres`.
pub struct Cluster {
    server: Server,
    pub major: u32,
}

impl Endpoint for Cluster {
    fn port(&self) -> u16 {
        self.server.port.number
    }
}

impl Cluster {
    /// A primary of the newest of the [`majors`], at `wal_level = logical`.
    #[track_caller]
    pub fn start() -> Self {
        Self::builder().start()
    }

    /// Starts a server on a copy of a stopped cluster's data directory.
    #[track_caller]
    pub fn start_copy_of(data: &Path) -> Self {
        let version = fs::read_to_string(data.join("PG_VERSION")).unwrap();
        let major = version.trim().parse().unwrap();
        let server = Server::new(installation(major)).unwrap();
        copy_tree(data, &server.data(), &|path| {
            server.hand_over(path).unwrap();
        });
        let mut cluster = Self { server, major };
        cluster.start_again();
        cluster
    }

    pub fn builder() -> ClusterBuilder {
        ClusterBuilder {
            major: majors().into_iter().max().unwrap_or(NEWEST),
            installation: None,
            initdb: vec!["--auth=trust".into()],
            settings: Vec::new(),
            fresh: false,
        }
    }

    /// Runs [`Client::sql`] on a new connection.
    #[track_caller]
    pub fn sql(&self, sql: &str) -> Rows {
        self.connect().sql(sql)
    }

    /// Runs [`Client::value`] on a new connection.
    #[track_caller]
    pub fn value(&self, sql: &str) -> String {
        self.connect().value(sql)
    }

    /// Runs statements one by one through psql, up to the first error.
    #[track_caller]
    pub fn script(&self, sql: &str) -> String {
        let mut input = tempfile::tempfile().unwrap();
        input.write_all(sql.as_bytes()).unwrap();
        input.rewind().unwrap();
        run(self.psql().args(["-vON_ERROR_STOP=1", "-f-"]).stdin(input))
    }

    /// Waits until a query gives `expected`, as [`Rows::text`]. Errors count as "not yet".
    #[track_caller]
    pub fn wait_for_value(&self, sql: &str, expected: &str) {
        let mut client = self.connect();
        wait_until(&format!("{sql} to give {expected:?}"), || {
            client
                .try_sql(sql)
                .is_ok_and(|rows| rows.text() == expected)
        });
    }

    /// Flushes all WAL written so far, and returns a position just past it.
    #[track_caller]
    pub fn flush(&self) -> Lsn {
        flush(self)
    }

    /// One of PostgreSQL's client programs, with `PG*` variables that point to this cluster.
    pub fn program(&self, program: &str) -> Command {
        self.program_for(self, program)
    }

    /// One of this cluster's client programs, pointed to another server, such as waltee.
    pub fn program_for(&self, server: &impl Endpoint, program: &str) -> Command {
        aim(self.server.installation.command(program), server)
    }

    /// One of the programs that work on the data directory, run as its owner.
    pub fn server_program(&self, program: &str) -> Command {
        self.server.command(program)
    }

    /// A quiet psql that prints bare values.
    pub fn psql(&self) -> Command {
        let mut psql = self.program("psql");
        psql.arg("-XqAt").env("PGCLIENTENCODING", "UTF8");
        psql
    }

    /// A running standby, made by `pg_basebackup -R` from `upstream`: this cluster, or waltee.
    #[track_caller]
    pub fn standby(&self, upstream: &impl Endpoint) -> Self {
        let mut standby = match self.server.installation.has("pg_basebackup") {
            true => self.backup(upstream, &["--write-recovery-conf"]),
            false => self.standby_by_command(upstream),
        };
        standby.start_again();
        standby
    }

    /// A base backup from `upstream` that has not been started.
    #[track_caller]
    pub fn backup(&self, upstream: &impl Endpoint, options: &[&str]) -> Self {
        let server = Server::new(self.server.installation.clone()).unwrap();
        let mut backup = aim(server.command("pg_basebackup"), upstream);
        backup.args(["--checkpoint=fast", "--no-sync", "--pgdata"]);
        run(backup.arg(server.data()).args(options));
        let major = self.major;
        Self { server, major }
    }

    /// Runs `pg_upgrade` on this stopped cluster. The new one is stopped too, and has this one's port.
    #[track_caller]
    pub fn upgrade(&mut self, mut new: ClusterBuilder, options: &[&str]) -> Self {
        if self.major < 18 && new.major >= 18 {
            new = new.initdb("--no-data-checksums");
        }
        let mut new = new.create();
        if new.server.installation.has("pg_upgrade") {
            let mut upgrade = new.server_program("pg_upgrade");
            upgrade.args(["--username=postgres"]).args(options);
            upgrade.args((new.major >= 15).then_some("--no-sync"));
            upgrade.arg("-b").arg(&self.server.installation.bin);
            run(upgrade.arg("-d").arg(self.data()).arg("-D").arg(new.data()));
        } else {
            assert_eq!(options, [""; 0], "these need the real pg_upgrade");
            super::upgrade::upgrade(self, &new);
        }
        new.swap_ports(self);
        new
    }

    /// Both clusters must be stopped.
    pub fn swap_ports(&mut self, other: &mut Self) {
        std::mem::swap(&mut self.server.port, &mut other.server.port);
    }

    /// Waits until this standby has replayed all that `primary` has written.
    #[track_caller]
    pub fn catch_up_with(&self, primary: &Self) {
        let end = primary.flush();
        self.wait_for_value(&format!("SELECT pg_last_wal_replay_lsn() >= '{end}'"), "t");
    }

    #[track_caller]
    pub fn promote(&self) {
        assert_eq!(self.value("SELECT pg_promote()"), "t");
    }

    /// Changes a setting and reloads. Some settings also take a [`Self::restart`].
    #[track_caller]
    pub fn set(&self, name: &str, value: &str) {
        let value = value.replace('\'', "''");
        self.sql(&format!("ALTER SYSTEM SET {name} = '{value}'"));
        self.reload();
    }

    /// Puts lines at the top of `pg_hba.conf` and reloads.
    #[track_caller]
    pub fn hba(&self, lines: &str) {
        let path = self.data().join("pg_hba.conf");
        let rest = fs::read_to_string(&path).unwrap();
        fs::write(path, format!("{lines}\n{rest}")).unwrap();
        self.reload();
    }

    /// Shuts down cleanly.
    pub fn stop(&mut self) {
        self.server.stop(Signal::SIGINT).unwrap();
    }

    /// Stops with no checkpoint, losing the WAL that is only in memory.
    pub fn crash(&mut self) {
        self.server.stop(Signal::SIGQUIT).unwrap();
    }

    /// Starts after a stop or a crash, on the same port.
    #[track_caller]
    pub fn start_again(&mut self) {
        self.server.start().unwrap();
    }

    #[track_caller]
    pub fn restart(&mut self) {
        self.stop();
        self.start_again();
    }

    /// The data directory.
    pub fn data(&self) -> PathBuf {
        self.server.data()
    }

    /// A new directory that the server may write to: for a tablespace, or an archive.
    pub fn directory(&self, name: &str) -> PathBuf {
        let path = self.server.home.path().join(name);
        make_directory(&path);
        self.server.hand_over(&path).unwrap();
        path
    }

    /// Writes a file into the data directory, private to the server's user.
    pub fn write_file(&self, name: &str, contents: impl AsRef<[u8]>) {
        use std::os::unix::fs::PermissionsExt;
        let path = self.data().join(name);
        fs::write(&path, contents).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o600)).unwrap();
        self.server.hand_over(&path).unwrap();
    }

    pub fn log(&self) -> String {
        self.server.log()
    }

    /// Does what `pg_basebackup --write-recovery-conf` does, for a cluster with no tablespaces.
    #[track_caller]
    fn standby_by_command(&self, upstream: &impl Endpoint) -> Self {
        let (mut client, mut archive) = (upstream.physical(), tempfile::tempfile().unwrap());
        (client.send(b'Q', b"BASE_BACKUP (CHECKPOINT 'fast', WAL, WAIT false)\0")).unwrap();
        loop {
            match client.receive().unwrap() {
                (b'd', body) if body[0] == b'd' => archive.write_all(&body[1..]).unwrap(),
                (b'E', body) => panic!("{}", Error::parse(&body)),
                (b'Z', _) => break,
                _ => {}
            }
        }
        archive.rewind().unwrap();
        let (server, major) = (
            Server::new(self.server.installation.clone()).unwrap(),
            self.major,
        );
        let standby = Self { server, major };
        run(Command::new("tar")
            .arg("-xC")
            .arg(standby.directory("data"))
            .stdin(archive));
        standby.write_file("standby.signal", "");
        let settings = fs::read_to_string(standby.data().join("postgresql.auto.conf")).unwrap();
        let settings = format!("{settings}primary_conninfo = '{}'\n", upstream.conninfo());
        standby.write_file("postgresql.auto.conf", settings);
        standby
    }

    /// Reloads, and waits until new connections see the result.
    #[track_caller]
    fn reload(&self) {
        let mut client = self.connect();
        let before = client.value("SELECT pg_conf_load_time()");
        client.sql("SELECT pg_reload_conf()");
        wait_until("the configuration to be reloaded", || {
            client.value("SELECT pg_conf_load_time()") != before
        });
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        let name = format!("PostgreSQL {} on port {}", self.major, self.port());
        super::show_log_if_failing(&name, || self.log());
    }
}

/// A restore point is a record that no plugin shows, and committing an xid after it flushes it.
#[track_caller]
pub(super) fn flush(primary: &impl Endpoint) -> Lsn {
    let mut client: Client = primary.connect();
    let result = client.sql(
        "SET synchronous_commit = local; SET log_min_messages = fatal;
         SELECT pg_catalog.pg_create_restore_point('flush') AS lsn, pg_catalog.pg_current_xact_id()",
    );
    Lsn::parse(result.get("lsn").unwrap())
}

pub(super) fn aim(mut command: Command, server: &impl Endpoint) -> Command {
    command.env("PGHOST", "127.0.0.1");
    command.env("PGPORT", server.port().to_string());
    command.envs([("PGUSER", "postgres"), ("PGDATABASE", "postgres")]);
    command
}

/// Copying a data directory is several times cheaper than `initdb`.
fn initdb_from_cache(server: &Server, options: &[String]) {
    let program = server.installation.bin.join("postgres");
    let installed = fs::metadata(&program).unwrap().modified().unwrap();
    let mut key = DefaultHasher::new();
    let runner = include_str!("../../src/cli/demo/postgres.rs");
    (program, installed, options, runner).hash(&mut key);

    let cache = Path::new(env!("CARGO_TARGET_TMPDIR"));
    fs::create_dir_all(cache).unwrap();
    let template = cache.join(format!("initdb-{:016x}", key.finish()));
    let lock = File::create(template.with_extension("lock")).unwrap();
    lock.lock().unwrap();
    if template.exists() {
        drop(lock);
        copy_tree(&template, &server.data(), &|path| {
            server.hand_over(path).unwrap();
        });
    } else {
        server.initdb(options).unwrap();
        let staging = tempfile::tempdir_in(cache).unwrap();
        let copy = staging.path().join("data");
        copy_tree(&server.data(), &copy, &|_| {});
        fs::rename(copy, template).unwrap();
    }
}

/// Copies a directory but for its sockets, and calls `created` for each new path.
pub fn copy_tree(from: &Path, to: &Path, created: &dyn Fn(&Path)) {
    if from.is_dir() {
        make_directory(to);
        for entry in fs::read_dir(from).unwrap() {
            let name = entry.unwrap().file_name();
            copy_tree(&from.join(&name), &to.join(&name), created);
        }
    } else if from.is_file() {
        fs::copy(from, to).unwrap();
    } else {
        return;
    }
    created(to);
}

fn make_directory(path: &Path) {
    fs::DirBuilder::new().mode(0o700).create(path).unwrap();
}
