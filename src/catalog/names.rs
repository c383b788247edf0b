//! The names that the `reg*` types print (`regproc.c`), for a session whose `search_path` is empty.

use super::keys::{IndexId, name_hash};
use super::rows::*;
use super::view::View;
use crate::datum::{ObjectKind, ObjectNames, quote_identifier};
use crate::wal::Oid;

const PG_CATALOG_NAMESPACE: Oid = Oid(11);

/// An object's schema and name.
type Qualified<'a> = (Oid, &'a [u8]);

impl ObjectNames for View<'_> {
    fn name(&self, kind: ObjectKind, oid: Oid) -> Option<Vec<u8>> {
        let mut out = Vec::new();
        self.write_name(kind, oid, &mut out)?;
        Some(out)
    }
}

impl View<'_> {
    fn write_name(self, kind: ObjectKind, oid: Oid, out: &mut Vec<u8>) -> Option<()> {
        let proc = |oid| {
            self.get(oid)
                .map(|it: PgProc| (it.pronamespace, it.proname))
        };
        let operator = |oid| {
            self.get(oid)
                .map(|it: PgOperator| (it.oprnamespace, it.oprname))
        };
        // `visible` says whether the name alone finds the object, if it is in `pg_catalog`.
        let ((schema, name), visible) = match kind {
            ObjectKind::Type => return self.write_type(oid, out),
            ObjectKind::Role => {
                out.extend(self.get::<PgAuthid>(oid)?.rolname);
                return Some(());
            }
            ObjectKind::Namespace => ((PG_CATALOG_NAMESPACE, self.schema_name(oid)?), true),
            ObjectKind::Database => (
                (PG_CATALOG_NAMESPACE, self.get::<PgDatabase>(oid)?.datname),
                true,
            ),
            ObjectKind::Class => self
                .get(oid)
                .map(|it: PgClass| ((it.relnamespace, it.relname), true))?,
            ObjectKind::Config => self
                .get(oid)
                .map(|it: PgTsConfig| ((it.cfgnamespace, it.cfgname), true))?,
            ObjectKind::Dictionary => self
                .get(oid)
                .map(|it: PgTsDict| ((it.dictnamespace, it.dictname), true))?,
            ObjectKind::Collation => {
                const ANY_ENCODING: i32 = -1;
                let row: PgCollation = self.get(oid)?;
                let usable = [ANY_ENCODING, self.database()?.encoding.0.into()];
                (
                    (row.collnamespace, row.collname),
                    usable.contains(&row.collencoding),
                )
            }
            ObjectKind::Procedure => (proc(oid)?, true),
            ObjectKind::Operator => (operator(oid)?, true),
            ObjectKind::Proc => (proc(oid)?, self.is_unique(IndexId::ProcByName, oid, proc)?),
            ObjectKind::Oper => (
                operator(oid)?,
                self.is_unique(IndexId::OperatorByName, oid, operator)?,
            ),
        };
        if schema != PG_CATALOG_NAMESPACE || !visible {
            quote_identifier(self.schema_name(schema)?, self.major(), out);
            out.push(b'.');
        }
        match kind {
            ObjectKind::Oper | ObjectKind::Operator => out.extend(name),
            _ => quote_identifier(name, self.major(), out),
        }
        match kind {
            ObjectKind::Procedure => {
                self.write_signature(self.get::<PgProc>(oid)?.argument_types(), out)
            }
            ObjectKind::Operator => {
                let row: PgOperator = self.get(oid)?;
                self.write_signature([row.oprleft, row.oprright].into_iter(), out)
            }
            _ => Some(()),
        }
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

    /// Whether no other object in the schema has the name.
    fn is_unique<'a>(
        self,
        by_name: IndexId,
        oid: Oid,
        name_of: impl Fn(Oid) -> Option<Qualified<'a>>,
    ) -> Option<bool> {
        let own = name_of(oid)?;
        let mut candidates = self.find(by_name, name_hash(own.1));
        Some(!candidates.any(|other| other != oid && name_of(other) == Some(own)))
    }
}
