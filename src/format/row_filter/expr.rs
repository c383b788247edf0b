//! A compiled filter, evaluated on a row.

use std::borrow::Cow;
use std::cmp::Ordering;

use super::like::LikePattern;
use super::order::{self, SortOrder};
use crate::change::Value;

pub type Result<T> = std::result::Result<T, Refusal>;

/// What a filter holds or reads that waltee cannot evaluate, as a noun phrase.
#[derive(Debug)]
pub struct Refusal(pub String);

pub enum Expr {
    /// The value at this index of the row.
    Column(usize),
    Constant(Option<Vec<u8>>),
    /// A `real` as the `double precision` of the same value, whose shortest text is longer.
    Widen(Box<Expr>),
    /// A `character(n)` without its padding.
    Unpad(Box<Expr>),
    All(Vec<Expr>),
    Any(Vec<Expr>),
    Not(Box<Expr>),
    IsNull(Box<Expr>),
    /// `IS TRUE` or `IS FALSE`.
    Is(Box<Expr>, bool),
    /// `IS DISTINCT FROM`.
    Distinct(Box<[Expr; 2]>, SortOrder),
    /// Whether the value passes one test, or all.
    Test {
        value: Box<Expr>,
        tests: Vec<Test>,
        all: bool,
    },
}

pub enum Test {
    Compare(SortOrder, fn(Ordering) -> bool, Expr),
    /// `LIKE` if the flag is true, and otherwise `NOT LIKE`. The pattern may be NULL.
    Like(Option<LikePattern>, bool),
}

/// The text of a value, or NULL.
type Datum<'a> = Option<Cow<'a, [u8]>>;

impl Refusal {
    pub fn unreadable() -> Self {
        Self("an expression that is nested too deeply or stored in an unknown form".into())
    }

    fn malformed() -> Self {
        Self("a value that is not of its type".into())
    }
}

impl Expr {
    pub fn passes(&self, row: &[Value]) -> Result<bool> {
        Ok(self.truth(row)? == Some(true))
    }

    fn truth(&self, row: &[Value]) -> Result<Option<bool>> {
        Ok(self.value(row)?.map(|text| *text == *b"t"))
    }

    fn value<'a>(&'a self, row: &[Value<'a>]) -> Result<Datum<'a>> {
        let truth = match self {
            Self::Column(index) => {
                return match row.get(*index) {
                    Some(Value::Null) => Ok(None),
                    Some(Value::Text(text)) => Ok(Some(Cow::Borrowed(text))),
                    Some(Value::Unchanged) => Err(Refusal(
                        "an unchanged TOAST value, which is not in the WAL".into(),
                    )),
                    Some(Value::Opaque(_)) | None => Err(Refusal::malformed()),
                };
            }
            Self::Constant(text) => return Ok(text.as_deref().map(Cow::Borrowed)),
            Self::Widen(real) => {
                let widen = |text: Cow<[u8]>| {
                    let real: f32 = order::parse(&text).ok_or_else(Refusal::malformed)?;
                    Ok(format!("{:e}", f64::from(real)).into_bytes().into())
                };
                return real.value(row)?.map(widen).transpose();
            }
            Self::Unpad(text) => {
                return Ok(text.value(row)?.map(|text| match text {
                    Cow::Borrowed(text) => order::unpad(text).into(),
                    Cow::Owned(text) => order::unpad(&text).to_vec().into(),
                }));
            }
            Self::All(terms) => combine(true, terms.iter().map(|term| term.truth(row)))?,
            Self::Any(terms) => combine(false, terms.iter().map(|term| term.truth(row)))?,
            Self::Not(term) => term.truth(row)?.map(|truth| !truth),
            Self::IsNull(value) => Some(match **value {
                // Even a value that is not at hand is known to be there.
                Self::Column(index) => row.get(index) == Some(&Value::Null),
                _ => value.value(row)?.is_none(),
            }),
            Self::Is(term, truth) => Some(term.truth(row)? == Some(*truth)),
            Self::Distinct(pair, order) => Some(match (pair[0].value(row)?, pair[1].value(row)?) {
                (Some(left), Some(right)) => compare(*order, &left, &right)?.is_ne(),
                (left, right) => left.is_some() || right.is_some(),
            }),
            Self::Test { value, tests, all } => {
                let value = value.value(row)?;
                let truths = tests.iter().map(|test| test.apply(value.as_deref(), row));
                combine(*all, truths)?
            }
        };
        Ok(truth.map(|truth| Cow::Borrowed(&if truth { b"t" } else { b"f" }[..])))
    }
}

impl Test {
    fn apply(&self, value: Option<&[u8]>, row: &[Value]) -> Result<Option<bool>> {
        let Some(value) = value else { return Ok(None) };
        match self {
            Self::Like(like, wanted) => Ok(like.as_ref().map(|it| it.matches(value) == *wanted)),
            Self::Compare(order, accepts, other) => (other.value(row)?)
                .map(|other| compare(*order, value, &other).map(accepts))
                .transpose(),
        }
    }
}

fn compare(order: SortOrder, left: &[u8], right: &[u8]) -> Result<Ordering> {
    order.compare(left, right).ok_or_else(Refusal::malformed)
}

/// Evaluates SQL's AND (`all`) or OR, in which NULL is unknown.
fn combine(all: bool, terms: impl Iterator<Item = Result<Option<bool>>>) -> Result<Option<bool>> {
    let mut answer = Some(all);
    for term in terms {
        match term? {
            Some(truth) if truth != all => return Ok(Some(truth)),
            Some(_) => {}
            None => answer = None,
        }
    }
    Ok(answer)
}
