//! What the link does for the WAL and for large transfers: the codec, the caches, and resuming.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::support::*;

/// A primary with some 200 pages of a table and its indexes.
fn primary(builder: ClusterBuilder) -> Cluster {
    let primary = builder.setting("autovacuum", "off");
    let primary = primary.setting("wal_keep_size", "1GB").start();
    primary.sql(
        "CREATE TABLE docket (id int PRIMARY KEY, party uuid UNIQUE, fee int, note text);
         INSERT INTO docket SELECT n, gen_random_uuid(), 0, md5(n::text) FROM generate_series(1, 9000) AS n",
    );
    primary.sql("VACUUM docket");
    primary
}

/// Changes a few rows on nearly every page, after a checkpoint.
fn round(primary: &Cluster) {
    primary.sql("CHECKPOINT");
    primary.sql("UPDATE docket SET fee = fee + 1 WHERE random() < 0.03");
}

fn edge_with_cache(primary: &impl Endpoint, dir: &Path, size: &str) -> Edge {
    let dir = dir.to_str().unwrap();
    Edge::with_flags(primary, &["--cache-dir", dir, "--cache-size", size])
}

fn status(waltee: &Waltee) -> Value {
    wait_for_status(&waltee.data_dir(), "a status", |_| true)["sources"][0].clone()
}

fn size(dir: &Path) -> u64 {
    let files = files_under(dir).into_iter();
    files.map(|path| path.metadata().unwrap().len()).sum()
}

/// Returns the bytes that a round takes on the link, and its hits and misses.
fn cost_of_round(primary: &Cluster, wan: &Wan, waltee: &Waltee) -> [u64; 3] {
    let count = || {
        primary.wait_until_acknowledged();
        let counts = &status(waltee)["wan"];
        let [hits, misses] = ["cache_hits", "cache_misses"].map(|it| counts[it].as_u64().unwrap());
        [wan.bytes(), hits, misses]
    };
    let before = count();
    round(primary);
    let after = count();
    [0, 1, 2].map(|it| after[it] - before[it])
}

#[test]
fn cached_pages_hardly_cross_again_even_after_both_ends_are_killed() {
    for major in server_majors() {
        let (primary, dir) = (
            primary(Cluster::with_small_segments().major(major)),
            scratch(),
        );
        let mut edge = edge_with_cache(&primary, dir.path(), "8MB");
        let (wan, http) = (Wan::to(&edge), Port::reserve().unwrap());
        let waltee = edge.waltee(&wan).http(&http);
        let mut waltee = waltee.start();
        waltee.wait_for_log("decoding from");
        let [_, _, misses] = cost_of_round(&primary, &wan, &waltee);
        assert!(misses > 100, "{misses}");

        waltee.kill();
        edge.kill_and_restart();
        waltee.start_again();
        let [warm, hits, misses] = cost_of_round(&primary, &wan, &waltee);
        assert!(hits > 100 && hits > 5 * misses, "{hits} and {misses}");
        waltee.assert_spool_matches(&primary);

        let (source, cache) = (status(&waltee), waltee.source_dir().join("cache"));
        let holders = source["disk"]["holders"].as_array().unwrap();
        let holder = holders.iter().find(|it| it["kind"] == "cache").unwrap();
        assert!(holder["bytes"] == size(&cache) && size(&cache) == size(dir.path()));
        assert!(source["wan"]["wal_bytes"].as_u64().unwrap() > 8000 * hits / 2);
        assert!(run(&mut waltee.tool(&["status"])).contains("CACHE HITS"));
        let mut browser = Raw::connect(&http);
        browser.write(b"GET /metrics HTTP/1.0\r\n\r\n");
        let counted = format!("cache=\"hit\"}} {}\n", source["wan"]["cache_hits"]);
        assert!(browser.read_to_end().contains(&counted));

        // An edge with no cache stores nothing, and then neither does the centre.
        let bare = Edge::start(&primary);
        let wan = Wan::to(&bare);
        waltee.set("edge", format!("127.0.0.1:{}", wan.port()));
        waltee.set("edge_key_file", bare.key_file.display().to_string());
        waltee.restart();
        let [cold, hits, misses] = cost_of_round(&primary, &wan, &waltee);
        assert!(hits == 0 && misses > 100, "{hits} and {misses}");
        assert!(warm < cold / 4, "{warm} against {cold}");
        assert!(!cache.exists());
        waltee.assert_spool_matches(&primary);
    }
}

