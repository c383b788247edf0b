//! The options of a connection string, completed from the environment and checked.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Result, anyhow, bail, ensure};

use super::{mistakes, syntax};

type Options = BTreeMap<&'static str, String>;

/// libpq's options: the name, its environment variable, and the values that waltee can honour.
/// An option that asks for more than waltee does is refused, never ignored.
const OPTIONS: &[(&str, &str, Values)] = &[
    ("application_name", "PGAPPNAME", ANY),
    ("channel_binding", "PGCHANNELBINDING", BINDINGS),
    ("client_encoding", "", ANY),
    ("connect_timeout", "PGCONNECT_TIMEOUT", ANY),
    ("dbname", "PGDATABASE", ANY),
    ("fallback_application_name", "", ANY),
    ("gssdelegation", "", ANY),
    ("gssencmode", "PGGSSENCMODE", Some(&["disable", "prefer"])),
    ("host", "PGHOST", ANY),
    ("hostaddr", "PGHOSTADDR", ANY),
    ("keepalives", "", Some(&["0", "1"])),
    ("keepalives_count", "", ANY),
    ("keepalives_idle", "", ANY),
    ("keepalives_interval", "", ANY),
    ("krbsrvname", "", ANY),
    ("load_balance_hosts", "", Some(&["disable"])),
    ("max_protocol_version", "", ANY),
    (
        "min_protocol_version",
        "PGMINPROTOCOLVERSION",
        Some(&["3.0"]),
    ),
    ("options", "PGOPTIONS", ANY),
    ("passfile", "PGPASSFILE", ANY),
    ("password", "PGPASSWORD", ANY),
    ("port", "PGPORT", ANY),
    ("replication", "", ANY),
    ("require_auth", "PGREQUIREAUTH", NONE),
    ("requirepeer", "PGREQUIREPEER", NONE),
    ("service", "PGSERVICE", NONE),
    ("ssl_max_protocol_version", "PGSSLMAXPROTOCOLVERSION", TLS),
    ("ssl_min_protocol_version", "PGSSLMINPROTOCOLVERSION", TLS),
    ("sslcert", "PGSSLCERT", ANY),
    ("sslcertmode", "PGSSLCERTMODE", Some(&["allow", "disable"])),
    ("sslcompression", "", ANY),
    ("sslcrl", "PGSSLCRL", ANY),
    ("sslcrldir", "PGSSLCRLDIR", ANY),
    ("sslkey", "PGSSLKEY", ANY),
    ("sslmode", "PGSSLMODE", SSL_MODES),
    ("sslnegotiation", "PGSSLNEGOTIATION", NEGOTIATIONS),
    ("sslpassword", "", ANY),
    ("sslrootcert", "PGSSLROOTCERT", ANY),
    ("sslsni", "PGSSLSNI", Some(&["0", "1"])),
    ("target_session_attrs", "PGTARGETSESSIONATTRS", TARGETS),
    ("tcp_user_timeout", "", ANY),
    ("user", "PGUSER", ANY),
];

type Values = Option<&'static [&'static str]>;
const ANY: Values = None;
const NONE: Values = Some(&[]);
const BINDINGS: Values = Some(&["disable", "prefer", "require"]);
const NEGOTIATIONS: Values = Some(&["postgres", "direct"]);
const TLS: Values = Some(&["TLSv1", "TLSv1.1", "TLSv1.2", "TLSv1.3"]);
const SSL_MODES: Values = Some(&[
    "disable",
    "allow",
    "prefer",
    "require",
    "verify-ca",
    "verify-full",
]);
const TARGETS: Values = Some(&[
    "any",
    "primary",
    "standby",
    "prefer-standby",
    "read-write",
    "read-only",
]);

/// The options whose values are paths.
const PATHS: [&str; 6] = [
    "passfile",
    "sslcert",
    "sslcrl",
    "sslcrldir",
    "sslkey",
    "sslrootcert",
];

