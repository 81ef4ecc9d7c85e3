//! Handles the case in which a resource manager runs `steprun --allocation FILE` as root, to start
//! a step for the user that the allocation names.
//!
//! steprun's root process reads the files that may be closed to other users, but has unprivileged
//! children parse them. Root then forks the launcher, a child process that becomes the user and
//! runs the rest of steprun. From then on root only passes signals to the launcher, and waits for
//! it to end.

mod supervise;
mod unprivileged;

use std::ffi::OsString;
use std::fs::{DirBuilder, File};
use std::io::{self, PipeWriter, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, ensure};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::stat::{Mode, umask};
use nix::unistd::{geteuid, getpid, getppid};
use serde::{Deserialize, Serialize};
use steprun_sys::fork;

use self::unprivileged::{NO_PARSER, NOBODY, Parsed, become_nobody, parse_as_nobody};
use crate::identity::Identity;
use crate::protocol::{Channel, Failure};
use crate::{REFUSED, start_private_session, trusted_file};

/// The most that steprun, while it is root, reads of an allocation file or a config file. The
/// parsers have lower limits, so a file that is cut short here is refused by its parser for being
/// too large.
const MAX_FILE_BYTES: u64 = 9 << 20;

/// What steprun's root process needs to know of the command line and the environment that a
/// resource manager gave it.
#[derive(Serialize, Deserialize)]
pub struct ManagerFlags {
    /// The value of `--allocation`: a path, or `-` for standard input.
    pub allocation: OsString,
    /// The paths of the config files.
    pub configs: Vec<OsString>,
    /// The value of `--status-fd`, the descriptor on which the manager is told how the step ended.
    pub status_fd: Option<RawFd>,
    /// How long after the tasks' start steprun's root process kills the step, if the step has a
    /// time limit. Its child, which launches the tasks as the user, normally ends them earlier, but
    /// the user can stop that child.
    pub kill_after: Option<Duration>,
}

/// The path and the contents of each config file that steprun has read while it was root.
pub type Configs = Vec<(PathBuf, Vec<u8>)>;

/// What steprun's root process needs to know of the allocation file and the config files, to start
/// a step as a user.
#[derive(Serialize, Deserialize)]
pub struct UserSetup {
    pub user: Identity,
    /// The config's `state_dir`, which steprun's root process makes if it is missing.
    pub state_dir: Option<PathBuf>,
    /// The config's `confine.cgroup_parent`, in which a root process makes the step's cgroup.
    pub cgroup_parent: Option<PathBuf>,
}

/// What steprun's root process hands to its child process, which runs the rest of steprun as the
/// user.
pub struct RootHandover {
    /// The config files, which the user may have no right to read.
    pub configs: Configs,
    /// The connection to the root process that makes this step's cgroups.
    pub channel: Channel,
    /// The process that launches the tasks closes this pipe when the step has stopped waiting for
    /// resources. Its parent, steprun's root process, counts the step's time limit from that
    /// moment.
    pub waiting: PipeWriter,
}

/// What has failed, and why, when a resource manager has run steprun as root to start a user's
/// step.
#[derive(Debug)]
pub enum CallError {
    /// The allocation cannot be read, or is malformed.
    BadAllocation(Failure),
    /// A config file cannot be read, or someone other than root can change it.
    BadConfig(Failure),
    /// steprun cannot fork a process that the step needs, or that process cannot become the step's
    /// user.
    CannotStart(Failure),
}

impl CallError {
    fn bad_allocation(error: Error) -> Self {
        Self::BadAllocation(Failure::of(&error))
    }

    fn bad_config(error: Error) -> Self {
        Self::BadConfig(Failure::of(&error))
    }

    fn cannot_start(error: Error) -> Self {
        Self::CannotStart(Failure::of(&error))
    }

    pub fn failure(&self) -> &Failure {
        let (Self::BadAllocation(failure) | Self::BadConfig(failure) | Self::CannotStart(failure)) =
            self;
        failure
    }
}