/// Each has records of its own shape. Those of `bloom`, as of any extension, have no main data.
#[test]
fn the_wal_of_every_index_access_method_crosses() {
    for major in server_majors() {
        let primary = Cluster::builder().major(major);
        let (primary, dir) = (primary.setting("wal_keep_size", "1GB").start(), scratch());
        let edge = edge_with_cache(&primary, dir.path(), "8MB");
        let wan = Wan::to(&edge);
        let waltee = edge.waltee(&wan).start();
        waltee.wait_for_log("decoding from");
        primary.script(
            "CREATE EXTENSION bloom;
             CREATE TABLE t (n int, words tsvector, place point);
             CREATE INDEX ON t USING btree (n);
             CREATE INDEX ON t USING hash (n);
             CREATE INDEX ON t USING brin (n) WITH (pages_per_range = 1);
             CREATE INDEX ON t USING bloom (n);
             CREATE INDEX ON t USING gin (words);
             CREATE INDEX ON t USING gist (place);
             CREATE INDEX ON t USING spgist (place);
             INSERT INTO t SELECT n, ('all w' || n)::tsvector, point(n, n % 70) FROM generate_series(1, 5000) AS n;
             VACUUM t;
             DELETE FROM t WHERE n > 4000 OR n % 2 = 0;
             VACUUM t;
             INSERT INTO t SELECT * FROM t;",
        );
        primary.wait_until_acknowledged();
        waltee.assert_spool_matches(&primary);
    }
}

/// Overwrites a byte in each page of a cache, in place.
fn damage(cache: &Path, rng: &mut fastrand::Rng) {
    let pages = cache.join("waltee-cache.pages");
    let length = pages.metadata().map_or(0, |it| it.len());
    for start in (4096..length.saturating_sub(8191)).step_by(8192) {
        let file = fs::OpenOptions::new().write(true).open(&pages).unwrap();
        std::os::unix::fs::FileExt::write_at(&file, &[rng.u8(..)], start + rng.u64(..8192))
            .unwrap();
    }
}

fn replace(dir: &Path, with: &Path) {
    fs::remove_dir_all(dir).ok();
    fs::create_dir_all(dir).unwrap();
    for file in files_under(with) {
        fs::copy(&file, dir.join(file.file_name().unwrap())).unwrap();
    }
}

#[test]
fn the_spool_is_the_primarys_whatever_befalls_the_ends_the_link_and_the_caches() {
    let (mut primary, home, mut rng) = (primary(Cluster::with_small_segments()), scratch(), rng());
    let [at_edge, old]: [PathBuf; 2] = ["cache", "old"].map(|name| home.path().join(name));
    // It is a little too small.
    let mut edge = edge_with_cache(&primary, &at_edge, "1.5MB");
    let wan = Wan::to(&edge);
    let mut waltee = edge.waltee(&wan).start();
    let at_centre = waltee.source_dir().join("cache");
    let promoted = primary.standby(&primary);
    round(&primary);
    primary.wait_until_acknowledged();
    replace(&old, &at_edge);

    let mut faults: Vec<usize> = (0..scaled(12)).map(|it| it % 12).collect();
    rng.shuffle(&mut faults);
    for fault in [5].into_iter().chain(faults) {
        // The round before is still on its way.
        match fault {
            0 => wan.cut(),
            1 => edge.kill_and_restart(),
            2 => waltee.kill(),
            3 => wan.damage(),
            4 => damage(&at_edge, &mut rng),
            5 => damage(&at_centre, &mut rng),
            6 => {
                fs::remove_dir_all(&at_edge).unwrap();
                wan.cut();
            }
            7 => {
                replace(&at_edge, &old);
                edge.kill_and_restart();
            }
            8 | 9 => {
                waltee.kill();
                replace(&at_centre, [&old, &home.path().join("none")][fault - 8]);
            }
            10 => {
                primary.set("wal_compression", "on");
                round(&primary);
                primary.sql("SELECT pg_switch_wal()");
                primary.set("wal_compression", "off");
            }
            _ => {
                primary.crash();
                primary.start_again();
            }
        }
        if [2, 8, 9].contains(&fault) {
            waltee.start_again();
        }
        round(&primary);
        primary.wait_until_acknowledged();
        if fault == 5 && !waltee.log().contains("the cache is emptied") {
            assert!(size(&at_centre) < MIB, "the damage went unnoticed");
        }
        round(&primary);
    }
    primary.wait_until_acknowledged();
    waltee.assert_spool_matches(&primary);
    assert!(size(&at_edge).max(size(&at_centre)) <= 3 * MIB / 2);

    // The new primary's edge inherits pages of the old timeline, some from beyond the fork.
    promoted.catch_up_with(&primary);
    promoted.promote();
    round(&primary);
    primary.wait_until_acknowledged();
    primary.crash();
    drop(edge);
    promoted.sql("SELECT pg_create_physical_replication_slot('waltee', true)");
    let edge = edge_with_cache(&promoted, &at_edge, "1.5MB");
    waltee.set("edge", format!("127.0.0.1:{}", edge.port()));
    waltee.set("edge_key_file", edge.key_file.display().to_string());
    waltee.restart();
    for _ in 0..2 {
        round(&promoted);
        promoted.wait_until_acknowledged();
    }
    let is_new = |it: &PathBuf| {
        it.file_name()
            .unwrap()
            .to_str()
            .unwrap()
            .starts_with("00000002")
    };
    let segments = Vec::from_iter(waltee.segments().into_iter().filter(is_new));
    assert!(segments.len() > 1);
    for path in segments {
        let theirs = promoted
            .data()
            .join("pg_wal")
            .join(path.file_stem().unwrap());
        assert!(
            fs::read(theirs)
                .unwrap()
                .starts_with(&fs::read(&path).unwrap()),
            "{path:?}"
        );
    }
}

