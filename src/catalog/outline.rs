//! A table's outline, which is what schema events compare, and the edits that can change it.

use serde::{Deserialize, Serialize};

use super::columns::CatalogRow;
use super::kind::Kind;
use super::relation::{replica_identity, table_kind};
use super::{Attribute, Edit, View, rows};
use crate::change::{ReplicaIdentity, SchemaColumn, TableKind};
use crate::datum::{Context, Name};
use crate::wal::Oid;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Outline {
    pub schema: Name,
    pub name: Name,
    pub kind: TableKind,
    /// With their numbers, which a rename leaves alone. Keys are given by these.
    pub columns: Vec<(i16, SchemaColumn)>,
    pub primary_key: Vec<i16>,
    pub replica_identity: ReplicaIdentity,
    pub identity_columns: Vec<i16>,
    /// The partitioned table above it: its OID, schema and name.
    pub parent: Option<(Oid, Name, Name)>,
}

/// The part of an outline that an edit bears on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Aspect {
    Table,
    Column(i16),
    Key,
    Parent,
    Rewrite,
}

/// What an edit may change.
#[derive(Debug)]
pub struct Touch {
    pub tables: Vec<Oid>,
    pub aspect: Aspect,
    /// It gives a table or a column another name, and does nothing else.
    pub renames: bool,
}

impl<'a> View<'a> {
    /// `None` for a relation whose changes are not in the logical stream.
    pub fn outline(self, oid: Oid) -> Option<Outline> {
        self.locking(oid).outline_of_locked(oid)
    }

    fn outline_of_locked(self, oid: Oid) -> Option<Outline> {
        let class: rows::Class = self.get(Kind::Class, oid)?;
        let kind = table_kind(&class)?;
        let column = |row: rows::Attribute| {
            let column = SchemaColumn {
                name: row.name.into(),
                type_name: self.type_name(row.type_oid)?,
                type_modifier: row.modifier,
                not_null: row.not_null,
            };
            Some((row.number, column))
        };
        let parent = self.partitioned_parent(&class).and_then(|parent| {
            let parent = self.get::<rows::Class>(Kind::Class, parent)?.id;
            Some((
                parent.oid,
                self.schema_name(parent.schema)?.into(),
                parent.name.into(),
            ))
        });
        let keys = self.key_columns(&class);
        Some(Outline {
            schema: self.schema_name(class.id.schema)?.into(),
            name: class.id.name.into(),
            kind,
            columns: self
                .attributes(oid)
                .filter(|row| !row.dropped)
                .filter_map(column)
                .collect(),
            primary_key: keys.primary,
            replica_identity: replica_identity(&class),
            identity_columns: keys.identity,
            parent,
        })
    }

    /// The text of a column's fast default, if it has one that can be printed.
    pub fn existing_value(self, table: Oid, number: i16) -> Option<Vec<u8>> {
        let row = self
            .locking(table)
            .attributes(table)
            .find(|row| row.number == number)?;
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

    /// What `edit`, which has not been made yet, may change.
    pub fn touch(self, edit: &Edit) -> Option<Touch> {
        fn both<'t, R: CatalogRow<'t>>(view: View, edit: &'t Edit) -> [Option<R>; 2] {
            [&edit.old, &edit.new].map(|tuple| R::parse(tuple.as_ref()?, view.major()))
        }
        let one = |table, aspect, renames| {
            Some(Touch {
                tables: vec![table],
                aspect,
                renames,
            })
        };
        match edit.kind {
            _ if edit.in_place => None,
            Kind::Class => match both::<rows::Class>(self, edit) {
                [
                    None,
                    Some(rows::Class {
                        rewrites: Some(table),
                        persistence: b'p' | b'u',
                        ..
                    }),
                ] => one(table, Aspect::Rewrite, false),
                [Some(old), Some(new)] if old.replica_identity != new.replica_identity => {
                    one(new.id.oid, Aspect::Key, false)
                }
                [Some(old), Some(new)] => {
                    let renames = (old.id.name, old.id.schema) != (new.id.name, new.id.schema);
                    one(
                        new.id.oid,
                        Aspect::Table,
                        renames && table_kind(&new).is_some(),
                    )
                }
                [old, new] => one(old.or(new)?.id.oid, Aspect::Table, false),
            },
            Kind::Attribute => {
                let [old, new] = both::<rows::Attribute>(self, edit);
                let renames = matches!((&old, &new), (Some(old), Some(new)) if old.name != new.name && !new.dropped);
                let row = old.or(new).filter(|row| row.number > 0)?;
                one(row.table, Aspect::Column(row.number), renames)
            }
            Kind::Index => {
                let mut rows = both::<rows::Index>(self, edit).into_iter().flatten();
                one(
                    rows.find(|it| it.primary || it.replica_identity)?.table,
                    Aspect::Key,
                    false,
                )
            }
            Kind::Inherits => {
                let [old, new] = both::<rows::Inherits>(self, edit);
                one(old.or(new)?.child, Aspect::Parent, false)
            }
            Kind::Namespace => match both::<rows::Namespace>(self, edit) {
                [Some(old), Some(new)] if old.name != new.name => {
                    let classes = self.all::<rows::Class>(Kind::Class);
                    let tables = classes
                        .filter(|it| it.id.schema == new.oid)
                        .map(|it| it.id.oid);
                    Some(Touch {
                        tables: tables.collect(),
                        aspect: Aspect::Table,
                        renames: true,
                    })
                }
                _ => None,
            },
            _ => None,
        }
    }
}
