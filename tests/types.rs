//! Every type prints as its output function does, and is sent in binary as its send function does.
//! The values are in the SQL files of `types/`.

use crate::support::*;

fn in_binary() -> Format {
    Format::pgoutput("everything").option("binary", "on")
}

/// Runs `workload` on each major, and compares all that it wrote with native decoding.
fn assert_printed_as_natively(workload: &str) {
    for major in server_majors() {
        println!("PostgreSQL {major}");
        let primary = Cluster::builder().major(major).start();
        primary.script(include_str!("types/tables.sql"));
        let waltee = Waltee::start(&primary);
        let mut binary = Twins::new(&primary, &waltee, in_binary().parameter("search_path", ""));
        let format = Format::test_decoding().parameter("search_path", "");
        let mut twins = Twins::new(&primary, &waltee, format);
        twins.assert_same_during(|| drop(primary.script(workload)));
        binary.assert_same();
    }
}

#[test]
fn the_corners_of_each_type() {
    assert_printed_as_natively(include_str!("types/edges.sql"));
}

#[test]
fn random_values_of_each_type() {
    let (seed, count) = (rng().f64(), scaled(100));
    let values = include_str!("types/random.sql");
    assert_printed_as_natively(&format!("\\set seed {seed}\n\\set count {count}\n{values}"));
}

#[test]
fn values_that_name_catalog_objects() {
    assert_printed_as_natively(include_str!("types/names.sql"));
}

#[test]
fn types_altered_between_rows() {
    assert_printed_as_natively(include_str!("types/altered.sql"));
}

#[test]
fn binary_values_keep_what_their_text_leaves_out_on_every_way_to_a_client() {
    let primary = Cluster::builder().major(NEWEST_SERVER).start();
    primary.script(include_str!("types/tables.sql"));
    primary.sql(
        "CREATE TABLE odd (id int PRIMARY KEY, class regclass, nan float8, list float4[], query tsquery,
           words tsvector, document xml, pairs hstore, docket docket, scan bytea, right_ aclitem);
         ALTER TABLE odd REPLICA IDENTITY FULL, ALTER list SET STORAGE EXTERNAL;
         DROP PUBLICATION everything; CREATE PUBLICATION everything FOR TABLE odd WHERE (id > 1)",
    );
    let waltee = Waltee::builder(&primary).set("toast", "fill").start();
    let formats = [
        in_binary(),
        in_binary().parameter("client_encoding", "LATIN1"),
        Format::pgoutput("everything"),
    ];
    let all_twins =
        formats.map(|it| Twins::new(&primary, &waltee, it.parameter("search_path", "")));
    primary.sql(
        "INSERT INTO odd SELECT n, 'odd', -'NaN'::float8, array_fill(-'NaN'::float4, '{1000}'), '\u{a7} & (b & c)',
           '\u{a7}:1A', E'<?xml version=\"1.0\"?>\\n<a>\u{a7}</a>', 'a=>\u{a7}', '(1,\u{a7},,{granted},1.5)',
           repeat('ab', 600)::bytea, '=r/postgres' FROM generate_series(1, 2) n;
         UPDATE odd SET id = 3 WHERE id = 1; DELETE FROM odd",
    );
    for mut twins in all_twins {
        assert_eq!(twins.assert_same().len(), 6);
    }
}

/// Shows what a new major adds.
#[test]
fn the_workloads_leave_out_no_built_in_type_that_can_have_a_value() {
    for major in server_majors() {
        let server = Cluster::builder().major(major).start();
        server.script(include_str!("types/tables.sql"));
        server.script(include_str!("types/edges.sql"));
        server.script(include_str!("types/names.sql"));
        let unused = server.value(
            "SELECT string_agg(typname, ' ' ORDER BY typname) FROM pg_type
             WHERE typnamespace = 'pg_catalog'::regnamespace
               AND typtype IN ('b', 'r', 'm') AND typname !~ '^_'
               AND oid NOT IN (SELECT atttypid FROM pg_attribute JOIN pg_class c ON c.oid = attrelid
                               WHERE relnamespace = 'public'::regnamespace AND attnum > 0)",
        );
        // Only indexes make values of these.
        assert_eq!(
            unused,
            "gtsvector pg_brin_bloom_summary pg_brin_minmax_multi_summary"
        );
    }
}
