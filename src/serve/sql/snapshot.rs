//! The snapshot that goes with a new slot: each row is in it or in the stream, and not in both.

use std::time::Duration;

use anyhow::{Context, Result};
use tokio::time::sleep;

use super::backend::{Backend, unavailable};
use crate::datum::write_hex;
use crate::names::{Position, TableNames};
use crate::serve::pump::names_unknown;
use crate::serve::{ClientSession, Failure, Shared};
use crate::store::{Progress, SnapshotTaker};
use crate::upstream::Standby;
use crate::wal::{Lsn, Timeline, feature};
use crate::wire::SqlState;
use crate::wire::backend::TransactionStatus;
use crate::withholding::{INVENTORY_QUERY, parse_inventory};

/// How often an export that has to wait looks again.
const RETRY: Duration = Duration::from_millis(200);

/// The SNAPSHOT option of CREATE_REPLICATION_SLOT.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SnapshotAction {
    Export,
    Use,
    Nothing,
}

/// A session in a REPEATABLE READ transaction that has no snapshot yet.
struct SnapshotSession<'a> {
    standby: &'a Standby,
    backend: &'a mut Backend,
}

impl ClientSession {
    /// Gives the client's transaction a snapshot from `from` or later, and returns its position.
    pub(in crate::serve) async fn use_snapshot(
        &mut self,
        from: Lsn,
    ) -> Result<(Timeline, Lsn), Failure> {
        self.shared.standby()?;
        let refuse = |when: &str| {
            let message =
                format!("CREATE_REPLICATION_SLOT ... (SNAPSHOT 'use') must be called {when}");
            Failure::error(SqlState::ACTIVE_TRANSACTION, message)
        };
        let open =
            (self.relay.as_mut()).filter(|it| it.backend.transaction != TransactionStatus::Idle);
        let relay = open.ok_or_else(|| refuse("inside a transaction"))?;
        let backend = &mut relay.backend;
        if backend
            .query_value("SHOW transaction_isolation")
            .await?
            .as_deref()
            != Some("repeatable read")
        {
            return Err(refuse("in REPEATABLE READ isolation mode transaction"));
        }
        // The server allows this only while there is neither a snapshot nor a savepoint.
        match backend.query_value("SET TRANSACTION NOT DEFERRABLE").await {
            Err(Failure::Error(_)) => return Err(refuse("before any query or savepoint")),
            other => other?,
        };
        let position = tokio::select! {
            position = take(&self.shared, backend, from) => position?,
            closed = self.connection.inbox.closed() => return Err(closed.into()),
        };
        relay.pin();
        Ok(position)
    }

    /// Exports a snapshot from `from` or later, which lasts until the client's next command.
    pub(in crate::serve) async fn export_snapshot(
        &mut self,
        from: Lsn,
    ) -> Result<((Timeline, Lsn), String), Failure> {
        self.outside_transaction("CREATE_REPLICATION_SLOT ... (SNAPSHOT 'export')")?;
        let (shared, mut login) = (self.shared.clone(), self.client_login()?);
        let mut no_limit = |name: &str| login.settings.push((name.into(), "0".into()));
        no_limit("idle_in_transaction_session_timeout");
        let major = shared.spool.cluster().major;
        if major.has(feature::TRANSACTION_TIMEOUT) {
            no_limit("transaction_timeout");
        }
        let mut backend = self.cancellable(Backend::open(&shared, &login)).await?;
        (backend.query_value("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")).await?;
        let mut warned = false;
        loop {
            let position = self.cancellable(take(&shared, &mut backend, from)).await?;
            if let Some(name) = export(&shared, &mut backend).await? {
                self.exporter = Some(backend);
                return Ok((position, name));
            }
            if !std::mem::replace(&mut warned, true) {
                let message = "waiting for transactions with more than 64 subtransactions to end on the primary, as a standby cannot export a snapshot until then";
                self.warn(message);
                self.connection.outbox.flush().await?;
            }
            self.cancellable(wait_out_overflow(&shared, &mut backend))
                .await?;
        }
    }
}

/// Refuses to let a client export a slot's snapshot if importers would see more than it does.
pub async fn check_exportable(shared: &Shared, backend: &mut Backend) -> Result<(), Failure> {
    export(shared, backend).await?.map(drop).ok_or_else(|| {
        let message = "a standby cannot export this snapshot, because a transaction with more than 64 subtransactions was open on the primary; start the copy again";
        Failure::error(SqlState::SERIALIZATION_FAILURE, message)
    })
}

