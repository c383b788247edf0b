//! The file that lines are appended to, which others may move, remove or empty at any time.
//!
//! It is opened for appending, so that a write after someone has emptied it leaves no hole, and the
//! file's length shows what happened.

use std::fs::{self, File, Metadata, OpenOptions};
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use tracing::warn;

use crate::store::disk::{self, At};

/// This many bytes end with a transaction's last line, which tells one file from any other.
const TAIL_SIZE: u64 = 4096;
/// The name of a copy until it is whole. It is hidden from readers.
const PARTIAL_COPY: &str = ".copy.tmp";

pub struct OpenFile {
    file: File,
    path: PathBuf,
}

impl OpenFile {
    pub fn create(path: PathBuf) -> disk::Result<Self> {
        let file = options().create(true).open(&path).at("create", &path)?;
        Ok(Self { file, path })
    }

    /// Opens a file of which `length` bytes were synced, and cuts off the rest.
    pub fn recover(path: PathBuf, length: u64, tail_checksum: Option<u32>) -> disk::Result<Self> {
        let file = options().open(&path).at("open", &path)?;
        let this = Self { file, path };
        let found = this.metadata()?.len();
        if found < length {
            let problem = format!("it ends there, though {length} bytes were synced");
            return Err(disk::Error::damaged(&this.path, found, problem));
        }
        // Version 1 has no checksum, and no template whose text might end within a line.
        let is_as_synced = match tail_checksum {
            Some(checksum) => this.tail_checksum(length)? == checksum,
            None => this.tail(length)?.ends_with(b"\n"),
        };
        if !is_as_synced {
            let problem = "the lines before that are not the ones that were synced";
            return Err(disk::Error::damaged(&this.path, length, problem));
        }
        this.truncate(length)?;
        Ok(this)
    }

    pub fn append(&mut self, lines: &[u8]) -> disk::Result<()> {
        self.file.write_all(lines).at("write", &self.path)
    }

    pub fn truncate(&self, length: u64) -> disk::Result<()> {
        self.file.set_len(length).at("cut", &self.path)
    }

    pub fn sync(&self) -> disk::Result<()> {
        disk::sync(&self.file, &self.path)
    }

    /// Whether the file is still under its name, and has this length.
    pub fn is_intact(&self, length: u64) -> disk::Result<bool> {
        Ok(self.metadata()?.len() == length && has_path(&self.file, &self.path)?)
    }

    /// Returns the CRC-32C of the last bytes before `length`.
    pub fn tail_checksum(&self, length: u64) -> disk::Result<u32> {
        Ok(crc_fast::crc32_iscsi(&self.tail(length)?))
    }

    fn tail(&self, length: u64) -> disk::Result<Vec<u8>> {
        let size = length.min(TAIL_SIZE);
        let mut tail = vec![0; size as usize];
        (self.file.read_exact_at(&mut tail, length - size)).at("read", &self.path)?;
        Ok(tail)
    }

    /// If the file was moved or removed, copies its first `length` bytes back from the descriptor.
    /// It overwrites only an empty file, such as logrotate leaves.
    pub fn restore(&mut self, length: u64) -> disk::Result<()> {
        let is_vacant = metadata_at(&self.path)?.is_none_or(|it| it.len() == 0);
        if length == 0 || !is_vacant || self.metadata()?.len() < length {
            return Ok(());
        }
        let partial = self.path.with_file_name(PARTIAL_COPY);
        let mut copy = disk::create(&partial)?;
        self.file.rewind().at("read", &self.path)?;
        if let Err(error) = io::copy(&mut (&self.file).take(length), &mut copy) {
            disk::remove(&partial)?;
            return Err(error).at("write", &partial);
        }
        disk::sync(&copy, &partial)?;
        disk::rename(&partial, &self.path)?;
        let path = self.path.display();
        warn!("{path} is restored, so a copy that was taken of it holds lines that come again");
        Ok(())
    }

    fn metadata(&self) -> disk::Result<Metadata> {
        self.file.metadata().at("read", &self.path)
    }
}

/// Whether `path` still names this file or directory.
pub fn has_path(file: &File, path: &Path) -> disk::Result<bool> {
    let held = file.metadata().at("read", path)?;
    Ok(metadata_at(path)?.is_some_and(|it| (it.dev(), it.ino()) == (held.dev(), held.ino())))
}

fn metadata_at(path: &Path) -> disk::Result<Option<Metadata>> {
    disk::unless_missing(fs::metadata(path).at("read", path))
}

fn options() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.read(true).append(true).mode(0o600);
    options
}
