//! `waltee replay`: print transactions with no server running.

use std::collections::BTreeMap;
use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;

use anyhow::{Result, bail};
use indicatif::{ProgressBar, ProgressStyle};

use super::log::is_broken_pipe;
use super::orphans::with_lost;
use crate::change::{Database, Outcome, Transaction};
use crate::datum::Name;
use crate::decode::{Decoder, DecoderSettings, TableScope};
use crate::format::{self, Consumer, Encoder, Lines};
use crate::names::Redaction;
use crate::names::{Pattern, Unmatched, utf8};
use crate::source::Replay;
use crate::store::{Cursor, Entry, Fork, Recipient};
use crate::wal::{Lsn, Major};

/// Output is written once this many bytes are waiting.
const BATCH: usize = 64 << 10;

/// Print the transactions of a recording, or of a base backup's WAL archive
#[derive(clap::Args)]
#[command(arg_required_else_help = true)]
pub struct Arguments {
    /// What `waltee record` wrote, or the directory of a failover's orphans
    #[arg(
        value_name = "DIR",
        required_unless_present = "backup",
        conflicts_with = "backup"
    )]
    recording: Option<PathBuf>,
    /// A plain base backup, which gives the catalog
    #[arg(long, value_name = "DIR", requires = "wal")]
    backup: Option<PathBuf>,
    /// The WAL archived since that backup began; or after a failover's orphans, the failed primary's pg_wal
    #[arg(long, value_name = "DIR")]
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
    /// Mark the out-of-line values that an update leaves alone as unchanged, or fill them in
    #[arg(long, value_name = "HOW", default_value = "unchanged", value_parser = ["unchanged", "fill"])]
    toast: String,
    /// Fill in the values of this table only (SCHEMA.TABLE)
    #[arg(long, value_name = "NAME", value_parser = Pattern::of_table_or_schema)]
    toast_table: Vec<Pattern>,
    /// Print changes to large objects, in the format waltee
    #[arg(long)]
    large_objects: bool,
    /// Leave out a table (SCHEMA.TABLE) or a column (SCHEMA.TABLE.COLUMN)
    #[arg(long, value_name = "NAME", value_parser = Pattern::of_table_or_column)]
    exclude: Vec<Pattern>,
    /// Print the stored bytes of this type as hex
    #[arg(long, value_name = "TYPE", value_parser = Pattern::of_type)]
    hex_type: Vec<Pattern>,
}

pub fn run(arguments: Arguments) -> Result<()> {
    match arguments.print() {
        Err(error) if is_broken_pipe(&error) => Ok(()),
        outcome => outcome,
    }
}

impl Arguments {
    fn print(&self) -> Result<()> {
        let replay = match (&self.recording, &self.backup, &self.wal) {
            (Some(dir), _, wal) => match (Fork::load(dir)?, wal) {
                (Some(fork), _) => {
                    let mut printer = self.printer(fork.major)?;
                    let print = |log| printer.print(&mut fork.cursor_on(&log));
                    return with_lost(&fork, wal.as_deref(), print);
                }
                (None, None) => Replay::of_recording(dir)?,
                (None, Some(_)) => {
                    bail!("--wal goes with --backup, or with the directory of a failover's orphans")
                }
            },
            (None, Some(backup), Some(wal)) => Replay::of_backup(backup, wal)?,
            _ => bail!("give either a recording, or --backup and --wal"),
        };
        self.printer(replay.major())?.replay(replay)
    }

