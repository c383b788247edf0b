//! A table's outline, which is what schema events compare, and the edits that can change it.

use super::id::CatalogId;
use super::pages::CatalogEdit;
use super::rows::*;
use super::types::Attribute;
use super::view::View;
use crate::change::{ReplicaIdentity, SchemaColumn, TableKind};
use crate::datum::{Context, Name};
use crate::wal::{Major, Oid};

#[derive(Clone, Debug)]
pub struct Outline {
    pub schema: Name,
    pub name: Name,
    pub kind: TableKind,
    /// Each column with its `attnum`, which a rename leaves alone and by which the keys are given.
    pub columns: Vec<(i16, SchemaColumn)>,
    pub primary_key: Vec<i16>,
    pub replica_identity: ReplicaIdentity,
    pub identity_columns: Vec<i16>,
    /// The partitioned table above it: its OID, schema and name.
    pub parent: Option<(Oid, (Name, Name))>,
}

/// The part of an outline that an edit bears on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Aspect {
    Table,
    Column(i16),
    Key,
    Parent,
    Rewrite,
    /// The subject is a new composite type, or another type whose values print as before.
    Type,
    /// The subject is an enum, of which a label is renamed.
    Label,
    /// The subject is an unlogged table, and is dropped.
    Unlogged,
    /// The expression of a virtual generated column is removed, as it is when it is replaced.
    Expression(i16),
}

/// What an edit may change.
#[derive(Clone, Copy, Debug)]
pub struct Effect {
    pub subject: Subject,
    pub aspect: Aspect,
    /// It gives a table, a column or a label another name, and does nothing else.
    pub renames: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum Subject {
    Table(Oid),
    /// Every table in the schema.
    Schema(Oid),
    Type(Oid),
}

impl<'a> View<'a> {
    /// Returns the OIDs of the subject's tables, or that of the type which it is.
    pub fn objects_of(self, subject: Subject) -> Vec<Oid> {
        match subject {
            Subject::Table(oid) | Subject::Type(oid) => vec![oid],
            Subject::Schema(oid) => {
                let classes = self.all::<PgClass>().filter(|it| it.relnamespace == oid);
                classes.map(|it| it.oid).collect()
            }
        }
    }

    /// Returns `None` for a relation whose changes are not in the logical stream.
    pub fn outline(self, oid: Oid) -> Option<Outline> {
        let class: PgClass = self.get(oid)?;
        let kind = class.table_kind()?;
        let column = |row: PgAttribute| {
            let column = SchemaColumn {
                name: row.attname.into(),
                type_name: self.type_name(row.atttypid)?,
                type_modifier: row.atttypmod,
                not_null: row.attnotnull,
            };
            Some((row.attnum, column))
        };
        let parent = |oid| Some((oid, self.qualified_name(&self.get(oid)?)?));
        let live = self.attributes(oid).filter(|row| !row.attisdropped);
        let (keys, (schema, name)) = (self.key_columns(&class), self.qualified_name(&class)?);
        Some(Outline {
            schema,
            name,
            kind,
            columns: live.filter_map(column).collect(),
            primary_key: keys.primary,
            replica_identity: class.replica_identity(),
            identity_columns: keys.identity,
            parent: self.partitioned_parent(&class).and_then(parent),
        })
    }

    /// Whether it is a partition that is unlogged or foreign, so that its rows are in no WAL.
    pub fn is_unlogged_partition(self, oid: Oid) -> bool {
        self.get(oid).is_some_and(|class: PgClass| {
            let is_unlogged = match class.relkind {
                RELKIND_RELATION | RELKIND_PARTITIONED_TABLE => {
                    class.relpersistence == RELPERSISTENCE_UNLOGGED
                }
                other => other == RELKIND_FOREIGN_TABLE,
            };
            is_unlogged && self.partitioned_parent(&class).is_some()
        })
    }

    pub(super) fn qualified_name(self, class: &PgClass) -> Option<(Name, Name)> {
        Some((
            self.schema_name(class.relnamespace)?.into(),
            class.relname.into(),
        ))
    }

