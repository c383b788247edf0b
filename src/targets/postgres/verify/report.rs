//! What a comparison is asked, and what it tells. `waltee target verify --json` prints these.

use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use crate::targets::Verdict;

#[derive(Clone, Serialize, Deserialize)]
pub struct VerifyRequest {
    pub target: String,
    /// Only this table and its partitions, as `schema.name`.
    pub table: Option<String>,
    pub repair: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Finding {
    /// So many `tables` are `done`, and so many `rows` of the next are read.
    Progress {
        table: String,
        done: usize,
        tables: usize,
        rows: u64,
    },
    Missing(RowDifference),
    Extra(RowDifference),
    Different(RowDifference),
    Table(TableOutcome),
}

#[derive(Serialize, Deserialize)]
pub struct RowDifference {
    pub table: String,
    /// The key's columns and their values. Without a key, the start of each value of the row.
    pub key: serde_json::Map<String, serde_json::Value>,
    /// The columns that differ.
    pub columns: Vec<String>,
    /// More than one only if the rows are the same in every column.
    pub count: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct TableOutcome {
    pub table: String,
    pub verdict: Verdict,
    /// Where it was compared.
    pub position: String,
    /// The rows at the source.
    pub rows: u64,
    /// The rows that are missing, extra or different.
    pub differences: u64,
    /// The differences that a repair has removed.
    pub repaired: u64,
    /// Why the verdict is unknown, or what is wrong beyond single rows.
    pub problem: Option<String>,
}

/// Where the findings go, if anyone reads them.
#[derive(Clone, Default)]
pub struct Reporter {
    pub findings: Option<mpsc::Sender<Finding>>,
    pub table: String,
    pub done: usize,
    pub tables: usize,
}

impl Reporter {
    pub async fn send(&self, finding: Finding) {
        if let Some(findings) = &self.findings {
            drop(findings.send(finding).await);
        }
    }

    pub fn progress(&self, rows: u64) {
        if let Some(findings) = &self.findings {
            let (table, done, tables) = (self.table.clone(), self.done, self.tables);
            drop(findings.try_send(Finding::Progress {
                table,
                done,
                tables,
                rows,
            }));
        }
    }
}
