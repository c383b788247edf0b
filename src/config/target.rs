//! The sections `[targets.NAME]`.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::sync::Semaphore;

use super::section::Section;
use super::values;
use crate::change::Operation;
use crate::format::Template;
use crate::names::Pattern;
use crate::targets::filter::ColumnCondition;
use crate::targets::{
    CommandConfig, FileConfig, Filter, NatsConfig, PostgresConfig, PostgresMode, TargetConfig,
    TargetKind,
};
use crate::upstream::Conninfo;

/// The keys above the first heading, which are easily misplaced under one.
pub const TOP_KEYS: &[&str] = &["data_dir", "http", "defaults", "sources", "targets"];
const COMMON_KEYS: &[&str] = &[
    "kind",
    "database",
    "sources",
    "tables",
    "operations",
    "columns",
    "where",
    "deliver",
    "large_objects",
    "baseline",
];

const POSTGRES_KEYS: &[&str] = &[
    "conninfo",
    "source_column",
    "workers",
    "mode",
    "history_table",
    "copy",
    "max_copies",
    "follow_drops",
    "verify_every",
];
const FILE_KEYS: &[&str] = &[
    "directory",
    "rotate_size",
    "rotate_after",
    "extension",
    "template",
    "context",
];
const NATS_KEYS: &[&str] = &[
    "url",
    "tls_root_cert",
    "stream",
    "subject",
    "template",
    "context",
];
const COMMAND_KEYS: &[&str] = &["command", "timeout", "template", "context"];

/// Reads the target `name`. Relative paths start from `base`, and `all` names every source.
pub fn read(name: &str, section: &Section, base: &Path, all: &[&str]) -> Result<TargetConfig> {
    let slot = format!("target_{name}").parse().ok();
    let rule = "a target's name is up to 48 lower-case letters, digits and \"_\"";
    let slot =
        (slot.filter(|_| (1..=48).contains(&name.len()))).ok_or_else(|| section.error(rule))?;
    let sources = section.list("sources", |text| {
        ensure!(all.contains(&text), "there is no source {text:?}");
        Ok(text.to_owned())
    })?;
    let kind = section.required("kind", |text| {
        let known = ["postgres", "file", "nats", "command"]
            .into_iter()
            .find(|&it| it == text);
        known.context("choose among \"postgres\", \"file\", \"nats\", \"command\"")
    })?;
    let expect = |keys| {
        section.expect(
            &[COMMON_KEYS, keys].concat(),
            TOP_KEYS,
            "above the first heading",
        )
    };
    let several_sources = sources.as_ref().map_or(all.len(), Vec::len) > 1;
    let kind = match kind {
        "postgres" => expect(POSTGRES_KEYS).and_then(|()| postgres(section, base, several_sources)),
        "file" => expect(FILE_KEYS).and_then(|()| file(section, base)),
        "nats" => expect(NATS_KEYS).and_then(|()| nats(section, base, name)),
        _ => expect(COMMAND_KEYS).and_then(|()| command(section, base)),
    };
    let (kind, baseline) = (kind?, section.flag("baseline")?);
    if baseline.is_some() && matches!(&kind, TargetKind::Postgres(it) if it.mode.is_mirror()) {
        return Err(section.error("baseline needs mode = \"history\"; a mirror has copy"));
    }
    let template = section.text("template", |text| {
        Template::load(&values::path(text, base)?)
    })?;
    Ok(TargetConfig {
        name: name.to_owned(),
        slot,
        kind,
        baseline: baseline.unwrap_or_default(),
        context: section.flag("context")?.unwrap_or(true),
        template: template.map(Arc::new),
        database: section.required("database", values::name)?,
        sources: not_empty(section, "sources", sources)?,
        filter: filter(section)?,
    })
}

fn not_empty<T>(section: &Section, key: &str, list: Option<Vec<T>>) -> Result<Option<Vec<T>>> {
    match list.as_deref() {
        Some([]) => Err(section.error(format!("{key} is empty; leave it out to mean all"))),
        _ => Ok(list),
    }
}

fn filter(section: &Section) -> Result<Filter> {
    let operations = section.list("operations", |text| {
        Operation::from_name(&text.to_ascii_lowercase())
            .context("choose among \"insert\", \"update\", \"delete\" and \"truncate\"")
    })?;
    let conditions = section.lists("where", |column, values| {
        let column = Pattern::of_columns(column)?;
        ensure!(!column.last().contains('*'), "name the column in full");
        ensure!(!values.is_empty(), "list at least one value");
        Ok(ColumnCondition { column, values })
    })?;
    let mut filter = Filter {
        tables: not_empty(
            section,
            "tables",
            section.list("tables", Pattern::of_tables)?,
        )?,
        operations: not_empty(section, "operations", operations)?,
        columns: (section.list("columns", Pattern::of_columns)?).unwrap_or_default(),
        conditions,
        whole_transactions: section.either("deliver", "changes", "transactions")?,
        omits_large_objects: false,
    };
    // No filter can tell which rows a large object belongs to.
    filter.omits_large_objects =
        !(section.flag("large_objects")?).unwrap_or(filter == Filter::default());
    Ok(filter)
}

