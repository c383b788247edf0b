//! Flags, choices and numbers, each coded by what came before in the same [`Context`].
//!
//! The tables are fixed in size and reached by a hash. Two contexts that collide cost bytes, at
//! both ends alike, and nothing else.

use super::range::{Coder, Distribution, Odds};

const ODDS: usize = 1 << 14;
const DISTRIBUTIONS: usize = 1 << 15;

/// The input is not what an encoder wrote, or refers to a page that is not held.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Undecodable {
    #[error("a batch of WAL is malformed")]
    Malformed,
    #[error("a page that the edge refers to is missing from the cache, or damaged")]
    MissingPage,
    #[error("a batch of WAL does not match its digest")]
    WrongDigest,
}

/// What a value is, and the circumstances that help to predict it.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Context(u32);

impl Context {
    pub const fn named(name: &str) -> Self {
        let (mut context, mut at) = (Self(1), 0);
        while at < name.len() {
            context = context.and(name.as_bytes()[at] as usize);
            at += 1;
        }
        context
    }

    #[inline(always)]
    pub const fn and(self, more: usize) -> Self {
        Self((self.0.rotate_left(13) ^ more as u32).wrapping_mul(0x9E37_79B1) ^ 0x5BD1)
    }

    #[inline(always)]
    pub const fn within(self, other: Self) -> Self {
        self.and(other.0 as usize)
    }

    /// Returns its place in a table whose size is a power of two.
    #[inline(always)]
    pub const fn index(self, size: usize) -> usize {
        (self.0 >> (32 - size.ilog2())) as usize
    }
}

/// Names a [`Context`] at compile time, and adds the circumstances.
macro_rules! context {
    ($name:literal $(in $outer:expr)? $(, $more:expr)*) => {
        const { $crate::edge::codec::model::Context::named($name) }
            $(.within($outer))? $(.and(usize::from($more)))*
    };
}
pub(super) use context;

pub struct Model<C> {
    pub coder: C,
    odds: Box<[Odds; ODDS]>,
    distributions: Box<[Distribution; DISTRIBUTIONS]>,
}

/// Returns a table of defaults, which is never on the stack.
pub fn table<T: Clone + Default, const N: usize>() -> Box<[T; N]> {
    let table = vec![T::default(); N].try_into();
    table.unwrap_or_else(|_| unreachable!("it has N items"))
}

impl<C: Coder> Model<C> {
    pub fn new() -> Self {
        Self {
            coder: C::default(),
            odds: table(),
            distributions: table(),
        }
    }

    #[inline(always)]
    pub fn flag(&mut self, context: Context, value: bool) -> bool {
        self.coder.bit(&mut self.odds[context.index(ODDS)], value)
    }

    /// Codes one of sixteen values.
    #[inline(always)]
    pub fn choice(&mut self, context: Context, value: u8) -> u8 {
        let distribution = &mut self.distributions[context.index(DISTRIBUTIONS)];
        self.coder.nibble(distribution, value)
    }

    /// Codes a byte as two choices.
    #[inline(always)]
    pub fn byte(&mut self, context: Context, value: u8) -> u8 {
        let high = self.choice(context, value >> 4);
        high << 4 | self.choice(context.and(high.into()), value & 15)
    }

    /// Codes a number below 2^60: how many nibbles it has, and those from the top. The first few
    /// are known by all before them, so a number that keeps coming is learnt.
    pub fn number(&mut self, context: Context, value: usize) -> usize {
        let nibbles = (usize::BITS - value.leading_zeros()).div_ceil(4).min(15);
        let nibbles = usize::from(self.choice(context, nibbles as u8));
        let (context, mut number) = (context.and(nibbles), 0);
        for place in (0..nibbles).rev() {
            let context = match nibbles <= 2 || number < 16 && nibbles == 3 || number == 0 {
                true => context.and(number),
                false => context.and(!place),
            };
            let nibble = self.choice(context, (value >> (4 * place)) as u8 & 15);
            number = number << 4 | usize::from(nibble);
        }
        number
    }

    /// Codes a number of at most `limit`.
    pub fn bounded(
        &mut self,
        context: Context,
        value: usize,
        limit: usize,
    ) -> Result<usize, Undecodable> {
        let number = self.number(context, value);
        (number <= limit)
            .then_some(number)
            .ok_or(Undecodable::Malformed)
    }

    /// Codes a number by how far it is from `near`, either way.
    pub fn offset(&mut self, context: Context, near: u32, value: u32) -> u32 {
        let apart = value.wrapping_sub(near) as i32;
        let folded = self.number(context, (apart << 1 ^ apart >> 31) as u32 as usize) as u32;
        near.wrapping_add(folded >> 1 ^ (folded & 1).wrapping_neg())
    }
}
