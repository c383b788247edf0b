//! Arrays, composites, ranges and multiranges: values that print other values inside them.

use super::array::{Array, MAX_DIMENSIONS};
use super::input::Input;
use super::quote::Quoting;
use super::{Context, Field, HeapTuple, Layout, Malformed, Scalar, Type, write};

/// Each level at least doubles the quotes of the one around it, so PostgreSQL runs out of memory
/// long before it prints a value this deep.
const MAX_DEPTH: u8 = 100;

const EMPTY: u8 = 0x01;
const LOWER_INCLUSIVE: u8 = 0x02;
const UPPER_INCLUSIVE: u8 = 0x04;
const LOWER_INFINITE: u8 = 0x08;
const UPPER_INFINITE: u8 = 0x10;

/// Prints a container that lies within `depth` others.
#[derive(Clone, Copy)]
pub struct Container<'a> {
    pub context: &'a Context<'a>,
    pub depth: u8,
}

impl Container<'_> {
    pub fn array(
        self,
        element: &Type,
        delimiter: u8,
        value: &[u8],
        out: &mut Vec<u8>,
    ) -> Result<(), Malformed> {
        let start = out.len();
        let array = Array::read(value, element.layout)?;
        if array.elements.is_empty() {
            out.extend_from_slice(b"{}");
            return Ok(());
        }
        let dimensions = array.dimensions();
        if dimensions.clone().any(|(lower, _)| lower != 1) {
            for (lower, length) in dimensions.clone() {
                out.push(b'[');
                write::integer(lower, out);
                out.push(b':');
                write::integer(i64::from(lower) + i64::from(length) - 1, out);
                out.push(b']');
            }
            out.push(b'=');
        }

        // An odometer of subscripts. The dimensions that roll over close, and open again.
        let mut wheels = [(0, 0); MAX_DIMENSIONS];
        let wheels = &mut wheels[..dimensions.clone().count()];
        for (wheel, (_, length)) in wheels.iter_mut().zip(dimensions) {
            *wheel = (0, length);
        }
        let mut closed = wheels.len();
        for item in array.elements {
            out.extend(std::iter::repeat_n(b'{', closed));
            match item? {
                Some(item) => self.part(element, item, Quoting::Element { delimiter }, out)?,
                None => out.extend_from_slice(b"NULL"),
            }
            write::check_length(out.len() - start)?;
            closed = 0;
            for (position, length) in wheels.iter_mut().rev() {
                *position += 1;
                if position < length {
                    out.push(delimiter);
                    break;
                }
                *position = 0;
                closed += 1;
                out.push(b'}');
            }
        }
        Ok(())
    }

    pub fn composite(
        self,
        fields: &[Field],
        value: &[u8],
        out: &mut Vec<u8>,
    ) -> Result<(), Malformed> {
        // A composite is a tuple, whose first four bytes were the length header.
        const INFOMASK: usize = 14;
        let mut stored = HeapTuple::from_infomask(Input::at(value, INFOMASK)?.0)?.fields();
        out.push(b'(');
        let start = out.len();
        let mut first = true;
        for field in fields {
            let (ty, missing) = match field {
                Field::Live { ty, missing } => (ty, missing),
                Field::Dropped(layout) => {
                    stored.read(*layout)?;
                    continue;
                }
            };
            if !std::mem::take(&mut first) {
                out.push(b',');
            }
            if let Some(missing) = missing.as_ref().filter(|_| stored.exhausted()) {
                self.part(ty, missing, Quoting::Field, out)?;
            } else if let Some(item) = stored.read(ty.layout)? {
                self.part(ty, &item.unpack()?, Quoting::Field, out)?;
            }
            write::check_length(out.len() - start)?;
        }
        out.push(b')');
        Ok(())
    }

    /// A range is its type's OID, the bounds that it has, and a byte of flags.
    pub fn range(self, bound: &Type, value: &[u8], out: &mut Vec<u8>) -> Result<(), Malformed> {
        let mut input = Input::at(value, 4)?;
        let bounds = input.take(input.0.len().saturating_sub(1))?;
        self.bounds(bound, input.u8()?, bounds, &mut 0, out)
    }

    /// A multirange is its type's OID, a count, the offsets of all ranges but the first, their
    /// flags, and their bounds. Each range is aligned, which makes the offsets needless here.
    pub fn multirange(
        self,
        bound: &Type,
        value: &[u8],
        out: &mut Vec<u8>,
    ) -> Result<(), Malformed> {
        const LENGTH_HEADER: usize = 4;
        let mut input = Input::at(value, 4)?;
        let count = input.count()?;
        input.items::<4>(count.saturating_sub(1))?;
        let flags = input.take(count)?;
        let header = LENGTH_HEADER + value.len() - input.0.len();
        let bounds = input
            .0
            .get(bound.layout.align(header) - header..)
            .unwrap_or_default();
        let mut offset = 0;
        out.push(b'{');
        write::list(flags, b",", out, |&flags, out| {
            offset = bound.layout.align(offset);
            self.bounds(bound, flags, bounds, &mut offset, out)
        })?;
        out.push(b'}');
        Ok(())
    }

    fn bounds(
        self,
        ty: &Type,
        flags: u8,
        data: &[u8],
        offset: &mut usize,
        out: &mut Vec<u8>,
    ) -> Result<(), Malformed> {
        if flags & EMPTY != 0 {
            out.extend_from_slice(b"empty");
            return Ok(());
        }
        let mut bound = |infinite: u8, out: &mut Vec<u8>| match flags & infinite {
            0 => self.part(
                ty,
                &ty.layout.read(data, offset)?.unpack()?,
                Quoting::Bound,
                out,
            ),
            _ => Ok(()),
        };
        out.push(if flags & LOWER_INCLUSIVE == 0 {
            b'('
        } else {
            b'['
        });
        bound(LOWER_INFINITE, out)?;
        out.push(b',');
        bound(UPPER_INFINITE, out)?;
        out.push(if flags & UPPER_INCLUSIVE == 0 {
            b')'
        } else {
            b']'
        });
        Ok(())
    }

    #[inline]
    fn part(
        self,
        ty: &Type,
        value: &[u8],
        quoting: Quoting,
        out: &mut Vec<u8>,
    ) -> Result<(), Malformed> {
        if self.depth >= MAX_DEPTH {
            return Err(Malformed("a value is nested too deeply"));
        }
        let start = out.len();
        ty.print_within(self.depth + 1, value, self.context, out)?;
        quoting.apply(start, out)
    }
}

/// `int2vector` and `oidvector`: arrays without NULLs, printed with spaces between.
pub fn vector(
    element: Scalar,
    layout: Layout,
    value: &[u8],
    context: &Context,
    out: &mut Vec<u8>,
) -> Result<(), Malformed> {
    write::list(
        Array::read(value, layout)?.elements,
        b" ",
        out,
        |item, out| {
            element.print(
                item?.ok_or(Malformed("a vector holds a NULL"))?,
                context,
                out,
            )
        },
    )
}
