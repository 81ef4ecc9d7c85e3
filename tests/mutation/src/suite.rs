//! The planner's tests, one at a time, with a mutant switched on.

use std::collections::BTreeSet;
use std::fs;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use crate::output;

/// In the order in which they are tried.
pub struct Suite(Vec<Test>);

struct Test {
    program: String,
    name: String,
    /// With no mutant on: how long it takes, and the mutants whose code it runs.
    time: Duration,
    reaches: BTreeSet<usize>,
}

impl Suite {
    /// Runs every test with no mutant on.
    pub fn survey(programs: &[String]) -> Self {
        fs::write("mutant", "none").unwrap();
        let mut tests = Vec::new();
        for program in programs {
            let listing = output(Command::new(program).arg("--list"));
            let names = listing.lines().filter_map(|line| line.strip_suffix(": test"));
            tests.extend(names.map(|name| Test::surveyed(program, name)));
        }
        tests.sort_by_key(|test| test.time);
        Self(tests)
    }

    /// A test that catches one mutant is tried first on the next, which is its neighbour.
    pub fn catches(&mut self, id: usize) -> bool {
        fs::write("mutant", id.to_string()).unwrap();
        let catcher = self.0.iter().position(|test| test.reaches.contains(&id) && !test.passes());
        catcher.inspect(|&at| self.0[..=at].rotate_right(1)).is_some()
    }
}

impl Test {
    fn surveyed(program: &str, name: &str) -> Self {
        let (program, name) = (program.into(), name.into());
        let test = Self { program, name, time: Duration::from_secs(20), reaches: BTreeSet::new() };
        fs::write("reached", "").unwrap();
        let start = Instant::now();
        assert!(test.passes(), "{} fails with no mutant", test.name);
        let reached = fs::read_to_string("reached").unwrap();
        let reaches = reached.lines().map(|id| id.parse().unwrap()).collect();
        Self { time: start.elapsed(), reaches, ..test }
    }

    /// The limits end a mutant that loops, grows or waits for ever.
    fn passes(&self) -> bool {
        let cpu = format!("--cpu={}", (self.time * 3).as_secs() + 2);
        let mut test = Command::new("timeout");
        test.args(["60", "prlimit", &cpu, "--as=2000000000", "--core=0"])
            .args([&self.program, "--exact", &self.name])
            .env("RUST_BACKTRACE", "0");
        test.stdout(Stdio::null()).stderr(Stdio::null()).status().unwrap().success()
    }
}
