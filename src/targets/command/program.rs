//! The process of a command target. At most one runs for a target and a source, even across a kill of waltee.

use std::fs;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::unix::pipe;
use tokio::sync::watch;
use tracing::{Instrument, warn};

use crate::targets::CommandConfig;
use crate::targets::halt::{Halt, Result};
use crate::targets::stored::{PROGRAM_FORMAT, StoredProgram, note_path};
use crate::targets::worker::Worker;
use crate::text::one_line;

/// How long a program may take to exit at the end of its input, before it is killed.
const GRACE: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_millis(5);
/// A longer line of its output is logged in pieces.
pub const LONGEST_LINE: usize = 4096;
/// With a larger pipe than the usual, the two processes take turns less often.
const PIPE_SIZE: i32 = 1 << 20;

/// It leads a process group of its own, which is ended when this is dropped.
pub struct Program {
    child: Child,
    /// `None` once it is closed.
    pub input: Option<pipe::Sender>,
    pub output: pipe::Receiver,
    /// The last line of its standard error. The channel closes with that.
    last_words: watch::Receiver<String>,
    is_ended: bool,
}

impl Program {
    pub fn start(worker: &Worker, config: &CommandConfig) -> Result<Self> {
        let note =
            note_path(&worker.source.dir, &worker.config.name, "program").map_err(Halt::waiting)?;
        // A note that cannot be read names no process.
        if let Ok(Some(earlier)) = PROGRAM_FORMAT.load::<StoredProgram>(&note)
            && identify(earlier.pid).as_ref() == Some(&earlier)
        {
            warn!(
                "ending process {}, which an earlier waltee has left running",
                earlier.pid
            );
            killpg(Pid::from_raw(earlier.pid), Signal::SIGKILL).map_err(Halt::waiting)?;
        }
        let failed =
            |error| Halt::waiting(format!("cannot run {}: {error}", config.program.display()));
        let program = Self::spawn(worker, config).map_err(failed)?;
        if let Some(own) = identify(program.child.id().cast_signed()) {
            PROGRAM_FORMAT.save(&note, &own).map_err(Halt::waiting)?;
        }
        Ok(program)
    }

    fn spawn(worker: &Worker, config: &CommandConfig) -> io::Result<Self> {
        let ((stdin, input), (output, stdout), (errors, stderr)) =
            (io::pipe()?, io::pipe()?, io::pipe()?);
        _ = fcntl(&input, FcntlArg::F_SETPIPE_SZ(PIPE_SIZE));
        let input = Some(pipe::Sender::from_owned_fd(input.into())?);
        let output = pipe::Receiver::from_owned_fd(output.into())?;
        let errors = pipe::Receiver::from_owned_fd(errors.into())?;
        let child = Command::new(&config.program)
            .args(&config.arguments)
            .current_dir(&config.directory)
            .env("WALTEE_SOURCE", &worker.source.name)
            .env("WALTEE_TARGET", &worker.config.name)
            .stdin(Stdio::from(stdin))
            .stdout(Stdio::from(stdout))
            .stderr(Stdio::from(stderr))
            .process_group(0)
            .spawn()?;
        let (said, last_words) = watch::channel(String::new());
        tokio::spawn(log_lines(errors, said).in_current_span());
        Ok(Self {
            child,
            input,
            output,
            last_words,
            is_ended: false,
        })
    }

    /// Ends it. Returns its exit status unless it had to be killed, and the last line of its standard error.
    pub fn finish(&mut self) -> (Option<ExitStatus>, String) {
        let (status, deadline) = (self.end(), Instant::now() + GRACE);
        while self.last_words.has_changed().is_ok() && Instant::now() < deadline {
            std::thread::sleep(POLL);
        }
        (status, self.last_words.borrow().clone())
    }

    /// It blocks, as a target may.
    fn end(&mut self) -> Option<ExitStatus> {
        if std::mem::replace(&mut self.is_ended, true) {
            return None;
        }
        self.input = None;
        let deadline = Instant::now() + GRACE;
        let status = loop {
            match self.child.try_wait() {
                Ok(None) if Instant::now() < deadline => std::thread::sleep(POLL),
                status => break status.ok().flatten(),
            }
        };
        _ = killpg(
            Pid::from_raw(self.child.id().cast_signed()),
            Signal::SIGKILL,
        );
        _ = self.child.kill();
        _ = self.child.wait();
        status
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        self.end();
    }
}

/// Returns a line of the program's as it may be logged.
pub fn legible(line: &[u8]) -> String {
    one_line(String::from_utf8_lossy(line).trim())
}

async fn log_lines(errors: pipe::Receiver, said: watch::Sender<String>) {
    let (mut errors, mut line) = (BufReader::new(errors), Vec::new());
    while let Ok(1..) = (&mut errors)
        .take(LONGEST_LINE as u64)
        .read_until(b'\n', &mut line)
        .await
    {
        let text = legible(&line);
        if !text.is_empty() {
            warn!("the program says: {text}");
            // The frames of a stack trace are indented, and tell less than what is around them.
            if !line[0].is_ascii_whitespace() {
                said.send_replace(text);
            }
        }
        line.clear();
    }
}

/// Returns `None` unless the process is running. `proc_pid_stat(5)` numbers the fields.
fn identify(pid: i32) -> Option<StoredProgram> {
    const STATE: usize = 3;
    const START_TIME: usize = 22;
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let fields: Vec<_> = stat.rsplit_once(')')?.1.split_whitespace().collect();
    let started = fields.get(START_TIME - STATE)?.parse().ok()?;
    let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    (fields[0] != "Z").then_some(StoredProgram {
        boot_id,
        pid,
        started,
    })
}
