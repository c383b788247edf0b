//! Writing transactions to the program, and confirming each at its `ok`.
//!
//! Nothing is confirmed before that, and a new program starts at the slot's position. So delivery is
//! in order, and at least once.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{Instant, sleep_until};
use tracing::info;

use super::program::{LONGEST_LINE, Program, legible};
use crate::change::Transaction;
use crate::targets::feed::Feed;
use crate::targets::filter::Audience;
use crate::targets::halt::{Halt, Result};
use crate::targets::lines::{BatchEnd, FeedOutput, Line};
use crate::targets::output::drive;
use crate::targets::slot::FeedPosition;
use crate::targets::worker::{FeedProgress, Worker};
use crate::targets::{CommandConfig, TargetState};
use crate::wal::{Lsn, Timeline};

/// Text is written when this much has gathered.
const WRITE_SIZE: usize = 256 << 10;
/// No further batch is read while this many transactions await their `ok`.
const MOST_IN_FLIGHT: usize = 1 << 16;
/// A failure shows until the next program has answered, or has lasted this long with nothing to answer.
const PROBATION: Duration = Duration::from_secs(2);

struct Exchange<'a> {
    worker: &'a Worker,
    config: &'a CommandConfig,
    program: Program,
    timeline: Timeline,
    /// The text of this batch, and how much of it is written.
    pending: Vec<u8>,
    sent: usize,
    /// The end of the last transaction of which there is text.
    pending_end: Lsn,
    /// The offsets in all the program's input: of the next byte to write, and of the current transaction.
    written: u64,
    transaction_start: u64,
    in_flight: VecDeque<InFlight>,
    /// What the program has printed of its next line.
    answers: Vec<u8>,
    /// When it last took a step that it owed, or came to owe one.
    heard_at: Instant,
    probation_ends: Option<Instant>,
}

/// A transaction that awaits its `ok`, by its offsets in the program's input.
struct InFlight {
    start: u64,
    end: u64,
    progress: FeedProgress,
}

pub async fn run(worker: &Worker, config: &CommandConfig) -> Result<Infallible> {
    let before = worker.status.borrow().state.clone();
    worker.slot.follow_failovers(&worker.source).await?;
    let feed = Feed::open(worker, worker.slot.position(), Audience::Reader).await?;
    let has_failed = matches!(before, TargetState::Waiting(_));
    if has_failed {
        worker.status.send_modify(|status| status.state = before);
    }
    let exchange = Exchange {
        worker,
        config,
        program: Program::start(worker, config)?,
        timeline: feed.position().timeline,
        pending: Vec::new(),
        sent: 0,
        pending_end: Lsn::ZERO,
        written: 0,
        transaction_start: 0,
        in_flight: VecDeque::new(),
        answers: Vec::new(),
        heard_at: Instant::now(),
        probation_ends: has_failed.then(|| Instant::now() + PROBATION),
    };
    drive(worker, feed, exchange).await
}

impl FeedOutput for Exchange<'_> {
    const FRAMES_MESSAGES: bool = true;

    fn write(&mut self, txn: &Transaction, _: Line, text: &[u8]) -> Result<()> {
        if !self.is_awaited() {
            self.heard_at = Instant::now();
        }
        self.pending.extend_from_slice(text);
        self.pending_end = txn.end_lsn;
        Ok(())
    }

    /// A transaction of which the template has made nothing gets no answer.
    fn end_transaction(&mut self, txn: &Transaction) {
        let (end, timeline) = (self.written + self.unsent() as u64, self.timeline);
        let start = std::mem::replace(&mut self.transaction_start, end);
        if start < end {
            let position = FeedPosition {
                timeline,
                lsn: txn.end_lsn,
            };
            let progress = FeedProgress {
                position,
                time: Some(txn.time),
            };
            self.in_flight.push_back(InFlight {
                start,
                end,
                progress,
            });
        }
    }

    fn is_full(&self, _: bool) -> bool {
        self.pending.len() >= WRITE_SIZE
    }

    async fn flush(&mut self, read: FeedProgress, end: BatchEnd) -> Result<Option<FeedProgress>> {
        if end == BatchEnd::Stopped {
            let complete = self.transaction_start.saturating_sub(self.written);
            self.pending.truncate(self.sent + complete as usize);
        }
        if self.unsent() > 0 {
            self.worker.slot.note_sending(self.pending_end)?;
        }
        let most = if end.must_be_durable() {
            0
        } else {
            MOST_IN_FLIGHT
        };
        while self.unsent() > 0 || self.in_flight.len() > most {
            self.step().await?;
        }
        self.pending.clear();
        self.pending.shrink_to(2 * WRITE_SIZE);
        self.sent = 0;
        self.probation_ends
            .take_if(|it| self.in_flight.is_empty() && *it <= Instant::now());
        Ok((self.in_flight.is_empty() && self.probation_ends.is_none()).then_some(read))
    }

    async fn wait(&mut self) -> Result<()> {
        let probation = self.probation_ends.filter(|_| self.in_flight.is_empty());
        tokio::select! {
            () = sleep_until(probation.unwrap_or_else(Instant::now)), if probation.is_some() => Ok(()),
            stepped = self.step() => stepped,
        }
    }
}

