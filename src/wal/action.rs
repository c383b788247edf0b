//! What a record does besides writing rows, as far as decoding cares.

use nom::Parser;
use nom::multi::length_count;
use nom::number::complete::{le_u8, le_u32, le_u64};

use super::field::{self, lsn, oid, rel_file, xid};
use super::record::manager;
use super::{
    Body, Ending, InvalidWal, Lsn, Major, Oid, Parsed, Record, RelFile, Verdict, Xid, heap, xact,
};

#[derive(Clone, Debug)]
pub enum Action<'a> {
    End(Ending<'a>),
    Truncate {
        database: Oid,
        tables: Vec<Oid>,
        cascade: bool,
        restart_identity: bool,
    },
    Message(Message<'a>),
    /// Names the top-level transaction of up to 64 subtransactions, for standbys.
    Assign {
        top: Xid,
        subtransactions: Vec<Xid>,
    },

    CreateFile(RelFile),
    /// The file keeps this many pages.
    ShortenFile(RelFile, u32),
    /// The directory of one database and tablespace is copied to another, with no page logged.
    CopyDatabase {
        from: (Oid, Oid),
        to: (Oid, Oid),
    },
    /// A database's directory is made, and an image of each page will follow.
    CreateDatabase {
        database: Oid,
        tablespace: Oid,
    },
    DropDatabase {
        database: Oid,
        tablespaces: Vec<Oid>,
    },
    MapRelations {
        database: Oid,
        map: RelationMap,
    },
    CreateMultixact {
        id: u32,
        updater: Option<Xid>,
    },

    Checkpoint(Checkpoint),
    /// A standby was promoted, which ended all transactions but the prepared.
    EndOfRecovery,
    /// Every transaction before this one has ended.
    OldestRunning(Xid),
    /// The server started, at `wal_level=logical` or below.
    WalLevel {
        logical: bool,
    },
    FullPageWrites(bool),
    /// A base backup that started at this position is complete.
    BackupEnd(Lsn),

    /// Anything else, which may still write rows or carry page images.
    Other,
}

/// From `pg_logical_emit_message`.
#[derive(Clone, Copy, Debug)]
pub struct Message<'a> {
    pub database: Oid,
    pub transactional: bool,
    pub prefix: &'a [u8],
    pub content: &'a [u8],
}

#[derive(Clone, Copy, Debug)]
pub struct Checkpoint {
    /// Taken at shutdown or after crash recovery: only prepared transactions are open.
    pub shutdown: bool,
    pub redo: Lsn,
    pub full_page_writes: bool,
    pub next_xid: Xid,
    /// No tuple holds an older xid.
    pub oldest_unfrozen: Xid,
    /// Not given at shutdown.
    pub oldest_running: Option<Xid>,
}

/// The files of the catalogs that `pg_class` cannot locate, such as itself.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct RelationMap(Vec<(Oid, Oid)>);

impl RelationMap {
    /// Reads a `pg_filenode.map`.
    pub fn parse(file: &[u8]) -> Option<Self> {
        Some(relation_map(file).ok()?.1)
    }

    /// The number of the catalog's file.
    pub fn file_of(&self, catalog: Oid) -> Option<Oid> {
        let entry = self.0.iter().find(|(oid, _)| *oid == catalog);
        entry.map(|&(_, file)| file)
    }
}

/// Whether a multixact's member with this status changed the tuple, and did not just lock it.
pub fn multixact_updates(status: u32) -> bool {
    status > 3
}

impl<'a> Action<'a> {
    #[inline(always)]
    pub fn parse(record: &Record, body: &Body<'a>, major: Major) -> Result<Self, InvalidWal> {
        let (info, main) = (record.info, body.main);
        let end = |parsed: Parsed<'a, Ending<'a>>| parsed.map(|(_, ending)| Self::End(ending));
        let complete = |verdict| end(xact::completion(main, verdict, record.xid, info, major));
        let action = match record.manager {
            manager::HEAP if heap::is_truncate(info) => truncate(main).map(|(_, action)| action),
            manager::HEAP | manager::HEAP2 => Ok(Self::Other),
            manager::XACT => match info & xact::OPERATION {
                xact::COMMIT | xact::COMMIT_PREPARED => complete(Verdict::Commit),
                xact::ABORT | xact::ABORT_PREPARED => complete(Verdict::Abort),
                xact::PREPARE => end(xact::prepare(main, major)),
                xact::ASSIGNMENT => assignment(main).map(|(_, action)| action),
                _ => Ok(Self::Other),
            },
            manager => rare(manager, info, main, major).map(|(_, action)| action),
        };
        action.map_err(|_| record.misshapen(major))
    }
}

