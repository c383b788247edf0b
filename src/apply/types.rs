//! Asking a server what a type really is, and naming one in SQL.

use tokio_postgres::Error;

use super::{CachingClient, qualified};
use crate::change::DataType;
use crate::names::QualifiedName;

/// A row for each part of the type: a label, a field, or the one type under it. `a` stands for an
/// array. A range's part has the name of its multirange.
const PARTS: &str = "SELECT CASE WHEN a.is_array THEN 'a' ELSE t.typtype::text END,
        n.nspname::text, t.typname::text, format_type(t.oid, $2), format_type(t.oid, -1),
        p.names, p.type, p.modifier
    FROM pg_type t JOIN pg_namespace n ON n.oid = t.typnamespace
        CROSS JOIN LATERAL (SELECT t.typtype = 'b' AND t.typstorage <> 'p'
            AND t.typsubscript = 'array_subscript_handler'::regproc) a (is_array)
        LEFT JOIN LATERAL (
            SELECT 0::real, '{}'::text[], t.typbasetype, t.typtypmod WHERE t.typtype = 'd'
            UNION ALL SELECT 0, '{}', t.typelem, $2 WHERE a.is_array
            UNION ALL SELECT enumsortorder, ARRAY[enumlabel::text], NULL, NULL FROM pg_enum WHERE enumtypid = t.oid
            UNION ALL SELECT attnum, ARRAY[attname::text], atttypid, atttypmod FROM pg_attribute
                WHERE attrelid = t.typrelid AND attnum > 0 AND NOT attisdropped
            UNION ALL SELECT 0, '{}', rngtypid, -1 FROM pg_range WHERE rngmultitypid = t.oid
            UNION ALL SELECT 0, ARRAY[mn.nspname::text, m.typname::text], rngsubtype, -1 FROM pg_range
                JOIN pg_type m ON m.oid = rngmultitypid JOIN pg_namespace mn ON mn.oid = m.typnamespace
                WHERE rngtypid = t.oid
        ) p (position, names, type, modifier) ON true
    WHERE t.oid = $1 ORDER BY p.position";

/// The items of a select list that [`column_type`] reads, for the row `a` of `pg_attribute`.
pub const COLUMN_TYPE: &str =
    "a.atttypid, a.atttypmod, (SELECT format_type(a.atttypid, a.atttypmod)
    FROM pg_type WHERE oid = a.atttypid AND typnamespace = 'pg_catalog'::regnamespace) AS built_in";

/// Returns the type of the column that `row` describes by [`COLUMN_TYPE`].
pub async fn column_type(
    client: &CachingClient,
    row: &tokio_postgres::Row,
) -> Result<DataType, Error> {
    match row.try_get("built_in")? {
        Some(text) => Ok(DataType::of_built_in(text)),
        None => describe_type(client, row.try_get("atttypid")?, row.try_get("atttypmod")?).await,
    }
}

pub async fn describe_type(
    client: &CachingClient,
    oid: u32,
    modifier: i32,
) -> Result<DataType, Error> {
    let rows = client.query(PARTS, &[&oid, &modifier]).await?;
    // Only a type that is being dropped has no row, and its values have nothing but their text.
    let Some(own) = rows.first() else {
        return Ok(DataType::text());
    };
    let (name, printed): (QualifiedName, &str) = ((own.get(1), own.get(2)), own.get(3));
    if name.0 == "pg_catalog" {
        return Ok(DataType::of_built_in(printed));
    }
    let (mut names, mut types) = (Vec::<String>::new(), Vec::new());
    for row in &rows {
        names.extend(row.get::<_, Option<Vec<String>>>(5).unwrap_or_default());
        if let Some(part) = row.get(6) {
            types.push(Box::pin(describe_type(client, part, row.get(7))).await?);
        }
    }
    Ok(match (own.get(0), &types[..], &names[..]) {
        ("d", [base], _) => base.clone(),
        ("a", [element], _) => DataType::Array(element.clone().into()),
        ("m", [range], _) => DataType::Multirange(range.clone().into()),
        ("r", [subtype], [schema, multirange]) => DataType::Range {
            name,
            subtype: subtype.clone().into(),
            multirange: (schema.clone(), multirange.clone()),
        },
        ("e", ..) => DataType::Enum {
            name,
            labels: names,
        },
        ("c", ..) => DataType::Composite {
            name,
            fields: names.into_iter().zip(types).collect(),
        },
        _ => {
            let modifier = printed
                .strip_prefix(own.get::<_, &str>(4))
                .unwrap_or_default()
                .into();
            DataType::Extension { name, modifier }
        }
    })
}

impl DataType {
    /// Returns it as a column's type is declared.
    pub fn declared(&self) -> String {
        match (self, self.name()) {
            (Self::BuiltIn(text), _) => text.clone(),
            (Self::Array(element), _) => element.declared() + "[]",
            (Self::Extension { name, modifier }, _) => qualified(&name.0, &name.1) + modifier,
            (_, name) => name.map_or("text".into(), |it| qualified(&it.0, &it.1)),
        }
    }

    /// Returns it without a modifier, so that a cast to it cuts nothing off.
    pub fn unlimited(&self) -> String {
        match self {
            Self::BuiltIn(text) => match split_modifier(text).0.as_str() {
                // Without a length, SQL's words for these two would mean a length of one.
                "character" => "bpchar".into(),
                "bit" => "\"bit\"".into(),
                base if base.starts_with("interval") => "interval".into(),
                base => base.into(),
            },
            Self::Array(element) => element.unlimited() + "[]",
            Self::Extension { name, .. } => qualified(&name.0, &name.1),
            _ => self.declared(),
        }
    }
}

/// Splits a built-in type such as `numeric(10,2)` into its name and the numbers of its modifier.
pub fn split_modifier(declared: &str) -> (String, Vec<i32>) {
    let (head, rest) = declared.split_once('(').unwrap_or((declared, ""));
    let (numbers, tail) = rest.split_once(')').unwrap_or_default();
    (
        format!("{head}{tail}"),
        numbers.split(',').flat_map(str::parse).collect(),
    )
}
