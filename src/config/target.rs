//! The sections `[targets.NAME]`.

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};

use super::table::Table;
use super::{SourceConfig, TOP_KEYS, values};
use crate::targets::filter::{Condition, Pattern};
use crate::targets::{FileConfig, Filter, Kind, Mode, NatsConfig, PostgresConfig, TargetConfig};
use crate::upstream::Conninfo;

const COMMON_KEYS: &[&str] = &[
    "kind",
    "database",
    "sources",
    "tables",
    "operations",
    "columns",
    "where",
    "deliver",
];

/// A kind of target: its name, its own keys, and how they are read.
type Reader = (&'static str, &'static [&'static str], ReadKind);
type ReadKind = fn(&Section) -> Result<Kind>;

const KINDS: &[Reader] = &[
    (
        "postgres",
        &[
            "conninfo",
            "source_column",
            "workers",
            "mode",
            "history_table",
            "copy",
            "follow_drops",
        ],
        postgres,
    ),
    ("file", &["directory", "rotate_size", "rotate_after"], file),
    ("nats", &["url", "tls_root_cert", "stream", "subject"], nats),
];

struct Section<'a> {
    name: &'a str,
    table: &'a Table<'a>,
    /// Where relative paths start.
    base: &'a Path,
    /// How many sources the target reads.
    sources: usize,
}

pub fn read(name: &str, table: &Table, base: &Path, all: &[SourceConfig]) -> Result<TargetConfig> {
    let slot = format!("target_{name}").parse().ok();
    let slot = slot
        .filter(|_| (1..=48).contains(&name.len()))
        .ok_or_else(|| {
            table.error("a target's name is up to 48 lower-case letters, digits and \"_\"")
        })?;
    let sources = table.list("sources", |text| {
        let known = all.iter().any(|source| source.name == text);
        ensure!(known, "there is no source {text:?}");
        Ok(text.to_owned())
    })?;
    let section = Section {
        name,
        table,
        base,
        sources: sources.as_ref().map_or(all.len(), Vec::len),
    };
    let kind = table.text("kind", |text| {
        let names: Vec<_> = KINDS.iter().map(|it| format!("{:?}", it.0)).collect();
        (KINDS.iter().find(|it| it.0 == text))
            .ok_or_else(|| anyhow!("choose among {}", names.join(", ")))
    })?;
    let (_, keys, read_kind) = section.needs("kind", kind)?;
    let keys = [COMMON_KEYS, keys].concat();
    table.expect(&keys, TOP_KEYS, "above the first heading")?;
    let target = TargetConfig {
        name: name.to_owned(),
        slot,
        kind: read_kind(&section)?,
        database: section.needs("database", table.text("database", identifier)?)?,
        sources,
        filter: filter(table)?,
    };
    let filter = &target.filter;
    let lists = [
        ("sources", target.sources.as_ref().map(Vec::len)),
        ("tables", filter.tables.as_ref().map(Vec::len)),
        ("operations", filter.operations.as_ref().map(Vec::len)),
    ];
    match lists.iter().find(|(_, length)| *length == Some(0)) {
        Some((key, _)) => Err(table.error(format!("{key} is empty; leave it out to mean all"))),
        None => Ok(target),
    }
}

impl Section<'_> {
    fn needs<T>(&self, key: &str, value: Option<T>) -> Result<T> {
        let name = self.name;
        value
            .ok_or_else(|| (self.table).error(format!("target \"{name}\" needs the key \"{key}\"")))
    }
}

fn filter(table: &Table) -> Result<Filter> {
    let whole_transactions = table.text("deliver", |text| match text {
        "changes" => Ok(false),
        "transactions" => Ok(true),
        _ => bail!("choose \"changes\" or \"transactions\""),
    })?;
    let conditions = table.lists("where", |column, values| {
        let column = Pattern::of_columns(column)?;
        ensure!(!column.column.contains('*'), "name the column in full");
        ensure!(!values.is_empty(), "list at least one value");
        Ok(Condition { column, values })
    })?;
    Ok(Filter {
        tables: table.list("tables", Pattern::of_tables)?,
        operations: table.list("operations", str::parse)?,
        columns: (table.list("columns", Pattern::of_columns)?).unwrap_or_default(),
        conditions,
        whole_transactions: whole_transactions.unwrap_or_default(),
    })
}

