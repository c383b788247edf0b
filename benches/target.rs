//! How fast a backlog is cleared, by the PostgreSQL target and by a native subscription. Both write
//! to the same server, with `fsync` on, from the same WAL.
//!
//! waltee is stopped while the backlog builds, so its time includes receiving and decoding the WAL.
//! It always commits durably. A subscription by default does not, so it is measured both ways.

use std::thread::sleep;
use std::time::Duration;

use crate::backlog::{BULK, Backlog, Ending, OLTP, Reading, Workload, slot};
use crate::support::*;
use crate::{ROUNDS, print_heading, print_medians, quiet_primary, timed};

/// It gets a row after the workload.
const FINISH: &str = "CREATE TABLE finish (n int)";

pub fn measure(workloads: &[Workload]) {
    let is_applied = |it: &&Workload| [OLTP.name, BULK.name].contains(&it.name);
    workloads.iter().filter(is_applied).for_each(measure_one);
}

fn measure_one(&workload: &Workload) {
    let central = (quiet_primary().setting("shared_buffers", "512MB"))
        .setting("wal_level", "replica")
        .setting("fsync", "on")
        // The launcher would otherwise let seconds pass before it starts a subscription.
        .setting("wal_retrieve_retry_interval", "100ms")
        .start();
    let admin = |sql: &str| _ = central.login().database("template1").connect().sql(sql);
    (workload.set_up)(&central);
    central.sql(FINISH);
    let size = scaled(workload.size);
    let mut backlog = Backlog::prepared(workload, size, |primary| {
        primary.sql(FINISH);
        let conninfo = central.conninfo();
        let keys = format!("kind = 'postgres'\nconninfo = '{conninfo}'\ncopy = false");
        let waltee = Waltee::builder(primary).target("bench", &keys).start();
        waltee.wait_for_target("streaming");
        waltee
    });
    backlog.primary.sql("INSERT INTO finish VALUES (1)");
    admin("CREATE DATABASE asleep TEMPLATE postgres");
    let expected = digest(&backlog.primary);

    let clear = |start: &mut dyn FnMut(&mut Client)| {
        admin("DROP DATABASE postgres (FORCE)");
        admin("CREATE DATABASE postgres TEMPLATE asleep");
        // Each starts with its tables in memory, and with no page written since a checkpoint.
        digest(&central);
        let mut client = central.connect();
        client.sql("CHECKPOINT");
        nix::unistd::sync();
        let (time, ()) = timed(|| {
            start(&mut client);
            while client.value("SELECT count(*) FROM finish") == "0" {
                sleep(Duration::from_millis(10));
            }
        });
        assert_eq!(digest(&central), expected);
        time
    };
    let floor = net_effect(&workload, &backlog.primary);
    let mut rows: [Vec<_>; 3] = Default::default();
    for _ in 0..ROUNDS {
        let native = ["off", "local"].map(|synchronous_commit| {
            let (primary, unread) = (&backlog.primary, slot(0));
            primary.sql(&format!("SELECT pg_copy_logical_replication_slot('{unread}', 'native')"));
            let subscribe = format!(
                "CREATE SUBSCRIPTION native CONNECTION '{}' PUBLICATION everything \
                WITH (create_slot = false, copy_data = false, synchronous_commit = '{synchronous_commit}')",
                primary.conninfo()
            );
            let time = clear(&mut |client| _ = client.sql(&subscribe));
            central.sql("DROP SUBSCRIPTION native");
            time
        });
        backlog.put_to_sleep(Ending::Stop);
        let waltee = clear(&mut |_| backlog.waltee.spawn());
        backlog.waltee.kill();
        let mut plain = clear(&mut |client| _ = client.sql(&floor));
        // Nothing of a single transaction is known to be committed before all of its WAL has come.
        if workload.name == BULK.name {
            plain += backlog.move_plainly(&Reading::default(), 0);
        }
        let round = [[native[0], waltee], [native[1], waltee], [native[0], plain]];
        (rows.iter_mut().zip(round)).for_each(|(row, pair)| row.push(pair));
    }
    let Workload { name, unit, .. } = workload;
    print_heading(
        &format!("{name}: {size} {unit}s into a mirror"),
        "native/waltee",
    );
    let [default, durable, plain] = rows;
    print_medians("Against a subscription with its default settings", default);
    print_medians("Against one that commits durably", durable);
    print_medians("Floor: the net changes, from binary files", plain);
}

/// Writes what the workload has left in each table to a file. Returns a script by which one session
/// of the target loads those.
fn net_effect(workload: &Workload, primary: &Cluster) -> String {
    let copy = |table: &str, rows: &str, into: &str| {
        let file = format!("'{}'", primary.data().join(table).display());
        primary.sql(&format!(
            "COPY (SELECT * FROM {table} WHERE {rows}) TO {file} BINARY"
        ));
        format!("COPY {into} FROM {file} BINARY;")
    };
    let update = |table: &str, id: char| {
        let rows = copy(table, &format!("{id}balance <> 0"), &format!("new_{table}"));
        format!(
            "CREATE TEMPORARY TABLE new_{table} (LIKE {table}); {rows}
             UPDATE {table} t SET {id}balance = n.{id}balance FROM new_{table} n WHERE t.{id}id = n.{id}id;"
        )
    };
    let script = match workload.name == OLTP.name {
        true => [
            update("pgbench_accounts", 'a'),
            update("pgbench_tellers", 't'),
            update("pgbench_branches", 'b'),
            copy("pgbench_history", "true", "pgbench_history"),
        ]
        .concat(),
        false => copy("fees", "true", "fees"),
    };
    script + "INSERT INTO finish VALUES (1)"
}

/// Sums up the rows of each table.
fn digest(cluster: &Cluster) -> Vec<String> {
    let tables = "SELECT tablename FROM pg_tables WHERE schemaname = 'public' ORDER BY 1";
    let sum = |table| cluster.value(&format!("SELECT sum(hashtext(t::text)) FROM {table} t"));
    cluster.value(tables).lines().map(sum).collect()
}
