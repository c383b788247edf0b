//! A workload that has run while waltee slept, so that both sides have all of it to decode.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::path::PathBuf;
use std::time::Duration;
use std::{fs, thread};

use tempfile::TempDir;

use crate::support::*;
use crate::{Digest, peak_mebibytes, pgoutput, quiet_primary, timed};

pub const CONSUMERS: usize = 10;
/// The size of a plain read or write.
const PIECE: usize = 256 << 10;
/// A restart may decode no more WAL than this again, so the change log is synced that often.
const CHECKPOINT_DISTANCE: u64 = 256 << 20;

#[derive(Clone, Copy)]
pub struct Workload {
    pub name: &'static str,
    /// What `size` counts.
    pub unit: &'static str,
    pub size: usize,
    pub set_up: fn(&Cluster),
    /// Writes at a given size, and returns how many transactions with rows it committed.
    write: fn(&Cluster, usize) -> usize,
}

pub const OLTP: Workload = Workload {
    name: "oltp",
    unit: "transaction",
    size: 150_000,
    set_up: |primary| {
        drop(run(primary
            .program("pgbench")
            .args(["--initialize", "--scale=10"])))
    },
    write: |primary, transactions| {
        const CLIENTS: usize = 4;
        let each = transactions.div_ceil(CLIENTS);
        let mut pgbench = primary.program("pgbench");
        pgbench.args(["--no-vacuum", "--protocol=prepared"]);
        run(pgbench.args([format!("-c{CLIENTS}"), format!("-t{each}")]));
        each * CLIENTS
    },
};

pub const BULK: Workload = Workload {
    name: "bulk",
    unit: "row",
    size: 1_000_000,
    set_up: |primary| {
        primary.sql(
            "CREATE TABLE fees (id bigint PRIMARY KEY, county int, note text, paid timestamptz,
                                amount numeric, receipt uuid, detail jsonb, waived bool)",
        );
    },
    write: |primary, rows| {
        primary.script(&format!(
            "INSERT INTO fees
             SELECT n, n % 72, 'filing fee for case ' || n, now() - n * interval '1.5 s', n / 100.0,
                    gen_random_uuid(), jsonb_build_object('case', n, 'kind', 'civil'), n % 9 = 0
             FROM generate_series(1, {rows}) n"
        ));
        1
    },
};

pub const DOCUMENTS: Workload = Workload {
    name: "documents",
    unit: "document",
    size: 1000,
    set_up: |primary| {
        primary.sql(
            "CREATE TABLE documents (id int PRIMARY KEY, scan bytea);
             ALTER TABLE documents ALTER scan SET STORAGE EXTERNAL;
             CREATE TABLE sample AS
             SELECT string_agg(sha256(int4send(n)), '') AS scan FROM generate_series(1, 31250) n",
        );
    },
    write: |primary, count| {
        let insert = |id| format!("INSERT INTO documents SELECT {id}, scan FROM sample;\n");
        primary.script(&(0..count).map(insert).collect::<String>());
        count
    },
};

pub const DDL: Workload = Workload {
    name: "ddl",
    unit: "table",
    size: 10_000,
    set_up: |_| {},
    write: |primary, tables| {
        let table = |n| {
            format!(
                "CREATE TABLE t{n} (id int PRIMARY KEY, county int); INSERT INTO t{n} VALUES (1, 1);
                 ALTER TABLE t{n} ADD sealed bool; INSERT INTO t{n} VALUES (2, 2, true);\n"
            )
        };
        primary.script(&(0..tables).map(table).collect::<String>());
        2 * tables
    },
};

pub const WORKLOADS: [Workload; 4] = [OLTP, BULK, DOCUMENTS, DDL];

pub struct Backlog {
    pub waltee: Waltee,
    pub primary: Cluster,
    /// Copies of waltee's data directory and a base backup, all from before the workload.
    files: TempDir,
    pub start: Lsn,
    pub end: Lsn,
    transactions: usize,
}

/// How waltee ended before the workload.
#[derive(Clone, Copy, Debug)]
pub enum Ending {
    Stop,
    Kill,
}

/// What one reading of a backlog cost.
#[derive(Default)]
pub struct Reading {
    pub time: Duration,
    /// Of all the walsenders on the primary.
    pub primary_cpu: Duration,
    pub waltee_mebibytes: f64,
    /// waltee's processor time outside the kernel, and the bytes that it wrote to files.
    pub waltee_cpu: Duration,
    pub waltee_written: u64,
    /// The bytes that each client was sent.
    pub sent: u64,
}

