//! Replacing all of a source's directory in one step.
//!
//! The next directory is built beside the present one, mostly of hard links. That is sound since a
//! file there is either replaced whole, or only grows and is cut back to a checkpoint's length when
//! it is opened. The slots and the link's cache are written in place, and are never linked.
//!
//! Renaming the finished directory to `SOURCE.ready` is what makes the replacement. After a crash,
//! [`SourceDir::finish_replacement`] takes it from there.

use std::fs;
use std::ops::Deref;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::data_dir::SourceDir;
use super::disk::{self, At};

/// A directory beside a source's, which is removed with this value unless it has been put in place.
pub struct Staging(SourceDir);

impl Staging {
    /// Starts an empty directory, in place of what an earlier attempt at `purpose` has left.
    pub fn new(source: &SourceDir, purpose: &str) -> disk::Result<Self> {
        let dir = source.beside(purpose);
        disk::remove_tree(dir.path())?;
        disk::create_dir(dir.path())?;
        Ok(Self(dir))
    }

    /// Links all files of `from`, whatever part has stored them, but those at or under `except`.
    pub fn link(&self, from: &SourceDir, except: &[PathBuf]) -> disk::Result<()> {
        let except = [except, &[from.slots(), from.cache(), from.reserve()]].concat();
        link_tree(from.path(), self.path(), &except)
    }

    /// Links one file or directory of `from`, if it is there.
    pub fn link_part(&self, from: &SourceDir, part: &Path) -> disk::Result<()> {
        let to = (self.path()).join(part.strip_prefix(from.path()).unwrap_or(part));
        let parent = to.parent().unwrap_or(self.path());
        disk::create_dir(parent)?;
        link_tree(part, &to, &[])?;
        disk::sync_dir(parent)
    }

    /// Links what a decoder needs to go on, from a source that may be running. Returns whether
    /// the checkpoints stayed the same meanwhile, and so all the files that they name are here.
    pub fn link_decoded(&self, from: &SourceDir) -> disk::Result<bool> {
        let before = checkpoint_files(from)?;
        // The log is trimmed before the values that it refers to, so those are linked before it.
        for part in [from.checkpoints(), from.toast()] {
            self.link_part(from, &part)?;
        }
        let done = [from.checkpoints(), from.toast()];
        let unwanted = [from.wal(), from.toast_pages(), from.pairing()];
        self.link(from, &[&done[..], &unwanted].concat())?;
        Ok(checkpoint_files(from)? == before && checkpoint_files(self)? == before)
    }

    /// Takes the place of `source`, which stays as [`SourceDir::previous`].
    pub fn replace(self, source: &SourceDir) -> disk::Result<()> {
        disk::sync_dir(self.path())?;
        disk::rename(self.path(), source.beside("ready").path())?;
        source.finish_replacement()
    }
}

impl Deref for Staging {
    type Target = SourceDir;

    fn deref(&self) -> &SourceDir {
        &self.0
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        if let Err(error) = disk::remove_tree(self.path()) {
            tracing::warn!("{error}");
        }
    }
}

impl SourceDir {
    /// Returns the directory as it was before it was last replaced.
    pub fn previous(&self) -> Self {
        self.beside("previous")
    }

    /// Completes a replacement if one is under way, and removes what a crash has left of a
    /// [`Staging`]. Nothing may have the directory open.
    pub fn finish_replacement(&self) -> disk::Result<()> {
        for unfinished in ["next", "spare"] {
            disk::remove_tree(self.beside(unfinished).path())?;
        }
        let ready = self.beside("ready");
        if !ready.path().exists() {
            return Ok(());
        }
        disk::sync_dir(disk::parent(ready.path()))?;
        if self.path().exists() {
            disk::remove_tree(self.previous().path())?;
            disk::rename(self.path(), self.previous().path())?;
        }
        disk::rename(ready.path(), self.path())
    }
}

/// Returns the name and the inode of each checkpoint.
fn checkpoint_files(dir: &SourceDir) -> disk::Result<Vec<(String, Option<u64>)>> {
    let mut names = disk::unless_missing(disk::list(&dir.checkpoints()))?.unwrap_or_default();
    names.retain(|name| !name.ends_with(disk::TEMPORARY));
    let with_inode = |name: String| {
        let file = dir.checkpoints().join(&name).metadata();
        (name, file.ok().map(|it| it.ino()))
    };
    Ok(names.into_iter().map(with_inode).collect())
}

/// Files are trimmed in the order of their names, so going the other way leaves no hole among them.
fn link_tree(from: &Path, to: &Path, except: &[PathBuf]) -> disk::Result<()> {
    if !from.is_dir() {
        return disk::unless_missing(fs::hard_link(from, to).at("link", from)).map(drop);
    }
    disk::create_dir(to)?;
    for name in disk::list(from)?.iter().rev() {
        let path = from.join(name);
        if !except.contains(&path) && !name.ends_with(disk::TEMPORARY) {
            link_tree(&path, &to.join(name), except)?;
        }
    }
    disk::sync_dir(to)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_replacement_is_finished_from_wherever_a_crash_left_it() {
        for has_moved_aside in [false, true] {
            let root = tempfile::tempdir().unwrap();
            let source = SourceDir::new(root.path(), "dane");
            let old = match has_moved_aside {
                true => source.previous(),
                false => source.clone(),
            };
            for (dir, text) in [(&old, "old"), (&source.beside("ready"), "new")] {
                fs::create_dir(dir.path()).unwrap();
                fs::write(dir.path().join("profile"), text).unwrap();
            }
            source.finish_replacement().unwrap();
            source.finish_replacement().unwrap();
            let read = |dir: &SourceDir| fs::read_to_string(dir.path().join("profile")).unwrap();
            assert_eq!([read(&source), read(&source.previous())], ["new", "old"]);
        }
    }
}
