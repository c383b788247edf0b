//! Output formats, and logical streams with all removed in which waltee may differ from native
//! decoding: keepalives, empty transactions, and when Relation and Type messages are resent.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use bytes::{Buf, Bytes};

use super::client::{expect, string};
use super::{Client, Endpoint, Error, Frame, Login, Lsn, Stream, TIMEOUT};

/// What a consumer asks for: a plugin, its options, and the connection's parameters.
#[derive(Clone, Debug)]
pub struct Format {
    pub plugin: String,
    pub options: Vec<(String, String)>,
    pub(super) two_phase: bool,
    parameters: Vec<(String, String)>,
}

impl Format {
    pub fn new(plugin: &str) -> Self {
        Self {
            plugin: plugin.into(),
            options: Vec::new(),
            two_phase: false,
            parameters: Vec::new(),
        }
    }

    /// test_decoding with xids and commit times.
    pub fn test_decoding() -> Self {
        Self::new("test_decoding").option("include-timestamp", "on")
    }

    /// pgoutput's version 1. The publications must exist before the changes do.
    pub fn pgoutput(publications: &str) -> Self {
        (Self::new("pgoutput").option("proto_version", "1"))
            .option("publication_names", publications)
    }

    /// Sets an option of the plugin, in place of any earlier value.
    pub fn option(mut self, name: &str, value: &str) -> Self {
        self.options.retain(|(earlier, _)| earlier != name);
        self.options.push((name.into(), value.into()));
        self
    }

    /// Sets a start-up parameter, such as `client_encoding`.
    pub fn parameter(mut self, name: &str, value: &str) -> Self {
        self.parameters.push((name.into(), value.into()));
        self
    }

    pub fn database(self, database: &str) -> Self {
        self.parameter("database", database)
    }

    /// Makes slots decode prepared transactions when they are prepared.
    pub fn two_phase(mut self) -> Self {
        self.two_phase = true;
        self
    }

    /// Creates a slot and returns its consistent point.
    #[track_caller]
    pub fn create_slot(&self, server: &impl Endpoint, slot: &str) -> Lsn {
        let two_phase = if self.two_phase { " TWO_PHASE" } else { "" };
        let plugin = format!("{}{two_phase}", self.plugin);
        self.login(server).connect().create_slot(slot, &plugin)
    }

    /// Streams a slot from `start`, or from where it stands if that is `Lsn(0)`.
    #[track_caller]
    pub fn read(&self, server: &impl Endpoint, slot: &str, start: Lsn) -> Units {
        expect("START_REPLICATION", self.try_read(server, slot, start))
    }

    /// Like [`Self::read`]. Waits for the server to notice that an earlier reader has gone.
    pub fn try_read(&self, server: &impl Endpoint, slot: &str, start: Lsn) -> Result<Units, Error> {
        const OBJECT_IN_USE: &str = "55006";
        let stream = super::wait_for("the slot to be free", || {
            let client = self.login(server).try_connect();
            match client.and_then(|client| client.try_stream(&self.command(slot, start))) {
                Err(error) if error.code == OBJECT_IN_USE => None,
                outcome => Some(outcome),
            }
        })?;
        Ok(Units {
            stream,
            assembler: Assembler::new(&self.plugin),
            reached: Lsn(0),
            progress: Instant::now(),
            ahead: None,
        })
    }

    /// The error with which a slot's stream must end, at its start or later.
    pub fn refusal(&self, server: &impl Endpoint, slot: &str) -> Error {
        match self.try_read(server, slot, Lsn(0)) {
            Ok(units) => units.stream.error(),
            Err(error) => error,
        }
    }

    /// The `START_REPLICATION` command.
    pub fn command(&self, slot: &str, start: Lsn) -> String {
        let options: Vec<_> = (self.options.iter())
            .map(|(name, value)| format!("\"{name}\" '{}'", value.replace('\'', "''")))
            .collect();
        let command = format!("START_REPLICATION SLOT {slot} LOGICAL {start}");
        match options.is_empty() {
            true => command,
            false => format!("{command} ({})", options.join(", ")),
        }
    }

