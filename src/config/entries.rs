//! All the entries with which a source and its targets name tables and columns.

use std::sync::Arc;

use super::SourceConfig;
use crate::names::{Entry, Setting};
use crate::targets::TargetConfig;

impl SourceConfig {
    /// The source's `targets` are given, since a reload changes them while it runs.
    pub fn entries(&self, targets: &[Arc<TargetConfig>]) -> Vec<Entry> {
        let exclude = (self.redaction.exclude.iter()).map(|it| (Setting::Exclude, it.clone()));
        let scopes = [
            (Setting::OldRowsTables, &self.decoding.old_rows),
            (Setting::ToastTables, &self.decoding.toast),
        ];
        let scopes = (scopes.into_iter())
            .flat_map(|(setting, scope)| scope.patterns().into_iter().map(move |it| (setting, it)));
        let own = exclude.chain(scopes).map(|(setting, pattern)| Entry {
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
