//! Which types hold the values of which others, exactly and with the same meaning.

use crate::apply::{same_fields, split_modifier};
use crate::change::DataType::{self, *};

/// In each list, a type holds the values of those before it. A time without a zone is no instant,
/// so no list leads from one to the other.
const WIDENINGS: [&[&str]; 4] = [
    &["smallint", "integer", "bigint", "numeric"],
    &["smallint", "real", "double precision"],
    &["integer", "double precision"],
    &["date", "timestamp without time zone"],
];

/// Returns the type that keeps a source's values on another server.
pub fn portable(kind: DataType) -> DataType {
    let names_objects = |text: &str| {
        let is_value = ["pg_lsn", "pg_snapshot"].contains(&text);
        !is_value
            && ["reg", "aclitem", "pg_"]
                .iter()
                .any(|it| text.starts_with(it))
    };
    match kind {
        BuiltIn(text) if names_objects(&text) => DataType::text(),
        // Only a domain can put an array into an array.
        Array(element) if matches!(*element, Array(_)) => Array(DataType::text().into()),
        Array(element) => Array(portable(*element).into()),
        Composite { name, fields } => {
            let fields = fields
                .into_iter()
                .map(|(name, it)| (name, portable(it)))
                .collect();
            Composite { name, fields }
        }
        other => other,
    }
}

/// Whether a column of type `held` takes every value of `source`, once its enums have the labels.
pub fn holds(held: &DataType, source: &DataType) -> bool {
    match (held, source) {
        (Array(held), Array(source)) => holds(held, source),
        (BuiltIn(wide), BuiltIn(narrow)) if has_room(wide, narrow) => true,
        _ => widen(held, source).as_ref() == Some(held),
    }
}

/// Whether it does so as it is.
pub fn takes(held: &DataType, source: &DataType) -> bool {
    let has_labels = |pair: (&DataType, &DataType)| match pair {
        (Enum { labels: own, .. }, Enum { labels, .. }) => labels.iter().all(|it| own.contains(it)),
        _ => true,
    };
    holds(held, source) && counterparts(held, source).into_iter().all(has_labels)
}

/// Returns the narrowest type in which the values of both print as they did, and those of `held`
/// mean what they did. Numbers would sort otherwise as text, for one.
pub fn widen(held: &DataType, source: &DataType) -> Option<DataType> {
    match (held, source) {
        (BuiltIn(text), _) if ["text", "character varying"].contains(&text.as_str()) => {
            Some(held.clone())
        }
        (BuiltIn(held), BuiltIn(source)) => widen_built_in(held, source).map(BuiltIn),
        (Array(held), Array(source)) => Some(Array(widen(held, source)?.into())),
        (Enum { .. }, Enum { .. }) => Some(held.clone()),
        (
            Extension { name, modifier },
            Extension {
                name: other,
                modifier: wanted,
            },
        ) if name.1 == other.1 => {
            let modifier = if modifier == wanted {
                modifier.clone()
            } else {
                String::new()
            };
            Some(Extension {
                name: name.clone(),
                modifier,
            })
        }
        (
            Composite {
                fields: present, ..
            },
            Composite {
                name,
                fields: given,
            },
        ) => {
            let mut fields = present.clone();
            for (field, kind) in given {
                match fields.iter_mut().find(|it| it.0 == *field) {
                    Some((_, held)) => {
                        *held = widen(held, kind)
                            .filter(|it| prints_alike(it, held) && prints_alike(it, kind))?
                    }
                    None => fields.push((field.clone(), kind.clone())),
                }
            }
            Some(if fields == *present {
                held.clone()
            } else {
                Composite {
                    name: name.clone(),
                    fields,
                }
            })
        }
        (Range { subtype, .. }, Range { subtype: other, .. })
        | (Multirange(subtype), Multirange(other)) => {
            let is_same =
                holds(subtype, other) && holds(other, subtype) && same_fields(subtype, other);
            is_same.then(|| held.clone())
        }
        (BuiltIn(text), _) if text.starts_with("character varying") => Some(DataType::text()),
        _ => None,
    }
}

