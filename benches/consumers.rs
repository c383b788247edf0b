//! What a hundred consumers cost, against one: bytes from the primary, and memory.

#[path = "../src/cli/demo/meter.rs"]
mod meter;

use std::thread;

use self::meter::Meter;
use crate::support::*;
use crate::{Digest, peak_mebibytes, pgoutput, quiet_primary};

const CONSUMERS: usize = 100;
/// So many of them read nothing until the others have read everything.
const STALLED: usize = 20;

struct Cost {
    upstream: f64,
    memory: f64,
}

pub fn measure() {
    let (one, many) = (serve(1, 0), serve(CONSUMERS, STALLED));
    let heading = format!("{CONSUMERS} consumers, {STALLED} of them stalled");
    println!("\n{heading:<40} {:>12} {CONSUMERS:>12} {:>8}", 1, "ratio");
    for (what, one, many) in [
        ("Traffic with the primary", one.upstream, many.upstream),
        ("Peak resident memory", one.memory, many.memory),
    ] {
        let ratio = many / one;
        println!("{what:<40} {one:>8.2} MiB {many:>8.2} MiB {ratio:>8.3}");
    }
    let each = (many.memory - one.memory) / (CONSUMERS - 1) as f64;
    println!("{:<53} {each:>8.2} MiB", "Memory for each further consumer");
}

/// Every consumer must get what native decoding gives.
fn serve(consumers: usize, stalled: usize) -> Cost {
    let primary = quiet_primary().start();
    primary.sql(
        "CREATE TABLE docket (id int, entry text); CREATE PUBLICATION everything FOR ALL TABLES",
    );
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let wan = Meter::new(&runtime, primary.port()).unwrap();
    let mut waltee = Waltee::builder(&primary)
        .set(
            "primary",
            format!("host=127.0.0.1 port={} user=postgres", wan.port),
        )
        .set("max_connections", 2 * CONSUMERS as i64)
        .start();
    let format = pgoutput().parameter("wal_sender_timeout", "0");
    format.create_slot(&primary, "native");
    let mut streams: Vec<_> = (0..consumers)
        .map(|n| {
            let slot = format!("consumer_{n}");
            format.create_slot(&waltee, &slot);
            format.read(&waltee, &slot, Lsn(0)).stream
        })
        .collect();

    wan.take();
    let transactions = scaled(5000);
    let insert =
        "INSERT INTO docket SELECT n, repeat('entry ', 40) FROM generate_series(1, 20) n;\n";
    let (late, prompt) = streams.split_at_mut(stalled);
    let mut digests: Vec<_> = thread::scope(|scope| {
        let readers: Vec<_> = (prompt.iter_mut())
            .map(|stream| scope.spawn(move || Digest::of(stream, transactions)))
            .collect();
        primary.script(&insert.repeat(transactions));
        readers.into_iter().map(|it| it.join().unwrap()).collect()
    });
    digests.extend(late.iter_mut().map(|it| Digest::of(it, transactions)));
    let cost = Cost {
        upstream: wan.take() as f64 / f64::from(1 << 20),
        memory: peak_mebibytes(&waltee.process().id().to_string()),
    };
    let native = Digest::of(
        &mut format.read(&primary, "native", Lsn(0)).stream,
        transactions,
    );
    assert!(digests.iter().all(|&digest| digest == native));
    cost
}
