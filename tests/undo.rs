//! `waltee undo`, on a live primary.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use crate::support::*;

const LONG: &str = "(SELECT string_agg(md5(n::text), '') FROM generate_series(1, 200) n)";

const OLD_ROWS: &str = "old_rows = 'full'";

struct Site {
    primary: Cluster,
    waltee: Waltee,
    database: &'static str,
}

/// A script in a file, and its report.
struct Undo {
    script: PathBuf,
    report: String,
}

impl Site {
    /// `keys` are the source's.
    fn new(major: u32, keys: &str, schema: &str) -> Self {
        let primary = Cluster::builder().major(major).start();
        let keys = keys.parse::<toml::Table>().unwrap().into_iter();
        let builder = keys.fold(Waltee::builder(&primary), |it, (key, value)| {
            it.set(&key, value)
        });
        let waltee = builder.start();
        waltee.logical().create_slot("probe", "test_decoding");
        primary.script(schema);
        Self {
            primary,
            waltee,
            database: "postgres",
        }
    }

    fn connect(&self) -> Client {
        self.primary.login().database(self.database).connect()
    }

    /// Runs one transaction, and gives its xid.
    fn commit(&self, sql: &str) -> String {
        self.connect()
            .value(&format!("{sql}; SELECT pg_current_xact_id()"))
    }

    #[track_caller]
    fn plan(&self, arguments: &str) -> Result<Undo, String> {
        self.waltee.wait_until_decoded(&self.primary);
        let output = self
            .waltee
            .tool(&Vec::from_iter(
                ["undo", "--xid"].into_iter().chain(arguments.split(' ')),
            ))
            .output()
            .unwrap();
        let (script, report) = (
            self.waltee.config_file().with_file_name("undo.sql"),
            String::from_utf8(output.stderr).unwrap(),
        );
        assert_eq!(
            output.stdout.is_empty(),
            !output.status.success(),
            "{report}"
        );
        std::fs::write(&script, output.stdout).unwrap();
        if output.status.success() {
            Ok(Undo { script, report })
        } else {
            Err(report)
        }
    }

    /// Runs the script, and returns the report with what the server said.
    fn run(&self, undo: &Undo, role: &str) -> Result<String, String> {
        let mut psql = self.primary.psql();
        psql.args(["-v", "ON_ERROR_STOP=1", "-U", role, "-d", self.database]);
        let output = psql
            .stdin(std::fs::File::open(&undo.script).unwrap())
            .output()
            .unwrap();
        let said = format!("{}{}", undo.report, String::from_utf8_lossy(&output.stderr));
        if output.status.success() {
            Ok(said)
        } else {
            Err(said)
        }
    }

    #[track_caller]
    fn undo(&self, xids: &str) -> String {
        let outcome = self.plan(xids).and_then(|it| self.run(&it, "postgres"));
        outcome.unwrap_or_else(|error| panic!("{error}"))
    }

    fn rows(&self, tables: &str) -> String {
        let rows = |table| {
            self.connect().value(&format!(
                "SELECT coalesce(string_agg(t::text, ' ' ORDER BY t::text), '') FROM {table} t"
            ))
        };
        Vec::from_iter(tables.split(' ').map(rows)).join(" | ")
    }
}

