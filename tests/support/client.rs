//! A small blocking client for SQL and replication commands.

use std::collections::BTreeMap;
use std::fmt;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use postgres_protocol::authentication::sasl::{ChannelBinding, SCRAM_SHA_256, ScramSha256};
use postgres_protocol::message::frontend;

use super::{Lsn, Stream, TIMEOUT};

/// Something that speaks PostgreSQL's protocol on a loopback port: a cluster, or waltee.
pub trait Endpoint {
    fn port(&self) -> u16;

    /// A libpq string for the superuser and the database `postgres`.
    fn conninfo(&self) -> String {
        let port = self.port();
        format!("host=127.0.0.1 port={port} user=postgres dbname=postgres")
    }

    /// The start of a connection with other than the usual parameters.
    fn login(&self) -> Login {
        Login::new(self.port())
    }

    /// An ordinary connection.
    #[track_caller]
    fn connect(&self) -> Client {
        self.login().connect()
    }

    /// A logical replication connection.
    #[track_caller]
    fn logical(&self) -> Client {
        self.login().logical().connect()
    }

    /// A physical replication connection.
    #[track_caller]
    fn physical(&self) -> Client {
        self.login().physical().connect()
    }
}

/// An ErrorResponse, or a broken connection (with the code `08006`).
#[derive(Clone, Debug, Default)]
pub struct Error {
    pub code: String,
    pub message: String,
    pub detail: String,
    pub hint: String,
}

impl Error {
    pub(super) fn parse(body: &[u8]) -> Self {
        let field = |tag| {
            let mut fields = body.split(|&byte| byte == 0);
            let value = fields.find_map(|field| field.strip_prefix(&[tag]));
            text(value.unwrap_or_default())
        };
        Self {
            code: field(b'C'),
            message: field(b'M'),
            detail: field(b'D'),
            hint: field(b'H'),
        }
    }

    /// Whether the connection broke, as opposed to the server reporting an error.
    pub fn is_disconnect(&self) -> bool {
        self.code == "08006"
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self {
            code: "08006".into(),
            message: error.to_string(),
            ..Self::default()
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (code, message) = (&self.code, &self.message);
        write!(f, "{code}: {message} {} {}", self.detail, self.hint)
    }
}

/// Start-up parameters. The user and the database are `postgres` unless set.
#[derive(Clone)]
pub struct Login {
    port: u16,
    password: String,
    parameters: BTreeMap<String, String>,
}

impl Login {
    pub fn new(port: u16) -> Self {
        let login = Self {
            port,
            password: String::new(),
            parameters: BTreeMap::new(),
        };
        login.user("postgres").database("postgres")
    }

    pub fn parameter(mut self, name: &str, value: &str) -> Self {
        self.parameters.insert(name.into(), value.into());
        self
    }

    pub fn user(self, user: &str) -> Self {
        self.parameter("user", user)
    }

    pub fn password(mut self, password: &str) -> Self {
        self.password = password.into();
        self
    }

    pub fn database(self, database: &str) -> Self {
        self.parameter("database", database)
    }

    pub fn logical(self) -> Self {
        self.parameter("replication", "database")
    }

    pub fn physical(self) -> Self {
        self.parameter("replication", "true")
    }

    #[track_caller]
    pub fn connect(&self) -> Client {
        expect("connecting", self.try_connect())
    }

    pub fn try_connect(&self) -> Result<Client, Error> {
        let socket = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port))?;
        socket.set_nodelay(true)?;
        let mut client = Client {
            socket,
            patience: None,
            input: BytesMut::new(),
            chunk: vec![0; 1 << 16],
            parameters: BTreeMap::new(),
            notices: Vec::new(),
        };
        let parameters = self.parameters.iter().map(|(k, v)| (&**k, &**v));
        client.write(|out| frontend::startup_message(parameters, out))?;

        let mut scram = ScramSha256::new(self.password.as_bytes(), ChannelBinding::unsupported());
        loop {
            match client.receive()? {
                (b'R', mut body) => match body.get_u32() {
                    0 => {}
                    10 => client.write(|out| {
                        frontend::sasl_initial_response(SCRAM_SHA_256, scram.message(), out)
                    })?,
                    11 => {
                        scram.update(&body)?;
                        client.send(b'p', scram.message())?;
                    }
                    12 => scram.finish(&body)?,
                    method => panic!("the server asks for authentication method {method}"),
                },
                (b'E', body) => return Err(Error::parse(&body)),
                (b'Z', _) => return Ok(client),
                _ => {}
            }
        }
    }
}

