//! A manager's call as root, for a user. Root reads the files that only it may be able to, starts a
//! session, forks the launcher as the user, and from then on only passes signals and waits.

use std::ffi::OsString;
use std::fs::{self, DirBuilder, File};
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal, raise};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::stat::{Mode, umask};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{Pid, geteuid, getpid, getppid};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use steprun_sys::fork;

use crate::identity::{Identity, drop_privilege};
use crate::protocol::Channel;
use crate::{start_private_session, trusted_file};

/// Past the limit of any file that root reads, which its parser then names.
const MAX_FILE_BYTES: u64 = 9 << 20;
const NOBODY: u32 = 65534;
const NO_PARSER: &str = "root cannot make the unprivileged process that reads a user's step";

/// What root needs of its own command line and environment.
#[derive(Serialize, Deserialize)]
pub struct Line {
    pub allocation: OsString,
    pub configs: Vec<OsString>,
    pub status_fd: Option<RawFd>,
    /// From the tasks' start to when root kills a launcher that has not ended them.
    pub kill_after: Option<Duration>,
}

pub type Configs = Vec<(PathBuf, Vec<u8>)>;

/// What root needs of the allocation and the configs.
#[derive(Serialize, Deserialize)]
pub struct Order {
    pub user: Identity,
    pub state_dir: Option<PathBuf>,
    pub cgroup_parent: Option<PathBuf>,
}

/// What the launcher has of root.
pub struct FromRoot {
    pub configs: Configs,
    pub channel: Channel,
    /// Closing it tells root that the wait for other steps is over.
    pub waiting: PipeWriter,
}

/// Begins a manager's call, if this process is one. Returns the allocation's bytes, if root has
/// read them, and what the launcher gets from root.
///
/// If the allocation names a user, this returns only in a child that has become that user. An error
/// is returned only to a process that has given up root. The two parsers are steprun's own, and
/// run in children that are `nobody`.
pub fn take(
    parse_line: impl FnOnce() -> Option<Line>,
    parse_files: impl FnOnce(&[u8], &Configs) -> Result<Option<Order>>,
) -> (Option<Vec<u8>>, Result<Option<FromRoot>>) {
    let mut allocation = None;
    let outcome = read_and_start(parse_line, parse_files, &mut allocation);
    // The rest of steprun reports the error, and parses the user's input as it does so.
    if let Err(error) = &outcome
        && let Err(failure) = give_up_root()
    {
        let _ = writeln!(io::stderr(), "steprun: error: {error:#}\n  and then: {failure:#}");
        fork::exit_now(125);
    }
    (allocation, outcome)
}

fn read_and_start(
    parse_line: impl FnOnce() -> Option<Line>,
    parse_files: impl FnOnce(&[u8], &Configs) -> Result<Option<Order>>,
    allocation: &mut Option<Vec<u8>>,
) -> Result<Option<FromRoot>> {
    // `--a` begins `--allocation` and each of its abbreviations. Other launches need no fork.
    let may_have_allocation =
        std::env::args_os().any(|word| word.as_encoded_bytes().starts_with(b"--a"));
    if !geteuid().is_root() || !may_have_allocation {
        return Ok(None);
    }

    let line = match as_nobody(parse_line)? {
        Parsed::Value(Some(line)) => line,
        // The command line, which is root's own, is wrong or has no `--allocation`.
        Parsed::Value(None) => return Ok(None),
        // The root of a container may be unable to change its uid. It can run steps of its own,
        // and steprun refuses its allocation if that names a user.
        Parsed::CannotBecomeNobody => return Ok(None),
    };

    // Root reads the files, which may be closed to others, but does not look at their bytes.
    let path = Path::new(&line.allocation);
    let bytes = read_allocation(path).with_context(|| format!("cannot read {}", path.display()))?;
    let allocation = allocation.insert(bytes);
    let configs: Result<Configs> =
        line.configs.iter().map(|file| read_config(file.as_ref())).collect();

    // A config that root does not trust is an error only if the allocation names a user.
    let no_configs = Configs::new();
    let trusted_configs = configs.as_ref().unwrap_or(&no_configs);
    match as_nobody(|| parse_files(allocation, trusted_configs).map_err(drop))? {
        Parsed::Value(Ok(Some(order))) => start(order, &line, configs?).map(Some),
        Parsed::Value(Ok(None)) => Ok(None),
        Parsed::Value(Err(())) => bail!("the allocation cannot be read"),
        Parsed::CannotBecomeNobody => bail!("{NO_PARSER}: it cannot become uid {NOBODY}"),
    }
}

