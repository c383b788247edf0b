//! What waltee has to know of a client's SQL.

use std::borrow::Cow;

use super::duplicates::Duplicate;
use super::prepared::{Naming, key};
use super::rewrite::{self, Edits};
use super::substitutes::{TWIN_PREFIX, TWINNED, Uses};
use super::tokens::Tokens;
use crate::wire::{Dialect, SqlError, SqlState};

/// The statements of one query, and the results that waltee gives itself, are held until it ends.
const MAX_STATEMENTS: usize = 1000;

/// Statements that do not depend on how far the standby has come.
const READING_NOTHING: &str = "begin start commit end rollback abort savepoint release set reset show fetch move close deallocate discard";
/// Others that leave a transaction without a snapshot.
const SNAPSHOTLESS: &str = "lock listen unlisten notify checkpoint";
/// Statements that run the queries in them. Others, such as CREATE VIEW, would store a substitute.
const QUERIES: &str =
    "select with values table copy explain prepare declare execute insert update delete merge";
/// What a standby is sure to refuse. It is left to refuse the rest itself.
const WRITING: &str = "insert update delete merge truncate create alter drop grant revoke comment refresh reindex cluster repack vacuum analyze analyse import reassign security listen notify";
const WRITING_FUNCTIONS: &str = "pg_logical_emit_message pg_notify nextval currval lastval setval";
const ASSIGNING_XIDS: &str = "txid_current pg_current_xact_id";
/// What speaks of the processes on one server, or takes a lock there for the session.
const OF_THE_STANDBY: &str = "pg_backend_pid pg_locks pg_stat_activity pg_terminate_backend pg_cancel_backend \
    pg_stat_get_activity pg_stat_get_backend_pid pg_stat_ssl pg_stat_gssapi pg_blocking_pids \
    pg_advisory_lock pg_advisory_lock_shared pg_try_advisory_lock pg_try_advisory_lock_shared \
    pg_advisory_unlock pg_advisory_unlock_shared pg_advisory_unlock_all";
/// Parts of the names of functions that, in a block of code, would act on the primary's own slots
/// and processes.
const NEVER_IN_CODE: [&str; 4] = [
    "_replication_slot",
    "pg_logical_slot_",
    "pg_terminate_backend",
    "pg_cancel_backend",
];

/// What decides how a session's SQL is read.
#[derive(Default)]
pub struct Context<'a> {
    pub dialect: Dialect,
    /// The standby has not been promoted.
    pub in_recovery: bool,
    /// Under `writes = "primary"`: the session's temporary tables and held cursors there.
    pub on_primary: Option<&'a [String]>,
    /// The session on the primary has such things, or listens.
    pub primary_holds_state: bool,
}

/// The effects of a statement that waltee must prepare for or follow up.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Effects {
    pub reads_nothing: bool,
    /// It does not give the transaction a snapshot.
    pub snapshotless: bool,
    /// It starts a transaction block.
    pub begins: bool,
    /// It ends the transaction.
    pub ends: bool,
    /// It then starts another.
    pub chains: bool,
    /// `SET TRANSACTION SNAPSHOT`.
    pub imports: bool,
    /// `pg_export_snapshot()`.
    pub exports: bool,
    /// It asked for `SERIALIZABLE DEFERRABLE`, and the client is to be told that it gets less.
    pub downgraded: bool,
    /// It makes the transaction `READ ONLY` or `READ WRITE`.
    pub read_only: Option<bool>,
    /// It tells how much WAL the standby has received, which the next statement must see.
    pub reports_position: bool,
    pub uses: Uses,
    /// It runs a cursor, whose query may have substitutes.
    pub fetches: bool,
    /// The cursor that it declares, as the client spelt it, if its query has substitutes.
    pub cursor: Option<Vec<u8>>,
    pub naming: Option<Naming>,
    /// For PREPARE: the effects of the statement in it.
    pub prepared: Option<Box<Effects>>,
    pub duplicate: Option<Box<Duplicate>>,
    /// Under `writes = "primary"`: it has to run on the primary, or on the standby.
    pub needs_primary: bool,
    pub needs_standby: bool,
    /// Its names, each between bytes 1, and the characters of its operators. A name that is called comes
    /// once more after `(`, and one that follows a dot after `.`.
    /// Byte 2 stands for a name that is not ASCII, whose encoding is the client's.
    pub names: String,
    /// It may set a custom setting.
    pub sets: bool,
    /// `DISCARD ALL`.
    pub discards: bool,
}

pub struct ClientStatement<'a> {
    /// The text to send to the server.
    pub text: Cow<'a, [u8]>,
    pub effects: Effects,
}

