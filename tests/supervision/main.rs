//! Seeing tasks to their end. Every test here has a PID namespace of its own.

extern crate support;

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

#[track_caller]
fn until_there_are(count: usize, name: &str) {
    eventually(&format!("there are {count} of {name}"), || {
        processes().iter().filter(|process| process.name == name).count() == count
    });
}

#[track_caller]
fn until_stopped(name: &str, stopped: bool) {
    eventually(&format!("{name} is stopped: {stopped}"), || {
        processes()
            .iter()
            .filter(|each| each.name == name)
            .all(|each| (each.state == 'T') == stopped)
    });
}
