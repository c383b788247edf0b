//! Copying a source's large objects, beside the stream. The feed is held for one range at a time.

use std::time::Duration;

use tracing::info;

use crate::targets::PostgresConfig;
use crate::targets::halt::Result;
use crate::targets::postgres::large_objects::PageRange;
use crate::targets::postgres::verify::Round;
use crate::targets::worker::Pair;

/// That is 64 MiB at most.
const PAGES_PER_RANGE: i64 = 32 << 10;

/// Waits until a copy is due, copies one range, and returns how long to pause.
pub async fn copy_large_objects(pair: &Pair, config: &PostgresConfig) -> Result<Duration> {
    // A copy of tables may hold the feed for long, so it goes first.
    (pair.wait_until_streaming(|it| it.copies_large_objects && it.copying.is_none())).await;
    let (round, _held) = Round::open(pair, config).await?;
    let (state, mut next) = (round.state(), None);
    if let Some(start) = state.next_large_object_page().await? {
        let sql = "SELECT loid, pageno FROM pg_largeobject WHERE (loid, pageno) >= ($1, $2) ORDER BY 1, 2 OFFSET $3 LIMIT 1";
        let end = (round
            .standby
            .query(sql, &[&start.0, &start.1, &PAGES_PER_RANGE]))
        .await?
        .pop();
        next = end.map(|row| (row.get(0), row.get(1)));
        (state.replace_large_objects(&round.standby, &[PageRange { start, end: next }])).await?;
        state.set_next_large_object_page(next).await?;
    }
    round.target.script("COMMIT").await?;
    if next.is_none() {
        let show_due = |is_due| (pair.status).send_modify(|it| it.copies_large_objects = is_due);
        show_due(false);
        // An operator may have asked for a new copy in the moment before.
        match state.next_large_object_page().await {
            Ok(None) => info!("the large objects are consistent at {}", round.position.lsn),
            _ => show_due(true),
        }
    }
    Ok(Duration::ZERO)
}
