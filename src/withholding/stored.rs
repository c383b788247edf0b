//! What a source's file `names` holds.

use crate::names;
use crate::store::disk::Format;
use crate::stored::{pin, stored};
use crate::wal::{Lsn, Oid, Timeline};

pub const NAMES: Format = Format::new("names", 1);

stored! {
    struct Record for super::Record {
        timeline: Option<Timeline>, scanned: Lsn, history: Box<NameHistory>,
    };
    struct NameHistory for names::NameHistory {
        entries: Vec<((Setting, String), EntryState)>,
        tables: Vec<((Oid, Oid), TableHistory)>,
        changes: Vec<Lsn>,
    };
    enum Setting for names::Setting { Exclude, Columns, Where, Tables, OldRowsTables, ToastTables };
    struct EntryState for names::EntryState { since: Lsn, named_in: Vec<Oid>, table_in: Vec<Oid> };
    struct TableHistory for names::TableHistory {
        states: Vec<(Position, TableState)>,
        columns: Vec<(Position, ColumnRename)>,
        dropped: Option<Lsn>,
    };
    struct Position for names::Position { transaction: Lsn, event: Lsn };
    struct TableState for names::TableState { name: (String, String), parent: Option<Oid> };
    struct ColumnRename for names::ColumnRename { from: String, to: Option<String> };
}

pin!(record: NAMES, Setting, Record);
