//! The types that can be printed, and how they nest.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::{Encoding, Layout, Malformed, Name};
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

/// A type without parts, known by its output function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scalar {
    Text,
}

impl Scalar {
    /// The type whose output function has this C symbol (`pg_proc.prosrc`).
    pub fn with_output_function(symbol: &[u8]) -> Option<Self> {
        (symbol == b"textout").then_some(Self::Text)
    }
}

/// What printing needs to know beyond the type.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub major: Major,
    pub encoding: Encoding,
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
    pub fn print(&self, value: &[u8], _: &Context, out: &mut Vec<u8>) -> Result<(), Malformed> {
        out.extend_from_slice(value);
        Ok(())
    }
}
