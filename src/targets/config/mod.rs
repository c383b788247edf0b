//! What a `[targets.NAME]` section says. `docs/targets.md` describes each key.

mod nats_server;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;

pub use self::nats_server::{NatsLogin, NatsServer};
use super::Filter;
use crate::admission::Admission;
use crate::format::Template;
use crate::store::SlotName;
use crate::threads::CORES;
use crate::upstream::Conninfo;

#[derive(Clone, Debug)]
pub struct TargetConfig {
    /// Lower-case letters, digits and underscores.
    pub name: String,
    /// The slot that holds each source's change log for it.
    pub slot: SlotName,
    /// The database to read at each source.
    pub database: String,
    /// `None` stands for all.
    pub sources: Option<Vec<String>>,
    pub filter: Filter,
    /// Whether a feed or an audit table gets the rows that are there already.
    pub baseline: bool,
    /// Whether a feed is told the context of transactions.
    pub context: bool,
    /// What a feed makes of each JSON line.
    pub template: Option<Arc<Template>>,
    pub kind: TargetKind,
}

#[derive(Clone, Debug)]
pub enum TargetKind {
    Postgres(Box<PostgresConfig>),
    File(FileConfig),
    Nats(NatsConfig),
    Command(CommandConfig),
}

#[derive(Clone, Debug)]
pub struct PostgresConfig {
    pub conninfo: Conninfo,
    pub mode: PostgresMode,
    /// The column that holds the source's name, and leads each key.
    pub source_column: Option<String>,
    /// The most connections on which one source applies changes, or copies.
    pub workers: usize,
    /// Whether the rows that a source has at the start are copied.
    pub copy: bool,
    /// A permit for each source that may copy at a time, under `max_copies`. Clones share them.
    pub copy_turns: Option<Arc<Semaphore>>,
    /// It limits the commits of sources that have caught up: see [`Self::commit_admission`].
    pub commits: Admission,
    pub follow_drops: bool,
    /// Whether it reads one source alone, whose sequences it then follows.
    pub single_source: bool,
    /// How often each table is compared with its source.
    pub verify_every: Option<Duration>,
}

impl PostgresConfig {
    /// A source that waits to commit gathers more meanwhile. On a busy machine that delays a change
    /// less than if every source's commit ran at once.
    pub fn commit_admission() -> Admission {
        Admission::new(*CORES, Duration::from_millis(20))
    }

    /// Whether what the source has is copied. `overwrite` says that an operator asked for a new copy.
    pub fn copies_all(&self, overwrite: bool) -> bool {
        self.copy || overwrite
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PostgresMode {
    /// Keep a copy of each table.
    Mirror,
    /// Append each change to the table of this schema and name.
    History((String, String)),
}

#[derive(Clone, Debug)]
pub struct FileConfig {
    /// It gets a subdirectory for each source.
    pub directory: PathBuf,
    pub rotate_size: u64,
    pub rotate_after: Duration,
    /// That of a finished file.
    pub extension: String,
}

#[derive(Clone, Debug)]
pub struct CommandConfig {
    /// A bare name is looked for on `PATH`.
    pub program: PathBuf,
    pub arguments: Vec<String>,
    /// Where it runs.
    pub directory: PathBuf,
    /// How long it may take over a transaction.
    pub timeout: Duration,
}

#[derive(Clone, Debug)]
pub struct NatsConfig {
    pub servers: Vec<NatsServer>,
    pub tls_root_cert: Option<PathBuf>,
    pub stream: String,
    /// What every subject starts with.
    pub subject: String,
}

impl PostgresMode {
    pub fn is_mirror(&self) -> bool {
        *self == Self::Mirror
    }
}

impl TargetConfig {
    /// Returns the settings of a target that keeps a copy of tables.
    pub fn mirror(&self) -> Option<&PostgresConfig> {
        match &self.kind {
            TargetKind::Postgres(config) if config.mode.is_mirror() => Some(config),
            _ => None,
        }
    }

    pub fn reads(&self, source: &str) -> bool {
        (self.sources.as_ref()).is_none_or(|names| names.iter().any(|name| name == source))
    }
}
