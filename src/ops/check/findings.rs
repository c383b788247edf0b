//! The problems that a check finds, each with the command or setting that mends it.

use std::fmt;

use anyhow::Result;

use super::server::CheckedServer;
use crate::alerts::AlertKind;
use crate::ops::fleet;
use crate::ops::report::Health;
use crate::text::one_line;
use crate::upstream::{Conninfo, Leftover};

/// Among more servers than this, those with no problem share their lines too.
const MOST_LISTED_AS_SOUND: usize = 8;

/// The problems of one server, or of this machine.
pub struct Findings {
    /// The source whose server it is.
    source: Option<String>,
    subject: String,
    problems: Vec<(Health, String)>,
}

impl Findings {
    pub fn new(subject: String) -> Self {
        let (source, problems) = (None, Vec::new());
        Self {
            source,
            subject,
            problems,
        }
    }

    /// `role` is what the server is to the source.
    pub fn of_server(source: &str, role: &str, server: &Conninfo) -> Self {
        Self {
            source: Some(source.to_owned()),
            ..Self::new(format!("source {source}: {role} {server}"))
        }
    }

    pub fn errors(&self) -> usize {
        let is_error = |it: &&(Health, String)| it.0 == Health::Error;
        self.problems.iter().filter(is_error).count()
    }

    /// Notes a problem that keeps waltee from working.
    pub fn error(&mut self, problem: impl fmt::Display, fix: impl fmt::Display) {
        self.add(Health::Error, &[&problem, &fix]);
    }

    /// Notes a problem that waltee can work with, at a price.
    pub fn warning(&mut self, problem: impl fmt::Display, fix: impl fmt::Display) {
        self.add(Health::Warning, &[&problem, &fix]);
    }

    pub fn leftover(&mut self, leftover: Leftover) {
        match leftover.kind {
            AlertKind::StandbyForked => self.error(leftover.problem, leftover.remedy),
            _ => self.warning(leftover.problem, leftover.remedy),
        }
    }

    /// Notes something that is good to know, and no problem.
    pub fn note(&mut self, text: impl fmt::Display) {
        self.add(Health::Ok, &[&text]);
    }

    /// Returns the value, or notes the error, which must include its remedy.
    pub fn unless_failed<T>(&mut self, outcome: Result<T>) -> Option<T> {
        let note = |error| self.add(Health::Error, &[&format!("{error:#}")]);
        outcome.map_err(note).ok()
    }

    fn add(&mut self, severity: Health, lines: &[&dyn fmt::Display]) {
        let clean = |line: &&dyn fmt::Display| one_line(line);
        let lines: Vec<_> = lines.iter().map(clean).collect();
        let finding = (severity, lines.join("\n    "));
        if !self.problems.contains(&finding) {
            self.problems.push(finding);
        }
    }

    /// Connects, or notes what would let `conninfo` in.
    pub async fn connect(&mut self, conninfo: &Conninfo, database: &str) -> Option<CheckedServer> {
        let connected = conninfo.sql(Some(database)).await;
        let refused = |error| self.refusal(&error, conninfo.user(), database);
        connected.map(CheckedServer).map_err(refused).ok()
    }

    /// Notes a refused login. PostgreSQL gives most causes one SQLSTATE, so only its English text
    /// tells which fix to offer. Any other text is shown as it is.
    pub fn refusal(&mut self, error: &anyhow::Error, user: &str, database: &str) {
        let (problem, role) = (format!("{error:#}"), quote(user));
        let host = problem
            .split_once(" host \"")
            .and_then(|(_, rest)| rest.split_once('"'));
        let fix = match host {
            Some((host, _)) if problem.contains("no pg_hba.conf entry") => {
                // Only without quotes does "replication" mean the kind of connection.
                let database = match database {
                    "replication" => database.into(),
                    _ => quote(database),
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
            _ => return self.add(Health::Error, &[&problem]),
        };
        self.error(problem.split("; ").next().unwrap_or_default(), fix);
    }
}

/// Lists the findings. What many sources have in common stands under the first of them alone.
pub fn describe(all: &[Findings]) -> String {
    let is_fleet = all.iter().filter(|it| it.source.is_some()).count() > MOST_LISTED_AS_SOUND;
    let mut items = Vec::new();
    for findings in all {
        let source = findings.source.as_deref();
        if findings.problems.iter().all(|it| it.0 == Health::Ok) {
            items.push((source.filter(|_| is_fleet), (&findings.subject, None)));
        }
        let problems = findings.problems.iter();
        items.extend(problems.map(|it| (source, (&findings.subject, Some(it)))));
    }
    let line = |problem: Option<&(Health, String)>| match problem {
        Some((Health::Ok, text)) => format!("  NOTE: {text}\n"),
        Some((severity, text)) => format!("  {}: {text}\n", severity.to_string().to_uppercase()),
        None => String::new(),
    };
    let (mut out, mut heading) = (String::new(), None);
    for alike in fleet::group(items, |(subject, it)| format!("{subject} {}", line(*it))) {
        let (subject, problem) = alike.item;
        if heading.replace(subject) != Some(subject) {
            out += &format!("{subject}{}\n", problem.map_or(": ok", |_| ""));
        }
        out += &line(problem);
        out.extend(alike.others().map(|it| format!("  {it}\n")));
    }
    out
}

pub fn quote(name: &str) -> String {
    postgres_protocol::escape::escape_identifier(name)
}

/// Returns the SQL that changes a setting.
pub fn setting(name: &str, value: impl fmt::Display, restart: bool) -> String {
    let then = match restart {
        true => "-- then restart the server",
        false => "SELECT pg_reload_conf();",
    };
    format!("ALTER SYSTEM SET {name} = {value}; {then}")
}
