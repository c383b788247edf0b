//! What waltee has to know of a client's SQL, and the little that it changes.
//!
//! The standby knows nothing of waltee's slots. So the view and the functions for them become
//! subqueries over two settings of the session: [`STATE`], which waltee fills before the statement,
//! and [`CALLS`], which it reads afterwards. The standby does the rest, whatever the statement is.
//! No right rests on this: SQL that escapes it runs on the standby as the same role, and `slots`
//! checks that role before it carries out a call.

use std::borrow::Cow;
use std::ops::Range;

use crate::wire::{SqlError, SqlState, Token};

/// Holds `{"end": LSN, "slots": [rows of pg_replication_slots]}`.
pub const STATE: &str = "waltee.state";
/// Collects `[slot]` for each drop, and `[slot, wanted, reached]` for each advance.
pub const CALLS: &str = "waltee.calls";
/// The statements of one query, and the results that waltee gives itself, are held until it ends.
const MAX_STATEMENTS: usize = 1000;

const VIEW: &str = "pg_replication_slots";
const DROP: &str = "pg_drop_replication_slot";
const ADVANCE: &str = "pg_replication_slot_advance";
const WAL_END: [&str; 3] = [
    "pg_current_wal_lsn",
    "pg_current_wal_flush_lsn",
    "pg_current_wal_insert_lsn",
];
/// These would make or read slots of the standby's own, which nobody here could see or drop.
const REFUSED: [&str; 8] = [
    "pg_copy_logical_replication_slot",
    "pg_copy_physical_replication_slot",
    "pg_create_logical_replication_slot",
    "pg_create_physical_replication_slot",
    "pg_logical_slot_get_binary_changes",
    "pg_logical_slot_get_changes",
    "pg_logical_slot_peek_binary_changes",
    "pg_logical_slot_peek_changes",
];
/// Keywords that end a FROM clause, and others that may follow one of its items.
const AFTER_FROM: &str =
    "select where group having window order limit offset fetch for union intersect except values";
const AFTER_ITEM: &str = "join inner left right full cross natural on using";
/// Statements that do not depend on how far the standby has come.
const READING_NOTHING: &str = "begin start commit end rollback abort savepoint release set reset show fetch move close deallocate discard";
/// Others that leave a transaction without a snapshot.
const SNAPSHOTLESS: &str = "lock listen unlisten notify checkpoint";

/// The effects of a statement that waltee must prepare for or follow up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Effects {
    pub reads_nothing: bool,
    /// It does not give the transaction a snapshot.
    pub snapshotless: bool,
    /// It starts a transaction block.
    pub begins: bool,
    /// It ends the transaction, and may chain another.
    pub ends: bool,
    pub slots: bool,
    /// `SET TRANSACTION SNAPSHOT`.
    pub imports: bool,
    /// `pg_export_snapshot()`.
    pub exports: bool,
    /// It asked for `SERIALIZABLE DEFERRABLE`, and the client is to be told that it gets less.
    pub downgraded: bool,
}

pub struct ClientStatement<'a> {
    /// The text to send to the standby.
    pub text: Cow<'a, [u8]>,
    pub effects: Effects,
}

type Tokens = [(Token, Range<usize>)];

impl Effects {
    /// Combines the effects of statements that do not need waltee, and are sent as one query.
    pub fn of_all(statements: &[ClientStatement]) -> Self {
        let effects = || statements.iter().map(|it| it.effects);
        let mut last_transaction = effects().rev().take_while(|it| !it.ends);
        Self {
            reads_nothing: effects().all(|it| it.reads_nothing),
            snapshotless: last_transaction.all(|it| it.snapshotless),
            ends: effects().any(|it| it.ends),
            ..Self::default()
        }
    }

    pub fn needs_waltee(self) -> bool {
        self.slots || self.imports || self.exports
    }
}

