use std::os::unix::fs::FileExt;

use tokio_util::sync::CancellationToken;

use super::*;
use crate::change::{Change, Database, Outcome};
use crate::datum::Encoding;
use crate::store::entry::{self, Begin, Definition, DefinitionId, Stamp};
use crate::wal::{Major, Oid, Timestamp, Xid};

const FIRST: Timeline = Timeline(1);

struct Scene {
    _root: tempfile::TempDir,
    log: ChangeLog,
    stop: CancellationToken,
}

impl Scene {
    fn new() -> (Self, LogWriter) {
        let root = tempfile::tempdir().unwrap();
        let log = ChangeLog::new(root.path().join("log"));
        let stop = CancellationToken::new();
        let mut writer = LogWriter::create(&log, Lsn(100), &stop).unwrap();
        writer.fit(0);
        (
            Self {
                _root: root,
                log,
                stop,
            },
            writer,
        )
    }
}

/// Appends and publishes a transaction from `lsn` to `lsn + 10`, with messages of 50 kB.
fn commit(writer: &mut LogWriter, lsn: u64, messages: usize) {
    commit_with(writer, lsn, messages, |writer, events| {
        writer.append(events)
    });
}

/// Does the same, but has all messages except the last come from a spill file.
fn commit_spilled(scene: &Scene, writer: &mut LogWriter, lsn: u64, messages: usize) {
    commit_with(writer, lsn, messages, |writer, events| {
        let spill = Spill::open(scene.log.0.dir.with_file_name("spill"), &scene.stop)?;
        let (spilled, last) = events.split_at(events.len() / messages * (messages - 1));
        let mut file = spill.writer(Lsn(1), None)?;
        file.append(spilled)?;
        writer.append_spilled(Lsn(lsn), &spill, file.spilled())?;
        writer.append(last)
    });
}

fn commit_with(
    writer: &mut LogWriter,
    lsn: u64,
    messages: usize,
    append: impl FnOnce(&mut LogWriter, &[u8]) -> disk::Result<()>,
) {
    let database = Database {
        oid: Oid(5),
        name: "courts".into(),
        encoding: Encoding::UTF8,
        bytewise_collation: true,
    };
    let (lsn, xid) = (Lsn(lsn), Xid(lsn as u32));
    writer
        .define(&Definition::of_database(DefinitionId(1), &database))
        .unwrap();
    writer
        .begin(Begin {
            lsn,
            end_lsn: lsn + 10,
            first_lsn: lsn,
            xid,
            time: Timestamp(0),
            database: DefinitionId(1),
            origin: None,
            outcome: Outcome::Commit,
        })
        .unwrap();
    let mut events = Vec::new();
    for number in 0..messages {
        let stamp = Stamp {
            lsn,
            xid,
            origin: 0,
        };
        entry::write_message(
            &mut events,
            stamp,
            number.to_string().as_bytes(),
            &[7; 50_000],
        );
    }
    append(writer, &events).unwrap();
    writer.end(lsn + 10).unwrap();
    writer.publish(FIRST, lsn + 20).unwrap();
}

/// Up to `limit` entries, as `(LSN`, each message's prefix, and `)`.
fn read(cursor: &mut Cursor, limit: usize) -> Result<String, CursorError> {
    let mut seen = Vec::new();
    while seen.len() < limit {
        seen.push(match cursor.next()? {
            Some(Entry::Begin(transaction)) => format!("({}", transaction.lsn.0),
            Some(Entry::Event(_, event)) => match event.change {
                Change::Message { prefix, .. } => String::from_utf8_lossy(prefix).into(),
                other => panic!("{other:?}"),
            },
            Some(Entry::End(_)) => ")".into(),
            None => break,
        });
    }
    Ok(seen.join(" "))
}

