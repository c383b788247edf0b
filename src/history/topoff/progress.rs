//! Where a restored database ends, and how far it has been topped off.

use anyhow::{Context, Result, bail, ensure};
use tokio_postgres::Row;

use super::options::TopoffOptions;
use crate::apply::{ApplySession, Params};
use crate::history::LogHistory;
use crate::store::TimelineHistory;
use crate::wal::{Lsn, Timeline, Xid};

const CREATE: &str = "CREATE SCHEMA IF NOT EXISTS waltee;
    CREATE TABLE IF NOT EXISTS waltee.topoff (
        system_id text, database text, start pg_lsn, timeline bigint NOT NULL,
        lsn pg_lsn NOT NULL, events bigint NOT NULL, skipped bigint[] NOT NULL,
        PRIMARY KEY (system_id, database, start))";
/// A later version of the table says so in its comment, as `waltee topoff N`.
const VERSION: i32 = 1;
const STORED_VERSION: &str = "SELECT coalesce(substring(
    obj_description(to_regclass('waltee.topoff'), 'pg_class') FROM '^waltee topoff (\\d+)$')::int, 1)";
const LOAD: &str = "SELECT start::text, timeline, lsn::text, events, skipped FROM waltee.topoff
    WHERE system_id = $1 AND database = $2 ORDER BY lsn DESC";
const SAVE: &str =
    "INSERT INTO waltee.topoff VALUES ($1, $2, $3::text::pg_lsn, $4, $5::text::pg_lsn, $6, $7)
    ON CONFLICT (system_id, database, start) DO UPDATE SET (timeline, lsn, events, skipped) =
        (excluded.timeline, excluded.lsn, excluded.events, excluded.skipped)";
/// The wait is for the session of a run that was killed. The key spells "waltee" in ASCII.
const LOCK: &str = "SET lock_timeout = '10s'; SELECT pg_advisory_lock(x'77616c746565'::bigint);
    RESET lock_timeout";

/// Returns `sql` for the table that has the progress. What a failover lost goes to a live primary,
/// whose subscribers have no such table, so that one is not logged.
fn for_table(sql: &str, history: &LogHistory) -> String {
    match history.fork {
        None => sql.to_owned(),
        Some(_) => (sql.replace("CREATE TABLE", "CREATE UNLOGGED TABLE"))
            .replace("waltee.topoff", "waltee.topoff_orphans"),
    }
}

/// A point in the history: after this many events of the transaction at `lsn`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct EventPosition {
    pub lsn: Lsn,
    pub events: u64,
}

impl EventPosition {
    pub const fn before(lsn: Lsn) -> Self {
        Self { lsn, events: 0 }
    }

    /// Returns the timeline that wrote the last of what lies before it.
    fn timeline(self, timelines: &TimelineHistory) -> Timeline {
        timelines.timeline_at(Lsn(self.lsn.0.saturating_sub(u64::from(self.events == 0))))
    }
}

pub struct TopoffProgress {
    database: String,
    /// The restore holds what committed before this.
    pub start: Lsn,
    pub done: EventPosition,
    /// What any run was told to skip. A later run need not repeat that.
    pub skip: Vec<Xid>,
}

impl TopoffProgress {
    /// Keeps other runs out for as long as the session lasts.
    pub async fn find(
        session: &ApplySession,
        history: &LogHistory,
        options: &TopoffOptions,
    ) -> Result<Self> {
        (session.script(LOCK).await)
            .context("another waltee topoff is at work on this database")?;
        let state = "SELECT pg_is_in_recovery(), current_setting('is_superuser') = 'on',
            to_regclass('waltee.topoff') IS NOT NULL,
            (SELECT min(gid) FROM pg_prepared_xacts WHERE database = current_database())";
        let state = session.query_one(&for_table(state, history), &[]).await?;
        ensure!(
            !state.get::<_, bool>(0),
            "the server is still in recovery; promote it at the point to start from"
        );
        ensure!(
            state.get::<_, bool>(1),
            "--into needs a superuser, to write every table with its triggers off"
        );
        if let Some(gid) = state.get::<_, Option<String>>(3) {
            bail!(
                "the restored database holds prepared transactions, such as {gid:?}; run ROLLBACK PREPARED on each, since the history has those that committed"
            );
        }
        let found: i32 = session
            .query_one(&for_table(STORED_VERSION, history), &[])
            .await?
            .get(0);
        ensure!(
            found <= VERSION,
            "waltee.topoff has format version {found}, and this waltee reads up to version {VERSION}; run the waltee that wrote it, or a later one"
        );
        let (system_id, database) = (history.cluster.system_id.to_string(), &options.database);
        let rows = match state.get(2) {
            true => {
                session
                    .query(&for_table(LOAD, history), &[&system_id, database])
                    .await?
            }
            false => Vec::new(),
        };
        let read =
            |row| Self::read(row, database).context("waltee.topoff is not as waltee made it");
        let mut earlier = rows.iter().map(read).collect::<Result<Vec<_>>>()?;
        earlier.retain(|(it, _)| history.fork.is_none_or(|fork| it.start == fork));

        // A row on a timeline that the source has left is from a top-off that the backup includes.
        let current = |(it, timeline): &(Self, Timeline)| {
            it.has_moved() && it.done.timeline(&history.timelines) == *timeline
        };
        if let Some(index) = earlier.iter().position(current) {
            let (found, _) = earlier.swap_remove(index);
            let Self { start, done, .. } = found;
            ensure!(
                options.from.is_none_or(|it| it == start),
                "this database was topped off from {start} to {}; leave out --from to go on from there",
                done.lsn
            );
            return Ok(found);
        }
        let start = match options.from.or(history.fork) {
            Some(from) => from,
            None => restore_point(session, history).await?,
        };
        match earlier.into_iter().find(|(it, _)| it.start == start) {
            Some((found, _)) if found.has_moved() => {
                bail!(
                    "a failover of the source has undone transactions that were applied here; restore again"
                )
            }
            Some((found, _)) => Ok(found),
            None => Ok(Self {
                database: database.clone(),
                start,
                done: EventPosition::before(start),
                skip: Vec::new(),
            }),
        }
    }

