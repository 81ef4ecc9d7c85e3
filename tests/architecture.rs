//! Tests that steprun's crates and modules depend on each other only as `docs/architecture.md`
//! says.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use support::project;
use syn::visit::{self, Visit};
use syn::{ItemMod, ItemUse, UseTree};

/// A Rust path, split at its `::`.
type RustPath = Vec<String>;

/// One source file, with every path that it imports or spells out.
struct Module {
    /// The module's path within its crate, which is empty for `lib.rs`.
    name: RustPath,
    paths: Vec<RustPath>,
}

impl Module {
    fn parse(name: &str, code: &str) -> Self {
        let parts = name.split('/').filter(|part| !["mod", "lib"].contains(part));
        let mut module = Self { name: parts.map(String::from).collect(), paths: Vec::new() };
        module.visit_file(&syn::parse_file(code).unwrap());
        module
    }

    fn add_use_tree(&mut self, mut path: RustPath, tree: &UseTree) {
        match tree {
            UseTree::Path(tree) => {
                path.push(tree.ident.to_string());
                self.add_use_tree(path, &tree.tree);
            }
            UseTree::Group(group) => {
                for tree in &group.items {
                    self.add_use_tree(path.clone(), tree);
                }
            }
            UseTree::Name(syn::UseName { ident })
            | UseTree::Rename(syn::UseRename { ident, .. }) => {
                path.push(ident.to_string());
                self.paths.push(path);
            }
            UseTree::Glob(_) => self.paths.push(path),
        }
    }

    /// Returns what the module names through `crate::` and `super::`, as paths from the crate's root.
    fn imports(&self) -> Vec<RustPath> {
        let mut imports = Vec::new();
        for path in &self.paths {
            let levels_up = path.iter().take_while(|part| *part == "super").count();
            if path[0] == "crate" {
                imports.push(path[1..].to_vec());
            } else if levels_up > 0 {
                imports
                    .push([&self.name[..self.name.len() - levels_up], &path[levels_up..]].concat());
            }
        }
        imports
    }
}

impl Visit<'_> for Module {
    fn visit_item_use(&mut self, item: &ItemUse) {
        self.add_use_tree(Vec::new(), &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        // A Rust path of one segment is a local name, or the `crate` of `pub(crate)`.
        if path.segments.len() > 1 {
            self.paths.push(path.segments.iter().map(|part| part.ident.to_string()).collect());
        }
        visit::visit_path(self, path);
    }

    /// Modules that are written inline, which are the unit tests, are not searched.
    fn visit_item_mod(&mut self, _: &ItemMod) {}
}

fn files_under(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| files_under(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.into()],
    }
}

/// Parses each module of the library in `directory`, other than its programs and its unit tests.
fn modules(directory: &str) -> Vec<Module> {
    let root = project(directory);
    let mut modules = Vec::new();
    for file in files_under(&root) {
        let name = file.strip_prefix(&root).unwrap().with_extension("");
        let is_rust = file.extension().is_some_and(|extension| extension == "rs");
        if is_rust && !name.iter().any(|part| part == "bin" || part == "tests") {
            modules
                .push(Module::parse(name.to_str().unwrap(), &fs::read_to_string(&file).unwrap()));
        }
    }
    modules
}

fn page() -> String {
    fs::read_to_string(project("docs/architecture.md")).unwrap()
}

/// Returns the words that are between backquotes in `text`.
fn quoted(text: &str) -> Vec<String> {
    text.split('`').skip(1).step_by(2).map(String::from).collect()
}

/// Returns the cells of each row of the table in `docs/architecture.md` whose first column is
/// headed `heading`.
fn table(heading: &str) -> Vec<Vec<String>> {
    let page = page();
    let lines = page.lines().skip_while(|line| !line.starts_with(&format!("| {heading} |")));
    let rows = lines.skip(2).take_while(|line| line.starts_with('|'));
    let table: Vec<Vec<String>> =
        rows.map(|row| row.split('|').skip(1).map(String::from).collect()).collect();
    assert!(!table.is_empty(), "the page has no table headed {heading}");
    table
}

/// Returns the folder of each crate that `docs/architecture.md` lists, with the crates that the
/// page lets it use.
fn crates() -> Vec<(String, Vec<String>)> {
    let rows = table("crate").into_iter();
    rows.map(|row| (quoted(&row[0])[0].replace("steprun-", "crates/"), quoted(&row[2]))).collect()
}

