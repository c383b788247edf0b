//! One record, coded against the last of its kind.
//!
//! Its length, `xl_prev` and CRC are not sent, since the other end can compute them.

use std::mem::offset_of;
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::cache::{PageCache, PageId, Slot};
use super::image::{self, Expected};
use super::journal::{Change, Journal, Logged, Tid, tid};
use super::model::{Context, Undecodable, context, table};
use super::page::{Items, Page};
use super::range::Coder;
use super::shape::{BlockShape, Field, LONGEST_HEADERS, RECORD_HEADER, Shape};
use super::value::{Effort, Values};
use crate::wal::headers::*;
use crate::wal::{Lsn, Major, PAGE_SIZE, Xid, record_crc};

/// Enough for an image of each block that a record can have. A longer one passes through.
pub const LONGEST_RECORD: usize = 288 << 10;
/// When there are this many templates, all are forgotten.
const KINDS: usize = 2048;
const FILES: usize = 1 << 10;
/// After an image that the model found mostly new, so many of its file are taken to be alike.
const RESPITE: u8 = 31;

const XL_TOT_LEN: Field = Field::new(offset_of!(XLogRecord, xl_tot_len), 4);
const XL_XID: Field = Field::new(offset_of!(XLogRecord, xl_xid), 4);
const XL_PREV: Field = Field::new(offset_of!(XLogRecord, xl_prev), 8);
const XL_CRC: Field = Field::new(offset_of!(XLogRecord, xl_crc), 4);

/// The records that share a template.
struct Kind {
    template: Vec<u8>,
    shape: Shape,
    rmid: u8,
    info: u8,
    /// Stands for what is done, and to which file.
    context: Context,
}

/// How many page images were coded, and how many of them against a cached page.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Images {
    pub all: u64,
    pub cached: u64,
}

/// Where a block's image and data lie in a record.
struct Block<'a> {
    shape: &'a BlockShape,
    id: PageId,
    blkno: BlockNumber,
    image: Range<usize>,
    data: Range<usize>,
}

pub struct Records<C> {
    pub values: Values<C>,
    pub images: Images,
    kinds: Vec<Arc<Kind>>,
    /// The encoder's index of `kinds`.
    numbers: FxHashMap<Vec<u8>, usize>,
    magic: u16,
    major: Major,
    journal: Journal,
    last_kind: Context,
    last_lsn: Lsn,
    last_xid: u32,
    /// The newest tuple, to which the index entries that follow point.
    last_tid: Tid,
    last_blocks: Box<[BlockNumber; FILES]>,
    /// For each file, how many more images [`Effort::Fast`] passes through unless they are cached.
    respites: Box<[u8; FILES]>,
    template: Vec<u8>,
    expected: Items,
    /// An image with its hole, and the cached page.
    pages: Box<[Page; 2]>,
}

impl<C: Coder> Records<C> {
    pub fn new() -> Self {
        Self {
            values: Values::new(),
            images: Images::default(),
            kinds: Vec::new(),
            numbers: FxHashMap::default(),
            magic: 0,
            major: Major::NEWEST,
            journal: Journal::new(),
            last_kind: Context::default(),
            last_lsn: Lsn::ZERO,
            last_xid: 0,
            last_tid: Tid::default(),
            last_blocks: table(),
            respites: table(),
            template: Vec::new(),
            expected: Items::default(),
            pages: Box::new([[0; PAGE_SIZE]; 2]),
        }
    }

    pub fn last_kind(&self) -> Context {
        self.last_kind
    }

    /// Parses headers as the major with this `XLOG_PAGE_MAGIC` writes them, or else as the newest.
    /// The templates go when the magic changes, since the two ends may not know the same majors.
    pub fn set_magic(&mut self, magic: u16) {
        if std::mem::replace(&mut self.magic, magic) != magic {
            let major = Major::decoded().find(|it| it.page_magic() == Some(magic));
            self.major = major.unwrap_or(Major::NEWEST);
            self.forget_kinds();
        }
    }

    /// Returns the shape of a record, if [`Self::code`] would give it back as it is.
    pub fn understand(&self, record: &[u8]) -> Option<Shape> {
        let shape = Shape::parse(record, self.major)?;
        let is_sound = |block: &BlockShape| block.is_compressed || hole(block, record).is_some();
        (XL_CRC.get(record) == record_crc(record) as usize && shape.blocks.iter().all(is_sound))
            .then_some(shape)
    }

