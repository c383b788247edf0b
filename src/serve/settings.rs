//! A session's run-time settings, as SHOW, SET and ParameterStatus present them.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::BytesMut;

use crate::change::Database;
use crate::datum::{Conversion, Encoding, Name};
use crate::store::Profile;
use crate::wire::{SqlError, SqlState, Startup, backend, parse_bool};

/// Values are printed once for all consumers, so these hold whatever a client asks for.
const PRINTING: [(&str, &str); 7] = [
    ("DateStyle", "ISO, MDY"),
    ("IntervalStyle", "postgres"),
    ("TimeZone", "UTC"),
    ("bytea_output", "hex"),
    ("extra_float_digits", "1"),
    ("lc_monetary", "C"),
    ("quote_all_identifiers", "off"),
];

/// The settings that a client is told of at the start and whenever they change.
const REPORTED: [&str; 13] = [
    "application_name",
    "client_encoding",
    "DateStyle",
    "default_transaction_read_only",
    "in_hot_standby",
    "integer_datetimes",
    "IntervalStyle",
    "is_superuser",
    "server_encoding",
    "server_version",
    "session_authorization",
    "standard_conforming_strings",
    "TimeZone",
];

const MAX_SETTINGS: usize = 100;
const MAX_SETTING_SIZE: usize = 4096;

/// Names are in lower case.
pub struct SessionSettings {
    /// The settings that no client can change.
    fixed: BTreeMap<String, String>,
    current: BTreeMap<String, String>,
    /// The values that RESET restores.
    initial: BTreeMap<String, String>,
    /// The value last sent for each of [`REPORTED`].
    reported: [Option<String>; REPORTED.len()],
    warnings: Vec<String>,
    database_encoding: Option<Encoding>,
}

impl SessionSettings {
    pub fn new(
        profile: &Profile,
        startup: &Startup,
        database: Option<&Database>,
        superuser: bool,
        has_sql: bool,
    ) -> Result<Self, SqlError> {
        let database_encoding = database.map(|database| database.encoding);
        let encoding = database_encoding.unwrap_or(Encoding::SQL_ASCII).name();
        let user = startup.user.to_string();
        let own = [
            ("in_hot_standby", "off"),
            ("integer_datetimes", "on"),
            ("is_superuser", if superuser { "on" } else { "off" }),
            ("role", "none"),
            ("server_encoding", encoding),
            ("session_authorization", &user),
            // Clients ask this to learn whether they can decode, which here they always can.
            ("wal_level", "logical"),
        ];
        let primary = profile.settings.iter().map(|it| (&it.0[..], &it.1[..]));
        let defaults = [
            ("application_name", ""),
            ("client_encoding", encoding),
            ("default_transaction_read_only", "off"),
            ("search_path", "\"$user\", public"),
            ("standard_conforming_strings", "on"),
            ("wal_sender_timeout", "1min"),
        ];
        let entry = |(name, value): (&str, &str)| (name.to_ascii_lowercase(), value.to_owned());
        let mut settings = Self {
            fixed: primary.chain(own).chain(PRINTING).map(entry).collect(),
            current: defaults.map(entry).into(),
            initial: BTreeMap::new(),
            reported: Default::default(),
            warnings: Vec::new(),
            database_encoding,
        };
        if has_sql {
            settings.fixed.remove("role");
        }
        for (name, value) in &startup.settings {
            settings.set(name, value)?;
        }
        settings.initial = settings.current.clone();
        Ok(settings)
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        let mut name = name.to_ascii_lowercase();
        // Drivers ask this to tell a primary from a standby.
        if name == "transaction_read_only" {
            name.insert_str(0, "default_");
        }
        Some(self.fixed.get(&name).or(self.current.get(&name))?)
    }