fn postgres(section: &Section, base: &Path, several_sources: bool) -> Result<TargetKind> {
    let conninfo = section.required("conninfo", |text| Conninfo::parse(text, base))?;
    let history_table = section.text("history_table", values::table)?;
    let source_column = section.text("source_column", values::name)?;
    let (copy, follow_drops) = (section.flag("copy")?, section.flag("follow_drops")?);
    let verify_every = section.text("verify_every", |text| {
        let interval = values::duration(text)?;
        ensure!(!interval.is_zero(), "leave it out to mean never");
        Ok(interval)
    })?;
    let mode = match section.either("mode", "mirror", "history")? {
        true if copy.or(follow_drops).is_some() || source_column.is_some() => {
            let problem = "source_column, copy and follow_drops do not go with mode = \"history\"";
            return Err(section.error(problem));
        }
        true if verify_every.is_some() => {
            return Err(section.error("verify_every does not go with mode = \"history\""));
        }
        true => PostgresMode::History(history_table.unwrap_or(("waltee".into(), "history".into()))),
        false if history_table.is_some() => {
            return Err(section.error("history_table needs mode = \"history\""));
        }
        false if several_sources && source_column.is_none() => {
            let problem = "several sources need a source_column, such as \"county\", that tells their rows apart";
            return Err(section.error(problem));
        }
        false => PostgresMode::Mirror,
    };
    let workers = section.text("workers", |text| {
        let count = values::count(text).ok().filter(|&count| count <= 64);
        count.context("write a whole number from 1 to 64")
    })?;
    Ok(TargetKind::Postgres(Box::new(PostgresConfig {
        conninfo: conninfo.of_primary(),
        mode,
        source_column,
        workers: workers.unwrap_or(4),
        copy: copy.unwrap_or(true),
        commits: PostgresConfig::commit_admission(),
        copy_turns: (section.text("max_copies", values::count)?)
            .map(|it| Semaphore::new(it).into()),
        follow_drops: follow_drops.unwrap_or_default(),
        single_source: !several_sources,
        verify_every,
    })))
}

fn file(section: &Section, base: &Path) -> Result<TargetKind> {
    let rotate_after = section.text("rotate_after", values::duration)?;
    let extension = section.text("extension", |text| {
        let text = text.trim_start_matches('.');
        let is_plain =
            (1..=16).contains(&text.len()) && text.chars().all(|it| it.is_ascii_alphanumeric());
        ensure!(
            is_plain,
            "write up to 16 letters and digits, such as \"csv\""
        );
        Ok(text.to_owned())
    })?;
    Ok(TargetKind::File(FileConfig {
        extension: extension.unwrap_or_else(|| "jsonl".into()),
        directory: section.required("directory", |text| values::path(text, base))?,
        rotate_size: (section.text("rotate_size", values::size)?).unwrap_or(128 << 20),
        rotate_after: rotate_after.unwrap_or(Duration::from_secs(3600)),
    }))
}

fn command(section: &Section, base: &Path) -> Result<TargetKind> {
    let words = section
        .words("command")?
        .ok_or_else(|| section.lacks("command"))?;
    let first = words.split_first().filter(|it| !it.0.is_empty());
    let (program, arguments) = first.ok_or_else(|| section.error("command names no program"))?;
    let timeout = section.text("timeout", |text| {
        let timeout = values::duration(text)?;
        ensure!(
            (1..=86_400_000).contains(&timeout.as_millis()),
            "write a time up to a day"
        );
        Ok(timeout)
    })?;
    let directory = std::path::absolute(base.join("."))?;
    Ok(TargetKind::Command(CommandConfig {
        program: match program.contains('/') {
            true => values::path(program, &directory)?,
            false => program.into(),
        },
        arguments: arguments.to_vec(),
        directory,
        timeout: timeout.unwrap_or(Duration::from_secs(30)),
    }))
}

fn nats(section: &Section, base: &Path, name: &str) -> Result<TargetKind> {
    let is_word = |text: &str| {
        let plain = |it: char| it.is_ascii_alphanumeric() || "_-".contains(it);
        (1..=64).contains(&text.len()) && text.chars().all(plain)
    };
    let stream = section.text("stream", |text| {
        ensure!(
            is_word(text),
            "write up to 64 letters, digits, \"_\" and \"-\""
        );
        Ok(text.to_owned())
    })?;
    let subject = section.text("subject", |text| {
        let sound = text.len() <= 255 && text.split('.').all(is_word);
        ensure!(
            sound,
            "write the start of the subjects, such as \"courts.changes\", with no wildcard"
        );
        Ok(text.to_owned())
    })?;
    let servers = section.list("url", str::parse)?.filter(|it| !it.is_empty());
    let config = NatsConfig {
        servers: servers.ok_or_else(|| section.lacks("url"))?,
        tls_root_cert: section.text("tls_root_cert", |text| values::path(text, base))?,
        stream: stream.unwrap_or_else(|| format!("waltee_{name}")),
        subject: subject.unwrap_or_else(|| format!("waltee.{name}")),
    };
    if config.tls_root_cert.is_some() && !config.servers.iter().all(|it| it.tls) {
        return Err(section.error("tls_root_cert needs a url that starts with tls://"));
    }
    Ok(TargetKind::Nats(config))
}
