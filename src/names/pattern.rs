//! The syntax of a name, and how it compares with real ones.

use std::fmt;
use std::ops::RangeInclusive;

use anyhow::{Result, ensure};

use crate::text::one_line;

/// A schema, and a name in it.
pub type QualifiedName = (String, String);

/// The schema and name of a table, then those of the partitioned tables above it. What is said
/// of any of them holds for the table.
pub type Lineage = [QualifiedName];

/// Deeper than any partitioning, and so a bound on parents that are in a loop.
pub(super) const DEEPEST: usize = 64;

/// A name in parts with dots between them. Case counts, with or without double quotes. In a name
/// of several parts, `*` stands for any characters.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pattern {
    text: String,
    parts: Vec<String>,
}

/// How close a pattern is to a real name. The closest sorts first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Likeness {
    Exact,
    /// They differ only in case, quotes, outer spaces, or the qualifiers that one of them lacks.
    OtherSpelling,
    /// They are this many edits apart.
    Different(usize),
}

impl Likeness {
    pub fn is_same_name(self) -> bool {
        self <= Self::OtherSpelling
    }
}

/// A pattern that matches no real name. It displays as the end of "there is no table ...".
#[derive(Debug)]
pub struct Unmatched {
    text: String,
    /// The nearest real name as [`spell`] writes it, if there are any.
    pub nearest: Option<(Likeness, String)>,
}

impl Pattern {
    /// Reads `schema.table`.
    pub fn of_tables(text: &str) -> Result<Self> {
        Self::parse(text, 2..=2, "\"public.cases\" or \"public.*\"")
    }

    /// Reads `[schema.]table`. Without a schema it matches in all.
    pub fn of_tables_anywhere(text: &str) -> Result<Self> {
        let mut this = Self::parse(text, 1..=2, "\"cases\" or \"public.case*\"")?;
        if this.parts.len() == 1 {
            this.parts.insert(0, "*".into());
        }
        Ok(this)
    }

    /// Reads `schema.table` or `schema.*`.
    pub fn of_table_or_schema(text: &str) -> Result<Self> {
        let this = Self::of_tables(text)?;
        let stars = usize::from(this.last() == "*");
        this.with_stars(stars)
    }

    /// Reads `schema.table.column`.
    pub fn of_columns(text: &str) -> Result<Self> {
        Self::parse(text, 3..=3, "\"public.cases.status\" or \"*.*.case_no\"")
    }

    /// Reads `schema.table` or `schema.table.column`, with no wildcard.
    pub fn of_table_or_column(text: &str) -> Result<Self> {
        Self::parse(text, 2..=3, "\"public.sealed\" or \"public.party.ssn\"")?.with_stars(0)
    }

    /// Reads `[schema.]type`, with no wildcard.
    pub fn of_type(text: &str) -> Result<Self> {
        Self::parse(text, 1..=2, "\"cube\" or \"public.cube\"")?.with_stars(0)
    }

    /// Reads a name of one part, such as a database's. Its dots and stars are its own.
    pub fn of_name(text: &str) -> Self {
        Self::new(text, vec![unquote(text.trim(), '"')])
    }

    /// Reads an entry that was checked before it was stored.
    pub fn of_stored(text: &str) -> Self {
        Self::new(text, split(text).unwrap_or_default())
    }

    /// Returns the pattern as it was written.
    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn part_count(&self) -> usize {
        self.parts.len()
    }

    /// Returns the last part, without quotes: the column, in a pattern for columns.
    pub fn last(&self) -> &str {
        self.parts.last().map_or("", String::as_str)
    }

    /// Returns what a matching name reads as when its parts are joined by dots, as `concat_ws`
    /// joins them. It is for comparing in SQL, and takes no account of wildcards.
    pub fn joined_forms(&self) -> Vec<String> {
        let mut forms = vec![self.text.clone(), self.to_string()];
        forms.dedup();
        forms
    }