#[test]
fn a_cursor_starts_anywhere_and_follows_across_files() {
    let (scene, mut writer) = Scene::new();
    for lsn in [100, 200, 300] {
        commit(&mut writer, lsn, 2);
    }
    let mut cursor = scene.log.cursor(Lsn(101));
    assert_eq!(read(&mut cursor, 99).unwrap(), "(200 0 1 ) (300 0 1 )");
    assert_eq!(cursor.position(), Lsn(320));
    commit(&mut writer, 400, 1);
    assert_eq!(read(&mut cursor, 99).unwrap(), "(400 0 )");

    scene.log.trim(Lsn(300)).unwrap();
    assert_eq!(scene.log.start(), Some(Lsn(210)));
    let trimmed = read(&mut scene.log.cursor(Lsn(200)), 99);
    assert!(
        matches!(trimmed, Err(CursorError::Trimmed { .. })),
        "{trimmed:?}"
    );
}

#[test]
fn recovery_drops_what_followed_the_mark() {
    let (scene, mut writer) = Scene::new();
    commit(&mut writer, 100, 1);
    let mark = writer.sync().unwrap();
    commit(&mut writer, 200, 5);
    commit(&mut writer, 300, 1);
    let mut writer = LogWriter::recover(&scene.log, mark, Lsn(120), &scene.stop).unwrap();
    commit(&mut writer, 250, 1);
    assert_eq!(
        read(&mut scene.log.cursor(Lsn(100)), 99).unwrap(),
        "(100 0 ) (250 0 )"
    );
}

#[test]
fn a_fork_stops_only_the_cursors_beyond_it_and_keeps_the_orphans() {
    let (scene, mut writer) = Scene::new();
    let mark = writer.sync().unwrap();
    commit(&mut writer, 100, 5);
    commit(&mut writer, 200, 1);
    let (mut behind, mut beyond) = (scene.log.cursor(Lsn(100)), scene.log.cursor(Lsn(100)));
    assert_eq!(read(&mut behind, 3).unwrap(), "(100 0 1");
    read(&mut beyond, 99).unwrap();

    let fork = writer
        .abandon(Timeline(2), Lsn(150), Major::NEWEST)
        .unwrap();
    assert_eq!(read(&mut behind, 99).unwrap(), "");
    let mut writer = LogWriter::recover(&scene.log, mark, Lsn(100), &scene.stop).unwrap();
    commit(&mut writer, 100, 5);
    commit(&mut writer, 160, 1);

    assert_eq!(read(&mut behind, 99).unwrap(), "2 3 4 ) (160 0 )");
    assert!(matches!(
        read(&mut beyond, 99),
        Err(CursorError::Forked { at: Lsn(150) })
    ));
    assert_eq!(fork.orphans[0].first, [(Lsn(200), Xid(200))]);
    assert_eq!(
        read(&mut fork.cursor_on(&fork.log().unwrap()), 99).unwrap(),
        "(200 0 )"
    );
    assert_eq!(scene.log.forks(), [fork]);
}

#[test]
fn what_is_cut_back_is_not_salvaged_later() {
    for (limit, kept) in [(150, "(100 0 )"), (50, "")] {
        let (scene, mut writer) = Scene::new();
        commit(&mut writer, 100, 1);
        commit(&mut writer, 200, 5);
        LogWriter::cut_back(&scene.log, Lsn(limit), &scene.stop).unwrap();
        LogWriter::salvage(&scene.log, Lsn::MAX, &scene.stop).unwrap();
        assert_eq!(read(&mut scene.log.cursor(Lsn(100)), 99).unwrap(), kept);
    }
}

#[test]
fn damage_is_reported_by_file_and_offset_and_salvage_keeps_what_precedes_it() {
    let (scene, mut writer) = Scene::new();
    commit(&mut writer, 100, 1);
    let path = scene.log.path(Lsn(100));
    let second = path.metadata().unwrap().len();
    commit(&mut writer, 200, 1);
    disk::open(&path)
        .unwrap()
        .write_all_at(b"x", 70_000)
        .unwrap();
    let error = read(&mut scene.log.cursor(Lsn(100)), 99)
        .unwrap_err()
        .to_string();
    assert!(
        error.contains(&format!(
            "0000000000000064.log is damaged at offset {second}:"
        )),
        "{error}"
    );

    LogWriter::salvage(&scene.log, Lsn::MAX, &scene.stop)
        .unwrap()
        .unwrap();
    assert_eq!(
        read(&mut scene.log.cursor(Lsn(100)), 99).unwrap(),
        "(100 0 )"
    );
}

