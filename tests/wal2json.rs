//! wal2json's formats and options, against the real plugin.

use crate::support::*;

/// Sets of options, as `name=value` with spaces between. A tilde is a space in a value.
const OPTIONS: &[&str] = &[
    "",
    "include-xids=1 include-timestamp=1 include-origin=1 include-lsn=1 include-type-oids=1 \
     include-column-positions=1 include-not-null=1 include-pk=1",
    "pretty-print=1 include-xids=1 include-lsn=1 include-type-oids=1 include-pk=1",
    "write-in-chunks=1 include-xids=1",
    "write-in-chunks=1 pretty-print=1",
    "include-schemas=0 include-types=0 include-not-null=1 include-pk=1 include-transaction=0 \
     include-domain-data-type=1 include-type-oids=1 include-default=0",
    "include-typmod=0 include-pk=1",
    "include-domain-data-type=1 include-type-oids=1",
    "include-domain-data-type=1 include-type-oids=1 include-typmod=0",
    "actions=update,truncate filter-msg-prefixes=audit",
    "add-tables=*.whole,public.keyless filter-origins=1,7 add-msg-prefixes=audit",
    r#"filter-tables=public.docket,Clerk's\~"Office".*"#,
];

fn format(version: &str, options: &str) -> Format {
    let options = options
        .split(' ')
        .filter_map(|option| option.split_once('='));
    let format = Format::new("wal2json").option("format-version", version);
    options.fold(format, |format, (name, value)| {
        format.option(name, &value.replace('~', " "))
    })
}

/// Every message up to `end`. Chunks are not whole objects, so they cannot be read as units.
fn messages(format: &Format, server: &impl Endpoint, slot: &str, end: Lsn) -> Vec<(Lsn, String)> {
    let mut units = format.read(server, slot, Lsn(0));
    let mut messages = Vec::new();
    loop {
        match units.stream.frame() {
            Frame::Data { lsn, data } => {
                messages.push((lsn, String::from_utf8_lossy(&data).into_owned()))
            }
            Frame::Keepalive { lsn, .. } if lsn < end => {}
            _ => return messages,
        }
    }
}

#[test]
fn every_option_gives_what_the_plugin_gives() {
    // No transaction of autovacuum's may come between the two slots, or after the end.
    let primary = Cluster::builder()
        .wal2json()
        .setting("autovacuum", "off")
        .start();
    let waltee = Waltee::start(&primary);
    let twins = Twins::new(&primary, &waltee, Format::new("wal2json"));
    primary.script(include_str!("formats/workload.sql"));
    primary.script(include_str!("formats/unidentified.sql"));
    primary.script(include_str!("formats/two_phase.sql"));
    let end = primary.flush();
    for version in ["1", "2"] {
        let formats = OPTIONS.iter().map(|options| format(version, options));
        for format in formats.chain([format(version, "").parameter("search_path", "")]) {
            let native = messages(&format, &primary, &twins.native_slot, end);
            let ours = messages(&format, &waltee, &twins.slot, end);
            for (native, ours) in native.iter().zip(&ours) {
                assert_eq!(ours, native, "{:?}", format.options);
            }
            assert_eq!(ours.len(), native.len(), "{:?}", format.options);
            assert!(ours.iter().any(|(_, text)| text.contains("keyless")));
        }
    }
}

#[test]
fn numbers_can_be_strings() {
    let primary = Cluster::start();
    let waltee = Waltee::start(&primary);
    let format = format("2", "numeric-data-types-as-string=1 include-types=0");
    format.create_slot(&waltee, "reader");
    primary.sql("CREATE TABLE fees AS SELECT 1 AS a, 'NaN'::numeric AS b");
    let messages = messages(&format, &waltee, "reader", primary.flush());
    let insert = r#"{"action":"I","schema":"public","table":"fees","columns":[{"name":"a","value":"1"},{"name":"b","value":"NaN"}]}"#;
    assert!(
        messages.iter().any(|(_, text)| text == insert),
        "{messages:?}"
    );
}

#[test]
fn bad_options_are_refused_as_the_plugin_refuses_them() {
    let primary = Cluster::builder().wal2json().start();
    let waltee = Waltee::start(&primary);
    let twins = Twins::new(&primary, &waltee, Format::new("wal2json"));
    for options in [
        "include-xid=1",
        "include-pk=2",
        "actions=upsert",
        "add-tables=docket",
        "format-version=x",
    ] {
        let native = format("1", options).refusal(&primary, &twins.native_slot);
        let ours = format("1", options).refusal(&waltee, &twins.slot);
        assert_eq!((ours.code, ours.message), (native.code, native.message));
    }
    for (format, named) in [
        (format("3", ""), "format_version=3"),
        (format("2", "include-default=1"), "\"include-default\""),
    ] {
        let error = format.refusal(&waltee, &twins.slot);
        assert!(error.message.contains(named), "{error}");
    }
}
