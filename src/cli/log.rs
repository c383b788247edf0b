//! `waltee log`: search the retained history.

use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};

use super::slot::sources;
use crate::config::Config;
use crate::history::{Key, LogHistory, Query, Style, parse_time};
use crate::names::Pattern;
use crate::wal::{Lsn, Timestamp, Xid};

/// Search the retained history of changes
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    place: Place,
    /// Only this database
    #[arg(long, value_name = "NAME")]
    database: Option<String>,
    /// Only these tables and their partitions; * stands for any characters
    #[arg(long = "table", value_name = "[SCHEMA.]TABLE", value_parser = Pattern::of_tables_anywhere)]
    tables: Vec<Pattern>,
    /// Only rows with this key, or with this value in this column; repeat it for more columns
    #[arg(long = "key", value_name = "[COLUMN=]VALUE", value_parser = key)]
    keys: Vec<Key>,
    /// Only these transactions
    #[arg(long = "xid", value_name = "XID", value_parser = xid, value_delimiter = ',')]
    xids: Vec<Xid>,
    /// Only what committed at this position or later
    #[arg(long, value_name = "LSN")]
    from: Option<Lsn>,
    /// Only what committed at this position or earlier
    #[arg(long, value_name = "LSN")]
    to: Option<Lsn>,
    /// Only what committed at this time or later, such as "2025-03-03 14:05-06" or "2h ago"
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: Option<Timestamp>,
    /// Only what committed at this time or earlier
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    until: Option<Timestamp>,
    /// Print JSON lines
    #[arg(long)]
    json: bool,
}

// Where the history is.
#[derive(clap::Args)]
pub(super) struct Place {
    /// The configuration file that waltee runs with
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The data directory, in place of --config
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// The source, if there are several
    #[arg(long, value_name = "NAME")]
    source: Option<String>,
}

impl Place {
    /// The data directory, and the chosen sources in it.
    pub(super) fn find(self) -> Result<(PathBuf, Vec<String>)> {
        let root = match (self.config, self.data_dir) {
            (Some(config), None) => Config::data_dir_in(&config)?,
            (None, Some(root)) => root,
            _ => bail!("give either --config or --data-dir"),
        };
        let sources = sources(&root, self.source.as_deref())?;
        Ok((root, sources))
    }
}

pub fn run(arguments: Arguments) -> Result<()> {
    let Arguments {
        place,
        database,
        tables,
        keys,
        xids,
        from,
        to,
        since,
        until,
        json,
    } = arguments;
    ensure!(
        from.zip(to).is_none_or(|(from, to)| from <= to),
        "--from is after --to"
    );
    ensure!(
        since.zip(until).is_none_or(|(since, until)| since <= until),
        "--since is after --until"
    );
    let query = Query {
        database,
        tables,
        keys,
        xids,
        from,
        to,
        since,
        until,
    };
    let style = if json { Style::Json } else { Style::Text };
    let (root, sources) = place.find()?;
    let mut out = BufWriter::with_capacity(64 << 10, io::stdout().lock());
    let (mut found, mut failures) = (0, Vec::new());
    for source in &sources {
        let searched = LogHistory::open(&root, source).and_then(|history| {
            if let Some(reach) = history.shortfall(&query)? {
                eprintln!("waltee: source {source} keeps no history from before {reach}");
            }
            let printed = query.print(&history, style, &mut out);
            out.flush()?;
            printed
        });
        match searched {
            Ok(count) => found += count,
            // Whoever reads, such as `head`, has had enough.
            Err(error)
                if error.downcast_ref().map(io::Error::kind) == Some(ErrorKind::BrokenPipe) =>
            {
                return Ok(());
            }
            Err(error) => failures.push(format!("source {source}: {error:#}")),
        }
    }
    ensure!(failures.is_empty(), failures.join("; "));
    if found == 0 {
        eprintln!("waltee: no change in the retained history matches");
    }
    Ok(())
}

/// An xid as `xmin` shows it, or with its epoch, as `pg_current_xact_id()` does.
pub(super) fn xid(text: &str) -> Result<Xid> {
    let number: u64 = text
        .trim()
        .parse()
        .ok()
        .context("write a transaction's number, such as 771")?;
    Ok(Xid(number as u32))
}

fn key(text: &str) -> Result<Key> {
    let (column, value) = text
        .split_once('=')
        .map_or((None, text), |(column, value)| (Some(column), value));
    ensure!(column != Some(""), "write a value, or COLUMN=VALUE");
    Ok(Key {
        column: column.map(Into::into),
        value: value.to_owned(),
    })
}
