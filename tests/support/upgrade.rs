//! The steps of `pg_upgrade`, for PostgreSQL 19 from a package that holds only the server.
//!
//! They follow `pg_upgrade.c` and `pg_resetwal.c`, for a cluster that has the one database
//! `postgres`, no tablespace, and no multixact.

use std::fs::{self, File};
use std::io::{Seek, Write};

use nix::sys::signal::Signal;

use super::cluster::aim;
use super::{Cluster, Endpoint, Login, Lsn, NEWEST, Port, Process, installation, run, wait_until};

/// Offsets in `ControlFileData`, and in its `CheckPoint`.
const CHECKPOINT_LSN: usize = 32;
const CHECKPOINT: usize = 40;
const CHECKPOINT_SIZE: usize = 96;
const NEXT_XID: usize = CHECKPOINT + 32;
const NEXT_OID: usize = CHECKPOINT + 40;
const OLDEST_XID: usize = CHECKPOINT + 56;
const WAL_LEVEL: usize = 180;
/// `SizeOfXLogLongPHD`.
const LONG_PAGE_HEADER: usize = 40;

/// A cluster that runs in binary upgrade mode, on a port that nobody else knows.
struct Upgrading {
    postmaster: Process,
    port: Port,
}

impl Endpoint for Upgrading {
    fn port(&self) -> u16 {
        self.port.number
    }
}

impl Upgrading {
    fn start(cluster: &Cluster) -> Self {
        let (port, mut postgres) = (Port::reserve().unwrap(), cluster.server_program("postgres"));
        postgres.args(["-b", "-p", &port.number.to_string(), "-D"]);
        let postmaster = Process::spawn(postgres.arg(cluster.data()));
        let login = Login::new(port.number);
        wait_until("the server to start", || login.try_connect().is_ok());
        Self { postmaster, port }
    }

    fn dump(&self, program: &str, options: &[&str]) -> String {
        let mut dump = aim(installation(NEWEST).command(program), self);
        run(dump.arg("--binary-upgrade").args(options))
    }

    /// 19 wants a version for each column of a new table, which 18.6's pg_dump does not give.
    fn with_attribute_versions(&self, mut dump: String) -> String {
        const FUNCTION: &str = "pg_catalog.binary_upgrade_set_next_attribute_versions";
        if dump.contains(FUNCTION) {
            return dump;
        }
        let tables = "SELECT oid, relnatts FROM pg_class WHERE oid >= 16384 AND reltype <> 0";
        for table in self.connect().value(tables).lines() {
            let (oid, count) = table.split_once('|').unwrap();
            let call = format!("pg_catalog.binary_upgrade_set_next_heap_pg_class_oid('{oid}'");
            let versions = format!("pg_catalog.array_fill('0/0'::pg_lsn, ARRAY[{count}])");
            dump = dump.replace(&call, &format!("{FUNCTION}({versions}), {call}"));
        }
        dump
    }

    fn restore(&self, dump: &str) {
        let mut input = tempfile::tempfile().unwrap();
        input.write_all(dump.as_bytes()).unwrap();
        input.rewind().unwrap();
        let mut psql = aim(installation(NEWEST).command("psql"), self);
        run(psql.args(["-XqvON_ERROR_STOP=1", "template1"]).stdin(input));
    }

    fn in_each_database(&self, sql: &str) {
        let allow = |is_allowed| format!("ALTER DATABASE template0 ALLOW_CONNECTIONS {is_allowed}");
        self.connect().sql(&allow(true));
        for database in ["template0", "template1", "postgres"] {
            self.login().database(database).connect().sql(sql);
        }
        self.connect().sql(&allow(false));
    }

    fn stop(mut self) {
        self.postmaster.signal(Signal::SIGINT);
        self.postmaster.success();
    }
}

