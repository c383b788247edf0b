//! One JetStream stream, through the API that it offers on subjects.
//!
//! No message has a `Nats-Expected-` header. The stream would store it, and in nats-server 2.9 its
//! mirrors and the streams that source it would then refuse the message.

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::Deserialize;
use serde_json::{Value, json};
use tracing::info;

use super::connection::{NatsConnection, NatsReply, ServerError};
use super::limits::{SMALLEST_LIMIT, StreamConfig};
use crate::targets::Halt;
use crate::targets::config::{NatsConfig, NatsServer};

const STREAM_NOT_FOUND: u64 = 10059;
const MESSAGE_NOT_FOUND: u64 = 10037;
const ID: &str = "Nats-Msg-Id: ";
/// This header marks a message that was sent when all before it had been acknowledged.
const PRIOR_ACKED: &str = "Waltee-Prior-Acked: 1\r\n";

pub struct JetStream<'a> {
    config: &'a NatsConfig,
    pub connection: NatsConnection,
    settings: StreamConfig,
    /// Whether the account limits storage. It is `None` if the user may not ask.
    account_is_limited: Option<bool>,
    /// How many messages the stream no longer has, and whether clients were lately removing them.
    removed: u64,
    pub is_drained: bool,
    /// The highest sequence number that the stream is known to have given out.
    pub sequence: u64,
}

pub struct Message {
    pub subject: String,
    pub id: String,
    /// Further headers, each of which ends with CRLF.
    pub headers: String,
    pub body: Vec<u8>,
}

/// What is read back of a message.
pub struct StoredMessage {
    pub sequence: u64,
    pub id: String,
    /// Whether the stream had acknowledged all of the source's earlier messages.
    pub prior_acked: bool,
}

/// The first refusal in a batch.
pub struct Refusal {
    pub reason: anyhow::Error,
    /// Whether the stream went on to store another message of the batch.
    pub overtaken: bool,
}

#[derive(Deserialize)]
struct PubAck {
    stream: String,
    seq: u64,
    #[serde(default)]
    duplicate: bool,
}

impl<'a> JetStream<'a> {
    /// Uses the first server that works, and if it may, creates the stream where there is none.
    pub async fn open(config: &'a NatsConfig, may_create: bool) -> Result<Self> {
        let mut failures = Vec::new();
        for server in &config.servers {
            match Self::open_at(config, server, may_create).await {
                Ok(stream) => return Ok(stream),
                Err(error) => failures.push(format!("{server}: {error:#}")),
            }
        }
        bail!(failures.join("; "))
    }

    async fn open_at(
        config: &'a NatsConfig,
        server: &NatsServer,
        may_create: bool,
    ) -> Result<Self> {
        let connection = NatsConnection::open(server, config.tls_root_cert.as_deref()).await?;
        let mut this = Self {
            config,
            connection,
            settings: StreamConfig::default(),
            account_is_limited: None,
            removed: 0,
            is_drained: false,
            sequence: 0,
        };
        let mut answer = this.call("INFO", json!({})).await?;
        if code(&answer) == Some(STREAM_NOT_FOUND) {
            if !may_create {
                return Ok(this);
            }
            let (name, subjects) = (&config.stream, [format!("{}.>", config.subject)]);
            let settings = json!({"name": name, "subjects": subjects, "storage": "file"});
            answer = this.call("CREATE", settings).await?;
            check(&answer).with_context(|| format!("cannot create the stream {name}"))?;
            info!("created the stream {name}, with no limits");
        }
        check(&answer)?;
        this.sequence = (answer["state"]["last_seq"].as_u64()).ok_or_else(malformed)?;
        (this.settings, this.removed) = (settings(&answer)?, removed(&answer));
        let limit = this.message_limit();
        ensure!(
            limit >= SMALLEST_LIMIT,
            "it takes messages of {limit} bytes only; raise max_payload and the stream's max_msg_size to {SMALLEST_LIMIT} or more"
        );
        this.account_is_limited = this.ask_account().await?;
        Ok(this)
    }

    /// Whether several messages may be in flight. They may not if a known limit could make the
    /// stream refuse one and store the next.
    pub fn takes_batches(&self) -> bool {
        self.settings.takes_batches() && self.account_is_limited == Some(false)
    }

    /// Reads the stream's state again, and returns whether its or the account's settings changed.
    pub async fn refresh(&mut self) -> Result<bool> {
        let answer = self.call("INFO", json!({})).await?;
        check(&answer)?;
        let before = std::mem::replace(&mut self.removed, removed(&answer));
        self.is_drained = self.removed > before && !self.settings.expires_messages();
        let account = self.account_is_limited;
        Ok(settings(&answer)? != self.settings
            || account.is_some() && self.ask_account().await? != account)
    }

    /// Returns the first message after `sequence` that fits `subjects`.
    pub async fn next_after(
        &mut self,
        sequence: u64,
        subjects: &str,
    ) -> Result<Option<StoredMessage>> {
        let request = json!({"seq": sequence.saturating_add(1), "next_by_subj": subjects});
        self.get(request, sequence).await
    }

    /// Returns the last message that fits `subjects`.
    pub async fn last(&mut self, subjects: &str) -> Result<Option<StoredMessage>> {
        self.get(json!({"last_by_subj": subjects}), 0).await
    }

