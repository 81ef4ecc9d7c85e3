//! The helper, `steprun-helper`, accepts connections from any user and forks a *session* for each:
//! a root process that makes the cgroups for that client's step.
//!
//! The helper's main process never reads from a connection, so no client can stall or crash it. All
//! that it reads about a client is in `/proc`, to find out which user's limit on connections
//! applies.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, UnixAddr, sockopt};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{Pid, geteuid};
use steprun_cgroup::{Denied, Orphan};
use steprun_sys::fork;

use crate::REFUSED;
use crate::account::Account;
use crate::devices;
use crate::protocol::{Channel, Failure, Reply};
use crate::session::{self, Audience};

const USAGE: &str = "usage: steprun-helper [--listen SOCKET] [--device FILE]...";
/// The most connections to the helper that one user may have open. There is a limit because the
/// helper forks a root process for each connection.
const MAX_SESSIONS_PER_USER: usize = 512;
/// The descriptor on which systemd passes the socket of a socket unit.
const SYSTEMD_SOCKET: RawFd = 3;

pub fn main() -> u8 {
    if let Err(error) = run() {
        eprintln!("steprun-helper: error: {error:#}");
        return REFUSED;
    }
    0
}

fn run() -> Result<()> {
    let Some(flags) = Flags::parse(std::env::args_os().skip(1))? else {
        return Ok(writeln!(io::stdout(), "{USAGE}")?);
    };
    ensure!(geteuid().is_root(), "only root can make other users' cgroups");
    let listener = listen(flags.socket)
        .context("cannot listen; start steprun-helper.socket, or give --listen SOCKET")?;
    serve(&listener.into(), &flags.devices)
}

#[derive(Default)]
struct Flags {
    /// The path to listen on. `None` means the socket that systemd passes.
    socket: Option<OsString>,
    /// The devices that a step may be denied besides those of GPU drivers.
    devices: Denied,
}

impl Flags {
    /// Parses the command line, in which both `--flag VALUE` and `--flag=VALUE` are understood.
    /// Returns `None` for `--help`.
    fn parse(mut words: impl Iterator<Item = OsString>) -> Result<Option<Self>> {
        let mut flags = Self::default();
        while let Some(word) = words.next() {
            let mut parts = word.as_bytes().splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
            let name = parts.next().unwrap_or_default();
            let value = parts.next().map(OsString::from).or_else(|| words.next());
            match (name.to_str(), value) {
                (Some("--help"), _) => return Ok(None),
                (Some("--listen"), Some(socket)) if !socket.is_empty() => {
                    flags.socket = Some(socket);
                }
                (Some("--device"), Some(file)) => {
                    flags.devices.insert(devices::number_of(&file)?);
                }
                _ => bail!("cannot read {word:?}\n{USAGE}"),
            }
        }
        Ok(Some(flags))
    }
}

/// Binds a socket at `path` that anyone may connect to. With no path, takes systemd's socket.
fn listen(path: Option<OsString>) -> Result<OwnedFd> {
    let Some(path) = path else {
        // systemd sets `LISTEN_PID` to the id of the process that it passes sockets to.
        let is_for_us = std::env::var("LISTEN_PID") == Ok(std::process::id().to_string());
        ensure!(is_for_us, "systemd passed no socket");
        return Ok(fork::duplicate(SYSTEMD_SOCKET)?.into());
    };
    let listener =
        socket::socket(AddressFamily::Unix, SockType::SeqPacket, SockFlag::SOCK_CLOEXEC, None)?;

    // An earlier run of the helper that was killed leaves its socket behind. A file of any other
    // kind is not removed.
    if fs::symlink_metadata(&path).is_ok_and(|old| old.file_type().is_socket()) {
        fs::remove_file(&path)?;
    }
    socket::bind(listener.as_raw_fd(), &UnixAddr::new(&*path)?)?;
    fs::set_permissions(&path, Permissions::from_mode(0o666))?;
    socket::listen(&listener, Backlog::new(128)?)?;
    Ok(listener)
}

/// The helper's running children that each serve one connection, with the user whose limit on
/// connections each counts against.
type Sessions = HashMap<Pid, Account>;

