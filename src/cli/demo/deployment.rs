//! The demonstration's servers and clients, and the links between them.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use nix::sys::signal::Signal;
use tempfile::TempDir;
use tokio::runtime::Runtime;
use tokio_util::sync::CancellationToken;

use super::meter::Meter;
use super::postgres::{self, Installation, Port, Server, run};
use super::workload::SCHEMA;
use crate::wal::Major;

const TIMEOUT: Duration = Duration::from_secs(120);
const POLL: Duration = Duration::from_millis(50);

/// PostgreSQL's programs, and the password that keeps this machine's other users out.
pub struct Programs {
    installation: Installation,
    password: String,
}

impl Programs {
    /// Chooses the newest PostgreSQL.
    pub fn find() -> Result<Self> {
        let mut installed = Major::decoded()
            .rev()
            .flat_map(|it| Installation::all(it.0.into()))
            .filter(|it| it.has("pg_basebackup"));
        let installation = installed.next().with_context(|| {
            format!(
                "the demo needs PostgreSQL's server programs, version {}: \
                 install them, and put the directory of initdb on your PATH",
                Major::decoded_range()
            )
        })?;
        let mut secret = [0; 18];
        getrandom::fill(&mut secret).map_err(|error| anyhow!("no random numbers: {error}"))?;
        Ok(Self {
            installation,
            password: BASE64_URL_SAFE_NO_PAD.encode(secret),
        })
    }

    /// Returns the version, such as "PostgreSQL 18.1".
    pub fn version(&self) -> Result<String> {
        let line = run(self.installation.command("postgres").arg("--version"))?;
        let number = line.split_whitespace().nth(2).unwrap_or_default();
        Ok(format!("PostgreSQL {number}"))
    }

    fn connected(&self, mut command: Command, port: u16) -> Command {
        command.env("PGPASSWORD", &self.password);
        command.arg("--no-password");
        command.args(["--dbname", &conninfo(port)]);
        command
    }

    fn client(&self, program: &str, port: u16) -> Command {
        self.connected(self.installation.command(program), port)
    }

    fn sql(&self, port: u16, sql: &str) -> Result<String> {
        let output = run(self.client("psql", port).args(["-XqAtc", sql]))?;
        Ok(output.trim_end().to_owned())
    }

    fn start_primary(&self) -> Result<Server> {
        let mut primary = Server::new(self.installation.clone())?;
        let password_file = primary.home.path().join("password");
        fs::write(&password_file, &self.password)?;
        primary.hand_over(&password_file)?;
        primary.initdb(&["--auth=scram-sha-256", "--pwfile=password"])?;
        primary.start()?;
        self.sql(primary.port.number, SCHEMA)?;
        Ok(primary)
    }

    fn start_standby(&self, port: u16) -> Result<Server> {
        let mut standby = Server::new(self.installation.clone())?;
        let mut backup = self.connected(standby.command("pg_basebackup"), port);
        backup.args(["--write-recovery-conf", "--checkpoint=fast", "--no-sync"]);
        run(backup.arg("--pgdata").arg(standby.data()))?;
        standby.start()?;
        Ok(standby)
    }

    fn start_consumer(&self, port: u16) -> Result<(Background, Receiver<String>)> {
        let recvlogical = || {
            let mut command = self.client("pg_recvlogical", port);
            command.arg("--slot=demo");
            command
        };
        run(recvlogical().args(["--create-slot", "--plugin=test_decoding"]))?;
        let mut command = recvlogical();
        command.args(["--start", "--no-loop", "--file=-", "-oskip-empty-xacts"]);
        let mut consumer = Background(command.stdout(Stdio::piped()).spawn()?);

        let output = consumer.0.stdout.take().context("no pipe")?;
        let (sender, changes) = mpsc::sync_channel(1024);
        thread::spawn(move || {
            let mut lines = BufReader::new(output).lines().map_while(Result::ok);
            lines.try_for_each(|line| sender.send(line))
        });
        Ok((consumer, changes))
    }
}

/// Everything that runs. The fields are dropped, and so stopped, from the far end inwards.
pub struct Deployment<'a> {
    _consumer: Background,
    standby: Server,
    waltee: Waltee,
    primary: Server,
    /// Between the primary and waltee.
    pub wan: Meter,
    /// Between waltee and the standby.
    pub to_standby: Meter,
    /// Between waltee and the consumer.
    pub to_consumer: Meter,
    changes: Receiver<String>,
    programs: Programs,
    interrupted: &'a CancellationToken,
}

