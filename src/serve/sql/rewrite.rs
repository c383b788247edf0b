//! Putting the `substitutes` in a statement.
//!
//! Only whole tokens are replaced, and never a string or a comment, so the client's text stays as
//! it is. The server does the parsing, joins and formats, whatever the statement is.

use std::ops::RangeInclusive;

use super::substitutes::{self, Function, OPTIONS, Parameter, TWIN_PREFIX, TWINNED, Uses};
use super::tokens::Tokens;
use crate::wire::{SqlError, SqlState};

/// Keywords that end a FROM clause, and others that may follow one of its items.
const AFTER_FROM: &str = "select where group having window order limit offset fetch for union intersect except values returning set";
const AFTER_ITEM: &str = "join inner left right full cross natural on using with";
/// Keywords after which a parenthesis opens an expression, and not a list of arguments.
const BEFORE_EXPRESSION: &str = "select where and or not when then else by";

/// Returns the statement with its substitutes, if it has any. With `is_primary`, it is told that
/// the server is not in recovery.
pub fn substitute(tokens: &Tokens, is_primary: bool) -> Result<Option<(Vec<u8>, Uses)>, SqlError> {
    let mut rewriter = Rewriter {
        tokens,
        is_primary,
        edits: Edits::new(tokens),
        closings: closings(tokens),
        uses: Uses::default(),
        levels: vec![Level::default()],
        at_item: false,
        field: None,
    };
    let mut index = 0;
    while tokens.indexes().contains(&index) {
        index = match rewriter.reference(index)? {
            Some(next) => next,
            None => rewriter.step(index)?,
        };
    }
    Ok(rewriter.edits.finish().map(|text| (text, rewriter.uses)))
}

/// Changes to a statement, made from its start to its end.
pub struct Edits<'a> {
    tokens: &'a Tokens<'a>,
    out: Option<Vec<u8>>,
    /// The text before this has gone to `out`, or been replaced.
    copied: usize,
}

impl<'a> Edits<'a> {
    pub fn new(tokens: &'a Tokens<'a>) -> Self {
        Self {
            tokens,
            out: None,
            copied: tokens.span(0..=0).start,
        }
    }

    /// Replaces some tokens, and the comments between them. Spaces part the text from its neighbours.
    pub fn replace(&mut self, tokens: RangeInclusive<usize>, text: &str) {
        let (span, out) = (self.tokens.span(tokens), self.out.get_or_insert_default());
        out.extend(
            self.tokens
                .sql
                .get(self.copied..span.start)
                .unwrap_or_default(),
        );
        out.extend(format!(" {text} ").as_bytes());
        self.copied = self.copied.max(span.end);
    }

    /// Returns the new text, if anything was replaced.
    pub fn finish(self) -> Option<Vec<u8>> {
        let rest = self.copied..self.tokens.span(0..=usize::MAX).end;
        Some([&self.out?, &self.tokens.sql[rest]].concat())
    }
}

/// One pass over a statement.
struct Rewriter<'a> {
    tokens: &'a Tokens<'a>,
    is_primary: bool,
    edits: Edits<'a>,
    /// For each opening parenthesis, the index of the one that closes it.
    closings: Vec<Option<usize>>,
    uses: Uses,
    /// One for the statement, and one for each open parenthesis or bracket.
    levels: Vec<Level>,
    /// The next token starts an item of a FROM clause.
    at_item: bool,
    /// The index of a `.field` that a substitute has selected already.
    field: Option<usize>,
}

#[derive(Default)]
struct Level {
    /// FROM has other meanings elsewhere, as in `extract(day FROM ...)`.
    is_query: bool,
    in_from: bool,
    call: Option<Call>,
    /// The views whose names a WITH has given to queries, each from some token on.
    shadowed: Vec<(String, usize)>,
}

/// A call whose arguments are being read.
struct Call {
    name: String,
    function: Function,
    given: Vec<Parameter>,
    /// What ends the current argument.
    cast: String,
    /// The current argument is one of an array of [`OPTIONS`].
    in_options: bool,
    /// The tokens with which the call ends, and what replaces them.
    end: (RangeInclusive<usize>, String),
}