/// Accepts connections for ever. Returns only with an error.
#[expect(unsafe_code)]
fn serve(listener: &UnixListener, extra_devices: &Denied) -> Result<()> {
    // With this option, the kernel names the sender of each message on every accepted connection.
    socket::setsockopt(listener, sockopt::PassCred, &true)?;

    // SIGCHLD is read from a descriptor, so that one `poll` waits both for children to end and for
    // clients to connect.
    SigSet::from(Signal::SIGCHLD).thread_block()?;
    let children = SignalFd::with_flags(&Signal::SIGCHLD.into(), SfdFlags::SFD_NONBLOCK)?;

    let mut sessions = Sessions::new();
    // The children of an earlier run of the helper may have been killed, and have left steps'
    // cgroups behind.
    let mut may_have_orphans = true;
    loop {
        // Removing the cgroups that killed helper processes have left behind means waiting for
        // their steps to end, so a child does that. If the fork fails, it is tried again in the
        // next round.
        if may_have_orphans {
            // SAFETY: the helper has one thread, and `remove_orphans` uses no descriptor.
            may_have_orphans = unsafe { fork::spawn(Vec::new(), remove_orphans) }.is_err();
        }

        // Sleep until a client connects or a child ends. An interrupted sleep is harmless.
        let mut ready =
            [listener.as_fd(), children.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        let _ = poll(&mut ready, PollTimeout::NONE);

        // Children that have finished serving a connection are forgotten first, so that they do not
        // count against their user's limit on connections.
        let _ = children.read_signal();
        may_have_orphans |= reap(&mut sessions);

        // A client that has already gone, or a lack of descriptors, must not end the helper. A Unix
        // socket keeps a closed connection in its queue, so `accept` does not block after `poll`.
        if ready[0].any() == Some(true)
            && let Ok((stream, _)) = listener.accept()
        {
            start_session(stream, &mut sessions, extra_devices)?;
        }
    }
}

/// Reaps and forgets the children, one for each connection, that have ended. Returns whether any of
/// them was killed or crashed, and so may have left its cgroups behind.
fn reap(sessions: &mut Sessions) -> bool {
    let mut any_was_killed = false;
    while let Ok(status) = waitpid(None, Some(WaitPidFlag::WNOHANG))
        && let Some(pid) = status.pid()
    {
        if sessions.remove(&pid).is_some() && status != WaitStatus::Exited(pid, 0) {
            any_was_killed = true;
        }
    }
    any_was_killed
}

/// Forks a root process to serve a new connection, unless the connection's user already has the
/// most connections allowed.
#[expect(unsafe_code)]
fn start_session(
    stream: UnixStream,
    sessions: &mut Sessions,
    extra_devices: &Denied,
) -> Result<()> {
    // The kernel records who connected. The child that is forked for the connection serves only
    // that uid. The call cannot fail on an accepted Unix socket, so a client cannot end the helper
    // through this error.
    let peer = socket::getsockopt(&stream, sockopt::PeerCredentials)?;
    let account = Account::of(&peer);
    let kept = vec![stream.as_raw_fd()];
    let channel = Channel(stream.into());

    if sessions.values().filter(|&&other| other == account).count() >= MAX_SESSIONS_PER_USER {
        let cause = format!("a user may have {MAX_SESSIONS_PER_USER} steps");
        let _ = channel.send(&Reply::Refused(Failure { cause, remedy: None }));
        return Ok(());
    }

    // If no child can be forked to serve this connection, the connection is closed, which the
    // client reports.
    let audience = Audience::Public { extra_devices };
    // SAFETY: the helper has one thread, and the child uses no descriptor but its connection.
    if let Ok(pid) = unsafe { fork::spawn(kept, || session::run(channel, peer.uid(), audience)) } {
        sessions.insert(pid, account);
    }
    Ok(())
}

/// Removes the steps' cgroups that killed children of the helper have left behind, each once its
/// step has ended.
fn remove_orphans() -> u8 {
    let mut orphans = Orphan::adopt_all();
    while !orphans.is_empty() {
        // Dropping an `Orphan` removes the left-behind cgroup that it stands for.
        orphans.retain(Orphan::is_in_use);
        std::thread::sleep(Duration::from_millis(500));
    }
    0
}
