//! One zstd stream in each direction, which lasts as long as the link.

use anyhow::{Error, Result, anyhow};
use zstd::zstd_safe::zstd_sys::ZSTD_EndDirective::{self, ZSTD_e_end, ZSTD_e_flush};
use zstd::zstd_safe::{self, CCtx, CParameter, DCtx, DParameter, InBuffer, OutBuffer};

/// How far back a stream may refer, as a power of two. Its reader holds that much, and refuses more.
#[derive(Clone, Copy)]
pub struct Window(u32);

impl Window {
    /// 4 MiB, which the central site pays for each source.
    pub const FROM_EDGE: Self = Self(22);
    /// Little but acknowledgements goes this way.
    pub const TO_EDGE: Self = Self(15);
}

/// The most that one step of decompression gives, however little goes in.
const PIECE: usize = 64 << 10;

pub struct Compressor(CCtx<'static>);

impl Compressor {
    pub fn new(window: Window, level: i32) -> Result<Self> {
        let mut context = CCtx::try_create().ok_or_else(no_memory)?;
        for parameter in [
            CParameter::WindowLog(window.0),
            CParameter::CompressionLevel(level),
        ] {
            context.set_parameter(parameter).map_err(failed)?;
        }
        Ok(Self(context))
    }

    /// Appends to `out` all that the other end needs to get the whole of `batch`.
    pub fn compress(&mut self, batch: &[u8], out: &mut Vec<u8>) -> Result<()> {
        self.run(batch, out, ZSTD_e_flush)
    }

    /// zstd takes a new level only between its frames, so this appends the end of one to `out`.
    pub fn set_level(&mut self, level: i32, out: &mut Vec<u8>) -> Result<()> {
        self.run(&[], out, ZSTD_e_end)?;
        // The highest levels would take 50 MiB with their own tables. Zero leaves zstd to choose.
        let (chain, hash) = if level > 6 { (21, 20) } else { (0, 0) };
        for parameter in [
            CParameter::CompressionLevel(level),
            CParameter::ChainLog(chain),
            CParameter::HashLog(hash),
        ] {
            self.0.set_parameter(parameter).map_err(failed)?;
        }
        Ok(())
    }

    fn run(&mut self, batch: &[u8], out: &mut Vec<u8>, until: ZSTD_EndDirective) -> Result<()> {
        let mut input = InBuffer::around(batch);
        loop {
            out.reserve(zstd_safe::compress_bound(batch.len()));
            let mut output = OutBuffer::around_pos(out, out.len());
            let left = self.0.compress_stream2(&mut output, &mut input, until);
            if left.map_err(failed)? == 0 {
                return Ok(());
            }
        }
    }
}

pub struct Decompressor {
    context: DCtx<'static>,
    piece: Vec<u8>,
}

impl Decompressor {
    pub fn new(window: Window) -> Result<Self> {
        let mut context = DCtx::try_create().ok_or_else(no_memory)?;
        (context.set_parameter(DParameter::WindowLogMax(window.0))).map_err(failed)?;
        let piece = Vec::with_capacity(PIECE);
        Ok(Self { context, piece })
    }

    /// Returns the next piece, or `None` when `input` is used up and nothing is held back.
    pub fn next(&mut self, input: &mut &[u8]) -> Result<Option<&[u8]>> {
        // Only a full piece can have left something behind, and zstd objects to idle calls.
        if input.is_empty() && self.piece.len() < self.piece.capacity() {
            return Ok(None);
        }
        let mut source = InBuffer::around(input);
        loop {
            self.piece.clear();
            let mut output = OutBuffer::around(&mut self.piece);
            (self.context.decompress_stream(&mut output, &mut source)).map_err(failed)?;
            if !self.piece.is_empty() || source.pos() == input.len() {
                *input = input.get(source.pos()..).unwrap_or_default();
                return Ok(Some(&self.piece[..]).filter(|piece| !piece.is_empty()));
            }
        }
    }
}

fn failed(code: zstd_safe::ErrorCode) -> Error {
    anyhow!("zstd failed: {}", zstd_safe::get_error_name(code))
}

fn no_memory() -> Error {
    anyhow!("zstd is out of memory")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn noise(length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        fastrand::Rng::with_seed(1).fill(&mut bytes);
        bytes
    }

    fn decompress(decompressor: &mut Decompressor, compressed: &[u8]) -> Result<Vec<u8>> {
        let mut out = Vec::new();
        for mut frame in compressed.chunks(1000) {
            while let Some(piece) = decompressor.next(&mut frame)? {
                assert!(piece.len() <= PIECE);
                out.extend(piece);
            }
        }
        Ok(out)
    }

    #[test]
    fn each_batch_arrives_whole_through_changes_of_level() {
        let mut compressor = Compressor::new(Window::FROM_EDGE, 6).unwrap();
        let mut decompressor = Decompressor::new(Window::FROM_EDGE).unwrap();
        for level in [12, 1, 3] {
            let mut out = Vec::new();
            for batch in [noise(1), noise(200_000), vec![0; PIECE], vec![0; 5 << 20]] {
                out.clear();
                compressor.compress(&batch, &mut out).unwrap();
                assert!(decompress(&mut decompressor, &out).unwrap() == batch);
            }
            out.clear();
            compressor.set_level(level, &mut out).unwrap();
            assert_eq!(decompress(&mut decompressor, &out).unwrap(), b"");
        }
    }

    #[test]
    fn what_was_sent_megabytes_ago_is_not_sent_again() {
        let mut compressor = Compressor::new(Window::FROM_EDGE, 6).unwrap();
        let (document, mut out) = (noise(100_000), Vec::new());
        for batch in [&document, &vec![b' '; 3 << 20], &document] {
            out.clear();
            compressor.compress(batch, &mut out).unwrap();
        }
        assert!(out.len() < 1000, "{}", out.len());
    }

    #[test]
    fn the_central_end_holds_under_five_mebibytes_whatever_the_edge_asks_for() {
        let sent_with = |window| {
            let (mut compressor, mut out) = (Compressor::new(window, 1).unwrap(), Vec::new());
            compressor.compress(&noise(9 << 20), &mut out).unwrap();
            let mut decompressor = Decompressor::new(Window::FROM_EDGE).unwrap();
            decompress(&mut decompressor, &out).map(|_| decompressor.context.sizeof())
        };
        let mut replies = Compressor::new(Window::TO_EDGE, 1).unwrap();
        replies.compress(&noise(1 << 20), &mut Vec::new()).unwrap();
        let held = sent_with(Window::FROM_EDGE).unwrap() + replies.0.sizeof();
        assert!(held < 5 << 20, "{held}");
        let refusal = sent_with(Window(23)).unwrap_err().to_string();
        assert!(refusal.contains("too much memory"), "{refusal}");
    }
}
