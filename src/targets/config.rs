//! What a `[targets.NAME]` section says. `docs/targets.md` describes each key.

use super::{FileConfig, Filter, NatsConfig, PostgresConfig};
use crate::store::SlotName;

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
    pub kind: Kind,
}

#[derive(Clone, Debug)]
pub enum Kind {
    Postgres(PostgresConfig),
    File(FileConfig),
    Nats(NatsConfig),
}

impl TargetConfig {
    pub fn reads(&self, source: &str) -> bool {
        (self.sources.as_ref()).is_none_or(|names| names.iter().any(|name| name == source))
    }
}
