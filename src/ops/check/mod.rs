//! `waltee check`: trying a configuration on the real servers. It changes nothing anywhere, and
//! goes on after a finding, so that one run reports every problem.

mod findings;
mod machine;
mod names;
mod primary;
mod server;
mod spare;
mod standby;
mod tables;
mod target;
mod values;

use std::collections::BTreeMap;

use futures_util::future::join_all;

pub use self::findings::{Findings, describe};
use self::findings::{quote, setting};
use self::server::CheckedServer;
use self::tables::TableName;
use crate::config::{Config, SourceConfig};
use crate::store::{PairRole, Pairing, SourceDir};
use crate::upstream::{Conninfo, Replaced};

/// Returns the findings for this machine, each source and each target.
pub async fn check(config: &Config) -> Vec<Findings> {
    let running = super::monitor::running_config(&config.data_dir)
        .await
        .ok()
        .flatten();
    let mut all_findings = vec![machine::check(config, running.as_ref()).await];
    let sources = config.sources.iter().map(|source| {
        let mut running = running.iter().flat_map(|it| &it.sources);
        let runs = running.any(|it| it.name == source.name && it.slot == source.slot);
        check_source(source, SourceDir::new(&config.data_dir, &source.name), runs)
    });
    let mut targets = BTreeMap::new();
    for (source, (found, tables)) in config.sources.iter().zip(join_all(sources).await) {
        all_findings.extend(found);
        for (target, tables) in source.targets.iter().zip(tables) {
            let (_, sources, all) = targets
                .entry(&target.name)
                .or_insert((target, 0, Vec::new()));
            *sources += 1;
            all.extend(tables);
        }
    }
    let targets = targets
        .values()
        .map(|(it, sources, tables)| target::check(it, *sources, tables));
    all_findings.extend(join_all(targets).await);
    all_findings
}

/// Checks a source's servers. Also returns, for each of its targets, the tables that it would get.
async fn check_source(
    source: &SourceConfig,
    dir: SourceDir,
    runs: bool,
) -> (Vec<Findings>, Vec<Vec<TableName>>) {
    let name = &source.name;
    let mut of_primary = Findings::of_server(name, "primary", &source.primary);
    let role = Pairing::load(&dir).ok().flatten().map(|it| it.role);
    if role == Some(PairRole::Replaced) && source.spare_of.is_none() {
        of_primary.unless_failed::<()>(Err(Replaced.into()));
    }
    // In a pair, the other waltee may be the one that streams.
    let uses_slot = runs || role.is_some() || source.spare_of.is_some();
    let (primary, leftovers) = primary::check(source, &dir, uses_slot, &mut of_primary).await;
    let standbys = source
        .standby
        .as_ref()
        .map(Conninfo::hosts)
        .unwrap_or_default();
    let (on_standby, elsewhere): (Vec<_>, Vec<_>) =
        (leftovers.into_iter()).partition(|it| standbys.contains(&it.server));
    elsewhere.into_iter().for_each(|it| of_primary.leftover(it));
    if let Some(primary) = &primary {
        let checked = names::check(source, primary, &mut of_primary).await;
        of_primary.unless_failed(checked);
        let checked = values::check_toast(source, &dir, primary, &mut of_primary).await;
        of_primary.unless_failed(checked);
    }
    let mut tables = Vec::new();
    for target in &source.targets {
        let found = match &primary {
            Some(primary) => tables::check(source, primary, target, &mut of_primary).await,
            None => Ok(Vec::new()),
        };
        tables.push(of_primary.unless_failed(found).unwrap_or_default());
    }
    let mut all_findings = vec![of_primary];
    if let Some(first) = &source.spare_of {
        let mut findings = Findings::of_server(name, "first", first);
        let checked = spare::check(source, first, primary.as_ref(), &mut findings).await;
        findings.unless_failed(checked);
        all_findings.push(findings);
    }
    if let Some(conninfo) = &source.standby {
        let mut findings = Findings::of_server(name, "standby", conninfo);
        on_standby.into_iter().for_each(|it| findings.leftover(it));
        let checked = standby::check(source, conninfo, primary.as_ref(), &mut findings).await;
        findings.unless_failed(checked);
        all_findings.push(findings);
    }
    (all_findings, tables)
}
