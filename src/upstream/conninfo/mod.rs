//! Where a server is and how to log in, told as libpq is told.

mod mistakes;
mod options;
mod syntax;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::IpAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use parking_lot::{Mutex, MutexGuard};

use super::Traffic;
use crate::edge::{CentreCache, Edge};

/// Where packages put the socket, and where PostgreSQL itself does.
const SOCKET_DIRECTORIES: [&str; 2] = ["/var/run/postgresql", "/tmp"];

/// A connection string, completed from the environment. It prints only its servers.
#[derive(Clone)]
pub struct Conninfo {
    options: BTreeMap<&'static str, String>,
    home: Option<PathBuf>,
    traffic: Traffic,
    page_cache: CentreCache,
    /// The subject and the cause of each notice that has been logged. Clones share them.
    logged: Arc<Mutex<BTreeSet<(String, String)>>>,
    /// The notices that wait for [`Self::release_notices`], while they are held. Clones share them.
    held: Arc<Mutex<Option<Vec<String>>>>,
    pub(super) servers: Vec<Host>,
    pub(super) user: String,
    pub(super) connect_timeout: Duration,
    pub(super) keepalive: Option<socket2::TcpKeepalive>,
    pub(super) tcp_user_timeout: Option<Duration>,
}

/// One of the hosts of a connection string.
#[derive(Clone, Debug)]
pub(super) struct Host {
    /// A name, an address or the directory of a Unix socket.
    pub host: String,
    /// Where to connect, in place of looking `host` up.
    pub address: Option<IpAddr>,
    pub port: u16,
    /// The only way to it, if set. `host` and `port` then serve only to find the password.
    pub edge: Option<Edge>,
}

impl Conninfo {
    /// Parses `text`, in which relative paths start from `base`.
    pub fn parse(text: &str, base: &Path) -> Result<Self> {
        Self::resolve(text, base, |name| std::env::var(name).ok())
    }

    fn resolve(text: &str, base: &Path, env: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let options = options::resolve(text, base, &env)?;
        let account = nix::unistd::User::from_uid(nix::unistd::geteuid());
        let (name, home) = account.ok().flatten().map(|it| (it.name, it.dir)).unzip();
        let user = options.get("user").cloned().or(name);
        let seconds = |name, default| {
            let given = number::<u32>(&options, name)?.filter(|&seconds| seconds > 0);
            anyhow::Ok(Duration::from_secs(given.unwrap_or(default).into()))
        };
        let keepalive = socket2::TcpKeepalive::new()
            .with_time(seconds("keepalives_idle", 30)?)
            .with_interval(seconds("keepalives_interval", 10)?)
            .with_retries(number(&options, "keepalives_count")?.unwrap_or(3).max(1));
        Ok(Self {
            home: env("HOME").map(PathBuf::from).or(home),
            traffic: Traffic::default(),
            page_cache: CentreCache::default(),
            logged: Arc::default(),
            held: Arc::default(),
            servers: servers(&options)?,
            user: user.context("this process has no user name; add user=")?,
            connect_timeout: seconds("connect_timeout", 10)?,
            keepalive: (number(&options, "keepalives")? != Some(0)).then_some(keepalive),
            tcp_user_timeout: number::<u32>(&options, "tcp_user_timeout")?
                .map(|milliseconds| Duration::from_millis(milliseconds.into())),
            options,
        })
    }

    /// Among several hosts, takes only a primary unless the string says otherwise. The other host
    /// is usually the standby that waltee itself feeds.
    pub fn of_primary(mut self) -> Self {
        if self.servers.len() > 1 {
            let target = self.options.entry("target_session_attrs");
            target.or_insert("primary".into());
        }
        self
    }

    /// Gives each host, in order, the edge through which it is reached, or none.
    pub fn through(mut self, edges: Vec<Option<Edge>>) -> Result<Self> {
        let hosts = self.servers.len();
        ensure!(
            edges.len() == hosts,
            "\"edge\" needs one entry for each host of \"primary\", which has {hosts}; write \"direct\" for a host with no edge"
        );
        let tunnelled = edges.iter().any(Option::is_some);
        ensure!(
            !tunnelled || self.option("channel_binding") != Some("require"),
            "channel_binding=require needs TLS, which an edge replaces; set channel_binding=prefer"
        );
        for (server, edge) in self.servers.iter_mut().zip(edges) {
            server.edge = edge;
        }
        Ok(self)
    }

