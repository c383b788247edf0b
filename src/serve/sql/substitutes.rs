//! The SQL that stands in for the views and functions of which a server knows only its own.
//!
//! Each is a subquery over settings of the session. waltee fills [`STATE`] and [`ANSWERS`] before
//! the statement, and reads [`CALLS`] afterwards. No right rests on this: SQL that escapes it runs
//! on the server as the same role, and waltee checks that role before it carries out a call.

use std::ops::BitOr;

/// Holds positions, and the rows of each view, as JSON.
pub const STATE: &str = "waltee.state";
/// Collects a JSON object for each call, with the function's name and its arguments.
pub const CALLS: &str = "waltee.calls";
/// Lists the cursor that has the rows of each call that reads a slot.
pub const ANSWERS: &str = "waltee.answers";
/// The settings that a primary would show otherwise than the standby does. Each has a twin whose
/// name starts with [`TWIN_PREFIX`].
pub const TWINNED: [&str; 3] = ["in_hot_standby", "transaction_read_only", "wal_level"];
pub const TWIN_PREFIX: &str = "waltee.";

/// What the substitutes in a statement need of waltee.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Uses(u8);

impl Uses {
    pub const SLOTS: Self = Self(1);
    pub const SESSIONS: Self = Self(1 << 1);
    /// The end of the WAL.
    pub const POSITION: Self = Self(1 << 2);
    /// The position at which a new logical slot starts.
    pub const START: Self = Self(1 << 3);
    pub const CALLS: Self = Self(1 << 4);
    /// The changes in a slot.
    pub const CHANGES: Self = Self(1 << 5);
    pub const TWINS: Self = Self(1 << 6);

    pub fn has(self, any: Self) -> bool {
        self.0 & any.0 != 0
    }

    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }
}

impl BitOr for Uses {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// Returns the subquery for a view.
pub fn view(name: &str) -> Option<(String, Uses)> {
    let listed = || {
        format!(
            "SELECT shown.* FROM jsonb_array_elements({}) AS listed, \
             LATERAL (SELECT (SELECT datname FROM pg_catalog.pg_database WHERE oid = (listed ->> 'datoid')::oid), \
             (SELECT rolname FROM pg_catalog.pg_roles WHERE oid = (listed ->> 'usesysid')::oid)) AS named, \
             jsonb_populate_record(NULL::pg_catalog.{name}, listed || jsonb_build_object(\
             'database', named.datname, 'datname', named.datname, 'usename', named.rolname)) AS shown",
            state(name)
        )
    };
    let (select, uses) = match name {
        "pg_replication_slots" | "pg_stat_replication_slots" => (listed(), Uses::SLOTS),
        "pg_stat_replication" => (listed(), Uses::SESSIONS),
        "pg_stat_activity" => {
            let others = format!(
                "SELECT * FROM pg_catalog.{name} WHERE NOT {} @> jsonb_build_array(jsonb_build_object('pid', pid))",
                state(name)
            );
            (format!("{others} UNION ALL {}", listed()), Uses::SESSIONS)
        }
        "pg_settings" => {
            let select = format!(
                "SELECT shown.* FROM pg_catalog.{name} AS own, jsonb_populate_record(own, jsonb_build_object(\
                 'setting', coalesce(current_setting('{TWIN_PREFIX}' || own.name, true), own.setting))) AS shown"
            );
            (select, Uses::TWINS)
        }
        _ => return None,
    };
    Some((format!("({select})"), uses))
}

/// Returns the value of a function that has no arguments and no effect.
pub fn value(name: &str) -> Option<(String, Uses)> {
    match name {
        "pg_current_wal_lsn" | "pg_current_wal_flush_lsn" | "pg_current_wal_insert_lsn" => {
            Some((position("end"), Uses::POSITION))
        }
        _ => None,
    }
}

/// A function that waltee carries out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Function {
    CreateLogical,
    CreatePhysical,
    CopyLogical,
    CopyPhysical,
    Advance,
    Drop,
    Read { consumes: bool, binary: bool },
    Terminate,
    Cancel,
}

