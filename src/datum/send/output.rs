//! Where a binary form is written, and how that can fail.

use std::ops::{Deref, DerefMut};

use crate::datum::{Conversion, Encoding, EncodingError};

#[derive(Debug, thiserror::Error)]
pub enum SendError {
    #[error("the logged value is not one of its type")]
    Malformed,
    #[error(transparent)]
    Encoding(#[from] EncodingError),
}

pub type Result<T = ()> = std::result::Result<T, SendError>;

/// A buffer for a client of some encoding.
pub struct Output<'a> {
    pub buffer: &'a mut Vec<u8>,
    pub conversion: Conversion,
}

impl Output<'_> {
    pub fn client_encoding(&self) -> Encoding {
        self.conversion.target()
    }

    /// `pq_sendtext`.
    pub fn text(&mut self, text: &[u8]) -> Result {
        self.buffer
            .extend_from_slice(&self.conversion.convert(text)?);
        Ok(())
    }

    /// Appends what `write` does, after its length.
    pub fn counted(&mut self, write: impl FnOnce(&mut Self) -> Result) -> Result {
        let at = self.reserve_count();
        write(self)?;
        self.set_count(at, self.buffer.len() - at - size_of::<u32>());
        Ok(())
    }

    /// Appends room for a count that is not known yet, and returns where that is.
    pub fn reserve_count(&mut self) -> usize {
        self.buffer.extend([0; size_of::<u32>()]);
        self.buffer.len() - size_of::<u32>()
    }

    pub fn set_count(&mut self, at: usize, count: usize) {
        self.buffer[at..][..size_of::<u32>()].copy_from_slice(&(count as u32).to_be_bytes());
    }
}

impl Deref for Output<'_> {
    type Target = Vec<u8>;

    fn deref(&self) -> &Vec<u8> {
        self.buffer
    }
}

impl DerefMut for Output<'_> {
    fn deref_mut(&mut self) -> &mut Vec<u8> {
        self.buffer
    }
}