#[test]
fn a_mistake_is_taken_back_with_its_cascades_triggers_and_any_text() {
    for major in majors() {
        let site = Site::new(
            major,
            OLD_ROWS,
            &format!(
                r#"
            CREATE TABLE cases (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, lead int REFERENCES cases, seat text UNIQUE,
                fee numeric(6, 2), twice numeric GENERATED ALWAYS AS (fee * 2) STORED, brief text, at point, touched int DEFAULT 0);
            CREATE TABLE "odd ""name""; --" ("it's" int REFERENCES cases ON DELETE CASCADE ON UPDATE CASCADE, "%s" text, code char(3));
            CREATE VIEW odd AS TABLE "odd ""name""; --";
            CREATE TABLE calendar (slot int PRIMARY KEY DEFERRABLE, what text);
            CREATE FUNCTION touch() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN new.touched := old.touched + 1; RETURN new; END';
            CREATE TRIGGER touch BEFORE UPDATE ON cases FOR EACH ROW EXECUTE FUNCTION touch();
            INSERT INTO cases (lead, seat, fee, brief, at) VALUES (2, 'a', 1, {LONG}, '(0.1,2)'), (1, 'b', 2, {LONG}, NULL),
                (NULL, 'c', 3, {LONG}, NULL), (NULL, 'd', 4, {LONG}, NULL), (NULL, 'e', 5, '', NULL);
            INSERT INTO odd VALUES (1, E'$$ \\. \\q :x ''§𝄞\n\\echo\t\x01', 'a'), (1, NULL, NULL), (1, NULL, NULL), (5, '', '');
            INSERT INTO calendar SELECT n, n FROM generate_series(1, 3) n;"#
            ),
        );
        let all = "cases odd calendar";
        let before = site.rows(all);
        let first = site.commit(
            "DELETE FROM cases WHERE id < 3; UPDATE cases SET seat = 'x' WHERE id = 3; UPDATE cases SET seat = 'c', brief = 'lost' WHERE id = 4;
             UPDATE cases SET seat = 'd', fee = 0 WHERE id = 3; UPDATE calendar SET slot = slot + 1",
        );
        let second = site.commit("UPDATE cases SET id = DEFAULT WHERE id = 5; INSERT INTO cases (lead) VALUES (3); INSERT INTO odd VALUES (3)");
        let wrong = site.rows(all);
        let undo = site.plan(&format!("{second},{first}")).unwrap();
        assert_says(
            &site.run(&undo, "postgres").unwrap(),
            &[
                "in public.calendar the script deletes 0 rows, updates 3 and inserts 0",
                "in public.cases the script deletes 1 row, updates 3 and inserts 2",
            ],
        );
        assert_eq!(site.rows(all), before);
        assert_says(
            &site.run(&undo, "postgres").unwrap_err(),
            &["no longer as the script expects"],
        );
        assert_says(&site.plan(&first).err().unwrap(), &["already"]);

        // Its writes are marked, and can be undone in turn.
        let log = run(&mut site.waltee.tool(&[
            "log",
            "--context",
            "waltee=undo",
            "--context",
            &format!("xids={first}"),
        ]));
        assert_says(
            &log,
            &["\"user\": \"postgres\"", "INSERT public.cases: id='1'"],
        );
        site.undo(log.split_whitespace().nth(2).unwrap());
        assert_eq!(site.rows(all), wrong);
    }
}

#[test]
fn the_rows_of_an_audit_trigger_can_be_kept() {
    let site = Site::new(
        NEWEST,
        OLD_ROWS,
        "CREATE TABLE cases (id int PRIMARY KEY, fee int); CREATE TABLE audit (fee int); INSERT INTO cases VALUES (1, 1);",
    );
    let bad = site.commit("UPDATE cases SET fee = 0; INSERT INTO audit VALUES (0)");
    assert_says(
        &site.plan(&bad).unwrap().report,
        &["in public.audit the script deletes 1 row"],
    );
    let misspelt = site.plan(&format!("{bad} --keep-table audits"));
    assert_says(&misspelt.err().unwrap(), &["correct --keep-table"]);
    site.undo(&format!("{bad} --keep-table audit"));
    assert_eq!(site.rows("cases audit"), "(1,1) | (0)");
}

#[test]
fn an_unlogged_partition_is_passed_over_like_any_unlogged_table() {
    let site = Site::new(
        NEWEST,
        OLD_ROWS,
        "CREATE TABLE fees (id int PRIMARY KEY) PARTITION BY LIST (id);
         CREATE TABLE fees_1 PARTITION OF fees FOR VALUES IN (1); INSERT INTO fees VALUES (1);",
    );
    let bad = site.commit(
        "DELETE FROM fees; CREATE UNLOGGED TABLE fees_2 PARTITION OF fees FOR VALUES IN (2)",
    );
    site.undo(&bad);
    assert_eq!(site.rows("fees"), "(1)");
}

