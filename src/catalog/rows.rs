//! The columns that waltee uses of each database's catalogs, in every major's layout.

use super::columns::{BYTE, CatalogRow, Columns, INT2, INT4, VARLENA, WIDE_VARLENA};
use crate::change::Actions;
use crate::datum::{Layout, Stored};
use crate::wal::{Major, Oid};

/// The start of `pg_ts_config`, `pg_ts_dict`, and each other catalog of objects in schemas.
pub struct Named<'a> {
    pub oid: Oid,
    pub name: &'a [u8],
    pub schema: Oid,
}

impl<'a> CatalogRow<'a> for Named<'a> {
    fn read(c: &mut Columns<'a>) -> Option<Self> {
        let (oid, name, schema) = (c.oid()?, c.name()?, c.oid()?);
        Some(Self { oid, name, schema })
    }
}

pub struct Namespace<'a> {
    pub oid: Oid,
    pub name: &'a [u8],
}

impl<'a> CatalogRow<'a> for Namespace<'a> {
    fn read(c: &mut Columns<'a>) -> Option<Self> {
        let (oid, name) = (c.oid()?, c.name()?);
        Some(Self { oid, name })
    }
}

pub struct Class<'a> {
    pub id: Named<'a>,
    /// Zero for a catalog that a relation map locates.
    pub file: Oid,
    /// Zero for the database's default.
    pub tablespace: Oid,
    pub persistence: u8,
    pub kind: u8,
    pub replica_identity: u8,
    pub is_partition: bool,
    /// The table whose rows this transient one is taking over.
    pub rewrites: Option<Oid>,
}

impl<'a> CatalogRow<'a> for Class<'a> {
    fn read(c: &mut Columns<'a>) -> Option<Self> {
        let id = Named::read(c)?;
        c.skip(INT4, 4)?;
        let (file, tablespace) = (c.oid()?, c.oid()?);
        c.skip(INT4, if c.major >= Major::V18 { 5 } else { 4 })?;
        c.skip(BYTE, 2)?;
        let (persistence, kind) = (c.char()?, c.char()?);
        c.skip(INT2, 2)?;
        c.skip(BYTE, 6)?;
        Some(Self {
            id,
            file,
            tablespace,
            persistence,
            kind,
            replica_identity: c.char()?,
            is_partition: c.bool()?,
            rewrites: c.oid()?.valid(),
        })
    }
}

pub struct Attribute<'a> {
    pub table: Oid,
    pub name: &'a [u8],
    pub type_oid: Oid,
    pub number: i16,
    pub modifier: i32,
    pub layout: Layout,
    pub not_null: bool,
    pub generated: u8,
    pub dropped: bool,
    /// An array whose one element is what older tuples read as.
    pub missing: Option<Stored<'a>>,
}

impl<'a> CatalogRow<'a> for Attribute<'a> {
    fn read(c: &mut Columns<'a>) -> Option<Self> {
        let major = c.major;
        let (table, name, type_oid) = (c.oid()?, c.name()?, c.oid()?);
        c.skip(INT4, usize::from(major <= Major::V15))?;
        let (length, number) = (c.int2()?, c.int2()?);
        c.skip(
            INT4,
            usize::from(major <= Major::V15) + usize::from(major <= Major::V17),
        )?;
        let modifier = c.int4()?;
        c.skip(INT2, usize::from(major >= Major::V16))?;
        let (_by_value, align, _storage, _compression) =
            (c.bool()?, c.char()?, c.char()?, c.char()?);
        let (not_null, _has_default, has_missing) = (c.bool()?, c.bool()?, c.bool()?);
        let (_identity, generated, dropped, _local) = (c.char()?, c.char()?, c.bool()?, c.bool()?);
        let counts_and_collation: &[Layout] = match major {
            Major::V14 | Major::V15 => &[INT4, INT4],
            Major::V16 => &[INT2, INT2, INT4],
            _ => &[INT2, INT4, INT2],
        };
        counts_and_collation
            .iter()
            .try_for_each(|&layout| c.skip(layout, 1))?;
        c.skip(c.acl_layout(), 1)?;
        c.skip(VARLENA, 2)?;
        Some(Self {
            table,
            name,
            type_oid,
            number,
            modifier,
            layout: Layout::new(length, align),
            not_null,
            generated,
            dropped,
            missing: c.nullable(WIDE_VARLENA)?.filter(|_| has_missing),
        })
    }
}