/// The last result set of a query, as text.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rows {
    pub columns: Vec<String>,
    pub rows: Vec<Vec<Option<String>>>,
    /// The tags of all CommandComplete messages.
    pub tags: Vec<String>,
}

impl Rows {
    /// A column of the first row; `None` is NULL.
    #[track_caller]
    pub fn get(&self, column: &str) -> Option<&str> {
        let index = self.columns.iter().position(|name| name == column);
        match (self.rows.first(), index) {
            (Some(row), Some(index)) => row[index].as_deref(),
            _ => panic!("there is no {column} in {self:?}"),
        }
    }

    /// The rows as `psql -At` prints them: `|` between columns, and nothing for NULL.
    pub fn text(&self) -> String {
        let line = |row: &Vec<Option<String>>| {
            let values: Vec<_> = row.iter().map(|v| v.as_deref().unwrap_or("")).collect();
            values.join("|")
        };
        self.rows.iter().map(line).collect::<Vec<_>>().join("\n")
    }
}

/// One connection.
pub struct Client {
    socket: TcpStream,
    patience: Option<Duration>,
    input: BytesMut,
    chunk: Vec<u8>,
    /// What the server has reported in ParameterStatus messages.
    pub parameters: BTreeMap<String, String>,
    pub notices: Vec<Error>,
}

impl Client {
    /// Sends one simple query. Several statements in it form one transaction.
    #[track_caller]
    pub fn sql(&mut self, sql: &str) -> Rows {
        expect(sql, self.try_sql(sql))
    }

    /// The result of a query as [`Rows::text`].
    #[track_caller]
    pub fn value(&mut self, sql: &str) -> String {
        self.sql(sql).text()
    }

    /// The error of a query that must fail.
    #[track_caller]
    pub fn error(&mut self, sql: &str) -> Error {
        self.try_sql(sql).expect_err(sql)
    }

    pub fn try_sql(&mut self, sql: &str) -> Result<Rows, Error> {
        self.write(|out| frontend::query(sql, out))?;
        self.results()
    }

    /// Creates a logical slot and returns its consistent point.
    #[track_caller]
    pub fn create_slot(&mut self, slot: &str, plugin: &str) -> Lsn {
        let command = format!("CREATE_REPLICATION_SLOT {slot} LOGICAL {plugin} NOEXPORT_SNAPSHOT");
        Lsn::parse(self.sql(&command).get("consistent_point").unwrap())
    }

    /// Sends a `START_REPLICATION` command.
    #[track_caller]
    pub fn stream(self, command: &str) -> Stream {
        expect(command, self.try_stream(command))
    }

    pub fn try_stream(mut self, command: &str) -> Result<Stream, Error> {
        self.write(|out| frontend::query(command, out))?;
        match self.receive()? {
            (b'W', _) => Ok(Stream::new(self)),
            (b'E', body) => Err(Error::parse(&body)),
            (tag, body) => panic!("{command} is answered with {} {body:?}", tag as char),
        }
    }

    /// Sends any message.
    pub fn send(&mut self, tag: u8, body: &[u8]) -> Result<(), Error> {
        self.write(|out| {
            out.put_u8(tag);
            out.put_u32(body.len() as u32 + 4);
            out.put_slice(body);
            Ok(())
        })
    }

    /// The tag and body of the next message other than a notice or a parameter.
    pub fn receive(&mut self) -> Result<(u8, Bytes), Error> {
        let message = self.receive_within(TIMEOUT)?;
        Ok(message.expect("timed out waiting for the server"))
    }

    /// Reads up to ReadyForQuery. Lines of `COPY TO STDOUT` count as rows of one column.
    pub fn results(&mut self) -> Result<Rows, Error> {
        let mut result = Rows::default();
        let mut failure = None;
        loop {
            match self.receive() {
                Ok((b'T', mut body)) => {
                    result.rows.clear();
                    result.columns = (0..body.get_u16()).map(|_| column(&mut body)).collect();
                }
                Ok((b'D', mut body)) => {
                    let row = (0..body.get_u16()).map(|_| value(&mut body));
                    result.rows.push(row.collect());
                }
                Ok((b'd', body)) => result.rows.push(vec![Some(text(body.trim_ascii_end()))]),
                Ok((b'C', mut body)) => result.tags.push(string(&mut body)),
                Ok((b'E', body)) => failure = Some(Error::parse(&body)),
                Ok((b'Z', _)) => return failure.map_or(Ok(result), Err),
                Ok(_) => {}
                Err(disconnect) => return Err(failure.unwrap_or(disconnect)),
            }
        }
    }

