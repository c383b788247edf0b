//! What a transaction has done on the standby, kept in case it turns out to write.
//!
//! The primary then runs all of it again. If it gives the same answers, it is as if the transaction
//! had run there from the start.

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::prepared::Request;
use crate::wire::Frame;

/// The most that a transaction can have sent and received, and still move. All of it crosses the
/// WAN, with a round trip for each message.
const MAX_SIZE: usize = 1 << 20;
const MAX_ENTRIES: usize = 500;

/// A summary of the messages that answered one of the client's.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Digest {
    pub count: usize,
    size: usize,
    hash: u64,
}

pub enum Entry {
    Client(Request, Digest),
    /// A statement of waltee's.
    Own(String),
}

/// Why a transaction cannot move.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum Obstacle {
    #[error("has read too much there")]
    Size,
    #[error("has a snapshot for a copy")]
    Snapshot,
    #[error("is DEFERRABLE, as for a copy")]
    Deferrable,
    #[error("has acted on a slot")]
    Slot,
    #[error("deals with its processes, its slots or its advisory locks")]
    Processes,
}

#[derive(Default)]
pub struct Journal {
    entries: Vec<Entry>,
    size: usize,
    obstacle: Option<Obstacle>,
}

impl Digest {
    pub fn add(&mut self, frame: &Frame) {
        // An error's text may name a line of the server's source.
        let body = match frame.tag {
            b'E' => frame.field(b'C').unwrap_or_default(),
            _ => &frame.body,
        };
        (self.count, self.size) = (self.count + 1, self.size + body.len() + 1);
        if self.size <= MAX_SIZE {
            self.hash = xxh3_64_with_seed(body, self.hash ^ u64::from(frame.tag));
        }
    }
}

impl Journal {
    pub fn push(&mut self, entry: Entry) {
        self.size += match &entry {
            Entry::Client(request, digest) => request.message.body.len() + digest.size,
            Entry::Own(sql) => sql.len(),
        };
        if self.size > MAX_SIZE || self.entries.len() >= MAX_ENTRIES {
            self.obstruct(Obstacle::Size);
        } else if self.obstacle.is_none() {
            self.entries.push(entry);
        }
    }

    pub fn obstruct(&mut self, obstacle: Obstacle) {
        self.obstacle.get_or_insert(obstacle);
        self.entries = Vec::new();
    }

    pub fn obstacle(&self) -> Option<Obstacle> {
        self.obstacle
    }

    pub fn take(&mut self) -> Vec<Entry> {
        std::mem::take(self).entries
    }
}
