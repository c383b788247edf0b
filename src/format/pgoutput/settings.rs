//! The options of `pgoutput`.

use crate::format::errors::{self, Result};
use crate::format::options::{self, PluginOptions, invalid};
use crate::wal::Major;
use crate::wire::{SqlError, SqlState};

/// PostgreSQL cuts a name to this many bytes.
const MAX_NAME: usize = 63;

pub struct Settings {
    pub major: Major,
    pub publications: Vec<String>,
    pub binary: bool,
    pub messages: bool,
    pub two_phase: bool,
    pub only_local: bool,
}

impl Settings {
    /// Every option of the newest major is taken, whatever the primary's is.
    pub fn new(options: &PluginOptions, major: Major) -> Result<Self> {
        let mut this = Self {
            major,
            publications: Vec::new(),
            binary: false,
            messages: false,
            two_phase: false,
            only_local: false,
        };
        let mut version = None;
        // Each feature that is asked for goes here with the first protocol version that has it.
        let mut features = Vec::new();
        for (index, option) in options::each(options).enumerate() {
            if options[..index].iter().any(|(name, _)| name == option.name) {
                let name = option.name;
                let message =
                    format!("conflicting or redundant options: \"{name}\" is given twice");
                return Err(SqlError::new(SqlState::SYNTAX_ERROR, message));
            }
            let value = option.value.unwrap_or_default();
            match option.name {
                "proto_version" => {
                    let number = value.parse::<u32>();
                    version = Some(number.map_err(|_| invalid("invalid proto_version"))?);
                }
                "publication_names" => {
                    let error =
                        SqlError::new(SqlState::INVALID_NAME, "invalid publication_names syntax");
                    this.publications = identifiers(value).ok_or(error)?;
                }
                "binary" => this.binary = option.switch()?,
                "messages" => this.messages = option.switch()?,
                "origin" => this.only_local = option.only_local()?,
                "streaming" if value.eq_ignore_ascii_case("parallel") => {
                    features.push(("parallel streaming", 4))
                }
                "streaming" => features.extend(option.switch()?.then_some(("streaming", 2))),
                "two_phase" => {
                    this.two_phase = option.switch()?;
                    features.extend(this.two_phase.then_some(("two-phase commit", 3)));
                }
                name => return Err(invalid(format!("unrecognized pgoutput option: {name}"))),
            }
        }
        let version = version.ok_or_else(|| invalid("option \"proto_version\" missing"))?;
        if !(1..=4).contains(&version) {
            return Err(errors::unsupported(format!(
                "client sent proto_version={version} but server only supports protocols 1 to 4"
            )));
        }
        if let Some((feature, needed)) = features.iter().find(|(_, needed)| version < *needed) {
            return Err(invalid(format!(
                "requested proto_version={version} does not support {feature}, need {needed} or higher"
            )));
        }
        if this.publications.is_empty() {
            return Err(invalid("option \"publication_names\" missing"));
        }
        Ok(this)
    }
}

/// Reads a list of SQL identifiers with commas between them.
fn identifiers(list: &str) -> Option<Vec<String>> {
    let mut names = Vec::new();
    let mut rest = list.trim_ascii();
    while !rest.is_empty() {
        if !names.is_empty() {
            rest = rest.strip_prefix(',')?.trim_ascii_start();
        }
        let mut name = String::new();
        if rest.starts_with('"') {
            // A doubled quote reads as the end of one quoted piece and the start of the next.
            while let Some(quoted) = rest.strip_prefix('"') {
                let (piece, after) = quoted.split_once('"')?;
                name += piece;
                name.extend(after.starts_with('"').then_some('"'));
                rest = after;
            }
        } else {
            let end = rest.find(|c: char| c == ',' || c.is_ascii_whitespace());
            let (bare, after) = rest.split_at(end.unwrap_or(rest.len()));
            name = (!bare.is_empty()).then(|| bare.to_ascii_lowercase())?;
            rest = after;
        }
        while name.len() > MAX_NAME {
            name.pop();
        }
        names.push(name);
        rest = rest.trim_ascii_start();
    }
    Some(names)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn publication_names_are_sql_identifiers() {
        assert_eq!(
            identifiers(r#" Civil , "A ""b"", c",x "#).unwrap(),
            ["civil", "A \"b\", c", "x"]
        );
        assert_eq!(identifiers(&"é".repeat(40)).unwrap(), ["é".repeat(31)]);
        for bad in ["a,", ",a", "a b", "\"a", "\"a\"b", "a,,b"] {
            assert_eq!(identifiers(bad), None, "{bad}");
        }
    }
}
