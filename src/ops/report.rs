//! The status report. These types are the JSON of `waltee status`, as `docs/monitoring.md` has it:
//! a field or a word may be added, but none renamed or removed.

use std::cmp::Reverse;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::targets::{ConsumerState, Copying, Verdict};

#[derive(Serialize, Deserialize)]
pub struct Report {
    pub version: String,
    pub disk_free_bytes: Option<u64>,
    /// The faults that belong to no source.
    pub faults: Vec<Fault>,
    /// The sources, worst first.
    pub sources: Vec<SourceReport>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct SourceReport {
    pub name: String,
    pub health: Health,
    /// WAL is coming from the primary.
    pub streaming: bool,
    /// The first's host and port, if the source is a spare.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub spare_of: Option<String>,
    pub timeline: Option<u32>,
    pub received: Option<Progress>,
    pub decoded: Option<Progress>,
    /// The progress of the slowest standby that is connected.
    pub replayed: Option<Progress>,
    pub wan: WanTraffic,
    pub consumers: Vec<Consumer>,
    pub disk: DiskUse,
    /// It is there under `toast = "fill"`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub toast: Option<ToastUse>,
    pub faults: Vec<Fault>,
}

/// A position, and how far it is behind the end of the primary's WAL.
#[derive(Clone, Serialize, Deserialize)]
pub struct Progress {
    pub position: String,
    pub lag_bytes: u64,
    pub lag_seconds: f64,
}

#[derive(Default, Serialize, Deserialize)]
pub struct WanTraffic {
    pub received_bytes: u64,
    pub sent_bytes: u64,
    /// The WAL that the live stream has brought.
    #[serde(default)]
    pub wal_bytes: u64,
    /// The page images that an edge coded against a cached page, and those that it could not.
    #[serde(default)]
    pub cache_hits: u64,
    #[serde(default)]
    pub cache_misses: u64,
}

impl WanTraffic {
    /// Returns the share of hits as a percentage, once an edge has sent an image.
    pub fn hit_rate(&self) -> Option<String> {
        let percent = (100 * self.cache_hits).checked_div(self.cache_hits + self.cache_misses);
        percent.map(|percent| format!("{percent}%"))
    }
}

#[derive(Serialize, Deserialize)]
pub struct Consumer {
    pub name: String,
    pub kind: HolderKind,
    pub state: ConsumerState,
    /// Its slot ends with its connection.
    pub temporary: bool,
    pub progress: Option<Progress>,
    /// A mirror's tables that show earlier rows.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stale_tables: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stopped_tables: Vec<String>,
    /// The last comparison of each of a mirror's tables.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub checks: Vec<Check>,
    /// A mirror's copy that is under way or queued.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub copy: Option<CopyProgress>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct CopyProgress {
    pub queued: bool,
    pub done_bytes: u64,
    pub total_bytes: u64,
    pub bytes_per_second: u64,
}

impl From<&Copying> for CopyProgress {
    fn from(copying: &Copying) -> Self {
        Self {
            queued: copying.is_queued,
            done_bytes: copying.done,
            total_bytes: copying.total,
            bytes_per_second: copying.bytes_per_second,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Check {
    pub table: String,
    /// In the form of RFC 3339.
    pub time: String,
    pub verdict: Verdict,
    pub rows: u64,
    pub differences: u64,
}

#[derive(Default, Serialize, Deserialize)]
pub struct DiskUse {
    pub used_bytes: u64,
    pub limit_bytes: Option<u64>,
    /// The holders, largest first. Several may hold the same bytes.
    pub holders: Vec<Holder>,
}

#[derive(Serialize, Deserialize)]
pub struct ToastUse {
    pub bytes: u64,
    /// As of the last checkpoint.
    pub values: u64,
    /// The TOAST tables that are yet to be read from the standby.
    pub unfilled_tables: u64,
    /// How far that has come, while it is under way.
    pub filling_percent: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub struct Holder {
    pub kind: HolderKind,
    /// The consumer's name, if the holder is one.
    pub name: Option<String>,
    pub bytes: u64,
    pub reason: String,
}

/// The kind of a consumer, or of another holder of disk space.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HolderKind {
    Physical,
    Logical,
    Target,
    Decoder,
    History,
    Transactions,
    Catalog,
    Mirror,
    Toast,
    Cache,
    Orphans,
    Reserve,
    /// A source that does not run.
    Source,
}

#[derive(Serialize, Deserialize)]
pub struct Fault {
    pub kind: FaultKind,
    pub severity: Health,
    pub consumer: Option<String>,
    /// The cause, then the remedy.
    pub message: String,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Health {
    #[default]
    Ok,
    Warning,
    Error,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FaultKind {
    SourceStopped,
    DiskFull,
    PrimaryUnavailable,
    PrimaryUpgraded,
    Replaced,
    SpareLost,
    DecoderStopped,
    SlotLost,
    SlotOrphaned,
    StandbyForked,
    ConsumerStopped,
    TableDiffers,
    DataHeldBack,
    DatabaseUnreadable,
    SlotDamaged,
    Retention,
    ConfigRejected,
    DiskSlow,
    DecoderWaiting,
    ConsumerWaiting,
    TableStale,
    StandbyAbsent,
    SpareAbsent,
    SpareUnready,
    CommitsWait,
    NameUnmatched,
    ToastUnfilled,
    ToastMissing,
    Leftover,
}

impl Report {
    /// Returns every fault with its source, errors first.
    pub fn all_faults(&self) -> Vec<(Option<&str>, &Fault)> {
        let mut all: Vec<_> = self.faults.iter().map(|fault| (None, fault)).collect();
        for source in &self.sources {
            all.extend(source.faults.iter().map(|it| (Some(&*source.name), it)));
        }
        all.sort_by_key(|(_, fault)| Reverse(fault.severity));
        all
    }

    pub fn sort(&mut self) {
        self.sources.sort_by(|a, b| {
            // Whole seconds, so that sources that keep up keep their places.
            let badness = |it: &SourceReport| (it.health, it.lag_seconds() as u64);
            badness(b).cmp(&badness(a)).then(a.name.cmp(&b.name))
        });
    }
}

impl SourceReport {
    pub fn stages(&self) -> impl Iterator<Item = (&'static str, &Progress)> {
        let stages = [
            ("received", &self.received),
            ("decoded", &self.decoded),
            ("replayed", &self.replayed),
        ];
        (stages.into_iter()).filter_map(|(stage, progress)| Some((stage, progress.as_ref()?)))
    }

    /// Returns the target, table, time, verdict, rows and differences of each table's last check.
    pub fn checks(&self) -> impl Iterator<Item = [String; 6]> {
        self.consumers.iter().flat_map(|consumer| {
            consumer.checks.iter().map(|it| {
                [
                    consumer.name.clone(),
                    it.table.clone(),
                    it.time.clone(),
                    it.verdict.to_string(),
                    it.rows.to_string(),
                    it.differences.to_string(),
                ]
            })
        })
    }

    /// Returns the greatest lag of any stage or consumer.
    pub fn lag_seconds(&self) -> f64 {
        let consumers = self.consumers.iter().flat_map(|it| &it.progress);
        let all = self.stages().map(|(_, it)| it).chain(consumers);
        all.map(|it| it.lag_seconds).fold(0.0, f64::max)
    }
}

impl Fault {
    /// Returns a message that is safe to show to anyone. An error about a change can quote a row.
    pub fn without_rows(&self) -> String {
        let name = self.consumer.as_deref().unwrap_or_default();
        match self.kind {
            FaultKind::ConsumerStopped => {
                format!("\"{name}\" was stopped by an error; waltee status gives cause and remedy")
            }
            FaultKind::ConsumerWaiting => {
                format!("\"{name}\" cannot go on for now; waltee status gives cause and remedy")
            }
            _ => self.message.clone(),
        }
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.name, self.kind) {
            (Some(name), HolderKind::Target) => write!(f, "target {name}"),
            (Some(name), _) => write!(f, "slot {name}"),
            (None, kind) => write!(f, "{kind}"),
        }
    }
}

/// Displays each of these enums as its word in the JSON.
macro_rules! display_as_serialized {
    ($($name:ty),*) => {$(
        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.serialize(f)
            }
        }
    )*};
}
display_as_serialized!(HolderKind, Health, FaultKind);

pub fn bytes(count: u64) -> String {
    bytesize::ByteSize(count).to_string()
}

/// Formats a duration, such as `0.4 s`, `12 min` or `3.5 h`.
pub fn seconds(seconds: f64) -> String {
    match seconds {
        ..0.05 => "0 s".into(),
        ..9.95 => format!("{seconds:.1} s"),
        ..120.0 => format!("{seconds:.0} s"),
        ..7200.0 => format!("{:.0} min", seconds / 60.0),
        ..172_800.0 => format!("{:.1} h", seconds / 3600.0),
        _ => format!("{:.1} days", seconds / 86_400.0),
    }
}
