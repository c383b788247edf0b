//! A page image, coded against what the page is expected to hold.
//!
//! Pruning, splits and deletions move items about and leave their bytes alone. So each item is
//! coded as one of the expected items, or as a change to one, and then where it lies.

use std::mem::offset_of;
use std::ops::Range;

use rustc_hash::FxHashMap;

use super::model::{Context, Model, Undecodable, context};
use super::page::{Bounds, HEADER, Items, LINE_POINTER, Page, line_pointer, storage};
use super::range::Coder;
use super::value::Values;
use crate::wal::PAGE_SIZE;
use crate::wal::headers::*;

/// What locks, updates and hint bits change of a tuple.
const TUPLE_HEADER: usize = SizeofHeapTupleHeader.next_multiple_of(MAXIMUM_ALIGNOF);
/// How many items of a page are compared with every expected one.
const SEARCHES: usize = 24;

/// How an item comes from the expected ones.
mod origin {
    /// It is the next one.
    pub const NEXT: u8 = 0;
    /// It is the next one, with other flags or another tuple header.
    pub const MARKED: u8 = 1;
    /// It is another one, and the next follows that.
    pub const MOVED: u8 = 2;
    /// It resembles one.
    pub const CHANGED: u8 = 3;
    pub const NEW: u8 = 4;
    /// It is a line pointer with no storage.
    pub const BARE: u8 = 5;
}

/// What is known of a page before its image comes.
pub struct Expected<'a> {
    /// Nothing is, and the encoder has no time to look at its items.
    pub is_opaque: bool,
    /// Its last image, if that is held.
    pub page: Option<&'a Page>,
    /// The items of that, with what records have done to them since.
    pub items: &'a Items,
}

/// Codes `page`, which has zeros in its `hole`. `file` stands for its relation and fork.
pub fn code<C: Coder>(
    values: &mut Values<C>,
    file: Context,
    expected: Expected,
    page: &mut Page,
    hole: Range<usize>,
) -> Result<(), Undecodable> {
    let has_items = |bounds: Bounds| {
        let hole_fits =
            hole == (bounds.lower..bounds.upper) || hole.is_empty() && bounds.lower == bounds.upper;
        hole_fits && bounds.is_tiled(page)
    };
    let has_items = C::ENCODES && !expected.is_opaque && Bounds::of(page).is_some_and(has_items);
    let old = expected.page.unwrap_or(&[0; PAGE_SIZE]);
    if !values.model.flag(context!("has items" in file), has_items) {
        for part in [0..hole.start, hole.end..PAGE_SIZE] {
            let old = expected.page.map_or(&[][..], |old| &old[part.clone()]);
            values.code_changed(context!("page" in file), old, &mut page[part])?;
        }
        return Ok(());
    }

    let held = expected.page.is_some();
    let mut header: [u8; HEADER] = std::array::from_fn(|at| old[at]);
    let bounds = [hole.start, hole.end].map(|it| (it as u16).to_le_bytes());
    header[offset_of!(PageHeaderData, pd_lower)..][..4].copy_from_slice(bounds.as_flattened());
    values.code(
        context!("page header" in file, held),
        &header,
        &mut page[..HEADER],
    );
    let bounds = Bounds::of(page).ok_or(Undecodable::Malformed)?;
    let special = bounds.special..;
    let old = expected.page.map_or(&[][..], |old| &old[special.clone()]);
    values.code(context!("special" in file, held), old, &mut page[special]);

    let mut matcher = Matcher::new(expected.items, bounds);
    let mut list = ItemCoder {
        values,
        file: file.and(held.into()),
        expected: expected.items,
        bounds,
        next: 0,
        origins: 0,
        room: bounds.special - bounds.upper,
        placing: Placing::new(bounds),
    };
    for index in 0..bounds.count() {
        if bounds.is_heap() {
            list.next = index;
        }
        let found = match C::ENCODES {
            true => matcher.find(page, index, list.next),
            false => (origin::NEXT, 0),
        };
        list.code(page, index, found)?;
    }
    Ok(())
}

struct ItemCoder<'a, C> {
    values: &'a mut Values<C>,
    file: Context,
    expected: &'a Items,
    bounds: Bounds,
    /// The expected item that is due.
    next: usize,
    /// The last two origins.
    origins: u8,
    /// The space that no item has taken yet.
    room: usize,
    placing: Placing,
}

