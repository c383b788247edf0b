//! `waltee demo`: a primary, waltee, a standby and a consumer, all thrown away afterwards.

mod meter;
mod postgres;
mod site;
mod workload;

use std::io::{self, Write};

use anyhow::{Result, bail, ensure};
use bytesize::ByteSize;
use tokio::runtime::Runtime;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use site::{Programs, Site};
use workload::{SCENES, SUMMARY, Scene};

/// The most lines of one transaction that are shown.
const SHOWN_LINES: usize = 6;

/// Runs the demonstration to its end, or until it is interrupted.
pub fn run() -> Result<()> {
    let runtime = Runtime::new()?;
    let interrupted = catch_signals(&runtime)?;
    let outcome = perform(&runtime, &interrupted, &mut io::stdout());
    // Ctrl-C reaches the servers too, and their failure is not the news.
    if interrupted.is_cancelled() {
        bail!("interrupted; everything is stopped and removed");
    }
    outcome
}

fn perform(runtime: &Runtime, interrupted: &CancellationToken, out: &mut impl Write) -> Result<()> {
    let programs = Programs::find()?;
    let version = programs.version()?;
    writeln!(out, "Starting {version}, waltee and pg_recvlogical:")?;
    writeln!(out)?;
    writeln!(out, "  primary ==== WAN ====> waltee --+--> hot standby")?;
    writeln!(out, "                                  +--> consumer")?;
    let mut site = Site::start(runtime, programs, interrupted)?;

    let meters = [&site.wan, &site.to_standby, &site.to_consumer];
    let [set_up, ..] = meters.map(meter::Meter::take);
    for scene in &SCENES {
        play(scene, &mut site, out)?;
    }

    let end = site.on_primary("SELECT pg_current_wal_flush_lsn()")?;
    let replayed = format!("SELECT pg_last_wal_replay_lsn() >= '{end}'");
    site.wait_for("the standby to catch up", |site| {
        Ok(site.on_standby(&replayed)? == "t")
    })?;
    let summary = site.on_standby(SUMMARY)?;
    ensure!(summary == site.on_primary(SUMMARY)?, "the standby differs");
    let senders = site.on_primary("SELECT count(*) FROM pg_stat_replication")?;
    ensure!(senders == "1", "the primary has {senders} walsenders");
    writeln!(out, "\nThe standby equals the primary: {summary}.")?;
    writeln!(out, "The primary has one walsender.\n")?;

    for (meter, link) in [
        (&site.wan, "crossed the WAN"),
        (&site.to_standby, "went on to the standby"),
        (&site.to_consumer, "went on to the consumer, with no WAN"),
    ] {
        writeln!(out, "{:>12} {link}", ByteSize(meter.take()).to_string())?;
    }
    let set_up = ByteSize(set_up);
    writeln!(
        out,
        "\nThe base backup and the catalog took {set_up}, once."
    )?;

    drop(site);
    Ok(writeln!(out, "Everything is stopped and removed.")?)
}

/// Commits a scene on the primary, and shows what the consumer receives.
fn play(scene: &Scene, site: &mut Site<'_>, out: &mut impl Write) -> Result<()> {
    writeln!(out, "\n{}", scene.title)?;
    for line in scene.sql.lines() {
        writeln!(out, "   primary> {line}")?;
    }
    site.on_primary(&format!("BEGIN; {} COMMIT;", scene.sql))?;

    let mut count = 0;
    loop {
        let line = site.next_change()?;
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

/// Turns the signals that would end the process into a request, so that clean-up runs.
fn catch_signals(runtime: &Runtime) -> io::Result<CancellationToken> {
    let _context = runtime.enter();
    let interrupted = CancellationToken::new();
    for kind in [
        SignalKind::interrupt(),
        SignalKind::terminate(),
        SignalKind::hangup(),
    ] {
        let (mut signal, interrupted) = (signal(kind)?, interrupted.clone());
        runtime.spawn(async move {
            signal.recv().await;
            interrupted.cancel();
        });
    }
    Ok(interrupted)
}
