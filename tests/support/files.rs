//! Looking at stored files, and damaging them.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

/// All files in a directory and below, in order.
pub fn files_under(path: &Path) -> Vec<PathBuf> {
    if !path.is_dir() {
        return Vec::from_iter(path.is_file().then(|| path.to_owned()));
    }
    let entries = fs::read_dir(path).unwrap();
    let mut files: Vec<_> =
        (entries.flat_map(|entry| files_under(&entry.unwrap().path()))).collect();
    files.sort();
    files
}

/// Inverts one byte of a file. Doing it again repairs the file.
pub fn flip_byte(path: &Path, offset: u64) {
    let file = File::options().read(true).write(true).open(path).unwrap();
    let mut byte = [0];
    file.read_exact_at(&mut byte, offset).unwrap();
    file.write_all_at(&[!byte[0]], offset).unwrap();
}
