//! Replication commands, in the syntax of every major from 14 on.

use nom::branch::alt;
use nom::bytes::complete::{tag, take_till, take_while, take_while1};
use nom::character::complete::{char, digit1, multispace0};
use nom::combinator::{eof, map_opt, opt, success, value, verify};
use nom::multi::{many0, many1, separated_list1};
use nom::sequence::{delimited, preceded, terminated};
use nom::{IResult, Parser};

use super::{SqlError, SqlState, parse_bool};
use crate::wal::{Lsn, Timeline};

/// Slot names are as the client wrote them: not validated yet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ReplicationCommand {
    IdentifySystem,
    Show(String),
    CreateSlot {
        slot: String,
        temporary: bool,
        /// A physical slot has none.
        plugin: Option<String>,
        options: Vec<CommandOption>,
    },
    DropSlot {
        slot: String,
        wait: bool,
    },
    ReadSlot(String),
    AlterSlot {
        slot: String,
        options: Vec<CommandOption>,
    },
    StartPhysical {
        slot: Option<String>,
        start: Lsn,
        timeline: Option<Timeline>,
    },
    StartLogical {
        slot: String,
        start: Lsn,
        options: Vec<CommandOption>,
    },
    TimelineHistory(Timeline),
    BaseBackup(Vec<CommandOption>),
    UploadManifest,
    /// waltee's own, from a spare of this version.
    Spare(Vec<u8>),
}

/// A name, in lower case unless it was quoted, and its value in the encoding of the command.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CommandOption {
    pub name: String,
    pub value: Option<Vec<u8>>,
}

impl ReplicationCommand {
    /// Returns `None` if the text does not begin as a replication command, and so is SQL.
    pub fn parse(text: &[u8]) -> Result<Option<Self>, SqlError> {
        let Ok((rest, verb)) = word(text) else {
            return Ok(None);
        };
        let (arguments, usage): (Arguments, _) = match verb {
            b"IDENTIFY_SYSTEM" => (|rest| Ok((rest, Self::IdentifySystem)), ""),
            b"UPLOAD_MANIFEST" => (|rest| Ok((rest, Self::UploadManifest)), ""),
            b"SHOW" => (show, " name"),
            b"CREATE_REPLICATION_SLOT" => (
                create_slot,
                " name [TEMPORARY] {PHYSICAL | LOGICAL plugin} [(option, ...)]",
            ),
            b"DROP_REPLICATION_SLOT" => (drop_slot, " name [WAIT]"),
            b"READ_REPLICATION_SLOT" => {
                (|rest| identifier.map(Self::ReadSlot).parse(rest), " name")
            }
            b"ALTER_REPLICATION_SLOT" => (alter_slot, " name (option, ...)"),
            b"START_REPLICATION" => (
                |rest| alt((start_logical, start_physical)).parse(rest),
                " [SLOT name] [PHYSICAL] X/X [TIMELINE n], or SLOT name LOGICAL X/X [(option 'value', ...)]",
            ),
            b"TIMELINE_HISTORY" => (|rest| timeline.map(Self::TimelineHistory).parse(rest), " n"),
            b"BASE_BACKUP" => (base_backup, " [(option, ...)]"),
            b"WALTEE_SPARE" => (|rest| string.map(Self::Spare).parse(rest), " 'version'"),
            _ => return Ok(None),
        };
        match terminated(arguments, (opt(symbol(';')), multispace0, eof)).parse(rest) {
            Ok((_, command)) => Ok(Some(command)),
            Err(_) => {
                let message = format!("syntax error; write {}{usage}", verb.escape_ascii());
                Err(SqlError::new(SqlState::SYNTAX_ERROR, message))
            }
        }
    }
}

impl CommandOption {
    /// Returns the value as a Boolean. An option without a value is on.
    pub fn flag(&self) -> Result<bool, SqlError> {
        let flag = |value| parse_bool(&String::from_utf8_lossy(value));
        self.value
            .as_deref()
            .map_or(Some(true), flag)
            .ok_or_else(|| {
                let message = format!("{} requires a Boolean value", self.name);
                SqlError::new(SqlState::SYNTAX_ERROR, message)
            })
    }
}

pub(super) type Parsed<'a, T> = IResult<&'a [u8], T>;
type Arguments = fn(&[u8]) -> Parsed<ReplicationCommand>;
type Error<'a> = nom::error::Error<&'a [u8]>;

