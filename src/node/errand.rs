//! Talking to a GPU driver from a child process.
//!
//! A call into a hung driver cannot be interrupted, and NVML starts threads and keeps devices
//! open. In a child, none of that reaches the launcher or its tasks.

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, anyhow, bail};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{Pid, getpid, getppid};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::sys::{descriptor, process};

const TIMEOUT_VARIABLE: &str = "STEPRUN_DRIVER_TIMEOUT";
/// Without persistence mode, each of a node's GPUs can take three seconds to start.
const DEFAULT_TIMEOUT_SECONDS: u16 = 30;

/// The result of `work`, or an error once `driver` has taken too long.
pub fn ask<T: Serialize + DeserializeOwned>(
    driver: &str,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let seconds = match env::var(TIMEOUT_VARIABLE) {
        Err(_) => DEFAULT_TIMEOUT_SECONDS,
        Ok(text) => text.parse().ok().filter(|&seconds| seconds > 0).with_context(|| {
            format!("{TIMEOUT_VARIABLE}={text} is not a number of seconds from 1 to {}", u16::MAX)
        })?,
    };
    let mut errand = Errand::start(|mut pipe| {
        let _ = send(&mut pipe, &work().map_err(|error| format!("{error:#}")));
    })
    .with_context(|| format!("cannot start a process to ask {driver}"))?;
    match errand.receive::<Result<T, String>>(Duration::from_secs(seconds.into())) {
        Ok(Some(answer)) => answer.map_err(|message| anyhow!(message)),
        Ok(None) => bail!(
            "{driver} did not answer in {seconds} s, and may be hung\n\
             see `nvidia-smi` and `dmesg`; if it is only slow, raise {TIMEOUT_VARIABLE}"
        ),
        Err(_) => bail!("{driver} crashed the process that asked it\nsee `nvidia-smi` and `dmesg`"),
    }
}

pub fn send(pipe: &mut PipeWriter, message: &impl Serialize) -> io::Result<()> {
    pipe.write_all((serde_json::to_string(message)? + "\n").as_bytes())
}

/// A child that sends lines of JSON. It is killed when this is dropped.
pub struct Errand {
    child: Pid,
    pipe: PipeReader,
    received: Vec<u8>,
}

impl Errand {
    /// The child has no descriptor of ours, so if it hangs, it keeps no lock and no pipe open.
    pub fn start(work: impl FnOnce(PipeWriter)) -> io::Result<Self> {
        let ((pipe, writer), parent) = (io::pipe()?, getpid());
        if let Some(child) = process::fork()? {
            return Ok(Self { child, pipe, received: Vec::new() });
        }
        descriptor::run_with_only(vec![writer.as_raw_fd()], || {
            // These take the standard streams' numbers, to which a library may write.
            let _streams = [(); 3].map(|()| File::options().write(true).open("/dev/null"));
            if set_pdeathsig(Signal::SIGKILL).is_ok() && getppid() == parent {
                let _ = catch_unwind(AssertUnwindSafe(|| work(writer)));
            }
            0
        })
    }

    pub fn child(&self) -> Pid {
        self.child
    }

    /// The next message, or `None` if there is none in time. It is an error if the child has ended.
    pub fn receive<T: DeserializeOwned>(&mut self, patience: Duration) -> io::Result<Option<T>> {
        let deadline = Instant::now() + patience;
        loop {
            if let Some(end) = self.received.iter().position(|&byte| byte == b'\n') {
                let line: Vec<u8> = self.received.drain(..=end).collect();
                return Ok(Some(serde_json::from_slice(&line)?));
            }
            let left = deadline.saturating_duration_since(Instant::now());
            let timeout = PollTimeout::try_from(left).unwrap_or(PollTimeout::MAX);
            match poll(&mut [PollFd::new(self.pipe.as_fd(), PollFlags::POLLIN)], timeout) {
                Ok(0) => return Ok(None),
                Err(Errno::EINTR) => continue,
                ready => ready?,
            };
            let mut buffer = [0; 4096];
            match self.pipe.read(&mut buffer)? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                count => self.received.extend_from_slice(&buffer[..count]),
            }
        }
    }
}

impl Drop for Errand {
    fn drop(&mut self) {
        // Asking first keeps the signal from an id that a supervisor has already reaped. One that
        // is stuck in the kernel does not die, and is left behind after about a second.
        let mut pause = Duration::from_micros(20);
        while waitpid(self.child, Some(WaitPidFlag::WNOHANG)) == Ok(WaitStatus::StillAlive)
            && pause < Duration::from_secs(1)
        {
            let _ = kill(self.child, Signal::SIGKILL);
            thread::sleep(pause);
            pause *= 2;
        }
    }
}
