//! What a value's text leaves out and its binary form has.
//!
//! The change log holds text, from which `send` makes the binary form for the few consumers that
//! ask. Nearly every text tells all. The rest are logged with a residue: the OID behind a name, the
//! bits of an unusual NaN, the way in which a query's operators were grouped.

/// Returns what the text of a stored value leaves out, if anything.
pub type Omits = fn(&[u8]) -> Option<&[u8]>;

/// The NaNs that `float4in` and `float8in` make. Arithmetic may give them another sign.
pub(super) const NAN4: u32 = 0x7FC0_0000;
pub(super) const NAN8: u64 = 0x7FF8 << 48;

/// The residue of one value: for each of its parts that has some, the part's number, the length and
/// the bytes. A container is numbered before what it holds.
#[derive(Default)]
pub struct Residue {
    pub bytes: Vec<u8>,
    parts: u32,
}

/// Hands out a [`Residue`] part by part.
pub(super) struct ResidueReader<'a> {
    bytes: &'a [u8],
    parts: u32,
}

impl Residue {
    #[inline(always)]
    pub(super) fn next_part(&mut self) {
        self.parts = self.parts.wrapping_add(1);
    }

    /// Keeps `bytes` for the current part.
    #[cold]
    pub(super) fn keep(&mut self, bytes: &[u8]) {
        self.bytes.extend(self.parts.to_le_bytes());
        self.bytes.extend((bytes.len() as u32).to_le_bytes());
        self.bytes.extend(bytes);
    }
}

impl<'a> ResidueReader<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, parts: 0 }
    }

    pub fn next_part(&mut self) -> Option<&'a [u8]> {
        self.parts = self.parts.wrapping_add(1);
        let rest = self.bytes.strip_prefix(&self.parts.to_le_bytes())?;
        let (length, rest) = rest.split_first_chunk()?;
        let kept;
        (kept, self.bytes) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
        Some(kept)
    }
}

pub(super) fn nothing(_: &[u8]) -> Option<&[u8]> {
    None
}

pub(super) fn everything(value: &[u8]) -> Option<&[u8]> {
    Some(value)
}

pub(super) fn float4(value: &[u8]) -> Option<&[u8]> {
    let bits = u32::from_le_bytes(*value.first_chunk()?);
    (f32::from_bits(bits).is_nan() && bits != NAN4).then_some(value)
}

/// Returns the `double precision`s that follow a header, if one is an unusual NaN.
pub(super) fn float8s<const HEADER: usize>(value: &[u8]) -> Option<&[u8]> {
    let numbers = value.get(HEADER..)?;
    let mut all = numbers
        .as_chunks()
        .0
        .iter()
        .copied()
        .map(u64::from_le_bytes);
    (all.any(|bits| f64::from_bits(bits).is_nan() && bits != NAN8)).then_some(numbers)
}
