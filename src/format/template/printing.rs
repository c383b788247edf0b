//! How `{{ value }}` comes out.

use std::borrow::Cow;

use minijinja::value::ValueKind;
use minijinja::{
    AutoEscape, Error, ErrorKind, Output, State, Value, default_auto_escape_callback,
    escape_formatter,
};

/// The engine's own escaping for markup is HTML's, which lets through what XML would change or refuse.
const XML: AutoEscape = AutoEscape::Custom(Cow::Borrowed("xml"));

pub fn escaping(name: &str) -> AutoEscape {
    match default_auto_escape_callback(&name.to_lowercase().replace(".jsonl", ".json")) {
        AutoEscape::Html => XML,
        other => other,
    }
}

pub fn print(out: &mut Output, state: &mut State, value: &Value) -> Result<(), Error> {
    match state.auto_escape() {
        // It is the empty result of an `if` without `else`, since the engine refuses any other.
        _ if value.is_undefined() => Ok(()),
        AutoEscape::Json => {
            require_defined(value).and_then(|()| escape_formatter(out, state, value))
        }
        AutoEscape::None => Ok(out.write_str(&text(value)?)?),
        _ if value.is_safe() => Ok(out.write_str(&text(value)?)?),
        _ => write_xml(&text(value)?, out),
    }
}

/// Returns a value's text. NULL has none, and a row or a list is JSON.
pub fn text(value: &Value) -> Result<Cow<'_, str>, Error> {
    require_defined(value)?;
    match (value.as_str(), value.kind()) {
        (Some(text), _) => Ok(text.into()),
        (_, ValueKind::None) => Ok("".into()),
        _ => serde_json::to_string(value)
            .map(Into::into)
            .map_err(|it| invalid(it.to_string())),
    }
}

/// Fails if a member that the line lacks is anywhere within the value, where JSON would make it NULL.
pub fn require_defined(value: &Value) -> Result<(), Error> {
    match value.kind() {
        ValueKind::Undefined => Err(ErrorKind::UndefinedError.into()),
        ValueKind::Map => {
            (value.try_iter()?).try_for_each(|name| require_defined(&value.get_item(&name)?))
        }
        ValueKind::Seq => value.try_iter()?.try_for_each(|it| require_defined(&it)),
        _ => Ok(()),
    }
}

pub fn invalid(detail: impl Into<Cow<'static, str>>) -> Error {
    Error::new(ErrorKind::InvalidOperation, detail)
}

/// White space is escaped too, since a parser would change it in an attribute or at the end of a line.
fn write_xml(text: &str, out: &mut Output) -> Result<(), Error> {
    let mut written = 0;
    for (at, character) in text.char_indices() {
        let escape = match character {
            '&' => "&amp;",
            '<' => "&lt;",
            '>' => "&gt;",
            '"' => "&quot;",
            '\'' => "&apos;",
            '\t' => "&#9;",
            '\n' => "&#10;",
            '\r' => "&#13;",
            '\0'..' ' | '\u{fffe}' | '\u{ffff}' => {
                let code = u32::from(character);
                return Err(invalid(format!(
                    "XML cannot hold U+{code:04X}, so take that out with replace"
                )));
            }
            _ => continue,
        };
        write!(out, "{}{escape}", &text[written..at])?;
        written = at + 1;
    }
    Ok(out.write_str(&text[written..])?)
}
