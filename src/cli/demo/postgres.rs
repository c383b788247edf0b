//! Finds PostgreSQL's programs and runs throwaway servers.
//!
//! The tests and benchmarks include this file by its path, so it uses nothing else of the crate.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, Uid, User};
use socket2::{Domain, Socket, Type};
use tempfile::TempDir;

const START_TIMEOUT: Duration = Duration::from_secs(120);

/// The programs of one major version.
#[derive(Clone, Debug)]
pub struct Installation {
    /// The directory that holds `postgres`, `initdb`, `psql` and the rest.
    pub bin: PathBuf,
}

impl Installation {
    /// Returns every installation of `major`, best first. `scripts/install-postgres` looks in
    /// the same places.
    pub fn all(major: u32) -> impl Iterator<Item = Self> {
        let path: Vec<_> = env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect();
        roots()
            .map(move |root| root.join(major.to_string()).join("bin"))
            .chain(path)
            .map(|bin| Self { bin })
            .filter(move |found| found.has("initdb") && found.major() == Some(major))
    }

    /// Returns whether it has a program. Some packages hold only the server.
    pub fn has(&self, program: &str) -> bool {
        self.bin.join(program).exists()
    }

    /// Returns a command for one of the programs, without the caller's `PG*` variables.
    pub fn command(&self, program: &str) -> Command {
        let mut command = command(self.bin.join(program));
        command.env("LC_ALL", "C");
        command
    }

    fn major(&self) -> Option<u32> {
        let version = run(self.command("postgres").arg("--version")).ok()?;
        let mut numbers = version.split(|c: char| !c.is_ascii_digit());
        numbers.find_map(|number| number.parse().ok())
    }
}

/// A loopback port that stays free for one server, across its restarts too.
///
/// Linux hands out no port that is bound, yet lets a second socket listen on it if both set
/// `SO_REUSEADDR`, as servers do. Elsewhere the port is merely free at first.
pub struct Port {
    /// The port's number.
    pub number: u16,
    _reservation: Option<Socket>,
}

impl Port {
    /// Takes a port from the operating system.
    pub fn reserve() -> Result<Self> {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
        socket.set_reuse_address(true)?;
        socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into())?;
        let address = socket.local_addr()?.as_socket();
        Ok(Self {
            number: address.context("a TCP socket has no port")?.port(),
            _reservation: cfg!(target_os = "linux").then_some(socket),
        })
    }
}

/// A server in a temporary directory. Dropping it stops the server and removes the directory.
pub struct Server {
    /// The programs that run the server.
    pub installation: Installation,
    /// The port that the server listens on.
    pub port: Port,
    /// Holds the data directory and the log, and belongs to the server's user.
    pub home: TempDir,
    /// The user that runs the server if this process is root's, since PostgreSQL refuses root.
    user: Option<User>,
    postmaster: Option<Child>,
}

impl Server {
    /// Prepares a server whose data directory is yet to be made, by `initdb` or a base backup.
    pub fn new(installation: Installation) -> Result<Self> {
        let user = Uid::effective().is_root().then(unprivileged_user);
        let mut parent = env::temp_dir();
        if user.is_some() && !parent.ancestors().all(anyone_may_enter) {
            parent = "/tmp".into();
        }
        let server = Self {
            installation,
            port: Port::reserve()?,
            home: tempfile::Builder::new()
                .prefix("waltee-postgres-")
                .permissions(fs::Permissions::from_mode(0o700))
                .tempdir_in(parent)?,
            user: user.transpose()?,
            postmaster: None,
        };
        server.hand_over(server.home.path())?;
        Ok(server)
    }

    /// Returns the data directory.
    pub fn data(&self) -> PathBuf {
        self.home.path().join("data")
    }

    /// Returns what the server has logged.
    pub fn log(&self) -> String {
        let log = fs::read(self.home.path().join("log")).unwrap_or_default();
        String::from_utf8_lossy(&log).into_owned()
    }

    /// Gives a file or directory to the server's user.
    pub fn hand_over(&self, path: &Path) -> Result<()> {
        if let Some(user) = &self.user {
            nix::unistd::chown(path, Some(user.uid), Some(user.gid))?;
        }
        Ok(())
    }

    /// Returns a command for one of PostgreSQL's programs, run as the server's user.
    pub fn command(&self, program: &str) -> Command {
        let mut command = self.installation.command(program);
        command.current_dir(self.home.path());
        if let Some(user) = &self.user {
            command.uid(user.uid.as_raw()).gid(user.gid.as_raw());
            command.env("HOME", self.home.path());
        }
        command
    }

