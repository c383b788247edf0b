//! What waltee needs of a primary. Where there is an edge, every connection here goes through it.

use anyhow::Result;

use super::{Server, Verdict, quote, setting};
use crate::config::SourceConfig;
use crate::store::SourceDir;
use crate::upstream::{READ_FILE, Session, WrongCluster};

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

/// `runs` tells that waltee is running the source now. Gives the connection for SQL, if one is had.
pub async fn check(
    source: &SourceConfig,
    dir: &SourceDir,
    runs: bool,
    verdict: &mut Verdict,
) -> Option<Server> {
    let conninfo = &source.primary;
    let (server, session) = tokio::join!(verdict.connect(conninfo, conninfo.database()), async {
        anyhow::Ok(identify(Session::open(conninfo, |_| Ok(())).await?, dir).await)
    });
    let facts = match &server {
        Some(server) => settings(source, server, runs, session.is_ok(), verdict).await,
        None => Ok(false),
    };
    let explained = verdict.unless_failed(facts).unwrap_or_default();
    match session {
        Ok(Ok(None)) => {}
        Ok(Ok(Some(major))) => verdict.warning(
            format!("PostgreSQL {major} is relayed to standbys, but not decoded"),
            "upgrade waltee, or use PostgreSQL 14 to 18",
        ),
        Ok(wrong) => drop(verdict.unless_failed(wrong)),
        Err(error) if explained && !format!("{error:#}").contains("no pg_hba.conf entry") => {}
        Err(error) => verdict.refusal(&error, conninfo.user(), "replication"),
    }
    server
}

/// Refuses another cluster than the stored one, and gives the major if it cannot be decoded.
async fn identify(session: Session, dir: &SourceDir) -> Result<Option<String>> {
    let major = session.profile.cluster.major;
    let stored = dir.profile().map_err(anyhow::Error::from);
    let same = stored.and_then(|stored| match stored {
        Some(stored) => Ok(WrongCluster::check(&session, stored.cluster)?),
        None => Ok(()),
    });
    session.close().await;
    same.map(|()| major.page_magic().is_none().then(|| major.to_string()))
}

/// Says whether something was found that keeps a replication connection from being `admitted`.
async fn settings(
    source: &SourceConfig,
    server: &Server,
    runs: bool,
    admitted: bool,
    verdict: &mut Verdict,
) -> Result<bool> {
    let (role, slot) = (quote(source.primary.user()), source.slot.as_str());
    let facts = server.row(FACTS, &[&READ_FILE, &slot]).await?;
    let count = |name| facts.try_get::<_, i64>(name);
    let level: &str = facts.try_get("level")?;
    if level == "minimal" {
        verdict.error(
            format!("wal_level is {level}"),
            setting("wal_level", "logical", true),
        );
    }
    if !facts.try_get::<_, bool>("full_pages")? {
        let fix = setting("full_page_writes", "on", false);
        verdict.error("full_page_writes is off", format!("{fix} CHECKPOINT;"));
    }
    let replicates: bool = facts.try_get("replicates")?;
    if !replicates {
        verdict.error(
            format!("role {role} may not replicate"),
            format!("ALTER ROLE {role} REPLICATION;"),
        );
    }
    let most = count("most_senders")?;
    let crowded = !admitted && count("senders")? >= most;
    if crowded {
        let fix = setting("max_wal_senders", most + 4, true);
        verdict.error(format!("none of the {most} walsenders is free"), fix);
    }
    if !facts.try_get::<_, bool>("reads_files")? {
        let database = quote(source.primary.database());
        verdict.error(
            format!("role {role} may not read the catalog's files"),
            format!("GRANT EXECUTE ON FUNCTION {READ_FILE} TO {role}; -- in database {database}"),
        );
    }
    let (most, rename) = (
        count("most_slots")?,
        "set the source's key slot to another name",
    );
    match facts.try_get("slot_type")? {
        None if count("slots")? >= most => verdict.error(
            format!("none of the {most} replication slots is free"),
            setting("max_replication_slots", most + 4, true),
        ),
        None => {}
        Some("physical") if facts.try_get::<_, Option<&str>>("wal_status")? == Some("lost") => {
            verdict.error(
                format!("slot \"{slot}\" has lost its WAL"),
                format!("SELECT pg_drop_replication_slot('{slot}');"),
            )
        }
        Some("physical") if runs || !facts.try_get("active")? => {}
        Some(_) => verdict.error(
            format!("slot \"{slot}\" is in use for something else"),
            rename,
        ),
    }
    Ok(crowded || !replicates)
}
