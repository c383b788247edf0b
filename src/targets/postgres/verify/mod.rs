//! Comparing a source's tables at its standby with the target's.
//!
//! The feed is held while a `round` takes an exact snapshot at the standby, and a snapshot of the
//! target at the same position. Then the feed goes on, and each `table` is read from both. Its rows
//! are summed into `digests` of ranges, and only the ranges that differ are read again, to `narrow`
//! them down to rows. A `repair` replaces just those. The outcomes are kept as `checks`.

mod checks;
mod digests;
mod large_objects;
mod narrow;
mod repair;
mod report;
mod round;
mod run;
mod schedule;
mod side;
mod table;

pub(super) use checks::load as load_checks;
pub use report::{Finding, RowDifference, TableOutcome, VerifyRequest};
pub(super) use round::Round;
pub use run::run;
pub(super) use schedule::run as run_on_schedule;
