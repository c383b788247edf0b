//! The few SQL statements with which clients set a session up.

use nom::Parser;
use nom::branch::alt;
use nom::bytes::complete::take_while1;
use nom::character::complete::multispace0;
use nom::combinator::{eof, opt, value, verify};
use nom::multi::separated_list1;
use nom::sequence::{delimited, preceded, terminated};

use super::command::{Parsed, identifier, string, symbol, word};

/// The names of settings are in lower case.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SettingStatement {
    Show(String),
    /// With no values: `TO DEFAULT`.
    Set(String, Vec<String>),
    Reset(String),
    /// `SELECT pg_catalog.set_config(name, value, false)`.
    SetConfig(String, String),
}

impl SettingStatement {
    /// Returns the statements of a query, or `None` if it holds any other SQL.
    pub fn parse(query: &[u8]) -> Option<Vec<Self>> {
        let statement = alt((
            preceded(keyword("show"), name).map(Self::Show),
            preceded(keyword("reset"), name).map(Self::Reset),
            set,
            set_config,
        ));
        let statements = separated_list1(symbol(';'), opt(statement));
        let (_, statements) = terminated(statements, (multispace0, eof))
            .parse(query)
            .ok()?;
        Some(statements.into_iter().flatten().collect())
    }
}

fn set(input: &[u8]) -> Parsed<'_, SettingStatement> {
    let number = take_while1(|byte| matches!(byte, b'0'..=b'9' | b'-' | b'+' | b'.'));
    let number = preceded(multispace0, number).map(|digits| String::from_utf8_lossy(digits).into());
    let values = alt((
        value(Vec::new(), keyword("default")),
        separated_list1(symbol(','), alt((text, number, identifier))),
    ));
    let target = alt((
        time_zone,
        terminated(name, alt((keyword("to"), value((), symbol('='))))),
        value("role".to_owned(), keyword("role")),
    ));
    preceded((keyword("set"), opt(keyword("session"))), (target, values))
        .map(|(name, values)| SettingStatement::Set(name, values))
        .parse(input)
}

fn set_config(input: &[u8]) -> Parsed<'_, SettingStatement> {
    let schema = opt((keyword("pg_catalog"), symbol('.')));
    let call = (
        keyword("select"),
        schema,
        keyword("set_config"),
        symbol('('),
    );
    let rest = (symbol(','), keyword("false"), symbol(')'));
    delimited(call, (text, symbol(','), text), rest)
        .map(|(name, _, value)| SettingStatement::SetConfig(name.to_ascii_lowercase(), value))
        .parse(input)
}

fn name(input: &[u8]) -> Parsed<'_, String> {
    let dotted = separated_list1(symbol('.'), identifier);
    let dotted = dotted.map(|parts| parts.join(".").to_ascii_lowercase());
    alt((time_zone, dotted)).parse(input)
}

fn time_zone(input: &[u8]) -> Parsed<'_, String> {
    value("timezone".into(), (keyword("time"), keyword("zone"))).parse(input)
}

fn text(input: &[u8]) -> Parsed<'_, String> {
    string
        .map(|bytes| String::from_utf8_lossy(&bytes).into())
        .parse(input)
}

fn keyword(name: &'static str) -> impl Fn(&[u8]) -> Parsed<'_, ()> {
    move |input| {
        let matches = |word: &[u8]| word.eq_ignore_ascii_case(name.as_bytes());
        value((), verify(word, matches)).parse(input)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_query_is_taken_whole_or_not_at_all() {
        let query = b"SELECT pg_catalog.set_config('search_path', '', false); set time zone 'UTC';
            SET SESSION extra_float_digits = -3;; SET search_path TO \"A\", b; show DateStyle ;";
        let set = |name: &str, values: &[&str]| {
            SettingStatement::Set(name.into(), values.iter().map(|&v| v.into()).collect())
        };
        let expected = vec![
            SettingStatement::SetConfig("search_path".into(), "".into()),
            set("timezone", &["UTC"]),
            set("extra_float_digits", &["-3"]),
            set("search_path", &["A", "b"]),
            SettingStatement::Show("datestyle".into()),
        ];
        assert_eq!(SettingStatement::parse(query), Some(expected));
        assert_eq!(SettingStatement::parse(b" ; "), Some(Vec::new()));
        for other in [
            "SET a = 1; SELECT 1",
            "SET SESSION AUTHORIZATION clerk",
            "SET LOCAL a = 1",
            "SET a = 'b",
        ] {
            assert_eq!(SettingStatement::parse(other.as_bytes()), None, "{other}");
        }
    }
}
