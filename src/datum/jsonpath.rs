//! `jsonpath`. Each item is a kind, the offset of the item that follows it in its path, and what
//! the kind calls for. Offsets count from the item that holds them, and zero means none.

use super::input::Input;
use super::jsonb::embedded_numeric;
use super::{Malformed, write};
use crate::wal::{Major, feature};

const CORRUPT: Malformed = Malformed("a jsonpath value is corrupt");

const VERSION: u32 = 1;
const LAX: u32 = 1 << 31;

/// The priority of an item that is not an operator.
const TIGHTEST: u8 = 6;

/// Expressions nest as deeply as the server's stack allowed, so this keeps a stack of its own.
pub fn jsonpath(mut input: Input, major: Major, out: &mut Vec<u8>) -> Result<(), Malformed> {
    let header = input.u32()?;
    if header & !LAX != VERSION {
        return Err(CORRUPT);
    }
    let start = out.len();
    if header & LAX == 0 {
        out.extend_from_slice(b"strict ");
    }
    let mut printer = Printer {
        items: input.0,
        major,
        unread: input.0.len(),
        steps: vec![Step::Item(0, Place::Operand(TIGHTEST))],
    };
    while let Some(step) = printer.steps.pop() {
        match step {
            Step::Item(at, place) => printer.item(at, place, out)?,
            Step::Text(text) => out.extend_from_slice(text.as_bytes()),
            Step::Pattern(pattern, flags) => like_regex(pattern, flags, out),
        }
        write::check_length(out.len() - start)?;
    }
    Ok(())
}

enum Step<'a> {
    Item(usize, Place),
    Text(&'static str),
    Pattern(&'a [u8], u32),
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    /// Of an operator with this priority.
    Operand(u8),
    /// Between delimiters, where it needs no parentheses of its own.
    Enclosed,
    /// After another item of its path.
    Next,
}

struct Printer<'a> {
    items: &'a [u8],
    major: Major,
    /// No byte belongs to two items. Counting them stops offsets that loop or meet.
    unread: usize,
    /// What is left to print, last first.
    steps: Vec<Step<'a>>,
}

impl<'a> Printer<'a> {
    /// Prints how the item at `at` begins, and leaves the rest of it in `steps`.
    fn item(&mut self, at: usize, place: Place, out: &mut Vec<u8>) -> Result<(), Malformed> {
        let kind = Kind::numbered(Input::at(self.items, at)?.u8()?).ok_or(CORRUPT)?;
        let mut input = Input::at(self.items, (at + 1).next_multiple_of(4))?;
        let size = input.0.len();
        let next = follow(at, &mut input)?;
        let parenthesized = match (kind, place) {
            (Kind::Number, _) => {
                next.is_some() && self.major.has(feature::JSONPATH_NUMBER_PARENTHESES)
            }
            (_, Place::Enclosed) => false,
            (_, Place::Operand(outer)) => kind.priority().is_some_and(|own| own <= outer),
            (_, Place::Next) => kind.priority().is_some(),
        };
        if place == Place::Next && matches!(kind, Kind::Key | Kind::AnyKey | Kind::Descendants) {
            out.push(b'.');
        }
        self.steps
            .extend(next.map(|at| Step::Item(at, Place::Next)));
        if parenthesized {
            out.push(b'(');
            self.steps.push(Step::Text(")"));
        }
        let planned = self.steps.len();
        self.body(kind, at, &mut input, out)?;
        self.steps[planned..].reverse();
        self.unread = self
            .unread
            .checked_sub(size - input.0.len())
            .ok_or(CORRUPT)?;
        Ok(())
    }

    /// Adds its steps in the order in which they are to print.
    fn body(
        &mut self,
        kind: Kind,
        at: usize,
        input: &mut Input<'a>,
        out: &mut Vec<u8>,
    ) -> Result<(), Malformed> {
        let operand =
            |input: &mut Input, place| Ok(Step::Item(follow(at, input)?.ok_or(CORRUPT)?, place));
        let steps = &mut self.steps;
        match kind {
            Kind::Word(word) => out.extend_from_slice(word.as_bytes()),
            Kind::AnyKey => out.push(b'*'),
            Kind::Bool => out.extend_from_slice(if input.u8()? == 0 { b"false" } else { b"true" }),
            Kind::Number => embedded_numeric(input.0, out)?,
            Kind::String | Kind::Key => write::json_string(string(input)?, out),
            Kind::Variable => {
                out.push(b'$');
                write::json_string(string(input)?, out);
            }
            Kind::Descendants => descendants(input.u32()?, input.u32()?, out),
            Kind::Binary(symbol, priority) => {
                let place = Place::Operand(priority);
                steps.extend([
                    operand(input, place)?,
                    Step::Text(symbol),
                    operand(input, place)?,
                ]);
            }
            Kind::Sign(sign) => {
                out.push(sign);
                steps.push(operand(input, Place::Operand(TIGHTEST - 1))?);
            }
            Kind::LikeRegex => {
                let flags = input.u32()?;
                steps.push(operand(input, Place::Operand(TIGHTEST))?);
                steps.push(Step::Pattern(string(input)?, flags));
            }
            Kind::Call(before, arguments, after) => {
                out.extend_from_slice(before.as_bytes());
                for separator in ["", ","].into_iter().take(arguments) {
                    if let Some(argument) = follow(at, input)? {
                        steps
                            .extend([Step::Text(separator), Step::Item(argument, Place::Enclosed)]);
                    }
                }
                steps.push(Step::Text(after));
            }
            Kind::Subscripts => {
                out.push(b'[');
                for index in 0..input.u32()? {
                    steps.extend((index > 0).then_some(Step::Text(",")));
                    steps.push(operand(input, Place::Enclosed)?);
                    if let Some(end) = follow(at, input)? {
                        steps.extend([Step::Text(" to "), Step::Item(end, Place::Enclosed)]);
                    }
                }
                steps.push(Step::Text("]"));
            }
        }
        Ok(())
    }
}

