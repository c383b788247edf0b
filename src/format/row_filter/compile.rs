//! From the nodes of a stored filter to an [`Expr`].
//!
//! PostgreSQL allows only built-in types, operators, functions and collations in a filter, and
//! their OIDs never change.

use std::cmp::Ordering;

use super::expr::{Expr, Refusal, Result, Test};
use super::like::LikePattern;
use super::order::SortOrder;
use super::tree::Tree;
use crate::change::{Database, Generated, Table};
use crate::datum::{
    Context, Malformed, ObjectKind, ObjectNames, Scalar, Shape, Type, TypeLayout, array_elements,
};
use crate::format::types::*;
use crate::wal::{Major, Oid};

/// Returns from the function with a [`Refusal`] of this text.
macro_rules! refuse {
    ($text:literal) => {
        return Err(Refusal(format!($text)))
    };
}

/// An expression and its type.
type Typed = (Expr, Oid);

const COMPARISONS: [fn(Ordering) -> bool; 6] = [
    Ordering::is_eq,
    Ordering::is_ne,
    Ordering::is_lt,
    Ordering::is_le,
    Ordering::is_gt,
    Ordering::is_ge,
];

/// The operators `=`, `<>`, `<`, `<=`, `>` and `>=` between two types.
#[rustfmt::skip]
const OPERATORS: &[([u32; 6], SortOrder)] = &[
    ([91, 85, 58, 1694, 59, 1695], SortOrder::Bytes),           // bool
    ([1955, 1956, 1957, 1958, 1959, 1960], SortOrder::Bytes),   // bytea
    ([2972, 2973, 2974, 2976, 2975, 2977], SortOrder::Bytes),   // uuid
    ([1108, 1109, 1110, 1111, 1112, 1113], SortOrder::Bytes),   // time
    ([98, 531, 664, 665, 666, 667], SortOrder::Bytes),          // text
    ([93, 643, 660, 661, 662, 663], SortOrder::Bytes),          // name
    ([254, 259, 255, 256, 258, 257], SortOrder::Bytes),         // name, text
    ([260, 265, 261, 262, 264, 263], SortOrder::Bytes),         // text, name
    ([1054, 1057, 1058, 1059, 1060, 1061], SortOrder::Padded),  // bpchar
    ([94, 519, 95, 522, 520, 524], SortOrder::Decimal),         // int2
    ([532, 538, 534, 540, 536, 542], SortOrder::Decimal),       // int2, int4
    ([1862, 1863, 1864, 1866, 1865, 1867], SortOrder::Decimal), // int2, int8
    ([533, 539, 535, 541, 537, 543], SortOrder::Decimal),       // int4, int2
    ([96, 518, 97, 523, 521, 525], SortOrder::Decimal),         // int4
    ([15, 36, 37, 80, 76, 82], SortOrder::Decimal),             // int4, int8
    ([1868, 1869, 1870, 1872, 1871, 1873], SortOrder::Decimal), // int8, int2
    ([416, 417, 418, 420, 419, 430], SortOrder::Decimal),       // int8, int4
    ([410, 411, 412, 414, 413, 415], SortOrder::Decimal),       // int8
    ([1752, 1753, 1754, 1755, 1756, 1757], SortOrder::Decimal), // numeric
    ([620, 621, 622, 624, 623, 625], SortOrder::Float),         // float4
    ([1120, 1121, 1122, 1124, 1123, 1125], SortOrder::Float),   // float4, float8
    ([1130, 1131, 1132, 1134, 1133, 1135], SortOrder::Float),   // float8, float4
    ([670, 671, 672, 673, 674, 675], SortOrder::Float),         // float8
    ([1093, 1094, 1095, 1096, 1097, 1098], SortOrder::Moment),  // date
    ([2347, 2350, 2345, 2346, 2349, 2348], SortOrder::Moment),  // date, timestamp
    ([2373, 2376, 2371, 2372, 2375, 2374], SortOrder::Moment),  // timestamp, date
    ([2060, 2061, 2062, 2063, 2064, 2065], SortOrder::Moment),  // timestamp
    ([1320, 1321, 1322, 1323, 1324, 1325], SortOrder::Moment),  // timestamptz
];

