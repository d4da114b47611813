//! Within each crate, a folder never imports something that leads back to it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use syn::visit::{self, Visit};
use syn::{ItemMod, ItemUse, UseTree};
use walkdir::WalkDir;

/// From each of a crate's top-level modules to the others that it names.
type Graph = BTreeMap<String, BTreeSet<String>>;

/// Every path in a file, outside its tests.
#[derive(Default)]
struct Paths(Vec<Vec<String>>);

impl Paths {
    fn of(file: &Path) -> Vec<Vec<String>> {
        let mut paths = Self::default();
        paths.visit_file(&syn::parse_file(&fs::read_to_string(file).unwrap()).unwrap());
        paths.0
    }

    fn add(&mut self, start: &[String], tree: &UseTree) {
        let longer = |name: &syn::Ident| [start, &[name.to_string()]].concat();
        match tree {
            UseTree::Path(path) => self.add(&longer(&path.ident), &path.tree),
            UseTree::Name(name) => self.0.push(longer(&name.ident)),
            UseTree::Rename(name) => self.0.push(longer(&name.ident)),
            UseTree::Glob(_) => self.0.push(start.into()),
            UseTree::Group(group) => group.items.iter().for_each(|tree| self.add(start, tree)),
        }
    }
}

impl Visit<'_> for Paths {
    fn visit_item_use(&mut self, item: &ItemUse) {
        self.add(&[], &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.0.push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        visit::visit_path(self, path);
    }

    fn visit_item_mod(&mut self, module: &ItemMod) {
        if module.ident != "tests" {
            visit::visit_item_mod(self, module);
        }
    }
}

fn imports(source: &Path) -> Graph {
    let exported = Paths::of(&source.join("lib.rs"));
    // What `lib.rs` exports counts for the module that it comes from.
    let home = |name: &String| {
        let path = exported.iter().find(|path| path.len() > 1 && path.last() == Some(name));
        path.and_then(|path| path.iter().find(|part| *part != "self")).unwrap_or(name).clone()
    };
    let mut graph = Graph::new();
    for file in WalkDir::new(source).into_iter().map(|entry| entry.unwrap().into_path()) {
        let inside = file.strip_prefix(source).unwrap().with_extension("");
        let mut module = Vec::from_iter(inside.iter().map(|part| part.to_str().unwrap()));
        module.pop_if(|last| *last == "mod");
        let is_test = module.iter().any(|part| part.starts_with("test"));
        if is_test || file.extension().is_none_or(|extension| extension != "rs") {
            continue;
        }
        for path in Paths::of(&file) {
            let supers = path.iter().take_while(|part| *part == "super").count();
            let from_the_root = if path[0] == "crate" { 1 } else { supers };
            if (path[0] == "crate" || supers == module.len())
                && let Some(target) = path.get(from_the_root).map(home)
                && target != module[0]
            {
                graph.entry(module[0].into()).or_default().insert(target);
            }
        }
    }
    graph
}

/// The folders in `source` that are part of a circle.
fn circling(source: &Path) -> Vec<String> {
    let graph = imports(source);
    let leads_back = |start: &&String| {
        let mut reached = BTreeSet::new();
        let mut unvisited = vec![*start];
        while let Some(module) = unvisited.pop() {
            unvisited
                .extend(graph.get(module).into_iter().flatten().filter(|&to| reached.insert(to)));
        }
        reached.contains(start)
    };
    graph.keys().filter(|name| source.join(name).is_dir()).filter(leads_back).cloned().collect()
}

#[test]
fn no_import_circle_crosses_folders() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let sources = fs::read_dir(root).unwrap().map(|entry| entry.unwrap().path().join("src"));
    let sources = Vec::from_iter(sources.filter(|source| source.join("lib.rs").exists()));
    assert!(sources.len() > 10);
    for source in sources {
        assert_eq!(circling(&source), [""; 0], "in {}: {:#?}", source.display(), imports(&source));
    }
}

#[test]
fn a_circle_through_an_export_is_found() {
    let source = tempfile::tempdir().unwrap();
    let write = |name, text| fs::write(source.path().join(name), text).unwrap();
    fs::create_dir(source.path().join("data")).unwrap();
    write("lib.rs", "pub use catalog::Options;");
    write("catalog.rs", "use super::data::{Row, Rows};");
    write("data/mod.rs", "mod tests { use crate::Options; }");
    assert_eq!(circling(source.path()), [""; 0]);
    write("data/rows.rs", "fn read(_: Vec<crate::Options>) {}");
    assert_eq!(circling(source.path()), ["data"]);
}
