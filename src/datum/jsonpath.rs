//! `jsonpath` (`utils/jsonpath.h`). Each item is a `JsonPathItemType`, the offset `nextPos` of the
//! item that follows it in its path, and what its type calls for. Offsets count from the item that
//! holds them, and zero means none.

use super::jsonb::embedded_numeric;
use super::{Input, Malformed, Result, write};
use crate::wal::{Major, feature};

const CORRUPT: Malformed = Malformed("a jsonpath value is corrupt");

const JSONPATH_VERSION: u32 = 1;
const JSONPATH_LAX: u32 = 0x8000_0000;
const JSP_REGEX_ICASE: u8 = 0x01;
const JSP_REGEX_DOTALL: u8 = 0x02;
const JSP_REGEX_MLINE: u8 = 0x04;
const JSP_REGEX_WSPACE: u8 = 0x08;
const JSP_REGEX_QUOTE: u8 = 0x10;

/// The priority of an item that is not an operator.
const TIGHTEST: u8 = 6;

/// Expressions nest as deeply as the server's stack allowed, so this keeps a stack of its own.
pub fn jsonpath(mut input: Input, major: Major, out: &mut Vec<u8>) -> Result {
    let header = input.u32()?;
    if header & !JSONPATH_LAX != JSONPATH_VERSION {
        return Err(CORRUPT);
    }
    let start = out.len();
    if header & JSONPATH_LAX == 0 {
        out.extend_from_slice(b"strict ");
    }
    let mut printer = PathPrinter {
        items: input,
        major,
        unread: input.0.len(),
        steps: vec![Step::Item(0, Position::Operand(TIGHTEST))],
    };
    while let Some(step) = printer.steps.pop() {
        match step {
            Step::Item(at, position) => printer.item(at, position, out)?,
            Step::Text(text) => out.extend_from_slice(text.as_bytes()),
            Step::Pattern(pattern, flags) => like_regex(pattern, flags, out),
        }
        write::check_length(out.len() - start)?;
    }
    Ok(())
}

enum Step<'a> {
    Item(usize, Position),
    Text(&'static str),
    Pattern(&'a [u8], u32),
}

#[derive(Clone, Copy, PartialEq)]
enum Position {
    /// The item is an operand of an operator with this priority.
    Operand(u8),
    /// The item is between delimiters, where it needs no parentheses of its own.
    Enclosed,
    /// The item follows another of its path.
    Next,
}

struct PathPrinter<'a> {
    items: Input<'a>,
    major: Major,
    /// No byte belongs to two items. Counting them stops offsets that loop or meet.
    unread: usize,
    /// What is left to print, last first.
    steps: Vec<Step<'a>>,
}

impl<'a> PathPrinter<'a> {
    /// Prints how the item at `at` begins, and leaves the rest of it in `steps`.
    fn item(&mut self, at: usize, position: Position, out: &mut Vec<u8>) -> Result {
        let item_type = self.items.at(at)?.u8()?;
        let kind = *ITEM_TYPES.get(usize::from(item_type)).ok_or(CORRUPT)?;
        let aligned = (at + size_of_val(&item_type)).next_multiple_of(align_of::<i32>());
        let mut input = self.items.at(aligned)?;
        let size = input.0.len();
        let next = read_offset(at, &mut input)?;
        let parenthesized = match (kind, position) {
            (Kind::Numeric, _) => {
                next.is_some() && self.major.has(feature::JSONPATH_NUMBER_PARENTHESES)
            }
            (_, Position::Enclosed) => false,
            (_, Position::Operand(outer)) => kind.priority().is_some_and(|own| own <= outer),
            (_, Position::Next) => kind.priority().is_some(),
        };
        if position == Position::Next && matches!(kind, Kind::Key | Kind::AnyKey | Kind::Any) {
            out.push(b'.');
        }
        self.steps
            .extend(next.map(|at| Step::Item(at, Position::Next)));
        if parenthesized {
            out.push(b'(');
            self.steps.push(Step::Text(")"));
        }
        let planned = self.steps.len();
        self.body(kind, at, &mut input, out)?;
        self.steps[planned..].reverse();
        let read = size - input.0.len();
        self.unread = self.unread.checked_sub(read).ok_or(CORRUPT)?;
        Ok(())
    }

