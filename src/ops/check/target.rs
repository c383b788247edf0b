//! What a target needs at its own end.

use std::path::Path;

use anyhow::Result;
use nix::unistd::{AccessFlags, access};

use super::tables::TableName;
use super::{CheckedServer, Findings, quote, setting};
use crate::targets::{PostgresConfig, PostgresMode, TargetConfig, TargetKind};

/// Where a PostgreSQL target keeps its positions.
const OWN_SCHEMA: &str = "waltee";
const ORIGIN_FUNCTIONS: [&str; 4] = [
    "pg_replication_origin_create(text)",
    "pg_replication_origin_oid(text)",
    "pg_replication_origin_session_setup(text)",
    "pg_replication_origin_xact_setup(pg_lsn, timestamptz)",
];

/// For each table that is asked about: whether its schema and itself exist, and what the role may do.
const PRIVILEGES: &str = "SELECT wanted.schema, wanted.name, n.oid IS NOT NULL, c.oid IS NOT NULL, \
        coalesce(has_schema_privilege(n.oid, 'USAGE'), false), \
        coalesce(has_schema_privilege(n.oid, 'CREATE'), false), \
        coalesce(pg_has_role(c.relowner, 'USAGE'), false), \
        ARRAY(SELECT privilege FROM unnest($3::text[]) AS privilege \
            WHERE NOT has_table_privilege(c.oid, privilege)) \
    FROM (SELECT DISTINCT * FROM unnest($1::text[], $2::text[])) AS wanted (schema, name) \
        LEFT JOIN pg_namespace n ON n.nspname = wanted.schema \
        LEFT JOIN pg_class c ON c.relnamespace = n.oid AND c.relname = wanted.name \
    ORDER BY 1, 2";

/// Checks a target that reads this many `sources`, and would keep these `tables` of theirs.
pub async fn check(target: &TargetConfig, sources: usize, tables: &[TableName]) -> Findings {
    let mut findings = Findings::new(format!("target {}", target.name));
    let outcome = match &target.kind {
        TargetKind::Postgres(config) => postgres(config, sources, tables, &mut findings).await,
        TargetKind::File(config) => {
            directory(&config.directory, &mut findings);
            Ok(())
        }
        TargetKind::Command(config) => {
            program(&config.program, &mut findings);
            Ok(())
        }
        TargetKind::Nats(config) => {
            if let Err(error) = config.probe().await {
                let fix = "see to the server, or correct the target's url";
                findings.error(format!("{error:#}"), fix);
            }
            Ok(())
        }
    };
    findings.unless_failed(outcome);
    findings
}

/// Looks for the program as the system will, and does not run it.
fn program(path: &Path, findings: &mut Findings) {
    let directories = std::env::var_os("PATH").unwrap_or_default();
    // An absolute path replaces the directory that it is joined to.
    let mut candidates = std::env::split_paths(&directories).map(|it| it.join(path));
    if !candidates.any(|it| it.is_file() && access(&it, AccessFlags::X_OK).is_ok()) {
        let problem = format!("this user cannot run {}", path.display());
        findings.error(
            problem,
            "make it executable, or correct the target's command",
        );
    }
}

/// Checks the nearest directory that exists, since the rest of the path will be created.
fn directory(path: &Path, findings: &mut Findings) {
    let nearest = path
        .ancestors()
        .find(|it| it.exists())
        .unwrap_or(Path::new("."));
    if !nearest.is_dir() || access(nearest, AccessFlags::W_OK | AccessFlags::X_OK).is_err() {
        let problem = format!("this user cannot create files in {}", nearest.display());
        findings.error(problem, "change its owner, or the target's directory");
    }
}

async fn postgres(
    config: &PostgresConfig,
    sources: usize,
    tables: &[TableName],
    findings: &mut Findings,
) -> Result<()> {
    let conninfo = &config.conninfo;
    let Some(server) = findings.connect(conninfo, conninfo.database()).await else {
        return Ok(());
    };
    let (role, database) = (quote(conninfo.user()), quote(conninfo.database()));
    if server.holds("pg_is_in_recovery()", &[]).await? {
        findings.error("it is a standby", "point conninfo at its primary");
        return Ok(());
    }
    if server
        .holds("current_setting('transaction_read_only')::bool", &[])
        .await?
    {
        let fix = format!(
            "ALTER ROLE {role} IN DATABASE {database} SET default_transaction_read_only = off;"
        );
        findings.error("its transactions are read-only", fix);
    }
    let mut tables = tables.to_vec();
    tables.push((OWN_SCHEMA.into(), "positions".into()));
    if let PostgresMode::History(table) = &config.mode {
        tables.push(table.clone());
    }
    privileges(&server, config, tables, findings).await?;
    optional_rights(&server, &role, sources * config.workers, findings).await?;

    let query = "SELECT current_setting('max_connections')::int8, \
        current_setting('superuser_reserved_connections')::int8";
    let row = server.row(query, &[]).await?;
    let (most, reserved): (i64, i64) = (row.try_get(0)?, row.try_get(1)?);
    let (least, busy) = (
        sources as i64 + reserved,
        (sources * (config.workers + 1)) as i64 + reserved,
    );
    let (problem, fix) = (
        format!("max_connections is {most}, and {sources} sources take {least} to {busy}"),
        setting("max_connections", most + busy, true),
    );
    match most {
        _ if most < least => findings.error(problem, fix),
        _ if most < busy => findings.warning(problem, fix),
        _ => {}
    }
    Ok(())
}

