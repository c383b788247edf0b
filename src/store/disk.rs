//! Files that are private, durable and checked.
//!
//! A failed write may be tried again, and [`retry_while_full`] does so while the disk is full. A failed
//! sync may not: the kernel can drop the dirty pages and report success the next time. Its error
//! is therefore never [`Error::is_full`], and whoever gets it stops writing for good.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::num::NonZeroU32;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Duration;

use nix::errno::Errno;
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio_util::sync::CancellationToken;

use crate::stored::Stores;

/// What [`replace`] appends to a name while it writes. Such a file is left over from a crash.
pub const TEMPORARY: &str = ".tmp";

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action} {}: {cause}", path.display())]
    Io {
        action: &'static str,
        path: PathBuf,
        cause: io::Error,
    },
    #[error("cannot sync {}: {cause}; check the disk, then restart waltee", path.display())]
    Sync { path: PathBuf, cause: io::Error },
    #[error("{} is damaged at offset {offset}: {problem}", path.display())]
    Damaged {
        path: PathBuf,
        offset: u64,
        problem: String,
    },
    #[error(
        "{} has format version {found}, and this waltee reads up to version {known}; run the waltee that wrote it, or a later one",
        path.display()
    )]
    Version {
        path: PathBuf,
        found: u32,
        known: u32,
    },
}

impl Error {
    pub fn damaged(path: &Path, offset: u64, problem: impl Into<String>) -> Self {
        Self::Damaged {
            path: path.to_owned(),
            offset,
            problem: problem.into(),
        }
    }

    /// Whether the same write can succeed once there is room.
    pub fn is_full(&self) -> bool {
        matches!(
            self.kind(),
            Some(ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
        )
    }

    pub fn is_missing(&self) -> bool {
        self.kind() == Some(ErrorKind::NotFound)
    }

    /// Whether a file does not hold what was written to it.
    pub fn is_damage(&self) -> bool {
        matches!(self, Self::Damaged { .. }) || self.is_missing() || self.is_cut_short()
    }

    pub fn is_cut_short(&self) -> bool {
        self.kind() == Some(ErrorKind::UnexpectedEof)
    }

    /// Whether the same call can succeed once there is room, a file descriptor or memory.
    pub fn is_shortage(&self) -> bool {
        self.shortage().is_some()
    }

    /// Returns the remedy, if the call failed for want of something.
    fn shortage(&self) -> Option<&'static str> {
        match self {
            Self::Io { cause, .. } => remedy_for_shortage(cause),
            _ => None,
        }
    }

    fn kind(&self) -> Option<ErrorKind> {
        match self {
            Self::Io { cause, .. } => Some(cause.kind()),
            _ => None,
        }
    }
}

/// Whether `error` comes from a want of disk space, file descriptors, memory or threads.
pub fn is_shortage(error: &anyhow::Error) -> bool {
    error.chain().any(|cause| {
        cause.downcast_ref().is_some_and(Error::is_shortage)
            || cause.downcast_ref().and_then(remedy_for_shortage).is_some()
    })
}

fn remedy_for_shortage(cause: &io::Error) -> Option<&'static str> {
    match (cause.kind(), cause.raw_os_error().map(Errno::from_raw)) {
        (ErrorKind::StorageFull | ErrorKind::QuotaExceeded, _) => Some("free some space"),
        (_, Some(Errno::EMFILE | Errno::ENFILE)) => {
            Some("close some clients or raise the limit on open files")
        }
        (ErrorKind::OutOfMemory, _) | (_, Some(Errno::ENOBUFS | Errno::EAGAIN)) => {
            Some("free some memory")
        }
        _ => None,
    }
}

