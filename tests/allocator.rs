//! The allocator's options, which only `.cargo/config.toml` gives to the build.

use crate::support::*;

#[test]
fn threads_share_an_arena_without_huge_pages() {
    let mut command = waltee_command();
    command.arg("--version");
    let output = command.env("MALLOC_CONF", "stats_print:true").output();
    let report = String::from_utf8(output.unwrap().stderr).unwrap();
    for option in ["opt.narenas: 1\n", "opt.thp: \"never\"\n"] {
        assert!(report.contains(option), "{report}");
    }
}
