//! What `waltee run` is told, in a file or by flags. `docs/configuration.md` describes each key.

mod edge;
mod entries;
mod fingerprint;
mod section;
mod target;
mod values;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};

pub use self::fingerprint::Fingerprints;
use self::section::{ConfigFile, Section};
use self::target::TOP_KEYS;
pub use self::values::size as parse_size;
use crate::decode::{DecoderSettings, TableScope};
use crate::names::{Pattern, Redaction};
use crate::serve::{Access, TlsFiles, Writes};
use crate::store::SlotName;
use crate::targets::TargetConfig;
use crate::upstream::Conninfo;

const SOURCE_KEYS: &[&str] = &[
    "primary",
    "standby",
    "listen",
    "edge",
    "edge_key_file",
    "slot",
    "wait_for_standby",
    "keep_history",
    "max_size",
    "trust_loopback",
    "writes",
    "tls_cert",
    "tls_key",
    "allow",
    "allow_plaintext",
    "max_connections",
    "exclude",
    "hex_types",
    "old_rows",
    "old_rows_tables",
    "toast",
    "toast_tables",
    "large_objects",
    "spare_of",
    "spare_timeout",
];

#[derive(Debug)]
pub struct Config {
    pub data_dir: PathBuf,
    pub http: Option<SocketAddr>,
    pub sources: Vec<SourceConfig>,
    pub fingerprints: Fingerprints,
}

#[derive(Clone, Debug)]
pub struct SourceConfig {
    /// It is safe as a file name.
    pub name: String,
    pub primary: Conninfo,
    pub standby: Option<Conninfo>,
    pub access: Access,
    /// waltee's own slot, on the primary.
    pub slot: SlotName,
    pub wait_for_standby: bool,
    /// The port of the waltee whose spare this is.
    pub spare_of: Option<Conninfo>,
    /// How long the primary keeps WAL for a spare that is away.
    pub spare_timeout: Duration,
    pub keep_history: Duration,
    pub max_size: Option<u64>,
    pub redaction: Redaction,
    pub decoding: DecoderSettings,
    /// The targets that read it. Sources share them.
    pub targets: Vec<Arc<TargetConfig>>,
}

impl Config {
    pub fn load(path: &Path) -> Result<Self> {
        let text = &read(path)?;
        Self::parse(ConfigFile { path, text })
    }

    /// Returns the data directory that a file names. A mistake further down, for which the running waltee
    /// has refused the file, does not hide it.
    pub fn data_dir_in(path: &Path) -> Result<PathBuf> {
        let whole = read(path)?;
        let top = whole
            .lines()
            .take_while(|line| !line.trim_start().starts_with('['));
        let text = &top.collect::<Vec<_>>().join("\n");
        let file = ConfigFile { path, text };
        data_dir(file, &Section::root(file, &file.parse()?))
    }

    /// Returns a configuration of one source, named `default`.
    pub fn from_flags(
        data_dir: PathBuf,
        primary: &str,
        standby: Option<&str>,
        listen: &str,
        trust_loopback: bool,
    ) -> Result<Self> {
        let conninfo = |text| Conninfo::parse(text, Path::new(""));
        let primary = conninfo(primary).context("--primary")?;
        let listen = values::address(listen).context("--listen")?;
        let mut source = SourceConfig::new("default", primary, listen)?;
        source.standby = standby.map(conninfo).transpose().context("--standby")?;
        source.access.trust_loopback = trust_loopback;
        Ok(Self {
            data_dir,
            http: None,
            sources: vec![source],
            fingerprints: Fingerprints::default(),
        })
    }

    /// Leaves out all sources but one.
    pub fn keep_only(&mut self, name: &str) -> Result<()> {
        let names = Vec::from_iter(self.sources.iter().map(|it| it.name.clone())).join(", ");
        self.sources.retain(|it| it.name == name);
        ensure!(
            !self.sources.is_empty(),
            "there is no source {name:?}, only {names}"
        );
        Ok(())
    }

