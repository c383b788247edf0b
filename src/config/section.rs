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

/// In a value of `[defaults]`, this stands for the name of each source.
const SOURCE_NAME: &str = "{source}";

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
    /// The keys that a source takes from `[defaults]` unless it has them itself, and its name.
    defaults: Option<(&'a DeTable<'a>, &'a str)>,
}

impl<'a> Section<'a> {
    pub fn root(file: ConfigFile<'a>, root: &'a Spanned<DeTable<'a>>) -> Self {
        Self {
            file,
            entries: root.get_ref(),
            span: 0..0,
            title: "the file".into(),
            defaults: None,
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
        self.get(key, |value| parse(&self.named(key, text(value)?)))
    }

    /// Reads a list of strings, or a single one.
    pub fn list<T>(&self, key: &str, parse: impl Fn(&str) -> Result<T>) -> Result<Option<Vec<T>>> {
        let parse = |value: &DeValue| parse(&self.named(key, text(value)?));
        self.get(key, |value| match value.as_array() {
            Some(items) => (items.iter().map(|it| parse(it.get_ref()))).collect(),
            None => Ok(vec![parse(value)?]),
        })
    }

    /// Reads a list of strings in which spaces count.
    pub fn words(&self, key: &str) -> Result<Option<Vec<String>>> {
        let shape = || {
            anyhow!(
                "write the program and each argument in quotes of its own, as [\"/bin/to-jms\", \"--queue\", \"tran\"]; no shell reads it"
            )
        };
        self.get(key, |value| {
            let items = value.as_array().ok_or_else(shape)?.iter();
            items
                .map(|it| it.get_ref().as_str().map(Into::into).ok_or_else(shape))
                .collect()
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

    /// Returns the table `[key]`.
    pub fn table(&self, key: &str) -> Result<Option<Self>> {
        let span = self.entries.get(key).map(Spanned::span).unwrap_or_default();
        self.get(key, |value| {
            let shape = || anyhow!("write it as a heading, [{key}], with its keys below");
            Ok(Self {
                file: self.file,
                entries: value.as_table().ok_or_else(shape)?,
                span: span.clone(),
                title: format!("[{key}]"),
                defaults: None,
            })
        })
    }

    /// Has the section of the source `name` take the keys that it lacks from `defaults`.
    pub fn inherit(&mut self, defaults: &Self, name: &'a str) {
        self.defaults = Some((defaults.entries, name));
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
                    defaults: None,
                };
                Ok((name.get_ref().as_ref(), section))
            });
            tables.collect::<Result<Vec<_>>>()
        })?;
        let mut tables = tables.unwrap_or_default();
        tables.sort_by_key(|(_, section)| section.span.start);
        Ok(tables)
    }

    /// Returns each key with its value in one spelling, which may hold a password.
    pub fn canonical(&self) -> Vec<(&'a str, String)> {
        let defaults = self.defaults.iter().flat_map(|(table, _)| table.iter());
        let inherited = defaults.filter(|(key, _)| self.inherits(key.get_ref()).is_some());
        let spelt = self.entries.iter().chain(inherited).map(|(key, value)| {
            let key: &str = key.get_ref();
            (key, self.named(key, spell(value.get_ref())))
        });
        spelt.collect()
    }

    /// Returns the defaults and the source's name, if `key` is to be looked for there.
    fn inherits(&self, key: &str) -> Option<(&'a DeTable<'a>, &'a str)> {
        self.defaults.filter(|_| self.entries.get(key).is_none())
    }

    /// Puts the source's name into a value that comes from the defaults.
    fn named(&self, key: &str, value: String) -> String {
        match self.inherits(key) {
            Some((_, name)) => value.replace(SOURCE_NAME, name),
            None => value,
        }
    }

    fn get<T>(&self, key: &str, read: impl Fn(&'a DeValue<'a>) -> Result<T>) -> Result<Option<T>> {
        let (entries, whose) = match self.inherits(key) {
            Some((defaults, _)) => (defaults, format!(" for {}", self.title)),
            None => (self.entries, String::new()),
        };
        let read = |value: &'a Spanned<DeValue<'a>>| {
            let problem = |error| format!("{key}{whose}: {error:#}");
            read(value.get_ref()).map_err(|error| self.file.error(&value.span(), problem(error)))
        };
        entries.get(key).map(read).transpose()
    }
}

fn spell_table(section: &DeTable) -> String {
    let entries = section.iter();
    let spelt = entries.map(|(key, it)| format!("{:?}={}", key.get_ref(), spell(it.get_ref())));
    let mut spelt: Vec<_> = spelt.collect();
    spelt.sort();
    format!("{{{}}}", spelt.join(","))
}

/// The parser bounds how deep values nest.
fn spell(value: &DeValue) -> String {
    match value {
        DeValue::Table(section) => spell_table(section),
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