    /// Returns each host, as it prints.
    pub fn hosts(&self) -> Vec<String> {
        self.servers.iter().map(Host::to_string).collect()
    }

    /// Returns the way to one of the [`Self::hosts`], whatever kind of server that is.
    pub fn only(&self, server: &str) -> Self {
        let mut only = self.clone();
        only.servers.retain(|it| it.to_string() == server);
        only.options.remove("target_session_attrs");
        only
    }

    /// Returns the way to each of its hosts and those of `standby`, but for `current`.
    pub fn others(&self, current: &str, standby: Option<&Self>) -> Vec<Self> {
        let mut others: Vec<Self> = Vec::new();
        for conninfo in standby.into_iter().chain([self]) {
            for host in conninfo.hosts() {
                if host != current && others.iter().all(|it| it.to_string() != host) {
                    others.push(conninfo.only(&host));
                }
            }
        }
        others
    }

    /// Returns its first host as a connection string.
    pub fn host_and_port(&self) -> String {
        let written = |it: &Host| format!("host={} port={}", it.host, it.port);
        self.servers.first().map(written).unwrap_or_default()
    }

    pub fn has_edge(&self) -> bool {
        self.servers.iter().any(|server| server.edge.is_some())
    }

    /// Returns the bytes of every connection made from this value or a clone of it.
    pub fn traffic(&self) -> &Traffic {
        &self.traffic
    }

    /// Returns the cache that links to an edge use, which clones share too.
    pub fn page_cache(&self) -> &CentreCache {
        &self.page_cache
    }

    pub fn user(&self) -> &str {
        &self.user
    }

    /// Returns the password of a replication connection to the first host, if there is one.
    pub fn replication_password(&self) -> Option<String> {
        self.password(self.servers.first()?, "replication")
    }

    /// Returns the database for SQL that needs none in particular. A role that only replicates
    /// rarely has one of its own name, so that is not the default here.
    pub fn database(&self) -> &str {
        let named = self.option("dbname").filter(|&it| it != "replication");
        named.unwrap_or("postgres")
    }

    pub(super) fn option(&self, name: &str) -> Option<&str> {
        self.options.get(name).map(String::as_str)
    }

    pub(super) fn sslmode(&self) -> &str {
        self.option("sslmode").unwrap_or("prefer")
    }

    pub(super) fn has_direct_tls(&self) -> bool {
        self.option("sslnegotiation") == Some("direct")
    }

    /// Returns the file of the certificate to present, which may be missing.
    pub(super) fn client_certificate(&self) -> Option<PathBuf> {
        let file = self.file("sslcert", ".postgresql/postgresql.crt");
        file.filter(|_| self.option("sslcertmode") != Some("disable"))
    }