pub struct Type<'a> {
    pub id: Named<'a>,
    pub layout: Layout,
    pub delimiter: u8,
    /// The relation that holds a composite's attributes.
    pub class: Oid,
    pub element: Oid,
    /// Whether SQL spells it `element[]`. `name` and `oidvector` have elements too.
    pub is_array: bool,
    pub output: Oid,
    pub modifier_output: Oid,
    /// The type that a domain is over, and its modifier.
    pub domain_over: Option<(Oid, i32)>,
}

impl<'a> CatalogRow<'a> for Type<'a> {
    fn read(c: &mut Columns<'a>) -> Option<Self> {
        const ARRAY_SUBSCRIPT_HANDLER: Oid = Oid(6179);
        let (id, _owner, length) = (Named::read(c)?, c.oid()?, c.int2()?);
        c.skip(BYTE, 5)?;
        let (delimiter, class, subscript, element) = (c.char()?, c.oid()?, c.oid()?, c.oid()?);
        let (_array, _input, output) = (c.oid()?, c.oid()?, c.oid()?);
        c.skip(INT4, 3)?;
        let (modifier_output, _analyze) = (c.oid()?, c.oid()?);
        let (align, storage, _not_null) = (c.char()?, c.char()?, c.bool()?);
        let (base, base_modifier) = (c.oid()?, c.int4()?);
        Some(Self {
            id,
            layout: Layout::new(length, align),
            delimiter,
            class,
            element,
            is_array: element != Oid::INVALID
                && subscript == ARRAY_SUBSCRIPT_HANDLER
                && storage != b'p',
            output,
            modifier_output,
            domain_over: base.valid().map(|base| (base, base_modifier)),
        })
    }
}

pub struct Proc<'a> {
    pub id: Named<'a>,
    pub argument_types: &'a [[u8; 4]],
    /// The symbol of a function written in C.
    pub symbol: Option<&'a [u8]>,
}

impl<'a> CatalogRow<'a> for Proc<'a> {
    fn read(c: &mut Columns<'a>) -> Option<Self> {
        const INTERNAL_OR_C: [Oid; 2] = [Oid(12), Oid(13)];
        let (id, _owner, language) = (Named::read(c)?, c.oid()?, c.oid()?);
        c.skip(INT4, 4)?;
        c.skip(BYTE, 7)?;
        c.skip(INT2, 2)?;
        c.skip(INT4, 1)?;
        let argument_types = c.vector()?;
        c.skip(VARLENA, 5)?;
        Some(Self {
            id,
            argument_types,
            symbol: c
                .plain(VARLENA)
                .filter(|_| INTERNAL_OR_C.contains(&language)),
        })
    }
}

pub struct Index<'a> {
    pub oid: Oid,
    pub table: Oid,
    pub primary: bool,
    /// Not deferrable.
    pub immediate: bool,
    pub valid: bool,
    pub live: bool,
    pub replica_identity: bool,
    key: &'a [[u8; 2]],
}

impl Index<'_> {
    /// The numbers of the key's columns, without those that are only included.
    pub fn key(&self) -> Vec<i16> {
        self.key.iter().copied().map(i16::from_le_bytes).collect()
    }
}

