//! The procedures of `docs/runbook.md`, as they are written, on one source with an edge.

use super::*;

const PAGE: &str = include_str!("../../docs/runbook.md");

/// What the runbook takes as given: a county, its edge, waltee with an audit table, and a standby.
const SITE: &str = r#"
    mkdir site; cd site
    export CONFIG=$PWD/waltee.toml SOURCE=dane COUNTY=$PWD/county CENTRE=$PWD/centre
    export INITDB_OPTIONS="-U postgres --data-checksums --locale=C -E UTF8 --no-sync"
    export ORPHANS=$PWD/data/dane/orphans/00000002 STANDBY_SLOT=standby_walreceiver
    at() { echo "host=127.0.0.1 port=$1 user=postgres dbname=postgres"; }
    export COUNTY_CONNINFO=$(at $COUNTY_PORT) CENTRE_CONNINFO=$(at $CENTRE_PORT)
    export WALTEE_CONNINFO="host=127.0.0.1 port=$WALTEE_PORT user=postgres"
    initdb -D "$COUNTY" $INITDB_OPTIONS
    printf '%s\n' "port = $COUNTY_PORT" "unix_socket_directories = ''" "wal_level = logical" "fsync = off" \
        "hot_standby_feedback = on" "wal_keep_size = 1GB" "wal_retrieve_retry_interval = 200" >> "$COUNTY/postgresql.conf"
    pg_ctl start -D "$COUNTY" -l "$COUNTY.log"
    psql "$COUNTY_CONNINFO" -c "$DOCKET"
    waltee keygen edge.key
    start_edge() {
        waltee edge --listen 127.0.0.1:$EDGE_PORT --primary 127.0.0.1:$COUNTY_PORT --key-file edge.key 2>edge.log &
        EDGE=$!
        until grep -q listening edge.log; do sleep 0.1; done
    }
    start_edge
    printf '%s\n' "data_dir = 'data'" "[sources.dane]" "trust_loopback = true" "listen = '127.0.0.1:$WALTEE_PORT'" \
        "primary = 'host=127.0.0.1,127.0.0.1 port=$COUNTY_PORT,$CENTRE_PORT user=postgres'" \
        "edge = ['127.0.0.1:$EDGE_PORT', 'direct']" "edge_key_file = 'edge.key'" > "$CONFIG"
    waltee run --config "$CONFIG" 2>waltee.log &
    until waltee slot create queue --database postgres --plugin test_decoding --config "$CONFIG"; do sleep 0.2; done
    pg_basebackup -d "$WALTEE_CONNINFO" -D "$CENTRE" -R --checkpoint=fast --no-sync
    echo "port = $CENTRE_PORT" >> "$CENTRE/postgresql.conf"
    pg_ctl start -D "$CENTRE" -l "$CENTRE.log"
    echo "standby = '$CENTRE_CONNINFO'" >> "$CONFIG"
    waltee reload --config "$CONFIG"
"#;

/// Runs the `sh` blocks between `heading` and the next one, and returns what they printed.
#[track_caller]
fn follow(shell: &mut Shell, heading: &str) -> String {
    let (_, rest) = PAGE.split_once(&format!("# {heading}\n")).unwrap();
    let section = rest.split("\n#").next().unwrap();
    let blocks = section.split("```").skip(1).step_by(2);
    let commands = Vec::from_iter(blocks.map(|it| it.strip_prefix("sh\n").unwrap()));
    assert!(!commands.is_empty(), "{heading} has no commands");
    commands.into_iter().map(|it| shell.run(it)).collect()
}

#[test]
fn failover_failback_and_an_upgrade_work_as_the_runbook_has_them() {
    let (old, new) = (majors()[0], *majors().last().unwrap());
    let [county, centre, waltee, edge] = [(); 4].map(|()| Port::reserve().unwrap());
    let mut shell = Shell::start(old, "site");
    shell.run(&format!(
        "COUNTY_PORT={} CENTRE_PORT={} WALTEE_PORT={} EDGE_PORT={} DOCKET='{DOCKET}' OLD_BIN='{}' NEW_BIN='{}'",
        county.number,
        centre.number,
        waltee.number,
        edge.number,
        installation(old).bin.display(),
        installation(new).bin.display()
    ));
    shell.run(SITE);
    let data = shell.path("work/site/data");
    let file = |server: &Port, id: u64| {
        (server.connect()).sql(&format!("INSERT INTO docket VALUES ({id}, 'filed')"));
    };
    let wait_for_timeline = |timeline: u32| {
        wait_for_status(&data, "the primary", |status| {
            let source = &status["sources"][0];
            source["streaming"] == true && source["timeline"] == timeline
        })
    };
    file(&county, 1);
    let mut standby = centre.connect();
    wait_until("the standby", || {
        standby.value("SELECT count(*) FROM docket") == "1"
    });
    wait_for_status(&data, "its slot", |it| {
        it.to_string().contains("standby_walreceiver")
    });

    // The WAN fails first, and then the county.
    shell.run("kill -9 $EDGE; wait $EDGE || true");
    file(&county, 2);
    follow(&mut shell, "Failover");
    file(&centre, 3);
    let fork = data.join("dane/orphans/00000002.fork");
    wait_until("the decoder to meet the fork", || fork.exists());
    let printed = follow(&mut shell, "Transactions that never left the county");
    assert!(printed.contains(r#""new":{"id":2,"#), "{printed}");
    shell.run("start_edge");
    let printed = follow(&mut shell, "Failback");
    assert!(!printed.contains("is left on"), "{printed}");
    file(&county, 4);
    wait_for_timeline(3);
    wait_for_status(&data, "no faults", |it| it["sources"][0]["health"] == "ok");
    assert_eq!(
        centre
            .connect()
            .value("SELECT count(*) FROM pg_replication_slots"),
        "0"
    );

    follow(&mut shell, "Major upgrade");
    file(&county, 5);
    wait_for_timeline(1);
    let end = Lsn::parse(&county.connect().value("SELECT pg_current_wal_flush_lsn()"));
    let units = Format::test_decoding()
        .read(&waltee, "queue", Lsn(0))
        .until(end);
    assert_eq!(ids_in(&units), [1, 3, 2, 4, 5]);
    let mut standby = centre.connect();
    wait_until("the new standby", || {
        standby.value("SELECT count(*) FROM docket") == "5"
    });
}
