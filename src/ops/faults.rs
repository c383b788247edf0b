//! What is wrong now, and what to do about it. A fault is read off the state that it consists in,
//! so none outlives its cause.

use std::cmp::Reverse;
use std::time::Duration;

use super::gather::{Look, Reader};
use super::holders::size_of;
use super::report::Health::{Error, Warning};
use super::report::{Fault, FaultKind as Kind, Health, Role, bytes, seconds};
use crate::source::{Overview, Phase, SourceState};
use crate::store::{Condition, LogStatus, SourceDir, Spool, disk};
use crate::upstream::Contact;

/// How long a sync, or the wait for a standby, may take before it is a fault.
const PATIENCE: Duration = Duration::from_secs(5);

pub fn of_process(overview: &Overview) -> Vec<Fault> {
    let mut faults = Vec::new();
    if let Some(rejection) = &overview.rejection {
        let message = format!("{rejection}; waltee runs as before until the next reload");
        faults.push(fault(Kind::ConfigRejected, Warning, message));
    }
    for name in disk::list(&overview.data_dir).unwrap_or_default() {
        let dir = SourceDir::new(&overview.data_dir, &name);
        let configured = overview.sources.iter().any(|it| it.config.name == name);
        if !configured && Spool::exists(&dir.wal()) {
            let message = format!(
                "{} holds {} of a source that is not configured, whose primary may be keeping WAL for waltee; put the source back, or remove the directory and drop waltee's slot there, unless another source now uses that slot",
                dir.path().display(),
                bytes(size_of(dir.path()))
            );
            faults.push(fault(Kind::Leftover, Warning, message));
        }
    }
    faults
}

/// The gravest first, and a cause before its effects.
pub fn of_source(vitals: &SourceState, phase: &Phase, look: Option<&Look>) -> Vec<Fault> {
    let mut faults = Vec::new();
    let shortages = disk::shortages();
    if let Some(it) = (shortages.iter()).find(|it| it.path.starts_with(vitals.dir.path())) {
        faults.push(fault(Kind::DiskFull, Error, it.message.clone()));
    }
    match phase {
        Phase::Opening | Phase::Running(_) => {}
        Phase::Refused(reason) => faults.push(unavailable(reason)),
        Phase::Failed(reason) => {
            let message =
                format!("{reason}; when that is mended, a reload starts the source again");
            faults.push(fault(Kind::SourceStopped, Error, message));
        }
    }
    if let Some(look) = look {
        of_parts(look, &mut faults);
        for reader in &look.readers {
            faults.extend(of_reader(&vitals.config.name, reader));
        }
    }
    faults.sort_by_key(|fault| (Reverse(fault.severity), fault.kind));
    faults
}

fn of_parts(look: &Look, faults: &mut Vec<Fault>) {
    let parts = look.parts;
    if let Contact::Broken(reason) = parts.primary.contact() {
        faults.push(unavailable(&reason));
    }
    let head = parts.spool.head();
    let (unsynced, unsettled) = (look.unsynced_for(), look.age(head.settled));
    if unsynced > PATIENCE {
        let message = format!(
            "WAL has waited {} to be synced, and is not acknowledged meanwhile; check the disk",
            seconds(unsynced.as_secs_f64())
        );
        faults.push(fault(Kind::DiskSlow, Warning, message));
    }
    let has_standby = look.readers.iter().any(|it| look.replayed(it).is_some());
    if head.settled < head.flushed && !has_standby && unsettled > PATIENCE {
        let message = "no standby is connected, so nothing is acknowledged or decoded; start one, or turn wait_for_standby off";
        faults.push(fault(Kind::StandbyAbsent, Error, message.into()));
    }
    match &parts.log.head().borrow().status {
        LogStatus::Running => {}
        LogStatus::Stopped(reason) => {
            let message = advised(reason, "when that is mended, a reload starts it again");
            faults.push(fault(Kind::DecoderStopped, Error, message));
        }
        LogStatus::Starting(reason) => {
            let reason = advised(reason, "it goes on by itself");
            let message = format!("nothing is decoded yet: {reason}");
            faults.push(fault(Kind::DecoderWaiting, Warning, message));
        }
    }
    for notice in parts.notices.borrow().iter() {
        let severity = if notice.is_error { Error } else { Warning };
        let has_slot = |it: &&Reader| it.slot.as_ref().map(|it| &it.name) == notice.slot.as_ref();
        let reader = look
            .readers
            .iter()
            .filter(|it| it.slot.is_some())
            .find(has_slot);
        faults.push(Fault {
            consumer: reader.map(|it| it.name.clone()),
            ..fault(Kind::Retention, severity, notice.message.clone())
        });
    }
}

fn of_reader(source: &str, reader: &Reader) -> Option<Fault> {
    let name = &reader.name;
    let (kind, severity, message) = match (&reader.target, &reader.slot) {
        (Some(target), _) => {
            let message = format!("target {name} is {target}");
            match target.word() {
                "stopped" => (Kind::ConsumerStopped, Error, message),
                "waiting" => (
                    Kind::ConsumerWaiting,
                    Warning,
                    advised(&message, "it goes on by itself when that is mended"),
                ),
                _ => return None,
            }
        }
        (None, None) => return None,
        (None, Some(listed)) => {
            let slot = &listed.name;
            let drop = format!("waltee slot drop {slot} --source {source}");
            let unsound = listed.slot.check(slot).err().map(|it| it.to_string());
            match (listed.slot.condition, unsound, &listed.error) {
                _ if reader.role == Role::Target => {
                    let message = format!(
                        "target {name} is not configured, and its slot keeps changes; put it back, or run: {drop}"
                    );
                    (Kind::Leftover, Warning, message)
                }
                (Condition::Lost, Some(message), _) => (Kind::SlotLost, Error, message),
                (_, Some(message), _) => (
                    Kind::SlotOrphaned,
                    Error,
                    format!("{message} --source {source}"),
                ),
                (_, _, Some(error)) => {
                    let error = advised(error, "mend that, and connect the consumer again");
                    let message =
                        format!("the stream of slot \"{slot}\" ended in an error: {error}");
                    (Kind::ConsumerStopped, Error, message)
                }
                _ if reader.role == Role::Physical && listed.user.is_none() => {
                    let message = format!(
                        "nothing streams from physical slot \"{slot}\"; start its standby, or run: {drop}"
                    );
                    (Kind::StandbyAbsent, Warning, message)
                }
                _ => return None,
            }
        }
    };
    let consumer = Some(name.clone());
    Some(Fault {
        consumer,
        ..fault(kind, severity, message)
    })
}

fn unavailable(reason: &str) -> Fault {
    let remedy = "check the server and the way to it, and waltee connects again by itself";
    fault(Kind::PrimaryUnavailable, Error, advised(reason, remedy))
}

/// An error that knows its remedy gives it after a semicolon. The others get this one.
fn advised(error: &str, remedy: &str) -> String {
    match error.contains("; ") {
        true => error.to_owned(),
        false => format!("{error}; {remedy}"),
    }
}

fn fault(kind: Kind, severity: Health, message: String) -> Fault {
    Fault {
        kind,
        severity,
        consumer: None,
        message: message.replace(char::is_control, " "),
    }
}
