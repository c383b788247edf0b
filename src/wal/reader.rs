//! A stream of WAL bytes to whole, checked records.

use super::headers::*;
use super::{Cluster, InvalidWal, Lsn, PAGE_SIZE, Record, feature};

const RECORD_HEADER: usize = size_of::<XLogRecord>();
/// The size of `xl_tot_len`, which never spans pages but may span inputs.
const XL_TOT_LEN: usize = size_of::<u32>();
/// The buffer for records that span pages is given back when it has grown beyond this.
const KEPT_CAPACITY: usize = 1 << 20;

/// Turns WAL, fed in pieces of any size, into records. It works for any major.
pub struct Reader {
    cluster: Cluster,
    /// The position of the next byte of input.
    position: Lsn,
    /// The end of the last whole record.
    end: Lsn,
    /// The start of the last whole record, to which the next must point back.
    previous: Option<Lsn>,
    /// The start of the record that is being collected in `pieces`.
    start: Option<Lsn>,
    pieces: Vec<u8>,
    page_header: Vec<u8>,
    /// Input up to here is padding, or the rest of a record whose start was never seen.
    skip_to: Lsn,
    /// No record has started yet, so a page may continue one.
    seeking: bool,
}

impl Reader {
    /// Starts at `lsn`, which is the start or the end of a record.
    pub fn at_record(cluster: Cluster, lsn: Lsn) -> Self {
        Self {
            cluster,
            position: lsn,
            end: lsn,
            previous: None,
            start: None,
            pieces: Vec::new(),
            page_header: Vec::new(),
            skip_to: lsn,
            seeking: false,
        }
    }

    /// Starts at the page boundary `lsn`, with the first record that begins after it.
    pub fn at_page(cluster: Cluster, lsn: Lsn) -> Self {
        let mut reader = Self::at_record(cluster, lsn);
        reader.seeking = true;
        reader
    }

    /// Returns the position from which input is expected.
    pub fn position(&self) -> Lsn {
        self.position
    }

    /// Returns the end of the last record read, or else the start. It includes the record's padding,
    /// so it may lie beyond [`Reader::position`].
    pub fn end(&self) -> Lsn {
        self.end
    }

    /// Consumes `input` up to the end of the next record, or all of it if none ends there.
    #[inline(always)]
    pub fn next<'r, 'i: 'r>(
        &'r mut self,
        input: &mut &'i [u8],
    ) -> Result<Option<Record<'r>>, InvalidWal> {
        let (start, bytes) = match self.take_whole(input) {
            Some(found) => found,
            None => match self.collect(input)? {
                Some(start) => (start, &self.pieces[..]),
                None => return Ok(None),
            },
        };
        let record = Record::check(start, bytes, self.previous)?;
        self.end = record.padded_end(self.position, self.cluster.segment_size);
        (self.previous, self.skip_to) = (Some(start), self.end);
        Ok(Some(record.ending_at(self.end)))
    }

    /// Takes the next record if it lies on the page of the one before, and all in `input`.
    #[inline(always)]
    fn take_whole<'i>(&mut self, input: &mut &'i [u8]) -> Option<(Lsn, &'i [u8])> {
        let start = self.skip_to;
        let offset = start.0 as usize % PAGE_SIZE;
        // The position is beyond `skip_to` once anything of a page's header or a record is read.
        let rest = input.get(start.0.checked_sub(self.position.0)? as usize..)?;
        let size = u32::from_le_bytes(*rest.first_chunk()?) as usize;
        if offset == 0 || size < RECORD_HEADER || offset + size > PAGE_SIZE {
            return None;
        }
        let bytes;
        (bytes, *input) = rest.split_at_checked(size)?;
        self.position = start + size as u64;
        Some((start, bytes))
    }

    /// Copies a record to `pieces`, and returns its start once it is whole.
    fn collect(&mut self, input: &mut &[u8]) -> Result<Option<Lsn>, InvalidWal> {
        loop {
            let padding = self.skip_to.since(self.position).min(input.len() as u64);
            self.take(input, padding as usize);
            if input.is_empty() {
                return Ok(None);
            }
            let offset = self.position.0 as usize % PAGE_SIZE;
            if offset == 0 || !self.page_header.is_empty() {
                self.read_page_header(input)?;
                continue;
            }
            let room = input.len().min(PAGE_SIZE - offset);
            let start = match self.start {
                Some(start) => start,
                None => {
                    self.pieces.clear();
                    self.pieces.shrink_to(KEPT_CAPACITY);
                    *self.start.insert(self.position)
                }
            };
            let wanted = record_size(start, &self.pieces)?.unwrap_or(XL_TOT_LEN);
            let piece = self.take(input, room.min(wanted - self.pieces.len()));
            self.pieces.extend_from_slice(piece);
            if self.pieces.len() == wanted && wanted > XL_TOT_LEN {
                return Ok(self.start.take());
            }
        }
    }

    #[inline]
    fn take<'i>(&mut self, input: &mut &'i [u8], size: usize) -> &'i [u8] {
        let (taken, rest) = input.split_at(size);
        *input = rest;
        self.position += size as u64;
        taken
    }

    fn read_page_header(&mut self, input: &mut &[u8]) -> Result<(), InvalidWal> {
        let page = Lsn(self.position.0 - self.page_header.len() as u64);
        let size = match self.cluster.segment_size.offset(page) {
            0 => size_of::<XLogLongPageHeaderData>(),
            _ => size_of::<XLogPageHeaderData>(),
        };
        let piece = self.take(input, input.len().min(size - self.page_header.len()));
        self.page_header.extend_from_slice(piece);
        if self.page_header.len() < size {
            return Ok(());
        }
        if self.page_header.iter().all(|&byte| byte == 0) {
            return Err(InvalidWal::blank(page));
        }
        let header = validate_page_header(&self.page_header, page, self.cluster)
            .map_err(|problem| InvalidWal::new(page, problem))?;
        self.page_header.clear();

        // The server crashed before it wrote the rest of the record, and began anew here.
        let overwrites = match self.cluster.major.has(feature::NO_BKP_REMOVABLE) {
            true => XLP_BKP_REMOVABLE,
            false => XLP_FIRST_IS_OVERWRITE_CONTRECORD,
        };
        if header.xlp_info & overwrites != 0 {
            self.start = None;
        }
        let found = match header.xlp_info & XLP_FIRST_IS_CONTRECORD {
            0 => 0,
            _ => header.xlp_rem_len as usize,
        };
        if self.seeking {
            let room = PAGE_SIZE - size;
            self.skip_to = self.position + found.next_multiple_of(MAXIMUM_ALIGNOF).min(room) as u64;
            self.seeking = found > room;
            return Ok(());
        }
        let expected = match self.start {
            Some(start) => record_size(start, &self.pieces)?.map_or(0, |s| s - self.pieces.len()),
            None => 0,
        };
        if found != expected {
            let problem = format!("the page continues a record by {found} bytes, not {expected}");
            return Err(InvalidWal::new(page, problem));
        }
        Ok(())
    }
}

