//! What a spare and its first say to each other, beside the stream of WAL.
//!
//! The command `WALTEE_SPARE 'VERSION'` puts a replication connection into the CopyBoth state. Each
//! CopyData then holds a [`SpareRequest`] or a [`SpareReply`] in postcard's encoding. The two
//! must be of one version, since they also share their files.

use anyhow::{Context, Result, bail};
use bytes::BytesMut;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::login::unexpected;
use super::session::receive;
use super::{Conninfo, ReplicationSession};
use crate::store::{Owner, Slot, SlotName};
use crate::wal::{Lsn, SystemId, Timeline};
use crate::wire::{Frame, ProtocolError, write_frame};

pub const SPARE_VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(Serialize, Deserialize)]
pub enum SpareRequest {
    /// Asks for the state alone, and changes nothing.
    Look,
    /// The spare with this id is to be waited for from now on. The answer is the state.
    Join(u32),
    /// Asks for all files but the WAL, and then the state.
    Copy,
    /// The last answer is saved. This asks for the small files that have changed, and then the state.
    Follow,
}

#[derive(Serialize, Deserialize)]
pub enum SpareReply {
    /// Starts a file, by its path within the source's directory.
    File(String),
    /// Adds to that file.
    Data(ByteBuf),
    /// A small file is no longer there.
    Removed(String),
    /// Ends each answer.
    State(Box<FirstState>),
}

/// How the first stands.
#[derive(Serialize, Deserialize)]
pub struct FirstState {
    pub owner: Owner,
    /// Its slot on the primary.
    pub slot: String,
    /// The settings that a spare should have too, by their keys.
    pub settings: Vec<(String, String)>,
    /// The clusters that its source was before.
    pub ancestry: Vec<SystemId>,
    /// The host that is its primary.
    pub server: String,
    pub timeline: Timeline,
    pub settled: Lsn,
    /// Where its spool and its change log start.
    pub wal_start: Lsn,
    pub log_start: Lsn,
    /// The number of orphans at each failover.
    pub orphans: Vec<(Timeline, u64)>,
    pub slots: Vec<(SlotName, Slot)>,
}

/// Appends a request or a reply.
pub fn write_spare_message(out: &mut BytesMut, message: &impl Serialize) {
    let bytes = postcard::to_stdvec(message).expect("a derived encoding into memory");
    write_frame(out, b'd', |out| out.extend_from_slice(&bytes));
}

pub fn parse_spare_message<T: DeserializeOwned>(frame: &Frame) -> Result<T, ProtocolError> {
    match frame.tag {
        b'd' => postcard::from_bytes(&frame.body)
            .map_err(|_| ProtocolError::Malformed("message between a spare and its first")),
        tag => Err(ProtocolError::Unexpected(tag)),
    }
}

/// A spare's connection to its first.
pub struct SpareLink(pub ReplicationSession);

impl SpareLink {
    pub async fn open(first: &Conninfo) -> Result<Self> {
        let mut session = ReplicationSession::open(first, |_| Ok(())).await?;
        let command = format!("WALTEE_SPARE '{SPARE_VERSION}'");
        (session.command(&command).await).with_context(|| {
            format!("{first} takes no spare; spare_of must name the source's port on a waltee of this version")
        })?;
        Ok(Self(session))
    }

    /// Gives `each` the replies that come before the state.
    pub async fn ask(
        &mut self,
        request: SpareRequest,
        mut each: impl FnMut(SpareReply) -> Result<()>,
    ) -> Result<FirstState> {
        let connection = &mut self.0.connection;
        write_spare_message(connection.outbox.buffer(), &request);
        loop {
            let frame = receive(connection).await?;
            if frame.tag == b'E' {
                bail!(unexpected(&frame));
            }
            match parse_spare_message(&frame)? {
                SpareReply::State(state) => return Ok(*state),
                reply => each(reply)?,
            }
        }
    }
}
