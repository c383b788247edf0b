//! Every type prints as its output function does. The values are in the SQL files of `types/`.

use crate::support::*;

/// Runs `workload` on each major, and compares all that it wrote with native decoding.
fn assert_printed_as_natively(workload: &str) {
    for major in majors() {
        println!("PostgreSQL {major}");
        let primary = Cluster::builder().major(major).start();
        primary.script(include_str!("types/tables.sql"));
        let waltee = Waltee::start(&primary);
        let format = Format::test_decoding().parameter("search_path", "");
        let mut twins = Twins::new(&primary, &waltee, format);
        twins.assert_same_during(|| drop(primary.script(workload)));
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

/// Shows what a new major adds.
#[test]
fn the_workloads_leave_out_no_built_in_type_that_can_have_a_value() {
    for major in majors() {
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
