//! A session: the root process that makes one step's cgroups, moves the caller into them, and
//! removes them at the end. The *caller* is the client's process that has sent a request.

use std::fs;
use std::mem;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Error, Result, bail, ensure};
use nix::errno::Errno;
use nix::sys::signal::SigSet;
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, sockopt};
use nix::unistd::{Pid, chdir, getpid, getppid, setsid};
use steprun_cgroup::{
    CgroupSpec, Denied, Hierarchy, Host, Membership, SlurmStep, StepCgroups, Wanted, obstacle,
};
use steprun_sys::fork;

use crate::caller::Caller;
use crate::devices::ensure_are_gpus;
use crate::protocol::{Channel, Failure, Reply, Request};

/// How long the helper keeps a connection on which no request comes, while the client's cgroups
/// have no process.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// How often the helper process that serves one client checks whether it is time to kill the
/// client's step, or to remove the step's cgroups.
const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// The most device filters for only some of its tasks that one step may have. Each costs the kernel
/// a cgroup and a BPF program.
const MAX_TASK_FILTERS: usize = 64;
const OUT_OF_ORDER: &str = "the requests are out of order";

/// Which kind of client is served by the root process that makes one step's cgroups.
pub enum Audience<'a> {
    /// Any user who connects to the socket of `steprun-helper`. Such a user's device filter may
    /// deny only GPUs, and the devices `extra_devices` that the site has listed with `--device`.
    Public { extra_devices: &'a Denied },
    /// A steprun that root has run, for itself or for a user. The step's cgroup may be made in the
    /// config's `cgroup_parent`, and the processes that the step leaves behind are killed.
    Private { cgroup_parent: Option<PathBuf> },
}

/// How far the client has come with its requests. The helper's session with one client goes through
/// these states in order, and never back.
enum State {
    /// The client has connected to the helper, and has sent no request yet.
    Connected,
    /// The process `prober` has been told which kinds of confinement the helper can enforce.
    /// Nothing has been changed.
    Probed { prober: Pid, host: Box<Host> },
    /// The step's cgroups exist, and are empty.
    Created(StepCgroups),
    /// A process has been moved into the step's cgroups. More processes may follow.
    Entered(StepCgroups),
}

impl State {
    fn has_processes(&self) -> bool {
        match self {
            Self::Connected | Self::Probed { .. } => false,
            Self::Created(cgroups) | Self::Entered(cgroups) => cgroups.is_in_use(),
        }
    }
}

/// Why the helper's session with one client has stopped taking requests.
enum SessionEnd {
    /// The helper's client said that its step is over.
    Done,
    /// The helper's client closed the connection or left it idle.
    Abandoned,
}

struct Session<'a> {
    audience: Audience<'a>,
    /// The uid that a process must have to send the helper a request on this connection.
    uid: u32,
    state: State,
    /// The cgroups that the client's process was in once the helper had carried out its last
    /// request. The sender of the next request must be in the same cgroups.
    membership: Membership,
    /// The Slurm step that the helper's client was in when it sent its first request, if any.
    slurm_step: Option<SlurmStep>,
}

/// Serves the user `uid` on `channel`. Returns the exit status for this helper process, once the
/// step's cgroups have been removed.
pub fn run(channel: Channel, uid: u32, audience: Audience<'_>) -> u8 {
    let mut session = Session {
        audience,
        uid,
        state: State::Connected,
        membership: Membership::ours(),
        slurm_step: None,
    };

    // Answer requests. Once a request has been refused no further request is read, but any cgroups
    // already made for the client stay.
    let ending = session.serve(&channel);
    if let Err(error) = &ending {
        let _ = channel.send(&Reply::Refused(Failure::of(error)));
    }

    // When it serves an ordinary user as a child of `steprun-helper`, this process waits for the
    // step's processes to end. If it killed them, a user could have root kill a setuid program that
    // the user has no right to signal.
    let mut pause = Duration::from_micros(100);
    while !session.is_private() && session.state.has_processes() {
        sleep(pause);
        pause = POLL_INTERVAL.min(pause * 2);
    }

    // A client that entered the step's cgroups and never sent the request `Done` was killed, or has
    // become its task by calling exec.
    let said_done = matches!(ending, Ok(SessionEnd::Done));
    let step_was_killed = matches!(session.state, State::Entered(_)) && !said_done;

    // Dropping `state` kills the processes left in the step's cgroups, and removes the cgroups.
    // Closing the connection then tells the client that the cgroups are gone.
    drop(session.state);
    drop(channel);

    // If Slurm killed the step, Slurm could not remove its own cgroups, because steprun's were still
    // beneath them.
    if step_was_killed && let Some(slurm_step) = session.slurm_step {
        slurm_step.remove();
    }
    0
}