    /// Codes the record at `lsn`. An encoder is given it with its shape, and a decoder fills it in.
    pub fn code(
        &mut self,
        lsn: Lsn,
        record: &mut Vec<u8>,
        shape: Option<&Shape>,
        cache: &mut dyn PageCache,
    ) -> Result<(), Undecodable> {
        let kind = self.kind(record, shape)?;
        if !C::ENCODES {
            record.clone_from(&kind.template);
        }
        let xid = self.xids(&kind, record);
        self.previous(lsn, record);
        let (blocks, main_data) = self.headers(&kind, record)?;
        record.resize(main_data.end, 0);

        let is_heap = kind.rmid == RM_HEAP_ID;
        let operation = kind.info & XLOG_HEAP_OPMASK;
        let expected = match operation {
            XLOG_HEAP_DELETE | XLOG_HEAP_UPDATE | XLOG_HEAP_HOT_UPDATE | XLOG_HEAP_LOCK
                if is_heap =>
            {
                &xid.0.to_le_bytes()[..]
            }
            _ => &[],
        };
        let context = context!("main data" in kind.context);
        self.values
            .code(context, expected, &mut record[main_data.clone()]);
        for block in &blocks {
            self.data(&kind, block, &mut record[block.data.clone()]);
            let logged = Logged::last(&self.values.history, block.data.len());
            self.note(
                &kind,
                xid,
                &blocks,
                block,
                &record[main_data.clone()],
                logged,
            );
            if block.shape.is_compressed {
                self.values
                    .model
                    .coder
                    .verbatim(&mut record[block.image.clone()]);
            } else if block.shape.image_length.is_present() {
                self.image(block, record, cache)?;
            }
        }
        if !C::ENCODES {
            XL_TOT_LEN.set(record, main_data.end);
            let crc = record_crc(record);
            XL_CRC.set(record, crc as usize);
        }
        Ok(())
    }

    /// Codes which template the record has, and the template itself if it is new.
    fn kind(&mut self, record: &[u8], shape: Option<&Shape>) -> Result<Arc<Kind>, Undecodable> {
        if self.kinds.len() == KINDS {
            self.forget_kinds();
        }
        let (model, template) = (&mut self.values.model, &mut self.template);
        let known = shape.and_then(|shape| {
            template.clear();
            template.extend_from_slice(&record[..shape.size]);
            let fields = shape.fields().chain([XL_TOT_LEN, XL_XID, XL_PREV, XL_CRC]);
            fields.for_each(|field| field.set(template, 0));
            self.numbers.get(template)
        });
        let number = known.map_or(0, |number| number + 1);
        let kind = match model
            .number(context!("kind" in self.last_kind), number)
            .checked_sub(1)
        {
            Some(number) => self.kinds.get(number).cloned(),
            None => {
                let size =
                    model.bounded(context!("template size"), template.len(), LONGEST_HEADERS)?;
                template.resize(size, 0);
                self.values.code(context!("template"), &[], template);
                if C::ENCODES {
                    self.numbers.insert(template.clone(), self.kinds.len());
                }
                let kind = Kind::new(template.clone(), self.major).map(Arc::new);
                self.kinds.extend(kind.clone());
                kind
            }
        };
        let kind = kind.ok_or(Undecodable::Malformed)?;
        self.last_kind = kind.context;
        Ok(kind)
    }

    fn forget_kinds(&mut self) {
        self.kinds.clear();
        self.numbers.clear();
    }

    /// Codes the record's xid, which it returns, and that of its top-level transaction.
    fn xids(&mut self, kind: &Kind, record: &mut [u8]) -> Xid {
        let (model, mut xid) = (&mut self.values.model, XL_XID.get(record) as u32);
        if model.flag(context!("has xid" in kind.context), xid != 0) {
            xid = model.offset(context!("xid" in kind.context), self.last_xid, xid);
            self.last_xid = xid;
        }
        XL_XID.set(record, xid as usize);
        let field = kind.shape.toplevel_xid;
        if field.is_present() {
            let toplevel = model.offset(context!("toplevel"), xid, field.get(record) as u32);
            field.set(record, toplevel as usize);
        }
        Xid(xid)
    }