    /// Whether the pattern names `name`. It also names what it spells character for character.
    pub fn matches(&self, name: &[impl AsRef<str>]) -> bool {
        let name: Vec<_> = name.iter().map(AsRef::as_ref).collect();
        let by_parts = match &self.parts[..] {
            [part] => name == [part],
            parts => parts.len() == name.len() && parts.iter().zip(&name).all(|(a, b)| fits(a, b)),
        };
        by_parts || self.text == name.join(".")
    }

    pub fn matches_table(&self, table: &Lineage) -> bool {
        (table.iter()).any(|(schema, name)| self.matches(&[schema, name]))
    }

    pub fn matches_column(&self, table: &Lineage, column: &str) -> bool {
        (table.iter()).any(|(schema, name)| self.matches(&[schema, name, column]))
    }

    /// Whether the first two parts name the table, whatever column follows them.
    pub fn is_about(&self, table: &Lineage) -> bool {
        let fit = |schema, name| matches!(&self.parts[..], [a, b, ..] if fits(a, schema) && fits(b, name));
        table.iter().any(|(schema, name)| fit(schema, name))
    }

    /// Whether the last part names `column`.
    pub fn fits_column(&self, column: &str) -> bool {
        fits(self.last(), column)
    }

    /// Returns the likeness of a pattern for columns to a table, whatever its last part is.
    pub fn table_likeness(&self, (schema, name): &QualifiedName) -> Likeness {
        self.likeness(&[schema, name, self.last()])
    }

    pub fn likeness(&self, name: &[impl AsRef<str>]) -> Likeness {
        let loose = |part: &str| part.trim_matches([' ', '"', '\'', '`']).to_lowercase();
        let pairs = self.parts.iter().rev().zip(name.iter().rev());
        let pairs = pairs.map(|(own, real)| (loose(own), loose(real.as_ref())));
        let differing = pairs.filter(|(own, real)| !fits(own, real));
        match differing.map(|(a, b)| strsim::osa_distance(&a, &b)).sum() {
            _ if self.matches(name) => Likeness::Exact,
            0 => Likeness::OtherSpelling,
            edits => Likeness::Different(edits),
        }
    }

    /// Returns the first of the `real` names that the pattern matches, or else tells the nearest.
    pub fn find<S: AsRef<str>, N: AsRef<[S]>>(
        &self,
        real: impl IntoIterator<Item = N>,
    ) -> Result<N, Unmatched> {
        let rated = real.into_iter().map(|it| (self.likeness(it.as_ref()), it));
        match rated.min_by_key(|(likeness, _)| *likeness) {
            Some((Likeness::Exact, name)) => Ok(name),
            nearest => Err(Unmatched {
                text: self.text.clone(),
                nearest: nearest.map(|(likeness, name)| (likeness, spell(name.as_ref()))),
            }),
        }
    }

    fn new(text: &str, parts: Vec<String>) -> Self {
        let text = text.to_owned();
        Self { text, parts }
    }

    /// An error does not quote `text`, since that of a configuration file may hold a password.
    fn parse(text: &str, count: RangeInclusive<usize>, example: &str) -> Result<Self> {
        let parts = split(text).unwrap_or_default();
        ensure!(
            count.contains(&parts.len()) && !parts.iter().any(String::is_empty),
            "write names such as {example}, with double quotes around a part that holds a dot"
        );
        Ok(Self::new(text, parts))
    }

    fn with_stars(self, allowed: usize) -> Result<Self> {
        let stars = self.text.matches('*').count();
        ensure!(
            stars == allowed,
            "patterns are not supported; list each name"
        );
        Ok(self)
    }
}

impl fmt::Display for Pattern {
    /// Writes the parts without quotes. A PostgreSQL target stores this text.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.parts.join("."))
    }
}

impl fmt::Display for Unmatched {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = &self.text;
        let line = match &self.nearest {
            Some((Likeness::OtherSpelling, name)) => format!("{text}; write it as {name}"),
            Some((_, name)) => format!("{text}; the nearest name is {name}"),
            None => text.clone(),
        };
        f.write_str(&one_line(line))
    }
}

