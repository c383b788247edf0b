//! A table in the database that is written to.

use super::error::{ApplyError, Result};
use super::{ApplySession, COLUMN_TYPE, column_type, list, qualified, quote};
use crate::change::DataType;
use crate::datum::Encoding;
use crate::names::QualifiedName;
use crate::wal::feature;

#[derive(Clone, Debug)]
pub struct TargetTable {
    pub oid: u32,
    pub schema: String,
    pub name: String,
    pub partitioned: bool,
    pub is_partition: bool,
    /// The tables that it inherits from, or the one of which it is a partition.
    pub parents: Vec<QualifiedName>,
    pub has_children: bool,
    /// Whether a trigger or a foreign key will see this session's changes, and their order.
    pub has_triggers: bool,
    /// Whether it has no rule, which `COPY` would ignore, and no row security, which that refuses.
    pub takes_copy: bool,
    /// How many locks a write to it may take: on itself, its indexes and its TOAST table.
    pub locks: usize,
    /// The encoding of its database.
    pub encoding: Encoding,
    pub columns: Vec<TargetColumn>,
}

#[derive(Clone, Debug)]
pub struct TargetColumn {
    pub number: i16,
    pub name: String,
    /// Its type, as `format_type` prints it.
    pub declared_type: String,
    pub data_type: DataType,
    /// Its value of [`DEFINITION`].
    pub(super) definition: String,
    /// Its type without a length or a domain, so that a cast to it cuts nothing off.
    pub cast_type: String,
    /// Its `=` operator, qualified.
    pub equals: String,
    pub not_null: bool,
    pub generated: bool,
    /// `GENERATED ALWAYS AS IDENTITY`, which no `UPDATE` may set.
    pub always_identity: bool,
}

const TABLE: &str = "SELECT c.oid, c.relkind = 'p', c.relispartition, p.schemas, p.names,
        EXISTS (SELECT FROM pg_inherits WHERE inhparent = c.oid),
        EXISTS (SELECT FROM pg_trigger t WHERE t.tgrelid = c.oid AND t.tgenabled IN ('A',
            CASE current_setting('session_replication_role') WHEN 'replica' THEN 'R' ELSE 'O' END::\"char\")),
        (SELECT 3 + count(*) FROM pg_index WHERE indrelid = c.oid)::oid, getdatabaseencoding()::text,
        NOT (c.relhasrules OR c.relrowsecurity)
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace, LATERAL (
        SELECT coalesce(array_agg(pn.nspname::text), '{}'), coalesce(array_agg(pc.relname::text), '{}')
        FROM pg_inherits JOIN pg_class pc ON pc.oid = inhparent JOIN pg_namespace pn ON pn.oid = pc.relnamespace
        WHERE inhrelid = c.oid) p (schemas, names)
    WHERE n.nspname = $1 AND c.relname = $2 AND c.relkind IN ('r', 'p')";

const COLUMNS: &str = "a.attnum, a.attname::text, format_type(a.atttypid, a.atttypmod),
        CASE WHEN t.typtype <> 'd' THEN format_type(a.atttypid, -1) END, format('OPERATOR(%s.=)', coalesce((
            SELECT o.oprnamespace::regnamespace::text FROM pg_operator o
            WHERE o.oprname = '=' AND o.oprleft IN (t.oid, t.typbasetype) AND o.oprright = o.oprleft
                AND o.oid IN (SELECT amopopr FROM pg_amop WHERE amoplefttype = o.oprleft)
            ORDER BY o.oid LIMIT 1), 'pg_catalog')), a.attnotnull, a.attgenerated <> '', a.attidentity = 'a'";

/// It changes with all that a statement assumes of the column `a`.
pub(super) const DEFINITION: &str =
    "concat_ws(' ', a.attnum, a.atttypid, a.atttypmod, a.attgenerated, a.attname)";
const ALWAYS_GENERATED: &str = "SELECT format('ALTER TABLE %s ALTER %I SET GENERATED', coalesce(
        CASE WHEN current_setting('server_version_num')::int >= $2 THEN pg_partition_root(attrelid) END,
        attrelid::regclass), attname)
    FROM pg_attribute WHERE attrelid = $1 AND attidentity = 'a' AND NOT attisdropped";

