//! Consumers with the same options, which share their messages.

use std::thread;
use std::time::Duration;

use fastrand::Rng;

use crate::support::*;

const CONSUMERS: usize = 4;
const PARTITIONS: &str = "CREATE TABLE fees (id int PRIMARY KEY, due text) PARTITION BY HASH (id);
    CREATE TABLE even PARTITION OF fees FOR VALUES WITH (MODULUS 2, REMAINDER 0);
    CREATE TABLE odd PARTITION OF fees FOR VALUES WITH (MODULUS 2, REMAINDER 1);
    CREATE PUBLICATION rooted FOR TABLE fees WITH (publish_via_partition_root)";

/// Reads until `end`. An erratic consumer now and then pauses, or starts a new stream, on which it
/// must be told of each table again.
fn consume(
    twins: &Twins,
    waltee: u16,
    slot: &str,
    end: &End,
    mut erratic: Option<Rng>,
) -> Vec<Unit> {
    let read = |start| twins.format.read(&Busy(waltee), slot, start);
    let (mut received, mut units) = (Vec::new(), read(twins.position));
    while units.reached() < end.get() {
        let Some(unit) = units.try_step().unwrap() else {
            continue;
        };
        match erratic.as_mut().map(|it| it.u8(..40)) {
            Some(0) => thread::sleep(Duration::from_millis(100)),
            Some(1 | 2) => {
                units.finish(unit.end);
                units = read(unit.end);
            }
            _ => {}
        }
        received.push(unit);
    }
    received
}

#[test]
fn each_of_several_consumers_gets_what_native_gives_wherever_it_joins() {
    let (primary, mut rng) = (Cluster::start(), rng());
    primary.sql("CREATE DATABASE busy");
    let busy = Busy(primary.port());
    let (mut workload, mut client) = (Interleaving::new(&busy, rng.fork()), busy.connect());
    client.sql(PARTITIONS);
    let waltee = Waltee::start(&primary);
    let formats = [
        Format::pgoutput("everything"),
        Format::pgoutput("rooted"),
        Format::test_decoding(),
    ];
    let groups = formats.map(|format| {
        let format = format.database("busy");
        let slots = [(); CONSUMERS].map(|()| format!("reader_{}", rng.u32(..)));
        slots
            .iter()
            .for_each(|it| _ = format.create_slot(&waltee, it));
        (Twins::new(&primary, &waltee, format), slots)
    });

    let (end, port) = (End::unknown(), waltee.port());
    thread::scope(|scope| {
        let _release = EndOnPanic(&end);
        let mut consumers = Vec::new();
        for (twins, slots) in &groups {
            for (number, slot) in slots.iter().enumerate() {
                let (end, erratic) = (&end, (number >= CONSUMERS / 2).then(|| rng.fork()));
                consumers.push(scope.spawn(move || consume(twins, port, slot, end, erratic)));
            }
        }
        for round in 0..scaled(60) {
            (0..20).for_each(|_| workload.step());
            client.sql(&match rng.u8(..8) {
                0 => format!("ALTER TABLE fees ADD c{round} int DEFAULT {round}"),
                // It is larger than a batch.
                1 if round % 3 == 0 => {
                    "UPDATE fees SET due = repeat(md5(random()::text), 20000)".into()
                }
                _ => format!("INSERT INTO fees VALUES ({round})"),
            });
        }
        workload.finish();
        end.set(primary.flush());
        // It wakes those that had passed the end before they knew it.
        client.sql("SELECT pg_logical_emit_message(true, 'after', '')");
        let mut consumers = consumers.into_iter();
        for (twins, _) in &groups {
            let native = twins.read_native().until(end.get());
            assert!(native.len() > scaled(30));
            for consumer in consumers.by_ref().take(CONSUMERS) {
                let mut received = consumer.join().unwrap();
                received.retain(|it| it.end <= end.get());
                assert_same_units(&native, &received);
            }
        }
    });
}