    fn parse(file: ConfigFile) -> Result<Self> {
        let base = file.path.parent().unwrap_or(Path::new(""));
        let root = file.parse()?;
        let root = Section::root(file, &root);
        root.expect(TOP_KEYS, SOURCE_KEYS, "under a heading [sources.NAME]")?;
        let mut sources: Vec<SourceConfig> = Vec::new();
        let mut sections = root.tables("sources")?;
        if let Some(defaults) = root.table("defaults")? {
            defaults.expect(SOURCE_KEYS, TOP_KEYS, "above the first heading")?;
            (sections.iter_mut()).for_each(|(name, section)| section.inherit(&defaults, name));
        }
        for (name, section) in &sections {
            let source = SourceConfig::read(name, section, base)?;
            if let Some(clash) = sources.iter().find_map(|other| source.clash(other)) {
                return Err(section.error(clash));
            }
            sources.push(source);
        }
        for (name, section) in root.tables("targets")? {
            let all: Vec<_> = sources.iter().map(|it| &*it.name).collect();
            let target = Arc::new(target::read(name, &section, base, &all)?);
            let read = sources.iter_mut().filter(|it| target.reads(&it.name));
            read.for_each(|source| source.targets.push(target.clone()));
        }
        let data_dir = data_dir(file, &root)?;
        ensure!(
            !sources.is_empty(),
            "{} has no source; add [sources.NAME] with primary and listen",
            file.path.display()
        );
        let http = root.text("http", |text| {
            let address = values::address(text)?;
            let taken = |it: &&SourceConfig| it.access.listen == address && address.port() != 0;
            match sources.iter().find(taken) {
                Some(source) => bail!("source \"{}\" listens there; change one", source.name),
                None => Ok(address),
            }
        })?;
        let fingerprints = Fingerprints::take(&root, &sections, base)?;
        Ok(Self {
            data_dir,
            http,
            sources,
            fingerprints,
        })
    }
}

impl SourceConfig {
    /// Returns a source with every default.
    fn new(name: &str, primary: Conninfo, listen: SocketAddr) -> Result<Self> {
        Ok(Self {
            name: name.to_owned(),
            primary: primary.of_primary(),
            standby: None,
            access: Access {
                listen,
                tls: None,
                allow: None,
                allow_plaintext: false,
                trust_loopback: false,
                max_connections: 200,
                writes: Writes::Refuse,
            },
            slot: "waltee".parse()?,
            wait_for_standby: false,
            spare_of: None,
            spare_timeout: Duration::from_secs(600),
            keep_history: Duration::from_secs(3600),
            max_size: None,
            redaction: Redaction::default(),
            decoding: DecoderSettings::default(),
            targets: Vec::new(),
        })
    }

    fn read(name: &str, section: &Section, base: &Path) -> Result<Self> {
        let plain = |c: char| c.is_ascii_alphanumeric() || "_-".contains(c);
        if !(1..=63).contains(&name.len()) || !name.chars().all(plain) {
            let rule = "a source's name is up to 63 letters, digits, \"_\" and \"-\"";
            return Err(section.error(rule));
        }
        section.expect(SOURCE_KEYS, TOP_KEYS, "above the first heading")?;
        let conninfo = |text: &str| Conninfo::parse(text, base);
        let path = |text: &str| values::path(text, base);
        let primary = edge::route(section.required("primary", conninfo)?, section, base)?;
        let default = Self::new(name, primary, section.required("listen", values::address)?)?;

        let tls = match (
            section.text("tls_cert", path)?,
            section.text("tls_key", path)?,
        ) {
            (Some(_), None) => return Err(section.lacks("tls_key")),
            (None, Some(_)) => return Err(section.lacks("tls_cert")),
            (cert, key) => cert.zip(key).map(|(cert, key)| TlsFiles { cert, key }),
        };
        let slot = section.text("slot", |text| Ok(text.parse()?))?;
        let keep_history = section.text("keep_history", values::duration)?;
        let spare_timeout = section.text("spare_timeout", values::duration)?;
        let max_connections = section.text("max_connections", values::count)?;
        let redaction = Redaction {
            exclude: (section.list("exclude", Pattern::of_table_or_column)?).unwrap_or_default(),
            hex_types: (section.list("hex_types", Pattern::of_type)?).unwrap_or_default(),
            history: None,
        };
        let decoding = DecoderSettings {
            old_rows: table_scope(section, "old_rows", ["identity", "full"])?,
            toast: table_scope(section, "toast", ["unchanged", "fill"])?,
            large_objects: section.flag("large_objects")?.unwrap_or_default(),
        };
        Ok(Self {
            decoding,
            standby: section.text("standby", conninfo)?,
            slot: slot.unwrap_or(default.slot),
            wait_for_standby: section.flag("wait_for_standby")?.unwrap_or_default(),
            spare_of: section.text("spare_of", conninfo)?,
            spare_timeout: spare_timeout.unwrap_or(default.spare_timeout),
            keep_history: keep_history.unwrap_or(default.keep_history),
            max_size: section.text("max_size", values::size)?,
            access: Access {
                listen: default.access.listen,
                tls,
                allow: section.list("allow", values::network)?,
                allow_plaintext: section.flag("allow_plaintext")?.unwrap_or_default(),
                trust_loopback: section.flag("trust_loopback")?.unwrap_or_default(),
                max_connections: max_connections.unwrap_or(default.access.max_connections),
                writes: match section.either("writes", "refuse", "primary")? {
                    true => Writes::Primary,
                    false => Writes::Refuse,
                },
            },
            redaction,
            ..default
        })
    }

