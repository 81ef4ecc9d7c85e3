//! One step's cgroups, from the first request to their removal, in a process of their own.

use std::fs::{self, File};
use std::io::Read;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Error, Result, bail, ensure};
use nix::errno::Errno;
use nix::fcntl::{OFlag, openat};
use nix::sys::signal::SigSet;
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, sockopt};
use nix::sys::stat::Mode;
use nix::unistd::{Pid, chdir, getpid, getppid, setsid};
use steprun_cgroup::{
    Denied, Hierarchy, Host, Membership, SlurmStep, StepCgroups, files, obstacle,
};
use steprun_sys::fork;

use crate::protocol::{Channel, Reply, Request};

/// How long the daemon keeps a connection whose cgroups have no process.
const PATIENCE: Duration = Duration::from_secs(30);
/// How often it looks at cgroups that may have to be killed or removed.
const POLL_INTERVAL: Duration = Duration::from_millis(500);
const MAX_TASK_FILTERS: usize = 64;

pub enum Terms<'a> {
    /// For anyone who connects to the daemon, and may deny the devices that this allows.
    Public(&'a dyn Fn(&Denied) -> Result<()>),
    /// For root's own steprun, which may name a v2 parent. What its step leaves is killed.
    Private(Option<PathBuf>),
}

/// A process whose `/proc` directory is open, so that its id cannot come to mean another unnoticed.
struct Sender(Pid, File);

impl Sender {
    fn read(&self, name: &str) -> Result<Vec<u8>> {
        let file = openat(&self.1, name, OFlag::O_CLOEXEC, Mode::empty())
            .context("the caller has ended")?;
        let mut bytes = Vec::with_capacity(2048);
        File::from(file).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    /// The sender may have ended, and left its id to another process. That gains nothing unless this
    /// one is another user's, or in other cgroups.
    fn find(pid: Pid, uid: u32) -> Result<Self> {
        let sender =
            Self(pid, File::open(format!("/proc/{pid}")).context("the caller cannot be seen")?);
        let ids = format!("Uid:\t{uid}\t{uid}\t{uid}\t{uid}");
        let is_theirs =
            sender.read("status")?.split(|&it| it == b'\n').any(|it| it == ids.as_bytes());
        ensure!(is_theirs, "the caller is not a process of uid {uid} alone");
        Ok(sender)
    }
}

struct Session<'a> {
    terms: Terms<'a>,
    uid: u32,
    /// The cgroups in which the next sender must be.
    own: Membership,
    host: Option<Host>,
    slurm: Option<SlurmStep>,
    cgroups: Option<StepCgroups>,
    has_entered: bool,
}

/// Serves `uid` on `channel`, and returns when nothing of the step is left.
pub fn run(channel: Channel, uid: u32, terms: Terms<'_>) -> u8 {
    let is_public = matches!(terms, Terms::Public(_));
    let own = Membership::ours();
    let mut session =
        Session { terms, uid, own, host: None, slurm: None, cgroups: None, has_entered: false };
    let outcome = session.serve(&channel);
    if let Err(error) = &outcome {
        let _ = channel.send(&Reply::Refused(format!("{error:#}")));
    }
    // The daemon does not kill for a user, who may have left a setuid program there.
    let mut pause = Duration::from_micros(100);
    while is_public && session.cgroups.as_ref().is_some_and(StepCgroups::is_in_use) {
        sleep(pause);
        pause = POLL_INTERVAL.min(pause * 2);
    }
    let was_killed = session.has_entered && !matches!(outcome, Ok(true));
    drop((session.cgroups, channel));
    session.slurm.filter(|_| was_killed).inspect(SlurmStep::remove);
    0
}

