//! What a type really is, whatever it is called.

use crate::datum::TypeName;
use crate::names::QualifiedName;
use crate::wal::Major;

/// A type with every domain in it replaced by what lies under that. Names are in UTF-8.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DataType {
    /// A type of `pg_catalog` with its modifier, as `format_type` prints it.
    BuiltIn(String),
    /// Any other base type. The modifier has its parentheses, or is empty.
    Extension {
        name: QualifiedName,
        modifier: String,
    },
    Array(Box<DataType>),
    /// The labels are in their order.
    Enum {
        name: QualifiedName,
        labels: Vec<String>,
    },
    Composite {
        name: QualifiedName,
        fields: Vec<(String, DataType)>,
    },
    Range {
        name: QualifiedName,
        subtype: Box<DataType>,
        multirange: QualifiedName,
    },
    /// It holds its range type.
    Multirange(Box<DataType>),
}

impl DataType {
    /// Types nest no deeper than this in any real schema.
    pub const MAX_DEPTH: usize = 64;

    /// Returns `None` unless the type is one of `pg_catalog`, which its name describes in full.
    pub fn built_in(name: &TypeName, modifier: i32) -> Option<Self> {
        (*name.schema == *b"pg_catalog").then(|| {
            let mut text = Vec::new();
            name.write(Some(modifier), false, Major::NEWEST, &mut text);
            Self::of_built_in(&String::from_utf8_lossy(&text))
        })
    }

    /// Returns the type of `pg_catalog` that `format_type` prints as `text`.
    pub fn of_built_in(text: &str) -> Self {
        match text.strip_suffix("[]") {
            Some(element) => Self::Array(Box::new(Self::BuiltIn(element.into()))),
            None => Self::BuiltIn(text.into()),
        }
    }

    pub fn text() -> Self {
        Self::BuiltIn("text".into())
    }

    /// Whether it is built in, or an array of such a type.
    pub fn is_built_in(&self) -> bool {
        match self {
            Self::Array(element) => element.is_built_in(),
            other => matches!(other, Self::BuiltIn(_)),
        }
    }

    /// Returns the name of a type that is not built in, and not an array.
    pub fn name(&self) -> Option<&QualifiedName> {
        match self {
            Self::BuiltIn(_) | Self::Array(_) => None,
            Self::Multirange(range) => match &**range {
                Self::Range { multirange, .. } => Some(multirange),
                _ => None,
            },
            Self::Extension { name, .. }
            | Self::Enum { name, .. }
            | Self::Composite { name, .. }
            | Self::Range { name, .. } => Some(name),
        }
    }

    /// Returns the types that this one is directly made of.
    pub fn parts(&self) -> Vec<&Self> {
        match self {
            Self::BuiltIn(_) | Self::Extension { .. } | Self::Enum { .. } => Vec::new(),
            Self::Array(part) | Self::Multirange(part) | Self::Range { subtype: part, .. } => {
                vec![part]
            }
            Self::Composite { fields, .. } => fields.iter().map(|(_, it)| it).collect(),
        }
    }
}