    /// Returns the message that `request` asks for, which must come after `sequence`.
    async fn get(&mut self, request: Value, sequence: u64) -> Result<Option<StoredMessage>> {
        let answer = self.call("MSG.GET", request).await?;
        if code(&answer) == Some(MESSAGE_NOT_FOUND) {
            return Ok(None);
        }
        check(&answer)?;
        let message = &answer["message"];
        let found = message["seq"].as_u64().filter(|&it| it > sequence);
        let headers = STANDARD.decode(message["hdrs"].as_str().unwrap_or_default());
        let headers = String::from_utf8_lossy(&headers.map_err(|_| malformed())?).into_owned();
        let id = headers.lines().find_map(|line| line.strip_prefix(ID));
        Ok(Some(StoredMessage {
            sequence: found.ok_or_else(malformed)?,
            id: id.unwrap_or_default().to_owned(),
            prior_acked: headers.contains(PRIOR_ACKED),
        }))
    }

    /// Returns the most that a body may take beside this id and these further headers.
    pub fn max_body(&self, id: &str, headers: &str) -> usize {
        let size = NatsConnection::size_of(&all_headers(id, headers, true));
        self.message_limit().saturating_sub(size)
    }

    /// Sends a batch, and waits for the answer to each message. The stream must have acknowledged
    /// every earlier message.
    pub async fn publish(
        &mut self,
        batch: impl ExactSizeIterator<Item = &Message>,
    ) -> Result<Option<Refusal>> {
        let count = batch.len();
        for (index, message) in batch.enumerate() {
            let headers = all_headers(&message.id, &message.headers, index == 0);
            (self.connection).request(&message.subject, &headers, &message.body);
        }
        let mut refusal = None;
        for _ in 0..count {
            let reply = self.connection.reply().await?;
            match (self.read_ack(reply), &mut refusal) {
                (Err(reason), None) => {
                    let overtaken = false;
                    refusal = Some(Refusal { reason, overtaken });
                }
                (Ok(ack), Some(refusal)) => refusal.overtaken |= !ack.duplicate,
                _ => {}
            }
        }
        Ok(refusal)
    }

    /// Fails unless a message on `subject` would go to this stream.
    pub fn require_subject(&self, subject: &str) -> Result<()> {
        ensure!(self.settings.has_subject(subject), self.not_taken());
        Ok(())
    }

    fn read_ack(&mut self, reply: NatsReply) -> Result<PubAck> {
        let stream = &self.config.stream;
        let NatsReply::Body(body) = reply else {
            return Err(self.not_taken());
        };
        let answer: Value = serde_json::from_slice(&body).map_err(|_| malformed())?;
        check(&answer).with_context(|| format!("the stream {stream} refuses a message"))?;
        let ack = PubAck::deserialize(answer).map_err(|_| malformed())?;
        ensure!(ack.stream == *stream, self.not_taken());
        // A replicated stream may remember the id of a message that it went on to refuse.
        ensure!(
            ack.seq > 0,
            "the stream {stream} knows a message's id and has not stored it; that passes with its duplicate window"
        );
        self.sequence = self.sequence.max(ack.seq);
        Ok(ack)
    }

    fn not_taken(&self) -> anyhow::Error {
        let (stream, subject) = (&self.config.stream, &self.config.subject);
        anyhow!(
            "the stream does not take the message; see that {stream} is there, with the subjects {subject}.>"
        )
    }

    fn message_limit(&self) -> usize {
        self.settings.message_limit(self.connection.max_payload)
    }

    async fn ask_account(&mut self) -> Result<Option<bool>> {
        match self.request("$JS.API.INFO", b"").await {
            Ok(account) => Ok(Some(self.settings.is_limited_by(&account))),
            Err(error) if error.is::<ServerError>() => {
                info!(
                    "publishing one message at a time, as the account's limits are not known: {error}"
                );
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    async fn call(&mut self, method: &str, request: Value) -> Result<Value> {
        let subject = format!("$JS.API.STREAM.{method}.{}", self.config.stream);
        self.request(&subject, request.to_string().as_bytes()).await
    }

    async fn request(&mut self, subject: &str, body: &[u8]) -> Result<Value> {
        self.connection.request(subject, "", body);
        match self.connection.reply().await? {
            NatsReply::Body(body) => serde_json::from_slice(&body).map_err(|_| malformed()),
            NatsReply::NoResponders => {
                bail!("JetStream is not enabled; start nats-server with --jetstream")
            }
        }
    }
}

impl NatsConfig {
    /// Logs in and asks about the stream, but creates and publishes nothing.
    pub async fn probe(&self) -> Result<()> {
        JetStream::open(self, false).await.map(drop)
    }
}

/// Every failure at NATS is waited out.
pub fn unavailable(error: anyhow::Error) -> Halt {
    Halt::waiting(format!("cannot publish to NATS: {error:#}"))
}

fn all_headers(id: &str, further: &str, prior_acked: bool) -> String {
    let mark = if prior_acked { PRIOR_ACKED } else { "" };
    [ID, id, "\r\n", mark, further].concat()
}

fn removed(info: &Value) -> u64 {
    let count = |name| info["state"][name].as_u64().unwrap_or_default();
    count("last_seq").saturating_sub(count("messages"))
}

fn settings(info: &Value) -> Result<StreamConfig> {
    StreamConfig::deserialize(&info["config"]).map_err(|_| malformed())
}

fn code(answer: &Value) -> Option<u64> {
    answer["error"]["err_code"].as_u64()
}

fn check(answer: &Value) -> Result<()> {
    let reason = answer["error"]["description"].as_str();
    let reason = reason.unwrap_or("no reason given");
    ensure!(answer.get("error").is_none(), "{reason:.300}");
    Ok(())
}

fn malformed() -> anyhow::Error {
    anyhow!("its answer is not JetStream's")
}
