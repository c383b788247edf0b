//! The parts that every record has, from `access/xlogrecord.h`: a header, block references and
//! main data.

use std::mem::offset_of;

use zerocopy::transmute;

use super::headers::*;
use super::{
    InvalidWal, Lsn, Major, PAGE_SIZE, RelFile, SegmentSize, Xid, feature, pglz_decompress,
};

/// The CRC covers the header up to itself.
const XL_CRC: usize = offset_of!(XLogRecord, xl_crc);

/// A whole record whose CRC is right.
#[derive(Clone, Copy, Debug)]
pub struct Record<'a> {
    pub lsn: Lsn,
    /// Where the next record or page starts.
    pub end: Lsn,
    /// The transaction or subtransaction that wrote it, if any.
    pub xid: Xid,
    pub(super) rmid: u8,
    /// The resource manager's half of `xl_info`.
    pub(super) info: u8,
    payload: &'a [u8],
}

impl<'a> Record<'a> {
    #[inline(always)]
    pub(super) fn check(
        lsn: Lsn,
        bytes: &'a [u8],
        previous: Option<Lsn>,
    ) -> Result<Self, InvalidWal> {
        let mut payload = bytes;
        let header: XLogRecord = take(&mut payload)
            .ok_or_else(|| InvalidWal::new(lsn, "the record's header is cut short"))?;
        let crc = checksum(payload, &bytes[..XL_CRC]);
        if crc != header.xl_crc {
            return Err(wrong_crc(lsn, crc, header.xl_crc));
        }
        if let Some(previous) = previous.filter(|&previous| previous != header.xl_prev) {
            return Err(wrong_prev_link(lsn, header.xl_prev, previous));
        }
        Ok(Self {
            lsn,
            end: lsn,
            xid: header.xl_xid,
            rmid: header.xl_rmid,
            info: header.xl_info & XLR_RMGR_INFO_MASK,
            payload,
        })
    }

    /// Returns the record's end with its padding, given the position after its last byte.
    #[inline]
    pub(super) fn padded_end(&self, last: Lsn, segment_size: SegmentSize) -> Lsn {
        let mask = match (self.rmid, self.info) {
            (RM_XLOG_ID, XLOG_SWITCH) => segment_size.bytes() - 1,
            _ => MAXIMUM_ALIGNOF as u64 - 1,
        };
        Lsn((last + mask).0 & !mask)
    }

    #[inline]
    pub(super) fn ending_at(self, end: Lsn) -> Self {
        Self { end, ..self }
    }

    /// Whether it can matter to decoding for more than its xid. Index records cannot.
    #[inline]
    pub fn is_relevant(&self) -> bool {
        self.rmid <= RM_HEAP_ID || self.rmid == RM_LOGICALMSG_ID
    }

    #[cold]
    pub(super) fn unexpected_layout(self, major: Major) -> InvalidWal {
        let Self { rmid, info, .. } = self;
        let problem = format_args!(
            "the record (resource manager {rmid}, type {info:#04X}) is not laid out as in \
             PostgreSQL {major}"
        );
        InvalidWal::new(self.lsn, problem)
    }

    #[inline(always)]
    pub fn body(&self, major: Major) -> Result<Body<'a>, InvalidWal> {
        decode_body(self.payload, major).ok_or_else(|| {
            InvalidWal::new(self.lsn, "the record's parts do not add up to its size")
        })
    }
}

#[cold]
fn wrong_crc(lsn: Lsn, crc: u32, stored: u32) -> InvalidWal {
    InvalidWal::new(
        lsn,
        format_args!("the record's CRC is {crc:08X}, not {stored:08X}"),
    )
}

#[cold]
fn wrong_prev_link(lsn: Lsn, xl_prev: Lsn, previous: Lsn) -> InvalidWal {
    InvalidWal::new(
        lsn,
        format_args!("the record follows one at {xl_prev}, not {previous}"),
    )
}

/// Returns what `xl_crc` should be, for a record that has at least its header.
pub fn record_crc(record: &[u8]) -> u32 {
    checksum(&record[size_of::<XLogRecord>()..], &record[..XL_CRC])
}

/// Returns the CRC-32C of `payload` and then `header`, without the cost of a streaming digest.
/// Four 0xFF bytes zero the second CRC's state. XORing the first's into the next four resumes it.
#[inline]
fn checksum(payload: &[u8], header: &[u8]) -> u32 {
    let state = !crc_fast::crc32_iscsi(payload);
    let mut rest = [0xFF; 4 + XL_CRC];
    rest[4..].copy_from_slice(header);
    let first = u32::from_le_bytes([header[0], header[1], header[2], header[3]]) ^ state;
    rest[..8].copy_from_slice(&(u64::from(first) << 32 | 0xFFFF_FFFF).to_le_bytes());
    crc_fast::crc32_iscsi(&rest)
}