fn give_up_root() -> Result<()> {
    if geteuid().is_root() {
        return become_nobody();
    }
    // The launcher has failed after it took the user's uid.
    fork::drop_capabilities().context("cannot drop capabilities")
}

fn become_nobody() -> Result<()> {
    drop_privilege(NOBODY.into(), NOBODY.into(), &[])
}

/// What a parser's process sends back to root.
#[derive(Serialize, Deserialize)]
enum Parsed<T> {
    Value(T),
    CannotBecomeNobody,
}

/// Runs `parse` in a child that is `nobody`. Fails if the child cannot be made, or crashes.
#[expect(unsafe_code)]
fn as_nobody<T: Serialize + DeserializeOwned>(parse: impl FnOnce() -> T) -> Result<Parsed<T>> {
    let (reader, writer) = io::pipe().map_err(|error| anyhow!("{NO_PARSER}: {error}"))?;
    let kept = vec![writer.as_raw_fd()];
    let parser = || {
        let parsed = match become_nobody() {
            Ok(()) => Parsed::Value(parse()),
            Err(_) => Parsed::CannotBecomeNobody,
        };
        serde_json::to_writer(writer, &parsed).is_err().into()
    };
    // SAFETY: steprun has one thread, and the parsers use no descriptor.
    let child = unsafe { fork::spawn(kept, parser) }.context(NO_PARSER)?;
    let parsed = serde_json::from_reader(io::BufReader::new(reader));
    let _ = waitpid(child, None);
    parsed.map_err(|_| anyhow!("{NO_PARSER}: it ended without an answer"))
}

fn read_allocation(path: &Path) -> io::Result<Vec<u8>> {
    read_bounded(if path == "-" { fork::duplicate(0)? } else { File::open(path)? })
}

fn read_config(path: &Path) -> Result<(PathBuf, Vec<u8>)> {
    let bytes = read_bounded(trusted_file::open(path)?)
        .with_context(|| format!("cannot read {}", path.display()))?;
    Ok((path.into(), bytes))
}

fn read_bounded(file: File) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.take(MAX_FILE_BYTES).read_to_end(&mut bytes)?;
    Ok(bytes)
}

#[expect(unsafe_code)]
fn start(order: Order, line: &Line, configs: Configs) -> Result<FromRoot> {
    let Order { user, state_dir, cgroup_parent } = order;
    umask(Mode::empty());
    if let Some(path) = state_dir {
        let make = |path: &Path, mode| DirBuilder::new().recursive(true).mode(mode).create(path);
        let _ = make(&path.with_file_name(""), 0o755).and(make(&path, 0o1777));
    }
    umask(Mode::S_IWGRP | Mode::S_IWOTH);
    SigSet::all().thread_block()?;
    fork::default_action(libc::SIGCHLD);
    prctl::set_child_subreaper(true)?;
    let channel = start_private_session(user.uid, cgroup_parent)?;
    let (root, others, (started, waiting)) = (getpid(), children(), io::pipe()?);
    // SAFETY: steprun has one thread.
    if let Some(launcher) = unsafe { fork::fork() }.context("cannot make the step's launcher")? {
        drop(waiting);
        let end = supervise(launcher, started, line.kill_after);
        if !matches!(end, Ok(WaitStatus::Exited(..))) {
            kill_descendants(&others);
        }
        channel.finish();
        fork::exit_now(conclude(end, line.status_fd));
    }
    drop(started);
    let kept = [channel.0.as_raw_fd(), waiting.as_raw_fd(), line.status_fd.unwrap_or(0)];
    // SAFETY: this process has opened nothing else yet.
    unsafe { fork::close_where(|number| !kept.contains(&number)) }?;
    user.assume()?;
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    ensure!(getppid() == root, "root's steprun was killed");
    Ok(FromRoot { configs, channel, waiting })
}

