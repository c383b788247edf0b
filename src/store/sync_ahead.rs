//! Syncing files on another thread, so that the decoder need not stand still while the next
//! checkpoint syncs them.

use std::path::PathBuf;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use parking_lot::Mutex;

use super::disk;

/// Each file takes a descriptor until all are synced.
const MOST_FILES: usize = 8;

/// The sync that runs beside a writer, if there is one. The kernel may report a failed write to
/// this sync alone, so no later one counts until this one has been finished.
#[derive(Clone, Default)]
pub(super) struct SyncAhead(Arc<Mutex<Option<JoinHandle<disk::Result<()>>>>>);

impl SyncAhead {
    /// Takes on the first of `paths`, and leaves the rest. It takes none while the last sync runs,
    /// or if no thread can be had.
    pub fn take(&self, paths: &mut Vec<PathBuf>) -> disk::Result<()> {
        if self.0.lock().as_ref().is_some_and(|it| !it.is_finished()) {
            return Ok(());
        }
        self.finish()?;
        // They are opened here, since only the writer's task waits out a shortage of descriptors.
        let (count, mut files) = (paths.len().min(MOST_FILES), Vec::new());
        for path in &paths[..count] {
            files.extend(disk::unless_missing(disk::open(path))?.map(|file| (file, path.clone())));
        }
        let sync = move || (files.iter()).try_for_each(|(file, path)| disk::sync(file, path));
        if let Ok(thread) = thread::Builder::new().spawn(sync) {
            *self.0.lock() = Some(thread);
            paths.drain(..count);
        }
        Ok(())
    }

    pub fn finish(&self) -> disk::Result<()> {
        match self.0.lock().take().map(JoinHandle::join) {
            None => Ok(()),
            Some(outcome) => outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
        }
    }
}