#[test]
fn the_centres_cache_goes_when_the_disk_is_nearly_full_or_the_edge_is_gone() {
    let (primary, dir) = (primary(Cluster::with_small_segments()), scratch());
    let edge = edge_with_cache(&primary, dir.path(), "8MB");
    let (mut waltee, _disk) = Disk::start_small(edge.waltee(&edge), 200 * MIB);
    waltee.wait_for_log("decoding from");
    let cache = waltee.source_dir().join("cache");
    let is_kept = || {
        round(&primary);
        primary.wait_until_acknowledged();
        cache.exists()
    };
    assert!(is_kept());

    let ballast = waltee.data_dir().join("ballast");
    let file = fs::File::create(&ballast).unwrap();
    file.set_len(100 * MIB).unwrap();
    waltee.wait_for_log("the cache of pages is given up");
    assert!(!is_kept());
    fs::remove_file(ballast).unwrap();
    waltee.restart();
    assert!(is_kept());

    waltee.set("primary", primary.conninfo());
    waltee.set("edge", "direct");
    waltee.restart();
    assert!(!is_kept());
    waltee.assert_spool_matches(&primary);
}

/// Starts a base backup of a primary that has so many MB that do not compress.
fn large_backup(primary: &Cluster, waltee: &Waltee, megabytes: usize, to: &Path) -> Process {
    let mut ballast = vec![0; megabytes << 20];
    rng().fill(&mut ballast);
    primary.write_file("ballast", ballast);
    let mut backup = primary.program_for(waltee, "pg_basebackup");
    Process::spawn(
        backup
            .args(["--checkpoint=fast", "--no-sync", "--pgdata"])
            .arg(to),
    )
}

#[test]
fn the_catalog_and_a_base_backup_go_on_where_they_were_cut() {
    let (primary, copy) = (Cluster::with_small_segments().start(), scratch());
    let inside = Wan::to(&primary);
    let edge = Edge::start(&inside);
    let wan = Wan::slow(&edge, 24_000_000, Duration::from_millis(5));
    let cut_after = |bytes| {
        let mark = wan.bytes() + bytes;
        wait_until("the transfer to go on", || wan.bytes() > mark);
        wan.cut();
    };
    let mut waltee = edge.waltee(&wan).stopped();
    waltee.spawn();
    cut_after(100_000);
    waltee.wait_for_log("the link to the edge is resumed");
    waltee.wait_for_log("decoding from");
    assert!(!waltee.log().contains("cannot read"), "{}", waltee.log());

    let before = wan.bytes();
    let mut backup = large_backup(&primary, &waltee, 6, copy.path());
    for _ in 0..4 {
        cut_after(1_500_000);
    }
    backup.success();
    run(primary.program("pg_verifybackup").arg(copy.path()));
    // The cluster takes some 2.5 MB beside the ballast.
    assert!(wan.bytes() - before < 11 * MIB, "{}", wan.bytes() - before);
}

