//! What is wrong at present, and what to do about it. Faults are derived from the sources' state,
//! so none outlives its cause.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use super::report::Health::{Error, Warning};
use super::report::{Fault, FaultKind as Kind, Health, HolderKind, bytes, seconds};
use super::view::{ConsumerView, SourceView};
use crate::alerts::AlertKind;
use crate::source::{Overview, Phase, SourceState};
use crate::store::{LogStatus, SlotName, SlotState, SourceDir, disk};
use crate::targets::{TargetConfig, TargetState, TargetStatus, Verdict};
use crate::text::one_line;
use crate::upstream::{ReceiverState, Replaced, rewind_remedy};

/// How long a sync, or the wait for a standby, may take before it is a fault.
const LONGEST_WAIT: Duration = Duration::from_secs(5);

pub fn of_process(overview: &Overview) -> Vec<Fault> {
    let mut faults = Vec::new();
    if let Some(rejection) = &overview.rejection {
        let message = format!("{rejection}; waltee runs as before until the next reload");
        faults.push(fault(Kind::ConfigRejected, Warning, message));
    }
    for name in disk::list(&overview.data_dir).unwrap_or_default() {
        let dir = SourceDir::new(&overview.data_dir, &name);
        let configured = overview.sources.iter().any(|it| it.config.name == name);
        if !configured && dir.holds_source() {
            let message = format!(
                "{} holds {} of a source that is not configured, whose primary may be keeping WAL for waltee; put the source back, or remove the directory and drop waltee's slot there, unless another source now uses that slot",
                dir.path().display(),
                bytes(disk::size(dir.path()))
            );
            faults.push(fault(Kind::Leftover, Warning, message));
        }
    }
    faults
}

/// Returns a source's faults, errors first, and a cause before its effects.
pub fn of_source(state: &SourceState, phase: &Phase, view: Option<&SourceView>) -> Vec<Fault> {
    let mut faults = Vec::new();
    let is_spare = state.config.spare_of.is_some();
    let shortages = disk::shortages();
    if let Some(it) = (shortages.iter()).find(|it| it.path.starts_with(state.dir.path())) {
        faults.push(fault(Kind::DiskFull, Error, it.message.clone()));
    }
    match phase {
        Phase::Opening | Phase::Running(_) => {}
        Phase::Refused(reason) if is_spare || state.dir.holds_source() => {
            faults.push(fault(Kind::SpareUnready, Error, reason.clone()));
        }
        Phase::Replaced => faults.push(fault(Kind::Replaced, Error, Replaced.to_string())),
        Phase::Refused(reason) => faults.push(unavailable(reason)),
        Phase::Failed(reason) => {
            let message =
                format!("{reason}; when that is mended, a reload starts the source again");
            faults.push(fault(Kind::SourceStopped, Error, message));
        }
    }
    for (kind, message) in state.alerts.list() {
        let (kind, severity) = match kind {
            AlertKind::DataHeldBack => (Kind::DataHeldBack, Error),
            AlertKind::DatabaseUnreadable => (Kind::DatabaseUnreadable, Error),
            AlertKind::SlotDamaged => (Kind::SlotDamaged, Error),
            AlertKind::NameUnmatched => (Kind::NameUnmatched, Warning),
            AlertKind::ToastUnfilled => (Kind::ToastUnfilled, Warning),
            AlertKind::ToastMissing => (Kind::ToastMissing, Warning),
            AlertKind::StandbyForked => (Kind::StandbyForked, Error),
            AlertKind::SlotLeftover => (Kind::Leftover, Warning),
            AlertKind::SpareAbsent => (Kind::SpareAbsent, Warning),
            AlertKind::SpareLost => (Kind::SpareLost, Error),
            AlertKind::SpareUnready => (Kind::SpareUnready, Warning),
            AlertKind::CommitsWait => (Kind::CommitsWait, Warning),
        };
        faults.push(fault(kind, severity, message));
    }
    if let Some(view) = view {
        of_running(&state.config.name, view, &mut faults);
        let targets = state.targets();
        // A spare's slots are its first's, which reports on them.
        for consumer in view.consumers.iter().filter(|_| !is_spare) {
            let is_configured = |it: &Arc<TargetConfig>| it.name == consumer.name;
            match &consumer.target {
                Some(target) => faults.extend(of_target(target)),
                None if consumer.kind == HolderKind::Target
                    && targets.iter().any(is_configured) => {}
                None if consumer.name == SlotName::of_spare().as_str() => {}
                None => faults.extend(of_slot(&state.config.name, consumer)),
            }
        }
    }
    faults.sort_by_key(|fault| (Reverse(fault.severity), fault.kind));
    faults
}