/// Returns the modules that are in an import cycle with their sibling modules.
fn in_a_cycle(modules: &[Module]) -> Vec<String> {
    let mut imported_siblings: BTreeMap<RustPath, BTreeSet<RustPath>> = BTreeMap::new();
    for module in modules {
        let here = &module.name;
        for there in module.imports() {
            let shared = here.iter().zip(&there).take_while(|(a, b)| a == b).count();
            if shared < here.len().min(there.len()) {
                let siblings = imported_siblings.entry(here[..=shared].into()).or_default();
                siblings.insert(there[..=shared].into());
            }
        }
    }
    let mut in_a_cycle = Vec::new();
    for start in imported_siblings.keys() {
        let mut reached = BTreeSet::new();
        let mut to_visit = vec![start];
        while let Some(next) = to_visit.pop() {
            for sibling in imported_siblings.get(next).into_iter().flatten() {
                if reached.insert(sibling) {
                    to_visit.push(sibling);
                }
            }
        }
        if reached.contains(start) {
            in_a_cycle.push(start.join("::"));
        }
    }
    in_a_cycle
}

#[test]
fn each_crate_uses_only_those_that_the_page_allows() {
    let crates = crates();
    assert_eq!(crates.len(), fs::read_dir(project("crates")).unwrap().count());
    for (folder, allowed) in crates {
        let manifest = fs::read_to_string(project(&folder).join("Cargo.toml")).unwrap();
        let manifest: toml::Table = manifest.parse().unwrap();
        let dependencies = manifest["dependencies"].as_table().unwrap();
        let used = dependencies.keys().filter_map(|name| name.strip_prefix("steprun-"));
        let allowed = allowed.iter().map(String::as_str);
        assert_eq!(BTreeSet::from_iter(used), BTreeSet::from_iter(allowed), "{folder}");
        assert!(!dependencies.contains_key("clap"), "{folder}");
        // Only the crate `discover` may depend on `cgroups-rs`, so that the crates that run as root
        // stay small.
        let reads_cgroups = dependencies.contains_key("cgroups-rs");
        assert_eq!(reads_cgroups, folder == "crates/discover", "{folder}");
    }
}

#[test]
fn each_folder_imports_only_from_those_above_it() {
    let order: Vec<String> = table("folder").iter().flat_map(|row| quoted(&row[0])).collect();
    for module in modules("src") {
        let Some(folder) = module.name.first() else { continue };
        let position = order.iter().position(|name| name == folder);
        let position = position.unwrap_or_else(|| panic!("the page does not list {folder}"));
        for import in module.imports() {
            assert!(
                order[..=position].contains(&import[0]),
                "{:?} imports {import:?}",
                module.name
            );
        }
    }
}

#[test]
fn no_modules_import_each_other() {
    let mut directories = vec!["src".to_owned()];
    directories.extend(crates().into_iter().map(|(folder, _)| folder + "/src"));
    for directory in directories {
        assert_eq!(in_a_cycle(&modules(&directory)), [""; 0], "{directory}");
    }
}

#[test]
fn a_cycle_is_found_however_it_is_written() {
    let ring = [
        Module::parse("a/x", "use super::{y::{One, Two}, z};"),
        Module::parse("a/y/inner", "fn start() { super::super::w::run() }"),
        Module::parse("a/w", "use crate::{b::*, a::x::Three as Four};"),
    ];
    assert_eq!(in_a_cycle(&ring), ["a::w", "a::x", "a::y"]);
    assert_eq!(in_a_cycle(&ring[1..]), [""; 0]);
}

#[test]
fn the_planner_does_no_io() {
    let io_modules = ["env", "fs", "io", "net", "os", "process", "thread", "time"];
    for module in modules("crates/plan/src") {
        for path in &module.paths {
            let does_io = path[0] == "std" && io_modules.contains(&path[1].as_str());
            assert!(!does_io, "{:?} uses {path:?}", module.name);
        }
    }
}

#[test]
fn each_path_that_the_page_names_exists() {
    let paths: Vec<String> = quoted(&page())
        .into_iter()
        .filter(|word| ["src/", "crates/", "tests/"].iter().any(|top| word.starts_with(top)))
        .collect();
    assert!(!paths.is_empty());
    for path in paths {
        assert!(project(&path).exists(), "{path}");
    }
}