impl Drop for Exchange<'_> {
    fn drop(&mut self) {
        self.worker.slot.end_sending();
    }
}

impl Exchange<'_> {
    fn unsent(&self) -> usize {
        self.pending.len() - self.sent
    }

    /// Whether the program has something to read or to answer.
    fn is_awaited(&self) -> bool {
        self.unsent() > 0 || !self.in_flight.is_empty()
    }

    /// Reads or writes once. Cancel-safe.
    async fn step(&mut self) -> Result<()> {
        let (is_awaited, unsent) = (self.is_awaited(), &self.pending[self.sent..]);
        let Program { input, output, .. } = &mut self.program;
        let writing = async {
            match input.as_mut().filter(|_| !unsent.is_empty()) {
                Some(input) => input.write(unsent).await,
                None => std::future::pending().await,
            }
        };
        self.answers.reserve(LONGEST_LINE);
        let problem = tokio::select! {
            biased;
            read = output.read_buf(&mut self.answers) => match read {
                Ok(1..) => self.take_answers(),
                _ => Some("has ended".to_owned()),
            },
            written = writing => {
                match written {
                    Ok(count) => self.note_written(count),
                    // Its last answers are still to be read.
                    Err(_) => self.program.input = None,
                }
                None
            }
            () = sleep_until(self.heard_at + self.config.timeout), if is_awaited => {
                let timeout = humantime::format_duration(self.config.timeout);
                Some(format!("has not answered ok within its timeout of {timeout}"))
            }
        };
        problem.map_or(Ok(()), |it| Err(self.failure(&it)))
    }

    fn note_written(&mut self, count: usize) {
        // Reading later transactions is no progress with one that it has whole.
        if self
            .in_flight
            .front()
            .is_none_or(|it| self.written < it.end)
        {
            self.heard_at = Instant::now();
        }
        self.sent += count;
        self.written += count as u64;
    }

    /// Confirms what the program has stored, and returns what is wrong with its answers.
    fn take_answers(&mut self) -> Option<String> {
        let end = match memchr::memrchr(b'\n', &self.answers) {
            Some(last) => last + 1,
            None if self.answers.len() >= LONGEST_LINE => self.answers.len(),
            None => return None,
        };
        let (mut stored, mut problem) = (None, None);
        for line in self.answers[..end]
            .split(|&it| it == b'\n')
            .map(<[u8]>::trim_ascii)
        {
            match line {
                b"" => {}
                b"ok" => match self.in_flight.pop_front() {
                    Some(it) if it.start < self.written => stored = Some(it.progress),
                    _ => {
                        problem = Some(
                            "has answered ok more often than it was given a transaction".to_owned(),
                        )
                    }
                },
                other => info!("the program prints: {}", legible(other)),
            }
        }
        self.answers.drain(..end);
        // The answers of a program that miscounts mean nothing.
        if let (Some(progress), None) = (stored, &problem) {
            self.worker.confirm(progress);
            (self.heard_at, self.probation_ends) = (Instant::now(), None);
        }
        problem
    }

    fn failure(&mut self, problem: &str) -> Halt {
        let (status, last_words) = self.program.finish();
        let status = status.map_or(String::new(), |it| format!(" ({it})"));
        let said = if last_words.is_empty() {
            ""
        } else {
            ", and last said: "
        };
        let program = self.config.program.display();
        Halt::waiting(format!(
            "{program} {problem}{status}{said}{last_words}; it is started again"
        ))
    }
}
