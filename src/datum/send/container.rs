//! The binary form of any type, and of the containers: `array_send`, `record_send`, `range_send`
//! and `multirange_send`.

use bytes::BufMut;

use super::output::{Output, Result, SendError};
use super::scalar;
use super::text::Text;
use crate::datum::Conversion;
use crate::datum::array::MAXDIM;
use crate::datum::print::{
    MAX_DEPTH, RANGE_EMPTY, RANGE_LB_INC, RANGE_LB_INF, RANGE_UB_INC, RANGE_UB_INF,
};
use crate::datum::residue::ResidueReader;
use crate::wal::Oid;

/// The length that stands for NULL.
const NULL: i32 = -1;

/// How a type is sent. A domain is sent as its base type.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum BinaryForm {
    /// It has the C symbol of the send function.
    Scalar(String),
    Array {
        element_type: Oid,
        delimiter: u8,
        element: Box<BinaryForm>,
    },
    /// It has the type and the form of each attribute that is not dropped.
    Composite(Vec<(Oid, BinaryForm)>),
    Range(Box<BinaryForm>),
    /// It holds the form of the bounds, as `Range` does.
    Multirange(Box<BinaryForm>),
}

/// Writes the binary form of a scalar, which every server reads as it would read the text.
#[derive(Clone, Copy)]
pub struct PortableForm(scalar::SendFunction);

impl PortableForm {
    #[inline]
    pub fn send(self, text: &[u8], conversion: Conversion, buffer: &mut Vec<u8>) -> Result {
        (self.0)(Text(text), None, &mut Output { buffer, conversion })
    }
}

impl BinaryForm {
    /// Returns `None` for a form that holds OIDs, needs a residue, or means another value in another
    /// major, as an infinite `interval` does. It knows only the usual types.
    pub fn portable(&self) -> Option<PortableForm> {
        const PORTABLE: &str = "boolsend int2send int4send int8send float4send float8send numeric_send \
            textsend varcharsend bpcharsend enum_send byteasend uuid_send json_send jsonb_send \
            date_send time_send timetz_send timestamp_send timestamptz_send inet_send";
        match self {
            Self::Scalar(symbol) if PORTABLE.split(' ').any(|it| it == symbol) => {
                scalar::with_send_function(symbol).map(PortableForm)
            }
            _ => None,
        }
    }

    /// Returns the form of a scalar, if waltee knows the send function with this symbol.
    pub fn of_scalar(symbol: &str) -> Option<Self> {
        scalar::with_send_function(symbol).map(|_| Self::Scalar(symbol.into()))
    }

    /// Appends the binary form of the value that has this text and this residue.
    pub fn send(
        &self,
        text: &[u8],
        residue: &[u8],
        conversion: Conversion,
        buffer: &mut Vec<u8>,
    ) -> Result {
        let mut sender = Sender {
            residue: ResidueReader::new(residue),
            depth: 0,
        };
        sender.value(self, Text(text), &mut Output { buffer, conversion })
    }
}

/// Sends the parts of a value, in the order in which they were printed.
struct Sender<'a> {
    residue: ResidueReader<'a>,
    depth: u8,
}