impl<'a> Deployment<'a> {
    /// Starts everything. The standby's base backup comes through waltee too.
    pub fn start(
        runtime: &Runtime,
        programs: Programs,
        interrupted: &'a CancellationToken,
    ) -> Result<Self> {
        let primary = programs.start_primary()?;
        let wan = Meter::new(runtime, primary.port.number)?;
        let mut waltee = Waltee::start(&programs, wan.port)?;
        let port = waltee.port.number;
        poll("waltee to start", interrupted, || {
            waltee.check()?;
            let mut probe = programs.installation.command("psql");
            probe.env("PGPASSWORD", &programs.password);
            probe.args(["-Xwc", "IDENTIFY_SYSTEM"]);
            Ok(run(probe.arg(conninfo(port) + " replication=database")).is_ok())
        })?;

        let (to_standby, to_consumer) = (Meter::new(runtime, port)?, Meter::new(runtime, port)?);
        let standby = programs.start_standby(to_standby.port)?;
        let (consumer, changes) = programs.start_consumer(to_consumer.port)?;
        Ok(Self {
            _consumer: consumer,
            standby,
            waltee,
            primary,
            wan,
            to_standby,
            to_consumer,
            changes,
            programs,
            interrupted,
        })
    }

    /// Runs SQL on the primary, from its own side of the WAN.
    pub fn on_primary(&self, sql: &str) -> Result<String> {
        self.programs.sql(self.primary.port.number, sql)
    }

    /// Runs SQL on the standby.
    pub fn on_standby(&self, sql: &str) -> Result<String> {
        self.programs.sql(self.standby.port.number, sql)
    }

    /// Returns the next line that the consumer prints.
    pub fn next_change(&mut self) -> Result<String> {
        let mut line = None;
        self.wait_for("a change to arrive", |deployment| {
            match deployment.changes.recv_timeout(POLL) {
                Err(RecvTimeoutError::Disconnected) => bail!("pg_recvlogical has stopped"),
                received => line = received.ok(),
            }
            Ok(line.is_some())
        })?;
        Ok(line.unwrap_or_default())
    }

    /// Waits until `condition` holds.
    pub fn wait_for(
        &mut self,
        what: &str,
        mut condition: impl FnMut(&Self) -> Result<bool>,
    ) -> Result<()> {
        poll(what, self.interrupted, || {
            self.waltee.check()?;
            condition(self)
        })
    }
}

/// A child process that runs this program's `waltee run`.
struct Waltee {
    process: Background,
    port: Port,
    home: TempDir,
}

impl Waltee {
    fn start(programs: &Programs, primary: u16) -> Result<Self> {
        let (port, home) = (Port::reserve()?, TempDir::with_prefix("waltee-demo-")?);
        let mut command = postgres::command(env::current_exe()?);
        command.args(["run", "--primary", &conninfo(primary)]);
        command.args(["--listen", &format!("127.0.0.1:{}", port.number)]);
        command.arg("--data-dir").arg(home.path().join("data"));
        command.env("PGPASSWORD", &programs.password);
        command.stderr(File::create(home.path().join("log"))?);
        Ok(Self {
            process: Background(command.spawn()?),
            port,
            home,
        })
    }

    fn check(&mut self) -> Result<()> {
        if self.process.0.try_wait()?.is_some() {
            let log = fs::read_to_string(self.home.path().join("log"))?;
            bail!("waltee has stopped: {}", log.trim_end());
        }
        Ok(())
    }
}

/// A process that is killed when dropped.
struct Background(Child);

impl Drop for Background {
    fn drop(&mut self) {
        // This fails only if the process is gone already.
        let _ = postgres::end(&mut self.0, Signal::SIGKILL);
    }
}

fn conninfo(port: u16) -> String {
    format!("host=127.0.0.1 port={port} user=postgres dbname=postgres")
}

fn poll(
    what: &str,
    interrupted: &CancellationToken,
    mut condition: impl FnMut() -> Result<bool>,
) -> Result<()> {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        ensure!(!interrupted.is_cancelled(), "interrupted");
        if condition()? {
            return Ok(());
        }
        ensure!(Instant::now() < deadline, "timed out waiting for {what}");
        thread::sleep(POLL);
    }
}
