//! How fast `waltee target verify` compares a large table, and in how much memory, against `COPY` of
//! both sides into `sort | md5sum`. Both read the same standby and target.

use std::process::Command;

use crate::ROUNDS;
use crate::support::*;
use crate::{peak_mebibytes, print_heading, print_medians, quiet_primary, timed};

const COLUMNS: &str = "id, kind, fee, filed, caption";

pub fn measure() {
    let (server, rows) = (|| quiet_primary().start(), scaled(10_000_000));
    let (primary, central) = (server(), server());
    for (cluster, county) in [(&primary, ""), (&central, "'dane' AS county,")] {
        cluster.script(&format!(
            "CREATE TABLE cases AS SELECT {county} n AS id, (ARRAY['CF', 'CM', 'TR'])[1 + n % 3] AS kind, \
                (n % 100000 / 7.0)::numeric(8,2) AS fee, to_timestamp(n * 97) AS filed, md5(n::text) AS caption \
            FROM generate_series(1, {rows}) n; VACUUM (FREEZE, ANALYZE) cases;"
        ));
    }
    primary.sql("ALTER TABLE cases ADD PRIMARY KEY (id)");
    let mut hub = Hub::new([primary], central).with_standbys();
    hub.add_target("cir", "source_column = 'county'\ncopy = false");
    hub.start();
    hub.settle("cir");

    let sides = [
        (hub.counties[0].standby.as_ref().unwrap(), "true"),
        (&hub.central, "county = 'dane'"),
    ];
    let copy_both = || {
        let sums = std::thread::scope(|scope| {
            sides
                .map(|(cluster, rows)| scope.spawn(move || sorted_sum(cluster, rows)))
                .map(|it| it.join().unwrap())
        });
        assert_eq!(sums[0], sums[1]);
    };
    let verify = || {
        assert!(
            run(&mut hub.target("verify cir"))
                .contains(&format!("equal (tables: 1, rows: {rows})"))
        )
    };
    let rounds = (0..ROUNDS)
        .map(|_| [timed(copy_both).0, timed(verify).0])
        .collect();
    print_heading(&format!("{rows} rows"), "times as fast");
    print_medians("verify, against COPY into sort | md5sum", rounds);
    let peak = || peak_mebibytes(&hub.process().id().to_string());
    println!("waltee's peak memory: {:.0} MiB", peak());

    hub.central
        .sql("UPDATE cases SET fee = fee + 1 WHERE id % 10000 = 0");
    let (time, output) = timed(|| hub.target("verify cir").output().unwrap());
    let named = String::from_utf8(output.stdout)
        .unwrap()
        .matches("is different in fee")
        .count();
    assert_eq!(named, rows / 10_000);
    println!(
        "naming {named} rows that differ: {:.2} s, and a peak of {:.0} MiB",
        time.as_secs_f64(),
        peak()
    );
}

fn sorted_sum(cluster: &Cluster, rows: &str) -> String {
    let (psql, mut shell) = (cluster.psql(), Command::new("bash"));
    let copy = format!("COPY (SELECT {COLUMNS} FROM cases WHERE {rows}) TO STDOUT");
    shell.args([
        "-o",
        "pipefail",
        "-c",
        "\"$@\" | LC_ALL=C sort | md5sum",
        "bash",
    ]);
    shell
        .arg(psql.get_program())
        .args(psql.get_args())
        .args(["-c", &copy]);
    run(shell.envs(
        psql.get_envs()
            .filter_map(|(name, value)| Some((name, value?))),
    ))
}
