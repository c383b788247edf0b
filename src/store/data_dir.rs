//! The data directory: one process at a time, and a subdirectory for each source.

use std::fs::{File, OpenOptions, TryLockError};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use super::disk::{self, At};
use super::stored::{self, ANCESTRY, DATA_DIRECTORY, PROFILE};
use super::{Profile, Spool};
use crate::stored::Stores;

// A source's name has no dot, so it cannot collide with these.
const LOCK_FILE: &str = "waltee.lock";
const FORMAT_FILE: &str = "waltee.format";

/// The TOAST store lies beside the change log, and among the files of a failover's orphans.
pub(super) const TOAST: &str = "toast";

/// The data directory. It is locked from the time that it exists until this is dropped.
pub struct DataDir {
    path: PathBuf,
    lock: Option<File>,
}

impl DataDir {
    /// Locks the directory if waltee has used it before. Nothing is written.
    pub fn inspect(path: &Path) -> Result<Self> {
        let mut dir = Self {
            path: path.to_owned(),
            lock: None,
        };
        let names = match disk::list(path) {
            Err(error) if error.is_missing() => return Ok(dir),
            Err(error) => bail!("{error}; the data directory must be one that this user owns"),
            Ok(names) => names,
        };
        if DATA_DIRECTORY
            .load::<()>(&path.join(FORMAT_FILE))?
            .is_some()
        {
            dir.lock()?;
        } else if let Some(name) = names.iter().find(|name| is_foreign(name)) {
            bail!(
                "{} is not a waltee data directory, and holds \"{name}\"; choose a new or empty directory",
                path.display()
            );
        }
        Ok(dir)
    }

    /// Creates and locks the directory, unless [`Self::inspect`] found it, and marks it as this
    /// version's. Its files are migrated one by one, as they are opened.
    pub fn create(&mut self) -> Result<()> {
        if self.lock.is_none() {
            if let Err(error) = disk::create_dir(&self.path) {
                bail!("{error}; choose a data directory where this user may write");
            }
            self.lock()?;
        }
        let path = self.path.join(FORMAT_FILE);
        if DATA_DIRECTORY.load_with(&path, |version, _| Some(version))?
            != Some(DATA_DIRECTORY.version)
        {
            DATA_DIRECTORY.save(&path, &())?;
        }
        Ok(())
    }

    pub fn source(&self, name: &str) -> SourceDir {
        SourceDir::new(&self.path, name)
    }

    fn lock(&mut self) -> Result<()> {
        let path = self.path.join(LOCK_FILE);
        let mut options = OpenOptions::new();
        options.write(true).create(true).truncate(false).mode(0o600);
        let file = match options.open(&path).at("open", &path) {
            Ok(file) => file,
            Err(error) => bail!("{error}; run waltee as the owner of the data directory"),
        };
        match file.try_lock() {
            Ok(()) => self.lock = Some(file),
            Err(TryLockError::WouldBlock) => bail!(
                "the data directory {} is locked by another waltee; stop that one, or choose another directory",
                self.path.display()
            ),
            Err(TryLockError::Error(cause)) => Err(cause).at("lock", &path)?,
        }
        Ok(())
    }
}

/// Whether a name is more than a fresh file system or an interrupted [`DataDir::create`] leaves.
fn is_foreign(name: &str) -> bool {
    let name = name.strip_suffix(disk::TEMPORARY).unwrap_or(name);
    ![LOCK_FILE, FORMAT_FILE, "lost+found"].contains(&name)
}

/// The directory of one source. Each part creates its own subdirectory.
#[derive(Clone, Debug)]
pub struct SourceDir(PathBuf);

impl SourceDir {
    pub fn new(data_dir: &Path, name: &str) -> Self {
        Self(data_dir.join(name))
    }

