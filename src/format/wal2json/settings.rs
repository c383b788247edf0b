//! The options of wal2json.

use crate::change::{Actions, Table, Transaction};
use crate::datum::Name;
use crate::format::errors::{self, Result};
use crate::format::options::{self, Consumer, PluginOption, PluginOptions, invalid};
use crate::names::utf8;
use crate::wal::Major;
use crate::wire::{SqlError, SqlState};

pub struct Settings {
    pub major: Major,
    pub search_path: Vec<Name>,
    pub version: u8,
    pub include: Include,
    pub numbers_as_strings: bool,
    pub pretty: bool,
    pub chunks: bool,
    pub actions: Actions,
    pub filter_origins: Vec<u32>,
    filter_tables: Vec<TablePattern>,
    add_tables: Vec<TablePattern>,
    filter_prefixes: Vec<String>,
    add_prefixes: Vec<String>,
}

/// The options that start with `include-`.
#[derive(Default)]
pub struct Include {
    pub transaction: bool,
    pub xids: bool,
    pub timestamp: bool,
    pub origin: bool,
    pub lsn: bool,
    pub schemas: bool,
    pub types: bool,
    pub type_oids: bool,
    pub typmod: bool,
    pub domain_data_type: bool,
    pub column_positions: bool,
    pub not_null: bool,
    pub pk: bool,
}

/// A schema and a table, of which `None` matches any.
type TablePattern = [Option<String>; 2];

impl Settings {
    pub fn new(options: &PluginOptions, consumer: &Consumer) -> Result<Self> {
        let mut this = Self {
            major: consumer.major,
            search_path: consumer.search_path.clone(),
            version: 1,
            include: Include {
                transaction: true,
                schemas: true,
                types: true,
                typmod: true,
                ..Include::default()
            },
            numbers_as_strings: false,
            pretty: false,
            chunks: false,
            actions: Actions {
                insert: true,
                update: true,
                delete: true,
                truncate: true,
            },
            filter_origins: Vec::new(),
            filter_tables: Vec::new(),
            add_tables: vec![[None, None]],
            filter_prefixes: Vec::new(),
            add_prefixes: Vec::new(),
        };
        for option in options::each(options) {
            match this.flag(option.name) {
                Some(flag) => *flag = option.boolean(true)?,
                None => this.set(option)?,
            }
        }
        Ok(this)
    }

    pub fn selects(&self, table: &Table, txn: &Transaction) -> bool {
        let names = [&table.schema, &table.name].map(|name| utf8(name, txn.database.encoding));
        let fits =
            |(wanted, name): (&Option<String>, _)| wanted.as_ref().is_none_or(|it| it == name);
        let matches = |pattern: &TablePattern| pattern.iter().zip(&names).all(fits);
        self.add_tables.iter().any(matches) && !self.filter_tables.iter().any(matches)
    }

    pub fn selects_prefix(&self, prefix: &[u8], txn: &Transaction) -> bool {
        let prefix = utf8(prefix, txn.database.encoding);
        !self.filter_prefixes.contains(&prefix)
            && (self.add_prefixes.is_empty() || self.add_prefixes.contains(&prefix))
    }

    fn flag(&mut self, name: &str) -> Option<&mut bool> {
        Some(match name {
            "include-transaction" => &mut self.include.transaction,
            "include-xids" => &mut self.include.xids,
            "include-timestamp" => &mut self.include.timestamp,
            "include-origin" => &mut self.include.origin,
            "include-lsn" => &mut self.include.lsn,
            "include-schemas" => &mut self.include.schemas,
            "include-types" => &mut self.include.types,
            "include-type-oids" => &mut self.include.type_oids,
            "include-typmod" => &mut self.include.typmod,
            "include-domain-data-type" => &mut self.include.domain_data_type,
            "include-column-positions" => &mut self.include.column_positions,
            "include-not-null" => &mut self.include.not_null,
            "include-pk" => &mut self.include.pk,
            "numeric-data-types-as-string" => &mut self.numbers_as_strings,
            "pretty-print" => &mut self.pretty,
            "write-in-chunks" => &mut self.chunks,
            _ => return None,
        })
    }