impl Backlog {
    /// Both sides get the slots `slot_0` to `slot_9`.
    pub fn new(workload: Workload, size: usize) -> Self {
        Self::prepared(workload, size, |primary| Waltee::start(primary))
    }

    /// The same, with the waltee that `start` gives.
    pub fn prepared(
        workload: Workload,
        size: usize,
        start: impl FnOnce(&Cluster) -> Waltee,
    ) -> Self {
        let primary = (quiet_primary().setting("shared_buffers", "256MB"))
            .setting("logical_decoding_work_mem", "1GB")
            .setting("wal_sender_timeout", "0")
            .start();
        (workload.set_up)(&primary);
        primary.sql("CREATE PUBLICATION everything FOR ALL TABLES");
        let files = scratch();
        let mut backup = primary.program("pg_basebackup");
        backup.args(["--checkpoint=fast", "--no-sync", "--pgdata"]);
        run(backup.arg(files.path().join("backup")));

        let mut waltee = start(&primary);
        for number in 0..CONSUMERS {
            pgoutput().create_slot(&waltee, &slot(number));
            pgoutput().create_slot(&primary, &slot(number));
        }
        let keep = |waltee: &Waltee, ending| {
            copy_tree(&waltee.data_dir(), &copy_after(&files, ending), &|_| {})
        };
        waltee.kill();
        keep(&waltee, Ending::Kill);
        waltee.start_again();
        waltee.stop();
        keep(&waltee, Ending::Stop);
        // waltee's own slot moves with each reading, and this one keeps the WAL for the next.
        primary.sql("SELECT pg_copy_physical_replication_slot('waltee', 'keeper')");

        let start = primary.flush();
        let transactions = (workload.write)(&primary, size);
        let end = primary.flush();
        primary.sql("SELECT pg_switch_wal()");
        Self {
            waltee,
            primary,
            files,
            start,
            end,
            transactions,
        }
    }

    pub fn backup(&self) -> PathBuf {
        self.files.path().join("backup")
    }

    pub fn read_native(&self, consumers: usize) -> Reading {
        nix::unistd::sync();
        let (time, _clients) = timed(|| self.read(&self.primary, consumers));
        Reading {
            time,
            primary_cpu: self.walsender_cpu(),
            ..Reading::default()
        }
    }

    /// The time includes starting waltee, which must also receive, sync and decode the WAL.
    pub fn read_waltee(&mut self, consumers: usize, ending: Ending) -> Reading {
        self.put_to_sleep(ending);
        let (time, clients) = timed(|| {
            self.waltee.start_again();
            self.read(&self.waltee, consumers)
        });
        let pid = self.waltee.process().id().to_string();
        let words = |name| fs::read_to_string(format!("/proc/{pid}/{name}")).unwrap();
        let number = |name, index| -> u64 {
            words(name)
                .split_whitespace()
                .nth(index)
                .unwrap()
                .parse()
                .unwrap()
        };
        // These are `utime`, in hundredths of a second, and `write_bytes`.
        let reading = Reading {
            time,
            primary_cpu: self.walsender_cpu(),
            waltee_mebibytes: peak_mebibytes(&pid),
            waltee_cpu: Duration::from_millis(10 * number("stat", 13)),
            waltee_written: number("io", 11),
            sent: clients[0].1,
        };
        self.waltee.kill();
        reading
    }

    /// The time that it takes only to write and sync so many bytes, under a reading's conditions.
    pub fn write_plainly(&mut self, bytes: u64) -> Duration {
        self.put_to_sleep(Ending::Stop);
        let mut file = fs::File::create(self.waltee.data_dir().join("plain")).unwrap();
        let write = || {
            write_filler(&mut file, bytes);
            file.sync_data().unwrap()
        };
        timed(write).0
    }