    /// Names a directory elsewhere whose parts lie as a source's do.
    pub fn at(path: PathBuf) -> Self {
        Self(path)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn wal(&self) -> PathBuf {
        self.0.join("wal")
    }

    pub fn log(&self) -> PathBuf {
        self.0.join("log")
    }

    pub fn slots(&self) -> PathBuf {
        self.0.join("slots")
    }

    pub fn spill(&self) -> PathBuf {
        self.0.join("spill")
    }

    pub fn pages(&self) -> PathBuf {
        self.0.join("pages")
    }

    pub fn toast(&self) -> PathBuf {
        self.0.join(TOAST)
    }

    /// Returns the directory for the pages of TOAST tables that are being read.
    pub fn toast_pages(&self) -> PathBuf {
        self.0.join("toast-pages")
    }

    pub fn cache(&self) -> PathBuf {
        self.0.join("cache")
    }

    pub fn checkpoints(&self) -> PathBuf {
        self.0.join("checkpoints")
    }

    pub fn orphans(&self) -> PathBuf {
        self.0.join("orphans")
    }

    pub fn targets(&self) -> PathBuf {
        self.0.join("targets")
    }

    pub fn names(&self) -> PathBuf {
        self.0.join("names")
    }

    pub fn standbys(&self) -> PathBuf {
        self.0.join("standbys")
    }

    pub fn ancestry(&self) -> PathBuf {
        self.0.join(ANCESTRY.name)
    }

    /// Returns the parts whose files are replaced whole, and which a spare takes as they change.
    pub fn small_files(&self) -> [PathBuf; 4] {
        [
            self.ancestry(),
            self.names(),
            self.standbys(),
            self.targets(),
        ]
    }

    /// Returns a directory beside this one, which is no source's since its name has a dot.
    pub fn beside(&self, suffix: &str) -> Self {
        Self(disk::with_suffix(&self.0, &format!(".{suffix}")))
    }

    /// Makes the directory fit to be opened after a crash. A process that was killed may have left
    /// names that a power cut would still take back, and nothing may be trimmed on their word.
    pub fn recover(&self) -> disk::Result<()> {
        self.finish_replacement()?;
        let parts = [self.checkpoints(), self.slots(), self.orphans()];
        let dirs = [disk::parent(&self.0), &self.0].into_iter();
        for dir in dirs.chain(parts.iter().map(PathBuf::as_path)) {
            disk::unless_missing(disk::sync_dir(dir))?;
        }
        Ok(())
    }

    /// Whether a source has run here.
    pub fn holds_source(&self) -> bool {
        self.0.extension().is_none() && Spool::exists(&self.wal())
    }

    pub fn reserve(&self) -> PathBuf {
        self.0.join("reserve")
    }

    /// Returns the size of everything but the spool, the change log and the reserve.
    pub fn size_beside_logs(&self) -> u64 {
        let left_out = [self.wal(), self.log(), self.reserve()];
        let names = disk::list(&self.0).unwrap_or_default().into_iter();
        let paths = names.map(|name| self.0.join(name));
        (paths.filter(|path| !left_out.contains(path)))
            .map(
                |path| match path == self.orphans() || path == self.spill() {
                    true => unshared_size(&path),
                    false => disk::size(&path),
                },
            )
            .sum()
    }

    /// Returns what removing the orphans would free. They share files with the TOAST store.
    pub fn orphans_size(&self) -> u64 {
        unshared_size(&self.orphans())
    }

    /// Returns the cluster that this directory belongs to, once it belongs to one.
    pub fn profile(&self) -> disk::Result<Option<Profile>> {
        PROFILE.load_as::<stored::Profile, _>(&self.0.join("profile"))
    }

    pub fn save_profile(&self, profile: &Profile) -> disk::Result<()> {
        disk::create_dir(&self.0)?;
        PROFILE.save(&self.0.join("profile"), &stored::Profile::of(profile))
    }
}

/// Leaves out the files that have a second name, under which they count.
fn unshared_size(dir: &Path) -> u64 {
    let files = disk::files_under(dir).unwrap_or_default();
    let found = files.iter().filter_map(|it| it.metadata().ok());
    found.filter(|it| it.nlink() == 1).map(|it| it.len()).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn inspecting_writes_nothing_and_creating_locks() {
        let root = tempfile::tempdir().unwrap();
        let path = root.path().join("data");
        let mut first = DataDir::inspect(&path).unwrap();
        assert!(!path.exists());
        first.create().unwrap();
        let refusal = DataDir::inspect(&path).err().unwrap().to_string();
        assert!(refusal.contains("locked by another waltee"), "{refusal}");
    }

    #[test]
    fn a_directory_with_other_files_is_left_alone() {
        let root = tempfile::tempdir().unwrap();
        std::fs::write(root.path().join("PG_VERSION"), "18\n").unwrap();
        let refusal = DataDir::inspect(root.path()).err().unwrap().to_string();
        assert!(refusal.contains("holds \"PG_VERSION\""), "{refusal}");
        assert_eq!(disk::list(root.path()).unwrap(), ["PG_VERSION"]);
    }
}
