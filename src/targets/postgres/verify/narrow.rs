//! Narrowing ranges that differ down to rows, in bounded memory.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use super::digests::DifferingRange;
use super::report::{Finding, RowDifference};
use super::side::{fields, key_of, unescape};
use crate::datum::Encoding;
use crate::names::utf8;

/// What the rows that one pass looks at may take.
const MEMORY: u64 = 48 << 20;
/// What a row takes beside its key and the hashes of its values.
const ROW_OVERHEAD: u64 = 300;
/// Of a row without a key, this much of each value is shown.
const SHOWN: usize = 64;
/// One repair takes at most this many rows that are the same in every column.
const MOST_TWINS: usize = 100_000;

/// The names of the values of a line, of which the first `key_width` are the key.
pub struct LineLayout {
    pub table: String,
    pub columns: Vec<String>,
    pub key_width: usize,
    pub encoding: Encoding,
}

/// One side's rows, by the hash of all their values.
#[derive(Default)]
pub struct Rows(FxHashMap<u128, Twins>);

/// Rows that are the same in every column.
struct Twins {
    count: u64,
    versions: SmallVec<[Box<str>; 1]>,
    /// As in a line. Without a key, it has the start of each value.
    key: Box<[u8]>,
    value_hashes: Box<[u32]>,
}

/// What one pass has found.
#[derive(Default)]
pub struct Differences {
    pub findings: Vec<Finding>,
    pub count: u64,
    /// The versions of the rows that only the source has, and of those that only the target has.
    pub lacking: Vec<Box<str>>,
    pub surplus: Vec<Box<str>>,
}

impl LineLayout {
    /// Takes as many of the ranges as one pass has room for.
    pub fn next_pass<'a>(&self, ranges: &mut &'a [DifferingRange]) -> &'a [DifferingRange] {
        let width = self.columns.len() as u64;
        let size = |it: &DifferingRange| {
            let most = if self.key_width == 0 {
                it.rows * width * (SHOWN as u64 + 4)
            } else {
                u64::MAX
            };
            it.rows * (ROW_OVERHEAD + 4 * width) + it.key_bytes.min(most)
        };
        let mut room = Some(MEMORY);
        let fitting = ranges.iter().take_while(|it| {
            room = room.and_then(|room| room.checked_sub(size(it)));
            room.is_some()
        });
        let (pass, rest) = ranges.split_at(fitting.count().max(1).min(ranges.len()));
        *ranges = rest;
        pass
    }

    pub fn add(&self, rows: &mut Rows, version: &[u8], line: &[u8]) {
        let twins = rows.0.entry(xxh3_128(line)).or_insert_with(|| {
            let cut = |it: &[u8]| {
                it.get(..SHOWN)
                    .filter(|_| it.len() > SHOWN)
                    .map_or(it.to_vec(), |it| [it, b"..."].concat())
            };
            let (key, value_hashes) = match self.key_width {
                0 => (
                    Vec::from_iter(fields(line).map(cut)).join(&b'\t').into(),
                    Box::default(),
                ),
                width => (
                    key_of(line, width).into(),
                    fields(line).map(|it| xxh3_64(it) as u32).collect(),
                ),
            };
            Twins {
                count: 0,
                versions: SmallVec::new(),
                key,
                value_hashes,
            }
        });
        twins.count += 1;
        if twins.versions.len() < MOST_TWINS {
            twins.versions.push(String::from_utf8_lossy(version).into());
        }
    }

    pub fn compare(&self, mut source: Rows, mut target: Rows) -> Differences {
        for (hash, ours) in &mut source.0 {
            if let Some(theirs) = target.0.get_mut(hash) {
                let common = ours.count.min(theirs.count);
                (ours.count, theirs.count) = (ours.count - common, theirs.count - common);
            }
        }
        let left = |rows: Rows| rows.0.into_values().filter(|it| it.count > 0);
        let versions = |it: &mut Twins| {
            std::mem::take(&mut it.versions)
                .into_iter()
                .take(it.count as usize)
        };
        let (mut found, mut extra) = (Differences::default(), FxHashMap::<_, Vec<_>>::default());
        for mut twins in left(target) {
            found.surplus.extend(versions(&mut twins));
            extra.entry(twins.key.clone()).or_default().push(twins);
        }
        for mut twins in left(source) {
            found.lacking.extend(versions(&mut twins));
            found.count += twins.count;
            let other = extra
                .get_mut(&twins.key)
                .and_then(|it| it.first_mut())
                .filter(|it| self.key_width > 0 && it.count > 0);
            found.findings.push(match other {
                None => Finding::Missing(self.describe(&twins, None)),
                Some(other) => {
                    other.count -= 1;
                    Finding::Different(self.describe(&twins, Some(other)))
                }
            });
        }
        for twins in extra.values().flatten().filter(|it| it.count > 0) {
            found.count += twins.count;
            found
                .findings
                .push(Finding::Extra(self.describe(twins, None)));
        }
        found
    }

    fn describe(&self, twins: &Twins, other: Option<&Twins>) -> RowDifference {
        let values =
            fields(&twins.key).map(|it| unescape(it).map(|it| utf8(&it, self.encoding)).into());
        let hashes = twins
            .value_hashes
            .iter()
            .zip(other.iter().flat_map(|it| &it.value_hashes));
        RowDifference {
            table: self.table.clone(),
            key: self.columns.iter().cloned().zip(values).collect(),
            columns: hashes
                .zip(&self.columns)
                .filter(|((a, b), _)| a != b)
                .map(|it| it.1.clone())
                .collect(),
            count: twins.count,
        }
    }
}
