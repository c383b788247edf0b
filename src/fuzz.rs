//! What the targets in `fuzz/` run: each parser on arbitrary bytes. None may panic.

use std::hint::black_box;
use std::sync::{Arc, LazyLock};

use bytes::{Bytes, BytesMut};
use tokio_util::sync::CancellationToken;

use crate::catalog::Seed;
use crate::change::{Database, Outcome, sample};
use crate::datum::{
    BinaryForm, Context, Conversion, Encoding, Field, HeapTuple, ObjectKind, ObjectNames, Scalar,
    Shape, Type, TypeLayout,
};
pub use crate::edge::fuzz::link;
use crate::format::{self, Consumer, Lines};
pub use crate::serve::fuzz::sql;
use crate::store::entry::{Begin, Definition, DefinitionId};
use crate::store::{ChangeLog, Entry, LogWriter, Output};
use crate::wal::{
    Action, Cluster, ControlFile, HeapRecord, Lsn, Major, Oid, PAGE_SIZE, Reader, SystemId,
    Timeline, Timestamp, Xid,
};
use crate::wire::{
    Frame, FromReceiver, FromSender, ReplicationCommand, SettingStatement, StartupPacket, scram,
};

fn major(byte: u8) -> Major {
    Major::decoded()
        .nth(usize::from(byte) % Major::decoded().count())
        .unwrap_or(Major::NEWEST)
}

/// The input as pages of WAL, and as records with the right CRC that are replayed over a seed.
pub fn wal(input: &[u8]) {
    let Some((&choice, input)) = input.split_first() else {
        return;
    };
    let Ok(segment_size) = (1_u64 << 20).try_into() else {
        return;
    };
    let cluster = Cluster {
        system_id: SystemId(0),
        major: major(choice),
        segment_size,
    };
    let (mut pages, mut rest) = (Reader::at_page(cluster, Lsn(1 << 20)), input);
    while let Ok(Some(_)) = pages.next(&mut rest) {}
    black_box(ControlFile::parse(input));

    let mut seed = Seed::new(cluster.major, 0, Lsn::ZERO, None);
    let page: Vec<u8> = input.iter().copied().cycle().take(PAGE_SIZE).collect();
    // Each catalog is mapped to file 0, and so is every all-zero reference in a record.
    let map = [0x0059_2717, 2, 1259, 0, 1262, 0]
        .map(u32::to_le_bytes)
        .concat();
    seed.add("global/pg_filenode.map".into(), Some(map));
    seed.add("global/0".into(), Some(page.clone()));
    seed.add("pg_tblspc/0/any/0/0".into(), Some(page));
    black_box(seed.wanted());

    let mut redo = seed.redo();
    for piece in input.split(|&byte| byte == 0xEE) {
        let Some((&[info, manager], payload)) = piece.split_first_chunk() else {
            continue;
        };
        let mut bytes = (24 + payload.len() as u32).to_le_bytes().to_vec();
        bytes.extend([9, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, info, manager, 0, 0]);
        bytes.extend(crc_fast::crc32_iscsi(&[payload, &bytes[..]].concat()).to_le_bytes());
        bytes.extend(payload);
        let mut reader = Reader::at_record(cluster, Lsn((1 << 20) + 40));
        let Ok(Some(record)) = reader.next(&mut &bytes[..]) else {
            continue;
        };
        if let Ok(Action::Xact(end)) = redo.apply(&record) {
            black_box((end.includes(Xid(7)), end.dropped_files().count()));
        }
        let major = cluster.major;
        let rows = (record.body(major)).and_then(|body| HeapRecord::parse(&record, &body, major));
        if let Ok(Some(rows)) = rows {
            black_box((rows.new_tuples().count(), rows.delta().is_some()));
        }
    }
}