impl Session<'_> {
    fn is_private(&self) -> bool {
        matches!(self.audience, Audience::Private { .. })
    }

    fn ensure_may_deny(&self, devices: &Denied) -> Result<()> {
        match self.audience {
            Audience::Public { extra_devices } => ensure_are_gpus(devices, extra_devices),
            Audience::Private { .. } => Ok(()),
        }
    }

    /// Answers requests until the client is done or gone. An error is sent to the client as a refusal.
    fn serve(&mut self, channel: &Channel) -> Result<SessionEnd> {
        loop {
            match channel.receive(self.receive_timeout()) {
                // The sender of a `Done` request is not checked, since the request moves no
                // process. Closing the connection would have the same effect.
                Ok(Some((Request::Done, _))) => return Ok(SessionEnd::Done),
                Ok(Some((request, sender))) => channel.send(&self.answer(request, sender)?)?,
                Ok(None) => return Ok(SessionEnd::Abandoned),
                Err(error) if !is_timeout(&error) => return Err(error),
                // The helper's client has sent no request for a while, which is normal while its
                // step runs.
                Err(_) if self.state.has_processes() => {}
                Err(_) => return Ok(SessionEnd::Abandoned),
            }
        }
    }

    /// Returns how long to wait for a request before checking that the step is still running. Zero
    /// means for ever.
    fn receive_timeout(&self) -> Duration {
        match &self.state {
            // A step whose cgroup is a sibling of its client's original cgroup must be killed soon
            // after that original cgroup is emptied.
            State::Entered(cgroups) if cgroups.is_beside => POLL_INTERVAL,
            _ if self.is_private() => Duration::ZERO,
            _ => IDLE_TIMEOUT,
        }
    }

    /// Checks who has sent `request`, and then carries the request out.
    fn answer(&mut self, request: Request, sender: Pid) -> Result<Reply> {
        // A connection can be passed to another process, so the uid is checked for each request.
        let caller = Caller::find(sender, self.uid)?;

        // The step's cgroups are made for the cgroups that the first request came from. A process
        // from any other cgroup could escape its limits by entering them.
        let cgroups_now = caller.read("cgroup")?;
        if matches!(self.state, State::Connected) {
            self.membership.lines = cgroups_now;
        } else {
            let has_stayed = cgroups_now == self.membership.lines;
            ensure!(has_stayed, "the caller is in other cgroups than before");
        }

        let reply = match request {
            Request::Probe { wanted, devices } => self.probe(&caller, wanted, &devices)?,
            Request::Create(spec) => self.create(&caller, &spec)?,
            Request::Enter(leaf) => self.enter(&caller, leaf)?,
            Request::Done => bail!(OUT_OF_ORDER),
        };

        // The `Create` and `Enter` requests may both have moved the client's process to other
        // cgroups.
        self.membership.lines = caller.read("cgroup")?;
        Ok(reply)
    }

    /// Finds where each kind of confinement can be made for the client's process. Changes nothing
    /// on the host.
    fn probe(&mut self, caller: &Caller, wanted: Wanted, devices: &Denied) -> Result<Reply> {
        ensure!(matches!(self.state, State::Connected), OUT_OF_ORDER);
        self.slurm_step = SlurmStep::around(&self.membership);

        // A v2 cgroup must be empty to give its children the memory controller, so the client's
        // process may have to move into a child cgroup. If a steprun that runs as root has forked
        // this process, both of them are in the client's cgroup too, and would have to move with
        // the client.
        self.membership.movable = vec![caller.pid];
        let mut named_parent = None;
        if let Audience::Private { cgroup_parent } = &self.audience {
            named_parent = cgroup_parent.as_deref();
            let roots_processes = [getpid(), getppid()].into_iter();
            self.membership.movable.extend(roots_processes.filter(|&pid| pid != caller.pid));
        }
        if wanted.caller_stays {
            self.membership.movable.clear();
        }
        let mut host = Host::probe(&self.membership, wanted, named_parent);

        // A step in a sibling of its client's cgroup needs this process to survive when the
        // client's cgroup is killed. If it was forked by steprun and not by `steprun-helper`, it
        // survives only under Slurm, where `create` moves it out of Slurm's step.
        if wanted.memory && (!self.is_private() || self.slurm_step.is_some()) {
            host = host.or_beside(&self.membership);
        }

        // A manager that starts a step for a user is promised confinement that the user cannot leave.
        if self.is_private() && self.uid != 0 {
            host = host.closed_to(self.uid);
        }

        // If the node has a GPU that the helper may not deny, no filter is offered. The client then
        // learns that before it plans its step, and not when it asks for the cgroups.
        if let Err(error) = self.ensure_may_deny(devices) {
            let remedy =
                "give the helper --device FILE for each [[gpu]] file: see steprun-helper(8)";
            host.devices = obstacle(error.to_string(), remedy);
        }

        let offer = host.offer();
        self.state = State::Probed { prober: caller.pid, host: Box::new(host) };
        Ok(Reply::Offer(offer))
    }

    /// Makes the cgroups that `spec` describes for the client's step.
    fn create(&mut self, caller: &Caller, spec: &CgroupSpec) -> Result<Reply> {
        let State::Probed { prober, host } = &self.state else { bail!(OUT_OF_ORDER) };

        // Making the cgroups may move the process that sent the `Probe` request, by its id. If that
        // id had passed to another user's process since, the helper would move a process that has
        // not asked for it.
        ensure!(*prober == caller.pid, "another process made the first request");
        ensure!(
            spec.task_filters.len() <= MAX_TASK_FILTERS,
            "a step may have {MAX_TASK_FILTERS} task filters"
        );
        self.ensure_may_deny(&spec.devices().copied().collect())?;

        // Slurm kills every process in its step's cgroups, and this root process must survive to
        // remove the cgroups that it makes.
        if self.is_private()
            && let Some(slurm_step) = &self.slurm_step
        {
            slurm_step.leave()?;
        }

        let cgroups = StepCgroups::create(host, spec)?;
        let reply = Reply::Created { step: cgroups.step.clone(), may_swap: cgroups.may_swap };
        self.state = State::Created(cgroups);
        Ok(reply)
    }

    /// Moves the client's process into the step's cgroups, or into the cgroups of a device filter
    /// that applies to only some of the step's tasks.
    fn enter(&mut self, caller: &Caller, leaf: usize) -> Result<Reply> {
        let (State::Created(cgroups) | State::Entered(cgroups)) = &mut self.state else {
            bail!(OUT_OF_ORDER)
        };
        let paths = cgroups.leaves.get(leaf).context("the step has no such task filter")?.clone();
        ensure_not_exiting(caller, &self.membership)?;

        // The cgroups are noted as entered before the client's process is moved into them, because
        // a move can succeed in one hierarchy and fail in the next.
        self.state = State::Entered(mem::take(cgroups));
        for cgroup in paths.v1().chain(&paths.v2) {
            caller.move_into(cgroup)?;
        }
        Ok(Reply::Entered)
    }
}