/// Whether a segment that starts with these bytes is a cluster's first, as `initdb` and
/// `pg_resetwal` write it: its first record points back to none.
pub fn is_first_segment(mut start: &[u8]) -> bool {
    let page = take::<XLogLongPageHeaderData>(&mut start);
    page.is_some_and(|it| it.std.xlp_info & XLP_FIRST_IS_CONTRECORD == 0)
        && take::<XLogRecord>(&mut start).is_some_and(|it| it.xl_prev == Lsn::ZERO)
}

/// Returns the size of the record that starts with `bytes`, if they are enough to tell.
#[inline]
fn record_size(lsn: Lsn, bytes: &[u8]) -> Result<Option<usize>, InvalidWal> {
    match bytes.first_chunk().map(|b| u32::from_le_bytes(*b) as usize) {
        Some(0) => Err(InvalidWal::blank(lsn)),
        Some(size) if !(RECORD_HEADER..=MaxAllocSize).contains(&size) => Err(InvalidWal::new(
            lsn,
            format_args!("{size} is not the size of a record"),
        )),
        size => Ok(size),
    }
}

/// Checks a short or long header, as `XLogReaderValidatePageHeader` does.
fn validate_page_header(
    bytes: &[u8],
    page: Lsn,
    cluster: Cluster,
) -> Result<XLogPageHeaderData, String> {
    let header: XLogPageHeaderData = take(&mut &*bytes).ok_or("a page header is cut short")?;
    if header.xlp_pageaddr != page {
        return Err(format!(
            "the page says that it is at {}",
            header.xlp_pageaddr
        ));
    }
    if let Some(magic) = cluster.major.page_magic()
        && magic != header.xlp_magic
    {
        return Err(format!(
            "the page starts with {:04X}, but those of PostgreSQL {} with {magic:04X}",
            header.xlp_magic, cluster.major
        ));
    }
    let Some(long) = take::<XLogLongPageHeaderData>(&mut &*bytes) else {
        return Ok(header);
    };
    let expect = |what, found: u64, expected: u64| match found == expected {
        true => Ok(header),
        false => Err(format!("the segment's {what} is {found}, not {expected}")),
    };
    expect("system identifier", long.xlp_sysid, cluster.system_id.0)?;
    expect(
        "size",
        long.xlp_seg_size.into(),
        cluster.segment_size.bytes(),
    )?;
    expect("page size", long.xlp_xlog_blcksz.into(), PAGE_SIZE as u64)
}

#[cfg(test)]
mod tests {
    use super::super::{Major, SegmentSize, SystemId};
    use super::*;

