//! The types that can be printed, and how they nest.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::container::Container;
use super::input::Input;
use super::{Layout, Malformed, Name, Scalar};
use crate::wal::{Major, Oid};

/// A type as the catalog described it at some LSN. A domain is its base type.
#[derive(Debug)]
pub struct Type {
    pub layout: Layout,
    pub shape: Shape,
}

#[derive(Debug)]
pub enum Shape {
    Scalar(Scalar),
    /// The labels, by the OID that a value stores.
    Enum(FxHashMap<Oid, Name>),
    Array {
        element: Arc<Type>,
        delimiter: u8,
    },
    Composite(Vec<Field>),
    Range(Arc<Type>),
    /// Holds the type of the bounds, as `Range` does.
    Multirange(Arc<Type>),
}

/// An attribute of a composite type.
#[derive(Debug)]
pub enum Field {
    /// Older values still hold it, so it must be stepped over.
    Dropped(Layout),
    Live {
        ty: Arc<Type>,
        /// The stored bytes that stand in when a value has too few fields: the fast default of a
        /// column, where the type is a table's row type.
        missing: Option<Vec<u8>>,
    },
}

/// What printing needs to know beyond the type.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub major: Major,

    pub names: &'a dyn ObjectNames,
}

/// The catalog, for values that store an OID and print a name.
pub trait ObjectNames {
    /// The object's name as its `reg*` type prints it, quoted and qualified; but a role's name is
    /// bare. `None` if there is no such object.
    fn name(&self, kind: ObjectKind, oid: Oid) -> Option<Vec<u8>>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ObjectKind {
    Class,
    Collation,
    Config,
    Dictionary,
    Namespace,
    /// `regoper`: without the operand types.
    Oper,
    Operator,
    /// `regproc`: without the argument types.
    Proc,
    Procedure,
    Role,
    Type,
}

impl Type {
    /// Appends the text of `value`, which is unpacked and has no length header.
    #[inline(always)]
    pub fn print(
        &self,
        value: &[u8],
        context: &Context,
        out: &mut Vec<u8>,
    ) -> Result<(), Malformed> {
        match self.shape {
            Shape::Scalar(scalar) => scalar.print(value, context, out),
            _ => self.print_within(0, value, context, out),
        }
    }

    /// Prints a value that lies within `depth` containers.
    pub(super) fn print_within(
        &self,
        depth: u8,
        value: &[u8],
        context: &Context,
        out: &mut Vec<u8>,
    ) -> Result<(), Malformed> {
        let container = Container { context, depth };
        match &self.shape {
            Shape::Scalar(scalar) => scalar.print(value, context, out),
            Shape::Enum(labels) => {
                let label = labels.get(&Oid(Input(value).u32()?));
                out.extend_from_slice(label.ok_or(Malformed("an enum value has no label"))?);
                Ok(())
            }
            Shape::Array { element, delimiter } => container.array(element, *delimiter, value, out),
            Shape::Composite(fields) => container.composite(fields, value, out),
            Shape::Range(bound) => container.range(bound, value, out),
            Shape::Multirange(bound) => container.multirange(bound, value, out),
        }
    }
}
