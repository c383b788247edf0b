//! Carrying out the calls that a statement has made. As in PostgreSQL, no rollback undoes them.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::timeout;
use tracing::info;

use super::backend::Backend;
use super::exchange::RelayCall;
use super::journal::Obstacle;
use super::state::status_of;
use super::substitutes::{CALLS, Function};
use crate::serve::slots::check_plugin;
use crate::serve::{Failure, blocking};
use crate::store::{Slot, SlotError, SlotName};
use crate::wal::Lsn;
use crate::wire::SqlState;

/// How long a session that is terminated gets to let go of its slots.
const TERMINATION_WAIT: Duration = Duration::from_secs(5);

/// A call that a substitute has recorded.
pub struct Call {
    pub function: Function,
    pub name: String,
    /// An object with the arguments, by the names of their parameters.
    pub recorded: Value,
}

impl Call {
    /// Returns the calls since they were last taken.
    pub async fn take_all(backend: &mut Backend) -> Result<Vec<Self>, Failure> {
        let query =
            format!("SELECT encode(convert_to(current_setting('{CALLS}'), 'UTF8'), 'base64')");
        let text = backend.query_value(&query).await?.unwrap_or_default();
        if !text.is_empty() {
            backend.query_value(&format!("SET {CALLS} = ''")).await?;
        }
        let json = BASE64_STANDARD
            .decode(text.replace('\n', ""))
            .map_err(|_| invalid())?;
        let parse = |recorded: serde_json::Result<Value>| {
            let recorded = recorded.ok()?;
            let name = recorded.get("function")?.as_str()?.to_owned();
            Some(Self {
                function: Function::named(&name)?,
                name,
                recorded,
            })
        };
        let calls = serde_json::Deserializer::from_slice(&json).into_iter();
        calls.map(parse).collect::<Option<_>>().ok_or_else(invalid)
    }

    /// Returns an argument, unless it is NULL or was not given.
    pub fn optional<T: DeserializeOwned>(&self, parameter: &str) -> Result<Option<T>, Failure> {
        let value = self.recorded.get(parameter).unwrap_or(&Value::Null);
        Option::deserialize(value).map_err(|_| {
            let message = format!("the {parameter} of {} cannot be {value}", self.name);
            Failure::error(SqlState::FEATURE_NOT_SUPPORTED, message)
        })
    }

    pub fn lsn(&self, parameter: &str) -> Result<Option<Lsn>, Failure> {
        let text = self.optional::<String>(parameter)?;
        text.map(|it| it.parse().map_err(|_| invalid())).transpose()
    }

    pub fn slot(&self, parameter: &str) -> Result<SlotName, Failure> {
        let missing = || {
            Failure::error(
                SqlState::NULL_VALUE_NOT_ALLOWED,
                "slot name must not be null",
            )
        };
        Ok(self
            .optional::<String>(parameter)?
            .ok_or_else(missing)?
            .parse()?)
    }

    /// Checks the rights of the current role, which after SET ROLE is not the one that logged in.
    pub async fn check_allowed(&self, backend: &mut Backend) -> Result<(), Failure> {
        let (name, is_signal) = (
            &self.name,
            matches!(self.function, Function::Terminate | Function::Cancel),
        );
        let query = format!(
            "SELECT pg_catalog.bool_and((rolreplication OR rolsuper OR {is_signal}) \
             AND pg_catalog.has_function_privilege(p.oid, 'EXECUTE')) \
             FROM pg_catalog.pg_roles, pg_catalog.pg_proc p WHERE rolname OPERATOR(pg_catalog.=) current_user \
             AND proname OPERATOR(pg_catalog.=) '{name}' AND pronamespace OPERATOR(pg_catalog.=) '11'"
        );
        if backend.query_value(&query).await?.as_deref() == Some("t") {
            return Ok(());
        }
        let attribute = if is_signal {
            ""
        } else {
            "the REPLICATION attribute, and "
        };
        let message = format!(
            "permission denied for {name}; the current role needs {attribute}EXECUTE on that function"
        );
        Err(Failure::error(SqlState::INSUFFICIENT_PRIVILEGE, message))
    }

