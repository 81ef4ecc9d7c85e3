//! The guard: a process that ends a step's containers when the step ends, however it ends.
//!
//! The launcher forks it, outside the step's cgroups and in a session of its own, so it outlives
//! a `SIGKILL` of both the launcher and the keeper. It carries the step's mark, so the step's hold
//! lasts while the guard lives.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::socket::{MsgFlags, recv};
use nix::unistd::{Pid, setsid};
use steprun_discover::processes::Process;
use steprun_discover::slurm_conf;
use steprun_discover::timed_command::NoAnswer;
use steprun_sys::fork;

use super::engine::Client;

const PROCESS_NAME: &std::ffi::CStr = c"stepguard";
/// The guard's name once it has told the step that the daemon does not answer.
const LINGERING_NAME: &std::ffi::CStr = c"stepguard-late";

/// One to kill the containers, one to remove them, one to see that they are gone, and one to spare.
const LEAST_ROUNDS: u32 = 4;
const RETRY_INTERVAL: Duration = Duration::from_secs(2);

/// These pass signals on to a container's program, and wait for them without a handler.
const INITS: [&str; 5] = ["catatonit", "docker-init", "dumb-init", "podman-init", "tini"];

/// The guard's verdict when no container is left. Any other is the text of an error.
const ALL_ENDED: &[u8] = b"\n";

/// A step's containers, as the engine knows them.
pub struct Labelled {
    pub client: Client,
    /// `KEY=VALUE`, which no other step's container has.
    pub label: String,
    /// The user gave `--rm`. Otherwise a container that has run is kept for its logs.
    pub are_removed: bool,
    /// The process that the containers' processes name as their launcher.
    pub launcher: Pid,
}

impl Labelled {
    fn end(&self) -> Result<()> {
        let deadline = Instant::now() + self.client.patience;
        let mut last_failure = anyhow!("it is still listed after it was killed");
        // On a slow machine the deadline may pass before there has been time to kill and remove.
        for round in 0.. {
            if round >= LEAST_ROUNDS && !self.may_have_processes() {
                // Only the engine's list is out of date.
                return Ok(());
            } else if round >= LEAST_ROUNDS && Instant::now() >= deadline {
                break;
            }
            let all = self.list(&["--all"])?;
            if all.is_empty() {
                return Ok(());
            }
            // In this order, so that a container that starts meanwhile is in one of the lists.
            let unwanted = if self.are_removed {
                all
            } else {
                self.list(&["--all", "--filter=status=created"])?
            };
            let running = self.list(&[])?;
            let outcome = match (running.is_empty(), unwanted.is_empty()) {
                (false, _) => self.kill(&running),
                (true, false) => self.order(&["rm", "--force", "--volumes"], &unwanted),
                (true, true) => return Ok(()),
            };
            // An order also fails when the container has just ended by itself.
            match outcome {
                Err(error) if error.is::<NoAnswer>() => return Err(error),
                Err(error) => last_failure = error,
                Ok(()) => {}
            }
        }
        Err(last_failure)
    }

    fn kill(&self, ids: &[String]) -> Result<()> {
        // When podman's monitor has been killed with the step, podman lists the dead container as
        // running and refuses to signal it. These orders make it look again.
        let second_try: &[&str] =
            if self.are_removed { &["rm", "--force", "--volumes"] } else { &["stop", "-t", "0"] };
        self.order(&["kill"], ids).or_else(|_| self.order(second_try, ids))
    }

    fn list(&self, options: &[&str]) -> Result<Vec<String>> {
        let filter = format!("--filter=label={}", self.label);
        let ids = self.client.call(&[&["ps", "--quiet", &filter], options].concat())?;
        Ok(ids.split_whitespace().map(String::from).collect())
    }

    fn order(&self, command: &[&str], ids: &[String]) -> Result<()> {
        let mut arguments = command.to_vec();
        arguments.extend(ids.iter().map(String::as_str));
        self.client.call(&arguments).map(drop)
    }

    /// Looks in `/proc`, and so needs no daemon. True if other users' processes are hidden there.
    fn may_have_processes(&self) -> bool {
        Process::with_id(1).is_none() || Process::all().any(|process| self.has(&process))
    }

    fn has(&self, process: &Process) -> bool {
        process.container_launcher() == Some(self.launcher.as_raw() as u32)
    }

    /// The kernel drops a signal to a container's first process unless that has a handler for it.
    fn acts_on_sigterm(&self) -> bool {
        let is_first = |it: &Process| self.has(it) && !it.parent().is_some_and(|it| self.has(&it));
        let first: Vec<Process> = Process::all().filter(is_first).collect();
        !first.is_empty()
            && first.iter().all(|process| {
                process.catches(libc::SIGTERM) || INITS.iter().any(|init| process.runs(init))
            })
    }
}

