//! `verify_every`: comparing each table again and again, at a bounded cost.

use std::time::{Duration, Instant};

use tokio::sync::Mutex;
use tokio::time::sleep;

use super::round::Round;
use super::run::Verification;
use crate::targets::halt::Result;
use crate::targets::worker::Pair;
use crate::targets::{PostgresConfig, TableCheck, Verdict};

/// No round begins another table after this long, so that its snapshots do not hold back vacuum.
const LONGEST_ROUND: Duration = Duration::from_secs(10);
/// After a round, none begins for this many times as long.
const REST_FACTOR: u32 = 9;
/// A table that could not be compared is due after this part of the interval.
const SOONER: u32 = 10;

/// All targets and sources take turns.
static TURN: Mutex<()> = Mutex::const_new(());

/// Compares the tables that are due, and returns how long it is until the next one is.
pub async fn run(pair: &Pair, config: &PostgresConfig, interval: Duration) -> Result<Duration> {
    let due_in = |it: &TableCheck| {
        let interval = if it.verdict == Verdict::Unknown {
            interval / SOONER
        } else {
            interval
        };
        interval.saturating_sub(it.time.elapsed().unwrap_or_default())
    };
    let next = || pair.status.borrow().checks.values().map(due_in).min();
    // A target that does not stream has a fault of its own.
    pair.wait_until_streaming(|_| true).await;
    let (mut verification, mut is_due) = (
        Verification::new(pair, config, false, None),
        next().is_none_or(|it| it.is_zero()),
    );
    while is_due || !verification.is_done() {
        let turn = TURN.lock().await;
        let round = Round::open(pair, config).await?.0;
        let (started, listed) = (Instant::now(), verification.list(&round).await?);
        if std::mem::take(&mut is_due) {
            let checks = pair.status.borrow().checks.clone();
            verification.choose(listed.iter().map(|it| it.oid).filter(|oid| {
                checks
                    .get(oid)
                    .is_none_or(|it| due_in(it) <= interval / SOONER)
            }));
        }
        let outcome = verification.go_on(round, &listed, LONGEST_ROUND).await;
        sleep(started.elapsed() * REST_FACTOR).await;
        drop(turn);
        outcome?;
    }
    Ok(next().unwrap_or(interval).max(interval / SOONER))
}
