//! The status page: plain HTML with no script and nothing to fetch. It shows no row data.

use std::collections::BTreeMap;
use std::time::SystemTime;

use super::chart::Measure::{Lag, Traffic};
use super::monitor::Charts;
use super::report::{Fault, Health, Progress, Report, SourceReport, bytes, seconds};
use super::trend::{CHART_POINTS, Point};

const STYLE: &str = include_str!("page.css");
/// The lag from which a figure is made to stand out.
const CONSPICUOUS_SECONDS: f64 = 60.0;

/// A tile for each source, worst first, and then the faults in full.
pub fn fleet(report: &Report, charts: &Charts) -> String {
    let mut counts = BTreeMap::<Health, usize>::new();
    for source in &report.sources {
        *counts.entry(source.health).or_default() += 1;
    }
    let badges = counts
        .iter()
        .rev()
        .map(|(health, count)| format!("<span class='badge {health}'>{count} {health}</span>"));
    let used = report.sources.iter().map(|it| it.disk.used_bytes).sum();
    let free = report
        .disk_free_bytes
        .map(|it| format!(", {} free", bytes(it)));
    let facts = format!("{} on disk{}", bytes(used), free.unwrap_or_default());
    let header = format!(
        "<h1>waltee</h1>{}<span>{facts}</span>",
        badges.collect::<String>()
    );

    let notes = report.faults.iter().map(|fault| {
        format!(
            "<p class='note {}'>{}</p>",
            fault.severity,
            escape(&fault.without_rows())
        )
    });
    let lag = report.sources.iter().map(SourceReport::lag_seconds);
    let figures = figures("Greatest lag", lag.fold(0.0, f64::max), &together(charts));
    let tiles = report.sources.iter().map(|it| tile(it, points(it, charts)));
    let faults = (report.all_faults().into_iter())
        .filter_map(|(source, fault)| Some(fault_row(source?, fault)));
    let body = format!(
        "{}{figures}<div class=tiles>{}</div>{}",
        notes.collect::<String>(),
        tiles.collect::<String>(),
        table("Faults", &["", "Source", "Cause and remedy"], faults)
    );
    let errors = counts
        .get(&Health::Error)
        .map(|count| format!("({count}) "));
    document(
        &format!("{}waltee", errors.unwrap_or_default()),
        &header,
        &body,
    )
}

/// All that is known of one source.
pub fn source(source: &SourceReport, charts: &Charts) -> String {
    let SourceReport {
        health, disk, wan, ..
    } = source;
    let limit = disk.limit_bytes.map(|it| format!(" of {}", bytes(it)));
    let header = format!(
        "<h1><a href=../>waltee</a> / {}</h1><span class='badge {health}'>{health}</span>\
         <span>{}{} on disk; {} received and {} sent over the WAN</span>",
        escape(&source.name),
        bytes(disk.used_bytes),
        limit.unwrap_or_default(),
        bytes(wan.received_bytes),
        bytes(wan.sent_bytes)
    );
    let faults = source.faults.iter().map(|it| fault_row(&source.name, it));
    let stages = (source.stages()).map(|(stage, it)| cells(&[stage]) + &progress(Some(it)));
    let consumers = source.consumers.iter().map(|it| {
        cells(&[&it.name, &it.kind.to_string(), &it.state]) + &progress(it.progress.as_ref())
    });
    let holders =
        (disk.holders.iter()).map(|it| cells(&[&it.to_string(), &bytes(it.bytes), &it.reason]));
    let body = [
        figures("Lag", source.lag_seconds(), points(source, charts)),
        table("Faults", &["", "Source", "Cause and remedy"], faults),
        table("WAL", &["Stage", "Position", "Lag", "Age"], stages),
        table(
            "Consumers",
            &["Name", "Kind", "State", "Position", "Lag", "Age"],
            consumers,
        ),
        table("Disk", &["Holder", "Holds", "Why"], holders),
    ];
    document(
        &format!("{} - waltee", source.name),
        &header,
        &body.concat(),
    )
}

