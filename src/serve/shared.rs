//! The parts of a source that its sessions use.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use super::{Primary, Standbys};
use crate::catalog::Directory;
use crate::store::{Profile, Slots, SourceDir, Spool};
use crate::wal::{Lsn, Timeline};
use crate::wire::{SqlError, SqlState};

pub struct Shared {
    pub dir: SourceDir,
    pub profile: watch::Receiver<Profile>,
    pub primary: Arc<dyn Primary>,
    pub spool: Spool,
    pub slots: Slots,
    pub standbys: Standbys,
    /// `None` until the catalog is loaded.
    pub directory: watch::Receiver<Option<Arc<Directory>>>,
    /// The role and password with which waltee logs in to the primary.
    pub own_login: Option<(String, String)>,
    pub exclude: Vec<String>,
    pub hex_types: Vec<String>,
}

impl Shared {
    pub(super) async fn roles(&self, _patience: Duration) -> Option<Arc<Directory>> {
        self.directory.borrow().clone()
    }

    pub(super) fn decoder_failed(&self) -> bool {
        false
    }

    pub(super) fn why_not_decoding(&self) -> String {
        "the catalog is not loaded".into()
    }

    pub(super) async fn catch_up(&self) {}

    pub(super) async fn decoded(&self) -> Result<(Timeline, Lsn), SqlError> {
        Err(SqlError::new(
            SqlState::CANNOT_CONNECT_NOW,
            self.why_not_decoding(),
        ))
    }

    pub(super) async fn consistent_point(&self) -> Result<(Timeline, Lsn), SqlError> {
        self.decoded().await
    }
}