fn postgres(section: &Section) -> Result<Kind> {
    let table = section.table;
    let conninfo = table.text("conninfo", |text| Conninfo::parse(text, section.base))?;
    let conninfo = section.needs("conninfo", conninfo)?.of_primary();
    let history = table.text("mode", |text| match text {
        "mirror" => Ok(false),
        "history" => Ok(true),
        _ => bail!("choose \"mirror\" or \"history\""),
    })?;
    let history_table = table.text("history_table", |text| match text.split_once('.') {
        Some((schema, name)) => Ok((identifier(schema)?, identifier(name)?)),
        None => bail!("write a name such as \"audit.changes\""),
    })?;
    let source_column = table.text("source_column", identifier)?;
    let (copy, follow_drops) = (table.flag("copy")?, table.flag("follow_drops")?);
    let mode = match history.unwrap_or_default() {
        true if copy.or(follow_drops).is_some() || source_column.is_some() => {
            let problem = "source_column, copy and follow_drops do not go with mode = \"history\"";
            return Err(table.error(problem));
        }
        true => Mode::History(history_table.unwrap_or(("waltee".into(), "history".into()))),
        false if history_table.is_some() => {
            return Err(table.error("history_table needs mode = \"history\""));
        }
        false if section.sources > 1 && source_column.is_none() => {
            let problem = "several sources need a source_column, such as \"county\", that tells their rows apart";
            return Err(table.error(problem));
        }
        false => Mode::Mirror,
    };
    let workers = table.text("workers", |text| {
        let count = values::count(text).ok().filter(|&count| count <= 64);
        count.ok_or_else(|| anyhow!("write a whole number from 1 to 64"))
    })?;
    Ok(Kind::Postgres(PostgresConfig {
        conninfo,
        mode,
        source_column,
        workers: workers.unwrap_or(4),
        copy: copy.unwrap_or(true),
        follow_drops: follow_drops.unwrap_or_default(),
    }))
}

fn file(section: &Section) -> Result<Kind> {
    let table = section.table;
    let directory = table.text("directory", |text| values::path(text, section.base))?;
    let rotate_after = table.text("rotate_after", values::duration)?;
    Ok(Kind::File(FileConfig {
        directory: section.needs("directory", directory)?,
        rotate_size: (table.text("rotate_size", values::size)?).unwrap_or(128 << 20),
        rotate_after: rotate_after.unwrap_or(Duration::from_secs(3600)),
    }))
}

fn nats(section: &Section) -> Result<Kind> {
    let (table, name) = (section.table, section.name);
    let is_word = |text: &str| {
        let plain = |it: char| it.is_ascii_alphanumeric() || "_-".contains(it);
        (1..=64).contains(&text.len()) && text.chars().all(plain)
    };
    let stream = table.text("stream", |text| {
        ensure!(
            is_word(text),
            "write up to 64 letters, digits, \"_\" and \"-\""
        );
        Ok(text.to_owned())
    })?;
    let subject = table.text("subject", |text| {
        let sound = text.len() <= 255 && text.split('.').all(is_word);
        ensure!(
            sound,
            "write the start of the subjects, such as \"courts.changes\", with no wildcard"
        );
        Ok(text.to_owned())
    })?;
    let servers = table.list("url", str::parse)?.filter(|it| !it.is_empty());
    let config = NatsConfig {
        servers: section.needs("url", servers)?,
        tls_root_cert: table.text("tls_root_cert", |text| values::path(text, section.base))?,
        stream: stream.unwrap_or_else(|| format!("waltee_{name}")),
        subject: subject.unwrap_or_else(|| format!("waltee.{name}")),
    };
    if config.tls_root_cert.is_some() && !config.servers.iter().all(|it| it.tls) {
        return Err(table.error("tls_root_cert needs a url that starts with tls://"));
    }
    Ok(Kind::Nats(config))
}

fn identifier(text: &str) -> Result<String> {
    let sound = (1..=63).contains(&text.len()) && !text.contains('\0');
    ensure!(sound, "write a name of 1 to 63 bytes");
    Ok(text.to_owned())
}
