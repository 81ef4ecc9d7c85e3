//! The guard: a process that ends a step's containers when the step ends, however it ends.
//!
//! The steprun that the user started forks the guard outside the step's cgroups and in a new
//! session, so the guard survives a `SIGKILL` of steprun's other processes. It inherits the
//! `RLIMIT_LOCKS` value that marks the step's processes, so the step keeps its GPUs for as long as
//! the guard lives.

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
/// The process name that the containers' guard takes once it has told its step that the container
/// daemon does not answer.
const LINGERING_NAME: &std::ffi::CStr = c"stepguard-late";

/// How many rounds of listing and ending containers are always tried: one to kill them, one to
/// remove them, one to see that they are gone, and one to spare.
const LEAST_ROUNDS: u32 = 4;
const RETRY_INTERVAL: Duration = Duration::from_secs(2);

/// Init programs for containers. They pass signals on to the container's program, though `/proc`
/// shows no handler, because they use `sigwait`.
const INITS: [&str; 5] = ["catatonit", "docker-init", "dumb-init", "podman-init", "tini"];

/// The reply that the guard process, which ends a step's containers, sends when no container is
/// left. Any other reply is the text of an error.
const ALL_ENDED: &[u8] = b"\n";

/// A step's containers, which Docker or podman finds by their label.
pub struct LabelledContainers {
    pub client: Client,
    /// The label of this step's containers, as `KEY=VALUE`. No other step's container has it.
    pub label: String,
    /// Whether the user gave `--rm`. If not, a container that has run is kept for its logs.
    pub are_removed: bool,
    /// The steprun process that the user started. The containers' processes carry its PID in their
    /// `RLIMIT_RTTIME`, by which they can be found in `/proc`.
    pub launcher: Pid,
}

impl LabelledContainers {
    /// Kills the containers, and removes those that the user does not want kept.
    fn end(&self) -> Result<()> {
        let deadline = Instant::now() + self.client.patience;
        let mut last_failure = anyhow!("it is still listed after it was killed");
        // On a slow machine the deadline may pass before there has been time to kill and remove the
        // containers, so a few rounds are always tried.
        for round in 0.. {
            if round >= LEAST_ROUNDS && !self.may_have_processes() {
                // No process of the containers is left, so Docker's or podman's list of containers
                // is merely out of date.
                return Ok(());
            } else if round >= LEAST_ROUNDS && Instant::now() >= deadline {
                break;
            }
            let all = self.list(&["--all"])?;
            if all.is_empty() {
                return Ok(());
            }
            // List the unstarted containers before the running ones, so that a container that
            // starts meanwhile is in one of the two lists.
            let unwanted = if self.are_removed {
                all
            } else {
                self.list(&["--all", "--filter=status=created"])?
            };
            let running = self.list(&[])?;
            let outcome = if !running.is_empty() {
                self.kill(&running)
            } else if !unwanted.is_empty() {
                self.apply(&["rm", "--force", "--volumes"], &unwanted)
            } else {
                return Ok(());
            };
            // `kill` and `rm` also fail when the container has just ended by itself, so a failure
            // is remembered, and is not yet an error.
            match outcome {
                Err(error) if error.is::<NoAnswer>() => return Err(error),
                Err(error) => last_failure = error,
                Ok(()) => {}
            }
        }
        Err(last_failure)
    }

    fn kill(&self, ids: &[String]) -> Result<()> {
        // If podman's `conmon` was killed with the step, podman lists the dead container as running
        // and refuses to signal it. `rm` and `stop` make podman check the container again.
        let second_try: &[&str] =
            if self.are_removed { &["rm", "--force", "--volumes"] } else { &["stop", "-t", "0"] };
        self.apply(&["kill"], ids).or_else(|_| self.apply(second_try, ids))
    }

    /// Returns the ids of the step's containers that `ps` lists with these options.
    fn list(&self, options: &[&str]) -> Result<Vec<String>> {
        let filter = format!("--filter=label={}", self.label);
        let ids = self.client.call(&[&["ps", "--quiet", &filter], options].concat())?;
        Ok(ids.split_whitespace().map(String::from).collect())
    }

    /// Runs a `docker` or `podman` command, such as `kill`, on the containers with these ids.
    fn apply(&self, command: &[&str], ids: &[String]) -> Result<()> {
        let mut arguments = command.to_vec();
        arguments.extend(ids.iter().map(String::as_str));
        self.client.call(&arguments).map(drop)
    }

    /// Whether a process of the containers may be alive. This reads `/proc`, so it works without
    /// the daemon. If `hidepid` hides other users' processes, the answer is always yes.
    fn may_have_processes(&self) -> bool {
        Process::with_id(1).is_none() || Process::all().any(|process| self.owns(&process))
    }

    fn owns(&self, process: &Process) -> bool {
        process.container_launcher() == Some(self.launcher.as_raw() as u32)
    }

    /// Whether every container's first process will act on `SIGTERM`. That process is the init of a
    /// PID namespace, so the kernel drops the signal unless the process handles it.
    fn acts_on_sigterm(&self) -> bool {
        let first: Vec<Process> = Process::all().filter(|process| self.is_first(process)).collect();
        !first.is_empty()
            && first.iter().all(|process| {
                process.catches(libc::SIGTERM) || INITS.iter().any(|init| process.runs(init))
            })
    }