    /// Returns why the two cannot run side by side, if they cannot.
    fn clash(&self, other: &Self) -> Option<String> {
        let same_primary = self.primary.to_string() == other.primary.to_string();
        let shared = if self.name.eq_ignore_ascii_case(&other.name) {
            "name"
        } else if self.access.listen == other.access.listen && self.access.listen.port() != 0 {
            "listen address"
        } else if same_primary && self.slot == other.slot {
            "primary and slot"
        } else {
            return None;
        };
        Some(format!(
            "sources \"{}\" and \"{}\" have the same {shared}; change one",
            other.name, self.name
        ))
    }
}

fn read(path: &Path) -> Result<String> {
    let bytes = std::fs::read(path);
    let bytes = bytes.with_context(|| format!("cannot read {}", path.display()))?;
    // A byte order mark, which Windows editors write, also tells of UTF-16.
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    if malformed || text.contains('\0') {
        bail!("{} is not UTF-8 text; save it as that", path.display());
    }
    Ok(text.into_owned())
}

fn data_dir(file: ConfigFile, root: &Section) -> Result<PathBuf> {
    let base = file.path.parent().unwrap_or(Path::new(""));
    let found = root.text("data_dir", |text| values::path(text, base))?;
    let path = file.path.display();
    found.ok_or_else(|| anyhow!("{path} has no data_dir; begin it with data_dir = \"waltee-data\""))
}

