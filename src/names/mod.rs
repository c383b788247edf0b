//! Names of schemas, tables, columns, types and databases, as people write them in keys and flags.
//!
//! A [`Pattern`] is one entry, such as `public."Party".ssn`. It is compared with a real name, which
//! is given as its parts in UTF-8. "Names" in `docs/configuration.md` states the syntax.

mod entry;
mod history;
mod pattern;
mod redaction;
mod table;

pub use entry::{Entry, EntryState, Inventory, InventoryTable, Setting};
pub use history::{ColumnRename, NameHistory, Position, TableHistory, TableState};
pub use pattern::{Likeness, Lineage, Pattern, QualifiedName, Unmatched, spell, unquote};
pub use redaction::{Redaction, SharedHistory};
pub use table::{Reach, TableNames};

use crate::datum::{Conversion, Encoding};

/// Logs each entry of the setting `key` that misses the real `name` only by its spelling.
pub fn warn_of_other_spellings<'a>(
    key: &str,
    entries: impl IntoIterator<Item = &'a Pattern>,
    name: &[&str],
) {
    for entry in entries {
        if entry.likeness(name) == Likeness::OtherSpelling {
            let (entry, name) = (entry.to_string(), spell(name));
            tracing::warn!(
                "{entry:?} in {key} does not match {name:?}; if you mean that, write it so"
            );
        }
    }
}

/// Converts a name from the catalog to UTF-8. Bytes that do not convert are replaced.
pub fn utf8(name: &[u8], encoding: Encoding) -> String {
    let converted = Conversion::new(encoding, Encoding::UTF8).and_then(|way| way.convert(name));
    String::from_utf8_lossy(converted.as_deref().unwrap_or(name)).into_owned()
}

/// Converts the text of a setting to a database's encoding, if that can hold it.
pub fn encode(text: &str, encoding: Encoding) -> Option<Vec<u8>> {
    let encoding = if text.is_ascii() {
        Encoding::UTF8
    } else {
        encoding
    };
    let conversion = Conversion::new(Encoding::UTF8, encoding).ok()?;
    Some(conversion.convert(text.as_bytes()).ok()?.into_owned())
}
