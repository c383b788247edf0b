//! What printing needs to know beyond a value and its type.

use crate::wal::{Major, Oid};

#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub major: Major,
    pub names: &'a dyn ObjectNames,
}

/// The catalog, for values that store an OID and print a name.
pub trait ObjectNames {
    /// Returns the object's name as its `reg*` type prints it, quoted and qualified; but a role's
    /// name is bare. Returns `None` if there is no such object.
    fn name(&self, kind: ObjectKind, oid: Oid) -> Option<Vec<u8>>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ObjectKind {
    Class,
    Collation,
    Config,
    Database,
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