fn of_running(source: &str, view: &SourceView, faults: &mut Vec<Fault>) {
    let handles = view.handles;
    match handles.primary.receiver_state() {
        ReceiverState::Connecting | ReceiverState::Streaming => {}
        ReceiverState::Broken(reason) => faults.push(unavailable(&reason)),
        ReceiverState::OtherMajor(wrong) => {
            let message = format!("{wrong} --source {source}");
            faults.push(fault(Kind::PrimaryUpgraded, Error, message));
        }
    }
    for (standby, fork) in handles.standbys.past_fork() {
        let remedy = rewind_remedy(handles.primary.conninfo(), &handles.primary.server());
        let message =
            format!("{standby} is past the fork at {fork}, and can never stream; {remedy}");
        faults.push(fault(Kind::StandbyForked, Error, message));
    }
    let head = handles.spool.head();
    let (unsynced, unsettled) = (view.unsynced_for(), view.age(head.settled));
    if unsynced > LONGEST_WAIT {
        let message = format!(
            "WAL has waited {} to be synced, and is not acknowledged meanwhile; check the disk",
            seconds(unsynced.as_secs_f64())
        );
        faults.push(fault(Kind::DiskSlow, Warning, message));
    }
    let has_standby = view.consumers.iter().any(|it| view.replayed(it).is_some());
    if head.settled < head.flushed && !has_standby && unsettled > LONGEST_WAIT {
        let message = "no standby is connected, so nothing is acknowledged or decoded; start one, or turn wait_for_standby off";
        faults.push(fault(Kind::StandbyAbsent, Error, message.into()));
    }
    match &handles.log.head().borrow().status {
        LogStatus::Running => {}
        LogStatus::Stopped(reason) => {
            let message = format!("{reason}; when that is mended, a reload starts it again");
            faults.push(fault(Kind::DecoderStopped, Error, message));
        }
        LogStatus::Starting(reason) => {
            let reason = format!("{reason}; it goes on by itself");
            let message = format!("nothing is decoded yet: {reason}");
            faults.push(fault(Kind::DecoderWaiting, Warning, message));
        }
    }
    if let Some(filling) = handles.toast.borrow().filling {
        let (percent, size) = (filling.percent(), bytes(filling.bytes));
        let message = format!(
            "decoding waits while the TOAST store is filled from the standby: {percent}%, {size} so far; it goes on by itself"
        );
        faults.push(fault(Kind::DecoderWaiting, Warning, message));
    }
    for notice in handles.notices.borrow().iter() {
        let severity = if notice.is_error { Error } else { Warning };
        let has_slot = |it: &&ConsumerView| {
            (it.slot.as_ref()).is_some_and(|it| Some(&it.name) == notice.slot.as_ref())
        };
        let consumer = view.consumers.iter().find(has_slot);
        faults.push(Fault {
            consumer: consumer.map(|it| it.name.clone()),
            ..fault(Kind::Retention, severity, notice.message.clone())
        });
    }
}