/// Begins to start a user's step for a resource manager, if this process is root and has an
/// `--allocation` flag.
///
/// The first value returned is the allocation's bytes, if root has read them. The second is:
///
/// - `Ok(Some(_))` in the forked child that launches the step, which has become the allocation's
///   user. The parent stays root and does not return.
/// - `Ok(None)` if no user is named. This process is unchanged.
/// - `Err(_)` if the call has failed. This process is then no longer root.
///
/// `parse_flags` and `parse_files` are steprun's own parsers. Each runs in a child that is `nobody`.
pub fn begin(
    parse_flags: impl FnOnce() -> Option<ManagerFlags>,
    parse_files: impl FnOnce(&[u8], &Configs) -> Result<Option<UserSetup>>,
) -> (Option<Vec<u8>>, Result<Option<RootHandover>, CallError>) {
    let mut allocation = None;
    let outcome = read_and_start(parse_flags, parse_files, &mut allocation);

    // The rest of steprun reports the error, and parses the user's input as it does so. That must
    // not happen as root, so a process that cannot give up root ends here.
    if let Err(error) = &outcome
        && let Err(still_root) = give_up_root()
    {
        let failure = error.failure();
        let _ = writeln!(io::stderr(), "steprun: error: {failure}\n  and then: {still_root:#}");
        fork::exit_now(REFUSED);
    }
    (allocation, outcome)
}

/// Does the work of [`begin`]. The allocation's bytes are left in `allocation` even if a later step
/// fails, because standard input cannot be read a second time.
fn read_and_start(
    parse_flags: impl FnOnce() -> Option<ManagerFlags>,
    parse_files: impl FnOnce(&[u8], &Configs) -> Result<Option<UserSetup>>,
    allocation: &mut Option<Vec<u8>>,
) -> Result<Option<RootHandover>, CallError> {
    // `--a` begins `--allocation` and each of its abbreviations. A command line with no such word
    // names no allocation file, so no child need be forked to parse it.
    let may_have_allocation =
        std::env::args_os().any(|word| word.as_encoded_bytes().starts_with(b"--a"));
    if !geteuid().is_root() || !may_have_allocation {
        return Ok(None);
    }

    // Find out from the command line which allocation file and config files to read.
    let flags = match parse_as_nobody(parse_flags).map_err(CallError::cannot_start)? {
        Parsed::Value(Some(flags)) => flags,
        // steprun was run as root, with a command line that is wrong or has no `--allocation`.
        Parsed::Value(None) => return Ok(None),
        // In a container, root may be unable to change its uid. It can still run steps as root, and
        // steprun refuses the allocation file later if that file names another user.
        Parsed::CannotBecomeNobody => return Ok(None),
    };

    // This process reads the allocation and config files as root, since they may be closed to other
    // users, but does not parse them.
    let bytes = read_allocation(Path::new(&flags.allocation)).map_err(CallError::bad_allocation)?;
    let allocation = allocation.insert(bytes);
    let configs: Result<Configs> =
        flags.configs.iter().map(|file| read_config(file.as_ref())).collect();

    // Find out from the allocation and config files which user the step is for. A config that
    // anyone but root could have changed is kept from the parser. The parser's error is dropped,
    // since steprun parses the allocation again without privilege and then reports the error in
    // full.
    let no_configs = Configs::new();
    let trusted_configs = configs.as_ref().unwrap_or(&no_configs);
    let parsed = parse_as_nobody(|| parse_files(allocation, trusted_configs).map_err(drop));
    let setup = match parsed.map_err(CallError::cannot_start)? {
        Parsed::Value(Ok(Some(setup))) => setup,
        // The step is to run as root and not for another user, so its config files need not be ones
        // that only root can change.
        Parsed::Value(Ok(None)) => return Ok(None),
        Parsed::Value(Err(())) => {
            return Err(CallError::bad_allocation(anyhow!("the allocation cannot be read")));
        }
        Parsed::CannotBecomeNobody => {
            let error = anyhow!("{NO_PARSER}: that process cannot become uid {NOBODY}");
            return Err(CallError::cannot_start(error));
        }
    };

    let configs = configs.map_err(CallError::bad_config)?;
    let handover = start_launcher(setup, &flags, configs).map_err(CallError::cannot_start)?;
    Ok(Some(handover))
}

