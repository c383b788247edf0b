//! Tools that copy, back up and watch a server.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::{env, fs};

use nix::unistd::{Uid, User};

use crate::site::{DOCKET, Site, url};
use crate::support::*;

/// Debian's pgcopydb follows with wal2json, and needs the programs of its servers' major.
#[test]
fn pgcopydb_clones_a_database_and_follows_it() {
    let site = Site::start(Cluster::builder().wal2json());
    let target = Cluster::builder().wal2json().start();
    let programs = site.centre.primary.program("pg_dump");
    let programs = std::path::Path::new(programs.get_program())
        .parent()
        .unwrap();
    let pgcopydb = |arguments: &[&str]| {
        let mut command = site.program("debian/usr/bin/pgcopydb");
        command
            .env("PGCOPYDB_SOURCE_PGURI", site.url())
            .env("PGCOPYDB_TARGET_PGURI", url(&target));
        command
            .env("PATH", programs)
            .env("TMPDIR", site.home.path());
        command.args(arguments);
        command
    };
    let mut clone = Process::spawn(&mut pgcopydb(&[
        "clone",
        "--follow",
        "--table-jobs=2",
        "--index-jobs=1",
    ]));
    let mut copy = target.connect();
    let mut wait_for_copy = |clone: &mut Process| {
        let expected = site.docket();
        wait_until("the target to equal the source", || {
            let is_running = clone.is_running();
            let is_equal = copy.try_sql(DOCKET).is_ok_and(|it| it.text() == expected);
            assert!(is_equal || is_running, "{}", clone.log());
            is_equal
        });
    };
    wait_for_copy(&mut clone);
    site.change_docket();
    run(&mut pgcopydb(&[
        "stream",
        "sentinel",
        "set",
        "endpos",
        "--current",
    ]));
    site.centre.primary.sql("CREATE TABLE later AS SELECT 1");
    wait_for_copy(&mut clone);
    clone.success();
}

#[test]
fn barman_archives_backs_up_and_restores() {
    let site = Site::start(Cluster::builder());
    let (home, user) = (
        site.home.path().display(),
        User::from_uid(Uid::effective()).unwrap().unwrap().name,
    );
    let (conninfo, programs) = (
        site.centre.waltee.conninfo(),
        installation(site.centre.primary.major).bin,
    );
    let configuration = format!(
        "[barman]\nbarman_home = {home}/barman\nbarman_user = {user}\nlog_file = {home}/log\n\
         [dane]\ndescription = dane\nconninfo = {conninfo} password=postgres\nstreaming_conninfo = {conninfo} password=postgres\n\
         backup_method = postgres\nstreaming_archiver = on\nslot_name = barman\nimmediate_checkpoint = true\npath_prefix = {}\n",
        programs.display()
    );
    fs::create_dir(site.home.path().join("barman")).unwrap();
    fs::write(site.home.path().join("barman.conf"), configuration).unwrap();
    let barman = |arguments: &str| {
        let mut command = site.program("python/bin/barman");
        let path = format!(
            "{}:{}",
            crate::site::installed("python/bin").display(),
            env::var("PATH").unwrap()
        );
        command
            .env("PATH", path)
            .args(["-c", &format!("{home}/barman.conf")])
            .args(arguments.split(' '));
        command
    };
    run(&mut barman("receive-wal --create-slot dane"));
    let _receiver = Process::spawn(&mut barman("receive-wal dane"));
    wait_until("barman to stream", || {
        run(&mut barman("replication-status dane")).contains("barman_receive_wal")
    });
    run(&mut barman("switch-wal --force --archive dane"));
    run(&mut barman("backup --wait dane"));
    site.change_docket();
    run(&mut barman("switch-wal --archive dane"));
    run(&mut barman("check dane"));
    run(&mut barman(&format!("restore dane latest {home}/restored")));
    assert_eq!(
        Cluster::start_copy_of(&site.home.path().join("restored")).value(DOCKET),
        site.docket()
    );
}

/// Debian's exporter is older than the statistics of PostgreSQL 17.
#[test]
fn postgres_exporter_shows_a_consumers_lag_as_on_the_primary() {
    let site = Site::start(Cluster::builder().major(OLDEST));
    let (primary, waltee) = (&site.centre.primary, &site.centre.waltee);
    let servers = [
        (primary.login(), url(primary)),
        (waltee.login().password("postgres"), site.url()),
    ];
    let [native, ours] = servers.map(|(login, url)| {
        let mut consumer = login
            .parameter("application_name", "search")
            .logical()
            .connect();
        let start = consumer.create_slot("feed", "test_decoding");
        let mut stream = consumer.stream(&Format::test_decoding().command("feed", Lsn(0)));
        stream.confirm(start);
        primary.sql("UPDATE docket SET title = title");
        stream.data();
        let port = Port::reserve().unwrap();
        let mut exporter = site.program("debian/usr/bin/prometheus-postgres-exporter");
        exporter.env("DATA_SOURCE_NAME", url + "?sslmode=disable");
        let exporter =
            Process::spawn(exporter.arg(format!("--web.listen-address=127.0.0.1:{}", port.number)));
        exporter.wait_for_log("Listening on");
        // Each series of this consumer, and whether it is above zero.
        let scrape = || {
            let (mut socket, mut page) = (
                TcpStream::connect((Ipv4Addr::LOCALHOST, port.number)).unwrap(),
                String::new(),
            );
            socket.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
            socket.read_to_string(&mut page).unwrap();
            let is_wanted = |line: &&str| {
                [
                    "\"feed\"",
                    "\"search\"",
                    "pg_up ",
                    "pg_exporter_last_scrape_error ",
                ]
                .iter()
                .any(|it| line.contains(it))
            };
            let series = |line: &str| {
                let value: f64 = line.rsplit(' ').next().unwrap().parse().unwrap();
                format!("{} {}", line.split(['{', ' ']).next().unwrap(), value > 0.0)
            };
            Vec::from_iter(
                page.lines()
                    .filter(|it| !it.starts_with('#'))
                    .filter(is_wanted)
                    .map(series),
            )
        };
        wait_for("the lag to show", || {
            Some(scrape())
                .filter(|it| it.contains(&"pg_stat_replication_pg_wal_lsn_diff true".into()))
        })
    });
    assert_eq!(ours, native);
    assert!(
        ours.contains(&"pg_replication_slots_active true".into()),
        "{ours:?}"
    );
}
