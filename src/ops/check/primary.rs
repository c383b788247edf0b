//! What waltee needs of a primary. Where there is an edge, every connection here goes through it.

use anyhow::{Result, bail};

use super::findings::{Findings, quote, setting};
use super::server::CheckedServer;
use crate::config::SourceConfig;
use crate::store::SourceDir;
use crate::upstream::{CommitWait, Leftover, READ_FILE, ReplicationSession, Servers, WrongCluster};
use crate::wal::Major;

const FACTS: &str = "SELECT current_setting('wal_level') AS level, \
        current_setting('full_page_writes')::bool AS full_pages, \
        (SELECT rolreplication OR rolsuper FROM pg_roles WHERE rolname = current_user) AS replicates, \
        has_function_privilege($1::text, 'EXECUTE') AS reads_files, \
        current_setting('max_wal_senders')::int8 AS most_senders, \
        (SELECT count(*) FROM pg_stat_replication) AS senders, \
        current_setting('max_replication_slots')::int8 AS most_slots, \
        (SELECT count(*) FROM pg_replication_slots) AS slots, \
        slot_type, active, wal_status \
    FROM (SELECT) AS one LEFT JOIN pg_replication_slots ON slot_name = $2";

/// Returns the connection for SQL, if one was made, and what failovers have left on other servers.
/// `runs` is set if waltee is running the source.
pub async fn check(
    source: &SourceConfig,
    dir: &SourceDir,
    runs: bool,
    findings: &mut Findings,
) -> (Option<CheckedServer>, Vec<Leftover>) {
    let (conninfo, mut leftovers) = (&source.primary, Vec::new());
    let (server, session) = tokio::join!(findings.connect(conninfo, conninfo.database()), async {
        let session = ReplicationSession::open(conninfo, |_| Ok(())).await?;
        let servers = Servers {
            primary: conninfo,
            standby: source.standby.as_ref(),
            slot: source.slot.as_str(),
            current: &session.server,
            system_id: session.profile.cluster.system_id,
            history: &session.history,
        };
        leftovers = servers.leftovers().await;
        anyhow::Ok(identify(session, &source.name, dir).await)
    });
    let facts = match &server {
        Some(server) => settings(source, server, runs, session.is_ok(), findings).await,
        None => Ok(false),
    };
    let explained = findings.unless_failed(facts).unwrap_or_default();
    match session {
        Ok(Ok(major)) if !major.is_decoded() => findings.warning(
            format!("PostgreSQL {major} is relayed to standbys, but not decoded"),
            format!(
                "upgrade waltee, or use PostgreSQL {}",
                Major::decoded_range()
            ),
        ),
        Ok(identified) => drop(findings.unless_failed(identified)),
        Err(error) if explained && !format!("{error:#}").contains("no pg_hba.conf entry") => {}
        Err(error) => findings.refusal(&error, conninfo.user(), "replication"),
    }
    (server, leftovers)
}

/// Closes the session and returns its major. Fails if the cluster is not the stored one.
async fn identify(session: ReplicationSession, source: &str, dir: &SourceDir) -> Result<Major> {
    let found = session.profile.cluster;
    let check = || {
        let stored = dir.profile()?.map_or(found, |it| it.cluster);
        match WrongCluster::check(&session, stored) {
            Err(wrong) if wrong.may_be_upgrade() => bail!("{wrong} --source {source}"),
            checked => Ok(checked.map(|()| found.major)?),
        }
    };
    let outcome = check();
    session.close().await;
    outcome
}

/// Checks settings and privileges. Returns whether they explain a refused replication connection.
async fn settings(
    source: &SourceConfig,
    server: &CheckedServer,
    runs: bool,
    admitted: bool,
    findings: &mut Findings,
) -> Result<bool> {
    let (role, slot) = (quote(source.primary.user()), source.slot.as_str());
    let facts = server.row(FACTS, &[&READ_FILE, &slot]).await?;
    let count = |name| facts.try_get::<_, i64>(name);
    if facts.try_get::<_, &str>("level")? == "minimal" {
        findings.error(
            "wal_level is minimal",
            setting("wal_level", "logical", true),
        );
    }
    if !facts.try_get::<_, bool>("full_pages")? {
        let fix = setting("full_page_writes", "on", false);
        findings.error("full_page_writes is off", format!("{fix} CHECKPOINT;"));
    }
    let replicates: bool = facts.try_get("replicates")?;
    if !replicates {
        let fix = format!("ALTER ROLE {role} REPLICATION;");
        findings.error(format!("role {role} may not replicate"), fix);
    }
    let most = count("most_senders")?;
    let crowded = !admitted && count("senders")? >= most;
    if crowded {
        let fix = setting("max_wal_senders", most + 4, true);
        findings.error(format!("none of the {most} walsenders is free"), fix);
    }
    if !facts.try_get::<_, bool>("reads_files")? {
        let database = quote(source.primary.database());
        findings.error(
            format!("role {role} may not read the catalog's files"),
            format!("GRANT EXECUTE ON FUNCTION {READ_FILE} TO {role}; -- in database {database}"),
        );
    }
    if let Some(wait) =
        CommitWait::find(&server.0, &source.primary, source.wait_for_standby).await?
    {
        findings.warning(wait, CommitWait::REMEDY);
    }
    let most = count("most_slots")?;
    match facts.try_get("slot_type")? {
        None if count("slots")? >= most => findings.error(
            format!("none of the {most} replication slots is free"),
            setting("max_replication_slots", most + 4, true),
        ),
        None => {}
        Some("physical") if facts.try_get::<_, Option<&str>>("wal_status")? == Some("lost") => {
            findings.error(
                format!("slot \"{slot}\" has lost its WAL"),
                format!("SELECT pg_drop_replication_slot('{slot}');"),
            )
        }
        Some("physical") if runs || !facts.try_get("active")? => {}
        Some(_) => findings.error(
            format!("slot \"{slot}\" is in use for something else"),
            "set the source's key slot to another name",
        ),
    }
    Ok(crowded || !replicates)
}