fn is_timeout(error: &Error) -> bool {
    matches!(error.downcast_ref(), Some(Errno::EAGAIN | Errno::EINTR))
}

/// Fails if the client's process only seems to be in the root cgroup of a v1 hierarchy.
///
/// On cgroup v1, `/proc` shows a process whose first thread has exited as being in the root cgroup,
/// wherever it really is. Moving it to a step beneath the root would take it out of its job.
fn ensure_not_exiting(caller: &Caller, membership: &Membership) -> Result<()> {
    for hierarchy in Hierarchy::ALL {
        if hierarchy == Hierarchy::V2 || !membership.is_root(hierarchy) {
            continue;
        }
        let Ok(root) = membership.directory(hierarchy) else { continue };
        let members = fs::read_to_string(root.join("cgroup.procs"))?;
        let is_there = members.lines().any(|id| id.parse() == Ok(caller.pid.as_raw()));
        ensure!(is_there, "the caller is exiting");
    }
    Ok(())
}

/// Forks a root process that makes one step's cgroups, and returns the connection to it. The
/// calling process must be root. The child answers only processes of the user `uid`.
#[expect(unsafe_code)]
pub fn start_private_session(uid: u32, cgroup_parent: Option<PathBuf>) -> Result<Channel> {
    let (ours, theirs) =
        socket::socketpair(AddressFamily::Unix, SockType::SeqPacket, None, SockFlag::SOCK_CLOEXEC)?;
    // With this option, the kernel tells the helper's end of the socket which process has sent each
    // message.
    socket::setsockopt(&theirs, sockopt::PassCred, &true)?;
    let kept = vec![theirs.as_raw_fd()];
    // SAFETY: steprun's processes have one thread, and the child uses no descriptor but its
    // connection.
    unsafe { fork::spawn(kept, || run_private(Channel(theirs), uid, cgroup_parent)) }
        .context("cannot make a process for the step's cgroups")?;
    Ok(Channel(ours))
}

/// The main function of the root process that steprun forks to make one step's cgroups. A failure
/// to detach from steprun's terminal and output is no reason to refuse the step.
fn run_private(channel: Channel, uid: u32, cgroup_parent: Option<PathBuf>) -> u8 {
    // This process removes the step's cgroups at the end, so it must outlast the signals that end
    // the step.
    let _ = SigSet::all().thread_block();
    let _ = setsid();

    // This process may outlive the job, and must not keep the job's output or working directory
    // open.
    let _ = fork::silence();
    let _ = chdir("/");

    run(channel, uid, Audience::Private { cgroup_parent })
}
