//! A query as statements, and a statement as its tokens.

use std::ops::{Range, RangeInclusive};

use crate::wire::{Dialect, Token};

/// One statement. An index beyond either end reads as no token, so callers may look around freely.
pub struct Tokens<'a> {
    /// The whole query.
    pub sql: &'a [u8],
    /// It is never empty.
    list: Vec<(Token, Range<usize>)>,
}

impl<'a> Tokens<'a> {
    /// Returns the statements of a query. As in psql, a semicolon ends none within parentheses or
    /// within the `BEGIN ATOMIC` of a routine.
    pub fn of_statements(sql: &'a [u8], dialect: Dialect) -> impl Iterator<Item = Self> {
        let mut rest = Token::split(sql, dialect).peekable();
        let next = move || {
            rest.peek()?;
            let mut this = Self {
                sql,
                list: Vec::new(),
            };
            let (mut parentheses, mut blocks) = (0_usize, 0_usize);
            for (token, at) in rest.by_ref() {
                match (&token, token.word().unwrap_or_default()) {
                    (Token::Symbol(b';'), _) if parentheses + blocks == 0 => break,
                    (Token::Symbol(b'('), _) => parentheses += 1,
                    (Token::Symbol(b')'), _) => parentheses = parentheses.saturating_sub(1),
                    (_, "atomic") if this.begins_routine_body() => blocks += 1,
                    (_, "case") if blocks > 0 => blocks += 1,
                    (_, "end") => blocks = blocks.saturating_sub(1),
                    _ => {}
                }
                this.list.push((token, at));
            }
            Some(this)
        };
        std::iter::from_fn(next).filter(|it| !it.list.is_empty())
    }

    pub fn indexes(&self) -> Range<usize> {
        0..self.list.len()
    }

    /// Returns where some of the tokens lie in the query.
    pub fn span(&self, tokens: RangeInclusive<usize>) -> Range<usize> {
        let at = |index: usize| &self.list[index.min(self.list.len() - 1)].1;
        at(*tokens.start()).start..at(*tokens.end()).end
    }

    /// Returns the text of some of the tokens, with what lies between them.
    pub fn text(&self, tokens: RangeInclusive<usize>) -> &'a [u8] {
        &self.sql[self.span(tokens)]
    }

    pub fn whole(&self) -> &'a [u8] {
        self.text(0..=usize::MAX)
    }

    /// Returns the keyword or bare name at `index`, or nothing.
    pub fn word(&self, index: usize) -> &str {
        self.get(index).and_then(Token::word).unwrap_or_default()
    }

    /// Returns the name at `index`, quoted or not, or nothing.
    pub fn name(&self, index: usize) -> &str {
        self.get(index).and_then(Token::name).unwrap_or_default()
    }

    pub fn is(&self, index: usize, symbol: u8) -> bool {
        self.get(index) == Some(&Token::Symbol(symbol))
    }

    /// Returns whether the word at `index` is one of `words`, which are parted by spaces.
    pub fn is_among(&self, index: usize, words: &str) -> bool {
        among(words, self.word(index))
    }

    /// Returns the index after `words`, if they stand at `index` in that order.
    pub fn after(&self, index: usize, words: &str) -> Option<usize> {
        let step = |at: usize, word| (self.word(at) == word).then_some(at + 1);
        words.split(' ').try_fold(index, step)
    }

    /// Returns the index at which `words` first stand in that order.
    pub fn find(&self, words: &str) -> Option<usize> {
        self.indexes().find(|&at| self.after(at, words).is_some())
    }

    /// Returns whether the statement has one of `names`.
    pub fn mentions(&self, names: &str) -> bool {
        self.indexes().any(|at| among(names, self.name(at)))
    }

    /// Returns the index of the last part of the name, qualified or not, that starts at `index`.
    pub fn end_of_name(&self, mut index: usize) -> Option<usize> {
        while !self.name(index).is_empty() && self.is(index + 1, b'.') {
            index += 2;
        }
        (!self.name(index).is_empty()).then_some(index)
    }

    /// Returns whether `text`, in any case, is all that the plain string at `index` holds.
    pub fn is_string(&self, index: usize, text: &str) -> bool {
        self.get(index) == Some(&Token::Text)
            && matches!(self.text(index..=index), [b'\'', held @ .., b'\''] if held.eq_ignore_ascii_case(text.as_bytes()))
    }

    /// Returns the indexes of the tokens that are in no parentheses.
    pub fn outermost(&self) -> impl Iterator<Item = usize> {
        let mut depth = 0_usize;
        self.indexes().filter(move |&at| {
            depth += usize::from(self.is(at, b'('));
            let is_outermost = depth == 0;
            depth = depth.saturating_sub(usize::from(self.is(at, b')')));
            is_outermost
        })
    }

    fn get(&self, index: usize) -> Option<&Token> {
        self.list.get(index).map(|it| &it.0)
    }

    fn begins_routine_body(&self) -> bool {
        self.word(0) == "create" && self.word(self.list.len() - 1) == "begin"
    }
}

/// Returns whether `word` is one of `words`, which are parted by spaces.
pub fn among(words: &str, word: &str) -> bool {
    !word.is_empty() && words.split(' ').any(|it| it == word)
}
