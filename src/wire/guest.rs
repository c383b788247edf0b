//! A client of the port as the guest of another server.

use std::pin::Pin;

use super::Connection;
use super::scram::ClientKey;
use crate::datum::Name;

/// Whom to log in as. Nothing else vouches for the session.
pub struct ClientLogin {
    pub user: Name,
    pub database: Name,
    /// `None` if the client was let in without a password.
    pub key: Option<ClientKey>,
    pub settings: Vec<(String, String)>,
}

/// An ordinary session that is ready for a query.
pub struct StandbySession {
    pub connection: Connection,
    /// What the server reported in ParameterStatus messages.
    pub parameters: Vec<(String, String)>,
    /// Sends a CancelRequest, and ends when the server has taken it or cannot be reached.
    pub cancel: Box<dyn Fn() -> Pin<Box<dyn Future<Output = ()> + Send>> + Send + Sync>,
}

impl ClientLogin {
    /// The settings as the `options` of a startup packet. As parameters of their own, they could
    /// pass for `user` or `replication`.
    pub fn options(&self) -> String {
        let mut options = String::new();
        for (name, value) in &self.settings {
            options.push_str(" -c ");
            for character in format!("{name}={value}").chars() {
                if matches!(character, '\\' | ' ' | '\t'..='\r') {
                    options.push('\\');
                }
                options.push(character);
            }
        }
        options
    }
}
