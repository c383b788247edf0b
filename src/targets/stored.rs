//! What a source's directory notes for a feed, in `targets/NAME.baseline` and `targets/NAME.program`.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::store::SourceDir;
use crate::store::disk::{self, Format};
use crate::stored::pin;
use crate::wal::Lsn;

const BASELINE_FORMAT: Format = Format::new("feed-baseline", 1);
pub const PROGRAM_FORMAT: Format = Format::new("command-target", 1);

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum BaselineState {
    /// The feed may have delivered something, so its stream must go on without a hole.
    #[default]
    Due,
    /// The feed is new, and has delivered nothing for as long as it stands here.
    DueFirst(Lsn),
    Delivered,
}

/// The program that was last started. The three together never name another process.
#[derive(PartialEq, Eq, Serialize, Deserialize)]
pub struct StoredProgram {
    pub boot_id: String,
    pub pid: i32,
    /// In clock ticks since the boot.
    pub started: u64,
}

impl BaselineState {
    pub fn load(dir: &SourceDir, target: &str) -> disk::Result<Self> {
        Ok((BASELINE_FORMAT.load(&note_path(dir, target, "baseline")?)?).unwrap_or_default())
    }

    pub fn save(self, dir: &SourceDir, target: &str) -> disk::Result<()> {
        BASELINE_FORMAT.save(&note_path(dir, target, "baseline")?, &self)
    }
}

/// Returns the path of a note, whose directory it creates.
pub fn note_path(dir: &SourceDir, target: &str, extension: &str) -> disk::Result<PathBuf> {
    let dir = dir.targets();
    disk::create_dir(&dir)?;
    Ok(dir.join(target).with_extension(extension))
}

pin!(state: BASELINE_FORMAT, BaselineState);
pin!(program: PROGRAM_FORMAT, StoredProgram);
