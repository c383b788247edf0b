//! `waltee target verify`: compare a mirror with its sources.

use std::io::{self, IsTerminal, Write};
use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::json;

use super::{ask, find};
use crate::cli::operator::{DataDirFlags, sources};
use crate::control::ControlRequest;
use crate::targets::Verdict;
use crate::targets::verify::{Finding, RowDifference, TableOutcome, VerifyRequest};
use crate::text::one_line;

/// How often progress is told where there is no terminal.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(10);

/// Compare a mirror with its sources. Exits with 0 if they are equal, 1 if not, and 2 if it cannot tell
#[derive(clap::Args)]
pub struct Arguments {
    target: String,
    /// Only this table and its partitions, by its name at the source
    #[arg(long, value_name = "SCHEMA.TABLE")]
    table: Option<String>,
    /// Mend the rows that differ, and compare again
    #[arg(long)]
    repair: bool,
    /// Print a line of JSON for each row that differs, for each table, and for each source
    #[arg(long)]
    json: bool,
}

struct Printer {
    json: bool,
    source: String,
    bar: ProgressBar,
    told: Instant,
    /// The greatest verdict, and the sums, over the source's tables so far.
    verdict: Verdict,
    tables: u64,
    rows: u64,
}

pub fn run(arguments: Arguments, data_dir: DataDirFlags, source: Option<&str>) -> ExitCode {
    let verdict = data_dir
        .path()
        .and_then(|root| verify(&root, arguments, source));
    ExitCode::from(
        match verdict.inspect_err(|error| eprintln!("waltee: {}", one_line(error))) {
            Ok(Verdict::Equal) => 0,
            Ok(Verdict::Different) => 1,
            Ok(Verdict::Unknown) | Err(_) => 2,
        },
    )
}

fn verify(
    root: &Path,
    Arguments {
        target,
        table,
        repair,
        json,
    }: Arguments,
    source: Option<&str>,
) -> Result<Verdict> {
    let readers = find(root, source, Some(&target))?;
    let (request, mut verdict) = (
        VerifyRequest {
            target,
            table,
            repair,
        },
        Verdict::Equal,
    );
    for source in sources(root, source)? {
        // Nobody can tell whether the target reads a source that is not running.
        if readers.iter().any(|it| it.source == source) || ask(root, &source, None)?.is_none() {
            let mut printer = Printer::new(json, source.clone())?;
            let answer = ControlRequest::Verify(source, request.clone())
                .send_with::<bool>(root, |it| printer.print(it));
            let failure = answer
                .and_then(|it| {
                    it.ok_or_else(|| {
                        anyhow!(
                            "the source is not running; if it was removed, move its directory away"
                        )
                    })
                })
                .err();
            verdict = verdict.max(printer.finish(failure).context("cannot print")?);
        }
    }
    Ok(verdict)
}

impl Printer {
    fn new(json: bool, source: String) -> Result<Self> {
        let bar = ProgressBar::new(0).with_style(ProgressStyle::with_template(
            "{bar:20} {pos} of {len} tables, {wide_msg}",
        )?);
        Ok(Self {
            json,
            source,
            bar,
            told: Instant::now(),
            verdict: Verdict::Equal,
            tables: 0,
            rows: 0,
        })
    }

    fn print(&mut self, finding: Finding) -> io::Result<()> {
        let text = match &finding {
            Finding::Progress {
                table,
                done,
                tables,
                rows,
            } => {
                let message = one_line(format!("{}: {table}, {rows} rows read", self.source));
                if !io::stderr().is_terminal() && self.told.elapsed() >= PROGRESS_INTERVAL {
                    eprintln!("{done} of {tables} tables, {message}");
                    self.told = Instant::now();
                }
                self.bar.set_length(*tables as u64);
                self.bar.set_position(*done as u64);
                self.bar.set_message(message);
                return Ok(());
            }
            Finding::Missing(row) => describe_row("missing", row),
            Finding::Extra(row) => describe_row("extra", row),
            Finding::Different(row) => describe_row("different", row),
            Finding::Table(table) => {
                (self.verdict, self.tables, self.rows) = (
                    self.verdict.max(table.verdict),
                    self.tables + 1,
                    self.rows + table.rows,
                );
                describe_table(table)
            }
        };
        self.write(&text, serde_json::to_value(finding)?)
    }

    fn finish(self, failure: Option<anyhow::Error>) -> io::Result<Verdict> {
        self.bar.finish_and_clear();
        let problem = failure.map(|it| format!("{it:#}"));
        let (verdict, tables, rows) = (
            self.verdict.max(
                problem
                    .as_ref()
                    .map_or(Verdict::Equal, |_| Verdict::Unknown),
            ),
            self.tables,
            self.rows,
        );
        let text = format!(
            "{verdict} (tables: {tables}, rows: {rows}){}",
            problem
                .iter()
                .map(|it| format!(": {it}"))
                .collect::<String>()
        );
        self.write(&text, json!({"kind": "source", "verdict": verdict, "tables": tables, "rows": rows, "problem": problem}))?;
        Ok(verdict)
    }

    fn write(&self, text: &str, mut value: serde_json::Value) -> io::Result<()> {
        value["source"] = self.source.clone().into();
        let line = if self.json {
            value.to_string()
        } else {
            one_line(format!("{}: {text}", self.source))
        };
        self.bar.suspend(|| writeln!(io::stdout(), "{line}"))
    }
}

fn describe_row(kind: &str, row: &RowDifference) -> String {
    let names = Vec::from_iter(row.key.keys().map(String::as_str)).join(", ");
    let values =
        Vec::from_iter(row.key.values().map(|it| it.as_str().unwrap_or("null"))).join(", ");
    let more = match (&row.columns[..], row.count) {
        ([], 1) => String::new(),
        ([], count) => format!(", {count} times"),
        (columns, _) => format!(" in {}", columns.join(", ")),
    };
    format!("{}: row ({names})=({values}) is {kind}{more}", row.table)
}

fn describe_table(it: &TableOutcome) -> String {
    let counts = [
        ("rows", it.rows),
        ("differences", it.differences),
        ("repaired", it.repaired),
    ];
    let counts: String = counts
        .iter()
        .filter(|it| it.1 > 0)
        .map(|(name, count)| format!(", {name}: {count}"))
        .collect();
    let problem: String = it.problem.iter().map(|it| format!(": {it}")).collect();
    format!(
        "{}: {} at {}{counts}{problem}",
        it.table, it.verdict, it.position
    )
}
