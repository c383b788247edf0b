//! A physical replication connection and its commands.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use bytes::Bytes;
use postgres_protocol::message::frontend;
use tokio::time::timeout;

use super::Conninfo;
use super::connect::{Channel, ServerRole};
use super::login::{Credential, authenticate, await_ready, unexpected};
use crate::store::{Profile, TimelineHistory};
use crate::wal::{Cluster, Lsn, Major, SegmentSize, SystemId, Timeline};
use crate::wire::{Connection, Frame, FromSender, ProtocolError, SqlState, backend};

/// How long the server may say nothing when an answer is due.
pub const SILENCE_LIMIT: Duration = Duration::from_secs(30);

/// WAL comes in messages of 128 KiB and a base backup in smaller ones.
const MESSAGE_LIMIT: usize = 16 << 20;

/// The settings that a [`Profile`] keeps.
const SETTINGS: [&str; 8] = [
    "TimeZone",
    "data_directory_mode",
    "server_encoding",
    "server_version",
    "server_version_num",
    "wal_block_size",
    "wal_level",
    "wal_segment_size",
];

/// Whether a slot outlives the connection that creates it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Persistency {
    Persistent,
    Temporary,
}

/// A connection to a walsender, and what its server was when the connection began.
pub struct ReplicationSession {
    pub connection: Connection,
    /// Its host and port.
    pub server: String,
    pub profile: Profile,
    pub history: TimelineHistory,
    /// How far its WAL was flushed.
    pub position: Lsn,
}

impl ReplicationSession {
    /// Connects to the first host that `check_host` accepts.
    pub async fn open(
        conninfo: &Conninfo,
        check_host: impl Fn(&Self) -> Result<()> + Sync,
    ) -> Result<Self> {
        let identify = |channel| Self::identify(conninfo, channel);
        conninfo.connect(identify, check_host).await
    }

    async fn identify(conninfo: &Conninfo, channel: Channel) -> Result<(Self, ServerRole)> {
        let server = channel.server.to_string();
        let startup = conninfo.replication_startup();
        let login = authenticate(conninfo, channel, &startup, Credential::Own, MESSAGE_LIMIT);
        let mut connection = login.await?;
        let parameters = await_ready(&mut connection).await?.parameters;
        let role = ServerRole::new(|name| Some(&parameters.iter().find(|it| it.0 == name)?.1));
        // All in one round trip.
        for name in SETTINGS {
            frontend::query(&format!("SHOW {name}"), connection.outbox.buffer())?;
        }
        frontend::query("IDENTIFY_SYSTEM", connection.outbox.buffer())?;
        let mut settings = BTreeMap::new();
        for name in SETTINGS {
            let value: String = answer(&mut connection).await?.parse(0)?;
            settings.insert(name.to_owned(), value);
        }
        let system = answer(&mut connection).await?;
        let version: u32 = settings["server_version_num"].parse()?;
        let cluster = Cluster {
            system_id: SystemId(system.parse(0)?),
            major: Major(u16::try_from(version / 10_000)?),
            segment_size: segment_size(&settings["wal_segment_size"])?,
        };
        let mut session = Self {
            connection,
            server,
            profile: Profile { cluster, settings },
            history: TimelineHistory::root(Timeline(1)),
            position: system.parse(2)?,
        };
        let timeline = Timeline(system.parse(1)?);
        if timeline > Timeline(1) {
            session.history = session.history_of(timeline).await?;
        }
        Ok((session, role))
    }

    pub async fn history_of(&mut self, timeline: Timeline) -> Result<TimelineHistory> {
        let row = self
            .command(&format!("TIMELINE_HISTORY {timeline}"))
            .await?;
        TimelineHistory::parse(timeline, row.column(1)?)
            .with_context(|| format!("the history of timeline {timeline} is invalid"))
    }

    /// Creates a physical slot that holds WAL from now on, and returns whether it is new.
    pub async fn create_slot(&mut self, slot: &str, persistency: Persistency) -> Result<bool> {
        let temporary = match persistency {
            Persistency::Persistent => "",
            Persistency::Temporary => " TEMPORARY",
        };
        let command = format!("CREATE_REPLICATION_SLOT \"{slot}\"{temporary} PHYSICAL RESERVE_WAL");
        match self.command(&command).await {
            Ok(_) => Ok(true),
            Err(error) if SqlState::of(&error) == Some(SqlState::DUPLICATE_OBJECT) => Ok(false),
            Err(error) => bail!(
                "cannot create slot \"{slot}\" on {}: {error:#}; max_replication_slots must leave room for it",
                self.server
            ),
        }
    }