impl Rewriter<'_> {
    /// Replaces the view or the start of a call at `first`, if one is there, and returns where to
    /// go on.
    fn reference(&mut self, first: usize) -> Result<Option<usize>, SqlError> {
        let tokens = self.tokens;
        let table = tokens.word(first) == "table";
        let start = first + usize::from(table);
        let is_schema = |at| tokens.name(at) == "pg_catalog" && tokens.is(at + 1, b'.');
        let has_database = tokens.is(start + 1, b'.') && !tokens.name(start).is_empty();
        let index = match is_schema(start) {
            true => start + 2,
            false if has_database && is_schema(start + 2) => start + 4,
            false => start,
        };
        let is_qualified = index > start;
        let name = tokens.name(index);
        if tokens.is(first.wrapping_sub(1), b'.')
            || !name.starts_with("pg_") && name != "current_setting"
        {
            return Ok(None);
        }
        if let Some(close) = self.closings.get(index + 1).copied().flatten() {
            return match table {
                true => Ok(None),
                false => self.call(first, index, close),
            };
        }
        let Some((view, uses)) = substitutes::view(name) else {
            return Ok(None);
        };
        if tokens.is(index + 1, b'.') {
            // A subquery's alias has no schema.
            if is_qualified && !table {
                self.edits.replace(first..=index - 1, "");
            }
            return Ok(Some(index + 1));
        }
        let is_item = self.at_item || table;
        if !is_item && tokens.word(index + 1) == "as" {
            self.shadow(name, index);
        }
        let mut shadowed = self.levels.iter().flat_map(|it| &it.shadowed);
        if !is_item || !is_qualified && shadowed.any(|it| it.0 == name && it.1 < index) {
            return Ok(None);
        }
        let select = if table { "SELECT * FROM " } else { "" };
        let alias = self.alias(index + 1, name);
        (self.edits).replace(first..=index, &format!("{select}{view}{alias}"));
        (self.uses, self.at_item) = (self.uses | uses, false);
        Ok(Some(index + 1))
    }

    /// Takes note if a WITH defines the name at `index`. Unless that is recursive, the name is still
    /// the view's within the definition.
    fn shadow(&mut self, name: &str, index: usize) {
        let tokens = self.tokens;
        let body = (index + 2..).find(|&at| !tokens.is_among(at, "not materialized"));
        let end = body.and_then(|at| *self.closings.get(at)?);
        if let Some((level, end)) = self.levels.last_mut().zip(end) {
            let is_recursive = tokens.find("with recursive").is_some();
            (level.shadowed).push((name.into(), if is_recursive { index } else { end }));
        }
    }

    /// Starts on a call whose name is at `index`, and whose arguments end at `close`.
    fn call(
        &mut self,
        first: usize,
        index: usize,
        close: usize,
    ) -> Result<Option<usize>, SqlError> {
        let tokens = self.tokens;
        let name = tokens.name(index);
        if name == "current_setting" && TWINNED.iter().any(|it| tokens.is_string(index + 2, it)) {
            (self.edits).replace(index + 1..=index + 1, &format!("('{TWIN_PREFIX}' ||"));
            self.levels.push(Level::default());
            (self.uses, self.at_item) = (self.uses | Uses::TWINS, false);
            return Ok(Some(index + 2));
        }
        let value = match name {
            _ if close != index + 2 => None,
            "pg_is_in_recovery" if self.is_primary => Some(("false".into(), Uses::default())),
            _ => substitutes::value(name),
        };
        if let Some((value, uses)) = value {
            let text = match std::mem::take(&mut self.at_item) {
                true if tokens.word(close + 1) == "with" => format!("unnest(ARRAY[{value}])"),
                true => format!("unnest(ARRAY[{value}]){}", self.alias(close + 1, name)),
                false => format!("(SELECT {value} AS {name})"),
            };
            self.edits.replace(first..=close, &text);
            self.uses = self.uses | uses;
            return Ok(Some(close + 1));
        }
        let Some(function) = Function::named(name) else {
            return Ok(None);
        };
        let (before, after) = function.subquery(name, index);
        let (opening, closing, replaced) = self.enclosure(function, first..=close, name)?;
        let (first, last) = replaced.into_inner();
        let mut call = Call {
            name: name.to_owned(),
            function,
            given: Vec::new(),
            cast: String::new(),
            in_options: false,
            end: (close..=last, format!("{after} AS result{closing}")),
        };
        let (argument, next) = call.begin_argument(tokens, index + 2)?;
        (self.edits).replace(first..=next - 1, &format!("{opening} {before}{argument}"));
        (self.uses, self.at_item) = (self.uses | function.uses(), false);
        self.levels.push(Level {
            call: Some(call),
            ..Level::default()
        });
        Ok(Some(next))
    }

    /// Returns the text around the subquery `result` that makes it fit where a call stands, and the
    /// tokens that this replaces.
    fn enclosure(
        &mut self,
        function: Function,
        call: RangeInclusive<usize>,
        name: &str,
    ) -> Result<(String, String, RangeInclusive<usize>), SqlError> {
        let tokens = self.tokens;
        let (mut first, mut close) = call.into_inner();
        let is_enclosed = tokens.is(first.wrapping_sub(1), b'(') && tokens.is(close + 1, b')');
        if is_enclosed && tokens.after(first.saturating_sub(3), "rows from") == Some(first - 1) {
            self.levels.pop();
            (first, close, self.at_item) = (first - 3, close + 1, true);
        }
        let before = first.wrapping_sub(1);
        if self.at_item {
            let numbered = tokens.after(close + 1, "with ordinality");
            let ordinality = numbered.map_or("", |_| ", row_number() OVER () AS ordinality");
            let next = numbered.unwrap_or(close + 1);
            // A function in FROM may use the items before it.
            let lateral = if tokens.word(before) == "lateral" {
                ""
            } else {
                "LATERAL "
            };
            let opening = format!("{lateral}(SELECT result.*{ordinality} FROM");
            return Ok((
                opening,
                format!("){}", self.alias(next, name)),
                first..=next - 1,
            ));
        }
        let outer = before.wrapping_sub(1);
        let ends_select = |at| {
            !tokens.indexes().contains(&at)
                || tokens.is(at, b')')
                || tokens.is_among(at, "limit offset")
        };
        let is_taken_apart = is_enclosed
            && (tokens.name(outer).is_empty() || tokens.is_among(outer, BEFORE_EXPRESSION))
            && tokens.is(close + 2, b'.');
        if is_taken_apart && tokens.is(close + 3, b'*') && function.returns_record() {
            if tokens.word(outer) != "select" || !ends_select(close + 4) {
                let message = format!("waltee cannot expand ({name}(...)).* here; call it in FROM");
                return Err(SqlError::new(SqlState::FEATURE_NOT_SUPPORTED, message));
            }
            self.levels.pop();
            return Ok(("result.* FROM".into(), String::new(), before..=close + 3));
        }
        let has_field = is_taken_apart
            && ["slot_name", "lsn", "end_lsn", "xid", "data"].contains(&tokens.name(close + 3));
        let selected = match function.returns_record() {
            true if has_field => {
                self.field = Some(close + 2);
                format!("result.{}", tokens.name(close + 3))
            }
            true => format!("result AS {name}"),
            false => format!("result.{name}"),
        };
        let is_all_of_select = tokens.word(before) == "select" && ends_select(close + 1);
        let (opening, closing) = match function {
            Function::Read { .. } if is_all_of_select => (format!("{selected} FROM"), ""),
            Function::Read { .. } => (format!("unnest(ARRAY(SELECT {selected} FROM"), "))"),
            _ => (format!("(SELECT {selected} FROM"), ")"),
        };
        Ok((opening, closing.into(), first..=close))
    }

    /// Follows the nesting and the clauses past any other token, and returns where to go on.
    fn step(&mut self, index: usize) -> Result<usize, SqlError> {
        let (tokens, was_at_item) = (self.tokens, std::mem::take(&mut self.at_item));
        if self.field.take_if(|at| *at == index).is_some() {
            self.edits.replace(index..=index + 1, "");
            return Ok(index + 2);
        }
        if tokens.is(index, b'(') || tokens.is(index, b'[') {
            self.at_item = was_at_item;
            self.levels.push(Level {
                in_from: was_at_item,
                ..Level::default()
            });
            return Ok(index + 1);
        }
        if (tokens.is(index, b')') || tokens.is(index, b']')) && self.levels.len() > 1 {
            let Some(call) = self.levels.pop().and_then(|level| level.call) else {
                return Ok(index + 1);
            };
            let (replaced, text) = call.finish(index)?;
            self.edits.replace(replaced.clone(), &text);
            return Ok(replaced.end() + 1);
        }
        let Some(level) = self.levels.last_mut() else {
            return Ok(index + 1);
        };
        let is_comma = tokens.is(index, b',');
        if let Some(call) = level.call.as_mut().filter(|_| is_comma) {
            let (argument, next) = call.begin_argument(tokens, index + 1)?;
            self.edits.replace(index..=next - 1, &argument);
            return Ok(next);
        }
        // A keyword is a mere name in these places.
        let before = index.wrapping_sub(1);
        let is_field = tokens.is(before, b'.') && !tokens.name(before.wrapping_sub(1)).is_empty();
        if !is_comma && (is_field || tokens.word(before) == "as" && level.is_query) {
            return Ok(index + 1);
        }
        let compares = tokens.word(index.wrapping_sub(1)) == "distinct"
            && tokens.is_among(index.wrapping_sub(2), "is not");
        level.is_query |= tokens.is_among(index, "select update delete merge");
        match tokens.word(index) {
            "from" if compares => {}
            "from" | "using" if level.is_query && !level.in_from => {
                (level.in_from, self.at_item) = (true, true)
            }
            "join" => (level.in_from, self.at_item) = (true, true),
            "using" => self.at_item = !tokens.is(index + 1, b'('),
            "lateral" | "only" => self.at_item = was_at_item,
            _ if tokens.is_among(index, AFTER_FROM) => level.in_from = false,
            _ => self.at_item = is_comma && level.in_from,
        }
        Ok(index + 1)
    }

    /// Gives a subquery the name of what it replaces, unless the token at `next` starts an alias.
    fn alias(&self, next: usize, name: &str) -> String {
        let tokens = self.tokens;
        match tokens.name(next).is_empty()
            || tokens.is_among(next, AFTER_FROM)
            || tokens.is_among(next, AFTER_ITEM)
        {
            true => format!(" AS {name}"),
            false => String::new(),
        }
    }
}

