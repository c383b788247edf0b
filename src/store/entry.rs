//! The entries of the change log. An open transaction collects its events in the same form, so
//! that a commit only copies them.
//!
//! An entry is a tag, a 32-bit size and that many bytes; integers are little-endian. A transaction
//! is a `BEGIN`, its events and an `END`. Tables and databases are named by the id of a
//! definition that comes earlier in the same file.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Spilled;
use crate::change::stored::BeginTail;
use crate::change::{Database, LargeObjectEvent, Origin, Outcome, SchemaEvent, Table, stored};
use crate::stored::Stores;
use crate::wal::{Lsn, Timestamp, Xid};

pub(super) mod tag {
    pub const TABLE: u8 = b'r';
    pub const TABLE_V1: u8 = b'R';
    pub const DATABASE: u8 = b'A';
    pub const BEGIN: u8 = b'B';
    pub const END: u8 = b'E';
    pub const INSERT: u8 = b'I';
    pub const UPDATE: u8 = b'U';
    pub const DELETE: u8 = b'D';
    /// It is no event, but marks the delete with the same stamp as a move to another partition.
    pub const MOVE: u8 = b'm';
    pub const TRUNCATE: u8 = b'T';
    pub const MESSAGE: u8 = b'M';
    pub const SCHEMA: u8 = b's';
    pub const SCHEMA_V1: u8 = b'S';
    /// A schema event that only a mirror reads: a type is altered, or an unlogged table dropped.
    pub const MIRROR: u8 = b'y';
    pub const FAULT: u8 = b'F';
    pub const LARGE_OBJECT: u8 = b'O';
    /// A [`crate::change::LargeObjectEvent::Undecoded`], which most readers neither see nor count.
    pub const UNDECODED: u8 = b'o';
    /// It stands for the events in a linked spill file, and is the last entry of its block.
    pub const SPILL: u8 = b'p';
    /// These two are never in the change log.
    pub const DEFERRED: u8 = b'L';
    pub const VALUE: u8 = b'V';
}

pub(super) const HEADER: usize = 5;
pub(super) const END: [u8; HEADER] = [tag::END, 0, 0, 0, 0];

/// The largest entry. PostgreSQL cannot send a message half this size.
pub(super) const MAX_ENTRY: usize = i32::MAX as usize;

/// The number by which entries refer to a definition. It is never used for another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DefinitionId(pub u64);

/// The entry that defines a table or a database.
#[derive(Debug)]
pub struct Definition {
    pub id: DefinitionId,
    pub(super) entry: Vec<u8>,
}

impl Definition {
    pub fn of_table(id: DefinitionId, table: &Table) -> Self {
        Self::new(tag::TABLE, id, &stored::Table::of(table))
    }

    pub fn of_database(id: DefinitionId, database: &Database) -> Self {
        Self::new(tag::DATABASE, id, &stored::Database::of(database))
    }

    /// Whether the two differ only in their ids.
    pub fn is_like(&self, other: &Self) -> bool {
        self.value() == other.value()
    }

    fn value(&self) -> Option<&[u8]> {
        let (_id, value) = postcard::take_from_bytes::<u64>(self.entry.get(HEADER..)?).ok()?;
        Some(value)
    }

    fn new(tag: u8, id: DefinitionId, value: &impl Serialize) -> Self {
        let mut entry = Vec::new();
        Draft::start(&mut entry, tag).value(&(id.0, value)).finish();
        Self { id, entry }
    }
}

/// What a `BEGIN` holds: a [`crate::change::Transaction`] with its database by id.
#[derive(Debug)]
pub struct Begin {
    pub lsn: Lsn,
    pub end_lsn: Lsn,
    pub first_lsn: Lsn,
    pub xid: Xid,
    pub time: Timestamp,
    pub database: DefinitionId,
    pub origin: Option<Origin>,
    pub outcome: Outcome,
}