    fn printer(&self, major: Major) -> Result<Printer> {
        let option = |text: &String| match text.split_once('=') {
            Some((name, value)) => (name.to_owned(), Some(value.to_owned())),
            None => (text.clone(), None),
        };
        let options: Vec<_> = self.options.iter().map(option).collect();
        let two_phase = self.two_phase || format::asks_for_two_phase(&self.plugin, &options);
        let (exclude, hex_types) = (self.exclude.clone(), self.hex_type.clone());
        let consumer = Consumer {
            two_phase_from: two_phase.then_some(Lsn::ZERO),
            redaction: Redaction {
                exclude,
                hex_types,
                history: None,
            },
            ..Consumer::new(major)
        };
        Ok(Printer {
            encoder: format::open(&self.plugin, &options, consumer)?,
            database: self.database.as_deref().map(Pattern::of_name),
            databases: BTreeMap::new(),
            settings: DecoderSettings {
                old_rows: match self.old_rows.as_str() {
                    "full" => TableScope::All,
                    _ => TableScope::None,
                },
                toast: match (self.toast.as_str(), &self.toast_table[..]) {
                    ("fill", []) => TableScope::All,
                    ("fill", tables) => TableScope::of(tables),
                    (_, []) => TableScope::None,
                    _ => bail!("--toast-table needs --toast fill"),
                },
                large_objects: self.large_objects,
            },
            lines: Lines::default(),
            is_wanted: false,
        })
    }
}

struct Printer {
    encoder: Encoder,
    database: Option<Pattern>,
    /// Under `--database`, each database that has been met, and whether it is the one.
    databases: BTreeMap<Name, bool>,
    settings: DecoderSettings,
    lines: Lines,
    /// Whether the current transaction is printed.
    is_wanted: bool,
}

impl Printer {
    fn replay(&mut self, replay: Replay) -> Result<()> {
        let start = replay.start();
        if let Some(name) =
            (self.database.as_ref().map(Pattern::last)).filter(|it| replay.has_database(it))
        {
            self.databases.insert(name.into(), true);
        }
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
        let outcome = replay.decode(self.settings.clone(), self, progress);
        bar.finish_and_clear();
        outcome.iter().for_each(warn_of_misses);
        // The program ends next, and need not free a catalog row by row.
        self.finish(outcome.map(std::mem::forget))?;
        self.missing_database()
            .map_or(Ok(()), |it| bail!("there is no database {it}"))
    }

    fn print(&mut self, cursor: &mut Cursor) -> Result<()> {
        let mut read = || {
            while let Some(entry) = cursor.next()? {
                self.receive(&entry)?;
            }
            Ok(())
        };
        let outcome = read();
        self.finish(outcome)?;
        if let Some(name) = self.missing_database() {
            eprintln!("waltee: no orphan is of database {name}");
        }
        Ok(())
    }

    /// Prints what came before an error too.
    fn finish(&mut self, outcome: Result<()>) -> Result<()> {
        self.flush()?;
        outcome
    }

    fn missing_database(&self) -> Option<Unmatched> {
        let met = self.databases.keys().map(|it| [it.to_string()]);
        let unmatched = self.database.as_ref()?.find(met).err();
        unmatched.filter(|_| !self.databases.values().any(|&wanted| wanted))
    }

    fn wants(&mut self, txn: &Transaction) -> bool {
        let (Some(wanted), false) = (&self.database, matches!(txn.outcome, Outcome::Gap(_))) else {
            return true;
        };
        let Database { name, encoding, .. } = &txn.database;
        let matches = || wanted.matches(&[utf8(name, *encoding)]);
        *self.databases.entry(name.clone()).or_insert_with(matches)
    }

    fn flush(&mut self) -> io::Result<()> {
        let written = io::stdout().write_all(&self.lines.0);
        self.lines.0.clear();
        written
    }
}

fn warn_of_misses(decoder: &Decoder) {
    for (table, miss) in decoder.state().toast().misses() {
        let why = match miss.was_filled {
            true => "neither the backup nor the WAL has them",
            false => "they are older than the recording; replay a base backup instead",
        };
        eprintln!("waltee: {}: {why}", miss.describe(table));
    }
}

impl Recipient for Printer {
    #[inline(always)]
    fn receive(&mut self, entry: &Entry) -> Result<()> {
        if let Entry::Begin(txn) = entry {
            self.is_wanted = self.wants(txn);
        }
        match entry {
            _ if !self.is_wanted => {}
            Entry::Begin(txn) => drop(self.encoder.begin(txn, &mut self.lines)?),
            Entry::Event(txn, event) => self.encoder.event(txn, event, &mut self.lines)?,
            Entry::End(txn) => self.encoder.end(txn, &mut self.lines)?,
        }
        if self.lines.0.len() >= BATCH {
            self.flush()?;
        }
        Ok(())
    }
}
