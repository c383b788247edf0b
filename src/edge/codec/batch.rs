//! A stretch of WAL as records, the page headers among them, and bytes that pass through.
//!
//! The encoder keeps no place in the WAL. It takes for a record whatever has a header that makes
//! sense and the right CRC, so it finds its way after a torn record, a segment switch or a start in
//! the middle of a record, and at worst passes everything through.

use std::ops::Range;

use ring::digest::{Context as Hasher, SHA256};

use super::cache::PageCache;
use super::model::{Context, Undecodable, context};
use super::range::{Coder, Reader, Streams, Writer};
use super::record::{Images, LONGEST_RECORD, Records};
use super::shape::{RECORD_HEADER, Shape};
use super::value::Effort;
use crate::wal::headers::*;
use crate::wal::{Lsn, PAGE_SIZE};

/// The most WAL in one batch. The longest record fits.
pub const LONGEST_BATCH: usize = 320 << 10;

const SHORT_HEADER: usize = size_of::<XLogPageHeaderData>();
const LONG_HEADER: usize = size_of::<XLogLongPageHeaderData>();

/// What comes next in a batch.
mod part {
    pub const RECORD: u8 = 0;
    pub const VERBATIM: u8 = 1;
    pub const END: u8 = 2;
}

/// The first half of the SHA-256 of a batch's positions and bytes.
pub type Digest = [u8; 16];

/// WAL, as one `XLogData` has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wal<'a> {
    pub start: Lsn,
    /// How far the primary's WAL reaches.
    pub wal_end: Lsn,
    pub bytes: &'a [u8],
}

impl Wal<'_> {
    fn digest(&self) -> Digest {
        let mut hasher = Hasher::new(&SHA256);
        hasher.update(
            [self.start.0, self.wal_end.0]
                .map(u64::to_le_bytes)
                .as_flattened(),
        );
        hasher.update(self.bytes);
        let digest = hasher.finish();
        std::array::from_fn(|at| digest.as_ref()[at])
    }
}

#[derive(Clone, Default)]
pub struct Batch {
    pub digest: Digest,
    pub streams: Streams,
}

/// What to do with a record that the WAL at hand ends in the middle of.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Unfinished {
    /// Leave it for the next batch, where it can be coded whole.
    Hold,
    Pass,
}

/// What the encoder finds at a position.
enum Found {
    /// It ends here, with its padding.
    Record(Shape, usize),
    Unfinished,
    /// No record starts before here.
    Nothing(usize),
}

pub struct Encoder {
    state: State<Writer>,
    /// Where the record at hand has page headers, in the WAL at hand.
    page_headers: Vec<Range<usize>>,
}

impl Default for Encoder {
    fn default() -> Self {
        Self {
            state: State::new(),
            page_headers: Vec::new(),
        }
    }
}

impl Encoder {
    /// Codes the start of `wal`, and returns how many bytes that was. It gives `None` if all is held.
    pub fn encode(
        &mut self,
        wal: Wal,
        unfinished: Unfinished,
        effort: Effort,
        cache: &mut dyn PageCache,
    ) -> Result<Option<(Batch, usize)>, Undecodable> {
        self.state.records.values.effort = effort;
        let bytes = &wal.bytes[..wal.bytes.len().min(LONGEST_BATCH)];
        let holds = unfinished == Unfinished::Hold || bytes.len() < wal.bytes.len();
        let (mut done, mut at) = (0, 0);
        while at < bytes.len() {
            match self.find(wal.start, bytes, at) {
                Found::Record(shape, end) => {
                    if done == 0 {
                        self.state.start(wal.start);
                    }
                    self.pass(&bytes[done..at]);
                    let mut headers = self.page_headers.iter().map(|it| &bytes[it.clone()]);
                    self.state.part(part::RECORD);
                    self.state
                        .record(Some(&shape), &mut headers, cache, &mut Vec::new())?;
                    (done, at) = (end, end);
                }
                Found::Unfinished if holds && (at > 0 || bytes.len() < LONGEST_BATCH) => break,
                // The header may be a false one, with records behind it.
                Found::Unfinished => {
                    let room = room_in_page(wal.start.0.wrapping_add(at as u64));
                    at = bytes.len().min(at + room);
                }
                Found::Nothing(next) => at = next.min(bytes.len()),
            }
        }
        if at == 0 {
            return Ok(None);
        } else if done == 0 {
            self.state.start(wal.start);
        }
        self.pass(&bytes[done..at]);
        self.state.part(part::END);
        self.state
            .lsn_near_position(context!("wal end"), wal.wal_end);
        let bytes = &bytes[..at];
        let batch = Batch {
            digest: Wal { bytes, ..wal }.digest(),
            streams: self.state.records.values.model.coder.finish(),
        };
        Ok(Some((batch, at)))
    }