#[test]
fn later_work_is_left_alone_and_named() {
    let site = Site::new(
        NEWEST,
        OLD_ROWS,
        "CREATE TABLE cases (id int PRIMARY KEY, status text, fee int, seat int UNIQUE);
         CREATE TABLE docket (case_id int REFERENCES cases ON DELETE CASCADE);
         INSERT INTO cases SELECT n, 'open', 10, n FROM generate_series(1, 6) n;",
    );
    let bad = site.commit(
        "UPDATE cases SET status = 'bad', fee = 0 WHERE id < 4; DELETE FROM cases WHERE id IN (4, 5);
         UPDATE cases SET id = 60, fee = 0 WHERE id = 6; INSERT INTO cases (id) VALUES (7), (8), (9)",
    );
    site.commit(
        "UPDATE cases SET status = 'closed' WHERE id IN (1, 7); DELETE FROM cases WHERE id = 2; INSERT INTO docket VALUES (8);
         INSERT INTO cases VALUES (4, 'refiled', 1, 5), (6, 'refiled', 1, NULL);
         ALTER TABLE cases RENAME fee TO due; ALTER TABLE cases ADD judge text DEFAULT 'j'; ALTER TABLE cases RENAME TO matters",
    );
    let stale = site.plan(&bad).unwrap();
    site.commit("UPDATE matters SET judge = 'k' WHERE id = 3");
    let before = site.rows("matters");
    assert_says(
        &site.run(&stale, "postgres").unwrap_err(),
        &["no longer as the script expects: public.matters (id='3')"],
    );
    assert_eq!(site.rows("matters"), before);
    assert_says(
        &site.undo(&bad),
        &[
            "(id='1'): later work changed status again",
            "(id='2'): later work deleted it",
            "(id='3'): later work updated other columns",
            "(id='4'): later work gave its key to another row",
            "(id='5') is left as it is: duplicate key",
            "(id='60'): later work gave its old key",
            "(id='7'): later work updated it, so it is not deleted",
            "(id='8') is left as it is: foreign key docket_case_id_fkey",
        ],
    );
    assert_eq!(
        site.rows("matters docket"),
        "(1,closed,10,1,j) (3,open,10,3,k) (4,refiled,1,5,j) (6,refiled,1,,j) (60,open,10,6,j) (7,closed,,,j) (8,,,,j) | (8)"
    );
}

#[test]
fn a_row_that_cannot_come_back_keeps_out_what_referred_to_it_and_nothing_else() {
    let site = Site::new(
        NEWEST,
        OLD_ROWS,
        "CREATE FUNCTION folded(text) RETURNS text IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN lower($1); END';
         CREATE FUNCTION sorted(text) RETURNS text IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN folded($1); END';
         CREATE TABLE cases (id int PRIMARY KEY, title text UNIQUE); CREATE INDEX ON cases (sorted(title));
         CREATE TABLE parties (name text PRIMARY KEY, case_id int REFERENCES cases ON UPDATE CASCADE ON DELETE CASCADE);
         CREATE TABLE exhibits (title text REFERENCES cases (title) ON DELETE CASCADE);
         CREATE TABLE hearings (id int PRIMARY KEY, is_over bool, room int, CHECK (is_over OR room > 0));
         CREATE TABLE fees (case_id int); INSERT INTO fees VALUES (99), (99); ALTER TABLE fees ADD FOREIGN KEY (case_id) REFERENCES cases NOT VALID;
         INSERT INTO cases VALUES (1, 'Adams'), (5, 'A child'), (6, 'Doe'), (7, 'Roe');
         INSERT INTO parties VALUES ('adams', 1), ('child', 5), ('roe', 7); INSERT INTO exhibits VALUES ('Doe'), ('Roe');
         INSERT INTO hearings VALUES (1, false, 1), (2, false, 2);",
    );
    let bad = site.commit("UPDATE cases SET id = 2 WHERE id = 1; DELETE FROM cases WHERE id >= 5; UPDATE hearings SET is_over = true");
    site.commit("INSERT INTO cases VALUES (1, 'Smith'), (5, 'Bank'), (8, 'Doe'); UPDATE hearings SET room = 0 WHERE id = 1");
    assert_says(
        &site.undo(&bad),
        &[
            "(name='adams') is left as it is: foreign key parties_case_id_fkey of public.parties refers to a row that cannot be restored",
            "(name='child') is left as it is",
            "exhibits (title='Doe') is left as it is",
            "hearings (id='1') is left as it is: new row for relation \"hearings\" violates check",
        ],
    );
    assert_eq!(
        site.rows("cases parties exhibits hearings"),
        "(1,Smith) (2,Adams) (5,Bank) (7,Roe) (8,Doe) | (adams,2) (roe,7) | (Roe) | (1,t,0) (2,f,2)"
    );

    // These have no key, and have long referred to nothing.
    let undo = site
        .plan(&site.commit("DELETE FROM fees WHERE ctid = '(0,1)'"))
        .unwrap();
    site.run(&undo, "postgres").unwrap();
    assert_says(
        &site.run(&undo, "postgres").unwrap_err(),
        &["no longer as the script expects"],
    );
    assert_eq!(site.rows("fees"), "(99) (99)");
}

