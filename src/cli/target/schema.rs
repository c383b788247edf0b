//! `waltee target schema`: print a mirror's DDL. It needs the standbys, and no running waltee.

use anyhow::{Context, Result};

use crate::alerts::Alerts;
use crate::cli::operator::DataDirFlags;
use crate::cli::process::{block_on, print};
use crate::config::Config;
use crate::names::Redaction;
use crate::store::{ChangeLog, SourceDir};
use crate::targets::schema::MergedSchema;
use crate::withholding::Withholding;

pub fn run(name: &str, flags: DataDirFlags, only: Option<&str>) -> Result<()> {
    let config = Config::load(
        flags
            .config()
            .context("give --config, which describes the target")?,
    )?;
    let sources = config
        .sources
        .iter()
        .filter(|it| only.is_none_or(|name| it.name == name));
    let readers: Vec<_> = sources
        .filter_map(|source| Some((source, source.targets.iter().find(|it| it.name == name)?)))
        .collect();
    let (_, target) = readers
        .first()
        .with_context(|| format!("no target {name:?} reads {}", only.unwrap_or("a source")))?;
    let mut schema = MergedSchema::new(target)?;
    block_on(async {
        for (source, _) in &readers {
            let place = || format!("source {}", source.name);
            let standby = source
                .standby
                .as_ref()
                .context("its tables are read from a standby; set standby")
                .with_context(place)?;
            // What was withheld before a rename stays so.
            let dir = SourceDir::new(&config.data_dir, &source.name);
            let history = Some(
                Withholding::open(&dir, ChangeLog::new(dir.log()), Alerts::default()).history(),
            );
            let redaction = Redaction {
                history,
                ..source.redaction.clone()
            };
            schema
                .add(&source.name, standby, &redaction)
                .await
                .with_context(place)?;
        }
        Ok(())
    })?;
    print(&schema.script())
}
