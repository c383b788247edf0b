//! Stock subscribers, whose connection strings name waltee.

use crate::support::*;

const TABLES: [&str; 4] = ["accounts", "branches", "history", "tellers"];

fn subscribe(subscriber: &Cluster, centre: &Centre, options: &str) {
    let port = centre.waltee.port();
    let conninfo =
        format!("host=127.0.0.1 port={port} dbname=postgres user=mirror password=secret");
    subscriber.sql(&format!(
        "CREATE SUBSCRIPTION central CONNECTION '{conninfo}' PUBLICATION everything {options}"
    ));
}

fn publish(centre: &Centre) {
    centre.primary.sql(
        "CREATE ROLE mirror LOGIN REPLICATION PASSWORD 'secret' IN ROLE pg_read_all_data;
         CREATE PUBLICATION everything FOR ALL TABLES",
    );
}

#[track_caller]
fn wait_until_equal(subscriber: &Cluster, primary: &Cluster, table: &str) {
    let unready = "SELECT count(*) FROM pg_subscription_rel WHERE srsubstate <> 'r'";
    subscriber.wait_for_value(unready, "0");
    let digest = format!("SELECT count(*), sum(hashtextextended(t::text, 0)) FROM {table} t");
    subscriber.wait_for_value(&digest, &primary.value(&digest));
}

#[track_caller]
fn wait_for_slots(centre: &Centre, expected: &str) {
    let mut client = centre.waltee.login().password("postgres").connect();
    let logical = "SELECT slot_name FROM pg_replication_slots WHERE slot_type = 'logical'";
    wait_until("slots to go", || client.value(logical) == expected);
}

#[test]
fn a_copy_under_load_survives_a_crash_on_either_side_and_stays_off_the_primary() {
    for major in server_majors() {
        let logging = Cluster::builder().setting("log_connections", "on");
        let mut centre = Centre::of(logging.major(major));
        let mut subscriber = Cluster::builder().major(major).start();
        centre.primary.pgbench_tables(true);
        subscriber.pgbench_tables(false);
        publish(&centre);
        centre.require_passwords();
        // The copy of the large table stops at this row for as long as the gate is shut.
        subscriber.sql(
            "CREATE TABLE gate AS SELECT true AS shut;
             CREATE FUNCTION pass() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
               WHILE (SELECT shut FROM public.gate) LOOP PERFORM pg_sleep(0.1); END LOOP; RETURN NEW;
             END $$;
             CREATE TRIGGER gate BEFORE INSERT ON pgbench_accounts
               FOR EACH ROW WHEN (NEW.aid % 1000 = 0) EXECUTE FUNCTION pass();
             ALTER TABLE pgbench_accounts ENABLE ALWAYS TRIGGER gate",
        );
        let at_gate = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'";
        centre.standby.catch_up_with(&centre.primary);
        let from_waltee = |primary: &Cluster| primary.log().matches("name=waltee").count();
        let connections = from_waltee(&centre.primary);
        let load = centre.primary.pgbench_load(200);

        subscribe(&subscriber, &centre, "");
        subscriber.wait_for_value(at_gate, "1");
        // A subscriber drops a copy's slot before it has stored that the copy is done, and never
        // recovers from a crash in between.
        let unready = "SELECT count(*) FROM pg_subscription_rel WHERE srsubstate <> 'r'";
        subscriber.wait_for_value(unready, "1");
        subscriber.sql("CHECKPOINT");
        subscriber.crash();
        subscriber.start_again();
        subscriber.wait_for_value(at_gate, "1");
        assert!(connections > 0 && from_waltee(&centre.primary) == connections);
        centre.waltee.kill();
        subscriber.sql("UPDATE gate SET shut = false");
        centre.waltee.start_again();
        subscriber.wait_for_value(unready, "0");

        drop(load);
        centre.primary.wait_for_pgbench();
        for table in TABLES {
            wait_until_equal(&subscriber, &centre.primary, &format!("pgbench_{table}"));
        }
        assert_ne!(
            subscriber.value("SELECT count(*) FROM pgbench_history"),
            "0"
        );
        wait_for_slots(&centre, "central");
        assert!(!centre.primary.log().contains("user=mirror"));
        let served = "SELECT slot_name, application_name FROM pg_replication_slots
                      FULL JOIN pg_stat_replication ON pid = active_pid";
        assert_eq!(centre.primary.value(served), "waltee|waltee");
        subscriber.sql("DROP SUBSCRIPTION central");
        wait_for_slots(&centre, "");
    }
}

