//! Where the fields of a record's headers lie (`access/xlogrecord.h`).
//!
//! Records that do the same thing to the same file differ in their headers only by a few numbers.
//! With those zeroed, the headers are a template that is sent once.

use std::ops::Range;

use smallvec::SmallVec;

use super::model::{Context, context};
use crate::wal::headers::*;
use crate::wal::{BlockHeader, Major, RelFile};

pub const RECORD_HEADER: usize = size_of::<XLogRecord>();
/// More than the headers of a record with the most blocks.
pub const LONGEST_HEADERS: usize = 1024;

/// A little-endian number in a record.
#[derive(Clone, Copy, Default)]
pub struct Field {
    at: u16,
    width: u8,
}

impl Field {
    pub const fn new(at: usize, width: usize) -> Self {
        Self {
            at: at as u16,
            width: width as u8,
        }
    }

    #[inline]
    fn range(self) -> Range<usize> {
        usize::from(self.at)..usize::from(self.at) + usize::from(self.width)
    }

    #[inline]
    pub fn get(self, record: &[u8]) -> usize {
        let bytes = record[self.range()].iter().rev();
        bytes.fold(0, |number, &byte| number << 8 | usize::from(byte))
    }

    #[inline]
    pub fn set(self, record: &mut [u8], number: usize) {
        for (to, byte) in record[self.range()].iter_mut().zip(number.to_le_bytes()) {
            *to = byte;
        }
    }

    pub fn is_present(self) -> bool {
        self.width > 0
    }
}

/// A field that a record lacks has no width, and reads as zero.
#[derive(Clone, Default)]
pub struct Shape {
    /// Where the headers end.
    pub size: usize,
    pub blocks: SmallVec<[BlockShape; 3]>,
    pub main_data_length: Field,
    pub toplevel_xid: Field,
}

#[derive(Clone, Copy)]
pub struct BlockShape {
    pub id: u8,
    pub file: RelFile,
    pub fork: u8,
    pub blkno: Field,
    pub data_length: Field,
    pub image_length: Field,
    pub hole_offset: Field,
    /// Only a compressed image has it.
    pub hole_length: Field,
    pub is_compressed: bool,
}

impl BlockShape {
    /// Stands for the relation and the fork.
    pub fn context(&self) -> Context {
        let RelFile {
            db_oid, rel_number, ..
        } = self.file;
        context!("file", db_oid.0 as usize, rel_number.0 as usize, self.fork)
    }

    pub fn lengths(&self) -> [Field; 4] {
        [
            self.data_length,
            self.image_length,
            self.hole_offset,
            self.hole_length,
        ]
    }
}

impl Shape {
    /// Parses a whole record, or a template, which is one with nothing after its headers.
    #[inline]
    pub fn parse(record: &[u8], major: Major) -> Option<Self> {
        let (mut input, mut shape) = (record.get(RECORD_HEADER..)?, Self::default());
        let (mut contents, mut file) = (0, None);
        while input.len() > contents {
            let at = record.len() - input.len();
            if at > LONGEST_HEADERS - 32 {
                return None;
            }
            let (field, width) = match input[0] {
                XLR_BLOCK_ID_DATA_SHORT => (&mut shape.main_data_length, 1),
                XLR_BLOCK_ID_DATA_LONG => (&mut shape.main_data_length, 4),
                XLR_BLOCK_ID_TOPLEVEL_XID => (&mut shape.toplevel_xid, 4),
                XLR_BLOCK_ID_ORIGIN => (&mut Field::default(), 2),
                ..=XLR_MAX_BLOCK_ID => {
                    let header = BlockHeader::take(&mut input, file, major)?;
                    let end = record.len() - input.len();
                    shape.blocks.push(block_shape(&header, &record[..end], at));
                    contents += header.content_size();
                    file = Some(header.file);
                    continue;
                }
                _ => return None,
            };
            input = input.get(1 + width..)?;
            if std::mem::replace(field, Field::new(at + 1, width)).is_present() {
                return None;
            }
            if record[at] >= XLR_BLOCK_ID_DATA_LONG {
                contents += shape.main_data_length.get(record);
            }
        }
        shape.size = record.len() - input.len();
        (input.len() == contents).then_some(shape)
    }

    /// Returns the fields in which records of one template differ, after the fixed header.
    pub fn fields(&self) -> impl Iterator<Item = Field> {
        let blocks = self.blocks.iter();
        let of_blocks = blocks.flat_map(|it| it.lengths().into_iter().chain([it.blkno]));
        of_blocks.chain([self.main_data_length, self.toplevel_xid])
    }
}

/// `header` lies from `at` to the end of `record`.
#[inline]
fn block_shape(header: &BlockHeader, record: &[u8], at: usize) -> BlockShape {
    let image = at + size_of::<XLogRecordBlockHeader>();
    let of_image = |at, present| match present {
        true => Field::new(at, 2),
        // Its place may lie past the end of a template.
        false => Field::default(),
    };
    let is_compressed = header.has_compressed_image();
    let has_hole = is_compressed && record[image + 4] & BKPIMAGE_HAS_HOLE != 0;
    let has_image = record[at + 1] & BKPBLOCK_HAS_IMAGE != 0;
    BlockShape {
        id: record[at],
        file: zerocopy::transmute!(*header.file),
        fork: record[at + 1] & BKPBLOCK_FORK_MASK,
        blkno: Field::new(record.len() - size_of::<BlockNumber>(), 4),
        data_length: Field::new(at + 2, 2),
        image_length: of_image(image, has_image),
        hole_offset: of_image(image + 2, has_image),
        hole_length: of_image(image + size_of::<XLogRecordBlockImageHeader>(), has_hole),
        is_compressed,
    }
}
