//! Following a single source's sequences, so that the mirror can take over.
//!
//! They are read at the standby, where each stands at or ahead of every value that a committed row
//! has. They are not transactional, and so have no position.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::scope::Scope;
use super::standby::{CopyReader, tables};
use crate::apply::{ApplySession, Params, qualified};
use crate::names::QualifiedName;
use crate::targets::PostgresConfig;
use crate::targets::halt::{Halt, Result};
use crate::targets::worker::Pair;
use crate::upstream::Conninfo;
use crate::wal::{Lsn, Oid};

const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
/// The pause is at least this many times as long as the reading took.
const REST_FACTOR: u32 = 20;
/// Reading a sequence takes a lock, so one statement reads no more than this.
const GROUP: usize = 200;

/// Each sequence with its options, and the table and column that own it.
const SEQUENCES: &str = "SELECT c.oid, n.nspname::text, c.relname::text,
        format('AS %s INCREMENT %s MINVALUE %s MAXVALUE %s START %s %sCYCLE', format_type(seqtypid, -1),
            seqincrement, seqmin, seqmax, seqstart, CASE WHEN NOT seqcycle THEN 'NO ' END),
        tn.nspname::text, t.relname::text, a.attname::text
    FROM pg_sequence JOIN pg_class c ON c.oid = seqrelid JOIN pg_namespace n ON n.oid = c.relnamespace
        LEFT JOIN pg_depend d ON d.classid = 'pg_class'::regclass AND d.objid = c.oid
            AND d.refclassid = 'pg_class'::regclass AND d.refobjsubid > 0 AND d.deptype IN ('a', 'i')
        LEFT JOIN pg_class t ON t.oid = d.refobjid LEFT JOIN pg_namespace tn ON tn.oid = t.relnamespace
        LEFT JOIN pg_attribute a ON a.attrelid = t.oid AND a.attnum = d.refobjsubid
    WHERE c.relpersistence = 'p' ORDER BY c.oid";

/// The sequence that a column owns at the target, or else the one of the given name.
const FIND: &str = "SELECT coalesce((SELECT pg_get_serial_sequence($2, attname) FROM pg_attribute
        WHERE attrelid = to_regclass($2) AND attname = $3), to_regclass($1)::text)";

const SET: &str = "SELECT setval(seqrelid, $2, $4) FROM pg_sequence WHERE seqrelid = $1::text::regclass
    AND ($3 OR coalesce(sign(seqincrement) * sign($2::bigint::numeric - pg_sequence_last_value(seqrelid)) > 0, true))";

/// Its `last_value` and `is_called`.
type SequenceValue = (i64, bool);

pub struct Sequences {
    config: PostgresConfig,
    standby: Conninfo,
    /// How the sequences stood when the target was last given them.
    known: FxHashMap<u32, (Sequence, SequenceValue)>,
    /// How far the standby had replayed then.
    replayed: Option<String>,
    reader: Option<CopyReader>,
}

#[derive(Clone, PartialEq, Eq)]
pub struct Sequence {
    oid: u32,
    pub name: QualifiedName,
    options: String,
    /// The quoted table and the column.
    owner: Option<(String, String)>,
}

/// Returns the sequences of the columns that are in scope, and the others that `tables` lets through.
pub async fn list(standby: &CopyReader, scope: &Scope) -> Result<Vec<Sequence>> {
    let rows = standby.query(SEQUENCES, &[]).await?;
    let listed = if rows.is_empty() {
        Vec::new()
    } else {
        tables(standby, scope).await?
    };
    // A partitioned table's column is in scope if a partition has it.
    let by_name: FxHashMap<_, _> = listed
        .iter()
        .flat_map(|table| table.lineage.iter().map(move |name| (name, table)))
        .collect();
    let sequence = |row: &tokio_postgres::Row| {
        let (oid, name) = (row.get(0), (row.get(1), row.get(2)));
        let owner = match row.get::<_, Option<String>>(6) {
            None => scope
                .selects(Oid(oid), std::slice::from_ref(&name))
                .then_some(None)?,
            Some(column) => {
                let owner: QualifiedName = (row.get(4), row.get(5));
                let table = by_name.get(&owner)?;
                scope
                    .keeps(&scope.names(table.oid, &table.lineage), &column, true)
                    .then(|| Some((qualified(&owner.0, &owner.1), column)))?
            }
        };
        Some(Sequence {
            oid,
            name,
            options: row.get(3),
            owner,
        })
    };
    Ok(rows.iter().filter_map(sequence).collect())
}