    fn previous(&mut self, lsn: Lsn, record: &mut [u8]) {
        let last = std::mem::replace(&mut self.last_lsn, lsn).0 as usize;
        match self
            .values
            .model
            .flag(context!("follows"), XL_PREV.get(record) == last)
        {
            true => XL_PREV.set(record, last),
            false => (self.values.model.coder)
                .verbatim(&mut record[offset_of!(XLogRecord, xl_prev)..][..8]),
        }
    }

    /// Codes the numbers in the headers, and returns where the blocks and the main data lie.
    fn headers<'a>(
        &mut self,
        kind: &'a Kind,
        record: &mut [u8],
    ) -> Result<(SmallVec<[Block<'a>; 3]>, Range<usize>), Undecodable> {
        let (model, mut end) = (&mut self.values.model, kind.shape.size);
        let mut next = |length: usize| {
            end += length;
            end - length..end
        };
        let mut blocks = SmallVec::new();
        for shape in &kind.shape.blocks {
            let context = kind.context.and(shape.id.into());
            for (index, field) in shape.lengths().into_iter().enumerate() {
                if field.is_present() {
                    let context =
                        context!("lengths" in context, index, shape.image_length.is_present());
                    field.set(record, model.number(context, field.get(record)));
                }
            }
            let last = &mut self.last_blocks[shape.context().index(FILES)];
            *last = model.offset(
                context!("block" in context),
                *last,
                shape.blkno.get(record) as u32,
            );
            shape.blkno.set(record, *last as usize);
            blocks.push(Block {
                shape,
                id: PageId::new(shape.file, shape.fork, *last),
                blkno: *last,
                image: next(shape.image_length.get(record)),
                data: next(shape.data_length.get(record)),
            });
        }
        let field = kind.shape.main_data_length;
        if field.is_present() {
            field.set(
                record,
                model.number(context!("main length" in kind.context), field.get(record)),
            );
        }
        let main_data = next(field.get(record));
        (main_data.end <= LONGEST_RECORD)
            .then_some((blocks, main_data))
            .ok_or(Undecodable::Malformed)
    }

    fn data(&mut self, kind: &Kind, block: &Block, data: &mut [u8]) {
        let expected = if kind.adds_index_tuple() {
            &self.last_tid[..]
        } else {
            &[]
        };
        let context = context!("data" in kind.context, block.shape.id);
        self.values.code(context, expected, data);
    }

    /// Notes in the journal what the record does to one of its blocks.
    fn note(
        &mut self,
        kind: &Kind,
        xid: Xid,
        blocks: &[Block],
        block: &Block,
        mut main_data: &[u8],
        logged: Logged,
    ) -> Option<()> {
        let (journal, id) = (&mut self.journal, block.shape.id);
        let mut note = |offnum, change| journal.note(block.id, offnum, change);
        let (is_first, is_whole) = (id == 0, !block.data.is_empty());
        if kind.adds_index_tuple() && is_first && is_whole {
            note(take(&mut main_data)?, Change::IndexTuple(logged));
        }
        if kind.rmid != RM_HEAP_ID || i32::from(block.shape.fork) != MAIN_FORKNUM {
            return None;
        }
        let operation = kind.info & XLOG_HEAP_OPMASK;
        let set_xmax = |xmax, infobits, next| Change::Xmax {
            xmax,
            infobits,
            next,
            is_hot: operation == XLOG_HEAP_HOT_UPDATE,
        };
        let (offnum, is_whole) = match operation {
            XLOG_HEAP_INSERT => (take::<xl_heap_insert>(&mut main_data)?.offnum, is_whole),
            XLOG_HEAP_UPDATE | XLOG_HEAP_HOT_UPDATE => {
                let update: xl_heap_update = take(&mut main_data)?;
                // The old tuple is on block 1, unless it is on the new one's page.
                if id == u8::from(blocks.iter().any(|it| it.shape.id == 1)) {
                    let next = Some(tid(blocks.first()?.blkno, update.new_offnum));
                    note(
                        update.old_offnum,
                        set_xmax(update.old_xmax, update.old_infobits_set, next),
                    );
                }
                let from_old = XLH_UPDATE_PREFIX_FROM_OLD | XLH_UPDATE_SUFFIX_FROM_OLD;
                (update.new_offnum, is_whole && update.flags & from_old == 0)
            }
            // `xl_heap_lock` is laid out as `xl_heap_delete` is.
            XLOG_HEAP_DELETE | XLOG_HEAP_LOCK => {
                let delete: xl_heap_delete = take(&mut main_data)?;
                note(
                    delete.offnum,
                    set_xmax(delete.xmax, delete.infobits_set, None),
                );
                return None;
            }
            _ => return None,
        };
        if is_first {
            self.last_tid = tid(block.blkno, offnum);
            if is_whole {
                note(offnum, Change::Tuple { xmin: xid, logged });
            }
        }
        Some(())
    }

    /// Codes an image that is not compressed, and puts it in the cache.
    fn image(
        &mut self,
        block: &Block,
        record: &mut [u8],
        cache: &mut dyn PageCache,
    ) -> Result<(), Undecodable> {
        let hole = hole(block.shape, record).ok_or(Undecodable::Malformed)?;
        let (before, after) = record[block.image.clone()].split_at_mut(hole.start);
        let ([page, cached], model) = (&mut *self.pages, &mut self.values.model);
        page[..hole.start].copy_from_slice(before);
        page[hole.clone()].fill(0);
        page[hole.end..].copy_from_slice(after);

        let place = C::ENCODES.then(|| cache.place(block.id)).flatten();
        let held = place.is_some_and(|(slot, agreed)| agreed && cache.read(slot, cached));
        let held = model.flag(context!("held"), held);
        let slot = (held || model.flag(context!("kept"), place.is_some())).then(|| {
            let Slot(number) = place.unwrap_or_default().0;
            Slot(model.number(context!("slot", held), number as usize) as u32)
        });
        if !held {
            cached.fill(0);
        } else if !C::ENCODES && !slot.is_some_and(|slot| cache.read(slot, cached)) {
            return Err(Undecodable::MissingPage);
        }

        let items = &mut self.expected;
        items.load(cached);
        self.journal
            .replay(block.id, block.blkno, &self.values.history, items);
        self.journal.note(block.id, 0, Change::Image);
        let respite = &mut self.respites[block.shape.context().index(FILES)];
        let is_opaque = !held && self.values.effort == Effort::Fast && *respite > 0;
        let written = self.values.model.coder.written();
        let expected = Expected {
            is_opaque,
            page: held.then_some(cached),
            items,
        };
        self.values.marks_all = false;
        image::code(
            &mut self.values,
            block.shape.context(),
            expected,
            page,
            hole.clone(),
        )?;
        self.values.marks_all = true;
        if is_opaque {
            *respite -= 1;
        } else if !held && self.values.model.coder.written() - written > block.image.len() / 16 {
            *respite = RESPITE;
        }
        before.copy_from_slice(&page[..hole.start]);
        after.copy_from_slice(&page[hole.end..]);
        if let Some(slot) = slot {
            cache.write(slot, block.id, page);
        }
        self.images.all += 1;
        self.images.cached += u64::from(held);
        Ok(())
    }
}