impl<C: Coder> ItemCoder<'_, C> {
    fn code(
        &mut self,
        page: &mut Page,
        index: usize,
        (origin, source): (u8, usize),
    ) -> Result<(), Undecodable> {
        let (model, file, given) = (&mut self.values.model, self.file, line_pointer(page, index));
        let due = self.expected.get(self.next);
        // A tuple that was updated is likely to be gone, and one without hint bits to have them.
        let state = match due {
            Some((_, tuple)) if self.bounds.is_heap() => {
                tuple.get(T_INFOMASK2 + 3).map_or(256, |&it| it.into())
            }
            Some(_) => 257 + usize::from(self.origins),
            None => 513,
        };
        let origin = model.choice(context!("origin" in file, state), origin);
        self.origins = self.origins << 4 | origin;
        let source = match origin {
            origin::MOVED | origin::CHANGED => {
                let context = context!("source" in file, origin);
                model.offset(context, self.next as u32, source as u32) as usize
            }
            _ => self.next,
        };
        let (old, old_bytes) = match origin {
            origin::NEW | origin::BARE => (ItemIdData { bits: 0 }, &[][..]),
            _ => self.expected.get(source).ok_or(Undecodable::Malformed)?,
        };
        if origin <= origin::MOVED || origin == origin::CHANGED && source == self.next {
            self.next = source + 1;
        }

        let flags = match origin {
            origin::NEXT => old.lp_flags(),
            _ => model
                .choice(
                    context!("flags" in file, origin, state),
                    given.lp_flags() as u8,
                )
                .into(),
        };
        let length = match origin {
            origin::NEW => model.bounded(context!("size" in file), given.lp_len(), PAGE_SIZE)?,
            origin::CHANGED => {
                let [old, new] = [old, given].map(|it| it.lp_len() as u32);
                model.offset(context!("growth" in file), old, new) as usize
            }
            _ => old.lp_len(),
        };
        let size = length.next_multiple_of(MAXIMUM_ALIGNOF);
        self.room = self.room.checked_sub(size).ok_or(Undecodable::Malformed)?;
        let offset = match origin {
            origin::BARE => model.number(context!("redirect" in file, flags as u8), given.lp_off()),
            _ if size == 0 => old.lp_off(),
            _ => self
                .placing
                .code(model, file, origin, old, size, given.lp_off()),
        };
        let pointer = ItemIdData::new(offset, flags, length);
        page[HEADER + index * LINE_POINTER..][..LINE_POINTER]
            .copy_from_slice(&pointer.bits.to_le_bytes());
        if size == 0 {
            return Ok(());
        }

        let bytes = page
            .get_mut(storage(pointer))
            .ok_or(Undecodable::Malformed)?;
        match origin {
            origin::NEW => self.values.code(context!("item" in file), &[], bytes),
            origin::CHANGED => {
                (self.values).code_changed(context!("changed" in file), old_bytes, bytes)?
            }
            origin::MARKED if self.bounds.is_heap() && size >= TUPLE_HEADER => {
                let (header, rest) = bytes.split_at_mut(TUPLE_HEADER);
                self.values
                    .code(context!("marks" in file, state), old_bytes, header);
                rest.copy_from_slice(&old_bytes[TUPLE_HEADER..]);
            }
            _ => bytes.copy_from_slice(old_bytes),
        }
        Ok(())
    }
}

/// Where items lie: mostly where they did, or each below the last if the page was compacted.
struct Placing {
    upper: usize,
    /// How far the last item that was expected has moved.
    shift: usize,
    previous: usize,
    /// The offset of the last item that lay where a rule had it.
    regular: usize,
    /// The rule that last held, and whether the last item followed one.
    rule: u8,
    followed: bool,
}

impl Placing {
    fn new(bounds: Bounds) -> Self {
        Self {
            upper: bounds.upper,
            shift: 0,
            previous: bounds.special,
            regular: bounds.special,
            rule: 0,
            followed: true,
        }
    }

