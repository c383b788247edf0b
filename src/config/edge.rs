//! The keys `edge` and `edge_key_file`.

use std::path::Path;

use anyhow::Result;

use super::section::Section;
use super::values;
use crate::edge::{Edge, EdgeKey};
use crate::upstream::Conninfo;

/// Leads `primary` through the source's edges, if it has any.
pub fn route(primary: Conninfo, section: &Section, base: &Path) -> Result<Conninfo> {
    let addresses = section.list("edge", |text| {
        (text != "direct").then(|| text.parse()).transpose()
    })?;
    let key_file = section.text("edge_key_file", |text| {
        let path = values::path(text, base)?;
        EdgeKey::load(&path).map(|_| path)
    })?;
    match (addresses, key_file) {
        (Some(addresses), Some(key_file)) => {
            let edge = |address| Edge {
                address,
                key_file: key_file.clone(),
            };
            let edges = addresses.into_iter().map(|it| it.map(edge)).collect();
            primary.through(edges).map_err(|cause| section.error(cause))
        }
        (Some(_), None) => {
            Err(section.error("\"edge\" needs \"edge_key_file\", from waltee keygen"))
        }
        (None, Some(_)) => {
            Err(section.error("\"edge_key_file\" needs \"edge\"; add or remove one"))
        }
        (None, None) => Ok(primary),
    }
}
