//! `waltee demo`, as a newcomer runs it.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use tempfile::TempDir;

use crate::support::*;

/// The demo in a process group and a temporary directory of its own.
struct Demo {
    process: Process,
    directory: TempDir,
}

impl Demo {
    fn start() -> Self {
        let directory = scratch();
        fs::set_permissions(&directory, Permissions::from_mode(0o755)).unwrap();
        let mut command = waltee_command();
        command.arg("demo").env("TMPDIR", directory.path());
        let process = Process::spawn(command.process_group(0));
        Self { process, directory }
    }

    fn group(&self) -> Pid {
        Pid::from_raw(self.process.id() as i32)
    }

    fn has_processes(&self) -> bool {
        killpg(self.group(), None).is_ok()
    }

    #[track_caller]
    fn assert_nothing_is_left(&self) {
        assert_eq!(fs::read_dir(&self.directory).unwrap().count(), 0);
        assert!(!self.has_processes(), "a process lives on");
    }
}

impl Drop for Demo {
    fn drop(&mut self) {
        if self.process.is_running() {
            let _ = killpg(self.group(), Signal::SIGQUIT);
        }
    }
}

#[test]
fn shows_changes_and_traffic_and_cleans_up() {
    let mut demo = Demo::start();
    let output = demo.process.success();
    for expected in [
        "consumer< table public.cases: INSERT: number[text]:'2031-CV-0417'",
        "document[text]:'Answer' fee[numeric]:94.50",
        "consumer< table public.closed_cases: INSERT: number[text]:'2031-PR-0052'",
        "The standby equals the primary: 10002 docket entries",
        "MiB crossed the WAN",
    ] {
        assert!(output.contains(expected), "{expected} is missing");
    }
    assert!(!output.contains("DELETE:"));
    demo.assert_nothing_is_left();
}

#[test]
fn cleans_up_on_ctrl_c() {
    for moment in ["Starting", "consumer<"] {
        let mut demo = Demo::start();
        demo.process.wait_for_log(moment);
        killpg(demo.group(), Signal::SIGINT).unwrap();
        // The last scenes are short, so the demo may have been quicker than the signal.
        let finished = demo.process.wait().success();
        assert!(finished || demo.process.log().contains("interrupted"));
        if moment == "Starting" {
            // An interrupted initdb leaves its shell to init, which reaps it in its own time.
            wait_until("every process to end", || !demo.has_processes());
        }
        demo.assert_nothing_is_left();
    }
}
