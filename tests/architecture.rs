//! The code has the shape that `docs/architecture.md` gives it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use support::project;

type Name = Vec<String>;

/// The names in the first column of the page's table whose heading is `heading`, and their rows.
fn table(heading: &str) -> Vec<(String, String)> {
    let page = fs::read_to_string(project("docs/architecture.md")).unwrap();
    let rows = page.lines().skip_while(|line| !line.starts_with(&format!("| {heading} |")));
    let rows =
        rows.take_while(|line| line.starts_with('|')).map(|row| row[1..].split_once('|').unwrap());
    let names = |cell: &str| Vec::from_iter(cell.split('`').skip(1).step_by(2).map(String::from));
    let table = rows.flat_map(|(cell, rest)| names(cell).into_iter().map(|it| (it, rest.into())));
    let table: Vec<_> = table.collect();
    assert!(!table.is_empty(), "the page has no table of {heading}s");
    table
}

fn files(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| files(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.into()],
    }
}

/// Each module of the library in `directory`, and its code less comments and unit tests.
fn modules(directory: &str) -> Vec<(Name, String)> {
    let read = |path: PathBuf| {
        let text = fs::read_to_string(&path).unwrap();
        let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap().lines();
        let code: Vec<&str> = code.filter(|line| !line.trim_start().starts_with("//")).collect();
        let name = path.strip_prefix(project(directory)).unwrap().with_extension("");
        let name = name.to_str().unwrap().split('/').filter(|part| !["mod", "lib"].contains(part));
        (Name::from_iter(name.map(String::from)), code.join("\n"))
    };
    let all = files(&project(directory)).into_iter().map(read);
    all.filter(|(name, _)| !name.iter().any(|part| part == "bin" || part == "tests")).collect()
}

/// The paths that `text` starts with: one, or as many as its braces list.
fn paths(text: &mut &str, mut path: Name) -> Vec<Name> {
    *text = text.trim_start();
    if let Some(rest) = text.strip_prefix('{') {
        let mut all = Vec::new();
        *text = rest;
        loop {
            all.extend(paths(text, path.clone()));
            let (_, rest) = text.split_at(text.find([',', '}']).unwrap());
            *text = &rest[1..];
            if rest.starts_with('}') {
                return all;
            }
        }
    }
    let end = text.find(|c: char| !c.is_alphanumeric() && !"_*".contains(c)).unwrap_or(text.len());
    match &text[..end] {
        "" => return Vec::new(),
        "super" => drop(path.pop()),
        part => path.push(part.into()),
    }
    *text = &text[end..];
    let Some(rest) = text.strip_prefix("::") else { return vec![path] };
    *text = rest;
    paths(text, path)
}

/// What `code`, of the module `here`, names through `crate::` and `super::`.
fn imports(here: &[String], code: &str) -> Vec<Name> {
    let of_crate = code.match_indices("crate::").map(|(at, _)| (at + "crate::".len(), Vec::new()));
    let of_parent = code.match_indices("super::").map(|(at, _)| (at, here.to_vec()));
    let of_parent = of_parent.filter(|(at, _)| !code[..*at].ends_with("::"));
    of_crate.chain(of_parent).flat_map(|(at, start)| paths(&mut &code[at..], start)).collect()
}

/// The modules that reach themselves through their siblings' imports.
fn in_a_cycle(modules: &[(Name, String)]) -> Vec<String> {
    let mut edges: BTreeMap<Name, BTreeSet<Name>> = BTreeMap::new();
    for (here, code) in modules {
        for there in imports(here, code) {
            let shared = here.iter().zip(&there).take_while(|(a, b)| a == b).count();
            if shared < here.len().min(there.len()) {
                edges.entry(here[..=shared].into()).or_default().insert(there[..=shared].into());
            }
        }
    }
    let reaches_itself = |start: &&Name| {
        let (mut seen, mut open) = (BTreeSet::new(), vec![*start]);
        while let Some(next) = open.pop() {
            open.extend(edges.get(next).into_iter().flatten().filter(|it| seen.insert(*it)));
        }
        seen.contains(start)
    };
    edges.keys().filter(reaches_itself).map(|name| name.join("::")).collect()
}

#[test]
fn each_crate_uses_only_those_that_the_page_allows() {
    let table = table("crate");
    assert_eq!(table.len(), fs::read_dir(project("crates")).unwrap().count());
    for (name, row) in table {
        let manifest = format!("crates/{}/Cargo.toml", name.strip_prefix("steprun-").unwrap());
        let manifest = fs::read_to_string(project(&manifest)).unwrap();
        let used = manifest
            .lines()
            .filter_map(|line| line.strip_prefix("steprun-")?.split([' ', '.']).next());
        let allowed = row.split('|').nth(1).unwrap().split('`').skip(1).step_by(2);
        assert_eq!(BTreeSet::from_iter(used), BTreeSet::from_iter(allowed), "{name}");
        assert!(!manifest.contains("cgroups-rs") && !manifest.contains("clap"), "{name}");
    }
}

#[test]
fn the_programs_modules_import_only_from_those_above_them() {
    let stages = table("module");
    let place = |name: &Name| stages.iter().position(|(stage, _)| *stage == name[0]);
    for (here, code) in modules("src").iter().filter(|(name, _)| !name.is_empty()) {
        let ours = place(here).unwrap_or_else(|| panic!("the page does not list {here:?}"));
        for there in imports(here, code) {
            assert!(
                place(&there).is_some_and(|theirs| theirs <= ours),
                "{here:?} imports {there:?}"
            );
        }
    }
}

#[test]
fn no_modules_import_each_other() {
    let crates =
        table("crate").into_iter().map(|(it, _)| it.replace("steprun-", "crates/") + "/src");
    for directory in crates.chain(["src".into()]) {
        assert_eq!(in_a_cycle(&modules(&directory)), [""; 0], "{directory}");
    }
}

#[test]
fn a_cycle_is_found_however_it_is_written() {
    let module =
        |name: &str, code: &str| (name.split('/').map(String::from).collect(), code.into());
    let ring = [
        module("a/x", "use super::{y::{One, Two}, z};"),
        module("a/y/inner", "super::super::w::run()"),
        module("a/w", "use crate::{\n    b::*,\n    a::x::Three as Four,\n};"),
    ];
    assert_eq!(in_a_cycle(&ring), ["a::w", "a::x", "a::y"]);
    assert_eq!(in_a_cycle(&ring[1..]), [""; 0]);
}

#[test]
fn the_planner_does_no_io() {
    for (name, code) in modules("crates/plan/src") {
        let used = code.split("std::").skip(1).flat_map(|mut rest| paths(&mut rest, Vec::new()));
        for path in used {
            let io = ["env", "fs", "io", "net", "os", "process", "thread", "time"];
            assert!(!io.contains(&path[0].as_str()), "{name:?} uses {path:?}");
        }
    }
}
