//! Times every `stepctl` command on a lab's machine of the usual size, and at ten times that size.
//!
//! The steps are real, and each stand-in GPU is a pseudo-terminal: a character device that any user
//! can make and open. A command scales well if its time grows no faster than its input, so the
//! ratio of the two times should be about ten or less.

extern crate support;

use std::fs;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use nix::pty::openpty;
use nix::unistd::{geteuid, ttyname};
use serde_json::{Value, json};
use support::{Run, Site, eventually};

/// How many times each command is timed at each size. The median is printed.
const ROUNDS: usize = 5;

/// The size of the benchmark's machine: how many GPUs, CPUs and steps `stepctl` has to read about.
#[derive(Clone, Copy)]
struct Size {
    /// The number of GPUs in the benchmark's made-up node. Every GPU is taken by a running step.
    gpus: usize,
    /// The number of CPUs in the benchmark's made-up node.
    cpus: usize,
    waiting_steps: usize,
    /// The number of background (`--async`) steps that have ended.
    detached_steps: usize,
    /// The size of one background (`--async`) step's output.
    log_megabytes: usize,
    /// The number of ended steps in the usage log.
    history: usize,
}

impl Size {
    fn usual_times(factor: usize) -> Self {
        Self {
            gpus: 8 * factor,
            cpus: 256 * factor,
            waiting_steps: 50 * factor,
            detached_steps: 20 * factor,
            log_megabytes: 20 * factor,
            history: 10_000 * factor,
        }
    }
}

fn main() {
    let usual = time_every_command(Size::usual_times(1));
    let large = time_every_command(Size::usual_times(10));
    println!("{:<42} {:>10} {:>10} {:>6}", "stepctl", "usual", "ten times", "ratio");
    for ((words, usual), (_, large)) in usual.into_iter().zip(large) {
        let ratio = large.as_secs_f64() / usual.as_secs_f64();
        println!("{words:<42} {usual:>10.1?} {large:>10.1?} {ratio:>6.1}");
    }
}

/// Returns the arguments of each `stepctl` command with the time that it takes, on a machine of the
/// given size.
fn time_every_command(size: Size) -> Vec<(&'static str, Duration)> {
    let (site, _terminals) = site_with_gpus(size.gpus);
    site.write("node.json", described_node(size).to_string());
    run_detached_steps(&site, size);
    fill_history(&site, size.history);

    let mut times = Vec::new();
    let on_an_idle_machine = [
        "node --topology=node.json",
        "node --topology=node.json --json",
        "job --topology=node.json",
        "check",
        "check --live",
        "wait ended",
        "logs talker",
        "logs talker --item=3",
        "rerun earlier",
        "usage",
        "usage --json",
        "usage --local --since=7d --by-user",
    ];
    for words in on_an_idle_machine {
        times.push((words, median_time(with_own_home(&site, site.stepctl(words)))));
    }

    let mut steps = fill_queue(&site, size);
    let on_a_full_machine = [
        "steps",
        "steps --json",
        "gpus",
        "gpus --json",
        "metrics",
        "update last --top",
        "signal -s CONT holder waiter",
    ];
    for words in on_a_full_machine {
        times.push((words, median_time(with_own_home(&site, site.stepctl(words)))));
    }
    // `stepctl cancel` empties the queue of waiting steps, so it is timed only once.
    times.push((
        "cancel --user",
        time(&mut with_own_home(&site, site.stepctl(&format!("cancel --user={}", geteuid())))),
    ));
    for step in &mut steps {
        step.wait().unwrap();
    }
    times
}

/// Returns a test setup with `count` fake GPUs, and the descriptors that keep their devices alive.
fn site_with_gpus(count: usize) -> (Site, Vec<OwnedFd>) {
    let mut site = Site::new();
    let mut terminals = Vec::new();
    for _ in 0..count {
        let terminal = openpty(None, None).unwrap();
        site = site.with_gpu(&format!("file = {:?}", ttyname(&terminal.slave).unwrap()));
        terminals.push(terminal.master);
    }
    (site, terminals)
}