/// The name and the type of a parameter.
pub type Parameter = (&'static str, &'static str);

const SLOT_NAME: Parameter = ("slot_name", "name");
const PLUGIN: Parameter = ("plugin", "name");
const TEMPORARY: Parameter = ("temporary", "bool");
const UPTO_LSN: Parameter = ("upto_lsn", "pg_lsn");
const SOURCE: Parameter = ("src_slot_name", "name");
const COPY: Parameter = ("dst_slot_name", "name");
const PID: Parameter = ("pid", "int4");
/// The only parameter that is `VARIADIC`.
pub const OPTIONS: Parameter = ("options", "text[]");

impl Function {
    pub fn named(name: &str) -> Option<Self> {
        let read = |consumes, binary| Self::Read { consumes, binary };
        Some(match name {
            "pg_create_logical_replication_slot" => Self::CreateLogical,
            "pg_create_physical_replication_slot" => Self::CreatePhysical,
            "pg_copy_logical_replication_slot" => Self::CopyLogical,
            "pg_copy_physical_replication_slot" => Self::CopyPhysical,
            "pg_replication_slot_advance" => Self::Advance,
            "pg_drop_replication_slot" => Self::Drop,
            "pg_logical_slot_peek_changes" => read(false, false),
            "pg_logical_slot_peek_binary_changes" => read(false, true),
            "pg_logical_slot_get_changes" => read(true, false),
            "pg_logical_slot_get_binary_changes" => read(true, true),
            "pg_terminate_backend" => Self::Terminate,
            "pg_cancel_backend" => Self::Cancel,
            _ => return None,
        })
    }

    /// Returns the parameters, and how many of them have no default.
    pub fn signature(self) -> (&'static [Parameter], usize) {
        match self {
            Self::CreateLogical => (
                &[
                    SLOT_NAME,
                    PLUGIN,
                    TEMPORARY,
                    ("twophase", "bool"),
                    ("failover", "bool"),
                ],
                2,
            ),
            Self::CreatePhysical => (&[SLOT_NAME, ("immediately_reserve", "bool"), TEMPORARY], 1),
            Self::CopyLogical => (&[SOURCE, COPY, TEMPORARY, PLUGIN], 2),
            Self::CopyPhysical => (&[SOURCE, COPY, TEMPORARY], 2),
            Self::Advance => (&[SLOT_NAME, UPTO_LSN], 2),
            Self::Drop => (&[SLOT_NAME], 1),
            Self::Read { .. } => (
                &[SLOT_NAME, UPTO_LSN, ("upto_nchanges", "int4"), OPTIONS],
                3,
            ),
            Self::Terminate => (&[PID, ("timeout", "int8")], 1),
            Self::Cancel => (&[PID], 1),
        }
    }

    pub fn uses(self) -> Uses {
        Uses::CALLS
            | match self {
                Self::CreateLogical => Uses::START,
                Self::CopyLogical | Self::CopyPhysical => Uses::SLOTS,
                Self::Advance => Uses::POSITION,
                Self::Read { .. } => Uses::CHANGES | Uses::POSITION,
                Self::Terminate | Self::Cancel => Uses::SESSIONS,
                Self::CreatePhysical | Self::Drop => Uses::CALLS,
            }
    }

    pub fn returns_record(self) -> bool {
        !matches!(self, Self::Drop | Self::Terminate | Self::Cancel)
    }

