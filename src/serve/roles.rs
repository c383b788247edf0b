//! The primary's rules on who may log in, and to which database.

use std::collections::HashSet;

use crate::catalog::{Directory, Role};
use crate::change::Database;
use crate::datum::Name;
use crate::wal::{Oid, Timestamp};
use crate::wire::scram::Verifier;
use crate::wire::{SqlError, SqlState};

/// Returns the verifier for a role's password. The error is for the log only.
pub fn verifier(
    directory: &Directory,
    user: &Name,
    now: Timestamp,
) -> Result<Verifier, &'static str> {
    let role = find(directory, user).ok_or("it does not exist")?;
    if role.valid_until.is_some_and(|end| end < now) {
        return Err("its password has expired");
    }
    Verifier::parse(role.password.as_deref().ok_or("it has no password")?)
        .ok_or("its password is an MD5 hash; set it again with password_encryption = scram-sha-256")
}

/// Returns the role, if it may use the port.
pub fn admit<'a>(directory: &'a Directory, user: &Name) -> Result<&'a Role, SqlError> {
    let refuse = |state, fault| Err(SqlError::new(state, format!("role \"{user}\" {fault}")));
    let unauthorized = |fault| refuse(SqlState::INVALID_AUTHORIZATION, fault);
    match find(directory, user) {
        None => unauthorized("does not exist"),
        Some(role) if !role.login => unauthorized("is not permitted to log in"),
        Some(role) if role.replication || role.superuser => Ok(role),
        Some(_) => refuse(
            SqlState::INSUFFICIENT_PRIVILEGE,
            "lacks the REPLICATION attribute; give it with ALTER ROLE on the primary",
        ),
    }
}

/// Returns the database, if the role may use the port and connect to it.
pub fn connect(directory: &Directory, user: &Name, name: &Name) -> Result<Database, SqlError> {
    let (role, mut databases) = (admit(directory, user)?, directory.databases.iter());
    let (state, message) = match databases.find(|it| it.database.name == *name) {
        None => (
            SqlState::INVALID_CATALOG_NAME,
            format!("database \"{name}\" does not exist"),
        ),
        Some(access) if !access.open => (
            SqlState::NOT_IN_PREREQUISITE_STATE,
            format!("database \"{name}\" is not currently accepting connections"),
        ),
        Some(access) if role.superuser || acts_as_any(directory, role, &access.connect) => {
            return Ok(access.database.clone());
        }
        Some(_) => (
            SqlState::INSUFFICIENT_PRIVILEGE,
            format!("permission denied for database \"{name}\"; GRANT CONNECT on the primary"),
        ),
    };
    Err(SqlError::new(state, message))
}

pub fn find<'a>(directory: &'a Directory, user: &Name) -> Option<&'a Role> {
    directory.roles.iter().find(|role| role.name == *user)
}

/// Returns whether `role` has the privileges of one of `grantees`.
fn acts_as_any(directory: &Directory, role: &Role, grantees: &[Oid]) -> bool {
    let mut reached = HashSet::from([Oid::INVALID, role.oid]);
    let mut unvisited = vec![role];
    while let Some(member) = unvisited.pop() {
        for &group in member.inherits.iter().filter(|&&it| reached.insert(it)) {
            unvisited.extend(directory.roles.iter().find(|role| role.oid == group));
        }
    }
    grantees.iter().any(|grantee| reached.contains(grantee))
}
