//! One target's record of one source as a whole: its row of `waltee.history_trails`, and its epochs.
//!
//! Positions may repeat after a failover or in another cluster, and two baselines may share one. So
//! each such break begins an epoch, and entries are ordered by that first.

use tracing::warn;

use super::entries::time_text;
use super::tables::TrailTables;
use crate::apply::{BoundStatement, Input, Params, TextArray, literal};
use crate::targets::halt::{Halt, Result};
use crate::targets::postgres::standby::moment_before;
use crate::targets::postgres::state::{StateOwner, StateTables, damaged, get};
use crate::targets::slot::FeedPosition;
use crate::targets::worker::Worker;
use crate::wal::{Lsn, SystemId, Timeline, Timestamp};

const LOAD: &str = "WITH new AS (
        INSERT INTO waltee.history_trails VALUES ($1, $2, $3, $4, $5, $6, $7::text::pg_lsn, NULL, NULL, '0')
        ON CONFLICT (target, source) DO UPDATE SET history_table = $4, database = $3)
    SELECT history_table, system_id, timeline, lsn::text, listed,
        (extract(epoch FROM complete_until - '2000-01-01 00:00+00') * 1e6)::bigint,
        (extract(epoch FROM newest - '2000-01-01 00:00+00') * 1e6)::bigint, (extract(epoch FROM disorder) * 1e6)::bigint,
        (extract(epoch FROM watched_since - '2000-01-01 00:00+00') * 1e6)::bigint, table_settings
    FROM waltee.history_trails WHERE target = $1 AND source = $2";
const SAVE: &str = "UPDATE waltee.history_trails SET system_id = $1[3], timeline = $1[4]::bigint, lsn = $1[5]::pg_lsn, \
        complete_until = $1[6]::timestamptz, newest = $1[7]::timestamptz, disorder = $1[8]::interval, listed = $1[9], \
        watched_since = $1[10]::timestamptz, table_settings = $1[11], writer = pg_backend_pid() WHERE target = ($1::text[])[1] AND source = $1[2]";
/// An epoch is numbered by the clock, so that entries which have outlived their trail belong to no other.
const NEW_EPOCH: &str = "INSERT INTO waltee.history_epochs SELECT greatest(
        max(epoch) + 1, (extract(epoch FROM clock_timestamp()) * 1e6)::bigint), $1, $2, $3
    FROM waltee.history_epochs ON CONFLICT DO NOTHING RETURNING epoch";
/// Positions keep their meaning through an adoption, so the earlier epochs count as the present cluster's.
const ADOPT_EPOCHS: &str = "UPDATE waltee.history_epochs SET system_id = $4 WHERE (target, source, system_id) = ($1, $2, $3)";
const FOLLOWS_GAP: &str =
    "SELECT FROM waltee.gaps WHERE (target, source, to_lsn) = ($1, $2, $3::text::pg_lsn)";
const UNDO_EPOCHS: &str = "WITH undone AS (
        UPDATE waltee.history_epochs SET undone_from = least(undone_from, $4::text::pg_lsn)
        WHERE (target, source, system_id) = ($1, $2, $3) AND epoch < $5 RETURNING epoch)
    DELETE FROM waltee.history_tables WHERE (target, source) = ($1, $2) AND lsn >= $4::text::pg_lsn AND epoch IN (TABLE undone)";

pub struct Trail {
    owner: StateOwner,
    system_id: String,
    /// The trail has every transaction that committed up to this time.
    pub complete_until: Option<Timestamp>,
    /// From this time on it has seen every table in scope that was created, renamed or dropped.
    pub watched_since: Option<Timestamp>,
    /// The latest time of any entry, and the most microseconds by which one's has been before an earlier one's.
    pub newest: Option<Timestamp>,
    disorder: i64,
}

/// How a trail stood when it last committed.
pub struct TrailEnd {
    pub position: FeedPosition,
    pub cluster: Continuity,
    /// Where a failover has left the WAL that the trail read, if that is before `position` was.
    pub fork: Option<Lsn>,
    /// Its table, quoted, if that had keys.
    pub history_table: Option<String>,
    /// The settings under which all tables in scope were known.
    pub listed: Option<String>,
    /// The settings that chose its tables.
    pub table_settings: Option<String>,
}

