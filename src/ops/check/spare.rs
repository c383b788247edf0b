//! What a spare needs of its first.

use anyhow::Result;

use super::findings::Findings;
use super::server::CheckedServer;
use crate::config::SourceConfig;
use crate::source::differences_from_first;
use crate::upstream::{Conninfo, SpareLink, SpareRequest};

pub async fn check(
    source: &SourceConfig,
    first: &Conninfo,
    primary: Option<&CheckedServer>,
    findings: &mut Findings,
) -> Result<()> {
    let mut link = SpareLink::open(first).await?;
    let state = link.ask(SpareRequest::Look, |_| Ok(())).await?;
    let theirs = link.0.profile.cluster.system_id;
    if let Some(primary) = primary
        && let ours = primary.system_id().await?
        && ours != theirs.0
    {
        let problem = format!("it has cluster {theirs}, and the primary is {ours}");
        findings.error(problem, "point spare_of at this source's port on the first");
    }
    for difference in differences_from_first(source, &source.targets, &state) {
        findings.warning(difference, "copy them from the first's configuration file");
    }
    Ok(())
}
