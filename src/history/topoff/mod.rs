//! Topping off: applying the history to a restored database, less some transactions.
//!
//! A survey reads the history first, so a mistaken option is refused before anything is written,
//! and the first place that takes an operator is known. The same walk is then repeated up to that
//! place, with a writer. Progress commits with the rows, so any run may follow any other.

mod foreign_keys;
mod progress;
mod sequences;
mod shadow;
mod survey;
mod walk;
mod writer;

use std::io::Write;

use anyhow::{Error, Result, anyhow, bail};

use self::progress::Progress;
use self::survey::Survey;
use self::walk::Plan;
use self::writer::Writer;
use super::LogHistory;
use super::words::{self, count};
use crate::apply::Session;
use crate::targets::Halt;
use crate::upstream::Conninfo;
use crate::wal::{Lsn, Xid};

pub struct Options {
    pub into: Conninfo,
    /// Its name at the source.
    pub database: String,
    pub skip: Vec<Xid>,
    pub from: Option<Lsn>,
    pub to: Option<Lsn>,
    pub ddl_done: Vec<Lsn>,
    pub dry_run: bool,
}

/// Reports on the standard output. It fails if it stops short of the end.
pub async fn run(history: &LogHistory, options: &Options) -> Result<()> {
    history.check_end()?;
    let mut session = Session::open(&options.into).await.map_err(plain)?;
    let mut progress = Progress::find(&session, history, options).await?;
    let mut plan = Plan::new(&session, history, options, &progress).await?;
    let mut survey = Survey::take(&plan, false)?;
    survey.check(&plan, &progress)?;
    progress.skip.clone_from(&plan.skip);

    let (source, database) = (&history.source, &options.database);
    say(format!(
        "history of {source}/{database}, from {}",
        progress.start
    ))?;
    if progress.has_moved() {
        say(format!(
            "earlier runs have applied it up to {}",
            progress.done.lsn
        ))?;
    }
    if options.dry_run {
        survey = Survey::take(&plan, true)?;
        summarize(&survey, "would apply")?;
        say("this was a dry run: nothing was changed")?;
        return Ok(());
    }

    let stop = survey.stop.take();
    plan.end = stop.as_ref().map_or(survey.end, |it| it.0);
    let mut writer = Writer::open(&mut session, history, progress).await?;
    let mut outcome = writer.apply(&plan, false).await;
    if outcome.is_err() {
        (writer.roll_back().await)
            .map_err(|error| anyhow!("{error:#}; run this again, and it goes on where it was"))?;
        // One change at a time, to apply all before the one that fails, and to name that one.
        outcome = writer.apply(&plan, true).await;
    }
    outcome.map_err(|error| anyhow!("{error:#}; what came before is applied, so mend that in the restored database and run this again, or add the transaction to --skip-xid"))?;
    if stop.is_some() {
        survey = Survey::take(&plan, false)?;
    }
    summarize(&survey, "applied")?;
    if let Some((_, reason)) = stop {
        bail!("stopped: {reason}");
    }
    for line in foreign_keys::broken(&session, &survey.diverged).await? {
        say(line)?;
    }
    let unfollowed = sequences::unfollowed(&session).await?;
    if !unfollowed.is_empty() {
        say(format!(
            "check these sequences, which are no column's plain default and were not moved: {}",
            words::list(unfollowed)
        ))?;
    }
    Ok(())
}

fn summarize(survey: &Survey, verb: &str) -> Result<()> {
    let last = survey.last.map_or(String::new(), |it| {
        format!("; the last committed at {}", words::time(it))
    });
    let (changes, transactions) = (
        count(survey.changes, "change"),
        count(survey.transactions, "transaction"),
    );
    say(format!(
        "{verb} {changes} in {transactions}, up to {}{last}",
        survey.end.lsn
    ))?;
    if survey.dependent > 0 {
        say(format!(
            "{} depended on what was skipped: check those rows",
            count(survey.dependent, "change")
        ))?;
    }
    if !survey.stale_views.is_empty() {
        say(format!(
            "refresh these materialized views: {}",
            words::list(survey.stale_views.iter().cloned())
        ))?;
    }
    if survey.rowless > 0 {
        say(format!(
            "{} wrote nothing that the history holds: if they changed indexes, constraints, functions, types, grants or the like, repeat that by hand",
            count(survey.rowless, "transaction")
        ))?;
    }
    for (database, &number) in &survey.elsewhere {
        say(format!(
            "database {database} has {} in this time, and needs a run of its own",
            count(number, "transaction")
        ))?;
    }
    Ok(())
}

/// A report that cannot be written stops the run, since it is part of the result.
fn say(line: impl AsRef<str>) -> Result<()> {
    let written = writeln!(
        std::io::stdout(),
        "{}",
        line.as_ref().replace(char::is_control, " ")
    );
    written.map_err(|error| anyhow!("cannot write the report: {error}"))
}

/// A target's remedies do not apply here.
fn plain(halt: Halt) -> Error {
    match halt {
        Halt::Again => anyhow!("a deadlock or a conflict with another session"),
        Halt::Waiting(reason) => anyhow!(reason),
        Halt::Stopped(stop) => anyhow!(stop.cause),
    }
}
