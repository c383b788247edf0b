//! How one definition of a table is published: as which table, which operations, columns and rows.

use std::sync::Arc;

use super::message::{MessageWriter, Tuples};
use super::settings::Settings;
use crate::change::{
    Actions, Column, Database, Generated, Listing, Publication, Row, Table, TableKind, WithResidue,
};
use crate::datum::BinaryForm;
use crate::format::Introduction;
use crate::format::errors::{self, Result};
use crate::format::row_filter::{Compiler, Expr, Refusal};
use crate::names::utf8;
use crate::wal::{Lsn, Major, Oid, feature};
use crate::wire::{SqlError, SqlState};

/// The plan by which a table's changes are sent.
pub struct PublishPlan {
    pub actions: Actions,
    /// The table that changes are sent as: the table itself, or one above it.
    pub target: Arc<Table>,
    /// For each column that is sent, its index in a row, and its form if it is sent in binary.
    pub columns: Vec<(usize, Option<BinaryForm>)>,
    /// Whether every row is sent, just as it is stored.
    pub is_verbatim: bool,
    pub introduction: Arc<Introduction>,
    /// The round of introductions in which that was last sent, or zero.
    pub introduced_in: u64,
    /// For inserts, updates and deletes: the filters of which a row must pass one, if any.
    filters: [Vec<Expr>; 3],
}

impl PublishPlan {
    /// Returns `None` if nothing of the table is published.
    pub fn new(
        table: &Arc<Table>,
        database: &Database,
        settings: &Settings,
        writer: MessageWriter,
    ) -> Result<Option<Self>> {
        if table.kind == TableKind::MaterializedView || table.oid < Oid::FIRST_USER {
            return Ok(None);
        }
        let mut actions = Actions::default();
        let mut reaching = Vec::new();
        for publication in subscribed(table, database, settings)? {
            if let Some(height) = height(table, publication) {
                actions.insert |= publication.actions.insert;
                actions.update |= publication.actions.update;
                actions.delete |= publication.actions.delete;
                actions.truncate |= publication.actions.truncate;
                reaching.push((height, publication));
            }
        }
        if actions == Actions::default() {
            return Ok(None);
        }

        // The highest table wins, and only the publications that chose it shape its rows.
        let top = reaching.iter().map(|it| it.0).max().unwrap_or(0);
        let target = (0..top).fold(table, |table, _| table.parent.as_ref().unwrap_or(table));
        let has_rows = actions.insert || actions.update || actions.delete;
        let shaping: Vec<_> = (reaching.iter())
            .filter_map(|&(height, publication)| (has_rows && height == top).then_some(publication))
            .collect();

        let selection = Selection::agreed(target, &shaping, settings.major)?;
        let place = |column: &Column| table.columns.iter().position(|own| own.name == column.name);
        let columns: Vec<_> = selection.of(target).filter_map(place).collect();
        let form = |index: usize| {
            let form = table.binary_forms.get(&table.columns[index].number);
            form.filter(|_| settings.binary).cloned()
        };
        let compiler = Compiler {
            owner: target,
            table,
            database,
            major: settings.major,
        };
        let filters = |wanted| row_filters(&compiler, &shaping, wanted);
        let filters = [
            filters(|on| on.insert)?,
            filters(|on| on.update)?,
            filters(|on| on.delete)?,
        ];
        let describe = |table| writer.describe(table, &selection.of(table).collect::<Vec<_>>());
        let own = (top > 0).then(|| describe(table));
        Ok(Some(Self {
            actions,
            target: Arc::clone(target),
            is_verbatim: writer.0.is_copy()
                && !settings.binary
                && columns.iter().copied().eq(0..table.columns.len())
                && filters.iter().all(Vec::is_empty),
            introduction: Arc::new(Introduction {
                table: Arc::clone(table),
                target: target.oid,
                descriptions: [describe(target)?, own.transpose()?.unwrap_or_default()],
            }),
            introduced_in: 0,
            columns: columns.into_iter().map(|at| (at, form(at))).collect(),
            filters,
        }))
    }

    /// Returns the Relation message of `target`.
    pub fn relation(&self) -> &Vec<u8> {
        (self.introduction.descriptions[0].last())
            .expect("a description ends with its Relation message")
    }

    /// Returns what the row filters leave of a change. To the client, a row that is updated into
    /// the filter is new, and one that is updated out of it is gone.
    pub fn filter<'a>(
        &self,
        rows: Tuples<&Row<'a>>,
        table: &Table,
        lsn: Lsn,
    ) -> Result<Option<Tuples<Vec<WithResidue<'a>>>>> {
        let [inserts, updates, deletes] = &self.filters;
        let passes = |filters: &[Expr], row: &[WithResidue]| -> Result<bool> {
            for filter in filters {
                let row: Vec<_> = row.iter().map(|it| it.0).collect();
                let passed = filter.passes(&row).map_err(|Refusal(cause)| {
                    errors::unsupported(format!(
                        "cannot apply the row filter to a change of table {table} at {lsn}: it reads {cause}"
                    ))
                });
                if passed? {
                    return Ok(true);
                }
            }
            Ok(filters.is_empty())
        };
        let values = |row: &Row<'a>| row.with_residues().collect::<Vec<_>>();
        let passing = |filters, row: Vec<_>| passes(filters, &row).map(|it| it.then_some(row));
        Ok(match rows {
            Tuples::Insert(new) => passing(inserts, values(new))?.map(Tuples::Insert),
            Tuples::Delete(old) => passing(deletes, values(old))?.map(Tuples::Delete),
            Tuples::Update(None, new) => {
                passing(updates, values(new))?.map(|new| Tuples::Update(None, new))
            }
            Tuples::Update(Some(old), new) => {
                let filled = new.filled_with_residues(*old).collect();
                match (passing(updates, values(old))?, passing(updates, filled)?) {
                    (Some(old), Some(_)) => Some(Tuples::Update(Some(old), values(new))),
                    (Some(old), None) => Some(Tuples::Delete(old)),
                    (None, filled) => filled.map(Tuples::Insert),
                }
            }
        })
    }
}

