//! A source's large objects at a mirror, page by page as in `pg_largeobject`.
//!
//! The stream applies every change from the start, whether or not its object has been copied. A
//! change concerns each page by itself. So any range of pages that is once made right, at the
//! feed's position, stays right, and a copy can go a range at a time. An object is `whole` when all
//! of its pages are right, and `waltee.lo_get` reads no other.

use super::standby::CopyReader;
use super::state::{StateOwner, StateTables};
use crate::apply::{BoundStatement, Input, SnapshotTable, TextArray, literal};
use crate::change::{LOBLKSIZE, LargeObjectEvent};
use crate::targets::halt::{Halt, Result};
use crate::targets::worker::Pair;
use crate::wal::Oid;

/// A statement's first parameter has the target, the source, the OID, a page and a length.
const OBJECT: &str = "target = ($1::text[])[1] AND source = $1[2] AND oid = $1[3]::oid";
const OWNER: &str = "target = ($1::text[])[1] AND source = $1[2]";

/// An object's OID and the number of one of its pages.
pub type PagePosition = (u32, i32);

/// The pages from `start` up to `end`, or up to the last object's last.
#[derive(Clone, Copy)]
pub struct PageRange {
    pub start: PagePosition,
    pub end: Option<PagePosition>,
}

impl PageRange {
    pub fn of_object(oid: u32) -> Self {
        let (start, end) = ((oid, 0), oid.checked_add(1).map(|next| (next, 0)));
        Self { start, end }
    }

    /// Returns the SQL condition that its pages meet, where `oid` is the name of that column.
    fn pages(self, oid: &str) -> String {
        let row = |(oid, page): PagePosition| format!("('{oid}'::oid, {page})");
        let below = self.end.map(|end| {
            format!(
                " AND {oid} <= '{}' AND ({oid}, pageno) < {}",
                end.0,
                row(end)
            )
        });
        format!(
            "({oid}, pageno) >= {}{}",
            row(self.start),
            below.unwrap_or_default()
        )
    }

    /// Returns the SQL condition that the objects meet whose last pages it has.
    fn objects(self) -> String {
        let below = self.end.map(|(oid, _)| format!(" AND oid < '{oid}'"));
        format!("oid >= '{}'{}", self.start.0, below.unwrap_or_default())
    }
}

impl Pair {
    pub fn has_large_objects(&self) -> bool {
        self.source.large_objects && !self.config.filter.omits_large_objects
    }
}

impl StateOwner {
    /// Returns the statements that make a change. One that is not known leaves every object
    /// stale, and if the target `copies`, begins a new copy.
    pub fn change_large_object(
        &self,
        event: &LargeObjectEvent,
        copies: bool,
    ) -> Vec<BoundStatement> {
        let (position, pages) = match *event {
            LargeObjectEvent::Write {
                offset, ref data, ..
            } => (offset, Some(data.chunks(LOBLKSIZE).collect())),
            LargeObjectEvent::Truncate { length, .. } => (length, None),
            _ => (0, None),
        };
        let oid = event.oid().unwrap_or(Oid::INVALID);
        let numbers = [
            oid.0.into(),
            position / LOBLKSIZE as u64,
            position % LOBLKSIZE as u64,
        ];
        let values = [self.target.clone(), self.source.clone()].into_iter();
        let values: TextArray = values.chain(numbers.map(|it| it.to_string())).collect();
        let statement = |sql: String, pages: Option<TextArray>| BoundStatement {
            sql,
            input: Input::Arrays([values.clone()].into_iter().chain(pages).collect()),
            expected_rows: None,
        };
        let object = |whole, otherwise| {
            format!(
                "INSERT INTO waltee.large_objects VALUES (($1::text[])[2], $1[3]::oid, $1[1], {whole}) \
                ON CONFLICT (source, oid, target) DO {otherwise}"
            )
        };
        let put_pages = |rows, data| {
            format!(
                "INSERT INTO waltee.large_object_pages AS p SELECT ($1::text[])[1], $1[2], $1[3]::oid, {rows} \
                ON CONFLICT (target, source, oid, pageno) DO UPDATE SET data = {data}"
            )
        };
        let delete_pages = format!("DELETE FROM waltee.large_object_pages WHERE {OBJECT}");
        let (first, second) = match event {
            LargeObjectEvent::Create { .. } => {
                (object(true, "UPDATE SET whole = true"), delete_pages)
            }
            LargeObjectEvent::Write { .. } => (
                object(false, "NOTHING"),
                put_pages(
                    "$1[4]::integer + n::integer - 1, page FROM unnest($2::bytea[]) WITH ORDINALITY u (page, n)",
                    "excluded.data",
                ),
            ),
            LargeObjectEvent::Truncate { .. } => (
                format!(
                    "WITH cut AS ({delete_pages} AND pageno > $1[4]::integer) {}",
                    object(false, "NOTHING")
                ),
                put_pages(
                    "$1[4]::integer, decode(repeat('00', $1[5]::integer), 'hex')",
                    "substr(p.data || excluded.data, 1, $1[5]::integer)",
                ),
            ),
            LargeObjectEvent::Unlink { .. } => (
                format!("DELETE FROM waltee.large_objects WHERE {OBJECT}"),
                delete_pages,
            ),
            LargeObjectEvent::Undecoded | LargeObjectEvent::Fault { .. } => {
                return vec![self.outdate_large_objects(copies)];
            }
        };
        vec![statement(first, None), statement(second, pages)]
    }