/// Passes signals on until the launcher has ended. The user can stop it, so it has a deadline:
/// `StillAlive` says that this has passed. If a signal of ours ends it, that ends us too.
fn supervise(
    launcher: Pid,
    started: PipeReader,
    kill_after: Option<Duration>,
) -> Result<WaitStatus> {
    let signals = SignalFd::with_flags(&SigSet::all(), SfdFlags::SFD_NONBLOCK)?;
    let (mut started, mut deadline, mut last_passed) = (Some(started), None::<Instant>, 0);
    while deadline.is_none_or(|at| Instant::now() < at) {
        let sources = [signals.as_fd()].into_iter().chain(started.as_ref().map(AsFd::as_fd));
        let mut ready: Vec<_> = sources.map(|it| PollFd::new(it, PollFlags::POLLIN)).collect();
        let left = deadline.map(|at| at.saturating_duration_since(Instant::now()));
        let _ = ppoll(&mut ready, left.map(Into::into), None);
        if ready.get(1).is_some_and(|it| it.any() == Some(true)) {
            (started, deadline) = (None, kill_after.map(|time| Instant::now() + time));
        }
        match signals.read_signal()?.map(|it| it.ssi_signo as i32) {
            None => {}
            Some(libc::SIGCHLD) => match waitpid(launcher, Some(WaitPidFlag::WNOHANG))? {
                WaitStatus::StillAlive => {}
                WaitStatus::Signaled(_, signal, _) if signal as i32 == last_passed => {
                    raise(signal).and_then(|()| SigSet::from(signal).thread_unblock())?;
                    return Ok(WaitStatus::Exited(launcher, 128 + last_passed));
                }
                end => return Ok(end),
            },
            Some(signal) => {
                fork::signal(launcher, signal);
                last_passed = signal;
                (signal == libc::SIGTSTP).then(|| raise(Signal::SIGSTOP));
            }
        }
    }
    Ok(WaitStatus::StillAlive)
}

fn children() -> Vec<Pid> {
    let list = fs::read_to_string("/proc/thread-self/children").unwrap_or_default();
    list.split_whitespace().filter_map(|id| id.parse().ok()).map(Pid::from_raw).collect()
}

/// Only children are signalled, whose ids cannot be reused. Theirs are ours in the next round.
fn kill_descendants(spared: &[Pid]) {
    let living = || Vec::from_iter(children().into_iter().filter(|it| !spared.contains(it)));
    while let left @ [_, ..] = &living()[..] {
        left.iter().for_each(|&child| fork::signal(child, libc::SIGKILL));
        left.iter().for_each(|&child| _ = waitpid(child, Some(WaitPidFlag::WNOHANG)));
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Says what a launcher that did not exit could not, and returns the step's status.
fn conclude(end: Result<WaitStatus>, status_fd: Option<RawFd>) -> u8 {
    let (status, cause) = match end {
        Ok(WaitStatus::Exited(_, status)) => return status as u8,
        Ok(WaitStatus::StillAlive) => {
            (124, "out of time (--time), and its launcher has not ended it")
        }
        _ => (125, "the step's launcher was killed"),
    };
    let _ = writeln!(io::stderr(), "steprun: error: {cause}, so its tasks were killed");
    if let Some(Ok(mut stream)) = status_fd.map(fork::duplicate) {
        let event = serde_json::json!({ "event": "end", "status": status, "version": 1 });
        let _ = stream.write_all(format!("{event}\n").as_bytes());
    }
    status
}
