//! waltee as a process.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::net::{Ipv4Addr, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};
use std::{fs, thread};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::{NamedTempFile, TempDir};

use super::{Endpoint, Port, postgres, scratch, wait_for, wait_until};

/// The `waltee` program, for any subcommand: this build, or the one in `WALTEE_PROGRAM`.
pub fn waltee_command() -> Command {
    let chosen = std::env::var_os("WALTEE_PROGRAM");
    postgres::command(chosen.unwrap_or(env!("CARGO_BIN_EXE_waltee").into()))
}

/// Any program in the background, with both its outputs in one log. Dropping it kills it.
pub struct Process {
    child: Child,
    name: String,
    log: NamedTempFile,
}

impl Process {
    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        let name = command.get_program().display().to_string();
        let log = tempfile::Builder::new().append(true).tempfile().unwrap();
        command.stdout(log.as_file().try_clone().unwrap());
        command.stderr(log.as_file().try_clone().unwrap());
        let child = (command.spawn()).unwrap_or_else(|error| panic!("cannot run {name}: {error}"));
        Self { child, name, log }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.log.path()).unwrap()).into_owned()
    }

    /// Waits for a line of output that contains `text`, and returns it.
    #[track_caller]
    pub fn wait_for_log(&self, text: &str) -> String {
        wait_for(&format!("{} to print {text:?}", self.name), || {
            let log = self.log();
            log.lines().find(|line| line.contains(text)).map(Into::into)
        })
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    pub fn signal(&mut self, signal: Signal) {
        if self.is_running() {
            kill(Pid::from_raw(self.id() as i32), signal).unwrap();
        }
    }

    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        let what = format!("{} to exit", self.name);
        wait_for(&what, || self.child.try_wait().unwrap())
    }

    /// Waits for a successful exit, and returns the output.
    #[track_caller]
    pub fn success(&mut self) -> String {
        let status = self.wait();
        assert!(status.success(), "{} ended with {status}", self.name);
        self.log()
    }

    /// Waits for an exit that is a failure but no panic or signal, and returns the output.
    #[track_caller]
    pub fn failure(&mut self) -> String {
        let status = self.wait();
        let refused = matches!(status.code(), Some(1..=100));
        assert!(refused, "{} ended with {status}", self.name);
        self.log()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = postgres::end(&mut self.child, Signal::SIGKILL);
        super::show_log_if_failing(&self.name, || self.log());
        // waltee recovers from most panics, so a test's other checks would miss them.
        let log = self.log();
        if let Some(at) = log.find(" panicked at ").filter(|_| !thread::panicking()) {
            panic!("{}{:.500}", self.name, &log[at..]);
        }
    }
}

/// Runs `waltee record` around a workload.
#[track_caller]
pub fn record(primary: &impl Endpoint, output: &Path, workload: impl FnOnce()) {
    let mut command = waltee_command();
    command.args(["record", "--primary", &primary.conninfo(), "--output"]);
    let mut recorder = Process::spawn(command.arg(output));
    wait_until("the recording to start", || {
        assert!(recorder.is_running(), "waltee record has exited");
        recorder.log().contains("recording from")
    });
    workload();
    super::cluster::flush(primary);
    recorder.signal(Signal::SIGINT);
    recorder.success();
}

/// A waltee that is yet to start.
pub struct WalteeBuilder(Waltee);

impl WalteeBuilder {
    /// Sets a key of the source, such as `("max_size", "8MB")` or `("trust_loopback", false)`.
    pub fn set(mut self, key: &str, value: impl Into<toml::Value>) -> Self {
        self.0.set(key, value);
        self
    }

    pub fn http(mut self, port: &Port) -> Self {
        self.0.globals += &format!("http = '127.0.0.1:{}'\n", port.number);
        self
    }

    pub fn standby(self, standby: &impl Endpoint) -> Self {
        self.set("standby", standby.conninfo())
    }

    /// Adds a target that reads the database `postgres`. `keys` are lines of TOML.
    pub fn target(mut self, name: &str, keys: &str) -> Self {
        self.0.add_target(name, keys);
        self
    }

    /// Passes the source's keys as flags, in place of a config file.
    pub fn flags(mut self) -> Self {
        self.0.flags = true;
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.0.env(name, value);
        self
    }

    /// Starts waltee and waits until it serves.
    #[track_caller]
    pub fn start(self) -> Waltee {
        let mut waltee = self.0;
        waltee.start_again();
        waltee
    }

    /// Prepares waltee without starting it.
    pub fn stopped(self) -> Waltee {
        self.0
    }
}

/// `waltee run` with one source, named `default`, that trusts loopback unless told otherwise.
pub struct Waltee {
    process: Option<Process>,
    port: Port,
    home: TempDir,
    source: toml::Table,
    targets: String,
    /// The keys that belong to no source.
    globals: String,
    flags: bool,
    env: BTreeMap<String, OsString>,
}

impl Endpoint for Waltee {
    fn port(&self) -> u16 {
        self.port.number
    }
}

impl Waltee {
    #[track_caller]
    pub fn start(primary: &impl Endpoint) -> Self {
        Self::builder(primary).start()
    }

    pub fn builder(primary: &impl Endpoint) -> WalteeBuilder {
        let port = Port::reserve().unwrap();
        let listen = format!("127.0.0.1:{}", port.number);
        let waltee = Self {
            process: None,
            port,
            home: scratch(),
            source: toml::Table::new(),
            targets: String::new(),
            globals: String::new(),
            flags: false,
            env: BTreeMap::new(),
        };
        (WalteeBuilder(waltee).set("primary", primary.conninfo()))
            .set("listen", listen)
            .set("trust_loopback", true)
    }

