//! What each release stored, sent and offered, and this build must still honour.
//!
//! The tests named `released_*` hold this build to every `fixtures/release-N`. The others make such
//! a fixture from the program under test and hold that program to it. `scripts/pin-release` runs
//! them on a release, and keeps what they make.

mod interface;
mod link;
mod making;
mod site;
mod stored;
mod workload;

use std::path::{Path, PathBuf};
use std::{env, fs};

/// The committed fixtures. There is at least one.
fn releases() -> Vec<PathBuf> {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures");
    let numbered = (1..).map(|number| fixtures.join(format!("release-{number}")));
    let found: Vec<_> = numbered.take_while(|it| it.exists()).collect();
    assert!(!found.is_empty(), "fixtures/release-1 is missing");
    found
}

/// The directory that `scripts/pin-release` is filling, if it runs these tests.
fn new_fixture() -> Option<PathBuf> {
    env::var_os("WALTEE_NEW_FIXTURE").map(PathBuf::from)
}

/// Adds a file to the [`new_fixture`], if there is one.
fn keep<Bytes: AsRef<[u8]>>(name: &str, contents: impl FnOnce() -> Bytes) {
    if let Some(fixture) = new_fixture() {
        fs::write(fixture.join(name), contents()).unwrap();
    }
}
