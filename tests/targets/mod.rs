//! The framework of targets, and the PostgreSQL target.

mod applying;
mod copying;
mod filters;
mod merging;
mod operating;
mod oracle;
mod preparing;
mod random;
mod schema;
mod sharing;
mod stale;
mod verifying;

use crate::support::*;
use oracle::{assert_county, assert_equal, verify};

const BY_COUNTY: &str = "source_column = 'county'";
const CASES: &str = "CREATE TABLE cases (case_no int PRIMARY KEY, status text)";

/// A text of 12,800 characters that is stored out of line.
const LONG: &str = "(SELECT string_agg(md5(n::text), '') FROM generate_series(1, 400) n)";

fn hub(sources: usize) -> Hub {
    Hub::new((0..sources).map(|_| Cluster::start()), Cluster::start())
}

/// A running hub with no standby, whose target `cir` takes the tables that are created from now.
fn streaming(sources: usize, keys: &str) -> Hub {
    let mut hub = hub(sources);
    hub.add_target("cir", &format!("{BY_COUNTY}\ncopy = false\n{keys}"));
    hub.start();
    hub
}

/// A running hub with standbys, whose target `cir` has copied what `setup` made in each county.
fn merged(sources: usize, keys: &str, setup: &str) -> Hub {
    let mut hub = hub(sources).with_standbys();
    everywhere(&hub, setup);
    hub.add_target("cir", &format!("{BY_COUNTY}\n{keys}"));
    hub.start();
    hub.settle("cir");
    hub
}

fn everywhere(hub: &Hub, sql: &str) {
    for county in &hub.counties {
        county.primary.script(sql);
    }
}

fn dane(hub: &Hub) -> &Cluster {
    &hub.counties[0].primary
}

fn rock(hub: &Hub) -> &Cluster {
    &hub.counties[1].primary
}

#[track_caller]
fn assert_central(hub: &Hub, sql: &str, expected: &str) {
    assert_eq!(hub.central.sql(sql).text(), expected, "{sql}");
}

/// The columns of a table at the target, with their types.
fn columns(hub: &Hub, table: &str) -> String {
    hub.central.value(&format!(
        "SELECT string_agg(attname || ' ' || format_type(atttypid, atttypmod), ', ' ORDER BY attnum) \
        FROM pg_attribute WHERE attrelid = '{table}'::regclass AND attnum > 0 AND NOT attisdropped"
    ))
}