#[test]
fn a_linked_spill_file_is_read_counted_and_trimmed_with_its_transaction() {
    let (scene, mut writer) = Scene::new();
    commit_spilled(&scene, &mut writer, 100, 6);
    commit_spilled(&scene, &mut writer, 200, 2);
    commit(&mut writer, 300, 1);
    let all = "(100 0 1 2 3 4 5 ) (200 0 1 ) (300 0 )";
    for early_context in [false, true] {
        let extras = Extras {
            early_context,
            ..Extras::default()
        };
        let read_from = |lsn| read(&mut scene.log.cursor(Lsn(lsn)).with(extras), 99).unwrap();
        assert_eq!([read_from(100), read_from(201)], [all, "(300 0 )"]);
    }
    let linked = || Vec::from_iter(scene.log.0.spills.list().unwrap().into_keys());
    assert_eq!(linked(), [Lsn(100), Lsn(200)]);
    assert_eq!(scene.log.size_from(Lsn(100)), disk::size(&scene.log.0.dir));

    let mut overtaken = scene.log.cursor(Lsn(100));
    assert_eq!(read(&mut overtaken, 1).unwrap(), "(100");
    scene.log.trim(Lsn(200)).unwrap();
    assert_eq!(linked(), [Lsn(200)]);
    let trimmed = read(&mut overtaken, 99);
    assert!(matches!(trimmed, Err(CursorError::Trimmed { .. })));
}

#[test]
fn a_transaction_whose_linked_file_is_cut_short_is_not_salvaged() {
    let (scene, mut writer) = Scene::new();
    commit_spilled(&scene, &mut writer, 100, 6);
    drop(writer);
    let spill = std::fs::File::options()
        .write(true)
        .open(scene.log.0.spills.path(Lsn(100)));
    spill.unwrap().set_len(100).unwrap();
    for later in list_files(&scene.log.0.dir).unwrap().into_keys().skip(1) {
        disk::remove(&scene.log.path(later)).unwrap();
    }
    let (inspected, defect) = ChangeLog::inspect(scene.log.0.dir.clone()).unwrap();
    assert!(defect.is_some());
    assert_eq!(read(&mut inspected.cursor(Lsn(100)), 99).unwrap(), "");
    let salvaged = LogWriter::salvage(&scene.log, Lsn(500), &scene.stop);
    commit(&mut salvaged.unwrap().unwrap(), 500, 1);
    assert_eq!(
        read(&mut scene.log.cursor(Lsn(100)), 99).unwrap(),
        "(500 0 )"
    );
}

#[test]
fn a_fork_keeps_a_linked_spill_file_among_the_orphans_alone() {
    let (scene, mut writer) = Scene::new();
    let mark = writer.sync().unwrap();
    commit_spilled(&scene, &mut writer, 100, 6);
    commit_spilled(&scene, &mut writer, 200, 3);
    let mut behind = scene.log.cursor(Lsn(100));
    assert_eq!(read(&mut behind, 3).unwrap(), "(100 0 1");

    let fork = (writer.abandon(Timeline(2), Lsn(150), Major::NEWEST)).unwrap();
    let mut writer = LogWriter::recover(&scene.log, mark, Lsn(100), &scene.stop).unwrap();
    assert!(scene.log.0.spills.list().unwrap().is_empty());
    commit(&mut writer, 100, 6);
    assert_eq!(read(&mut behind, 99).unwrap(), "2 3 4 5 )");
    let orphans = read(&mut fork.cursor_on(&fork.log().unwrap()), 99);
    assert_eq!(orphans.unwrap(), "(200 0 1 2 )");
}