/// Writes a real name so that a [`Pattern`] reads it back.
pub fn spell(name: &[impl AsRef<str>]) -> String {
    let part = |part: &str| match part.contains(['.', '"']) || part.trim() != part {
        true => format!("\"{}\"", part.replace('"', "\"\"")),
        false => part.to_owned(),
    };
    let parts: Vec<_> = name.iter().map(|it| part(it.as_ref())).collect();
    parts.join(".")
}

/// Returns what `text` holds if it is in quotes as in SQL, and otherwise all of it.
pub fn unquote(text: &str, quote: char) -> String {
    let inside = (text.strip_prefix(quote)).and_then(|rest| rest.strip_suffix(quote));
    let (one, two) = (quote.to_string(), quote.to_string().repeat(2));
    inside.map_or(text.to_owned(), |inside| inside.replace(&two, &one))
}

/// Returns `None` if a part starts with a quote that is not closed.
fn split(text: &str) -> Option<Vec<String>> {
    let (mut parts, mut quoted) = (vec![String::new()], false);
    let mut characters = text.chars().peekable();
    while let Some(character) = characters.next() {
        match character {
            '"' if quoted && characters.next_if_eq(&'"').is_some() => parts.last_mut()?.push('"'),
            '"' => quoted = !quoted,
            '.' if !quoted => parts.push(String::new()),
            other => parts.last_mut()?.push(other),
        }
    }
    if quoted {
        // A lone quote further on in a part belongs to the name.
        let plain = |part: &str| (!part.starts_with('"')).then(|| part.to_owned());
        return text.split('.').map(plain).collect();
    }
    Some(parts)
}

fn fits(pattern: &str, name: &str) -> bool {
    let Some((head, rest)) = pattern.split_once('*') else {
        return pattern == name;
    };
    let (middle, tail) = rest.rsplit_once('*').unwrap_or(("", rest));
    let between = name.strip_prefix(head).and_then(|it| it.strip_suffix(tail));
    let skip = |left, piece| Some(str::split_once(left, piece)?.1);
    between.is_some_and(|between| middle.split('*').try_fold(between, skip).is_some())
}

#[cfg(test)]
mod tests {
    use super::Likeness::*;
    use super::*;

    #[test]
    fn a_name_matches_or_is_another_spelling_or_differs() {
        for (pattern, name, expected) in [
            ("public.*", &["public", "cases"][..], Exact),
            ("public.*", &["publics", "cases"], Different(1)),
            ("*.case*_20*", &["a", "cases_2024"], Exact),
            ("*.ab*ba", &["a", "aba"], Different(2)),
            ("\"a.b\".\"c\"\"d\"", &["a.b", "c\"d"], Exact),
            ("public.Party", &["public", "Party"], Exact),
            ("public.a.b", &["public", "a.b"], Exact),
            ("public.a\"b", &["public", "a\"b"], Exact),
            ("public.\"a\"", &["public", "\"a\""], Exact),
            ("public.Cases", &["public", "cases"], OtherSpelling),
            ("public . 'cases'", &["public", "cases"], OtherSpelling),
            ("party.ssn", &["public", "party", "ssn"], OtherSpelling),
            ("courts.public.party", &["public", "party"], OtherSpelling),
        ] {
            let found = Pattern::of_stored(pattern).likeness(name);
            assert_eq!(found, expected, "{pattern}");
            assert!(Pattern::of_stored(&spell(name)).matches(name), "{name:?}");
        }
        for text in ["cases", "a.b.c", "a.", "\"a.b"] {
            assert!(Pattern::of_tables(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_star_stands_only_for_all_of_a_schemas_tables() {
        for text in ["public.cases", "audit.*"] {
            assert_eq!(Pattern::of_table_or_schema(text).unwrap().to_string(), text);
        }
        for text in "cases * .* *.* *.cases public.case* a.b.*".split(' ') {
            assert!(Pattern::of_table_or_schema(text).is_err(), "{text}");
        }
    }
}
