//! The secret that both ends of a link hold, and its file.

use std::fs::{self, File};
use std::io::{ErrorKind, Read, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};

use crate::wire::scram::random;

/// The file is one line: this word, the format's version, and the key in base64.
const LABEL: &str = "waltee-edge-key";
const VERSION: &str = "1";
const LONGEST_FILE: u64 = 1024;

/// It has no `Debug`, so that it cannot reach a log.
pub struct EdgeKey(pub(super) [u8; 32]);

impl EdgeKey {
    /// Writes a new key to a file that must not exist: replacing one would lock its holders out.
    pub fn generate(path: &Path) -> Result<()> {
        let key = random::<32>().context("cannot get random bytes")?;
        let line = format!("{LABEL} {VERSION} {}\n", BASE64_STANDARD.encode(key));
        let context = || format!("cannot write {}", path.display());
        let created = (File::options().write(true).create_new(true).mode(0o600)).open(path);
        let mut file = match created {
            Err(cause) if cause.kind() == ErrorKind::AlreadyExists => {
                bail!("{} exists already; choose another name", path.display())
            }
            created => created.with_context(context)?,
        };
        let written = (file.write_all(line.as_bytes())).and_then(|()| file.sync_all());
        if written.is_err() {
            fs::remove_file(path).ok();
        }
        written.with_context(context)
    }

    pub fn load(path: &Path) -> Result<Self> {
        let name = path.display();
        let mut bytes = Vec::new();
        let read = File::open(path).and_then(|file| {
            (&file).take(LONGEST_FILE).read_to_end(&mut bytes)?;
            file.metadata()
        });
        let metadata = read.map_err(|cause| {
            anyhow!("cannot read {name}: {cause}; it must be the file that waltee keygen wrote")
        })?;
        // A group may read it, which is how a service usually gets a file of root's.
        ensure!(
            metadata.permissions().mode() & 0o037 == 0,
            "{name} is open to other users; run chmod 600 on it"
        );
        Self::parse(&bytes).map_err(|problem| anyhow!("{name} {problem}"))
    }

    fn parse(bytes: &[u8]) -> Result<Self, &'static str> {
        let (text, ..) = encoding_rs::UTF_8.decode(bytes);
        match text.split_whitespace().collect::<Vec<_>>()[..] {
            [LABEL, VERSION, key] => (BASE64_STANDARD.decode(key).ok())
                .and_then(|key| Some(Self(key.try_into().ok()?)))
                .ok_or("is damaged; copy it again"),
            [LABEL, version, _, ..] if version != VERSION => {
                Err("comes from a newer waltee; upgrade this one")
            }
            _ => Err("is not a key file; make one with waltee keygen"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_survives_an_editor_but_not_damage() {
        let dir = tempfile::tempdir().unwrap();
        let [first, second] = ["dane.key", "rock.key"].map(|name| {
            EdgeKey::generate(&dir.path().join(name)).unwrap();
            fs::read_to_string(dir.path().join(name)).unwrap()
        });
        let parse = |text: &str| EdgeKey::parse(text.as_bytes()).map(|key| key.0);
        assert_ne!(parse(&first).unwrap(), parse(&second).unwrap());
        let windows = format!("\u{feff}{}", first.replace('\n', "\r\n"));
        assert_eq!(parse(&windows), parse(&first));
        for (text, expected) in [
            (&first[..first.len() - 5], "damaged"),
            (&first.replace(" 1 ", " 2 "), "newer"),
            (&format!("{first}{second}"), "not a key file"),
            ("", "not a key file"),
        ] {
            assert!(parse(text).unwrap_err().contains(expected), "{text}");
        }
    }
}