impl TargetTable {
    /// Returns `None` if there is no such table.
    pub async fn describe(
        session: &ApplySession,
        (schema, name): &QualifiedName,
    ) -> Result<Option<Self>> {
        let Some(table) = session.query(TABLE, &[&schema, &name]).await?.pop() else {
            return Ok(None);
        };
        let oid = table.get(0);
        let sql = format!(
            "SELECT {COLUMNS}, {DEFINITION} AS definition, {COLUMN_TYPE} FROM pg_attribute a JOIN pg_type t ON t.oid = a.atttypid \
            WHERE a.attrelid = $1 AND a.attnum > 0 AND NOT a.attisdropped ORDER BY a.attnum"
        );
        let mut columns = Vec::new();
        for row in session.query(&sql, &[&oid]).await? {
            let data_type = column_type(&session.client, &row).await?;
            columns.push(TargetColumn {
                number: row.get(0),
                name: row.get(1),
                declared_type: row.get(2),
                cast_type: row
                    .get::<_, Option<_>>(3)
                    .unwrap_or_else(|| data_type.unlimited()),
                data_type,
                definition: row.get("definition"),
                equals: row.get(4),
                not_null: row.get(5),
                generated: row.get(6),
                always_identity: row.get(7),
            });
        }
        let (schemas, names): (Vec<String>, Vec<String>) = (table.get(3), table.get(4));
        Ok(Some(Self {
            oid,
            schema: schema.to_owned(),
            name: name.to_owned(),
            partitioned: table.get(1),
            is_partition: table.get(2),
            parents: schemas.into_iter().zip(names).collect(),
            has_children: table.get(5),
            has_triggers: table.get(6),
            takes_copy: table.get(9),
            locks: table.get::<_, u32>(7) as usize,
            encoding: Encoding::from_name(table.get(8)).unwrap_or(Encoding::UTF8),
            columns,
        }))
    }

    pub fn qualified_name(&self) -> QualifiedName {
        (self.schema.clone(), self.name.clone())
    }

    pub fn column(&self, name: &str) -> Option<&TargetColumn> {
        self.columns.iter().find(|it| it.name == name)
    }

    pub fn require(&self, name: &str) -> Result<&TargetColumn> {
        self.column(name).ok_or_else(|| ApplyError::MissingColumn {
            table: self.to_string(),
            column: name.to_owned(),
        })
    }

    pub fn quoted(&self) -> String {
        qualified(&self.schema, &self.name)
    }

    /// Names the table without those that inherit from it. Partitions are included.
    pub fn only(&self) -> String {
        let only = if self.partitioned { "" } else { "ONLY " };
        format!("{only}{}", self.quoted())
    }

    /// Returns an `INSERT` that fills each column from an expression over `from`. It leaves out
    /// generated columns.
    pub fn insert_select<'a>(
        &self,
        columns: impl IntoIterator<Item = (&'a TargetColumn, String)>,
        from: &str,
    ) -> String {
        let columns = columns.into_iter().filter(|(it, _)| !it.generated);
        let (names, values): (Vec<_>, Vec<_>) =
            columns.map(|(it, value)| (quote(&it.name), value)).unzip();
        let names = match names.is_empty() {
            true => String::new(),
            false => format!("({})", list(names)),
        };
        let (table, values) = (self.quoted(), list(values));
        format!("INSERT INTO {table} {names} OVERRIDING SYSTEM VALUE SELECT {values} FROM {from}")
    }

    /// Like [`Self::insert_select`], but a row counts as affected only if each generated column
    /// comes out as its expression says.
    pub fn insert_checked(&self, columns: Vec<(&TargetColumn, String)>, from: &str) -> String {
        let generated = columns.iter().filter(|(it, _)| it.generated);
        let (computed, given): (Vec<_>, Vec<_>) = generated
            .map(|(it, value)| (format!("{}::text", quote(&it.name)), it.stored_text(value)))
            .unzip();
        let insert = self.insert_select(columns, from);
        match given.is_empty() {
            true => insert,
            false => format!(
                "WITH inserted AS ({insert} RETURNING ARRAY[{}] COLLATE \"C\") \
                SELECT FROM (TABLE inserted INTERSECT ALL SELECT ARRAY[{}] COLLATE \"C\" FROM {from}) same",
                list(computed),
                list(given)
            ),
        }
    }

    /// Returns a statement for each column that is `GENERATED ALWAYS AS IDENTITY`, which `BY DEFAULT`
    /// completes so that an update may set it, and `ALWAYS` so that it is as before.
    pub async fn identity_settings(&self, session: &ApplySession) -> Result<Vec<String>> {
        let shared_from = feature::PARTITIONS_SHARE_IDENTITY.server_version_num();
        session
            .texts(ALWAYS_GENERATED, &[&self.oid, &shared_from])
            .await
    }

    /// Returns the error for a row whose generated columns do not come out as the source has them.
    pub fn computed_otherwise(&self) -> ApplyError {
        let generated = self.columns.iter().filter(|it| it.generated);
        ApplyError::ComputedOtherwise(list(generated.map(|it| quote(&it.name))))
    }

    pub async fn alter(&self, session: &ApplySession, action: &str) -> Result<()> {
        let sql = format!("ALTER TABLE {} {action}", self.quoted());
        session.script(&sql).await
    }

    /// Whether a row of the table itself meets `condition`.
    pub async fn has_row(&self, session: &ApplySession, condition: &str) -> Result<bool> {
        let sql = format!("SELECT FROM {} WHERE {condition} LIMIT 1", self.only());
        Ok(session.execute(&sql, &[]).await? > 0)
    }
}

impl TargetColumn {
    /// Returns what a cast to `text` gives for `value` once the column holds it.
    pub(super) fn stored_text(&self, value: &str) -> String {
        format!("{value}::{}::text", self.declared_type)
    }
}

impl std::fmt::Display for TargetTable {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}.{}", self.schema, self.name)
    }
}