    /// Reads the item's `content`, and adds its steps in the order in which they are to print.
    fn body(&mut self, kind: Kind, at: usize, input: &mut Input<'a>, out: &mut Vec<u8>) -> Result {
        let operand = |input: &mut Input, position| {
            Ok(Step::Item(
                read_offset(at, input)?.ok_or(CORRUPT)?,
                position,
            ))
        };
        let steps = &mut self.steps;
        match kind {
            Kind::Word(word) => out.extend_from_slice(word.as_bytes()),
            Kind::Unstored => return Err(CORRUPT),
            Kind::AnyKey => out.push(b'*'),
            Kind::Bool => out.extend_from_slice(if input.u8()? == 0 { b"false" } else { b"true" }),
            Kind::Numeric => embedded_numeric(input.0, out)?,
            Kind::String | Kind::Key => write::json_string(string(input)?, out),
            Kind::Variable => {
                out.push(b'$');
                write::json_string(string(input)?, out);
            }
            Kind::Any => any_bounds(input.u32()?, input.u32()?, out),
            Kind::Binary(symbol, priority) => {
                let position = Position::Operand(priority);
                let (left, right) = (operand(input, position)?, operand(input, position)?);
                steps.extend([left, Step::Text(symbol), right]);
            }
            Kind::Sign(sign) => {
                out.push(sign);
                steps.push(operand(input, Position::Operand(TIGHTEST - 1))?);
            }
            Kind::LikeRegex => {
                let flags = input.u32()?;
                steps.push(operand(input, Position::Operand(TIGHTEST))?);
                steps.push(Step::Pattern(string(input)?, flags));
            }
            Kind::Call(before, arguments, after) => {
                out.extend_from_slice(before.as_bytes());
                for separator in ["", ","].into_iter().take(arguments) {
                    if let Some(argument) = read_offset(at, input)? {
                        steps.extend([
                            Step::Text(separator),
                            Step::Item(argument, Position::Enclosed),
                        ]);
                    }
                }
                steps.push(Step::Text(after));
            }
            Kind::IndexArray => {
                out.push(b'[');
                for index in 0..input.u32()? {
                    steps.extend((index > 0).then_some(Step::Text(",")));
                    steps.push(operand(input, Position::Enclosed)?);
                    if let Some(end) = read_offset(at, input)? {
                        steps.extend([Step::Text(" to "), Step::Item(end, Position::Enclosed)]);
                    }
                }
                steps.push(Step::Text("]"));
            }
        }
        Ok(())
    }
}

/// Reads an offset from the item at `at`.
fn read_offset(at: usize, input: &mut Input) -> Result<Option<usize>> {
    let offset = input.count()?;
    Ok((offset != 0).then_some(at.saturating_add(offset)))
}

fn string<'a>(input: &mut Input<'a>) -> Result<&'a [u8]> {
    let length = input.count()?;
    input.take(length)
}

fn any_bounds(first: u32, last: u32, out: &mut Vec<u8>) {
    let level = |level: u32, out: &mut Vec<u8>| match level {
        u32::MAX => out.extend_from_slice(b"last"),
        _ => write::integer(level, out),
    };
    out.extend_from_slice(b"**");
    if (first, last) != (0, u32::MAX) {
        out.push(b'{');
        level(first, out);
        if first != last {
            out.extend_from_slice(b" to ");
            level(last, out);
        }
        out.push(b'}');
    }
}

fn like_regex(pattern: &[u8], flags: u32, out: &mut Vec<u8>) {
    out.extend_from_slice(b" like_regex ");
    write::json_string(pattern, out);
    if flags != 0 {
        out.extend_from_slice(b" flag \"");
        let letters = [
            (JSP_REGEX_ICASE, b'i'),
            (JSP_REGEX_DOTALL, b's'),
            (JSP_REGEX_MLINE, b'm'),
            (JSP_REGEX_WSPACE, b'x'),
            (JSP_REGEX_QUOTE, b'q'),
        ];
        write::flags(flags as u8, &letters, out);
        out.push(b'"');
    }
}

