//! The row filters of publications, against PostgreSQL's own evaluation. They came with 15.

use crate::support::*;

/// Values of each family of types, from the least to the greatest, and the types that take them.
const FAMILIES: &[(&[&str], &[&str])] = &[
    (&["bool"], &["f", "t"]),
    (&["int2", "int4", "int8"], &["-10", "-9", "0", "9", "10"]),
    (
        &["numeric"],
        &["-Infinity", "-1.5", "0.10", "0.1", "1e30", "NaN"],
    ),
    (
        &["float4", "float8"],
        &["-Infinity", "-0", "0", "0.1", "1e30", "NaN"],
    ),
    (&["text COLLATE \"C\"", "name"], &["", "B", "a", "a ", "é"]),
    (&["bpchar COLLATE \"C\""], &["", "a", "a ", "a\t", "a b"]),
    (&["bytea"], &["", "\\x00", "\\x0aff", "\\xa0"]),
    (
        &["uuid"],
        &[
            "0fffffff-0000-0000-0000-000000000000",
            "a0000000-0000-0000-0000-000000000000",
        ],
    ),
    (&["time"], &["09:00", "09:00:00.05", "09:00:00.5", "24:00"]),
    (
        &["date", "timestamp"],
        &[
            "-infinity",
            "0044-03-15 BC",
            "2024-01-31",
            "2024-01-31 00:00:00.5",
            "10000-01-01",
        ],
    ),
    (
        &["timestamptz"],
        &[
            "0044-03-15 BC",
            "2024-01-31 01:00+02",
            "2024-01-31 00:00:00.5+00",
            "infinity",
        ],
    ),
];

const CONDITIONS: &[&str] = &[
    "n > 1 AND NOT open",
    "n IS NULL OR open",
    "NOT (n = 1 OR open)",
    "n BETWEEN 2 AND 3 AND scan IS NOT NULL",
    "open IS TRUE",
    "open IS NOT TRUE",
    "open IS FALSE",
    "open IS NOT FALSE",
    "open IS UNKNOWN",
    "open IS NOT UNKNOWN",
    "n IS DISTINCT FROM 2",
    "title IS NOT DISTINCT FROM code",
    "n IN (1, 3)",
    "n NOT IN (1, 3)",
    "n IN (1, NULL)",
    "n IN (fee, 2.0)",
    "(n NOT IN (1, NULL)) IS UNKNOWN",
    "(n = ANY (NULL::int[])) IS UNKNOWN",
    "n > ALL ('{0,1}')",
    "n = ALL ('{}')",
    "title = ANY ('{a_c,NULL}')",
    "code IN ('abc', 'a')",
    "fee > 1",
    "n < 2.5",
    "ratio = 0.1",
    "ratio > 0.1",
    "ratio = 0.1::real",
    "ratio::float8 > fee",
    "ratio < n",
    "filed < '2024-01-01 12:00'::timestamp",
    "filed::timestamp = '2024-01-01'",
    "title LIKE 'a_c'",
    "title LIKE 'a\\_c'",
    "title LIKE 'a!_%' ESCAPE '!'",
    "title NOT LIKE '%c'",
    "title LIKE '%\\' ESCAPE ''",
    "title LIKE ANY (ARRAY['%§%', 'ab%'])",
    "code LIKE 'a  '",
    "code::text = 'a'",
    "title = 'abc'",
    "title > 'a_c'",
    "title COLLATE \"C\" < 'ab'",
];

fn filtering_majors() -> impl Iterator<Item = u32> {
    server_majors().into_iter().filter(|&major| major >= 15)
}

/// Gives each filter a table of its own, all in one publication, and compares what `work` sends.
fn compare(major: u32, tables: &[(String, String, String)]) -> Vec<Message> {
    let primary = Cluster::builder().major(major).start();
    let (mut setup, mut workload) = ("CREATE PUBLICATION p;".to_owned(), String::new());
    for (index, (columns, filter, work)) in tables.iter().enumerate() {
        setup += &format!(
            "CREATE TABLE t{index} ({columns}); ALTER TABLE t{index} REPLICA IDENTITY FULL;
             ALTER PUBLICATION p ADD TABLE t{index} WHERE ({filter});"
        );
        let label = format!("SELECT pg_logical_emit_message(true, '', $${columns}: {filter}$$);");
        workload += &format!(
            "BEGIN; {label} {} COMMIT;",
            work.replace("$table", &format!("t{index}"))
        );
    }
    primary.script(&format!("BEGIN; {setup} COMMIT;"));
    let waltee = Waltee::start(&primary);
    let mut twins = Twins::new(
        &primary,
        &waltee,
        Format::pgoutput("p").option("messages", "on"),
    );
    primary.script(&workload);
    twins.assert_same()
}

#[test]
fn every_comparison_between_every_pair_of_types() {
    let mut tables = Vec::new();
    for (types, values) in FAMILIES {
        for (left, right) in types
            .iter()
            .flat_map(|left| types.iter().map(move |right| (left, right)))
        {
            let bare = |ty: &str| ty.split(' ').next().unwrap_or_default().to_owned();
            let list = format!("unnest(ARRAY['{}', NULL])", values.join("', '"));
            let work = format!(
                "INSERT INTO $table SELECT a::{}, b::{} FROM {list} a, {list} b;",
                bare(left),
                bare(right)
            );
            let constant = format!("a >= '{}'::{}", values[1], bare(right));
            let operators =
                ["=", "<>", "<", "<=", ">", ">="].map(|operator| format!("a {operator} b"));
            for filter in operators.into_iter().chain([constant]) {
                tables.push((format!("a {left}, b {right}"), filter, work.clone()));
            }
        }
    }
    for major in filtering_majors() {
        compare(major, &tables);
    }
}