/// Reads an offset from the item at `at`.
fn follow(at: usize, input: &mut Input) -> Result<Option<usize>, Malformed> {
    let offset = input.count()?;
    Ok((offset != 0).then_some(at.saturating_add(offset)))
}

fn string<'a>(input: &mut Input<'a>) -> Result<&'a [u8], Malformed> {
    let length = input.count()?;
    input.take(length)
}

fn descendants(first: u32, last: u32, out: &mut Vec<u8>) {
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
        write::flags(
            flags,
            &[(1, b'i'), (2, b's'), (4, b'm'), (8, b'x'), (16, b'q')],
            out,
        );
        out.push(b'"');
    }
}

#[derive(Clone, Copy)]
enum Kind {
    Word(&'static str),
    Bool,
    Number,
    String,
    Variable,
    Key,
    AnyKey,
    Descendants,
    Subscripts,
    /// With its priority.
    Binary(&'static str, u8),
    Sign(u8),
    LikeRegex,
    /// Up to so many arguments, between two texts.
    Call(&'static str, usize, &'static str),
}

impl Kind {
    /// By `JsonPathItemType`, to which new majors only add.
    fn numbered(number: u8) -> Option<Self> {
        Some(match number {
            0 => Self::Word("null"),
            1 => Self::String,
            2 => Self::Number,
            3 => Self::Bool,
            4 => Self::Binary(" && ", 1),
            5 => Self::Binary(" || ", 0),
            6 => Self::Call("!(", 1, ")"),
            7 => Self::Call("(", 1, ") is unknown"),
            8 => Self::Binary(" == ", 2),
            9 => Self::Binary(" != ", 2),
            10 => Self::Binary(" < ", 2),
            11 => Self::Binary(" > ", 2),
            12 => Self::Binary(" <= ", 2),
            13 => Self::Binary(" >= ", 2),
            14 => Self::Binary(" + ", 3),
            15 => Self::Binary(" - ", 3),
            16 => Self::Binary(" * ", 4),
            17 => Self::Binary(" / ", 4),
            18 => Self::Binary(" % ", 4),
            19 => Self::Sign(b'+'),
            20 => Self::Sign(b'-'),
            21 => Self::Word("[*]"),
            22 => Self::AnyKey,
            23 => Self::Subscripts,
            24 => Self::Descendants,
            25 => Self::Key,
            26 => Self::Word("@"),
            27 => Self::Word("$"),
            28 => Self::Variable,
            29 => Self::Call("?(", 1, ")"),
            30 => Self::Call("exists (", 1, ")"),
            31 => Self::Word(".type()"),
            32 => Self::Word(".size()"),
            33 => Self::Word(".abs()"),
            34 => Self::Word(".floor()"),
            35 => Self::Word(".ceiling()"),
            36 => Self::Word(".double()"),
            37 => Self::Call(".datetime(", 1, ")"),
            38 => Self::Word(".keyvalue()"),
            40 => Self::Word("last"),
            41 => Self::Binary(" starts with ", 2),
            42 => Self::LikeRegex,
            43 => Self::Word(".bigint()"),
            44 => Self::Word(".boolean()"),
            45 => Self::Word(".date()"),
            46 => Self::Call(".decimal(", 2, ")"),
            47 => Self::Word(".integer()"),
            48 => Self::Word(".number()"),
            49 => Self::Word(".string()"),
            50 => Self::Call(".time(", 1, ")"),
            51 => Self::Call(".time_tz(", 1, ")"),
            52 => Self::Call(".timestamp(", 1, ")"),
            53 => Self::Call(".timestamp_tz(", 1, ")"),
            _ => return None,
        })
    }

    /// How tightly it binds, if it is an operator.
    fn priority(self) -> Option<u8> {
        match self {
            Self::Binary(_, priority) => Some(priority),
            Self::Sign(_) => Some(TIGHTEST - 1),
            Self::LikeRegex => Some(TIGHTEST),
            _ => None,
        }
    }
}