    /// Makes the data directory, with the superuser `postgres`. `options` override the defaults.
    pub fn initdb(&self, options: &[impl AsRef<OsStr>]) -> Result<()> {
        let mut initdb = self.command("initdb");
        initdb.args(["--no-sync", "--username=postgres"]);
        initdb.args(["--locale=C", "--encoding=UTF8"]).args(options);
        run(initdb.arg(self.data()))?;
        self.configure(&[
            ("listen_addresses", "127.0.0.1"),
            ("unix_socket_directories", ""),
            ("wal_level", "logical"),
            ("timezone", "UTC"),
            ("fsync", "off"),
            ("shared_buffers", "16MB"),
        ])
    }

    /// Adds to `postgresql.conf`, where the last line for a setting wins.
    pub fn configure(&self, settings: &[(impl AsRef<str>, impl AsRef<str>)]) -> Result<()> {
        let path = self.data().join("postgresql.conf");
        let mut file = File::options().append(true).open(path)?;
        for (name, value) in settings {
            let value = value.as_ref().replace('\'', "''");
            writeln!(file, "{} = '{value}'", name.as_ref())?;
        }
        Ok(())
    }

    /// Starts the server and waits until it takes connections.
    pub fn start(&mut self) -> Result<()> {
        ensure!(self.postmaster.is_none(), "the server is running already");
        let log = self.home.path().join("log");
        let log = File::options().create(true).append(true).open(log)?;
        let mut postgres = self.command("postgres");
        postgres.arg("-D").arg(self.data());
        // This sets the port, and also keeps SQL that connects to "the default server" at home.
        postgres.env("PGPORT", self.port.number.to_string());
        postgres.env("PGHOST", "127.0.0.1");
        postgres.stdout(log.try_clone()?).stderr(log);
        let pid_file = self.data().join("postmaster.pid");
        let postmaster = self.postmaster.insert(postgres.spawn()?);

        let deadline = Instant::now() + START_TIMEOUT;
        while postmaster.try_wait()?.is_none() && Instant::now() < deadline {
            let status = fs::read_to_string(&pid_file).unwrap_or_default();
            let ours = status.lines().next() == Some(&postmaster.id().to_string());
            if ours && status.lines().any(|line| line.trim() == "ready") {
                return Ok(());
            }
            thread::sleep(Duration::from_millis(10));
        }
        bail!("PostgreSQL did not start:\n{}", self.log())
    }

    /// Stops the server if it runs: `SIGINT` cleanly, `SIGQUIT` as in a crash.
    pub fn stop(&mut self, signal: Signal) -> Result<()> {
        match self.postmaster.take() {
            Some(mut postmaster) => end(&mut postmaster, signal),
            None => Ok(()),
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // Nobody is left to tell, and a postmaster that loses its directory exits by itself.
        let _ = self.stop(Signal::SIGQUIT);
    }
}

/// Returns the directories that may hold a prefix for each major.
pub fn roots() -> impl Iterator<Item = PathBuf> {
    let home_cache = env::home_dir().map(|home| home.join(".cache"));
    let cache = env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    let roots = [
        env::var_os("WALTEE_POSTGRES").map(PathBuf::from),
        Some("/opt/waltee-postgres".into()),
        cache.or(home_cache).map(|dir| dir.join("waltee-postgres")),
        Some("/usr/lib/postgresql".into()),
    ];
    roots.into_iter().flatten()
}

/// Returns a command with no input and without the caller's `PG*` variables.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    for (name, _) in env::vars_os() {
        if name.as_encoded_bytes().starts_with(b"PG") {
            command.env_remove(name);
        }
    }
    command.stdin(Stdio::null());
    command
}

/// Runs a command to its end. Returns what it printed, or fails with what it complained of.
pub fn run(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output = (command.output()).with_context(|| format!("cannot run {program}"))?;
    ensure!(
        output.status.success(),
        "{program} failed ({}): {}",
        output.status,
        String::from_utf8_lossy(&output.stderr).trim_end()
    );
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// Signals a child, unless it has exited, and waits for it.
pub fn end(child: &mut Child, signal: Signal) -> Result<()> {
    if child.try_wait()?.is_none() {
        kill(Pid::from_raw(child.id().try_into()?), signal)?;
        child.wait()?;
    }
    Ok(())
}

fn unprivileged_user() -> Result<User> {
    (["postgres", "nobody"].into_iter())
        .find_map(|name| User::from_name(name).ok().flatten())
        .context("PostgreSQL does not run as root: add a user named postgres, or run as another")
}

fn anyone_may_enter(directory: &Path) -> bool {
    fs::metadata(directory).is_ok_and(|found| found.permissions().mode() & 0o001 != 0)
}