/// Fails if a table that the transaction has read got new storage after its snapshot. The rows
/// there are newer than the snapshot, so the table may have looked empty.
pub async fn check_not_rewritten(backend: &mut Backend) -> Result<(), Failure> {
    // The snapshot shows `relfilenode` as it was, and the function as it is.
    const QUERY: &str = "SELECT c.oid::regclass FROM pg_locks l JOIN pg_class c ON c.oid = l.relation \
        WHERE l.pid = pg_backend_pid() AND c.oid >= 16384 AND c.relkind IN ('r', 'm') \
        AND c.relfilenode <> pg_relation_filenode(c.oid) LIMIT 1";
    backend.query_value(QUERY).await?.map_or(Ok(()), |table| {
        let message = format!(
            "table {table} was rewritten or truncated after this transaction's snapshot, and may have been read as empty; start the copy again"
        );
        Err(Failure::error(SqlState::SERIALIZATION_FAILURE, message))
    })
}

async fn take(
    shared: &Shared,
    backend: &mut Backend,
    from: Lsn,
) -> Result<(Timeline, Lsn), Failure> {
    let standby = shared.standby()?;
    let mut taker = SnapshotSession { standby, backend };
    let position = shared.spool.exact_snapshot(from, &mut taker).await;
    let position = position.map_err(unavailable)?;
    check_exclusions(shared, backend, position.1).await?;
    Ok(position)
}

/// Returns the name under which the snapshot is exported, if it can be imported faithfully.
async fn export(shared: &Shared, backend: &mut Backend) -> Result<Option<String>, Failure> {
    let name = backend
        .query_value("SELECT pg_catalog.pg_export_snapshot()")
        .await?;
    let name = name.unwrap_or_default();
    let whole = shared.standby()?.is_importable(&name).await;
    Ok(whole.map_err(unavailable)?.then_some(name))
}

/// Waits, without pausing the relay, until a snapshot could be exported.
async fn wait_out_overflow(shared: &Shared, backend: &mut Backend) -> Result<(), Failure> {
    let mut possible = false;
    loop {
        backend.query_value("ROLLBACK AND CHAIN").await?;
        if possible {
            return Ok(());
        }
        sleep(RETRY).await;
        possible = export(shared, backend).await?.is_some();
    }
}

/// A copy does not pass through the encoders, so only privileges can keep from it what the
/// source's `exclude` keeps from the stream.
async fn check_exclusions(shared: &Shared, backend: &mut Backend, lsn: Lsn) -> Result<(), Failure> {
    let redaction = &shared.redaction;
    if redaction.exclude.is_empty() {
        return Ok(());
    }
    (shared.withholding.cover_snapshot(lsn).await).map_err(names_unknown)?;
    let listed = backend.query_value(INVENTORY_QUERY).await?;
    let database = parse_inventory(&listed.unwrap_or_default()).map_err(unavailable)?;
    let (history, mut excluded) = (redaction.newest_history(), Vec::new());
    for (&oid, table) in &database.tables {
        let (id, lineage) = ((database.oid, oid), database.lineage(table));
        let names = TableNames::new(history.clone(), id, lineage, Position::before(lsn));
        let whole = redaction.excludes_table(&names);
        for column in
            (table.columns.iter()).filter(|it| whole || redaction.excludes_column(&names, it))
        {
            // In hex, names need no quoting and no conversion to the client's encoding.
            let mut name = Vec::new();
            write_hex(column.as_bytes(), &mut name);
            excluded.push(format!("{oid}:{}", name.escape_ascii()));
        }
    }
    let excluded = excluded.join(",");
    let query = format!(
        "WITH excluded AS MATERIALIZED (
           SELECT attrelid::regclass AS relid, attname
           FROM unnest('{{{excluded}}}'::text[]) AS listed JOIN pg_attribute
             ON attrelid = split_part(listed, ':', 1)::oid
             AND encode(convert_to(attname, 'UTF8'), 'hex') = split_part(listed, ':', 2))
         SELECT format('%s.%I', way.relid, attname) FROM excluded e, LATERAL (
           SELECT e.relid UNION SELECT relid FROM pg_partition_ancestors(e.relid)) AS way
         WHERE has_column_privilege(way.relid, attname, 'SELECT') LIMIT 1"
    );
    backend.query_value(&query).await?.map_or(Ok(()), |column| {
        let message = format!(
            "a copy by this role could hold {column}, which this source excludes; use a role that may not read it, or create the slot with SNAPSHOT 'nothing'"
        );
        Err(Failure::error(SqlState::INSUFFICIENT_PRIVILEGE, message))
    })
}

impl SnapshotTaker for SnapshotSession<'_> {
    async fn progress(&mut self) -> Result<Progress> {
        self.standby.progress().await
    }

    async fn take(&mut self) -> Result<Progress> {
        let answer = self.backend.query_value(Progress::QUERY).await?;
        Progress::parse(&answer.context("the standby gave no answer")?)
    }

    async fn discard(&mut self) -> Result<()> {
        Ok(self
            .backend
            .query_value("ROLLBACK AND CHAIN")
            .await
            .map(drop)?)
    }
}
