//! Waits for a file lock that a user may be holding, and may never release.

use std::io::{self, ErrorKind};
use std::thread::sleep;
use std::time::{Duration, Instant};

/// How long to wait for a file lock. A client of `steprun-helper` waits longer than this for a
/// reply, and so is told why its request has failed.
const TIMEOUT: Duration = Duration::from_secs(5);

/// Calls `try_lock` again for as long as it fails with `WouldBlock`, for at most [`TIMEOUT`].
pub fn with_timeout(mut try_lock: impl FnMut() -> io::Result<()>) -> io::Result<()> {
    let deadline = Instant::now() + TIMEOUT;
    let mut pause = Duration::from_micros(100);
    loop {
        match try_lock() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            outcome => return outcome,
        }
        if Instant::now() >= deadline {
            let cause = format!("another process has kept it locked for {} s", TIMEOUT.as_secs());
            return Err(io::Error::new(ErrorKind::TimedOut, cause));
        }
        sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(50));
    }
}
