//! Types that can be printed with no catalog, so that a reader of the change log can print them.

use super::{
    Context, Malformed, Name, ObjectKind, ObjectNames, Residue, Result, Scalar, Shape, Type,
    TypeLayout,
};
use crate::wal::{Major, Oid};

/// A scalar type whose text depends on the value alone, or an array of one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OutputFunction {
    /// The C symbol of the scalar's output function.
    pub symbol: Name,
    pub element: Option<ArrayElement>,
}

/// What `array_out` takes from the `pg_type` row of an array's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ArrayElement {
    pub typlen: i16,
    pub typalign: u8,
    pub typdelim: u8,
}

impl OutputFunction {
    /// Returns `None` if the function is not known, or needs the major or the catalog.
    pub fn new(symbol: &[u8], element: Option<ArrayElement>) -> Option<Self> {
        let symbol = scalar(symbol).map(|_| symbol.into())?;
        Some(Self { symbol, element })
    }

    /// Appends the text of `value`, which is unpacked and has no length header.
    pub fn print(&self, value: &[u8], out: &mut Vec<u8>, residue: &mut Residue) -> Result {
        let scalar = scalar(&self.symbol).ok_or(Malformed("its type is not known"))?;
        let context = Context {
            major: Major::NEWEST,
            names: &NoNames,
        };
        let shape = Shape::Scalar(scalar);
        let Some(element) = self.element else {
            let layout = TypeLayout::BYTEA;
            return Type { layout, shape }.print_with_residue(value, &context, out, residue);
        };
        let (layout, delimiter) = (
            TypeLayout::new(element.typlen, element.typalign),
            element.typdelim,
        );
        let element = Type { layout, shape }.into();
        let shape = Shape::Array { element, delimiter };
        Type { layout, shape }.print_with_residue(value, &context, out, residue)
    }
}

fn scalar(symbol: &[u8]) -> Option<Scalar> {
    Scalar::with_output_function(symbol).filter(|it| !matches!(it, Scalar::InContext(..)))
}

struct NoNames;

impl ObjectNames for NoNames {
    fn name(&self, _: ObjectKind, _: Oid) -> Option<Vec<u8>> {
        None
    }
}
