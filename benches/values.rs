//! Whole rows from the TOAST store, against native decoding under `REPLICA IDENTITY FULL`, and one
//! large object on its way to a mirror.

use std::fs;

use serde_json::Value;

use crate::ROUNDS;
use crate::support::*;
use crate::{peak_mebibytes, pgoutput, print_heading, print_medians, quiet_primary, timed};

/// Each is 100 kB of text, which pglz packs to about half.
const DOCUMENTS: usize = 20_000;
const DOCUMENT_SIZE: usize = 100_000;
const UPDATES: usize = 10_000;
const UPDATES_EACH: usize = 10;
const OBJECT_MEGABYTES: usize = 1000;

/// The documents are copies of a hundred parts of one text, whose 2000 words are unevenly common.
fn set_up(primary: &Cluster, documents: usize) {
    primary.script(&format!(
        "CREATE TABLE samples AS SELECT n, substr(text, 1 + 1000 * n, {DOCUMENT_SIZE}) AS brief
         FROM generate_series(0, 99) n, (SELECT string_agg(left(md5(n::text), 3 + n % 7), ' ') AS text
             FROM (SELECT (2000 * random() ^ 3)::int AS n FROM generate_series(1, 40000)) t) t;
         CREATE TABLE briefs (id int PRIMARY KEY, fee int, brief text) WITH (fillfactor = 50);
         INSERT INTO briefs SELECT id, 0, brief FROM generate_series(1, {documents}) id JOIN samples ON n = id % 100;
         DROP TABLE samples; CREATE PUBLICATION everything FOR TABLE briefs; CHECKPOINT;"
    ));
}

/// Makes the same updates each time, and returns the size of their WAL.
fn update(primary: &Cluster, documents: usize, transactions: usize) -> u64 {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut update = |_| {
        format!(
            "UPDATE briefs SET fee = fee + 1 WHERE id = {};",
            rng.usize(1..=documents)
        )
    };
    let transaction = |_| {
        format!(
            "BEGIN; {} COMMIT;\n",
            (0..UPDATES_EACH).map(&mut update).collect::<String>()
        )
    };
    let script: String = (0..transactions).map(transaction).collect();
    primary.sql("CHECKPOINT");
    let start = primary.flush();
    primary.script(&script);
    primary.flush().0 - start.0
}

fn skim(server: &impl Endpoint, transactions: usize) {
    let mut units = pgoutput().read(server, "slot", Lsn(0));
    units.stream.client.skim_commits(transactions);
}

/// A checksum of the brief in each update, where native decoding has it in the old row.
fn briefs(server: &impl Endpoint, transactions: usize) -> Vec<u32> {
    let mut units = pgoutput().read(server, "slot", Lsn(0));
    let heading = [&b"t"[..], &(DOCUMENT_SIZE as u32).to_be_bytes()].concat();
    let messages = std::iter::repeat_with(|| units.stream.data().1);
    let updates = messages
        .filter(|it| it[0] == b'U')
        .take(transactions * UPDATES_EACH);
    let checksum = |data: bytes::Bytes| {
        let start = data.windows(heading.len()).position(|it| it == heading);
        crc32c::crc32c(&data[start.unwrap() + heading.len()..][..DOCUMENT_SIZE])
    };
    updates.map(checksum).collect()
}

pub fn measure() {
    measure_documents();
    measure_large_object();
}

