//! Decoding with no server: recordings, the committed ones included, and archives.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use tempfile::TempDir;

use crate::support::*;

const WORKLOAD: &str = include_str!("../fixtures/workload.sql");

fn fixture(major: u32) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("fixtures/{major}"))
}

#[test]
fn the_fixtures_of_every_major_replay_as_native_decoding() {
    for major in MAJORS {
        assert_replays(&fixture(major));
    }
}

/// With `WALTEE_REMAKE_FIXTURES`, the new recordings take the place of the committed ones.
#[test]
fn a_new_recording_replays_as_native_decoding() {
    for major in majors() {
        let primary = Cluster::builder().major(major).start();
        let new = scratch();
        record(&primary, &new.path().join("recording"), || {
            format().create_slot(&primary, "native");
            primary.script(WORKLOAD);
        });
        fs::write(new.path().join("native.txt"), native_output(&primary)).unwrap();
        drop(primary);
        assert_replays(new.path());

        if env::var_os("WALTEE_REMAKE_FIXTURES").is_some() {
            if fixture(major).exists() {
                fs::remove_dir_all(fixture(major)).unwrap();
            }
            copy_tree(new.path(), &fixture(major), &|_| {});
        }
    }
}

/// More tables than a replay keeps the definitions of, and a transaction that spills.
#[test]
fn a_long_recording_replays_whole_and_stops_quietly_when_its_reader_leaves() {
    let primary = Cluster::builder().start();
    let new = scratch();
    record(&primary, &new.path().join("recording"), || {
        format().create_slot(&primary, "native");
        primary.script(
            "CREATE TABLE docket (id int, scan bytea);
             DO $$ BEGIN FOR n IN 1..4200 LOOP
                 EXECUTE format('ALTER TABLE docket ALTER id %s NOT NULL',
                                (ARRAY['SET', 'DROP'])[n % 2 + 1]);
                 INSERT INTO docket VALUES (n);
                 COMMIT;
             END LOOP; END $$;
             INSERT INTO docket SELECT n, repeat(md5(n::text), n % 50)::bytea
             FROM generate_series(1, 3000) n;
             TRUNCATE docket",
        );
    });
    fs::write(new.path().join("native.txt"), native_output(&primary)).unwrap();
    assert_replays(new.path());

    let mut command = replay();
    command.arg(new.path().join("recording"));
    let mut child = (command
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn())
    .unwrap();
    child
        .stdout
        .take()
        .unwrap()
        .read_exact(&mut [0; 100])
        .unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(
        output.status.success() && output.stderr.is_empty(),
        "{output:?}"
    );
}

#[test]
fn a_recording_waits_for_a_checkpoint_that_it_can_start_from() {
    let primary = Cluster::builder()
        .setting("full_page_writes", "off")
        .start();
    primary.sql("CHECKPOINT");
    primary.set("full_page_writes", "on");
    let output = scratch();
    let mut command = waltee_command();
    command.args(["record", "--primary", &primary.conninfo(), "--output"]);
    let recorder = Process::spawn(command.arg(output.path()));
    recorder.wait_for_log("waiting for the next checkpoint");
    wait_until("the recording to start", || {
        primary.sql("CHECKPOINT");
        recorder.log().contains("recording from")
    });
}