impl Kind {
    fn new(template: Vec<u8>, major: Major) -> Option<Self> {
        let shape = Shape::parse(&template, major).filter(|it| it.size == template.len())?;
        let header: XLogRecord = take(&mut &template[..RECORD_HEADER])?;
        let (rmid, info) = (header.xl_rmid, header.xl_info & XLR_RMGR_INFO_MASK);
        let file = shape.blocks.first().map(BlockShape::context);
        Some(Self {
            context: context!("record" in file.unwrap_or_default(), rmid, info),
            template,
            shape,
            rmid,
            info,
        })
    }

    /// Whether its main data is an offset number, and its first block's data a tuple to put there.
    fn adds_index_tuple(&self) -> bool {
        matches!(
            (self.rmid, self.info),
            (
                RM_BTREE_ID,
                XLOG_BTREE_INSERT_LEAF | XLOG_BTREE_INSERT_UPPER
            ) | (RM_HASH_ID, XLOG_HASH_INSERT)
        )
    }
}

/// Returns what an uncompressed image leaves out of its page, if that is within it.
fn hole(block: &BlockShape, record: &[u8]) -> Option<Range<usize>> {
    let (length, offset) = (
        block.image_length.get(record),
        block.hole_offset.get(record),
    );
    (offset <= length && length <= PAGE_SIZE).then(|| offset..offset + PAGE_SIZE - length)
}