/// What the cluster that a trail last read is to the source.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Continuity {
    Same,
    /// The source has come from it by `waltee adopt`, which loses no change.
    Adopted(SystemId),
    Unrelated,
}

impl Trail {
    /// Notes the trail's table. A new trail begins at `start`.
    pub async fn load(
        state: &StateTables<'_>,
        worker: &Worker,
        history_table: Option<&str>,
        start: FeedPosition,
    ) -> Result<(Self, TrailEnd)> {
        let system_id = worker.source.spool.cluster().system_id.to_string();
        let (timeline, lsn) = (i64::from(start.timeline.0), start.lsn.to_string());
        let params: &Params = &[
            &worker.config.database,
            &history_table,
            &system_id,
            &timeline,
            &lsn,
        ];
        let found = state.query(LOAD, params).await?.pop();
        let mut trail = Self {
            owner: StateOwner::of(worker),
            system_id,
            complete_until: None,
            watched_since: None,
            newest: None,
            disorder: 0,
        };
        let Some(row) = found else {
            // A table of the first release has entries, though it has no trail.
            let cluster = match state.query(FOLLOWS_GAP, &[&lsn]).await?.is_empty() {
                true => Continuity::Same,
                false => Continuity::Unrelated,
            };
            let end = TrailEnd {
                position: start,
                cluster,
                fork: None,
                history_table: history_table.map(Into::into),
                listed: None,
                table_settings: None,
            };
            return Ok((trail, end));
        };
        let time = |index| Ok::<_, Halt>(get::<Option<i64>>(&row, index)?.map(Timestamp));
        (trail.complete_until, trail.newest, trail.disorder) = (time(5)?, time(6)?, get(&row, 7)?);
        trail.watched_since = time(8)?;
        let mut end = TrailEnd {
            position: FeedPosition {
                timeline: Timeline(get::<i64>(&row, 2)?.try_into().map_err(damaged)?),
                lsn: get::<&str>(&row, 3)?.parse().map_err(damaged)?,
            },
            cluster: Continuity::Same,
            fork: None,
            history_table: get(&row, 0)?,
            listed: get(&row, 4)?,
            table_settings: get(&row, 9)?,
        };
        let last_read: &str = get(&row, 1)?;
        end.carry(worker, SystemId(last_read.parse().map_err(damaged)?))?;
        if let Continuity::Adopted(_) = end.cluster {
            (state.query(ADOPT_EPOCHS, &[&last_read, &trail.system_id])).await?;
        }
        Ok((trail, end))
    }

    /// Takes the time of the next entry or version.
    #[inline]
    pub fn note_time(&mut self, time: Timestamp) {
        let newest = self.newest.map_or(time, |it| it.max(time));
        (self.newest, self.disorder) = (
            Some(newest),
            self.disorder.max(newest.0.saturating_sub(time.0)),
        );
    }

    pub fn complete(&mut self, until: Timestamp) {
        self.complete_until = self.complete_until.max(Some(until));
        self.watched_since = self.watched_since.or(Some(until));
    }

    /// Takes the first time of which nothing is known yet for the next entry or version, and returns it.
    pub fn next_time(&mut self) -> Timestamp {
        // A new trail may have a backlog, whose times would all count as out of order.
        let Some(until) = self.complete_until else {
            return Timestamp::now();
        };
        let time = Timestamp(until.0.saturating_add(1));
        self.note_time(time);
        time
    }

    pub async fn begin_epoch(&self, state: &StateTables<'_>) -> Result<i64> {
        let made = state.query(NEW_EPOCH, &[&self.system_id]).await?;
        get(made.first().ok_or(Halt::Retry)?, 0)
    }