    fn pass(&mut self, bytes: &[u8]) {
        if let Some(more) = bytes.len().checked_sub(1) {
            self.state.part(part::VERBATIM);
            let model = &mut self.state.records.values.model;
            model.number(context!("verbatim"), more);
            model.coder.pass(bytes);
            self.state.passed(bytes);
        }
    }

    /// Looks for a record at `at`, and gathers it without its page headers.
    fn find(&mut self, start: Lsn, wal: &[u8], at: usize) -> Found {
        let lsn = start.0.wrapping_add(at as u64);
        let next = at + MAXIMUM_ALIGNOF - lsn as usize % MAXIMUM_ALIGNOF;
        if self.state.records.values.effort == Effort::None {
            return Found::Nothing(wal.len());
        } else if next - at < MAXIMUM_ALIGNOF {
            return Found::Nothing(next);
        } else if let Some(length) = continuation(&wal[at..], Lsn(lsn)) {
            return Found::Nothing(at + length);
        }
        let (record, mut end) = (&mut self.state.record, at);
        record.clear();
        self.page_headers.clear();
        let mut gather = |record: &mut Vec<u8>, length: usize| {
            while record.len() < length {
                let mut room = room_in_page(start.0.wrapping_add(end as u64));
                if room == PAGE_SIZE {
                    let size = page_header_size(wal.get(end..end + SHORT_HEADER)?);
                    self.page_headers.push(end..end + size);
                    (end, room) = (end + size, room - size);
                }
                let size = room.min(length - record.len());
                record.extend_from_slice(wal.get(end..end + size)?);
                end += size;
            }
            Some(end)
        };
        if gather(record, RECORD_HEADER).is_none() {
            return Found::Unfinished;
        }
        let Some(length) = plausible_length(record, Lsn(lsn)) else {
            return Found::Nothing(next);
        };
        let Some(end) = gather(record, length.next_multiple_of(MAXIMUM_ALIGNOF)) else {
            return Found::Unfinished;
        };
        let is_padded = record.drain(length..).all(|byte| byte == 0);
        match self.state.records.understand(record).filter(|_| is_padded) {
            Some(shape) => Found::Record(shape, end),
            // It may be torn, so the next page is looked at. To look within it would let one false
            // header after another cost a CRC each.
            None => Found::Nothing(end.min(at + room_in_page(lsn))),
        }
    }
}

/// If a page starts at `lsn` with the rest of a record, returns how far into the page that reaches.
/// To search the rest of an image for a header would find one false one after another.
fn continuation(page: &[u8], lsn: Lsn) -> Option<usize> {
    let header = page_header(page, lsn)?;
    let rest = (header.xlp_rem_len as usize).next_multiple_of(MAXIMUM_ALIGNOF);
    let continues = header.xlp_info & XLP_FIRST_IS_CONTRECORD != 0;
    continues.then(|| PAGE_SIZE.min(page_header_size(page) + rest))
}

