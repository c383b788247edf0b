//! Entries to transactions and events.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::change::{
    Change, Context, Database, Event, LargeObjectEvent, OldRow, Outcome, Row, SchemaEvent, Table,
    Transaction, expand, stored,
};
use crate::datum::Malformed;
use crate::store::entry::{
    Begin, DefinitionId, HEADER, MAX_ENTRY, Old, Stamp, parse_truncate, tag,
};
use crate::store::toast::Unresolved;
use crate::store::{ValueReader, disk};
use crate::stored::Stores;
use crate::wal::Lsn;

/// A row event has its table's id and the kind of its old row before the rows.
const ROW_HEADER: usize = 9;

/// What earlier entries of a file have defined. Each method gives `None` for a malformed entry.
#[derive(Default)]
pub struct Parser {
    tables: FxHashMap<DefinitionId, Arc<Table>>,
    databases: FxHashMap<DefinitionId, Database>,
    /// The last transaction, and the id of its database.
    transaction: Option<(Transaction, DefinitionId)>,
    /// The position of the last delete that moves its row.
    moving: Option<Lsn>,
    /// What the last event borrows, beyond its entry.
    expanded: Vec<u8>,
    truncated: Vec<Arc<Table>>,
    schema_event: Option<SchemaEvent>,
    large_object_event: Option<LargeObjectEvent>,
}

/// The TOAST store as a [`Parser`] reads it.
pub struct Values {
    pub reader: ValueReader,
    /// Why the last event could not be parsed, if its entry is not to blame.
    pub failure: Option<disk::Error>,
}

impl From<ValueReader> for Values {
    fn from(reader: ValueReader) -> Self {
        let failure = None;
        Self { reader, failure }
    }
}

impl Parser {
    /// Takes the entry that defines a table or a database.
    pub fn define(&mut self, entry: &[u8]) -> Option<()> {
        let (id, value) = postcard::take_from_bytes(entry.get(HEADER..)?).ok()?;
        let table = match entry[0] {
            tag::TABLE => postcard::from_bytes(value).ok()?,
            tag::TABLE_V1 => postcard::from_bytes::<stored::TableV1>(value)
                .ok()?
                .migrate(),
            _ => {
                let database: stored::Database = postcard::from_bytes(value).ok()?;
                self.databases.insert(DefinitionId(id), database.load()?);
                return Some(());
            }
        };
        self.tables
            .insert(DefinitionId(id), Arc::new(table.load()?));
        Some(())
    }

    /// Takes the entry that marks a delete as a move.
    pub fn note_move(&mut self, entry: &[u8]) -> Option<()> {
        self.moving = Some(Stamp::parse(entry.get(HEADER..)?)?.0.lsn);
        Some(())
    }

    /// Gives the transaction the context that `entry` holds, and returns whether it holds one.
    #[inline]
    pub fn note_context(&mut self, entry: &[u8]) -> bool {
        let content = || {
            let (_, body) =
                Stamp::parse(entry.get(HEADER..).filter(|_| entry[0] == tag::MESSAGE)?)?;
            let (prefix, content) = postcard::take_from_bytes::<&[u8]>(body).ok()?;
            (prefix == Context::PREFIX.as_bytes()).then_some(content)
        };
        match (content(), &mut self.transaction) {
            (Some(content), Some((txn, _))) if txn.outcome != Outcome::Message => {
                txn.context = Some(Context::of_message(content, txn.database.encoding));
                true
            }
            _ => false,
        }
    }

    #[inline]
    pub fn knows(&self, id: DefinitionId) -> bool {
        self.tables.contains_key(&id) || self.databases.contains_key(&id)
    }

    /// Gives back the memory that large values took.
    pub fn relax(&mut self) {
        self.expanded = Vec::new();
    }

    pub fn definitions(&self) -> usize {
        self.tables.len() + self.databases.len()
    }

    #[inline]
    pub fn begin(&mut self, begin: Begin) -> Option<&Transaction> {
        let database = match self.transaction.take() {
            Some((last, id)) if id == begin.database => last.database,
            _ => self.databases.get(&begin.database)?.clone(),
        };
        let transaction = Transaction {
            lsn: begin.lsn,
            end_lsn: begin.end_lsn,
            first_lsn: begin.first_lsn,
            xid: begin.xid,
            time: begin.time,
            database,
            origin: begin.origin,
            context: None,
            outcome: begin.outcome,
        };
        Some(&self.transaction.insert((transaction, begin.database)).0)
    }

    #[inline]
    pub fn transaction(&self) -> Option<&Transaction> {
        self.transaction
            .as_ref()
            .map(|(transaction, _)| transaction)
    }