/// Gives the stopped cluster `new` the objects and the rows of the stopped cluster `old`.
pub fn upgrade(old: &Cluster, new: &Cluster) {
    let server = Upgrading::start(old);
    let control = server.connect().sql(
        "SELECT split_part(next_xid, ':', 2) AS next_xid, next_oid, oldest_xid, next_multixact_id, checkpoint_lsn
         FROM pg_control_checkpoint()",
    );
    let number = |name| control.get(name).unwrap().parse::<u32>().unwrap();
    assert_eq!(number("next_multixact_id"), 1);
    let roles = server.dump("pg_dumpall", &["--globals-only"]);
    let options = ["--no-data", "--sequence-data", "--clean", "--create"];
    let database = server.with_attribute_versions(server.dump("pg_dump", &options));
    let files = server.connect().value(
        "SELECT pg_relation_filepath(oid) FROM pg_class WHERE oid >= 16384 AND relfilenode <> 0",
    );
    server.stop();

    let server = Upgrading::start(new);
    for database in ["template1", "postgres"] {
        let mut client = server.login().database(database).connect();
        client.sql("VACUUM FREEZE");
    }
    server.stop();
    copy(old, new, "pg_xact/0000");
    let (next_xid, end) = (number("next_xid"), control.get("checkpoint_lsn").unwrap());
    let fields = [(NEXT_XID, next_xid), (OLDEST_XID, number("oldest_xid"))];
    reset_wal(new, Lsn::parse(end), &fields);

    let server = Upgrading::start(new);
    (server.connect()).sql(&format!(
        "UPDATE pg_database SET datfrozenxid = '{next_xid}'"
    ));
    server.in_each_database(&format!(
        "UPDATE pg_class SET relfrozenxid = '{next_xid}' WHERE relkind IN ('r', 'm', 't')"
    ));
    server.restore(&(roles + &database));
    let end = server.connect().value("SELECT pg_current_wal_insert_lsn()");
    server.stop();
    files.lines().for_each(|path| copy(old, new, path));
    let fields = [(NEXT_OID, number("next_oid"))];
    reset_wal(new, Lsn::parse(&end), &fields);
    Upgrading::start(new).stop();
}

fn copy(old: &Cluster, new: &Cluster, path: &str) {
    new.write_file(path, fs::read(old.data().join(path)).unwrap());
}

/// Sets fields of `pg_control`, and replaces the WAL by one checkpoint in a segment beyond `end`.
fn reset_wal(cluster: &Cluster, end: Lsn, fields: &[(usize, u32)]) {
    let mut page = Vec::new();
    for entry in fs::read_dir(cluster.data().join("pg_wal")).unwrap() {
        let path = entry.unwrap().path();
        if path.is_file() {
            let segment = fs::read(&path).unwrap();
            if segment[..2] != [0, 0] {
                page = segment[..LONG_PAGE_HEADER].to_vec();
            }
            fs::remove_file(path).unwrap();
        }
    }
    let size = u64::from(u32::from_le_bytes(page[32..36].try_into().unwrap()));
    let start = (end.0 / size + 2) * size;
    let redo = (start + LONG_PAGE_HEADER as u64).to_le_bytes();

    let mut control = fs::read(cluster.data().join("global/pg_control")).unwrap();
    let crc = |bytes: &[u8]| crc32c::crc32c(bytes).to_le_bytes();
    let is_crc = |&at: &usize| control[at..].starts_with(&crc(&control[..at]));
    let crc_at = (WAL_LEVEL..512).find(is_crc).unwrap();
    for &(at, value) in fields.iter().chain(&[(WAL_LEVEL, 0)]) {
        put(&mut control, at, &value.to_le_bytes());
    }
    put(&mut control, CHECKPOINT_LSN, &redo);
    put(&mut control, CHECKPOINT, &redo);
    let sum = crc(&control[..crc_at]);
    put(&mut control, crc_at, &sum);
    cluster.write_file("global/pg_control", &control);

    // `xlp_info` is XLP_LONG_HEADER, and `xlp_rem_len` is zero.
    put(&mut page, 2, &2_u16.to_le_bytes());
    put(&mut page, 8, &start.to_le_bytes());
    put(&mut page, 16, &[0; 4]);
    // XLR_BLOCK_ID_DATA_SHORT. The header of a shutdown checkpoint is its length, and zeros.
    let checkpoint = &control[CHECKPOINT..][..CHECKPOINT_SIZE];
    let body = [&[255, CHECKPOINT_SIZE as u8], checkpoint].concat();
    let mut header = [0; 20];
    put(&mut header, 0, &(24 + body.len() as u32).to_le_bytes());
    let sum = crc(&[&body[..], &header].concat());
    let (high, low) = (start >> 32, (start & 0xFFFF_FFFF) / size);
    let name = format!("pg_wal/00000001{high:08X}{low:08X}");
    cluster.write_file(&name, [&page[..], &header, &sum, &body].concat());
    let segment = File::options().write(true).open(cluster.data().join(name));
    segment.unwrap().set_len(size).unwrap();
}

fn put(bytes: &mut [u8], at: usize, value: &[u8]) {
    bytes[at..][..value.len()].copy_from_slice(value);
}
