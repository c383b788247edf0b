//! `waltee check`: trying a configuration on the real servers. It changes nothing anywhere, and
//! goes on after a finding, so that one run tells all that can be told.

mod machine;
mod primary;
mod standby;
mod tables;
mod target;

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use anyhow::{Result, anyhow};
use futures_util::future::join_all;
use tokio::time::timeout;
use tokio_postgres::types::ToSql;
use tokio_postgres::{Client, Row};

use self::tables::TableName;
use super::report::Health;
use crate::config::{Config, SourceConfig};
use crate::store::SourceDir;
use crate::upstream::{Conninfo, ServerError};

const QUERY_TIMEOUT: Duration = Duration::from_secs(30);

/// What was found of one server, or of this machine.
pub struct Verdict {
    subject: String,
    findings: Vec<(Health, String)>,
}

/// The verdicts in the order of the file.
pub async fn check(config: &Config) -> Vec<Verdict> {
    let report = super::ask(&config.data_dir).await.ok().flatten();
    let running = report.map(|it| it.sources.into_iter().map(|it| it.name).collect::<Vec<_>>());
    let mut verdicts = vec![machine::check(config, running.as_deref()).await];
    let sources = config.sources.iter().map(|source| {
        let runs = running.iter().flatten().any(|name| *name == source.name);
        check_source(source, SourceDir::new(&config.data_dir, &source.name), runs)
    });
    let mut targets = BTreeMap::new();
    for (source, (found, tables)) in config.sources.iter().zip(join_all(sources).await) {
        verdicts.extend(found);
        for (target, tables) in source.targets.iter().zip(tables) {
            let (_, sources, all) = targets
                .entry(&target.name)
                .or_insert((target, 0, Vec::new()));
            *sources += 1;
            all.extend(tables);
        }
    }
    let targets = targets
        .values()
        .map(|(it, sources, tables)| target::check(it, *sources, tables));
    verdicts.extend(join_all(targets).await);
    verdicts
}

/// Also gives, for each of the source's targets, the tables that it would be sent.
async fn check_source(
    source: &SourceConfig,
    dir: SourceDir,
    runs: bool,
) -> (Vec<Verdict>, Vec<Vec<TableName>>) {
    let name = &source.name;
    let mut verdicts = vec![Verdict::new(format!(
        "source {name}: primary {}",
        source.primary
    ))];
    let primary = primary::check(source, &dir, runs, &mut verdicts[0]).await;
    let mut tables = Vec::new();
    for target in &source.targets {
        let found = match &primary {
            Some(primary) => tables::check(source, primary, target, &mut verdicts[0]).await,
            None => Ok(Vec::new()),
        };
        tables.push(verdicts[0].unless_failed(found).unwrap_or_default());
    }
    if let Some(conninfo) = &source.standby {
        let mut verdict = Verdict::new(format!("source {name}: standby {conninfo}"));
        let checked = standby::check(source, conninfo, primary.as_ref(), &mut verdict).await;
        verdict.unless_failed(checked);
        verdicts.push(verdict);
    }
    (verdicts, tables)
}

impl Verdict {
    fn new(subject: String) -> Self {
        let findings = Vec::new();
        Self { subject, findings }
    }

    pub fn errors(&self) -> usize {
        let is_error = |it: &&(Health, String)| it.0 == Health::Error;
        self.findings.iter().filter(is_error).count()
    }

    /// Something that keeps waltee from working.
    fn error(&mut self, problem: impl fmt::Display, fix: impl fmt::Display) {
        self.add(Health::Error, &[problem.to_string(), fix.to_string()]);
    }

    /// Something that waltee works without, at a price.
    fn warning(&mut self, problem: impl fmt::Display, fix: impl fmt::Display) {
        self.add(Health::Warning, &[problem.to_string(), fix.to_string()]);
    }

    /// For errors that bring their own remedy.
    fn unless_failed<T>(&mut self, outcome: Result<T>) -> Option<T> {
        let note = |error| self.add(Health::Error, &[format!("{error:#}")]);
        outcome.map_err(note).ok()
    }