    /// Returns the heading and the value that SHOW prints.
    pub fn show<'a>(&'a self, name: &'a str) -> Result<(&'a str, &'a str), SqlError> {
        let value = self.get(name).ok_or_else(|| {
            let message = format!("unrecognized configuration parameter \"{name}\"");
            SqlError::new(SqlState::UNDEFINED_OBJECT, message)
        })?;
        Ok((printing(name).map_or(name, |(heading, _)| heading), value))
    }

    /// A setting that means nothing to waltee, such as `statement_timeout`, is only remembered.
    pub fn set(&mut self, name: &str, value: &str) -> Result<(), SqlError> {
        if let Some((name, in_force)) = printing(name) {
            if !prints_the_same(name, value) && self.database_encoding.is_some() {
                self.warnings.push(format!(
                    "{name} stays \"{in_force}\": waltee prints values once for all consumers"
                ));
            }
            return Ok(());
        }
        self.check_changeable(name)?;
        let full = self.current.len() >= MAX_SETTINGS && !self.current.contains_key(name);
        if full || name.len() + value.len() > MAX_SETTING_SIZE {
            let message = format!(
                "a session may have {MAX_SETTINGS} settings of {MAX_SETTING_SIZE} bytes at most"
            );
            return Err(SqlError::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message));
        }
        let invalid = || {
            let message = format!("invalid value for parameter \"{name}\": \"{value}\"");
            SqlError::new(SqlState::INVALID_PARAMETER_VALUE, message)
        };
        let value = match name {
            "client_encoding" => {
                let encoding = Encoding::from_name(value).ok_or_else(invalid)?;
                Conversion::new(self.database_encoding.unwrap_or(encoding), encoding).map_err(
                    |cause| SqlError::new(SqlState::FEATURE_NOT_SUPPORTED, cause.to_string()),
                )?;
                encoding.name().to_owned()
            }
            "application_name" => {
                let printable = |c| if matches!(c, ' '..='~') { c } else { '?' };
                value.chars().take(63).map(printable).collect()
            }
            "wal_sender_timeout" if duration(value).is_none() => return Err(invalid()),
            "search_path" if schemas(value).is_none() => return Err(invalid()),
            _ => value.to_owned(),
        };
        self.current.insert(name.to_owned(), value);
        Ok(())
    }

    pub fn check_changeable(&self, name: &str) -> Result<(), SqlError> {
        if !self.fixed.contains_key(name) || Self::is_for_printing(name) {
            return Ok(());
        }
        let message = format!("parameter \"{name}\" cannot be changed");
        Err(SqlError::new(SqlState::CANT_CHANGE_RUNTIME_PARAM, message))
    }

    pub fn reset(&mut self, name: &str) {
        match self.initial.get(name) {
            _ if name == "all" => {
                // As in PostgreSQL, the role stays.
                let role = self.current.remove_entry("role");
                self.current = self.initial.clone();
                self.current.extend(role);
            }
            Some(value) => drop(self.current.insert(name.to_owned(), value.clone())),
            None => drop(self.current.remove(name)),
        }
    }

    /// Appends the warnings and the ParameterStatus messages that are due.
    pub fn report(&mut self, out: &mut BytesMut) {
        for (index, name) in REPORTED.into_iter().enumerate() {
            let value = self.get(name).map(str::to_owned);
            if let Some(value) = value.as_ref().filter(|_| value != self.reported[index]) {
                backend::parameter_status(out, name, value);
            }
            self.reported[index] = value;
        }
        for warning in self.warnings.drain(..) {
            backend::warning(out, warning);
        }
    }

    /// Returns whether `name` is one of those that hold whatever a client asks for.
    pub fn is_for_printing(name: &str) -> bool {
        printing(name).is_some()
    }

    /// Returns the settings that make a session on the standby behave as this one reports.
    pub fn in_force(&self) -> Vec<(String, String)> {
        let printing = PRINTING.map(|(name, value)| (name.to_owned(), value.to_owned()));
        self.current.clone().into_iter().chain(printing).collect()
    }

    pub fn application_name(&self) -> &str {
        self.get("application_name").unwrap_or_default()
    }

    pub fn client_encoding(&self) -> Encoding {
        let named = self.get("client_encoding").and_then(Encoding::from_name);
        named.unwrap_or(Encoding::SQL_ASCII)
    }

    /// Returns how long a stream's client may be silent.
    pub fn sender_timeout(&self) -> Option<Duration> {
        duration(self.get("wal_sender_timeout")?).filter(|timeout| !timeout.is_zero())
    }

    pub fn search_path(&self, user: &Name) -> Vec<Name> {
        resolve_search_path(self.get("search_path").unwrap_or_default(), user)
    }
}

/// Returns the schemas that a value of `search_path` names for `user`.
pub fn resolve_search_path(path: &str, user: &Name) -> Vec<Name> {
    let resolve = |name: &String| match name.as_str() {
        "$user" => user.clone(),
        name => name.into(),
    };
    schemas(path).iter().flatten().map(resolve).collect()
}

fn printing(name: &str) -> Option<(&'static str, &'static str)> {
    PRINTING
        .into_iter()
        .find(|(known, _)| known.eq_ignore_ascii_case(name))
}

/// Returns whether `value` would give the same text as the value in force.
fn prints_the_same(name: &str, value: &str) -> bool {
    let value = value.trim().to_ascii_lowercase();
    let among = |value: &str, alike: &[&str]| alike.contains(&value.trim());
    match name {
        "DateStyle" => value
            .split(',')
            .all(|part| among(part, &["iso", "mdy", "dmy", "ymd"])),
        "IntervalStyle" => value == "postgres",
        "TimeZone" => among(&value, &["utc", "etc/utc", "gmt", "etc/gmt", "zulu", "0"]),
        "bytea_output" => value == "hex",
        "extra_float_digits" => among(&value, &["1", "2", "3"]),
        "lc_monetary" => among(&value, &["c", "posix", "c.utf-8", "c.utf8"]),
        _ => parse_bool(&value) == Some(false),
    }
}

/// Parses a number of milliseconds, or of the unit that follows it.
fn duration(text: &str) -> Option<Duration> {
    let digits = text.bytes().take_while(u8::is_ascii_digit).count();
    let (number, unit) = text.split_at(digits);
    let milliseconds = match unit.trim() {
        "" | "ms" => 1,
        "s" => 1000,
        "min" => 60_000,
        "h" => 3_600_000,
        "d" => 86_400_000,
        _ => return None,
    };
    let total = number.parse::<u32>().ok()?.checked_mul(milliseconds)?;
    Some(Duration::from_millis(total.into()))
}

/// Returns the names in a search path: bare ones in lower case, quoted ones as they stand.
fn schemas(path: &str) -> Option<Vec<String>> {
    let (mut names, mut quoted) = (vec![String::new()], false);
    let mut characters = path.chars().peekable();
    while let Some(character) = characters.next() {
        let name = names.last_mut()?;
        match character {
            '"' if quoted && characters.next_if_eq(&'"').is_some() => name.push('"'),
            '"' => quoted = !quoted,
            _ if quoted => name.push(character),
            ',' => names.push(String::new()),
            _ if character.is_ascii_whitespace() => {}
            _ => name.push(character.to_ascii_lowercase()),
        }
    }
    names.retain(|name| !name.is_empty());
    (!quoted).then_some(names)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_search_path_is_split_at_commas_outside_quotes() {
        assert_eq!(
            schemas(r#" "$user", Public,"A, ""b""" "#).unwrap(),
            ["$user", "public", "A, \"b\""]
        );
        assert_eq!(schemas(""), Some(Vec::new()));
        assert_eq!(schemas("\"open"), None);
    }
}
