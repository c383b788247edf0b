//! A NATS server's address and login, as a URL gives them.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result, bail, ensure};
use percent_encoding::percent_decode_str;

const DEFAULT_PORT: u16 = 4222;
const URL_SYNTAX: &str = "write it as \"nats://HOST:PORT\" or \"tls://USER:PASSWORD@HOST:PORT\"";

#[derive(Clone)]
pub struct NatsServer {
    pub tls: bool,
    pub host: String,
    pub port: u16,
    pub login: NatsLogin,
}

#[derive(Clone, PartialEq, Eq)]
pub enum NatsLogin {
    None,
    Token(String),
    Password { user: String, password: String },
}

impl FromStr for NatsServer {
    type Err = Error;

    /// No error quotes the text, which may hold a password.
    fn from_str(url: &str) -> Result<Self> {
        let (tls, rest) = match url.split_once("://") {
            Some(("nats", rest)) => (false, rest),
            Some(("tls", rest)) => (true, rest),
            Some(_) => bail!(URL_SYNTAX),
            None => (false, url),
        };
        let decode = |text| -> Result<String> {
            Ok(percent_decode_str(text)
                .decode_utf8()
                .context(URL_SYNTAX)?
                .into())
        };
        let (login, address) = rest.rsplit_once('@').unwrap_or(("", rest));
        let login = match login.split_once(':') {
            Some((user, password)) => NatsLogin::Password {
                user: decode(user)?,
                password: decode(password)?,
            },
            None if login.is_empty() => NatsLogin::None,
            None => NatsLogin::Token(decode(login)?),
        };
        let address = address.trim_end_matches('/');
        let (host, port) = match address.rsplit_once(':') {
            Some((host, port)) if !port.ends_with(']') => (host, port.parse().ok()),
            _ => (address, Some(DEFAULT_PORT)),
        };
        let bracketed = host.strip_prefix('[').and_then(|it| it.strip_suffix(']'));
        let plain = |it: char| it.is_ascii_alphanumeric() || ".-_".contains(it);
        let valid = bracketed.map_or(host.chars().all(plain), |it| {
            it.parse::<std::net::Ipv6Addr>().is_ok()
        });
        ensure!(valid && !host.is_empty(), URL_SYNTAX);
        Ok(Self {
            tls,
            host: bracketed.unwrap_or(host).to_owned(),
            port: port.filter(|&it| it != 0).context(URL_SYNTAX)?,
            login,
        })
    }
}

impl fmt::Display for NatsServer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.contains(':') {
            true => write!(f, "[{}]:{}", self.host, self.port),
            false => write!(f, "{}:{}", self.host, self.port),
        }
    }
}

impl fmt::Debug for NatsServer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_gives_the_address_and_the_login_and_shows_only_the_first() {
        let server: NatsServer = "tls://clerk:p%40ss:w@[::1]:4443/".parse().unwrap();
        let (user, password) = ("clerk".into(), "p@ss:w".into());
        assert!(server.tls && server.login == NatsLogin::Password { user, password });
        assert_eq!(format!("{server:?}"), "[::1]:4443");
        let server: NatsServer = "secret@bus.example".parse().unwrap();
        assert!(!server.tls && server.login == NatsLogin::Token("secret".into()));
        assert_eq!(server.to_string(), "bus.example:4222");
        for url in [
            "",
            "http://a",
            "nats://",
            "nats://a:0",
            "nats://a:secret",
            "a,b",
            "nats://a/b",
        ] {
            assert_eq!(
                url.parse::<NatsServer>().unwrap_err().to_string(),
                URL_SYNTAX,
                "{url}"
            );
        }
    }
}
