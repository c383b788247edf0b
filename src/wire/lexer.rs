//! SQL text to tokens: enough to find names and the ends of statements, and no grammar.

use std::borrow::Cow;
use std::ops::Range;

use crate::datum::Encoding;

/// The settings of a session that decide where a token ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Dialect {
    pub standard_conforming_strings: bool,
    pub client_encoding: Encoding,
}

impl Default for Dialect {
    fn default() -> Self {
        Self {
            standard_conforming_strings: true,
            client_encoding: Encoding::UTF8,
        }
    }
}

impl Dialect {
    /// Sets the high bit of every byte of a multibyte character. In encodings such as SJIS, its
    /// later bytes can look like a backslash or a bracket.
    fn masked(self, sql: &[u8]) -> Cow<'_, [u8]> {
        if self.client_encoding == Encoding::UTF8 || sql.is_ascii() {
            return sql.into();
        }
        let (mut masked, mut in_character) = (sql.to_vec(), 0);
        for byte in &mut masked {
            if in_character > 0 {
                (*byte, in_character) = (*byte | 0x80, in_character - 1);
            } else {
                in_character = self.client_encoding.char_length(*byte) - 1;
            }
        }
        masked.into()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Token {
    /// A keyword or a bare name, in lower case.
    Word(String),
    /// A name in double quotes.
    Quoted(String),
    /// Any other single byte: a parenthesis, a comma, a digit, part of an operator.
    Symbol(u8),
    /// A string of any kind, a name with Unicode escapes, or a name or a comment that is left open.
    Text,
}

impl Token {
    /// Returns the tokens of `sql`, with where each lies. What is left open runs to the end.
    pub fn split(sql: &[u8], dialect: Dialect) -> impl Iterator<Item = (Self, Range<usize>)> {
        let (sql, mut at) = (dialect.masked(sql), 0);
        std::iter::from_fn(move || {
            while let Some(rest @ [_, ..]) = sql.get(at..) {
                let (token, length) = Self::first(rest, !dialect.standard_conforming_strings);
                at += length;
                if let Some(token) = token {
                    return Some((token, at - length..at));
                }
            }
            None
        })
    }

    /// Returns the name that this is, quoted or not.
    pub fn name(&self) -> Option<&str> {
        match self {
            Self::Word(name) | Self::Quoted(name) => Some(name),
            _ => None,
        }
    }

    /// Returns the keyword that this may be.
    pub fn word(&self) -> Option<&str> {
        match self {
            Self::Word(word) => Some(word),
            _ => None,
        }
    }

