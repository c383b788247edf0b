//! What a target needs of a source: the database, and tables that can be copied and followed.

use std::collections::BTreeMap;

use anyhow::Result;

use super::{CheckedServer, Findings, quote};
use crate::config::SourceConfig;
use crate::decode::TableScope;
use crate::names::{Pattern, TableNames, spell};
use crate::targets::{TargetConfig, TargetKind};

/// A schema, and a name in it.
pub type TableName = (String, String);

/// Every table whose changes are in the WAL, with the names of itself and its ancestors.
const TABLES: &str = "SELECT n.nspname::text, c.relname::text, \
        coalesce(line.schemas, ARRAY[n.nspname::text]), coalesce(line.names, ARRAY[c.relname::text]), \
        has_schema_privilege(n.oid, 'USAGE') AND has_any_column_privilege(c.oid, 'SELECT'), \
        c.relreplident = 'f' OR EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid \
            AND CASE c.relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END), \
        row_security_active(c.oid), \
        c.reltoastrelid <> 0 AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary) \
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace, \
        LATERAL (SELECT array_agg(an.nspname::text) AS schemas, array_agg(a.relname::text) AS names \
            FROM pg_partition_ancestors(c.oid) AS up JOIN pg_class a ON a.oid = up.relid \
            JOIN pg_namespace an ON an.oid = a.relnamespace) AS line \
    WHERE c.relkind = 'r' AND c.relpersistence = 'p' AND c.oid >= 16384 ORDER BY 1, 2";

/// Returns the tables of which the target is to keep a copy.
pub async fn check(
    source: &SourceConfig,
    primary: &CheckedServer,
    target: &TargetConfig,
    findings: &mut Findings,
) -> Result<Vec<TableName>> {
    let (name, database) = (&target.name, target.database.as_str());
    let databases = primary
        .rows("SELECT datname::text FROM pg_database", &[])
        .await?;
    let databases = databases
        .iter()
        .map(|row| Ok([row.try_get::<_, String>(0)?]));
    let databases = databases.collect::<Result<Vec<_>>>()?;
    if let Err(unmatched) = Pattern::of_name(&spell(&[database])).find(databases) {
        let nearest =
            (unmatched.nearest).map_or(String::new(), |it| format!("; the nearest is {}", it.1));
        let problem = format!(
            "it has no database {}, which target {name} reads{nearest}",
            quote(database)
        );
        findings.error(
            problem,
            "correct the target's key database, or its key sources",
        );
        return Ok(Vec::new());
    }
    let copies = match &target.kind {
        TargetKind::Postgres(postgres) if postgres.mode.is_mirror() => postgres.copy,
        _ if target.baseline => true,
        _ => return Ok(Vec::new()),
    };
    let copier = source.standby.as_ref().filter(|_| copies);
    if copies && copier.is_none() {
        let problem = format!("target {name} copies its tables from a standby, and there is none");
        findings.error(
            problem,
            format!(
                "set the source's key standby, or the target's {} = false",
                if target.baseline { "baseline" } else { "copy" }
            ),
        );
    }
    let server = match copier {
        Some(standby) => findings.connect(standby, database).await,
        // waltee itself needs no entry to this database, so a refusal is no finding.
        None => source
            .primary
            .sql(Some(database))
            .await
            .ok()
            .map(CheckedServer),
    };
    let Some(server) = server else {
        return Ok(Vec::new());
    };

    let place = format!("-- on the primary, in database {}", quote(database));
    let role = quote(copier.unwrap_or(&source.primary).user());
    let (mut tables, mut unreadable) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
    for row in server.rows(TABLES, &[]).await? {
        let (schema, table): TableName = (row.try_get(0)?, row.try_get(1)?);
        let (schemas, names): (Vec<String>, Vec<String>) = (row.try_get(2)?, row.try_get(3)?);
        let lineage: Vec<_> = schemas.into_iter().zip(names).collect();
        let names = TableNames::without_history(lineage);
        if !target.filter.selects(&names.lineage) || source.redaction.excludes_table(&names) {
            continue;
        }
        let qualified = format!("{}.{}", quote(&schema), quote(&table));
        if copier.is_some() && !row.try_get::<_, bool>(4)? {
            unreadable
                .entry(quote(&schema))
                .or_default()
                .push(qualified.clone());
        }
        // With no key a row is found by all its values, and an old row lacks the long ones unless they are filled in.
        let covers = |scope: &TableScope| scope.covers(|| &names.lineage);
        let has_old_rows = covers(&source.decoding.old_rows)
            && (covers(&source.decoding.toast) || !row.try_get::<_, bool>(7)?);
        if !target.baseline && !has_old_rows && !row.try_get::<_, bool>(5)? {
            let outcome = match source.standby {
                Some(_) => "has a mirror copy the whole table again",
                None => "stops the table at a mirror",
            };
            findings.warning(
                format!("{qualified} has no key, so an UPDATE or DELETE there {outcome}"),
                format!("ALTER TABLE {qualified} REPLICA IDENTITY FULL; {place}"),
            );
        }
        if copier.is_some() && row.try_get(6)? {
            let problem = format!("row security hides rows of {qualified} from a copy");
            findings.error(
                problem,
                format!("ALTER ROLE {role} BYPASSRLS; -- on the primary"),
            );
        }
        tables.extend((!target.baseline).then_some((schema, table)));
    }
    for (schema, mut names) in unreadable {
        names.sort();
        let names = names.join(", ");
        findings.error(
            format!("role {role} may not copy tables in schema {schema} for target {name}"),
            format!("GRANT USAGE ON SCHEMA {schema} TO {role}; GRANT SELECT ON {names} TO {role}; {place}"),
        );
    }
    Ok(tables)
}