    /// Returns the statement that makes them all stale, and with `copies` has them copied again.
    pub fn outdate_large_objects(&self, copies: bool) -> BoundStatement {
        BoundStatement {
            sql: format!(
                "WITH stale AS (UPDATE waltee.large_objects SET whole = false WHERE {OWNER} AND whole) \
                UPDATE waltee.large_object_copies SET next_oid = 0, next_page = 0 WHERE {OWNER} AND {copies}"
            ),
            input: Input::Arrays(vec![[&self.target, &self.source].into_iter().collect()]),
            expected_rows: None,
        }
    }
}

impl StateTables<'_> {
    /// Brings what is stored in line with the settings, and shows whether a copy is due. Objects that
    /// the target no longer asks for are removed, and those that the source no longer tells of stay.
    /// It commits before it shows anything, since the copy reads in another session whether it is due.
    pub async fn open_large_objects(&self, pair: &Pair, copies: bool) -> Result<()> {
        let own = "target = $1 AND source = $2";
        self.session.script("BEGIN").await?;
        if pair.has_large_objects() {
            let sql = "INSERT INTO waltee.large_object_copies VALUES ($1, $2, $3, CASE WHEN $4 THEN 0::oid END, 0) \
                ON CONFLICT (target, source) DO UPDATE SET database = excluded.database";
            self.query(sql, &[&pair.config.database, &copies]).await?;
        } else {
            let sql = format!("DELETE FROM waltee.large_object_copies WHERE {own} RETURNING 1");
            let was_followed = !self.query(&sql, &[]).await?.is_empty();
            let sql = match pair.config.filter.omits_large_objects {
                true => format!(
                    "WITH pages AS (DELETE FROM waltee.large_object_pages WHERE {own}) DELETE FROM waltee.large_objects WHERE {own}"
                ),
                false => format!("UPDATE waltee.large_objects SET whole = false WHERE {own}"),
            };
            if was_followed || pair.config.filter.omits_large_objects {
                self.query(&sql, &[]).await?;
            }
        }
        self.session.script("COMMIT").await?;
        let is_due = self.next_large_object_page().await?.is_some();
        pair.status
            .send_modify(|it| it.copies_large_objects = is_due);
        Ok(())
    }

    /// Returns where the copy goes on, if one is due.
    pub async fn next_large_object_page(&self) -> Result<Option<PagePosition>> {
        let sql = "SELECT next_oid, next_page FROM waltee.large_object_copies \
            WHERE target = $1 AND source = $2 AND next_oid IS NOT NULL";
        Ok(self
            .query(sql, &[])
            .await?
            .pop()
            .map(|row| (row.get(0), row.get(1))))
    }

    pub async fn set_next_large_object_page(&self, next: Option<PagePosition>) -> Result<()> {
        let sql = "UPDATE waltee.large_object_copies SET next_oid = $3, next_page = $4 WHERE target = $1 AND source = $2";
        let (oid, page) = next.unzip();
        self.query(sql, &[&oid, &page.unwrap_or(0)]).await.map(drop)
    }

    /// Replaces the pages in `ranges` with the standby's. The session's transaction and the standby's
    /// snapshot must be at the same position. The lock keeps the feed there until the commit.
    pub async fn replace_large_objects(
        &self,
        standby: &CopyReader,
        ranges: &[PageRange],
    ) -> Result<()> {
        self.query(
            "SELECT FROM waltee.positions WHERE target = $1 AND source = $2 FOR SHARE",
            &[],
        )
        .await?;
        if !standby.lock(&SnapshotTable::of_large_objects()).await? {
            return Err(Halt::Retry);
        }
        let (target, source) = (literal(&self.owner.target), literal(&self.owner.source));
        for range in ranges {
            let own = format!("target = {target} AND source = {source}");
            let (pages, objects) = (range.pages("oid"), range.objects());
            let sql = format!(
                "DELETE FROM waltee.large_object_pages WHERE {own} AND {pages}; DELETE FROM waltee.large_objects WHERE {own} AND {objects}"
            );
            self.session.script(&sql).await?;
            let pages = format!(
                "SELECT {target}::text, {source}::text, loid, pageno, data FROM pg_largeobject WHERE {}",
                range.pages("loid")
            );
            let objects = format!(
                "SELECT {source}::text, oid, {target}::text, true FROM pg_largeobject_metadata WHERE {objects}"
            );
            for (rows, table) in [
                (pages, "waltee.large_object_pages"),
                (objects, "waltee.large_objects"),
            ] {
                standby
                    .copy_into(self.session, &rows, table, "FORMAT binary")
                    .await?;
            }
        }
        standby.unlock().await
    }
}
