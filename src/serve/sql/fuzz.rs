//! The fuzz target for SQL, and the property that it checks.

use super::statement::{ClientStatement, Context};
use crate::datum::Encoding;
use crate::wire::{Dialect, Token};

/// The input as a session's settings, and then as a query. Its strings must all be in what the
/// server is sent, in order, and that must leave a string or a comment open just if the query does.
pub fn sql(input: &[u8]) {
    let Some((&choice, query)) = input.split_first() else {
        return;
    };
    let has = |bit: u8| choice >> bit & 1 == 1;
    let encoding = if has(0) { "SJIS" } else { "UTF8" };
    let dialect = Dialect {
        standard_conforming_strings: has(1),
        client_encoding: Encoding::from_name(encoding).unwrap_or(Encoding::UTF8),
    };
    let context = Context {
        dialect,
        in_recovery: has(2),
        on_primary: has(3).then_some(&[]),
        primary_holds_state: has(4),
    };
    let Ok(statements) = ClientStatement::split(query, &context) else {
        return;
    };
    let mut open: Vec<_> = (statements.iter().map(|it| is_open(&it.text, dialect))).collect();
    let last = open.pop().unwrap_or_default();
    assert!(
        last == is_open(query, dialect) && !open.contains(&true),
        "{} is cut short, or left open",
        query.escape_ascii()
    );
    let mut sent = statements.iter().flat_map(|it| strings(&it.text, dialect));
    for string in strings(query, dialect) {
        assert!(
            sent.any(|it| it == string),
            "{} is lost from {}",
            string.escape_ascii(),
            query.escape_ascii()
        );
    }
}

/// Returns whether a token on a later line would be swallowed. A broken character may take three spaces.
fn is_open(sql: &[u8], dialect: Dialect) -> bool {
    let longer = [sql, b"   \n)"].concat();
    let last = Token::split(&longer, dialect).last();
    last.is_none_or(|(_, at)| at.start + 1 != longer.len())
}

