//! Storing the files that a spare is sent.

use std::fs::File;
use std::io::Write;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::store::SourceDir;
use crate::store::disk::{self, At};
use crate::upstream::SpareReply;

/// A file takes the place of its namesake when it is whole and synced. The calls block.
pub struct Incoming<'a> {
    dir: &'a SourceDir,
    open: Option<(File, PathBuf)>,
}

impl<'a> Incoming<'a> {
    pub fn new(dir: &'a SourceDir) -> Self {
        Self { dir, open: None }
    }

    pub fn take(&mut self, reply: SpareReply) -> Result<()> {
        match reply {
            SpareReply::File(name) => {
                self.finish()?;
                let path = self.path(&name)?;
                path.parent().map_or(Ok(()), disk::create_dir)?;
                self.open = Some((disk::create(&temporary(&path))?, path));
            }
            SpareReply::Data(bytes) => {
                let (file, path) = self.open.as_mut().context("it sent data of no file")?;
                file.write_all(&bytes).at("write", path)?;
            }
            SpareReply::Removed(name) => disk::remove(&self.path(&name)?)?,
            SpareReply::State(_) => {}
        }
        Ok(())
    }

    /// Ends the file that is being written, if there is one.
    pub fn finish(&mut self) -> disk::Result<()> {
        self.open.take().map_or(Ok(()), |(file, path)| {
            disk::sync(&file, &path)?;
            disk::rename(&temporary(&path), &path)
        })
    }

    fn path(&self, name: &str) -> Result<PathBuf> {
        let mut parts = Path::new(name).components();
        ensure!(
            !name.is_empty() && parts.all(|it| matches!(it, Component::Normal(_))),
            "it sent {name:?}, which is outside the source's directory"
        );
        Ok(self.dir.path().join(name))
    }
}

fn temporary(path: &Path) -> PathBuf {
    disk::with_suffix(path, disk::TEMPORARY)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_appears_whole_and_only_within_the_directory() {
        let root = tempfile::tempdir().unwrap();
        let dir = SourceDir::new(root.path(), "dane");
        let mut incoming = Incoming::new(&dir);
        for name in ["", "../rock/names", "targets/../../names"] {
            assert!(incoming.take(SpareReply::File(name.into())).is_err());
        }
        (incoming.take(SpareReply::File("targets/bus".into()))).unwrap();
        (incoming.take(SpareReply::Data(b"note".to_vec().into()))).unwrap();
        let path = dir.targets().join("bus");
        assert!(!path.exists());
        incoming.finish().unwrap();
        assert_eq!(std::fs::read(&path).unwrap(), b"note");
        assert_eq!(disk::files_under(root.path()).unwrap(), [path]);
    }
}
