//! The fixtures that steprun's tests and benchmarks share. Most tests start from a [`Site`], run a
//! real program in it, and assert on the [`Outcome`]. See `docs/testing.md`.
#![allow(clippy::new_without_default, reason = "making a fixture has effects on the machine")]

pub mod cgroups;
pub mod machine;
pub mod managers;
pub mod packages;
pub mod running;
pub mod slurm;
pub mod variables;

mod clean_up;
mod driver;
mod helper;
mod isolation;
mod outcome;
mod processes;
mod site;

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub use driver::StandInDriver;
pub use fastrand::Rng;
pub use helper::Helper;
pub use isolation::isolated;
use nix::fcntl::{FcntlArg, fcntl};
pub use outcome::{Outcome, Run};
pub use processes::{Process, other_processes, processes};
pub use site::{NOBODY, Site};

/// Returns the absolute form of a path in the repository.
pub fn project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap().join(path)
}

/// Returns a path in `../shared`, the folder of recorded nodes beside the repository.
pub fn shared(path: &str) -> PathBuf {
    let path = project("../shared").join(path);
    assert!(path.exists(), "this test needs {}", path.display());
    path
}

/// Returns the directory that has `steprun` and `stepctl`. `STEPRUN_TEST_PROGRAMS` overrides it,
/// for tests that were copied to another machine.
pub fn programs() -> PathBuf {
    if let Some(directory) = std::env::var_os("STEPRUN_TEST_PROGRAMS") {
        return directory.into();
    }
    // Cargo puts a test program in `deps`, beneath the directory that has the real programs.
    std::env::current_exe().unwrap().ancestors().nth(2).unwrap().to_owned()
}

/// Reports that `what` is not tested, because the test has found while running that this machine
/// lacks something. With `STEPRUN_TEST_NO_SKIP` set, the test fails instead. A need that is known
/// beforehand belongs in the test's `#[ignore]` reason.
#[track_caller]
pub fn skip(what: &str) {
    assert!(std::env::var_os("STEPRUN_TEST_NO_SKIP").is_none(), "cannot test {what}");
    // Rust's test harness hides `eprintln!` in a passing test, but not a direct write to stderr.
    std::io::stderr().write_all(format!("skipped {what}\n").as_bytes()).unwrap();
}

/// Whether the test runs as root. This is for a test that works both with and without root, but
/// differently. A test that cannot work without root says `#[ignore = "needs root"]`.
pub fn is_root() -> bool {
    nix::unistd::geteuid().is_root()
}

/// Takes an open file description lock on the whole file, as steprun does. Dropping the returned
/// file releases the lock.
pub fn write_locked(path: &Path) -> File {
    let file = File::options().write(true).open(path).unwrap();
    let l_type = libc::F_WRLCK as i16;
    let whole = libc::flock { l_type, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 };
    fcntl(&file, FcntlArg::F_OFD_SETLK(&whole)).unwrap();
    file
}

/// Waits until `condition` is true. After two minutes the test fails, and the message has `what`.
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(120), "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}