/// Describes a node with two threads to a core, and a NUMA node for each GPU.
fn described_node(size: Size) -> Value {
    let cores: Vec<String> =
        (0..size.cpus).step_by(2).map(|cpu| format!("{cpu}-{}", cpu + 1)).collect();
    let cpus_per_gpu = size.cpus / size.gpus;
    let mut numa = Vec::new();
    let mut gpus = Vec::new();
    for id in 0..size.gpus {
        let cpus = format!("{}-{}", id * cpus_per_gpu, (id + 1) * cpus_per_gpu - 1);
        numa.push(json!({"id": id, "cpus": cpus}));
        gpus.push(json!({"pci": format!("0000:{id:02x}:00.0"), "cpus": cpus, "vendor": "nvidia"}));
    }
    json!({"cores": cores, "numa": numa, "gpus": gpus})
}

/// Runs background (`--async`) steps to their end: many named `ended`, and one named `talker` that
/// prints many lines with labels such as `[1]`, as a sweep does.
fn run_detached_steps(site: &Site, size: Size) {
    for _ in 0..size.detached_steps {
        with_own_home(site, site.steprun("-Q --async -J ended --gres=none true")).run().succeeds();
    }
    let lines = r"$(for item in 1 2 3 4; do printf '[%s] %075d\n' $item 0; done)";
    let talk = format!("yes \"{lines}\" | head -c {}M", size.log_megabytes);
    with_own_home(site, site.script("-Q --async -J talker --gres=none", &talk)).run().succeeds();
    with_own_home(site, site.stepctl("wait ended talker")).run().succeeds();
}

/// Replaces the usage log with `count` copies of a real step's record, each with its own id.
fn fill_history(site: &Site, count: usize) {
    const FIRST_ID: usize = 1_000_000;
    with_own_home(site, site.steprun("-J earlier -G1 true --learning-rate 0.001")).run().succeeds();
    let folder = site.history_folder(geteuid().as_raw());
    let log = fs::read_to_string(folder.join("node,usage")).unwrap();
    let mut record: Value = serde_json::from_str(log.lines().last().unwrap()).unwrap();
    // Half of the records of ended steps go in the usage log's older file, as after a rotation.
    for (file, ids) in [("node,usage.older", 0..count / 2), ("node,usage", count / 2..count)] {
        let mut file = io::BufWriter::new(fs::File::create(folder.join(file)).unwrap());
        for id in ids {
            record["step"] = (FIRST_ID + id).to_string().into();
            write!(file, "\n{record}").unwrap();
        }
    }
    let total =
        with_own_home(site, site.stepctl("usage --local --since=7d --by-user --json")).run().json();
    assert_eq!(total["users"][0]["runs"], count);
}

/// Starts a running step on every GPU, and then `size.waiting_steps` more steps that wait for a
/// GPU.
fn fill_queue(site: &Site, size: Size) -> Vec<Child> {
    let mut steps = Vec::new();
    for (name, count) in [("holder", size.gpus), ("waiter", size.waiting_steps - 1), ("last", 1)] {
        for _ in 0..count {
            let mut step =
                with_own_home(site, site.steprun(&format!("-Q -J {name} -G1 sleep 3600")));
            steps.push(step.stderr(Stdio::null()).spawn().unwrap());
        }
        eventually("the steps are listed", || {
            let listed = with_own_home(site, site.stepctl("steps --json")).run().json();
            listed["steps"].as_array().unwrap().len() == steps.len()
        });
    }
    steps
}

fn median_time(mut command: Command) -> Duration {
    let mut times: Vec<Duration> = (0..ROUNDS).map(|_| time(&mut command)).collect();
    times.sort_unstable();
    times[ROUNDS / 2]
}

/// Times a command from its start until it has ended and all its output has been read from a pipe.
fn time(command: &mut Command) -> Duration {
    let start = Instant::now();
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    io::copy(child.stdout.as_mut().unwrap(), &mut io::sink()).unwrap();
    assert!(child.wait().unwrap().success(), "{command:?} failed");
    start.elapsed()
}

/// Sets the command's `HOME` to the test directory, to keep the folders of the benchmark's
/// background (`--async`) steps out of the real home directory.
fn with_own_home(site: &Site, mut command: Command) -> Command {
    command.env("HOME", site.path(""));
    command
}