/// Whether stored values print under `new` as they did under `old`, given that no rewrite came.
pub fn prints_as_before(old: &DataType, new: &DataType) -> bool {
    match (old, new) {
        (BuiltIn(a), BuiltIn(b)) => {
            let base = |text| BuiltIn(split_modifier(text).0).unlimited();
            base(a) == base(b) || is_varying(a) && is_varying(b)
        }
        (Enum { labels: old, .. }, Enum { labels: new, .. }) => {
            let mut new = new.iter();
            old.iter().all(|label| new.any(|it| it == label))
        }
        (Extension { name: a, .. }, Extension { name: b, .. }) => a.1 == b.1,
        _ => {
            std::mem::discriminant(old) == std::mem::discriminant(new)
                && same_fields(old, new)
                && (old.parts().into_iter().zip(new.parts())).all(|(a, b)| prints_as_before(a, b))
        }
    }
}

/// Returns the old and the new label, if one rename is all that differs between two enums.
pub fn renamed_label<'a>(old: &'a DataType, new: &'a DataType) -> Option<(&'a String, &'a String)> {
    let (Enum { labels: old, .. }, Enum { labels: new, .. }) = (old, new) else {
        return None;
    };
    let mut changed = old.iter().zip(new).filter(|(a, b)| a != b);
    changed
        .next()
        .filter(|_| changed.next().is_none() && old.len() == new.len())
}

/// Whether composite types have only gained fields at their ends, which `held` gives NULL in every
/// value. Text would not show them.
pub fn only_gains_fields(old: &DataType, new: &DataType, held: &DataType) -> bool {
    let is_kept = |pair: (&DataType, &DataType)| match pair {
        (Composite { fields: old, .. }, Composite { fields: new, .. }) => {
            old.len() <= new.len() && old.iter().zip(new).all(|(a, b)| a.0 == b.0)
        }
        (old @ (BuiltIn(_) | Enum { .. } | Extension { .. }), new) => old == new,
        _ => true,
    };
    let is_parsed = |(held, old): (&DataType, &DataType)| !held.is_built_in() || old.is_built_in();
    !same_fields(old, new)
        && counterparts(old, new).into_iter().all(is_kept)
        && counterparts(held, old).into_iter().all(is_parsed)
}

/// Returns each type within `held`, itself too, with the part of `source` whose values it takes.
pub fn counterparts<'a>(
    held: &'a DataType,
    source: &'a DataType,
) -> Vec<(&'a DataType, &'a DataType)> {
    let parts: Vec<_> = match (held, source) {
        (Composite { fields, .. }, Composite { fields: given, .. }) => {
            let pair = |(name, held): &'a (String, _)| {
                Some((held, &given.iter().find(|it| it.0 == *name)?.1))
            };
            fields.iter().filter_map(pair).collect()
        }
        _ => held.parts().into_iter().zip(source.parts()).collect(),
    };
    let within = parts
        .into_iter()
        .flat_map(|(held, source)| counterparts(held, source));
    [(held, source)].into_iter().chain(within).collect()
}

fn is_varying(text: &str) -> bool {
    text == "text" || text.starts_with("character varying")
}

/// Whether `wide`, which [`widen`] chose, prints the values of `narrow` as that does.
fn prints_alike(wide: &DataType, narrow: &DataType) -> bool {
    counterparts(wide, narrow)
        .into_iter()
        .all(|pair| match pair {
            (BuiltIn(wide), BuiltIn(narrow)) if wide != narrow && !is_varying(wide) => {
                !["date", "real"].contains(&narrow.as_str())
            }
            _ => true,
        })
}

/// Whether `wide` takes the values of `narrow`, and at most pads them with zeros or blanks.
fn has_room(wide: &str, narrow: &str) -> bool {
    match (split_modifier(wide), split_modifier(narrow)) {
        ((a, wide), (b, narrow)) if a == "character" && b == "character" => wide >= narrow,
        ((base, _), _) if base == "numeric" => {
            (digits(wide).zip(digits(narrow))).is_some_and(|(a, b)| a.0 >= b.0 && a.1 >= b.1)
        }
        _ => false,
    }
}

/// Returns how many digits a number has before the point and after, if that is limited.
fn digits(text: &str) -> Option<(i32, i32)> {
    let (base, limits) = split_modifier(text);
    match (base.as_str(), &limits[..]) {
        ("smallint", _) => Some((5, 0)),
        ("integer", _) => Some((10, 0)),
        ("bigint", _) => Some((19, 0)),
        ("numeric", [precision, scale]) => Some((precision - scale, *scale)),
        _ => None,
    }
}