    pub fn has_moved(&self) -> bool {
        self.done != EventPosition::before(self.start)
    }

    pub async fn create_table(session: &ApplySession, history: &LogHistory) -> Result<()> {
        Ok(session.script(&for_table(CREATE, history)).await?)
    }

    /// Records `done` in the session's transaction.
    pub async fn save(
        &self,
        session: &ApplySession,
        history: &LogHistory,
        done: EventPosition,
    ) -> Result<()> {
        let system_id = history.cluster.system_id.to_string();
        let (start, lsn) = (self.start.to_string(), done.lsn.to_string());
        let timeline = i64::from(done.timeline(&history.timelines).0);
        let (database, events) = (&self.database, done.events as i64);
        let skip: Vec<_> = self.skip.iter().map(|it| i64::from(it.0)).collect();
        let row: &Params = &[
            &system_id, database, &start, &timeline, &lsn, &events, &skip,
        ];
        Ok(session
            .execute(&for_table(SAVE, history), row)
            .await
            .map(drop)?)
    }

    fn read(row: &Row, database: &str) -> Result<(Self, Timeline)> {
        let lsn = |index| Ok::<Lsn, anyhow::Error>(row.try_get::<_, &str>(index)?.parse()?);
        let skip = row.try_get::<_, Vec<i64>>(4)?.into_iter();
        let progress = Self {
            database: database.to_owned(),
            start: lsn(0)?,
            done: EventPosition {
                lsn: lsn(2)?,
                events: row.try_get::<_, i64>(3)?.try_into()?,
            },
            skip: skip
                .map(|it| it.try_into().map(Xid))
                .collect::<Result<_, _>>()?,
        };
        Ok((progress, Timeline(row.try_get::<_, i64>(1)?.try_into()?)))
    }
}

/// A recovery to a point in time ends with a new timeline, whose history file tells where.
async fn restore_point(session: &ApplySession, history: &LogHistory) -> Result<Lsn> {
    let sql = "SELECT system_identifier, name, pg_read_binary_file('pg_wal/' || name || '.history', 0, 1 << 20, true)
        FROM pg_control_system(), left(pg_walfile_name(pg_current_wal_insert_lsn()), 8) name";
    let row = session.query_one(sql, &[]).await?;
    ensure!(
        row.get::<_, i64>(0) as u64 == history.cluster.system_id.0,
        "the server is no physical copy of source {}; check --into and --source, or say with --from where its data ends",
        history.source
    );
    let timeline = Timeline(u32::from_str_radix(row.get(1), 16)?);
    let file: Option<&[u8]> = row.get(2);
    let restored = TimelineHistory::parse(timeline, file.unwrap_or_default())
        .context("cannot read the server's timeline history")?;
    divergence_point(&restored, &history.timelines)
}

/// Returns where `restored` left the WAL of `source`. The two may have given one number to
/// different timelines.
fn divergence_point(restored: &TimelineHistory, source: &TimelineHistory) -> Result<Lsn> {
    let mut timeline = restored.timeline_at(Lsn::ZERO);
    loop {
        match (restored.end_of(timeline), source.end_of(timeline)) {
            (Some(ours), Some(theirs)) if ours == theirs => timeline = ours.next,
            (Some(ours), Some(theirs)) if ours.at > theirs.at => bail!(
                "the restore followed timeline {timeline} past {}, where the source left it; restore to an earlier point, or along the source's timeline",
                theirs.at
            ),
            (Some(ours), _) if source.contains(timeline) => return Ok(ours.at),
            _ => bail!(
                "the server has not left the source's timeline, so it may be the source itself; if it is a copy, say with --from where its data ends"
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_restore_parts_from_the_source_where_it_first_switched_alone() {
        let history = |timeline, file: &str| {
            TimelineHistory::parse(Timeline(timeline), file.as_bytes()).unwrap()
        };
        let source = history(2, "1\t0/500\n");
        for (timeline, file, expected) in [
            (2, "1\t0/300\n", Some(0x300)),
            (3, "1\t0/500\n", Some(0x500)),
            (3, "1\t0/500\n2\t0/700\n", Some(0x700)),
            (4, "1\t0/300\n3\t0/900\n", Some(0x300)),
            (3, "1\t0/600\n", None),
            (2, "1\t0/500\n", None),
            (1, "", None),
        ] {
            let found = divergence_point(&history(timeline, file), &source).ok();
            assert_eq!(found, expected.map(Lsn), "{file:?}");
        }
    }
}