impl<'a> ClientStatement<'a> {
    /// Splits a query. `deferred` is set once PREPARE or DECLARE has kept SQL about slots.
    pub fn split(
        sql: &'a [u8],
        wal_level: &str,
        deferred: &mut bool,
    ) -> Result<Vec<Self>, SqlError> {
        let mut rest = Token::split(sql).peekable();
        let mut statements = Vec::new();
        while rest.peek().is_some() {
            let tokens = (rest.by_ref()).take_while(|(token, _)| *token != Token::Symbol(b';'));
            let tokens: &Tokens = &tokens.collect::<Vec<_>>();
            let (Some((_, first)), Some((_, last))) = (tokens.first(), tokens.last()) else {
                continue;
            };
            check_statement_count(statements.len() + 1)?;
            let mentions = |name| tokens.iter().any(|(token, _)| token.name() == Some(name));
            let words = [0, 1, 2].map(|n| word(tokens, n));
            let rewritten = Rewriter::run(sql, tokens)?;
            if mentions(VIEW) && (mentions("pg_terminate_backend") || mentions("pg_cancel_backend"))
            {
                let message = "a slot's active_pid is waltee's, and names no process on the standby; stop the consumer itself";
                return Err(SqlError::new(SqlState::FEATURE_NOT_SUPPORTED, message));
            }
            *deferred |= rewritten.is_some() && matches!(words[0], "prepare" | "declare");
            let serializable = deferrable_isolation(tokens);
            let reads_nothing = among(READING_NOTHING, words[0]);
            let effects = Effects {
                downgraded: serializable.is_some(),
                reads_nothing,
                snapshotless: reads_nothing || among(SNAPSHOTLESS, words[0]),
                begins: among("begin start", words[0]),
                ends: among("commit end rollback abort", words[0]) && !words.contains(&"to"),
                slots: rewritten.is_some() || *deferred && matches!(words[0], "execute" | "fetch"),
                imports: words == ["set", "transaction", "snapshot"],
                exports: mentions("pg_export_snapshot"),
            };
            let text = match (rewritten, serializable) {
                (Some(text), _) => text.into(),
                (None, Some(level)) => {
                    let (before, after) = (first.start..level.start, level.end..last.end);
                    Cow::Owned([&sql[before], b"REPEATABLE READ", &sql[after]].concat())
                }
                // Debezium insists on `logical`, which only the primary needs.
                _ if words == ["show", "wal_level", ""] => {
                    let select = format!("SELECT '{wal_level}'::text AS wal_level");
                    select.into_bytes().into()
                }
                _ => sql[first.start..last.end].into(),
            };
            statements.push(Self { text, effects });
        }
        Ok(statements)
    }

    pub fn is_rewritten(&self) -> bool {
        matches!(self.text, Cow::Owned(_))
    }
}

pub fn check_statement_count(count: usize) -> Result<(), SqlError> {
    if count <= MAX_STATEMENTS {
        return Ok(());
    }
    let message = format!("a query may hold {MAX_STATEMENTS} statements at most");
    Err(SqlError::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message))
}

/// One pass over a statement.
struct Rewriter<'a> {
    sql: &'a [u8],
    tokens: &'a Tokens,
    out: Vec<u8>,
    /// The text before this has gone to `out`, or been replaced.
    copied: usize,
    /// One for the statement, and one for each open parenthesis.
    levels: Vec<Level>,
    /// The next token starts an item of a FROM clause.
    at_item: bool,
}

#[derive(Default)]
struct Level {
    in_from: bool,
    /// What replaces the closing parenthesis, and the alias if it ends an item.
    closing: Option<(String, Option<String>)>,
}

impl<'a> Rewriter<'a> {
    /// Returns the new text, if it differs.
    fn run(sql: &'a [u8], tokens: &'a Tokens) -> Result<Option<Vec<u8>>, SqlError> {
        let mut rewriter = Self {
            sql,
            tokens,
            out: Vec::new(),
            copied: tokens.first().map_or(0, |(_, at)| at.start),
            levels: vec![Level::default()],
            at_item: false,
        };
        let mut index = 0;
        while index < tokens.len() {
            index = match rewriter.reference(index)? {
                Some(next) => next,
                None => rewriter.step(index),
            };
        }
        let end = tokens.last().map_or(0, |(_, at)| at.end);
        let changed = !rewriter.out.is_empty();
        Ok(changed.then(|| [&rewriter.out, &sql[rewriter.copied..end]].concat()))
    }

    /// Replaces the view or the start of a call at `first`, if one is there, and returns where to
    /// go on.
    fn reference(&mut self, first: usize) -> Result<Option<usize>, SqlError> {
        let before = first.wrapping_sub(1);
        let table = word(self.tokens, first) == "table";
        let mut index = first + usize::from(table);
        if self.name(index) == "pg_catalog" && self.is(index + 1, b'.') {
            index += 2;
        }
        let (name, called) = (self.name(index), self.is(index + 1, b'('));
        if self.is(before, b'.') || self.is(index + 1, b'.') {
            return Ok(None);
        }
        let state = format!("current_setting('{STATE}')::jsonb");
        let end = format!("({state} ->> 'end')::pg_lsn");
        let record = |arguments| {
            format!(
                "set_config('{CALLS}', current_setting('{CALLS}') || json_build_array({arguments})::text, false))"
            )
        };
        let (opening, closing) = match name {
            VIEW if self.at_item || table => {
                let select = if table { "SELECT * FROM " } else { "" };
                let view = format!(
                    "{select}(SELECT slot.* FROM jsonb_array_elements({state} -> 'slots') AS listed, \
                     jsonb_populate_record(NULL::pg_catalog.{VIEW}, listed || jsonb_build_object('database', \
                     (SELECT datname FROM pg_catalog.pg_database WHERE oid = (listed ->> 'datoid')::oid))) AS slot)"
                );
                self.replace(first..=index, &view);
                self.alias(index + 1, VIEW);
                self.at_item = false;
                return Ok(Some(index + 1));
            }
            _ if !called || table => return Ok(None),
            DROP => (
                format!("(SELECT pg_sleep(0) AS {DROP} FROM (VALUES ("),
                format!(")) AS given (slot), {}", record("given.slot::text")),
            ),
            ADVANCE => {
                let fields = format!(
                    "given.slot::name AS slot_name, least(given.lsn::pg_lsn, {end}) AS end_lsn"
                );
                let result = if self.at_item {
                    "moved.*"
                } else {
                    "moved AS pg_replication_slot_advance"
                };
                (
                    format!("(SELECT {result} FROM (VALUES ("),
                    format!(
                        ")) AS given (slot, lsn), LATERAL (SELECT {fields}) AS moved, {}",
                        record("given.slot::text, given.lsn::pg_lsn, moved.end_lsn")
                    ),
                )
            }
            _ if WAL_END.contains(&name) => (format!("(SELECT {end} AS {name} "), ")".into()),
            _ if REFUSED.contains(&name) => {
                let message = format!(
                    "waltee has no {name}(); use a replication connection, as pg_recvlogical does, or waltee slot"
                );
                return Err(SqlError::new(SqlState::FEATURE_NOT_SUPPORTED, message));
            }
            _ => return Ok(None),
        };
        // A function in FROM may use the items before it.
        let lateral = self.at_item && word(self.tokens, before) != "lateral";
        let lateral = if lateral { "LATERAL " } else { "" };
        self.replace(first..=index + 1, &format!("{lateral}{opening}"));
        let alias = std::mem::take(&mut self.at_item).then(|| name.to_owned());
        self.levels.push(Level {
            in_from: false,
            closing: Some((closing, alias)),
        });
        Ok(Some(index + 2))
    }

