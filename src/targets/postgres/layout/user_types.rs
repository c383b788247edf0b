//! Enums, composites, ranges and extensions at the target.
//!
//! A label cannot be used in the transaction that adds it. So types, and the schemas that they lie
//! in, are made and extended on another connection, and commit at once. That takes nothing from
//! any source. A type that must change in another way is replaced by a new one, which has a number
//! after its name for as long as a column has the old one.

use super::editor::LayoutEditor;
use crate::apply::{
    ApplySession, describe_type, fields_type, list, literal, qualified, quote, same_fields,
};
use crate::change::DataType;
use crate::names::QualifiedName;
use crate::targets::halt::{Halt, Result};
use crate::targets::postgres::types;

/// The types whose extensions have another name than they.
const EXTENSIONS: [(&str, &[&str]); 5] = [
    ("intarray", &["query_int"]),
    (
        "isn",
        &[
            "ean13", "isbn", "isbn13", "ismn", "ismn13", "issn", "issn13", "upc",
        ],
    ),
    ("ltree", &["lquery", "ltxtquery"]),
    ("postgis", &["box2d", "box3d", "geography", "geometry"]),
    ("vector", &["halfvec", "sparsevec"]),
];

/// Leaves room for a number in a name of `NAMEDATALEN - 1` bytes.
const LONGEST_STEM: usize = 56;

/// Returns the name of the extension that has a base type of this name.
fn extension_of(name: &str) -> &str {
    EXTENSIONS
        .iter()
        .find(|it| it.1.contains(&name))
        .map_or(name, |it| it.0)
}

/// Returns the statement that creates the extension of a base type.
pub fn create_extension_sql((schema, name): &QualifiedName) -> String {
    format!(
        "CREATE EXTENSION IF NOT EXISTS {} SCHEMA {} CASCADE",
        quote(extension_of(name)),
        quote(schema)
    )
}

/// Returns the statement that creates an enum, a composite or a range type.
pub fn create_type_sql(kind: &DataType) -> Option<String> {
    let definition = match kind {
        DataType::Enum { labels, .. } => {
            format!("ENUM ({})", list(labels.iter().map(|it| literal(it))))
        }
        DataType::Composite { fields, .. } => {
            format!(
                "({})",
                list(
                    fields
                        .iter()
                        .map(|(name, it)| format!("{} {}", quote(name), it.declared()))
                )
            )
        }
        DataType::Range {
            subtype,
            multirange: (schema, name),
            ..
        } => {
            format!(
                "RANGE (subtype = {}, multirange_type_name = {})",
                subtype.unlimited(),
                qualified(schema, name)
            )
        }
        _ => return None,
    };
    Some(format!("CREATE TYPE {} AS {definition}", kind.declared()))
}

