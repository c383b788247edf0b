//! Waiting for a turn to copy, where `max_copies` limits how many of a target's sources do so at once.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::round::CopyRound;
use crate::targets::halt::Result;
use crate::targets::postgres::standby::{self, CopyReader};
use crate::targets::status::Copying;

/// Leave to copy, which passes to the next source when it is dropped.
pub struct Turn {
    _permit: Option<OwnedSemaphorePermit>,
}

impl CopyRound {
    /// Waits in line, and shows meanwhile how much there is to copy.
    pub async fn turn(&self, turns: Arc<Semaphore>) -> Turn {
        if let Ok(permit) = turns.clone().try_acquire_owned() {
            return Turn {
                _permit: Some(permit),
            };
        }
        let (tables, total) = match self.size().await {
            // A round that only lists the tables needs no turn.
            Ok((0, _)) => return Turn { _permit: None },
            // The round itself reports what is wrong with the standby.
            size => size.unwrap_or_default(),
        };
        let queued = Copying {
            tables,
            total,
            is_queued: true,
            ..Copying::default()
        };
        (self.status).send_modify(|status| status.copying = Some(queued));
        let permit = turns.acquire_owned().await.ok();
        (self.status).send_modify(|it| it.copying.iter_mut().for_each(|it| it.is_queued = false));
        Turn { _permit: permit }
    }

    /// Returns the number and the size of the tables that are to be copied.
    async fn size(&self) -> Result<(usize, u64)> {
        let Some(standby) = &self.source.standby else {
            return Ok((0, 0));
        };
        let reader = CopyReader::open(standby, &self.database).await?;
        let listed = standby::tables(&reader, &self.layout.scope).await?;
        let wanted = listed.iter().filter(|it| self.wants(it.oid));
        let oids: Vec<_> = wanted.map(|it| it.oid.0).collect();
        let sql = "SELECT coalesce(sum(pg_relation_size(it)), 0)::int8 FROM unnest($1::oid[]) it";
        let size: i64 = reader.query_one(sql, &[&oids]).await?.get(0);
        Ok((oids.len(), size.unsigned_abs()))
    }
}
