//! What a primary must offer before waltee stores anything of it or creates a slot there.

use anyhow::{Result, bail, ensure};
use postgres_protocol::escape::escape_identifier;

use super::{Conninfo, Persistency, ReplicationSession};
use crate::store::Owner;
use crate::wal::Lsn;
use crate::wire::SqlError;

pub const READ_FILE: &str = "pg_catalog.pg_read_binary_file(text, bigint, bigint, boolean)";

/// A primary that has passed the checks. Nothing on it has been changed.
pub struct Preflight {
    pub session: ReplicationSession,
    /// `None` for a major that is only relayed.
    sql: Option<tokio_postgres::Client>,
    slot: String,
}

impl Preflight {
    pub async fn run(conninfo: &Conninfo, slot: &str) -> Result<Self> {
        conninfo.hold_notices();
        let session = ReplicationSession::open(conninfo, |_| Ok(())).await?;
        let mut sql = None;
        if session.profile.cluster.major.is_decoded() {
            let server = &session.server;
            let client = sql.insert(conninfo.sql(None).await?);
            check(client, conninfo, server, slot).await?;
        }
        let slot = slot.to_owned();
        Ok(Self { session, sql, slot })
    }

    /// Creates the slot unless it exists, and returns the oldest position that it holds. For a new
    /// slot that is the last checkpoint's redo pointer, from which the catalog's seed needs WAL.
    pub async fn reserve(&mut self, persistency: Persistency) -> Result<Lsn> {
        let (slot, session) = (&self.slot, &mut self.session);
        let created = session.create_slot(slot, persistency).await?;
        let verb = if created { "created" } else { "reusing" };
        tracing::info!("{verb} slot \"{slot}\" on {}", session.server);
        let Some(sql) = &self.sql else {
            return Ok(session.position);
        };
        let query = "SELECT restart_lsn::text FROM pg_catalog.pg_replication_slots \
            WHERE slot_name = $1 AND restart_lsn IS NOT NULL AND wal_status <> 'lost'";
        let row = sql.query_opt(query, &[slot]).await;
        let Some(row) = row.map_err(SqlError::from_sql)? else {
            return Ok(session.position);
        };
        Ok(session.position.min(row.try_get::<_, &str>(0)?.parse()?))
    }
}

async fn check(
    sql: &tokio_postgres::Client,
    conninfo: &Conninfo,
    server: &str,
    slot: &str,
) -> Result<()> {
    let query = "WITH slots AS (TABLE pg_catalog.pg_replication_slots) \
        SELECT current_setting('full_page_writes')::bool, \
            has_function_privilege($1::text, 'EXECUTE'), \
            (SELECT active OR slot_type <> 'physical' FROM slots WHERE slot_name = $2), \
            (SELECT count(*) FROM slots) < current_setting('max_replication_slots')::int, \
            ARRAY(SELECT slot_name::text FROM slots)";
    let row = sql.query_one(query, &[&READ_FILE, &slot]).await;
    let row = row.map_err(SqlError::from_sql)?;
    ensure!(
        row.try_get::<_, bool>(0)?,
        "{server} has full_page_writes = off; run ALTER SYSTEM SET full_page_writes = on there, reload, and CHECKPOINT"
    );
    let (role, database) = (escape_identifier(conninfo.user()), conninfo.database());
    ensure!(
        row.try_get::<_, bool>(1)?,
        "role {role} may not read the catalog's files on {server}; in database \"{database}\" run GRANT EXECUTE ON FUNCTION {READ_FILE} TO {role}"
    );
    // A first that has lost its files must not move the slot on which its spare depends.
    let names: Vec<&str> = row.try_get(4)?;
    if let Some(name) = (names.iter()).find(|it| Owner::of_slot_name(it, slot).is_some()) {
        bail!(
            "slot \"{slot}\" on {server} belongs to a waltee and its spare; have that spare take over and set spare_of here, or to start afresh run SELECT pg_drop_replication_slot('{name}') there"
        );
    }
    match (row.try_get(2)?, row.try_get(3)?) {
        (Some(true), _) => bail!(
            "slot \"{slot}\" on {server} is in use for something else; set \"slot\" to another name"
        ),
        (None, false) => {
            bail!("{server} has no free replication slot; drop one, or raise max_replication_slots")
        }
        _ => Ok(()),
    }
}
