//! A table for tests and fuzz targets.

use std::sync::Arc;

use super::*;
use crate::datum::TypeName;
use crate::wal::Oid;

/// A table of text columns, of which the first is the key. Only `docket` is published.
pub fn table(oid: u32, name: &str, columns: &[&str]) -> Arc<Table> {
    const TEXTOID: Oid = Oid(25);
    let column = |(index, name): (usize, &&str)| Column {
        number: index as i16 + 1,
        name: (*name).into(),
        type_oid: TEXTOID,
        type_modifier: -1,
        type_name: TypeName {
            oid: TEXTOID,
            schema: "pg_catalog".into(),
            name: "text".into(),
            array: false,
            modifier_output: None,
        },
        base_type: BaseType {
            oid: TEXTOID,
            schema: "pg_catalog".into(),
            name: "text".into(),
        },
        domain_over: None,
        not_null: false,
        generated: None,
        in_identity_index: index == 0,
        in_primary_key: index == 0,
    };
    let publication = Publication {
        oid: Oid(17_000),
        name: "records".into(),
        all_tables: false,
        actions: Actions {
            insert: true,
            ..Actions::default()
        },
        via_partition_root: false,
        generated_columns: false,
    };
    let listing = Listing {
        publication: publication.oid,
        columns: None,
        filter: None,
    };
    Arc::new(Table {
        oid: Oid(oid),
        schema: "public".into(),
        name: name.into(),
        kind: TableKind::Ordinary,
        full_old_rows: false,
        deferrable_key: false,
        user_types: Default::default(),
        binary_forms: Default::default(),
        replica_identity: ReplicaIdentity::Default,
        columns: columns.iter().enumerate().map(column).collect(),
        parent: None,
        listings: (name == "docket").then_some(listing).into_iter().collect(),
        schema_listings: Vec::new(),
        publications: vec![publication],
    })
}