/// The input as the choice of a type, and then as a value of it, bare and inside a tuple.
pub fn datum(mut input: &[u8]) {
    struct Names;
    impl ObjectNames for Names {
        fn name(&self, _: ObjectKind, oid: Oid) -> Option<Vec<u8>> {
            oid.0.is_multiple_of(2).then(|| b"a \"name\"".to_vec())
        }
    }
    let Some(&choice) = input.split_off_first() else {
        return;
    };
    let ty = choose_type(&mut input, 0);
    let context = Context {
        major: major(choice),
        names: &Names,
    };
    black_box(ty.print(input, &context, &mut Vec::new()).ok());
    let (text, residue) = input.split_at(input.len() * usize::from(choice) / 255);
    if let Ok(conversion) = Conversion::new(Encoding::UTF8, Encoding::UTF8) {
        let form = binary_form(&ty, usize::from(choice));
        black_box(form.send(text, residue, conversion, &mut Vec::new()).ok());
    }
    if let Ok(tuple) = HeapTuple::from_infomask(input) {
        let mut fields = tuple.fields();
        while let Ok(Some(stored)) = fields.read(ty.layout) {
            black_box(stored.unpack().ok());
        }
    }
}

/// Returns a form that nests as `ty` does, around any scalar that can be sent.
fn binary_form(ty: &Type, choice: usize) -> BinaryForm {
    static SCALARS: LazyLock<Vec<BinaryForm>> = LazyLock::new(|| {
        let literals = include_str!("datum/send/scalar.rs").split('"');
        literals.filter_map(BinaryForm::of_scalar).collect()
    });
    let inner = |ty: &Type| binary_form(ty, choice).into();
    let scalar = || SCALARS[choice % SCALARS.len()].clone();
    match &ty.shape {
        Shape::Scalar(_) | Shape::Enum(_) => scalar(),
        &Shape::Array {
            ref element,
            delimiter,
        } => BinaryForm::Array {
            element_type: Oid(1),
            delimiter,
            element: inner(element),
        },
        Shape::Composite(fields) => BinaryForm::Composite(vec![(Oid(1), scalar()); fields.len()]),
        Shape::Range(bound) => BinaryForm::Range(inner(bound)),
        Shape::Multirange(bound) => BinaryForm::Multirange(inner(bound)),
    }
}

fn choose_type(input: &mut &[u8], depth: usize) -> Type {
    /// Every output function that is known, from the table that knows them.
    static SCALARS: LazyLock<Vec<Scalar>> = LazyLock::new(|| {
        let literals = include_str!("datum/scalar.rs").split('"');
        literals
            .filter_map(|symbol| Scalar::with_output_function(symbol.as_bytes()))
            .collect()
    });
    let mut byte = || input.split_off_first().map_or(0, |&byte| usize::from(byte));
    let (kind, layout) = (byte(), byte());
    let layout = TypeLayout::new(
        [-1, 1, 2, 4, 8, 16, 64, -2][layout % 8],
        b"csid"[layout / 8 % 4],
    );
    let mut inner = || Arc::new(choose_type(input, depth + 1));
    let shape = match kind {
        200.. if depth >= 3 => Shape::Enum([(Oid(1), "filed".into())].into_iter().collect()),
        200..220 => Shape::Array {
            element: inner(),
            delimiter: b',',
        },
        220..230 => Shape::Range(inner()),
        230..240 => Shape::Multirange(inner()),
        240.. => Shape::Composite(vec![
            Field::Live {
                ty: inner(),
                missing: None,
            },
            Field::Dropped(layout),
            Field::Live {
                ty: inner(),
                missing: Some(vec![1; 8]),
            },
        ]),
        _ => Shape::Scalar(SCALARS[kind % SCALARS.len()]),
    };
    Type { layout, shape }
}

