//! The status page: plain HTML with no script and nothing to fetch. It shows no row data.

use std::collections::BTreeMap;
use std::time::SystemTime;

use super::chart::Series::{Lag, Traffic};
use super::report::{Fault, Health, Progress, Report, SourceReport, bytes, seconds};
use super::trend::{CHART_POINTS, Point};

/// The points of each source's charts.
pub type Charts = BTreeMap<String, Vec<Point>>;

const STYLE: &str = include_str!("page.css");
/// The lag from which a tile highlights it.
const LATE_SECONDS: f64 = 60.0;

/// Renders the front page: a tile for each source, worst first, and then the faults in full.
pub fn fleet(report: &Report, charts: &Charts) -> String {
    let mut counts = BTreeMap::<Health, usize>::new();
    for source in &report.sources {
        *counts.entry(source.health).or_default() += 1;
    }
    let badge = |(health, count)| format!("<span class='badge {health}'>{count} {health}</span>");
    let badges: String = counts.iter().rev().map(badge).collect();
    let used = bytes(report.sources.iter().map(|it| it.disk.used_bytes).sum());
    let free = (report.disk_free_bytes).map_or(String::new(), |it| format!(", {} free", bytes(it)));
    let header = format!("<h1>waltee</h1>{badges}<span>{used} on disk{free}</span>");

    let note = |fault: &Fault| {
        let text = escape(&fault.without_rows());
        format!("<p class='note {}'>{text}</p>", fault.severity)
    };
    let notes: String = report.faults.iter().map(note).collect();
    let lag = report.sources.iter().map(SourceReport::lag_seconds);
    let figures = figures("Greatest lag", lag.fold(0.0, f64::max), &combined(charts));
    let tiles: String = report.sources.iter().map(|it| tile(it, charts)).collect();
    let faults = report.all_faults().into_iter();
    let faults = fault_table(faults.filter_map(|(source, fault)| Some((source?, fault))));
    let body = format!("{notes}{figures}<div class=tiles>{tiles}</div>{faults}");
    match counts.get(&Health::Error) {
        Some(errors) => document(&format!("({errors}) waltee"), &header, &body),
        None => document("waltee", &header, &body),
    }
}

/// Renders the page of one source.
pub fn source(source: &SourceReport, charts: &Charts) -> String {
    let (health, disk, wan) = (source.health, &source.disk, &source.wan);
    let limit = disk.limit_bytes.map(|it| format!(" of {}", bytes(it)));
    let hits = wan.hit_rate().map(|it| format!(", with {it} cache hits"));
    let header = format!(
        "<h1><a href=../>waltee</a> / {}</h1><span class='badge {health}'>{health}</span>\
         <span>{}{} on disk; {} received and {} sent over the WAN, for {} of WAL{}</span>",
        escape(&source.name),
        bytes(disk.used_bytes),
        limit.unwrap_or_default(),
        bytes(wan.received_bytes),
        bytes(wan.sent_bytes),
        bytes(wan.wal_bytes),
        hits.unwrap_or_default()
    );
    let stages = (source.stages()).map(|(stage, it)| cells(&[stage]) + &progress(Some(it)));
    let consumers = source.consumers.iter().map(|it| {
        let (kind, state) = (it.kind.to_string(), it.state.to_string());
        cells(&[&it.name, &kind, &state]) + &progress(it.progress.as_ref())
    });
    let holders =
        (disk.holders.iter()).map(|it| cells(&[&it.to_string(), &bytes(it.bytes), &it.reason]));
    let body = [
        figures("Lag", source.lag_seconds(), points(source, charts)),
        fault_table(source.faults.iter().map(|it| (&*source.name, it))),
        table("WAL", &["Stage", "Position", "Lag", "Age"], stages),
        table(
            "Consumers",
            &["Name", "Kind", "State", "Position", "Lag", "Age"],
            consumers,
        ),
        table(
            "Checks",
            &["Target", "Table", "Time", "Result", "Rows", "Differences"],
            source
                .checks()
                .map(|it| cells(&it.each_ref().map(String::as_str))),
        ),
        table("Disk", &["Holder", "Holds", "Why"], holders),
    ];
    let title = format!("{} - waltee", source.name);
    document(&title, &header, &body.concat())
}

fn document(title: &str, header: &str, body: &str) -> String {
    let title = escape(title);
    let now = humantime::format_rfc3339_seconds(SystemTime::now());
    format!(
        "<!doctype html><html lang=en><meta charset=utf-8><title>{title}</title>\
         <meta name=viewport content='width=device-width'><meta http-equiv=refresh content=10>\
         <link rel=icon href='data:,'><style>{STYLE}</style>\
         <header>{header}<time>{now}</time></header><main>{body}</main></html>\n"
    )
}

fn tile(source: &SourceReport, charts: &Charts) -> String {
    let points = points(source, charts);
    let (name, lag) = (escape(&source.name), source.lag_seconds());
    let line = match source.faults.first() {
        Some(fault) => fault.kind.to_string().replace('_', " "),
        None if source.streaming => format!("{} on disk", bytes(source.disk.used_bytes)),
        None => "starting".into(),
    };
    // What a primary writes while it is away cannot be known.
    let shown = match source.streaming {
        true => Lag.show(lag),
        false => "?".into(),
    };
    let is_late = lag >= LATE_SECONDS;
    let late = if is_late { " class=late" } else { "" };
    format!(
        "<a class='tile {}' href='sources/{name}' title='{name}'><h3>{name}</h3><p>{line}</p>\
         <div><b{late}>lag {shown}</b>{}</div><div><b>{}</b>{}</div></a>",
        source.health,
        Lag.svg(points),
        Traffic.show(Traffic.latest(points)),
        Traffic.svg(points)
    )
}

fn figures(title: &str, lag: f64, points: &[Point]) -> String {
    let traffic = Traffic.figure("WAN traffic", Traffic.latest(points), points);
    let lag = Lag.figure(title, lag, points);
    format!("<div class=figures>{lag}{traffic}</div>")
}

fn points<'a>(source: &SourceReport, charts: &'a Charts) -> &'a [Point] {
    charts.get(&source.name).map_or(&[], Vec::as_slice)
}

/// Returns the greatest lag and the total traffic at each point. All charts end at the same moment.
fn combined(charts: &Charts) -> Vec<Point> {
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

/// Renders a table, or nothing if there are no `rows`. Each row is its cells in HTML.
fn table(title: &str, headings: &[&str], rows: impl Iterator<Item = String>) -> String {
    let rows: String = rows.map(|cells| format!("<tr>{cells}</tr>")).collect();
    let headings: String = headings.iter().map(|it| format!("<th>{it}</th>")).collect();
    match rows.is_empty() {
        true => rows,
        false => format!("<h2>{title}</h2><table><tr>{headings}</tr>{rows}</table>"),
    }
}

/// Renders faults, each with its source's name.
fn fault_table<'a>(faults: impl Iterator<Item = (&'a str, &'a Fault)>) -> String {
    let rows = faults.map(|(source, fault)| {
        let (severity, texts) = (fault.severity, cells(&[source, &fault.without_rows()]));
        format!("<td><span class='badge {severity}'>{severity}</span></td>{texts}")
    });
    table("Faults", &["", "Source", "Cause and remedy"], rows)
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

/// Makes `text` safe between tags and in a quoted attribute.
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
