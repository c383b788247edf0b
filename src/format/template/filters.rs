//! The filters for CSV and for fields of a fixed width.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, Value};

use super::printing::{invalid, text};

/// No record layout has a wider field, so more is a mistake.
const WIDEST: usize = 1 << 20;

/// Writes a value, a list or a row as `COPY` does in its CSV format: NULL is empty, and an empty string is quoted.
pub fn csv(value: &Value, delimiter: Option<char>) -> Result<String, Error> {
    let delimiter = delimiter.unwrap_or(',');
    let fields = match value.kind() {
        ValueKind::Map => {
            (value.try_iter()?.map(|name| value.get_item(&name))).collect::<Result<_, _>>()?
        }
        ValueKind::Seq | ValueKind::Iterable => value.try_iter()?.collect(),
        _ => vec![value.clone()],
    };
    let field = |value: &Value| {
        let text = text(value)?;
        let is_ambiguous = text.is_empty() && !value.is_none() || text == "\\.";
        Ok(
            match is_ambiguous || text.contains([delimiter, '"', '\n', '\r']) {
                true => format!("\"{}\"", text.replace('"', "\"\"")),
                false => text.into_owned(),
            },
        )
    };
    let fields: Result<Vec<_>, Error> = fields.iter().map(field).collect();
    Ok(fields?.join(&delimiter.to_string()))
}

/// Pads a value to `width` characters, or `bytes`. One that is too long is an error, unless it may be `cut`.
pub fn fixed(value: &Value, width: usize, options: Kwargs) -> Result<String, Error> {
    let flag = |name| {
        options
            .get::<Option<bool>>(name)
            .map(Option::unwrap_or_default)
    };
    let (may_cut, in_bytes) = (flag("cut")?, flag("bytes")?);
    let fill = options.get::<Option<char>>("fill")?.unwrap_or(' ');
    let align = options.get::<Option<&str>>("align")?.unwrap_or("left");
    options.assert_all_used()?;
    let size = |character: char| if in_bytes { character.len_utf8() } else { 1 };
    if width > WIDEST || size(fill) > 1 {
        return Err(invalid(
            "the width is too great, or the fill takes more than one of it",
        ));
    }
    let (mut kept, mut room) = (String::new(), width);
    for character in text(value)?.chars() {
        match room.checked_sub(size(character)) {
            None if may_cut => break,
            None => {
                return Err(invalid(format!(
                    "a value is longer than its {width}, which takes cut=true"
                )));
            }
            Some(_) if matches!(character, '\n' | '\r') => {
                return Err(invalid(
                    "a line break would end the record, so take that out with replace",
                ));
            }
            Some(left) => room = left,
        }
        kept.push(character);
    }
    let at = match align {
        "left" => kept.len(),
        "right" => usize::from(fill == '0' && kept.starts_with('-')),
        _ => return Err(invalid("align is \"left\" or \"right\"")),
    };
    kept.insert_str(at, &fill.to_string().repeat(room));
    Ok(kept)
}
