//! Under `copy = false`, following a table whose first event is not a change to a row.

use super::editor::LayoutEditor;
use super::tables::Arrival;
use crate::change::{SchemaChange, SchemaEvent, Table};
use crate::datum::Encoding;
use crate::names::utf8;
use crate::targets::halt::Result;
use crate::targets::postgres::mapping::TableMapping;
use crate::targets::postgres::stored::TableState;

const ANCESTORS: &str = "SELECT pn.nspname::text, p.relname::text
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace,
        pg_partition_ancestors(c.oid) WITH ORDINALITY a (relid, depth)
        JOIN pg_class p ON p.oid = a.relid JOIN pg_namespace pn ON pn.oid = p.relnamespace
    WHERE n.nspname = $1 AND c.relname = $2 AND a.depth > 1 ORDER BY a.depth";

const KEY: &str = "SELECT a.attname::text FROM pg_index i JOIN pg_attribute a ON a.attrelid = i.indrelid
    WHERE i.indrelid = $1 AND i.indisprimary AND a.attnum = ANY ((i.indkey::int2[])[0:i.indnkeyatts - 1])";

impl LayoutEditor<'_> {
    /// Unlike a row's table, a truncated one still has the columns that the filter leaves out.
    pub async fn adopt_truncated(&mut self, table: &Table, encoding: Encoding) -> Result<()> {
        let mut definition = self.scope.define(table, encoding);
        let (names, key) = (
            self.scope.names(table.oid, &definition.lineage),
            &definition.key,
        );
        (definition.columns)
            .retain(|it| self.scope.keeps(&names, &it.name, key.contains(&it.name)));
        self.follow_table(&definition, Arrival::Adopted).await
    }

    /// An event does not describe its table, so the target's is taken to be as that was before.
    /// If the target has none, it has no rows that the event could concern.
    pub(super) async fn adopt_altered(
        &mut self,
        event: &SchemaEvent,
        encoding: Encoding,
    ) -> Result<()> {
        let (schema, name) = match &event.change {
            // A type is altered for every table that has it, and none of their rows need be here.
            change if change.alters_type() && !event.details.reprinted => return Ok(()),
            SchemaChange::TableRenamed {
                old_schema,
                old_name,
            } => (old_schema, old_name),
            _ => (&event.schema, &event.name),
        };
        let name = (utf8(schema, encoding), utf8(name, encoding));
        let ancestors = self.session.query(ANCESTORS, &[&name.0, &name.1]).await?;
        let mut lineage = vec![name.clone()];
        lineage.extend(ancestors.iter().map(|row| (row.get(0), row.get(1))));
        if !self.scope.selects(event.table, &lineage) {
            return Ok(());
        }
        let former = |it: &&TableMapping| !it.state.is_followed() && it.lineage[0] == name;
        let former = self.tables.values().find(former).cloned();
        let target_name = match &former {
            // What is at the target under that name is another table.
            Some(former) if former.state == TableState::Dropped => return Ok(()),
            Some(former) => former.target.clone(),
            None => name.clone(),
        };
        // A name that this source's other tables use is a parent's, or has passed to one of them.
        let is_taken = |it: &TableMapping| {
            it.state.is_followed() && (it.target == target_name || it.lineage[1..].contains(&name))
        };
        let is_free = !self.tables.values().any(is_taken);
        let target = self.describe(&target_name).await?;
        let Some(target) = target.filter(|it| is_free && (it.partitioned || !it.has_children))
        else {
            return Ok(());
        };
        self.check_sharing(&target_name).await?;

        let is_source_column = |name: &String| self.config.source_column.as_ref() == Some(name);
        let mut key = self.session.texts(KEY, &[&target.oid]).await?;
        key.retain(|it| !is_source_column(it));
        let known = self.scope.names(event.table, &lineage);
        let names = (target.columns.iter().map(|it| &it.name))
            .filter(|&it| !is_source_column(it) && self.scope.keeps(&known, it, key.contains(it)));
        let (columns, key) = match former {
            Some(former) => (former.columns, former.key),
            None => (names.map(|it| (it.clone(), it.clone())).collect(), key),
        };
        let filter = self.scope.row_settings(event.table, &lineage);
        let mut table =
            TableMapping::new(event.table, TableState::Consistent, lineage.clone(), filter);
        (table.target, table.columns, table.key) = (target_name, columns, key);
        (table.details.placed, table.details.holds_rows) = (lineage, true);
        if let SchemaChange::ColumnRenamed { old_name, column } = &event.change
            && table.columns.contains_key(&utf8(old_name, encoding))
        {
            // The source cannot have had both.
            table.columns.remove(&utf8(column, encoding));
        }
        self.save(&table).await
    }
}
