//! A simulated disk under waltee's data directory. `disk.c` is its other half.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use fastrand::Rng;
use tempfile::TempDir;

use super::{Waltee, WalteeBuilder, run, scratch};

/// Each sync copies its file, so clusters on it want `--wal-segsize=1`.
pub struct Disk {
    control: TempDir,
    root: PathBuf,
}

impl Disk {
    /// Starts waltee on a new disk.
    #[track_caller]
    pub fn start(builder: WalteeBuilder) -> (Waltee, Self) {
        let (mut waltee, disk) = Self::stopped(builder);
        waltee.start_again();
        (waltee, disk)
    }

    /// Starts waltee on a disk that holds `capacity` bytes. Its power cannot be cut.
    #[track_caller]
    pub fn start_small(builder: WalteeBuilder, capacity: u64) -> (Waltee, Self) {
        Self::start(builder.env("DISK_CAPACITY", capacity.to_string()))
    }

    /// Prepares waltee on a new disk.
    pub fn stopped(builder: WalteeBuilder) -> (Waltee, Self) {
        let control = scratch();
        let library = control.path().join("disk.so");
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/support/disk.c");
        let options = ["-shared", "-fPIC", "-pthread", source, "-o"];
        run(Command::new("cc").args(options).arg(&library));

        let mut waltee = builder.stopped();
        fs::create_dir(waltee.data_dir()).unwrap();
        let root = waltee.data_dir().canonicalize().unwrap();
        waltee.env("LD_PRELOAD", library);
        waltee.env("DISK_CONTROL", control.path());
        waltee.env("DISK_ROOT", &root);
        let disk = Self { control, root };
        disk.forget();
        (waltee, disk)
    }

    /// Whether files can no longer grow.
    pub fn set_full(&self, on: bool) {
        self.switch("full", on);
    }

    /// Whether syncs hang.
    pub fn set_stalled(&self, on: bool) {
        self.switch("stalled", on);
    }

    /// Whether syncs fail.
    pub fn set_failing(&self, on: bool) {
        self.switch("failing", on);
    }

    /// Fails the next sync of a file in `dir`, and no later one, as Linux does after a lost write.
    pub fn fail_once(&self, dir: &Path) {
        let fault = self.control.path().join("failing-once");
        symlink(dir.canonicalize().unwrap(), fault).unwrap();
    }

    /// Kills waltee if it runs, and takes back every byte and every name that was not synced.
    pub fn cut_power(&self, waltee: &mut Waltee) {
        if waltee.process().is_running() {
            waltee.kill();
        }
        let inode = inode(&self.root);
        fs::remove_dir_all(&self.root).unwrap();
        self.restore(&self.root, &inode);
        self.forget();
        self.sync_tree(&self.root);
    }

    /// Lets a random part of what a dead waltee did not sync reach the disk after all: some
    /// directories' names, some files' lengths, and some of their pages.
    pub fn write_back_some(&self, rng: &mut Rng) {
        self.write_back(&self.root, rng);
    }

    fn write_back(&self, dir: &Path, rng: &mut Rng) {
        const PAGE: usize = 4096;
        if rng.bool() {
            self.sync_names(dir);
        }
        for path in children(dir) {
            if path.is_dir() {
                self.write_back(&path, rng);
                continue;
            }
            let (written, durable) = (fs::read(&path).unwrap(), self.durable(&inode(&path)));
            let mut content = fs::read(&durable).unwrap_or_default();
            if rng.bool() {
                content.resize(written.len(), 0);
            }
            let pages = content.chunks_mut(PAGE).zip(written.chunks(PAGE));
            for (old, new) in pages.filter(|_| rng.bool()) {
                let length = old.len().min(new.len());
                old[..length].copy_from_slice(&new[..length]);
            }
            fs::write(durable, content).unwrap();
        }
    }

    fn switch(&self, fault: &str, on: bool) {
        let path = self.control.path().join(fault);
        let switched = if on {
            fs::write(path, "")
        } else {
            fs::remove_file(path)
        };
        switched.unwrap();
    }

    fn durable(&self, inode: &str) -> PathBuf {
        self.control.path().join("durable").join(inode)
    }

    fn forget(&self) {
        for name in ["durable", "pinned"] {
            let dir = self.control.path().join(name);
            let _ = fs::remove_dir_all(&dir);
            fs::create_dir(dir).unwrap();
        }
    }

    fn restore(&self, dir: &Path, inode: &str) {
        fs::create_dir(dir).unwrap();
        let entries = fs::read_to_string(self.durable(inode)).unwrap_or_default();
        for entry in entries.lines() {
            let (inode, name) = entry[2..].split_once(' ').unwrap();
            if entry.starts_with('d') {
                self.restore(&dir.join(name), inode);
            } else {
                let content = fs::read(self.durable(inode)).unwrap_or_default();
                fs::write(dir.join(name), content).unwrap();
            }
        }
    }

    fn sync_tree(&self, dir: &Path) {
        self.sync_names(dir);
        for path in children(dir) {
            if path.is_dir() {
                self.sync_tree(&path);
            } else {
                let inode = inode(&path);
                fs::copy(&path, self.durable(&inode)).unwrap();
                fs::hard_link(&path, self.control.path().join("pinned").join(inode)).unwrap();
            }
        }
    }

    fn sync_names(&self, dir: &Path) {
        let entry = |path: PathBuf| {
            let kind = if path.is_dir() { 'd' } else { 'f' };
            let name = path.file_name().unwrap().display();
            format!("{kind} {} {name}\n", inode(&path))
        };
        let entries: String = children(dir).map(entry).collect();
        fs::write(self.durable(&inode(dir)), entries).unwrap();
    }
}

fn children(dir: &Path) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(dir).unwrap();
    (entries.map(|entry| entry.unwrap().path())).filter(|path| path.is_dir() || path.is_file())
}

fn inode(path: &Path) -> String {
    path.metadata().unwrap().ino().to_string()
}
