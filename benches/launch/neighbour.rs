//! Measures how much speed a step loses when a neighbouring step widens its CPU affinity and floods
//! the node with threads.

use std::hint::black_box;
use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::{Duration, Instant};

use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;
use support::{Run, Site};

use crate::compare::print_ratio;
use crate::ourselves;
use crate::peers::confined_site;

const ROUNDS: usize = 9;
const THREADS_PER_CPU: usize = 8;

pub fn beside_a_flood() {
    let (site, _ledger) = confined_site();
    print_ratio(
        "speed beside a flood / alone, confined",
        "0.97",
        (0..ROUNDS).map(|_| speed_kept(&site)),
        "",
    );
    let site = site.set("confine.cpus", "false");
    print_ratio(
        "speed beside a flood / alone, unconfined",
        "-",
        (0..ROUNDS).map(|_| speed_kept(&site)),
        "",
    );
}

/// Runs a step that spins for a second, and returns how much work it did.
fn speed(site: &Site) -> f64 {
    site.steprun(&format!("-Q -c1 {} spin", ourselves()))
        .run()
        .succeeds()
        .stdout
        .trim()
        .parse::<f64>()
        .unwrap()
}

/// Returns a step's speed while a neighbouring step floods the node with threads, as a fraction of
/// its speed without the flood. The neighbouring step exists during both runs, so that the measured
/// step gets the same CPU in both.
fn speed_kept(site: &Site) -> f64 {
    let mut command = site.steprun(&format!("-Q -c1 {} flood", ourselves()));
    let mut neighbour = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut said = BufReader::new(neighbour.stdout.take().unwrap()).lines();
    said.next();
    let alone = speed(site);
    std::io::Write::write_all(neighbour.stdin.as_mut().unwrap(), b"go\n").unwrap();
    said.next();
    let beside = speed(site);
    assert!(neighbour.wait().unwrap().success());
    beside / alone
}

/// Runs as the task whose speed is measured: computes for a second, and prints how much work it
/// did.
pub fn spin() {
    let start = Instant::now();
    let mut work = 0;
    while start.elapsed() < Duration::from_secs(1) {
        (0..10_000).fold(1u64, |value, step| black_box(value.wrapping_mul(31) ^ step));
        work += 1;
    }
    println!("{work}");
}

/// Runs as the task of a step that disturbs the step being measured. After the first line of its
/// input, it widens its affinity to every CPU and spins on many threads until its input ends.
pub fn flood() {
    let mut input = std::io::stdin().lines();
    println!("ready");
    input.next();
    let mut all = CpuSet::new();
    for cpu in 0..CpuSet::count() {
        all.set(cpu).unwrap();
    }
    sched_setaffinity(Pid::from_raw(0), &all).unwrap();
    let cpus = nix::unistd::sysconf(nix::unistd::SysconfVar::_NPROCESSORS_ONLN).unwrap().unwrap();
    for _ in 0..cpus as usize * THREADS_PER_CPU {
        std::thread::spawn(|| {
            for step in 0..u64::MAX {
                black_box(step);
            }
        });
    }
    println!("flooding");
    input.next();
}