    /// Follows the nesting and the clauses past any other token.
    fn step(&mut self, index: usize) -> usize {
        let was_at_item = std::mem::take(&mut self.at_item);
        if self.is(index, b'(') {
            self.at_item = was_at_item;
            self.levels.push(Level {
                in_from: was_at_item,
                closing: None,
            });
        } else if self.is(index, b')') && self.levels.len() > 1 {
            if let Some((closing, alias)) = self.levels.pop().and_then(|level| level.closing) {
                self.replace(index..=index, &closing);
                alias.inspect(|alias| self.alias(index + 1, alias));
            }
        } else {
            let comma = self.is(index, b',');
            let compares = |back: usize| word(self.tokens, index.wrapping_sub(back));
            let compares = compares(1) == "distinct" && matches!(compares(2), "is" | "not");
            if let Some(level) = self.levels.last_mut() {
                match word(self.tokens, index) {
                    "from" | "join" if !compares => (level.in_from, self.at_item) = (true, true),
                    "lateral" | "only" => self.at_item = was_at_item,
                    word if among(AFTER_FROM, word) => level.in_from = false,
                    _ => self.at_item = comma && level.in_from,
                }
            }
        }
        index + 1
    }

    fn replace(&mut self, tokens: std::ops::RangeInclusive<usize>, text: &str) {
        let start = self.tokens[*tokens.start()].1.start;
        self.out.extend(&self.sql[self.copied..start]);
        self.out.extend(text.as_bytes());
        self.copied = self.tokens[*tokens.end()].1.end;
    }

    /// Gives a subquery the name of what it replaces, unless the token at `next` starts an alias.
    fn alias(&mut self, next: usize, name: &str) {
        let keyword = word(self.tokens, next);
        if self.name(next).is_empty() || among(AFTER_FROM, keyword) || among(AFTER_ITEM, keyword) {
            self.out.extend(format!(" AS {name} ").as_bytes());
        }
    }

    fn name(&self, index: usize) -> &'a str {
        let token = self.tokens.get(index);
        token.and_then(|it| it.0.name()).unwrap_or_default()
    }

    fn is(&self, index: usize, symbol: u8) -> bool {
        (self.tokens.get(index)).is_some_and(|it| it.0 == Token::Symbol(symbol))
    }
}

/// Returns where a statement asks for the isolation with which Debezium copies from a slot that
/// exists already. A standby has none such, and one snapshot is all that a copy needs.
fn deferrable_isolation(tokens: &Tokens) -> Option<Range<usize>> {
    let find = |wanted| tokens.iter().find(|it| it.0.word() == Some(wanted));
    let sets_mode = among("begin start set", word(tokens, 0)) && find("isolation").is_some();
    let deferrable = sets_mode && find("deferrable").is_some() && find("not").is_none();
    Some(find("serializable").filter(|_| deferrable)?.1.clone())
}

fn word(tokens: &Tokens, index: usize) -> &str {
    let token = tokens.get(index);
    token.and_then(|it| it.0.word()).unwrap_or_default()
}

fn among(words: &str, word: &str) -> bool {
    words.split(' ').any(|it| it == word)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_left_alone_where_it_means_something_else() {
        for sql in [
            "SELECT 'pg_replication_slots', 1 AS pg_replication_slots -- FROM pg_replication_slots",
            "SELECT * FROM audit.pg_replication_slots, \"PG_replication_slots\"",
            "SELECT audit.pg_drop_replication_slot('a'), pg_current_wal_lsn FROM t ORDER BY 1, pg_replication_slots",
            "SELECT ))) FROM",
        ] {
            let statements = ClientStatement::split(sql.as_bytes(), "logical", &mut false).unwrap();
            assert!(
                !statements.iter().any(ClientStatement::is_rewritten),
                "{sql}"
            );
        }
    }
}