    /// The time that it takes only to move a reading's bytes, all at once: the WAL from the primary to
    /// a synced file, the change log to another that is synced where checkpoints are due, and the
    /// messages to each client over loopback.
    pub fn move_plainly(&mut self, reading: &Reading, consumers: usize) -> Duration {
        self.put_to_sleep(Ending::Stop);
        let create = |name| fs::File::create(self.waltee.data_dir().join(name)).unwrap();
        let (mut wal, log) = (create("wal"), create("log"));
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let received = self.end.0 - self.start.0;
        let logged = reading.waltee_written.saturating_sub(received);
        let write_log = || {
            let between_checkpoints =
                (logged as f64 / received as f64) * CHECKPOINT_DISTANCE as f64;
            let (step, checkpoints) = (between_checkpoints as u64, received / CHECKPOINT_DISTANCE);
            for _ in 0..checkpoints {
                write_filler(&log, step);
                log.sync_data().unwrap();
            }
            write_filler(&log, logged.saturating_sub(checkpoints * step));
        };
        let move_all = || {
            thread::scope(|scope| {
                scope.spawn(write_log);
                for _ in 0..consumers {
                    let mut client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
                    let server = listener.accept().unwrap().0;
                    scope.spawn(|| write_filler(server, reading.sent));
                    scope.spawn(move || {
                        let mut buffer = vec![0; PIECE];
                        while client.read(&mut buffer).unwrap() > 0 {}
                    });
                }
                let _stream = self.read_wal(|bytes| wal.write_all(bytes).unwrap());
                wal.sync_data().unwrap();
            })
        };
        timed(move_all).0
    }

    /// The processor time of a walsender that sends the backlog to a physical client.
    pub fn physical_cpu(&self) -> Duration {
        let _stream = self.read_wal(|_| {});
        self.walsender_cpu()
    }

    /// Passes the backlog's WAL to `each`, and leaves the client connected.
    fn read_wal(&self, mut each: impl FnMut(&[u8])) -> Stream {
        let mut stream =
            (self.primary.physical()).stream(&format!("START_REPLICATION {}", self.start));
        loop {
            let (lsn, bytes) = stream.data();
            each(&bytes);
            if lsn.0 + bytes.len() as u64 >= self.end.0 {
                return stream;
            }
        }
    }

    /// Both sides must send the same.
    pub fn assert_agreement(&mut self) {
        self.waltee.start_again();
        let digest = |mut units: Units| Digest::of(&mut units.stream, self.transactions);
        let native = digest(pgoutput().read(&self.primary, &slot(0), Lsn(0)));
        assert_eq!(
            digest(pgoutput().read(&self.waltee, &slot(0), Lsn(0))),
            native
        );
        self.waltee.kill();
    }

    /// Gives waltee its directory from before the workload.
    pub fn put_to_sleep(&mut self, ending: Ending) {
        let dir = self.waltee.data_dir();
        fs::remove_dir_all(&dir).unwrap();
        copy_tree(&copy_after(&self.files, ending), &dir, &|_| {});
        // What earlier rounds left unwritten must not be charged to this one's syncs.
        nix::unistd::sync();
        self.primary
            .wait_for_value("SELECT count(*) FROM pg_stat_replication", "0");
    }

    /// Reads with clients that only look for the last commit, and leaves them connected. Each
    /// comes with the bytes that it has read.
    fn read(&self, server: &(impl Endpoint + Sync), consumers: usize) -> Vec<(Units, u64)> {
        let read = |number| {
            let mut units = pgoutput().read(server, &slot(number), Lsn(0));
            let bytes = units.stream.client.skim_commits(self.transactions);
            (units, bytes)
        };
        thread::scope(|scope| {
            let readers: Vec<_> = (0..consumers)
                .map(|number| scope.spawn(move || read(number)))
                .collect();
            readers
                .into_iter()
                .map(|reader| reader.join().unwrap())
                .collect()
        })
    }

    fn walsender_cpu(&self) -> Duration {
        let nanoseconds = |pid: &str| {
            let statistics = fs::read_to_string(format!("/proc/{pid}/schedstat")).ok()?;
            statistics.split(' ').next()?.parse::<u64>().ok()
        };
        let pids = self.primary.value("SELECT pid FROM pg_stat_replication");
        Duration::from_nanos(pids.lines().filter_map(nanoseconds).sum())
    }
}

fn write_filler(mut to: impl Write, bytes: u64) {
    let piece = vec![1; PIECE];
    (0..bytes.div_ceil(PIECE as u64)).for_each(|_| to.write_all(&piece).unwrap());
}

fn copy_after(files: &TempDir, ending: Ending) -> PathBuf {
    files.path().join(format!("{ending:?}"))
}

pub fn slot(number: usize) -> String {
    format!("slot_{number}")
}
