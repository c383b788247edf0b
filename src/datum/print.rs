//! Printing a value of any type. Arrays, composites, ranges and multiranges are containers, which
//! print other values inside them.

use super::array::{ArrayType, MAXDIM};
use super::input::VARHDRSZ;
use super::quote::Quoting;
use super::{Context, Field, HeapTuple, Input, Malformed, Residue, Result, Shape, Type, write};
use crate::wal::Oid;

/// Each level at least doubles the quotes of the one around it, so PostgreSQL runs out of memory
/// long before it prints a value this deep.
pub(super) const MAX_DEPTH: u8 = 100;

// `utils/rangetypes.h`
pub(super) const RANGE_EMPTY: u8 = 0x01;
pub(super) const RANGE_LB_INC: u8 = 0x02;
pub(super) const RANGE_UB_INC: u8 = 0x04;
pub(super) const RANGE_LB_INF: u8 = 0x08;
pub(super) const RANGE_UB_INF: u8 = 0x10;

impl Type {
    /// Appends the text of `value`, which is unpacked and has no length header.
    #[inline(always)]
    pub fn print(&self, value: &[u8], context: &Context, out: &mut Vec<u8>) -> Result {
        self.print_with_residue(value, context, out, &mut Residue::default())
    }

    /// As [`Self::print`], and adds to `residue` what the text leaves out.
    #[inline(always)]
    pub fn print_with_residue(
        &self,
        value: &[u8],
        context: &Context,
        out: &mut Vec<u8>,
        residue: &mut Residue,
    ) -> Result {
        let mut printer = Printer {
            context,
            residue,
            depth: 0,
        };
        printer.value(self, value, out)
    }
}

/// Prints values that lie within `depth` containers.
struct Printer<'a> {
    context: &'a Context<'a>,
    residue: &'a mut Residue,
    depth: u8,
}

impl Printer<'_> {
    #[inline(always)]
    fn value(&mut self, ty: &Type, value: &[u8], out: &mut Vec<u8>) -> Result {
        self.residue.next_part();
        match &ty.shape {
            Shape::Scalar(scalar) => {
                if let Some(omitted) = scalar.omitted(value) {
                    self.residue.keep(omitted);
                }
                scalar.print(value, self.context, out)
            }
            Shape::Enum(labels) => {
                let label = labels.get(&Oid(Input(value).u32()?));
                out.extend_from_slice(label.ok_or(Malformed("an enum value has no label"))?);
                Ok(())
            }
            Shape::Array { element, delimiter } => self.array(element, *delimiter, value, out),
            Shape::Composite(fields) => self.composite(fields, Input(value), out),
            Shape::Range(bound) => self.range(bound, Input(value), out),
            Shape::Multirange(bound) => self.multirange(bound, value, out),
        }
    }

    fn array(&mut self, element: &Type, delimiter: u8, value: &[u8], out: &mut Vec<u8>) -> Result {
        let start = out.len();
        let array = ArrayType::read(value, element.layout)?;
        if array.unread.is_empty() {
            // A cast from an empty `oidvector` leaves a dimension of length zero.
            if array.dimensions().next().is_some() {
                let sent =
                    |(lower, length): (i32, u32)| [length.to_be_bytes(), lower.to_be_bytes()];
                (self.residue).keep(&Vec::from_iter(array.dimensions().flat_map(sent).flatten()));
            }
            out.extend_from_slice(b"{}");
            return Ok(());
        }
        if array.has_spare_bitmap() {
            self.residue.keep(&[]);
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

        // Each subscript, with its dimension's length. One that wraps closes and opens its braces.
        let mut subscripts = [(0, 0); MAXDIM];
        let subscripts = &mut subscripts[..dimensions.clone().count()];
        for (subscript, (_, length)) in subscripts.iter_mut().zip(dimensions) {
            *subscript = (0, length);
        }
        let mut closed = subscripts.len();
        for item in array {
            out.extend(std::iter::repeat_n(b'{', closed));
            match item? {
                Some(item) => self.part(element, item, Quoting::Element { delimiter }, out)?,
                None => out.extend_from_slice(b"NULL"),
            }
            write::check_length(out.len() - start)?;
            closed = 0;
            for (position, length) in subscripts.iter_mut().rev() {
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

    /// Prints a `HeapTupleHeaderData` with `DatumTupleFields` (`access/htup_details.h`).
    fn composite(&mut self, fields: &[Field], mut input: Input, out: &mut Vec<u8>) -> Result {
        let (_datum_typmod, _datum_typeid) = (input.i32()?, input.u32()?);
        let (_t_ctid_blkid, _t_ctid_posid) = (input.u32()?, input.u16()?);
        let mut stored = HeapTuple::from_infomask(input.0)?.fields();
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

    /// Prints a `RangeType`: `rangetypid`, the bounds that the range has, and a byte of flags.
    fn range(&mut self, bound: &Type, mut input: Input, out: &mut Vec<u8>) -> Result {
        let _rangetypid = input.u32()?;
        let bounds = input.take(input.0.len().saturating_sub(1))?;
        self.bounds(bound, input.u8()?, bounds, &mut 0, out)
    }

    /// Prints a `MultirangeType` (`utils/multirangetypes.h`). Its items locate all ranges but the
    /// first, and are not needed here, since each range is aligned and follows the one before.
    fn multirange(&mut self, bound: &Type, value: &[u8], out: &mut Vec<u8>) -> Result {
        let mut input = Input(value);
        let (_multirangetypid, range_count) = (input.u32()?, input.count()?);
        let _items = input.items::<{ size_of::<u32>() }>(range_count.saturating_sub(1))?;
        let flags = input.take(range_count)?;
        let start = bound.layout.align(VARHDRSZ + value.len() - input.0.len());
        let bounds = value.get(start - VARHDRSZ..).unwrap_or_default();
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
        &mut self,
        ty: &Type,
        flags: u8,
        data: &[u8],
        offset: &mut usize,
        out: &mut Vec<u8>,
    ) -> Result {
        if flags & RANGE_EMPTY != 0 {
            out.extend_from_slice(b"empty");
            return Ok(());
        }
        let mut bound = |infinite: u8, out: &mut Vec<u8>| match flags & infinite {
            0 => {
                let value = ty.layout.read(data, offset)?.unpack()?;
                self.part(ty, &value, Quoting::Bound, out)
            }
            _ => Ok(()),
        };
        let has = |flag: u8| flags & flag != 0;
        out.push(if has(RANGE_LB_INC) { b'[' } else { b'(' });
        bound(RANGE_LB_INF, out)?;
        out.push(b',');
        bound(RANGE_UB_INF, out)?;
        out.push(if has(RANGE_UB_INC) { b']' } else { b')' });
        Ok(())
    }

    /// Prints a value inside the container, in quotes if it needs them.
    #[inline]
    fn part(&mut self, ty: &Type, value: &[u8], quoting: Quoting, out: &mut Vec<u8>) -> Result {
        if self.depth >= MAX_DEPTH {
            return Err(Malformed("a value is nested too deeply"));
        }
        let start = out.len();
        self.depth += 1;
        self.value(ty, value, out)?;
        self.depth -= 1;
        quoting.apply(start, out)
    }
}
