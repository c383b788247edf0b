//! `waltee undo`: print the SQL that takes transactions back.

use std::io::{self, BufWriter, Write};

use anyhow::{Context, Result};

use super::log::SourceFlags;
use crate::history::parse_xid;
use crate::history::undo::Undo;
use crate::names::Pattern;
use crate::wal::Xid;

/// Print one SQL transaction that takes transactions back on the live primary
#[derive(clap::Args)]
#[command(arg_required_else_help = true)]
pub struct Arguments {
    #[command(flatten)]
    source: SourceFlags,
    /// The transactions, as waltee log shows them
    #[arg(long = "xid", value_name = "XID", value_parser = parse_xid, value_delimiter = ',', required = true)]
    xids: Vec<Xid>,
    /// Look for them only in this database
    #[arg(long, value_name = "NAME")]
    database: Option<String>,
    /// Leave the changes to this table in place, such as those of an audit trigger
    #[arg(long = "keep-table", value_name = "[SCHEMA.]TABLE", value_parser = Pattern::of_tables_anywhere)]
    kept_tables: Vec<Pattern>,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let history = arguments.source.open_one()?;
    let database = arguments.database.as_deref().map(Pattern::of_name);
    let undo = Undo::plan(
        &history,
        &arguments.xids,
        database.as_ref(),
        &arguments.kept_tables,
    )?;
    let mut out = BufWriter::new(io::stdout().lock());
    let written = undo.write_script(&mut out).and_then(|()| out.flush());
    written.context("cannot write the script")?;
    let mut report = BufWriter::new(io::stderr().lock());
    Ok(undo
        .write_report(&mut report)
        .and_then(|()| report.flush())?)
}