impl<'a> CatalogRow<'a> for Index<'a> {
    fn read(c: &mut Columns<'a>) -> Option<Self> {
        let (oid, table, _columns, key_columns) = (c.oid()?, c.oid()?, c.int2()?, c.int2()?);
        c.skip(BYTE, if c.major >= Major::V15 { 2 } else { 1 })?;
        let (primary, _exclusion, immediate, _clustered) =
            (c.bool()?, c.bool()?, c.bool()?, c.bool()?);
        let (valid, _check_xmin, _ready, live) = (c.bool()?, c.bool()?, c.bool()?, c.bool()?);
        Some(Self {
            oid,
            table,
            primary,
            immediate,
            valid,
            live,
            replica_identity: c.bool()?,
            key: c.vector()?.get(..usize::try_from(key_columns).ok()?)?,
        })
    }
}

pub struct EnumLabel<'a> {
    pub oid: Oid,
    pub of_type: Oid,
    pub label: &'a [u8],
}

impl<'a> CatalogRow<'a> for EnumLabel<'a> {
    fn read(c: &mut Columns<'a>) -> Option<Self> {
        let (oid, of_type, _order, label) = (c.oid()?, c.oid()?, c.int4()?, c.name()?);
        Some(Self {
            oid,
            of_type,
            label,
        })
    }
}

pub struct Range {
    pub oid: Oid,
    pub subtype: Oid,
    pub multirange: Oid,
}

impl CatalogRow<'_> for Range {
    fn read(c: &mut Columns) -> Option<Self> {
        let (oid, subtype, multirange) = (c.oid()?, c.oid()?, c.oid()?);
        Some(Self {
            oid,
            subtype,
            multirange,
        })
    }
}

pub struct Inherits {
    pub child: Oid,
    pub parent: Oid,
    pub detaching: bool,
}

impl CatalogRow<'_> for Inherits {
    fn read(c: &mut Columns) -> Option<Self> {
        let (child, parent, _order, detaching) = (c.oid()?, c.oid()?, c.int4()?, c.bool()?);
        Some(Self {
            child,
            parent,
            detaching,
        })
    }
}

impl CatalogRow<'_> for crate::change::Publication {
    fn read(c: &mut Columns) -> Option<Self> {
        let (oid, name, _owner, all_tables) = (c.oid()?, c.name()?.into(), c.oid()?, c.bool()?);
        Some(Self {
            oid,
            name,
            all_tables,
            actions: Actions {
                insert: c.bool()?,
                update: c.bool()?,
                delete: c.bool()?,
                truncate: c.bool()?,
            },
            via_partition_root: c.bool()?,
            generated_columns: c.major >= Major::V18 && c.char()? == b's',
        })
    }
}

/// A row of `pg_publication_rel`, or of `pg_publication_namespace`, which ends sooner.
pub struct Published<'a> {
    pub publication: Oid,
    pub object: Oid,
    pub filter: Option<Stored<'a>>,
    pub columns: Option<Stored<'a>>,
}

impl<'a> CatalogRow<'a> for Published<'a> {
    fn read(c: &mut Columns<'a>) -> Option<Self> {
        c.skip(INT4, 1)?;
        Some(Self {
            publication: c.oid()?,
            object: c.oid()?,
            filter: c.nullable(VARLENA)?,
            columns: c.nullable(VARLENA)?,
        })
    }
}

pub struct Collation<'a> {
    pub id: Named<'a>,
    /// -1 for any.
    pub encoding: i32,
}

impl<'a> CatalogRow<'a> for Collation<'a> {
    fn read(c: &mut Columns<'a>) -> Option<Self> {
        let (id, _owner) = (Named::read(c)?, c.oid()?);
        c.skip(BYTE, 2)?;
        let encoding = c.int4()?;
        Some(Self { id, encoding })
    }
}

pub struct Operator<'a> {
    pub id: Named<'a>,
    pub operands: [Oid; 2],
}

impl<'a> CatalogRow<'a> for Operator<'a> {
    fn read(c: &mut Columns<'a>) -> Option<Self> {
        let (id, _owner) = (Named::read(c)?, c.oid()?);
        c.skip(BYTE, 3)?;
        let operands = [c.oid()?, c.oid()?];
        Some(Self { id, operands })
    }
}
