//! Strings of bytes: tuples, index entries and the main data of records.
//!
//! A short one is coded a word at a time. Each byte is as predicted, or repeats one in the
//! [`History`], or is a surprise and is spelt out. A long one goes to the general compressor, which
//! is better and much faster for text and for what does not compress.

use super::history::History;
use super::model::{Context, Model, Undecodable, context, table};
use super::range::Coder;
use super::word::{self, Column, Mask, WORD, Word};
use crate::wal::headers::MAXIMUM_ALIGNOF;

/// The longest string that is modelled when nothing is known of it.
const SHORT: usize = 256;
const COLUMNS: usize = 1 << 13;
/// About what a surprise costs, in bits.
const SURPRISE: u32 = 6;

/// What a word has beside predicted bytes. These are flags.
mod has {
    pub const SURPRISES: u8 = 1;
    pub const REPEATS: u8 = 2;
    /// The repeats are at another distance than the last ones.
    pub const DISTANCE: u8 = 4;
    pub const ONLY_REPEATS: u8 = 8;

    // These would make no sense as flags, and stand for a word that is sent as it is.
    pub const NOISE: u8 = ONLY_REPEATS | SURPRISES;
    pub const VERBATIM: u8 = NOISE | REPEATS;
}

/// How hard an encoder tries. A decoder need not know.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effort {
    /// Everything is passed through.
    None,
    /// What is mostly new is passed through, since that is what the model is slow at.
    Fast,
    Full,
}

/// How the encoder has chosen to code a word.
#[derive(Default)]
struct Plan {
    has: u8,
    distance: usize,
    repeats: Mask,
    surprises: Mask,
}

/// A [`Model`], and what it takes to code strings with it.
pub struct Values<C> {
    pub model: Model<C>,
    pub history: History,
    /// Whether the encoder makes new bytes findable from any byte on, and not only where a word or
    /// a run of them starts. That is slower, and items on pages are aligned anyway.
    pub marks_all: bool,
    pub effort: Effort,
    columns: Box<[Column; COLUMNS]>,
    /// That of the last repeat.
    distance: usize,
}

impl<C: Coder> Values<C> {
    pub fn new() -> Self {
        Self {
            model: Model::new(),
            history: History::new(C::ENCODES),
            marks_all: true,
            effort: Effort::Full,
            columns: table(),
            distance: 0,
        }
    }

    /// Codes a string, and adds it to the history. It is predicted by `expected` as far as that
    /// goes, and beyond it by the last string of this context.
    pub fn code(&mut self, context: Context, expected: &[u8], bytes: &mut [u8]) {
        if bytes.len() <= SHORT {
            return self.words(context, expected, bytes);
        }
        self.model.coder.verbatim(bytes);
        // The items that a split moves come this way, and are seen again in the new page's image.
        self.history.add_findable(bytes, MAXIMUM_ALIGNOF);
    }

    /// Codes a string that was `old`, and in which bytes may have been put or taken out since.
    pub fn code_changed(
        &mut self,
        context: Context,
        old: &[u8],
        bytes: &mut [u8],
    ) -> Result<(), Undecodable> {
        let may_have_shifted =
            bytes.len() > SHORT || bytes.len() > 4 * WORD && old.len() != bytes.len();
        if old.is_empty() || !may_have_shifted {
            self.code(context, old, bytes);
            return Ok(());
        }
        let pairs = old.iter().zip(&*bytes);
        let same = pairs
            .take_while(|(old, new)| C::ENCODES && old == new)
            .count();
        let most = old.len().min(bytes.len());
        let same = WORD
            * self
                .model
                .bounded(context!("same" in context), same / WORD, most / WORD)?;
        bytes[..same].copy_from_slice(&old[..same]);
        // What has only shifted is then a repeat.
        self.history.add_findable(&old[same..], 1);
        self.words(
            context!("rest" in context),
            &old[same..],
            &mut bytes[same..],
        );
        Ok(())
    }

    fn words(&mut self, context: Context, expected: &[u8], bytes: &mut [u8]) {
        let (first, mut had) = (context.index(COLUMNS), 0);
        let mut at = 0;
        while at < bytes.len() {
            let column = (first + at.min(SHORT) / WORD) % COLUMNS;
            let predicted = self.predict(column, expected, at);
            let (plan, given) = match C::ENCODES {
                true => (
                    self.plan(column, predicted, expected, bytes, at),
                    word::load(&bytes[at..]),
                ),
                false => Default::default(),
            };
            let here = context.and(at.min(SHORT));
            had = self
                .model
                .choice(context!("word" in here, had & !has::DISTANCE), plan.has);
            let word = match had {
                0 => predicted,
                has::NOISE => {
                    let part = |shift| {
                        Word::from(self.model.coder.noise((given >> shift) as u16)) << shift
                    };
                    [0, 16, 32, 48].into_iter().map(part).sum()
                }
                has::VERBATIM => {
                    let mut bytes = given.to_le_bytes();
                    self.model.coder.verbatim(&mut bytes);
                    Word::from_le_bytes(bytes)
                }
                _ => {
                    let word = self.repeats(here, had, &plan, at, predicted);
                    self.surprises(here, had, column, plan.surprises, word, given)
                }
            };
            match bytes[at..].first_chunk_mut() {
                Some(whole) => *whole = word.to_le_bytes(),
                None => bytes[at..]
                    .iter_mut()
                    .zip(word.to_le_bytes())
                    .for_each(|(to, byte)| *to = byte),
            }
            self.columns[column].learn(word);
            at += WORD;
        }
        self.history.add(bytes);
    }

