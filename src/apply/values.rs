//! SQL that turns a value of one type into the text of another.

use super::types::split_modifier;
use super::{TargetColumn, list};
use crate::change::DataType;
use crate::datum::Encoding;

/// Returns the encoding in which values travel. Between equals they are not converted, and so
/// need not have a form in UTF-8.
pub fn transfer_encoding(source: Encoding, target: Encoding) -> Encoding {
    match source == target {
        true => source,
        false => Encoding::UTF8,
    }
}

/// Returns the item `v` of a `FROM`, whose `text` columns `c0`, `c1`, ... hold the elements of the
/// first `count` parameters. Those are [`super::TextArray`]s in `encoding`.
pub fn parameter_rows(count: usize, encoding: Encoding) -> String {
    let names = list((0..count).map(|n| format!("c{n}")));
    let unnest = |kind| list((1..=count).map(|n| format!("${n}::{kind}[]")));
    if encoding == Encoding::UTF8 {
        return format!("unnest({}) AS v({names})", unnest("text"));
    }
    let texts = list((0..count).map(|n| format!("convert_from(c{n}, '{}')", encoding.name())));
    format!(
        "(SELECT {texts} FROM unnest({}) AS bytes({names})) AS v({names})",
        unnest("bytea")
    )
}

/// Returns what the value's output function prints. A cast to `text` may give something else.
pub fn printed(value: &str) -> String {
    format!("(CASE num_nulls({value}) WHEN 0 THEN format('%s', {value}) END)")
}

/// Returns [`as_at_source`], or else the value's own text.
pub fn source_text(value: &str, held: &DataType, source: &DataType) -> String {
    as_at_source(value, held, source).unwrap_or_else(|| printed(value))
}

/// Returns a source's `value`, which the target keeps as the type `held`, as one for `column`.
pub fn moved_value(
    value: &str,
    held: &DataType,
    source: &DataType,
    column: &TargetColumn,
) -> String {
    let text = reshape(&source_text(value, held, source), source, &column.data_type);
    format!("{text}::{}", column.cast_type)
}

/// Returns the text that a source printed for a `value` which the target keeps as the type `held`,
/// or `None` if the value prints so itself. One that `source` cannot hold keeps its own text.
pub fn as_at_source(value: &str, held: &DataType, source: &DataType) -> Option<String> {
    if !same_fields(held, source) {
        return Some(reshape(&printed(value), held, source));
    }
    may_pad(held, source).then(|| {
        let (narrow, own) = (
            printed(&format!("{value}::{}", source.declared())),
            printed(value),
        );
        format!(
            "(CASE WHEN {narrow}::{} = {value} THEN {narrow} ELSE {own} END)",
            held.unlimited()
        )
    })
}

/// Whether a value may print at greater length in `held` than it did in `source`.
fn may_pad(held: &DataType, source: &DataType) -> bool {
    match (held, source) {
        (DataType::Array(held), DataType::Array(source)) => may_pad(held, source),
        (DataType::BuiltIn(held), DataType::BuiltIn(source)) if held != source => {
            matches!(
                (
                    split_modifier(held).0.as_str(),
                    split_modifier(source).0.as_str()
                ),
                ("numeric" | "real" | "double precision", _)
                    | ("timestamp without time zone", "date")
                    | ("character" | "bpchar", "character")
            )
        }
        _ => false,
    }
}

/// Whether the composite types within the two have the same fields, in the same order.
pub fn same_fields(one: &DataType, other: &DataType) -> bool {
    let names_differ = match (one, other) {
        (DataType::Composite { fields: a, .. }, DataType::Composite { fields: b, .. }) => {
            !a.iter().map(|it| &it.0).eq(b.iter().map(|it| &it.0))
        }
        _ => false,
    };
    !names_differ && (one.parts().into_iter().zip(other.parts())).all(|(a, b)| same_fields(a, b))
}

/// Returns the name of the composite type with `count` fields of text, `f0` and so on, by which
/// [`reshape`] takes a value apart.
pub fn fields_type(count: usize) -> (String, String) {
    ("waltee".into(), format!("fields_{count}"))
}

/// Returns the `text` of a value of type `from` with the fields that `to` has, matched by name.
pub fn reshape(text: &str, from: &DataType, to: &DataType) -> String {
    match (from, to) {
        _ if same_fields(from, to) => text.to_owned(),
        (DataType::Composite { fields: given, .. }, DataType::Composite { fields, .. }) => {
            let field =
                |(name, to): &(String, DataType)| match given.iter().position(|it| it.0 == *name) {
                    Some(n) => reshape(&format!("(r).f{n}"), &given[n].1, to),
                    None => "NULL::text".to_owned(),
                };
            let (fields, (schema, parts)) =
                (list(fields.iter().map(field)), fields_type(given.len()));
            format!(
                "(SELECT CASE num_nulls(r) WHEN 0 THEN ROW({fields})::text END \
                FROM (SELECT {text}::{schema}.{parts}) s (r))"
            )
        }
        // The cast of the message fails, which is how an expression raises an error.
        (DataType::Array(from), DataType::Array(to)) => format!(
            "(SELECT CASE WHEN a = '{{}}' OR array_dims(a) = format('[1:%s]', cardinality(a)) \
                THEN ARRAY(SELECT {} FROM unnest(a) WITH ORDINALITY u (e, n) ORDER BY n)::text \
                ELSE ('fields cannot be added in an array of ' || array_dims(a))::int::text END \
            FROM (SELECT {text}::text[]) s (a))",
            reshape("e", from, to)
        ),
        _ => text.to_owned(),
    }
}