impl Sender<'_> {
    fn value(&mut self, form: &BinaryForm, mut text: Text, out: &mut Output) -> Result {
        let kept = self.residue.next_part();
        match form {
            BinaryForm::Scalar(symbol) => {
                let send = scalar::with_send_function(symbol).ok_or(SendError::Malformed)?;
                send(text, kept, out)
            }
            BinaryForm::Array {
                element_type,
                delimiter,
                element,
            } => self.array((*element_type, element), *delimiter, text, kept, out),
            BinaryForm::Composite(fields) => {
                out.put_u32(fields.len() as u32);
                for (index, (oid, field)) in fields.iter().enumerate() {
                    text.expect(if index == 0 { b"(" } else { b"," })?;
                    out.put_u32(oid.0);
                    self.part(field, text.part(b",)", b"")?.as_deref(), out)?;
                }
                Ok(())
            }
            BinaryForm::Range(bound) => self.range(bound, &mut text, out),
            BinaryForm::Multirange(bound) => {
                let (at, mut count) = (out.reserve_count(), 0);
                while text.0 != b"{}" && !text.skip(b"}") {
                    text.expect(if count == 0 { b"{" } else { b"," })?;
                    out.counted(|out| self.range(bound, &mut text, out))?;
                    count += 1;
                }
                out.set_count(at, count);
                Ok(())
            }
        }
    }

    fn array(
        &mut self,
        (element_type, element): (Oid, &BinaryForm),
        delimiter: u8,
        mut text: Text,
        kept: Option<&[u8]>,
        out: &mut Output,
    ) -> Result {
        // The residue is the dimensions of an empty array, or else stands for a spare bitmap.
        let mut has_bitmap = kept.is_some();
        if let Some(dimensions @ [_, ..]) = kept {
            let ndim = dimensions.len() / size_of::<[u32; 2]>();
            for word in [ndim as u32, 0, element_type.0] {
                out.put_u32(word);
            }
            out.put_slice(dimensions);
            return Ok(());
        }
        let mut lower_bounds = Vec::new();
        while text.skip(b"[") {
            lower_bounds.push(text.integer_before::<i32>(b":")?);
            text.integer_before::<i32>(b"]")?;
        }
        text.skip(b"=");
        let ndim = match text.0 {
            b"{}" => 0,
            braces => Text(braces).take_while(|byte| byte == b'{').len(),
        };
        if ndim > MAXDIM {
            return Err(SendError::Malformed);
        }
        out.put_u32(ndim as u32);
        let flags = out.reserve_count();
        out.put_u32(element_type.0);
        let mut lengths = [0; MAXDIM];
        for (dimension, at) in lengths.iter_mut().enumerate().take(ndim) {
            *at = out.reserve_count();
            out.put_i32(lower_bounds.get(dimension).copied().unwrap_or(1));
        }

        // The number of items so far within the open braces of each dimension.
        let (mut counts, mut open) = ([0; MAXDIM], 0);
        while ndim > 0 && !text.0.is_empty() {
            while open < ndim {
                text.expect(b"{")?;
                (counts[open], open) = (0, open + 1);
            }
            let item = text.part(&[delimiter, b'}'], b"NULL")?;
            has_bitmap |= item.is_none();
            self.part(element, item.as_deref(), out)?;
            counts[open - 1] += 1;
            while open > 0 && text.skip(b"}") {
                open -= 1;
                out.set_count(lengths[open], counts[open]);
                if let Some(outer) = open.checked_sub(1) {
                    counts[outer] += 1;
                }
            }
            if open > 0 {
                text.expect(&[delimiter])?;
            }
        }
        out.set_count(flags, has_bitmap.into());
        Ok(())
    }

    fn range(&mut self, bound: &BinaryForm, text: &mut Text, out: &mut Output) -> Result {
        if text.skip(b"empty") {
            out.push(RANGE_EMPTY);
            return Ok(());
        }
        let includes = |text: &mut Text, square: &[u8], round: &[u8]| match text.skip(square) {
            true => Ok(true),
            false => text.expect(round).map(|()| false),
        };
        let includes_lower = includes(text, b"[", b"(")?;
        let lower = text.part(b",", b"")?;
        text.expect(b",")?;
        let upper = text.part(b"])", b"")?;
        let flags = [
            (includes_lower, RANGE_LB_INC),
            (includes(text, b"]", b")")?, RANGE_UB_INC),
            (lower.is_none(), RANGE_LB_INF),
            (upper.is_none(), RANGE_UB_INF),
        ];
        out.push(flags.iter().filter(|it| it.0).map(|it| it.1).sum());
        ([lower, upper].iter().flatten()).try_for_each(|it| self.part(bound, Some(it), out))
    }

    /// Sends a value inside a container, after its length.
    fn part(&mut self, form: &BinaryForm, text: Option<&[u8]>, out: &mut Output) -> Result {
        let Some(text) = text else {
            out.put_i32(NULL);
            return Ok(());
        };
        if self.depth >= MAX_DEPTH {
            return Err(SendError::Malformed);
        }
        self.depth += 1;
        out.counted(|out| self.value(form, Text(text), out))?;
        self.depth -= 1;
        Ok(())
    }
}