#[test]
fn an_owner_who_cannot_switch_foreign_keys_off_gets_an_order_that_they_allow() {
    let mut site = Site::new(
        NEWEST,
        OLD_ROWS,
        "CREATE ROLE clerk LOGIN; CREATE DATABASE old OWNER clerk ENCODING 'LATIN1' LOCALE 'C' TEMPLATE template0;",
    );
    site.database = "old";
    site.commit(
        "SET ROLE clerk; CREATE TABLE docket (id int PRIMARY KEY, case_id int);
         CREATE TABLE cases (id int PRIMARY KEY, lead int REFERENCES cases ON DELETE CASCADE, party text);
         ALTER TABLE docket ADD FOREIGN KEY (case_id) REFERENCES cases ON DELETE CASCADE;
         INSERT INTO cases VALUES (1, NULL, 'Ren' || chr(233)), (2, 1, ''); INSERT INTO docket VALUES (1, 1), (2, 2)",
    );
    site.commit("CREATE VIEW bytes AS SELECT id, lead, party::bytea FROM cases");
    let all = "bytes docket";
    let before = site.rows(all);
    let bad = site.commit(
        "DELETE FROM docket WHERE id = 1; INSERT INTO cases VALUES (3), (4); UPDATE cases SET lead = 3 WHERE id = 4;
         INSERT INTO docket VALUES (3, 4); DELETE FROM cases WHERE id = 1",
    );
    site.commit("INSERT INTO docket VALUES (4, 3)");
    assert_says(
        &site.run(&site.plan(&bad).unwrap(), "clerk").unwrap_err(),
        &["would cascade"],
    );
    site.commit("DELETE FROM docket WHERE id = 4");
    let undo = site.plan(&bad).unwrap();
    site.database = "postgres";
    site.run(&undo, "postgres").unwrap_err();
    site.database = "old";
    site.run(&undo, "clerk").unwrap();
    assert_eq!(site.rows(all), before);
}

#[test]
fn where_the_history_lacks_what_it_needs_there_is_no_script() {
    let site = Site::new(
        NEWEST,
        "",
        "CREATE TABLE cases (id int PRIMARY KEY, fee int); INSERT INTO cases VALUES (1, 1);",
    );
    let refusal = |xid: &str, advice| assert_says(&site.plan(xid).err().unwrap(), &[advice]);
    refusal(
        &site.commit("UPDATE cases SET fee = 0"),
        "set old_rows = \"full\"",
    );
    refusal(&site.commit("DELETE FROM cases"), "set old_rows = \"full\"");
    refusal(
        &site.commit("TRUNCATE cases"),
        "TRUNCATE public.cases; restore a backup",
    );
    refusal(
        &site.commit("ALTER TABLE cases ADD note text"),
        "column added",
    );
    refusal(
        &site.commit("CREATE INDEX ON cases (fee)"),
        "changed no row",
    );
    refusal(
        &site.commit("INSERT INTO cases VALUES (7, lo_from_bytea(0, 'scan')::int)"),
        "set large_objects = true",
    );
    site.commit("DELETE FROM cases");
    refusal("3", "no transaction 3 has committed");
    // What was inserted needs no old rows.
    let filed = site.commit("INSERT INTO cases VALUES (3, 3); UPDATE cases SET fee = 4");
    site.primary
        .sql("BEGIN; SAVEPOINT s; INSERT INTO cases VALUES (2, 2); COMMIT");
    refusal(
        &site.primary.value("SELECT xmin FROM cases WHERE id = 2"),
        "is a subtransaction",
    );
    site.undo(&filed);
    assert_eq!(site.rows("cases"), "(2,2,)");
    let filed = site.commit("INSERT INTO cases VALUES (4, 4)");
    site.commit("ALTER TABLE cases ALTER fee TYPE text");
    refusal(&filed, "cannot be followed through");
}