    /// Returns a subquery with the rows of a call, as the text before its arguments and the text
    /// after them. Each argument goes in between as `, 'parameter', value`. `site` tells the call
    /// from others with the same arguments.
    pub fn subquery(self, name: &str, site: usize) -> (String, String) {
        let before = format!(
            "(SELECT call, set_config('{CALLS}', current_setting('{CALLS}') || call::text, false) \
             FROM (SELECT jsonb_build_object('function', '{name}', 'site', {site}"
        );
        let after = ") AS call OFFSET 0) AS given OFFSET 0) AS recorded";
        let slot = |parameter: Parameter, column: &str, lsn: String| {
            format!(
                "(call ->> '{}')::name AS slot_name, {lsn} AS {column}",
                parameter.0
            )
        };
        let columns = match self {
            Self::Read { binary, .. } => return changes(&before, after, binary),
            Self::CreateLogical => slot(SLOT_NAME, "lsn", position("start")),
            Self::CreatePhysical => {
                let oldest = position("oldest");
                let lsn =
                    format!("CASE WHEN call -> 'immediately_reserve' = 'true' THEN {oldest} END");
                slot(SLOT_NAME, "lsn", lsn)
            }
            Self::CopyLogical | Self::CopyPhysical => {
                let lsn = format!(
                    "(SELECT (listed ->> 'confirmed_flush_lsn')::pg_lsn FROM jsonb_array_elements({}) AS listed \
                     WHERE listed -> 'slot_name' = call -> 'src_slot_name')",
                    state("pg_replication_slots")
                );
                slot(COPY, "lsn", lsn)
            }
            Self::Advance => {
                let lsn = format!("least((call ->> 'upto_lsn')::pg_lsn, {})", position("end"));
                slot(SLOT_NAME, "end_lsn", lsn)
            }
            Self::Drop => format!("pg_sleep(0) AS {name}"),
            // The server signals the backend that a session has there, and any that is not a session's.
            Self::Terminate | Self::Cancel => {
                let backend = format!("{} -> (call ->> 'pid')", state("backends"));
                let timeout = match self {
                    Self::Terminate => ", coalesce((call -> 'timeout')::int8, 0)",
                    _ => "",
                };
                format!(
                    "CASE WHEN {backend} = 'null' THEN true \
                     ELSE pg_catalog.{name}(coalesce({backend}, call -> 'pid')::int4{timeout}) END AS {name}"
                )
            }
        };
        // These functions are strict.
        let after = format!("{after} WHERE jsonb_strip_nulls(call) = call OFFSET 0)");
        (format!("(SELECT {columns} FROM {before}"), after)
    }
}

/// Returns the subquery of a call that reads a slot. Its rows are in a cursor that `changes` has
/// filled, which SQL can read only as XML. Like a function's, they are kept for a rescan.
fn changes(before: &str, after: &str, binary: bool) -> (String, String) {
    let data = "decode(split_part(line, ',', 3), 'base64')";
    let data = match binary {
        true => data.to_owned(),
        false => format!("convert_from({data}, encoding) COLLATE \"default\""),
    };
    let batch = "cursor_to_xml((answer ->> 'cursor')::refcursor, 1, false, true, '')::text";
    let before = format!(
        "(WITH changes AS MATERIALIZED (\
         SELECT split_part(line, ',', 1)::pg_lsn AS lsn, split_part(line, ',', 2)::xid AS xid, {data} AS data \
         FROM (SELECT (answer ->> 'encoding')::name AS encoding, \
         string_to_table(split_part(split_part({batch}, '<batch>', 2), '<', 1), ' ') AS line \
         FROM (SELECT answer, generate_series(1, (answer -> 'batches')::int4) \
         FROM (SELECT (SELECT listed FROM jsonb_array_elements(current_setting('{ANSWERS}')::jsonb) AS listed \
         WHERE listed -> 'call' = call) AS answer FROM {before}"
    );
    let after =
        format!("{after} OFFSET 0) AS answered) AS batches) AS lines) SELECT * FROM changes)");
    (before, after)
}

fn state(key: &str) -> String {
    format!("(SELECT current_setting('{STATE}')::jsonb -> '{key}')")
}

fn position(key: &str) -> String {
    format!("(current_setting('{STATE}')::jsonb ->> '{key}')::pg_lsn")
}