    const SEGMENT: u64 = 1 << 20;

    fn cluster() -> Cluster {
        Cluster {
            system_id: SystemId(7),
            major: Major(18),
            segment_size: SegmentSize::try_from(SEGMENT).unwrap(),
        }
    }

    /// Lays records out on pages as a server does, from the start of the second segment.
    #[derive(Default)]
    struct Wal {
        bytes: Vec<u8>,
        previous: u64,
        next_flags: u16,
    }

    impl Wal {
        fn position(&self) -> u64 {
            SEGMENT + self.bytes.len() as u64
        }

        fn start_page(&mut self, remaining: usize) {
            if !self.bytes.len().is_multiple_of(PAGE_SIZE) {
                return;
            }
            let page = self.position();
            let flags = std::mem::take(&mut self.next_flags) | u16::from(remaining > 0);
            self.bytes.extend(0xD118_u16.to_le_bytes());
            self.bytes.extend(flags.to_le_bytes());
            self.bytes.extend(1_u32.to_le_bytes());
            self.bytes.extend(page.to_le_bytes());
            self.bytes.extend((remaining as u64).to_le_bytes());
            if page.is_multiple_of(SEGMENT) {
                self.bytes.extend(7_u64.to_le_bytes());
                self.bytes.extend((SEGMENT as u32).to_le_bytes());
                self.bytes.extend((PAGE_SIZE as u32).to_le_bytes());
            }
        }

        fn record(&mut self, info: u8, payload: usize) -> Lsn {
            self.start_page(0);
            let start = self.position();
            let payload = vec![0xAB; payload];
            let mut record = ((RECORD_HEADER + payload.len()) as u64)
                .to_le_bytes()
                .to_vec();
            record.extend(self.previous.to_le_bytes());
            record.extend([info, 0, 0, 0]);
            let crc = crc32c::crc32c_append(crc32c::crc32c(&payload), &record);
            record.extend(crc.to_le_bytes());
            record.extend(payload);
            for (index, &byte) in record.iter().enumerate() {
                self.start_page(record.len() - index);
                self.bytes.push(byte);
            }
            self.bytes.resize(self.bytes.len().next_multiple_of(8), 0);
            self.previous = start;
            Lsn(start)
        }
    }

    fn read(mut reader: Reader, bytes: &[u8], piece: usize) -> Result<Vec<Lsn>, InvalidWal> {
        let mut starts = Vec::new();
        for mut input in bytes.chunks(piece) {
            while let Some(record) = reader.next(&mut input)? {
                starts.push(record.lsn);
            }
        }
        Ok(starts)
    }

    fn from_start() -> Reader {
        Reader::at_record(cluster(), Lsn(SEGMENT))
    }

    #[test]
    fn records_come_out_whole_however_the_input_is_cut() {
        let mut wal = Wal::default();
        // The second header spans a page, and the third record ends exactly with one.
        let sizes = [8120, 3, 8120, 30_000, 0, 1_100_000, 77];
        let starts: Vec<_> = sizes.iter().map(|&size| wal.record(0x20, size)).collect();
        for piece in [1, 3, 41, 8192, usize::MAX] {
            assert_eq!(read(from_start(), &wal.bytes, piece).unwrap(), starts);
        }
        let inside_the_fourth = Reader::at_page(cluster(), Lsn(SEGMENT + 3 * 8192));
        let found = read(inside_the_fourth, &wal.bytes[3 * 8192..], 100).unwrap();
        assert_eq!(found, starts[4..]);
    }

    #[test]
    fn a_switch_skips_to_the_next_segment() {
        let mut wal = Wal::default();
        let switch = wal.record(0x40, 0);
        wal.bytes.resize(SEGMENT as usize, 0);
        let next = wal.record(0x20, 10);
        assert_eq!(
            read(from_start(), &wal.bytes, 5000).unwrap(),
            [switch, next]
        );
    }

    #[test]
    fn a_record_torn_by_a_crash_is_dropped() {
        let mut wal = Wal::default();
        let whole = wal.record(0x20, 10);
        wal.record(0x20, 20_000);
        wal.bytes.truncate(2 * PAGE_SIZE);
        (wal.previous, wal.next_flags) = (whole.0, XLP_FIRST_IS_OVERWRITE_CONTRECORD);
        let next = wal.record(0xD0, 18);
        assert_eq!(read(from_start(), &wal.bytes, 999).unwrap(), [whole, next]);
    }

    #[test]
    fn a_flipped_bit_is_reported_with_its_record() {
        let mut wal = Wal::default();
        wal.record(0x20, 10);
        let damaged = wal.record(0x20, 9000);
        wal.bytes[9000] ^= 1;
        let error = read(from_start(), &wal.bytes, 4096).unwrap_err();
        assert_eq!(error.lsn, damaged);
        assert!(error.problem.contains("CRC"), "{error}");
    }
}
