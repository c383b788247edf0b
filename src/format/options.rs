//! The options of `START_REPLICATION`, read as PostgreSQL's plugins read them.

use super::errors::Result;
use crate::wire::{SqlError, SqlState, parse_bool};

pub type Options = [(String, Option<String>)];

#[derive(Clone, Copy)]
pub struct PluginOption<'a> {
    pub name: &'a str,
    pub value: Option<&'a str>,
}

pub fn each(options: &Options) -> impl Iterator<Item = PluginOption<'_>> {
    options.iter().map(|(name, value)| PluginOption {
        name,
        value: value.as_deref(),
    })
}

pub fn invalid(message: impl Into<String>) -> SqlError {
    SqlError::new(SqlState::INVALID_PARAMETER_VALUE, message)
}

impl PluginOption<'_> {
    /// A value that a `boolean` column would take, or `bare` if there is no value.
    pub fn boolean(self, bare: bool) -> Result<bool> {
        self.value
            .map_or(Some(bare), parse_bool)
            .ok_or_else(|| self.unparsable())
    }

    /// A value as the options of SQL commands take it, which is stricter.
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

    /// The option `origin`: whether to leave out what was itself replicated to the primary.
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
