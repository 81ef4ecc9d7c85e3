//! A child that holds nothing of its parent's, so that it can be abandoned if it hangs.

use std::fs::{self, File};
use std::io::{self, PipeReader};
use std::os::fd::{AsRawFd, FromRawFd, IntoRawFd, RawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};

use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;
use nix::unistd::{ForkResult, Pid, fork, getpid, getppid};

const OUTPUT: RawFd = 3;

/// Runs `work` in a child whose only descriptor, but for `/dev/null`, is the pipe that it is given.
/// `work` must use no descriptor that was open before. The child dies with its parent.
pub fn spawn(work: impl FnOnce(File)) -> io::Result<(Pid, PipeReader)> {
    let (reader, writer) = io::pipe()?;
    let parent = getpid();
    // SAFETY: our processes have one thread, so the child inherits no lock that another holds.
    if let ForkResult::Parent { child } = unsafe { fork() }? {
        return Ok((child, reader));
    }
    if set_pdeathsig(Signal::SIGKILL).is_ok() && getppid() == parent {
        let _ = catch_unwind(AssertUnwindSafe(|| work(keep_only(writer.as_raw_fd()))));
    }
    // SAFETY: `_exit` has no preconditions. It runs no destructor of the parent's values.
    unsafe { libc::_exit(0) }
}

fn keep_only(output: RawFd) -> File {
    // SAFETY: these calls touch no memory. The values that own the descriptors that they close
    // belong to the parent's frames, which the child never returns to, so `OUTPUT` has one owner.
    unsafe {
        libc::dup2(output, OUTPUT);
        if let Ok(null) = File::options().read(true).write(true).open("/dev/null") {
            let null = null.into_raw_fd();
            (0..OUTPUT).for_each(|stream| _ = libc::dup2(null, stream));
        }
        // `close_range` came with Linux 5.9.
        if libc::syscall(libc::SYS_close_range, OUTPUT + 1, u32::MAX, 0) != 0 {
            open_descriptors()
                .into_iter()
                .filter(|&fd| fd > OUTPUT)
                .for_each(|fd| _ = libc::close(fd));
        }
        File::from_raw_fd(OUTPUT)
    }
}

fn open_descriptors() -> Vec<RawFd> {
    let entries = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}