impl Call {
    /// Returns the text that ends the last argument and starts the one at `index`, and the index
    /// of that one's value.
    fn begin_argument(
        &mut self,
        tokens: &Tokens,
        mut index: usize,
    ) -> Result<(String, usize), SqlError> {
        if self.in_options {
            return Ok((")::text, (".into(), index));
        }
        let is_array = tokens.word(index) == "variadic";
        index += usize::from(is_array);
        let arrow = |first, second| tokens.is(index + 1, first) && tokens.is(index + 2, second);
        let is_named = arrow(b'=', b'>') || arrow(b':', b'=');
        let (parameters, _) = self.function.signature();
        let parameter = match is_named {
            true => parameters.iter().find(|it| it.0 == tokens.name(index)),
            false => parameters.get(self.given.len()),
        };
        let parameter = parameter.filter(|it| !self.given.contains(it) && !tokens.is(index, b')'));
        let &(name, ty) = parameter.ok_or_else(|| self.mismatch())?;
        self.given.push((name, ty));
        self.in_options = (name, ty) == OPTIONS && !is_array;
        let (opening, cast) = match self.in_options {
            true => ("ARRAY[(", ")::text]".to_owned()),
            false => ("(", format!(")::{ty}")),
        };
        let last = std::mem::replace(&mut self.cast, cast);
        let next = index + 3 * usize::from(is_named);
        Ok((format!("{last}, '{name}', {opening}"), next))
    }

