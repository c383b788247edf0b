//! PostGIS's `geometry` and `geography`, which print as little-endian extended WKB in hex.
//!
//! Both the stored form and WKB put a collection's members straight after its count, so one pass
//! converts any depth of nesting.

use crate::datum::{Input, Malformed, Result, write};

// `gserialized2.h`
const G2FLAG_Z: u8 = 0x01;
const G2FLAG_M: u8 = 0x02;
const G2FLAG_BBOX: u8 = 0x04;
const G2FLAG_GEODETIC: u8 = 0x08;
/// Only in the second version, that of PostGIS 3. In the first this is `G1FLAG_READONLY`.
const G2FLAG_EXTENDED: u8 = 0x10;
const G2FLAG_VER_0: u8 = 0x40;

// `liblwgeom.h`
const POINTTYPE: u32 = 1;
const LINETYPE: u32 = 2;
const POLYGONTYPE: u32 = 3;
const CIRCSTRINGTYPE: u32 = 8;
const POLYHEDRALSURFACETYPE: u32 = 13;
const TRIANGLETYPE: u32 = 14;
const TINTYPE: u32 = 15;
const WKBZOFFSET: u32 = 0x8000_0000;
const WKBMOFFSET: u32 = 0x4000_0000;
const WKBSRIDFLAG: u32 = 0x2000_0000;

// `liblwgeom_internal.h`. The other types have the same numbers in WKB.
const WKB_POLYHEDRALSURFACE_TYPE: u32 = 15;
const WKB_TIN_TYPE: u32 = 16;
const WKB_TRIANGLE_TYPE: u32 = 17;

const LITTLE_ENDIAN: u8 = 1;
/// Each coordinate of an empty point: a quiet NaN.
const NO_COORDINATE: u64 = 0x7FF8 << 48;

/// Prints a `GSERIALIZED`.
pub fn geometry(mut input: Input, out: &mut Vec<u8>) -> Result {
    let [high, middle, low, gflags] = input.array()?;
    let has = |flag: u8| gflags & flag != 0;
    let dimensions = 2 + usize::from(has(G2FLAG_Z)) + usize::from(has(G2FLAG_M));
    if has(G2FLAG_VER_0) && has(G2FLAG_EXTENDED) {
        let _xflags = input.u64()?;
    }
    if has(G2FLAG_BBOX) {
        let axes = if has(G2FLAG_GEODETIC) { 3 } else { dimensions };
        let _bbox = input.items::<{ 2 * size_of::<f32>() }>(axes)?;
    }

    // The SRID is a signed number of 21 bits, and only the outermost geometry has it.
    let srid = i32::from_be_bytes([0, high, middle, low]) << 11 >> 11;
    let mut srid = (srid > 0).then_some(srid as u32);
    let mut wkb = Wkb {
        input,
        dimensions,
        out,
    };
    let z_and_m = (u32::from(has(G2FLAG_Z)) * WKBZOFFSET) | (u32::from(has(G2FLAG_M)) * WKBMOFFSET);
    let mut pending = 1u64;
    while pending > 0 {
        let (kind, count) = (wkb.input.u32()?, wkb.input.u32()?);
        let number = match kind {
            POINTTYPE..POLYHEDRALSURFACETYPE => kind,
            POLYHEDRALSURFACETYPE => WKB_POLYHEDRALSURFACE_TYPE,
            TINTYPE => WKB_TIN_TYPE,
            TRIANGLETYPE => WKB_TRIANGLE_TYPE,
            _ => return Err(Malformed("a geometry is of an unknown kind")),
        };
        wkb.bytes(&[LITTLE_ENDIAN]);
        wkb.number(number | z_and_m | srid.map_or(0, |_| WKBSRIDFLAG));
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
    /// Converts what follows a geometry's kind and count, and returns how many members it has.
    fn body(&mut self, kind: u32, count: u32) -> Result<u32> {
        match kind {
            POINTTYPE if count == 0 => {
                (0..self.dimensions).for_each(|_| self.bytes(&NO_COORDINATE.to_le_bytes()))
            }
            POINTTYPE => self.points(1)?,
            LINETYPE | CIRCSTRINGTYPE => self.line(count)?,
            TRIANGLETYPE => self.rings(&[count.to_le_bytes()])?,
            POLYGONTYPE => {
                let sizes = self.input.items(count as usize)?;
                let _padding = self.input.take(size_of::<u32>() * (sizes.len() % 2))?;
                self.rings(sizes)?;
            }
            _ => {
                self.number(count);
                return Ok(count);
            }
        }
        Ok(0)
    }

    fn rings(&mut self, sizes: &[[u8; 4]]) -> Result {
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

    fn line(&mut self, count: u32) -> Result {
        self.number(count);
        self.points(count)
    }

    fn points(&mut self, count: u32) -> Result {
        let count = self.dimensions.saturating_mul(count as usize);
        let coordinates = self.input.items::<{ size_of::<f64>() }>(count)?;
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
