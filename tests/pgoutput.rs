//! pgoutput, its options and publications, against the real one.

use crate::support::*;

fn servers(major: u32) -> (Cluster, Waltee) {
    let primary = Cluster::builder().major(major).start();
    let waltee = Waltee::start(&primary);
    (primary, waltee)
}

/// Runs `workload`, compares each format, and returns the tags of each one's messages.
#[track_caller]
fn compare(
    primary: &Cluster,
    waltee: &Waltee,
    formats: Vec<Format>,
    workload: &str,
) -> Vec<String> {
    let twins = formats
        .into_iter()
        .map(|format| Twins::new(primary, waltee, format));
    let mut twins: Vec<_> = twins.collect();
    primary.script(workload);
    let tags = |twins: &mut Twins| {
        println!("{:?}", twins.format.options);
        twins
            .assert_same()
            .iter()
            .map(|message| char::from(message.data[0]))
            .collect()
    };
    twins.iter_mut().map(tags).collect()
}

fn each(publications: &[&str]) -> Vec<Format> {
    publications
        .iter()
        .map(|names| Format::pgoutput(names))
        .collect()
}

#[test]
fn every_protocol_version_and_option() {
    for major in server_majors() {
        let (primary, waltee) = servers(major);
        primary.sql(r#"CREATE PUBLICATION "All" FOR ALL TABLES"#);
        let version = |version| Format::pgoutput(r#""All""#).option("proto_version", version);
        let mut formats = vec![
            version("1").option("messages", "true"),
            version("2")
                .option("streaming", "on")
                .option("binary", "false"),
            // On 14, pgoutput knows nothing of two phases, whatever the slot says.
            version("1").two_phase(),
        ];
        if major >= 15 {
            formats.push(version("3").option("two_phase", "on"));
        }
        if major >= 16 {
            let parallel = version("4")
                .option("streaming", "parallel")
                .option("messages", "on");
            formats.extend(["none", "any"].map(|origin| parallel.clone().option("origin", origin)));
        }
        let workload = [
            include_str!("formats/workload.sql"),
            include_str!("formats/two_phase.sql"),
        ];
        let tags = compare(&primary, &waltee, formats, &workload.concat());
        assert!(
            "BOIUDTMC".chars().all(|tag| tags[0].contains(tag)),
            "{}",
            tags[0]
        );
        assert_eq!("bPKr".chars().all(|tag| tags[2].contains(tag)), major >= 15);
    }
}

#[test]
fn a_transaction_prepared_before_two_phase_was_turned_on_is_sent_at_its_commit() {
    let (primary, waltee) = servers(NEWEST);
    primary.sql("CREATE TABLE docket (id int); CREATE PUBLICATION p FOR TABLE docket");
    let format = Format::pgoutput("p").option("proto_version", "3");
    let mut twins = Twins::new(&primary, &waltee, format.clone());
    primary.script(
        "BEGIN; INSERT INTO docket VALUES (1); PREPARE TRANSACTION 'kept';
         BEGIN; INSERT INTO docket VALUES (2); PREPARE TRANSACTION 'vacated';
         INSERT INTO docket VALUES (3);",
    );
    twins.assert_same();
    twins.format = format.option("two_phase", "on");
    primary.script("COMMIT PREPARED 'kept'; ROLLBACK PREPARED 'vacated';");
    let tags: Vec<u8> = twins
        .assert_same()
        .iter()
        .map(|message| message.data[0])
        .collect();
    assert_eq!(tags, b"bIPKr");
}

#[test]
fn publications_apply_as_of_each_change() {
    for major in server_majors() {
        let (primary, waltee) = servers(major);
        primary.sql(
            "CREATE TABLE civil (id int PRIMARY KEY); CREATE TABLE traffic (id int PRIMARY KEY);
             CREATE PUBLICATION one FOR TABLE civil;
             CREATE PUBLICATION two FOR TABLE traffic WITH (publish = 'insert');
             CREATE PUBLICATION three FOR TABLE traffic WITH (publish = 'delete, truncate');",
        );
        let work = "INSERT INTO civil VALUES (1); INSERT INTO traffic VALUES (1); UPDATE civil SET id = 2;
                    UPDATE traffic SET id = 2; DELETE FROM civil; DELETE FROM traffic; TRUNCATE civil, traffic;";
        let workload = format!(
            "{work} ALTER PUBLICATION one ADD TABLE traffic; {work}
             BEGIN; {work} ALTER PUBLICATION one DROP TABLE civil; {work}
             ALTER PUBLICATION two SET (publish = 'update'); {work} COMMIT;
             BEGIN; ALTER PUBLICATION two RENAME TO was_two; ALTER PUBLICATION three RENAME TO two;
             ALTER PUBLICATION was_two RENAME TO three; COMMIT; {work}"
        );
        compare(
            &primary,
            &waltee,
            each(&["one", "two", "Two, three"]),
            &workload,
        );
    }
}

#[test]
fn partitions_are_published_as_themselves_or_as_an_ancestor() {
    for major in server_majors() {
        let (primary, waltee) = servers(major);
        primary.sql(
            "CREATE SCHEMA archive;
             CREATE TABLE cases (year int, id int, title text, PRIMARY KEY (year, id)) PARTITION BY LIST (year);
             CREATE TABLE recent PARTITION OF cases FOR VALUES IN (2024);
             CREATE TABLE archive.old (title text, id int NOT NULL, year int NOT NULL) PARTITION BY RANGE (id);
             CREATE TABLE leaf (gone int, id int NOT NULL, title text, year int NOT NULL);
             ALTER TABLE leaf DROP gone;
             ALTER TABLE archive.old ATTACH PARTITION leaf DEFAULT;
             ALTER TABLE cases ATTACH PARTITION archive.old DEFAULT;
             ALTER TABLE leaf REPLICA IDENTITY FULL;
             CREATE PUBLICATION leaves FOR TABLE cases;
             CREATE PUBLICATION root FOR TABLE cases WITH (publish_via_partition_root);
             CREATE PUBLICATION middle FOR TABLE archive.old WITH (publish_via_partition_root);
             CREATE PUBLICATION leaf FOR TABLE leaf WITH (publish_via_partition_root);
             CREATE PUBLICATION everything FOR ALL TABLES WITH (publish_via_partition_root);",
        );
        let mut formats = each(&[
            "leaves",
            "root",
            "middle",
            "leaf",
            "everything",
            "leaf,middle",
            "root,leaves,middle",
        ]);
        if major >= 15 {
            primary.sql(
                "CREATE PUBLICATION by_schema FOR TABLES IN SCHEMA archive;
                 CREATE PUBLICATION schema_root FOR TABLES IN SCHEMA archive WITH (publish_via_partition_root);
                 CREATE PUBLICATION shaped FOR TABLE cases (year, id) WHERE (id > 1)
                     WITH (publish_via_partition_root, publish = 'insert');
                 CREATE PUBLICATION filtered FOR TABLE cases WHERE (id = 2 OR year = 2024), leaf WHERE (id = 1)
                     WITH (publish_via_partition_root);",
            );
            formats.extend(each(&[
                "by_schema",
                "schema_root",
                "shaped",
                "filtered",
                "shaped,leaf",
            ]));
        }
        let work = "INSERT INTO cases VALUES (2024, 1, 'a'), (1999, 1, 'b'), (1999, 2, 'c');
                    UPDATE cases SET id = id + 2; UPDATE cases SET year = 2024 WHERE id = 4;
                    DELETE FROM cases WHERE id = 3; TRUNCATE leaf; TRUNCATE archive.old; TRUNCATE cases;";
        let workload = format!("{work} ALTER TABLE cases ADD fee int DEFAULT 5; {work}");
        compare(&primary, &waltee, formats, &workload);

        // Once 14 has seen a partition, it goes on publishing it after a detach.
        let before = if major >= 15 { work } else { "" };
        let workload = format!(
            "{before} ALTER TABLE cases DETACH PARTITION archive.old;
             INSERT INTO leaf VALUES (7, 'd', 1999); INSERT INTO cases VALUES (2024, 8);"
        );
        compare(
            &primary,
            &waltee,
            each(&["leaves", "root", "everything"]),
            &workload,
        );
    }
}

#[test]
fn column_lists_and_generated_columns() {
    for major in server_majors().into_iter().filter(|&major| major >= 15) {
        let (primary, waltee) = servers(major);
        primary.sql(
            "CREATE TYPE stage AS ENUM ('filed');
             CREATE TABLE docket (id int PRIMARY KEY, stage stage, note text, twice int GENERATED ALWAYS AS (id * 2) STORED);
             CREATE PUBLICATION whole FOR TABLE docket;
             CREATE PUBLICATION narrow FOR TABLE docket (note, id);
             CREATE PUBLICATION also_narrow FOR TABLE docket (id, note);",
        );
        let mut formats = each(&["whole", "narrow", "narrow,also_narrow"]);
        if major >= 18 {
            primary.sql(
                "ALTER TABLE docket ADD thrice int GENERATED ALWAYS AS (id * 3) VIRTUAL;
                 CREATE PUBLICATION stored FOR TABLE docket WITH (publish_generated_columns = stored);
                 CREATE PUBLICATION listed FOR TABLE docket (id, twice);",
            );
            formats.extend(each(&["stored", "listed"]));
        }
        let clash = Twins::new(&primary, &waltee, Format::pgoutput("whole,narrow"));
        let work = "INSERT INTO docket VALUES (1, 'filed', 'n'); UPDATE docket SET id = 2; DELETE FROM docket; TRUNCATE docket;";
        compare(
            &primary,
            &waltee,
            formats,
            &format!("{work} ALTER TABLE docket ADD fee int; {work}"),
        );
        assert_same_refusal(&primary, &waltee, &clash);
    }
}

#[track_caller]
fn assert_same_refusal(primary: &Cluster, waltee: &Waltee, twins: &Twins) {
    let native = twins.format.refusal(primary, &twins.native_slot);
    let ours = twins.format.refusal(waltee, &twins.slot);
    assert_eq!(ours.code, native.code);
    assert!(
        ours.message.starts_with(&native.message),
        "{ours} is not {native}"
    );
}

#[test]
fn a_missing_publication_is_an_error_before_18() {
    for major in server_majors() {
        let (primary, waltee) = servers(major);
        primary.sql("CREATE TABLE docket (id int)");
        let mut twins = Twins::new(&primary, &waltee, Format::pgoutput("late"));
        primary.script("INSERT INTO docket VALUES (1); CREATE PUBLICATION late FOR TABLE docket; INSERT INTO docket VALUES (2);");
        match major {
            ..18 => assert_same_refusal(&primary, &waltee, &twins),
            _ => assert_eq!(twins.assert_same().len(), 3),
        }
    }
}

#[test]
fn bad_options_are_refused_as_native_refuses_them() {
    let (primary, waltee) = servers(NEWEST);
    let mut twins = Twins::new(&primary, &waltee, Format::pgoutput("p"));
    for (name, value) in [
        ("proto_version", "one"),
        ("publication_names", "a b"),
        ("messages", "yes"),
        ("origin", "some"),
        ("streaming", "on"),
        ("streaming", "parallel"),
        ("two_phase", "on"),
    ] {
        twins.format = Format::pgoutput("p").option(name, value);
        assert_same_refusal(&primary, &waltee, &twins);
    }
    for (name, value, cause) in [
        ("proto_version", "5", "proto_version=5"),
        ("mesages", "on", "mesages"),
    ] {
        let error = Format::pgoutput("p")
            .option(name, value)
            .refusal(&waltee, &twins.slot);
        assert!(error.message.contains(cause), "{error}");
    }
}
