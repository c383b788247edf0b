//! Refusing a connection string in which a password has slipped into another value.
//!
//! Hosts, users, databases and paths appear in errors, both waltee's and the server's. So such a
//! string is never used, and these errors quote nothing of it.

use std::net::Ipv6Addr;

use anyhow::{Result, ensure};

/// The options whose values are never shown.
pub const SECRETS: [&str; 2] = ["password", "sslpassword"];

/// Checks a value as it was typed, with neither quotes nor percent-encoding around it.
pub fn check_bare(key: &str, value: &str) -> Result<()> {
    let separates = |c: char| "=:;".contains(c) || c.is_whitespace() && c != ' ';
    ensure!(
        !["user", "dbname"].contains(&key) || !value.contains(separates),
        "{key} seems to run into the next option; separate options with plain spaces, and put a name that has \"=\", \":\" or \";\" in single quotes (in a URI, percent-encode it)"
    );
    Ok(())
}

/// Checks the value of a known option.
pub fn check(name: &str, value: &str) -> Result<()> {
    ensure!(!value.contains('\0'), "{name} has a zero byte; remove it");
    if SECRETS.contains(&name) {
        return Ok(());
    }
    ensure!(
        !value.contains("://") && !assigns_password(name, value),
        "{name} seems to hold a password or a URI; separate options with plain spaces, and check the quotes"
    );
    ensure!(
        name != "host" || value.split(',').map(str::trim).all(is_host),
        "host must be a name, an address or a socket's directory; give port, user and password as options of their own"
    );
    Ok(())
}

fn assigns_password(name: &str, value: &str) -> bool {
    value.match_indices(['=', ':']).any(|(at, _)| {
        let before = value[..at].trim_end().to_lowercase();
        let mut words = before.rsplit(|c: char| !c.is_alphanumeric() && !"._".contains(c));
        let word = words.next().unwrap_or_default();
        // `options` may set a custom setting, whose name has a dot.
        let is_setting = name == "options" && word.contains('.');
        let spellings = ["password", "passwd", "pass", "pwd", "pw"];
        !is_setting
            && (spellings.iter().any(|it| word.ends_with(it)) && name != "options"
                || spellings.contains(&word)
                || strsim::damerau_levenshtein(word, "password") <= 2)
    })
}

fn is_host(host: &str) -> bool {
    let (address, zone) = host.split_once('%').unwrap_or((host, ""));
    let is_name = |text: &str| {
        text.chars()
            .all(|c| c.is_alphanumeric() || "-._".contains(c))
    };
    host.starts_with('/') || is_name(host) || address.parse::<Ipv6Addr>().is_ok() && is_name(zone)
}