/// `LIKE` and `NOT LIKE` on name, text and bpchar.
const LIKE: [u32; 3] = [1207, 1209, 1211];
const NOT_LIKE: [u32; 3] = [1208, 1210, 1212];
const ILIKE: std::ops::RangeInclusive<u32> = 1625..=1630;
const LIKE_ESCAPE: u32 = 1637;

/// The casts whose argument's text reads as their result: among the integers and to numeric, from
/// those to the floats, from name to text, and from date to timestamp.
const PLAIN_CASTS: [u32; 16] = [
    313, 754, 481, 1782, 1740, 1781, 236, 318, 652, 1745, 235, 316, 482, 1746, 406, 2024,
];
const FLOAT4_TO_FLOAT8: u32 = 311;
const BPCHAR_TO_TEXT: u32 = 401;

const DEFAULT_COLLATION: u32 = 100;
/// None, "C", "POSIX", ucs_basic, pg_c_utf8 and pg_unicode_fast.
const BYTEWISE_COLLATIONS: [u32; 6] = [0, 950, 951, 962, 811, 6411];

/// The types of constants: each with its array type, output function, length and alignment.
#[rustfmt::skip]
const CONSTANTS: &[(Oid, u32, &str, i16, u8)] = &[
    (BOOL, 1000, "boolout", 1, b'c'), (BYTEA, 1001, "byteaout", -1, b'i'),
    (NAME, 1003, "nameout", 64, b'c'), (TEXT, 1009, "textout", -1, b'i'),
    (BPCHAR, 1014, "bpcharout", -1, b'i'), (VARCHAR, 1015, "varcharout", -1, b'i'),
    (INT2, 1005, "int2out", 2, b's'), (INT4, 1007, "int4out", 4, b'i'),
    (INT8, 1016, "int8out", 8, b'd'), (NUMERIC, 1231, "numeric_out", -1, b'i'),
    (FLOAT4, 1021, "float4out", 4, b'i'), (FLOAT8, 1022, "float8out", 8, b'd'),
    (DATE, 1182, "date_out", 4, b'i'), (TIME, 1183, "time_out", 8, b'd'),
    (TIMESTAMP, 1115, "timestamp_out", 8, b'd'), (TIMESTAMPTZ, 1185, "timestamptz_out", 8, b'd'),
    (UUID, 2951, "uuid_out", 16, b'c'),
];

pub struct Compiler<'a> {
    /// The table whose column numbers the filter uses.
    pub owner: &'a Table,
    /// The table whose rows it reads.
    pub table: &'a Table,
    pub database: &'a Database,
    pub major: Major,
}

