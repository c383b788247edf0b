//! Telling which keys of the file have changed between two readings.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use ring::digest::{Context, SHA256};
use serde::{Deserialize, Serialize};

use super::section::Section;
use super::values;

/// Keys that name a file which is read once, so that its content counts as theirs.
const FILE_KEYS: &[&str] = &["tls_cert", "tls_key", "template"];

/// A digest of each key of a section. Comments, layout and the order of keys do not count.
type Digests = BTreeMap<String, Vec<u8>>;

/// The sections by their names. A source has the keys that it takes from `[defaults]` too.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Fingerprints {
    pub sources: BTreeMap<String, Digests>,
    /// These leave out the key `sources`, since adding or removing one concerns no other.
    pub targets: BTreeMap<String, Digests>,
    /// That key of each target.
    target_sources: BTreeMap<String, Vec<u8>>,
    pub http: Option<Vec<u8>>,
}

impl Fingerprints {
    pub fn take(root: &Section, sources: &[(&str, Section)], base: &Path) -> anyhow::Result<Self> {
        let of_all = |sections: &[(&str, Section)]| -> BTreeMap<_, _> {
            let digests = |(name, it): &(&str, Section)| (name.to_string(), digests(it, base));
            sections.iter().map(digests).collect()
        };
        let mut targets = of_all(&root.tables("targets")?);
        let target_sources = (targets.iter_mut())
            .filter_map(|(name, keys)| Some((name.clone(), keys.remove("sources")?)))
            .collect();
        Ok(Self {
            sources: of_all(sources),
            targets,
            target_sources,
            http: digests(root, base).remove("http"),
        })
    }

    /// Describes what differs from an `earlier` reading, a line for each kind of difference.
    pub fn changes_since(&self, earlier: &Self) -> Vec<String> {
        let mut changes = changes("source", &earlier.sources, &self.sources);
        changes.extend(self::changes(
            "target",
            &earlier.whole_targets(),
            &self.whole_targets(),
        ));
        changes.extend((self.http != earlier.http).then(|| "http changed".into()));
        changes
    }

    fn whole_targets(&self) -> BTreeMap<String, Digests> {
        let mut targets = self.targets.clone();
        for (name, digest) in &self.target_sources {
            let keys = targets.entry(name.clone()).or_default();
            keys.insert("sources".into(), digest.clone());
        }
        targets
    }
}

fn digests(section: &Section, base: &Path) -> Digests {
    let digest = |(key, value): (&str, String)| {
        let mut digest = Context::new(&SHA256);
        digest.update(value.as_bytes());
        // An unreadable file is reported by whatever loads it.
        if FILE_KEYS.contains(&key)
            && let Ok(Some(path)) = section.text(key, |text| values::path(text, base))
        {
            digest.update(&std::fs::read(path).unwrap_or_default());
        }
        (key.to_owned(), digest.finish().as_ref().to_vec())
    };
    section.canonical().into_iter().map(digest).collect()
}

/// Sections that differ in the same way share a line.
fn changes(
    kind: &str,
    old: &BTreeMap<String, Digests>,
    new: &BTreeMap<String, Digests>,
) -> Vec<String> {
    let mut names_by_change = BTreeMap::<String, Vec<&str>>::new();
    for name in BTreeSet::from_iter(old.keys().chain(new.keys())) {
        let change = match (old.get(name), new.get(name)) {
            (None, _) => "added".to_owned(),
            (_, None) => "removed".to_owned(),
            (Some(old), Some(new)) if old == new => continue,
            (Some(old), Some(new)) => {
                let keys = BTreeSet::from_iter(old.keys().chain(new.keys())).into_iter();
                let keys = keys.filter(|&key| old.get(key) != new.get(key));
                Vec::from_iter(keys.cloned()).join(", ") + " changed"
            }
        };
        names_by_change.entry(change).or_default().push(name);
    }
    let line = |(change, names): (String, Vec<&str>)| {
        let plural = if names.len() > 1 { "s" } else { "" };
        format!("{kind}{plural} {}: {change}", names.join(", "))
    };
    names_by_change.into_iter().map(line).collect()
}
