//! The types that can be printed, and how they nest.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::{Name, Scalar, TypeLayout};
use crate::wal::Oid;

/// A type as the catalog described it at some LSN. A domain is its base type.
#[derive(Debug)]
pub struct Type {
    pub layout: TypeLayout,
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
    /// A dropped attribute, which older values still hold.
    Dropped(TypeLayout),
    Live {
        ty: Arc<Type>,
        /// The stored bytes that stand in when a value has too few fields: the fast default of a
        /// column, where the type is a table's row type.
        missing: Option<Vec<u8>>,
    },
}
