//! The operator `~`, which the engine would have spell NULL as `None`.
//!
//! The engine has no hook for an operator, so `a ~ b` becomes `(a)|_concat(b)` in the source.

use minijinja::machinery::{Token, parse, tokenize};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::ValueKind;
use minijinja::{AutoEscape, Error, State, Value};
use serde_json::Value as Json;

use super::printing::{invalid, text};

/// The name of [`concat`] as a filter.
pub const FILTER: &str = "_concat";

/// A range of the source, and what takes its place.
type Edit<'a> = (usize, usize, &'a str);

/// Returns the source with the filter in place of each operator. Each line keeps its number.
pub fn replace_operators(source: &str, syntax: &SyntaxConfig) -> Result<String, Error> {
    let (tree, call) = (parse(source, "", syntax.clone())?, format!(")|{FILTER}("));
    let mut edits = Vec::new();
    for token in tokenize(source, false, syntax.clone()) {
        if let (Token::Tilde, span) = token? {
            edits.push((span.start_offset as usize, span.end_offset as usize, &*call));
        }
    }
    if !edits.is_empty() {
        let tree = serde_json::to_value(tree).map_err(|it| invalid(it.to_string()))?;
        add_parentheses(&tree, &mut edits);
    }
    edits.sort_unstable();
    let mut source = source.to_owned();
    for (start, end, text) in edits.into_iter().rev() {
        source.replace_range(start..end, text);
    }
    Ok(source)
}

/// As with the engine's operator, a value that is joined to a safe one is escaped.
pub fn concat(state: &mut State, left: Value, right: Value) -> Result<Value, Error> {
    let escapes =
        left.is_safe() != right.is_safe() && !matches!(state.auto_escape(), AutoEscape::None);
    let is_safe = escapes || left.is_safe() && right.is_safe();
    let mut spell = |value: Value| match value.kind() {
        _ if escapes || value.is_undefined() => state.format(value),
        ValueKind::None | ValueKind::Bool | ValueKind::Seq | ValueKind::Map => {
            text(&value).map(String::from)
        }
        _ => Ok(value.to_string()),
    };
    let joined = spell(left)? + &spell(right)?;
    Ok(match is_safe {
        true => Value::from_safe_string(joined),
        false => joined.into(),
    })
}

/// Puts a parenthesis at each end of each concatenation. A node is a pair of its members and its span.
fn add_parentheses(tree: &Json, edits: &mut Vec<Edit>) {
    if tree[0]["op"] == "Concat" {
        for (end, parenthesis) in [("start_offset", "("), ("end_offset", ")")] {
            let at = tree[1][end].as_u64().map(|it| it as usize);
            edits.extend(at.map(|at| (at, at, parenthesis)));
        }
    }
    let members = tree.as_object().into_iter().flat_map(|it| it.values());
    for child in members.chain(tree.as_array().into_iter().flatten()) {
        add_parentheses(child, edits);
    }
}
