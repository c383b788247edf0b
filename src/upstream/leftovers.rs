//! What a failover can leave behind on the other servers of a source: one that is past the fork,
//! and waltee's slots on the former primary.
//!
//! Those slots are named and never dropped, since another waltee may be streaming from that server.

use std::time::Duration;

use anyhow::Result;
use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout};
use tokio_postgres::Client;

use super::{Conninfo, Primary, ReplicationSession};
use crate::alerts::{AlertKind, Alerts};
use crate::backoff::Backoff;
use crate::store::{Owner, TimelineHistory};
use crate::wal::{Lsn, SystemId, Timeline};

/// A server that takes longer to answer counts as away.
const SERVER_TIMEOUT: Duration = Duration::from_secs(5);
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(15);

/// A standby's control file may still have a timeline that it has left, but never a later one.
const STANDING: &str = "SELECT system_identifier, pg_is_in_recovery(), \
        CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_lsn() END::text, \
        CASE WHEN pg_is_in_recovery() THEN greatest(timeline_id, min_recovery_end_timeline) \
            ELSE ('x' || left(pg_walfile_name(pg_current_wal_insert_lsn()), 8))::bit(32)::int END, \
        min_recovery_end_lsn::text, \
        ARRAY(SELECT slot_name::text FROM pg_replication_slots WHERE NOT active ORDER BY 1), \
        ARRAY(SELECT slot_name::text FROM pg_replication_slots WHERE active) \
    FROM pg_control_system(), pg_control_checkpoint(), pg_control_recovery()";

pub struct Leftover {
    pub kind: AlertKind,
    /// The host and port that it is on.
    pub server: String,
    pub problem: String,
    pub remedy: String,
}

/// A source's servers, and how its present primary stands.
pub struct Servers<'a> {
    pub primary: &'a Conninfo,
    pub standby: Option<&'a Conninfo>,
    pub slot: &'a str,
    /// The host of `primary` that is the primary now.
    pub current: &'a str,
    pub system_id: SystemId,
    pub history: &'a TimelineHistory,
}