/// Names the file in an I/O error: `file.read_exact(..).at("read", &path)?`.
pub trait At<T> {
    fn at(self, action: &'static str, path: &Path) -> Result<T>;
}

impl<T> At<T> for io::Result<T> {
    fn at(self, action: &'static str, path: &Path) -> Result<T> {
        self.map_err(|cause| Error::Io {
            action,
            path: path.to_owned(),
            cause,
        })
    }
}

/// A kind of file, at its current version. Every file starts with the line `waltee NAME VERSION`.
#[derive(Clone, Copy)]
pub struct Format {
    pub name: &'static str,
    pub version: u32,
}

impl Format {
    pub const fn new(name: &'static str, version: u32) -> Self {
        Self { name, version }
    }

    pub fn header(self) -> Vec<u8> {
        format!("waltee {} {}\n", self.name, self.version).into_bytes()
    }

    /// Returns the version of the file that starts with `bytes`, and what follows its header.
    pub fn split_header<'a>(self, path: &Path, bytes: &'a [u8]) -> Result<(u32, &'a [u8])> {
        let split = || {
            let rest = bytes.strip_prefix(format!("waltee {} ", self.name).as_bytes())?;
            let (version, rest) = rest.split_at(memchr::memchr(b'\n', rest)?);
            let version: NonZeroU32 = str::from_utf8(version).ok()?.parse().ok()?;
            Some((version.get(), rest.get(1..)?))
        };
        let foreign = || Error::damaged(path, 0, format!("it is not a waltee {} file", self.name));
        match split().ok_or_else(foreign)? {
            (found, _) if found > self.version => {
                let (path, known) = (path.to_owned(), self.version);
                Err(Error::Version { path, found, known })
            }
            split => Ok(split),
        }
    }

    /// Replaces the file at `path`, atomically and durably, by the header, `value` in postcard's
    /// encoding, and the CRC-32C of both.
    pub fn save(self, path: &Path, value: &impl Serialize) -> Result<()> {
        let encoded = postcard::to_extend(value, self.header()).map_err(io::Error::other);
        let mut bytes = encoded.at("encode", path)?;
        bytes.extend(crc_fast::crc32_iscsi(&bytes).to_le_bytes());
        replace(path, &bytes)
    }

    /// Returns the value that was saved at `path`, if there is such a file. Every version of the
    /// format must have stored a `T`.
    pub fn load<T: DeserializeOwned>(self, path: &Path) -> Result<Option<T>> {
        self.load_with(path, |_, body| postcard::from_bytes(body).ok())
    }

    /// As [`Self::load`], for a value that is stored as an `S`.
    pub fn load_as<S: DeserializeOwned + Stores<T>, T>(self, path: &Path) -> Result<Option<T>> {
        self.load_with(path, |_, body| postcard::from_bytes::<S>(body).ok()?.load())
    }

    /// As [`Self::load`], but `parse` is given the file's version and body, and can migrate them.
    pub fn load_with<T>(
        self,
        path: &Path,
        parse: impl FnOnce(u32, &[u8]) -> Option<T>,
    ) -> Result<Option<T>> {
        let Some(bytes) = unless_missing(attempt("read", path, || fs::read(path)))? else {
            return Ok(None);
        };
        let (checked, checksum) = bytes.split_last_chunk().unwrap_or((&[], &[0; 4]));
        let (version, body) = self.split_header(path, checked)?;
        let offset = (checked.len() - body.len()) as u64;
        let damaged = |problem| {
            Error::damaged(
                path,
                offset,
                format!("the next {} bytes {problem}", body.len()),
            )
        };
        if crc_fast::crc32_iscsi(checked) != u32::from_le_bytes(*checksum) {
            return Err(damaged("fail their checksum"));
        }
        parse(version, body)
            .map(Some)
            .ok_or_else(|| damaged("are malformed"))
    }
}

/// Creates a directory and its missing parents, each for its owner only, durably.
pub fn create_dir(path: &Path) -> Result<()> {
    let absent = |dir: &&Path| !dir.as_os_str().is_empty() && !dir.is_dir();
    let missing: Vec<_> = path.ancestors().take_while(absent).collect();
    let create = || DirBuilder::new().recursive(true).mode(0o700).create(path);
    attempt("create directory", path, create)?;
    missing.iter().try_for_each(|dir| sync_dir(parent(dir)))
}

