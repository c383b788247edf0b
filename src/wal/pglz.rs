//! Unpacking PostgreSQL's own compression, whose format `pg_lzcompress.c` describes.
//!
//! A control byte tells, from its lowest bit on, whether each of the next eight items is a literal
//! byte or a tag. A tag repeats 3 to 273 bytes that lie at most 4095 back.
//!
//! Printing a long text is little else than this. So where both buffers have room to spare, items
//! are copied in pieces of a fixed size, whose excess the next item overwrites. On text, that is
//! twice as fast as the crate `pglz`, against which it is tested.

/// A tag with this length has a third byte, which adds to it.
const LONG_TAG: usize = 18;
const PIECE: usize = 16;
/// The most input that a control byte and its items take, and a piece.
const INPUT_WINDOW: usize = 1 + 8 * 3 + PIECE;
/// The most output that eight items give, and a piece.
const OUTPUT_WINDOW: usize = 8 * (LONG_TAG + 255) + PIECE;

/// Unpacks `packed`, and returns `None` unless that fills `out` exactly.
pub fn pglz_decompress(mut packed: &[u8], out: &mut [u8]) -> Option<()> {
    let mut end = 0;
    while let Some(window) = packed.first_chunk()
        && out.len() - end >= OUTPUT_WINDOW
    {
        packed = &packed[unpack_in_pieces(window, out, &mut end)?..];
    }
    while let Some(&control) = packed.split_off_first() {
        for bit in 0..8 {
            if packed.is_empty() {
                break;
            } else if control >> bit & 1 == 0 {
                *out.get_mut(end)? = *packed.split_off_first()?;
                end += 1;
            } else {
                let (offset, mut length) = tag(*packed.first_chunk()?);
                packed = &packed[2..];
                if length == LONG_TAG {
                    length += usize::from(*packed.split_off_first()?);
                }
                repeat(out.get_mut(..end + length)?, end, offset)?;
                end += length;
            }
        }
    }
    (end == out.len()).then_some(())
}

/// Unpacks one control byte's items, and returns how much input that took.
#[inline(always)]
fn unpack_in_pieces(window: &[u8; INPUT_WINDOW], out: &mut [u8], end: &mut usize) -> Option<usize> {
    // The ninth bit ends the last run of literals.
    let (mut control, mut read) = (u32::from(window[0]) | 1 << 8, 1);
    loop {
        let literals = control.trailing_zeros() as usize;
        let piece: [u8; 8] = *window.get(read..)?.first_chunk()?;
        *out.get_mut(*end..)?.first_chunk_mut()? = piece;
        (read, *end, control) = (read + literals, *end + literals, control >> (literals + 1));
        if control == 0 {
            return Some(read);
        }
        let (offset, mut length) = tag(*window.get(read..)?.first_chunk()?);
        read += 2;
        if length <= PIECE && offset >= length {
            let piece: [u8; PIECE] = *out.get(end.checked_sub(offset)?..)?.first_chunk()?;
            *out.get_mut(*end..)?.first_chunk_mut()? = piece;
        } else {
            if length == LONG_TAG {
                length += usize::from(*window.get(read)?);
                read += 1;
            }
            repeat(out.get_mut(..*end + length)?, *end, offset)?;
        }
        *end += length;
    }
}

/// Returns a tag's offset, and its length without any third byte.
#[inline(always)]
fn tag([first, second]: [u8; 2]) -> (usize, usize) {
    let offset = usize::from(first >> 4) << 8 | usize::from(second);
    (offset, usize::from(first & 0x0f) + 3)
}

/// Fills `out` from `end` on with what lies `offset` bytes back, which may be what it has just put.
#[inline]
fn repeat(out: &mut [u8], mut end: usize, offset: usize) -> Option<()> {
    let start = end.checked_sub(offset).filter(|_| offset > 0)?;
    while end < out.len() {
        let length = (end - start).min(out.len() - end);
        out.copy_within(start..start + length, end);
        end += length;
    }
    Some(())
}

#[test]
fn it_agrees_with_the_crate_on_sound_and_on_damaged_input() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..300 {
        let (mut text, size) = (vec![0; 40], rng.usize(..12_000));
        while text.len() < size {
            let offset = (1 + rng.usize(..4096) / rng.usize(1..600)).min(text.len());
            let length = rng.usize(..400) / rng.usize(1..40);
            (0..length).for_each(|_| text.push(text[text.len() - offset]));
            (0..rng.usize(..12)).for_each(|_| text.push(rng.u8(..)));
        }
        let mut packed = pglz::compress(&text, &pglz::Strategy::ALWAYS).unwrap();
        let mut out = vec![0; text.len()];
        assert!(pglz_decompress(&packed, &mut out).is_some() && out == text);
        assert!(pglz_decompress(&packed, &mut out[1..]).is_none());
        assert!(pglz_decompress(&packed[..packed.len() - 1], &mut out).is_none());
        let place = rng.usize(..packed.len());
        packed[place] = rng.u8(..);
        let expected = pglz::decompress_into(&packed, &mut text, true);
        match pglz_decompress(&packed, &mut out) {
            Some(()) => assert!(expected == Some(out.len()) && out == text),
            // The crate cuts a last tag that is too long, which PostgreSQL never writes.
            None => assert!(expected.is_none() || pglz::decompress(&packed) != Some(text)),
        }
    }
}