fn strings(sql: &[u8], dialect: Dialect) -> impl Iterator<Item = &[u8]> {
    let strings = Token::split(sql, dialect).filter(|it| it.0 == Token::Text);
    strings.map(|(_, at)| &sql[at])
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Statements that are rewritten, with a `#` wherever the client's own text may stand.
    const TEMPLATES: [&str; 8] = [
        "SELECT # FROM pg_replication_slots s, # WHERE # = pg_current_wal_lsn()",
        "SELECT #, pg_drop_replication_slot(#), # FROM pg_catalog.pg_stat_replication AS x, #",
        "COPY (SELECT * FROM pg_logical_slot_get_changes(#, NULL, #, #, #) WHERE #) TO #",
        "SELECT (pg_create_logical_replication_slot(plugin => #, slot_name := #)).lsn, #",
        "SELECT pg_terminate_backend(#), current_setting('wal_level') || #; SELECT #",
        "SELECT #(#), # FROM # JOIN # USING (#)",
        "SHOW wal_level; SELECT #; BEGIN ISOLATION LEVEL SERIALIZABLE, READ WRITE, DEFERRABLE; SELECT #",
        "CREATE PUBLICATION p WITH (# = #); PREPARE q AS SELECT pg_is_in_recovery(), #",
    ];
    const PIECES: [&str; 24] = [
        " FROM pg_replication_slots ",
        "pg_drop_replication_slot(",
        "pg_current_wal_lsn()",
        "pg_is_in_recovery()",
        "SHOW wal_level",
        " READ WRITE ",
        "current_setting(",
        "SELECT ",
        "'",
        "\"",
        "\\",
        "$$",
        "$a$",
        "--",
        "/*",
        "*/",
        "\n",
        ";",
        "(",
        ")",
        ",",
        "=>",
        "]",
        "\u{e9}",
    ];

    fn noise(rng: &mut fastrand::Rng) -> String {
        (0..rng.usize(..8))
            .map(|_| PIECES[rng.usize(..PIECES.len())])
            .collect()
    }

    /// Returns a string, a quoted name, or a value with a comment, each full of what would be
    /// rewritten anywhere else.
    fn hidden(rng: &mut fastrand::Rng, conforming: bool) -> String {
        let text = noise(rng);
        let escaped = text.replace('\\', "\\\\").replace('\'', "\\'");
        match rng.u8(..8) {
            0 if conforming => format!("'{}'", text.replace('\'', "''")),
            0 => format!("'{escaped}'"),
            1 => format!("E'{escaped}'"),
            2 => format!("E'' -- ' \n '{escaped}'"),
            3 => format!("$tag${text}$tag$"),
            4 => format!("\"x{}\"", text.replace('"', "\"\"")),
            5 => format!("U&\"{}\"", text.replace('"', "\"\"")),
            6 => format!("1 /* /* {} */ */ + 1", text.replace("/", "|")),
            _ => format!("1 -- {}\n + 1", text.replace('\n', " ")),
        }
    }

    fn rewritten(sql: &str, context: &Context) -> String {
        let statements = ClientStatement::split(sql.as_bytes(), context).unwrap();
        let texts: Vec<_> = statements.iter().map(|it| it.text.to_vec()).collect();
        String::from_utf8(texts.join(&b';')).unwrap()
    }

    fn filled(template: &str, parts: &[String]) -> String {
        let pieces = template
            .split('#')
            .zip(parts.iter().map(String::as_str).chain([""]));
        pieces.flat_map(|(piece, part)| [piece, part]).collect()
    }

    fn variable(name: &str) -> f64 {
        std::env::var(name).map_or(1.0, |it| it.parse().unwrap())
    }

    #[test]
    fn text_in_strings_comments_and_quoted_names_is_never_rewritten() {
        let mut rng = fastrand::Rng::with_seed(variable("WALTEE_SEED") as u64);
        for _ in 0..(1000.0 * variable("WALTEE_SCALE")) as usize {
            let mut context = Context {
                in_recovery: true,
                on_primary: rng.bool().then_some(&[]),
                ..Context::default()
            };
            context.dialect.standard_conforming_strings = rng.bool();
            let template = TEMPLATES[rng.usize(..TEMPLATES.len())];
            let conforming = context.dialect.standard_conforming_strings;
            let parts: Vec<_> = template
                .matches('#')
                .map(|_| hidden(&mut rng, conforming))
                .collect();
            // A `#` is a token of its own, and waltee adds none.
            let expected = filled(&rewritten(template, &context), &parts);
            let found = rewritten(&filled(template, &parts), &context);
            // A call's site is its token's number, which depends on what comes before it.
            let without_sites = |sql: &str| {
                let pieces = sql.split("'site', ");
                pieces
                    .map(|it| it.trim_start_matches(|c: char| c.is_ascii_digit()))
                    .collect::<String>()
            };
            assert_eq!(without_sites(&found), without_sites(&expected));
        }
    }

    #[test]
    fn no_string_is_lost_from_any_mixture_of_tokens() {
        let mut rng = fastrand::Rng::with_seed(variable("WALTEE_SEED") as u64);
        for _ in 0..(3000.0 * variable("WALTEE_SCALE")) as usize {
            let template = TEMPLATES[rng.usize(..TEMPLATES.len())];
            let parts: Vec<_> = template.matches('#').map(|_| noise(&mut rng)).collect();
            sql(&[&[rng.u8(..)], filled(template, &parts).as_bytes()].concat());
        }
    }

    #[test]
    fn a_name_is_left_alone_where_it_means_something_else() {
        for sql in [
            "SELECT 'pg_replication_slots', 1 AS pg_replication_slots -- FROM pg_replication_slots",
            "SELECT * FROM audit.pg_replication_slots, \"PG_replication_slots\"",
            "SELECT audit.pg_drop_replication_slot('a'), pg_current_wal_lsn FROM t ORDER BY 1, pg_replication_slots",
            "WITH pg_stat_replication AS (SELECT 1) SELECT * FROM pg_stat_replication",
            "CREATE VIEW lag AS SELECT pg_current_wal_lsn() FROM pg_replication_slots",
            "CREATE FUNCTION f() RETURNS void BEGIN ATOMIC SELECT 1; SELECT pg_current_wal_lsn(); END",
            "SELECT * FROM \"pg_replication_slots_",
            "SELECT ))) FROM",
        ] {
            let statements = ClientStatement::split(sql.as_bytes(), &Context::default()).unwrap();
            assert!(
                matches!(&statements[..], [only] if !only.is_rewritten()),
                "{sql}"
            );
        }
    }
}
