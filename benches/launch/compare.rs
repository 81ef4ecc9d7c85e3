//! Times two commands alternately, so that a change in the machine's speed affects both alike.

use std::io::Read;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

/// Times steprun's command, `ours`, and another program's, `theirs`, `rounds` times each. Prints
/// the median and the quartiles of the ratio of their times.
pub fn compare(what: &str, target: &str, rounds: usize, ours: &mut Command, theirs: &mut Command) {
    compare_with_pauses(Duration::ZERO, what, target, rounds, ours, theirs);
}

/// Compares two commands' times as [`compare`] does, with a pause before each run. Use it for a
/// program whose daemon is still tidying up when the command returns, which would slow the next
/// run.
pub fn compare_with_pauses(
    pause: Duration,
    what: &str,
    target: &str,
    rounds: usize,
    ours: &mut Command,
    theirs: &mut Command,
) {
    // The two commands run once untimed, to warm the caches.
    time_both(0, pause, ours, theirs);
    let mut pairs = Vec::new();
    for round in 0..rounds {
        pairs.push(time_both(round, pause, ours, theirs));
    }
    let [_, our_median, _] = quartiles(pairs.iter().map(|pair| pair.0));
    let [_, their_median, _] = quartiles(pairs.iter().map(|pair| pair.1));
    let times = format!("{:.2} ms / {:.2} ms", our_median * 1e3, their_median * 1e3);
    print_ratio(what, target, pairs.iter().map(|(ours, theirs)| ours / theirs), &times);
}

/// Returns the seconds that `ours` and `theirs` take. The two commands take turns to go first.
fn time_both(
    round: usize,
    pause: Duration,
    ours: &mut Command,
    theirs: &mut Command,
) -> (f64, f64) {
    if round.is_multiple_of(2) {
        let our_time = seconds_after(pause, ours);
        (our_time, seconds_after(pause, theirs))
    } else {
        let their_time = seconds_after(pause, theirs);
        (seconds_after(pause, ours), their_time)
    }
}

fn seconds_after(pause: Duration, command: &mut Command) -> f64 {
    std::thread::sleep(pause);
    seconds(command)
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
