//! Types, described for printing their values and their names.

use std::sync::Arc;

use super::keys::Order;
use super::kind::Kind;
use super::{View, rows};
use crate::change::BaseType;
use crate::datum::{Field, Layout, Scalar, Shape, Type, TypeName, array_elements};
use crate::wal::Oid;

/// Types nest no deeper than this in any real schema, and printing recurses as deep.
const MAX_DEPTH: usize = 64;

/// How to read one of a table's columns.
#[derive(Debug)]
pub enum Attribute {
    /// Older tuples still hold it, so it must be stepped over.
    Dropped(Layout),
    Live {
        layout: Layout,
        /// `None` if waltee cannot print the type, or one inside it.
        ty: Option<Type>,
        /// The stored bytes that a tuple from before the column reads as: its fast default.
        missing: Option<Vec<u8>>,
    },
}

impl<'a> View<'a> {
    pub(super) fn attribute(self, row: &rows::Attribute<'a>) -> Option<Attribute> {
        Some(match row.dropped {
            true => Attribute::Dropped(row.layout),
            false => Attribute::Live {
                layout: row.layout,
                ty: self.printable(row.type_oid, 0),
                missing: self.missing_value(row)?,
            },
        })
    }

    pub(super) fn type_name(self, oid: Oid) -> Option<TypeName> {
        let own: rows::Type = self.get(Kind::Type, oid)?;
        let array = own.is_array;
        let named = if array {
            self.get(Kind::Type, own.element)?
        } else {
            own
        };
        Some(TypeName {
            oid: named.id.oid,
            schema: self.schema_name(named.id.schema)?.into(),
            name: named.id.name.into(),
            array,
            modifier_output: self.symbol(named.modifier_output).map(Into::into),
        })
    }

    pub(super) fn base_type(self, oid: Oid) -> Option<BaseType> {
        let row = self.under_domains(oid)?;
        Some(BaseType {
            oid: row.id.oid,
            schema: self.schema_name(row.id.schema)?.into(),
            name: row.id.name.into(),
        })
    }

    /// A type is known by its output function, as it is to PostgreSQL. That holds for an
    /// extension's types whatever their OIDs, and wherever they were installed or renamed to.
    fn printable(self, oid: Oid, depth: usize) -> Option<Type> {
        let row = self.under_domains(oid).filter(|_| depth < MAX_DEPTH)?;
        let inner = |oid| self.printable(oid, depth + 1).map(Arc::new);
        let bounds = |range| inner(self.get::<rows::Range>(Kind::Range, range)?.subtype);
        let shape = match self.symbol(row.output)? {
            b"array_out" => Shape::Array {
                element: inner(row.element)?,
                delimiter: self.get::<rows::Type>(Kind::Type, row.element)?.delimiter,
            },
            b"enum_out" => {
                let labels = self.under(Kind::Enum, row.id.oid);
                Shape::Enum(
                    labels
                        .map(|it: rows::EnumLabel| (it.oid, it.label.into()))
                        .collect(),
                )
            }
            b"record_out" => {
                let field = |it: rows::Attribute<'a>| match it.dropped {
                    true => Some(Field::Dropped(it.layout)),
                    false => Some(Field::Live {
                        ty: inner(it.type_oid)?,
                        missing: self.missing_value(&it)?,
                    }),
                };
                Shape::Composite(
                    self.attributes(row.class.valid()?)
                        .map(field)
                        .collect::<Option<_>>()?,
                )
            }
            b"range_out" => Shape::Range(bounds(row.id.oid)?),
            b"multirange_out" => Shape::Multirange(bounds(
                self.find(Order::RangeByMultirange, row.id.oid.0).next()?,
            )?),
            symbol => Shape::Scalar(Scalar::with_output_function(symbol)?),
        };
        let layout = row.layout;
        Some(Type { layout, shape })
    }

    fn under_domains(self, oid: Oid) -> Option<rows::Type<'a>> {
        let over = |row: &rows::Type| self.get(Kind::Type, row.domain_over?.0);
        let chain = std::iter::successors(self.get(Kind::Type, oid), over);
        chain.take(MAX_DEPTH).find(|row| row.domain_over.is_none())
    }

    fn symbol(self, function: Oid) -> Option<&'a [u8]> {
        self.get::<rows::Proc>(Kind::Proc, function)?.symbol
    }

    /// The outer `None` is for a fast default that is malformed.
    fn missing_value(self, row: &rows::Attribute<'a>) -> Option<Option<Vec<u8>>> {
        let Some(stored) = row.missing else {
            return Some(None);
        };
        let array = self.unpack(stored)?;
        Some(
            array_elements(&array, row.layout)
                .ok()?
                .first()?
                .map(<[u8]>::to_vec),
        )
    }
}