fn document(title: &str, header: &str, body: &str) -> String {
    let (title, now) = (
        escape(title),
        humantime::format_rfc3339_seconds(SystemTime::now()),
    );
    format!(
        "<!doctype html><html lang=en><meta charset=utf-8><title>{title}</title>\
         <meta name=viewport content='width=device-width'><meta http-equiv=refresh content=10>\
         <link rel=icon href='data:,'><style>{STYLE}</style>\
         <header>{header}<time>{now}</time></header><main>{body}</main></html>\n"
    )
}

fn tile(source: &SourceReport, points: &[Point]) -> String {
    let (name, lag) = (escape(&source.name), source.lag_seconds());
    let line = match source.faults.first() {
        Some(fault) => fault.kind.to_string().replace('_', " "),
        None if source.streaming => format!("{} on disk", bytes(source.disk.used_bytes)),
        None => "starting".into(),
    };
    // What a primary writes while it is away cannot be known.
    let shown = if source.streaming {
        Lag.show(lag)
    } else {
        "?".into()
    };
    let late = if lag >= CONSPICUOUS_SECONDS {
        " class=late"
    } else {
        ""
    };
    format!(
        "<a class='tile {}' href='sources/{name}' title='{name}'><h3>{name}</h3><p>{line}</p>\
         <div><b{late}>lag {shown}</b>{}</div><div><b>{}</b>{}</div></a>",
        source.health,
        Lag.sketch(points),
        Traffic.show(Traffic.latest(points)),
        Traffic.sketch(points)
    )
}

fn figures(title: &str, lag: f64, points: &[Point]) -> String {
    let traffic = Traffic.figure("WAN traffic", Traffic.latest(points), points);
    format!(
        "<div class=figures>{}{traffic}</div>",
        Lag.figure(title, lag, points)
    )
}

fn points<'a>(source: &SourceReport, charts: &'a Charts) -> &'a [Point] {
    charts.get(&source.name).map_or(&[], Vec::as_slice)
}

/// The greatest lag and the sum of the traffic. All charts end at the same moment.
fn together(charts: &Charts) -> Vec<Point> {
    let longest = charts.values().map(Vec::len).max().unwrap_or(0);
    let mut all = vec![Point::default(); longest.min(CHART_POINTS)];
    for points in charts.values() {
        for (sum, point) in all.iter_mut().rev().zip(points.iter().rev()) {
            sum.lag_seconds = sum.lag_seconds.max(point.lag_seconds);
            sum.bytes_per_second += point.bytes_per_second;
        }
    }
    all
}

/// Nothing if there are no `rows`, each of which is cells in HTML.
fn table(title: &str, headings: &[&str], rows: impl Iterator<Item = String>) -> String {
    let rows: String = rows.map(|cells| format!("<tr>{cells}</tr>")).collect();
    let headings: String = headings.iter().map(|it| format!("<th>{it}</th>")).collect();
    match rows.is_empty() {
        true => rows,
        false => format!("<h2>{title}</h2><table><tr>{headings}</tr>{rows}</table>"),
    }
}

fn fault_row(source: &str, fault: &Fault) -> String {
    let badge = format!(
        "<td><span class='badge {0}'>{0}</span></td>",
        fault.severity
    );
    badge + &cells(&[source, &fault.without_rows()])
}

fn progress(progress: Option<&Progress>) -> String {
    match progress {
        Some(it) => cells(&[&it.position, &bytes(it.lag_bytes), &seconds(it.lag_seconds)]),
        None => cells(&["-"; 3]),
    }
}

fn cells(texts: &[&str]) -> String {
    let cell = |text: &&str| format!("<td>{}</td>", escape(text));
    texts.iter().map(cell).collect()
}

/// Safe between tags and in a quoted attribute.
fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        match c {
            '&' | '<' | '>' | '"' | '\'' => escaped += &format!("&#{};", u32::from(c)),
            plain => escaped.push(plain),
        }
    }
    escaped
}