/// The same updates run twice on one primary: for waltee, and then under `FULL` for native decoding.
fn measure_documents() {
    let primary = quiet_primary().setting("shared_buffers", "256MB").start();
    let (documents, transactions) = (scaled(DOCUMENTS), scaled(UPDATES).div_ceil(UPDATES_EACH));
    set_up(&primary, documents);
    let standby = primary.standby(&primary);
    let builder = Waltee::builder(&primary).standby(&standby);
    let mut waltee = builder.set("toast", "fill").stopped();
    let source = |waltee: &Waltee| {
        let is_filled = |it: &Value| it["sources"][0]["toast"]["values"] == documents;
        wait_for_status(&waltee.data_dir(), "the fill", is_filled)["sources"][0].clone()
    };
    let (filled_in, filled) = timed(|| {
        waltee.start_again();
        source(&waltee)
    });
    pgoutput().create_slot(&waltee, "slot");
    let mut peak = peak_mebibytes(&waltee.process().id().to_string());
    waltee.stop();
    drop(standby);
    // Each round starts from this copy. The updates leave the store as it is.
    let (files, store) = (scratch(), waltee.source_dir().join("toast"));
    let [asleep, aside] = ["asleep", "store"].map(|name| files.path().join(name));
    fs::rename(&store, &aside).unwrap();
    copy_tree(&waltee.data_dir(), &asleep, &|_| {});
    primary.sql("SELECT pg_copy_physical_replication_slot('waltee', 'keeper')");

    let wal = update(&primary, documents, transactions);
    let (mut received, mut found) = (Value::Null, Vec::new());
    let ours = [(); ROUNDS].map(|()| {
        fs::remove_dir_all(waltee.data_dir()).unwrap();
        copy_tree(&asleep, &waltee.data_dir(), &|_| {});
        fs::rename(&aside, &store).unwrap();
        nix::unistd::sync();
        let (time, ()) = timed(|| {
            waltee.start_again();
            skim(&waltee, transactions);
        });
        (received, found) = (
            source(&waltee)["wan"]["received_bytes"].clone(),
            briefs(&waltee, transactions),
        );
        peak = peak.max(peak_mebibytes(&waltee.process().id().to_string()));
        waltee.kill();
        fs::rename(&store, &aside).unwrap();
        time
    });
    primary.sql("ALTER TABLE briefs REPLICA IDENTITY FULL");
    pgoutput().create_slot(&primary, "slot");
    let native_wal = update(&primary, documents, transactions);
    nix::unistd::sync();
    let rounds = ours.map(|ours| [timed(|| skim(&primary, transactions)).0, ours]);
    assert!(found == briefs(&primary, transactions));

    let megabytes = |bytes: &Value| format!("{:.1} MB", bytes.as_f64().unwrap() / 1e6);
    let updates = transactions * UPDATES_EACH;
    print_heading(
        &format!("{updates} updates of {documents} documents"),
        "native/waltee",
    );
    print_medians("Whole rows to one client", rounds.into());
    println!(
        "WAL: {}, against {} under FULL",
        megabytes(&wal.into()),
        megabytes(&native_wal.into())
    );
    println!(
        "From the primary: {} for the updates, and {} up to the end of the fill",
        megabytes(&received),
        megabytes(&filled["wan"]["received_bytes"])
    );
    println!(
        "The store: {}, filled in {filled_in:.1?}",
        megabytes(&filled["toast"]["bytes"])
    );
    println!("Peak resident memory: {peak:.0} MiB");
}

fn measure_large_object() {
    let (primary, central) = (quiet_primary().start(), quiet_primary().start());
    let keys = format!(
        "kind = 'postgres'\nconninfo = '{}'\ncopy = false",
        central.conninfo()
    );
    let builder = Waltee::builder(&primary).set("large_objects", true);
    let mut waltee = builder.target("cir", &keys).start();
    waltee.wait_for_target("streaming");
    let megabytes = scaled(OBJECT_MEGABYTES);
    let (time, ()) = timed(|| {
        primary.script(&format!(
            "BEGIN; SELECT lo_create(7);
             SELECT count(lo_put(7, n * 1000000::bigint, int4send(n) || substr(piece, 5)))
             FROM generate_series(0, {megabytes} - 1) n,
                 (SELECT string_agg(sha256(int4send(n)), '') AS piece FROM generate_series(1, 31250) n) t;
             COMMIT;"
        ));
        central.wait_for_value("SELECT count(*) FROM waltee.large_objects", "1");
    });
    let digest = |read: &str| {
        format!(
            "SELECT md5(string_agg(md5({read} n * 1000000::bigint, 1000000)), '' ORDER BY n)) FROM generate_series(0, {megabytes}) n"
        )
    };
    assert_eq!(
        central.value(&digest("waltee.lo_get('default', 7,")),
        primary.value(&digest("lo_get(7,"))
    );
    let peak = peak_mebibytes(&waltee.process().id().to_string());
    println!(
        "\nA large object of {megabytes} MB, from its first write to a mirror: {time:.1?}, in {peak:.0} MiB"
    );
}