/// Creates or empties a file, for its owner only. Its name is durable after [`sync_dir`].
pub fn create(path: &Path) -> Result<File> {
    let mut options = OpenOptions::new();
    options.read(true).write(true).create(true).truncate(true);
    attempt("create", path, || options.mode(0o600).open(path))
}

/// Makes a file of zeros that takes `size` bytes of the disk. What it had before is never given up.
pub fn allocate(path: &Path, size: u64) -> Result<()> {
    let mut options = OpenOptions::new();
    options.write(true).create(true).truncate(false).mode(0o600);
    let file = options.open(path).at("create", path)?;
    let allocated = nix::fcntl::posix_fallocate(&file, 0, size as i64);
    allocated.map_err(io::Error::from).at("allocate", path)
}

pub fn open_to_read(path: &Path) -> Result<File> {
    attempt("open", path, || File::open(path))
}

/// Opens an existing file for reading and writing.
pub fn open(path: &Path) -> Result<File> {
    let open = || OpenOptions::new().read(true).write(true).open(path);
    attempt("open", path, open)
}

/// Makes `bytes` the content of `path`. A crash leaves the old content or the new.
pub fn replace(path: &Path, bytes: &[u8]) -> Result<()> {
    let temporary = with_suffix(path, TEMPORARY);
    let mut file = create(&temporary)?;
    if let Err(error) = file.write_all(bytes).at("write", &temporary) {
        remove(&temporary)?;
        return Err(error);
    }
    sync(&file, &temporary)?;
    rename(&temporary, path)
}

/// Renames a file within its directory, durably.
pub fn rename(from: &Path, to: &Path) -> Result<()> {
    // Opened first, so that every failure but the sync's leaves the rename to be tried again.
    let path = parent(to);
    let directory = open_to_read(path)?;
    attempt("rename", from, || fs::rename(from, to))?;
    let synced = directory.sync_all();
    synced.map_err(|cause| sync_failed(path, cause))
}

/// Turns the outcome of a call for a file that does not exist into `None`.
pub fn unless_missing<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if error.is_missing() => Ok(None),
        other => other.map(Some),
    }
}

/// Removes a file if it exists. That is durable after [`sync_dir`].
pub fn remove(path: &Path) -> Result<()> {
    unless_missing(attempt("remove", path, || fs::remove_file(path))).map(drop)
}

/// Removes a directory with all in it, if it exists.
pub fn remove_tree(path: &Path) -> Result<()> {
    unless_missing(attempt("remove", path, || fs::remove_dir_all(path))).map(drop)
}

/// Makes a file's content and length durable.
pub fn sync(file: &File, path: &Path) -> Result<()> {
    file.sync_data().map_err(|cause| sync_failed(path, cause))
}

/// Syncs a file that an earlier run wrote, and returns its length. Its cached pages are dropped,
/// so that what is read next is what the disk holds, also after a failed sync.
pub fn settle(path: &Path) -> Result<u64> {
    let file = open(path)?;
    sync(&file, path)?;
    advise_dont_need(&file);
    Ok(file.metadata().at("read", path)?.len())
}

/// Has Linux drop a file's clean pages from its cache. It is only advice.
pub fn advise_dont_need(file: &File) {
    #[cfg(target_os = "linux")]
    {
        use nix::fcntl::{PosixFadviseAdvice::POSIX_FADV_DONTNEED, posix_fadvise};
        posix_fadvise(file, 0, 0, POSIX_FADV_DONTNEED).ok();
    }
}

/// Makes the names in a directory durable.
pub fn sync_dir(path: &Path) -> Result<()> {
    let directory = open_to_read(path)?;
    let synced = directory.sync_all();
    synced.map_err(|cause| sync_failed(path, cause))
}

