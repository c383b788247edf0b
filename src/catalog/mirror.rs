//! The page mirror: the tuples of the catalogs' files, by their place.
//!
//! A record names the tuple that it deletes only by its place, and may give a new one as a page
//! image or as a difference from the old. The mirror turns such a record into whole tuples. It
//! does not follow pruning: a dead tuple stays until its place is reused, and no record asks for
//! it meanwhile.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::columns::CatalogRow;
use super::kind::Kind;
use super::rows::Class;
use super::tuple::Tuple;
use crate::wal::{
    Body, HeapOp, HeapRecord, MAX_OFFSET, Major, Oid, PAGE_SIZE, RelFile, Xid, page_tuples,
};

/// The tablespace of the shared catalogs.
pub const GLOBAL: Oid = Oid(1664);

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Mirror {
    files: FxHashMap<RelFile, File>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct File {
    /// Not yet known for a file of a database that is being created.
    pub kind: Option<Kind>,
    /// A page's tuples by offset. `None` for a page that was read torn, or is no table's.
    pages: BTreeMap<u32, Option<Vec<Option<Tuple>>>>,
}

/// What one record did to one row.
pub struct Edit {
    pub(super) database: Oid,
    pub(super) kind: Kind,
    pub(super) old: Option<Tuple>,
    pub(super) new: Option<Tuple>,
    pub(super) in_place: bool,
}

impl Mirror {
    #[inline]
    pub fn get(&self, file: RelFile) -> Option<&File> {
        self.files.get(&file)
    }

    /// Follows `file` from here on.
    pub fn track(&mut self, file: RelFile) -> &mut File {
        self.files.entry(file).or_default()
    }

    pub fn forget(&mut self, file: RelFile) {
        self.files.remove(&file);
    }

    pub fn retain(&mut self, mut keep: impl FnMut(RelFile, &File) -> bool) {
        self.files.retain(|&name, file| keep(name, file));
    }

    pub fn names(&self) -> impl Iterator<Item = RelFile> {
        self.files.keys().copied()
    }

    pub fn shorten(&mut self, file: RelFile, pages: u32) {
        if let Some(file) = self.files.get_mut(&file) {
            file.pages.retain(|&page, _| page < pages);
        }
    }

    /// Copies the files of one database and tablespace to another.
    pub fn copy_directory(&mut self, from: (Oid, Oid), (database, tablespace): (Oid, Oid)) {
        let files = self
            .files
            .iter()
            .filter(|(name, _)| (name.database, name.tablespace) == from);
        let copy = |(name, file): (&RelFile, &File)| {
            (
                RelFile {
                    database,
                    tablespace,
                    ..*name
                },
                file.clone(),
            )
        };
        let copies: Vec<_> = files.map(copy).collect();
        self.files.extend(copies);
    }

    /// Takes the images that any record carries of pages in followed files.
    #[inline]
    pub fn take_images(&mut self, body: &Body) -> Result<(), &'static str> {
        for block in body.images() {
            if let (Some(image), Some(file)) = (block.image, self.files.get_mut(&block.file)) {
                let page = image.restore().as_ref().and_then(tuples_of);
                // A file that is only followed in case it is a catalog's may be an index.
                if page.is_none() && file.kind.is_some() {
                    return Err("the image of a catalog's page is malformed");
                }
                file.pages.insert(block.number, page);
            }
        }
        Ok(())
    }

    /// Applies a record whose images have been taken.
    pub fn redo(
        &mut self,
        record: &HeapRecord,
        body: &Body,
        xid: Xid,
        major: Major,
    ) -> Result<Vec<Edit>, &'static str> {
        let Some(file) = self.files.get_mut(&record.file) else {
            return Ok(Vec::new());
        };
        let kind = file.kind;
        let changes = file
            .redo(record, body, xid)
            .ok_or("the record changes a catalog tuple that is not known")?;
        let Some(kind) = kind else {
            return Ok(Vec::new());
        };
        let new_rows = changes.iter().filter_map(|(_, new)| new.as_ref());
        for row in new_rows.filter(|_| kind == Kind::Class) {
            let named = Class::parse(row, major).and_then(|it| catalog_file(&it, record.file));
            if let Some((file, kind)) = named {
                self.track(file).kind = Some(kind);
            }
        }
        let edit = |(old, new)| Edit {
            database: record.file.database,
            kind,
            old,
            new,
            in_place: matches!(record.op, HeapOp::InPlace { .. }),
        };
        Ok(changes.into_iter().map(edit).collect())
    }

    pub fn tuples(&self) -> impl Iterator<Item = &Tuple> {
        self.files.values().flat_map(File::tuples)
    }
}

