//! A NATS server's address and login, as a URL gives them.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result, bail, ensure};
use percent_encoding::percent_decode_str;

const DEFAULT_PORT: u16 = 4222;
const SHAPE: &str = "write it as \"nats://HOST:PORT\" or \"tls://USER:PASSWORD@HOST:PORT\"";

#[derive(Clone)]
pub struct Server {
    pub tls: bool,
    pub host: String,
    pub port: u16,
    pub login: Login,
}

#[derive(Clone, PartialEq, Eq)]
pub enum Login {
    None,
    Token(String),
    Password { user: String, password: String },
}

impl FromStr for Server {
    type Err = Error;

    /// No error quotes the text, which may hold a password.
    fn from_str(url: &str) -> Result<Self> {
        let (tls, rest) = match url.split_once("://") {
            Some(("nats", rest)) => (false, rest),
            Some(("tls", rest)) => (true, rest),
            Some(_) => bail!(SHAPE),
            None => (false, url),
        };
        let decode = |text| -> Result<String> {
            Ok(percent_decode_str(text)
                .decode_utf8()
                .context(SHAPE)?
                .into())
        };
        let (login, address) = rest.rsplit_once('@').unwrap_or(("", rest));
        let login = match login.split_once(':') {
            Some((user, password)) => Login::Password {
                user: decode(user)?,
                password: decode(password)?,
            },
            None if login.is_empty() => Login::None,
            None => Login::Token(decode(login)?),
        };
        let address = address.trim_end_matches('/');
        let (host, port) = match address.rsplit_once(':') {
            Some((host, port)) if !port.ends_with(']') => (host, port.parse().ok()),
            _ => (address, Some(DEFAULT_PORT)),
        };
        let bracketed = host.strip_prefix('[').and_then(|it| it.strip_suffix(']'));
        let plain = |it: char| it.is_ascii_alphanumeric() || ".-_".contains(it);
        let sound = bracketed.map_or(host.chars().all(plain), |it| {
            it.parse::<std::net::Ipv6Addr>().is_ok()
        });
        ensure!(sound && !host.is_empty(), SHAPE);
        Ok(Self {
            tls,
            host: bracketed.unwrap_or(host).to_owned(),
            port: port.filter(|&it| it != 0).context(SHAPE)?,
            login,
        })
    }
}

impl fmt::Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.contains(':') {
            true => write!(f, "[{}]:{}", self.host, self.port),
            false => write!(f, "{}:{}", self.host, self.port),
        }
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_gives_the_address_and_the_login_and_shows_only_the_first() {
        let server: Server = "tls://clerk:p%40ss:w@[::1]:4443/".parse().unwrap();
        let (user, password) = ("clerk".into(), "p@ss:w".into());
        assert!(server.tls && server.login == Login::Password { user, password });
        assert_eq!(format!("{server:?}"), "[::1]:4443");
        let server: Server = "secret@bus.example".parse().unwrap();
        assert!(!server.tls && server.login == Login::Token("secret".into()));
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
                url.parse::<Server>().unwrap_err().to_string(),
                SHAPE,
                "{url}"
            );
        }
    }
}
