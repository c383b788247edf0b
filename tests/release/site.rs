//! A site that is set up again from stored state, and what it goes on to deliver.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::workload::{self, CENTRAL_DATABASES, STREAM, changes};
use crate::support::*;

pub struct Site {
    pub waltee: Waltee,
    primary: Cluster,
    central: Cluster,
    nats: Nats,
    state: PathBuf,
    /// The stored WAL's last transaction ends before this.
    end: Lsn,
}

impl Site {
    /// Starts the servers, and leaves waltee stopped and without targets. It gets no standby, so a
    /// mirror that wanted to copy a table again would never catch up.
    pub fn restore(state: &Path) -> Self {
        let read = |name: &str| fs::read_to_string(state.join(name)).unwrap();
        let primary = Cluster::start_copy_of(&state.join("primary"));
        let central = Cluster::builder().major(primary.major).start();
        for name in CENTRAL_DATABASES {
            let dump = read(&format!("{name}.sql"));
            central.script(&format!("CREATE DATABASE {name};\n\\c {name}\n{dump}"));
        }
        // The messages come back without their ids, so that the server would keep a repeat.
        let nats = Nats::start("");
        let stream = json!({"name": STREAM, "subjects": ["waltee.bus.>"]});
        nats.call(&format!("CREATE.{STREAM}"), stream);
        for message in serde_json::from_str::<Vec<Value>>(&read("bus.json")).unwrap() {
            let subject = message["subject"].as_str().unwrap();
            nats.publish(subject, message["body"].clone());
        }
        let waltee = workload::waltee(&primary);
        copy_tree(&state.join("data"), &waltee.data_dir(), &|_| {});
        copy_tree(&state.join("feed"), &workload::feed_dir(&waltee), &|_| {});
        Self {
            waltee,
            primary,
            central,
            nats,
            state: state.to_owned(),
            end: Lsn::parse(&read("end")),
        }
    }

    /// Puts the stored data directory back.
    pub fn reset_data_dir(&self) {
        fs::remove_dir_all(self.waltee.data_dir()).unwrap();
        copy_tree(&self.state.join("data"), &self.waltee.data_dir(), &|_| {});
    }

    pub fn add_targets(&mut self) {
        workload::add_targets(&mut self.waltee, &self.central, &self.nats);
    }

    /// What the commands that need no running waltee find in the data directory.
    pub fn offline(&self) -> Value {
        let slots = run(&mut self.waltee.tool(&["slot", "list"]));
        let slots = slots.lines().skip(1).map(|line| {
            let words: Vec<_> = line.split_whitespace().collect();
            json!({"name": words[1], "kind": words[2], "position": words[3]})
        });
        json!({"slots": Value::from_iter(slots), "history": self.history()})
    }

    fn history(&self) -> Value {
        let orphans = self.waltee.source_dir().join("orphans/00000002");
        json!({
            "log": json_lines(&run(&mut self.waltee.tool(&["log", "--json"]))),
            "orphans": json_lines(&run(waltee_command().arg("replay").arg(orphans))),
        })
    }

    /// What each logical slot that may be read gives of the stored WAL. Nothing is confirmed.
    pub fn streams(&self) -> Value {
        let older = ["behind", "resumed"].map(|name| (name, Format::test_decoding()));
        let newer = workload::slots().into_iter().map(|it| (it.name, it.format));
        let read = |(name, format)| (name, self.stream(name, &format));
        newer.chain(older).map(read).collect()
    }

    fn stream(&self, slot: &str, format: &Format) -> Value {
        let units = format.read(&self.waltee, slot, Lsn(0)).until(self.end);
        assert!(!units.is_empty(), "slot {slot} gives nothing");
        let escaped = |bytes: &[u8]| bytes.escape_ascii().to_string();
        let describe = |message: &Message| {
            let data = match &*format.plugin {
                "waltee" => serde_json::from_slice(&message.data).unwrap(),
                _ => json!(escaped(&message.data)),
            };
            let definitions = escaped(&message.definitions.as_deref().unwrap_or(&[]).concat());
            json!({"lsn": message.lsn.to_string(), "data": data, "definitions": definitions})
        };
        let messages = units.iter().flat_map(|unit| &unit.messages);
        messages.map(describe).collect()
    }

    /// Goes through the stored WAL with every consumer, and returns all that they were given. Then
    /// it writes more, and holds the consumers against the primary.
    pub fn go_on(&mut self) -> Value {
        self.waltee.start_again();
        let streams = self.streams();
        workload::wait_for_targets(&self.waltee, self.end);
        let delivered = json!({
            "streams": streams,
            "orphaned": self.resume_orphaned(),
            "archive": self.assert_archive_gets_the_wal(),
            "history": self.history(),
            "audit": self.audit(),
            "feed": self.feed(),
            "bus": self.bus(),
        });
        self.assert_follows_the_primary();

        self.waltee.restart();
        self.primary.sql("COMMIT PREPARED 'pending'");
        self.primary.sql(&changes(15));
        self.assert_follows_the_primary();
        let inserted = |line: &Value| line["op"] == "insert" && line["table"] == "parties";
        let bus = self.bus().into_iter().map(|it| it["body"].clone());
        let feed = self.feed();
        for (target, lines) in [
            ("feed", feed),
            ("bus", bus.collect()),
            ("audit", self.audit()),
        ] {
            let lines = lines.iter().filter(|it| inserted(it));
            let ids: Vec<_> = lines.map(|it| it["new"]["id"].to_string()).collect();
            let last = ids[ids.len() - 6..].join(" ").replace('"', "");
            assert_eq!(last, "7000 7001 7002 15000 15001 15002", "{target}");
        }
        delivered
    }