/// The catalog's file that a row of the `pg_class` in `class_file` names, if it names one. A
/// rewrite fills the new file under a transient row, long before the catalog's own row or the
/// relation map points there.
pub fn catalog_file(row: &Class, class_file: RelFile) -> Option<(RelFile, Kind)> {
    let kind = Kind::with_oid(row.rewrites.unwrap_or(row.id.oid))?;
    let number = row.file.valid().or(row.rewrites.map(|_| row.id.oid))?;
    let file = match kind.is_shared() {
        true => RelFile {
            tablespace: GLOBAL,
            database: Oid::INVALID,
            number,
        },
        false => RelFile {
            number,
            ..class_file
        },
    };
    Some((file, kind))
}

/// A row's old and new tuple.
type Change = (Option<Tuple>, Option<Tuple>);

impl File {
    /// Adds pages as they were read from disk. The last may be cut short, as the file grew.
    pub fn load(&mut self, first_page: u32, bytes: &[u8]) {
        let pages = bytes.as_chunks().0.iter().map(tuples_of);
        self.pages.extend((first_page..).zip(pages));
    }

    /// Every tuple, dead ones too.
    pub fn tuples(&self) -> impl Iterator<Item = &Tuple> {
        self.pages.values().flatten().flatten().flatten()
    }

    pub fn torn_page(&self) -> Option<u32> {
        self.pages
            .iter()
            .find_map(|(&number, page)| page.is_none().then_some(number))
    }

    /// An image shows its page after the change, so the record is then read and not applied.
    fn redo(&mut self, record: &HeapRecord, body: &Body, xid: Xid) -> Option<Vec<Change>> {
        let page = record.page;
        let imaged = |page| body.images().any(|block| block.number == page);
        if record.initializes && !imaged(page) {
            self.pages.insert(page, Some(Vec::new()));
        }
        let whole = |logged| Tuple::logged(xid, &[], logged, &[]);
        let change = match record.op {
            HeapOp::Insert { .. } | HeapOp::MultiInsert { .. } => {
                let mut logged = record.new_tuples();
                let insert = |offset| {
                    let new = self.place(page, offset, imaged(page), || whole(logged.next()?))?;
                    Some((None, Some(new)))
                };
                return record.new_offsets().map(insert).collect();
            }
            HeapOp::Update { new_offset, .. } => {
                let (old_page, old_offset) = record.old_place(body)?;
                let old = self.supersede(old_page, old_offset, xid)?;
                let new = self.place(page, new_offset, imaged(page), || {
                    let (prefix, middle, suffix) = record.difference()?;
                    let values = old.values();
                    let suffix = values.get(values.len().checked_sub(suffix)?..)?;
                    Tuple::logged(xid, values.get(..prefix)?, middle, suffix)
                })?;
                (Some(old), Some(new))
            }
            HeapOp::Delete { offset, .. } => (Some(self.supersede(page, offset, xid)?), None),
            HeapOp::InPlace { offset } => {
                let old = self.slot(page, offset)?.clone()?;
                let new = || Some(old.with_values(record.new_values()));
                (None, Some(self.place(page, offset, imaged(page), new)?))
            }
            HeapOp::Confirm => return None,
        };
        Some(vec![change])
    }

    fn place(
        &mut self,
        page: u32,
        offset: u16,
        imaged: bool,
        tuple: impl FnOnce() -> Option<Tuple>,
    ) -> Option<Tuple> {
        let slot = self.slot(page, offset)?;
        if !imaged {
            *slot = tuple();
        }
        slot.clone()
    }

    fn supersede(&mut self, page: u32, offset: u16, xid: Xid) -> Option<Tuple> {
        let tuple = self.slot(page, offset)?.as_mut()?;
        *tuple = tuple.superseded_by(xid);
        Some(tuple.clone())
    }

    fn slot(&mut self, page: u32, offset: u16) -> Option<&mut Option<Tuple>> {
        let index = usize::from(offset)
            .checked_sub(1)
            .filter(|&index| index < MAX_OFFSET)?;
        let tuples = self.pages.get_mut(&page)?.as_mut()?;
        if tuples.len() <= index {
            tuples.resize(index + 1, None);
        }
        tuples.get_mut(index)
    }
}

/// A page's tuples by offset, or `None` if it is malformed.
fn tuples_of(page: &[u8; PAGE_SIZE]) -> Option<Vec<Option<Tuple>>> {
    let own = |tuple: Option<&[u8]>| tuple.map_or(Some(None), |bytes| Tuple::new(bytes).map(Some));
    page_tuples(page)?.into_iter().map(own).collect()
}
