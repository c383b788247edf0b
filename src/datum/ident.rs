//! Identifiers, quoted as `quote_ident` quotes them.

use super::write;
use crate::wal::{Major, feature};

/// Appends `name`, in double quotes unless SQL would read it back as it is.
pub fn quote_identifier(name: &[u8], major: Major, out: &mut Vec<u8>) {
    let plain = matches!(name.first(), Some(b'a'..=b'z' | b'_'))
        && (name.iter()).all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'));
    if plain && !is_keyword(name, major) {
        return out.extend_from_slice(name);
    }
    write::quoted(name, b'"', |byte| (byte == b'"').then_some(byte), out);
}

/// Appends `schema.name`, each part quoted if it must be.
pub fn quote_qualified(schema: &[u8], name: &[u8], major: Major, out: &mut Vec<u8>) {
    quote_identifier(schema, major, out);
    out.push(b'.');
    quote_identifier(name, major, out);
}

/// Returns whether `word` is a keyword of any class but "unreserved".
fn is_keyword(word: &[u8], major: Major) -> bool {
    match word {
        b"json_array" | b"json_arrayagg" | b"json_object" | b"json_objectagg" | b"system_user" => {
            major.has(feature::JSON_CONSTRUCTOR_KEYWORDS)
        }
        b"json" | b"json_exists" | b"json_query" | b"json_scalar" | b"json_serialize"
        | b"json_table" | b"json_value" | b"merge_action" => {
            major.has(feature::JSON_QUERY_KEYWORDS)
        }
        _ => KEYWORDS.binary_search(&word).is_ok(),
    }
}

/// The keywords that every major has (`parser/kwlist.h`), sorted.
#[rustfmt::skip]
const KEYWORDS: &[&[u8]] = &[
    b"all", b"analyse", b"analyze", b"and", b"any", b"array", b"as", b"asc", b"asymmetric",
    b"authorization", b"between", b"bigint", b"binary", b"bit", b"boolean", b"both", b"case",
    b"cast", b"char", b"character", b"check", b"coalesce", b"collate", b"collation", b"column",
    b"concurrently", b"constraint", b"create", b"cross", b"current_catalog", b"current_date",
    b"current_role", b"current_schema", b"current_time", b"current_timestamp", b"current_user",
    b"dec", b"decimal", b"default", b"deferrable", b"desc", b"distinct", b"do", b"else", b"end",
    b"except", b"exists", b"extract", b"false", b"fetch", b"float", b"for", b"foreign", b"freeze",
    b"from", b"full", b"grant", b"greatest", b"group", b"grouping", b"having", b"ilike", b"in",
    b"initially", b"inner", b"inout", b"int", b"integer", b"intersect", b"interval", b"into", b"is",
    b"isnull", b"join", b"lateral", b"leading", b"least", b"left", b"like", b"limit", b"localtime",
    b"localtimestamp", b"national", b"natural", b"nchar", b"none", b"normalize", b"not", b"notnull",
    b"null", b"nullif", b"numeric", b"offset", b"on", b"only", b"or", b"order", b"out", b"outer",
    b"overlaps", b"overlay", b"placing", b"position", b"precision", b"primary", b"real",
    b"references", b"returning", b"right", b"row", b"select", b"session_user", b"setof", b"similar",
    b"smallint", b"some", b"substring", b"symmetric", b"table", b"tablesample", b"then", b"time",
    b"timestamp", b"to", b"trailing", b"treat", b"trim", b"true", b"union", b"unique", b"user",
    b"using", b"values", b"varchar", b"variadic", b"verbose", b"when", b"where", b"window", b"with",
    b"xmlattributes", b"xmlconcat", b"xmlelement", b"xmlexists", b"xmlforest", b"xmlnamespaces",
    b"xmlparse", b"xmlpi", b"xmlroot", b"xmlserialize", b"xmltable",
];

#[cfg(test)]
mod tests {
    use super::*;

    fn quoted(name: &str, major: Major) -> String {
        let mut out = Vec::new();
        quote_identifier(name.as_bytes(), major, &mut out);
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn only_plain_words_go_bare() {
        assert_eq!(quoted("_docket2", Major(14)), "_docket2");
        for name in ["", "2nd", "Docket", "a b", "a$", "é", "case", "xmltable"] {
            assert_eq!(quoted(name, Major(14)), format!("\"{name}\""));
        }
        assert_eq!(quoted("a\"b", Major(14)), "\"a\"\"b\"");
    }

    #[test]
    fn keywords_follow_the_major() {
        assert!(KEYWORDS.is_sorted());
        assert_eq!(quoted("json", Major(16)), "json");
        assert_eq!(quoted("json", Major(17)), "\"json\"");
    }
}
