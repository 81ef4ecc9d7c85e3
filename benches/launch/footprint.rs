//! What the launcher's own processes cost while a step runs.

use std::fs;
use std::process::{Child, Stdio};
use std::thread::sleep;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::support::{Site, eventually, processes};

pub fn memory() {
    let site = Site::new().with_gpus(1);
    for (flags, tasks, target) in
        [("", 1, 5), ("--gres=gpu:1 -l", 1, 5), ("-O -n1000 --gres=gpu:1 -l", 1000, 16)]
    {
        let step = start(&site, flags, tasks);
        let megabytes = |kibibytes: u64| kibibytes as f64 * 1024.0 / 1e6;
        let together = megabytes(of_ours("smaps_rollup", "Pss:").sum());
        let largest = megabytes(of_ours("status", "VmHWM:").max().unwrap());
        let what = format!("memory, {}", if flags.is_empty() { "one task" } else { flags });
        println!(
            "{what:<46} {together:.1} MB in all, {largest:.1} MB at the largest's peak  target {target}"
        );
        stop([step]);
    }
}

pub fn wake_ups() {
    let site = Site::new().with_gpus(1);
    let running = start(&site, "-O -n2 --gres=gpu:1 -l", 2);
    let waiting = site.steprun("-Q --gres=gpu:1 true").spawn().unwrap();
    let switches = |pause| {
        sleep(Duration::from_secs(pause));
        of_ours("status", "voluntary_ctxt_switches:").sum::<u64>()
    };
    let before = switches(1);
    println!(
        "{:<46} {}  target 0",
        "wake-ups in 5 s, one step running, one waiting",
        switches(5) - before
    );
    stop([waiting, running]);
}

/// With a pipe for input, so that several tasks need every relay.
fn start(site: &Site, flags: &str, tasks: usize) -> Child {
    let step = site.steprun(&format!("{flags} sleep 1000")).stdin(Stdio::piped()).spawn().unwrap();
    eventually("the tasks run", || {
        processes().iter().filter(|each| each.name == "sleep").count() == tasks
    });
    step
}

fn stop(steps: impl IntoIterator<Item = Child>) {
    for mut step in steps {
        kill(Pid::from_raw(step.id() as i32), Signal::SIGTERM).unwrap();
        step.wait().unwrap();
    }
}

/// A figure from a file in `/proc`, for the launcher, its keeper and its relays.
fn of_ours(file: &'static str, key: &'static str) -> impl Iterator<Item = u64> {
    let ours = processes()
        .into_iter()
        .filter(|each| ["steprun", "stepkeeper"].contains(&each.name.as_str()));
    ours.map(move |process| {
        let text = fs::read_to_string(format!("/proc/{}/{file}", process.pid)).unwrap();
        let figure = text.lines().find_map(|line| line.strip_prefix(key)).unwrap();
        figure.split_whitespace().next().unwrap().parse().unwrap()
    })
}