    /// Whether the process belongs to one of the step's containers, and its parent does not.
    fn is_first(&self, process: &Process) -> bool {
        self.owns(process) && !process.parent().is_some_and(|parent| self.owns(&parent))
    }
}

/// A handle to the guard process. The guard ends the containers when [`Guard::end_containers`] is
/// called, or when every process that has a copy of this handle has closed its socket.
pub struct Guard {
    pub pid: Pid,
    containers: LabelledContainers,
    socket: UnixStream,
}

impl Guard {
    /// Forks the guard process that will end `containers`, and waits until it has called `setsid`.
    pub fn start(containers: LabelledContainers) -> Result<Self> {
        let (socket, guards_end) = UnixStream::pair()?;
        socket.set_read_timeout(Some(containers.client.patience * LEAST_ROUNDS))?;
        let descriptors = vec![guards_end.as_raw_fd()];

        // SAFETY: the launcher has one thread, and the guard uses only its end of the socket.
        #[expect(unsafe_code)]
        let pid = unsafe {
            fork::spawn(descriptors, || u8::from(run_guard(&containers, &guards_end).is_err()))
        }
        .context("cannot make the containers' guard")?;
        drop(guards_end);
        // Wait until the guard, the process that ends the containers, has left steprun's process
        // group. No container may start while a signal to that group could still kill the guard.
        (&socket).read_exact(&mut [0]).context("the containers' guard did not start")?;
        Ok(Self { pid, containers, socket })
    }

    /// Asks the guard process to end the step's containers, and waits for its reply. The reply is
    /// only peeked, so every process with a copy of this handle can call this and gets the same
    /// answer.
    pub fn end_containers(&self) -> Result<()> {
        let _ = self.socket.shutdown(Shutdown::Write);
        let mut reply = [0; 1024];
        match recv(self.socket.as_raw_fd(), &mut reply, MsgFlags::MSG_PEEK) {
            // The guard process, which should end the containers, was killed or stopped, so this
            // process ends the containers itself.
            Ok(0) | Err(_) => self.containers.end(),
            Ok(length) if reply[..length] == *ALL_ENDED => Ok(()),
            Ok(length) => bail!("{}", String::from_utf8_lossy(&reply[..length])),
        }
    }

    /// For a process that is about to become `docker run`: keeps open across `exec` the socket to
    /// the guard process, which ends the containers once that socket closes, as it does when
    /// `docker run` exits.
    pub fn leave_to_program(self) -> Result<()> {
        fcntl(&self.socket, FcntlArg::F_SETFD(FdFlag::empty()))?;
        std::mem::forget(self.socket);
        Ok(())
    }
}

/// Whether the process is a guard that ends a step's containers, and has not yet told its step the
/// result.
pub fn is_working_guard(pid: Pid) -> bool {
    Process::with_id(pid.as_raw() as u32)
        .is_some_and(|process| process.program.as_bytes() == PROCESS_NAME.to_bytes())
}

/// The whole life of the guard process: wait for the step's end, end the containers, and reply.
/// After a failure it keeps trying for as long as a container may run.
fn run_guard(containers: &LabelledContainers, mut socket: &UnixStream) -> Result<()> {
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
    // A container daemon that hangs may still start a container that has no process yet. A daemon
    // that is down will not.
    while error.is::<NoAnswer>() || containers.may_have_processes() {
        std::thread::sleep(RETRY_INTERVAL);
        match containers.end() {
            Ok(()) => break,
            Err(next) => error = next,
        }
    }
    Ok(())
}

/// Waits, in the guard process that ends a step's containers, until the step shuts down its end of
/// `socket`.
///
/// In a resource manager's job, steprun passes `SIGTERM` on to the guard. The manager's `SIGKILL`
/// follows, and would kill the guard but not a daemon's container. So a container that will not act
/// on `SIGTERM` is killed halfway between the two signals.
fn wait_for_end(
    containers: &LabelledContainers,
    socket: &UnixStream,
    signals: &SignalFd,
) -> Result<()> {
    let mut kill_at: Option<Instant> = None;
    loop {
        let mut events =
            [socket.as_fd(), signals.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        let timeout = kill_at.map(|at| at.saturating_duration_since(Instant::now()).into());
        match ppoll(&mut events, timeout, None) {
            Ok(0) => {
                kill_at = None;
                if !containers.acts_on_sigterm() {
                    // A failure to end the containers is ignored here. They are ended again when
                    // the step ends, and that attempt reports the error.
                    let _ = containers.end();
                }
            }
            Ok(_) if events[0].any() != Some(false) => return Ok(()),
            Ok(_) => {
                signals.read_signal()?;
                kill_at.get_or_insert_with(|| Instant::now() + managers_kill_wait() / 2);
            }
            Err(Errno::EINTR) => {}
            Err(error) => return Err(error.into()),
        }
    }
}

/// The time between a manager's `SIGTERM` and its `SIGKILL`: Slurm's `KillWait`, or its default.
fn managers_kill_wait() -> Duration {
    let configured = slurm_conf::find().and_then(|file| slurm_conf::value(&file, "KillWait"));
    Duration::from_secs(
        configured.and_then(|seconds| seconds.parse::<u16>().ok()).unwrap_or(30).into(),
    )
}
