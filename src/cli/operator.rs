//! What `waltee status`, `slot` and `target` share: finding the data directory, and printing tables.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use crate::config::{Config, SourceConfig};
use crate::store::{SourceDir, disk};

#[derive(clap::Args)]
pub struct DataDirFlags {
    /// The configuration file that waltee runs with
    #[arg(long, value_name = "FILE", global = true)]
    config: Option<PathBuf>,
    /// The data directory, in place of --config
    #[arg(long, value_name = "DIR", global = true)]
    data_dir: Option<PathBuf>,
}

impl DataDirFlags {
    pub fn config(&self) -> Option<&Path> {
        self.config.as_deref()
    }

    pub fn path(&self) -> Result<PathBuf> {
        match (&self.config, &self.data_dir) {
            (Some(config), None) => Config::data_dir_in(config),
            (None, Some(root)) => Ok(root.clone()),
            _ => bail!("give either --config or --data-dir"),
        }
    }

    /// Returns the chosen source, or the only one that the data directory holds.
    pub fn one_source(&self, chosen: Option<String>) -> Result<String> {
        let names = chosen.map_or_else(|| sources(&self.path()?, None), |it| Ok(vec![it]))?;
        match &names[..] {
            [name] => Ok(name.clone()),
            _ => bail!("choose a source with --source: {}", names.join(", ")),
        }
    }

    /// Returns a source's settings as the file has them.
    pub fn source_config(&self, name: &str) -> Result<SourceConfig> {
        let path = (self.config()).context("this takes the source's settings; give --config")?;
        let mut config = Config::load(path)?;
        config.keep_only(name)?;
        Ok(config.sources.remove(0))
    }
}

/// Returns the sources that the directory holds, or the chosen one of them.
pub(super) fn sources(root: &Path, chosen: Option<&str>) -> Result<Vec<String>> {
    let mut names = disk::list(root)?;
    names.retain(|name| SourceDir::new(root, name).holds_source());
    let root = root.display();
    match chosen {
        _ if names.is_empty() => bail!("{root} holds no source; give waltee's data directory"),
        None => Ok(names),
        Some(name) if names.iter().any(|known| known == name) => Ok(vec![name.to_owned()]),
        Some(name) => bail!("{root} has no source {name:?}, only {}", names.join(", ")),
    }
}

pub(super) fn table<const N: usize>(rows: &[[String; N]]) -> String {
    let widths: [usize; N] =
        std::array::from_fn(|n| rows.iter().map(|row| row[n].len()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell:width$}  "));
        format!("{}\n", cells.collect::<String>().trim_end())
    };
    rows.iter().map(line).collect()
}