    #[inline(always)]
    fn predict(&self, column: usize, expected: &[u8], at: usize) -> Word {
        let expected = expected.get(at..).unwrap_or_default();
        let usual = self.columns[column % COLUMNS].predict();
        word::blend(usual, word::first(expected.len()), word::load(expected))
    }

    /// Returns `word` with the bytes that repeat.
    #[inline(always)]
    fn repeats(&mut self, here: Context, had: u8, plan: &Plan, at: usize, word: Word) -> Word {
        if had & has::DISTANCE != 0 {
            self.distance = self
                .model
                .number(context!("distance" in here), plan.distance);
        }
        let mask = match had & (has::REPEATS | has::ONLY_REPEATS) {
            0 => return word,
            has::REPEATS => self.model.byte(context!("repeats" in here), plan.repeats),
            _ => Mask::MAX,
        };
        word::blend(word, mask, self.history.behind(at, self.distance))
    }

    /// Returns `word` with the bytes that surprise, which an encoder takes from `given`.
    #[inline(always)]
    fn surprises(
        &mut self,
        here: Context,
        had: u8,
        column: usize,
        mask: Mask,
        mut word: Word,
        given: Word,
    ) -> Word {
        if had & has::SURPRISES == 0 {
            return word;
        }
        let (model, column) = (&mut self.model, &mut self.columns[column]);
        for place in
            word::places(model.byte(context!("surprises" in here, had & has::REPEATS), mask))
        {
            let [predicted, given] = [word, given].map(|it| (it >> (8 * place)) as u8);
            let drifts = column.drifts(place);
            let origin = if drifts { predicted } else { 0 };
            let context = here.and(2 * place + usize::from(drifts));
            let byte = (model.byte(context, given.wrapping_sub(origin))).wrapping_add(origin);
            column.learn_surprise(place, byte.wrapping_sub(predicted));
            word ^= Word::from(predicted ^ byte) << (8 * place);
        }
        word
    }

    #[inline(always)]
    fn plan(
        &mut self,
        column: usize,
        predicted: Word,
        expected: &[u8],
        bytes: &[u8],
        at: usize,
    ) -> Plan {
        let (word, within) = (word::load(&bytes[at..]), word::first(bytes.len() - at));
        let missed = word::differences(word, predicted) & within;
        if missed == 0 {
            return Plan::default();
        }
        let same_at =
            |history: &History, distance| !word::differences(word, history.behind(at, distance));
        let (mut distance, mut same) = (self.distance, same_at(&self.history, self.distance));
        if missed & !same != 0 {
            // A repeat that goes on into the next two words is worth more.
            let worth = |this: &Self, distance, same: Mask| {
                let ahead = (1..3).map_while(|words| {
                    let (rest, at) = (bytes.get(at + words * WORD..)?, at + words * WORD);
                    let (word, within) = (word::load(rest), word::first(rest.len()));
                    let same = !word::differences(word, this.history.behind(at, distance));
                    let missed =
                        word::differences(word, this.predict(column + words, expected, at));
                    (same & 1 != 0).then_some((missed & same & within).count_ones())
                });
                SURPRISE * ((missed & same).count_ones() + ahead.sum::<u32>())
            };
            let mut most = SURPRISE * (missed & same).count_ones();
            let starts = missed & !same & !((missed & !same) << 1);
            for place in word::places(starts) {
                for found in self.history.search(bytes, at + place).into_iter().flatten() {
                    let same_there = same_at(&self.history, found);
                    let saved =
                        worth(self, found, same_there).saturating_sub(8 + (found + 1).ilog2());
                    if saved > most {
                        (distance, same, most) = (found, same_there, saved);
                    }
                }
            }
        }
        let is_new = distance != self.distance;
        let (repeats, has) = match missed & same {
            _ if within & !same == 0 && (is_new || missed.count_ones() > 1) => {
                (missed, has::ONLY_REPEATS)
            }
            repeats if is_new || repeats.count_ones() > 1 => (repeats, has::REPEATS),
            _ => (0, 0),
        };
        let surprises = missed & !repeats;
        // Most of a long run of them is new, and may be repeated from any byte on.
        if self.marks_all && surprises.count_ones() > 3 {
            word::places(surprises & surprises << 1)
                .for_each(|it| self.history.mark(bytes, at + it));
        }
        // Text, in any script, has the top bit in few bytes or in nearly all.
        let top_bits = (word & 0x8080_8080_8080_8080).count_ones();
        let whole = match surprises.count_ones() {
            _ if is_new => None,
            7.. if (2..7).contains(&top_bits) => Some(has::NOISE),
            6.. if self.effort == Effort::Fast => Some(has::VERBATIM),
            _ => None,
        };
        if let Some(has) = whole {
            return Plan {
                has,
                ..Plan::default()
            };
        }
        Plan {
            has: has
                | (has::DISTANCE * u8::from(is_new))
                | (has::SURPRISES * u8::from(surprises != 0)),
            distance,
            repeats,
            surprises,
        }
    }
}
