//! Names of tables and columns in which `*` stands for any characters.

use anyhow::{Result, ensure};

use super::Lineage;

/// Names are as the catalog has them, with no folding of case. A part that holds a dot goes in
/// double quotes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pattern {
    schema: String,
    table: String,
    /// Empty in a pattern for tables.
    pub column: String,
}

impl Pattern {
    pub fn of_tables(text: &str) -> Result<Self> {
        Self::parse(text, 2, "\"public.cases\" or \"public.*\"")
    }

    pub fn of_columns(text: &str) -> Result<Self> {
        Self::parse(text, 3, "\"public.cases.status\" or \"*.*.case_no\"")
    }

    pub fn names(&self, table: &Lineage) -> bool {
        (table.iter()).any(|(schema, name)| fits(&self.schema, schema) && fits(&self.table, name))
    }

    pub fn has_column(&self, name: &str) -> bool {
        fits(&self.column, name)
    }

    fn parse(text: &str, count: usize, example: &str) -> Result<Self> {
        let (mut parts, mut part, mut quoted) = (Vec::new(), String::new(), false);
        let mut characters = text.chars().peekable();
        while let Some(character) = characters.next() {
            match character {
                '"' if quoted && characters.next_if_eq(&'"').is_some() => part.push('"'),
                '"' => quoted = !quoted,
                '.' if !quoted => parts.push(std::mem::take(&mut part)),
                other => part.push(other),
            }
        }
        parts.push(part);
        let sound = !quoted && parts.len() == count && !parts.iter().any(String::is_empty);
        ensure!(sound, "write names such as {example}");
        let mut parts = parts.into_iter();
        let [schema, table, column] = [(); 3].map(|()| parts.next().unwrap_or_default());
        Ok(Self {
            schema,
            table,
            column,
        })
    }
}

impl std::fmt::Display for Pattern {
    /// The tables that it names.
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}.{}", self.schema, self.table)
    }
}

fn fits(pattern: &str, name: &str) -> bool {
    let Some((head, rest)) = pattern.split_once('*') else {
        return pattern == name;
    };
    let (middle, tail) = rest.rsplit_once('*').unwrap_or(("", rest));
    let between = name.strip_prefix(head).and_then(|it| it.strip_suffix(tail));
    between.is_some_and(|between| {
        (middle.split('*'))
            .try_fold(between, |left, piece| Some(left.split_once(piece)?.1))
            .is_some()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_stands_for_any_characters_within_its_part() {
        for (pattern, schema, name, expected) in [
            ("public.*", "public", "cases", true),
            ("public.*", "publics", "cases", false),
            ("*.case*_20*", "a", "cases_2024", true),
            ("*.ab*ba", "a", "aba", false),
            ("public.Cases", "public", "cases", false),
            ("\"a.b\".\"c\"\"d\"", "a.b", "c\"d", true),
        ] {
            let table = [(schema.to_owned(), name.to_owned())];
            let found = Pattern::of_tables(pattern).unwrap().names(&table);
            assert_eq!(found, expected, "{pattern}");
        }
        for text in ["cases", "a.b.c", "a.", "\"a.b"] {
            assert!(Pattern::of_tables(text).is_err(), "{text}");
        }
    }
}
