//! A report in Prometheus's text format. `docs/monitoring.md` describes each metric.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::time::UNIX_EPOCH;

use super::report::{Consumer, Report, SourceReport};
use crate::targets::{ConsumerState, Verdict};
use crate::wal::Lsn;

/// Each metric's name after `waltee_`, and its help. Those that end in `_total` are counters.
#[rustfmt::skip]
const METRICS: [(&str, &str); 20] = [
    ("build_info", "The version of waltee."),
    ("faults", "Faults that stand now."),
    ("source_up", "Whether WAL is streaming from the primary."),
    ("source_position_bytes", "The WAL position that is received and synced."),
    ("source_lag_bytes", "WAL that the primary has and a stage has not."),
    ("source_lag_seconds", "The age of the oldest WAL that a stage has not."),
    ("wan_bytes_total", "Bytes on the connections to the primary."),
    ("wan_wal_bytes_total", "WAL that the live stream has brought."),
    ("wan_page_images_total", "Page images from an edge, by whether the cache had the page."),
    ("consumer_up", "Whether a standby, consumer or target is at work."),
    ("consumer_lag_bytes", "WAL that the primary has and a consumer has not confirmed."),
    ("consumer_lag_seconds", "The age of the oldest WAL that a consumer has not confirmed."),
    ("tables_behind", "A mirror's tables that are stale or stopped."),
    ("table_check_time_seconds", "When a mirror's table was last compared with its source."),
    ("table_check_conclusive", "Whether that comparison could tell."),
    ("table_check_differences", "The rows that it found missing, extra or different."),
    ("disk_used_bytes", "The size of a source's files."),
    ("disk_limit_bytes", "A source's max_size."),
    ("disk_held_bytes", "What a holder keeps from being removed."),
    ("disk_free_bytes", "Free space on the data directory's file system."),
];