    /// The plugin and its options as flags of `waltee replay`.
    pub fn flags(&self) -> Vec<String> {
        let options = (self.options.iter()).map(|(name, value)| format!("-o{name}={value}"));
        let plugin = format!("--plugin={}", self.plugin);
        options.chain([plugin]).collect()
    }

    /// A logical replication login with this format's parameters.
    pub fn login(&self, server: &impl Endpoint) -> Login {
        let set = |login: Login, (name, value): &(String, String)| login.parameter(name, value);
        self.parameters.iter().fold(server.login().logical(), set)
    }
}

/// One XLogData of a logical stream.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Message {
    pub lsn: Lsn,
    pub data: Bytes,
    /// For a change in pgoutput: the Relation and Type messages that a client reads it with.
    pub definitions: Option<Arc<[Bytes]>>,
}

impl Message {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.data).into_owned()
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown = &self.data[..self.data.len().min(300)];
        write!(f, "{} {}", self.lsn, shown.escape_ascii())
    }
}

/// A transaction, or a message outside any.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Unit {
    /// The LSN of the last message, from which a consumer resumes.
    pub end: Lsn,
    pub messages: Vec<Message>,
}

/// A logical stream, read a unit at a time.
pub struct Units {
    pub stream: Stream,
    assembler: Assembler,
    reached: Lsn,
    progress: Instant,
    ahead: Option<Unit>,
}

impl Units {
    /// All remaining units that end at or before `end`.
    #[track_caller]
    pub fn until(&mut self, end: Lsn) -> Vec<Unit> {
        let mut units = Vec::new();
        while let Some(unit) = expect("streaming", self.try_next(end)) {
            units.push(unit);
        }
        units
    }

    /// The next unit, or `None` once the server has shown that no more end at or before `end`.
    pub fn try_next(&mut self, end: Lsn) -> Result<Option<Unit>, Error> {
        self.progress = Instant::now();
        while self.ahead.is_none() && self.reached < end {
            self.ahead = self.try_step()?;
        }
        Ok(self.ahead.take_if(|unit| unit.end <= end))
    }

    /// Reads one frame, and returns the unit that it completes, if any.
    pub fn try_step(&mut self) -> Result<Option<Unit>, Error> {
        match self.stream.try_frame()? {
            Frame::Data { lsn, data } => {
                self.progress = Instant::now();
                let unit = self.assembler.push(lsn, data);
                // A lone message may be a change, whose LSN says nothing of its commit.
                if let Some(unit) = unit.as_ref().filter(|unit| unit.messages.len() > 1) {
                    let (reached, last) = (self.reached, unit.messages.last());
                    // A prepare from before the slot was two-phase comes late, with its own LSN.
                    let is_prepare = last.is_some_and(|last| last.data[0] == b'P');
                    assert!(
                        unit.end > reached || is_prepare,
                        "a keepalive for {reached} passed {last:?}"
                    );
                }
                return Ok(unit);
            }
            Frame::Keepalive { lsn, .. } if lsn > self.reached => {
                (self.reached, self.progress) = (lsn, Instant::now());
            }
            Frame::Keepalive { lsn, .. } => {
                assert!(
                    self.progress.elapsed() < TIMEOUT,
                    "the stream is stuck at {lsn}"
                );
            }
            Frame::Done => panic!("the server ended the stream"),
        }
        Ok(None)
    }

    /// Every unit that ends at or before this position has been received.
    pub fn reached(&self) -> Lsn {
        self.reached
    }

    /// Confirms `lsn` and ends the stream in good order.
    #[track_caller]
    pub fn finish(mut self, lsn: Lsn) -> Client {
        self.stream.confirm(lsn);
        self.stream.finish().0
    }
}

/// What a message means for the unit around it.
enum Role {
    Begin,
    /// Says something of the transaction, but does not make it any less empty.
    Origin,
    Content,
    Commit,
    Prepare,
    /// A whole transaction with nothing in it.
    Empty,
}

/// Groups messages into units.
struct Assembler {
    role: fn(&[u8]) -> Role,
    definitions: Option<Definitions>,
    open: Vec<Message>,
    has_content: bool,
}

