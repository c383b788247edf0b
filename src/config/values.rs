//! Values as people write them.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;

use crate::names::unquote;

/// A size with its unit. As in `postgresql.conf`, a kB is 1024 bytes.
pub fn size(text: &str) -> Result<u64> {
    let parse = || {
        let (number, unit) = text.split_at(text.find(char::is_alphabetic)?);
        let unit = unit.to_lowercase();
        let prefix = unit.strip_suffix("ib").or(unit.strip_suffix('b'));
        let prefixes = ["", "k", "m", "g", "t", "p"];
        let power = (prefixes.iter()).position(|&it| it == prefix.unwrap_or(&unit))?;
        let bytes = number.trim().parse::<f64>().ok()? * 1024_f64.powi(power as i32);
        (1.0..1e19).contains(&bytes).then_some(bytes as u64)
    };
    parse().context("write a size with its unit, such as \"500GB\" or \"1.5 TB\"")
}

pub fn duration(text: &str) -> Result<Duration> {
    // "M" would be a month and "m" a minute, which is too fine a difference to hang history on.
    let months = text.split(|c: char| !c.is_alphabetic()).any(|it| it == "M");
    let parsed = humantime::parse_duration(&text.to_lowercase()).ok();
    (parsed.filter(|_| !months))
        .context("write a time with its unit, such as \"30min\", \"12h\" or \"7 days\"")
}

pub fn count(text: &str) -> Result<usize> {
    let count = text.parse().ok().filter(|it| (1..=100_000).contains(it));
    count.context("write a whole number from 1 to 100000")
}

/// An address and port to listen on. Of a name's addresses, IPv4 comes first.
pub fn address(text: &str) -> Result<SocketAddr> {
    let addresses = text.to_socket_addrs().into_iter().flatten();
    let address = addresses.min_by_key(SocketAddr::is_ipv6);
    address.context("write an address and a port, such as \"127.0.0.1:6432\"")
}

pub fn network(text: &str) -> Result<IpNet> {
    let single = || text.parse::<IpAddr>().ok().map(IpNet::from);
    (text.parse().ok().or_else(single))
        .context("write networks or addresses, such as [\"10.20.0.0/16\", \"::1\"]")
}

/// A path that starts from `base` if it is relative, or from the home directory after `~`.
pub fn path(text: &str, base: &Path) -> Result<PathBuf> {
    ensure!(!text.is_empty(), "the path is empty");
    match Path::new(text).strip_prefix("~") {
        Ok(rest) => Ok(std::env::home_dir().context("\"~\" needs HOME")?.join(rest)),
        Err(_) => Ok(base.join(text)),
    }
}

/// Reads a name of one part, with or without double quotes.
pub fn name(text: &str) -> Result<String> {
    let name = unquote(text, '"');
    let sound = (1..=63).contains(&name.len()) && !name.contains('\0');
    ensure!(sound, "write a name of 1 to 63 bytes");
    Ok(name)
}

/// Reads `schema.table`, for a table that waltee creates. Its own name may hold dots unquoted.
pub fn table(text: &str) -> Result<(String, String)> {
    let dot =
        |at: &usize| !text.starts_with('"') || text[..*at].matches('"').count().is_multiple_of(2);
    let at = text.match_indices('.').map(|(at, _)| at).find(dot);
    let at = at.context("write a name such as \"audit.changes\"")?;
    Ok((name(&text[..at])?, name(&text[at + 1..])?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_need_a_unit_and_count_as_postgresql_does() {
        for text in ["1536MB", "1536 mb", "1.5GB", "1.5 GiB", "1.5g", "1572864kB"] {
            assert_eq!(size(text).unwrap(), 1536 << 20, "{text}");
        }
        for text in ["1536", "", "GB", "1,5GB", "-1GB", "0GB", "1 GBs", "99999PB"] {
            assert!(size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn durations_need_a_unit_that_is_not_in_doubt() {
        for text in ["36h", "36 Hours", "1d 12h", "1.5 days", "2160min"] {
            assert_eq!(duration(text).unwrap().as_secs(), 36 * 3600, "{text}");
        }
        assert_eq!(duration("0").unwrap(), Duration::ZERO);
        for text in ["36", "", "3M", "-1h", "12:00"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }
}
