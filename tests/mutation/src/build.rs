//! Builds a copy of the project that has every mutant in it, each behind a switch.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::Command;

use crate::mutants::{self, Mutant};
use crate::output;

/// It goes by files, as the tests give the programs an environment of their own. With no mutant
/// on, it notes the switches that are reached.
const SWITCH: &str = r#"
fn is_mutant(id: usize) -> bool {
    use std::{collections::BTreeSet, fs, io::Write, path::Path, sync::{LazyLock, Mutex}};
    fn file(name: &str) -> std::path::PathBuf {
        Path::new(env!("CARGO_MANIFEST_DIR")).join(name)
    }
    static ON: LazyLock<Option<usize>> =
        LazyLock::new(|| fs::read_to_string(file("mutant")).unwrap().parse().ok());
    static REACHED: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());
    if ON.is_none() && REACHED.lock().unwrap().insert(id) {
        let mut log = fs::File::options().append(true).open(file("reached")).unwrap();
        log.write_all(format!("{id}\n").as_bytes()).unwrap();
    }
    *ON == Some(id)
}
"#;

/// Each file's text and its mutants.
type Files = BTreeMap<String, (String, Vec<Mutant>)>;

/// The mutants that compile, and the test programs. The copy becomes the working directory.
pub fn project_with_mutants() -> (Vec<Mutant>, Vec<String>) {
    copy_project();
    let mut files = Files::new();
    let listing = output(Command::new("find").args(["src/plan", "-name", "*.rs"]));
    let mut count = 0;
    for path in listing.lines().collect::<std::collections::BTreeSet<_>>() {
        let source = fs::read_to_string(path).unwrap();
        let mutants = mutants::find(path.trim_start_matches("src/"), &source, count);
        count += mutants.len();
        files.insert(path.into(), (source, mutants));
    }
    while drop_uncompilable(&mut files) {}
    let mutants: Vec<Mutant> = files.into_values().flat_map(|(_, mutants)| mutants).collect();
    println!("{} mutants do not compile, and are left out", count - mutants.len());

    let built = build_tests();
    let programs: Vec<String> = (built.lines())
        .filter_map(|line| line.trim().strip_prefix("Executable")?.split(['(', ')']).nth(1))
        .map(String::from)
        .collect();
    assert_eq!(programs.len(), 2, "{built}");
    (mutants, programs)
}

fn copy_project() {
    std::env::set_current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")).unwrap();
    let copy = "mkdir -p target/mutation
        set -- Cargo.toml Cargo.lock benches examples link packaging src tests
        (cd target/mutation && rm -rf \"$@\")
        tar -c --exclude=target \"$@\" | tar -xm -C target/mutation";
    assert!(Command::new("sh").args(["-ec", copy]).status().unwrap().success());
    std::env::set_current_dir("target/mutation").unwrap();
    fs::write("src/lib.rs", fs::read_to_string("src/lib.rs").unwrap() + SWITCH).unwrap();
}

/// Writes the mutants out, drops those that the compiler rejects, and says whether there were any.
fn drop_uncompilable(files: &mut Files) -> bool {
    let mut lines = BTreeMap::new();
    for (path, (source, mutants)) in files.iter() {
        let (text, places) = mutants::weave(source, mutants);
        fs::write(path, text).unwrap();
        lines.insert(path.clone(), places);
    }
    let report = build_tests();
    let errors: Vec<&str> = report.lines().filter(|line| line.contains(": error")).collect();
    let culprit = |error: &&str| {
        let mut fields = error.split(':');
        let (places, line) = (lines.get(fields.next()?)?, fields.next()?.parse().ok()?);
        // Inner mutants are listed first. A borrow can go wrong just after the mutant that made it.
        let around = places.iter().find(|(_, range)| range.contains(&line));
        around.or(places.iter().rfind(|(_, range)| range.end <= line)).map(|&(id, _)| id)
    };
    let culprits: Vec<usize> = errors.iter().filter_map(culprit).collect();
    assert_eq!(culprits.is_empty(), errors.is_empty(), "{}", errors.join("\n"));
    files.values_mut().for_each(|(_, mutants)| mutants.retain(|one| !culprits.contains(&one.id)));
    !errors.is_empty()
}

/// What cargo says.
fn build_tests() -> String {
    output(Command::new(env!("CARGO")).env_remove("CARGO_TARGET_DIR").args([
        "test",
        "--no-run",
        "--message-format=short",
        "--test=placement",
        "--test=planner_properties",
        "--config=profile.dev.package.steprun.opt-level=1",
        // Clap is most of the time that each short run of the program takes.
        "--config=profile.dev.package.clap_builder.opt-level=1",
        "--config=profile.dev.package.clap_builder.debug-assertions=false",
    ]))
}
