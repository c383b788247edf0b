//! A table in the database that is written to.

use super::{Session, qualified};
use crate::targets::Halt;

#[derive(Clone, Debug)]
pub struct Relation {
    pub oid: u32,
    pub schema: String,
    pub name: String,
    pub partitioned: bool,
    /// Whether a trigger or a foreign key will see this session's changes, and their order.
    pub watched: bool,
    pub attributes: Vec<Attribute>,
}

#[derive(Clone, Debug)]
pub struct Attribute {
    pub number: i16,
    pub name: String,
    /// Its type, as `format_type` prints it.
    pub declared: String,
    /// The same without a length. A cast to this cuts nothing off.
    pub bare: String,
    /// Its `=` operator, qualified.
    pub equals: String,
    pub generated: bool,
}

const TABLE: &str = "SELECT c.oid, c.relkind = 'p', EXISTS (
        SELECT FROM pg_trigger t WHERE t.tgrelid = c.oid AND t.tgenabled IN ('A',
            CASE current_setting('session_replication_role') WHEN 'replica' THEN 'R' ELSE 'O' END::\"char\"))
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE n.nspname = $1 AND c.relname = $2 AND c.relkind IN ('r', 'p')";

const ATTRIBUTES: &str = "SELECT a.attnum, a.attname::text, format_type(a.atttypid, a.atttypmod),
        format_type(a.atttypid, -1), a.attgenerated <> '', format('OPERATOR(%s.=)', coalesce((
            SELECT o.oprnamespace::regnamespace::text FROM pg_operator o
            WHERE o.oprname = '=' AND o.oprleft IN (t.oid, t.typbasetype) AND o.oprright = o.oprleft
                AND o.oid IN (SELECT amopopr FROM pg_amop WHERE amoplefttype = o.oprleft)
            ORDER BY o.oid LIMIT 1), 'pg_catalog'))
    FROM pg_attribute a JOIN pg_type t ON t.oid = a.atttypid
    WHERE a.attrelid = $1 AND a.attnum > 0 AND NOT a.attisdropped ORDER BY a.attnum";

impl Relation {
    /// `None` if there is no such table.
    pub async fn describe(
        session: &Session,
        schema: &str,
        name: &str,
    ) -> Result<Option<Self>, Halt> {
        let Some(table) = session.query(TABLE, &[&schema, &name]).await?.pop() else {
            return Ok(None);
        };
        let oid = table.get(0);
        let attributes = session.query(ATTRIBUTES, &[&oid]).await?;
        let attributes = attributes.iter().map(|row| Attribute {
            number: row.get(0),
            name: row.get(1),
            declared: row.get(2),
            bare: row.get(3),
            generated: row.get(4),
            equals: row.get(5),
        });
        Ok(Some(Self {
            oid,
            schema: schema.to_owned(),
            name: name.to_owned(),
            partitioned: table.get(1),
            watched: table.get(2),
            attributes: attributes.collect(),
        }))
    }

    pub fn attribute(&self, name: &str) -> Option<&Attribute> {
        self.attributes.iter().find(|it| it.name == name)
    }

    pub fn needs(&self, name: &str) -> Result<&Attribute, Halt> {
        self.attribute(name).ok_or_else(|| {
            let cause = format!("table {self} at the target has no column \"{name}\"");
            Halt::stop(cause, "add it and run waltee target retry")
        })
    }

    pub fn quoted(&self) -> String {
        qualified(&self.schema, &self.name)
    }

    /// For a statement about its own rows, and not those of tables that inherit from it.
    pub fn only(&self) -> String {
        let only = if self.partitioned { "" } else { "ONLY " };
        format!("{only}{}", self.quoted())
    }
}

impl std::fmt::Display for Relation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}.{}", self.schema, self.name)
    }
}
