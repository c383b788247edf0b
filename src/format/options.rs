//! Who reads a stream, and its options to `START_REPLICATION`, read as PostgreSQL's plugins do.

use super::errors::Result;
use crate::datum::{Encoding, Name};
use crate::names::Redaction;
use crate::wal::{Lsn, Major, Oid};
use crate::wire::{SqlError, SqlState, parse_bool};

/// Who is reading, apart from the options that it gives its plugin.
#[derive(Clone, Debug)]
pub struct Consumer {
    pub major: Major,
    /// The database to read, or `None` for all.
    pub database: Option<Oid>,
    /// `None` stands for the database's own encoding.
    pub client_encoding: Option<Encoding>,
    /// The schemas whose types go unqualified, beside `pg_catalog`.
    pub search_path: Vec<Name>,
    /// Transactions prepared from here on are delivered when they are prepared. `None` delivers
    /// every transaction when it commits.
    pub two_phase_from: Option<Lsn>,
    pub redaction: Redaction,
}

impl Consumer {
    /// Returns a reader of every database, with an empty search path and no settings.
    pub fn new(major: Major) -> Self {
        Self {
            major,
            database: None,
            client_encoding: None,
            search_path: Vec::new(),
            two_phase_from: None,
            redaction: Redaction::default(),
        }
    }
}

pub type PluginOptions = [(String, Option<String>)];

#[derive(Clone, Copy)]
pub struct PluginOption<'a> {
    pub name: &'a str,
    pub value: Option<&'a str>,
}

pub fn each(options: &PluginOptions) -> impl Iterator<Item = PluginOption<'_>> {
    options.iter().map(|(name, value)| PluginOption {
        name,
        value: value.as_deref(),
    })
}

pub fn invalid(message: impl Into<String>) -> SqlError {
    SqlError::new(SqlState::INVALID_PARAMETER_VALUE, message)
}

impl PluginOption<'_> {
    /// Reads a value that a `boolean` column would take. With no value it returns `bare`.
    pub fn boolean(self, bare: bool) -> Result<bool> {
        let value = self.value.map_or(Some(bare), parse_bool);
        value.ok_or_else(|| self.unparsable())
    }

    /// Reads a boolean as the options of SQL commands take it, which is stricter.
    pub fn switch(self) -> Result<bool> {
        match self.value.map(str::to_ascii_lowercase).as_deref() {
            None | Some("true" | "on") => Ok(true),
            Some("false" | "off") => Ok(false),
            _ => {
                let message = format!("{} requires a Boolean value", self.name);
                Err(SqlError::new(SqlState::SYNTAX_ERROR, message))
            }
        }
    }

    /// Reads the option `origin`, and returns whether to leave out what was itself replicated to the primary.
    pub fn only_local(self) -> Result<bool> {
        let value = self.value.unwrap_or_default();
        match value.to_ascii_lowercase().as_str() {
            "none" => Ok(true),
            "any" => Ok(false),
            _ => Err(invalid(format!("unrecognized origin value: \"{value}\""))),
        }
    }

    pub fn unparsable(self) -> SqlError {
        let (name, value) = (self.name, self.value.unwrap_or_default());
        invalid(format!(
            "could not parse value \"{value}\" for parameter \"{name}\""
        ))
    }

    pub fn unknown(self) -> SqlError {
        let (name, value) = (self.name, self.value.unwrap_or("(null)"));
        invalid(format!("option \"{name}\" = \"{value}\" is unknown"))
    }
}