    #[inline]
    fn code<C: Coder>(
        &mut self,
        model: &mut Model<C>,
        file: Context,
        origin: u8,
        old: ItemIdData,
        size: usize,
        offset: usize,
    ) -> usize {
        let rules = [
            old.lp_off(),
            self.regular.wrapping_sub(size),
            self.previous.wrapping_sub(size),
            old.lp_off().wrapping_add(self.shift),
        ];
        let rule = match rules[usize::from(self.rule)] == offset {
            true => self.rule,
            false => rules.iter().take_while(|&&it| it != offset).count() as u8,
        };
        let context = context!("place" in file, origin, self.rule, self.followed);
        let rule = model.choice(context, rule);
        let ruled = rules.get(usize::from(rule)).copied();
        let offset = ruled.unwrap_or_else(|| {
            let steps = offset.saturating_sub(self.upper) / MAXIMUM_ALIGNOF;
            self.upper + model.number(context!("offset" in file, origin), steps) * MAXIMUM_ALIGNOF
        });
        (self.previous, self.followed) = (offset, ruled.is_some());
        if self.followed {
            (self.regular, self.rule) = (offset, rule);
        }
        if origin != origin::NEW && offset != old.lp_off() {
            self.shift = offset.wrapping_sub(old.lp_off());
        }
        offset
    }
}

/// The encoder's search for the expected item that each one comes from.
struct Matcher<'a> {
    expected: &'a Items,
    is_heap: bool,
    /// Made when an item of an index is first not near its place.
    by_content: Option<FxHashMap<&'a [u8], usize>>,
    searches: usize,
}

impl<'a> Matcher<'a> {
    fn new(expected: &'a Items, bounds: Bounds) -> Self {
        Self {
            expected,
            is_heap: bounds.is_heap(),
            by_content: None,
            searches: 0,
        }
    }

    /// Returns an [`origin`], and the expected item that it refers to.
    #[inline]
    fn find(&mut self, page: &Page, index: usize, next: usize) -> (u8, usize) {
        let (pointer, expected) = (line_pointer(page, index), self.expected);
        if pointer.lp_len() == 0 {
            let same = expected
                .get(next)
                .is_some_and(|(old, _)| old.bits == pointer.bits);
            return (if same { origin::NEXT } else { origin::BARE }, next);
        }
        let bytes = &page[storage(pointer)];
        let as_long = |at| {
            expected
                .get(at)
                .filter(|(old, _)| old.lp_len() == pointer.lp_len())
        };
        let is_at = |&at: &usize| as_long(at).is_some_and(|(_, old)| old == bytes);
        if let Some((old, old_bytes)) = as_long(next) {
            if old_bytes == bytes {
                let same = old.lp_flags() == pointer.lp_flags();
                return (if same { origin::NEXT } else { origin::MARKED }, next);
            }
            let values = bytes.get(TUPLE_HEADER..).filter(|_| self.is_heap);
            if values.is_some() && values == old_bytes.get(TUPLE_HEADER..) {
                return (origin::MARKED, next);
            }
        }
        if !self.is_heap && expected.len() > 0 {
            let elsewhere = || {
                let all = || (0..expected.len()).filter_map(|at| Some((expected.get(at)?.1, at)));
                let by_content = self.by_content.get_or_insert_with(|| all().collect());
                by_content.get(bytes).copied().filter(is_at)
            };
            if let Some(at) = (next + 1..next + 3).find(is_at).or_else(elsewhere) {
                return (origin::MOVED, at);
            }
        }
        self.most_like(bytes, next)
            .map_or((origin::NEW, 0), |at| (origin::CHANGED, at))
    }

    /// In an index that is a neighbour. In a table it may be any other version of the row.
    fn most_like(&mut self, bytes: &[u8], next: usize) -> Option<usize> {
        let likeness = |at: usize| {
            let old = self.expected.get(at).map_or(&[][..], |it| it.1);
            let same = old
                .iter()
                .zip(bytes)
                .map(|(old, new)| u16::from(old == new));
            usize::from(same.sum::<u16>())
        };
        let nearby = [next.wrapping_sub(1), next + 1, next];
        let near = nearby
            .map(|at| (likeness(at), at))
            .into_iter()
            .max_by_key(|it| it.0)?;
        let mut best = near;
        if self.is_heap && near.0 + 8 < bytes.len() && self.searches < SEARCHES {
            self.searches += 1;
            let all = (0..self.expected.len()).map(|at| (likeness(at), at));
            best = all.max().filter(|far| far.0 > near.0 + 2).unwrap_or(near);
        }
        (best.0 * 3 > bytes.len()).then_some(best.1)
    }
}