fn show(input: &[u8]) -> Parsed<'_, ReplicationCommand> {
    let name = separated_list1(symbol('.'), identifier);
    name.map(|parts| ReplicationCommand::Show(parts.join(".")))
        .parse(input)
}

fn create_slot(input: &[u8]) -> Parsed<'_, ReplicationCommand> {
    let plugin = alt((
        value(None, keyword("PHYSICAL")),
        preceded(keyword("LOGICAL"), identifier).map(Some),
    ));
    let old_option = map_opt(word, |word| {
        let (name, value) = match word {
            b"EXPORT_SNAPSHOT" => ("snapshot", Some("export")),
            b"NOEXPORT_SNAPSHOT" => ("snapshot", Some("nothing")),
            b"USE_SNAPSHOT" => ("snapshot", Some("use")),
            b"RESERVE_WAL" => ("reserve_wal", None),
            b"TWO_PHASE" => ("two_phase", None),
            _ => return None,
        };
        let (name, value) = (name.into(), value.map(Vec::from));
        Some(CommandOption { name, value })
    });
    let options = alt((option_list, many0(old_option)));
    (identifier, opt(keyword("TEMPORARY")), plugin, options)
        .map(
            |(slot, temporary, plugin, options)| ReplicationCommand::CreateSlot {
                slot,
                temporary: temporary.is_some(),
                plugin,
                options,
            },
        )
        .parse(input)
}

fn drop_slot(input: &[u8]) -> Parsed<'_, ReplicationCommand> {
    (identifier, opt(keyword("WAIT")).map(|wait| wait.is_some()))
        .map(|(slot, wait)| ReplicationCommand::DropSlot { slot, wait })
        .parse(input)
}

fn alter_slot(input: &[u8]) -> Parsed<'_, ReplicationCommand> {
    (identifier, option_list)
        .map(|(slot, options)| ReplicationCommand::AlterSlot { slot, options })
        .parse(input)
}

fn start_logical(input: &[u8]) -> Parsed<'_, ReplicationCommand> {
    let slot = delimited(keyword("SLOT"), identifier, keyword("LOGICAL"));
    (slot, lsn, alt((option_list, success(Vec::new()))))
        .map(|(slot, start, options)| ReplicationCommand::StartLogical {
            slot,
            start,
            options,
        })
        .parse(input)
}

fn start_physical(input: &[u8]) -> Parsed<'_, ReplicationCommand> {
    let slot = opt(preceded(keyword("SLOT"), identifier));
    let start = preceded(opt(keyword("PHYSICAL")), lsn);
    (slot, start, opt(preceded(keyword("TIMELINE"), timeline)))
        .map(
            |(slot, start, timeline)| ReplicationCommand::StartPhysical {
                slot,
                start,
                timeline,
            },
        )
        .parse(input)
}

fn base_backup(input: &[u8]) -> Parsed<'_, ReplicationCommand> {
    // With no commas between them, a word after an option is the next option.
    let old_option = (identifier, opt(alt((string, number))));
    let old_option = old_option.map(|(name, value)| CommandOption { name, value });
    let options = alt((option_list, many0(old_option)));
    options.map(ReplicationCommand::BaseBackup).parse(input)
}

fn option_list(input: &[u8]) -> Parsed<'_, Vec<CommandOption>> {
    let value = alt((string, number, identifier.map(String::into_bytes)));
    let option = (identifier, opt(value)).map(|(name, value)| CommandOption { name, value });
    let options = separated_list1(symbol(','), option);
    delimited(symbol('('), options, symbol(')')).parse(input)
}

fn lsn(input: &[u8]) -> Parsed<'_, Lsn> {
    let text = take_while1(|byte: u8| byte.is_ascii_hexdigit() || byte == b'/');
    let lsn = map_opt(text, |text| str::from_utf8(text).ok()?.parse().ok());
    preceded(multispace0, lsn).parse(input)
}

fn timeline(input: &[u8]) -> Parsed<'_, Timeline> {
    let number = verify(nom::character::complete::u32, |&number| number > 0);
    preceded(multispace0, number).map(Timeline).parse(input)
}

fn keyword<'a>(name: &'static str) -> impl Parser<&'a [u8], Output = (), Error = Error<'a>> {
    value((), verify(word, move |word: &[u8]| word == name.as_bytes()))
}

pub(super) fn symbol<'a>(symbol: char) -> impl Parser<&'a [u8], Output = char, Error = Error<'a>> {
    preceded(multispace0, char(symbol))
}