    /// Has the entries and versions from `fork` on count no longer, and gives each of their transactions an
    /// entry in `table`, in the new `epoch`.
    pub async fn take_back(
        &mut self,
        state: &StateTables<'_>,
        worker: &Worker,
        table: Option<&str>,
        fork: Lsn,
        epoch: i64,
    ) -> Result<()> {
        let (resumed, fork_text) = (
            moment_before(&worker.source, fork, Timestamp::now()).await?,
            fork.to_string(),
        );
        let params: &Params = &[&self.system_id, &fork_text, &epoch];
        if let Some(table) = table {
            // The primary that failed may have gone on after the new one began.
            let sql = format!(
                "WITH orphans AS (
                    INSERT INTO {table} (source, lsn, ordinal, xid, committed_at, operation, schema_name, table_name, epoch)
                    SELECT DISTINCT source, lsn, 0, xid, committed_at, 'taken_back', '', '', $5::bigint FROM {table} e
                    WHERE source = $2 AND lsn >= $4::text::pg_lsn AND xid <> 0 AND operation <> 'taken_back' AND (epoch IS NULL OR EXISTS (
                        SELECT FROM waltee.history_epochs p WHERE (p.epoch, p.target, p.system_id) = (e.epoch, $1, $3)
                            AND coalesce(e.lsn < p.undone_from, true)))
                    RETURNING committed_at)
                UPDATE waltee.history_epochs SET doubtful = tstzrange(first, greatest(last, {}), '[]')
                FROM (SELECT min(committed_at), max(committed_at) FROM orphans) o (first, last) WHERE epoch = $5 AND first IS NOT NULL",
                literal(&time_text(resumed))
            );
            state.query(&sql, params).await?;
        }
        state.query(UNDO_EPOCHS, params).await?;
        self.complete_until = self.complete_until.min(Some(resumed));
        warn!("the trail notes that a failover has taken back what came from {fork} on");
        Ok(())
    }

    /// Returns an expression of type `waltee.history_trails`, for finding the entries that are written.
    pub fn as_parameter(&self) -> String {
        let StateOwner { target, source } = &self.owner;
        let known =
            serde_json::json!({"target": target, "source": source, "disorder": self.disorder()});
        format!(
            "jsonb_populate_record(NULL::waltee.history_trails, {})",
            literal(&known.to_string())
        )
    }

    fn disorder(&self) -> String {
        format!(
            "{}.{:06} s",
            self.disorder / 1_000_000,
            self.disorder % 1_000_000
        )
    }

    /// Returns the statement that commits with every move of the position.
    pub fn statement(&self, position: FeedPosition, tables: &TrailTables) -> BoundStatement {
        let values = [
            Some(self.owner.target.clone()),
            Some(self.owner.source.clone()),
            Some(self.system_id.clone()),
            Some(position.timeline.to_string()),
            Some(position.lsn.to_string()),
            self.complete_until.map(time_text),
            self.newest.map(time_text),
            Some(self.disorder()),
            tables.is_listed.then(|| tables.scope.table_settings()),
            self.watched_since.map(time_text),
            Some(tables.scope.table_settings()),
        ];
        let mut array = TextArray::default();
        values
            .iter()
            .for_each(|it| array.push(it.as_deref().map(str::as_bytes)));
        BoundStatement {
            sql: SAVE.to_owned(),
            input: Input::Arrays(vec![array]),
            expected_rows: Some(1),
        }
    }
}

impl TrailEnd {
    /// Follows the source's adoptions and failovers since the trail last read the cluster `last_read`.
    fn carry(&mut self, worker: &Worker, last_read: SystemId) -> Result<()> {
        let (source, position) = (&worker.source, &mut self.position);
        if last_read != source.spool.cluster().system_id {
            let Some(carried) =
                (worker.ancestry()?).carry(last_read, position.timeline, position.lsn)
            else {
                self.cluster = Continuity::Unrelated;
                return Ok(());
            };
            (position.timeline, position.lsn) = (carried.timeline, carried.lsn);
            self.cluster = Continuity::Adopted(last_read);
            self.fork = carried.was_past_fork.then_some(carried.lsn);
        }
        let failover = source.failover_since(position.timeline, worker.slot.database());
        let fork = failover.map(|it| it.fork).filter(|&it| it < position.lsn);
        self.fork = fork.or(self.fork);
        if let Some(fork) = self.fork {
            (position.lsn, self.listed) = (fork, None);
        }
        Ok(())
    }
}