    /// Drops a slot, once its last user has let it go.
    pub async fn drop_slot(&mut self, slot: &str) -> Result<()> {
        let command = format!("DROP_REPLICATION_SLOT \"{slot}\" WAIT");
        self.command(&command).await.map(drop)
    }

    /// Starts a stream. `timeline` must reach beyond `from`.
    pub async fn start(&mut self, slot: Option<&str>, from: Lsn, timeline: Timeline) -> Result<()> {
        let slot = slot.map_or(String::new(), |name| format!("SLOT \"{name}\" "));
        let command = format!("START_REPLICATION {slot}PHYSICAL {from} TIMELINE {timeline}");
        self.command(&command).await.map(drop)
    }

    /// Fails unless the server still has the WAL at `from`. The session is of no further use.
    pub async fn require_wal(mut self, from: Lsn) -> Result<()> {
        if from < self.position {
            (self.start(None, from, self.history.timeline_at(from))).await?;
            let is_wal = |it| matches!(it, StreamEvent::Message(FromSender::Data(..)));
            while !is_wal(receive(&mut self.connection).await?.try_into()?) {}
        }
        self.close().await;
        Ok(())
    }

    /// Ends a stream that the server has ended, as it does at the end of a timeline.
    pub async fn finish(&mut self) -> Result<()> {
        backend::copy_done(self.connection.outbox.buffer());
        answer(&mut self.connection).await.map(drop)
    }

    /// Says goodbye, so that the server logs no broken connection.
    pub async fn close(mut self) {
        frontend::terminate(self.connection.outbox.buffer());
        let closed = timeout(Duration::from_secs(1), self.connection.outbox.close());
        closed.await.ok();
    }

    pub(super) async fn command(&mut self, command: &str) -> Result<Row> {
        frontend::query(command, self.connection.outbox.buffer())?;
        answer(&mut self.connection).await
    }
}

/// A message of a running stream.
pub enum StreamEvent {
    Message(FromSender),
    EndOfTimeline,
    Nothing,
}

impl TryFrom<Frame> for StreamEvent {
    type Error = anyhow::Error;

    fn try_from(frame: Frame) -> Result<Self> {
        match frame.tag {
            b'd' => Ok(Self::Message(FromSender::parse(frame.body)?)),
            b'c' => Ok(Self::EndOfTimeline),
            b'N' | b'S' => Ok(Self::Nothing),
            b'C' => bail!("the server is shutting down"),
            _ => Err(unexpected(&frame)),
        }
    }
}

/// Sends what is pending, and reads the next message.
pub async fn receive(connection: &mut Connection) -> Result<Frame> {
    let exchange = async {
        connection.outbox.flush().await?;
        connection.inbox.next().await
    };
    let frame = timeout(SILENCE_LIMIT, exchange).await;
    Ok(frame.map_err(|_| silent())??)
}

pub fn silent() -> anyhow::Error {
    anyhow!("no answer in {} s", SILENCE_LIMIT.as_secs())
}

/// Reads until the server is ready or streams, and returns the last row that it sent.
async fn answer(connection: &mut Connection) -> Result<Row> {
    let mut outcome = Ok(Row::default());
    loop {
        let frame = match receive(connection).await {
            Ok(frame) => frame,
            // A fatal error says more than the end of the connection that follows it.
            Err(error) => return outcome.and(Err(error)),
        };
        match frame.tag {
            b'D' => outcome = Ok(Row(frame.columns()?)),
            b'E' => outcome = Err(unexpected(&frame)),
            b'Z' | b'W' => return outcome,
            b'T' | b'C' | b'N' | b'S' | b'd' => {}
            tag => bail!(ProtocolError::Unexpected(tag)),
        }
    }
}

#[derive(Default)]
pub(super) struct Row(Vec<Option<Bytes>>);

impl Row {
    const MALFORMED: ProtocolError = ProtocolError::Malformed("row");

    fn column(&self, index: usize) -> Result<&[u8], ProtocolError> {
        let column = self.0.get(index).and_then(Option::as_deref);
        column.ok_or(Self::MALFORMED)
    }

    fn parse<T: FromStr>(&self, index: usize) -> Result<T, ProtocolError> {
        let text = String::from_utf8_lossy(self.column(index)?);
        text.parse().map_err(|_| Self::MALFORMED)
    }
}

fn segment_size(shown: &str) -> Result<SegmentSize> {
    let count = |unit| shown.strip_suffix(unit)?.parse::<u16>().ok().map(u64::from);
    let megabytes = count("MB").or(count("GB").map(|it| it << 10));
    Ok((megabytes.context("wal_segment_size is not a size")? << 20).try_into()?)
}
