//! What a step loses to a neighbour that widens its affinity and floods the node with threads.

use std::hint::black_box;
use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::{Duration, Instant};

use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;

use crate::compare::print_ratio;
use crate::ourselves;
use crate::peers::confined_site;
use crate::support::{Run, Site};

const ROUNDS: usize = 9;
const THREADS_PER_CPU: usize = 8;

pub fn beside_a_flood() {
    let (site, _ledger) = confined_site();
    print_ratio(
        "speed beside a flood / alone, confined",
        "0.97",
        (0..ROUNDS).map(|_| kept(&site)),
        "",
    );
    let site = site.set("confine.cpus", "false");
    print_ratio(
        "speed beside a flood / alone, unconfined",
        "-",
        (0..ROUNDS).map(|_| kept(&site)),
        "",
    );
}

/// The neighbour is there for both runs, so that the victim has the same CPU in both.
fn kept(site: &Site) -> f64 {
    let speed = || {
        site.steprun(&format!("-Q -c1 {} spin", ourselves()))
            .run()
            .succeeds()
            .stdout
            .trim()
            .parse::<f64>()
            .unwrap()
    };
    let mut command = site.steprun(&format!("-Q -c1 {} flood", ourselves()));
    let mut neighbour = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut said = BufReader::new(neighbour.stdout.take().unwrap()).lines();
    said.next();
    let alone = speed();
    std::io::Write::write_all(neighbour.stdin.as_mut().unwrap(), b"go\n").unwrap();
    said.next();
    let beside = speed();
    assert!(neighbour.wait().unwrap().success());
    beside / alone
}

/// Prints how much work it did in a second.
pub fn spin() {
    let (start, mut work) = (Instant::now(), 0);
    while start.elapsed() < Duration::from_secs(1) {
        (0..10_000).fold(1u64, |value, step| black_box(value.wrapping_mul(31) ^ step));
        work += 1;
    }
    println!("{work}");
}

/// Floods from the first line of its input to the end.
pub fn flood() {
    let mut input = std::io::stdin().lines();
    println!("ready");
    input.next();
    let mut all = CpuSet::new();
    (0..CpuSet::count()).for_each(|cpu| all.set(cpu).unwrap());
    sched_setaffinity(Pid::from_raw(0), &all).unwrap();
    let cpus = nix::unistd::sysconf(nix::unistd::SysconfVar::_NPROCESSORS_ONLN).unwrap().unwrap();
    for _ in 0..cpus as usize * THREADS_PER_CPU {
        std::thread::spawn(|| (0..u64::MAX).for_each(|step| _ = black_box(step)));
    }
    println!("flooding");
    input.next();
}
