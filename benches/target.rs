//! How fast a backlog of pgbench transactions is cleared, by the PostgreSQL target and by a native
//! subscription. Both write to the same server, with `fsync` on, from the same WAL.
//!
//! waltee is stopped while the backlog builds, so its time includes receiving and decoding the WAL.
//! It always commits durably. A subscription by default does not, so it is measured both ways.

use std::thread::sleep;
use std::time::Duration;

use crate::support::*;
use crate::{print_heading, print_times, quiet_primary, timed};

const CLIENTS: usize = 4;
/// The databases of the subscriptions, which are named after their `synchronous_commit`.
const NATIVE: [&str; 2] = ["local", "off"];
const DIGEST: &str = "SELECT (SELECT sum(hashtext(a::text)) FROM pgbench_accounts a), \
    (SELECT sum(hashtext(t::text)) FROM pgbench_tellers t), \
    (SELECT sum(hashtext(b::text)) FROM pgbench_branches b), \
    (SELECT sum(hashtext(h::text)) FROM pgbench_history h)";

pub fn measure() {
    let server = || quiet_primary().setting("shared_buffers", "512MB");
    let central = server()
        .setting("wal_level", "replica")
        .setting("fsync", "on");
    // The launcher would otherwise let seconds pass before it starts a subscription.
    let central = central.setting("wal_retrieve_retry_interval", "100ms");
    let mut hub = Hub::new([server().start()], central.start());
    let initialize = |cluster: &Cluster, database: &str| {
        run(cluster
            .program("pgbench")
            .args(["--initialize", "--scale=10", database]));
        let mut client = cluster.login().database(database).connect();
        client.sql("CREATE TABLE finish (n int)");
    };
    let primary = &hub.counties[0].primary;
    initialize(primary, "postgres");
    initialize(&hub.central, "postgres");
    primary.sql("CREATE PUBLICATION everything FOR ALL TABLES");
    for name in NATIVE {
        hub.central.sql(&format!("CREATE DATABASE \"{name}\""));
        initialize(&hub.central, name);
        hub.central.login().database(name).connect().sql(&format!(
            "CREATE SUBSCRIPTION \"{name}\" CONNECTION '{}' PUBLICATION everything \
            WITH (enabled = false, copy_data = false, synchronous_commit = '{name}')",
            primary.conninfo()
        ));
    }
    primary.sql("CHECKPOINT");
    hub.add_target("bench", "copy = false");
    hub.start();
    hub.settle("bench");
    hub.stop();

    let (primary, each) = (&hub.counties[0].primary, scaled(150_000 / CLIENTS));
    let mut pgbench = primary.program("pgbench");
    pgbench.args(["--no-vacuum", "--protocol=prepared"]);
    run(pgbench.args([format!("-c{CLIENTS}"), format!("-t{each}")]));
    primary.sql("INSERT INTO finish VALUES (1)");
    let (expected, version) = (
        primary.sql(DIGEST).text(),
        primary.value("SHOW server_version"),
    );
    println!(
        "PostgreSQL {version}: {} pgbench transactions",
        each * CLIENTS
    );

    let clear = |mut client: Client, start: &mut dyn FnMut(&mut Client)| {
        // Each starts with its tables in memory, and with no page written since a checkpoint.
        client.sql(DIGEST);
        client.sql("CHECKPOINT");
        let (time, ()) = timed(|| {
            start(&mut client);
            while client.value("SELECT count(*) FROM finish") == "0" {
                sleep(Duration::from_millis(10));
            }
        });
        assert_eq!(client.sql(DIGEST).text(), expected);
        time
    };
    let native = NATIVE.map(|name| {
        let client = hub.central.login().database(name).connect();
        clear(client, &mut |client| {
            client.sql(&format!("ALTER SUBSCRIPTION \"{name}\" ENABLE"));
        })
    });
    let waltee = clear(hub.central.connect(), &mut |_| hub.spawn());
    print_heading("clearing the backlog", "times as fast");
    print_times("both commit durably", native[0], waltee);
    print_times(
        "the subscription with synchronous_commit = off",
        native[1],
        waltee,
    );
}
