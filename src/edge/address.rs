//! Where to connect.

use std::fmt;
use std::net::Ipv6Addr;
use std::str::FromStr;

use anyhow::{Context, Error, Result};

/// `HOST:PORT`. The host is looked up at each connection, so that a name may move.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    pub host: String,
    pub port: u16,
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let (host, port) = text.rsplit_once(':')?;
            let plain = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
            let host = match host.strip_prefix('[') {
                Some(rest) => (rest.strip_suffix(']')).filter(|it| it.parse::<Ipv6Addr>().is_ok()),
                None => Some(host).filter(|it| !it.is_empty() && it.chars().all(plain)),
            };
            Some(Self {
                host: host?.to_owned(),
                port: port.parse().ok().filter(|&port| port > 0)?,
            })
        };
        parse().context("write a host and a port, such as \"dane.example:6433\" or \"[::1]:5432\"")
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.contains(':') {
            true => write!(f, "[{}]:{}", self.host, self.port),
            false => write!(f, "{}:{}", self.host, self.port),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_needs_both_parts() {
        for text in ["dane.example:6433", "127.0.0.1:1", "[::1]:5432"] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), text);
        }
        for text in [
            "dane",
            ":1",
            "dane:0",
            "dane:65536",
            "::1",
            "[dane]:1",
            "tcp://dane:1",
        ] {
            assert!(text.parse::<Address>().is_err(), "{text}");
        }
    }
}