impl Session<'_> {
    /// True if the step said that it was over.
    fn serve(&mut self, channel: &Channel) -> Result<bool> {
        let is_timeout =
            |it: &Error| matches!(it.downcast_ref(), Some(Errno::EAGAIN | Errno::EINTR));
        loop {
            let patience = match self.terms {
                _ if self.has_entered && self.cgroups.as_ref().is_some_and(|it| it.is_beside) => {
                    POLL_INTERVAL
                }
                Terms::Public(_) => PATIENCE,
                Terms::Private(_) => Duration::ZERO,
            };
            match channel.receive(patience) {
                Ok(Some((Request::Done, _))) => return Ok(true),
                Ok(Some((request, pid))) => channel.send(&self.answer(request, pid)?)?,
                Ok(None) => return Ok(false),
                Err(error) if !is_timeout(&error) => return Err(error),
                Err(_) if self.cgroups.as_ref().is_some_and(StepCgroups::is_in_use) => {}
                Err(_) => return Ok(false),
            }
        }
    }

    fn answer(&mut self, request: Request, pid: Pid) -> Result<Reply> {
        let sender = Sender::find(pid, self.uid)?;
        let lines = sender.read("cgroup")?;
        let has_moved = self.host.is_some() && lines != self.own.lines;
        ensure!(!has_moved, "the caller is in other cgroups than before");
        let may_deny = |devices: &Denied| {
            if let Terms::Public(check) = self.terms { check(devices) } else { Ok(()) }
        };
        let reply = match (request, &self.host, &self.cgroups) {
            (Request::Probe { wanted, devices }, None, _) => {
                (self.own.lines, self.own.movable) = (lines, vec![pid]);
                self.slurm = SlurmStep::around(&self.own);
                let (is_private, mut named) = (matches!(self.terms, Terms::Private(_)), None);
                if let Terms::Private(parent) = &self.terms {
                    named = parent.as_deref();
                    let roots = [getpid(), getppid()];
                    self.own.movable.extend(roots.into_iter().filter(|it| *it != pid));
                }
                let mut host = Host::probe(&self.own, wanted, named);
                // A private session shares the caller's cgroup, and its fate, unless it is Slurm's.
                if wanted.memory && (!is_private || self.slurm.is_some()) {
                    host = host.or_beside(&self.own);
                }
                if is_private && self.uid != 0 {
                    host = host.closed_to(self.uid);
                }
                if let Err(error) = may_deny(&devices) {
                    let remedy = "start steprun-helper with --device FILE for it";
                    host.devices = obstacle(error.to_string(), remedy);
                }
                return Ok(Reply::Offer(self.host.insert(host).offer()));
            }
            (Request::Create(spec), Some(host), None) => {
                // It may move the process that probed, whose id could be another's by now.
                ensure!(self.own.movable[0] == pid, "another process made the first request");
                let filters = spec.task_filters.len();
                ensure!(
                    filters <= MAX_TASK_FILTERS,
                    "a step may have {MAX_TASK_FILTERS} task filters"
                );
                may_deny(&spec.devices().copied().collect())?;
                if let (Terms::Private(_), Some(slurm)) = (&self.terms, &self.slurm) {
                    slurm.leave()?;
                }
                let cgroups = self.cgroups.insert(StepCgroups::create(host, &spec)?);
                Reply::Created { step: cgroups.step.clone(), may_swap: cgroups.may_swap }
            }
            (Request::Enter(leaf), _, Some(cgroups)) => {
                let paths = cgroups.leaves.get(leaf).context("the step has no such task filter")?;
                self.ensure_not_exiting(pid)?;
                self.has_entered = true;
                for cgroup in paths.v1().chain(&paths.v2) {
                    // The kernel takes only an id, so each write follows a sign that it is still the sender's.
                    sender.read("comm")?;
                    files::write(cgroup, "cgroup.procs", &sender.0.to_string())?;
                }
                Reply::Entered
            }
            _ => bail!("the requests are out of order"),
        };
        self.own.lines = sender.read("cgroup")?;
        Ok(reply)
    }

    /// On v1, `/proc` shows a process whose first thread has exited in the root cgroup, wherever it is.
    fn ensure_not_exiting(&self, pid: Pid) -> Result<()> {
        for hierarchy in
            Hierarchy::ALL.into_iter().filter(|&it| it != Hierarchy::V2 && self.own.is_root(it))
        {
            let Ok(root) = self.own.directory(hierarchy) else { continue };
            let members = fs::read_to_string(root.join("cgroup.procs"))?;
            let is_there = members.lines().any(|it| it.parse() == Ok(pid.as_raw()));
            ensure!(is_there, "the caller is exiting");
        }
        Ok(())
    }
}

/// Starts a session, as root, for this process or its children once they are `uid`.
#[expect(unsafe_code)]
pub fn start_private_session(uid: u32, cgroup_parent: Option<PathBuf>) -> Result<Channel> {
    let (ours, theirs) =
        socket::socketpair(AddressFamily::Unix, SockType::SeqPacket, None, SockFlag::SOCK_CLOEXEC)?;
    socket::setsockopt(&theirs, sockopt::PassCred, &true)?;
    let kept = vec![theirs.as_raw_fd()];
    let serve = || {
        // It must outlast the signals that end the step, and not keep the job's output open.
        let _ = (SigSet::all().thread_block(), setsid(), fork::silence(), chdir("/"));
        run(Channel(theirs), uid, Terms::Private(cgroup_parent))
    };
    // SAFETY: steprun's processes have one thread, and the session uses only its channel.
    unsafe { fork::spawn(kept, serve) }.context("cannot make a process for the step's cgroups")?;
    Ok(Channel(ours))
}