fn of_target(status: &TargetStatus) -> Vec<Fault> {
    let (name, source, mut faults) = (&status.target, &status.source, Vec::new());
    let mut add = |kind, severity, message| {
        faults.push(Fault {
            consumer: Some(name.clone()),
            ..fault(kind, severity, message)
        })
    };
    let copy_waits = status.copying.as_ref().and_then(|it| it.waiting.as_ref());
    match (&status.state, copy_waits) {
        (TargetState::Stopped(stop), _) => add(
            Kind::ConsumerStopped,
            Error,
            format!("target {name} is stopped: {stop}"),
        ),
        (TargetState::Waiting(reason), _) | (_, Some(reason)) => {
            add(
                Kind::ConsumerWaiting,
                Warning,
                format!(
                    "target {name} is waiting: {reason}; it goes on by itself when that is mended"
                ),
            );
        }
        _ => {}
    }
    for stop in &status.stopped_tables {
        add(
            Kind::ConsumerStopped,
            Error,
            format!("target {name} is stopped: {stop} (the other tables go on)"),
        );
    }
    for check in status
        .checks
        .values()
        .filter(|it| it.verdict == Verdict::Different)
    {
        let (table, count) = (&check.table, check.differences);
        let remedy = format!(
            "waltee target verify {name} --source {source} names them, and mends them with --repair"
        );
        add(
            Kind::TableDiffers,
            Error,
            format!(
                "table {table} at target {name} differs from the source (rows: {count}); {remedy}"
            ),
        );
    }
    if !status.stale_tables.is_empty() {
        let remedy = "each is brought up to date by itself, unless it is not logged at the source";
        add(
            Kind::TableStale,
            Warning,
            format!(
                "target {name} shows earlier rows of {}; {remedy}",
                status.stale_list()
            ),
        );
    }
    for (job, reason) in &status.failing_jobs {
        add(
            Kind::ConsumerWaiting,
            Warning,
            format!(
                "target {name} cannot {job}: {reason}; it goes on by itself when that is mended"
            ),
        );
    }
    faults
}

fn of_slot(source: &str, consumer: &ConsumerView) -> Option<Fault> {
    let (name, listed) = (&consumer.name, consumer.slot.as_ref()?);
    let slot = &listed.name;
    let drop = format!("waltee slot drop {slot} --source {source}");
    let slot_error = listed.slot.check(slot).err().map(|it| it.to_string());
    let (kind, severity, message) = match (listed.slot.condition, slot_error, &listed.error) {
        _ if consumer.kind == HolderKind::Target => {
            let message = format!(
                "target {name} is not configured, and its slot keeps changes; put it back, or run: {drop}"
            );
            (Kind::Leftover, Warning, message)
        }
        (SlotState::Lost, Some(message), _) => (Kind::SlotLost, Error, message),
        (_, Some(message), _) => (
            Kind::SlotOrphaned,
            Error,
            format!("{message} --source {source}"),
        ),
        (_, _, Some(error)) => {
            let error = format!("{error}; mend that, and connect the consumer again");
            let message = format!("the stream of slot \"{slot}\" ended in an error: {error}");
            (Kind::ConsumerStopped, Error, message)
        }
        _ if consumer.kind == HolderKind::Physical && listed.user.is_none() => {
            let message = format!(
                "nothing streams from physical slot \"{slot}\"; start its standby, or run: {drop}"
            );
            (Kind::StandbyAbsent, Warning, message)
        }
        _ => return None,
    };
    let consumer = Some(name.clone());
    Some(Fault {
        consumer,
        ..fault(kind, severity, message)
    })
}

fn unavailable(reason: &str) -> Fault {
    let remedy = "check the server and the way to it, and waltee connects again by itself";
    fault(
        Kind::PrimaryUnavailable,
        Error,
        format!("{reason}; {remedy}"),
    )
}

fn fault(kind: Kind, severity: Health, message: String) -> Fault {
    Fault {
        kind,
        severity,
        consumer: None,
        message: one_line(message),
    }
}
