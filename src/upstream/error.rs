//! Errors that a server reports.

use anyhow::anyhow;

use crate::wire::SqlState;

/// An ErrorResponse, from either kind of connection.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct ServerError {
    state: String,
    message: String,
}

impl ServerError {
    pub fn parse(body: &[u8]) -> Self {
        let field = |tag| {
            let mut fields = body.split(|&byte| byte == 0);
            let value = fields.find_map(|field| field.strip_prefix(&[tag]));
            value.map(String::from_utf8_lossy)
        };
        let [state, message, detail] = [b'C', b'M', b'D'].map(field);
        let (state, message) = (state.unwrap_or_default(), message.unwrap_or_default());
        Self::new(&state, &message, detail.as_deref())
    }

    /// The error in one line, with the server's own words where it sent some.
    pub fn from_sql(error: tokio_postgres::Error) -> anyhow::Error {
        match error.as_db_error() {
            Some(it) => Self::new(it.code().code(), it.message(), it.detail()).into(),
            None => error.into(),
        }
    }

    /// Adds the remedy to a refused login.
    pub fn advise(error: anyhow::Error) -> anyhow::Error {
        let remedies = [
            (
                SqlState::INVALID_PASSWORD,
                "check the user and the password",
            ),
            (
                SqlState::INVALID_AUTHORIZATION,
                "the role needs LOGIN, and pg_hba.conf must admit it both for replication and to a database",
            ),
            (
                SqlState::INSUFFICIENT_PRIVILEGE,
                "the role needs REPLICATION (ALTER ROLE ... REPLICATION) and CONNECT on the database",
            ),
            (
                SqlState::INVALID_CATALOG_NAME,
                "set dbname to any database that the role may use",
            ),
            (
                SqlState::TOO_MANY_CONNECTIONS,
                "raise max_wal_senders or max_connections there; at wal_level = minimal, first set that to logical",
            ),
        ];
        match (remedies.iter()).find(|(it, _)| state(&error) == Some(it.code())) {
            Some((_, remedy)) => anyhow!("{error}; {remedy}"),
            None => error,
        }
    }

    fn new(state: &str, message: &str, detail: Option<&str>) -> Self {
        let detail = detail.map(|it| format!(" ({})", it.trim_end_matches('.')));
        let message = format!("{message}{}", detail.unwrap_or_default());
        Self {
            state: state.to_owned(),
            message: message.replace(char::is_control, " "),
        }
    }
}

/// The SQLSTATE of an error that came from a server.
pub fn state(error: &anyhow::Error) -> Option<&str> {
    Some(&error.downcast_ref::<ServerError>()?.state)
}