/// A [`RelFile`] borrowed from a record, which is cheaper to pass around than a copy.
type RawFile<'a> = &'a [u8; size_of::<RelFile>()];

/// What follows a record's header, as `DecodedXLogRecord` has it.
#[derive(Clone, Copy, Debug)]
pub struct Body<'a> {
    /// The replication origin of the session that wrote it, or zero.
    pub record_origin: u16,
    /// The top-level transaction, on the first record of each subtransaction.
    pub toplevel_xid: Option<Xid>,
    pub(super) main_data: &'a [u8],
    /// The file, number and data of the block with the lowest id. All of a heap record's blocks are
    /// in that file.
    pub(super) first_block: Option<(RawFile<'a>, BlockNumber, &'a [u8])>,
    blocks: Blocks<'a>,
    has_images: bool,
}

impl<'a> Body<'a> {
    pub fn blocks(&self) -> impl Iterator<Item = BlockRef<'a>> + use<'a> {
        self.blocks
    }

    /// Returns the blocks of the main fork that come with an image.
    #[inline]
    pub fn images(&self) -> impl Iterator<Item = BlockRef<'a>> + use<'a> {
        let remaining = if self.has_images {
            self.blocks.remaining
        } else {
            0
        };
        Blocks {
            remaining,
            ..self.blocks
        }
        .filter(|block| block.main_fork && block.image.is_some())
    }

    #[inline]
    pub fn has_images(&self) -> bool {
        self.has_images
    }
}

/// A page that a record changes, as `DecodedBkpBlock` has it.
#[derive(Clone, Copy, Debug)]
pub struct BlockRef<'a> {
    pub id: u8,
    pub file: RelFile,
    pub blkno: BlockNumber,
    /// False for the free space map, the visibility map and the init fork.
    pub main_fork: bool,
    /// The whole page as it is after the change.
    pub image: Option<Image<'a>>,
}

#[derive(Clone, Copy, Debug)]
pub struct Image<'a> {
    header: ImageHeader,
    bytes: &'a [u8],
}

#[derive(Clone, Copy, Debug)]
struct ImageHeader {
    length: u16,
    compression: Compression,
    /// The unused middle of a page is left out.
    hole_offset: u16,
    hole_length: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Compression {
    None,
    Pglz,
    Lz4,
    Zstd,
}

impl Image<'_> {
    /// Returns the page, as `RestoreBlockImage` does, or `None` if the image is malformed.
    pub fn restore(&self) -> Option<[u8; PAGE_SIZE]> {
        let mut page = [0; PAGE_SIZE];
        let hole_offset = usize::from(self.header.hole_offset);
        let hole_length = usize::from(self.header.hole_length);
        let size = PAGE_SIZE.checked_sub(hole_length)?;
        let packed = &mut page[..size];
        let written = match self.header.compression {
            Compression::None => {
                packed
                    .get_mut(..self.bytes.len())?
                    .copy_from_slice(self.bytes);
                self.bytes.len()
            }
            Compression::Pglz => pglz_decompress(self.bytes, packed).map(|()| size)?,
            Compression::Lz4 => lz4_flex::block::decompress_into(self.bytes, packed).ok()?,
            Compression::Zstd => zstd::bulk::decompress_to_buffer(self.bytes, packed).ok()?,
        };
        if written != size || hole_offset > size {
            return None;
        }
        page.copy_within(hole_offset..size, hole_offset + hole_length);
        page[hole_offset..][..hole_length].fill(0);
        Some(page)
    }
}

