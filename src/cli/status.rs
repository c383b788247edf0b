//! `waltee status`: how a running waltee stands.

use anyhow::{Context, Result, bail};

use super::operator::{DataDirFlags, table};
use super::process::print;
use crate::control::ControlRequest;
use crate::ops::{Fault, Progress, Report, SourceReport, bytes, fleet, seconds};

/// Show positions, lag, disk use and faults of the running waltee
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    data_dir: DataDirFlags,
    /// Only this source, with every holder of its disk space
    #[arg(long, value_name = "NAME")]
    source: Option<String>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let root = arguments.data_dir.path()?;
    let report: Option<Report> = ControlRequest::Status.send(&root)?;
    let mut report =
        report.with_context(|| format!("waltee is not running in {}", root.display()))?;
    if let Some(name) = &arguments.source {
        let names: Vec<_> = report.sources.iter().map(|it| it.name.clone()).collect();
        if !names.contains(name) {
            bail!("there is no source {name:?}, only {}", names.join(", "));
        }
        report.sources.retain(|source| source.name == *name);
    }
    match arguments.json {
        true => print(&format!("{}\n", serde_json::to_string_pretty(&report)?)),
        false => print(&describe(&report)),
    }
}

/// Formats the report. The faults come last, where they stay in sight.
fn describe(report: &Report) -> String {
    let sections = [
        sources, links, consumers, copies, checks, toast, disk, faults,
    ]
    .map(|section| section(report));
    let sections: Vec<_> = sections.into_iter().filter(|it| !it.is_empty()).collect();
    sections.join("\n")
}

fn sources(report: &Report) -> String {
    let heading = [
        "SOURCE", "HEALTH", "RECEIVED", "DECODED", "REPLAYED", "WAN IN", "WAN OUT", "DISK",
    ];
    section(heading, report, |source| {
        let cap = source
            .disk
            .limit_bytes
            .map(|it| format!(" of {}", bytes(it)));
        vec![[
            source.name.clone(),
            match source.spare_of {
                Some(_) => format!("{}, spare", source.health),
                None => source.health.to_string(),
            },
            position(&source.received),
            position(&source.decoded),
            position(&source.replayed),
            bytes(source.wan.received_bytes),
            bytes(source.wan.sent_bytes),
            bytes(source.disk.used_bytes) + &cap.unwrap_or_default(),
        ]]
    })
}

fn links(report: &Report) -> String {
    section(["SOURCE", "WAL", "LINK", "CACHE HITS"], report, |source| {
        let wan = &source.wan;
        vec![[
            source.name.clone(),
            bytes(wan.wal_bytes),
            bytes(wan.received_bytes + wan.sent_bytes),
            wan.hit_rate().unwrap_or("-".into()),
        ]]
    })
}

fn consumers(report: &Report) -> String {
    let heading = [
        "SOURCE", "CONSUMER", "KIND", "STATE", "POSITION", "LAG", "AGE",
    ];
    section(heading, report, |source| {
        let rows = source.consumers.iter().map(|consumer| {
            let lag = |show: fn(&Progress) -> String| consumer.progress.as_ref().map(show);
            [
                source.name.clone(),
                consumer.name.clone(),
                consumer.kind.to_string(),
                consumer.state.to_string(),
                position(&consumer.progress),
                lag(|it| bytes(it.lag_bytes)).unwrap_or("-".into()),
                lag(|it| seconds(it.lag_seconds)).unwrap_or("-".into()),
            ]
        });
        rows.collect()
    })
}

fn copies(report: &Report) -> String {
    let consumers = report.sources.iter().flat_map(|it| &it.consumers);
    fleet::copies(consumers.filter_map(|it| Some((it.name.as_str(), it.copy?))))
}

/// Among several sources, each shows only one table, of those with its worst result.
fn checks(report: &Report) -> String {
    let most = if report.sources.len() > 1 {
        1
    } else {
        usize::MAX
    };
    section(
        [
            "SOURCE",
            "TARGET",
            "TABLE",
            "CHECKED",
            "RESULT",
            "ROWS",
            "DIFFERENCES",
        ],
        report,
        |source| {
            let row = |[target, table, time, verdict, rows, differences]: [String; 6]| {
                [
                    source.name.clone(),
                    target,
                    table,
                    time,
                    verdict,
                    rows,
                    differences,
                ]
            };
            source.checks().take(most).map(row).collect()
        },
    )
}

fn toast(report: &Report) -> String {
    section(
        ["SOURCE", "TOAST STORE", "VALUES", "FILLING"],
        report,
        |source| {
            let rows = source.toast.iter().map(|toast| {
                let filling = match (toast.filling_percent, toast.unfilled_tables) {
                    (Some(percent), _) => format!("{percent}%"),
                    (None, 0) => "done".into(),
                    (None, tables) => format!("tables not read from a standby: {tables}"),
                };
                [
                    source.name.clone(),
                    bytes(toast.bytes),
                    toast.values.to_string(),
                    filling,
                ]
            });
            rows.collect()
        },
    )
}

/// Among several sources, each shows only its largest holder.
fn disk(report: &Report) -> String {
    let several = report.sources.len() > 1;
    let most = if several { 1 } else { usize::MAX };
    let holders = section(["SOURCE", "HOLDER", "HOLDS", "WHY"], report, |source| {
        let rows = source.disk.holders.iter().take(most).map(|holder| {
            let (name, reason) = (source.name.clone(), holder.reason.clone());
            [name, holder.to_string(), bytes(holder.bytes), reason]
        });
        rows.collect()
    });
    let free = report
        .disk_free_bytes
        .map(|it| format!("{} are free on the disk.\n", bytes(it)));
    holders + &free.unwrap_or_default()
}

fn faults(report: &Report) -> String {
    let text = |fault: &&Fault| format!("{} {}", fault.severity, fault.message);
    let lines = fleet::group(report.all_faults(), text)
        .into_iter()
        .map(|alike| {
            let place = alike.sources.first().map(|name| format!("{name}: "));
            let others = alike.others().map(|it| format!("  {it}\n"));
            let [place, others] = [place, others].map(Option::unwrap_or_default);
            let severity = alike.item.severity.to_string().to_uppercase();
            format!("{severity}: {place}{}\n{others}", alike.item.message)
        });
    Some(lines.collect::<String>())
        .filter(|lines| !lines.is_empty())
        .unwrap_or("No faults.\n".into())
}

/// Returns a table of every source's rows, or nothing if none has any.
fn section<const N: usize>(
    heading: [&str; N],
    report: &Report,
    rows_of: impl Fn(&SourceReport) -> Vec<[String; N]>,
) -> String {
    let mut rows = vec![heading.map(String::from)];
    rows.extend(report.sources.iter().flat_map(rows_of));
    match rows.len() {
        1 => String::new(),
        _ => table(&rows),
    }
}

fn position(progress: &Option<Progress>) -> String {
    (progress.as_ref()).map_or("-".into(), |it| it.position.clone())
}