impl Compiler<'_> {
    /// Compiles the text of a `pg_node_tree`.
    pub fn compile(&self, tree: &[u8]) -> Result<Expr> {
        Ok(self.expr(&need(Tree::parse(tree))?)?.0)
    }

    fn expr(&self, node: &Tree) -> Result<Typed> {
        let argument = || self.expr(need(node.field("arg"))?);
        let boxed = || argument().map(|(expr, _)| Box::new(expr));
        let not_if = |negate, expr| match negate {
            true => Expr::Not(Box::new(expr)),
            false => expr,
        };
        let condition = match need(node.kind())? {
            "VAR" => return self.column(need(node.scalar("varattno"))?),
            "CONST" => {
                let ty = Oid(need(node.scalar("consttype"))?);
                return self.constant(ty, stored(node)?.as_deref());
            }
            "FUNCEXPR" => return self.cast(node),
            "COLLATEEXPR" => return argument(),
            "RELABELTYPE" => match (argument()?, Oid(need(node.scalar("resulttype"))?)) {
                ((expr, TEXT | VARCHAR | BPCHAR), to @ (TEXT | VARCHAR | BPCHAR)) => {
                    return Ok((expr, to));
                }
                ((_, from), to) => refuse!("a cast between the types with OIDs {from} and {to}"),
            },
            "BOOLEXPR" => {
                let terms = need(node.list("args"))?.iter();
                let terms = terms
                    .map(|it| Ok(self.expr(it)?.0))
                    .collect::<Result<_>>()?;
                match need(node.field("boolop").and_then(Tree::word))? {
                    "and" => Expr::All(terms),
                    "or" => Expr::Any(terms),
                    "not" => not_if(true, Expr::All(terms)),
                    _ => return Err(Refusal::unreadable()),
                }
            }
            "NULLTEST" if need(node.scalar("argisrow"))? => refuse!("IS NULL on a row"),
            "NULLTEST" => not_if(
                need(node.scalar::<u8>("nulltesttype"))? == 1,
                Expr::IsNull(boxed()?),
            ),
            // TRUE, FALSE and UNKNOWN, each followed by its negation.
            "BOOLEANTEST" => match need(node.scalar::<u8>("booltesttype"))? {
                test @ 0..4 => not_if(test % 2 == 1, Expr::Is(boxed()?, test < 2)),
                test => not_if(test % 2 == 1, Expr::IsNull(boxed()?)),
            },
            kind @ ("OPEXPR" | "DISTINCTEXPR" | "SCALARARRAYOPEXPR") => {
                self.operator(kind, node)?
            }
            kind => return Err(Refusal(construct(kind))),
        };
        Ok((condition, BOOL))
    }

    fn column(&self, number: i16) -> Result<Typed> {
        let found = (self.owner.columns.iter().find(|it| it.number == number)).and_then(|column| {
            let index = self
                .table
                .columns
                .iter()
                .position(|it| it.name == column.name);
            Some((column, &column.name, index?))
        });
        match found {
            None => refuse!("the whole row, or a column that the source's `exclude` lists"),
            Some((column, name, _)) if column.generated == Some(Generated::Virtual) => {
                refuse!("the virtual generated column \"{name}\"")
            }
            Some((column, _, index)) => Ok((Expr::Column(index), column.type_oid)),
        }
    }

    fn cast(&self, node: &Tree) -> Result<Typed> {
        let function = need(node.scalar("funcid"))?;
        let expr = match need(node.list("args"))? {
            [argument] if PLAIN_CASTS.contains(&function) => self.expr(argument)?.0,
            [argument] if function == FLOAT4_TO_FLOAT8 => widened(self.expr(argument)?),
            [argument] if function == BPCHAR_TO_TEXT => {
                Expr::Unpad(Box::new(self.expr(argument)?.0))
            }
            _ => refuse!("a function or cast (SELECT {function}::regprocedure)"),
        };
        Ok((expr, Oid(need(node.scalar("funcresulttype"))?)))
    }

    fn operator(&self, kind: &str, node: &Tree) -> Result<Expr> {
        let operator = need(node.scalar("opno"))?;
        let comparison = OPERATORS.iter().find_map(|(operators, order)| {
            let index = operators.iter().position(|&known| known == operator)?;
            Some((index, *order))
        });
        let is_like = LIKE.contains(&operator);
        let (left, right) = match need(node.list("args"))? {
            [left, right] if comparison.is_some() || is_like || NOT_LIKE.contains(&operator) => {
                (left, right)
            }
            _ if ILIKE.contains(&operator) => refuse!("ILIKE"),
            _ => refuse!("an operator (SELECT {operator}::regoperator)"),
        };
        // Every built-in collation takes texts as equal only if their bytes are.
        if comparison.is_some_and(|(index, _)| index >= 2) {
            self.check_collation(need(node.scalar("inputcollid"))?)?;
        }

        let value = widened(self.expr(left)?);
        let (others, escape) = match (kind, comparison) {
            ("DISTINCTEXPR", Some((_, order))) => {
                let pair = [value, widened(self.expr(right)?)];
                return Ok(Expr::Distinct(Box::new(pair), order));
            }
            ("SCALARARRAYOPEXPR", _) => (self.elements(right)?, None),
            (_, None) if right.scalar("funcid") == Some(LIKE_ESCAPE) => {
                match need(right.list("args"))? {
                    [pattern, escape] => (vec![self.expr(pattern)?], Some(self.expr(escape)?.0)),
                    _ => return Err(Refusal::unreadable()),
                }
            }
            _ => (vec![self.expr(right)?], None),
        };
        let test = |other: Typed| match comparison {
            Some((index, order)) => Ok(Test::Compare(order, COMPARISONS[index], widened(other))),
            None => (self.pattern(&other.0, escape.as_ref())).map(|it| Test::Like(it, is_like)),
        };
        Ok(Expr::Test {
            value: Box::new(value),
            tests: others.into_iter().map(test).collect::<Result<_>>()?,
            all: node.scalar("useOr") == Some(false),
        })
    }

    fn check_collation(&self, collation: u32) -> Result<()> {
        match collation {
            DEFAULT_COLLATION if self.database.bytewise_collation => Ok(()),
            _ if BYTEWISE_COLLATIONS.contains(&collation) => Ok(()),
            _ => Err(Refusal("<, <=, > or >= on text under a collation that is not bytewise, as COLLATE \"C\" is".into())),
        }
    }

    fn pattern(&self, pattern: &Expr, escape: Option<&Expr>) -> Result<Option<LikePattern>> {
        let backslash = Expr::Constant(Some(b"\\".to_vec()));
        let encoding = self.database.encoding;
        match (pattern, escape.unwrap_or(&backslash)) {
            (Expr::Constant(Some(pattern)), Expr::Constant(Some(escape))) => {
                let single =
                    (escape.first()).is_none_or(|&it| encoding.char_length(it) == escape.len());
                match LikePattern::new(pattern, escape, encoding).filter(|_| single) {
                    None => refuse!("a LIKE pattern with an invalid escape"),
                    pattern => Ok(pattern),
                }
            }
            (Expr::Constant(_), Expr::Constant(_)) => Ok(None),
            _ => refuse!("a LIKE pattern that is not a constant"),
        }
    }

    /// Compiles the right side of `IN`, `ANY` or `ALL`.
    fn elements(&self, node: &Tree) -> Result<Vec<Typed>> {
        match node.kind() {
            Some("ARRAYEXPR") => (need(node.list("elements"))?.iter())
                .map(|it| self.expr(it))
                .collect(),
            Some("CONST") => {
                let array = need(node.scalar::<u32>("consttype"))?;
                let &(ty, _, _, length, align) =
                    need(CONSTANTS.iter().find(|known| known.1 == array))?;
                let bytes = stored(node)?;
                // Against a NULL array, as against one NULL element, the answer is unknown.
                let elements = match &bytes {
                    Some(bytes) => array_elements(bytes, TypeLayout::new(length, align))?,
                    None => vec![None],
                };
                elements
                    .into_iter()
                    .map(|it| self.constant(ty, it))
                    .collect()
            }
            _ => refuse!("ANY or ALL over an array that is not written out"),
        }
    }

    fn constant(&self, ty: Oid, value: Option<&[u8]>) -> Result<Typed> {
        let Some(value) = value else {
            return Ok((Expr::Constant(None), ty));
        };
        let &(_, _, output, length, align) = (CONSTANTS.iter().find(|known| known.0 == ty))
            .ok_or_else(|| Refusal(format!("a constant of another type (SELECT {ty}::regtype)")))?;
        let printer = Type {
            layout: TypeLayout::new(length, align),
            shape: Shape::Scalar(need(Scalar::with_output_function(output.as_bytes()))?),
        };
        let context = Context {
            major: self.major,
            names: &NoNames,
        };
        let mut text = Vec::new();
        printer.print(value, &context, &mut text)?;
        Ok((Expr::Constant(Some(text)), ty))
    }
}

