//! One waltee with any number of sources and targets, and its `http` port.

use std::collections::BTreeMap;
use std::fs;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::path::PathBuf;
use std::process::Command;

use nix::sys::signal::Signal;
use serde_json::Value;
use tempfile::TempDir;

use super::{Endpoint, Port, Process, TIMEOUT, scratch, wait_for, waltee_command};

pub struct Fleet {
    process: Option<Process>,
    pub http: Port,
    ports: BTreeMap<String, Port>,
    /// What the next start, reload or check finds in the file.
    pub config: toml::Table,
    home: TempDir,
}

impl Endpoint for Port {
    fn port(&self) -> u16 {
        self.number
    }
}

impl Fleet {
    pub fn new() -> Self {
        let http = Port::reserve().unwrap();
        let address = format!("127.0.0.1:{}", http.number);
        let config = toml::toml! {
            data_dir = "data"
            http = address
            sources = {}
            targets = {}
        };
        let (process, ports, home) = (None, BTreeMap::new(), scratch());
        Self {
            process,
            http,
            ports,
            config,
            home,
        }
    }

    /// Adds a source that trusts loopback, with a slot of its own name.
    pub fn add_source(&mut self, name: &str, primary: &impl Endpoint) {
        let port = (self.ports.entry(name.into())).or_insert_with(|| Port::reserve().unwrap());
        let (primary, listen) = (primary.conninfo(), format!("127.0.0.1:{}", port.number));
        let source = toml::toml! {
            primary = primary
            listen = listen
            slot = name
            trust_loopback = true
        };
        self.section("sources").insert(name.into(), source.into());
    }

    /// Adds a PostgreSQL target that copies nothing, and tells sources apart by `county`.
    pub fn add_target(&mut self, name: &str, conninfo: &str) {
        let target = toml::toml! {
            kind = "postgres"
            conninfo = conninfo
            database = "postgres"
            source_column = "county"
            copy = false
            workers = 1
        };
        self.section("targets").insert(name.into(), target.into());
    }

    /// The table at a dotted path, such as `sources.dane`.
    pub fn section(&mut self, path: &str) -> &mut toml::Table {
        (path.split('.')).fold(&mut self.config, |table, key| {
            table[key].as_table_mut().unwrap()
        })
    }

    pub fn set(&mut self, section: &str, key: &str, value: impl Into<toml::Value>) {
        self.section(section).insert(key.into(), value.into());
    }

    pub fn source(&self, name: &str) -> &Port {
        &self.ports[name]
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    /// Writes the file, and gives a command that reads it.
    pub fn command(&self, words: &[&str]) -> Command {
        fs::write(self.path("waltee.toml"), self.config.to_string()).unwrap();
        let mut command = waltee_command();
        command
            .args(words)
            .arg("--config")
            .arg(self.path("waltee.toml"));
        command
    }

    #[track_caller]
    pub fn start(&mut self) {
        self.process = Some(Process::spawn(&mut self.command(&["run"])));
        self.wait_for("waltee to answer", |_| true);
    }

    pub fn process(&mut self) -> &mut Process {
        self.process.as_mut().expect("waltee was never started")
    }

    /// Writes the file and sends SIGHUP. Gives the line of the log that tells the outcome.
    #[track_caller]
    pub fn reload(&mut self) -> String {
        self.command(&[]);
        let seen = self.process().log().len();
        self.process().signal(Signal::SIGHUP);
        wait_for("the reload", || {
            let log = self.process().log();
            let mut lines = log[seen..].lines();
            lines.find(|line| line.contains("reloaded")).map(Into::into)
        })
    }

    /// Waits for a `waltee status --json` that meets `condition`.
    #[track_caller]
    pub fn wait_for(&self, what: &str, condition: impl Fn(&Value) -> bool) -> Value {
        wait_for_status(&self.path("data"), what, condition)
    }

    /// Waits until so many sources are there, and all stream and decode without a fault.
    #[track_caller]
    pub fn wait_until_sound(&self, count: usize) -> Value {
        self.wait_for("every source to be sound", |status| {
            let sources = status["sources"].as_array().unwrap();
            let is_sound = |it: &Value| it["health"] == "ok" && it["streaming"] == true;
            sources.len() == count && sources.iter().all(is_sound)
        })
    }

    /// The status code and the body.
    #[track_caller]
    pub fn get(&self, path: &str) -> (u16, String) {
        http_get(&self.http, path)
    }

    #[track_caller]
    pub fn request(&self, request: &str) -> (u16, String) {
        http_request(&self.http, request)
    }

    pub fn connect_http(&self) -> TcpStream {
        connect_http(&self.http)
    }
}

/// The status code and the body.
#[track_caller]
pub fn http_get(port: &Port, path: &str) -> (u16, String) {
    http_request(
        port,
        &format!("GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n"),
    )
}

#[track_caller]
fn http_request(port: &Port, request: &str) -> (u16, String) {
    let (mut socket, mut response) = (connect_http(port), String::new());
    socket.write_all(request.as_bytes()).unwrap();
    socket.read_to_string(&mut response).unwrap();
    let (head, body) = response.split_once("\r\n\r\n").unwrap();
    (head[9..12].parse().unwrap(), body.into())
}

fn connect_http(port: &Port) -> TcpStream {
    let socket = TcpStream::connect((Ipv4Addr::LOCALHOST, port.number)).unwrap();
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    socket
}

/// Waits until the waltee in `data_dir` gives a status that meets `condition`.
#[track_caller]
pub fn wait_for_status(
    data_dir: &std::path::Path,
    what: &str,
    condition: impl Fn(&Value) -> bool,
) -> Value {
    /// Shows what was last seen, if the wait fails.
    struct Last(Value);
    impl Drop for Last {
        fn drop(&mut self) {
            super::show_log_if_failing("waltee status", || {
                self.0.to_string().replace("\"faults\"", "\n")
            });
        }
    }
    let (mut command, mut last) = (waltee_command(), Last(Value::Null));
    command
        .args(["status", "--json", "--data-dir"])
        .arg(data_dir);
    wait_for(what, || {
        last.0 = serde_json::from_slice(&command.output().unwrap().stdout).ok()?;
        condition(&last.0).then(|| last.0.clone())
    })
}

/// The item of a JSON array whose `key` is `value`, or null.
pub fn item<'a>(array: &'a Value, key: &str, value: &str) -> &'a Value {
    let mut items = array.as_array().into_iter().flatten();
    items.find(|it| it[key] == value).unwrap_or(&Value::Null)
}

/// Waits until the one source of `waltee` shows a fault of this kind that has these words.
#[track_caller]
pub fn wait_for_fault(waltee: &super::Waltee, kind: &str, words: &str) {
    wait_for_status(&waltee.data_dir(), kind, |status| {
        let fault = item(&status["sources"][0]["faults"], "kind", kind);
        fault["message"]
            .as_str()
            .is_some_and(|it| it.contains(words))
    });
}
