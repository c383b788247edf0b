//! A type that waltee cannot print stops only those who need it, and each remedy lets them resume.

use crate::support::*;

#[test]
fn each_remedy_resumes_the_stream_where_it_stopped() {
    let primary = Cluster::builder().major(NEWEST).start();
    primary.sql(
        "CREATE EXTENSION seg;
         CREATE TABLE docket (id int PRIMARY KEY);
         CREATE TABLE plats (id int PRIMARY KEY, extent seg, note text) PARTITION BY LIST (id);
         CREATE TABLE plats_1 PARTITION OF plats DEFAULT;
         CREATE PUBLICATION everything FOR ALL TABLES WITH (publish_via_partition_root);
         CREATE PUBLICATION other_table FOR TABLE docket;
         CREATE PUBLICATION other_columns FOR TABLE plats_1 (id, note);
         CREATE PUBLICATION root_columns FOR TABLE plats (id, note), docket WITH (publish_via_partition_root);",
    );
    let mut waltee = Waltee::start(&primary);
    let mut unaffected = ["other_table", "other_columns"]
        .map(|name| Twins::new(&primary, &waltee, Format::pgoutput(name)));
    let narrow = Twins::new(&primary, &waltee, Format::pgoutput("root_columns"));
    let [pgoutput, text, wal2json, json] = [
        Format::pgoutput("everything"),
        Format::new("test_decoding"),
        Format::new("wal2json"),
        Format::new("waltee"),
    ];
    for format in [&pgoutput, &text, &wal2json, &json] {
        format.create_slot(&waltee, &format.plugin);
    }
    primary.script(
        "INSERT INTO plats VALUES (1, NULL, 'no value, no error');
         INSERT INTO plats VALUES (2, '1..2', 'lot'); UPDATE plats SET id = 3 WHERE id = 2; DELETE FROM plats WHERE id = 3;
         TRUNCATE plats, docket; INSERT INTO docket VALUES (1);",
    );
    let end = primary.flush();

    for twins in &mut unaffected {
        twins.assert_same();
    }
    for format in [&pgoutput, &text, &wal2json, &json] {
        let error = format.refusal(&waltee, &format.plugin);
        for part in [
            "column \"extent\" of table public.plats_1 at 0/",
            "type public.seg",
            "`exclude`",
            "`hex_types`",
        ] {
            assert!(error.message.contains(part), "{error}");
        }
    }

    let changes = |waltee: &Waltee| {
        let units = text.read(waltee, "test_decoding", Lsn(0)).until(end);
        let lines = units
            .iter()
            .flat_map(|unit| &unit.messages)
            .map(Message::text);
        lines
            .filter(|line| line.starts_with("table"))
            .collect::<Vec<_>>()
    };
    waltee.set("hex_types", vec!["seg"]);
    waltee.restart();
    // Two floats, then the count of significant digits of each, then two unset flags.
    let insert = r"table public.plats_1: INSERT: id[integer]:2 extent[seg]:'\x0000803f0000004001010000' note[text]:'lot'";
    assert_eq!(changes(&waltee)[1], insert);

    waltee.set("hex_types", Vec::<&str>::new());
    waltee.set("exclude", vec!["public.plats.extent"]);
    waltee.restart();
    assert_eq!(
        changes(&waltee)[1],
        "table public.plats_1: INSERT: id[integer]:2 note[text]:'lot'"
    );
    assert_eq!(
        pgoutput.read(&waltee, "pgoutput", Lsn(0)).until(end),
        narrow.read_native().until(end)
    );

    waltee.set("exclude", vec!["public.plats"]);
    waltee.restart();
    assert_eq!(
        changes(&waltee),
        [
            "table public.docket: TRUNCATE: (no-flags)",
            "table public.docket: INSERT: id[integer]:1"
        ]
    );
}
