//! The tuples of the catalogs' files, by TID.
//!
//! A record names the tuple that it deletes only by its TID, and may give a new one as a page
//! image or as a difference from the old. These pages turn such a record into whole tuples.
//! Pruning is not followed: a dead tuple stays until its line pointer is reused, and no record
//! asks for it meanwhile.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::columns::CatalogRow;
use super::files::GLOBAL;
use super::id::CatalogId;
use super::pool::WeakPool;
use super::rows::{PgAttribute, PgClass};
use super::tuple::Tuple;
use crate::wal::headers::{BlockNumber, OffsetNumber};
use crate::wal::{
    Body, DatabaseDir, HeapOp, HeapRecord, Major, Oid, PAGE_SIZE, RelFile, Xid, line_pointer_index,
    page_tuples,
};

#[derive(Clone, Default)]
pub struct CatalogPages {
    pub by_file: FxHashMap<RelFile, CatalogFile>,
}

#[derive(Clone, Default)]
pub struct CatalogFile {
    /// This is not known yet for a file of a database that is being created.
    pub catalog: Option<CatalogId>,
    /// Databases that have the same pages in a file share them.
    pub pages: Arc<Pages>,
}

/// Each page's tuples by line pointer, or `None` for a page that was read torn or is no table's.
pub type Pages = BTreeMap<BlockNumber, Option<Vec<Option<Tuple>>>>;

pub static PAGES: WeakPool<Pages> = WeakPool::new();

/// Which rows of a file are used.
#[derive(Clone, Copy)]
pub enum UsedRows {
    All,
    /// Half of `pg_attribute` describes system columns, which nothing here looks up.
    UserColumns(Major),
}

impl UsedRows {
    pub fn of(catalog: Option<CatalogId>, major: Major) -> Self {
        match catalog {
            Some(CatalogId::Attribute) => Self::UserColumns(major),
            _ => Self::All,
        }
    }

    pub fn includes(self, tuple: &Tuple) -> bool {
        match self {
            Self::All => true,
            Self::UserColumns(major) => {
                PgAttribute::parse(tuple, major).is_none_or(|it| it.attnum > 0)
            }
        }
    }

    /// An unused tuple keeps its place, since a record may give its successor as a difference.
    fn reduce(self, tuple: Tuple) -> Tuple {
        match self.includes(&tuple) {
            true => tuple,
            false => tuple.without_first_oid(),
        }
    }
}

/// What one record did to one row.
pub struct CatalogEdit {
    pub(super) database: Oid,
    pub(super) catalog: CatalogId,
    pub(super) old: Option<Tuple>,
    pub(super) new: Option<Tuple>,
    pub(super) inplace: bool,
}

impl CatalogEdit {
    /// Returns the old and the new row, if the edit is to `R`'s catalog.
    pub(super) fn rows<'a, R: CatalogRow<'a>>(&'a self, major: Major) -> [Option<R>; 2] {
        let tuples =
            [&self.old, &self.new].map(|it| it.as_ref().filter(|_| self.catalog == R::CATALOG));
        tuples.map(|tuple| R::parse(tuple?, major))
    }
}

impl CatalogPages {
    #[inline]
    pub fn get(&self, file: RelFile) -> Option<&CatalogFile> {
        self.by_file.get(&file)
    }

    /// Follows `file` from here on.
    pub fn track(&mut self, file: RelFile) -> &mut CatalogFile {
        self.by_file.entry(file).or_default()
    }

    pub fn forget(&mut self, file: RelFile) {
        self.by_file.remove(&file);
    }

    pub fn retain(&mut self, mut keep: impl FnMut(RelFile, &CatalogFile) -> bool) {
        self.by_file.retain(|&name, file| keep(name, file));
    }

    pub fn files(&self) -> impl Iterator<Item = RelFile> {
        self.by_file.keys().copied()
    }

    pub fn truncate(&mut self, file: RelFile, pages: u32) {
        if let Some(file) = self.by_file.get_mut(&file) {
            file.pages_mut().retain(|&page, _| page < pages);
        }
    }

    pub fn copy_directory(&mut self, from: DatabaseDir, to: DatabaseDir) {
        let files = self.by_file.iter().filter(|(name, _)| name.dir() == from);
        let copies = files.map(|(name, file)| (RelFile::new(to, name.rel_number), file.clone()));
        self.by_file.extend(copies.collect::<Vec<_>>());
    }

    /// Takes the images that any record carries of pages in followed files.
    #[inline]
    pub fn store_images(&mut self, body: &Body, major: Major) -> Result<(), &'static str> {
        for block in body.images() {
            if let (Some(image), Some(file)) = (block.image, self.by_file.get_mut(&block.file)) {
                let used = UsedRows::of(file.catalog, major);
                let page = image.restore().and_then(|it| tuples_of(&it, used));
                // A file that is only followed in case it is a catalog's may be an index.
                if page.is_none() && file.catalog.is_some() {
                    return Err("the image of a catalog's page is malformed");
                }
                file.pages_mut().insert(block.blkno, page);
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
    ) -> Result<Vec<CatalogEdit>, &'static str> {
        let Some(file) = self.by_file.get_mut(&record.file) else {
            return Ok(Vec::new());
        };
        let (catalog, used) = (file.catalog, UsedRows::of(file.catalog, major));
        let mut changes = file
            .redo(record, body, xid, used)
            .ok_or("the record changes a catalog tuple that is not known")?;
        changes.retain(|(old, new)| old.iter().chain(new).any(|it| used.includes(it)));
        let Some(catalog) = catalog else {
            return Ok(Vec::new());
        };
        let new_rows = changes.iter().filter_map(|(_, new)| new.as_ref());
        for row in new_rows.filter(|_| catalog == CatalogId::Class) {
            let named =
                PgClass::parse(row, major).and_then(|it| catalog_file(&it, record.file.dir()));
            if let Some((file, id)) = named {
                self.track(file).catalog = Some(id);
            }
        }
        let edit = |(old, new)| CatalogEdit {
            database: record.file.db_oid,
            catalog,
            old,
            new,
            inplace: matches!(record.op, HeapOp::Inplace { .. }),
        };
        Ok(changes.into_iter().map(edit).collect())
    }