    pub(super) fn logged(&self) -> MutexGuard<'_, BTreeSet<(String, String)>> {
        self.logged.lock()
    }

    fn held(&self) -> MutexGuard<'_, Option<Vec<String>>> {
        self.held.lock()
    }

    /// Holds back notices until the receiver runs, so that a refused start prints only its cause.
    /// Warnings are not held.
    pub fn hold_notices(&self) {
        self.held().get_or_insert_default();
    }

    pub(super) fn release_notices(&self) {
        let held = self.held().take();
        held.into_iter().flatten().for_each(|it| self.notice(it));
    }

    pub(super) fn notice(&self, message: String) {
        match &mut *self.held() {
            Some(held) => held.push(message),
            None => tracing::info!("{message}"),
        }
    }

    pub(super) fn warn_once(&self, message: String) {
        if self.logged().insert((message.clone(), String::new())) {
            tracing::warn!("{message}");
        }
    }

    pub(super) fn application_name(&self) -> &str {
        let fallback = self.option("fallback_application_name");
        let named = self.option("application_name").or(fallback);
        named.unwrap_or("waltee")
    }

    /// Returns the file in the option `name`, or else `default` in the home directory if it exists.
    pub(super) fn file(&self, name: &str, default: &str) -> Option<PathBuf> {
        let default = || Some(self.home.as_ref()?.join(default)).filter(|path| path.exists());
        self.option(name).map(PathBuf::from).or_else(default)
    }

    /// The file is read each time, so a new password needs no restart. A line for either the
    /// configured database or `replication` serves for both, since waltee connects both ways.
    pub(super) fn password(&self, server: &Host, database: &str) -> Option<String> {
        if let Some(password) = self.option("password") {
            return Some(password.to_owned());
        }
        let path = self
            .file("passfile", ".pgpass")
            .filter(|it| is_private(it))?;
        let file = String::from_utf8_lossy(&std::fs::read(path).ok()?).into_owned();
        let default_socket = SOCKET_DIRECTORIES.contains(&server.host.as_str());
        let hosts = [
            Some(&server.host[..]),
            default_socket.then_some("localhost"),
        ];
        let port = server.port.to_string();
        let find = |database| {
            let wanted = |host| [host, port.as_str(), database, self.user()];
            let mut hosts = hosts.into_iter().flatten();
            hosts.find_map(|host| syntax::find_password(&file, wanted(host)))
        };
        let databases = [database, self.database(), "replication"];
        databases.into_iter().find_map(find)
    }

    /// Returns the error for a server that asks for a password when there is none.
    pub(super) fn missing_password(&self) -> anyhow::Error {
        let remedy = match self.file("passfile", ".pgpass") {
            Some(path) if is_private(&path) => format!("add a line for it to {}", path.display()),
            Some(path) => format!("{} must exist and have mode 0600", path.display()),
            None => "give it in the connection string, PGPASSWORD or ~/.pgpass".into(),
        };
        let user = &self.user;
        anyhow!("the server wants a password for \"{user}\"; {remedy}")
    }
}

fn is_private(path: &Path) -> bool {
    (path.metadata()).is_ok_and(|file| file.permissions().mode() & 0o077 == 0)
}

fn number<T: FromStr>(options: &BTreeMap<&str, String>, name: &str) -> Result<Option<T>> {
    let parse = |text: &String| text.trim().parse().ok();
    let parsed = options.get(name).map(parse);
    let checked = parsed.map(|it| it.with_context(|| format!("{name} must be a whole number")));
    checked.transpose()
}

fn servers(options: &BTreeMap<&str, String>) -> Result<Vec<Host>> {
    let list = |name| match options.get(name) {
        Some(text) => text.split(',').map(str::trim).collect(),
        None => Vec::new(),
    };
    let (hosts, addresses, ports) = (list("host"), list("hostaddr"), list("port"));
    let count = hosts.len().max(addresses.len()).max(1);
    let fits = |list: &[&str]| list.is_empty() || list.len() == count;
    ensure!(
        fits(&hosts) && fits(&addresses) && (fits(&ports) || ports.len() == 1),
        "host, hostaddr and port must list the same number of servers"
    );
    let server = |index: usize| {
        let [host, address, port] = [&hosts, &addresses, &ports].map(|list| {
            let item = list.get(index).or(list.first());
            item.copied().filter(|it| !it.is_empty())
        });
        let port = port.map_or(Some(5432), |it| it.parse().ok().filter(|&port| port > 0));
        let port = port.context("port must be a number from 1 to 65535")?;
        let has_socket = |dir: &&str| Path::new(dir).join(socket_name(port)).exists();
        let socket = || SOCKET_DIRECTORIES.into_iter().find(has_socket);
        let host = host.or(address).or_else(socket);
        let address = address.map(str::parse).transpose().ok();
        Ok(Host {
            host: host.unwrap_or(SOCKET_DIRECTORIES[0]).to_owned(),
            address: address.context("hostaddr must be an IP address")?,
            port,
            edge: None,
        })
    };
    (0..count).map(server).collect()
}

fn socket_name(port: u16) -> String {
    format!(".s.PGSQL.{port}")
}

impl Host {
    pub fn unix_socket(&self) -> Option<PathBuf> {
        let local = self.address.is_none() && self.host.starts_with('/');
        local.then(|| Path::new(&self.host).join(socket_name(self.port)))
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.unix_socket() {
            Some(path) => path.display().fmt(f),
            None if self.host.contains(':') => write!(f, "[{}]:{}", self.host, self.port),
            None => write!(f, "{}:{}", self.host, self.port),
        }?;
        (self.edge.iter()).try_for_each(|edge| write!(f, " via {}", edge.address))
    }
}

