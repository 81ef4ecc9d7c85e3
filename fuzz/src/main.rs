//! One libFuzzer program that contains every fuzz target. The variable `FUZZ_TARGET` picks the
//! target, and `fuzz/run` builds and drives the program.
#![no_main]

mod accounting;
mod dice;
mod helper;
mod invariants;
mod jobs;
mod kernel;
mod launch;
mod ledger;
mod nodes;
mod outer;
mod planner;
mod pmi;
mod support;
mod values;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::LazyLock;
use std::time::Duration;

use nix::time::{ClockId, clock_gettime};

type Target = fn(&[u8]);

/// Each fuzz target's name and function. The folder `seeds` has a file of starting inputs for each
/// target, named after the target.
const TARGETS: &[(&str, Target)] = &[
    ("allocation", jobs::allocation_file),
    ("brackets", nodes::bracket_list),
    ("cgroup-limits", kernel::cgroup_limits),
    ("command-line", planner::command_line),
    ("config", planner::config),
    ("cpus", values::cpus),
    ("export", launch::export),
    ("gres-conf", nodes::gres_conf),
    ("helper", helper::request),
    ("hwloc", nodes::description),
    ("launchers", outer::launchers),
    ("ledger-name", ledger::name),
    ("ledger-record", ledger::record),
    ("managers", jobs::managers),
    ("memory", values::memory),
    ("mounts", kernel::mounts),
    ("multi-prog", launch::multi_prog),
    ("node-json", nodes::description),
    ("pattern", launch::pattern),
    ("planner", planner::steps_side_by_side),
    ("pmi", pmi::conversation),
    ("prolog", launch::prolog),
    ("sacct", accounting::sacct),
    ("time", values::time),
    ("tree", kernel::tree),
    ("usage-line", ledger::usage_line),
    ("visibility", jobs::visibility),
];

/// The most CPU time that one input may take. Instrumented code is some 25 times slower than
/// normal, so even linear work on a 128 KiB input can take seconds. Quadratic work takes minutes.
const SLOWEST: Duration = Duration::from_secs(10);

/// The size to which a fuzz input is enlarged, by repeating a piece of it, to reveal slow parsers.
/// It is the most that the kernel allows in one argument or environment variable.
const STRETCHED_BYTES: usize = 128 << 10;

static TARGET: LazyLock<Target> = LazyLock::new(|| {
    let name = std::env::var("FUZZ_TARGET").expect("FUZZ_TARGET names the target");
    TARGETS.iter().find(|(known, _)| *known == name).expect("FUZZ_TARGET is a target").1
});
static STRETCHES: LazyLock<bool> =
    LazyLock::new(|| std::env::var("FUZZ_MODE").is_ok_and(|mode| mode == "stretched"));

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let start = cpu_time();
    if *STRETCHES {
        TARGET(&stretched(input));
    } else {
        TARGET(input);
    }
    let spent = cpu_time() - start;
    assert!(spent < SLOWEST, "one input took {spent:?}");
});

fn cpu_time() -> Duration {
    clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).unwrap().into()
}

/// Returns `input` with a short piece of it repeated many times. Small inputs would never reveal
/// that a parser takes quadratic time.
fn stretched(input: &[u8]) -> Vec<u8> {
    let mut hasher = DefaultHasher::new();
    input.hash(&mut hasher);
    let choice = hasher.finish() as usize;
    let (head, rest) = input.split_at(choice % input.len().max(1));
    let longest = 1 << ((choice >> 24) % 6);
    let piece = &rest[..rest.len().min(1 + (choice >> 32) % longest)];
    [head, &piece.repeat(STRETCHED_BYTES / piece.len().max(1)), rest].concat()
}