/// The step's side of the guard. The guard acts when [`Guard::end_containers`] is called, or when
/// every fork of this value is gone.
pub struct Guard {
    pub pid: Pid,
    containers: Labelled,
    socket: UnixStream,
}

impl Guard {
    pub fn start(containers: Labelled) -> Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        socket.set_read_timeout(Some(containers.client.patience * LEAST_ROUNDS))?;
        let descriptors = vec![theirs.as_raw_fd()];
        let body = || u8::from(stand_guard(&containers, &theirs).is_err());
        // SAFETY: the launcher has one thread, and the guard uses only its end of the socket.
        #[expect(unsafe_code)]
        let pid = unsafe { fork::spawn(descriptors, body) }
            .context("cannot make the containers' guard")?;
        drop(theirs);
        // No container may start while a signal to the launcher's group could still kill the guard.
        (&socket).read_exact(&mut [0]).context("the containers' guard did not start")?;
        Ok(Self { pid, containers, socket })
    }

    /// Returns when no container of the step runs. Each fork may call it, and gets the same answer.
    pub fn end_containers(&self) -> Result<()> {
        let _ = self.socket.shutdown(Shutdown::Write);
        let mut verdict = [0; 1024];
        match recv(self.socket.as_raw_fd(), &mut verdict, MsgFlags::MSG_PEEK) {
            // Someone has killed or stopped the guard.
            Ok(0) | Err(_) => self.containers.end(),
            Ok(length) if verdict[..length] == *ALL_ENDED => Ok(()),
            Ok(length) => bail!("{}", String::from_utf8_lossy(&verdict[..length])),
        }
    }

    /// For a process that is about to exec the client. The guard then acts when the client ends.
    pub fn leave_to_program(self) -> Result<()> {
        fcntl(&self.socket, FcntlArg::F_SETFD(FdFlag::empty()))?;
        std::mem::forget(self.socket);
        Ok(())
    }
}

/// Whether the process is a guard that has yet to give its verdict.
pub fn is_working_guard(pid: Pid) -> bool {
    Process::with_id(pid.as_raw() as u32)
        .is_some_and(|process| process.program.as_bytes() == PROCESS_NAME.to_bytes())
}

fn stand_guard(containers: &Labelled, mut socket: &UnixStream) -> Result<()> {
    setsid()?;
    SigSet::all().thread_block()?;
    let signals = SignalFd::with_flags(&Signal::SIGTERM.into(), SfdFlags::SFD_CLOEXEC)?;
    prctl::set_name(PROCESS_NAME)?;
    fork::silence()?;
    socket.write_all(&[0])?;
    wait_for_end(containers, socket, &signals)?;

    let Err(mut error) = containers.end() else {
        return Ok(socket.write_all(ALL_ENDED)?);
    };
    let _ = socket.write_all(format!("{error:#}").as_bytes());
    prctl::set_name(LINGERING_NAME)?;
    // A daemon that hangs may yet start a container that has no process now. One that is down will not.
    while error.is::<NoAnswer>() || containers.may_have_processes() {
        std::thread::sleep(RETRY_INTERVAL);
        match containers.end() {
            Ok(()) => break,
            Err(next) => error = next,
        }
    }
    Ok(())
}

/// Returns when the step has ended.
///
/// In a manager's job, the launcher passes `SIGTERM` on to the guard. The manager's `SIGKILL` follows,
/// and takes the guard but not a daemon's container. So a container that will not act on `SIGTERM`
/// is killed before then.
fn wait_for_end(containers: &Labelled, socket: &UnixStream, signals: &SignalFd) -> Result<()> {
    let mut kill_at: Option<Instant> = None;
    loop {
        let mut events =
            [socket.as_fd(), signals.as_fd()].map(|it| PollFd::new(it, PollFlags::POLLIN));
        let timeout = kill_at.map(|at| at.saturating_duration_since(Instant::now()).into());
        match ppoll(&mut events, timeout, None) {
            Ok(0) => {
                kill_at = None;
                if !containers.acts_on_sigterm() {
                    // A failure is reported when the step ends.
                    let _ = containers.end();
                }
            }
            Ok(_) if events[0].any() != Some(false) => return Ok(()),
            Ok(_) => {
                signals.read_signal()?;
                kill_at.get_or_insert_with(|| Instant::now() + managers_wait() / 2);
            }
            Err(Errno::EINTR) => {}
            Err(error) => return Err(error.into()),
        }
    }
}

/// The time between a manager's `SIGTERM` and its `SIGKILL`: Slurm's `KillWait`, or its default.
fn managers_wait() -> Duration {
    let configured = slurm_conf::find().and_then(|file| slurm_conf::value(&file, "KillWait"));
    Duration::from_secs(configured.and_then(|it| it.parse::<u16>().ok()).unwrap_or(30).into())
}