#[test]
fn conditions_decide_inserts_updates_and_deletes() {
    let columns = "n int, open bool, title varchar(9), code char(3), fee numeric, ratio real, filed date, scan jsonb";
    let work = r"INSERT INTO $table VALUES (1, true, 'abc', 'abc', 1.0, 0.1, '2024-01-01', '1'),
                     (2, false, 'a_c', 'a', 1.5, 2.5, '2024-01-02', '2'), (3, NULL, 'a§c', NULL, 'NaN', 'NaN', NULL, NULL),
                     (NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL), (4, true, 'x\', 'x', 0.1, 0, 'infinity', '4');
                 UPDATE $table SET n = n + 1, open = NOT open, title = code, code = title, ratio = fee;
                 DELETE FROM $table;";
    let table = |filter: &&str| (columns.to_owned(), filter.to_string(), work.to_owned());
    for major in filtering_majors() {
        compare(major, &CONDITIONS.iter().map(table).collect::<Vec<_>>());
    }
}

#[test]
fn an_update_across_the_filter_is_an_insert_or_a_delete() {
    for major in filtering_majors() {
        let primary = Cluster::builder().major(major).start();
        primary.sql(
            "CREATE TABLE keyed (id int PRIMARY KEY, brief text);
             CREATE TABLE whole (id int, brief text);
             ALTER TABLE keyed ALTER brief SET STORAGE EXTERNAL;
             ALTER TABLE whole ALTER brief SET STORAGE EXTERNAL, REPLICA IDENTITY FULL;
             CREATE PUBLICATION high FOR TABLE keyed WHERE (id > 5), whole WHERE (id > 5 AND brief LIKE 'b%');
             CREATE PUBLICATION low FOR TABLE keyed WHERE (id < 2) WITH (publish = 'update');
             CREATE PUBLICATION inserts FOR TABLE keyed WITH (publish = 'insert');",
        );
        let waltee = Waltee::start(&primary);
        let mut twins = ["high", "high,low", "high,inserts"]
            .map(|names| Twins::new(&primary, &waltee, Format::pgoutput(names)));
        for table in ["keyed", "whole"] {
            primary.sql(&format!(
                "INSERT INTO {table} VALUES (1, repeat('b', 9000))"
            ));
            for id in [2, 6, 6, 7, 1] {
                primary.sql(&format!("UPDATE {table} SET id = {id}"));
            }
        }
        let [high, ..] = twins.each_mut().map(Twins::assert_same);
        let changes = high
            .iter()
            .map(|message| message.data[0])
            .filter(|tag| !b"BC".contains(tag));
        assert_eq!(changes.collect::<Vec<_>>(), b"IUUDIUUD");
    }
}

#[test]
fn any_other_filter_is_refused_by_name() {
    let primary = Cluster::builder().major(NEWEST).start();
    primary.sql("CREATE TABLE docket (n int, title text, term interval, twice int GENERATED ALWAYS AS (n * 2) VIRTUAL)");
    let filters = [
        ("n % 2 = 0", "530::regoperator"),
        ("lower(title) = 'a'", "870::regprocedure"),
        ("title ILIKE 'a'", "ILIKE"),
        ("title LIKE title", "not a constant"),
        ("coalesce(n, 1) = 1", "COALESCE"),
        ("CASE WHEN n = 1 THEN true END", "CASE"),
        ("term > '1 day'", "regoperator"),
        ("twice = 2", "514::regoperator"),
        ("title COLLATE unicode < 'a'", "not bytewise"),
    ];
    for (index, (filter, _)) in filters.iter().enumerate() {
        primary.sql(&format!(
            "CREATE PUBLICATION p{index} FOR TABLE docket WHERE ({filter})"
        ));
    }
    let waltee = Waltee::start(&primary);
    Format::pgoutput("p0").create_slot(&waltee, "reader");
    primary.sql("INSERT INTO docket VALUES (1, 'a')");
    for (index, (_, named)) in filters.iter().enumerate() {
        let error = Format::pgoutput(&format!("p{index}")).refusal(&waltee, "reader");
        let publication = format!("publication \"p{index}\" on table public.docket");
        assert!(
            error.message.contains(&publication) && error.message.contains(named),
            "{error}"
        );
    }
}

#[test]
fn a_linguistic_default_collation_allows_equality_but_no_ordering() {
    let primary = Cluster::builder().major(NEWEST).start();
    primary.sql("CREATE DATABASE courts TEMPLATE template0 LOCALE_PROVIDER icu ICU_LOCALE 'en'");
    let mut client = primary.login().database("courts").connect();
    client.sql(
        r#"CREATE TABLE docket (title text);
           CREATE PUBLICATION exact FOR TABLE docket WHERE (title IN ('a', 'b') OR title COLLATE "C" < 'C');
           CREATE PUBLICATION ordered FOR TABLE docket WHERE (title < 'C')"#,
    );
    let waltee = Waltee::start(&primary);
    let [mut exact, ordered] = ["exact", "ordered"]
        .map(|name| Twins::new(&primary, &waltee, Format::pgoutput(name).database("courts")));
    client.sql("INSERT INTO docket VALUES ('a'), ('B'), ('c'), ('D')");
    assert_eq!(exact.assert_same().len(), 4);
    let error = ordered.format.refusal(&waltee, &ordered.slot);
    assert!(error.message.contains("not bytewise"), "{error}");
}
