//! The commands that create, read, alter and drop slots.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;
use tracing::info;

use super::shared::{check_running, explain};
use super::sql::SnapshotAction;
use super::{ClientSession, Failure, blocking};
use crate::change::Database;
use crate::format;
use crate::store::{Lease, LogHead, Slot, SlotError, SlotName, SlotState, Slots};
use crate::wal::{Lsn, Timeline};
use crate::wire::backend::ColumnType::{Int8, Text};
use crate::wire::{CommandOption, SqlError, SqlState};

/// A client that reconnects at once can be here before its old session has seen the disconnection.
const RELEASE_WAIT: Duration = Duration::from_millis(500);
/// How long a command waits for the decoder without saying so.
const QUIET_WAIT: Duration = Duration::from_secs(5);

/// The options of CREATE_REPLICATION_SLOT and ALTER_REPLICATION_SLOT.
#[derive(Default)]
struct Options {
    reserve_wal: Option<bool>,
    snapshot: Option<SnapshotAction>,
    two_phase: Option<bool>,
    failover: Option<bool>,
}

impl ClientSession {
    /// Takes a slot for one command: a temporary slot of this session, or one that is not in use.
    pub async fn acquire(&self, name: &SlotName) -> Result<Arc<Lease>, SlotError> {
        match self.temporary.iter().find(|lease| lease.name() == name) {
            Some(own) => Ok(own.clone()),
            None => match acquire(&self.shared.slots, name, self.id()).await {
                Err(SlotError::InUse(name, id)) => {
                    Err(SlotError::InUse(name, self.permit.pid_of(id)))
                }
                acquired => Ok(acquired?.into()),
            },
        }
    }

    /// Keeps a new slot: for good, or until the session ends if it is `temporary`.
    pub(super) async fn keep_slot(&mut self, lease: Lease, temporary: bool) -> Result<(), Failure> {
        let (name, slot) = (lease.name().clone(), lease.slot());
        if slot.logical.is_some() {
            self.note_reported(slot.timeline, slot.position);
        }
        if temporary {
            self.temporary.push(lease.into());
        } else {
            blocking(move || lease.persist()).await?;
            self.shared.slots.reach_spare().await;
            info!("created slot {name}");
        }
        Ok(())
    }

    /// Returns the database of a connection that is fit for logical decoding.
    pub fn database(&self) -> Result<&Database, SqlError> {
        self.login.database.as_ref().ok_or_else(|| {
            let message = "logical decoding requires a database connection; connect with replication=database";
            SqlError::new(SqlState::NOT_IN_PREREQUISITE_STATE, message)
        })
    }

    /// Waits until the log can be read. If that takes a while, the client is told why.
    pub async fn readable_log(&mut self) -> Result<LogHead, Failure> {
        if let Ok(head) = timeout(QUIET_WAIT, self.shared.readable_log()).await {
            return Ok(head?);
        }
        self.warn(explain(&self.shared.status()));
        self.connection.outbox.flush().await?;
        tokio::select! {
            head = self.shared.readable_log() => Ok(head?),
            closed = self.connection.inbox.closed() => Err(closed.into()),
        }
    }

    pub(super) async fn create_slot(
        &mut self,
        name: &SlotName,
        temporary: bool,
        plugin: Option<String>,
        options: &[CommandOption],
    ) -> Result<(), Failure> {
        let (lease, snapshot) = match &plugin {
            Some(plugin) => self.create_logical(name, plugin, options).await?,
            None => {
                let reserve = Options::parse(options, &["reserve_wal"])?.reserve_wal;
                (self.create_physical(name, reserve == Some(true))?, None)
            }
        };
        let slot = lease.slot();
        self.keep_slot(lease, temporary).await?;
        let consistent_point = slot.logical.map_or(Lsn::ZERO, |_| slot.position);
        self.row(&[
            ("slot_name", Text, Some(name.to_string())),
            ("consistent_point", Text, Some(consistent_point.to_string())),
            ("snapshot_name", Text, snapshot),
            ("output_plugin", Text, plugin),
        ]);
        self.complete("CREATE_REPLICATION_SLOT");
        Ok(())
    }

