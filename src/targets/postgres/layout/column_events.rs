//! What a schema event about one column does to a mapping, and at the target.

use super::editor::{LayoutEditor, require_table};
use crate::apply::{literal, quote, reshape, transfer_encoding};
use crate::change::DataType;
use crate::datum::{Conversion, Encoding, write_hex};
use crate::targets::halt::{Halt, Result};
use crate::targets::postgres::mapping::TableMapping;
use crate::targets::postgres::scope::ScopedColumn;
use crate::targets::postgres::types;

impl LayoutEditor<'_> {
    /// `value` is what the new column reads as in the source's existing rows.
    pub(super) async fn column_added(
        &mut self,
        table: &mut TableMapping,
        column: ScopedColumn,
        value: Option<&[u8]>,
        encoding: Encoding,
    ) -> Result<()> {
        let name = column.name;
        if !table.awaits_copy() && table.columns.values().any(|it| *it == name) {
            self.follow_column_renames(table.oid, Some(&name)).await?;
            table.clone_from(&self.tables[&table.oid]);
        }
        table
            .details
            .types
            .extend(column.data_type.clone().map(|it| (name.clone(), it)));
        if table.awaits_copy() {
            return Ok(());
        }
        // Under `copy = false`, it may have been adopted with the table.
        if table.columns.remove(&name).is_none() {
            self.check_column_name(table, &name)?;
        }
        table.columns.insert(name.clone(), name.clone());
        let target = require_table(self.session, &table.target).await?;
        let is_reused = self.has_values(&target, &name).await?;
        table
            .details
            .retyped
            .extend(is_reused.then(|| name.clone()));
        if self.admit(table, true).await?.is_none() {
            return Ok(());
        }
        self.save(table).await?;
        self.fit_columns(table, std::slice::from_ref(&name)).await?;
        let target = require_table(self.session, &table.target).await?;
        let held = target.require(&name)?;
        match value {
            _ if held.generated => Ok(()),
            Some(value) => {
                let text = text_sql(value, encoding, target.encoding)?;
                let text = reshape(
                    &text,
                    column.data_type.as_ref().unwrap_or(&held.data_type),
                    &held.data_type,
                );
                self.set_own_rows(
                    &target,
                    &name,
                    &format!("{text}::{}", held.cast_type),
                    "true",
                )
                .await
            }
            None if is_reused => self.set_null(&target, &name).await,
            None => Ok(()),
        }
    }

    pub(super) async fn column_dropped(
        &mut self,
        table: &mut TableMapping,
        name: &str,
    ) -> Result<()> {
        table.details.types.remove(name);
        table.details.retyped.remove(name);
        if !table.awaits_copy() {
            let column = table.columns.remove(name);
            self.unsettled
                .dropped_columns
                .extend(column.map(|it| (table.oid, it)));
        }
        if table.key.iter().any(|it| it == name) {
            table.key.clear();
            self.save_key(table).await?;
        }
        Ok(())
    }

    /// `old` is the column's former type, if the event tells.
    pub(super) async fn column_retyped(
        &mut self,
        table: &mut TableMapping,
        column: ScopedColumn,
        old: Option<DataType>,
    ) -> Result<()> {
        let (name, details) = (column.name, &mut table.details);
        if !table.columns.contains_key(&name) && !details.types.contains_key(&name) {
            return Ok(());
        }
        let old = details.types.remove(&name).or(old);
        details
            .types
            .extend(column.data_type.clone().map(|it| (name.clone(), it)));
        details.retyped.insert(name.clone());
        let is_reprinted = (old.zip(column.data_type))
            .is_none_or(|(old, new)| !types::prints_as_before(&old, &new));
        self.refit_column(table, name, is_reprinted).await
    }

    pub(super) async fn type_altered(
        &mut self,
        table: &mut TableMapping,
        column: ScopedColumn,
        is_reprinted: bool,
    ) -> Result<()> {
        let (name, details) = (column.name, &mut table.details);
        let is_kept = table.columns.contains_key(&name) || details.types.contains_key(&name);
        let Some(new) = column.data_type.filter(|_| is_kept && !column.hex) else {
            return Ok(());
        };
        let old = details.types.insert(name.clone(), new.clone());
        // A column that the target keeps as text stays that.
        let target = self.describe(&table.target).await?;
        let held = target
            .as_ref()
            .and_then(|it| it.column(table.target_column(&name)));
        if held.is_some_and(|it| !it.data_type.is_built_in()) {
            table.details.retyped.insert(name.clone());
        }
        let renamed = old.as_ref().and_then(|old| types::renamed_label(old, &new));
        let is_followed = renamed.is_some()
            || (old.as_ref().zip(held))
                .is_some_and(|(old, held)| types::only_gains_fields(old, &new, &held.data_type));
        if let Some(((from, to), held)) = renamed.zip(held) {
            self.rename_label(&held.data_type, from, to).await?;
        }
        self.refit_column(table, name.clone(), is_reprinted && !is_followed)
            .await?;
        if let Some((from, to)) = renamed.filter(|_| !table.awaits_copy()) {
            let (target, column) = (
                require_table(self.session, &table.target).await?,
                &table.columns[&name],
            );
            let condition = format!("{}::text = {}", quote(column), literal(from));
            self.set_own_rows(&target, column, &literal(to), &condition)
                .await?;
        }
        Ok(())
    }

    /// Fits the target to a column's new type. If its values have changed, a copy does that.
    async fn refit_column(
        &mut self,
        table: &mut TableMapping,
        name: String,
        is_reprinted: bool,
    ) -> Result<()> {
        if table.awaits_copy() || self.admit(table, false).await?.is_none() {
            return Ok(());
        }
        if is_reprinted && self.may_have_rows(table).await? {
            table.await_copy();
            return Ok(());
        }
        self.save(table).await?;
        self.fit_columns(table, &[name]).await?;
        self.update_indexes(&table.target).await
    }
}

impl TableMapping {
    /// The target's column keeps its name for now.
    pub(super) fn rename_column(&mut self, old: &str, new: &str) {
        let (columns, details) = (&mut self.columns, &mut self.details);
        columns
            .remove(old)
            .map(|it| columns.insert(new.to_owned(), it));
        details
            .types
            .remove(old)
            .map(|it| details.types.insert(new.to_owned(), it));
        details
            .retyped
            .take(old)
            .map(|_| details.retyped.insert(new.to_owned()));
        (self.key.iter_mut().filter(|it| *it == old)).for_each(|it| *it = new.to_owned());
    }
}

/// Returns SQL for a value's text, which is in the source's encoding.
fn text_sql(value: &[u8], source: Encoding, target: Encoding) -> Result<String> {
    let (encoding, mut hex) = (transfer_encoding(source, target), Vec::new());
    let converted = Conversion::new(source, encoding).and_then(|way| way.convert(value));
    write_hex(
        &converted.map_err(|error| Halt::stop(error, "run waltee target recopy --table"))?,
        &mut hex,
    );
    Ok(format!(
        "convert_from(decode('{}', 'hex'), '{}')",
        String::from_utf8_lossy(&hex),
        encoding.name()
    ))
}
