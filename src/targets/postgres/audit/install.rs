//! Creating or migrating the audit table, and the functions that read it.

use ring::digest::{SHA256, digest};

use super::stored::{COLUMNS, INDEXES, LONGEST_KEY_VALUE, RELEASED_COLUMNS, TABLES};
use crate::apply::{ApplySession, TargetTable, list, literal, qualified};
use crate::datum::write_hex;
use crate::names::QualifiedName;
use crate::targets::halt::Result;
use crate::targets::postgres::state::CREATION_LOCK;

const FUNCTIONS: &str = include_str!("row_as_of.sql");

const RIGHTS: &str = "SELECT pg_has_role(relowner, 'USAGE'), has_table_privilege(oid, 'SELECT'), quote_ident(current_user)
    FROM pg_class WHERE oid = $1";
const HAS_INDEX: &str = "SELECT FROM pg_index WHERE indrelid = $1 AND indisvalid AND $2::text[] = ARRAY(
    SELECT pg_get_indexdef(indexrelid, n, true) FROM generate_series(1, cardinality($2::text[])) n)";
/// Whoever may write `waltee.positions` may be another target's role, and needs these tables too.
const SHARE_TABLES: &str = "DO $$DECLARE it record; BEGIN
    FOR it IN SELECT privilege_type, grantee FROM pg_class, aclexplode(relacl) WHERE oid = 'waltee.positions'::regclass LOOP
        EXECUTE format('GRANT %s ON waltee.history_trails, waltee.history_epochs, waltee.history_tables TO %s',
            it.privilege_type, CASE it.grantee WHEN 0 THEN 'PUBLIC' ELSE it.grantee::regrole::text END);
    END LOOP; END$$";
/// It needs no right to another role's schema.
const TRAIL_TABLES: &str = "SELECT DISTINCT format('%I.%I', n.nspname, c.relname)
    FROM waltee.history_trails, parse_ident(history_table) parts JOIN pg_class c ON c.relname = parts[2]::name
        JOIN pg_namespace n ON (n.oid, n.nspname) = (c.relnamespace, parts[1]::name) ORDER BY 1";
/// The columns of `waltee.history_entry`.
const ENTRY: &str = "source::text, table_oid, epoch, lsn::pg_lsn, ordinal::bigint, committed_at::timestamptz, \
    operation::text, old_row::jsonb, new_row::jsonb, row_key, old_key";

/// Creates what is missing. If the table must stay as the first release made it, returns why, with the remedy.
pub async fn prepare(session: &ApplySession, name: &QualifiedName) -> Result<Option<String>> {
    let table = qualified(&name.0, &name.1);
    session.script(&format!("BEGIN; {CREATION_LOCK}")).await?;
    let is_missing = "SELECT WHERE to_regclass('waltee.history_trails') IS NULL";
    if session.execute(is_missing, &[]).await? > 0 {
        session.script(TABLES).await?;
        session.script(SHARE_TABLES).await?;
    }
    let found = loop {
        if let Some(found) = TargetTable::describe(session, name).await? {
            break found;
        }
        session.create_schema(&name.0).await?;
        let columns = COLUMNS[..RELEASED_COLUMNS]
            .iter()
            .map(|(name, kind)| match *kind {
                "jsonb" => format!("{name} {kind}"),
                _ => format!("{name} {kind} NOT NULL"),
            });
        session
            .script(&format!("CREATE TABLE {table} ({})", list(columns)))
            .await?;
    };
    let added = &COLUMNS[RELEASED_COLUMNS..];
    let is_taken = |(name, kind): &&(&str, &str)| {
        found
            .column(name)
            .is_some_and(|it| it.declared_type != *kind)
    };
    if let Some((column, kind)) = added.iter().find(is_taken) {
        session.script("COMMIT").await?;
        return Ok(Some(format!(
            "its column {column} is not of type {kind}; rename that"
        )));
    }
    let missing = added.iter().filter(|it| found.column(it.0).is_none());
    let additions = list(missing.map(|(name, kind)| format!("ADD IF NOT EXISTS {name} {kind}")));
    let rights = session.query_one(RIGHTS, &[&found.oid]).await?;
    let (owns, may_read, role): (bool, bool, &str) = (rights.get(0), rights.get(1), rights.get(2));
    let mut left = Vec::new();
    // Each step commits alone, so that readers do not wait for an index.
    let mut script_for = |step: String| match owns {
        true => format!("{step}; COMMIT AND CHAIN; {CREATION_LOCK}"),
        false => {
            left.push(step);
            String::new()
        }
    };
    if !additions.is_empty() {
        let step = format!("ALTER TABLE {table} {additions}");
        session.script(&script_for(step)).await?;
    }
    for columns in INDEXES {
        if session.execute(HAS_INDEX, &[&found.oid, &columns]).await? == 0 {
            let partial = columns.first().filter(|it| it.ends_with("_key"));
            let condition = partial.map_or(String::new(), |it| format!(" WHERE {it} IS NOT NULL"));
            let step = format!(
                "CREATE INDEX ON {table} ({}){condition}",
                columns.join(", ")
            );
            session.script(&script_for(step)).await?;
        }
    }
    session.script("COMMIT").await?;
    left.extend((!may_read).then(|| format!("GRANT SELECT ON {table} TO {role}")));
    Ok((!left.is_empty()).then(|| format!("its owner must run {}", left.join("; "))))
}

/// Returns the remedy if the functions belong to a role whose rights this one lacks.
pub async fn lack_of_ownership(session: &ApplySession) -> Result<Option<String>> {
    let sql = "SELECT format('another role owns the functions, so run GRANT %s TO %I', proowner::regrole, current_user) \
        FROM pg_proc WHERE oid = to_regprocedure('waltee.history_entries()') AND NOT pg_has_role(proowner, 'USAGE')";
    Ok(session.texts(sql, &[]).await?.pop())
}

/// Has `waltee.row_as_of` read the table of every trail, or returns why it cannot. It needs the creation lock.
pub async fn define_functions(session: &ApplySession) -> Result<Option<String>> {
    let tables = session.texts(TRAIL_TABLES, &[]).await?;
    let selects: Vec<_> = tables
        .iter()
        .map(|it| format!("SELECT {ENTRY} FROM {it}"))
        .collect();
    let body = match selects.is_empty() {
        true => "SELECT NULL::waltee.history_entry WHERE false".to_owned(),
        false => selects.join(" UNION ALL "),
    };
    // The planner inlines this. Unlike a view, it keeps nobody from replacing the table.
    let script = format!(
        "SET LOCAL check_function_bodies = off; CREATE OR REPLACE FUNCTION waltee.history_entries() RETURNS SETOF waltee.history_entry \
        LANGUAGE sql STABLE AS {}; {}",
        literal(&body),
        FUNCTIONS.replace(":longest_key_value", &LONGEST_KEY_VALUE.to_string())
    );
    let mut sum = Vec::new();
    write_hex(digest(&SHA256, script.as_bytes()).as_ref(), &mut sum);
    let sum = String::from_utf8_lossy(&sum);
    let is_current =
        "SELECT WHERE obj_description(to_regprocedure('waltee.history_entries()'), 'pg_proc') = $1";
    if session.execute(is_current, &[&sum]).await? > 0 {
        return Ok(None);
    }
    let lack = lack_of_ownership(session).await?;
    if lack.is_none() {
        let comment = format!("COMMENT ON FUNCTION waltee.history_entries IS '{sum}'");
        session.script(&format!("{script} {comment}")).await?;
    }
    Ok(lack)
}
