//! What differs between a mirror and an audit table.

use super::pipeline::{BatchStatements, Pipeline};
use crate::apply::BoundStatement;
use crate::change::{Event, Transaction};
use crate::targets::feed::{Feed, Omission};
use crate::targets::halt::Result;
use crate::targets::slot::FeedPosition;

/// Buffers events, and turns them into statements.
pub trait ApplySink {
    /// Buffers an event. If the event needs a round trip to the target, as every row does under
    /// `one_by_one`, returns `true`: [`Self::apply_deferred`] must then be called next.
    fn push(
        &mut self,
        txn: &Transaction,
        event: &Event,
        ordinal: u64,
        one_by_one: bool,
    ) -> Result<bool>;

    /// Takes note of a transaction or a gap that was skipped, in whole or in part.
    fn skip(&mut self, _: &Transaction, _: &Omission) {}

    async fn apply_deferred(&mut self, pipeline: &mut Pipeline<'_>) -> Result<()>;

    fn buffered_bytes(&self) -> usize;

    /// Returns how many locks it takes to write what is buffered, if that varies.
    fn buffered_locks(&self) -> usize {
        0
    }

    /// Empties the buffer.
    fn take_statements(&mut self, pipeline: &Pipeline) -> Result<BatchStatements>;

    /// Returns a statement that is to commit with the move to this position.
    fn closing_statement(&self, _: FeedPosition) -> Option<BoundStatement> {
        None
    }

    /// Executes what is buffered, in the pipeline's open transaction.
    async fn flush(&mut self, pipeline: &mut Pipeline<'_>) -> Result<()> {
        let statements = self.take_statements(pipeline)?;
        pipeline.run(statements).await
    }

    /// It is called at the end of each source transaction that a commit follows at once.
    async fn end_transaction(&mut self, _: &mut Pipeline<'_>) -> Result<()> {
        Ok(())
    }

    /// Does the work that no event causes, such as copying. It is called when all that the feed
    /// has delivered is committed or in flight.
    async fn maintain(&mut self, _: &mut Feed<'_>, _: &mut Pipeline<'_>) -> Result<()> {
        Ok(())
    }

    /// Waits until [`Self::maintain`] has something new to do. Cancel-safe.
    async fn maintenance_due(&mut self) {
        std::future::pending().await
    }
}
