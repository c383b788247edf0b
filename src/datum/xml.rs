//! `xml`, which is stored as it was given and printed with its declaration rewritten.

use nom::branch::alt;
use nom::bytes::complete::{tag, take_until};
use nom::character::complete::{multispace0, multispace1};
use nom::combinator::{opt, verify};
use nom::sequence::{delimited, preceded};
use nom::{IResult, Parser};

use super::{Input, Result};

const DEFAULT_VERSION: &[u8] = b"1.0";

/// The declaration loses its encoding. If it then says nothing but the default it goes altogether,
/// and so does a newline at the start of the rest.
pub fn xml(Input(value): Input, out: &mut Vec<u8>) -> Result {
    write_xml(value, None, out);
    Ok(())
}

/// As [`xml`], but the declaration stays and names the `encoding`, if one is given.
pub fn write_xml(value: &[u8], encoding: Option<&str>, out: &mut Vec<u8>) {
    let (body, (version, standalone)) = split(value);
    if version == DEFAULT_VERSION && standalone.is_none() && encoding.is_none() {
        return out.extend_from_slice(body.strip_prefix(b"\n").unwrap_or(body));
    }
    out.extend_from_slice(b"<?xml version=\"");
    out.extend_from_slice(version);
    for (name, value) in [
        ("encoding", encoding.map(str::as_bytes)),
        ("standalone", standalone),
    ] {
        if let Some(value) = value {
            out.extend_from_slice(&[b"\" ", name.as_bytes(), b"=\"", value].concat());
        }
    }
    out.extend_from_slice(b"\"?>");
    out.extend_from_slice(body);
}

/// Returns the start of a value, if its text lacks a declaration and the newline after that.
pub fn omitted(value: &[u8]) -> Option<&[u8]> {
    let (body, declaration) = split(value);
    let is_dropped = declaration == (DEFAULT_VERSION, None) && body.starts_with(b"\n");
    is_dropped.then(|| &value[..=value.len() - body.len()])
}

fn split(value: &[u8]) -> (&[u8], Declaration<'_>) {
    match declaration(value) {
        Ok(parsed @ (body, _)) if value[..value.len() - body.len()].is_ascii() => parsed,
        _ => (value, (DEFAULT_VERSION, None)),
    }
}

/// The version, and whether the document stands alone.
type Declaration<'a> = (&'a [u8], Option<&'a [u8]>);

fn declaration(text: &[u8]) -> IResult<&[u8], Declaration<'_>, ()> {
    let version = attribute("version");
    let encoding = opt(attribute("encoding"));
    let standalone = opt(verify(attribute("standalone"), |answer: &[u8]| {
        matches!(answer, b"yes" | b"no")
    }));
    let attributes = (version, preceded(encoding, standalone));
    delimited(tag("<?xml"), attributes, (multispace0, tag("?>"))).parse(text)
}

fn attribute<'a>(name: &'static str) -> impl Parser<&'a [u8], Output = &'a [u8], Error = ()> {
    let within = |quote| delimited(tag(quote), take_until(quote), tag(quote));
    let name = (multispace1, tag(name), multispace0, tag("="), multispace0);
    preceded(name, alt((within("\""), within("'"))))
}