/// Reads a key that is `off` or `on`, and the key `KEY_tables` that narrows it.
fn table_scope(section: &Section, key: &str, [off, on]: [&str; 2]) -> Result<TableScope> {
    let is_on = section.either(key, off, on)?;
    let listed = section.list(&format!("{key}_tables"), Pattern::of_table_or_schema)?;
    match (is_on, listed) {
        (true, Some(tables)) => Ok(TableScope::of(&tables)),
        (true, None) => Ok(TableScope::All),
        (false, Some(_)) => Err(section.error(format!("{key}_tables needs {key} = \"{on}\""))),
        (false, None) => Ok(TableScope::None),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GOOD: &str = "data_dir = 'data'\n\n[sources.dane]\n\
        primary = 'host=dane.example port=5432 password=secret'\nlisten = '127.0.0.1:6432'\n";

    fn parse(text: &str) -> Result<Config> {
        let path = Path::new("/etc/waltee.toml");
        Config::parse(ConfigFile { path, text })
    }

    #[test]
    fn paths_start_from_the_file() {
        let config = parse(&format!("{GOOD}tls_cert = 'a.crt'\ntls_key = '/b.key'")).unwrap();
        assert_eq!(config.data_dir, Path::new("/etc/data"));
        let tls = config.sources[0].access.tls.clone().unwrap();
        assert_eq!([tls.cert, tls.key], ["/etc/a.crt", "/b.key"].map(Path::new));
    }

    #[test]
    fn a_fingerprint_follows_the_meaning_and_the_certificate() {
        let dir = tempfile::tempdir().unwrap();
        let cert = dir.path().join("a.crt");
        let take = |keys: &str| {
            let text = format!("{GOOD}{keys}\ntls_cert = {cert:?}\ntls_key = 'a.key'");
            parse(&text).unwrap().fingerprints.sources
        };
        let first = take("slot = 'a'\nallow = ['::1']");
        assert_eq!(first, take("# note\nallow = [ \"::1\", ]\nslot='a'"));
        assert_ne!(first, take("slot = 'a'\nallow = ['::2']"));
        std::fs::write(&cert, "renewed").unwrap();
        assert_ne!(first, take("slot = 'a'\nallow = ['::1']"));
    }

    #[test]
    fn a_source_takes_the_defaults_that_it_does_not_override() {
        let fleet = |keep: &str| {
            format!(
                "data_dir = 'data'\n[defaults]\nprimary = 'host={{source}}.example port=5'\n\
                 keep_history = '{keep}'\nexclude = ['{{source}}.sealed']\n\
                 [sources.dane]\nlisten = '127.0.0.1:1'\n\
                 [sources.rock]\nlisten = '127.0.0.1:2'\nkeep_history = '5s'\nexclude = []\n"
            )
        };
        let config = parse(&fleet("2s")).unwrap();
        let facts = |it: &SourceConfig| {
            let exclude = it.redaction.exclude.iter().map(ToString::to_string);
            (
                it.primary.to_string(),
                it.keep_history.as_secs(),
                exclude.collect::<String>(),
            )
        };
        let [dane, rock] = [0, 1].map(|n| facts(&config.sources[n]));
        assert_eq!(dane, ("dane.example:5".into(), 2, "dane.sealed".into()));
        assert_eq!(rock, ("rock.example:5".into(), 5, String::new()));
        let changes =
            (parse(&fleet("3s")).unwrap().fingerprints).changes_since(&config.fingerprints);
        assert_eq!(changes, ["source dane: keep_history changed"]);
        let error = parse(&fleet("soon")).unwrap_err().to_string();
        assert!(
            error.contains("line 4: keep_history for source \"dane\""),
            "{error}"
        );
    }

    #[test]
    fn a_file_from_windows_reads_the_same() {
        let dir = tempfile::tempdir().unwrap();
        let load = |bytes: &[u8]| {
            let path = dir.path().join("waltee.toml");
            std::fs::write(&path, bytes).unwrap();
            format!("{:?}", Config::load(&path).unwrap())
        };
        let windows = format!("\u{feff}{}", GOOD.replace('\n', "\r\n"));
        let utf16: Vec<_> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(load(windows.as_bytes()), load(GOOD.as_bytes()));
        assert_eq!(load(&utf16), load(GOOD.as_bytes()));
    }

    #[test]
    fn a_mistake_gets_its_line_and_a_remedy_but_never_the_password() {
        let twin = "[sources.rock]\nprimary = 'host=dane.example port=5432'\nlisten = '[::1]:1'";
        for (added, line, expected) in [
            ("max_sise = '1GB'", 6, "did you mean \"max_size\"?"),
            ("data_dir = 'x'", 6, "belongs above the first heading"),
            ("http = '[::1]:1'", 6, "belongs above the first heading"),
            ("[source.rock]", 6, "did you mean \"sources\"?"),
            ("colour = 'secret'", 6, "the keys here are primary, standby"),
            ("slot\u{a0}= 'dane'", 6, "no-break space"),
            ("slot = “dane”", 6, "curly quote"),
            ("max_size = 500", 6, "max_size: write a size with its unit"),
            ("trust_loopback = 'password=secret'", 6, "true or false"),
            ("standby = 'password=secret", 6, "expected `'`"),
            ("standby = password=secret", 6, ""),
            (
                "standby = 'hots=a'",
                6,
                "standby: unknown connection option",
            ),
            ("allow = ['10.0.0.0/33']", 6, "allow: write networks"),
            ("exclude = ['sealed']", 6, "\"public.sealed\""),
            ("slot = 'Dane County'", 6, "slot: "),
            ("listen = '127.0.0.1:1'", 6, "duplicate key"),
            ("tls_cert = 'a.crt'", 3, "needs the key \"tls_key\""),
            ("edge = 'dane.example'", 6, "edge: write a host and a port"),
            ("edge = 'dane.example:6433'", 3, "needs \"edge_key_file\""),
            ("edge_key_file = '/nowhere'", 6, "waltee keygen"),
            ("[sources.'../x']", 6, "a source's name"),
            ("[sources.rock]", 6, "needs the key \"primary\""),
            (twin, 6, "the same primary and slot"),
        ] {
            let error = format!("{:#}", parse(&format!("{GOOD}{added}\n")).unwrap_err());
            let place = format!("/etc/waltee.toml, line {line}: ");
            assert!(error.starts_with(&place), "{added}: {error}");
            assert!(error.contains(expected), "{added}: {error}");
            assert!(
                !error.contains("secret") && !error.contains('\n'),
                "{error}"
            );
        }
    }
}
