//! One signal that reaches a Slurm step's copy of steprun by two ways.
//!
//! When Slurm cancels a job it signals the job's script and each step. A script that is steprun, or
//! that passes signals on to it, sends the step the same signal again. Many programs take a second
//! `SIGTERM` for an order to stop saving their work.

use std::time::{Duration, Instant};

/// How long after a signal the same one from the other side counts as its echo.
const WINDOW: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Echoes {
    /// The signals that were let through and have not been echoed.
    heard: Vec<Heard>,
}

struct Heard {
    signal: i32,
    is_from_parent: bool,
    at: Instant,
}

impl Echoes {
    /// Whether `signal` only repeats one that has just come. The parent is `slurmstepd`.
    pub fn is_echo(&mut self, signal: i32, is_from_parent: bool) -> bool {
        self.heard.retain(|heard| heard.at.elapsed() < WINDOW);
        let is_original =
            |heard: &Heard| heard.signal == signal && heard.is_from_parent != is_from_parent;
        if let Some(place) = self.heard.iter().position(is_original) {
            self.heard.remove(place);
            return true;
        }
        self.heard.push(Heard { signal, is_from_parent, at: Instant::now() });
        false
    }
}