/// Returns the names in a directory, sorted. waltee writes none that is not UTF-8, so those are left out.
pub fn list(path: &Path) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in attempt("list", path, || fs::read_dir(path))? {
        names.extend(entry.at("list", path)?.file_name().into_string().ok());
    }
    names.sort();
    Ok(names)
}

/// Returns the files at or under `path`, if it exists, in the order of their names.
pub fn files_under(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(Vec::from_iter(path.exists().then(|| path.to_owned())));
    }
    let mut files = Vec::new();
    for name in list(path)?.iter().filter(|it| !it.ends_with(TEMPORARY)) {
        files.extend(files_under(&path.join(name))?);
    }
    Ok(files)
}

/// Returns the size of the files at or under `path`. One that goes away meanwhile counts as empty.
pub fn size(path: &Path) -> u64 {
    match path.read_dir() {
        Ok(entries) => (entries.flatten())
            .map(|entry| match entry.metadata() {
                Ok(found) if found.is_dir() => size(&entry.path()),
                found => found.map_or(0, |file| file.len()),
            })
            .sum(),
        Err(_) => path.metadata().map_or(0, |file| file.len()),
    }
}

/// Returns the bytes that are free on the file system of `path`, if that exists.
pub fn free_space(path: &Path) -> Option<u64> {
    let stats = nix::sys::statvfs::statvfs(path).ok()?;
    Some(
        stats
            .blocks_available()
            .saturating_mul(stats.fragment_size()),
    )
}

/// A call that waits for disk space, a file descriptor or memory.
pub struct Shortage {
    pub path: PathBuf,
    /// It is disk space that lacks.
    pub is_full: bool,
    /// The cause and the remedy.
    pub message: String,
}

/// Each is listed for as long as its write keeps it alive.
static SHORTAGES: Mutex<Vec<Weak<Shortage>>> = Mutex::new(Vec::new());

tokio::task_local! {
    /// Ends this task's waits in [`attempt`]. Without it the task does not wait.
    static STOP: CancellationToken;
}

impl Shortage {
    /// Logs a cause and its remedy, and lists them in [`shortages`] until the result is dropped.
    pub fn report(path: PathBuf, is_full: bool, cause: &str) -> Arc<Self> {
        let message = format!("{cause}, and waltee goes on by itself");
        tracing::error!("{message}");
        let shortage = Arc::new(Self {
            path,
            is_full,
            message,
        });
        let mut listed = SHORTAGES.lock();
        listed.retain(|it| it.strong_count() > 0);
        listed.push(Arc::downgrade(&shortage));
        shortage
    }
}

/// Has every call to the disk in `work` wait out a shortage, until `stop`. It is for work that
/// cannot be given up halfway.
pub async fn wait_out_shortages<T>(stop: &CancellationToken, work: impl Future<Output = T>) -> T {
    STOP.scope(stop.clone(), work).await
}

/// Makes a call that is safe to repeat, and repeats it as [`wait_out_shortages`] has asked.
pub fn attempt<T>(
    action: &'static str,
    path: &Path,
    mut call: impl FnMut() -> io::Result<T>,
) -> Result<T> {
    let waited = STOP.try_with(|stop| retry_while_full(stop, || call().at(action, path)));
    waited.unwrap_or_else(|_| call().at(action, path))
}

/// Returns the writes of this process that are waiting now.
pub fn shortages() -> Vec<Arc<Shortage>> {
    let listed = SHORTAGES.lock();
    listed.iter().filter_map(Weak::upgrade).collect()
}

