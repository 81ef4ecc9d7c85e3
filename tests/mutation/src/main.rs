//! Mutation testing of the planner. `docs/testing.md` says how to run it.
//!
//! All mutants are built into one copy of the project, and a file says which one is on. Each is
//! tried only by the tests that reach it.

mod build;
mod mutants;
mod suite;

use std::process::ExitCode;
use std::time::Instant;

use suite::Suite;

/// The mutants that change nothing, each group of them under a `#` and its reason.
const EQUIVALENT: &str = include_str!("../equivalent.txt");

fn main() -> ExitCode {
    let start = Instant::now();
    let phrases: Vec<String> = std::env::args().skip(1).collect();
    let is_chosen = |name: &str| phrases.is_empty() || phrases.iter().any(|it| name.contains(it));

    let (mut mutants, programs) = build::project_with_mutants();
    mutants.retain(|mutant| is_chosen(&mutant.name));
    assert!(!mutants.is_empty(), "no mutant's name has any of {phrases:?}");
    let mut suite = Suite::survey(&programs);
    let entries = EQUIVALENT.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
    let mut unmatched: Vec<&str> = entries.filter(|name| is_chosen(name)).collect();

    let (mut caught, mut equivalent, mut missed) = (0, 0, 0);
    for mutant in &mutants {
        if suite.catches(mutant.id) {
            caught += 1;
        } else if let Some(at) = unmatched.iter().position(|name| *name == mutant.name) {
            unmatched.remove(at);
            equivalent += 1;
        } else {
            println!("missed, line {}: {}", mutant.line, mutant.name);
            missed += 1;
        }
    }
    unmatched.iter().for_each(|name| println!("stale in equivalent.txt: {name}"));
    println!(
        "{} mutants in {} s: {caught} caught, {equivalent} equivalent, {missed} missed",
        mutants.len(),
        start.elapsed().as_secs()
    );
    if missed == 0 && unmatched.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Standard output, and then standard error.
fn output(command: &mut std::process::Command) -> String {
    let output = command.output().unwrap();
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
}
