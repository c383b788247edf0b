//! What a client's connection asks of its relay.

use super::backend::{Backend, Outcome};
use super::exchange::RelayCall;
use super::sessions::Relay;
use super::substitutes::{TWIN_PREFIX, TWINNED};
use crate::serve::{ClientSession, Failure};
use crate::upstream::ClientLogin;
use crate::wire::backend::{self, TransactionStatus};
use crate::wire::{Frame, ReplicationMode};

impl ClientSession {
    /// Returns the client's login for the standby.
    pub(super) fn client_login(&self) -> Result<ClientLogin, Failure> {
        Ok(ClientLogin {
            user: self.login.user.clone(),
            database: self.database()?.name.clone(),
            key: self.login.key.clone(),
            settings: match self.login.mode {
                ReplicationMode::Ordinary => self.login.requested.clone(),
                // A copy prints its values as the stream does, and a stream is not idle.
                _ => [
                    self.login.settings.in_force(),
                    vec![("idle_session_timeout".into(), "0".into())],
                ]
                .concat(),
            },
        })
    }

    /// Returns whether SQL can go to a standby.
    pub(in crate::serve) fn relays(&self) -> bool {
        self.shared.standby.is_some() && self.login.mode != ReplicationMode::Physical
    }

    /// Opens the session on the standby, unless it is open.
    pub(in crate::serve) async fn open_relay(&mut self) -> Result<(), Failure> {
        if self.relay.is_some() {
            return Ok(());
        }
        let (mut login, shared) = (self.client_login()?, self.shared.clone());
        // A SHOW is described before it runs, and its setting must exist by then.
        let twins = TWINNED.map(|name| (format!("{TWIN_PREFIX}{name}"), String::new()));
        login.settings.extend(twins);
        let backend = self.cancellable(Backend::open(&shared, &login)).await?;
        if self.login.mode == ReplicationMode::Ordinary {
            for (name, value) in &backend.session.info.parameters {
                // A client that asks for a primary has to be content with this port.
                let hidden = name == "in_hot_standby";
                let value = if hidden { "off" } else { value };
                backend::parameter_status(self.connection.outbox.buffer(), name, value);
            }
        }
        let process = backend.session.process();
        (self.permit.activity).update(|status| status.backend = Some(process));
        self.relay = Some(Relay::new(backend, login));
        Ok(())
    }

    /// Has a server answer one message of the client's, up to but not including ReadyForQuery.
    /// This must not be dropped: it sees to cancel requests itself.
    pub(in crate::serve) async fn relay(&mut self, message: &Frame) -> Result<Outcome, Failure> {
        self.open_relay().await?;
        let Some(mut relay) = self.relay.take() else {
            return Ok(Outcome::Failed);
        };
        let outcome = RelayCall::new(self, &mut relay).handle(message).await;
        if !matches!(outcome, Ok(Outcome::Done)) {
            relay.transaction.unconsumed.clear();
        }
        self.relay = Some(relay);
        outcome
    }

    /// Ends waltee's own transaction, and takes stock of the session, before ReadyForQuery.
    pub(in crate::serve) async fn settle_relay(&mut self) -> Result<(), Failure> {
        let Some(mut relay) = self.relay.take() else {
            return Ok(());
        };
        let mut call = RelayCall::new(self, &mut relay);
        let succeeded = call.relay.backend.transaction == TransactionStatus::Open;
        call.end_implicit(succeeded).await?;
        call.observe().await?;
        self.relay = Some(relay);
        Ok(())
    }

    /// Waits for the client's next message, passing on what the servers send meanwhile.
    pub(in crate::serve) async fn next_message(&mut self) -> Result<Frame, Failure> {
        // Replication goes on without the standby.
        let activity = self.permit.activity.clone();
        let sender = (self.login.mode == ReplicationMode::Logical).then_some(&*activity);
        loop {
            let frame = tokio::select! {
                biased;
                unsolicited = Relay::unsolicited(&mut self.relay, sender) => unsolicited?,
                message = self.connection.inbox.next() => return Ok(message?),
            };
            self.send_to_client(&frame);
            self.connection.outbox.flush().await?;
        }
    }

    /// Appends what the server has said for the client, and returns the state of the transaction.
    pub(in crate::serve) fn finish_relay(&mut self) -> TransactionStatus {
        let Some(relay) = &mut self.relay else {
            return TransactionStatus::Idle;
        };
        let transaction = relay.backend.transaction;
        relay.caught_up = false;
        if transaction == TransactionStatus::Idle {
            relay.end_transaction();
        }
        let mut frames = std::mem::take(&mut relay.backend.unsolicited);
        frames.extend(
            relay
                .other
                .iter_mut()
                .flat_map(|it| it.unsolicited.drain(..)),
        );
        for frame in frames {
            self.send_to_client(&frame);
        }
        transaction
    }
}
