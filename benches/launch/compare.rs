//! Timing two commands in turn, so that a change in the machine's pace falls on both.

use std::io::Read;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

/// Prints the ratio of our time to theirs: the median of the rounds, and the quartiles.
pub fn compare(what: &str, target: &str, rounds: usize, ours: &mut Command, theirs: &mut Command) {
    compare_with_pauses(Duration::ZERO, what, target, rounds, ours, theirs);
}

/// For a peer whose daemon is still tidying up when it returns, which would slow the next run.
pub fn compare_with_pauses(
    pause: Duration,
    what: &str,
    target: &str,
    rounds: usize,
    ours: &mut Command,
    theirs: &mut Command,
) {
    let seconds = |command: &mut Command| {
        std::thread::sleep(pause);
        seconds(command)
    };
    let mut pair = |round: usize| match round % 2 {
        0 => (seconds(ours), seconds(theirs)),
        _ => {
            let first = seconds(theirs);
            (seconds(ours), first)
        }
    };
    pair(0);
    let pairs: Vec<(f64, f64)> = (0..rounds).map(pair).collect();
    let milliseconds = |pick: fn(&(f64, f64)) -> f64| quartiles(pairs.iter().map(pick))[1] * 1e3;
    let times =
        format!("{:.2} ms / {:.2} ms", milliseconds(|pair| pair.0), milliseconds(|pair| pair.1));
    print_ratio(what, target, pairs.iter().map(|(ours, theirs)| ours / theirs), &times);
}

pub fn print_ratio(what: &str, target: &str, ratios: impl Iterator<Item = f64>, remark: &str) {
    let [low, median, high] = quartiles(ratios);
    println!("{what:<46} {median:>7.3} ({low:.3}-{high:.3})  target {target:<7} {remark}");
}

fn quartiles(values: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    [1, 2, 3].map(|quarter| values[(values.len() - 1) * quarter / 4])
}

/// Runs the command, and returns the time until it has ended and all its output has been read.
pub fn seconds(command: &mut Command) -> f64 {
    let mut buffer = vec![0; 64 << 10];
    let start = Instant::now();
    let mut child = command
        .stdout(Stdio::piped())
        .spawn()
        .unwrap_or_else(|error| panic!("{command:?}: {error}"));
    while child.stdout.as_mut().unwrap().read(&mut buffer).unwrap() > 0 {}
    assert!(child.wait().unwrap().success(), "{command:?} failed");
    start.elapsed().as_secs_f64()
}
