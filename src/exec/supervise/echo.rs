//! Drops the second copy of a signal that reaches a Slurm step by two routes.
//!
//! When Slurm cancels a job, it signals both the job's script and each step. If the script is
//! steprun itself, or passes signals on to steprun, the step gets the same signal again. Many
//! programs take a second `SIGTERM` as a command to stop saving their work.

use std::time::{Duration, Instant};

/// A signal can come both from Slurm and through the job's script. The second counts as a duplicate
/// if it comes within this time of the first.
const WINDOW: Duration = Duration::from_secs(3);

/// Remembers recent signals, to recognise their duplicates.
#[derive(Default)]
pub struct Echoes {
    /// The recent signals that were let through and whose duplicate, from Slurm or through the
    /// job's script, has not come yet.
    recent: Vec<RecentSignal>,
}

struct RecentSignal {
    signal: i32,
    is_from_parent: bool,
    at: Instant,
}

impl Echoes {
    /// Whether `signal` duplicates one that has just come by the other route. If not, it is
    /// remembered. `is_from_parent` says that `slurmstepd` sent it, and not the job's script.
    pub fn is_echo(&mut self, signal: i32, is_from_parent: bool) -> bool {
        self.recent.retain(|recent| recent.at.elapsed() < WINDOW);
        let original = self
            .recent
            .iter()
            .position(|recent| recent.signal == signal && recent.is_from_parent != is_from_parent);
        if let Some(place) = original {
            self.recent.remove(place);
            return true;
        }
        self.recent.push(RecentSignal { signal, is_from_parent, at: Instant::now() });
        false
    }
}