/// Runs `write` again and again while it fails for a shortage, until `stop`.
/// It must be safe to repeat, as `write_all_at` is.
pub fn retry_while_full<T>(
    stop: &CancellationToken,
    mut write: impl FnMut() -> Result<T>,
) -> Result<T> {
    let mut shortage: Option<Arc<Shortage>> = None;
    loop {
        let error = match write() {
            Ok(value) if shortage.is_some() => {
                tracing::info!("writing again");
                return Ok(value);
            }
            Ok(value) => return Ok(value),
            Err(error) => error,
        };
        shortage.take_if(|it| it.is_full != error.is_full());
        let remedy = error.shortage().filter(|_| !stop.is_cancelled());
        let (Some(remedy), Error::Io { path, .. }) = (remedy, &error) else {
            return Err(error);
        };
        let cause = format!("{error}; {remedy}");
        shortage.get_or_insert_with(|| Shortage::report(path.clone(), error.is_full(), &cause));
        std::thread::sleep(Duration::from_millis(200));
    }
}

pub fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

fn sync_failed(path: &Path, cause: io::Error) -> Error {
    let path = path.to_owned();
    Error::Sync { path, cause }
}

pub(super) fn parent(path: &Path) -> &Path {
    let named = path.parent().filter(|dir| !dir.as_os_str().is_empty());
    named.unwrap_or(Path::new("."))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    const DOCKET: Format = Format::new("docket", 1);

    #[test]
    fn a_saved_value_is_private_and_reads_back() {
        let root = tempfile::tempdir().unwrap();
        let dir = root.path().join("a/b");
        create_dir(&dir).unwrap();
        let path = dir.join("docket");
        assert_eq!(DOCKET.load::<String>(&path).unwrap(), None);
        DOCKET.save(&path, &"2024CF000117").unwrap();
        let loaded = DOCKET.load::<String>(&path).unwrap();
        assert_eq!(loaded.as_deref(), Some("2024CF000117"));
        let mode = |path: &Path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
        assert_eq!((mode(&dir), mode(&path)), (0o700, 0o600));
        assert_eq!(list(&dir).unwrap(), ["docket"]);
    }

    #[test]
    fn every_flipped_bit_and_every_cut_is_noticed() {
        let root = tempfile::tempdir().unwrap();
        let path = root.path().join("docket");
        DOCKET.save(&path, &"2024CF000117").unwrap();
        let good = fs::read(&path).unwrap();
        for bit in 0..good.len() * 8 {
            let mut flipped = good.clone();
            flipped[bit / 8] ^= 1 << (bit % 8);
            for bad in [&flipped[..], &good[..bit / 8]] {
                fs::write(&path, bad).unwrap();
                let error = DOCKET.load::<String>(&path).unwrap_err();
                assert!(error.to_string().contains("docket"), "{error}");
            }
        }
    }

    #[test]
    fn a_later_version_is_refused_as_such() {
        let root = tempfile::tempdir().unwrap();
        let path = root.path().join("docket");
        let version = 2;
        Format { version, ..DOCKET }.save(&path, &7).unwrap();
        let error = DOCKET.load::<i32>(&path).unwrap_err();
        assert!(matches!(error, Error::Version { found: 2, .. }), "{error}");
    }

    #[tokio::test]
    async fn a_task_waits_only_if_it_has_asked_to() {
        let call = || {
            let mut outcomes = [Err(Errno::ENFILE.into()), Ok(7)].into_iter();
            attempt("open", Path::new("f"), || outcomes.next().unwrap())
        };
        let error = anyhow::Error::from(call().unwrap_err()).context("cannot start");
        assert!(is_shortage(&error));
        let waited = wait_out_shortages(&CancellationToken::new(), async { call() }).await;
        assert_eq!(waited.unwrap(), 7);
    }

    #[test]
    fn only_a_shortage_is_waited_out() {
        let stop = CancellationToken::new();
        let mut outcomes = [Errno::ENOSPC, Errno::EMFILE, Errno::ENOMEM, Errno::ENOENT].into_iter();
        let write = || Err::<(), _>(outcomes.next().unwrap().into()).at("write", Path::new("f"));
        assert!(retry_while_full(&stop, write).unwrap_err().is_missing());
        assert!(!sync_failed(Path::new("f"), ErrorKind::StorageFull.into()).is_full());
    }
}