    fn set(&mut self, option: PluginOption) -> Result {
        let bad = || SqlError::new(SqlState::INVALID_NAME, option.unparsable().message);
        let list = || split(option.value.unwrap_or_default()).ok_or_else(bad);
        let patterns = || -> Result<Vec<_>> {
            (list()?.iter().map(|it| table_pattern(it).ok_or_else(bad))).collect()
        };
        match option.name {
            "format-version" => {
                self.version = match option.value.map(|value| value.trim().parse::<i32>()) {
                    Some(Ok(1)) => 1,
                    Some(Ok(2)) | None => 2,
                    Some(Ok(other)) => {
                        return Err(errors::unsupported(format!(
                            "client sent format_version={other} but only formats 1 and 2 are supported"
                        )));
                    }
                    Some(Err(_)) => return Err(option.unparsable()),
                }
            }
            "actions" if option.value.is_none() => {}
            "actions" => {
                self.actions = Actions::default();
                for action in list()? {
                    *match action.as_str() {
                        "insert" => &mut self.actions.insert,
                        "update" => &mut self.actions.update,
                        "delete" => &mut self.actions.delete,
                        "truncate" => &mut self.actions.truncate,
                        _ => {
                            let value = Some(action.as_str());
                            return Err(PluginOption { value, ..option }.unparsable());
                        }
                    } = true;
                }
            }
            "filter-origins" => {
                for origin in list()? {
                    self.filter_origins.push(origin.parse().map_err(|_| bad())?);
                }
            }
            "filter-tables" => self.filter_tables.extend(patterns()?),
            "add-tables" => self.add_tables = patterns()?,
            "filter-msg-prefixes" => self.filter_prefixes.extend(list()?),
            "add-msg-prefixes" => self.add_prefixes.extend(list()?),
            "include-default" if option.boolean(true)? => {
                return Err(errors::unsupported(
                    "waltee cannot print the expressions of column defaults; leave out the option \"include-default\"",
                ));
            }
            "include-default" => {}
            "include-unchanged-toast" => {
                return Err(invalid(
                    "parameter \"include-unchanged-toast\" was deprecated",
                ));
            }
            _ => return Err(option.unknown()),
        }
        Ok(())
    }
}

/// Returns the entries of a list with commas. A backslash protects a comma or a space, and is kept.
fn split(list: &str) -> Option<Vec<String>> {
    let mut entries = Vec::new();
    let mut rest = list.trim_ascii_start();
    while !rest.is_empty() {
        if !entries.is_empty() {
            rest = rest.strip_prefix(',')?.trim_ascii_start();
        }
        let end = unescaped(rest, |c| c == ',' || c.is_ascii_whitespace());
        let (entry, after) = rest.split_at(end.unwrap_or(rest.len()));
        entries.push((!entry.is_empty()).then(|| entry.to_owned())?);
        rest = after.trim_ascii_start();
    }
    Some(entries)
}

fn table_pattern(entry: &str) -> Option<TablePattern> {
    let dot = unescaped(entry, |c| c == '.')?;
    Some([&entry[..dot], &entry[dot + 1..]].map(|part| {
        let mut characters = part.chars();
        let next = || match characters.next()? {
            '\\' => characters.next(),
            plain => Some(plain),
        };
        (part != "*").then(|| std::iter::from_fn(next).collect())
    }))
}

/// Returns the index of the first `wanted` character that no backslash protects.
fn unescaped(text: &str, wanted: impl Fn(char) -> bool) -> Option<usize> {
    let mut protected = false;
    text.find(|c| {
        let found = !protected && wanted(c);
        protected = !protected && c == '\\';
        found
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_backslash_protects_separators_and_stars() {
        let entries = split(r" *.a\,b , s\.1.\* ").unwrap();
        let patterns: Vec<_> = entries
            .iter()
            .map(|entry| table_pattern(entry).unwrap())
            .collect();
        assert_eq!(
            patterns,
            [
                [None, Some("a,b".into())],
                [Some("s.1".into()), Some("*".into())]
            ]
        );
        assert_eq!(table_pattern("docket"), None);
        assert_eq!(split("a b"), None);
        assert_eq!(split("a,"), None);
    }
}
