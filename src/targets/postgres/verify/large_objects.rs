//! Comparing a source's large objects, as the rows of one more table.

use std::collections::BTreeMap;

use futures_util::future::try_join;
use tokio_postgres::Row;

use super::report::{Finding, Reporter, RowDifference, TableOutcome};
use super::round::Round;
use crate::apply::{Params, SnapshotTable};
use crate::targets::Verdict;
use crate::targets::halt::Result;
use crate::targets::postgres::large_objects::PageRange;
use crate::targets::postgres::standby::ListedTable;

/// So many objects are read from each side at a time, or repaired while the feed is held.
const GROUP: usize = 1000;
const DIGEST: &str =
    "sha256(coalesce(string_agg(int4send(pageno) || sha256(data), '' ORDER BY pageno), ''))";

/// Returns `None` if the source has rewritten `pg_largeobject` since the snapshot.
pub async fn compare(
    round: &Round<'_>,
    listed: &ListedTable,
    repair: bool,
    reporter: &Reporter,
) -> Result<Option<TableOutcome>> {
    let mut outcome = TableOutcome::unknown(
        round,
        &listed.lineage[0],
        "it is stale until it has been copied",
    );
    if round.state().next_large_object_page().await?.is_some() {
        return Ok(Some(outcome));
    }
    let (mut after, mut differing) = (0, Vec::new());
    loop {
        let Some([source, target]) = digests_after(round, after).await? else {
            return Ok(None);
        };
        // Beyond the last of a full group, nothing is known of that side yet.
        let full = [&source, &target]
            .into_iter()
            .filter(|it| it.len() == GROUP);
        let last = full.filter_map(|it| it.keys().last().copied()).min();
        let range = ..=last.unwrap_or(u32::MAX);
        let extra = target.range(range).filter(|it| !source.contains_key(it.0));
        for (&oid, _) in source.range(range).chain(extra) {
            let finding = match (source.get(&oid), target.get(&oid)) {
                (ours, theirs) if ours == theirs => continue,
                (_, None) => Finding::Missing,
                (None, _) => Finding::Extra,
                _ => Finding::Different,
            };
            let difference = RowDifference {
                table: outcome.table.clone(),
                key: [("loid".to_owned(), oid.to_string().into())]
                    .into_iter()
                    .collect(),
                columns: Vec::new(),
                count: 1,
            };
            reporter.send(finding(difference)).await;
            differing.push(PageRange::of_object(oid));
        }
        outcome.rows += source.range(range).count() as u64;
        reporter.progress(outcome.rows);
        let Some(last) = last else { break };
        after = last;
    }
    for group in differing.chunks(GROUP).filter(|_| repair) {
        let (round, _held) = Round::open(round.pair, round.config).await?;
        round
            .state()
            .replace_large_objects(&round.standby, group)
            .await?;
        round.target.script("COMMIT").await?;
    }
    (outcome.differences, outcome.problem) = (differing.len() as u64, None);
    outcome.verdict = match differing.is_empty() {
        true => Verdict::Equal,
        false => Verdict::Different,
    };
    Ok(Some(outcome))
}

/// An object that is not whole has no digest.
type Digests = BTreeMap<u32, Option<Vec<u8>>>;

/// Returns the next objects of the source and of the target.
async fn digests_after(round: &Round<'_>, oid: u32) -> Result<Option<[Digests; 2]>> {
    let at_source = format!(
        "SELECT oid, (SELECT {DIGEST} FROM pg_largeobject WHERE loid = m.oid) \
        FROM pg_largeobject_metadata m WHERE oid > $1 ORDER BY 1 LIMIT {GROUP}"
    );
    let at_target = format!(
        "SELECT oid, (SELECT {DIGEST} FROM waltee.large_object_pages p \
            WHERE (p.target, p.source, p.oid) = (o.target, o.source, o.oid) HAVING o.whole) \
        FROM waltee.large_objects o WHERE target = $1 AND source = $2 AND oid > $3 ORDER BY 1 LIMIT {GROUP}"
    );
    if !round
        .standby
        .lock(&SnapshotTable::of_large_objects())
        .await?
    {
        return Ok(None);
    }
    let (state, params): (_, &Params) = (round.state(), &[&oid]);
    let (source, target) = try_join(
        round.standby.query(&at_source, params),
        state.query(&at_target, params),
    )
    .await?;
    round.standby.unlock().await?;
    let digests = |rows: Vec<Row>| rows.iter().map(|row| (row.get(0), row.get(1))).collect();
    Ok(Some([source, target].map(digests)))
}
