//! Keeps what is stored apart from what is in memory.
//!
//! Each module that stores something declares the stored types in its own `stored.rs`, mostly with
//! [`stored!`]. They are written in postcard's encoding, field by field in order, so any change to
//! one is a new version of its file's format. A field that is added in memory does not compile
//! until it is either stored or named as transient.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::hash::Hash;
use std::rc::Rc;
use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_bytes::ByteBuf;

use crate::datum::{self, Encoding, Name};
use crate::wal::{self, Lsn, Major, Oid, SegmentSize, SystemId, Timeline, Timestamp, Xid};

/// The stored form of an `M`.
pub trait Stores<M>: Sized {
    fn of(value: &M) -> Self;

    /// Returns `None` if no `M` is stored this way.
    fn load(self) -> Option<M>;
}

/// Declares stored types, each of which has the same fields or variants as a type in memory.
/// Fields that are listed as `transient` are not stored, and load as their defaults. `retired`
/// ones still take their room at the end, and are no longer read.
macro_rules! stored {
    () => {};
    (
        $(#[$attribute:meta])*
        struct $name:ident for $($memory:ident)::+ { $($field:ident: $type:ty),* $(,)? }
        $(transient { $($transient:ident),* })?
        $(retired { $($retired:ident: $retired_type:ty),* })?
        ; $($rest:tt)*
    ) => {
        $(#[$attribute])*
        #[derive(serde::Serialize, serde::Deserialize)]
        pub struct $name { $(pub $field: $type,)* $($($retired: $retired_type,)*)? }

        impl $crate::stored::Stores<$($memory)::+> for $name {
            fn of(value: &$($memory)::+) -> Self {
                Self {
                    $($field: $crate::stored::Stores::of(&value.$field),)*
                    $($($retired: Default::default(),)*)?
                }
            }

            fn load(self) -> Option<$($memory)::+> {
                Some($($memory)::+ {
                    $($field: $crate::stored::Stores::load(self.$field)?,)*
                    $($($transient: Default::default(),)*)?
                })
            }
        }
        stored! { $($rest)* }
    };
    (
        enum $name:ident for $memory:ty {
            $($variant:ident $(($item:ident: $inner:ty))? $({ $($field:ident: $type:ty),* })?),* $(,)?
        }
        ; $($rest:tt)*
    ) => {
        #[derive(serde::Serialize, serde::Deserialize)]
        pub enum $name { $($variant $(($inner))? $({ $($field: $type),* })?),* }

        const _: () = {
            use $crate::stored::Stores;
            type Memory = $memory;

            impl Stores<Memory> for $name {
                fn of(value: &Memory) -> Self {
                    match value {
                        $(Memory::$variant $(($item))? $({ $($field),* })? =>
                            Self::$variant $((Stores::of($item)))? $({ $($field: Stores::of($field)),* })?),*
                    }
                }

                fn load(self) -> Option<Memory> {
                    Some(match self {
                        $(Self::$variant $(($item))? $({ $($field),* })? =>
                            Memory::$variant $((Stores::load($item)?))? $({ $($field: Stores::load($field)?),* })?),*
                    })
                }
            }
        };
        stored! { $($rest)* }
    };
}
pub(crate) use stored;

stored! {
    struct Cluster for wal::Cluster { system_id: SystemId, major: Major, segment_size: u64 };
    struct RelFile for wal::RelFile { spc_oid: Oid, db_oid: Oid, rel_number: Oid };
    struct TypeName for datum::TypeName {
        oid: Oid, schema: Name, name: Name, array: bool, modifier_output: Option<Name>,
    };
}

/// Declares the types that are one number or string, and so are their own stored form.
macro_rules! verbatim {
    ($($type:ty),*) => {$(
        impl Stores<Self> for $type {
            fn of(value: &Self) -> Self {
                Clone::clone(value)
            }

            fn load(self) -> Option<Self> {
                Some(self)
            }
        }
    )*};
}

verbatim! { bool, u8, u16, u32, u64, i16, i32, [u8; 5], String, Name, Encoding }
verbatim! { Lsn, Major, Oid, SystemId, Timeline, Timestamp, Xid }

impl Stores<SegmentSize> for u64 {
    fn of(size: &SegmentSize) -> Self {
        size.bytes()
    }

    fn load(self) -> Option<SegmentSize> {
        self.try_into().ok()
    }
}

impl Stores<Vec<u8>> for ByteBuf {
    fn of(bytes: &Vec<u8>) -> Self {
        bytes.clone().into()
    }

    fn load(self) -> Option<Vec<u8>> {
        Some(self.into_vec())
    }
}

impl<M, S: Stores<M>> Stores<Option<M>> for Option<S> {
    fn of(value: &Option<M>) -> Self {
        value.as_ref().map(S::of)
    }

    fn load(self) -> Option<Option<M>> {
        self.map_or(Some(None), |stored| stored.load().map(Some))
    }
}

impl<A, B, SA: Stores<A>, SB: Stores<B>> Stores<(A, B)> for (SA, SB) {
    fn of((a, b): &(A, B)) -> Self {
        (SA::of(a), SB::of(b))
    }

    fn load(self) -> Option<(A, B)> {
        Some((self.0.load()?, self.1.load()?))
    }
}

/// Any pointer is stored as a box, which postcard writes as its content.
macro_rules! pointers {
    ($($pointer:ident),*) => {$(
        impl<M, S: Stores<M>> Stores<$pointer<M>> for Box<S> {
            fn of(value: &$pointer<M>) -> Self {
                Self::new(S::of(value))
            }

            fn load(self) -> Option<$pointer<M>> {
                S::load(*self).map($pointer::new)
            }
        }
    )*};
}
pointers! { Box, Rc, Arc }

/// Any collection is stored as a list, and a map as a list of pairs.
macro_rules! collections {
    ($([$($bounds:tt)*] $memory:ty as $item:ty, $of:expr;)*) => {$(
        impl<$($bounds)*> Stores<$memory> for Vec<$item> {
            fn of(items: &$memory) -> Self {
                items.iter().map($of).collect()
            }

            fn load(self) -> Option<$memory> {
                self.into_iter().map(Stores::load).collect()
            }
        }
    )*};
}
collections! {
    [M, S: Stores<M>] Vec<M> as S, S::of;
    [M, S: Stores<M>] VecDeque<M> as S, S::of;
    [M: Ord, S: Stores<M>] BTreeSet<M> as S, S::of;
    [M: Eq + Hash, S: Stores<M>] FxHashSet<M> as S, S::of;
    [K: Ord, V, SK: Stores<K>, SV: Stores<V>] BTreeMap<K, V> as (SK, SV), pair;
    [K: Eq + Hash, V, SK: Stores<K>, SV: Stores<V>] FxHashMap<K, V> as (SK, SV), pair;
}

fn pair<K, V, SK: Stores<K>, SV: Stores<V>>((key, value): (&K, &V)) -> (SK, SV) {
    (SK::of(key), SV::of(value))
}

/// A list that is too large to copy: each item is converted as it is written. Writing empties it.
pub struct Stream<'a, T>(Mutex<Box<dyn ExactSizeIterator<Item = T> + Send + 'a>>);

impl<'a, T> Stream<'a, T> {
    pub fn new(items: impl ExactSizeIterator<Item = T> + Send + 'a) -> Self {
        Self(Mutex::new(Box::new(items)))
    }

    pub fn items(self) -> impl Iterator<Item = T> {
        self.0.into_inner()
    }
}

impl<T: Serialize> Serialize for Stream<'_, T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(&mut *self.0.lock())
    }
}

