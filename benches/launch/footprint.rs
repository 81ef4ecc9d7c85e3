//! Measures the memory and the wake-ups of steprun's own processes while a step runs.

use std::fs;
use std::process::{Child, Stdio};
use std::thread::sleep;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use support::{Site, eventually, processes};

fn megabytes(kibibytes: u64) -> f64 {
    kibibytes as f64 * 1024.0 / 1e6
}

pub fn memory() {
    let site = Site::new().with_gpus(1);
    for (flags, tasks) in [("", 1), ("--gres=gpu:1 -l", 1), ("-O -n1000 --gres=gpu:1 -l", 1000)] {
        let step = start(&site, flags, tasks);
        let together = megabytes(of_steprun("smaps_rollup", "Pss:").sum());
        let largest = megabytes(of_steprun("status", "VmHWM:").max().unwrap());
        let what = format!("memory, {}", if flags.is_empty() { "one task" } else { flags });
        println!("{what:<46} {together:.1} MB in all, {largest:.1} MB at the largest's peak");
        stop([step]);
    }
}

/// Sleeps for `pause` seconds, and returns the voluntary context switches of steprun's processes.
fn switches_after(pause: u64) -> u64 {
    sleep(Duration::from_secs(pause));
    of_steprun("status", "voluntary_ctxt_switches:").sum::<u64>()
}

pub fn wake_ups() {
    let site = Site::new().with_gpus(1);
    let running = start(&site, "-O -n2 --gres=gpu:1 -l", 2);
    let waiting = site.steprun("-Q --gres=gpu:1 true").spawn().unwrap();
    let before = switches_after(1);
    println!(
        "{:<46} {}  target 0",
        "wake-ups in 5 s, one step running, one waiting",
        switches_after(5) - before
    );
    stop([waiting, running]);
}

/// Starts a step of sleeping tasks. Its input is a pipe, so that a step of several tasks also runs
/// the relay that forwards stdin to the tasks.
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

/// Returns the number after `key` in `/proc/PID/<file>`, for each of steprun's own processes.
fn of_steprun(file: &'static str, key: &'static str) -> impl Iterator<Item = u64> {
    let ours = processes()
        .into_iter()
        .filter(|each| ["steprun", "stepkeeper"].contains(&each.name.as_str()));
    ours.map(move |process| {
        let text = fs::read_to_string(format!("/proc/{}/{file}", process.pid)).unwrap();
        let figure = text.lines().find_map(|line| line.strip_prefix(key)).unwrap();
        figure.split_whitespace().next().unwrap().parse().unwrap()
    })
}
