//! What types really are, and which columns depend on one.

use rustc_hash::FxHashSet;

use super::keys::IndexId;
use super::rows::*;
use super::view::View;
use crate::change::{DataType, SchemaDetails};
use crate::datum::Name;
use crate::names::utf8;
use crate::wal::Oid;

impl View<'_> {
    /// Returns `None` for a type of `pg_catalog`, which its name describes.
    pub(super) fn user_type(self, column: &PgAttribute) -> Option<DataType> {
        let is_user_type = column.atttypid >= Oid::FIRST_UNPINNED
            || *self.type_name(column.atttypid)?.schema != *b"pg_catalog";
        is_user_type.then(|| self.data_type(column.atttypid, column.atttypmod, 0))?
    }

    /// Returns what a schema event says of a table beside its change, for the columns that are
    /// `wanted`.
    pub fn details(self, table: Oid, wanted: impl Fn(&[u8]) -> bool) -> SchemaDetails {
        let mut details = SchemaDetails::default();
        for column in (self.attributes(table)).filter(|it| !it.attisdropped && wanted(it.attname)) {
            let name = || Name::from(column.attname);
            details
                .types
                .extend(self.user_type(&column).map(|it| (name(), it)));
            if column.attgenerated == ATTRIBUTE_GENERATED_VIRTUAL {
                details.virtual_columns.push(name());
            }
        }
        let parents = std::iter::successors(self.partition_parent(table), |&it| {
            self.partition_parent(it)
        });
        let name = |oid| self.qualified_name(&self.get(oid)?);
        details.ancestors = parents.take(DataType::MAX_DEPTH).map_while(name).collect();
        details.remains = self
            .get(table)
            .is_some_and(|it: PgClass| it.is_unlogged_table());
        details
    }

    /// Returns the type of a relation that `CREATE TYPE` made.
    pub fn composite_type(self, class: Oid) -> Option<Oid> {
        let class: PgClass = self.get(class)?;
        (class.relkind == RELKIND_COMPOSITE_TYPE).then_some(class.reltype)
    }

    /// Returns the relation and number of each column whose type is or holds one of `types`. It
    /// reads all of `pg_attribute`.
    pub fn columns_holding(self, mut types: FxHashSet<Oid>) -> Vec<(Oid, i16)> {
        loop {
            let columns = self
                .all::<PgAttribute>()
                .filter(|it| types.contains(&it.atttypid));
            let columns: Vec<_> = columns.map(|it| (it.attrelid, it.attnum)).collect();
            let rows = columns.iter().filter_map(|it| self.get::<PgClass>(it.0));
            let mut holders: Vec<_> = rows.map(|it| it.reltype).collect();
            let holds = |inner: [Oid; 2]| inner.iter().any(|it| types.contains(it));
            let over = self
                .all::<PgType>()
                .filter(|it| holds([it.typelem, it.typbasetype]));
            holders.extend(over.map(|it| it.oid));
            let ranges = self
                .all::<PgRange>()
                .filter(|it| holds([it.rngtypid, it.rngsubtype]));
            holders.extend(ranges.flat_map(|it| [it.rngtypid, it.rngmultitypid]));
            let known = types.len();
            types.extend(holders.into_iter().filter_map(Oid::valid));
            if types.len() == known {
                return columns;
            }
        }
    }

    fn data_type(self, oid: Oid, modifier: i32, depth: usize) -> Option<DataType> {
        let row: PgType = self.get(oid).filter(|_| depth < DataType::MAX_DEPTH)?;
        let inner = |oid, modifier| self.data_type(oid, modifier, depth + 1);
        if let Some(base) = row.typbasetype.valid() {
            return inner(base, row.typtypmod);
        } else if row.is_array() {
            return Some(DataType::Array(inner(row.typelem, modifier)?.into()));
        }
        let type_name = self.type_name(oid)?;
        if let Some(built_in) = DataType::built_in(&type_name, modifier) {
            return Some(built_in);
        }
        let encoding = self.database()?.encoding;
        let text = |name: &[u8]| utf8(name, encoding);
        let name_of = |oid| {
            self.type_name(oid)
                .map(|it| (text(&it.schema), text(&it.name)))
        };
        let name = name_of(oid)?;
        Some(match row.typtype {
            TYPTYPE_ENUM => {
                let mut labels: Vec<PgEnum> = self.under(oid).collect();
                labels.sort_by(|a, b| a.enumsortorder.total_cmp(&b.enumsortorder));
                let labels = labels.iter().map(|it| text(it.enumlabel)).collect();
                DataType::Enum { name, labels }
            }
            TYPTYPE_COMPOSITE => {
                let live = self.attributes(row.typrelid).filter(|it| !it.attisdropped);
                let field =
                    |it: PgAttribute| Some((text(it.attname), inner(it.atttypid, it.atttypmod)?));
                let fields = live.map(field).collect::<Option<_>>()?;
                DataType::Composite { name, fields }
            }
            TYPTYPE_RANGE => {
                let range: PgRange = self.get(oid)?;
                let (subtype, multirange) = (
                    inner(range.rngsubtype, -1)?.into(),
                    name_of(range.rngmultitypid)?,
                );
                DataType::Range {
                    name,
                    subtype,
                    multirange,
                }
            }
            TYPTYPE_MULTIRANGE => {
                let range = self.find(IndexId::RangeByMultirange, oid.0).next()?;
                DataType::Multirange(inner(range, -1)?.into())
            }
            _ => {
                let modifier = type_name.modifier_text(modifier).unwrap_or_default();
                DataType::Extension { name, modifier }
            }
        })
    }
}
