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
    let (body, (version, standalone)) = match declaration(value) {
        Ok(parsed @ (body, _)) if value[..value.len() - body.len()].is_ascii() => parsed,
        _ => (value, (DEFAULT_VERSION, None)),
    };
    if version == DEFAULT_VERSION && standalone.is_none() {
        out.extend_from_slice(body.strip_prefix(b"\n").unwrap_or(body));
        return Ok(());
    }
    out.extend_from_slice(b"<?xml version=\"");
    out.extend_from_slice(version);
    if let Some(standalone) = standalone {
        out.extend_from_slice(b"\" standalone=\"");
        out.extend_from_slice(standalone);
    }
    out.extend_from_slice(b"\"?>");
    out.extend_from_slice(body);
    Ok(())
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
