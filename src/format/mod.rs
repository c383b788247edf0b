//! Committed transactions in the formats that consumers ask for.
//!
//! [`open`] gives one consumer's [`Encoder`], which does no I/O. The encoder decides what the
//! consumer sees of each unit of the change log: its database, its origins, two-phase or not, and
//! the source's `exclude` and `hex_types`. A plugin then only spells that out.

mod cache;
mod encoder;
mod errors;
mod filter;
mod json;
mod json_lines;
mod options;
mod pgoutput;
mod plugin;
mod redact;
mod sink;
mod test_decoding;
#[cfg(test)]
mod tests;
mod text;
mod types;
mod wal2json;

pub use cache::TableCache;
pub use encoder::Encoder;
pub use json_lines::Standalone;
pub use redact::Redactor;
pub use sink::{Lines, Sink};

use crate::datum::{Encoding, Name};
use crate::wal::{Lsn, Major, Oid};
use crate::wire::{SqlError, SqlState};

/// The plugins, by the names that a slot is created with.
pub const PLUGINS: [&str; 4] = ["pgoutput", "test_decoding", "wal2json", "waltee"];

/// Who is reading, apart from the options that it gives its plugin.
#[derive(Clone, Debug)]
pub struct Session {
    pub major: Major,
    /// The database to read, or `None` for all.
    pub database: Option<Oid>,
    /// `None` stands for the database's own encoding.
    pub client_encoding: Option<Encoding>,
    /// The schemas whose types go unqualified, beside `pg_catalog`.
    pub search_path: Vec<Name>,
    /// Transactions prepared from here on are delivered when they are prepared. `None` delivers
    /// every transaction when it commits.
    pub two_phase_from: Option<Lsn>,
    // SHIM: these two become one `names::Redaction`.
    pub exclude: Vec<String>,
    pub hex_types: Vec<String>,
}

impl Session {
    /// A reader of every database, with an empty search path and no settings.
    pub fn new(major: Major) -> Self {
        Self {
            major,
            database: None,
            client_encoding: None,
            search_path: Vec::new(),
            two_phase_from: None,
            exclude: Vec::new(),
            hex_types: Vec::new(),
        }
    }
}

pub fn is_known(plugin: &str) -> bool {
    PLUGINS.contains(&plugin)
}

/// Whether the options turn two-phase on. PostgreSQL then marks a slot that was created without
/// it as two-phase for good, from the position at which this stream starts.
pub fn asks_for_two_phase(plugin: &str, options: &[(String, Option<String>)]) -> bool {
    let mut options = options::each(options);
    plugin == "pgoutput"
        && options.any(|option| option.name == "two_phase" && option.switch().is_ok_and(|on| on))
}

/// Checks a consumer's options, and gives the encoder of its stream.
pub fn open(
    plugin: &str,
    options: &[(String, Option<String>)],
    session: Session,
) -> Result<Encoder, SqlError> {
    let plugin: Box<dyn plugin::Plugin> = match plugin {
        "pgoutput" => Box::new(pgoutput::PgOutput::new(options, &session)?),
        "wal2json" => Box::new(wal2json::Wal2Json::new(options, &session)?),
        "waltee" => Box::new(json_lines::JsonLines::new(options, &session)?),
        "test_decoding" => Box::new(test_decoding::TestDecoding::new(options, &session)?),
        _ => {
            let known = PLUGINS.join(", ");
            let message = format!("waltee has no output plugin \"{plugin}\"; use one of {known}");
            return Err(SqlError::new(SqlState::UNDEFINED_FILE, message));
        }
    };
    Ok(Encoder::new(plugin, session))
}
