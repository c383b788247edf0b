//! The sections of the TOML file, read key by key so that each error has its line.
//!
//! An error never quotes a value or a line of the file, which may hold a password.

use std::ops::Range;
use std::path::Path;

use anyhow::{Error, Result, anyhow, ensure};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

/// Characters that word processors and web pages put in place of spaces and quotes.
const LOOKALIKES: [char; 5] = ['\u{a0}', '‘', '’', '“', '”'];

/// The text of a config file.
#[derive(Clone, Copy)]
pub struct ConfigFile<'a> {
    pub path: &'a Path,
    pub text: &'a str,
}

impl<'a> ConfigFile<'a> {
    pub fn parse(self) -> Result<Spanned<DeTable<'a>>> {
        DeTable::parse(self.text).map_err(|error| {
            let span = error.span().unwrap_or_default();
            let line = self.text.lines().nth(self.line(&span) - 1);
            let problem = match line.unwrap_or_default() {
                line if line.contains(LOOKALIKES) => {
                    "it has a curly quote or a no-break space; type it again".to_owned()
                }
                _ => error.message().replace('\n', "; "),
            };
            self.error(&span, problem)
        })
    }

    fn line(self, span: &Range<usize>) -> usize {
        let before = self.text.bytes().take(span.start);
        1 + before.filter(|&byte| byte == b'\n').count()
    }

    fn error(self, span: &Range<usize>, problem: impl std::fmt::Display) -> Error {
        let line = self.line(span);
        anyhow!("{}, line {line}: {problem}", self.path.display())
    }
}

pub struct Section<'a> {
    file: ConfigFile<'a>,
    entries: &'a DeTable<'a>,
    span: Range<usize>,
    /// What messages call it, such as `source "dane"`.
    title: String,
}

impl<'a> Section<'a> {
    pub fn root(file: ConfigFile<'a>, root: &'a Spanned<DeTable<'a>>) -> Self {
        Self {
            file,
            entries: root.get_ref(),
            span: 0..0,
            title: "the file".into(),
        }
    }

    /// Refuses any key that is not `known`. The keys in `misplaced` belong `elsewhere`.
    pub fn expect(&self, known: &[&str], misplaced: &[&str], elsewhere: &str) -> Result<()> {
        let unknown = (self.entries.keys()).filter(|key| !known.contains(&key.get_ref().as_ref()));
        let Some(key) = unknown.min_by_key(|key| key.span().start) else {
            return Ok(());
        };
        let name: &str = key.get_ref();
        let distance = |known: &&&str| strsim::damerau_levenshtein(known, &name.to_lowercase());
        let advice = match known.iter().min_by_key(distance) {
            _ if misplaced.contains(&name) => format!("it belongs {elsewhere}"),
            Some(closest) if distance(&closest) <= 2 => format!("did you mean \"{closest}\"?"),
            _ => format!("the keys here are {}", known.join(", ")),
        };
        let problem = format!("unknown key {name:?}; {advice}");
        Err(self.file.error(&key.span(), problem))
    }

    /// Returns an error about the section as a whole.
    pub fn error(&self, problem: impl std::fmt::Display) -> Error {
        self.file.error(&self.span, problem)
    }

    pub fn lacks(&self, key: &str) -> Error {
        self.error(format!("{} needs the key \"{key}\"", self.title))
    }

    pub fn required<T>(&self, key: &str, parse: impl Fn(&str) -> Result<T>) -> Result<T> {
        self.text(key, parse)?.ok_or_else(|| self.lacks(key))
    }

    /// Reads a key that takes one of two words, and returns whether it is the `other`.
    pub fn either(&self, key: &str, default: &str, other: &str) -> Result<bool> {
        let read = |text: &str| {
            ensure!(
                text == default || text == other,
                "choose \"{default}\" or \"{other}\""
            );
            Ok(text == other)
        };
        Ok(self.text(key, read)?.unwrap_or_default())
    }

    pub fn flag(&self, key: &str) -> Result<Option<bool>> {
        let unquoted = || anyhow!("write true or false, without quotes");
        self.get(key, |value| value.as_bool().ok_or_else(unquoted))
    }

    /// Reads a string, or the digits of an integer, with `parse`.
    pub fn text<T>(&self, key: &str, parse: impl Fn(&str) -> Result<T>) -> Result<Option<T>> {
        self.get(key, |value| parse(&text(value)?))
    }

