//! Who keeps a source's files from being removed, and why.

use std::cmp::Reverse;
use std::path::Path;

use super::gather::{Look, Reader};
use super::report::{Disk, Holder, Role};
use crate::source::{SourceHandles, SourceState};
use crate::store::LogStatus;
use crate::wal::Lsn;

pub fn disk(vitals: &SourceState, look: Option<&Look>) -> Disk {
    let (used_bytes, mut holders) = match look {
        Some(look) => of_running(vitals, look),
        None => {
            let size = size_of(vitals.dir.path());
            let reason = "nothing is trimmed while the source does not run";
            (size, vec![own(Role::Source, size, reason.into())])
        }
    };
    holders.retain(|holder| holder.bytes > 0);
    holders.sort_by_key(|holder| Reverse(holder.bytes));
    Disk {
        used_bytes,
        limit_bytes: vitals.config.max_size,
        holders,
    }
}

fn of_running(vitals: &SourceState, look: &Look) -> (u64, Vec<Holder>) {
    let SourceHandles { spool, log, .. } = look.parts;
    let needs = *look.parts.decoder_needs.borrow();
    let (mut wal_floor, mut log_floor, mut holders) = (needs, needs, Vec::new());
    for reader in &look.readers {
        let Some(from) = reader.slot.as_ref().and_then(|slot| slot.holds) else {
            continue;
        };
        let (floor, bytes) = match reader.role {
            Role::Physical => (&mut wal_floor, spool.size_from(from)),
            _ => (&mut log_floor, log.size_from(from)),
        };
        *floor = from.min(*floor);
        holders.push(Holder {
            kind: reader.role,
            name: Some(reader.name.clone()),
            bytes,
            reason: reason(reader, from),
        });
    }
    let why = match look.parts.log.head().borrow().status {
        LogStatus::Starting(_) => "WAL that is yet to be decoded".into(),
        LogStatus::Running => format!("WAL from {needs} on, to resume after a restart or failover"),
        LogStatus::Stopped(_) if needs == Lsn::MAX => "the newest WAL, which always stays".into(),
        LogStatus::Stopped(_) => "WAL that the stopped decoder would resume from".into(),
    };
    holders.push(own(Role::Decoder, spool.size_from(needs), why));

    let size = |wal, changes| spool.size_from(wal) + log.size_from(changes);
    let (needed, kept) = (size(wal_floor, log_floor), size(Lsn::ZERO, Lsn::ZERO));
    let keep = humantime::format_duration(vitals.config.keep_history);
    let why = format!("WAL and changes that nobody needs, for keep_history = {keep}");
    holders.push(own(Role::History, kept.saturating_sub(needed), why));

    let dir = &vitals.dir;
    let others = [
        (
            Role::Transactions,
            dir.spill(),
            "open transactions that outgrew memory",
        ),
        (
            Role::Catalog,
            dir.checkpoints(),
            "checkpoints of the catalog",
        ),
        (
            Role::Mirror,
            dir.pages(),
            "pages of tables, for old_rows or wal_level = replica",
        ),
        (
            Role::Orphans,
            dir.path().join("orphans"),
            "transactions that a failover undid, until you remove them",
        ),
    ];
    let others = others.map(|(role, path, why)| own(role, size_of(&path), why.into()));
    let used = kept + others.iter().map(|holder| holder.bytes).sum::<u64>();
    holders.extend(others);
    (used, holders)
}

fn reason(reader: &Reader, from: Lsn) -> String {
    let what = match reader.role {
        Role::Physical => format!("WAL from {from} on"),
        _ => format!("changes from {from} on"),
    };
    let in_use = reader.slot.as_ref().is_some_and(|slot| slot.user.is_some());
    match (&reader.target, reader.role) {
        (Some(target), _) => format!("{what}, for a target that is {}", target.word()),
        (None, Role::Target) => format!("{what}, for a target that was removed"),
        _ if in_use => format!("{what}, until its reader confirms more"),
        _ => format!("{what}, for a reader that is not connected"),
    }
}

fn own(kind: Role, bytes: u64, reason: String) -> Holder {
    let name = None;
    Holder {
        kind,
        name,
        bytes,
        reason,
    }
}

/// The bytes of the files under `path`. One that goes away meanwhile counts as empty.
pub fn size_of(path: &Path) -> u64 {
    let (mut pending, mut total) = (vec![path.to_owned()], 0);
    while let Some(dir) = pending.pop() {
        for entry in dir.read_dir().into_iter().flatten().flatten() {
            match entry.metadata() {
                Ok(found) if found.is_dir() => pending.push(entry.path()),
                found => total += found.map_or(0, |file| file.len()),
            }
        }
    }
    total
}
