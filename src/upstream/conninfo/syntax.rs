//! The two ways to write a connection string, and the password file.
//!
//! A string that does not parse may have its password anywhere, so errors quote next to nothing.

use anyhow::{Context, Result, bail};
use percent_encoding::percent_decode_str;

use super::mistakes::check_bare;

/// Returns the options in a `key=value` string or a URI, in order.
pub fn parse(text: &str) -> Result<Vec<(String, String)>> {
    let text = text.trim();
    let mut schemes = ["postgresql://", "postgres://"].iter();
    match schemes.find_map(|scheme| text.strip_prefix(scheme)) {
        Some(rest) => uri(rest),
        None => pairs(text),
    }
}

fn pairs(mut text: &str) -> Result<Vec<(String, String)>> {
    let mut options = Vec::new();
    while !text.is_empty() {
        let plain = |key: &str| key.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        let pair = text.split_once('=').map(|(key, rest)| (key.trim(), rest));
        let Some((key, rest)) = pair.filter(|(key, _)| plain(key)) else {
            bail!(
                "expected key=value pairs or a postgresql:// URI; put a value with spaces in single quotes"
            );
        };
        let typed = rest.trim_start();
        let (value, rest) = value(typed)?;
        if !typed.starts_with('\'') {
            check_bare(key, &value)?;
        }
        options.push((key.to_owned(), value));
        text = rest.trim_start();
    }
    Ok(options)
}

fn value(text: &str) -> Result<(String, &str)> {
    let quoted = text.strip_prefix('\'');
    let mut chars = quoted.unwrap_or(text).chars();
    let mut value = String::new();
    loop {
        match (chars.next(), quoted) {
            (Some('\\'), _) => value.extend(chars.next()),
            (Some('\''), Some(_)) | (None, None) => break,
            (Some(space), None) if space.is_ascii_whitespace() => break,
            (Some(other), _) => value.push(other),
            (None, Some(_)) => bail!("a quoted value has no closing quote; write a quote as \\'"),
        }
    }
    Ok((value, chars.as_str()))
}

fn uri(text: &str) -> Result<Vec<(String, String)>> {
    let before_path = text.split('/').next().unwrap_or(text);
    let (login, rest) = match before_path.rfind('@') {
        Some(at) => (&text[..at], &text[at + 1..]),
        None => ("", text),
    };
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (servers, database) = rest.split_once('/').unwrap_or((rest, ""));
    if database.contains('@') {
        bail!("the URI has \"@\" after \"/\"; in a password, write \"/\" as %2F");
    }
    if login
        .split(':')
        .next()
        .is_some_and(|user| user.contains(' '))
    {
        bail!("the URI's user has a space; write user:password, and a space as %20");
    }
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let (mut hosts, mut ports) = (Vec::new(), Vec::new());
    for server in servers.split(',') {
        let (host, port) = match server.strip_prefix('[') {
            Some(bracketed) => bracketed
                .split_once(']')
                .map(|(host, rest)| (host, rest.strip_prefix(':').unwrap_or(rest)))
                .context("an IPv6 address in the URI has no closing bracket")?,
            None => server.split_once(':').unwrap_or((server, "")),
        };
        hosts.push(host);
        ports.push(port);
    }
    let (hosts, ports) = (hosts.join(","), ports.join(","));
    let mut options = vec![
        ("user", user),
        ("password", password),
        ("host", &hosts),
        ("port", &ports),
        ("dbname", database),
    ];
    options.retain(|(_, value)| !value.is_empty());
    for parameter in query.split('&').filter(|it| !it.is_empty()) {
        options.push(match parameter.split_once('=') {
            Some(("ssl", "true")) => ("sslmode", "require"),
            Some(pair) => pair,
            None => bail!("a parameter of the URI has no value; write ?key=value&key=value"),
        });
    }
    let decode = |(key, value): (&str, &str)| {
        check_bare(key, value)?;
        let value = percent_decode_str(value).decode_utf8();
        let value = value.context("the URI's percent-encoding is not UTF-8")?;
        Ok((key.to_owned(), value.into_owned()))
    };
    options.into_iter().map(decode).collect()
}

/// Returns the password on the first line of `file` that matches host, port, database and user.
pub fn find_password(file: &str, wanted: [&str; 4]) -> Option<String> {
    let lines = file.trim_start_matches('\u{feff}').lines();
    lines
        .filter(|it| !it.starts_with('#'))
        .find_map(|mut line| {
            for wanted in wanted {
                let wildcard = line.starts_with("*:");
                let (value, rest) = field(line);
                line = rest.filter(|_| wildcard || value == wanted)?;
            }
            Some(field(line).0)
        })
}

/// Returns the text up to the first colon that is not escaped, and what follows that colon.
fn field(line: &str) -> (String, Option<&str>) {
    let (mut chars, mut value) = (line.chars(), String::new());
    loop {
        match chars.next() {
            Some('\\') => value.push(chars.next().unwrap_or('\\')),
            Some(':') => return (value, Some(chars.as_str())),
            Some(other) => value.push(other),
            None => return (value, None),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn options(text: &str) -> String {
        let options = parse(text).unwrap().into_iter();
        options.fold(String::new(), |all, (key, value)| {
            format!("{all}{key}=<{value}>")
        })
    }

    #[test]
    fn values_may_be_quoted_and_escaped() {
        assert_eq!(
            options(r" host = a password='it\'s \\ me' user=a\ b options='' "),
            r"host=<a>password=<it's \ me>user=<a b>options=<>"
        );
    }

    #[test]
    fn a_uri_has_the_same_options() {
        assert_eq!(options("postgresql://"), "");
        assert_eq!(
            options("postgres://u:p%2F@?@[::1]:5,b,%2Frun:7/d%20b?sslmode=require"),
            "user=<u>password=<p/@?>host=<::1,b,/run>port=<5,,7>dbname=<d b>sslmode=<require>"
        );
    }

    #[test]
    fn the_first_matching_line_gives_the_password() {
        let file = "#a:1:d:u:no\r\na:2:d:u:port\n\\*:1:d:u:star\na:*:*:u:x\\:y\\\\\r\n*:*:*:*:last";
        assert_eq!(find_password(file, ["a", "1", "d", "u"]).unwrap(), "x:y\\");
        assert_eq!(find_password(file, ["b", "1", "d", "u"]).unwrap(), "last");
        assert_eq!(find_password("a:1:d:u", ["a", "1", "d", "u"]), None);
    }
}