    pub fn tuples(&self) -> impl Iterator<Item = &Tuple> {
        self.by_file.values().flat_map(CatalogFile::tuples)
    }
}

/// Returns the catalog's file that a row of the `pg_class` in `dir` names, if it names one. A
/// rewrite fills the new file under a transient row, long before the catalog's own row or the
/// relation map points there. The transient row of a mapped catalog has its OID for a file number.
pub fn catalog_file(row: &PgClass, dir: DatabaseDir) -> Option<(RelFile, CatalogId)> {
    let rewritten = row.relrewrite.valid();
    let id = CatalogId::with_oid(rewritten.unwrap_or(row.oid))?;
    let number = row.relfilenode.valid().or(rewritten.map(|_| row.oid))?;
    Some((
        RelFile::new(if id.is_shared() { GLOBAL } else { dir }, number),
        id,
    ))
}

/// A row's old and new tuple.
type Change = (Option<Tuple>, Option<Tuple>);

impl CatalogFile {
    /// Adds pages as they were read from disk. The last may be cut short, as the file grew.
    pub fn load(&mut self, first_page: u32, bytes: &[u8], used: UsedRows) {
        let pages = bytes.as_chunks().0.iter().map(|it| tuples_of(it, used));
        self.pages_mut().extend((first_page..).zip(pages));
    }

    pub fn pages_mut(&mut self) -> &mut Pages {
        Arc::make_mut(&mut self.pages)
    }

    /// Returns every tuple, dead ones too.
    pub fn tuples(&self) -> impl Iterator<Item = &Tuple> {
        self.pages.values().flatten().flatten().flatten()
    }

    pub fn has_torn_page(&self) -> bool {
        self.pages.values().any(Option::is_none)
    }

    /// An image shows its page after the change, so the record is then read and not applied.
    fn redo(
        &mut self,
        record: &HeapRecord,
        body: &Body,
        xid: Xid,
        used: UsedRows,
    ) -> Option<Vec<Change>> {
        let blkno = record.blkno;
        let imaged = body.images().any(|block| block.blkno == blkno);
        if record.init_page && !imaged {
            self.pages_mut().insert(blkno, Some(Vec::new()));
        }
        let change = match record.op {
            HeapOp::Insert { .. } | HeapOp::MultiInsert { .. } => {
                let mut logged = record.new_tuples();
                let insert = |offnum| {
                    let new = || {
                        let logged = logged.next()?;
                        Tuple::logged(xid, &[logged.header, logged.body]).map(|it| used.reduce(it))
                    };
                    Some((None, Some(self.put(blkno, offnum, imaged, new)?)))
                };
                return record.new_offnums().map(insert).collect();
            }
            HeapOp::Update { new_offnum, .. } => {
                let old = self.supersede(record.old_tid(body)?, xid)?;
                let new = || Tuple::logged(xid, &record.delta()?.apply(old.values())?);
                let new = self.put(blkno, new_offnum, imaged, new)?;
                (Some(old), Some(new))
            }
            HeapOp::Delete { offnum, .. } => (Some(self.supersede((blkno, offnum), xid)?), None),
            HeapOp::Inplace { offnum } => {
                let old = self.item(blkno, offnum)?.clone()?;
                let new = || Some(old.with_values(record.inplace_values()));
                (None, Some(self.put(blkno, offnum, imaged, new)?))
            }
            HeapOp::Confirm => return None,
        };
        Some(vec![change])
    }

    /// Returns the tuple at a TID, after putting `tuple` there unless an image has.
    fn put(
        &mut self,
        blkno: BlockNumber,
        offnum: OffsetNumber,
        imaged: bool,
        tuple: impl FnOnce() -> Option<Tuple>,
    ) -> Option<Tuple> {
        let item = self.item(blkno, offnum)?;
        if !imaged {
            *item = tuple();
        }
        item.clone()
    }

    fn supersede(
        &mut self,
        (blkno, offnum): (BlockNumber, OffsetNumber),
        xid: Xid,
    ) -> Option<Tuple> {
        let tuple = self.item(blkno, offnum)?.as_mut()?;
        *tuple = tuple.superseded_by(xid);
        Some(tuple.clone())
    }

    fn item(&mut self, blkno: BlockNumber, offnum: OffsetNumber) -> Option<&mut Option<Tuple>> {
        let index = line_pointer_index(offnum)?;
        let tuples = self.pages_mut().get_mut(&blkno)?.as_mut()?;
        if tuples.len() <= index {
            tuples.resize(index + 1, None);
        }
        tuples.get_mut(index)
    }
}

/// Returns a page's tuples by line pointer, or `None` if it is malformed.
fn tuples_of(page: &[u8; PAGE_SIZE], used: UsedRows) -> Option<Vec<Option<Tuple>>> {
    let shared = |bytes: &[u8]| match used {
        UsedRows::All => Tuple::new(bytes),
        _ => Tuple::new(used.reduce(Tuple::from_shared(bytes.into())?).bytes()),
    };
    let own = |tuple: Option<&[u8]>| tuple.map_or(Some(None), |bytes| shared(bytes).map(Some));
    let mut tuples: Vec<_> = page_tuples(page)?
        .into_iter()
        .map(own)
        .collect::<Option<_>>()?;
    tuples.shrink_to_fit();
    Some(tuples)
}