    /// Reads a list of strings, or a single one.
    pub fn list<T>(&self, key: &str, parse: impl Fn(&str) -> Result<T>) -> Result<Option<Vec<T>>> {
        self.get(key, |value| match value.as_array() {
            Some(items) => (items.iter().map(|it| parse(&text(it.get_ref())?))).collect(),
            None => Ok(vec![parse(&text(value)?)?]),
        })
    }

    /// Reads a table whose every entry is a value or a list of them. Spaces in the values count.
    pub fn lists<T>(
        &self,
        key: &str,
        parse: impl Fn(&str, Vec<String>) -> Result<T>,
    ) -> Result<Vec<T>> {
        let shape =
            || anyhow!("write it as {{ \"public.cases.status\" = [\"open\", \"closed\"] }}");
        let exact = |value: &DeValue| match value {
            DeValue::String(text) => Ok(text.to_string()),
            DeValue::Boolean(truth) => Ok(if *truth { "t" } else { "f" }.to_owned()),
            DeValue::Table(_) => Err(shape()),
            other => text(other),
        };
        let entries = self.get(key, |value| {
            let entries = value.as_table().ok_or_else(shape)?.iter();
            let entries = entries.map(|(name, value)| {
                let values = match value.get_ref().as_array() {
                    Some(items) => items.iter().map(|it| exact(it.get_ref())).collect(),
                    None => exact(value.get_ref()).map(|value| vec![value]),
                };
                parse(name.get_ref(), values?)
            });
            entries.collect()
        })?;
        Ok(entries.unwrap_or_default())
    }

    /// Returns the tables `[key.NAME]` with their names, in the order of the file.
    pub fn tables(&self, key: &str) -> Result<Vec<(&'a str, Self)>> {
        let shape = || anyhow!("each needs a heading with its name, such as [{key}.dane]");
        let tables = self.get(key, |value| {
            let entries = value.as_table().ok_or_else(shape)?.iter();
            let tables = entries.map(|(name, value)| {
                let section = Self {
                    file: self.file,
                    entries: value.get_ref().as_table().ok_or_else(shape)?,
                    span: name.span(),
                    title: format!("{} \"{}\"", key.trim_end_matches('s'), name.get_ref()),
                };
                Ok((name.get_ref().as_ref(), section))
            });
            tables.collect::<Result<Vec<_>>>()
        })?;
        let mut tables = tables.unwrap_or_default();
        tables.sort_by_key(|(_, section)| section.span.start);
        Ok(tables)
    }

    /// Returns the section without the key `except` in one spelling, which may hold a password.
    pub fn canonical(&self, except: &str) -> String {
        spell_table(self.entries, Some(except))
    }

    fn get<T>(&self, key: &str, read: impl Fn(&'a DeValue<'a>) -> Result<T>) -> Result<Option<T>> {
        let read = |value: &'a Spanned<DeValue<'a>>| {
            let located = |error| self.file.error(&value.span(), format!("{key}: {error:#}"));
            read(value.get_ref()).map_err(located)
        };
        self.entries.get(key).map(read).transpose()
    }
}

fn spell_table(section: &DeTable, except: Option<&str>) -> String {
    let entries = (section.iter()).filter(|(key, _)| Some(key.get_ref().as_ref()) != except);
    let spelt = entries.map(|(key, it)| format!("{:?}={}", key.get_ref(), spell(it.get_ref())));
    let mut spelt: Vec<_> = spelt.collect();
    spelt.sort();
    format!("{{{}}}", spelt.join(","))
}

/// The parser bounds how deep values nest.
fn spell(value: &DeValue) -> String {
    match value {
        DeValue::Table(section) => spell_table(section, None),
        DeValue::Array(items) => {
            let items: Vec<_> = items.iter().map(|it| spell(it.get_ref())).collect();
            format!("[{}]", items.join(","))
        }
        plain => format!("{plain:?}"),
    }
}

fn text(value: &DeValue) -> Result<String> {
    match value {
        DeValue::String(text) => Ok(text.trim().to_owned()),
        DeValue::Integer(number) => Ok(number.to_string()),
        other => Err(anyhow!(
            "expected text in quotes, found {}",
            other.type_str()
        )),
    }
}