/// How an item is stored and printed.
#[derive(Clone, Copy)]
enum Kind {
    Word(&'static str),
    Bool,
    Numeric,
    String,
    Variable,
    Key,
    AnyKey,
    Any,
    IndexArray,
    /// An operator, with its priority.
    Binary(&'static str, u8),
    Sign(u8),
    LikeRegex,
    /// Only the parser makes such an item.
    Unstored,
    /// A text, the most arguments that may follow it, and a closing text.
    Call(&'static str, usize, &'static str),
}

/// The `JsonPathItemType`s, in order. New majors only add to them.
const ITEM_TYPES: &[Kind] = &[
    Kind::Word("null"),                   // jpiNull
    Kind::String,                         // jpiString
    Kind::Numeric,                        // jpiNumeric
    Kind::Bool,                           // jpiBool
    Kind::Binary(" && ", 1),              // jpiAnd
    Kind::Binary(" || ", 0),              // jpiOr
    Kind::Call("!(", 1, ")"),             // jpiNot
    Kind::Call("(", 1, ") is unknown"),   // jpiIsUnknown
    Kind::Binary(" == ", 2),              // jpiEqual
    Kind::Binary(" != ", 2),              // jpiNotEqual
    Kind::Binary(" < ", 2),               // jpiLess
    Kind::Binary(" > ", 2),               // jpiGreater
    Kind::Binary(" <= ", 2),              // jpiLessOrEqual
    Kind::Binary(" >= ", 2),              // jpiGreaterOrEqual
    Kind::Binary(" + ", 3),               // jpiAdd
    Kind::Binary(" - ", 3),               // jpiSub
    Kind::Binary(" * ", 4),               // jpiMul
    Kind::Binary(" / ", 4),               // jpiDiv
    Kind::Binary(" % ", 4),               // jpiMod
    Kind::Sign(b'+'),                     // jpiPlus
    Kind::Sign(b'-'),                     // jpiMinus
    Kind::Word("[*]"),                    // jpiAnyArray
    Kind::AnyKey,                         // jpiAnyKey
    Kind::IndexArray,                     // jpiIndexArray
    Kind::Any,                            // jpiAny
    Kind::Key,                            // jpiKey
    Kind::Word("@"),                      // jpiCurrent
    Kind::Word("$"),                      // jpiRoot
    Kind::Variable,                       // jpiVariable
    Kind::Call("?(", 1, ")"),             // jpiFilter
    Kind::Call("exists (", 1, ")"),       // jpiExists
    Kind::Word(".type()"),                // jpiType
    Kind::Word(".size()"),                // jpiSize
    Kind::Word(".abs()"),                 // jpiAbs
    Kind::Word(".floor()"),               // jpiFloor
    Kind::Word(".ceiling()"),             // jpiCeiling
    Kind::Word(".double()"),              // jpiDouble
    Kind::Call(".datetime(", 1, ")"),     // jpiDatetime
    Kind::Word(".keyvalue()"),            // jpiKeyValue
    Kind::Unstored,                       // jpiSubscript
    Kind::Word("last"),                   // jpiLast
    Kind::Binary(" starts with ", 2),     // jpiStartsWith
    Kind::LikeRegex,                      // jpiLikeRegex
    Kind::Word(".bigint()"),              // jpiBigint
    Kind::Word(".boolean()"),             // jpiBoolean
    Kind::Word(".date()"),                // jpiDate
    Kind::Call(".decimal(", 2, ")"),      // jpiDecimal
    Kind::Word(".integer()"),             // jpiInteger
    Kind::Word(".number()"),              // jpiNumber
    Kind::Word(".string()"),              // jpiStringFunc
    Kind::Call(".time(", 1, ")"),         // jpiTime
    Kind::Call(".time_tz(", 1, ")"),      // jpiTimeTz
    Kind::Call(".timestamp(", 1, ")"),    // jpiTimestamp
    Kind::Call(".timestamp_tz(", 1, ")"), // jpiTimestampTz
    Kind::Call(".replace(", 2, ")"),      // jpiStrReplace
    Kind::Word(".lower()"),               // jpiStrLower
    Kind::Word(".upper()"),               // jpiStrUpper
    Kind::Call(".ltrim(", 1, ")"),        // jpiStrLtrim
    Kind::Call(".rtrim(", 1, ")"),        // jpiStrRtrim
    Kind::Call(".btrim(", 1, ")"),        // jpiStrBtrim
    Kind::Word(".initcap()"),             // jpiStrInitcap
    Kind::Call(".split_part(", 2, ")"),   // jpiStrSplitPart
];

impl Kind {
    /// Returns the `operationPriority` of an operator.
    fn priority(self) -> Option<u8> {
        match self {
            Self::Binary(_, priority) => Some(priority),
            Self::Sign(_) => Some(TIGHTEST - 1),
            Self::LikeRegex => Some(TIGHTEST),
            _ => None,
        }
    }
}