impl LayoutEditor<'_> {
    /// Finds or makes the target's type for `wanted`. An extension that is not to be had gives `text`.
    pub(super) async fn provide_type(&mut self, wanted: &DataType) -> Result<DataType> {
        let mut kind = types::portable(wanted.clone());
        match &mut kind {
            DataType::BuiltIn(_) => return Ok(kind),
            DataType::Extension { name, .. } => {
                let Some(found) = self.provide_extension(name).await? else {
                    return Ok(DataType::text());
                };
                *name = found;
                return Ok(kind);
            }
            DataType::Enum { .. } => {}
            DataType::Array(part)
            | DataType::Multirange(part)
            | DataType::Range { subtype: part, .. } => {
                let provided = Box::pin(self.provide_type(part)).await?;
                let is_lacking = provided == DataType::text() && **part != provided;
                **part = provided;
                match kind {
                    DataType::Array(_) => return Ok(kind),
                    _ if is_lacking => return Ok(DataType::text()),
                    DataType::Multirange(_) => return Ok(kind),
                    _ => {}
                }
            }
            DataType::Composite { fields, .. } => {
                for (_, field) in fields {
                    *field = Box::pin(self.provide_type(field)).await?;
                }
            }
        }
        self.find_or_create(kind).await
    }

    /// Lets a column of type `held`, which holds `source`, take every value of that.
    pub(super) async fn prepare_type(&mut self, held: &DataType, source: &DataType) -> Result<()> {
        let is_reshaped = !same_fields(held, source);
        for pair in types::counterparts(held, source) {
            match pair {
                (
                    DataType::Enum {
                        labels: present, ..
                    },
                    DataType::Enum { labels, .. },
                ) => {
                    self.add_labels(pair.0, present, labels).await?;
                }
                (
                    DataType::Composite { fields: one, .. },
                    DataType::Composite { fields: other, .. },
                ) if is_reshaped => {
                    for count in [one.len(), other.len()] {
                        let fields = (0..count)
                            .map(|n| (format!("f{n}"), DataType::text()))
                            .collect();
                        self.find_or_create(DataType::Composite {
                            name: fields_type(count),
                            fields,
                        })
                        .await?;
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Creates the schema of a table, and renames a type that has the table's name.
    pub(super) async fn make_room_for_table(&mut self, name: &QualifiedName) -> Result<()> {
        self.provide_schema(&name.0).await?;
        let is_table = self.relation_kind(name).await?.is_some_and(|it| it != "c");
        if !is_table
            && let Some(kind) = self.find_type(name).await?
            && kind.name() == Some(name)
        {
            let aside = self.free_name(name).await?;
            self.commit_aside(&format!(
                "ALTER TYPE {} RENAME TO {}",
                kind.declared(),
                quote(&aside.1)
            ))
            .await?;
            self.outdates_others = true;
        }
        Ok(())
    }

    /// Notes that a column no longer has this type.
    pub(super) fn retire_type(&mut self, kind: &DataType) {
        if create_type_sql(kind).is_some() {
            self.unsettled
                .former_user_types
                .extend(kind.name().cloned());
        }
        kind.parts().into_iter().for_each(|it| self.retire_type(it));
    }

    /// Drops the retired types that nothing uses, and gives their names to those that replace them.
    pub(super) async fn tidy_types(&mut self) -> Result<()> {
        for (schema, name) in std::mem::take(&mut self.unsettled.former_user_types) {
            self.attempt(&format!("DROP TYPE {}", qualified(&schema, &name)))
                .await?;
        }
        for ((schema, name), own) in std::mem::take(&mut self.unsettled.misnamed_types) {
            let sql = format!(
                "ALTER TYPE {} RENAME TO {}",
                qualified(&schema, &name),
                quote(&own)
            );
            self.outdates_others |= self.attempt(&sql).await?;
        }
        Ok(())
    }

    /// The parts of `kind` must be the target's own.
    async fn find_or_create(&mut self, mut kind: DataType) -> Result<DataType> {
        let Some(own) = kind.name().cloned() else {
            return Ok(kind);
        };
        for name in numbered(&own) {
            let found = match self.find_type(&name).await? {
                Some(found) if found.name() == Some(&name) && serves_for(&found, &kind) => {
                    Some(found)
                }
                None if self.relation_kind(&name).await?.is_none() => None,
                _ => continue,
            };
            if name != own {
                self.unsettled
                    .misnamed_types
                    .push((name.clone(), own.1.clone()));
            }
            if let Some(found) = found {
                Box::pin(self.prepare_type(&found, &kind)).await?;
                return Ok(self.find_type(&name).await?.unwrap_or(found));
            }
            self.provide_schema(&name.0).await?;
            if let DataType::Range { multirange, .. } = &mut kind {
                *multirange = self.free_name(multirange).await?;
                self.provide_schema(&multirange.0).await?;
            }
            if let DataType::Enum { name: it, .. }
            | DataType::Composite { name: it, .. }
            | DataType::Range { name: it, .. } = &mut kind
            {
                *it = name;
            }
            match self
                .commit_aside(&create_type_sql(&kind).unwrap_or_default())
                .await
            {
                // This transaction may have dropped a table of that name, which others still see.
                Err(Halt::Stopped(_)) if kind.name() == Some(&own) => {}
                created => return created.map(|()| kind),
            }
        }
        Ok(kind)
    }

    /// Renames a label if no other source writes to the target, so that a DBA's views follow it.
    pub(super) async fn rename_label(
        &self,
        held: &DataType,
        from: &String,
        to: &String,
    ) -> Result<()> {
        let others = "SELECT FROM waltee.tables WHERE (target, source) <> ($1, $2) LIMIT 1";
        let may_rename = matches!(held, DataType::Enum { labels, .. } if labels.contains(from) && !labels.contains(to));
        if may_rename
            && self.config.single_source
            && self.state().query(others, &[]).await?.is_empty()
            && self.is_only_for(held).await?
        {
            self.commit_aside(&format!(
                "ALTER TYPE {} RENAME VALUE {} TO {}",
                held.declared(),
                literal(from),
                literal(to)
            ))
            .await?;
        }
        Ok(())
    }

    /// Whether each of this source's columns that has the target's type has its namesake at the source.
    async fn is_only_for(&self, held: &DataType) -> Result<bool> {
        let sql = "SELECT nspname::text, relname::text, attname::text FROM pg_attribute JOIN pg_class c ON c.oid = attrelid \
            JOIN pg_namespace n ON n.oid = relnamespace JOIN pg_type t ON atttypid IN (t.oid, typarray) WHERE t.oid = to_regtype($1)";
        let columns = self.session.query(sql, &[&held.declared()]).await?;
        Ok(columns.iter().all(|row| {
            let tables = self
                .tables
                .values()
                .filter(|it| it.target == (row.get(0), row.get(1)));
            let mut types = tables.filter_map(|it| it.details.types.get(it.column_in(row.get(2))?));
            types.all(|it| it.name().or(it.parts().first().and_then(|it| it.name())) == held.name())
        }))
    }

    /// Puts each missing label after the one that it follows at the source.
    async fn add_labels(
        &self,
        held: &DataType,
        present: &[String],
        labels: &[String],
    ) -> Result<()> {
        let mut sql = String::new();
        for (index, label) in labels
            .iter()
            .enumerate()
            .filter(|it| !present.contains(it.1))
        {
            let place = match labels[..index].last() {
                Some(previous) => format!("AFTER {}", literal(previous)),
                None => (labels.iter().find(|it| present.contains(it)))
                    .map_or(String::new(), |next| format!("BEFORE {}", literal(next))),
            };
            sql += &format!(
                "ALTER TYPE {} ADD VALUE IF NOT EXISTS {} {place};",
                held.declared(),
                literal(label)
            );
        }
        match sql.is_empty() {
            true => Ok(()),
            false => self.commit_aside(&sql).await,
        }
    }

    /// Returns the name at the target of an extension's type, in whatever schema that is.
    async fn provide_extension(
        &self,
        type_name @ (schema, name): &QualifiedName,
    ) -> Result<Option<QualifiedName>> {
        let find = "SELECT nspname::text FROM pg_type JOIN pg_namespace n ON n.oid = typnamespace \
            WHERE typname = $2 AND typtype = 'b' AND nspname <> 'pg_catalog' ORDER BY nspname = $1";
        let available =
            "SELECT FROM pg_available_extensions WHERE name = $1 AND installed_version IS NULL";
        let extension = extension_of(name);
        if self.session.texts(find, &[schema, name]).await?.is_empty()
            && self.session.execute(available, &[&extension]).await? > 0
        {
            self.provide_schema(schema).await?;
            match self.commit_aside(&create_extension_sql(type_name)).await {
                Err(Halt::Stopped(stop)) => {
                    tracing::warn!("columns of type {name} become text: {}", stop.cause)
                }
                created => created?,
            }
        }
        Ok(self
            .session
            .texts(find, &[schema, name])
            .await?
            .pop()
            .map(|schema| (schema, name.clone())))
    }

    async fn provide_schema(&self, name: &str) -> Result<()> {
        match self.session.has_schema(name).await? {
            true => Ok(()),
            false => {
                self.commit_aside(&format!("CREATE SCHEMA IF NOT EXISTS {}", quote(name)))
                    .await
            }
        }
    }

    async fn find_type(&self, (schema, name): &QualifiedName) -> Result<Option<DataType>> {
        let sql = "SELECT t.oid FROM pg_type t JOIN pg_namespace n ON n.oid = typnamespace WHERE nspname = $1 AND typname = $2";
        let Some(row) = self.session.query(sql, &[schema, name]).await?.pop() else {
            return Ok(None);
        };
        let is_table = self
            .relation_kind(&(schema.clone(), name.clone()))
            .await?
            .is_some_and(|it| it != "c");
        let described = describe_type(&self.session.client, row.get(0), -1).await;
        // A table's row type serves for nothing, since it changes with its table.
        Ok(Some(if is_table {
            DataType::text()
        } else {
            described.map_err(crate::apply::ApplyError::from)?
        }))
    }

    async fn free_name(&self, name: &QualifiedName) -> Result<QualifiedName> {
        for name in numbered(name) {
            if self.find_type(&name).await?.is_none() && self.relation_kind(&name).await?.is_none()
            {
                return Ok(name);
            }
        }
        Ok(name.clone())
    }

    /// Runs statements on a connection of their own. No server sees that it may be waiting for this one.
    async fn commit_aside(&self, sql: &str) -> Result<()> {
        let session = ApplySession::open(&self.config.conninfo).await?;
        Ok(session
            .script(&format!("SET lock_timeout = '20s'; {sql}"))
            .await?)
    }
}

/// Returns `name`, and then that with each number from 2.
fn numbered((schema, name): &QualifiedName) -> impl Iterator<Item = QualifiedName> + use<> {
    let (schema, stem) = (
        schema.clone(),
        name[..(0..=LONGEST_STEM)
            .rfind(|&it| name.is_char_boundary(it))
            .unwrap_or(0)]
            .to_owned(),
    );
    let others = (2_u32..).map(move |number| format!("{stem}_{number}"));
    [name.clone()]
        .into_iter()
        .chain(others)
        .map(move |name| (schema.clone(), name))
}

/// Whether the target's type `found` is `wanted`, but for its name and for labels.
fn serves_for(found: &DataType, wanted: &DataType) -> bool {
    let declared = |kind: &DataType| Vec::from_iter(kind.parts().iter().map(|it| it.declared()));
    match (found, wanted) {
        (DataType::Enum { labels: a, .. }, DataType::Enum { labels: b, .. }) => a
            .iter()
            .filter(|it| b.contains(it))
            .eq(b.iter().filter(|it| a.contains(it))),
        (DataType::Composite { .. }, DataType::Composite { .. })
        | (DataType::Range { .. }, DataType::Range { .. }) => {
            same_fields(found, wanted) && declared(found) == declared(wanted)
        }
        _ => false,
    }
}
