//! The source keeps to the shape that `docs/architecture.md` gives it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use crate::support::*;

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

/// The code of each file under `src`, without comments and tests.
fn sources() -> BTreeMap<PathBuf, String> {
    let is_code = |path: &PathBuf| {
        path.extension().is_some_and(|it| it == "rs") && !path.ends_with("tests.rs")
    };
    let code = |path: PathBuf| {
        let text = fs::read_to_string(&path).unwrap();
        let lines = text
            .split("#[cfg(test)]\nmod tests {")
            .next()
            .unwrap()
            .lines();
        let lines = lines.filter(|line| !line.trim_start().starts_with("//"));
        let path = path.strip_prefix(root().join("src")).unwrap().to_owned();
        (path, lines.collect::<Vec<_>>().join("\n"))
    };
    files_under(&root().join("src"))
        .into_iter()
        .filter(is_code)
        .map(code)
        .collect()
}

/// The names that follow `prefix` in `code`, alone or as the items of a group.
fn names_after<'a>(prefix: &str, code: &'a str) -> BTreeSet<&'a str> {
    let word = |text: &'a str| {
        let mut words = text
            .trim_start()
            .split(|c: char| !c.is_alphanumeric() && c != '_');
        words.next().unwrap()
    };
    let mut names = BTreeSet::new();
    for rest in code.split(prefix).skip(1) {
        names.insert(word(rest));
        let mut depth = 0;
        for (at, c) in rest.char_indices().take_while(|_| rest.starts_with('{')) {
            depth += i32::from(c == '{') - i32::from(c == '}');
            match (depth, c) {
                (0, _) => break,
                (1, '{' | ',') => _ = names.insert(word(&rest[at + 1..])),
                _ => {}
            }
        }
    }
    names
}

#[test]
fn a_module_imports_only_from_the_layers_below_it() {
    let manual = fs::read_to_string(root().join("docs/architecture.md")).unwrap();
    let table = manual.split("| Layer |").nth(1).unwrap().lines().skip(2);
    let mut layers = BTreeMap::new();
    for (layer, row) in table.take_while(|row| row.starts_with('|')).enumerate() {
        let modules = row.split('|').nth(2).unwrap().split('`').skip(1).step_by(2);
        layers.extend(modules.map(|module| (module, layer)));
    }
    let mut found = BTreeSet::new();
    for (path, code) in sources() {
        let module = Path::new(path.iter().next().unwrap()).file_stem().unwrap();
        let module = module.to_str().unwrap().to_owned();
        if ["lib", "main", "fuzz"].contains(&module.as_str()) {
            continue;
        }
        let own = layers
            .get(module.as_str())
            .unwrap_or_else(|| panic!("{module} has no layer"));
        for other in names_after("crate::", &code) {
            let is_allowed = other == module || layers.get(other).is_none_or(|it| it < own);
            assert!(is_allowed, "{} imports {other}", path.display());
        }
        found.insert(module);
    }
    assert!(
        layers.keys().eq(&found),
        "the table lists a module that is gone"
    );
}

/// A folder's `mod.rs` may use its files, and they may use it.
#[test]
fn the_files_of_a_folder_import_no_circle() {
    let sources = sources();
    let mut imports: BTreeMap<PathBuf, BTreeSet<PathBuf>> = BTreeMap::new();
    for (path, code) in sources.iter().filter(|(path, _)| !path.ends_with("mod.rs")) {
        let (dir, mut names) = (path.parent().unwrap(), names_after("super::", code));
        // An item that `mod.rs` re-exports counts as its own file's.
        let parent = sources.get(&dir.join("mod.rs")).map_or("", String::as_str);
        for export in parent.split("pub use ").skip(1) {
            let (file, items) = export.split(';').next().unwrap().split_once("::").unwrap();
            let items = items.split(|c: char| !c.is_alphanumeric() && c != '_');
            if items
                .filter(|it| !it.is_empty())
                .any(|it| names.contains(it))
            {
                names.insert(file);
            }
        }
        let siblings = names.iter().map(|name| dir.join(name).with_extension("rs"));
        imports.insert(path.clone(), siblings.filter(|it| it != path).collect());
    }
    // Files that import none of the others, or that none imports, are in no circle.
    loop {
        let before = imports.clone();
        imports.retain(|path, used| {
            used.iter().any(|it| before.contains_key(it))
                && before.values().any(|it| it.contains(path))
        });
        if imports.len() == before.len() {
            break;
        }
    }
    assert_eq!(Vec::from_iter(imports.keys()), [] as [&PathBuf; 0]);
}

#[test]
fn every_format_is_declared_with_its_stored_types_and_pinned() {
    let pinned = files_under(&root().join("fixtures/formats"));
    let mut count = 0;
    for (path, code) in sources() {
        for declaration in code.split("Format::new(\"").skip(1) {
            assert!(path.ends_with("stored.rs"), "{}", path.display());
            let name = declaration.split(')').next().unwrap().replace("\", ", "-") + "-";
            let is_its =
                |it: &PathBuf| it.file_name().unwrap().to_str().unwrap().starts_with(&name);
            assert!(pinned.iter().any(is_its), "{name} has no pin!");
            count += 1;
        }
    }
    assert!(count >= 11, "{count}");
}
