//! Gathering a [`Report`] from the sources. It blocks on the disk.

use super::report::{Report, SourceReport, WanTraffic};
use super::trend::WalClock;
use super::view::SourceView;
use super::{faults, holders};
use crate::source::{Overview, Phase, SourceState};
use crate::store::disk;

pub fn report(overview: &Overview, clock_of: impl Fn(&str) -> WalClock) -> Report {
    let sources = overview.sources.iter();
    let mut report = Report {
        version: env!("CARGO_PKG_VERSION").into(),
        disk_free_bytes: disk::free_space(&overview.data_dir),
        faults: faults::of_process(overview),
        sources: (sources.map(|it| source(it, &clock_of(&it.config.name)))).collect(),
    };
    report.sort();
    report
}

fn source(state: &SourceState, clock: &WalClock) -> SourceReport {
    let phase = state.phase();
    let view = match &phase {
        Phase::Running(handles) => Some(SourceView::new(handles, clock)),
        _ => None,
    };
    let faults = faults::of_source(state, &phase, view.as_ref());
    let worst = faults.iter().map(|it| it.severity).max();
    let traffic = state.config.primary.traffic();
    let images = state.config.primary.page_cache().images();
    SourceReport {
        name: state.config.name.clone(),
        health: worst.unwrap_or_default(),
        spare_of: state.config.spare_of.as_ref().map(ToString::to_string),
        wan: WanTraffic {
            received_bytes: traffic.received(),
            sent_bytes: traffic.sent(),
            wal_bytes: traffic.wal(),
            cache_hits: images.cached,
            cache_misses: images.all - images.cached,
        },
        disk: holders::disk(state, view.as_ref()),
        toast: view.as_ref().and_then(|view| holders::toast(state, view)),
        faults,
        ..view.map(|view| view.positions()).unwrap_or_default()
    }
}