    #[inline(always)]
    pub fn event<'a>(
        &'a mut self,
        entry: &'a [u8],
        values: &mut Values,
    ) -> Option<(&'a Transaction, Event<'a>)> {
        let (&[tag, ..], payload) = entry.split_first_chunk::<HEADER>()?;
        let (Stamp { lsn, xid, origin }, body) = Stamp::parse(payload)?;
        let change = match tag {
            tag::INSERT | tag::UPDATE | tag::DELETE => match row_change(&self.tables, tag, body) {
                Some(change) => change,
                None => expanded_change(&self.tables, tag, body, values, &mut self.expanded)?,
            },
            tag::TRUNCATE => {
                let (ids, cascade, restart_identity) = parse_truncate(body)?;
                let tables = ids.iter().map(|id| self.tables.get(id).cloned());
                self.truncated = tables.collect::<Option<_>>()?;
                Change::Truncate {
                    tables: &self.truncated,
                    cascade,
                    restart_identity,
                }
            }
            tag::MESSAGE => {
                self.note_context(entry);
                let (prefix, content) = postcard::take_from_bytes(body).ok()?;
                Change::Message { prefix, content }
            }
            tag::SCHEMA_V1 => {
                let event: stored::SchemaEventV1 = postcard::from_bytes(body).ok()?;
                Change::Schema(self.schema_event.insert(event.load()?))
            }
            tag::SCHEMA | tag::MIRROR => {
                let event: stored::SchemaEvent = postcard::from_bytes(body).ok()?;
                Change::Schema(self.schema_event.insert(event.load()?))
            }
            tag::LARGE_OBJECT | tag::UNDECODED => {
                let event: stored::LargeObjectEvent = postcard::from_bytes(body).ok()?;
                Change::LargeObject(self.large_object_event.insert(event.load()?))
            }
            tag::FAULT => {
                let (id, cause): (Option<u64>, _) = postcard::from_bytes(body).ok()?;
                let table = match id {
                    Some(id) => Some(self.tables.get(&DefinitionId(id))?),
                    None => None,
                };
                Change::Fault { table, cause }
            }
            _ => return None,
        };
        let event = Event {
            lsn,
            xid,
            origin,
            moves: tag == tag::DELETE && self.moving == Some(lsn),
            change,
        };
        Some((&self.transaction.as_ref()?.0, event))
    }
}

#[inline(always)]
fn row_change<'a>(
    tables: &'a FxHashMap<DefinitionId, Arc<Table>>,
    tag: u8,
    body: &'a [u8],
) -> Option<Change<'a>> {
    const KEY: u8 = Old::Key as u8;
    const WHOLE: u8 = Old::Whole as u8;
    let ([id @ .., old], rows) = body.split_first_chunk::<ROW_HEADER>()?;
    let table = tables.get(&DefinitionId(u64::from_le_bytes(*id)))?;
    let row = |bytes| Row::parse(bytes, table.columns.len());
    let (old, rows) = match *old {
        KEY => row(rows).map(|(old, rest)| (Some(OldRow::Key(old)), rest))?,
        WHOLE => row(rows).map(|(old, rest)| (Some(OldRow::Whole(old)), rest))?,
        _ => (None, rows),
    };
    match tag {
        tag::INSERT => row(rows).map(|(new, _)| Change::Insert { table, new }),
        tag::UPDATE => row(rows).map(|(new, _)| Change::Update { table, old, new }),
        _ => Some(Change::Delete { table, old }),
    }
}

/// As [`row_change`], for rows with raw values or references. One that cannot be printed is a fault.
#[cold]
fn expanded_change<'a>(
    tables: &'a FxHashMap<DefinitionId, Arc<Table>>,
    tag: u8,
    body: &[u8],
    values: &mut Values,
    expanded: &'a mut Vec<u8>,
) -> Option<Change<'a>> {
    let (header, rows) = body.split_at_checked(ROW_HEADER)?;
    expanded.clear();
    expanded.extend_from_slice(header);
    let mut unresolved = None;
    let whole = expand(rows, expanded, |reference, row| {
        let printed = values.reader.print(reference, row);
        printed.map_err(|it| unresolved = Some(it)).ok()
    });
    let Malformed(cause) = match unresolved {
        None if expanded.len() > MAX_ENTRY => Malformed("the row's text exceeds 2 GiB"),
        None => return whole.and_then(|()| row_change(tables, tag, expanded)),
        Some(Unresolved::Value(cause)) => cause,
        Some(Unresolved::Disk(error)) => {
            values.failure = Some(error);
            return None;
        }
    };
    let id = DefinitionId(u64::from_le_bytes(*header.first_chunk()?));
    let table = Some(tables.get(&id)?);
    Some(Change::Fault { table, cause })
}
