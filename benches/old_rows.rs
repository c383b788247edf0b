//! Whole old rows from page images, against native decoding under `REPLICA IDENTITY FULL`.

use std::time::Duration;

use crate::support::*;
use crate::{peak_mebibytes, pgoutput, quiet_primary, timed};

/// They take about 22,000 pages, and the mirror's cache holds 2048.
const ROWS: usize = 500_000;
const ROWS_EACH: usize = 1000;

struct Outcome {
    wal: u64,
    time: Duration,
    mebibytes: f64,
    /// Of the Update messages, which hold nothing that differs between the clusters.
    checksum: u32,
}

pub fn measure() {
    let native = run_on("logical", false);
    let pages = scaled(ROWS) / 23;
    println!("\nEach row of about {pages} pages updated once");
    println!(
        "{:<42} {:>9} {:>9} {:>14} {:>9}",
        "", "WAL", "backlog", "native/waltee", "peak"
    );
    let print = |what: &str, outcome: &Outcome| {
        assert_eq!(outcome.checksum, native.checksum);
        let Outcome {
            wal,
            time,
            mebibytes,
            ..
        } = outcome;
        let (megabytes, seconds, ratio) = (
            wal / 1_000_000,
            time.as_secs_f64(),
            native.time.div_duration_f64(*time),
        );
        println!(
            "{what:<42} {megabytes:>6} MB {seconds:>7.2} s {ratio:>14.2} {mebibytes:>5.0} MiB"
        );
    };
    print("native, REPLICA IDENTITY FULL", &native);
    for level in ["logical", "replica"] {
        print(
            &format!("waltee, old_rows = full at {level}"),
            &run_on(level, true),
        );
    }
}

fn run_on(wal_level: &str, through_waltee: bool) -> Outcome {
    let primary = quiet_primary()
        .setting("wal_level", wal_level)
        .setting("shared_buffers", "256MB")
        .start();
    let (rows, identity) = (
        scaled(ROWS),
        if through_waltee { "DEFAULT" } else { "FULL" },
    );
    primary.script(&format!(
        "CREATE TABLE cases (id int PRIMARY KEY, fee int, caption text) WITH (fillfactor = 45);
         ALTER TABLE cases REPLICA IDENTITY {identity};
         INSERT INTO cases SELECT n, 0, repeat(md5(n::text), 4) FROM generate_series(1, {rows}) n;
         CREATE PUBLICATION everything FOR ALL TABLES;
         CHECKPOINT;"
    ));
    let mut waltee = Waltee::builder(&primary).set("old_rows", "full").stopped();
    if through_waltee {
        waltee.start_again();
        pgoutput().create_slot(&waltee, "slot");
        waltee.stop();
    } else {
        pgoutput().create_slot(&primary, "slot");
    }

    let (start, transactions) = (primary.flush(), rows.div_ceil(ROWS_EACH));
    let update = |n| {
        format!(
            "UPDATE cases SET fee = 1 WHERE id > {} AND id <= {};\n",
            n * ROWS_EACH,
            (n + 1) * ROWS_EACH
        )
    };
    primary.script(&(0..transactions).map(update).collect::<String>());
    let wal = primary.flush().0 - start.0;
    nix::unistd::sync();

    let (time, (checksum, _connected)) = timed(|| {
        let mut units = match through_waltee {
            true => {
                waltee.start_again();
                pgoutput().read(&waltee, "slot", Lsn(0))
            }
            false => pgoutput().read(&primary, "slot", Lsn(0)),
        };
        let messages = std::iter::repeat_with(|| units.stream.data().1);
        let updates = messages.filter(|data| data[0] == b'U').take(rows);
        (
            updates.fold(0, |sum, data| crc32c::crc32c_append(sum, &data)),
            units,
        )
    });
    let pid = match through_waltee {
        true => waltee.process().id().to_string(),
        false => primary.value("SELECT active_pid FROM pg_replication_slots"),
    };
    Outcome {
        wal,
        time,
        mebibytes: peak_mebibytes(&pid),
        checksum,
    }
}
