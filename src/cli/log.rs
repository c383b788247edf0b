//! `waltee log`: search the retained history.

use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};

use super::operator::{DataDirFlags, sources};
use crate::format::Template;
use crate::history::{LogHistory, Query};

/// Search the retained history of changes
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    flags: SourceFlags,
    #[command(flatten)]
    query: Query,
    /// Print JSON lines
    #[arg(long)]
    json: bool,
    /// Print what a target's template makes of the JSON lines
    #[arg(long, value_name = "FILE", conflicts_with = "json")]
    template: Option<PathBuf>,
}

// Where the history is.
#[derive(clap::Args)]
pub(super) struct SourceFlags {
    #[command(flatten)]
    data_dir: DataDirFlags,
    /// The source, if there are several
    #[arg(long, value_name = "NAME")]
    source: Option<String>,
}

impl SourceFlags {
    /// Returns the data directory, and the chosen sources in it.
    pub(super) fn find(self) -> Result<(PathBuf, Vec<String>)> {
        let root = self.data_dir.path()?;
        let sources = sources(&root, self.source.as_deref())?;
        Ok((root, sources))
    }

    /// Opens the history of the one source that is meant.
    pub(super) fn open_one(self) -> Result<LogHistory> {
        let (root, sources) = self.find()?;
        let [source] = &sources[..] else {
            bail!("choose a source with --source: {}", sources.join(", "));
        };
        LogHistory::open(&root, source)
    }
}

pub fn run(
    Arguments {
        flags,
        query,
        json,
        template,
    }: Arguments,
) -> Result<()> {
    let Query {
        from,
        to,
        since,
        until,
        ..
    } = query;
    ensure!(from <= to || to.is_none(), "--from is after --to");
    ensure!(
        since <= until || until.is_none(),
        "--since is after --until"
    );
    let template = template.as_deref().map(Template::load).transpose()?;
    let (root, sources) = flags.find()?;
    let mut out = BufWriter::with_capacity(64 << 10, io::stdout().lock());
    let (mut found, mut histories, mut failures) = (0, Vec::new(), Vec::new());
    for source in &sources {
        let searched = LogHistory::open(&root, source).and_then(|history| {
            if let Some(start) = history.shortfall(from, since)? {
                eprintln!("waltee: source {source} keeps no history from before {start}");
            }
            let printed = query.print(&history, json, template.as_ref(), &mut out);
            histories.push(history);
            out.flush()?;
            printed
        });
        match searched {
            Ok(count) => found += count,
            Err(error) if is_broken_pipe(&error) => return Ok(()),
            Err(error) => failures.push(format!("source {source}: {error:#}")),
        }
    }
    ensure!(failures.is_empty(), failures.join("; "));
    let hint = match query.keys.is_empty() {
        true => "",
        false => "; each --key is one COLUMN=VALUE, or the value of a key of one column",
    };
    match (query.unknown_name(&histories), found) {
        (Some(problem), 0) => bail!(problem),
        (Some(problem), _) => eprintln!("waltee: {problem}"),
        (None, 0) => eprintln!("waltee: no change in the retained history matches{hint}"),
        (None, _) => {}
    }
    Ok(())
}

/// Whether the reader of the output, such as `head`, has had enough.
pub(super) fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref().map(io::Error::kind) == Some(ErrorKind::BrokenPipe)
}
