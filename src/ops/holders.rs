//! The holders of a source's disk space: whoever keeps files from being removed, and why.

use std::cmp::Reverse;

use super::report::{DiskUse, Holder, HolderKind, ToastUse};
use super::view::{ConsumerView, SourceView};
use crate::decode::TableScope;
use crate::source::{SourceHandles, SourceState};
use crate::store::{LogStatus, disk};
use crate::wal::Lsn;

const SPILL: &str = "transactions that outgrew memory, until a checkpoint after their end";
const CHECKPOINTS: &str = "checkpoints of the catalog";
const PAGES: &str = "pages of tables, for old_rows, large_objects or wal_level = replica";
const TOAST: &str = "out-of-line values that rows have, for toast = fill";
const CACHE: &str = "pages that the edge codes against, up to its --cache-size";
const ORPHANS: &str = "transactions that a failover undid, until you remove them";
const RESERVE: &str = "room set aside to checkpoint and trim, since the disk is nearly full";

pub fn disk(state: &SourceState, view: Option<&SourceView>) -> DiskUse {
    let (used_bytes, mut holders) = match view {
        Some(view) => of_running(state, view),
        None => {
            let size = disk::size(state.dir.path());
            let reason = "nothing is trimmed while the source does not run";
            (
                size,
                vec![unnamed_holder(HolderKind::Source, size, reason.into())],
            )
        }
    };
    holders.retain(|holder| holder.bytes > 0);
    holders.sort_by_key(|holder| Reverse(holder.bytes));
    DiskUse {
        used_bytes,
        limit_bytes: state.config.max_size,
        holders,
    }
}

pub fn toast(state: &SourceState, view: &SourceView) -> Option<ToastUse> {
    let status = view.handles.toast.borrow().clone();
    (state.config.decoding.toast != TableScope::None).then(|| ToastUse {
        bytes: disk::size(&state.dir.toast()),
        values: status.values as u64,
        unfilled_tables: status.unfilled_tables as u64,
        filling_percent: status.filling.map(|it| it.percent()),
    })
}

fn of_running(state: &SourceState, view: &SourceView) -> (u64, Vec<Holder>) {
    let SourceHandles { spool, log, .. } = view.handles;
    let needs = *view.handles.decoder_needs.borrow();
    let (mut wal_floor, mut log_floor, mut holders) = (needs, needs, Vec::new());
    for consumer in &view.consumers {
        let Some(from) = consumer.slot.as_ref().and_then(|slot| slot.holds) else {
            continue;
        };
        let (floor, bytes) = match consumer.kind {
            HolderKind::Physical => (&mut wal_floor, spool.size_from(from)),
            _ => (&mut log_floor, log.size_from(from)),
        };
        *floor = from.min(*floor);
        holders.push(Holder {
            kind: consumer.kind,
            name: Some(consumer.name.clone()),
            bytes,
            reason: reason(consumer, from),
        });
    }
    let why = match view.handles.log.head().borrow().status {
        LogStatus::Starting(_) => "WAL that is yet to be decoded".into(),
        LogStatus::Running => format!("WAL from {needs} on, to resume after a restart or failover"),
        LogStatus::Stopped(_) if needs == Lsn::MAX => "the newest WAL, which always stays".into(),
        LogStatus::Stopped(_) => "WAL that the stopped decoder would resume from".into(),
    };
    holders.push(unnamed_holder(
        HolderKind::Decoder,
        spool.size_from(needs),
        why,
    ));

    let size = |wal, changes| spool.size_from(wal) + log.size_from(changes);
    let (needed, kept) = (size(wal_floor, log_floor), size(Lsn::ZERO, Lsn::ZERO));
    let keep = humantime::format_duration(state.config.keep_history);
    let why = format!("WAL and changes that nobody needs, for keep_history = {keep}");
    holders.push(unnamed_holder(
        HolderKind::History,
        kept.saturating_sub(needed),
        why,
    ));

    let dir = &state.dir;
    let others = [
        (HolderKind::Transactions, dir.spill(), SPILL),
        (HolderKind::Catalog, dir.checkpoints(), CHECKPOINTS),
        (HolderKind::Mirror, dir.pages(), PAGES),
        (HolderKind::Cache, dir.cache(), CACHE),
        (HolderKind::Reserve, dir.reserve(), RESERVE),
    ];
    let others =
        others.map(|(kind, path, why)| unnamed_holder(kind, disk::size(&path), why.into()));
    holders.push(unnamed_holder(
        HolderKind::Orphans,
        dir.orphans_size(),
        ORPHANS.into(),
    ));
    // The values that only changes need count as the log's.
    let retired = log.retired_size();
    let toast = disk::size(&dir.toast()) + disk::size(&dir.toast_pages());
    holders.push(unnamed_holder(
        HolderKind::Toast,
        toast.saturating_sub(retired),
        TOAST.into(),
    ));
    let used = kept + dir.size_beside_logs().saturating_sub(retired);
    holders.extend(others);
    (used, holders)
}

fn reason(consumer: &ConsumerView, from: Lsn) -> String {
    let what = match consumer.kind {
        HolderKind::Physical => format!("WAL from {from} on"),
        _ => format!("changes from {from} on"),
    };
    let in_use = consumer
        .slot
        .as_ref()
        .is_some_and(|slot| slot.user.is_some());
    match (&consumer.target, consumer.kind) {
        (Some(target), _) => format!("{what}, for a target that is {}", target.summary()),
        (None, HolderKind::Target) => format!("{what}, for a target that this waltee does not run"),
        _ if in_use => format!("{what}, until its reader confirms more"),
        _ => format!("{what}, for a reader that is not connected"),
    }
}

fn unnamed_holder(kind: HolderKind, bytes: u64, reason: String) -> Holder {
    Holder {
        kind,
        name: None,
        bytes,
        reason,
    }
}