    fn first(sql: &[u8], backslashes: bool) -> (Option<Self>, usize) {
        let run = |from: usize, of: fn(u8) -> bool| {
            from + sql.iter().skip(from).take_while(|&&byte| of(byte)).count()
        };
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        match *sql {
            [] => (None, 0),
            [b' ' | b'\t'..=b'\r', ..] => (None, 1),
            [b'-', b'-', ..] => (None, line(sql)),
            [b'/', b'*', ..] => comment(sql).map_or((Some(Self::Text), sql.len()), |it| (None, it)),
            [b'\'', ..] => (Some(Self::Text), string(sql, backslashes)),
            [b'e' | b'E', b'\'', ..] => (Some(Self::Text), 1 + string(&sql[1..], true)),
            [b'u' | b'U', b'&', b'"' | b'\'', ..] => {
                (Some(Self::Text), 2 + quoted(&sql[2..], false))
            }
            [b'"', ..] => {
                let length = quoted(sql, false);
                match &sql[1..length] {
                    [name @ .., b'"'] => (Some(Self::Quoted(text(name))), length),
                    _ => (Some(Self::Text), length),
                }
            }
            [b'$', next, ..] if !next.is_ascii_digit() => {
                let end = run(1, |byte| is_letter(byte) || byte.is_ascii_digit());
                let Some((tag @ [.., b'$'], body)) = sql.split_at_checked(end + 1) else {
                    return (Some(Self::Symbol(b'$')), 1);
                };
                let close = memchr::memmem::find(body, tag);
                let length = close.map_or(sql.len(), |at| at + 2 * tag.len());
                (Some(Self::Text), length)
            }
            [first, ..] if is_letter(first) => {
                let length = run(1, |it| is_letter(it) || it.is_ascii_digit() || it == b'$');
                let word = text(&sql[..length]).to_ascii_lowercase();
                (Some(Self::Word(word)), length)
            }
            [other, ..] => (Some(Self::Symbol(other)), 1),
        }
    }
}

fn is_letter(byte: u8) -> bool {
    byte.is_ascii_alphabetic() || byte == b'_' || !byte.is_ascii()
}

/// Returns the length of `sql` up to the end of its first line.
fn line(sql: &[u8]) -> usize {
    memchr::memchr2(b'\n', b'\r', sql).unwrap_or(sql.len())
}

/// Returns the length of the string that `sql` begins with. A string goes on, with the same
/// escapes, in another that only whitespace with a line break parts from it.
fn string(sql: &[u8], backslashes: bool) -> usize {
    let mut end = quoted(sql, backslashes);
    let (mut at, mut has_break) = (end, false);
    loop {
        match sql[at..] {
            [b'\n' | b'\r', ..] => (at, has_break) = (at + 1, true),
            [b' ' | b'\t'..=b'\r', ..] => at += 1,
            [b'-', b'-', ..] => at += line(&sql[at..]),
            [b'\'', ..] if has_break => {
                end = at + quoted(&sql[at..], backslashes);
                (at, has_break) = (end, false);
            }
            _ => return end,
        }
    }
}

/// Returns the length of the quoted text that `sql` begins with.
fn quoted(sql: &[u8], backslashes: bool) -> usize {
    let (quote, mut at) = (sql.first(), 1);
    while let Some(byte) = sql.get(at) {
        let closes = Some(byte) == quote;
        if closes && sql.get(at + 1) != quote {
            return at + 1;
        }
        at += 1 + usize::from(closes || backslashes && *byte == b'\\');
    }
    sql.len()
}

/// Returns the length of the comment that `sql` begins with, if it ends. Comments nest.
fn comment(sql: &[u8]) -> Option<usize> {
    let (mut depth, mut at) = (1_usize, 2);
    while let Some(pair) = sql.get(at..at + 2) {
        match pair {
            b"*/" if depth == 1 => return Some(at + 2),
            b"*/" => (depth, at) = (depth - 1, at + 2),
            b"/*" => (depth, at) = (depth + 1, at + 2),
            _ => at += 1,
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    const SQL: &str = r#"A$1 'b;''' E'\';' "C;" /* /* ; */ ; */ $x$ ; $$ $x$ -- ;
        $1; $$;$$"#;

    #[test]
    fn strings_and_comments_hide_what_they_hold() {
        let tokens: Vec<_> = Token::split(SQL.as_bytes(), Dialect::default()).collect();
        let texts: Vec<_> = tokens.iter().map(|(_, at)| &SQL[at.clone()]).collect();
        let expected = r#"A$1|'b;'''|E'\';'|"C;"|$x$ ; $$ $x$|$|1|;|$$;$$"#;
        assert_eq!(texts.join("|"), expected);
        assert_eq!(tokens[0].0.word(), Some("a$1"));
        assert_eq!(tokens[3].0.name(), Some("C;"));
    }

    #[test]
    fn the_sessions_settings_decide_where_a_string_ends() {
        let count = |sql: &[u8], standard_conforming_strings, encoding| {
            let dialect = Dialect {
                standard_conforming_strings,
                client_encoding: Encoding::from_name(encoding).unwrap(),
            };
            Token::split(sql, dialect).count()
        };
        assert_eq!(count(br"'a\' b ''", true, "UTF8"), 3);
        assert_eq!(count(br"'a\' b '", false, "UTF8"), 1);
        assert_eq!(count(b"E'\x95\\' b ''", true, "SJIS"), 3);
        assert_eq!(count(b"E'\x95\\' b '", true, "LATIN1"), 1);
        assert_eq!(count(b"E'a' -- more\n '\\' b '", true, "UTF8"), 1);
    }

    #[test]
    fn text_that_is_cut_anywhere_gives_tokens_within_it() {
        for end in 0..SQL.len() {
            let mut tokens = Token::split(&SQL.as_bytes()[..end], Dialect::default());
            assert!(tokens.all(|(_, at)| at.end <= end));
        }
    }
}
