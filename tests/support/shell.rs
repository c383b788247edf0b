//! A shell, for following a page of the manual.

use std::fs;
use std::io::{PipeWriter, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;

use super::{Process, Server, installation, wait_until, waltee_command};

/// One bash that ends at the first failure, run by a user whom PostgreSQL accepts.
pub struct Shell {
    process: Process,
    input: PipeWriter,
    /// Lends its user and its directory, and is never started.
    server: Server,
    site: PathBuf,
}

impl Shell {
    /// Its servers and `waltee.log` are to be in the subdirectory `site`.
    pub fn start(major: u32, site: &str) -> Self {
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
        bash.env("PATH", path).env("HOME", home).env("TMPDIR", home);
        let mut shell = Self {
            process: Process::spawn(&mut bash),
            input,
            site: home.join("work").join(site),
            server,
        };
        shell.run("mkdir work; cd work");
        shell
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.server.home.path().join(name)
    }

    /// Runs commands, which must succeed, and returns what they printed.
    #[track_caller]
    pub fn run(&mut self, commands: &str) -> String {
        let (done, seen) = (self.path("done"), self.process.log().len());
        writeln!(self.input, "{{\n{commands}\n}} </dev/null; : >~/done").unwrap();
        wait_until(commands, || {
            assert!(self.process.is_running(), "this failed:\n{commands}");
            fs::remove_file(&done).is_ok()
        });
        self.process.log()[seen..].to_owned()
    }
}

impl Drop for Shell {
    /// Ends the shell, its waltee, and any servers, which `pg_ctl` puts in groups of their own.
    fn drop(&mut self) {
        let _ = killpg(Pid::from_raw(self.process.id() as i32), Signal::SIGKILL);
        let entries = fs::read_dir(&self.site).into_iter();
        for entry in entries.flatten().flatten() {
            let status = fs::read_to_string(entry.path().join("postmaster.pid"));
            if let Some(pid) = status.ok().and_then(|it| it.lines().next()?.parse().ok())
                && pid > 0
            {
                let _ = kill(Pid::from_raw(pid), Signal::SIGQUIT);
            }
        }
        if let Ok(log) = fs::read_to_string(self.site.join("waltee.log")) {
            println!("---- waltee.log\n{log}");
        }
    }
}
