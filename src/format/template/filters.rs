//! The filters for CSV and for fields of a fixed width, and the engine's own as they must treat NULL.

use minijinja::value::{Kwargs, Rest, ValueKind, ValueOrKwargs};
use minijinja::{Environment, Error, State, Value, filters};

use super::printing::{invalid, require_defined, text};

/// No record layout has a wider field, so more is a mistake.
const WIDEST: usize = 1 << 20;

pub fn add_to(environment: &mut Environment) {
    environment.add_filter("csv", csv);
    environment.add_filter("fixed", fixed);
    // The engine's filters would spell NULL as `None`, and pass over a member that is missing.
    for (name, filter) in [
        ("capitalize", Value::from_function(filters::capitalize)),
        ("indent", Value::from_function(filters::indent)),
        ("lower", Value::from_function(filters::lower)),
        ("replace", Value::from_function(filters::replace)),
        ("safe", Value::from_function(filters::safe)),
        ("string", Value::from_function(filters::string)),
        ("title", Value::from_function(filters::title)),
        ("trim", Value::from_function(filters::trim)),
        ("upper", Value::from_function(filters::upper)),
        ("format", Value::from_function(filters::format)),
        ("join", Value::from_function(filters::join)),
    ] {
        let on_text = move |state: &mut State, arguments: Rest<ValueOrKwargs>| {
            let mut arguments = arguments.into_values();
            if arguments.first().is_some_and(Value::is_none) {
                return Ok(Value::from(()));
            }
            // The other arguments of `indent` are options.
            let texts = if name == "indent" { 1 } else { arguments.len() };
            for argument in arguments.iter_mut().take(texts) {
                *argument = spelt_as_printed(argument)?;
            }
            filter.call(state, &arguments)
        };
        environment.add_filter(name, on_text);
    }
    let to_json = Value::from_function(filters::tojson);
    environment.add_filter(
        "tojson",
        move |state: &mut State, arguments: Rest<ValueOrKwargs>| {
            let arguments = arguments.into_values();
            arguments.iter().try_for_each(require_defined)?;
            to_json.call(state, &arguments)
        },
    );
}

/// Replaces NULL and booleans, also in a list, with the text that they print as.
fn spelt_as_printed(value: &Value) -> Result<Value, Error> {
    match value.kind() {
        ValueKind::Undefined | ValueKind::None | ValueKind::Bool => {
            Ok(text(value)?.as_ref().into())
        }
        ValueKind::Seq | ValueKind::Iterable => {
            value.try_iter()?.map(|it| spelt_as_printed(&it)).collect()
        }
        _ => Ok(value.clone()),
    }
}

/// Writes a value, a list or a row as `COPY` does in its CSV format: NULL is empty, and an empty string is quoted.
fn csv(state: &State, value: &Value, delimiter: Option<char>) -> Result<String, Error> {
    let delimiter = delimiter.unwrap_or(',');
    let is_row = || {
        ["new", "old"]
            .iter()
            .any(|it| state.lookup(it).as_ref() == Some(value))
    };
    let fields = match value.kind() {
        ValueKind::Map if state.lookup("unchanged").is_some_and(|it| it.is_true()) && is_row() => {
            return Err(invalid(
                "the row lacks the long values that the update left alone, so list its columns, and for later changes set toast = \"fill\"",
            ));
        }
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
fn fixed(value: &Value, width: usize, options: Kwargs) -> Result<String, Error> {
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
