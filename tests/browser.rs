//! The status page in headless Chromium. It is a program of its own, so that the other tests need
//! no browser. `WALTEE_SCALE=18` makes it 72 sources, and leaves pictures in `target/tmp`.

#[expect(dead_code, unused_imports, reason = "the other tests use the rest")]
mod support;

use std::process::Command;

use support::*;

const MARKUP: &str = "<img src=x>";

/// The page's DOM as the browser built it.
fn visit(fleet: &Fleet, path: &str, picture: &str) -> String {
    let (profile, mut chromium) = (scratch(), Command::new("chromium"));
    chromium.args([
        "--headless",
        "--disable-gpu",
        "--no-first-run",
        "--disable-quic",
        "--disable-sync",
    ]);
    chromium.args([
        "--disable-background-networking",
        "--disable-component-update",
        "--no-proxy-server",
    ]);
    chromium.arg("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1");
    chromium.args(nix::unistd::geteuid().is_root().then_some("--no-sandbox"));
    chromium.arg(format!("--user-data-dir={}", profile.path().display()));
    chromium.arg(format!(
        "--screenshot={}/{picture}.png",
        env!("CARGO_TARGET_TMPDIR")
    ));
    chromium.args(["--window-size=1440,1000", "--dump-dom"]);
    run(chromium.arg(format!("http://127.0.0.1:{}{path}", fleet.http.number)))
}

#[test]
fn the_page_shows_every_source_worst_first_and_names_as_text() {
    let count = scaled(4).max(4);
    let room = (count + 8).to_string();
    let primary = (Cluster::with_small_segments().setting("max_wal_senders", &room))
        .setting("max_replication_slots", &room)
        .start();
    let mut fleet = Fleet::new();
    (1..=count - 2).for_each(|n| fleet.add_source(&format!("county_{n:02}"), &primary));
    fleet.add_source("vilas", &primary);
    fleet.start();
    fleet.wait_until_sound(count - 1);
    fleet.add_source("wood", &primary);
    fleet.set(
        "sources.wood",
        "primary",
        format!("{} user='{MARKUP}'", primary.conninfo()),
    );
    fleet.reload();
    fleet
        .source("vilas")
        .physical()
        .sql("CREATE_REPLICATION_SLOT annex PHYSICAL RESERVE_WAL");
    Format::test_decoding().create_slot(fleet.source("vilas"), "audit");
    primary.sql("CREATE TABLE docket AS SELECT 'a sealed matter' AS entry");
    let health = |status: &serde_json::Value, n: usize| status["sources"][n]["health"].clone();
    fleet.wait_for("one error and one warning", |it| {
        [0, 1, 2].map(|n| health(it, n)) == ["error", "warning", "ok"]
            && it["sources"][0]["name"] == "wood"
    });
    wait_until("a line in the charts", || {
        let (_, page) = fleet.get("/sources/vilas");
        page.split("<polyline")
            .nth(1)
            .unwrap()
            .split('>')
            .next()
            .unwrap()
            .matches(',')
            .count()
            >= 2
    });

    let fleet_page = visit(&fleet, "/", "fleet");
    let tiles = fleet_page
        .split("<h3>")
        .skip(1)
        .map(|it| it.split('<').next().unwrap());
    let tiles: Vec<_> = tiles.collect();
    assert_eq!((tiles.len(), &tiles[..2]), (count, &["wood", "vilas"][..]));
    assert_eq!(fleet_page.matches("<polyline").count(), 2 * count + 2);
    assert!(fleet_page.contains("&lt;img src=x&gt;"), "{fleet_page}");

    let source_page = visit(&fleet, "/sources/vilas", "source");
    assert!(source_page.contains("<td>slot audit</td>"), "{source_page}");
    for absent in ["<img", "<script", "http:", "https:", "url(", "sealed"] {
        assert!(
            !fleet_page.contains(absent) && !source_page.contains(absent),
            "{absent}"
        );
    }
}