impl Effects {
    /// Combines the effects of statements that do not need waltee, and are sent as one query.
    pub fn of_all(statements: &[ClientStatement]) -> Self {
        let effects = || statements.iter().map(|it| &it.effects);
        let last_transaction = || effects().rev().take_while(|it| !it.ends);
        Self {
            reads_nothing: effects().all(|it| it.reads_nothing),
            snapshotless: last_transaction().all(|it| it.snapshotless),
            ends: effects().any(|it| it.ends),
            chains: effects().filter(|it| it.ends).all(|it| it.chains),
            read_only: last_transaction().find_map(|it| it.read_only),
            ..Self::default()
        }
    }

    /// Returns whether it would go wrong without waltee's work before or after it.
    pub fn needs_waltee(&self) -> bool {
        !self.uses.is_empty()
            || self.imports
            || self.exports
            || self.needs_standby
            || self.naming.is_some()
    }
}

impl<'a> ClientStatement<'a> {
    pub fn split(sql: &'a [u8], context: &Context) -> Result<Vec<Self>, SqlError> {
        let mut statements = Vec::new();
        for tokens in Tokens::of_statements(sql, context.dialect) {
            check_statement_count(statements.len() + 1)?;
            statements.push(Self::new(&tokens, context)?);
        }
        Ok(statements)
    }

    pub fn is_rewritten(&self) -> bool {
        matches!(self.text, Cow::Owned(_))
    }

    fn new(tokens: &Tokens<'a>, context: &Context) -> Result<Self, SqlError> {
        let reads_nothing = tokens.is_among(0, READING_NOTHING);
        let to_savepoint = tokens.word(1) == "to" || tokens.word(2) == "to";
        let prepares_transaction =
            tokens.after(0, "prepare transaction").is_some() && !tokens.mentions("as");
        let ends = tokens.is_among(0, "commit end rollback abort") && !to_savepoint;
        let mut effects = Effects {
            reads_nothing,
            snapshotless: reads_nothing || tokens.is_among(0, SNAPSHOTLESS),
            begins: tokens.is_among(0, "begin start"),
            ends: ends || prepares_transaction,
            chains: ends && tokens.find("and chain").is_some(),
            imports: tokens.after(0, "set transaction snapshot").is_some(),
            exports: tokens.mentions("pg_export_snapshot"),
            reports_position: tokens.mentions("pg_last_wal_receive_lsn pg_stat_wal_receiver"),
            fetches: tokens.is_among(0, "fetch move"),
            ..Effects::default()
        };
        match context.on_primary {
            Some(names) => choose_side(tokens, names, context, &mut effects),
            None if context.in_recovery => effects.duplicate = Duplicate::of(tokens).map(Box::new),
            None => {}
        }
        let text = match rewritten(tokens, context, &mut effects)? {
            Some(text) => Cow::Owned(text),
            None => tokens.whole().into(),
        };
        if tokens.word(0) == "declare" && !effects.uses.is_empty() {
            if effects.uses.has(Uses::CALLS) && tokens.find("with hold").is_some() {
                let message = "a cursor WITH HOLD cannot act on waltee's slots or sessions; declare it without, in a transaction block";
                return Err(SqlError::new(SqlState::FEATURE_NOT_SUPPORTED, message));
            }
            effects.cursor = Some(tokens.text(1..=1).to_vec());
        }
        if tokens.word(0) == "prepare" && !prepares_transaction {
            let name = key(tokens.name(1).as_bytes());
            effects = Effects {
                naming: Some(Naming::Defines(name, Some(text.to_vec()))),
                needs_primary: effects.needs_primary,
                prepared: Some(Box::new(effects)),
                ..Effects::default()
            };
        } else {
            effects.naming = naming(tokens);
        }
        Ok(Self { text, effects })
    }
}

pub fn check_statement_count(count: usize) -> Result<(), SqlError> {
    if count <= MAX_STATEMENTS {
        return Ok(());
    }
    let message = format!("a query may hold {MAX_STATEMENTS} statements at most");
    Err(SqlError::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message))
}

/// Returns the text for the server, if it differs from the client's.
fn rewritten(
    tokens: &Tokens,
    context: &Context,
    effects: &mut Effects,
) -> Result<Option<Vec<u8>>, SqlError> {
    let mut edits = Edits::new(tokens);
    let shown = TWINNED
        .iter()
        .find(|it| it.eq_ignore_ascii_case(tokens.name(1)));
    if let Some(name) = shown.filter(|_| tokens.word(0) == "show" && tokens.indexes().len() == 2) {
        edits.replace(1..=1, &format!("{TWIN_PREFIX}{name}"));
        effects.uses = Uses::TWINS;
    } else if effects.begins || tokens.word(0) == "set" && tokens.find("transaction").is_some() {
        rewrite_modes(tokens, context, &mut edits, effects);
    } else if runs_a_query(tokens) {
        // A client that asks in order to learn whether it may take an xid is told the truth.
        let is_primary = context.on_primary.is_some() && !tokens.mentions(ASSIGNING_XIDS);
        let Some((text, uses)) = rewrite::substitute(tokens, is_primary)? else {
            return Ok(None);
        };
        effects.uses = uses;
        return Ok(Some(text));
    }
    Ok(edits.finish())
}