/// The lines of each metric.
#[derive(Default)]
struct Samples(BTreeMap<&'static str, String>);

pub fn render(report: &Report) -> String {
    let mut samples = Samples::default();
    samples.add("build_info", &[("version", &report.version)], 1);
    if let Some(free) = report.disk_free_bytes {
        samples.add("disk_free_bytes", &[], free);
    }
    let mut counts = BTreeMap::<_, u32>::new();
    for (source, it) in report.all_faults() {
        *counts.entry((source, it.kind, it.severity)).or_default() += 1;
    }
    for ((source, kind, severity), count) in counts {
        let (kind, severity) = (kind.to_string(), severity.to_string());
        let source = ("source", source.unwrap_or_default());
        let labels = [source, ("kind", &kind), ("severity", &severity)];
        samples.add("faults", &labels, count);
    }
    for source in &report.sources {
        samples.add_source(source);
        samples.add_consumers(source);
    }
    let family = |(name, help): (&str, &str)| {
        let is_counter = name.ends_with("_total");
        let kind = if is_counter { "counter" } else { "gauge" };
        let lines = samples.0.get(name).map_or("", String::as_str);
        format!("# HELP waltee_{name} {help}\n# TYPE waltee_{name} {kind}\n{lines}")
    };
    METRICS.map(family).concat()
}

impl Samples {
    fn add_source(&mut self, report: &SourceReport) {
        let source = ("source", report.name.as_str());
        self.add("source_up", &[source], u8::from(report.streaming));
        if let Some(Ok(Lsn(position))) = report.received.as_ref().map(|it| it.position.parse()) {
            self.add("source_position_bytes", &[source], position);
        }
        for (stage, progress) in report.stages() {
            let labels = [source, ("stage", stage)];
            self.add("source_lag_bytes", &labels, progress.lag_bytes);
            self.add("source_lag_seconds", &labels, progress.lag_seconds);
        }
        let wan = &report.wan;
        for (direction, count) in [("received", wan.received_bytes), ("sent", wan.sent_bytes)] {
            let labels = [source, ("direction", direction)];
            self.add("wan_bytes_total", &labels, count);
        }
        self.add("wan_wal_bytes_total", &[source], wan.wal_bytes);
        for (cache, count) in [("hit", wan.cache_hits), ("miss", wan.cache_misses)] {
            self.add("wan_page_images_total", &[source, ("cache", cache)], count);
        }
        self.add("disk_used_bytes", &[source], report.disk.used_bytes);
        if let Some(limit) = report.disk.limit_bytes {
            self.add("disk_limit_bytes", &[source], limit);
        }
    }

    /// Temporary slots are left out: each has a new name, which would be a new series.
    fn add_consumers(&mut self, report: &SourceReport) {
        let source = ("source", report.name.as_str());
        let (temporary, lasting): (Vec<_>, Vec<_>) =
            report.consumers.iter().partition(|it| it.temporary);
        for consumer in lasting {
            let kind = consumer.kind.to_string();
            let labels = [source, ("kind", &kind), ("name", &consumer.name)];
            let is_up = matches!(
                consumer.state,
                ConsumerState::Streaming | ConsumerState::Copying
            );
            self.add("consumer_up", &labels, u8::from(is_up));
            if let Some(progress) = &consumer.progress {
                self.add("consumer_lag_bytes", &labels, progress.lag_bytes);
                self.add("consumer_lag_seconds", &labels, progress.lag_seconds);
            }
            self.add_tables(source, consumer);
        }
        for holder in &report.disk.holders {
            let (kind, name) = (holder.kind, holder.name.as_deref().unwrap_or_default());
            if !(temporary.iter()).any(|it| it.kind == kind && it.name == name) {
                let kind = kind.to_string();
                let labels = [source, ("kind", &kind), ("name", name)];
                self.add("disk_held_bytes", &labels, holder.bytes);
            }
        }
    }

    fn add_tables(&mut self, source: (&str, &str), consumer: &Consumer) {
        let name = ("name", consumer.name.as_str());
        for (state, tables) in [
            ("stale", &consumer.stale_tables),
            ("stopped", &consumer.stopped_tables),
        ] {
            if !tables.is_empty() {
                self.add(
                    "tables_behind",
                    &[source, name, ("state", state)],
                    tables.len(),
                );
            }
        }
        // After a swap, two tables' last checks may have one name.
        let mut seen = BTreeSet::new();
        for check in consumer.checks.iter().filter(|it| seen.insert(&it.table)) {
            let (labels, time) = (
                [source, name, ("table", &check.table)],
                humantime::parse_rfc3339(&check.time).ok(),
            );
            let time = time
                .and_then(|it| it.duration_since(UNIX_EPOCH).ok())
                .unwrap_or_default();
            self.add("table_check_time_seconds", &labels, time.as_secs());
            self.add(
                "table_check_conclusive",
                &labels,
                u8::from(check.verdict != Verdict::Unknown),
            );
            self.add("table_check_differences", &labels, check.differences);
        }
    }

    /// Adds a sample. A label with an empty value is left out.
    fn add(&mut self, name: &'static str, labels: &[(&str, &str)], value: impl Display) {
        debug_assert!(METRICS.iter().any(|metric| metric.0 == name));
        let labels = labels.iter().filter(|(_, value)| !value.is_empty());
        let labels = labels.map(|(label, value)| {
            let value = value.replace('\\', "\\\\").replace('"', "\\\"");
            format!("{label}=\"{}\"", value.replace('\n', "\\n"))
        });
        let labels = match labels.collect::<Vec<_>>().join(",") {
            none if none.is_empty() => none,
            labels => format!("{{{labels}}}"),
        };
        *self.0.entry(name).or_default() += &format!("waltee_{name}{labels} {value}\n");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn named_in(text: &str) -> BTreeSet<&str> {
        let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        words.filter_map(|it| it.strip_prefix("waltee_")).collect()
    }

    #[test]
    fn the_manual_lists_every_metric_and_the_alerts_use_no_other() {
        let all = BTreeSet::from(METRICS.map(|metric| metric.0));
        assert_eq!(named_in(include_str!("../../docs/monitoring.md")), all);
        let used = named_in(include_str!("../../docs/examples/alerts.yml"));
        assert!(!used.is_empty() && used.is_subset(&all), "{used:?}");
    }
}