/// Forks the process that launches the step, and returns in that child once it has become the user.
/// The parent, which stays root, returns only with an error from before the fork.
#[expect(unsafe_code)]
fn start_launcher(
    setup: UserSetup,
    flags: &ManagerFlags,
    configs: Configs,
) -> Result<RootHandover> {
    // The state directory is usually in /run, where the user could not make it. If root cannot make
    // it either, steprun reports that later, as the user, when it comes to use the directory.
    umask(Mode::empty());
    if let Some(state_dir) = &setup.state_dir {
        let _ = make_state_directory(state_dir);
    }
    // Whatever the resource manager's umask was, no file that this root process makes from here on
    // is writable by other users.
    umask(Mode::S_IWGRP | Mode::S_IWOTH);

    // This root process reads its signals from a signalfd after the fork. Blocking them now means
    // that none is lost in between. If the manager ignores SIGCHLD, the kernel would discard the
    // child's exit status.
    SigSet::all().thread_block()?;
    fork::default_action(libc::SIGCHLD);

    // If the child that launches the step is killed, its descendants become children of this root
    // process, which can then kill them.
    prctl::set_child_subreaper(true)?;

    // The child that launches the step has no privilege, so a separate root process is forked to
    // make the step's cgroups.
    let channel = start_private_session(setup.user.uid, setup.cgroup_parent)?;

    // The children that this process has by now are no part of the step, and must not be killed
    // with it. They are the process that makes the step's cgroups, and any children that the
    // resource manager's process had before it ran steprun.
    let other_children = supervise::children();
    let root = getpid();
    let (tasks_started, waiting) = io::pipe()?;

    // SAFETY: steprun has one thread.
    if let Some(launcher) = unsafe { fork::fork() }.context("cannot make the step's launcher")? {
        // The child reports that the step has stopped waiting by closing this pipe. That is seen
        // only if this process has closed its own copy of the writing side.
        drop(waiting);
        let status =
            supervise::until_end(launcher, tasks_started, flags, &other_children, &channel);
        fork::exit_now(status);
    }

    // From here on this process is the child that launches the step. The resource manager may have
    // left descriptors open that the user has no right to, so all are closed but the standard
    // streams and those in `kept`.
    drop(tasks_started);
    let mut kept = vec![channel.0.as_raw_fd(), waiting.as_raw_fd()];
    kept.extend(flags.status_fd);
    // SAFETY: no value in this process owns any other descriptor.
    unsafe { fork::close_where(|number| !kept.contains(&number)) }?;

    setup.user.assume()?;

    // This process must not outlive its root parent, which enforces the step's time limit. A change
    // of uid clears the parent-death signal, so that is set last, and the parent may have died
    // before it took effect.
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    ensure!(getppid() == root, "root's steprun was killed");

    Ok(RootHandover { configs, channel, waiting })
}

/// Makes the directory in which all users' steps record what they hold. Like /tmp, it is writable
/// by everyone and sticky. A directory that already exists is left as it is.
fn make_state_directory(path: &Path) -> io::Result<()> {
    let parent = path.parent().unwrap_or(path);
    DirBuilder::new().recursive(true).mode(0o755).create(parent)?;
    DirBuilder::new().recursive(true).mode(0o1777).create(path)
}

/// Leaves this process with no privilege, after starting a user's step for a resource manager has
/// failed at any point.
fn give_up_root() -> Result<()> {
    if geteuid().is_root() {
        return become_nobody();
    }
    // This process has failed after it took the user's uid, and may still have capabilities.
    fork::drop_capabilities().context("cannot drop capabilities")
}

/// Reads the allocation file. The resource manager itself has given the path, so the file is opened
/// as root with no check.
fn read_allocation(path: &Path) -> Result<Vec<u8>> {
    let file = if path == Path::new("-") {
        fork::duplicate(0).map_err(io::Error::from)
    } else {
        File::open(path)
    };
    file.and_then(read_bounded).with_context(|| format!("cannot read {}", path.display()))
}

/// Reads a config file, if nobody but root can have changed it. A config tells root where to make
/// directories and cgroups.
fn read_config(path: &Path) -> Result<(PathBuf, Vec<u8>)> {
    let file = trusted_file::open(path)?;
    let bytes = read_bounded(file).with_context(|| format!("cannot read {}", path.display()))?;
    Ok((path.into(), bytes))
}

fn read_bounded(file: File) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.take(MAX_FILE_BYTES).read_to_end(&mut bytes)?;
    Ok(bytes)
}