/// Returns `xl_tot_len`, if `header` could be that of a record at about `lsn` that can be coded.
fn plausible_length(header: &[u8], lsn: Lsn) -> Option<usize> {
    let XLogRecord {
        xl_tot_len,
        xl_prev,
        ..
    } = take(&mut &*header)?;
    let length = xl_tot_len as usize;
    let follows = (1..=1 << 31).contains(&lsn.since(xl_prev)) && xl_prev != Lsn::ZERO;
    ((RECORD_HEADER..=LONGEST_RECORD).contains(&length) && follows).then_some(length)
}

pub struct Decoder {
    state: State<Reader>,
    wal: Vec<u8>,
}

impl Default for Decoder {
    fn default() -> Self {
        Self {
            state: State::new(),
            wal: Vec::new(),
        }
    }
}

impl Decoder {
    /// Returns the very WAL that was encoded, or an error after which the decoder is of no use.
    pub fn decode(
        &mut self,
        batch: Batch,
        cache: &mut dyn PageCache,
    ) -> Result<Wal<'_>, Undecodable> {
        let Self { state, wal } = self;
        state.records.values.model.coder = Reader::new(batch.streams);
        wal.clear();
        let start = state.start(Lsn::ZERO);
        loop {
            let room = LONGEST_BATCH
                .checked_sub(wal.len())
                .ok_or(Undecodable::Malformed)?;
            match state.part(0) {
                part::RECORD => state.record(None, &mut std::iter::empty(), cache, wal)?,
                part::VERBATIM => {
                    let (model, at) = (&mut state.records.values.model, wal.len());
                    let length = 1 + model.bounded(context!("verbatim"), 0, room)?;
                    wal.resize(at + length, 0);
                    model.coder.verbatim(&mut wal[at..]);
                    state.passed(&wal[at..]);
                }
                part::END => break,
                _ => return Err(Undecodable::Malformed),
            }
        }
        let wal = Wal {
            start,
            wal_end: state.lsn_near_position(context!("wal end"), Lsn::ZERO),
            bytes: wal,
        };
        (wal.digest() == batch.digest)
            .then_some(wal)
            .ok_or(Undecodable::WrongDigest)
    }

    /// Returns the count of images since the last call.
    pub fn take_images(&mut self) -> Images {
        std::mem::take(&mut self.state.records.images)
    }
}

/// What both ends know.
struct State<C> {
    records: Records<C>,
    position: Lsn,
    last_page_header: [u8; LONG_HEADER],
    /// The record at hand, without page headers.
    record: Vec<u8>,
}

impl<C: Coder> State<C> {
    fn new() -> Self {
        Self {
            records: Records::new(),
            position: Lsn::ZERO,
            last_page_header: [0; LONG_HEADER],
            record: Vec::new(),
        }
    }

    fn advance(&mut self, bytes: usize) {
        self.position = Lsn(self.position.0.wrapping_add(bytes as u64));
    }

    /// Moves past bytes that were not understood. That may be for want of knowing the major, which
    /// a page header among them tells.
    fn passed(&mut self, bytes: &[u8]) {
        let at = room_in_page(self.position.0) % PAGE_SIZE;
        let page = bytes.get(at..).unwrap_or_default();
        if page_header(page, Lsn(self.position.0.wrapping_add(at as u64))).is_some() {
            self.last_page_header[..SHORT_HEADER].copy_from_slice(&page[..SHORT_HEADER]);
        }
        self.advance(bytes.len());
    }

    fn start(&mut self, start: Lsn) -> Lsn {
        self.position = self.lsn_near_position(context!("start"), start);
        self.position
    }

    fn lsn_near_position(&mut self, context: Context, lsn: Lsn) -> Lsn {
        let model = &mut self.records.values.model;
        if model.flag(context, lsn == self.position) {
            return self.position;
        }
        let [high, low] = [32, 0].map(|shift| {
            let [near, half] = [self.position, lsn].map(|it| (it.0 >> shift) as u32);
            u64::from(model.offset(context.and(shift), near, half))
        });
        Lsn(high << 32 | low)
    }

    fn part(&mut self, part: u8) -> u8 {
        let context = context!("part" in self.records.last_kind());
        self.records.values.model.choice(context, part)
    }