impl Servers<'_> {
    /// Asks every server but the primary. One that is away has nothing to tell.
    pub async fn leftovers(&self) -> Vec<Leftover> {
        let others = self.primary.others(self.current, self.standby);
        let has_failed_over = self.history.timeline() > Timeline(1);
        let asked = others
            .iter()
            .filter(|_| has_failed_over)
            .map(async |server| {
                let ask = async { self.ask(server, &server.sql(None).await?).await };
                (timeout(SERVER_TIMEOUT, ask).await).map_or(Vec::new(), Result::unwrap_or_default)
            });
        join_all(asked).await.into_iter().flatten().collect()
    }

    async fn ask(&self, server: &Conninfo, client: &Client) -> Result<Vec<Leftover>> {
        let row = client.query_one(STANDING, &[]).await?;
        let lsn = |index| anyhow::Ok(row.try_get::<_, &str>(index)?.parse::<Lsn>()?);
        let (is_standby, position): (bool, _) = (row.try_get(1)?, lsn(2)?);
        let timeline = Timeline(row.try_get::<_, i32>(3)?.cast_unsigned());
        let (ours, mut found) = (self.history.timeline(), Vec::new());
        if row.try_get::<_, i64>(0)?.cast_unsigned() != self.system_id.0
            || !is_standby && timeline >= ours
        {
            return Ok(found);
        }
        let mut add = |kind, problem, remedy| {
            let server = server.to_string();
            found.push(Leftover {
                kind,
                server,
                problem,
                remedy,
            })
        };
        let fork = match is_standby {
            true => {
                self.fork_of_standby(server, timeline, position, lsn(4)?)
                    .await
            }
            false => Some(self.history.end_of(timeline).map_or(Lsn::ZERO, |it| it.at)),
        };
        if let Some(fork) = fork {
            let what = if is_standby {
                "standby"
            } else {
                "former primary"
            };
            let problem = format!(
                "{what} {server} has gone on along timeline {timeline}, which the source left at {fork}, and can never stream"
            );
            let remedy = rewind_remedy(self.primary, self.current);
            add(AlertKind::StandbyForked, problem, remedy);
        }
        let (mut idle, active): (Vec<&str>, Vec<&str>) = (row.try_get(5)?, row.try_get(6)?);
        idle.retain(|it| *it == self.slot || Owner::of_slot_name(it, self.slot).is_some());
        // Rewinding removes the slots too, and until then they keep what never left that server.
        for name in idle
            .iter()
            .filter(|_| fork.is_none() && !active.contains(&self.slot))
        {
            let keeps = if *name == self.slot {
                ", where it keeps WAL for ever"
            } else {
                ""
            };
            add(
                AlertKind::SlotLeftover,
                format!("slot \"{name}\" is left on {server}, which is not the primary{keeps}"),
                format!("run there: SELECT pg_drop_replication_slot('{name}');"),
            );
        }
        Ok(found)
    }

    /// Returns the fork, if the standby has `replayed` WAL beyond it. Only its walsender tells the
    /// timeline that it is on now. Failing that, its control file must have got so far.
    async fn fork_of_standby(
        &self,
        standby: &Conninfo,
        recorded: Timeline,
        replayed: Lsn,
        recovered: Lsn,
    ) -> Option<Lsn> {
        let left = self.history.end_of(recorded).map(|it| it.at);
        if recorded >= self.history.timeline() || left.is_some_and(|at| replayed <= at) {
            return None;
        }
        let Ok(session) = ReplicationSession::open(standby, |_| Ok(())).await else {
            return left.filter(|&at| at < recovered);
        };
        let history = session.history.clone();
        session.close().await;
        let fork = self.history.fork_from(&history);
        fork.filter(|&at| at < replayed && history.timeline() < self.history.timeline())
    }
}

/// Returns how to bring back a server that is past a fork. `current` is a host of `primary`.
pub fn rewind_remedy(primary: &Conninfo, current: &str) -> String {
    format!(
        "stop it, read what it alone has with waltee replay ORPHANS --wal ITS_PG_WAL, and run: pg_rewind -D ITS_DATA_DIRECTORY --source-server=\"{} user=postgres\"",
        primary.only(current).host_and_port()
    )
}

impl Primary {
    /// Keeps the alerts about leftovers standing. It asks most often right after a failover.
    pub async fn watch_leftovers(self, standby: Option<Conninfo>, slot: String, alerts: Alerts) {
        let mut backoff = Backoff::new(FIRST_PAUSE, LONGEST_PAUSE);
        let (mut asked_on, mut due) = (Timeline(0), Instant::now());
        loop {
            sleep(FIRST_PAUSE).await;
            let (history, current) = (self.spool.history(), self.server());
            if !self.is_streaming() || history.timeline() == asked_on && Instant::now() < due {
                continue;
            }
            let servers = Servers {
                primary: self.conninfo(),
                standby: standby.as_ref(),
                slot: &slot,
                current: &current,
                system_id: self.spool.cluster().system_id,
                history: &history,
            };
            let found = servers.leftovers().await;
            for kind in [AlertKind::StandbyForked, AlertKind::SlotLeftover] {
                let of_kind = found.iter().filter(|it| it.kind == kind);
                let messages = of_kind.map(|it| format!("{}; {}", it.problem, it.remedy));
                alerts.set(kind, messages.collect());
            }
            if std::mem::replace(&mut asked_on, history.timeline()) != asked_on {
                backoff.reset();
            }
            // What was found should go soon after it is mended.
            let longest = if found.is_empty() {
                LONGEST_PAUSE
            } else {
                LONGEST_PAUSE / 5
            };
            due = Instant::now() + backoff.next_pause().min(longest);
        }
    }
}
