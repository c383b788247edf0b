//! One takeover after another, at random moments, under every kind of consumer.

use std::thread;
use std::time::Duration;

use super::*;

#[test]
fn every_consumer_gets_each_transaction_once_through_random_takeovers() {
    let (mut rng, takeovers) = (rng(), scaled(4));
    let Centre {
        primary,
        standby,
        waltee: mut first,
    } = Centre::of(Cluster::with_small_segments());
    primary.sql(&format!(
        "{DOCKET}; CREATE PUBLICATION everything FOR ALL TABLES"
    ));
    primary.sql("CREATE DATABASE busy");
    primary.sql(Filing::ONE);
    let busy = Busy(primary.port());
    let mut workload = Interleaving::new(&busy, rng.fork());
    standby.catch_up_with(&primary);
    let (court, mut spare) = (
        Court::new(),
        Waltee::builder(&primary).standby(&standby).stopped(),
    );
    for waltee in [&mut first, &mut spare] {
        court.add_targets(waltee);
        waltee.set("keep_history", "0");
    }
    run(&mut configured(&first, &["reload"]));
    court.wait_until_streaming(&first);
    let (both, ports) = (either(&first, &spare), [first.port(), spare.port()]);
    court.subscribe(&both);
    standby.set("primary_conninfo", &format!("{both} user=postgres"));
    let versions = court.first_versions();
    let text = Format::test_decoding().database("busy");
    let binary = Format::pgoutput("everything").database("busy");
    let steady = [&text, &binary].map(|it| Twins::new(&primary, &first, it.clone()));
    let mut lagging = Twins::new(&primary, &first, text.clone());

    let (end, mut late) = (End::unknown(), Vec::new());
    let (load, working) = (Filing::start(&primary), End::unknown());
    let received = thread::scope(|scope| {
        let _release = [&end, &working].map(EndOnPanic);
        let consumers = (steady.each_ref()).map(|it| scope.spawn(|| it.follow(&ports, &end, drop)));
        let worker = scope.spawn(|| {
            while !working.is_now() {
                workload.step();
                thread::sleep(Duration::from_millis(10));
            }
            workload.finish();
        });
        // These sleeps wait for nothing: they choose the moment of the fault.
        let pause = |rng: &mut fastrand::Rng, most| {
            thread::sleep(Duration::from_millis(rng.u64(..most)));
        };
        for number in 0..takeovers {
            if rng.u8(..4) == 0 {
                spare.set("spare_of", first.conninfo());
                spare.spawn();
                pause(&mut rng, 400);
                spare.kill();
            }
            start_spare(&mut spare, &first);
            // No waltee here lives long, so on a slow machine the WAL to decode would grow without end.
            if number % 3 == 2 {
                spare.wait_until_decoded(&primary);
            }
            pause(&mut rng, 1200);
            // The primary may remove whatever it has been acknowledged.
            if rng.bool() {
                primary.sql("SELECT pg_switch_wal(); CHECKPOINT");
            }
            if rng.u8(..4) == 0 {
                lagging.assert_same_at(&first);
            }
            let slot = format!("late_{number}");
            let start = rng.bool().then(|| text.create_slot(&first, &slot));
            destroy(&mut first);
            pause(&mut rng, 100);
            take_over(&mut spare);
            std::mem::swap(&mut first, &mut spare);
            if let Some(start) = start {
                let end = primary.flush();
                let mut stream = text.read(&first, &slot, Lsn(0));
                late.push((start, end, stream.until(end)));
                (stream.finish(end)).sql(&format!("DROP_REPLICATION_SLOT {slot}"));
            }
        }
        working.set_now();
        worker.join().unwrap();
        drop(load);
        end.set(primary.flush());
        consumers.map(|it| it.join().unwrap())
    });

    let native = (steady.each_ref()).map(|it| it.read_native().until(end.get()));
    for (native, received) in native.iter().zip(&received) {
        assert_same_units(native, received);
    }
    for (start, end, received) in late {
        let between = |it: &&Unit| start < it.end && it.end <= end;
        let native = Vec::from_iter(native[0].iter().filter(between).cloned());
        assert_same_units(&native, &received);
    }
    lagging.assert_same_at(&first);
    let all = entries(&primary);
    court.assert_logged(&all[1..]);
    court.assert_mirrored(&primary);
    assert_eq!(court.first_versions(), versions);
    standby.catch_up_with(&primary);
    run(&mut first.tool(&["target", "verify", "cir"]));
    let (random, filed) = (native[0].len(), all.len());
    assert!(
        random > takeovers && filed > takeovers,
        "the load hardly ran"
    );
    println!("{random} random transactions and {filed} entries agree after {takeovers} takeovers");
}