    fn flag(&self, parameter: &str) -> Result<bool, Failure> {
        Ok(self.optional(parameter)?.unwrap_or_default())
    }

    fn has_null(&self) -> bool {
        let arguments = self.recorded.as_object().into_iter().flatten();
        arguments.into_iter().any(|(_, value)| value.is_null())
    }
}

impl RelayCall<'_> {
    pub(super) async fn execute_calls(&mut self) -> Result<(), Failure> {
        let calls = Call::take_all(&mut self.relay.backend).await?;
        if !calls.is_empty() {
            self.relay.transaction.journal.obstruct(Obstacle::Slot);
        }
        for call in &calls {
            if let Function::Read { consumes, .. } = call.function {
                let span = self.take_answer(call)?;
                (self.relay.transaction.unconsumed).extend(consumes.then_some(span));
            }
        }
        // The other functions are strict.
        for call in calls
            .iter()
            .filter(|it| !matches!(it.function, Function::Read { .. }) && !it.has_null())
        {
            self.execute(call).await?;
        }
        Ok(())
    }

    async fn execute(&mut self, call: &Call) -> Result<(), Failure> {
        if let Function::Terminate | Function::Cancel = call.function {
            return self.signal(call).await;
        }
        call.check_allowed(&mut self.relay.backend).await?;
        match call.function {
            Function::CreateLogical => {
                let (timeline, start) =
                    self.relay.transaction.published.start.ok_or_else(invalid)?;
                let plugin = call.optional("plugin")?.unwrap_or_default();
                let mut slot = Slot::logical(timeline, start, self.session.database()?.oid, plugin);
                if let Some(logical) = &mut slot.logical {
                    logical.two_phase = call.flag("twophase")?.then_some(start);
                    logical.failover = call.flag("failover")?;
                }
                (self.create(&call.slot("slot_name")?, slot, call.flag("temporary")?)).await
            }
            Function::CreatePhysical => {
                let reserve = call.flag("immediately_reserve")?;
                let lease = self
                    .session
                    .create_physical(&call.slot("slot_name")?, reserve)?;
                self.session.keep_slot(lease, call.flag("temporary")?).await
            }
            Function::CopyLogical | Function::CopyPhysical => self.copy(call).await,
            Function::Advance => {
                let wanted = call.lsn("upto_lsn")?.ok_or_else(invalid)?;
                self.advance(&call.slot("slot_name")?, wanted).await
            }
            Function::Drop => {
                self.session
                    .remove_slot(&call.slot("slot_name")?, false)
                    .await
            }
            Function::Read { .. } | Function::Terminate | Function::Cancel => Ok(()),
        }
    }

    /// Creates a slot at the position that the statement has returned.
    async fn create(
        &mut self,
        name: &SlotName,
        slot: Slot,
        temporary: bool,
    ) -> Result<(), Failure> {
        let (shared, position, is_logical) =
            (&self.session.shared, slot.position, slot.logical.is_some());
        if let Some(logical) = &slot.logical {
            check_plugin(&logical.plugin)?;
        }
        let timeline = slot.timeline;
        let lease = shared.slots.create(name, slot, self.session.id())?;
        // Until now, nothing kept that position from being trimmed, or took it through a failover.
        let is_kept = match is_logical {
            true => {
                shared.log.start() <= Some(position) && shared.spool.head().timeline == timeline
            }
            false => shared.spool.start() <= position,
        };
        if !is_kept {
            let message =
                format!("position {position} was lost while this statement ran; run it again");
            return Err(Failure::error(SqlState::SERIALIZATION_FAILURE, message));
        }
        self.session.keep_slot(lease, temporary).await
    }

    async fn copy(&mut self, call: &Call) -> Result<(), Failure> {
        let name = call.slot("src_slot_name")?;
        let mut listed = self.relay.transaction.published.slots.iter();
        let source = listed
            .find(|it| it.name == name)
            .ok_or(SlotError::Missing(name.to_string()))?;
        let mut slot = source.slot.clone();
        let kinds = match (slot.logical.is_some(), call.function) {
            (false, Function::CopyLogical) => Some(("physical", "logical")),
            (true, Function::CopyPhysical) => Some(("logical", "physical")),
            _ => None,
        };
        if let Some((found, wanted)) = kinds {
            let message = format!(
                "cannot copy {found} replication slot \"{name}\" as a {wanted} replication slot"
            );
            return Err(Failure::error(SqlState::FEATURE_NOT_SUPPORTED, message));
        }
        slot.check(&name)?;
        if slot.reserved().is_none() {
            let message = "cannot copy a replication slot that doesn't reserve WAL";
            return Err(Failure::error(SqlState::NOT_IN_PREREQUISITE_STATE, message));
        }
        slot.set_streaming(false);
        if let Some(logical) = &mut slot.logical {
            logical.plugin = call.optional("plugin")?.unwrap_or(logical.plugin.clone());
            (logical.database, logical.two_phase, logical.failover) =
                (self.session.database()?.oid, None, false);
        }
        let temporary = call.optional("temporary")?.unwrap_or(source.temporary);
        self.create(&call.slot("dst_slot_name")?, slot, temporary)
            .await
    }

    async fn advance(&mut self, name: &SlotName, wanted: Lsn) -> Result<(), Failure> {
        if wanted == Lsn::ZERO {
            return Err(Failure::error(
                SqlState::INVALID_PARAMETER_VALUE,
                "invalid target WAL LSN",
            ));
        }
        let lease = self.session.acquire(name).await?;
        let slot = lease.slot();
        slot.check(name)?;
        if slot.position == Lsn::ZERO || wanted < slot.position {
            let message = match slot.position {
                Lsn::ZERO => format!(
                    "replication slot \"{name}\" cannot be advanced, as it has never reserved WAL"
                ),
                minimum => format!(
                    "cannot advance replication slot to {wanted}, minimum is {minimum}; to go back, use waltee slot move"
                ),
            };
            return Err(Failure::error(SqlState::NOT_IN_PREREQUISITE_STATE, message));
        }
        let reached = wanted.min(self.relay.transaction.published.end);
        lease.update(|slot| match slot.logical {
            Some(_) => slot.confirm(reached, reached),
            None => slot.position = slot.position.max(reached),
        });
        blocking(move || lease.save()).await?;
        info!("advanced slot {name} to {reached}");
        Ok(())
    }

    /// Signals a session of the port, under the rules of `pg_signal_backend`. The server has dealt
    /// with any other pid, and with the session's backend there.
    async fn signal(&mut self, call: &Call) -> Result<(), Failure> {
        let pid = call.optional::<i32>("pid")?.map(i32::cast_unsigned);
        let sessions = &self.relay.transaction.published.sessions;
        let Some(target) = pid.and_then(|pid| sessions.get(&pid)).cloned() else {
            return Ok(());
        };
        let (backend, status) = (
            &mut self.relay.backend,
            status_of(&target, &self.session.shared),
        );
        call.check_allowed(backend).await?;
        let query = format!(
            "SELECT own.rolsuper OR NOT target.rolsuper AND (pg_catalog.pg_has_role(target.oid, 'USAGE') \
             OR pg_catalog.pg_has_role('pg_signal_backend', 'USAGE')) \
             FROM pg_catalog.pg_roles own LEFT JOIN pg_catalog.pg_roles target ON target.oid OPERATOR(pg_catalog.=) '{}' \
             WHERE own.rolname OPERATOR(pg_catalog.=) current_user",
            status.role.unwrap_or_default()
        );
        if backend.query_value(&query).await?.as_deref() != Some("t") {
            let message = format!(
                "permission denied for {}; the current role needs the privileges of that session's role or of pg_signal_backend, and only a superuser may signal a superuser",
                call.name
            );
            return Err(Failure::error(SqlState::INSUFFICIENT_PRIVILEGE, message));
        }
        if call.function == Function::Terminate {
            info!("terminating the session with pid {}", target.id);
            target.terminated.cancel();
            let _ = timeout(TERMINATION_WAIT, target.ended.cancelled()).await;
        } else if status.backend.is_none() || status.sender.is_some_and(|it| it.is_streaming()) {
            target.cancel.notify_waiters();
        }
        Ok(())
    }
}

fn invalid() -> Failure {
    let message = format!("{CALLS} is waltee's own setting; leave it alone");
    Failure::error(SqlState::INVALID_PARAMETER_VALUE, message)
}