#[test]
fn long_values_come_from_the_toast_store_and_large_objects_are_never_passed_over() {
    let mut site = Site::new(
        NEWEST,
        &format!("{OLD_ROWS}\nlarge_objects = true\ntoast = 'fill'\ntoast_tables = ['public.filled']"),
        &format!(
            "CREATE TABLE filled (fee int, brief text); CREATE TABLE unfilled (LIKE filled); CREATE TABLE scans (id int PRIMARY KEY, scan oid);
             INSERT INTO filled VALUES (1, {LONG}), (1, {LONG} || 'x'); INSERT INTO unfilled TABLE filled;
             INSERT INTO scans SELECT n, lo_from_bytea(n, 'scan') FROM generate_series(101, 103) n;"
        ),
    );
    // With no key, only its long value tells one row from the other.
    let before = site.rows("filled scans");
    site.undo(&site.commit("UPDATE filled SET fee = 0 WHERE brief LIKE '%x'"));
    let refusal = |xid: &str, advice| assert_says(&site.plan(xid).err().unwrap(), advice);
    refusal(
        &site.commit("UPDATE unfilled SET fee = 0"),
        &["column brief in public.unfilled", "set toast = \"fill\""],
    );

    let filed = site.commit("INSERT INTO scans VALUES (104, lo_from_bytea(104, 'scan'))");
    assert_says(
        &site.undo(&filed),
        &["large object 104 was made by what is undone, and stays"],
    );
    assert_eq!(site.rows("filled scans"), before);
    refusal(
        &site.commit("DO $$BEGIN PERFORM lo_put(101, 0, 'x'); END$$"),
        &["lacks what large object 101 held"],
    );
    let purge = site.commit("DELETE FROM scans WHERE id > 101");
    let unlink = site.commit("DO 'BEGIN PERFORM lo_unlink(102); END'");
    let report = site.plan(&purge).unwrap().report;
    assert_says(
        &report,
        &[&format!(
            "(id='102'): it will refer to large object 102, which transaction {unlink} has unlinked"
        )],
    );
    assert!(!report.contains("object 103"), "{report}");
    site.waltee.set("large_objects", false);
    site.waltee.restart();
    site.commit("DO 'BEGIN PERFORM lo_unlink(103); END'");
    assert_says(&site.undo(&purge), &["large object 103, which may be gone"]);
}

/// Each row has a `uid` that never changes.
const TWIN: &str = "CREATE TABLE cases (id int PRIMARY KEY, uid int, a int, b text, twice int GENERATED ALWAYS AS (a * 2) STORED);
    CREATE TABLE docket (id int PRIMARY KEY, uid int, a int, b text, case_id int REFERENCES cases ON DELETE CASCADE ON UPDATE CASCADE);
    CREATE TABLE fees (id int, uid int, a int, b text, PRIMARY KEY (id, a)) PARTITION BY RANGE (a);
    CREATE TABLE fees_low PARTITION OF fees FOR VALUES FROM (0) TO (500); CREATE TABLE fees_high PARTITION OF fees DEFAULT;";

/// By its `uid`, each row's text, and its key as a report names it.
fn snapshot(client: &mut Client) -> BTreeMap<String, (String, String)> {
    let select = |(table, key)| {
        format!(
            "SELECT uid, t::text, format('%s (id=%L{key})', 'live.' || (SELECT relname FROM pg_class WHERE oid = t.tableoid), id, a) FROM {table} t"
        )
    };
    let sql = [("cases", ""), ("docket", ""), ("fees", ", a=%L")]
        .map(select)
        .join(" UNION ALL ");
    let text = client.sql(&sql).text();
    let fields = text
        .lines()
        .map(|it| Vec::from_iter(it.split('|').map(String::from)));
    fields
        .map(|it| (it[0].clone(), (it[1].clone(), it[2].clone())))
        .collect()
}

fn differing(
    one: &BTreeMap<String, (String, String)>,
    other: &BTreeMap<String, (String, String)>,
) -> BTreeSet<String> {
    let uids = one.keys().chain(other.keys());
    uids.filter(|it| one.get(*it) != other.get(*it))
        .cloned()
        .collect()
}

