//! `waltee topoff`: apply the retained history to a restored database.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::log::SourceFlags;
use super::orphans::with_lost;
use crate::history::{parse_xid, topoff};
use crate::store::Fork;
use crate::upstream::Conninfo;
use crate::wal::{Lsn, Xid};

/// Apply the history to a database that was restored to a point in time, from that point on
#[derive(clap::Args)]
#[command(arg_required_else_help = true)]
pub struct Arguments {
    #[command(flatten)]
    source: SourceFlags,
    /// The restored database, as a superuser
    #[arg(long, value_name = "CONNINFO")]
    into: String,
    /// The database's name at the source, if it is another
    #[arg(long, value_name = "NAME")]
    database: Option<String>,
    /// Leave out these transactions
    #[arg(long, value_name = "XID", value_parser = parse_xid, value_delimiter = ',')]
    skip_xid: Vec<Xid>,
    /// Where the restored database ends, if it cannot tell that itself
    #[arg(long, value_name = "LSN")]
    from: Option<Lsn>,
    /// Apply only what committed at this position or earlier
    #[arg(long, value_name = "LSN")]
    to: Option<Lsn>,
    /// Go past the schema changes at this position, which you have made by hand
    #[arg(long, value_name = "LSN", value_delimiter = ',')]
    ddl_done: Vec<Lsn>,
    /// Apply a failover's orphans in place of the history, to the new primary
    #[arg(long, value_name = "DIR", conflicts_with = "from")]
    orphans: Option<PathBuf>,
    /// The failed primary's pg_wal, for the transactions that never left it
    #[arg(long, value_name = "DIR", requires = "orphans")]
    wal: Option<PathBuf>,
    /// Report what would be done, and change nothing
    #[arg(long)]
    dry_run: bool,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let into = Conninfo::parse(&arguments.into, Path::new("")).context("--into")?;
    let history = arguments.source.open_one()?;
    let options = topoff::TopoffOptions {
        database: (arguments.database).unwrap_or_else(|| into.database().to_owned()),
        into,
        skip: arguments.skip_xid,
        from: arguments.from,
        to: arguments.to,
        ddl_done: arguments.ddl_done,
        dry_run: arguments.dry_run,
    };
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let Some(dir) = arguments.orphans else {
        return runtime.block_on(topoff::run(&history, &options));
    };
    let no_orphans = || format!("{} is no directory of a failover's orphans", dir.display());
    let fork = Fork::load(&dir)?.with_context(no_orphans)?;
    with_lost(&fork, arguments.wal.as_deref(), |log| {
        runtime.block_on(topoff::run(&history.lost_at(&fork, log)?, &options))
    })
}
