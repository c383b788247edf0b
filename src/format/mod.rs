//! Committed transactions in the formats that consumers ask for.
//!
//! [`open`] gives one consumer's [`Encoder`], which does no I/O. The encoder decides what the
//! consumer sees of each transaction of the change log: its database, its origins, two-phase or not, and
//! the source's `exclude` and `hex_types`. A plugin then only spells that out.

mod cache;
mod encoder;
mod errors;
mod introduction;
mod json;
mod json_lines;
mod naming;
mod options;
mod pgoutput;
mod plugin;
mod redact;
mod row_filter;
mod sink;
mod template;
mod test_decoding;
#[cfg(test)]
mod tests;
mod text;
pub mod types;
mod wal2json;

pub use cache::TableCache;
pub use encoder::Encoder;
pub use introduction::{Introduced, Introduction};
pub use json_lines::{LineWriter, has_left};
pub use naming::{NameReader, note_names, position, project};
pub use options::Consumer;
pub use redact::Redactor;
pub use sink::{Lines, Sink};
pub use template::Template;
pub use text::format_type;

use crate::wire::{SqlError, SqlState};

/// The plugins, by the names that a slot is created with.
pub const PLUGINS: [&str; 4] = ["pgoutput", "test_decoding", "wal2json", "waltee"];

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

/// Checks a consumer's options, and returns the encoder of its stream.
pub fn open(
    plugin: &str,
    options: &[(String, Option<String>)],
    consumer: Consumer,
) -> Result<Encoder, SqlError> {
    let plugin: Box<dyn plugin::Plugin> = match plugin {
        "pgoutput" => Box::new(pgoutput::PgOutput::new(options, &consumer)?),
        "wal2json" => Box::new(wal2json::Wal2Json::new(options, &consumer)?),
        "waltee" => Box::new(json_lines::JsonLines::new(options, &consumer)?),
        "test_decoding" => Box::new(test_decoding::TestDecoding::new(options, &consumer)?),
        _ => {
            let known = PLUGINS.join(", ");
            let message = format!("waltee has no output plugin \"{plugin}\"; use one of {known}");
            return Err(SqlError::new(SqlState::UNDEFINED_FILE, message));
        }
    };
    Ok(Encoder::new(plugin, consumer))
}
