//! Large objects in JSON lines and at a mirror.

use serde_json::{Value, json};

use super::{assert_mirrored, changes, json};
use crate::support::*;

/// `cut(oid, length)` is `lo_truncate`.
pub const CUT: &str = "CREATE FUNCTION cut(oid, bigint) RETURNS int LANGUAGE sql
    AS 'SELECT lo_truncate64(lo_open($1, 131072), $2)';";

#[test]
fn each_change_comes_in_its_transaction_and_other_plugins_stay_native() {
    let primary = Cluster::start();
    primary.script(&format!(
        "{CUT} CREATE ROLE clerk; CREATE TABLE t (n int); SELECT lo_from_bytea(9, 'old');"
    ));
    let waltee = Waltee::builder(&primary).set("large_objects", true).start();
    json().create_slot(&waltee, "reader");
    let mut twins = Twins::new(&primary, &waltee, Format::test_decoding());
    primary.script(
        "BEGIN; SET LOCAL ROLE clerk; SELECT lo_from_bytea(7, 'scan'); RESET ROLE; INSERT INTO t VALUES (1);
         SAVEPOINT s; SELECT lo_unlink(7); ROLLBACK TO s; SELECT lo_put(9, 1, 'dd'); COMMIT;
         SELECT cut(7, 2); SELECT lo_put(7, 10240, 'z'); SELECT cut(7, 5000); SELECT lo_unlink(7);",
    );
    let mut lines = changes(&waltee, &primary);
    assert_eq!(lines[0]["xid"], lines[3]["xid"]);
    for line in &mut lines {
        let members = line.as_object_mut().unwrap();
        members.retain(|name, _| !["v", "database", "position", "xid"].contains(&name.as_str()));
    }
    let expected = json!([
        {"op": "lo_create", "oid": 7, "owner": "clerk"},
        {"op": "lo_write", "oid": 7, "offset": 0, "data": {"hex": "7363616e"}},
        {"op": "insert", "schema": "public", "table": "t", "new": {"n": 1}},
        {"op": "lo_write", "oid": 9, "offset": 1, "data": {"hex": "64"}},
        {"op": "lo_truncate", "oid": 7, "length": 2},
        {"op": "lo_write", "oid": 7, "offset": 10240, "data": {"hex": "7a"}},
        {"op": "lo_truncate", "oid": 7, "length": 5000},
        {"op": "lo_unlink", "oid": 7},
    ]);
    assert_eq!(Value::from(lines), expected);
    twins.assert_same();
    let log = run(&mut waltee.tool(&["log"]));
    assert!(
        log.contains("TRUNCATE LARGE OBJECT 7 to 5000 bytes"),
        "{log}"
    );

    primary.sql("DELETE FROM pg_largeobject");
    let refusal = json().refusal(&waltee, "reader").message;
    assert!(refusal.contains("deleted by hand"), "{refusal}");
    primary.sql("INSERT INTO t VALUES (2)");
    twins.assert_same();
}

#[test]
fn without_the_setting_no_line_tells_of_them_or_counts_them() {
    let primary = Cluster::start();
    primary.sql("CREATE TABLE t (n int)");
    let waltee = Waltee::start(&primary);
    json().create_slot(&waltee, "reader");
    primary.script("SELECT lo_create(8); INSERT INTO t VALUES (lo_from_bytea(7, 'scan'));");
    let lines = changes(&waltee, &primary);
    assert_eq!(lines.len(), 1);
    assert!(
        lines[0]["position"]
            .as_str()
            .unwrap()
            .ends_with(":000000000001")
    );
}

#[test]
fn a_mirror_copies_follows_and_verifies_the_objects_of_each_source() {
    let mut hub = Hub::new([Cluster::start(), Cluster::start()], Cluster::start()).with_standbys();
    for county in &hub.counties {
        county.primary.script(&format!(
            "{CUT} CREATE TABLE t (n int PRIMARY KEY); SELECT lo_create(8);
             SELECT lo_from_bytea(n, repeat('{}', n)::bytea) FROM generate_series(1000, 2200) n;",
            county.name
        ));
    }
    hub.source_keys = "large_objects = true".into();
    hub.add_target("cir", "source_column = 'county'");
    let feed = |name, keys| {
        format!(
            "[targets.{name}]\nkind = 'file'\ndatabase = 'postgres'\ndirectory = '{name}'\ntables = ['public.t']\n{keys}\n"
        )
    };
    hub.sections += &(feed("narrow", "") + &feed("asking", "large_objects = true"));
    let assert_all = |hub: &Hub| {
        hub.settle("cir");
        (hub.counties.iter()).for_each(|it| assert_mirrored(&it.primary, &hub.central, it.name));
    };
    hub.start();
    assert_all(&hub);
    hub.wait_for_state("asking", "dane", "streaming");
    hub.wait_for_state("narrow", "dane", "streaming");
    hub.counties[0].primary.script(
        "SELECT lo_put(8, 5000, 'far'); SELECT cut(1000, 3); SELECT lo_unlink(1001); INSERT INTO t VALUES (1);",
    );
    assert_all(&hub);
    let sql = "SELECT waltee.lo_get('dane', 1001), waltee.lo_get('dane', 8, 4998, 4), waltee.lo_get('rock', 8)";
    assert_eq!(hub.central.sql(sql).text(), r"|\x00006661|\x");
    for (name, has_objects) in [("narrow", false), ("asking", true)] {
        let fed = wait_for("the feed", || {
            let files = files_under(&hub.config_file().with_file_name(name)).into_iter();
            let fed: String = files.flat_map(std::fs::read_to_string).collect();
            fed.contains("insert").then_some(fed)
        });
        assert_eq!(fed.contains("lo_write"), has_objects, "{fed}");
    }

    hub.central.script(
        "UPDATE waltee.large_object_pages SET data = 'x' WHERE (source, oid, pageno) = ('dane', 2100, 1);
         DELETE FROM waltee.large_objects WHERE (source, oid) = ('dane', 1500);
         INSERT INTO waltee.large_objects VALUES ('dane', 1001, 'cir', true);",
    );
    let verify = hub.target("verify cir").output().unwrap();
    let report = String::from_utf8(verify.stdout).unwrap();
    for finding in [
        "(1001) is extra",
        "(1500) is missing",
        "(2100) is different",
        "differences: 3",
    ] {
        assert!(report.contains(finding), "{report}");
    }
    assert_eq!(verify.status.code(), Some(1));
    run(&mut hub.target("verify cir --repair"));
    assert_all(&hub);

    // What is written while the setting is off is neither served stale nor lost.
    hub.stop();
    hub.source_keys.clear();
    hub.start();
    hub.counties[0].primary.sql("SELECT lo_put(8, 0, 'new')");
    hub.settle("cir");
    let error = hub
        .central
        .connect()
        .error("SELECT waltee.lo_get('dane', 8)");
    assert!(error.message.contains("has not been copied"), "{error}");
    hub.stop();
    // However long the note that a copy is due takes to commit, the copy is made.
    hub.central.script(
        "CREATE FUNCTION delay() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(1); RETURN NULL; END';
         CREATE CONSTRAINT TRIGGER delay AFTER INSERT ON waltee.large_object_copies
             INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION public.delay();
         ALTER TABLE waltee.large_object_copies ENABLE ALWAYS TRIGGER delay;",
    );
    hub.source_keys = "large_objects = true".into();
    hub.start();
    assert_all(&hub);
}
