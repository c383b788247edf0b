//! `docs/tutorial.md`, as a newcomer types it.

use std::fs;
use std::io::{PipeWriter, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;

use crate::support::*;

const PAGE: &str = include_str!("../docs/tutorial.md");
/// The page's ports, which may be taken where the tests run.
const PORTS: [&str; 7] = ["5440", "5441", "5442", "5451", "5452", "6441", "6442"];

#[test]
fn the_commands_work_and_print_what_the_page_shows() {
    for major in majors() {
        let ports = PORTS.map(|shown| (shown, Port::reserve().unwrap()));
        let page = with_ports(&ports);
        let (mut shell, mut compared) = (Shell::start(major), 0);
        for block in page.split("\n```").skip(1).step_by(2) {
            match block.split_once('\n').unwrap() {
                ("sh", commands) => drop(shell.run(commands)),
                ("console", session) => {
                    for step in format!("\n{session}").split("\n$ ").skip(1) {
                        let (command, shown) = step.split_once('\n').unwrap();
                        shell.wait_for_output(command, shown);
                        compared += 1;
                    }
                }
                ("", _diagram) => {}
                (language, _) => panic!("a block of {language} would go untested"),
            }
        }
        assert_eq!(compared, page.matches("\n$ ").count());
        let left = fs::read_dir(shell.path("work")).unwrap().count();
        assert_eq!(left, 0, "the page does not clean up");
    }
}

/// Replaces whole numbers only, and none twice.
fn with_ports(ports: &[(&str, Port)]) -> String {
    let pieces = PAGE.split_inclusive(|c: char| !c.is_ascii_digit());
    let replace = |piece: &str| {
        let (digits, rest) = piece.split_at(piece.bytes().take_while(u8::is_ascii_digit).count());
        match ports.iter().find(|(shown, _)| *shown == digits) {
            Some((_, port)) => format!("{}{rest}", port.number),
            None => piece.to_owned(),
        }
    };
    pieces.map(replace).collect()
}

/// The words of each line, with all WAL positions alike.
fn words(text: &str) -> Vec<Vec<&str>> {
    let is_hex = |digits| u32::from_str_radix(digits, 16).is_ok();
    let is_lsn = |word| str::split_once(word, '/').is_some_and(|(a, b)| is_hex(a) && is_hex(b));
    let blur = |word| if is_lsn(word) { "LSN" } else { word };
    let lines = text.trim_end().lines();
    (lines.map(|line| line.split_whitespace().map(blur).collect())).collect()
}

/// One bash that ends at the first failure, run by a user whom PostgreSQL accepts.
struct Shell {
    process: Process,
    input: PipeWriter,
    /// Lends its user and its directory, and is never started.
    server: Server,
}

impl Shell {
    fn start(major: u32) -> Self {
        let server = Server::new(installation(major)).unwrap();
        let home = server.home.path();
        // That user may have no access to the place where waltee was built.
        fs::copy(waltee_command().get_program(), home.join("waltee")).unwrap();
        server.hand_over(&home.join("waltee")).unwrap();
        let (reader, input) = std::io::pipe().unwrap();
        let (programs, inherited) = (server.installation.bin.display(), std::env::var("PATH"));
        let path = format!("{}:{programs}:{}", home.display(), inherited.unwrap());
        let mut bash = server.command("/usr/bin/env");
        bash.args(["bash", "-eu"]).stdin(reader).process_group(0);
        let mut shell = Self {
            process: Process::spawn(bash.env("PATH", path).env("HOME", home)),
            input,
            server,
        };
        shell.run("mkdir work; cd work");
        shell
    }

    fn path(&self, name: &str) -> PathBuf {
        self.server.home.path().join(name)
    }

    /// Runs commands, which must succeed, and returns what they printed.
    #[track_caller]
    fn run(&mut self, commands: &str) -> String {
        let (done, seen) = (self.path("done"), self.process.log().len());
        writeln!(self.input, "{{\n{commands}\n}} </dev/null; : >~/done").unwrap();
        wait_until(commands, || {
            assert!(self.process.is_running(), "this failed:\n{commands}");
            fs::remove_file(&done).is_ok()
        });
        self.process.log()[seen..].to_owned()
    }

    #[track_caller]
    fn wait_for_output(&mut self, command: &str, shown: &str) {
        wait_until(&format!("{command} to print\n{shown}"), || {
            words(&self.run(&format!("{command} || true"))) == words(shown)
        });
    }
}

impl Drop for Shell {
    /// Ends the shell, its waltee, and any servers, which `pg_ctl` puts in groups of their own.
    fn drop(&mut self) {
        let _ = killpg(Pid::from_raw(self.process.id() as i32), Signal::SIGKILL);
        let entries = fs::read_dir(self.path("work/tutorial")).into_iter();
        for entry in entries.flatten().flatten() {
            let status = fs::read_to_string(entry.path().join("postmaster.pid"));
            if let Some(pid) = status.ok().and_then(|it| it.lines().next()?.parse().ok())
                && pid > 0
            {
                let _ = kill(Pid::from_raw(pid), Signal::SIGQUIT);
            }
        }
        if let Ok(log) = fs::read_to_string(self.path("work/tutorial/waltee.log")) {
            println!("---- waltee.log\n{log}");
        }
    }
}
