//! test_decoding and its options, against the real one.

use crate::support::*;

#[test]
fn every_option_gives_what_native_gives() {
    for major in server_majors() {
        let primary = Cluster::builder().major(major).start();
        let waltee = Waltee::start(&primary);
        let plain = || Format::new("test_decoding");
        let mut twins = [
            plain(),
            Format::test_decoding()
                .option("include-xids", "0")
                .parameter("search_path", ""),
            plain()
                .option("skip-empty-xacts", "y")
                .option("only-local", "on"),
            plain()
                .option("force-binary", "1")
                .option("stream-changes", "1")
                .option("include-rewrites", "0"),
            Format::test_decoding().two_phase(),
            plain()
                .two_phase()
                .option("skip-empty-xacts", "1")
                .option("include-xids", "off"),
        ]
        .map(|format| Twins::new(&primary, &waltee, format));
        primary.script(include_str!("formats/workload.sql"));
        primary.script(include_str!("formats/unidentified.sql"));
        primary.script(include_str!("formats/two_phase.sql"));
        for twins in &mut twins {
            twins.assert_same();
        }
    }
}

#[test]
fn bad_options_are_refused_as_native_refuses_them() {
    let primary = Cluster::start();
    let waltee = Waltee::start(&primary);
    let twins = Twins::new(&primary, &waltee, Format::test_decoding());
    for (name, value) in [
        ("include-xid", "1"),
        ("include-xids", "maybe"),
        ("only-local", "o"),
    ] {
        let format = Format::test_decoding().option(name, value);
        let native = format.refusal(&primary, &twins.native_slot);
        let ours = format.refusal(&waltee, &twins.slot);
        assert_eq!((ours.code, ours.message), (native.code, native.message));
    }
    let rewrites = Format::test_decoding().option("include-rewrites", "1");
    let error = rewrites.refusal(&waltee, &twins.slot);
    assert!(error.message.contains("\"include-rewrites\""), "{error}");
}
