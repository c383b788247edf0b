//! The names that the `reg*` types print, for a session whose `search_path` is empty.

use super::keys::{Order, name_hash};
use super::kind::Kind;
use super::{View, rows};
use crate::datum::{ObjectKind, ObjectNames, quote_identifier};
use crate::wal::Oid;

const PG_CATALOG: Oid = Oid(11);

impl ObjectNames for View<'_> {
    fn name(&self, kind: ObjectKind, oid: Oid) -> Option<Vec<u8>> {
        let mut out = Vec::new();
        self.write_name(kind, oid, &mut out)?;
        Some(out)
    }
}

impl View<'_> {
    fn write_name(self, kind: ObjectKind, oid: Oid, out: &mut Vec<u8>) -> Option<()> {
        match kind {
            ObjectKind::Class => self.write_named(&self.get(Kind::Class, oid)?, true, out),
            ObjectKind::Config => self.write_named(&self.get(Kind::SearchConfig, oid)?, true, out),
            ObjectKind::Dictionary => {
                self.write_named(&self.get(Kind::SearchDictionary, oid)?, true, out)
            }
            ObjectKind::Collation => {
                let row: rows::Collation = self.get(Kind::Collation, oid)?;
                let usable = [-1, self.database()?.encoding.0.into()].contains(&row.encoding);
                self.write_named(&row.id, usable, out)
            }
            ObjectKind::Namespace => {
                quote_identifier(self.schema_name(oid)?, self.major(), out);
                Some(())
            }
            ObjectKind::Role => {
                out.extend(self.get::<rows::Namespace>(Kind::Role, oid)?.name);
                Some(())
            }
            ObjectKind::Type => self.write_type(oid, out),
            ObjectKind::Proc => {
                let row = self.get(Kind::Proc, oid)?;
                self.write_named(
                    &row,
                    !self.is_overloaded(Kind::Proc, Order::ProcByName, &row),
                    out,
                )
            }
            ObjectKind::Procedure => {
                let row: rows::Proc = self.get(Kind::Proc, oid)?;
                self.write_named(&row.id, true, out)?;
                let types = row
                    .argument_types
                    .iter()
                    .map(|oid| Oid(u32::from_le_bytes(*oid)));
                self.write_signature(types, out)
            }
            ObjectKind::Oper => {
                let row = self.get(Kind::Operator, oid)?;
                self.write_schema(
                    &row,
                    !self.is_overloaded(Kind::Operator, Order::OperatorByName, &row),
                    out,
                )?;
                out.extend(row.name);
                Some(())
            }
            ObjectKind::Operator => {
                let row: rows::Operator = self.get(Kind::Operator, oid)?;
                self.write_schema(&row.id, true, out)?;
                out.extend(row.id.name);
                self.write_signature(row.operands.into_iter(), out)
            }
        }
    }

    fn write_named(self, row: &rows::Named, findable: bool, out: &mut Vec<u8>) -> Option<()> {
        self.write_schema(row, findable, out)?;
        quote_identifier(row.name, self.major(), out);
        Some(())
    }

    /// The schema is left out where the name alone would find the object.
    fn write_schema(self, row: &rows::Named, findable: bool, out: &mut Vec<u8>) -> Option<()> {
        if row.schema != PG_CATALOG || !findable {
            quote_identifier(self.schema_name(row.schema)?, self.major(), out);
            out.push(b'.');
        }
        Some(())
    }

    fn write_signature(self, types: impl Iterator<Item = Oid>, out: &mut Vec<u8>) -> Option<()> {
        out.push(b'(');
        for (index, oid) in types.enumerate() {
            if index > 0 {
                out.push(b',');
            }
            match oid.valid() {
                Some(oid) => self.write_type(oid, out)?,
                None => out.extend(b"NONE"),
            }
        }
        out.push(b')');
        Some(())
    }

    fn write_type(self, oid: Oid, out: &mut Vec<u8>) -> Option<()> {
        let name = self.type_name(oid)?;
        name.write(None, &*name.schema != b"pg_catalog", self.major(), out);
        Some(())
    }

    fn is_overloaded(self, kind: Kind, by_name: Order, row: &rows::Named) -> bool {
        (self.find(by_name, name_hash(row.name)))
            .filter_map(|oid| self.get::<rows::Named>(kind, oid))
            .any(|it| it.oid != row.oid && (it.name, it.schema) == (row.name, row.schema))
    }
}