#[test]
fn subscribers_of_any_major_have_their_options_and_refresh() {
    for publisher in server_majors() {
        let centre = Centre::of(Cluster::builder().major(publisher));
        let primary = &centre.primary;
        publish(&centre);
        for major in server_majors() {
            let subscriber = Cluster::builder().major(major).start();
            let [first, second] = ["docket", "filing"].map(|name| format!("{name}_{major}"));
            let create = |table: &str| {
                let sql = format!(
                    "CREATE TABLE {table} (id int PRIMARY KEY, at timestamptz, entry bytea)"
                );
                primary.sql(&sql);
                subscriber.sql(&sql);
            };
            let insert = |table: &str, id| format!("INSERT INTO {table} VALUES ({id}, now(), 'x')");
            let has = |since| major >= since && publisher >= since;
            let options = [
                (true, "binary = true"),
                (has(15), "two_phase = true"),
                (major >= 16, "origin = none"),
                (has(17), "failover = true"),
            ];
            let options: Vec<_> = options.iter().filter(|it| it.0).map(|it| it.1).collect();
            create(&first);
            primary.sql(&insert(&first, 1));
            subscribe(
                &subscriber,
                &centre,
                &format!("WITH ({})", options.join(", ")),
            );
            wait_until_equal(&subscriber, primary, &first);

            if has(15) {
                subscriber.wait_for_value("SELECT subtwophasestate FROM pg_subscription", "e");
                primary.sql(&format!(
                    "BEGIN; {}; PREPARE TRANSACTION 'p'",
                    insert(&first, 2)
                ));
                subscriber.wait_for_value("SELECT count(*) FROM pg_prepared_xacts", "1");
                primary.sql("COMMIT PREPARED 'p'");
            }
            if has(17) {
                let failover =
                    "SELECT failover FROM pg_replication_slots WHERE slot_name = 'central'";
                assert_eq!(centre.waltee.connect().value(failover), "t");
            }
            if has(16) {
                primary.script(&format!(
                    "SELECT pg_replication_origin_create('{first}'); SELECT pg_replication_origin_session_setup('{first}');
                     {}; DELETE FROM {first} WHERE id = 1; SELECT pg_replication_origin_session_reset(); {};",
                    insert(&first, 3),
                    insert(&first, 4)
                ));
                let ids = format!("SELECT id FROM {first} ORDER BY 1");
                subscriber.wait_for_value(&ids, "1\n2\n4");
            }

            // PostgreSQL refuses to copy on a refresh once two_phase is in force.
            subscriber.sql("DROP SUBSCRIPTION central");
            subscribe(&subscriber, &centre, "WITH (copy_data = false)");
            create(&second);
            primary.sql(&insert(&second, 1));
            subscriber.sql("ALTER SUBSCRIPTION central REFRESH PUBLICATION");
            primary.sql(&insert(&second, 2));
            wait_until_equal(&subscriber, primary, &second);
            subscriber.sql("DROP SUBSCRIPTION central");
            wait_for_slots(&centre, "");
            primary.sql(&format!("DROP TABLE {first}, {second}"));
        }
    }
}

#[test]
fn a_subscriber_follows_a_primary_at_wal_level_replica() {
    let mut centre = Centre::of(Cluster::builder().setting("wal_level", "replica"));
    let subscriber = Cluster::start();
    let table = "CREATE TABLE cases (id int PRIMARY KEY, stage text)";
    subscriber.sql(table);
    (centre.primary).sql(&format!(
        "{table}; INSERT INTO cases SELECT generate_series(1, 500), 'filed'"
    ));
    publish(&centre);
    centre.require_passwords();
    subscribe(&subscriber, &centre, "");
    wait_until_equal(&subscriber, &centre.primary, "cases");
    centre.primary.script(
        "CHECKPOINT; UPDATE cases SET stage = 'heard' WHERE id % 2 = 0;
         UPDATE cases SET id = -id WHERE id % 3 = 0; DELETE FROM cases WHERE id % 5 = 0;",
    );
    wait_until_equal(&subscriber, &centre.primary, "cases");
}