    /// Codes a record and the page headers before and in it, which an encoder is `given`. A decoder
    /// appends them to `wal`.
    fn record(
        &mut self,
        shape: Option<&Shape>,
        given: &mut dyn Iterator<Item = &[u8]>,
        cache: &mut dyn PageCache,
        wal: &mut Vec<u8>,
    ) -> Result<(), Undecodable> {
        if room_in_page(self.position.0) == PAGE_SIZE {
            self.page_header(0, given.next(), wal);
        }
        (self.records).code(self.position, &mut self.record, shape, cache)?;
        let (length, mut at) = (self.record.len(), 0);
        self.record
            .resize(length.next_multiple_of(MAXIMUM_ALIGNOF), 0);
        while at < self.record.len() {
            if room_in_page(self.position.0) == PAGE_SIZE {
                self.page_header(length.saturating_sub(at), given.next(), wal);
            }
            let size = room_in_page(self.position.0).min(self.record.len() - at);
            if !C::ENCODES {
                wal.extend_from_slice(&self.record[at..at + size]);
            }
            self.advance(size);
            at += size;
        }
        // Not before, since the encoder has parsed this record as the last major would write it.
        let [low, high, ..] = self.last_page_header;
        self.records.set_magic(u16::from_le_bytes([low, high]));
        Ok(())
    }

    /// Codes the header of a page that starts with the `remaining` bytes of a record.
    fn page_header(&mut self, remaining: usize, given: Option<&[u8]>, wal: &mut Vec<u8>) {
        let mut expected = self.last_page_header;
        let continues = if remaining > 0 {
            XLP_FIRST_IS_CONTRECORD
        } else {
            0
        };
        expected[XLP_INFO] &= !(XLP_FIRST_IS_CONTRECORD | XLP_LONG_HEADER) as u8;
        expected[XLP_INFO] |= continues as u8;
        expected[XLP_PAGEADDR..][..8].copy_from_slice(&self.position.0.to_le_bytes());
        expected[XLP_REM_LEN..][..4].copy_from_slice(&(remaining as u32).to_le_bytes());

        let (values, header) = (&mut self.records.values, &mut self.last_page_header);
        if let Some(given) = given {
            header[..given.len()].copy_from_slice(given);
        }
        if values.model.flag(
            context!("usual header"),
            header[..SHORT_HEADER] == expected[..SHORT_HEADER],
        ) {
            *header = expected;
        } else {
            values.code(context!("header"), &expected, &mut header[..SHORT_HEADER]);
        }
        let size = page_header_size(header);
        values.code(
            context!("long header"),
            &expected[SHORT_HEADER..],
            &mut header[SHORT_HEADER..size],
        );
        if !C::ENCODES {
            wal.extend_from_slice(&header[..size]);
        }
        self.advance(size);
    }
}

const XLP_INFO: usize = std::mem::offset_of!(XLogPageHeaderData, xlp_info);
const XLP_PAGEADDR: usize = std::mem::offset_of!(XLogPageHeaderData, xlp_pageaddr);
const XLP_REM_LEN: usize = std::mem::offset_of!(XLogPageHeaderData, xlp_rem_len);

fn room_in_page(position: u64) -> usize {
    PAGE_SIZE - position as usize % PAGE_SIZE
}

/// Returns the header that `page` starts with, if it is that of a page at `lsn`.
fn page_header(page: &[u8], lsn: Lsn) -> Option<XLogPageHeaderData> {
    let header: XLogPageHeaderData = take(&mut &*page)?;
    (room_in_page(lsn.0) == PAGE_SIZE && header.xlp_pageaddr == lsn).then_some(header)
}

/// `XLogPageHeaderSize`.
fn page_header_size(header: &[u8]) -> usize {
    match u16::from(header[XLP_INFO]) & XLP_LONG_HEADER {
        0 => SHORT_HEADER,
        _ => LONG_HEADER,
    }
}
