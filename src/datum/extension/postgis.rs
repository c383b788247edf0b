//! PostGIS's `geometry` and `geography`, which print as little-endian extended WKB in hex.
//!
//! Both the stored form and WKB put a collection's members straight after its count, so one pass
//! converts any depth of nesting.

use crate::datum::input::Input;
use crate::datum::{Malformed, write};

const HAS_Z: u8 = 0x01;
const HAS_M: u8 = 0x02;
const HAS_BOX: u8 = 0x04;
const GEODETIC: u8 = 0x08;
/// Only in the second version, that of PostGIS 3. In the first this bit means "read only".
const MORE_FLAGS: u8 = 0x10;
const SECOND_VERSION: u8 = 0x40;

const POINT: u32 = 1;
const LINE: u32 = 2;
const POLYGON: u32 = 3;
const CIRCULAR_STRING: u32 = 8;
const POLYHEDRAL_SURFACE: u32 = 13;
const TRIANGLE: u32 = 14;
const TIN: u32 = 15;

/// Each coordinate of an empty point: a quiet NaN.
const NO_COORDINATE: u64 = 0x7FF8 << 48;

pub fn geometry(mut input: Input, out: &mut Vec<u8>) -> Result<(), Malformed> {
    let [high, middle, low, flags] = input.array()?;
    let has = |flag: u8| flags & flag != 0;
    let dimensions = 2 + usize::from(has(HAS_Z)) + usize::from(has(HAS_M));
    if has(SECOND_VERSION) && has(MORE_FLAGS) {
        input.u64()?;
    }
    if has(HAS_BOX) {
        input.items::<8>(if has(GEODETIC) { 3 } else { dimensions })?;
    }

    // The SRID is a signed number of 21 bits, and only the outermost geometry tells it.
    let srid = i32::from_be_bytes([0, high, middle, low]) << 11 >> 11;
    let mut srid = (srid > 0).then_some(srid as u32);
    let mut wkb = Wkb {
        input,
        dimensions,
        out,
    };
    let mut pending = 1u64;
    while pending > 0 {
        let (kind, count) = (wkb.input.u32()?, wkb.input.u32()?);
        let number = match kind {
            POINT..POLYHEDRAL_SURFACE => kind,
            POLYHEDRAL_SURFACE => 15,
            TIN => 16,
            TRIANGLE => 17,
            _ => return Err(Malformed("a geometry is of an unknown kind")),
        };
        let bits = [has(HAS_Z), has(HAS_M), srid.is_some()].map(u32::from);
        wkb.bytes(&[1]);
        wkb.number(number | bits[0] << 31 | bits[1] << 30 | bits[2] << 29);
        if let Some(srid) = srid.take() {
            wkb.number(srid);
        }
        pending = (pending - 1).saturating_add(wkb.body(kind, count)?.into());
    }
    Ok(())
}

struct Wkb<'a> {
    input: Input<'a>,
    dimensions: usize,
    out: &'a mut Vec<u8>,
}

impl Wkb<'_> {
    /// Converts what follows a geometry's kind and count, and tells how many members it has.
    fn body(&mut self, kind: u32, count: u32) -> Result<u32, Malformed> {
        match kind {
            POINT if count == 0 => {
                (0..self.dimensions).for_each(|_| self.bytes(&NO_COORDINATE.to_le_bytes()))
            }
            POINT => self.points(1)?,
            LINE | CIRCULAR_STRING => self.line(count)?,
            TRIANGLE => self.rings(&[count.to_le_bytes()])?,
            POLYGON => {
                let sizes = self.input.items(count as usize)?;
                self.input.items::<4>(sizes.len() % 2)?;
                self.rings(sizes)?;
            }
            _ => {
                self.number(count);
                return Ok(count);
            }
        }
        Ok(0)
    }

    fn rings(&mut self, sizes: &[[u8; 4]]) -> Result<(), Malformed> {
        // Without an outer ring a polygon is empty, whatever else it stores.
        let empty = sizes.first() == Some(&[0; 4]);
        let start = self.out.len();
        self.number(sizes.len() as u32);
        for &size in sizes {
            self.line(u32::from_le_bytes(size))?;
        }
        if empty {
            self.out.truncate(start);
            self.number(0);
        }
        Ok(())
    }

    fn line(&mut self, count: u32) -> Result<(), Malformed> {
        self.number(count);
        self.points(count)
    }

    fn points(&mut self, count: u32) -> Result<(), Malformed> {
        let coordinates = self
            .input
            .items::<8>(self.dimensions.saturating_mul(count as usize))?;
        self.bytes(coordinates.as_flattened());
        Ok(())
    }

    fn number(&mut self, number: u32) {
        self.bytes(&number.to_le_bytes());
    }

    fn bytes(&mut self, bytes: &[u8]) {
        write::hex_with(b'A', bytes, self.out);
    }
}
