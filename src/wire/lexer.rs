//! SQL text to tokens: enough to find names and the ends of statements, and no grammar.

use std::ops::Range;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Token {
    /// A keyword or a bare name, in lower case.
    Word(String),
    /// A name in double quotes.
    Quoted(String),
    /// Any other single byte: a parenthesis, a comma, a digit, part of an operator.
    Symbol(u8),
    /// A string of any kind.
    Text,
}

impl Token {
    /// Returns the tokens of `sql`, with where each lies. What is left open runs to the end.
    pub fn split(sql: &[u8]) -> impl Iterator<Item = (Self, Range<usize>)> {
        let mut at = 0;
        std::iter::from_fn(move || {
            while let Some(rest @ [_, ..]) = sql.get(at..) {
                let (token, length) = Self::first(rest);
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

    fn first(sql: &[u8]) -> (Option<Self>, usize) {
        let run = |from: usize, of: fn(u8) -> bool| {
            from + sql.iter().skip(from).take_while(|&&byte| of(byte)).count()
        };
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        match *sql {
            [] => (None, 0),
            [b' ' | b'\t'..=b'\r', ..] => (None, 1),
            [b'-', b'-', ..] => (None, run(2, |byte| byte != b'\n' && byte != b'\r')),
            [b'/', b'*', ..] => (None, comment(sql)),
            [b'\'', ..] => (Some(Self::Text), quoted(sql, false)),
            [b'e' | b'E', b'\'', ..] => (Some(Self::Text), 1 + quoted(&sql[1..], true)),
            [b'"', ..] => {
                let length = quoted(sql, false);
                let name = text(sql.get(1..length - 1).unwrap_or_default());
                (Some(Self::Quoted(name)), length)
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

/// Returns the length of the comment that `sql` begins with. Comments nest.
fn comment(sql: &[u8]) -> usize {
    let (mut depth, mut at) = (1_usize, 2);
    while let Some(pair) = sql.get(at..at + 2) {
        match pair {
            b"*/" if depth == 1 => return at + 2,
            b"*/" => (depth, at) = (depth - 1, at + 2),
            b"/*" => (depth, at) = (depth + 1, at + 2),
            _ => at += 1,
        }
    }
    sql.len()
}

#[cfg(test)]
mod tests {
    use super::*;

    const SQL: &str = r#"A$1 'b;''' E'\';' "C;" /* /* ; */ ; */ $x$ ; $$ $x$ -- ;
        $1; $$;$$"#;

    #[test]
    fn strings_and_comments_hide_what_they_hold() {
        let tokens: Vec<_> = Token::split(SQL.as_bytes()).collect();
        let texts: Vec<_> = tokens.iter().map(|(_, at)| &SQL[at.clone()]).collect();
        let expected = r#"A$1|'b;'''|E'\';'|"C;"|$x$ ; $$ $x$|$|1|;|$$;$$"#;
        assert_eq!(texts.join("|"), expected);
        assert_eq!(tokens[0].0.word(), Some("a$1"));
        assert_eq!(tokens[3].0.name(), Some("C;"));
    }

    #[test]
    fn text_that_is_cut_anywhere_gives_tokens_within_it() {
        for end in 0..SQL.len() {
            let mut tokens = Token::split(&SQL.as_bytes()[..end]);
            assert!(tokens.all(|(_, at)| at.end <= end));
        }
    }
}