/// Follows `DecodeXLogRecord`: all the headers come first, then each block's image and data, and
/// then the main data.
#[inline(always)]
fn decode_body(payload: &[u8], major: Major) -> Option<Body<'_>> {
    let (mut record_origin, mut toplevel_xid, mut first, mut file) = (0, None, None, None);
    let (mut input, mut block_bytes, mut main_data_len) = (payload, 0, 0);
    let (mut block_count, mut has_images) = (0, false);
    while input.len() > block_bytes + main_data_len {
        if *input.first()? <= XLR_MAX_BLOCK_ID {
            let header = BlockHeader::take(&mut input, file, major)?;
            file = Some(header.file);
            block_bytes += header.content_size();
            block_count += 1;
            has_images |= header.image.is_some();
            if block_count == 1 {
                let data = block_bytes - usize::from(header.data_length)..block_bytes;
                first = Some((header.file, header.blkno, data));
            }
            continue;
        }
        match take(&mut input)? {
            XLR_BLOCK_ID_DATA_SHORT => main_data_len = take::<u8>(&mut input)?.into(),
            XLR_BLOCK_ID_DATA_LONG => main_data_len = take::<u32>(&mut input)? as usize,
            XLR_BLOCK_ID_ORIGIN => record_origin = take(&mut input)?,
            XLR_BLOCK_ID_TOPLEVEL_XID => toplevel_xid = Some(take(&mut input)?),
            _ => return None,
        }
    }
    let (contents, main_data) = input.split_at_checked(block_bytes)?;
    (main_data.len() == main_data_len).then_some(Body {
        record_origin,
        toplevel_xid,
        main_data,
        has_images,
        first_block: first.and_then(|(file, blkno, data)| Some((file, blkno, contents.get(data)?))),
        blocks: Blocks {
            remaining: block_count,
            headers: payload,
            contents,
            file: None,
            major,
        },
    })
}

#[derive(Clone, Copy, Debug)]
struct Blocks<'a> {
    remaining: usize,
    headers: &'a [u8],
    contents: &'a [u8],
    file: Option<RawFile<'a>>,
    major: Major,
}

impl<'a> Iterator for Blocks<'a> {
    type Item = BlockRef<'a>;

    fn next(&mut self) -> Option<BlockRef<'a>> {
        self.remaining = self.remaining.checked_sub(1)?;
        let header = BlockHeader::take(&mut self.headers, self.file, self.major)?;
        self.file = Some(header.file);
        let content = self.contents.split_off(..header.content_size())?;
        let bytes = &content[..content.len() - usize::from(header.data_length)];
        Some(BlockRef {
            id: header.id,
            file: transmute!(*header.file),
            blkno: header.blkno,
            main_fork: header.main_fork,
            image: header.image.map(|header| Image { header, bytes }),
        })
    }
}

/// An `XLogRecordBlockHeader`, with the optional parts that follow it.
#[derive(Clone, Copy)]
pub struct BlockHeader<'a> {
    id: u8,
    pub file: RawFile<'a>,
    blkno: BlockNumber,
    main_fork: bool,
    image: Option<ImageHeader>,
    data_length: u16,
}

impl<'a> BlockHeader<'a> {
    /// `previous` is the file of the block before, which `BKPBLOCK_SAME_REL` refers to.
    #[inline(always)]
    pub fn take(input: &mut &'a [u8], previous: Option<RawFile<'a>>, major: Major) -> Option<Self> {
        let header: XLogRecordBlockHeader = take(input)?;
        Some(Self {
            id: header.id,
            data_length: header.data_length,
            main_fork: i32::from(header.fork_flags & BKPBLOCK_FORK_MASK) == MAIN_FORKNUM,
            image: match header.fork_flags & BKPBLOCK_HAS_IMAGE {
                0 => None,
                _ => Some(ImageHeader::take(input, major)?),
            },
            file: match header.fork_flags & BKPBLOCK_SAME_REL {
                0 => input.split_off(..size_of::<RelFile>())?.try_into().ok()?,
                _ => previous?,
            },
            blkno: take(input)?,
        })
    }

    pub fn has_compressed_image(&self) -> bool {
        (self.image).is_some_and(|image| image.compression != Compression::None)
    }

    /// Returns the size of its image and its data.
    #[inline]
    pub fn content_size(&self) -> usize {
        usize::from(self.data_length) + self.image.map_or(0, |image| usize::from(image.length))
    }
}

impl ImageHeader {
    fn take(input: &mut &[u8], major: Major) -> Option<Self> {
        let header: XLogRecordBlockImageHeader = take(input)?;
        let has = |flag| header.bimg_info & flag != 0;
        let compression = match major.has(feature::BKPIMAGE_COMPRESSION_METHODS) {
            false if has(BKPIMAGE_IS_COMPRESSED) => Compression::Pglz,
            true if has(BKPIMAGE_COMPRESS_PGLZ) => Compression::Pglz,
            true if has(BKPIMAGE_COMPRESS_LZ4) => Compression::Lz4,
            true if has(BKPIMAGE_COMPRESS_ZSTD) => Compression::Zstd,
            _ => Compression::None,
        };
        Some(Self {
            length: header.length,
            compression,
            hole_offset: header.hole_offset,
            hole_length: match (has(BKPIMAGE_HAS_HOLE), compression) {
                (false, _) => 0,
                (true, Compression::None) => (PAGE_SIZE as u16).saturating_sub(header.length),
                // An `XLogRecordBlockCompressHeader`.
                (true, _) => take(input)?,
            },
        })
    }
}
