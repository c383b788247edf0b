//! `waltee demo`: a primary, waltee, a standby and a consumer, all thrown away afterwards.

mod deployment;
mod meter;
mod postgres;
mod workload;

use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use bytesize::ByteSize;
use tokio::runtime::Runtime;
use tokio::signal::unix::SignalKind;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::process::{STOP_SIGNALS, cancel_on};
use deployment::{Deployment, Programs};
use workload::{STEPS, SUMMARY, Step};

/// The most lines of one transaction that are shown.
const SHOWN_LINES: usize = 6;
const SIGNAL_DELAY: Duration = Duration::from_secs(1);

/// Runs the demonstration to its end, or until it is interrupted.
pub fn run() -> Result<()> {
    let runtime = Runtime::new()?;
    // These signals would end the process before it has cleaned up.
    let signals = STOP_SIGNALS.into_iter().chain([SignalKind::hangup()]);
    let interrupted = runtime.block_on(async { cancel_on(signals) })?;
    let outcome = demonstrate(&runtime, &interrupted, &mut io::stdout());
    // Ctrl-C reaches the servers too, so their failure is not reported. It may reach them first.
    if outcome.is_err() {
        runtime.block_on(async { timeout(SIGNAL_DELAY, interrupted.cancelled()).await.ok() });
    }
    if interrupted.is_cancelled() {
        bail!("interrupted; everything is stopped and removed");
    }
    outcome
}

fn demonstrate(
    runtime: &Runtime,
    interrupted: &CancellationToken,
    out: &mut impl Write,
) -> Result<()> {
    let programs = Programs::find()?;
    let version = programs.version()?;
    writeln!(out, "Starting {version}, waltee and pg_recvlogical:")?;
    writeln!(out)?;
    writeln!(out, "  primary ==== WAN ====> waltee --+--> hot standby")?;
    writeln!(out, "                                  +--> consumer")?;
    let mut deployment = Deployment::start(runtime, programs, interrupted)?;

    let meters = [
        &deployment.wan,
        &deployment.to_standby,
        &deployment.to_consumer,
    ];
    let [set_up, ..] = meters.map(meter::Meter::take);
    for step in &STEPS {
        run_step(step, &mut deployment, out)?;
    }

    let end = deployment.on_primary("SELECT pg_current_wal_flush_lsn()")?;
    let replayed = format!("SELECT pg_last_wal_replay_lsn() >= '{end}'");
    deployment.wait_for("the standby to catch up", |deployment| {
        Ok(deployment.on_standby(&replayed)? == "t")
    })?;
    let summary = deployment.on_standby(SUMMARY)?;
    ensure!(
        summary == deployment.on_primary(SUMMARY)?,
        "the standby differs"
    );
    let senders = deployment.on_primary("SELECT count(*) FROM pg_stat_replication")?;
    ensure!(senders == "1", "the primary has {senders} walsenders");
    writeln!(out, "\nThe standby equals the primary: {summary}.")?;
    writeln!(out, "The primary has one walsender.\n")?;

    for (meter, link) in [
        (&deployment.wan, "crossed the WAN"),
        (&deployment.to_standby, "went on to the standby"),
        (
            &deployment.to_consumer,
            "went on to the consumer, with no WAN",
        ),
    ] {
        writeln!(out, "{:>12} {link}", ByteSize(meter.take()).to_string())?;
    }
    let set_up = ByteSize(set_up);
    writeln!(
        out,
        "\nThe base backup and the catalog took {set_up}, once."
    )?;

    drop(deployment);
    Ok(writeln!(out, "Everything is stopped and removed.")?)
}

/// Commits a step on the primary, and shows what the consumer receives.
fn run_step(step: &Step, deployment: &mut Deployment<'_>, out: &mut impl Write) -> Result<()> {
    writeln!(out, "\n{}", step.title)?;
    for line in step.sql.lines() {
        writeln!(out, "   primary> {line}")?;
    }
    deployment.on_primary(&format!("BEGIN; {} COMMIT;", step.sql))?;

    let mut count = 0;
    loop {
        let line = deployment.next_change()?;
        let last = line.starts_with("COMMIT");
        if last && count > SHOWN_LINES {
            writeln!(out, "            ... and {} more", count - SHOWN_LINES)?;
        }
        if last || count < SHOWN_LINES {
            writeln!(out, "  consumer< {line}")?;
        }
        if last {
            return Ok(());
        }
        count += 1;
    }
}