#[test]
fn replay_prints_json_lines_by_default() {
    let output = run(replay().arg(fixture(NEWEST).join("recording")));
    for line in output.lines() {
        serde_json::from_str::<serde_json::Value>(line).expect(line);
    }
    assert!(output.contains(r#""2031-SC-0007""#));
}

#[test]
fn replay_reads_names_as_the_configuration_does() {
    let with = |flags: [&str; 2]| {
        let mut command = replay();
        command.arg(fixture(NEWEST).join("recording")).args(flags);
        command
    };
    let all = run(&mut with(["--database", "\"postgres\""]));
    let without = run(&mut with(["--exclude", "\"public\".\"filings\".details"]));
    assert!(all.contains("sealed") && !without.contains("sealed") && without.contains("whereas"));
    for (flags, complaint) in [
        (["--database", "POSTGRES"], "write it as postgres"),
        (["--exclude", "filings"], "\"public.sealed\""),
        (["--exclude", "public.fil*"], "list each name"),
    ] {
        let refusal = run_failing(&mut with(flags));
        assert!(refusal.contains(complaint), "{refusal}");
    }
}

#[test]
fn a_damaged_recording_is_refused_by_file() {
    let original = fixture(NEWEST).join("recording");
    let files = files_under(&original);
    assert!(!files.is_empty());
    for file in files {
        let copy = scratch();
        let recording = copy.path().join("recording");
        copy_tree(&original, &recording, &|_| {});
        let damaged = recording.join(file.strip_prefix(&original).unwrap());
        let middle = fs::metadata(&damaged).unwrap().len() / 2;
        flip_byte(&damaged, middle);

        let complaint = run_failing(replay().arg(&recording));
        let name = damaged.file_name().unwrap().to_str().unwrap();
        assert!(complaint.contains(name), "{name}: {complaint}");
    }
}

#[test]
fn a_base_backup_and_its_archive_replay_as_native_decoding() {
    for major in majors() {
        let archive = Archive::new(major);
        assert_same_lines(&archive.native, &run(&mut archive.replay()));
    }
}

#[test]
fn a_missing_segment_is_named() {
    let archive = Archive::new(NEWEST);
    fs::remove_file(archive.files.path().join("wal").join(&archive.middle)).unwrap();
    let complaint = run_failing(&mut archive.replay());
    assert!(complaint.contains(&archive.middle), "{complaint}");

    let files = files_under(&archive.files.path().join("wal"));
    files.iter().for_each(|file| fs::remove_file(file).unwrap());
    assert!(run_failing(&mut archive.replay()).contains("holds no WAL"));
}

#[test]
fn a_last_segment_that_is_cut_short_or_compressed_does_not_pass_for_the_end() {
    let archive = Archive::new(NEWEST);
    let files = files_under(&archive.files.path().join("wal"));
    let last = files.iter().max().unwrap();
    let name = last.file_name().unwrap().to_str().unwrap();
    fs::write(last, &fs::read(last).unwrap()[..100]).unwrap();
    assert!(run_failing(&mut archive.replay()).contains(name));
    fs::rename(last, last.with_extension("gz")).unwrap();
    assert!(run_failing(&mut archive.replay()).contains(name));
    fs::rename(last.with_extension("gz"), last.with_extension("partial")).unwrap();
    run(&mut archive.replay());
}

/// What is left of a cluster: a plain base backup, and the WAL archived since before it.
struct Archive {
    files: TempDir,
    native: String,
    /// A segment with changes before and after it.
    middle: String,
}

impl Archive {
    fn new(major: u32) -> Self {
        let primary = (Cluster::builder().major(major).initdb("--wal-segsize=1"))
            .setting("archive_mode", "on")
            .setting("full_page_writes", "off")
            .start();
        let wal = primary.directory("archive");
        primary.set("archive_command", &format!("cp %p '{}'", wal.display()));
        let vault = primary.directory("vault").display().to_string();
        primary.sql(&format!("CREATE TABLESPACE vault LOCATION '{vault}'"));
        primary.sql("CREATE TABLE docket (id int PRIMARY KEY) TABLESPACE vault");

        // The backup ends amid the rewrite of a catalog.
        let mut rewriting = primary.connect();
        rewriting.sql("BEGIN; CLUSTER pg_enum USING pg_enum_oid_index");
        let files = scratch();
        let mut backup = primary.program("pg_basebackup");
        backup.args(["--checkpoint=fast", "--no-sync", "--wal-method=none"]);
        backup.arg(format!("-T{vault}={}/vault", files.path().display()));
        run(backup.arg("--pgdata").arg(files.path().join("backup")));
        rewriting.sql("COMMIT");

        format().create_slot(&primary, "native");
        let switch = || primary.value("SELECT pg_walfile_name(pg_switch_wal())");
        primary.script(WORKLOAD);
        switch();
        primary.sql("INSERT INTO docket VALUES (1)");
        let middle = switch();
        primary.sql("INSERT INTO docket VALUES (2)");
        let archived = format!(
            "SELECT last_archived_wal >= '{}' FROM pg_stat_archiver",
            switch()
        );
        primary.wait_for_value(&archived, "t");
        copy_tree(&wal, &files.path().join("wal"), &|_| {});

        Self {
            files,
            native: native_output(&primary),
            middle,
        }
    }

    fn replay(&self) -> Command {
        let mut command = replay();
        command.current_dir(&self.files).args(format().flags());
        command.args(["--backup=backup", "--wal=wal"]);
        command
    }
}

fn format() -> Format {
    Format::test_decoding().option("skip-empty-xacts", "on")
}

fn replay() -> Command {
    let mut command = waltee_command();
    command.arg("replay");
    command
}

/// What `pg_recvlogical` would print from the slot `native`.
fn native_output(primary: &Cluster) -> String {
    let units = (format().parameter("search_path", ""))
        .read(primary, "native", Lsn(0))
        .until(primary.flush());
    let messages = units.iter().flat_map(|unit| &unit.messages);
    messages.map(|message| message.text() + "\n").collect()
}

#[track_caller]
fn assert_replays(fixture: &Path) {
    let native = fs::read_to_string(fixture.join("native.txt")).unwrap();
    let output = run(replay()
        .arg(fixture.join("recording"))
        .args(format().flags()));
    assert_same_lines(&native, &output);
}

#[track_caller]
fn assert_same_lines(native: &str, waltee: &str) {
    assert!(native.contains("TRUNCATE"), "the workload did not finish");
    for (theirs, ours) in native.lines().zip(waltee.lines()) {
        assert!(ours == theirs, "\nnative: {theirs}\nwaltee: {ours}");
    }
    assert_eq!(waltee.len(), native.len(), "one output ends early");
}
