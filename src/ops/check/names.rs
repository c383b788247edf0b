//! Whether each entry that names a table or a column names one that the primary has.

use anyhow::Result;

use super::{CheckedServer, Findings, quote};
use crate::config::SourceConfig;
use crate::withholding::{INVENTORY_QUERY, parse_inventory};

pub async fn check(
    source: &SourceConfig,
    primary: &CheckedServer,
    findings: &mut Findings,
) -> Result<()> {
    let entries = source.entries(&source.targets);
    let (mut databases, mut unread) = (Vec::new(), Vec::new());
    let query = "SELECT datname::text FROM pg_database WHERE datallowconn ORDER BY 1";
    for row in primary.rows(query, &[]).await? {
        let name: String = row.try_get(0)?;
        if !entries.iter().any(|it| it.applies_to(&name)) {
            continue;
        }
        // waltee itself needs no entry to this database, so a refusal is no finding.
        match source.primary.sql(Some(&name)).await.map(CheckedServer) {
            Ok(server) => {
                let row = server.row(INVENTORY_QUERY, &[]).await?;
                databases.push(parse_inventory(row.try_get(0)?)?);
            }
            Err(_) => unread.push(name),
        }
    }
    for entry in &entries {
        let Some(miss) = entry.miss(&databases) else {
            continue;
        };
        match unread.iter().find(|it| entry.applies_to(it)) {
            Some(name) => findings.warning(
                format!(
                    "{miss}, unless it is in database {}, which is closed to waltee",
                    quote(name)
                ),
                "see what waltee status says of it once waltee runs",
            ),
            None if miss.is_other_spelling() => findings.error(&miss, miss.remedy()),
            None => findings.warning(&miss, miss.remedy()),
        }
    }
    Ok(())
}
