//! A throwaway NATS server with JetStream, and a client that reads its streams.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpStream};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{Port, Process, TIMEOUT, postgres, scratch, wait_for};

pub struct Nats {
    process: Option<Process>,
    port: Port,
    home: TempDir,
}

#[derive(Debug)]
pub struct Published {
    pub subject: String,
    pub headers: BTreeMap<String, String>,
    pub body: Vec<u8>,
}

impl Published {
    /// Reads an answer to `MSG.GET`.
    fn of(answer: &Value) -> Self {
        let message = &answer["message"];
        let bytes = |name: &str| {
            let encoded = message[name].as_str().unwrap_or_default();
            STANDARD.decode(encoded).unwrap()
        };
        let headers = String::from_utf8(bytes("hdrs")).unwrap();
        let headers = headers.lines().filter_map(|line| line.split_once(": "));
        Self {
            subject: message["subject"].as_str().unwrap().into(),
            headers: headers
                .map(|(name, value)| (name.into(), value.into()))
                .collect(),
            body: bytes("data"),
        }
    }
}

impl Nats {
    /// `settings` are lines of the server's configuration file.
    #[track_caller]
    pub fn start(settings: &str) -> Self {
        Self::with_store("", settings)
    }

    /// `limits` are lines of the configuration's `jetstream` block.
    #[track_caller]
    pub fn with_store(limits: &str, settings: &str) -> Self {
        let (port, home) = (Port::reserve().unwrap(), scratch());
        let (number, store) = (port.number, home.path());
        let config = format!(
            "listen: 127.0.0.1:{number}\njetstream {{ store_dir: {store:?}\n{limits}\n}}\n{settings}\n"
        );
        std::fs::write(home.path().join("nats.conf"), config).unwrap();
        let mut nats = Self {
            process: None,
            port,
            home,
        };
        nats.start_again();
        nats
    }

    #[track_caller]
    pub fn start_again(&mut self) {
        let program = (postgres::roots().map(|root| root.join("nats/bin/nats-server")))
            .chain(["/usr/sbin/nats-server".into(), "nats-server".into()])
            .find(|path| postgres::run(postgres::command(path).arg("--version")).is_ok())
            .expect("there is no nats-server: run scripts/install-postgres nats");
        let config = self.home.path().join("nats.conf");
        let process = Process::spawn(postgres::command(program).arg("--config").arg(config));
        process.wait_for_log("Server is ready");
        self.process = Some(process);
    }

    #[track_caller]
    pub fn stop(&mut self) {
        let mut process = self.process.take().unwrap();
        process.signal(nix::sys::signal::Signal::SIGINT);
        process.wait();
    }

    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port.number)
    }

    /// Calls `$JS.API.STREAM.method`, which must succeed.
    #[track_caller]
    pub fn call(&self, method: &str, request: Value) -> Value {
        let answer = self.call_all(method, [request]).remove(0);
        assert!(answer.get("error").is_none(), "{answer}");
        answer
    }

    /// Every message of a stream, in order. There are none if it does not exist.
    #[track_caller]
    pub fn messages(&self, stream: &str) -> Vec<Published> {
        let info = self.call_all(&format!("INFO.{stream}"), [json!({})]);
        let last = info[0]["state"]["last_seq"].as_u64().unwrap_or_default();
        let requests = (1..=last).map(|sequence| json!({"seq": sequence}));
        let answers = self.call_all(&format!("MSG.GET.{stream}"), requests);
        answers.iter().map(Published::of).collect()
    }

    /// Removes the oldest message of a stream and returns it, as a work queue's reader does.
    #[track_caller]
    pub fn take(&self, stream: &str) -> Published {
        let answer = wait_for("a message", || {
            let request = json!({"seq": 1, "next_by_subj": ">"});
            let answer = self
                .call_all(&format!("MSG.GET.{stream}"), [request])
                .remove(0);
            answer.get("error").is_none().then_some(answer)
        });
        let request = json!({"seq": answer["message"]["seq"], "no_erase": true});
        self.call(&format!("MSG.DELETE.{stream}"), request);
        Published::of(&answer)
    }

    /// Publishes a message, which a stream must take.
    #[track_caller]
    pub fn publish(&self, subject: &str, body: Value) {
        let answer = self.request_all(subject, [body]).remove(0);
        assert!(answer.get("error").is_none(), "{answer}");
    }

    fn call_all(&self, method: &str, requests: impl IntoIterator<Item = Value>) -> Vec<Value> {
        self.request_all(&format!("$JS.API.STREAM.{method}"), requests)
    }

    fn request_all(&self, subject: &str, requests: impl IntoIterator<Item = Value>) -> Vec<Value> {
        let mut socket = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port.number)).unwrap();
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        socket.set_nodelay(true).unwrap();
        let mut input = BufReader::new(socket.try_clone().unwrap());
        socket
            .write_all(b"CONNECT {\"verbose\":false}\r\nSUB answers 1\r\n")
            .unwrap();
        let ask = |request: Value| {
            let request = request.to_string();
            let message = format!("PUB {subject} answers {}\r\n{request}\r\n", request.len());
            socket.write_all(message.as_bytes()).unwrap();
            loop {
                let mut line = String::new();
                assert!(
                    input.read_line(&mut line).unwrap() > 0 && !line.starts_with("-ERR"),
                    "{line}"
                );
                if line.starts_with("PING") {
                    socket.write_all(b"PONG\r\n").unwrap();
                } else if line.starts_with("MSG") {
                    let mut body =
                        vec![0; line.split_whitespace().last().unwrap().parse().unwrap()];
                    input.read_exact(&mut body).unwrap();
                    return serde_json::from_slice(&body).unwrap();
                }
            }
        };
        requests.into_iter().map(ask).collect()
    }
}
