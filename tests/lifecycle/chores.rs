//! `waltee reload`, and `check`, `status` and copies across many sources.

use super::*;

const NAMES: [&str; 3] = ["dane", "rock", "sauk"];

fn fleet_of(primary: &Cluster) -> Fleet {
    let mut fleet = Fleet::new();
    for name in NAMES {
        fleet.add_source(name, primary);
        (fleet.section("sources")[name].as_table_mut().unwrap()).retain(|key, _| key == "listen");
    }
    let conninfo = primary.conninfo();
    let defaults = toml::toml! {
        primary = conninfo
        slot = "for_{source}"
        trust_loopback = true
    };
    fleet.config.insert("defaults".into(), defaults.into());
    fleet.start();
    fleet.wait_until_sound(NAMES.len());
    fleet
}

#[test]
fn reload_waits_and_tells_what_changed_or_why_not() {
    let primary = Cluster::start();
    let mut fleet = fleet_of(&primary);
    let slots = "SELECT string_agg(slot_name, ' ' ORDER BY slot_name) FROM pg_replication_slots";
    assert_eq!(primary.value(slots), "for_dane for_rock for_sauk");
    let reload = |fleet: &Fleet| fleet.command(&["reload"]);
    assert_eq!(run(&mut reload(&fleet)), "reloaded; nothing changed\n");

    fleet.set("defaults", "max_size", "1GB");
    fleet.set("sources.sauk", "max_size", "2GB");
    fleet.set("sources.sauk", "keep_history", "2h");
    fleet.add_source("iowa", &primary);
    let expected = "reloaded\nsource iowa: added\nsource sauk: keep_history, max_size changed\n\
        sources dane, rock: max_size changed\n";
    assert_eq!(run(&mut reload(&fleet)), expected);
    for name in ["iowa", "dane", "sauk"] {
        fleet.source(name).physical().sql("IDENTIFY_SYSTEM");
    }

    fleet.set("defaults", "max_size", "huge");
    let refusal = run_failing(&mut reload(&fleet));
    assert!(
        refusal.contains("not reloaded") && refusal.contains("max_size"),
        "{refusal}"
    );
    fleet.set("defaults", "max_size", "1GB");
    let nowhere = Port::reserve().unwrap();
    fleet.add_source("vilas", &nowhere);
    let failure = run_failing(&mut reload(&fleet));
    assert!(failure.contains("source vilas does not run"), "{failure}");
}

#[test]
fn check_and_status_say_once_what_is_the_same_on_many() {
    let mut primary = Cluster::start();
    let mut fleet = fleet_of(&primary);
    fleet.set("defaults", "exclude", "public.sealed");
    run(&mut fleet.command(&["reload"]));
    let others = "the same on 2 more: rock, sauk";
    let check = |fleet: &Fleet, words: &[&str]| {
        let output = fleet.command(words).output().unwrap();
        String::from_utf8(output.stdout).unwrap()
    };
    wait_until("the entry to be found wanting", || {
        let all = check(&fleet, &["check"]);
        all.matches("public.sealed").count() == 1 && all.contains(others)
    });
    let one = check(&fleet, &["check", "--source", "rock"]);
    assert!(
        one.contains("public.sealed") && !one.contains("dane"),
        "{one}"
    );
    // The running waltee still has the entry, and the file does not.
    fleet.section("defaults").remove("exclude");
    let mended = check(&fleet, &["check"]);
    assert!(!mended.contains("public.sealed"), "{mended}");
    run(&mut fleet.command(&["reload"]));

    primary.stop();
    wait_until("one fault for all", || {
        let status = check(&fleet, &["status"]);
        status.matches("ERROR: ").count() == 1 && status.contains(others)
    });
    assert!(check(&fleet, &["status", "--source", "sauk"]).contains("ERROR: sauk: "));
}

#[test]
fn copies_take_turns_under_max_copies() {
    let mut hub = Hub::new([(); 3].map(|()| Cluster::start()), Cluster::start()).with_standbys();
    for county in &hub.counties {
        (county.primary).sql("CREATE TABLE docket AS SELECT generate_series(1, 5000) AS id");
    }
    hub.add_target("cir", "source_column = 'county'\nmax_copies = 1");
    // A copy ends by writing to this table, and so keeps its turn until the lock is released.
    hub.central.sql(
        "CREATE TABLE docket (county text, id int CHECK (pg_advisory_xact_lock_shared(1) IS NOT NULL))",
    );
    let mut holder = hub.central.connect();
    holder.sql("BEGIN; SELECT pg_advisory_xact_lock(1)");
    hub.start();
    let shown = wait_for("two sources to queue", || {
        Some(run(&mut hub.target("show")))
            .filter(|it| it.contains("sources copying: 1, queued: 2;"))
    });
    assert_eq!(shown.matches("copying: queued, with").count(), 2, "{shown}");
    holder.sql("COMMIT");
    hub.settle("cir");
    hub.assert_merged("docket", "id");
}
