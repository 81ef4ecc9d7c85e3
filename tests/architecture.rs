//! The code has the shape that `docs/architecture.md` gives it.

mod support;

use std::fs;
use std::path::{Path, PathBuf};

use support::project;

/// The modules of the page's first table, from the top.
fn stages() -> Vec<String> {
    let page = fs::read_to_string(project("docs/architecture.md")).unwrap();
    let rows = page
        .lines()
        .skip_while(|line| !line.starts_with("| `"))
        .take_while(|line| line.starts_with('|'));
    let first_cells = rows.map(|row| row.split('|').nth(1).unwrap());
    first_cells.flat_map(|cell| cell.split('`').skip(1).step_by(2)).map(String::from).collect()
}

fn files(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| files(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.into()],
    }
}

/// Each source file of the library, by its path in `src`, less its comments and unit tests.
fn sources() -> Vec<(String, String)> {
    let read = |path: PathBuf| {
        let text = fs::read_to_string(&path).unwrap();
        let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap().lines();
        let code: Vec<&str> = code.filter(|line| !line.trim_start().starts_with("//")).collect();
        (path.strip_prefix(project("src")).unwrap().to_str().unwrap().to_owned(), code.join("\n"))
    };
    let is_stage = |path: &str| !path.starts_with("bin/") && path != "lib.rs";
    let all = files(&project("src")).into_iter().map(read);
    all.filter(|(path, _)| is_stage(path) && !path.ends_with("/tests.rs")).collect()
}

fn first_name(path: &str) -> &str {
    path.trim_start().split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap()
}

/// The first name of each path in `rest`, which is one path or a list of them in braces.
fn first_names(rest: &str) -> Vec<&str> {
    let Some(list) = rest.strip_prefix('{') else { return vec![first_name(rest)] };
    let (mut starts, mut depth) = (vec![list], 0);
    for (place, c) in list.char_indices() {
        match c {
            '}' if depth == 0 => break,
            '}' => depth -= 1,
            '{' => depth += 1,
            ',' if depth == 0 => starts.push(&list[place + 1..]),
            _ => {}
        }
    }
    starts.into_iter().filter(|it| !it.trim_start().starts_with('}')).map(first_name).collect()
}

/// What the file at `path` imports and may not. A name that is no stage is among them.
fn forbidden_imports<'a>(path: &str, code: &'a str) -> Vec<&'a str> {
    let stages = stages();
    let place = |module: &str| stages.iter().position(|stage| stage == module);
    let ours = place(first_name(path)).unwrap_or_else(|| panic!("the page does not list {path}"));
    let after = |prefix: &str| -> Vec<&'a str> {
        code.match_indices(prefix)
            .flat_map(|(at, _)| first_names(&code[at + prefix.len()..]))
            .collect()
    };
    let depth = path.trim_end_matches("/mod.rs").split('/').count();
    let mut used = [after("crate::"), after(&"super::".repeat(depth)), after("crate as ")].concat();
    let is_planner = first_name(path) == "plan";
    used.retain(|name| {
        place(name).is_none_or(|theirs| theirs > ours)
            || is_planner && ["sys", "input"].contains(name)
    });
    if is_planner {
        let does_io =
            |name: &&str| ["env", "fs", "io", "net", "os", "process", "time"].contains(name);
        used.extend(after("std::").into_iter().filter(does_io));
        used.extend([after("nix::"), after("libc::")].concat());
    }
    used
}

#[test]
fn imports_point_one_way_and_the_planner_makes_no_system_call() {
    for (path, code) in sources() {
        assert_eq!(forbidden_imports(&path, &code), [""; 0], "{path} imports these");
    }
}

#[test]
fn a_forbidden_import_is_found_however_it_is_written() {
    for (path, code, found) in [
        ("node/gpu.rs", "use crate::{sys::{a, b}, units, config::Config,\n};", &[][..]),
        ("node/gpu.rs", "use super::plan; use crate::hold::Ledger;", &["hold"]),
        ("node/gpu.rs", "use crate::{\n    sys::{a, b},\n    plan::Plan,\n};", &["plan"]),
        ("node/gpu.rs", "super::super::step::run()", &["step"]),
        ("node/mod.rs", "use super::cli;", &["cli"]),
        (
            "node/mod.rs",
            "use crate::*; use crate::new_stage; use crate as root;",
            &["", "new_stage", "root"],
        ),
        (
            "plan/mod.rs",
            "use crate::sys::affinity; use std::{fmt, fs}; nix::unistd::getpid()",
            &["sys", "fs", "unistd"],
        ),
    ] {
        assert_eq!(forbidden_imports(path, code), found, "{code}");
    }
}

#[test]
fn every_module_but_sys_forbids_unsafe_code() {
    for module in stages().iter().filter(|module| *module != "sys") {
        let roots = [format!("src/{module}.rs"), format!("src/{module}/mod.rs")];
        let root = roots.iter().find_map(|root| fs::read_to_string(project(root)).ok()).unwrap();
        assert!(root.lines().any(|line| line == "#![forbid(unsafe_code)]"), "{module}");
    }
}
