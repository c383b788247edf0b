//! Whether commits on the primary wait for a position that waltee reports only for a standby.

use std::time::Duration;

use anyhow::Result;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tokio_postgres::{Client, SimpleQueryMessage};

use super::{Conninfo, Feedback, Primary};
use crate::alerts::{AlertKind, Alerts};
use crate::wal::Lsn;
use crate::wire::SqlError;

/// The least time between two readings of the primary's settings, and the most that one may take.
const READ_INTERVAL: Duration = Duration::from_secs(10);
const TICK: Duration = Duration::from_millis(500);

/// `synchronous_commit` may also be set for a role or a database.
const SETTINGS: &str = "SELECT pg_catalog.current_setting('synchronous_standby_names'), \
    pg_catalog.current_setting('synchronous_commit') = 'remote_apply' OR EXISTS ( \
        SELECT FROM pg_catalog.pg_db_role_setting, pg_catalog.unnest(setconfig) AS setting \
        WHERE pg_catalog.lower(setting) = 'synchronous_commit=remote_apply')";

/// The reason why commits hang while no standby streams from waltee.
pub struct CommitWait {
    application_name: String,
    setting: &'static str,
}

impl CommitWait {
    pub const REMEDY: &str = "keep a standby streaming from waltee, or name only other standbys in synchronous_standby_names";

    /// Reads the settings of the primary to which `conninfo` has connected `client`.
    pub async fn find(
        client: &Client,
        conninfo: &Conninfo,
        wait_for_standby: bool,
    ) -> Result<Option<Self>> {
        let messages = (client.simple_query(SETTINGS).await).map_err(SqlError::from_sql)?;
        let application_name = conninfo.application_name();
        let setting = messages.iter().find_map(|message| {
            let SimpleQueryMessage::Row(row) = message else {
                return None;
            };
            let column = |index: usize| row.try_get(index).ok().flatten();
            match (includes(column(0)?, application_name), column(1)?) {
                (true, "t") => Some("synchronous_commit = remote_apply"),
                (true, _) if wait_for_standby => Some("wait_for_standby"),
                _ => None,
            }
        });
        Ok(setting.map(|setting| Self {
            application_name: application_name.to_owned(),
            setting,
        }))
    }

    /// Keeps the alert standing while the settings hold and no standby is connected. The primary
    /// is asked only then, and not while it is idle and all is well.
    pub async fn watch(
        primary: Primary,
        feedback: watch::Receiver<Feedback>,
        wait_for_standby: bool,
        alerts: Alerts,
    ) {
        let (mut found, mut read_at, mut due) = (None, Lsn::ZERO, Instant::now());
        loop {
            sleep(TICK).await;
            let has_standby = feedback.borrow().replayed != Lsn::ZERO;
            let streams = primary.is_streaming();
            let (conninfo, end) = (primary.conninfo(), primary.spool.head().written);
            let may_differ = found.is_some() || end != read_at;
            if !has_standby && streams && may_differ && due <= Instant::now() {
                let read = async {
                    Self::find(&conninfo.sql(None).await?, conninfo, wait_for_standby).await
                };
                match timeout(READ_INTERVAL, read)
                    .await
                    .unwrap_or_else(|late| Err(late.into()))
                {
                    Ok(read) => (found, read_at) = (read, end),
                    Err(error) => tracing::debug!("cannot read the primary's settings: {error:#}"),
                }
                due = Instant::now() + READ_INTERVAL;
            }
            let standing = found.iter().filter(|_| !has_standby);
            let messages = standing.map(|it| format!("{it}, and none does; {}", Self::REMEDY));
            alerts.set(AlertKind::CommitsWait, messages.collect());
        }
    }
}

impl std::fmt::Display for CommitWait {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "synchronous_standby_names takes in \"{}\", so with {} commits on the primary can hang unless a standby streams from waltee",
            self.application_name, self.setting
        )
    }
}

/// Returns whether a value of `synchronous_standby_names` matches a name. The grammar is
/// `syncrep_gram.y`'s: a list of names, perhaps in parentheses after a method and a number.
fn includes(setting: &str, application_name: &str) -> bool {
    let (mut names, mut name, mut quoted) = (Vec::new(), String::new(), false);
    let mut chars = setting.chars().peekable();
    while let Some(next) = chars.next() {
        match next {
            '"' if quoted && chars.next_if_eq(&'"').is_some() => name.push('"'),
            '"' => quoted = !quoted,
            _ if quoted => name.push(next),
            '(' => name.clear(),
            ',' => names.push(std::mem::take(&mut name)),
            _ if next == ')' || next.is_ascii_whitespace() => {}
            _ => name.push(next),
        }
    }
    names.push(name);
    (names.iter()).any(|it| it == "*" || it.eq_ignore_ascii_case(application_name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_matches_in_any_form_of_the_list() {
        for setting in ["*", "WALTEE", "a, waltee", "ANY 2 (a,\"waltee\" )", "1(*)"] {
            assert!(includes(setting, "waltee"), "{setting}");
        }
        for setting in ["", "waltee2", "\"a,waltee\"", "FIRST 1 (a, b)"] {
            assert!(!includes(setting, "waltee"), "{setting}");
        }
        assert!(includes(r#"2 ("a ""(b", c)"#, "a \"(b") && !includes("2 (a, b)", "2"));
    }
}