fn statement(rng: &mut fastrand::Rng, rows: &BTreeMap<String, (String, String)>) -> String {
    let (id, value, fresh) = (rng.u32(..14), rng.u32(..1000), rng.u32(..1 << 30));
    let case = format!("(SELECT min(id) FROM live.cases WHERE id >= {id})");
    let Some((uid, (_, name))) = rng.choice(rows).filter(|_| rng.usize(..30) < rows.len()) else {
        return match rng.u32(..3) {
            0 => format!("INSERT INTO cases VALUES ({id}, {fresh}, {value})"),
            1 => format!(
                "INSERT INTO docket VALUES ({}, {fresh}, {value}, NULL, {case})",
                rng.u32(..14)
            ),
            _ => format!("INSERT INTO fees VALUES ({id}, {fresh}, {value})"),
        };
    };
    let table = name["live.".len()..].split([' ', '_']).next().unwrap();
    match rng.u32(..6) {
        0 => format!("DELETE FROM {table} WHERE uid = {uid}"),
        1 => format!("UPDATE {table} SET id = {id} WHERE uid = {uid}"),
        2 if table == "docket" => format!("UPDATE docket SET case_id = {id} WHERE uid = {uid}"),
        2 | 3 => format!("UPDATE {table} SET a = {value} WHERE uid = {uid}"),
        _ => format!("UPDATE {table} SET b = 'b{fresh}' WHERE uid = {uid}"),
    }
}

#[test]
fn undoing_a_random_transaction_gives_a_twin_that_never_ran_it() {
    let schema = |name| format!("CREATE SCHEMA {name}; SET search_path = {name}; {TWIN}");
    let site = Site::new(NEWEST, OLD_ROWS, &(schema("live") + &schema("twin")));
    let (mut live, mut twin, mut rng) = (site.connect(), site.connect(), rng());
    live.sql("SET search_path = live");
    twin.sql("SET search_path = twin");
    let (mut independent, mut dependent) = (0, 0);
    for _ in 0..scaled(24) {
        while snapshot(&mut live).len() < 18 {
            _ = live.try_sql(&statement(&mut rng, &BTreeMap::new()));
        }
        twin.sql(
            "DELETE FROM fees; DELETE FROM docket; DELETE FROM cases; INSERT INTO cases SELECT id, uid, a, b FROM live.cases;
             INSERT INTO docket TABLE live.docket; INSERT INTO fees TABLE live.fees",
        );
        let before = snapshot(&mut live);
        let mistake =
            Vec::from_iter((0..rng.u32(1..7)).map(|_| statement(&mut rng, &before))).join("; ");
        let Ok(xid) = live.try_sql(&format!("{mistake}; SELECT pg_current_xact_id()")) else {
            continue;
        };
        let mut now = snapshot(&mut live);
        let (mistaken, mut touched, mut names, mut later) = (
            differing(&before, &now),
            BTreeSet::new(),
            before,
            Vec::new(),
        );
        for _ in 0..rng.u32(..7) {
            let sql = statement(&mut rng, &now);
            _ = live.try_sql(&sql);
            let earlier = std::mem::replace(&mut now, snapshot(&mut live));
            if earlier != now {
                touched.extend(differing(&earlier, &now));
                _ = twin.try_sql(&sql);
                later.push(sql);
            }
            names.extend(earlier);
        }
        names.extend(now.clone());
        if mistaken.is_empty() {
            continue;
        }
        let report = site.undo(&xid.text());
        let (after, story) = (
            snapshot(&mut live),
            format!("{mistake}\n{later:#?}\n{report}"),
        );
        let is_named = |uid: &String| {
            [&names, &after]
                .iter()
                .any(|it| it.get(uid).is_some_and(|it| report.contains(&it.1)))
        };
        assert!(
            differing(&now, &after).is_subset(&mistaken),
            "later work was changed: {story}"
        );
        let unlike = differing(&after, &snapshot(&mut twin));
        for uid in (&unlike | &touched).intersection(&mistaken) {
            assert!(is_named(uid), "row {uid} is not named: {story}");
        }
        if report.contains("later work has touched") || report.contains("is left as it is") {
            dependent += 1;
        } else {
            assert_eq!(unlike, BTreeSet::new(), "{story}");
            independent += 1;
        }
    }
    println!("later work depended on {dependent} transactions, and not on {independent}");
    assert!(dependent > 0 && independent > 0);
}
