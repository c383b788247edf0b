//! The narrowest type that holds the values of two others, all as `format_type` prints them.

/// A type in parts: `numeric(10,2)[]` is `numeric`, 10 and 2, and an array.
struct TypeParts {
    base: String,
    limits: Vec<i64>,
    array: bool,
}

/// In each list, a type holds the values of those before it.
const WIDENINGS: [&[&str]; 5] = [
    &["smallint", "integer", "bigint", "numeric"],
    &["smallint", "real", "double precision"],
    &["integer", "double precision"],
    &[
        "date",
        "timestamp without time zone",
        "timestamp with time zone",
    ],
    &["jsonb", "json"],
];

/// Returns `None` if neither is a wider form of the other's kind.
pub fn join(have: &str, want: &str) -> Option<String> {
    if have == want || ["text", "character varying"].contains(&have) {
        return Some(have.to_owned());
    } else if want == "text" {
        return Some(want.to_owned());
    }
    let (a, b) = (TypeParts::parse(have)?, TypeParts::parse(want)?);
    if a.array != b.array {
        return None;
    }
    let bases = [a.base.as_str(), b.base.as_str()];
    let among = |names: &[&str]| bases.iter().all(|base| names.contains(base));
    let of = |base: &str, limits: Vec<i64>| print(base, &limits, a.array);
    let wider = |base: &str| match (&a.limits[..], &b.limits[..]) {
        ([one], [other]) => of(base, vec![*one.max(other)]),
        _ => of(base, Vec::new()),
    };
    Some(if bases.contains(&"text") {
        of("text", Vec::new())
    } else if bases.contains(&"numeric") && among(WIDENINGS[0]) {
        let limits = a.digits().zip(b.digits()).map(|(a, b)| {
            let scale = a.1.max(b.1);
            vec![a.0.max(b.0) + scale, scale]
        });
        of("numeric", limits.unwrap_or_default())
    } else if bases == ["character"; 2] {
        wider("character")
    } else if among(&["character", "character varying", "bpchar"]) {
        wider("character varying")
    } else if among(&["bit", "bit varying"]) {
        wider("bit varying")
    } else if bases[0] == bases[1] && bases[0].starts_with("time") || among(&["interval"]) {
        wider(bases[0])
    } else {
        let widening = WIDENINGS.iter().find(|widening| among(widening))?;
        let base = widening.iter().rfind(|base| bases.contains(base))?;
        of(base, Vec::new())
    })
}

/// Whether a column can go from one to the other by PostgreSQL's own cast, with the text of each
/// value kept, apart from a number's trailing zeros.
pub fn is_same_kind(from: &str, to: &str) -> bool {
    let base = |declared| TypeParts::parse(declared).map(|it| it.base);
    let (from, to) = (base(from), base(to));
    from == to || from.as_deref() == Some("character varying") && to.as_deref() == Some("text")
}

impl TypeParts {
    fn parse(declared: &str) -> Option<Self> {
        let element = declared.strip_suffix("[]");
        let (whole, array) = (element.unwrap_or(declared), element.is_some());
        let (base, limits) = match whole.split_once('(') {
            None => (whole.to_owned(), Vec::new()),
            Some((head, rest)) => {
                let (limits, tail) = rest.split_once(')')?;
                let limits = limits
                    .split(',')
                    .map(|it| it.parse::<i32>().ok().map(i64::from));
                (format!("{head}{tail}"), limits.collect::<Option<_>>()?)
            }
        };
        Some(Self {
            base,
            limits,
            array,
        })
    }

    /// Returns how many digits it has before the point and after, if that is limited.
    fn digits(&self) -> Option<(i64, i64)> {
        match (self.base.as_str(), &self.limits[..]) {
            ("smallint", _) => Some((5, 0)),
            ("integer", _) => Some((10, 0)),
            ("bigint", _) => Some((19, 0)),
            (_, [precision, scale]) => Some((precision - scale, *scale)),
            _ => None,
        }
    }
}

fn print(base: &str, limits: &[i64], array: bool) -> String {
    let (head, zone) = base.split_at(base.find(" with").unwrap_or(base.len()));
    let limits: Vec<_> = limits.iter().map(i64::to_string).collect();
    let limits = match limits.join(",") {
        none if none.is_empty() => none,
        limits => format!("({limits})"),
    };
    format!("{head}{limits}{zone}{}", if array { "[]" } else { "" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_join_holds_both_and_no_more() {
        for (one, other, joined) in [
            ("integer", "bigint", Some("bigint")),
            ("integer[]", "smallint[]", Some("integer[]")),
            ("integer", "numeric(6,2)", Some("numeric(12,2)")),
            ("numeric(10,2)", "numeric(6,4)", Some("numeric(12,4)")),
            ("numeric(10,2)", "numeric", Some("numeric")),
            ("real", "double precision", Some("double precision")),
            (
                "character(4)",
                "character varying(2)",
                Some("character varying(4)"),
            ),
            (
                "character varying(9)",
                "character varying",
                Some("character varying"),
            ),
            ("uuid", "text", Some("text")),
            (
                "timestamp(0) with time zone",
                "timestamp(3) with time zone",
                Some("timestamp(3) with time zone"),
            ),
            (
                "date",
                "timestamp without time zone",
                Some("timestamp without time zone"),
            ),
            ("bigint", "double precision", None),
            ("integer", "uuid", None),
            ("integer", "integer[]", None),
        ] {
            assert_eq!(join(one, other).as_deref(), joined, "{one}, {other}");
            assert_eq!(join(other, one).as_deref(), joined, "{other}, {one}");
        }
    }
}