impl<'a, 'de, T: Deserialize<'de> + Send + 'a> Deserialize<'de> for Stream<'a, T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Vec::deserialize(deserializer).map(|items| Self::new(items.into_iter()))
    }
}

/// Declares a test which fails if a format's types change and its version does not. Each enum must
/// be listed, before the types that hold it.
macro_rules! pin {
    ($test:ident: $format:expr, $($type:ty),+) => {
        #[test]
        fn $test() {
            let mut tracer = serde_reflection::Tracer::new(Default::default());
            let roots = [$(tracer.trace_simple_type::<$type>().unwrap().0),+];
            let types = tracer.registry().unwrap().into_iter();
            let lines = types.map(|(name, it)| format!("{name} {}\n", serde_json::json!(it)));
            let lines = lines.chain([format!("{}\n", serde_json::json!(roots))]);
            let name = format!("{}-{}-{}", $format.name, $format.version, stringify!($test));
            $crate::stored::assert_pinned(&name, &lines.collect::<String>());
        }
    };
}
pub(crate) use pin;

/// Compares `layout` with its file in `fixtures/formats`, which is written once and never again.
#[cfg(test)]
pub fn assert_pinned(name: &str, layout: &str) {
    let path = format!("{}/fixtures/formats/{name}.txt", env!("CARGO_MANIFEST_DIR"));
    let Ok(pinned) = std::fs::read_to_string(&path) else {
        std::fs::write(&path, layout).unwrap();
        panic!("this version had no file; commit the new {path}");
    };
    let advice = "give the format a new version, and migrate the old one (docs/extending.md)";
    assert!(
        pinned == layout,
        "what is stored differs from {path}; {advice}. It is:\n{layout}"
    );
}
