//! Topping off: applying the history to a restored database, less some transactions.
//!
//! A survey reads the history first, so a mistaken option is refused before anything is written,
//! and the first position at which an operator must act is known. The same walk is then repeated
//! up to there, with a writer. Progress commits with the rows, so any run may follow any other.

mod divergence;
mod foreign_keys;
mod keys;
mod large_objects;
mod options;
mod progress;
mod report;
mod sequences;
mod survey;
mod walk;
mod writer;

use anyhow::{Result, anyhow, bail};

pub use self::options::TopoffOptions;
use self::progress::TopoffProgress;
use self::report::say;
use self::survey::Survey;
use self::walk::TopoffPlan;
use self::writer::TopoffWriter;
use super::LogHistory;
use super::words::{self, count};
use crate::apply::ApplySession;
use crate::text::one_line;

/// Reports on the standard output. It fails if it stops short of the end.
pub async fn run(history: &LogHistory, options: &TopoffOptions) -> Result<()> {
    history.check_end()?;
    let mut session = ApplySession::open(&options.into).await?;
    let mut progress = TopoffProgress::find(&session, history, options).await?;
    let mut plan = TopoffPlan::new(&session, history, options, &progress).await?;
    let mut survey = Survey::take(&plan, false)?;
    survey.check(&plan, &progress)?;
    progress.skip.clone_from(&plan.skip);

    let (source, database) = (&history.source, &options.database);
    let (start, done) = (progress.start, progress.done.lsn);
    say(format!("history of {source}/{database}, from {start}"))?;
    if progress.has_moved() {
        say(format!("earlier runs have applied it up to {done}"))?;
    }
    if options.dry_run {
        survey = Survey::take(&plan, true)?;
        summarize(&survey, "would apply")?;
        return say("this was a dry run: nothing was changed");
    }

    let stop = survey.stop.take();
    plan.end = stop.as_ref().map_or(survey.end, |it| it.0);
    let mut writer = TopoffWriter::open(&mut session, history, progress).await?;
    let outcome = loop {
        match writer.apply(&plan).await {
            Err(_) if writer.can_narrow_failure() => writer.roll_back().await.map_err(|error| {
                anyhow!("{error:#}; run this again, and it goes on where it was")
            })?,
            outcome => break outcome,
        }
    };
    let outcome = outcome.map_err(one_line);
    outcome.map_err(|error| anyhow!("{error}; what came before is applied, so mend that in the restored database and run this again, or add the transaction to --skip-xid"))?;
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
    let changes = count(survey.changes, "change");
    let transactions = count(survey.transactions, "transaction");
    let end = survey.end.lsn;
    say(format!(
        "{verb} {changes} in {transactions}, up to {end}{last}"
    ))?;
    if survey.dependent > 0 {
        say(format!(
            "{} depended on what was skipped: check those rows",
            count(survey.dependent, "change")
        ))?;
    }
    if !survey.stale_views.is_empty() {
        let views = words::list(survey.stale_views.iter().cloned());
        say(format!("refresh these materialized views: {views}"))?;
    }
    if let Some((first, number)) = survey.undecoded {
        say(format!(
            "large objects were written by {}, from {first} on, and are missing: the source did not have large_objects = true; copy them from the source by hand, since rows may point at them",
            count(number, "transaction")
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
