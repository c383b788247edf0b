//! Reading a decoded backlog in the ways that cost waltee more than a copy: in binary, and in SQL.

use std::time::Instant;

use crate::support::*;
use crate::{Digest, peak_mebibytes, pgoutput, quiet_primary};

const ROWS_EACH: usize = 1000;

pub fn measure() {
    let mut centre = Centre::of(quiet_primary());
    let (primary, waltee) = (&centre.primary, &centre.waltee);
    primary.sql(
        "CREATE TABLE filing (id bigint PRIMARY KEY, county int, party text, filed timestamptz, fee numeric(12, 2), ref uuid, closed bool);
         CREATE PUBLICATION everything FOR ALL TABLES",
    );
    for slot in ["text", "binary_", "sql"] {
        pgoutput().create_slot(primary, slot);
        pgoutput().create_slot(waltee, slot);
    }
    let transactions = scaled(1000);
    let insert = |first| {
        format!(
            "INSERT INTO filing SELECT n, n % 72, md5(n::text), timestamptz '2020-01-01' + n * interval '1.37 s', n / 7.0,
               md5(n::text)::uuid, n % 2 = 0 FROM generate_series({first} + 1, {first} + {ROWS_EACH}) n;"
        )
    };
    primary.script(
        &(0..transactions)
            .map(|it| insert(it * ROWS_EACH))
            .collect::<String>(),
    );
    waltee.wait_until_decoded(primary);
    centre.standby.catch_up_with(primary);

    println!(
        "\n{:<32} {:>10} {:>10} {:>8}",
        format!("{} rows", transactions * ROWS_EACH),
        "native",
        "waltee",
        "speed"
    );
    for (what, slot, format) in [
        ("Stream, text", "text", pgoutput()),
        (
            "Stream, binary",
            "binary_",
            pgoutput().option("binary", "on"),
        ),
    ] {
        compare(
            what,
            || Digest::of(&mut format.read(primary, slot, Lsn(0)).stream, transactions),
            || Digest::of(&mut format.read(waltee, slot, Lsn(0)).stream, transactions),
        );
    }
    let get = "SELECT count(*), sum(length(data)) FROM pg_logical_slot_get_binary_changes('sql', NULL, NULL,
        'proto_version', '1', 'publication_names', 'everything') WHERE get_byte(data, 0) = ascii('I')";
    let mut client = waltee.connect();
    compare("SQL", || primary.value(get), || client.value(get));
    let backend = peak_mebibytes(&client.value("SELECT pg_backend_pid()"));
    let own = peak_mebibytes(&centre.waltee.process().id().to_string());
    println!("Peak resident memory: waltee {own:.0} MiB, the standby's backend {backend:.0} MiB");
}

/// Both must give the same.
fn compare<T: PartialEq + std::fmt::Debug>(
    what: &str,
    native: impl FnOnce() -> T,
    ours: impl FnOnce() -> T,
) {
    let started = Instant::now();
    let (expected, theirs) = (native(), started.elapsed().as_secs_f64());
    let (found, own) = (ours(), started.elapsed().as_secs_f64() - theirs);
    assert_eq!(found, expected);
    println!(
        "{what:<32} {theirs:>8.2} s {own:>8.2} s {:>7.1}x",
        theirs / own
    );
}
