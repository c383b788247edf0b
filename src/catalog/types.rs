//! Types, described for printing their values and their names.

use std::sync::Arc;

use super::keys::IndexId;
use super::rows::{PgAttribute, PgEnum, PgProc, PgRange, PgType};
use super::view::View;
use crate::change::{BaseType, DataType};
use crate::datum::{
    ArrayElement, BinaryForm, Field, OutputFunction, Scalar, Shape, Type, TypeLayout, TypeName,
    array_elements,
};
use crate::wal::Oid;

/// How to read one of a table's columns.
#[derive(Debug)]
pub enum Attribute {
    /// Older tuples still hold it, so it must be stepped over.
    Dropped(TypeLayout),
    Live {
        layout: TypeLayout,
        /// This is `None` if waltee cannot print the type, or one inside it.
        ty: Option<Type>,
        /// The stored bytes that a tuple from before the column reads as: its `attmissingval`.
        missing: Option<Vec<u8>>,
    },
}

impl<'a> View<'a> {
    pub(super) fn attribute(self, row: &PgAttribute<'a>) -> Option<Attribute> {
        Some(match row.attisdropped {
            true => Attribute::Dropped(row.layout()),
            false => Attribute::Live {
                layout: row.layout(),
                ty: self.printable(row.atttypid, 0),
                missing: self.missing_value(row)?,
            },
        })
    }

    pub(super) fn type_name(self, oid: Oid) -> Option<TypeName> {
        let own: PgType = self.get(oid)?;
        let array = own.is_array();
        let named = if array { self.get(own.typelem)? } else { own };
        Some(TypeName {
            oid: named.oid,
            schema: self.schema_name(named.typnamespace)?.into(),
            name: named.typname.into(),
            array,
            modifier_output: self.symbol(named.typmodout).map(Into::into),
        })
    }

    pub(super) fn base_type(self, oid: Oid) -> Option<BaseType> {
        let row = self.under_domains(oid)?;
        Some(BaseType {
            oid: row.oid,
            schema: self.schema_name(row.typnamespace)?.into(),
            name: row.typname.into(),
        })
    }

    /// A type is known by its output function, as it is to PostgreSQL. That holds for an
    /// extension's types whatever their OIDs, and wherever they were installed or renamed to.
    fn printable(self, oid: Oid, depth: usize) -> Option<Type> {
        let row = self
            .under_domains(oid)
            .filter(|_| depth < DataType::MAX_DEPTH)?;
        let inner = |oid| self.printable(oid, depth + 1).map(Arc::new);
        let bounds = |range| inner(self.get::<PgRange>(range)?.rngsubtype);
        let shape = match self.symbol(row.typoutput)? {
            b"array_out" => Shape::Array {
                element: inner(row.typelem)?,
                delimiter: self.get::<PgType>(row.typelem)?.typdelim,
            },
            b"enum_out" => {
                let labels = self.under(row.oid);
                Shape::Enum(
                    labels
                        .map(|it: PgEnum| (it.oid, it.enumlabel.into()))
                        .collect(),
                )
            }
            b"record_out" => {
                let field = |it: PgAttribute<'a>| match it.attisdropped {
                    true => Some(Field::Dropped(it.layout())),
                    false => Some(Field::Live {
                        ty: inner(it.atttypid)?,
                        missing: self.missing_value(&it)?,
                    }),
                };
                Shape::Composite(
                    self.attributes(row.typrelid.valid()?)
                        .map(field)
                        .collect::<Option<_>>()?,
                )
            }
            b"range_out" => Shape::Range(bounds(row.oid)?),
            b"multirange_out" => Shape::Multirange(bounds(
                self.find(IndexId::RangeByMultirange, row.oid.0).next()?,
            )?),
            symbol => Shape::Scalar(Scalar::with_output_function(symbol)?),
        };
        let layout = TypeLayout::new(row.typlen, row.typalign);
        Some(Type { layout, shape })
    }

    /// Returns how a reader with no catalog can print the type, if it can.
    pub fn output_function(self, oid: Oid) -> Option<OutputFunction> {
        let view = self.of_storage();
        let row = view.under_domains(oid)?;
        let symbol = view.symbol(row.typoutput)?;
        if symbol != b"array_out" {
            return OutputFunction::new(symbol, None);
        }
        let base = view.under_domains(row.typelem)?;
        let element = ArrayElement {
            typlen: base.typlen,
            typalign: base.typalign,
            typdelim: view.get::<PgType>(row.typelem)?.typdelim,
        };
        OutputFunction::new(view.symbol(base.typoutput)?, Some(element))
    }

    /// Returns `None` if the type is sent as text: because it, or one inside it, has no send
    /// function, or one that waltee does not know to go with its output function.
    pub(super) fn binary_form(self, oid: Oid, depth: usize) -> Option<BinaryForm> {
        let row = self
            .under_domains(oid)
            .filter(|_| depth < DataType::MAX_DEPTH)?;
        let (output, send) = (self.symbol(row.typoutput)?, self.symbol(row.typsend)?);
        if output.strip_suffix(b"out")? != send.strip_suffix(b"send")? {
            return None;
        }
        let inner = |oid| self.binary_form(oid, depth + 1);
        let bounds = |range| inner(self.get::<PgRange>(range)?.rngsubtype).map(Box::new);
        Some(match send {
            b"array_send" => BinaryForm::Array {
                element_type: row.typelem,
                delimiter: self.get::<PgType>(row.typelem)?.typdelim,
                element: inner(row.typelem)?.into(),
            },
            b"record_send" => {
                let live = self
                    .attributes(row.typrelid.valid()?)
                    .filter(|it| !it.attisdropped);
                let field = |it: PgAttribute| Some((it.atttypid, inner(it.atttypid)?));
                BinaryForm::Composite(live.map(field).collect::<Option<_>>()?)
            }
            b"range_send" => BinaryForm::Range(bounds(row.oid)?),
            b"multirange_send" => {
                let range = self.find(IndexId::RangeByMultirange, row.oid.0).next()?;
                BinaryForm::Multirange(bounds(range)?)
            }
            symbol => BinaryForm::of_scalar(str::from_utf8(symbol).ok()?)?,
        })
    }

    fn under_domains(self, oid: Oid) -> Option<PgType<'a>> {
        let over = |row: &PgType| self.get(row.typbasetype.valid()?);
        let chain = std::iter::successors(self.get(oid), over);
        chain
            .take(DataType::MAX_DEPTH)
            .find(|row| row.typbasetype == Oid::INVALID)
    }

    fn symbol(self, function: Oid) -> Option<&'a [u8]> {
        self.get::<PgProc>(function.valid()?)?.symbol()
    }

    /// Returns `None` if `attmissingval` is malformed, and `Some(None)` if there is none.
    fn missing_value(self, row: &PgAttribute<'a>) -> Option<Option<Vec<u8>>> {
        let Some(stored) = row.attmissingval.filter(|_| row.atthasmissing) else {
            return Some(None);
        };
        let array = self.detoast(stored)?;
        Some(
            array_elements(&array, row.layout())
                .ok()?
                .first()?
                .map(<[u8]>::to_vec),
        )
    }
}
