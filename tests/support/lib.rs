//! What the tests of the real programs share.
#![allow(clippy::new_without_default, reason = "making a fixture has effects on the machine")]

pub mod cgroups;
pub mod machine;
pub mod managers;
pub mod packages;
pub mod running;
pub mod slurm;
pub mod variables;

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

/// A path in the project.
pub fn project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap().join(path)
}

/// A path among the outside test files, which lie beside the project.
pub fn shared(path: &str) -> PathBuf {
    let path = project("../shared").join(path);
    assert!(path.exists(), "this test needs {}", path.display());
    path
}

/// Where `steprun` and `stepctl` are. Tests that were copied to another machine are told.
pub fn programs() -> PathBuf {
    if let Some(directory) = std::env::var_os("STEPRUN_TEST_PROGRAMS") {
        return directory.into();
    }
    // Cargo puts a test program in `deps`, beneath the directory that has the real programs.
    std::env::current_exe().unwrap().ancestors().nth(2).unwrap().to_owned()
}

/// Says that `what` is not tested, or fails where nothing may be skipped.
#[track_caller]
pub fn skip(what: &str) {
    assert!(std::env::var_os("STEPRUN_TEST_NO_SKIP").is_none(), "cannot test {what}");
    // Past the harness, which hides what a passing test prints.
    std::io::stderr().write_all(format!("skipped {what}\n").as_bytes()).unwrap();
}

pub fn is_root() -> bool {
    nix::unistd::geteuid().is_root()
}

/// Holds the kind of lock that steprun takes, until it is dropped.
pub fn write_locked(path: &Path) -> File {
    let file = File::options().write(true).open(path).unwrap();
    let l_type = libc::F_WRLCK as i16;
    let whole = libc::flock { l_type, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 };
    fcntl(&file, FcntlArg::F_OFD_SETLK(&whole)).unwrap();
    file
}

/// Waits for `condition`. The limit is only there to end a test that has failed.
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(120), "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}