/// Replaces the transaction modes with which clients copy tables, and which a standby lacks. One
/// snapshot is all that a copy needs.
fn rewrite_modes(tokens: &Tokens, context: &Context, edits: &mut Edits, effects: &mut Effects) {
    let is_default = tokens.mentions("characteristics");
    let is_deferrable = tokens.mentions("deferrable") && !tokens.mentions("not");
    for at in tokens.indexes() {
        if tokens.word(at) == "serializable" && is_deferrable {
            edits.replace(at..=at, "REPEATABLE READ");
            effects.downgraded = true;
        } else if is_default {
            // A default is no mode of this transaction.
        } else if tokens.word(at) == "serializable" {
            effects.needs_primary = context.on_primary.is_some();
        } else if tokens.after(at, "read only").is_some() {
            effects.read_only = Some(true);
        } else if tokens.after(at, "read write").is_some() {
            effects.read_only = Some(false);
            if context.in_recovery {
                // The grammar needs some mode here, and this is the usual one.
                edits.replace(at..=at + 1, "NOT DEFERRABLE");
            }
        }
    }
}

fn runs_a_query(tokens: &Tokens) -> bool {
    let creates_table_as = tokens.word(0) == "create"
        && (1..4).any(|at| tokens.word(at) == "table")
        && tokens.outermost().any(|at| tokens.word(at) == "as");
    tokens.is_among(0, QUERIES) || tokens.is(0, b'(') || creates_table_as
}

fn naming(tokens: &Tokens) -> Option<Naming> {
    let name = |at| key(tokens.name(at).as_bytes());
    if tokens.word(0) == "deallocate" {
        let last = tokens.indexes().len() - 1;
        return Some(match tokens.word(last) {
            "all" => Naming::ClosesAll,
            _ => Naming::Closes(name(last)),
        });
    } else if tokens.after(0, "discard all").is_some() {
        return Some(Naming::ClosesAll);
    }
    let may_execute = tokens.is_among(0, "execute explain create") && runs_a_query(tokens);
    let execute = tokens
        .outermost()
        .find(|&at| may_execute && tokens.word(at) == "execute")?;
    (!tokens.name(execute + 1).is_empty()).then(|| Naming::Uses(name(execute + 1)))
}

/// Fills in the effects that matter only under `writes = "primary"`.
fn choose_side(tokens: &Tokens, on_primary: &[String], context: &Context, effects: &mut Effects) {
    let calls_writer = |at| {
        tokens.is(at + 1, b'(')
            && (tokens.is_among(at, WRITING_FUNCTIONS) || tokens.is_among(at, ASSIGNING_XIDS))
    };
    let is_there = |at| on_primary.iter().any(|name| name == tokens.name(at));
    effects.discards = tokens.after(0, "discard all").is_some();
    effects.needs_primary = tokens.is_among(0, WRITING)
        || tokens.indexes().any(calls_writer) && !tokens.mentions("pg_is_in_recovery")
        || tokens.indexes().any(is_there)
        || context.primary_holds_state
            && tokens.is_among(0, "unlisten discard")
            && !effects.discards;
    let hides_calls = || {
        let code = tokens.whole().to_ascii_lowercase();
        (NEVER_IN_CODE.iter()).any(|it| memchr::memmem::find(&code, it.as_bytes()).is_some())
    };
    effects.needs_standby = tokens.word(0) == "do" && hides_calls()
        || runs_a_query(tokens) && tokens.mentions(OF_THE_STANDBY);
    // Code could catch the standby's refusal of a write, and go on without it.
    effects.needs_primary |= tokens.is_among(0, "do call") && !effects.needs_standby;
    if runs_a_query(tokens) && !effects.needs_primary {
        effects.names = names(tokens);
    }
    effects.sets = tokens.is_among(0, "set do") || tokens.mentions("set_config");
}

/// Returns the value of [`Effects::names`].
fn names(tokens: &Tokens) -> String {
    let mut names = String::new();
    for at in tokens.indexes() {
        match tokens.name(at) {
            "" => names.extend(
                "+-*/<>=~!@#%^&|`?"
                    .chars()
                    .find(|&it| tokens.is(at, it as u8)),
            ),
            name if !name.is_ascii() => names += "\x01\x02\x01",
            name => {
                let name = String::from_utf8_lossy(&key(name.as_bytes())).into_owned();
                names += &format!("\x01{name}\x01");
                if tokens.is(at + 1, b'(') {
                    names += &format!("({name}\x01");
                } else if tokens.is(at.wrapping_sub(1), b'.') {
                    names += &format!(".{name}\x01");
                }
            }
        }
    }
    names
}
