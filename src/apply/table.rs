//! A table in the database that is written to.

use super::error::{ApplyError, Result};
use super::{ApplySession, list, qualified, quote};

#[derive(Clone, Debug)]
pub struct TargetTable {
    pub oid: u32,
    pub schema: String,
    pub name: String,
    pub partitioned: bool,
    /// Whether a trigger or a foreign key will see this session's changes, and their order.
    pub has_triggers: bool,
    pub columns: Vec<TargetColumn>,
}

#[derive(Clone, Debug)]
pub struct TargetColumn {
    pub number: i16,
    pub name: String,
    /// Its type, as `format_type` prints it.
    pub declared_type: String,
    /// Its type without a length, so that a cast to it cuts nothing off.
    pub cast_type: String,
    /// Its `=` operator, qualified.
    pub equals: String,
    pub generated: bool,
}

const TABLE: &str = "SELECT c.oid, c.relkind = 'p', EXISTS (
        SELECT FROM pg_trigger t WHERE t.tgrelid = c.oid AND t.tgenabled IN ('A',
            CASE current_setting('session_replication_role') WHEN 'replica' THEN 'R' ELSE 'O' END::\"char\"))
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE n.nspname = $1 AND c.relname = $2 AND c.relkind IN ('r', 'p')";

const COLUMNS: &str = "SELECT a.attnum, a.attname::text, format_type(a.atttypid, a.atttypmod),
        format_type(a.atttypid, -1), a.attgenerated <> '', format('OPERATOR(%s.=)', coalesce((
            SELECT o.oprnamespace::regnamespace::text FROM pg_operator o
            WHERE o.oprname = '=' AND o.oprleft IN (t.oid, t.typbasetype) AND o.oprright = o.oprleft
                AND o.oid IN (SELECT amopopr FROM pg_amop WHERE amoplefttype = o.oprleft)
            ORDER BY o.oid LIMIT 1), 'pg_catalog'))
    FROM pg_attribute a JOIN pg_type t ON t.oid = a.atttypid
    WHERE a.attrelid = $1 AND a.attnum > 0 AND NOT a.attisdropped ORDER BY a.attnum";

impl TargetTable {
    /// Returns `None` if there is no such table.
    pub async fn describe(
        session: &ApplySession,
        (schema, name): &(String, String),
    ) -> Result<Option<Self>> {
        let Some(table) = session.query(TABLE, &[&schema, &name]).await?.pop() else {
            return Ok(None);
        };
        let oid = table.get(0);
        let columns = session.query(COLUMNS, &[&oid]).await?;
        let columns = columns.iter().map(|row| TargetColumn {
            number: row.get(0),
            name: row.get(1),
            declared_type: row.get(2),
            cast_type: row.get(3),
            generated: row.get(4),
            equals: row.get(5),
        });
        Ok(Some(Self {
            oid,
            schema: schema.to_owned(),
            name: name.to_owned(),
            partitioned: table.get(1),
            has_triggers: table.get(2),
            columns: columns.collect(),
        }))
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

    pub async fn alter(&self, session: &ApplySession, action: &str) -> Result<()> {
        let sql = format!("ALTER TABLE {} {action}", self.quoted());
        session.script(&sql).await
    }

    /// Whether a row of this table, or of one that inherits from it, meets `condition`.
    pub async fn has_row(&self, session: &ApplySession, condition: &str) -> Result<bool> {
        let sql = format!("SELECT FROM {} WHERE {condition} LIMIT 1", self.quoted());
        Ok(session.execute(&sql, &[]).await? > 0)
    }
}

impl std::fmt::Display for TargetTable {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}.{}", self.schema, self.name)
    }
}
