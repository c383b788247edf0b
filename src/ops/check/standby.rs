//! What waltee needs of the standby on which it takes snapshots.

use anyhow::Result;

use super::findings::{Findings, setting};
use super::server::CheckedServer;
use crate::config::SourceConfig;
use crate::upstream::Conninfo;

pub async fn check(
    source: &SourceConfig,
    conninfo: &Conninfo,
    primary: Option<&CheckedServer>,
    findings: &mut Findings,
) -> Result<()> {
    let Some(server) = findings.connect(conninfo, conninfo.database()).await else {
        return Ok(());
    };
    let elsewhere = "point the key standby at a standby of this source, which pg_basebackup -R makes from waltee's port";
    if let Some(primary) = primary
        && let (theirs, ours) = (server.system_id().await?, primary.system_id().await?)
        && theirs != ours
    {
        let problem = format!("it is cluster {theirs}, and the primary is {ours}");
        findings.error(problem, elsewhere);
        return Ok(());
    }
    if !server.holds("pg_is_in_recovery()", &[]).await? {
        findings.error("it is not in recovery", elsewhere);
        return Ok(());
    }
    super::values::check_standby(source, &server, findings).await?;
    let feedback = "current_setting('hot_standby_feedback')::bool";
    if !server.holds(feedback, &[]).await? {
        let problem = "hot_standby_feedback is off, so vacuum on the primary can cancel a copy";
        findings.warning(problem, setting("hot_standby_feedback", "on", false));
    }
    // A role without pg_read_all_stats sees that there is a receiver, but not its port.
    let query = "SELECT sender_port FROM pg_stat_wal_receiver";
    let (receiver, listen) = (server.rows(query, &[]).await?.pop(), source.access.listen);
    let sender_port = receiver.map(|row| row.try_get::<_, Option<i32>>(0));
    let problem = match sender_port.transpose()? {
        None => "it is not streaming, as is to be expected only while waltee is down or the source has just started".to_owned(),
        Some(Some(port)) if port != i32::from(listen.port()) && source.spare_of.is_none() => {
            format!("it streams from port {port}, not from waltee, so snapshots cannot be exact")
        }
        Some(_) => return Ok(()),
    };
    let host = match listen.ip() {
        any if any.is_unspecified() => "THIS_MACHINE".to_owned(),
        address => address.to_string(),
    };
    let user = source.primary.user().replace('\'', "''");
    let to_waltee = format!("'host={host} port={} user={user}'", listen.port());
    let problem =
        problem + "; if you set primary_conninfo anew, keep its application_name and password";
    findings.warning(problem, setting("primary_conninfo", to_waltee, false));
    Ok(())
}
