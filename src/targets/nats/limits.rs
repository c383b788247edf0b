//! What a stream's settings mean for its publisher.

use serde::Deserialize;
use serde_json::Value;

/// The file store acknowledges a record of over 32 MiB, and can never read it back. The margin is
/// for the subject, and for the headers that a sourcing stream adds.
const LARGEST_MESSAGE: usize = (32 << 20) - (64 << 10);
/// Under this limit, headers could leave no room for a part of a change.
pub const SMALLEST_LIMIT: usize = 1024;
/// `max_bytes` also counts a message's subject and its record's header.
const RECORD_OVERHEAD: usize = 1024;
/// A stream that keeps less may remove the first message of a batch that it has just taken.
const BATCHED_MAX_MSGS: i64 = 4096;
const BATCHED_MAX_BYTES: i64 = 8 << 20;

/// The members of JetStream's `StreamConfig` that matter here. A limit under 1 is no limit.
#[derive(Default, Deserialize, PartialEq, Eq)]
#[serde(default)]
pub struct StreamConfig {
    subjects: Vec<String>,
    retention: String,
    discard: String,
    storage: String,
    max_msgs: i64,
    max_bytes: i64,
    max_msgs_per_subject: i64,
    max_msg_size: i64,
    max_age: i64,
}

impl StreamConfig {
    /// Returns the most that a message's headers and body may take.
    pub fn message_limit(&self, max_payload: i64) -> usize {
        let limit = |value: i64| usize::try_from(value).ok().filter(|&it| it > 0);
        let fits_when_empty =
            limit(self.max_bytes).map(|it| it.saturating_sub(RECORD_OVERHEAD).max(SMALLEST_LIMIT));
        let limits = [
            limit(max_payload),
            limit(self.max_msg_size),
            fits_when_empty,
        ];
        limits
            .into_iter()
            .flatten()
            .fold(LARGEST_MESSAGE, usize::min)
    }

    /// Whether the stream refuses nothing for a limit of its own, and keeps the whole of its last
    /// batch, so that reading back tells which messages it has stored.
    pub fn takes_batches(&self) -> bool {
        let allows = |limit, least| limit <= 0 || self.discard == "old" && limit >= least;
        self.retention == "limits"
            && allows(self.max_msgs, BATCHED_MAX_MSGS)
            && allows(self.max_bytes, BATCHED_MAX_BYTES)
            && self.max_msgs_per_subject <= 0
    }

    /// Whether the stream removes old messages by itself.
    pub fn expires_messages(&self) -> bool {
        self.max_age > 0 || self.max_msgs > 0 || self.max_bytes > 0
    }

    /// Whether the account, given as `$JS.API.INFO` answers, limits this stream's kind of storage.
    pub fn is_limited_by(&self, account: &Value) -> bool {
        let name = match &*self.storage {
            "memory" => "max_memory",
            _ => "max_storage",
        };
        account["limits"][name].as_i64().is_none_or(|it| it >= 0)
    }

    /// Whether a message on `subject` goes to this stream. No other stream can then have it.
    pub fn has_subject(&self, subject: &str) -> bool {
        self.subjects.iter().any(|filter| {
            let mut tokens = subject.split('.');
            for wanted in filter.split('.') {
                match tokens.next() {
                    Some(_) if wanted == ">" => return true,
                    Some(token) if wanted == "*" || wanted == token => {}
                    _ => return false,
                }
            }
            tokens.next().is_none()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wildcards_match_as_at_the_server() {
        let config = StreamConfig {
            subjects: vec!["a.*.begin".into(), "b.>".into()],
            ..StreamConfig::default()
        };
        for subject in ["a.dane.begin", "b.dane", "b.dane.commit"] {
            assert!(config.has_subject(subject), "{subject}");
        }
        for subject in ["a.dane", "a.dane.commit", "a.dane.begin.x", "b", "bb.dane"] {
            assert!(!config.has_subject(subject), "{subject}");
        }
    }
}