async fn privileges(
    server: &CheckedServer,
    config: &PostgresConfig,
    tables: Vec<TableName>,
    findings: &mut Findings,
) -> Result<()> {
    let (role, database) = (
        quote(config.conninfo.user()),
        quote(config.conninfo.database()),
    );
    let creates = server
        .holds("has_database_privilege(current_database(), 'CREATE')", &[])
        .await?;
    let (schemas, names): (Vec<_>, Vec<_>) = tables.into_iter().unzip();
    let needed: &[&str] = match config.mode {
        PostgresMode::Mirror => &["SELECT", "INSERT", "UPDATE", "DELETE"],
        PostgresMode::History(_) => &["INSERT"],
    };
    for row in server
        .rows(PRIVILEGES, &[&schemas, &names, &needed])
        .await?
    {
        let schema = quote(row.try_get(0)?);
        let table = format!("{schema}.{}", quote(row.try_get(1)?));
        let flag = |column| row.try_get::<_, bool>(column);
        let (has_schema, has_table, owns) = (flag(2)?, flag(3)?, flag(6)?);
        let lacking: Vec<&str> = row.try_get(7)?;
        if !has_schema && !creates {
            let fix = format!("GRANT CREATE ON DATABASE {database} TO {role};");
            findings.error(format!("role {role} may not create schemas"), fix);
        } else if has_schema && !(flag(4)? && (has_table || flag(5)?)) {
            let fix = format!("GRANT USAGE, CREATE ON SCHEMA {schema} TO {role};");
            findings.error(
                format!("role {role} may not keep tables in schema {schema}"),
                fix,
            );
        }
        if !lacking.is_empty() {
            let fix = format!("GRANT {} ON {table} TO {role};", lacking.join(", "));
            findings.error(format!("role {role} may not write to {table}"), fix);
        } else if has_table && !owns && config.mode.is_mirror() {
            let problem =
                format!("role {role} does not own {table}, so a schema change stops the target");
            findings.warning(problem, format!("ALTER TABLE {table} OWNER TO {role};"));
        }
    }
    Ok(())
}

/// Checks the rights and settings that a target uses if it has them.
async fn optional_rights(
    server: &CheckedServer,
    role: &str,
    writers: usize,
    findings: &mut Findings,
) -> Result<()> {
    // Before 18, the setting for slots bounds origins too.
    let query = "SELECT name, setting::int8 FROM pg_settings \
        WHERE name IN ('max_active_replication_origins', 'max_replication_slots') ORDER BY name LIMIT 1";
    let row = server.row(query, &[]).await?;
    let (name, most): (&str, i64) = (row.try_get(0)?, row.try_get(1)?);
    if most < writers as i64 {
        let problem =
            format!("{name} is {most}, and {writers} workers want a replication origin each");
        findings.warning(problem, setting(name, most + writers as i64, true));
    }
    let all =
        "(SELECT bool_and(has_function_privilege(it, 'EXECUTE')) FROM unnest($1::text[]) AS it)";
    if !server.holds(all, &[&ORIGIN_FUNCTIONS.as_slice()]).await? {
        let fix = format!(
            "GRANT EXECUTE ON FUNCTION {} TO {role};",
            ORIGIN_FUNCTIONS.join(", ")
        );
        findings.warning(
            "its writes will carry no replication origin, or one with a wrong time",
            fix,
        );
    }
    let is_replica = "current_setting('session_replication_role') = 'replica'";
    let set = "SELECT set_config('session_replication_role', 'replica', true)";
    if !server.holds(is_replica, &[]).await? && server.rows(set, &[]).await.is_err() {
        let fix = format!("ALTER ROLE {role} SET session_replication_role = replica;");
        findings.warning(
            "triggers and foreign keys will act on the rows that it applies",
            fix,
        );
    }
    Ok(())
}