    fn resume_orphaned(&self) -> Value {
        let format = Format::test_decoding();
        let refusal = format.refusal(&self.waltee, "orphaned");
        assert!(refusal.message.contains("waltee slot resume"), "{refusal}");
        run(&mut self.waltee.tool(&["slot", "resume", "orphaned"]));
        self.stream("orphaned", &format)
    }

    /// Returns where the physical slot stood.
    fn assert_archive_gets_the_wal(&self) -> String {
        let slot = self.waltee.physical().sql("READ_REPLICATION_SLOT archive");
        let start = Lsn::parse(slot.get("restart_lsn").unwrap());
        let length = (self.end.0 - start.0) as usize;
        let wal = |client: Client, slot: &str| {
            let mut stream = client.stream(&format!("START_REPLICATION {slot} PHYSICAL {start}"));
            let mut bytes = Vec::new();
            while bytes.len() < length {
                bytes.extend(stream.data().1);
            }
            bytes[..length].to_vec()
        };
        let ours = wal(self.waltee.physical(), "SLOT archive");
        assert!(ours == wal(self.primary.physical(), ""), "the WAL differs");
        start.to_string()
    }

    fn audit(&self) -> Vec<Value> {
        let query = "SELECT row_to_json(h) FROM (
            SELECT source, lsn, ordinal, xid, committed_at, operation AS op, schema_name AS schema,
                table_name AS table, old_row AS old, new_row AS new
            FROM waltee.history WHERE operation IN ('insert', 'update', 'delete', 'truncate') ORDER BY lsn, ordinal) h";
        json_lines(&self.database("audit").value(query))
    }

    fn feed(&self) -> Vec<Value> {
        // A file may be finished, and so renamed, between the listing and the reading.
        json_lines(&wait_for("the feed's files", || {
            let files = files_under(&workload::feed_dir(&self.waltee)).into_iter();
            let files = files.filter(|it| it.to_string_lossy().contains(".jsonl"));
            let texts = files.map(|it| fs::read_to_string(it).ok());
            texts.collect::<Option<String>>()
        }))
    }

    fn bus(&self) -> Vec<Value> {
        let describe = |message: Published| {
            let body: Value = serde_json::from_slice(&message.body).unwrap();
            json!({"subject": message.subject, "headers": message.headers, "body": body})
        };
        let messages = self.nats.messages(STREAM);
        messages.into_iter().map(describe).collect()
    }

    fn database(&self, name: &str) -> Client {
        self.central.login().database(name).connect()
    }

    /// Compares slots with native decoding, and the mirror and the top-off with the tables.
    fn assert_follows_the_primary(&self) {
        let end = self.primary.flush();
        for slot in workload::slots().iter().filter(|it| it.has_twin) {
            let mut native = slot.format.read(&self.primary, slot.name, Lsn(0));
            let mut ours = slot.format.read(&self.waltee, slot.name, Lsn(0));
            let (native, ours) = (native.until(end), ours.until(end));
            assert!(!native.is_empty(), "{} has nothing to compare", slot.name);
            for index in 0..native.len().max(ours.len()) {
                if let Some(difference) = difference(native.get(index), ours.get(index)) {
                    panic!("slot {}: {difference}", slot.name);
                }
            }
        }

        workload::wait_for_targets(&self.waltee, end);
        workload::top_off(&self.waltee, &self.central, &[]);
        for (database, columns, table, condition) in [
            ("mirror", "status, fee, tags, md5(scan)", "cases", "true"),
            ("mirror", "code, note", "parties", "true"),
            ("mirror", "code, note", "seals", "true"),
            ("mirror", "kind, note", "filings_all", "kind = 'motion'"),
            ("restored", "md5(t::text)", "cases", "true"),
            ("restored", "code, note", "parties", "true"),
            ("restored", "code, note", "seals", "true"),
            ("restored", "kind, note, secret", "filings", "true"),
            // The top-off has to remember that it skipped the insert of this row.
            ("restored", "body", "notes", "id <> 0"),
        ] {
            let rows = |condition| {
                format!("SELECT id, {columns} FROM {table} t WHERE {condition} ORDER BY id")
            };
            let found = self.database(database).value(&rows("true"));
            let expected = self.primary.value(&rows(condition));
            assert_eq!(found, expected, "{table} in {database}");
        }
    }
}

fn json_lines(text: &str) -> Vec<Value> {
    assert!(!text.is_empty(), "there are no lines");
    let parse = |line| serde_json::from_str(line).unwrap();
    text.lines().map(parse).collect()
}