    /// Like [`Self::receive`], but gives `None` once the server has been silent for `patience`.
    pub fn receive_within(&mut self, patience: Duration) -> Result<Option<(u8, Bytes)>, Error> {
        if self.patience.replace(patience) != Some(patience) {
            self.socket.set_read_timeout(Some(patience))?;
        }
        loop {
            match self.buffered_message() {
                Some((b'N', body)) => self.notices.push(Error::parse(&body)),
                Some((b'S', mut body)) => {
                    self.parameters.insert(string(&mut body), string(&mut body));
                }
                Some(message) => return Ok(Some(message)),
                None => match self.socket.read(&mut self.chunk) {
                    Ok(0) => return Err(io::Error::from(ErrorKind::UnexpectedEof).into()),
                    Ok(length) => self.input.put_slice(&self.chunk[..length]),
                    Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
                    Err(error) if error.kind() == ErrorKind::Interrupted => {}
                    Err(error) => return Err(error.into()),
                },
            }
        }
    }

    /// Reads a pgoutput stream up to its `count`th Commit, as cheaply as a client can. Returns
    /// how many bytes that took.
    #[allow(dead_code, reason = "only the benchmarks use it")]
    pub fn skim_commits(&mut self, mut count: usize) -> u64 {
        // CopyData's header, XLogData's, and the message's tag.
        const HEAD: usize = 5 + 25 + 1;
        self.socket
            .set_read_timeout(Some(super::TIMEOUT * 10))
            .unwrap();
        self.patience = None;
        let mut buffer = vec![0; self.input.len().max(256 << 10)];
        let (mut at, mut end, mut total) = (0, self.input.len(), self.input.len() as u64);
        self.input.copy_to_slice(&mut buffer[..end]);
        while count > 0 {
            match buffer.get(at..end).unwrap_or_default() {
                [b'E', ..] => panic!(
                    "the stream failed: {}",
                    String::from_utf8_lossy(&buffer[at..end])
                ),
                message @ [_, a, b, c, d, kind, ..] if *kind != b'w' || message.len() >= HEAD => {
                    count -= usize::from(*kind == b'w' && message[HEAD - 1] == b'C');
                    at += 1 + u32::from_be_bytes([*a, *b, *c, *d]) as usize;
                }
                _ => {
                    let done = at.min(end);
                    buffer.copy_within(done..end, 0);
                    (at, end) = (at - done, end - done);
                    let read = self.socket.read(&mut buffer[end..]).unwrap();
                    total += read as u64;
                    assert!(read > 0, "the stream ended");
                    end += read;
                }
            }
        }
        total
    }

    fn buffered_message(&mut self) -> Option<(u8, Bytes)> {
        let length = 1 + self.input.get(1..5)?.get_u32() as usize;
        (self.input.len() >= length).then(|| {
            let mut message = self.input.split_to(length).freeze();
            let tag = message[0];
            message.advance(5);
            (tag, message)
        })
    }

    fn write(&mut self, encode: impl FnOnce(&mut BytesMut) -> io::Result<()>) -> Result<(), Error> {
        let mut out = BytesMut::new();
        encode(&mut out)?;
        Ok(self.socket.write_all(&out)?)
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        let _ = self.send(b'X', &[]);
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.socket.fmt(f)
    }
}

#[track_caller]
pub(super) fn expect<T>(what: &str, result: Result<T, Error>) -> T {
    match result {
        Ok(value) => value,
        Err(error) => panic!("{what:.500}\nfailed with {error}"),
    }
}

/// Takes a string that ends in a zero byte.
pub(super) fn string(body: &mut Bytes) -> String {
    let length = body.iter().position(|&byte| byte == 0).unwrap();
    text(&body.split_to(length + 1)[..length])
}

fn column(body: &mut Bytes) -> String {
    const TYPE_AND_ORIGIN: usize = 18;
    let name = string(body);
    body.advance(TYPE_AND_ORIGIN);
    name
}

fn value(body: &mut Bytes) -> Option<String> {
    let length = usize::try_from(body.get_i32()).ok()?;
    Some(text(&body.split_to(length)))
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}