/// The input as each thing that a client or a server can send.
pub fn wire(input: &[u8]) {
    black_box(StartupPacket::parse(input).ok());
    black_box(ReplicationCommand::parse(input).ok());
    black_box(SettingStatement::parse(input));
    black_box(FromReceiver::parse(input).ok());
    black_box(FromSender::parse(Bytes::copy_from_slice(input)).ok());
    black_box(scram::Verifier::parse(input));
    black_box(
        openssl::x509::X509::from_der(input)
            .map(|it| crate::wire::tls::end_point(&it))
            .ok(),
    );
    let mut buffer = BytesMut::from(input);
    while let Ok(Some(frame)) = Frame::split(&mut buffer, 1 << 16) {
        black_box(frame.text().ok());
    }
    let mut messages = input.split(|&byte| byte == b'\n');
    let (first, last) = (
        messages.next().unwrap_or_default(),
        messages.next().unwrap_or_default(),
    );
    let binding = Some(&b"binding"[..]);
    for mechanism in scram::Exchange::mechanisms(binding) {
        let verifier = scram::Verifier::decoy(b"secret", b"clerk");
        let response = [
            mechanism.as_bytes(),
            &[0],
            &(first.len() as u32).to_be_bytes(),
            first,
        ]
        .concat();
        if let Ok(exchange) = scram::Exchange::begin(verifier, binding, b"nonce", &response) {
            black_box(exchange.finish(last).ok());
        }
    }
}

/// The input as the entries of a transaction in the change log, which every format then reads.
pub fn change_log(input: &[u8]) {
    let scratch = tempfile::tempdir().expect("a temporary directory");
    let log = ChangeLog::new(scratch.path().to_owned());
    write_transaction(&log, input).expect("room for a small file");
    let options = |plugin| match plugin {
        "pgoutput" => vec![
            ("proto_version", "4"),
            ("publication_names", "p"),
            ("messages", "on"),
        ],
        _ => Vec::new(),
    };
    for plugin in format::PLUGINS {
        let owned = |(name, value): (&str, &str)| (name.to_owned(), Some(value.to_owned()));
        let options: Vec<_> = options(plugin).into_iter().map(owned).collect();
        let mut encoder =
            format::open(plugin, &options, Consumer::new(Major::NEWEST)).expect("valid options");
        let (mut cursor, mut lines) = (log.cursor(Lsn(1)), Lines::default());
        while let Ok(Some(entry)) = cursor.next() {
            let encoded = match entry {
                Entry::Begin(txn) => encoder.begin(txn, &mut lines).map(drop),
                Entry::Event(txn, event) => encoder.event(txn, &event, &mut lines),
                Entry::End(txn) => encoder.end(txn, &mut lines),
            };
            if encoded.is_err() {
                break;
            }
        }
    }
}

fn write_transaction(log: &ChangeLog, entries: &[u8]) -> crate::store::disk::Result<()> {
    let (id, lsn) = (DefinitionId(0), Lsn(1));
    let database = Database {
        oid: Oid(5),
        name: "courts".into(),
        encoding: Encoding::UTF8,
        bytewise_collation: true,
    };
    let table = sample::table(Oid::FIRST_USER.0, "docket", &["number"]);
    let mut writer = LogWriter::create(log, lsn, &CancellationToken::new())?;
    writer.define(&Definition::of_database(DefinitionId(1), &database))?;
    writer.define(&Definition::of_table(id, &table))?;
    writer.begin(Begin {
        lsn,
        end_lsn: lsn + 1,
        first_lsn: lsn,
        xid: Xid(9),
        time: Timestamp(0),
        database: DefinitionId(1),
        origin: None,
        outcome: Outcome::Commit,
    })?;
    writer.append(entries)?;
    writer.end(lsn + 1)?;
    writer.publish(Timeline(1), lsn + 1)
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_parser_panics_on_noise() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            // Small numbers pass more checks of sizes and counts.
            let byte = |_| if rng.bool() { rng.u8(..) } else { rng.u8(..3) };
            let input: Vec<u8> = (0..96).map(byte).collect();
            for target in [
                super::wal,
                super::datum,
                super::wire,
                super::change_log,
                super::link,
                super::sql,
            ] {
                target(&input);
            }
        }
    }
}
