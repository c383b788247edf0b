//! What a live server cannot be made to show at will: gaps, faults and failures in mid-message.

use super::*;
use crate::change::sample::table;
use crate::change::*;
use crate::datum::Encoding;
use crate::names::{Pattern, Redaction};
use crate::wal::{Lsn, Major, Oid, Timestamp, Xid};

const COURTS: Oid = Oid(16_400);

pub fn transaction(database: Oid, outcome: Outcome) -> Transaction {
    Transaction {
        lsn: Lsn(0x300),
        end_lsn: Lsn(0x340),
        first_lsn: Lsn(0x100),
        xid: Xid(700),
        time: Timestamp(0),
        database: Database {
            oid: database,
            name: "courts".into(),
            encoding: Encoding::UTF8,
            bytewise_collation: true,
        },
        origin: None,
        context: None,
        outcome,
    }
}

fn excluding(name: &str) -> Redaction {
    Redaction {
        exclude: vec![Pattern::of_stored(name)],
        ..Redaction::default()
    }
}

fn consumer() -> Consumer {
    Consumer {
        database: Some(COURTS),
        ..Consumer::new(Major::NEWEST)
    }
}

/// Returns what reached the sink, and the error that ended the transaction.
fn encode(
    plugin: &str,
    consumer: Consumer,
    txn: &Transaction,
    changes: &[Change],
) -> (String, Option<String>) {
    let options: &[_] = match plugin {
        "pgoutput" => &[("proto_version", "1"), ("publication_names", "records")],
        "wal2json" => &[("add-tables", "*.docket")],
        _ => &[],
    };
    let owned = |&(name, value): &(&str, &str)| (name.into(), Some(value.into()));
    let options: Vec<_> = options.iter().map(owned).collect();
    let (mut encoder, mut lines) = (open(plugin, &options, consumer).unwrap(), Lines::default());
    let mut run = || {
        encoder.begin(txn, &mut lines)?;
        for &change in changes {
            let event = Event {
                lsn: Lsn(0x200),
                xid: txn.xid,
                origin: 0,
                moves: false,
                change,
            };
            encoder.event(txn, &event, &mut lines)?;
        }
        encoder.end(txn, &mut lines)
    };
    let error = run().err().map(|error| error.message);
    (String::from_utf8_lossy(&lines.0).into_owned(), error)
}

#[test]
fn a_gap_stops_the_consumers_of_every_database() {
    let gap = transaction(Oid(1), Outcome::Gap("wal_level was lowered".into()));
    for plugin in PLUGINS {
        let error = encode(plugin, consumer(), &gap, &[]).1.unwrap();
        assert!(
            error.contains("from 0/300 on: wal_level was lowered"),
            "{error}"
        );
    }
}

#[test]
fn a_fault_stops_only_the_consumers_that_need_its_table() {
    let docket = table(20_000, "docket", &["id"]);
    let drafts = table(20_001, "drafts", &["id"]);
    let stopped = |database, table, exclude: &str| {
        let consumer = Consumer {
            redaction: excluding(exclude),
            ..consumer()
        };
        let fault = [Change::Fault {
            table,
            cause: "a value is corrupt",
        }];
        let txn = transaction(database, Outcome::Commit);
        PLUGINS.map(|plugin| encode(plugin, consumer.clone(), &txn, &fault).1.is_some())
    };
    assert_eq!(PLUGINS, ["pgoutput", "test_decoding", "wal2json", "waltee"]);
    assert_eq!(stopped(COURTS, Some(&docket), "public.drafts"), [true; 4]);
    assert_eq!(
        stopped(COURTS, Some(&drafts), "public.docket"),
        [false, true, false, true]
    );
    assert_eq!(stopped(COURTS, Some(&docket), "public.docket"), [false; 4]);
    assert_eq!(stopped(COURTS, None, "public.docket"), [true; 4]);
    assert_eq!(stopped(Oid(1), None, "public.docket"), [false; 4]);
}

#[test]
fn an_error_leaves_no_part_of_a_message_behind() {
    let (docket, mut buffer) = (table(20_000, "docket", &["id", "plat"]), Vec::new());
    let values = [Value::Text(b"24-CV-1"), Value::Opaque(b"\x01")];
    let (table, new) = (&docket, Row::write(values.into_iter(), &mut buffer));
    let txn = transaction(COURTS, Outcome::Commit);
    for plugin in PLUGINS {
        let (sent, error) = encode(plugin, consumer(), &txn, &[Change::Insert { table, new }]);
        assert!(!sent.contains("24-CV-1"), "{sent}");
        let place = "column \"plat\" of table public.docket at 0/200";
        assert!(error.unwrap().contains(place));
    }
}

#[test]
fn part_of_a_key_cannot_be_excluded() {
    let (docket, mut buffer) = (table(20_000, "docket", &["id"]), Vec::new());
    let insert = Change::Insert {
        table: &docket,
        new: Row::write([Value::Text(b"1")].into_iter(), &mut buffer),
    };
    let consumer = Consumer {
        redaction: excluding("public.docket.id"),
        ..consumer()
    };
    let txn = transaction(COURTS, Outcome::Commit);
    let error = encode("waltee", consumer, &txn, &[insert]).1.unwrap();
    assert!(error.contains("part of the replica identity"), "{error}");
}

#[test]
fn a_prepared_transaction_is_delivered_once_wherever_two_phase_began() {
    let prepared = Prepared {
        gid: "g".into(),
        lsn: Lsn(0x280),
        end_lsn: Lsn(0x2C0),
        time: Timestamp(0),
    };
    let stream = |two_phase_from| {
        let consumer = Consumer {
            two_phase_from,
            ..consumer()
        };
        [Outcome::Prepare, Outcome::CommitPrepared].map(|outcome| {
            let txn = transaction(COURTS, outcome(prepared.clone()));
            encode("test_decoding", consumer.clone(), &txn, &[]).0
        })
    };
    let (first, second) = (
        "BEGIN 700\nPREPARE TRANSACTION 'g', txid 700\n",
        "COMMIT PREPARED 'g', txid 700\n",
    );
    assert_eq!(stream(None), ["", "BEGIN 700\nCOMMIT 700\n"]);
    assert_eq!(stream(Some(Lsn(0x280))), [first, second]);
    assert_eq!(stream(Some(Lsn(0x281))), ["", &format!("{first}{second}")]);
}