    pub(super) fn create_physical(
        &self,
        name: &SlotName,
        reserve: bool,
    ) -> Result<Lease, SqlError> {
        let spool = &self.shared.spool;
        let position = if reserve { spool.start() } else { Lsn::ZERO };
        let slot = Slot::physical(spool.head().timeline, position);
        Ok(self.shared.slots.create(name, slot, self.id())?)
    }

    /// Returns the earliest position at which a logical slot that is created now may start.
    pub(super) async fn start_of_new_slot(&mut self) -> Result<(Timeline, Lsn), Failure> {
        check_running(&self.readable_log().await?)?;
        let (timeline, end) = self.shared.wal_end().await;
        Ok((
            timeline,
            end.max(self.shared.log.start().unwrap_or_default()),
        ))
    }

    /// Returns the slot's lease, and the name of the snapshot if one is exported.
    async fn create_logical(
        &mut self,
        name: &SlotName,
        plugin: &str,
        options: &[CommandOption],
    ) -> Result<(Lease, Option<String>), Failure> {
        let options = Options::parse(options, &["snapshot", "two_phase", "failover"])?;
        let database = self.database()?.oid;
        check_plugin(plugin)?;
        let snapshot = options.snapshot.unwrap_or(match self.shared.standby {
            Some(_) => SnapshotAction::Export,
            None => SnapshotAction::Nothing,
        });
        let head = self.readable_log().await?;
        check_running(&head)?;
        // The slot exists before its position is chosen, so that nothing after that is trimmed.
        let at = |timeline, position| Slot::logical(timeline, position, database, plugin.into());
        let lease = (self.shared.slots).create(name, at(head.timeline, head.decoded), self.id())?;
        let (timeline, from) = self.start_of_new_slot().await?;
        let ((timeline, position), exported) = match snapshot {
            SnapshotAction::Nothing => ((timeline, from), None),
            SnapshotAction::Use => (self.use_snapshot(from).await?, None),
            SnapshotAction::Export => {
                let (position, name) = self.export_snapshot(from).await?;
                (position, Some(name))
            }
        };
        let mut slot = at(timeline, position);
        if snapshot != SnapshotAction::Nothing {
            // What the copy holds counts as sent, should a failover undo it.
            slot.send(position, position);
        }
        if let Some(logical) = &mut slot.logical {
            logical.two_phase = (options.two_phase == Some(true)).then_some(slot.position);
            logical.failover = options.failover == Some(true);
        }
        lease.update(|reserved| *reserved = slot);
        Ok((lease, exported))
    }

    pub(super) async fn remove_slot(&mut self, name: &SlotName, wait: bool) -> Result<(), Failure> {
        let lease = loop {
            match self.acquire(name).await {
                Err(SlotError::InUse(..)) if wait => {
                    info!("waiting to drop slot {name}, which is in use");
                    // A client that has left must not drop the slot much later.
                    tokio::select! {
                        () = self.shared.slots.released(name) => {}
                        closed = self.connection.inbox.closed() => return Err(closed.into()),
                    }
                }
                other => break other?,
            }
        };
        self.temporary.retain(|own| own.name() != name);
        blocking(move || lease.remove()).await?;
        self.shared.standbys.forget_slot(name);
        self.shared.slots.reach_spare().await;
        info!("dropped slot {name}");
        Ok(())
    }

    pub(super) fn read_slot(&mut self, name: &str) -> Result<(), Failure> {
        let name = name.parse().ok();
        let slot = name.and_then(|name| Some(self.shared.slots.get(&name)?.slot));
        if slot.as_ref().is_some_and(|slot| slot.logical.is_some()) {
            let message = "cannot use READ_REPLICATION_SLOT with a logical replication slot";
            return Err(Failure::error(SqlState::FEATURE_NOT_SUPPORTED, message));
        }
        let is_valid = |slot: &&Slot| slot.condition == SlotState::Sound;
        let position = slot.as_ref().filter(is_valid).and_then(Slot::reserved);
        let timeline = position.map(|lsn| self.shared.spool.history().timeline_at(lsn));
        self.row(&[
            ("slot_type", Text, slot.map(|_| "physical".to_owned())),
            ("restart_lsn", Text, position.map(|lsn| lsn.to_string())),
            ("restart_tli", Int8, timeline.map(|it| it.to_string())),
        ]);
        self.complete("READ_REPLICATION_SLOT");
        Ok(())
    }

