//! Reading a catalog tuple by a table of its columns, their types and the majors that have them.

use std::ops::{Bound, RangeBounds};

use super::id::CatalogId;
use super::tuple::Tuple;
use crate::datum::{Datum, Fields, TypeLayout};
use crate::wal::{Major, Oid, Timestamp, feature};

/// A row of some catalog, borrowed from its tuple.
pub trait CatalogRow<'a>: Sized {
    const CATALOG: CatalogId;

    /// Returns `None` if the tuple is no row of this catalog.
    fn parse(tuple: &'a Tuple, major: Major) -> Option<Self>;
}

/// Declares a struct for each catalog from its columns in order, up to the last one that is used.
/// A column is `pub` or else `skip`, has its `typname` for a type, and may list its majors. In
/// another major it reads as zero or NULL.
macro_rules! catalogs {
    ($($(#[$attribute:meta])* $name:ident in $catalog:ident {
        $($(pub $kept:ident)? $(skip $skipped:ident)?: $type:ident $(= $majors:expr)?,)*
    })*) => {
        $(
            $(#[$attribute])*
            pub struct $name<'a> {
                $($(pub $kept: sql::$type<'a>,)?)*
                _tuple: std::marker::PhantomData<&'a Tuple>,
            }

            impl<'a> CatalogRow<'a> for $name<'a> {
                const CATALOG: CatalogId = CatalogId::$catalog;

                #[allow(unused_parens)]
                fn parse(tuple: &'a Tuple, major: Major) -> Option<Self> {
                    let mut columns = Columns::new(tuple, major)?;
                    $(
                        let _value = match true $(&& is_in(major, $majors))? {
                            true => columns.$type(),
                            false => Some(Default::default()),
                        };
                        $(let $kept = _value?;)?
                    )*
                    let _tuple = std::marker::PhantomData;
                    columns.is_sound().then_some(Self { $($($kept,)?)* _tuple })
                }
            }
        )*

        /// Returns each catalog with the name and type of its columns in `major`.
        #[cfg(test)]
        pub fn layouts(major: Major) -> Vec<(CatalogId, Vec<(&'static str, &'static str)>)> {
            vec![$((CatalogId::$catalog, [$(
                (true $(&& is_in(major, $majors))?)
                    .then_some((stringify!($($kept)? $($skipped)?), stringify!($type)))
            ),*].into_iter().flatten().collect())),*]
        }
    };
}
pub(super) use catalogs;

#[inline]
pub fn is_in(major: Major, majors: impl RangeBounds<u16>) -> bool {
    <(Bound<&u16>, Bound<&u16>)>::contains(&(majors.start_bound(), majors.end_bound()), &major.0)
}

/// Declares each type of a catalog's column: its Rust type, and how [`Columns`] reads it.
macro_rules! types {
    ($columns:ident; $($($name:ident)|+: $type:ty = $read:expr;)*) => {
        #[expect(non_camel_case_types)]
        #[allow(dead_code, reason = "some types are only ever skipped")]
        pub mod sql {
            use std::primitive as rust;
            use super::{Oid, Datum, Timestamp};
            $($(pub type $name<'a> = $type;)+)*
        }

        /// Each method takes the next column, and returns `None` for a NULL that its type lacks.
        impl<'a> Columns<'a> {
            $($(#[inline] pub fn $name(&mut self) -> Option<sql::$name<'a>> {
                let $columns = self;
                $read
            })+)*
        }
    };
}

types! { it;
    bool: rust::bool = it.char().map(|byte| byte != 0);
    char: u8 = it.fixed(b'c').map(u8::from_le_bytes);
    int2: i16 = it.fixed(b's').map(i16::from_le_bytes);
    int4: i32 = it.fixed(b'i').map(i32::from_le_bytes);
    float4: f32 = it.fixed(b'i').map(f32::from_le_bytes);
    oid | regproc | xid: Oid = it.fixed(b'i').map(u32::from_le_bytes).map(Oid);
    name: &'a [u8] = it.plain(TypeLayout::new(NAMEDATALEN, b'c'))?.split(|&byte| byte == 0).next();
    timestamptz: Option<Timestamp> = Some(it.fixed(b'd').map(i64::from_le_bytes).map(Timestamp));
    text | bytea | pg_node_tree | int2vector | oidvector | _char | _oid | _text: Option<Datum<'a>> =
        Some(it.next(TypeLayout::new(VARLENA, b'i')));
    anyarray: Option<Datum<'a>> = Some(it.next(TypeLayout::new(VARLENA, b'd')));
    _aclitem: Option<Datum<'a>> = match it.major.has(feature::WIDE_ACL_MODE) {
        true => it.anyarray(),
        false => it._text(),
    };
}

const NAMEDATALEN: i16 = 64;
/// The `typlen` of a type of variable length.
const VARLENA: i16 = -1;

pub struct Columns<'a> {
    fields: Fields<'a>,
    major: Major,
    sound: bool,
}

impl<'a> Columns<'a> {
    #[inline]
    pub fn new(tuple: &'a Tuple, major: Major) -> Option<Self> {
        let (fields, sound) = (tuple.heap_tuple()?.fields(), true);
        Some(Self {
            fields,
            major,
            sound,
        })
    }

    /// Whether every column so far lay within the tuple.
    pub fn is_sound(&self) -> bool {
        self.sound
    }

    #[inline(always)]
    fn next(&mut self, layout: TypeLayout) -> Option<Datum<'a>> {
        let read = self.fields.read(layout);
        self.sound &= read.is_ok();
        read.ok()?
    }

    #[inline(always)]
    fn plain(&mut self, layout: TypeLayout) -> Option<&'a [u8]> {
        plain(self.next(layout))
    }

    #[inline(always)]
    fn fixed<const N: usize>(&mut self, typalign: u8) -> Option<[u8; N]> {
        self.plain(TypeLayout::new(N as i16, typalign))?
            .try_into()
            .ok()
    }
}

/// Returns the bytes of a value that is in line and not compressed.
#[inline]
pub fn plain(stored: Option<Datum<'_>>) -> Option<&[u8]> {
    match stored? {
        Datum::Plain(bytes) => Some(bytes),
        _ => None,
    }
}

/// Returns the `values` of an `int2vector` or `oidvector` (`c.h`).
pub fn vector_values<const N: usize>(vector: &[u8]) -> impl Iterator<Item = [u8; N]> {
    // They follow `ndim`, `dataoffset`, `elemtype`, `dim1` and `lbound1`.
    const HEADER: usize = size_of::<[i32; 5]>();
    let values = vector.get(HEADER..).unwrap_or_default();
    values.as_chunks().0.iter().copied()
}