    /// Returns the tokens from `index` on that end the call, and the text for them.
    fn finish(self, index: usize) -> Result<(RangeInclusive<usize>, String), SqlError> {
        let (parameters, required) = self.function.signature();
        let is_whole = parameters[..required]
            .iter()
            .all(|it| self.given.contains(it));
        match is_whole && index == *self.end.0.start() {
            true => Ok((self.end.0, self.cast + &self.end.1)),
            false => Err(self.mismatch()),
        }
    }

    fn mismatch(&self) -> SqlError {
        let (parameters, _) = self.function.signature();
        let names: Vec<_> = parameters.iter().map(|it| it.0).collect();
        let (name, names) = (&self.name, names.join(", "));
        let message =
            format!("function {name} does not exist with these arguments; it takes {names}");
        SqlError::new(SqlState::UNDEFINED_FUNCTION, message)
    }
}

fn closings(tokens: &Tokens) -> Vec<Option<usize>> {
    let (mut closings, mut open) = (vec![None; tokens.indexes().len()], Vec::new());
    for index in tokens.indexes() {
        if tokens.is(index, b'(') {
            open.push(index);
        } else if tokens.is(index, b')')
            && let Some(opening) = open.pop()
        {
            closings[opening] = Some(index);
        }
    }
    closings
}
