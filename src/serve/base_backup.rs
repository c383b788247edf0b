//! `BASE_BACKUP` and `UPLOAD_MANIFEST`, which the primary answers on a connection of their own.

use postgres_protocol::message::frontend;
use tracing::info;

use super::activity::SenderState;
use super::{ClientSession, Failure};
use crate::wire::{CommandOption, Connection, Frame, ProtocolError, SqlState};

impl ClientSession {
    pub(super) async fn base_backup(
        &mut self,
        options: &[CommandOption],
        query: &[u8],
    ) -> Result<(), Failure> {
        // The backup runs as waltee's role, which may have rights there that the client lacks.
        let is_server_side = |option: &CommandOption| {
            let harmless = matches!(option.value.as_deref(), Some(b"client" | b"blackhole"));
            option.name.eq_ignore_ascii_case("target") && !harmless
        };
        if options.iter().any(is_server_side) {
            let message = "waltee sends a backup only to the client; for another target, connect to the primary";
            return Err(Failure::error(SqlState::FEATURE_NOT_SUPPORTED, message));
        }
        info!("passing a base backup through");
        self.permit.activity.set_state(SenderState::Backup);
        let mut primary = self.pass_through(query).await?;
        frontend::terminate(primary.outbox.buffer());
        primary.outbox.close().await.ok();
        Ok(())
    }

    /// The manifest belongs to the primary's session, which is kept for the backup that follows.
    pub(super) async fn upload_manifest(&mut self, query: &[u8]) -> Result<(), Failure> {
        self.backup = Some(self.pass_through(query).await?);
        Ok(())
    }

    /// Relays one command and all that follows in both directions, until the primary is ready.
    async fn pass_through(&mut self, query: &[u8]) -> Result<Connection, Failure> {
        let mut primary = match self.backup.take() {
            Some(connection) => connection,
            None => (self.shared.primary.connect().await.map_err(lost)?).connection,
        };
        let (tag, body) = (b'Q', [query, b"\0"].concat().into());
        Frame { tag, body }.write(primary.outbox.buffer());
        let client = &mut self.connection;
        loop {
            let (down, up) = (client.outbox.is_flushed(), primary.outbox.is_flushed());
            tokio::select! {
                sent = client.outbox.flush(), if !down => sent?,
                sent = primary.outbox.flush(), if !up => sent.map_err(lost)?,
                frame = client.inbox.next(), if up => match frame? {
                    copy @ Frame { tag: b'd' | b'c' | b'f', .. } => copy.write(primary.outbox.buffer()),
                    Frame { tag, .. } => return Err(ProtocolError::Unexpected(tag).into()),
                },
                frame = primary.inbox.next(), if down => {
                    let mut next = Some(frame.map_err(lost)?);
                    while let Some(frame) = next {
                        match frame.tag {
                            b'Z' => return Ok(primary),
                            b'S' => {}
                            _ => frame.write(client.outbox.buffer()),
                        }
                        next = primary.inbox.buffered().map_err(lost)?;
                    }
                }
            }
        }
    }
}

fn lost(cause: impl Into<anyhow::Error>) -> Failure {
    let message = format!("a base backup needs the primary: {:#}", cause.into());
    Failure::error(SqlState::CONNECTION_FAILURE, message)
}
