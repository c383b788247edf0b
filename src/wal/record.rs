//! The parts that every record has: a header, block references and main data.

use nom::Parser;
use nom::number::complete::{le_u8, le_u16, le_u32};

use super::{InvalidWal, Lsn, Major, PAGE_SIZE, Parsed, RelFile, SegmentSize, Xid, field};

pub(super) const RECORD_HEADER: usize = 24;
const CRC_OFFSET: usize = 20;

/// The resource managers whose records waltee reads.
pub(super) mod manager {
    pub const XLOG: u8 = 0;
    pub const XACT: u8 = 1;
    pub const STORAGE: u8 = 2;
    pub const DATABASE: u8 = 4;
    pub const MULTIXACT: u8 = 6;
    pub const RELMAP: u8 = 7;
    pub const STANDBY: u8 = 8;
    pub const HEAP2: u8 = 9;
    pub const HEAP: u8 = 10;
    pub const MESSAGE: u8 = 21;
}

/// A whole record whose CRC is right.
#[derive(Clone, Copy, Debug)]
pub struct Record<'a> {
    pub lsn: Lsn,
    /// Where the next record or page starts.
    pub end: Lsn,
    /// The transaction or subtransaction that wrote it, if any.
    pub xid: Xid,
    pub(super) manager: u8,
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
        let header: Parsed<_> =
            (le_u32, field::xid, field::lsn, le_u8, le_u8, le_u16, le_u32).parse(bytes);
        let (payload, (_size, xid, back, info, manager, _padding, stored)) =
            header.map_err(|_| InvalidWal::new(lsn, "the record's header is cut short"))?;
        let crc = checksum(payload, &bytes[..CRC_OFFSET]);
        if crc != stored {
            return Err(wrong_crc(lsn, crc, stored));
        }
        if let Some(previous) = previous.filter(|&previous| previous != back) {
            return Err(wrong_link(lsn, back, previous));
        }
        Ok(Self {
            lsn,
            end: lsn,
            xid,
            manager,
            info: info & 0xF0,
            payload,
        })
    }

    /// The record's end, given the position after its last byte.
    #[inline]
    pub(super) fn end_given(&self, last: Lsn, segment_size: SegmentSize) -> Lsn {
        const SWITCH: u8 = 0x40;
        let mask = match (self.manager, self.info) {
            (manager::XLOG, SWITCH) => segment_size.bytes() - 1,
            _ => 7,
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
        self.manager <= manager::HEAP || self.manager == manager::MESSAGE
    }

    #[cold]
    pub(super) fn misshapen(self, major: Major) -> InvalidWal {
        let Self { manager, info, .. } = self;
        let problem = format_args!(
            "the record (manager {manager}, type {info:#04X}) is not laid out as in \
             PostgreSQL {major}"
        );
        InvalidWal::new(self.lsn, problem)
    }

    #[inline(always)]
    pub fn body(&self, major: Major) -> Result<Body<'a>, InvalidWal> {
        body(self.payload, major)
            .map_err(|_| InvalidWal::new(self.lsn, "the record's parts do not add up to its size"))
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
fn wrong_link(lsn: Lsn, back: Lsn, previous: Lsn) -> InvalidWal {
    InvalidWal::new(
        lsn,
        format_args!("the record follows one at {back}, not {previous}"),
    )
}

/// The CRC-32C of `payload` and then `header`, without the cost of setting up a digest. Four bytes
/// of ones cancel the initial state, and to go on from a state is to mix it into the next four.
#[inline]
fn checksum(payload: &[u8], header: &[u8]) -> u32 {
    let state = !crc_fast::crc32_iscsi(payload);
    let mut rest = [0xFF; 4 + CRC_OFFSET];
    rest[4..].copy_from_slice(header);
    let first = u32::from_le_bytes([header[0], header[1], header[2], header[3]]) ^ state;
    rest[..8].copy_from_slice(&(u64::from(first) << 32 | 0xFFFF_FFFF).to_le_bytes());
    crc_fast::crc32_iscsi(&rest)
}

/// A [`RelFile`] where it lies in a record, which is cheaper to pass on.
type FileName<'a> = &'a [u8; 12];

/// What follows a record's header.
#[derive(Clone, Copy, Debug)]
pub struct Body<'a> {
    /// The replication origin of the session that wrote it, or zero.
    pub origin: u16,
    /// The top-level transaction, on the first record of each subtransaction.
    pub top_xid: Option<Xid>,
    pub(super) main: &'a [u8],
    /// The file, number and data of the block with the lowest id. All of a heap record's blocks are
    /// in that file.
    pub(super) first: Option<(FileName<'a>, u32, &'a [u8])>,
    blocks: Blocks<'a>,
    has_images: bool,
}

