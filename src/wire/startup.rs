//! The packets with which a client opens a connection. They have a length and no tag.

use bytes::Buf;

use super::frame::split_string;
use super::{ProtocolError, SqlError, SqlState};
use crate::datum::Name;

#[derive(Debug, PartialEq, Eq)]
pub enum StartupPacket {
    SslRequest,
    GssEncRequest,
    Cancel(CancelKey),
    Startup(Startup),
}

/// The key that a client must show to cancel another connection's command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CancelKey {
    pub process: u32,
    pub secret: u32,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Startup {
    pub user: Name,
    pub database: Name,
    pub mode: ReplicationMode,
    /// Run-time settings, with names in lower case. A later one overrides an earlier one.
    pub settings: Vec<(String, String)>,
    /// The protocol extensions asked for, if the client wants any of them or a version past 3.0.
    pub negotiate: Option<Vec<String>>,
}

/// The `replication` parameter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReplicationMode {
    /// SQL only.
    Ordinary,
    /// Replication commands only, and no database.
    Physical,
    /// Both.
    Logical,
}

impl StartupPacket {
    /// The longest packet, as in PostgreSQL.
    pub const LIMIT: usize = 10_000;
    /// A connection that starts with this byte opens with a TLS handshake.
    pub const TLS_HANDSHAKE: u8 = 0x16;

    /// Returns the size of the body that follows these four bytes.
    pub fn body_size(length: [u8; 4]) -> Result<usize, ProtocolError> {
        let limit = Self::LIMIT;
        match (u32::from_be_bytes(length) as usize).checked_sub(4) {
            Some(size) if size > limit => Err(ProtocolError::TooLong { size, limit }),
            Some(size) => Ok(size),
            None => Err(ProtocolError::Malformed("startup packet")),
        }
    }

    pub fn parse(mut body: &[u8]) -> Result<Self, SqlError> {
        let mut word = || body.try_get_u32().map_err(ProtocolError::from);
        let version = word()?;
        match (version >> 16, version & 0xFFFF) {
            (1234, 5678) => Ok(Self::Cancel(CancelKey {
                process: word()?,
                secret: word()?,
            })),
            (1234, 5679) => Ok(Self::SslRequest),
            (1234, 5680) => Ok(Self::GssEncRequest),
            (3, minor) => Startup::parse(body, minor).map(Self::Startup),
            (major, minor) => Err(SqlError::new(
                SqlState::FEATURE_NOT_SUPPORTED,
                format!("unsupported frontend protocol {major}.{minor}; use 3.0"),
            )),
        }
    }
}

impl Startup {
    fn parse(mut body: &[u8], minor: u32) -> Result<Self, SqlError> {
        let malformed = ProtocolError::Malformed("startup packet");
        let (mut user, mut database, mut mode) = (&[][..], &[][..], ReplicationMode::Ordinary);
        let (mut settings, mut named, mut extensions) = (Vec::new(), Vec::new(), Vec::new());
        while body != [0] {
            let (name, rest) = split_string(body).ok_or(malformed)?;
            let (value, rest) = split_string(rest).ok_or(malformed)?;
            body = rest;
            let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
            match name {
                b"" => return Err(malformed.into()),
                b"user" => user = value,
                b"database" => database = value,
                b"replication" => mode = ReplicationMode::parse(&text(value))?,
                b"options" => settings = switches(&text(value))?,
                _ if name.starts_with(b"_pq_.") => extensions.push(text(name)),
                _ => named.push((text(name).to_ascii_lowercase(), text(value))),
            }
        }
        if user.is_empty() {
            let message = "the startup packet names no user";
            return Err(SqlError::new(SqlState::INVALID_AUTHORIZATION, message));
        }
        settings.append(&mut named);
        let name = |bytes: &[u8]| Name::from(bytes.get(..63).unwrap_or(bytes));
        Ok(Self {
            user: name(user),
            database: name(if database.is_empty() { user } else { database }),
            mode,
            settings,
            negotiate: (minor > 0 || !extensions.is_empty()).then_some(extensions),
        })
    }
}

impl ReplicationMode {
    fn parse(value: &str) -> Result<Self, SqlError> {
        match parse_bool(value) {
            Some(true) => Ok(Self::Physical),
            Some(false) => Ok(Self::Ordinary),
            None if value == "database" => Ok(Self::Logical),
            None => Err(SqlError::new(
                SqlState::INVALID_PARAMETER_VALUE,
                format!("invalid value {value:?} for \"replication\"; use true, false or database"),
            )),
        }
    }
}

/// Parses a Boolean as PostgreSQL does: in any case, and cut to any unambiguous prefix.
pub fn parse_bool(text: &str) -> Option<bool> {
    let text = text.to_ascii_lowercase();
    match text.as_str() {
        "" => None,
        "1" | "on" => Some(true),
        "0" | "of" | "off" => Some(false),
        _ if "true".starts_with(&text) || "yes".starts_with(&text) => Some(true),
        _ if "false".starts_with(&text) || "no".starts_with(&text) => Some(false),
        _ => None,
    }
}

/// Returns the settings in `options`: `-c name=value`, `-cname=value` or `--name=value`.
fn switches(options: &str) -> Result<Vec<(String, String)>, SqlError> {
    let mut settings = Vec::new();
    let mut words = words(options).into_iter();
    while let Some(word) = words.next() {
        let setting = match word.as_str() {
            "-c" => words.next(),
            word => (word.strip_prefix("-c").or(word.strip_prefix("--"))).map(str::to_owned),
        };
        let Some((name, value)) = setting.as_ref().and_then(|setting| setting.split_once('='))
        else {
            let message = format!("invalid switch {word:?} in options; write -c name=value");
            return Err(SqlError::new(SqlState::SYNTAX_ERROR, message));
        };
        settings.push((
            name.to_ascii_lowercase().replace('-', "_"),
            value.to_owned(),
        ));
    }
    Ok(settings)
}

/// Splits at white space. A backslash takes the next character literally.
fn words(text: &str) -> Vec<String> {
    let (mut words, mut word) = (Vec::new(), String::new());
    let mut characters = text.chars();
    while let Some(character) = characters.next() {
        match character {
            '\\' => word.extend(characters.next()),
            _ if character.is_ascii_whitespace() => words.push(std::mem::take(&mut word)),
            _ => word.push(character),
        }
    }
    words.push(word);
    words.retain(|word| !word.is_empty());
    words
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn named_settings_override_those_in_options() {
        let packet = b"\0\x03\0\x02DateStyle\0ISO\0user\0clerk\0replication\0database\0\
            options\0-c datestyle=SQL,\\ DMY  --search-path= -cTimeZone=UTC\0_pq_.x\0y\0\0";
        let settings = [
            ("datestyle", "SQL, DMY"),
            ("search_path", ""),
            ("timezone", "UTC"),
            ("datestyle", "ISO"),
        ];
        let expected = Startup {
            user: "clerk".into(),
            database: "clerk".into(),
            mode: ReplicationMode::Logical,
            settings: settings.map(|(n, v)| (n.into(), v.into())).into(),
            negotiate: Some(vec!["_pq_.x".into()]),
        };
        assert_eq!(
            StartupPacket::parse(packet).unwrap(),
            StartupPacket::Startup(expected)
        );
        assert!((0..packet.len()).all(|end| StartupPacket::parse(&packet[..end]).is_err()));
    }
}