/// Returns the options that have a value. Relative paths in `text` start from `base`.
pub fn resolve(text: &str, base: &Path, env: impl Fn(&str) -> Option<String>) -> Result<Options> {
    let (mut given, mut options) = (given(text)?, Options::new());
    for &(name, variable, allowed) in OPTIONS {
        let is_given = given.contains_key(name);
        let (origin, value) = match given.remove(name) {
            None if !variable.is_empty() => (variable, env(variable)),
            value => (name, value),
        };
        let Some(mut value) = value.filter(|value| !value.is_empty()) else {
            continue;
        };
        if let Some(values) = allowed {
            ensure!(
                !values.is_empty(),
                "waltee does not support {origin}; leave it unset"
            );
            let is_it =
                |it: &&&str| **it == value || allowed == TLS && it.eq_ignore_ascii_case(&value);
            let Some(known) = values.iter().find(is_it) else {
                bail!("{origin} must be one of: {}", values.join(", "));
            };
            value = (*known).to_owned();
        }
        mistakes::check(name, &value)?;
        if is_given && PATHS.contains(&name) && value != "system" {
            value = base.join(value).to_string_lossy().into_owned();
        }
        options.insert(name, value);
    }
    if env("PGREQUIRESSL").is_some_and(|it| it.starts_with('1')) {
        options.entry("sslmode").or_insert("require".into());
    }
    if options.get("sslrootcert").is_some_and(|it| it == "system") {
        let mode = options.entry("sslmode").or_insert("verify-full".into());
        ensure!(
            mode == "verify-full",
            "sslrootcert=system needs sslmode=verify-full"
        );
    }
    check_tls(&options)?;
    Ok(options)
}

fn given(text: &str) -> Result<Options> {
    let (mut given, mut after_password) = (Options::new(), false);
    for (index, (mut key, mut value)) in syntax::parse(text)?.into_iter().enumerate() {
        if key == "requiressl" {
            let mode = if value.starts_with('1') {
                "require"
            } else {
                "prefer"
            };
            (key, value) = ("sslmode".into(), mode.into());
        }
        let Some(&(name, ..)) = OPTIONS.iter().find(|option| option.0 == key) else {
            return Err(unknown_option(&key, index + 1, after_password));
        };
        after_password = mistakes::SECRETS.contains(&name);
        given.insert(name, value);
    }
    Ok(given)
}

fn check_tls(options: &Options) -> Result<()> {
    let get = |name, default| options.get(name).map_or(default, String::as_str);
    ensure!(
        get("sslnegotiation", "") != "direct"
            || !["disable", "allow", "prefer"].contains(&get("sslmode", "prefer")),
        "sslnegotiation=direct needs sslmode=require or stricter"
    );
    // The names of the versions sort as the versions do.
    ensure!(
        get("ssl_min_protocol_version", "TLSv1.2") <= get("ssl_max_protocol_version", "TLSv1.3"),
        "ssl_max_protocol_version is below ssl_min_protocol_version; raise it"
    );
    Ok(())
}

/// A key that is like no option may be part of a password, so it is told by its number.
fn unknown_option(key: &str, number: usize, after_password: bool) -> anyhow::Error {
    let distance = |name: &&str| strsim::damerau_levenshtein(name, &key.to_lowercase());
    let closest = OPTIONS.iter().map(|option| option.0).min_by_key(distance);
    match closest.filter(|name| distance(name) <= 2) {
        Some(name) if after_password => {
            anyhow!("unknown connection option after the password; did you mean \"{name}\"?")
        }
        Some(name) => anyhow!("unknown connection option \"{key}\"; did you mean \"{name}\"?"),
        None if after_password => anyhow!(
            "unknown connection option after the password; put a password with spaces in single quotes"
        ),
        None => anyhow!(
            "unknown connection option number {number}; use libpq's, such as host or dbname"
        ),
    }
}
