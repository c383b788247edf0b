//! What `toast = "fill"` and `large_objects` need of a source.

use anyhow::Result;
use bytesize::ByteSize;
use tokio_postgres::Row;

use super::{CheckedServer, Findings, quote};
use crate::config::SourceConfig;
use crate::decode::TableScope;
use crate::store::{SourceDir, disk};
use crate::upstream::READ_FILE;

/// The size of each logged table's TOAST table, with the names of the table and its ancestors.
const TOAST_SIZES: &str = "SELECT pg_relation_size(c.reltoastrelid), array_agg(n.nspname::text), array_agg(a.relname::text) \
    FROM pg_class c, LATERAL (SELECT c.oid UNION SELECT relid FROM pg_partition_ancestors(c.oid)) up \
        JOIN pg_class a USING (oid) JOIN pg_namespace n ON n.oid = a.relnamespace \
    WHERE c.reltoastrelid <> 0 AND c.relpersistence = 'p' AND c.oid >= 16384 GROUP BY c.reltoastrelid";

/// Says how much disk the TOAST store will take, and whether it has the room.
pub async fn check_toast(
    source: &SourceConfig,
    dir: &SourceDir,
    primary: &CheckedServer,
    findings: &mut Findings,
) -> Result<()> {
    let scope = &source.decoding.toast;
    if *scope == TableScope::None {
        return Ok(());
    }
    let (mut size, query) = (
        0,
        "SELECT datname::text FROM pg_database WHERE datallowconn ORDER BY 1",
    );
    for row in primary.rows(query, &[]).await? {
        let name: &str = row.try_get(0)?;
        // waltee itself needs no entry to this database, so a refusal is no problem.
        let Ok(server) = source.primary.sql(Some(name)).await.map(CheckedServer) else {
            findings.note(format!(
                "the TOAST values of database {}, which is closed to waltee, are not counted",
                quote(name)
            ));
            continue;
        };
        for table in server.rows(TOAST_SIZES, &[]).await? {
            size += covered_size(scope, &table)?;
        }
    }
    let shown = ByteSize(size);
    findings.note(format!(
        "the TOAST store takes about {shown}, and up to twice that while values are replaced"
    ));
    let narrow = "or list fewer tables in toast_tables";
    if source.max_size.is_some_and(|cap| cap < size) {
        findings.warning(
            format!("the TOAST store, of {shown}, is larger than max_size"),
            format!("raise max_size, {narrow}"),
        );
    }
    let existing = dir.path().ancestors().find_map(disk::free_space);
    if existing.is_some_and(|free| free + disk::size(&dir.toast()) < size) {
        findings.error(
            format!("the disk has no room for a TOAST store of {shown}"),
            format!("enlarge it, {narrow}"),
        );
    }
    if source.standby.is_none() {
        let problem =
            "without a standby, only the values that are written from now on can be filled in";
        findings.warning(problem, "set the source's key standby");
    }
    Ok(())
}

fn covered_size(scope: &TableScope, table: &Row) -> Result<u64> {
    let (schemas, names): (Vec<String>, Vec<String>) = (table.try_get(1)?, table.try_get(2)?);
    let size = table
        .try_get::<_, Option<i64>>(0)?
        .unwrap_or(0)
        .unsigned_abs();
    let is_covered = scope.covers(|| Vec::from_iter(schemas.into_iter().zip(names)));
    Ok(if is_covered { size } else { 0 })
}

/// Checks that the standby's role may read the older TOAST values, and large objects for a mirror.
pub async fn check_standby(
    source: &SourceConfig,
    standby: &CheckedServer,
    findings: &mut Findings,
) -> Result<()> {
    let Some(conninfo) = &source.standby else {
        return Ok(());
    };
    let role = quote(conninfo.user());
    let may_read = "has_function_privilege($1::text, 'EXECUTE')";
    if source.decoding.toast != TableScope::None && !standby.holds(may_read, &[&READ_FILE]).await? {
        findings.error(
            format!("role {role} may not read the files that have the older TOAST values"),
            format!("GRANT EXECUTE ON FUNCTION {READ_FILE} TO {role}; -- on the primary, in database {}", quote(conninfo.database())),
        );
    }
    for target in source
        .targets
        .iter()
        .filter(|_| source.decoding.large_objects)
    {
        if target
            .mirror()
            .is_some_and(|it| it.copy && !target.filter.omits_large_objects)
            && let Some(server) = findings.connect(conninfo, &target.database).await
            && !server
                .holds("has_table_privilege('pg_largeobject', 'SELECT')", &[])
                .await?
        {
            findings.error(
                format!(
                    "role {role} may not copy large objects for target {}",
                    target.name
                ),
                format!(
                    "GRANT SELECT ON pg_largeobject TO {role}; -- on the primary, in database {}",
                    quote(&target.database)
                ),
            );
        }
    }
    Ok(())
}
