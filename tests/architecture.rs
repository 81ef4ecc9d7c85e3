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

/// Each source file of the library with its top module, less its unit tests.
fn sources() -> impl Iterator<Item = (String, PathBuf, String)> {
    files(&project("src")).into_iter().filter_map(|path| {
        let top =
            path.strip_prefix(project("src")).unwrap().iter().next().unwrap().to_str().unwrap();
        let module = top.trim_end_matches(".rs").to_owned();
        let text = fs::read_to_string(&path)
            .unwrap()
            .split("#[cfg(test)]\nmod tests {")
            .next()
            .unwrap()
            .to_owned();
        (!["bin", "lib"].contains(&module.as_str()) && !path.ends_with("tests.rs"))
            .then_some((module, path, text))
    })
}

#[test]
fn imports_point_one_way() {
    let stages = stages();
    let place = |module: &str| stages.iter().position(|stage| stage == module);
    for (module, path, text) in sources() {
        let ours = place(&module).unwrap_or_else(|| panic!("the page does not list {module}"));
        for rest in text.split("crate::").skip(1) {
            let named = rest
                .strip_prefix('{')
                .map_or(vec![rest], |list| list.split('}').next().unwrap().split(", ").collect());
            for used in
                named.iter().filter_map(|name| name.split(|c: char| !c.is_alphabetic()).next())
            {
                assert!(place(used) <= Some(ours), "{} imports {used}", path.display());
            }
        }
    }
}

#[test]
fn every_module_but_sys_forbids_unsafe_code() {
    for module in stages().iter().filter(|module| *module != "sys") {
        let roots = [format!("src/{module}.rs"), format!("src/{module}/mod.rs")];
        let root = roots.iter().find_map(|root| fs::read_to_string(project(root)).ok()).unwrap();
        assert!(root.contains("#![forbid(unsafe_code)]"), "{module}");
    }
}
