//! One JetStream stream, through the API that it offers on subjects.

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};
use tracing::info;

use super::connection::{NatsConnection, NatsReply};
use crate::targets::Halt;
use crate::targets::config::{NatsConfig, NatsServer};

const STREAM_NOT_FOUND: u64 = 10059;
const MESSAGE_NOT_FOUND: u64 = 10037;
const ID: &str = "Nats-Msg-Id: ";
/// Under this limit, headers could leave no room for a part of a change.
const SMALLEST_LIMIT: usize = 1024;

pub struct JetStream<'a> {
    config: &'a NatsConfig,
    pub connection: NatsConnection,
    /// The most that a message's headers and body may take.
    limit: usize,
    /// The highest sequence number that the stream is known to have given out.
    pub sequence: u64,
    /// Messages that wait for their acknowledgement.
    pub unacknowledged: usize,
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
            limit: connection.max_payload,
            connection,
            sequence: 0,
            unacknowledged: 0,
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
        if let Some(most @ 1..) = answer["config"]["max_msg_size"].as_u64() {
            this.limit = this.limit.min(most.try_into().unwrap_or(usize::MAX));
        }
        ensure!(
            this.limit >= SMALLEST_LIMIT,
            "it takes messages of {} bytes only; raise max_payload and the stream's max_msg_size to {SMALLEST_LIMIT} or more",
            this.limit
        );
        Ok(this)
    }

    /// Returns the sequence number and id of the first message after `sequence` that fits `subjects`.
    pub async fn next_after(
        &mut self,
        sequence: u64,
        subjects: &str,
    ) -> Result<Option<(u64, String)>> {
        let request = json!({"seq": sequence.saturating_add(1), "next_by_subj": subjects});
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
        Ok(Some((
            found.ok_or_else(malformed)?,
            id.unwrap_or_default().to_owned(),
        )))
    }

    /// Returns the most that a body may take beside this id and these further headers.
    pub fn max_body(&self, id: &str, headers: &str) -> usize {
        self.limit
            .saturating_sub(NatsConnection::size_of(&self.headers(id, headers)))
    }

    pub fn publish(&mut self, subject: &str, id: &str, headers: &str, body: &[u8]) {
        self.connection
            .request(subject, &self.headers(id, headers), body);
        self.unacknowledged += 1;
    }

    /// Waits until the stream has stored every message.
    pub async fn await_acks(&mut self) -> Result<()> {
        let (stream, subject) = (&self.config.stream, &self.config.subject);
        while self.unacknowledged > 0 {
            let NatsReply::Body(body) = self.connection.reply().await? else {
                bail!(
                    "no stream takes the message; see that {stream} is there, with the subjects {subject}.>"
                );
            };
            let answer: Value = serde_json::from_slice(&body).map_err(|_| malformed())?;
            check(&answer).with_context(|| format!("the stream {stream} refuses a message"))?;
            self.sequence = (self.sequence).max(answer["seq"].as_u64().ok_or_else(malformed)?);
            self.unacknowledged -= 1;
        }
        Ok(())
    }

    fn headers(&self, id: &str, further: &str) -> String {
        let stream = &self.config.stream;
        format!("{ID}{id}\r\nNats-Expected-Stream: {stream}\r\n{further}")
    }

    async fn call(&mut self, method: &str, request: Value) -> Result<Value> {
        let subject = format!("$JS.API.STREAM.{method}.{}", self.config.stream);
        (self.connection).request(&subject, "", request.to_string().as_bytes());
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