fn widen_built_in(held: &str, source: &str) -> Option<String> {
    let ((a, limits), (b, other_limits)) = (split_modifier(held), split_modifier(source));
    let bases = [a.as_str(), b.as_str()];
    let among = |names: &[&str]| bases.iter().all(|base| names.contains(base));
    let wider = |base: &str| {
        let (head, zone) = base.split_at(base.find(" with").unwrap_or(base.len()));
        match (&limits[..], &other_limits[..]) {
            ([one], [other]) => format!("{head}({}){zone}", one.max(other)),
            _ => base.to_owned(),
        }
    };
    Some(match bases {
        _ if held == source => held.to_owned(),
        ["character varying", "character varying" | "character"] => wider("character varying"),
        ["character varying", _] => "text".to_owned(),
        ["json", "jsonb"] => held.to_owned(),
        ["character" | "bpchar", "character" | "bpchar"] => "bpchar".to_owned(),
        _ if bases.contains(&"numeric") && among(WIDENINGS[0]) => {
            match digits(held).zip(digits(source)) {
                Some(((one, scale), (other, same))) if scale == same => {
                    format!("numeric({},{scale})", one.max(other) + scale)
                }
                _ => "numeric".to_owned(),
            }
        }
        _ if among(&["bit", "bit varying"]) => wider("bit varying"),
        _ if a == b && (a.starts_with("time") || a == "interval") => wider(&a),
        _ if bases.iter().all(|it| it.starts_with("interval")) => "interval".to_owned(),
        _ => {
            let widening = WIDENINGS.iter().find(|widening| among(widening))?;
            let widest = widening.iter().rfind(|base| bases.contains(base))?;
            if *widest == a { held } else { source }.to_owned()
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn widened(held: &str, source: &str) -> Option<String> {
        widen(&DataType::of_built_in(held), &DataType::of_built_in(source)).map(|it| it.declared())
    }

    #[test]
    fn a_wider_type_holds_both_and_no_more() {
        for (one, other, wider) in [
            ("integer", "bigint", Some("bigint")),
            ("integer[]", "smallint[]", Some("integer[]")),
            ("integer", "numeric(6,2)", Some("numeric")),
            ("numeric(10,2)", "numeric(6,2)", Some("numeric(10,2)")),
            ("numeric(10,2)", "numeric(6,4)", Some("numeric")),
            ("numeric(10,2)", "numeric", Some("numeric")),
            ("real", "double precision", Some("double precision")),
            ("character(4)", "character(2)", Some("bpchar")),
            (
                "timestamp(0) with time zone",
                "timestamp(3) with time zone",
                Some("timestamp(3) with time zone"),
            ),
            (
                "date",
                "timestamp(0) without time zone",
                Some("timestamp(0) without time zone"),
            ),
            ("interval day", "interval(2)", Some("interval")),
            (
                "timestamp without time zone",
                "timestamp with time zone",
                None,
            ),
            ("date", "timestamp with time zone", None),
            ("time without time zone", "time with time zone", None),
            ("bigint", "double precision", None),
            ("integer", "uuid", None),
            ("integer", "integer[]", None),
        ] {
            assert_eq!(widened(one, other).as_deref(), wider, "{one}, {other}");
            assert_eq!(widened(other, one).as_deref(), wider, "{other}, {one}");
        }
    }

    #[test]
    fn text_takes_anything_but_no_column_loses_its_operators() {
        assert_eq!(
            widened("character varying(9)", "integer").as_deref(),
            Some("text")
        );
        assert_eq!(widened("json", "jsonb").as_deref(), Some("json"));
        for (held, source) in [
            ("integer", "text"),
            ("character(4)", "text"),
            ("uuid", "text"),
            ("jsonb", "json"),
        ] {
            assert_eq!(widened(held, source), None, "{held}");
        }
    }

    #[test]
    fn a_column_may_pad_a_value_but_never_round_or_cut_it() {
        for (held, source, expected) in [
            ("numeric(12,4)", "numeric(10,2)", true),
            ("numeric(12,2)", "integer", true),
            ("numeric(12,2)", "bigint", false),
            ("numeric(12,2)", "numeric(6,4)", false),
            ("character(8)", "character(4)", true),
            ("character(8)", "character varying(4)", false),
            (
                "timestamp(0) without time zone",
                "timestamp without time zone",
                false,
            ),
            ("real", "integer", false),
        ] {
            let found = holds(&DataType::of_built_in(held), &DataType::of_built_in(source));
            assert_eq!(found, expected, "{held}, {source}");
        }
    }
}