impl<'a> Body<'a> {
    pub fn blocks(&self) -> impl Iterator<Item = Block<'a>> + use<'a> {
        self.blocks
    }

    /// The blocks of the main fork that come with an image.
    #[inline]
    pub fn images(&self) -> impl Iterator<Item = Block<'a>> + use<'a> {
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

/// A page that a record changes.
#[derive(Clone, Copy, Debug)]
pub struct Block<'a> {
    pub id: u8,
    pub file: RelFile,
    pub number: u32,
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
    size: u16,
    compression: Compression,
    /// The unused middle of a page is left out.
    hole_offset: u16,
    hole_size: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Compression {
    None,
    Pglz,
    Lz4,
    Zstd,
}

impl Image<'_> {
    /// The page, or `None` if the image does not unpack to one.
    pub fn restore(&self) -> Option<[u8; PAGE_SIZE]> {
        let mut page = [0; PAGE_SIZE];
        let hole_offset = usize::from(self.header.hole_offset);
        let hole_size = usize::from(self.header.hole_size);
        let size = PAGE_SIZE.checked_sub(hole_size)?;
        let packed = &mut page[..size];
        let written = match self.header.compression {
            Compression::None => {
                packed
                    .get_mut(..self.bytes.len())?
                    .copy_from_slice(self.bytes);
                self.bytes.len()
            }
            Compression::Pglz => pglz::decompress_into(self.bytes, packed, true)?,
            Compression::Lz4 => lz4_flex::block::decompress_into(self.bytes, packed).ok()?,
            Compression::Zstd => zstd::bulk::decompress_to_buffer(self.bytes, packed).ok()?,
        };
        if written != size || hole_offset > size {
            return None;
        }
        page.copy_within(hole_offset..size, hole_offset + hole_size);
        page[hole_offset..][..hole_size].fill(0);
        Some(page)
    }
}

const MAX_BLOCK_ID: u8 = 32;
const TOP_XID: u8 = 252;
const ORIGIN: u8 = 253;
const LONG_MAIN: u8 = 254;
const SHORT_MAIN: u8 = 255;

/// All the headers come first, then each block's image and data, then the main data.
#[inline(always)]
fn body(payload: &[u8], major: Major) -> Result<Body<'_>, nom::Err<()>> {
    let (mut origin, mut top_xid, mut first, mut file) = (0, None, None, None);
    let (mut input, mut block_bytes, mut main_size) = (payload, 0, 0);
    let (mut block_count, mut has_images) = (0, false);
    while input.len() > block_bytes + main_size {
        let (rest, id) = le_u8(input)?;
        match id {
            ..=MAX_BLOCK_ID => {
                let header;
                (input, header) = block_header(input, file, major)?;
                file = Some(header.file);
                block_bytes += header.content_size();
                block_count += 1;
                has_images |= header.image.is_some();
                if block_count == 1 {
                    first = Some((
                        header.file,
                        header.number,
                        block_bytes - usize::from(header.data_size)..block_bytes,
                    ));
                }
            }
            SHORT_MAIN => (input, main_size) = le_u8.map(usize::from).parse(rest)?,
            LONG_MAIN => (input, main_size) = le_u32.map(|size| size as usize).parse(rest)?,
            ORIGIN => (input, origin) = le_u16(rest)?,
            TOP_XID => (input, top_xid) = field::xid.map(Some).parse(rest)?,
            _ => return Err(nom::Err::Error(())),
        }
    }
    let (main, contents) = field::bytes(input, block_bytes)?;
    if main.len() != main_size {
        return Err(nom::Err::Error(()));
    }
    Ok(Body {
        origin,
        top_xid,
        main,
        has_images,
        first: first.and_then(|(file, number, data)| Some((file, number, contents.get(data)?))),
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
    file: Option<FileName<'a>>,
    major: Major,
}

impl<'a> Iterator for Blocks<'a> {
    type Item = Block<'a>;

    fn next(&mut self) -> Option<Block<'a>> {
        self.remaining = self.remaining.checked_sub(1)?;
        let (header, block);
        (self.headers, header) = block_header(self.headers, self.file, self.major).ok()?;
        (self.contents, block) = header.with_content(self.contents)?;
        self.file = Some(header.file);
        Some(block)
    }
}

#[derive(Clone, Copy)]
struct BlockHeader<'a> {
    id: u8,
    file: FileName<'a>,
    number: u32,
    main_fork: bool,
    image: Option<ImageHeader>,
    data_size: u16,
}

