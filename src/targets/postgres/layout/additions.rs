//! What a DBA has added to a table at the target: indexes, views, grants and policies.

use super::editor::{LayoutEditor, require_table};
use super::family::Family;
use super::keys::INDEX_PREFIX;
use crate::apply::{TargetTable, list, qualified, quote};
use crate::names::QualifiedName;
use crate::targets::halt::Result;

/// The statements that give the table `$2` the row security, policies and grants of the table `$1`.
const ACCESS: &str = "SELECT format('ALTER TABLE %s ENABLE ROW LEVEL SECURITY', $2::text) FROM pg_class WHERE oid = $1 AND relrowsecurity
    UNION ALL SELECT format('ALTER TABLE %s FORCE ROW LEVEL SECURITY', $2::text) FROM pg_class WHERE oid = $1 AND relforcerowsecurity
    UNION ALL SELECT format('CREATE POLICY %I ON %s AS %s FOR %s TO %s %s %s', policyname, $2, permissive, cmd,
            (SELECT string_agg(quote_ident(it), ', ') FROM unnest(roles) it), 'USING (' || qual || ')', 'WITH CHECK (' || with_check || ')')
        FROM pg_policies WHERE format('%I.%I', schemaname, tablename)::regclass = $1
    UNION ALL SELECT format('GRANT %s %s ON %s TO %s', privilege_type, '(' || quote_ident(attname) || ')', $2,
            coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC'))
        FROM (SELECT NULL, relacl FROM pg_class WHERE oid = $1
            UNION ALL SELECT attname, attacl FROM pg_attribute WHERE attrelid = $1 AND NOT attisdropped) a (attname, acl), aclexplode(acl)";
/// What follows the table's name in each index that is not unique, and not waltee's.
const INDEXES: &str = "SELECT substr(it, strpos(it, marker) + length(marker)) FROM pg_index JOIN pg_class c ON c.oid = indexrelid,
    pg_get_indexdef(indexrelid) it, format(' ON %s ', indrelid::regclass) marker
    WHERE indrelid = $1 AND NOT indisunique AND NOT starts_with(relname, $2)";

impl LayoutEditor<'_> {
    /// Whether it has nothing but what waltee gives a table.
    pub(super) async fn is_plain(&self, table: &TargetTable) -> Result<bool> {
        let additions = "SELECT FROM pg_class WHERE oid = $1 AND (relacl IS NOT NULL OR relhastriggers OR relrowsecurity) \
            UNION ALL SELECT FROM pg_index JOIN pg_class c ON c.oid = indexrelid WHERE indrelid = $1 AND NOT starts_with(relname, $2)";
        Ok(self
            .session
            .execute(additions, &[&table.oid, &INDEX_PREFIX])
            .await?
            == 0)
    }

    /// Whether the column has a grant, a comment, or an index, view or constraint that is not waltee's.
    pub(super) async fn is_built_on(&self, family: &Family, column: &str) -> Result<bool> {
        let sql = "SELECT FROM pg_attribute WHERE attrelid = ANY ($1::text[]::regclass[]) AND attname = $2 \
            AND (attacl IS NOT NULL OR col_description(attrelid, attnum) IS NOT NULL OR EXISTS (SELECT FROM pg_depend \
                LEFT JOIN pg_class c ON classid = 'pg_class'::regclass AND c.oid = objid \
                LEFT JOIN pg_constraint k ON classid = 'pg_constraint'::regclass AND k.oid = objid \
                WHERE refclassid = 'pg_class'::regclass AND refobjid = attrelid AND refobjsubid = attnum \
                AND contype IS DISTINCT FROM 'n' AND NOT starts_with(coalesce(relname, conname, ''), $3)))";
        let tables = Vec::from_iter(family.tables_with(column));
        Ok(self
            .session
            .execute(sql, &[&tables, &column, &INDEX_PREFIX])
            .await?
            > 0)
    }

    /// Creates the table that takes rows from `model`, so that the same readers see the same rows.
    pub(super) async fn create_like(
        &mut self,
        name: &QualifiedName,
        model: &TargetTable,
    ) -> Result<()> {
        self.make_room_for_table(name).await?;
        let table = qualified(&name.0, &name.1);
        self.run(&format!("CREATE TABLE {table} (LIKE {})", model.quoted()))
            .await?;
        let required = model
            .columns
            .iter()
            .filter(|it| it.not_null && self.config.source_column.as_ref() != Some(&it.name));
        let actions = list(required.map(|it| format!("ALTER {} DROP NOT NULL", quote(&it.name))));
        if !actions.is_empty() {
            require_table(self.session, name)
                .await?
                .alter(self.session, &actions)
                .await?;
        }
        for sql in self.session.texts(ACCESS, &[&model.oid, &table]).await? {
            self.run(&sql).await?;
        }
        for index in self
            .session
            .texts(INDEXES, &[&model.oid, &INDEX_PREFIX])
            .await?
        {
            self.attempt(&format!("CREATE INDEX ON {table} {index}"))
                .await?;
        }
        Ok(())
    }
}