    /// Returns the text of a column's `attmissingval`, if it has one that can be printed.
    pub fn existing_value(self, table: Oid, number: i16) -> Option<Vec<u8>> {
        let row = self.attributes(table).find(|row| row.attnum == number)?;
        let Attribute::Live { ty, missing, .. } = self.attribute(&row)? else {
            return None;
        };
        let context = Context {
            major: self.major(),
            names: &self,
        };
        let mut text = Vec::new();
        ty?.print(&missing?, &context, &mut text).ok()?;
        Some(text)
    }
}

impl CatalogEdit {
    /// Returns what the edit may change of tables' outlines.
    pub fn effect(&self, major: Major) -> Option<Effect> {
        let (subject, aspect, renames) = match self.catalog {
            _ if self.inplace => return None,
            CatalogId::Class => match self.rows::<PgClass>(major) {
                [None, Some(new)]
                    if new.relrewrite != Oid::INVALID
                        && new.relpersistence != RELPERSISTENCE_TEMP =>
                {
                    (Subject::Table(new.relrewrite), Aspect::Rewrite, false)
                }
                [None, Some(new)] if new.relkind == RELKIND_COMPOSITE_TYPE => {
                    (Subject::Table(new.oid), Aspect::Type, false)
                }
                [Some(old), Some(new)] if old.relreplident != new.relreplident => {
                    (Subject::Table(new.oid), Aspect::Key, false)
                }
                [Some(old), Some(new)] => {
                    let renames =
                        (old.relname, old.relnamespace) != (new.relname, new.relnamespace);
                    (
                        Subject::Table(new.oid),
                        Aspect::Table,
                        renames && new.table_kind().is_some(),
                    )
                }
                [Some(old), None] if old.is_unlogged_table() => {
                    (Subject::Table(old.oid), Aspect::Unlogged, false)
                }
                [old, new] => (Subject::Table(old.or(new)?.oid), Aspect::Table, false),
            },
            CatalogId::Attribute => {
                let [old, new] = self.rows::<PgAttribute>(major);
                let both = old.as_ref().zip(new.as_ref());
                let renames =
                    both.is_some_and(|(old, new)| old.attname != new.attname && !new.attisdropped);
                let loses_expression = both.is_some_and(|(old, new)| {
                    old.atthasdef
                        && !new.atthasdef
                        && !new.attisdropped
                        && new.attgenerated == ATTRIBUTE_GENERATED_VIRTUAL
                });
                let aspect = if loses_expression {
                    Aspect::Expression
                } else {
                    Aspect::Column
                };
                let row = old.or(new).filter(|row| row.attnum > 0)?;
                (Subject::Table(row.attrelid), aspect(row.attnum), renames)
            }
            CatalogId::Index => {
                let mut rows = self.rows::<PgIndex>(major).into_iter().flatten();
                let key = rows.find(|it| it.indisprimary || it.indisreplident)?;
                (Subject::Table(key.indrelid), Aspect::Key, false)
            }
            CatalogId::Inherits => {
                let [old, new] = self.rows::<PgInherits>(major);
                (Subject::Table(old.or(new)?.inhrelid), Aspect::Parent, false)
            }
            CatalogId::Enum => match self.rows::<PgEnum>(major) {
                [Some(old), Some(new)] if old.enumlabel != new.enumlabel => {
                    (Subject::Type(new.enumtypid), Aspect::Label, true)
                }
                [None, Some(new)] => (Subject::Type(new.enumtypid), Aspect::Type, false),
                _ => return None,
            },
            CatalogId::Type => match self.rows::<PgType>(major) {
                [Some(old), Some(new)]
                    if matches!(new.typtype, TYPTYPE_ENUM | TYPTYPE_RANGE)
                        && (old.typname, old.typnamespace) != (new.typname, new.typnamespace) =>
                {
                    (Subject::Type(new.oid), Aspect::Type, false)
                }
                _ => return None,
            },
            CatalogId::Namespace => match self.rows::<PgNamespace>(major) {
                [Some(old), Some(new)] if old.nspname != new.nspname => {
                    (Subject::Schema(new.oid), Aspect::Table, true)
                }
                _ => return None,
            },
            _ => return None,
        };
        Some(Effect {
            subject,
            aspect,
            renames,
        })
    }
}