/// Returns the bytes of a constant, without a length header.
fn stored(node: &Tree) -> Result<Option<Vec<u8>>> {
    if need(node.scalar("constisnull"))? {
        return Ok(None);
    }
    let bytes = need(node.bytes("constvalue"))?;
    let layout = TypeLayout::new(need(node.scalar("constlen"))?, b'c');
    Ok(Some(layout.read(&bytes, &mut 0)?.unpack()?.into_owned()))
}

/// Widens a `real`, since floats are compared as `double precision`.
fn widened((expr, ty): Typed) -> Expr {
    match ty {
        FLOAT4 => Expr::Widen(Box::new(expr)),
        _ => expr,
    }
}

/// Returns what SQL calls a kind of node.
fn construct(kind: &str) -> String {
    match kind {
        "MINMAXEXPR" => "GREATEST or LEAST".into(),
        "ROWCOMPAREEXPR" => "a comparison of rows".into(),
        _ => kind.trim_end_matches("EXPR").into(),
    }
}

fn need<T>(part: Option<T>) -> Result<T> {
    part.ok_or_else(Refusal::unreadable)
}

impl From<Malformed> for Refusal {
    fn from(error: Malformed) -> Self {
        Self(format!("a damaged constant ({error})"))
    }
}

/// No type of constant prints a name.
struct NoNames;

impl ObjectNames for NoNames {
    fn name(&self, _: ObjectKind, _: Oid) -> Option<Vec<u8>> {
        None
    }
}
