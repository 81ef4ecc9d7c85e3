//! Mutation testing of the planner: `cargo run --manifest-path tests/mutation/Cargo.toml [ID...]`.
//!
//! All mutants are built into one copy of the project, and a file says which one is on. That takes
//! minutes, where a build for each would take hours. It prints the mutants that no test catches.

mod mutants;

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use mutants::Mutant;

const TESTS: [&str; 4] = ["--test", "placement", "--test", "planner_properties"];
const SWITCH: &str = r#"
fn is_mutant(id: usize) -> bool {
    static ID: std::sync::OnceLock<Option<usize>> = std::sync::OnceLock::new();
    let read = || std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/mutant")).unwrap();
    *ID.get_or_init(|| read().parse().ok()) == Some(id)
}
"#;

/// Each file's text and its mutants.
type Files = BTreeMap<String, (String, Vec<Mutant>)>;

fn main() {
    copy_project();
    let mut files = Files::new();
    let mut count = 0;
    let listing = output(Command::new("find").args(["src/plan", "-name", "*.rs"]));
    for path in listing.lines().collect::<std::collections::BTreeSet<_>>() {
        let source = fs::read_to_string(path).unwrap();
        let mutants = mutants::find(&source, count);
        count += mutants.len();
        files.insert(path.into(), (source, mutants));
    }
    while drop_uncompilable(&mut files) {}
    let built = output(cargo("test").arg("--no-run").args(TESTS));
    let programs: Vec<&str> = (built.lines())
        .filter_map(|line| line.trim().strip_prefix("Executable")?.split(['(', ')']).nth(1))
        .collect();
    assert_eq!(programs.len(), 2, "{built}");
    let survives = |id: &str| {
        fs::write("mutant", id).unwrap();
        programs.iter().all(|program| passes(program))
    };
    assert!(survives("none"), "the tests fail with no mutant");

    let only: Vec<usize> = std::env::args().skip(1).map(|id| id.parse().unwrap()).collect();
    let mut queue: Vec<(&String, &Mutant)> = (files.iter())
        .flat_map(|(path, (_, mutants))| mutants.iter().map(move |mutant| (path, mutant)))
        .filter(|(_, mutant)| only.is_empty() || only.contains(&mutant.id))
        .collect();
    // Scattered, so that a run that is cut short is a fair sample.
    queue.sort_by_key(|(_, mutant)| (mutant.id as u32).wrapping_mul(0x9e37_79b9));
    let mut missed = 0;
    for (done, (path, Mutant { id, line, change, .. })) in (1..).zip(&queue) {
        if survives(&id.to_string()) {
            missed += 1;
            println!("[{done}/{}] missed {id} {path}:{line}: {change}", queue.len());
        }
    }
    println!("{} mutants, {} caught, {missed} missed", queue.len(), queue.len() - missed);
}

/// Into `target/mutation`, which becomes the working directory.
fn copy_project() {
    std::env::set_current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")).unwrap();
    fs::create_dir_all("target/mutation").unwrap();
    let parts = ["Cargo.toml", "Cargo.lock", "src", "tests", "benches", "examples"];
    assert!(
        Command::new("cp").arg("-r").args(parts).arg("target/mutation").status().unwrap().success()
    );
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
    let report = output(cargo("build").args(["--lib", "--message-format=short"]));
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

/// Stops listening at the first failure, which ends the tests. The limits end a mutant that loops.
fn passes(program: &str) -> bool {
    let mut tests = Command::new("prlimit")
        .args(["--cpu=30", "--as=4000000000", "--core=0", program, "--test-threads=1"])
        .env("RUST_BACKTRACE", "0")
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(tests.stdout.take().unwrap()).lines();
    let failed = lines.any(|line| line.unwrap().ends_with("FAILED"));
    drop(lines);
    tests.wait().unwrap().success() && !failed
}

fn cargo(subcommand: &str) -> Command {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.arg(subcommand).env_remove("CARGO_TARGET_DIR");
    // Clap's checks of itself are most of the time that each short run of the program takes.
    cargo.arg("--config=profile.dev.package.clap_builder.debug-assertions=false");
    cargo
}

/// Standard output, and then standard error.
fn output(command: &mut Command) -> String {
    let output = command.output().unwrap();
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
}
