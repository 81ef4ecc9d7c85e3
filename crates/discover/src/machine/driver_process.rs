//! Talking to a GPU driver from a child process.
//!
//! A call into a hung driver cannot be interrupted, and NVML starts threads and keeps devices
//! open. In a child, none of that reaches the launcher or its tasks.

use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{Pid, getpid, getppid};
use serde::Serialize;
use serde::de::DeserializeOwned;
use steprun_plan::limits::MAX_GPUS;
use steprun_sys::fork::{self, silence};

const TIMEOUT_VARIABLE: &str = "STEPRUN_DRIVER_TIMEOUT";
/// Without persistence mode, each of a node's GPUs can take three seconds to start.
const DEFAULT_TIMEOUT_SECONDS: u16 = 30;

/// The answer for each of the driver's GPUs, or why there is none. `start` opens the driver and
/// counts them. A GPU that hangs or crashes the child is passed over, and a new child goes on.
/// `patience` shortens each wait.
pub fn ask_each<Driver, T: Serialize + DeserializeOwned>(
    patience: Option<Duration>,
    start: impl Fn() -> Result<(Driver, usize)>,
    ask: impl Fn(&Driver, usize) -> Result<T>,
) -> Result<Vec<Result<T, String>>> {
    let timeout = timeout()?.min(patience.unwrap_or(Duration::MAX));
    let mut answers = Vec::new();
    loop {
        let work = |mut pipe: PipeWriter| {
            let text = |error: &anyhow::Error| format!("{error:#}");
            let started = start();
            let _ = send(&mut pipe, &started.as_ref().map(|(_, count)| count).map_err(text));
            let Ok((driver, count)) = started else { return };
            for place in answers.len()..count {
                let _ = send(&mut pipe, &ask(&driver, place).as_ref().map_err(text));
            }
        };
        let mut child =
            DriverProcess::start(work).context("cannot start a process to ask the driver")?;
        let count: usize = child.answer(timeout).flatten().map_err(anyhow::Error::msg)?;
        ensure!(count <= MAX_GPUS, "the driver counts more than {MAX_GPUS} GPUs");
        let mut is_stuck = false;
        while answers.len() < count && !is_stuck {
            let answer = child.answer(timeout);
            is_stuck = answer.is_err();
            answers.push(answer.flatten());
        }
        if answers.len() >= count {
            return Ok(answers);
        }
    }
}

fn timeout() -> Result<Duration> {
    let seconds = match env::var(TIMEOUT_VARIABLE) {
        Err(_) => DEFAULT_TIMEOUT_SECONDS,
        Ok(text) => text.parse().ok().filter(|&seconds| seconds > 0).with_context(|| {
            format!("{TIMEOUT_VARIABLE}={text} is not a number of seconds from 1 to {}", u16::MAX)
        })?,
    };
    Ok(Duration::from_secs(seconds.into()))
}

pub fn send(pipe: &mut PipeWriter, message: &impl Serialize) -> io::Result<()> {
    pipe.write_all((serde_json::to_string(message)? + "\n").as_bytes())
}

/// A child that sends lines of JSON. It is killed when this is dropped.
pub struct DriverProcess {
    child: Pid,
    pipe: PipeReader,
    received: Vec<u8>,
}

impl DriverProcess {
    /// The child has no descriptor of ours, so if it hangs, it keeps no lock and no pipe open.
    #[expect(unsafe_code)]
    pub fn start(work: impl FnOnce(PipeWriter)) -> io::Result<Self> {
        let ((pipe, writer), parent) = (io::pipe()?, getpid());
        let kept = vec![writer.as_raw_fd()];
        let body = || {
            if set_pdeathsig(Signal::SIGKILL).is_ok() && getppid() == parent && silence().is_ok() {
                let _ = catch_unwind(AssertUnwindSafe(|| work(writer)));
            }
            0
        };
        // SAFETY: steprun's processes have one thread, and `work` is given the one descriptor it uses.
        Ok(Self { child: unsafe { fork::spawn(kept, body) }?, pipe, received: Vec::new() })
    }

    pub fn child(&self) -> Pid {
        self.child
    }

    /// The next message, or why the child will send no more.
    fn answer<T: DeserializeOwned>(&mut self, patience: Duration) -> Result<T, String> {
        let answer = self.receive(patience).map_err(|_| "the driver crashed when it was asked")?;
        answer.ok_or_else(|| {
            format!(
                "the driver did not answer in {} s, and may be hung; \
                 if it is only slow, raise {TIMEOUT_VARIABLE}",
                patience.as_secs()
            )
        })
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

impl Drop for DriverProcess {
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
