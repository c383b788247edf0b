//! `waltee replay`: print transactions with no server running.

use std::io::{self, ErrorKind, IsTerminal, Write};
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};

use crate::change::{Outcome, Transaction};
use crate::decode::OldRows;
use crate::format::{self, Encoder, Lines, Session};
use crate::source::Replay;
use crate::store::{Cursor, Entry, Fork, Recipient};
use crate::wal::{Lsn, Major};

/// Output is written when this much has gathered.
const BATCH: usize = 64 << 10;

/// Print the transactions of a recording, or of a base backup's WAL archive
#[derive(clap::Args)]
#[command(arg_required_else_help = true)]
pub struct Arguments {
    /// What `waltee record` wrote, or the directory of a failover's orphans
    #[arg(value_name = "DIR", required_unless_present = "backup", conflicts_with_all = ["backup", "wal"])]
    recording: Option<PathBuf>,
    /// A plain base backup, which gives the catalog
    #[arg(long, value_name = "DIR", requires = "wal")]
    backup: Option<PathBuf>,
    /// The WAL archived since that backup began
    #[arg(long, value_name = "DIR", requires = "backup")]
    wal: Option<PathBuf>,
    /// The format
    #[arg(long, value_name = "NAME", default_value = "waltee", value_parser = format::PLUGINS)]
    plugin: String,
    /// An option of the plugin
    #[arg(short, long = "option", value_name = "NAME[=VALUE]")]
    options: Vec<String>,
    /// Print this database only
    #[arg(long, value_name = "NAME")]
    database: Option<String>,
    /// Print two-phase transactions when they are prepared
    #[arg(long)]
    two_phase: bool,
    /// Give updates and deletes the old row's replica identity, or all of it
    #[arg(long, value_name = "WHICH", default_value = "identity", value_parser = ["identity", "full"])]
    old_rows: String,
    /// Leave out a table (SCHEMA.TABLE) or a column (SCHEMA.TABLE.COLUMN)
    #[arg(long, value_name = "NAME")]
    exclude: Vec<String>,
    /// Print the stored bytes of this type as hex
    #[arg(long, value_name = "TYPE")]
    hex_type: Vec<String>,
}

pub fn run(arguments: Arguments) -> Result<()> {
    match arguments.print() {
        // Whoever reads, such as `head`, has had enough.
        Err(error) if error.downcast_ref().map(io::Error::kind) == Some(ErrorKind::BrokenPipe) => {
            Ok(())
        }
        outcome => outcome,
    }
}

impl Arguments {
    fn print(&self) -> Result<()> {
        let replay = match (&self.recording, &self.backup, &self.wal) {
            (Some(dir), ..) => match Fork::load(dir)? {
                Some(fork) => return self.printer(fork.major)?.print(&mut fork.read_orphans()?),
                None => Replay::of_recording(dir)?,
            },
            (None, Some(backup), Some(wal)) => Replay::of_backup(backup, wal)?,
            _ => bail!("give either a recording, or --backup and --wal"),
        };
        if let Some(name) = &self.database {
            let known = replay.has_database(name);
            let mut printer = self.printer(replay.major())?;
            printer.replay(replay)?;
            ensure!(
                known || printer.printed_any,
                "there is no database \"{name}\""
            );
            return Ok(());
        }
        self.printer(replay.major())?.replay(replay)
    }

    fn printer(&self, major: Major) -> Result<Printer<'_>> {
        let option = |text: &String| match text.split_once('=') {
            Some((name, value)) => (name.to_owned(), Some(value.to_owned())),
            None => (text.clone(), None),
        };
        let options: Vec<_> = self.options.iter().map(option).collect();
        let two_phase = self.two_phase || format::asks_for_two_phase(&self.plugin, &options);
        let session = Session {
            two_phase_from: two_phase.then_some(Lsn::ZERO),
            exclude: self.exclude.clone(),
            hex_types: self.hex_type.clone(),
            ..Session::new(major)
        };
        Ok(Printer {
            encoder: format::open(&self.plugin, &options, session)?,
            database: self.database.as_deref(),
            old_rows: if self.old_rows == "full" {
                OldRows::All
            } else {
                OldRows::Identity
            },
            lines: Lines::default(),
            is_wanted: false,
            printed_any: false,
        })
    }
}

struct Printer<'a> {
    encoder: Encoder,
    database: Option<&'a str>,
    old_rows: OldRows,
    lines: Lines,
    /// Of the current unit.
    is_wanted: bool,
    printed_any: bool,
}

impl Printer<'_> {
    fn replay(&mut self, replay: Replay) -> Result<()> {
        let start = replay.start();
        // On a terminal the output itself shows progress, and a bar would garble it.
        let bar = match io::stdout().is_terminal() {
            true => ProgressBar::hidden(),
            false => ProgressBar::new(replay.end.since(start)),
        };
        bar.set_style(ProgressStyle::with_template(
            "{wide_bar} {bytes} of {total_bytes} of WAL, {eta} left",
        )?);
        let progress = |printer: &mut Self, position: Lsn| {
            bar.set_position(position.since(start));
            Ok(printer.flush()?)
        };
        let outcome = replay.run(self.old_rows.clone(), self, progress);
        bar.finish_and_clear();
        self.finish(outcome)
    }

    fn print(&mut self, cursor: &mut Cursor) -> Result<()> {
        let mut read = || {
            while let Some(entry) = cursor.next()? {
                self.receive(&entry)?;
            }
            Ok(())
        };
        let outcome = read();
        self.finish(outcome)
    }

    /// What came before an error is printed too.
    fn finish(&mut self, outcome: Result<()>) -> Result<()> {
        self.flush()?;
        outcome
    }

    fn wants(&self, unit: &Transaction) -> bool {
        let is_named = |name: &str| *unit.database.name == *name.as_bytes();
        self.database.is_none_or(is_named) || matches!(unit.outcome, Outcome::Gap(_))
    }

    fn flush(&mut self) -> io::Result<()> {
        let written = io::stdout().write_all(&self.lines.0);
        self.lines.0.clear();
        written
    }
}

impl Recipient for Printer<'_> {
    #[inline(always)]
    fn receive(&mut self, entry: &Entry) -> Result<()> {
        if let Entry::Begin(unit) = entry {
            self.is_wanted = self.wants(unit);
            self.printed_any |= self.is_wanted;
        }
        match entry {
            _ if !self.is_wanted => {}
            Entry::Begin(unit) => drop(self.encoder.begin(unit, &mut self.lines)?),
            Entry::Event(unit, event) => self.encoder.event(unit, event, &mut self.lines)?,
            Entry::End(unit) => self.encoder.end(unit, &mut self.lines)?,
        }
        if self.lines.0.len() >= BATCH {
            self.flush()?;
        }
        Ok(())
    }
}