    fn add(&mut self, severity: Health, lines: &[String]) {
        let lines: Vec<_> = lines
            .iter()
            .map(|it| it.replace(char::is_control, " "))
            .collect();
        let finding = (severity, lines.join("\n    "));
        if !self.findings.contains(&finding) {
            self.findings.push(finding);
        }
    }

    /// Connects, or says what would let `conninfo` in.
    async fn connect(&mut self, conninfo: &Conninfo, database: &str) -> Option<Server> {
        let connected = conninfo.sql(Some(database)).await;
        let refused = |error| self.refusal(&error, conninfo.user(), database);
        connected.map(Server).map_err(refused).ok()
    }

    /// PostgreSQL tells these apart only in words. In another language, the error speaks for itself.
    fn refusal(&mut self, error: &anyhow::Error, user: &str, database: &str) {
        let (problem, role) = (format!("{error:#}"), quote(user));
        let host = problem
            .split_once(" host \"")
            .and_then(|(_, rest)| rest.split_once('"'));
        let fix = match host {
            Some((host, _)) if problem.contains("no pg_hba.conf entry") => {
                // Only without quotes does "replication" mean the kind of connection.
                let database = if database == "replication" {
                    database.into()
                } else {
                    quote(database)
                };
                let line = match host {
                    "[local]" => format!("local {database} {role}"),
                    _ if host.contains(':') => format!("host {database} {role} {host}/128"),
                    _ => format!("host {database} {role} {host}/32"),
                };
                format!("add to pg_hba.conf, and reload: {line} scram-sha-256")
            }
            _ if problem.contains("permission denied for database") => {
                format!("GRANT CONNECT ON DATABASE {} TO {role};", quote(database))
            }
            _ if problem.contains("is not permitted to log in") => {
                format!("ALTER ROLE {role} LOGIN;")
            }
            _ if problem.contains(&format!("role \"{user}\" does not exist")) => {
                format!("CREATE ROLE {role} LOGIN PASSWORD '...';")
            }
            _ if problem.contains("Hot standby mode is disabled") => {
                "set hot_standby = on in postgresql.conf, and restart".into()
            }
            _ => return self.add(Health::Error, &[problem]),
        };
        self.error(problem.split("; ").next().unwrap_or_default(), fix);
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mark = if self.findings.is_empty() { ": ok" } else { "" };
        writeln!(f, "{}{mark}", self.subject)?;
        for (severity, text) in &self.findings {
            writeln!(f, "  {}: {text}", severity.to_string().to_uppercase())?;
        }
        Ok(())
    }
}

/// A server that is asked questions, and is given only so long to answer.
struct Server(Client);

impl Server {
    async fn rows(&self, query: &str, values: &[&(dyn ToSql + Sync)]) -> Result<Vec<Row>> {
        let silent =
            |_| anyhow!("no answer in {QUERY_TIMEOUT:?}; see what the server is busy with");
        let answer = timeout(QUERY_TIMEOUT, self.0.query(query, values)).await;
        answer.map_err(silent)?.map_err(ServerError::from_sql)
    }

    async fn row(&self, query: &str, values: &[&(dyn ToSql + Sync)]) -> Result<Row> {
        let row = self.rows(query, values).await?.pop();
        row.ok_or_else(|| anyhow!("it gave no row where PostgreSQL gives one"))
    }

    async fn holds(&self, condition: &str, values: &[&(dyn ToSql + Sync)]) -> Result<bool> {
        let query = format!("SELECT coalesce({condition}, false)");
        Ok(self.row(&query, values).await?.try_get(0)?)
    }

    async fn system_id(&self) -> Result<u64> {
        let row = self
            .row("SELECT system_identifier FROM pg_control_system()", &[])
            .await?;
        Ok(row.try_get::<_, i64>(0)? as u64)
    }
}

fn quote(name: &str) -> String {
    postgres_protocol::escape::escape_identifier(name)
}

fn setting(name: &str, value: impl fmt::Display, restart: bool) -> String {
    let then = if restart {
        "-- then restart the server"
    } else {
        "SELECT pg_reload_conf();"
    };
    format!("ALTER SYSTEM SET {name} = {value}; {then}")
}
