//! Transactions that do not fit in memory.

use crate::support::*;

const TABLE: &str = "CREATE TABLE filings (id int, body text);
    ALTER TABLE filings ALTER body SET STORAGE external";

/// About `kilobytes` of rows.
fn filings(kilobytes: usize) -> String {
    format!(
        "INSERT INTO filings SELECT n, repeat('x', 1000) FROM generate_series(1, {kilobytes}) n"
    )
}

fn spill_files(waltee: &Waltee) -> usize {
    files_under(&waltee.source_dir().join("spill")).len()
}

#[test]
fn a_spilled_transaction_outlives_restarts_and_loses_only_its_aborted_parts() {
    let primary = Cluster::start();
    primary.sql(TABLE);
    let mut waltee = Waltee::start(&primary);
    let mut twins = Twins::new(&primary, &waltee, Format::test_decoding());
    let (mut long, rows) = (primary.connect(), filings(3000));
    long.sql(&format!("BEGIN; {rows}; SAVEPOINT s; {rows}"));
    primary.flush();
    wait_until("a spill file", || spill_files(&waltee) == 1);
    waltee.restart();

    long.sql(&format!(
        "ROLLBACK TO s; ALTER TABLE filings RENAME body TO text; {rows}"
    ));
    primary.wait_until_acknowledged();
    waltee.kill();
    waltee.start_again();
    long.sql("COMMIT");
    assert_eq!(twins.assert_same().len(), 2 + 6000);
}

/// None is large enough to spill by itself.
#[test]
fn many_open_transactions_spill_together() {
    let primary = Cluster::builder().setting("max_connections", "110").start();
    primary.sql(TABLE);
    let waltee = Waltee::start(&primary);
    let mut twins = Twins::new(&primary, &waltee, Format::test_decoding());
    let large = "INSERT INTO filings VALUES (1, repeat('x', 400000))";
    let mut sessions: Vec<_> = (0..90).map(|_| primary.connect()).collect();
    for session in &mut sessions {
        session.sql(&format!("BEGIN; {large}"));
    }
    primary.flush();
    wait_until("spill files", || spill_files(&waltee) > 1);
    for (session, ending) in sessions
        .iter_mut()
        .zip(["COMMIT", "ROLLBACK"].iter().cycle())
    {
        session.sql(ending);
    }
    assert_eq!(twins.assert_same().len(), 45 * 3);
}

#[test]
fn a_spill_file_becomes_part_of_the_log_and_goes_with_it() {
    let primary = Cluster::with_small_segments().start();
    primary.sql(TABLE);
    let mut waltee = Waltee::builder(&primary).set("keep_history", "0").start();
    let mut twins = Twins::new(&primary, &waltee, Format::test_decoding());
    let log = waltee.source_dir().join("log");
    let is_linked = || {
        files_under(&log)
            .iter()
            .any(|it| it.extension().is_some_and(|it| it == "spill"))
    };
    primary.sql(&filings(20_000));
    wait_until("the log to have the file", is_linked);
    // The first start decodes it again, and the second finds it in a checkpoint.
    waltee.kill();
    waltee.start_again();
    waltee.wait_until_decoded(&primary);
    waltee.restart();
    assert!(is_linked());
    assert!(twins.assert_same().len() > 20_000);
    wait_until("the file to go", || {
        primary.script(&format!("{}; CHECKPOINT;", filings(900)));
        twins.assert_same();
        !is_linked() && spill_files(&waltee) == 0
    });
}