impl Sequence {
    pub fn create_sql(&self) -> String {
        format!(
            "CREATE SEQUENCE {} {}",
            qualified(&self.name.0, &self.name.1),
            self.options
        )
    }
}

impl Sequences {
    pub fn new(config: PostgresConfig, standby: Conninfo) -> Self {
        Self {
            config,
            standby,
            known: FxHashMap::default(),
            replayed: None,
            reader: None,
        }
    }

    /// Gives the target what has changed, and returns how long to pause.
    pub async fn follow(&mut self, pair: &Pair) -> Result<Duration> {
        pair.wait_until_streaming(|_| true).await;
        let standby = match self.reader.take() {
            Some(reader) => reader,
            None => CopyReader::open(&self.standby, &pair.config.database).await?,
        };
        let (started, source) = (Instant::now(), &pair.source);
        let replayed = standby
            .query_one("SELECT pg_last_wal_replay_lsn()::text", &[])
            .await?
            .get(0);
        if replayed != self.replayed {
            let (withholding, database) = (
                source.withholding.clone(),
                source.database_oid(&pair.config.database)?,
            );
            let covered = tokio::task::spawn_blocking(move || withholding.cover(Lsn::MAX)).await;
            covered.map_err(Halt::waiting)?.map_err(Halt::waiting)?;
            let sequences = list(
                &standby,
                &Scope::new(&pair.config.filter, &source.redaction, database, Lsn::MAX),
            )
            .await?;
            self.update(&standby, &sequences).await?;
        }
        (self.replayed, self.reader) = (replayed, Some(standby));
        Ok((started.elapsed() * REST_FACTOR).max(SHORTEST_PAUSE))
    }

    /// One sequence that the target refuses does not keep the others back.
    async fn update(&mut self, standby: &CopyReader, sequences: &[Sequence]) -> Result<()> {
        let mut changed = Vec::new();
        for group in sequences.chunks(GROUP) {
            let read = |(n, it): (usize, &Sequence)| {
                format!(
                    "SELECT {n}, last_value, is_called FROM {}",
                    qualified(&it.name.0, &it.name.1)
                )
            };
            let sql = Vec::from_iter(group.iter().enumerate().map(read)).join(" UNION ALL ");
            let values = standby.query(&format!("{sql} ORDER BY 1"), &[]).await?;
            let states = group
                .iter()
                .cloned()
                .zip(values.iter().map(|it| (it.get(1), it.get(2))));
            changed.extend(states.filter(|it| self.known.get(&it.0.oid) != Some(it)));
        }
        self.known
            .retain(|oid, _| sequences.binary_search_by_key(oid, |it| it.oid).is_ok());
        if changed.is_empty() {
            return Ok(());
        }
        let (target, mut outcome) = (ApplySession::open(&self.config.conninfo).await?, Ok(()));
        for (sequence, value) in changed {
            match self.set(&target, &sequence, value).await {
                Ok(()) => _ = self.known.insert(sequence.oid, (sequence, value)),
                failed => outcome = failed,
            }
        }
        outcome
    }

    /// A sequence goes back only if the source's was seen to, and the target is this source's alone.
    async fn set(
        &self,
        target: &ApplySession,
        sequence: &Sequence,
        (value, is_called): SequenceValue,
    ) -> Result<()> {
        let (name, (table, column)) = (
            qualified(&sequence.name.0, &sequence.name.1),
            sequence.owner.clone().unzip(),
        );
        let found: Option<String> = target
            .query_one(FIND, &[&name, &table, &column])
            .await?
            .get(0);
        let known = self.known.get(&sequence.oid);
        match &found {
            None => {
                target.create_schema(&sequence.name.0).await?;
                target.script(&sequence.create_sql()).await?;
            }
            Some(name) if known.is_none_or(|it| it.0.options != sequence.options) => {
                let is_same = format!(
                    "SELECT FROM ({SEQUENCES}) s (oid, schema, name, options) WHERE oid = $1::text::regclass AND options = $2"
                );
                if target.execute(&is_same, &[name, &sequence.options]).await? == 0 {
                    target
                        .script(&format!(
                            "ALTER SEQUENCE {name} {} RESTART",
                            sequence.options
                        ))
                        .await?;
                }
            }
            Some(_) => {}
        }
        let is_exact = known.is_some() && self.config.source_column.is_none();
        let params: &Params = &[&found.unwrap_or(name), &value, &is_exact, &is_called];
        Ok(target.execute(SET, params).await.map(drop)?)
    }
}