fn rare(manager: u8, info: u8, input: &[u8], major: Major) -> Parsed<'_, Action<'_>> {
    // 15 gave the number of 14's DROP DATABASE to the new way of creating one.
    let drop_database = if major == Major::V14 { 0x10 } else { 0x20 };
    match (manager, info) {
        (manager::XLOG, 0x00) => checkpoint(input, true),
        (manager::XLOG, 0x10) => checkpoint(input, false),
        (manager::XLOG, 0x50) => lsn.map(Action::BackupEnd).parse(input),
        (manager::XLOG, 0x60) => {
            let (rest, level) = le_u32(field::bytes(input, 20)?.0)?;
            let logical = level >= super::LOGICAL_LEVEL;
            Ok((rest, Action::WalLevel { logical }))
        }
        (manager::XLOG, 0x80) => le_u8.map(|on| Action::FullPageWrites(on != 0)).parse(input),
        (manager::XLOG, 0x90) => Ok((input, Action::EndOfRecovery)),
        (manager::STORAGE, 0x10) => match (rel_file, le_u32).parse(input)? {
            (rest, (file, 0)) => Ok((rest, Action::CreateFile(file))),
            (rest, _other_fork) => Ok((rest, Action::Other)),
        },
        (manager::STORAGE, 0x20) => match (le_u32, rel_file, le_u32).parse(input)? {
            (rest, (pages, file, forks)) if forks & 1 != 0 => {
                Ok((rest, Action::ShortenFile(file, pages)))
            }
            (rest, _other_forks) => Ok((rest, Action::Other)),
        },
        (manager::DATABASE, 0x00) => ((oid, oid), (oid, oid))
            .map(|(to, from)| Action::CopyDatabase { from, to })
            .parse(input),
        (manager::DATABASE, _) if info == drop_database => (oid, length_count(le_u32, oid))
            .map(|(database, tablespaces)| Action::DropDatabase {
                database,
                tablespaces,
            })
            .parse(input),
        (manager::DATABASE, 0x10) => (oid, oid)
            .map(|(database, tablespace)| Action::CreateDatabase {
                database,
                tablespace,
            })
            .parse(input),
        (manager::MULTIXACT, 0x20) => {
            let members = length_count(le_u32, (xid, le_u32));
            let (rest, (id, _offset, members)) = (le_u32, le_u32, members).parse(input)?;
            let updater = members.iter().find(|member| multixact_updates(member.1));
            let updater = updater.map(|member| member.0);
            Ok((rest, Action::CreateMultixact { id, updater }))
        }
        (manager::RELMAP, 0x00) => (oid, oid, le_u32, relation_map)
            .map(|(database, _tablespace, _size, map)| Action::MapRelations { database, map })
            .parse(input),
        (manager::STANDBY, 0x10) => xid
            .map(Action::OldestRunning)
            .parse(field::bytes(input, 16)?.0),
        (manager::MESSAGE, 0x00) => message(input),
        _ => Ok((input, Action::Other)),
    }
}

fn truncate(input: &[u8]) -> Parsed<'_, Action<'_>> {
    let (input, (database, count, flags)) = (oid, le_u32, le_u32).parse(input)?;
    let (input, tables) = field::items(input, count)?;
    let action = Action::Truncate {
        database,
        tables: tables
            .iter()
            .map(|oid| Oid(u32::from_le_bytes(*oid)))
            .collect(),
        cascade: flags & 0x01 != 0,
        restart_identity: flags & 0x02 != 0,
    };
    Ok((input, action))
}

fn assignment(input: &[u8]) -> Parsed<'_, Action<'_>> {
    (xid, length_count(le_u32, xid))
        .map(|(top, subtransactions)| Action::Assign {
            top,
            subtransactions,
        })
        .parse(input)
}

fn message(input: &[u8]) -> Parsed<'_, Action<'_>> {
    let (input, (database, flags, prefix_size, size)) =
        (oid, le_u32, le_u64, le_u64).parse(input)?;
    let (input, prefix) = field::bytes(input, prefix_size as usize)?;
    let (input, content) = field::bytes(input, size as usize)?;
    let message = Message {
        database,
        transactional: flags & 0xFF != 0,
        prefix: prefix.strip_suffix(&[0]).unwrap_or(prefix),
        content,
    };
    Ok((input, Action::Message(message)))
}

fn checkpoint(input: &[u8], shutdown: bool) -> Parsed<'_, Action<'_>> {
    let skip = |size| move |input| field::bytes(input, size);
    let (rest, (redo, _, full_page_writes, _, next_xid, _, oldest_unfrozen, _, oldest_running)) = (
        lsn,
        skip(8),
        le_u8,
        skip(7),
        xid,
        skip(16),
        xid,
        skip(32),
        xid,
    )
        .parse(input)?;
    let checkpoint = Checkpoint {
        shutdown,
        redo,
        full_page_writes: full_page_writes != 0,
        next_xid,
        oldest_unfrozen,
        oldest_running: Some(oldest_running).filter(|xid| xid.is_normal()),
    };
    Ok((rest, Action::Checkpoint(checkpoint)))
}

fn relation_map(input: &[u8]) -> Parsed<'_, RelationMap> {
    let magic = nom::combinator::verify(le_u32, |&magic| magic == 0x0059_2717);
    let entries = length_count(le_u32, (oid, oid)).map(RelationMap);
    nom::sequence::preceded(magic, entries).parse(input)
}