impl Assembler {
    fn new(plugin: &str) -> Self {
        Self {
            role: match plugin {
                "pgoutput" => pgoutput_role,
                "test_decoding" => test_decoding_role,
                "wal2json" => wal2json_role,
                _ => |_| Role::Content,
            },
            definitions: (plugin == "pgoutput").then(Definitions::default),
            open: Vec::new(),
            has_content: false,
        }
    }

    fn push(&mut self, lsn: Lsn, data: Bytes) -> Option<Unit> {
        let definitions = match &mut self.definitions {
            Some(known) if matches!(data[0], b'R' | b'Y') => {
                known.learn(data);
                return None;
            }
            Some(known) => known.of_change(&data),
            None => None,
        };
        let role = (self.role)(&data);
        let standalone = self.open.is_empty();
        let message = Message {
            lsn,
            data,
            definitions,
        };
        assert!(
            standalone || !matches!(role, Role::Begin),
            "{message:?} begins a transaction inside another"
        );
        self.open.push(message);
        let keep = match role {
            Role::Begin | Role::Origin => return None,
            Role::Content if !standalone => {
                self.has_content = true;
                return None;
            }
            Role::Content | Role::Prepare => true,
            Role::Commit => self.has_content || standalone,
            Role::Empty => false,
        };
        self.has_content = false;
        let messages = std::mem::take(&mut self.open);
        keep.then_some(Unit { end: lsn, messages })
    }
}

fn pgoutput_role(data: &[u8]) -> Role {
    match data[0] {
        b'B' | b'b' => Role::Begin,
        b'O' => Role::Origin,
        b'C' => Role::Commit,
        b'P' => Role::Prepare,
        _ => Role::Content,
    }
}

fn test_decoding_role(data: &[u8]) -> Role {
    match data {
        _ if data.starts_with(b"BEGIN") => Role::Begin,
        _ if data.starts_with(b"COMMIT") => Role::Commit,
        _ if data.starts_with(b"PREPARE TRANSACTION") => Role::Prepare,
        _ => Role::Content,
    }
}

fn wal2json_role(data: &[u8]) -> Role {
    let squeezed_end = || data.iter().rev().filter(|byte| !byte.is_ascii_whitespace());
    let no_changes = br#""change":[]}"#;
    match data {
        _ if data.starts_with(br#"{"action":"B""#) => Role::Begin,
        _ if data.starts_with(br#"{"action":"C""#) => Role::Commit,
        _ if (squeezed_end().take(no_changes.len())).eq(no_changes.iter().rev()) => Role::Empty,
        _ => Role::Content,
    }
}

/// What a pgoutput client knows of relations and types.
#[derive(Default)]
struct Definitions {
    types: HashMap<u32, Bytes>,
    /// Each Relation message, followed by the Type messages that its columns had at the time.
    relations: HashMap<u32, Arc<[Bytes]>>,
}

impl Definitions {
    fn learn(&mut self, message: Bytes) {
        let mut body = message.clone();
        let (tag, oid) = (body.get_u8(), body.get_u32());
        if tag == b'Y' {
            self.types.insert(oid, message);
            return;
        }
        let (_schema, _name, _identity) = (string(&mut body), string(&mut body), body.get_u8());
        let mut definitions = vec![message];
        for _column in 0..body.get_u16() {
            let (_flags, _name) = (body.get_u8(), string(&mut body));
            let (type_oid, _modifier) = (body.get_u32(), body.get_i32());
            definitions.extend(self.types.get(&type_oid).cloned());
        }
        self.relations.insert(oid, definitions.into());
    }

    fn of_change(&self, mut message: &[u8]) -> Option<Arc<[Bytes]>> {
        let relation = |oid: u32| match self.relations.get(&oid) {
            Some(definitions) => definitions,
            None => panic!("a change to relation {oid} comes before its Relation message"),
        };
        match message.get_u8() {
            b'I' | b'U' | b'D' => Some(relation(message.get_u32()).clone()),
            b'T' => {
                let (count, _flags) = (message.get_u32(), message.get_u8());
                let all = (0..count).flat_map(|_| relation(message.get_u32()).iter());
                Some(all.cloned().collect())
            }
            _ => None,
        }
    }
}
