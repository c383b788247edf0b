//! `waltee edge` as a process.

use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use super::{Endpoint, Port, Process, Waltee, WalteeBuilder, run, scratch, waltee_command};

#[track_caller]
pub fn keygen(path: &Path) {
    run(waltee_command().arg("keygen").arg(path));
}

/// An edge with a key of its own.
pub struct Edge {
    pub process: Process,
    pub key_file: PathBuf,
    command: Command,
    port: Port,
    /// Nothing listens here.
    nowhere: Port,
    _home: TempDir,
}

impl Endpoint for Edge {
    fn port(&self) -> u16 {
        self.port.number
    }
}

impl Edge {
    #[track_caller]
    pub fn start(primary: &impl Endpoint) -> Self {
        Self::with_flags(primary, &[])
    }

    #[track_caller]
    pub fn with_flags(primary: &impl Endpoint, flags: &[&str]) -> Self {
        let (home, port) = (scratch(), Port::reserve().unwrap());
        let key_file = home.path().join("edge.key");
        keygen(&key_file);
        let mut command = waltee_command();
        command.arg("edge").args(flags).env("RUST_LOG", "debug");
        command.arg(format!("--listen=127.0.0.1:{}", port.number));
        command.arg(format!("--primary=127.0.0.1:{}", primary.port()));
        command.arg("--key-file").arg(&key_file);
        Self {
            process: listening(&mut command),
            key_file,
            command,
            port,
            nowhere: Port::reserve().unwrap(),
            _home: home,
        }
    }

    /// `kill -9`, and a start on the same port.
    #[track_caller]
    pub fn kill_and_restart(&mut self) {
        self.process.signal(nix::sys::signal::Signal::SIGKILL);
        self.process.wait();
        self.process = listening(&mut self.command);
    }

    /// A waltee that reaches this edge by `way`: the edge itself, or a `Wan` to it. Its `primary`
    /// names a dead port, so that a connection that went round the edge would fail.
    pub fn waltee(&self, way: &impl Endpoint) -> WalteeBuilder {
        Waltee::builder(self)
            .set("primary", self.conninfo_with(""))
            .set("edge", format!("127.0.0.1:{}", way.port()))
            .set("edge_key_file", self.key_file.display().to_string())
    }

    /// Has a waltee reach its primary as [`Self::waltee`] does, from its next start on.
    pub fn lead(&self, waltee: &mut Waltee, way: &impl Endpoint) {
        waltee.set("primary", self.conninfo_with(""));
        waltee.set("edge", format!("127.0.0.1:{}", way.port()));
        waltee.set("edge_key_file", self.key_file.display().to_string());
    }

    /// The `primary` of [`Self::waltee`], with more options.
    pub fn conninfo_with(&self, more: &str) -> String {
        let port = self.nowhere.number;
        format!("host=127.0.0.1 port={port} user=postgres {more}")
    }
}

#[track_caller]
fn listening(command: &mut Command) -> Process {
    let process = Process::spawn(command);
    process.wait_for_log("listening on");
    process
}