    /// Sets a key of the source for the next start.
    pub fn set(&mut self, key: &str, value: impl Into<toml::Value>) {
        self.source.insert(key.into(), value.into());
    }

    pub fn unset(&mut self, key: &str) {
        self.source.remove(key);
    }

    /// Adds a target for the next start, like [`WalteeBuilder::target`].
    pub fn add_target(&mut self, name: &str, keys: &str) {
        self.targets += &format!("[targets.{name}]\ndatabase = 'postgres'\n{keys}\n");
    }

    /// Leaves all targets out of the next start. Their slots stay.
    pub fn remove_targets(&mut self) {
        self.targets.clear();
    }

    /// Sets a variable of the environment for the next start.
    pub fn env(&mut self, name: &str, value: impl AsRef<OsStr>) {
        self.env.insert(name.into(), value.as_ref().into());
    }

    pub fn data_dir(&self) -> PathBuf {
        self.home.path().join("data")
    }

    /// The source's part of the data directory.
    pub fn source_dir(&self) -> PathBuf {
        self.data_dir().join("default")
    }

    /// The config file, as of the last start.
    pub fn config_file(&self) -> PathBuf {
        self.home.path().join("waltee.toml")
    }

    /// The `waltee run` command for the present settings.
    pub fn command(&self) -> Command {
        let mut command = waltee_command();
        command.arg("run").envs(&self.env);
        command.current_dir(self.home.path());
        if self.flags {
            command.arg("--data-dir").arg(self.data_dir());
            for (key, value) in &self.source {
                let flag = format!("--{}", key.replace('_', "-"));
                match value {
                    toml::Value::Boolean(on) => command.args(on.then_some(flag)),
                    toml::Value::String(text) => command.arg(flag).arg(text),
                    other => command.arg(flag).arg(other.to_string()),
                };
            }
        } else {
            let data_dir = toml::Value::from(self.data_dir().display().to_string());
            let config = format!("data_dir = {data_dir}\n[sources.default]\n{}", self.source);
            fs::write(
                self.config_file(),
                self.globals.clone() + &config + &self.targets,
            )
            .unwrap();
            command.arg("--config").arg(self.config_file());
        }
        command
    }

    /// Another subcommand, such as `["target", "show"]`, on this waltee's data directory.
    pub fn tool(&self, arguments: &[&str]) -> Command {
        let mut command = waltee_command();
        command
            .args(arguments)
            .arg("--data-dir")
            .arg(self.data_dir());
        command
    }

    /// Waits until `waltee target show` prints `text`, and returns all that it printed.
    #[track_caller]
    pub fn wait_for_target(&self, text: &str) -> String {
        wait_for(&format!("a target to show {text:?}"), || {
            let shown = postgres::run(&mut self.tool(&["target", "show"]));
            shown.ok().filter(|it| it.contains(text))
        })
    }

    /// Waits until the change log has all that `primary` has committed.
    #[track_caller]
    pub fn wait_until_decoded(&self, primary: &impl Endpoint) {
        let mark =
            "SELECT pg_logical_emit_message(true, 'decoded', ''), pg_current_xact_id() AS xid";
        let xid = primary.connect().sql(mark).get("xid").unwrap().to_owned();
        wait_until("the change log to catch up", || {
            postgres::run(&mut self.tool(&["log", "--xid", &xid])).is_ok_and(|it| !it.is_empty())
        });
    }

    /// Starts waltee without waiting for anything.
    #[track_caller]
    pub fn spawn(&mut self) {
        let running = self.process.as_mut().is_some_and(Process::is_running);
        assert!(!running, "waltee is running already");
        self.process = Some(Process::spawn(&mut self.command()));
    }

    /// Starts waltee on the same port and data directory, and waits until it serves.
    #[track_caller]
    pub fn start_again(&mut self) {
        self.spawn();
        let trusting = self.source["trust_loopback"].as_bool() == Some(true);
        wait_until("waltee to serve", || {
            assert!(self.process().is_running(), "waltee exited on starting");
            match trusting {
                true => (self.login().physical().try_connect())
                    .is_ok_and(|mut client| client.try_sql("IDENTIFY_SYSTEM").is_ok()),
                false => TcpStream::connect((Ipv4Addr::LOCALHOST, self.port())).is_ok(),
            }
        });
    }

    /// Starts a waltee that must refuse to run, and returns what it said.
    #[track_caller]
    pub fn refusal(&self) -> String {
        super::run_failing(&mut self.command())
    }

    /// Stops waltee with SIGTERM, on which it must exit cleanly.
    #[track_caller]
    pub fn stop(&mut self) {
        self.process().signal(Signal::SIGTERM);
        self.process().success();
    }

    /// `kill -9`.
    #[track_caller]
    pub fn kill(&mut self) {
        assert!(self.process().is_running(), "waltee had exited by itself");
        self.process().signal(Signal::SIGKILL);
        self.process().wait();
    }

    #[track_caller]
    pub fn restart(&mut self) {
        self.stop();
        self.start_again();
    }

    /// The process last started.
    #[track_caller]
    pub fn process(&mut self) -> &mut Process {
        self.process.as_mut().expect("waltee was never started")
    }

    /// What waltee has printed since it last started.
    pub fn log(&self) -> String {
        self.process.as_ref().map(Process::log).unwrap_or_default()
    }

    /// Waits for a line of the log that contains `text`, and returns it.
    #[track_caller]
    pub fn wait_for_log(&self, text: &str) -> String {
        let process = self.process.as_ref().expect("waltee was never started");
        process.wait_for_log(text)
    }
}