impl Begin {
    /// Returns the numbers come first. Nothing follows them for a plain commit, which most transactions are.
    #[inline]
    pub(super) fn write(&self, out: &mut Vec<u8>) {
        let numbers = [
            self.lsn.0,
            self.end_lsn.0,
            self.first_lsn.0,
            self.xid.0.into(),
            self.time.0.cast_unsigned(),
            self.database.0,
        ];
        let draft =
            Draft::start(out, tag::BEGIN).bytes(numbers.map(u64::to_le_bytes).as_flattened());
        match (&self.origin, &self.outcome) {
            (None, Outcome::Commit) => draft.finish(),
            (origin, outcome) => {
                let local_time = origin.as_ref().and_then(|it| it.local_time);
                let local_time = local_time.map(|it| it.0.to_le_bytes());
                draft
                    .value::<BeginTail>(&(Stores::of(origin), Stores::of(outcome)))
                    .bytes(local_time.as_slice().as_flattened())
                    .finish()
            }
        }
    }

    #[inline]
    pub(super) fn parse(entry: &[u8]) -> Option<Self> {
        let (numbers, rest) = entry.get(HEADER..)?.split_first_chunk::<48>()?;
        let number = |index: usize| u64::from_le_bytes(numbers.as_chunks().0[index]);
        let (origin, outcome) = match rest {
            [] => (None, Outcome::Commit),
            _ => {
                let (tail, rest) = postcard::take_from_bytes::<BeginTail>(rest).ok()?;
                let (origin, outcome): (Option<Origin>, _) = tail.load()?;
                let local_time = rest
                    .first_chunk()
                    .map(|&it| Timestamp(i64::from_le_bytes(it)));
                (origin.map(|it| Origin { local_time, ..it }), outcome)
            }
        };
        Some(Self {
            lsn: Lsn(number(0)),
            end_lsn: Lsn(number(1)),
            first_lsn: Lsn(number(2)),
            xid: Xid(number(3).try_into().ok()?),
            time: Timestamp(number(4).cast_signed()),
            database: DefinitionId(number(5)),
            origin,
            outcome,
        })
    }
}

/// What every event starts with.
#[derive(Clone, Copy, Debug)]
pub struct Stamp {
    pub lsn: Lsn,
    pub xid: Xid,
    pub origin: u16,
}

impl Stamp {
    #[inline]
    pub(super) fn parse(payload: &[u8]) -> Option<(Self, &[u8])> {
        let (lsn, rest) = payload.split_first_chunk()?;
        let (xid, rest) = rest.split_first_chunk()?;
        let (origin, rest) = rest.split_first_chunk()?;
        let stamp = Self {
            lsn: Lsn(u64::from_le_bytes(*lsn)),
            xid: Xid(u32::from_le_bytes(*xid)),
            origin: u16::from_le_bytes(*origin),
        };
        Some((stamp, rest))
    }
}

/// The rows that follow a row event's table: first the old one, if there is one, then the new.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowEntry {
    Insert,
    Update(Old),
    Delete(Old),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Old {
    Absent = 0,
    Key = 1,
    Whole = 2,
}

/// An entry that is being appended to a buffer.
#[must_use]
pub struct Draft<'a> {
    out: &'a mut Vec<u8>,
    start: usize,
}

impl<'a> Draft<'a> {
    /// Starts a row event. The caller appends the rows to [`Draft::buffer`].
    #[inline]
    pub fn row(out: &'a mut Vec<u8>, stamp: Stamp, table: DefinitionId, change: RowEntry) -> Self {
        let (tag, old) = match change {
            RowEntry::Insert => (tag::INSERT, Old::Absent),
            RowEntry::Update(old) => (tag::UPDATE, old),
            RowEntry::Delete(old) => (tag::DELETE, old),
        };
        Self::event(out, tag, stamp)
            .bytes(&table.0.to_le_bytes())
            .bytes(&[old as u8])
    }

    #[inline]
    pub fn buffer(&mut self) -> &mut Vec<u8> {
        self.out
    }

    #[inline]
    pub fn is_too_large(&self) -> bool {
        self.out.len() - self.start > MAX_ENTRY
    }

    #[inline]
    pub fn finish(self) {
        let size = (self.out.len() - self.start - HEADER) as u32;
        self.out[self.start + 1..][..4].copy_from_slice(&size.to_le_bytes());
    }

    pub fn abandon(self) {
        self.out.truncate(self.start);
    }

    #[inline]
    pub(super) fn start(out: &'a mut Vec<u8>, tag: u8) -> Self {
        let start = out.len();
        out.extend_from_slice(&[tag, 0, 0, 0, 0]);
        Self { out, start }
    }