    pub(super) async fn alter_slot(
        &mut self,
        name: &SlotName,
        options: &[CommandOption],
    ) -> Result<(), Failure> {
        let options = Options::parse(options, &["two_phase", "failover"])?;
        let lease = self.acquire(name).await?;
        let altered = lease.update(|slot| {
            let logical = slot.logical.as_mut()?;
            logical.failover = options.failover.unwrap_or(logical.failover);
            if let Some(on) = options.two_phase {
                logical.two_phase = on.then(|| logical.two_phase.unwrap_or(slot.position));
            }
            Some(())
        });
        if altered.is_none() {
            let message = "cannot use ALTER_REPLICATION_SLOT with a physical replication slot";
            return Err(Failure::error(SqlState::FEATURE_NOT_SUPPORTED, message));
        }
        blocking(move || lease.save()).await?;
        self.complete("ALTER_REPLICATION_SLOT");
        Ok(())
    }
}

pub fn check_plugin(plugin: &str) -> Result<(), Failure> {
    if format::is_known(plugin) {
        return Ok(());
    }
    let known = format::PLUGINS.join(", ");
    let message = format!("waltee has no output plugin \"{plugin}\"; use one of {known}");
    Err(Failure::error(SqlState::UNDEFINED_FILE, message))
}

/// Takes a slot, allowing its last user a moment to let go.
pub async fn acquire(slots: &Slots, name: &SlotName, user: u32) -> Result<Lease, SlotError> {
    let _ = timeout(RELEASE_WAIT, slots.released(name)).await;
    slots.try_acquire(name, user)
}

/// Makes every change to the slot so far durable. A file system that copies on write cannot do
/// that when it is full, and then the stream matters more: the save is left to the background.
pub async fn save_if_room(lease: &Arc<Lease>) -> Result<(), Failure> {
    let saving = lease.clone();
    match blocking(move || saving.save()).await {
        Err(error) if error.is_full() => lease.update(|_| Ok(())),
        saved => Ok(saved?),
    }
}

impl Options {
    fn parse(given: &[CommandOption], allowed: &[&str]) -> Result<Self, SqlError> {
        let syntax = |message: String| Err(SqlError::new(SqlState::SYNTAX_ERROR, message));
        let mut options = Self::default();
        for option in given {
            let name = option.name.as_str();
            let repeated = match (name, option.value.as_deref()) {
                _ if !allowed.contains(&name) => {
                    let allowed = allowed.join(", ");
                    return syntax(format!(
                        "unrecognized option \"{name}\"; this takes {allowed}"
                    ));
                }
                ("snapshot", Some(b"export")) => {
                    set_once(&mut options.snapshot, SnapshotAction::Export)
                }
                ("snapshot", Some(b"use")) => set_once(&mut options.snapshot, SnapshotAction::Use),
                ("snapshot", Some(b"nothing")) => {
                    set_once(&mut options.snapshot, SnapshotAction::Nothing)
                }
                ("snapshot", _) => {
                    return syntax("snapshot takes 'export', 'use' or 'nothing'".into());
                }
                ("reserve_wal", _) => set_once(&mut options.reserve_wal, option.flag()?),
                ("two_phase", _) => set_once(&mut options.two_phase, option.flag()?),
                _ => set_once(&mut options.failover, option.flag()?),
            };
            if repeated {
                return syntax("conflicting or redundant options".into());
            }
        }
        Ok(options)
    }
}

/// Sets an option, and returns whether it was set before.
fn set_once<T>(option: &mut Option<T>, value: T) -> bool {
    option.replace(value).is_some()
}