/// Parses a bare name, in lower case, or a quoted one as it stands.
pub(super) fn identifier(input: &[u8]) -> Parsed<'_, String> {
    let name = alt((word.map(<[u8]>::to_ascii_lowercase), |input| {
        quoted(input, "\"")
    }));
    name.map(|name| String::from_utf8_lossy(&name).into_owned())
        .parse(input)
}

pub(super) fn string(input: &[u8]) -> Parsed<'_, Vec<u8>> {
    quoted(input, "'")
}

fn number(input: &[u8]) -> Parsed<'_, Vec<u8>> {
    preceded(multispace0, digit1).map(Vec::from).parse(input)
}

pub(super) fn word(input: &[u8]) -> Parsed<'_, &[u8]> {
    let part = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$' | 0x80..);
    let begins = |word: &[u8]| !matches!(word.first(), None | Some(b'0'..=b'9' | b'$'));
    preceded(multispace0, verify(take_while(part), begins)).parse(input)
}

/// A doubled quote reads as two quoted pieces side by side, and stands for one quote.
fn quoted<'a>(input: &'a [u8], quote: &'static str) -> Parsed<'a, Vec<u8>> {
    let inside = take_till(|byte| [byte] == quote.as_bytes());
    let pieces = preceded(
        multispace0,
        many1(delimited(tag(quote), inside, tag(quote))),
    );
    pieces
        .map(|pieces: Vec<&[u8]>| pieces.join(quote.as_bytes()))
        .parse(input)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> ReplicationCommand {
        ReplicationCommand::parse(text.as_bytes()).unwrap().unwrap()
    }

    fn option(name: &str, value: Option<&str>) -> CommandOption {
        let (name, value) = (name.into(), value.map(Vec::from));
        CommandOption { name, value }
    }

    #[test]
    fn the_old_syntax_means_the_same_as_the_new() {
        for (old, new) in [
            (
                "CREATE_REPLICATION_SLOT \"s\" TEMPORARY PHYSICAL RESERVE_WAL",
                "CREATE_REPLICATION_SLOT S TEMPORARY PHYSICAL ( RESERVE_WAL);",
            ),
            (
                "CREATE_REPLICATION_SLOT s LOGICAL pgoutput TWO_PHASE USE_SNAPSHOT",
                "CREATE_REPLICATION_SLOT s LOGICAL \"pgoutput\" (TWO_PHASE, SNAPSHOT 'use')",
            ),
            (
                "BASE_BACKUP LABEL 'it''s' PROGRESS MAX_RATE 32 MANIFEST 'yes' ",
                "BASE_BACKUP ( LABEL 'it''s',  PROGRESS, MAX_RATE 32, MANIFEST yes)",
            ),
        ] {
            assert_eq!(parse(old), parse(new));
        }
    }

    #[test]
    fn streams_start_with_or_without_their_optional_parts() {
        let physical = |slot: Option<&str>, timeline| ReplicationCommand::StartPhysical {
            slot: slot.map(String::from),
            start: Lsn(0xA_0300_0000),
            timeline,
        };
        assert_eq!(parse("START_REPLICATION A/3000000"), physical(None, None));
        assert_eq!(
            parse("START_REPLICATION SLOT \"s\" PHYSICAL A/03000000 TIMELINE 2"),
            physical(Some("s"), Some(Timeline(2)))
        );
        assert_eq!(
            parse(r#"START_REPLICATION SLOT s LOGICAL 0/0 ("Names" '"a''b",c', x, y '')"#),
            ReplicationCommand::StartLogical {
                slot: "s".into(),
                start: Lsn::ZERO,
                options: vec![
                    option("Names", Some("\"a'b\",c")),
                    option("x", None),
                    option("y", Some(""))
                ],
            }
        );
    }

    #[test]
    fn other_text_is_sql_or_a_syntax_error() {
        for sql in ["", "SELECT 1", "identify_system", "show wal_level", "SHOWS"] {
            assert_eq!(
                ReplicationCommand::parse(sql.as_bytes()).unwrap(),
                None,
                "{sql}"
            );
        }
        for bad in [
            "IDENTIFY_SYSTEM now",
            "TIMELINE_HISTORY 0",
            "TIMELINE_HISTORY 4294967296",
            "DROP_REPLICATION_SLOT \"s",
            "START_REPLICATION SLOT s LOGICAL 0/0 (",
            "CREATE_REPLICATION_SLOT s logical pgoutput",
        ] {
            let error = ReplicationCommand::parse(bad.as_bytes()).unwrap_err();
            assert_eq!(error.state, SqlState::SYNTAX_ERROR, "{bad}");
        }
    }
}