    #[inline]
    fn event(out: &'a mut Vec<u8>, tag: u8, stamp: Stamp) -> Self {
        Self::start(out, tag)
            .bytes(&stamp.lsn.0.to_le_bytes())
            .bytes(&stamp.xid.0.to_le_bytes())
            .bytes(&stamp.origin.to_le_bytes())
    }

    #[inline]
    fn bytes(self, bytes: &[u8]) -> Self {
        self.out.extend_from_slice(bytes);
        self
    }

    #[inline]
    pub(super) fn value<T: Serialize>(self, value: &T) -> Self {
        postcard::to_io(value, &mut *self.out).expect("a derived encoding into memory");
        self
    }
}

pub fn write_move(out: &mut Vec<u8>, stamp: Stamp) {
    Draft::event(out, tag::MOVE, stamp).finish();
}

pub fn write_truncate(
    out: &mut Vec<u8>,
    stamp: Stamp,
    tables: &[DefinitionId],
    cascade: bool,
    restart_identity: bool,
) {
    let value = (
        tables.iter().map(|id| id.0).collect::<Vec<_>>(),
        cascade,
        restart_identity,
    );
    Draft::event(out, tag::TRUNCATE, stamp)
        .value(&value)
        .finish();
}

/// Returns the tables, `cascade` and `restart_identity` in the body of a `TRUNCATE`.
pub(super) fn parse_truncate(body: &[u8]) -> Option<(Vec<DefinitionId>, bool, bool)> {
    let (ids, cascade, restart_identity): (Vec<u64>, _, _) = postcard::from_bytes(body).ok()?;
    Some((ids.load()?, cascade, restart_identity))
}

/// Makes the entry that stands for a spill file in the log's directory.
pub(super) fn of_spill(Spilled { key, length }: Spilled) -> Vec<u8> {
    let mut entry = Vec::new();
    (Draft::start(&mut entry, tag::SPILL).value(&(key.0, length))).finish();
    entry
}

pub(super) fn parse_spill(entry: &[u8]) -> Option<Spilled> {
    let (key, length) = postcard::from_bytes(entry.get(HEADER..)?).ok()?;
    let key = Lsn(key);
    Some(Spilled { key, length })
}

/// Writes what the decoder needs to make an event when the transaction ends.
pub fn write_deferred(out: &mut Vec<u8>, stamp: Stamp, value: &impl Serialize) {
    let draft = Draft::event(out, tag::DEFERRED, stamp).value(value);
    if !draft.is_too_large() {
        return draft.finish();
    }
    draft.abandon();
    write_fault(out, stamp, None, "a row's values exceed 2 GiB");
}

pub fn write_message(out: &mut Vec<u8>, stamp: Stamp, prefix: &[u8], content: &[u8]) {
    let prefix = serde_bytes::Bytes::new(prefix);
    Draft::event(out, tag::MESSAGE, stamp)
        .value(&prefix)
        .bytes(content)
        .finish();
}

pub fn write_schema_event(out: &mut Vec<u8>, stamp: Stamp, event: &SchemaEvent) {
    let tag = match event.is_internal() {
        true => tag::MIRROR,
        false => tag::SCHEMA,
    };
    Draft::event(out, tag, stamp)
        .value(&stored::SchemaEvent::of(event))
        .finish();
}

pub fn write_large_object_event(out: &mut Vec<u8>, stamp: Stamp, event: &LargeObjectEvent) {
    let tag = match event {
        LargeObjectEvent::Undecoded => tag::UNDECODED,
        _ => tag::LARGE_OBJECT,
    };
    Draft::event(out, tag, stamp)
        .value(&stored::LargeObjectEvent::of(event))
        .finish();
}

pub fn write_fault(out: &mut Vec<u8>, stamp: Stamp, table: Option<DefinitionId>, cause: &str) {
    Draft::event(out, tag::FAULT, stamp)
        .value(&(table.map(|id| id.0), cause))
        .finish();
}

/// Returns the first entry of `bytes` and what follows it, if a whole one is there.
#[inline]
pub(super) fn split(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let [_tag, size @ ..] = *bytes.first_chunk::<HEADER>()?;
    bytes.split_at_checked(HEADER + u32::from_le_bytes(size) as usize)
}

