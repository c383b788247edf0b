//! A table at the target that holds a source's rows as text, on their way to the real one.

use std::fmt;

use super::mapping::TableMapping;
use super::scope::ScopedTable;
use super::standby::{CopyPlan, CopyReader};
use crate::apply::{ApplySession, TargetTable, list, literal, printed, quote, reshape};
use crate::datum::Encoding;
use crate::targets::halt::{Halt, Result};

/// This many values as text fit a page, since long ones go out of line. The rest share an array.
const WIDEST: usize = 200;

/// It has the `ctid` and `xmin` of each row at the source.
#[derive(Clone, Copy)]
pub struct Stage(pub i64);

impl Stage {
    pub async fn create(self, target: &ApplySession, plan: &CopyPlan) -> Result<()> {
        let width = plan.definition.columns.len();
        let columns: String = (0..width.min(WIDEST))
            .map(|n| format!(", c{n} text"))
            .collect();
        let more = if width > WIDEST { ", more text[]" } else { "" };
        let sql = format!(
            "CREATE TABLE {self} (row_id tid, row_xmin text{columns}{more}) WITH (autovacuum_enabled = off)"
        );
        Ok(target.script(&sql).await?)
    }

    /// Adds the rows that meet `condition`, which travel in `encoding`. The table must be locked.
    pub async fn fill(
        self,
        standby: &CopyReader,
        target: &ApplySession,
        plan: &CopyPlan,
        condition: &str,
        encoding: Encoding,
    ) -> Result<()> {
        let mut columns: Vec<_> = plan
            .definition
            .columns
            .iter()
            .map(|it| quote(&it.name))
            .collect();
        if columns.len() > WIDEST {
            let more = list(columns.drain(WIDEST..).map(|it| printed(&it)));
            columns.push(format!("ARRAY[{more}]"));
        }
        let columns = list(
            ["ctid".to_owned(), "xmin".to_owned()]
                .into_iter()
                .chain(columns),
        );
        let query = format!("SELECT {columns} FROM {} AND {condition}", plan.rows());
        let options = format!("ENCODING '{}'", encoding.name());
        (standby.copy_into(target, &query, &self.to_string(), &options)).await
    }

    /// Inserts the rows into the mapping's `table`, and returns how many they are.
    pub async fn insert_into(
        self,
        session: &ApplySession,
        table: &TargetTable,
        (mapping, definition): (&TableMapping, &ScopedTable),
        source_column: Option<(&str, &str)>,
    ) -> Result<u64> {
        let mut values = Vec::new();
        if let Some((name, value)) = source_column {
            values.push((table.require(name)?, literal(value)));
        }
        for (n, it) in definition.columns.iter().enumerate() {
            let column = table.require(mapping.columns.get(&it.name).unwrap_or(&it.name))?;
            let text = n
                .checked_sub(WIDEST)
                .map_or(format!("c{n}"), |n| format!("more[{}]", n + 1));
            let text = reshape(
                &text,
                it.data_type.as_ref().unwrap_or(&column.data_type),
                &column.data_type,
            );
            values.push((column, format!("{text}::{}", column.cast_type)));
        }
        let is_checked = values.iter().any(|it| it.0.generated);
        let inserted = session
            .execute(&table.insert_checked(values, &self.to_string()), &[])
            .await?;
        match is_checked && inserted < session.execute(&format!("SELECT FROM {self}"), &[]).await? {
            true => Err(Halt::from(table.computed_otherwise())),
            false => Ok(inserted),
        }
    }
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "waltee.stage_{}", self.0)
    }
}