impl fmt::Display for Conninfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.hosts().join(","))
    }
}

impl fmt::Debug for Conninfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(text: &str, env: &[(&str, &str)]) -> Result<Conninfo> {
        let env = |name: &str| Some(env.iter().find(|it| it.0 == name)?.1.to_owned());
        Conninfo::resolve(text, Path::new("/etc/waltee"), env)
    }

    #[test]
    fn the_environment_fills_in_what_the_string_leaves_out() {
        let env = [("PGHOST", "c"), ("PGPORT", "7"), ("PGUSER", "clerk")];
        let conninfo = resolve("host=a,::1 sslrootcert=ca.pem", &env).unwrap();
        assert_eq!(conninfo.to_string(), "a:7,[::1]:7");
        assert_eq!(conninfo.user(), "clerk");
        assert_eq!(conninfo.option("sslrootcert"), Some("/etc/waltee/ca.pem"));
    }

    #[test]
    fn a_standbys_generated_conninfo_is_accepted() {
        let generated = "user=u passfile='/p' channel_binding=prefer host=a port=5 sslmode=prefer \
            sslnegotiation=postgres sslcompression=0 sslcertmode=allow sslsni=1 \
            ssl_min_protocol_version=TLSv1.2 gssencmode=prefer krbsrvname=postgres \
            gssdelegation=0 target_session_attrs=any load_balance_hosts=disable";
        assert_eq!(resolve(generated, &[]).unwrap().to_string(), "a:5");
    }

    #[test]
    fn odd_names_pass_in_quotes_or_encoded() {
        for text in [
            "user='CN=a:b' host=fe80::1%lo,/run/a=b options=-capp.password=1 password=pw=://",
            "postgres://CN%3Da%3Ab@h/d",
        ] {
            assert_eq!(resolve(text, &[]).unwrap().user(), "CN=a:b");
        }
    }

    #[test]
    fn requiressl_counts_unless_there_is_an_sslmode() {
        let mode = |text, env: &[_]| resolve(text, env).unwrap().sslmode().to_owned();
        let required = ("PGREQUIRESSL", "1");
        assert_eq!(mode("", &[required]), "require");
        assert_eq!(mode("requiressl=1", &[]), "require");
        assert_eq!(mode("requiressl=0", &[required]), "prefer");
        assert_eq!(mode("", &[required, ("PGSSLMODE", "allow")]), "allow");
    }

    #[test]
    fn a_mistake_is_named_and_the_password_is_not() {
        for (text, expected) in [
            ("hots=a password=secret", "did you mean \"host\""),
            ("password=top secret", "single quotes"),
            ("password=top secret=1", "single quotes"),
            ("password='secret", "closing quote"),
            ("sslmode= password=secret", "sslmode must be one of"),
            ("host=a,b port=1,2,3", "same number"),
            ("requirepeer=secret", "does not support requirepeer"),
            ("passwordsecret==", "option number 1"),
            ("user=u\u{a0}password=secret", "plain spaces"),
            ("user=u;pasword=secret", "plain spaces"),
            ("user=upassword=secret", "plain spaces"),
            ("user= password=secret", "plain spaces"),
            ("user=u:secret", "plain spaces"),
            ("user='u password = secret'", "check the quotes"),
            ("sslrootcert=ca.pem,Pwd=secret", "plain spaces"),
            ("options='-c a=b password=secret'", "check the quotes"),
            ("dbname='postgres://u:secret@a'", "a URI"),
            ("host=u:secret@a", "host must be"),
            ("postgres://a/d&password=secret", "plain spaces"),
            ("postgres://a?user=u;password=secret", "plain spaces"),
            ("postgres://u secret@a", "has a space"),
            ("postgres://u:1/a?secret=b@a", "option number"),
            ("sslnegotiation=direct", "needs sslmode=require"),
            ("ssl_max_protocol_version=tlsv1.1", "is below"),
            ("jdbc:postgresql://u:secret@a/d?x=y", "postgresql:// URI"),
            ("postgres://u:secret/x@a/d", "%2F"),
            ("postgres://u:secret", "port must be"),
        ] {
            let error = format!("{:#}", resolve(text, &[]).unwrap_err());
            assert!(error.contains(expected), "{text}: {error}");
            assert!(!error.contains("secret"), "{text}: {error}");
        }
    }
}