/// Makes an entry that holds any value.
pub fn of_value(value: &impl Serialize) -> Vec<u8> {
    let mut entry = Vec::with_capacity(crate::wal::PAGE_SIZE);
    Draft::start(&mut entry, tag::VALUE).value(value).finish();
    entry
}

/// Makes an entry that holds `bytes` as they are.
pub(super) fn of_bytes(bytes: &[u8]) -> Vec<u8> {
    let mut entry = Vec::with_capacity(HEADER + bytes.len());
    Draft::start(&mut entry, tag::VALUE).bytes(bytes).finish();
    entry
}

/// An event, as its entry.
#[derive(Clone, Copy)]
pub struct LoggedEvent<'a> {
    pub stamp: Stamp,
    pub entry: &'a [u8],
}

impl LoggedEvent<'_> {
    /// Sorts events as they were written. A message has the position at which its record ends.
    pub fn order(&self) -> (Lsn, bool) {
        (self.stamp.lsn, self.entry[0] != tag::MESSAGE)
    }

    pub fn is_truncate(&self) -> bool {
        self.entry[0] == tag::TRUNCATE
    }

    #[inline]
    pub fn deferred<T: DeserializeOwned>(&self) -> Option<T> {
        postcard::from_bytes(self.body_if(tag::DEFERRED)?).ok()
    }

    #[inline]
    pub fn is_undecoded(&self) -> bool {
        self.entry[0] == tag::UNDECODED
    }

    #[inline]
    fn body_if(&self, tag: u8) -> Option<&[u8]> {
        (self.entry[0] == tag).then(|| Some(Stamp::parse(&self.entry[HEADER..])?.1))?
    }
}

pub fn events(mut bytes: &[u8]) -> impl Iterator<Item = LoggedEvent<'_>> {
    std::iter::from_fn(move || {
        let entry;
        (entry, bytes) = split(bytes)?;
        let (stamp, _) = Stamp::parse(&entry[HEADER..])?;
        Some(LoggedEvent { stamp, entry })
    })
}

/// The types in `stored.rs` are pinned apart from this.
#[test]
fn the_bytes_around_the_stored_types_change_only_with_the_version() {
    let (lsn, xid, id, mut out) = (Lsn(1), Xid(2), DefinitionId(3), Vec::new());
    let stamp = Stamp {
        lsn,
        xid,
        origin: 4,
    };
    for outcome in [Outcome::Commit, Outcome::Message] {
        let (end_lsn, first_lsn, time, origin) = (Lsn(5), Lsn(6), Timestamp(7), None);
        Begin {
            lsn,
            end_lsn,
            first_lsn,
            xid,
            time,
            database: id,
            origin,
            outcome,
        }
        .write(&mut out);
    }
    for change in [
        RowEntry::Insert,
        RowEntry::Update(Old::Key),
        RowEntry::Delete(Old::Whole),
    ] {
        use crate::change::{RowWriter, Value::*};
        let mut draft = Draft::row(&mut out, stamp, id, change);
        let mut row = RowWriter::new(draft.buffer(), 6);
        [Null, Unchanged, Text(b"a"), Opaque(b"b")]
            .into_iter()
            .for_each(|it| row.push(it));
        row.push_raw_bytea(b"c");
        row.push_reference(b"g");
        draft.finish();
    }
    write_truncate(&mut out, stamp, &[id], true, false);
    write_message(&mut out, stamp, b"d", b"e");
    write_fault(&mut out, stamp, Some(id), "f");
    write_deferred(&mut out, stamp, &8_u8);
    out.extend(of_spill(Spilled {
        key: lsn,
        length: 10,
    }));
    let tags = [
        tag::TABLE,
        tag::TABLE_V1,
        tag::DATABASE,
        tag::SCHEMA,
        tag::SCHEMA_V1,
        tag::MIRROR,
        tag::LARGE_OBJECT,
        tag::UNDECODED,
    ];
    let bytes = [&out[..], &END, &of_value(&9_u8), &of_bytes(b"h"), &tags].concat();
    let name = format!("entries-{}-framing", crate::store::stored::ENTRIES.version);
    crate::stored::assert_pinned(&name, &format!("{}\n", bytes.escape_ascii()));
}