#[test]
fn a_backup_fails_with_the_reason_when_the_edge_has_lost_it() {
    let (primary, copy) = (Cluster::with_small_segments().start(), scratch());
    let mut edge = Edge::start(&primary);
    let wan = Wan::slow(&edge, 16_000_000, Duration::ZERO);
    let waltee = edge.waltee(&wan).start();
    waltee.wait_for_log("decoding from");
    let mark = wan.bytes() + 500_000;
    let mut backup = large_backup(&primary, &waltee, 8, copy.path());
    wait_until("the backup to be under way", || wan.bytes() > mark);
    edge.kill_and_restart();
    backup.failure();
    waltee.wait_for_log("the edge no longer has the connection");
}

#[test]
fn the_live_stream_goes_before_a_backup_under_the_cap() {
    let (primary, copy) = (Cluster::with_small_segments().start(), scratch());
    primary.sql("CREATE TABLE scan (image bytea)");
    let edge = Edge::with_flags(&primary, &["--max-rate", "4Mbit"]);
    let wan = Wan::to(&edge);
    let waltee = edge.waltee(&wan).start();
    waltee.wait_for_log("decoding from");
    let mark = wan.bytes() + 200_000;
    let mut backup = large_backup(&primary, &waltee, 30, copy.path());
    wait_until("the backup to be under way", || wan.bytes() > mark);

    // A megabyte of WAL that is all there at once. Equal shares would carry two.
    let mut client = primary.connect();
    client.sql("INSERT INTO scan SELECT string_agg(sha512(random()::text::bytea), '') FROM generate_series(1, 16384)");
    let (end, before) = (
        client.value("SELECT pg_current_wal_flush_lsn()"),
        wan.bytes(),
    );
    let arrived = format!(
        "SELECT restart_lsn >= '{end}' FROM pg_replication_slots WHERE slot_name = 'waltee'"
    );
    primary.wait_for_value(&arrived, "t");
    assert!(
        wan.bytes() - before < 16 * MIB / 10,
        "{}",
        wan.bytes() - before
    );
    assert!(backup.is_running());
}

#[test]
fn a_commit_that_waits_is_answered_and_an_idle_link_is_quiet() {
    let primary = Cluster::builder()
        .setting("wal_sender_timeout", "2s")
        .start();
    primary.sql("CREATE TABLE docket (n int)");
    let edge = Edge::start(&primary);
    let wan = Wan::to(&edge);
    let waltee = edge.waltee(&wan).start();
    waltee.wait_for_log("decoding from");
    primary.set("synchronous_standby_names", "waltee");
    primary.wait_for_value("SELECT sync_state FROM pg_stat_replication", "sync");
    let walsenders = primary.walsenders();

    // The least of several spans, since waltee reads the primary's settings now and then.
    let least = |work: &mut dyn FnMut()| {
        let cost = |_| {
            let before = wan.bytes();
            work();
            wan.bytes() - before
        };
        (0..3).map(cost).min().unwrap()
    };
    let mut client = primary.connect();
    let commits = least(&mut || {
        (0..40).for_each(|n| _ = client.sql(&format!("INSERT INTO docket VALUES ({n})")))
    });
    assert!(commits < 40 * 85, "{commits}");
    let idle = least(&mut || {
        let began = Instant::now();
        wait_until("time to pass", || {
            began.elapsed() > Duration::from_millis(1500)
        });
    });
    assert!(idle < 25, "{idle}");
    assert_eq!(primary.walsenders(), walsenders);
}

#[test]
fn a_bad_cache_flag_is_named() {
    let (home, nowhere) = (scratch(), Port::reserve().unwrap());
    let [key, cache] = ["dane.key", "cache"].map(|name| home.path().join(name));
    keygen(&key);
    let refuses = |dir: &Path, size: &str, expected: &str| {
        let (mut command, address) = (waltee_command(), format!("127.0.0.1:{}", nowhere.number));
        command.args([
            "edge",
            "--listen",
            &address,
            "--primary",
            &address,
            "--cache-size",
            size,
        ]);
        let refusal = run_failing(
            command
                .arg("--key-file")
                .arg(&key)
                .arg("--cache-dir")
                .arg(dir),
        );
        assert!(refusal.contains(expected), "{refusal}");
    };
    refuses(&cache, "500", "--cache-size: write a size with its unit");
    refuses(&cache, "10kB", "the least is 1MB");
    refuses(&key, "1GB", "choose a directory where this user may write");
}
