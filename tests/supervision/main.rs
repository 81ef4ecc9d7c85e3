//! Tests of how steprun supervises tasks until they end. Each test runs in a PID namespace of its
//! own.

mod ending;
mod leftovers;
mod set_up;
mod signals;
mod terminal;

use support::{eventually, other_processes, processes};

#[track_caller]
fn nothing_is_left() {
    assert_eq!(other_processes(), [] as [String; 0]);
}

/// Waits until exactly `count` processes have this name.
#[track_caller]
fn until_there_are(count: usize, name: &str) {
    eventually(&format!("there are {count} of {name}"), || {
        processes().iter().filter(|process| process.name == name).count() == count
    });
}

/// Waits until all processes with this name are stopped, or until none is if `stopped` is false.
#[track_caller]
fn until_stopped(name: &str, stopped: bool) {
    eventually(&format!("{name} is stopped: {stopped}"), || {
        processes()
            .iter()
            .filter(|each| each.name == name)
            .all(|each| (each.state == 'T') == stopped)
    });
}