impl BlockHeader<'_> {
    #[inline]
    fn content_size(&self) -> usize {
        usize::from(self.data_size) + self.image.map_or(0, |image| usize::from(image.size))
    }

    #[inline]
    fn with_content(self, contents: &[u8]) -> Option<(&[u8], Block<'_>)> {
        let (content, rest) = contents.split_at_checked(self.content_size())?;
        let bytes = &content[..content.len() - usize::from(self.data_size)];
        let block = Block {
            id: self.id,
            file: RelFile::from_bytes(self.file),
            number: self.number,
            main_fork: self.main_fork,
            image: self.image.map(|header| Image { header, bytes }),
        };
        Some((rest, block))
    }
}

#[inline(always)]
fn block_header<'a>(
    input: &'a [u8],
    last: Option<FileName<'a>>,
    major: Major,
) -> Parsed<'a, BlockHeader<'a>> {
    const FORK: u8 = 0x0F;
    const HAS_IMAGE: u8 = 0x10;
    const SAME_FILE: u8 = 0x80;
    let (input, (id, flags, data_size)) = (le_u8, le_u8, le_u16).parse(input)?;
    let (input, image) = match flags & HAS_IMAGE {
        0 => (input, None),
        _ => image_header(input, major).map(|(rest, header)| (rest, Some(header)))?,
    };
    let (input, file) = match flags & SAME_FILE {
        0 => field::array(input)?,
        _ => (input, last.ok_or(nom::Err::Error(()))?),
    };
    let (input, number) = le_u32(input)?;
    let header = BlockHeader {
        id,
        file,
        number,
        main_fork: flags & FORK == 0,
        image,
        data_size,
    };
    Ok((input, header))
}

fn image_header(input: &[u8], major: Major) -> Parsed<'_, ImageHeader> {
    const HAS_HOLE: u8 = 0x01;
    let (input, (size, hole_offset, flags)) = (le_u16, le_u16, le_u8).parse(input)?;
    let compression = match major {
        Major::V14 if flags & 0x02 != 0 => Compression::Pglz,
        Major::V14 => Compression::None,
        _ if flags & 0x04 != 0 => Compression::Pglz,
        _ if flags & 0x08 != 0 => Compression::Lz4,
        _ if flags & 0x10 != 0 => Compression::Zstd,
        _ => Compression::None,
    };
    let (input, hole_size) = match (flags & HAS_HOLE, compression) {
        (0, _) => (input, 0),
        (_, Compression::None) => (input, (PAGE_SIZE as u16).saturating_sub(size)),
        _ => le_u16(input)?,
    };
    let header = ImageHeader {
        size,
        compression,
        hole_offset,
        hole_size,
    };
    Ok((input, header))
}
