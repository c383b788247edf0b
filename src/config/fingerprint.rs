//! Telling which sections of the file have changed between two readings.

use std::collections::BTreeMap;
use std::path::Path;

use ring::digest::{Context, SHA256};

use super::section::Section;
use super::values;

/// Keys that name a file which is read once, so that its content counts as theirs.
const FILE_KEYS: &[&str] = &["tls_cert", "tls_key"];

/// A digest of each section by its name. Comments, layout and the order of keys do not count.
#[derive(Debug, Default)]
pub struct Fingerprints {
    pub sources: BTreeMap<String, Vec<u8>>,
    /// These leave out the key `sources`, since adding or removing one concerns no other.
    pub targets: BTreeMap<String, Vec<u8>>,
}

impl Fingerprints {
    pub fn take(root: &Section, base: &Path) -> anyhow::Result<Self> {
        let of_all = |key| {
            let tables = root.tables(key)?.into_iter();
            anyhow::Ok((tables.map(|(name, it)| (name.to_owned(), digest(&it, base)))).collect())
        };
        Ok(Self {
            sources: of_all("sources")?,
            targets: of_all("targets")?,
        })
    }
}

fn digest(section: &Section, base: &Path) -> Vec<u8> {
    let mut digest = Context::new(&SHA256);
    digest.update(section.canonical("sources").as_bytes());
    for key in FILE_KEYS {
        // An unreadable file is reported when the port loads it.
        if let Ok(Some(path)) = section.text(key, |text| values::path(text, base)) {
            digest.update(&std::fs::read(path).unwrap_or_default());
        }
    }
    digest.finish().as_ref().to_vec()
}
