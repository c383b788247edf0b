//! The standby: waltee's own session there, which only watches, and the sessions of its clients.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tokio::sync::Mutex;
use tokio::time::timeout;
use tokio_postgres::{Client, SimpleQueryMessage};

use super::connect::Channel;
use super::conninfo::Host;
use super::{ClientLogin, Conninfo, UserSession};
use crate::backoff::Backoff;
use crate::store::{Progress, SnapshotTaker};
use crate::wal::{Lsn, SystemId};
use crate::wire::SqlError;

/// How long a statement waits for the standby to replay what it has to see.
const REPLAY_TIMEOUT: Duration = Duration::from_secs(20);

/// A source's `standby`. It is connected to when first needed.
pub struct Standby {
    conninfo: Arc<Conninfo>,
    system_id: SystemId,
    own_session: Mutex<Option<Arc<OwnSession>>>,
}

/// waltee's own session. No text from a client ever runs in it.
struct OwnSession {
    client: Client,
    server: Host,
    /// The server has replayed at least this much.
    replayed: AtomicU64,
}

impl Standby {
    pub fn new(conninfo: Conninfo, system_id: SystemId) -> Self {
        Self {
            conninfo: Arc::new(conninfo),
            system_id,
            own_session: Mutex::default(),
        }
    }

    /// Logs in as `login`, on the host that is being watched.
    pub async fn log_in(&self, login: &ClientLogin) -> Result<UserSession> {
        let server = self.own_session().await?.server.clone();
        let session = UserSession::open(self.conninfo.clone(), server, login).await;
        session.with_context(|| format!("cannot log in to the standby as \"{}\"", login.user))
    }

    pub async fn progress(&self) -> Result<Progress> {
        Progress::parse(&self.query(Progress::QUERY).await?.0)
    }

    /// Waits until the standby has replayed the records that end by `position`.
    pub async fn replay(&self, position: Lsn) -> Result<()> {
        // One that was promoted has all that there is.
        const QUERY: &str = "SELECT CASE WHEN pg_catalog.pg_is_in_recovery() \
            THEN pg_catalog.pg_last_wal_replay_lsn() ELSE 'FFFFFFFF/FFFFFFFF' END";
        let mut seen = None;
        let wait = async {
            let mut backoff = Backoff::new(Duration::from_micros(500), Duration::from_millis(50));
            while self.own_session().await?.replayed.load(Ordering::Relaxed) < position.0 {
                if seen.is_some() {
                    backoff.wait().await;
                }
                let (answer, own_session) = self.query(QUERY).await?;
                let replayed: Lsn = *seen.insert(answer.parse()?);
                own_session
                    .replayed
                    .fetch_max(replayed.0, Ordering::Relaxed);
            }
            Ok(())
        };
        let seconds = REPLAY_TIMEOUT.as_secs();
        match (timeout(REPLAY_TIMEOUT, wait).await, seen) {
            (Ok(outcome), _) => outcome,
            (_, None) => {
                bail!("the standby did not answer within {seconds} s; see whether it runs")
            }
            (_, Some(replayed)) => bail!(
                "the standby did not keep up with waltee for {seconds} s: it has replayed WAL up to {replayed}, of {position}; see that it streams from waltee and that its replay is neither paused nor delayed"
            ),
        }
    }

    /// Returns whether a session that imports this exported snapshot sees what the exporter sees.
    /// While subtransactions have overflowed, a standby writes none of the running ones into the
    /// file.
    pub async fn is_importable(&self, snapshot: &str) -> Result<bool> {
        let plain = |byte: u8| byte.is_ascii_hexdigit() || byte == b'-';
        ensure!(snapshot.bytes().all(plain), "a snapshot has an odd name");
        let read = format!(
            "SELECT pg_catalog.encode(pg_catalog.pg_read_binary_file('pg_snapshots/{snapshot}', 0, 1 << 26, false), 'escape')"
        );
        let (file, _) = self.query(&read).await.context(
            "cannot check an exported snapshot, for which the role in `standby` needs EXECUTE on pg_read_binary_file(text, bigint, bigint, boolean)",
        )?;
        Ok(file.lines().any(|line| line == "sof:0"))
    }

    async fn query(&self, query: &str) -> Result<(String, Arc<OwnSession>)> {
        let mut own_session = self.own_session().await?;
        let mut answer = value(&own_session.client, query).await;
        // The standby may have restarted since the last question.
        if answer.is_err() && own_session.client.is_closed() {
            own_session = self.own_session().await?;
            answer = value(&own_session.client, query).await;
        }
        Ok((answer?, own_session))
    }

    async fn own_session(&self) -> Result<Arc<OwnSession>> {
        let mut kept = self.own_session.lock().await;
        if let Some(own_session) = kept.as_ref().filter(|it| !it.client.is_closed()) {
            return Ok(own_session.clone());
        }
        let log_in = |channel: Channel| async {
            let (server, database) = (channel.server.clone(), self.conninfo.database());
            let (client, role) = self.conninfo.log_in(channel, database).await?;
            let query = "SELECT system_identifier FROM pg_catalog.pg_control_system()";
            let found = value(&client, query).await?.parse::<i64>()?.cast_unsigned();
            ensure!(
                found == self.system_id.0,
                "it is of cluster {found}, not {}; name a standby of this source's primary",
                self.system_id
            );
            let replayed = AtomicU64::new(0);
            let own_session = OwnSession {
                client,
                server,
                replayed,
            };
            Ok((own_session, role))
        };
        let own_session = self.conninfo.connect(log_in, |_| Ok(())).await;
        let own_session = own_session.context("the standby is out of reach")?;
        Ok(kept.insert(Arc::new(own_session)).clone())
    }
}

impl Progress {
    /// Returns the one value that [`Self::parse`] reads. Any role may run it.
    pub const QUERY: &str = "SELECT pg_catalog.concat_ws(' ', pg_catalog.pg_is_in_recovery(), \
        pg_catalog.pg_last_wal_replay_lsn(), pg_catalog.pg_last_wal_receive_lsn())";

    pub fn parse(answer: &str) -> Result<Self> {
        let mut words = answer.split(' ');
        if words.next() != Some("t") {
            bail!(
                "the server that `standby` names is not in recovery; name a standby that streams from waltee"
            );
        }
        let mut position = || words.next().map_or(Ok(Lsn::ZERO), str::parse);
        let (replayed, received) = (position()?, position()?);
        Ok(Self { received, replayed })
    }
}

/// On success, the client is left in a read-only transaction that has the snapshot.
impl SnapshotTaker for Client {
    async fn progress(&mut self) -> Result<Progress> {
        Progress::parse(&value(self, Progress::QUERY).await?)
    }

    async fn take(&mut self) -> Result<Progress> {
        let begin = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY";
        Progress::parse(&value(self, &format!("{begin}; {}", Progress::QUERY)).await?)
    }

    async fn discard(&mut self) -> Result<()> {
        (self.batch_execute("ROLLBACK").await).map_err(SqlError::from_sql)
    }
}

async fn value(client: &Client, query: &str) -> Result<String> {
    let messages = (client.simple_query(query).await).map_err(SqlError::from_sql)?;
    let answer = messages.iter().find_map(|message| match message {
        SimpleQueryMessage::Row(row) => row.try_get(0).ok()?,
        _ => None,
    });
    Ok(answer.context("the standby gave no answer")?.to_owned())
}
