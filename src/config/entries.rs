//! All the entries with which a source and its targets name tables and columns.

use std::sync::Arc;

use super::SourceConfig;
use crate::decode::OldRows;
use crate::names::{Entry, Pattern, Setting};
use crate::targets::TargetConfig;

impl SourceConfig {
    /// The source's `targets` are given, since a reload changes them while it runs.
    pub fn entries(&self, targets: &[Arc<TargetConfig>]) -> Vec<Entry> {
        let exclude = (self.redaction.exclude.iter()).map(|it| (Setting::Exclude, it.clone()));
        let mut old_rows: Vec<_> = match &self.old_rows {
            OldRows::Of(texts) => texts.iter().map(|it| Pattern::of_stored(it)).collect(),
            _ => Vec::new(),
        };
        // An entry with quotes is followed by its text without them.
        old_rows.dedup_by(|next, entry| next.text() == entry.to_string());
        let old_rows = old_rows.into_iter().map(|it| (Setting::OldRowsTables, it));
        let own = exclude.chain(old_rows).map(|(setting, pattern)| Entry {
            setting,
            pattern,
            target: None,
        });
        let of_targets = targets.iter().flat_map(|target| {
            target.filter.entries().map(|(setting, pattern)| Entry {
                setting,
                pattern: pattern.clone(),
                target: Some((target.name.clone(), target.database.clone())),
            })
        });
        own.chain(of_targets).collect()
    }
}