/// Returns the publications that the client named, as they stood at the change.
fn subscribed<'a>(
    table: &'a Table,
    database: &Database,
    settings: &Settings,
) -> Result<Vec<&'a Publication>> {
    let mut found = Vec::new();
    for name in &settings.publications {
        let named = |it: &&Publication| utf8(&it.name, database.encoding) == *name;
        match table.publications.iter().find(named) {
            Some(publication) => found.push(publication),
            None if settings.major.has(feature::SKIPS_MISSING_PUBLICATIONS) => {
                tracing::warn!(
                    "skipped publication \"{name}\", which did not exist at a change of table {table}"
                );
            }
            None => {
                let message = format!(
                    "publication \"{name}\" does not exist as of a change to table {table}; check \
                     the name, or start the stream after the publication was created"
                );
                return Err(SqlError::new(SqlState::UNDEFINED_OBJECT, message));
            }
        }
    }
    Ok(found)
}

/// Returns how many levels above `table` `publication` sends its changes as, if it sends them.
fn height(table: &Table, publication: &Publication) -> Option<usize> {
    let covers =
        |table: &Table| covers_wholly(table, publication) || listing(table, publication).is_some();
    let covered = table.lineage().enumerate().filter(|(_, it)| covers(it));
    let (highest, _) = covered.last()?;
    match publication.via_partition_root {
        true => Some(highest),
        false => (table.kind != TableKind::Partitioned).then_some(0),
    }
}

fn covers_wholly(table: &Table, publication: &Publication) -> bool {
    publication.all_tables || table.schema_listings.contains(&publication.oid)
}

fn listing<'a>(table: &'a Table, publication: &Publication) -> Option<&'a Listing> {
    (table.listings.iter()).find(|listing| listing.publication == publication.oid)
}

/// Returns the row filters for one operation. There are none if any of its publications has none.
fn row_filters(
    compiler: &Compiler,
    publications: &[&Publication],
    wanted: fn(Actions) -> bool,
) -> Result<Vec<Expr>> {
    let target = compiler.owner;
    let trees: Option<Vec<_>> = (publications.iter())
        .filter(|publication| wanted(publication.actions))
        .map(|publication| {
            let tree = listing(target, publication)?.filter.as_ref()?;
            (!covers_wholly(target, publication)).then_some((publication, tree))
        })
        .collect();
    let compile = |(publication, tree): (&&Publication, &Vec<u8>)| {
        compiler.compile(tree).map_err(|Refusal(what)| {
            errors::unsupported(format!(
                "waltee cannot evaluate the row filter of publication \"{}\" on table {target}: it \
                 uses {what}; subscribe to a publication whose filter has only comparisons, AND, \
                 OR, NOT, IS, IN and LIKE",
                publication.name
            ))
        })
    };
    trees.into_iter().flatten().map(compile).collect()
}

/// Which columns are published.
#[derive(Clone, Copy)]
enum Selection<'a> {
    Listed(&'a [i16]),
    /// All but the generated ones, and the stored generated ones too if this is true.
    Unlisted(bool),
}

impl<'a> Selection<'a> {
    /// Returns the selection of `publications`. They must agree, since a client has one
    /// description of a table.
    fn agreed(target: &'a Table, publications: &[&Publication], major: Major) -> Result<Self> {
        let mut agreed: Option<Self> = None;
        for publication in publications {
            let list = listing(target, publication).and_then(|listing| listing.columns.as_deref());
            // Before 18, a list of every column that the table ever had counts as no list.
            let ever = target.columns.last().map(|last| last.number as usize);
            let complete = |list: &[i16]| {
                !major.has(feature::LITERAL_COLUMN_LISTS) && ever == Some(list.len())
            };
            let own = match list {
                Some(list) if !complete(list) => Self::Listed(list),
                _ => Self::Unlisted(publication.generated_columns),
            };
            if agreed.is_some_and(|other| !other.of(target).eq(own.of(target))) {
                let what = match (agreed, own) {
                    (Some(Self::Unlisted(_)), Self::Unlisted(_)) => {
                        "values of publish_generated_columns"
                    }
                    _ => "column lists",
                };
                return Err(errors::unsupported(format!(
                    "cannot use different {what} for table \"{target}\" in different publications"
                )));
            }
            if !matches!(agreed, Some(Self::Listed(_))) {
                agreed = Some(own);
            }
        }
        Ok(agreed.unwrap_or(Self::Unlisted(false)))
    }

    /// Returns the selected columns. PostgreSQL applies a list by number, even to a partition whose
    /// columns are numbered otherwise than those of the table that has the list.
    fn of(self, table: &Table) -> impl Iterator<Item = &Column> {
        (table.columns.iter()).filter(move |column| match (self, column.generated) {
            (Self::Listed(numbers), _) => numbers.contains(&column.number),
            (_, None) => true,
            (Self::Unlisted(stored_generated), Some(Generated::Stored)) => stored_generated,
            (_, Some(Generated::Virtual)) => false,
        })
    }
}
