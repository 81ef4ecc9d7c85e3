//! `steprun-helper`: accepts connections, and forks a session for each.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, UnixAddr, sockopt};
use nix::sys::stat::{major, minor};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{Pid, geteuid};
use steprun_cgroup::{Denied, DeviceNumber, Orphan};
use steprun_sys::fork;

use crate::account::Account;
use crate::protocol::{Channel, Failure, Reply};
use crate::session::{self, Audience};

const USAGE: &str = "usage: steprun-helper [--listen SOCKET] [--device FILE]...";
const MAX_SESSIONS_PER_USER: usize = 512;

pub fn main() -> u8 {
    if let Err(error) = run() {
        eprintln!("steprun-helper: error: {error:#}");
        return 125;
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
    serve(&listener.into(), &|devices| ensure_are_gpus(devices, &flags.devices))
}

#[derive(Default)]
struct Flags {
    socket: Option<OsString>,
    /// The devices that a step may be denied besides those of GPU drivers.
    devices: Denied,
}

impl Flags {
    /// Takes both `--flag VALUE` and `--flag=VALUE`. Returns `None` for `--help`.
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
                    flags.devices.insert(device_number(&file)?);
                }
                _ => bail!("cannot read {word:?}\n{USAGE}"),
            }
        }
        Ok(Some(flags))
    }
}

fn device_number(file: &OsStr) -> Result<DeviceNumber> {
    match fs::metadata(file) {
        Ok(device) if device.file_type().is_char_device() => {
            Ok((major(device.rdev()) as u32, minor(device.rdev()) as u32))
        }
        _ => bail!("{file:?} is not a character device"),
    }
}

/// Binds a socket at `path` that anyone may connect to. With no path, takes systemd's socket.
fn listen(path: Option<OsString>) -> Result<OwnedFd> {
    let Some(path) = path else {
        let is_for_us = std::env::var("LISTEN_PID") == Ok(std::process::id().to_string());
        ensure!(is_for_us, "systemd passed no socket");
        return Ok(fork::duplicate(3)?.into());
    };
    let listener =
        socket::socket(AddressFamily::Unix, SockType::SeqPacket, SockFlag::SOCK_CLOEXEC, None)?;
    if fs::symlink_metadata(&path).is_ok_and(|old| old.file_type().is_socket()) {
        fs::remove_file(&path)?;
    }
    socket::bind(listener.as_raw_fd(), &UnixAddr::new(&*path)?)?;
    fs::set_permissions(&path, Permissions::from_mode(0o666))?;
    socket::listen(&listener, Backlog::new(128)?)?;
    Ok(listener)
}

/// Fails for a device that is neither a GPU driver's nor one of `added`. Without this check, a user
/// could take `/dev/null` or `/dev/urandom` from a setuid program.
fn ensure_are_gpus(devices: &Denied, added: &Denied) -> Result<()> {
    const NVIDIA_AND_DRM: [u32; 2] = [195, 226];
    let drivers = fs::read_to_string("/proc/devices")?;
    let is_mig = |major| drivers.lines().any(|it| it.trim() == format!("{major} nvidia-caps"));
    for &(major, minor) in devices.difference(added) {
        let is_gpu = NVIDIA_AND_DRM.contains(&major) || is_mig(major);
        ensure!(is_gpu, "device {major}:{minor} is not a GPU's");
    }
    Ok(())
}

/// The running sessions, each with the account that it counts against.
type Sessions = HashMap<Pid, Account>;

#[expect(unsafe_code)]
fn serve(listener: &UnixListener, may_deny: &dyn Fn(&Denied) -> Result<()>) -> Result<()> {
    // With this option, the kernel names the sender of each message on every accepted connection.
    socket::setsockopt(listener, sockopt::PassCred, &true)?;
    SigSet::from(Signal::SIGCHLD).thread_block()?;
    let children = SignalFd::with_flags(&Signal::SIGCHLD.into(), SfdFlags::SFD_NONBLOCK)?;
    let mut sessions = Sessions::new();
    // The sessions of an earlier daemon may have been killed.
    let mut may_have_orphans = true;
    loop {
        if may_have_orphans {
            // SAFETY: the daemon has one thread, and `remove_orphans` uses no descriptor.
            may_have_orphans = unsafe { fork::spawn(Vec::new(), remove_orphans) }.is_err();
        }
        let mut ready =
            [listener.as_fd(), children.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        let _ = poll(&mut ready, PollTimeout::NONE);
        let _ = children.read_signal();
        may_have_orphans |= reap(&mut sessions);
        if ready[0].any() == Some(true)
            && let Ok((stream, _)) = listener.accept()
        {
            start_session(stream, &mut sessions, may_deny)?;
        }
    }
}

/// Forgets the sessions that have ended. Returns whether any ended without cleaning up.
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

/// Forks a session for a new connection, unless its user is at the limit. The daemon itself never
/// reads from a connection.
#[expect(unsafe_code)]
fn start_session(
    stream: UnixStream,
    sessions: &mut Sessions,
    may_deny: &dyn Fn(&Denied) -> Result<()>,
) -> Result<()> {
    let peer = socket::getsockopt(&stream, sockopt::PeerCredentials)?;
    let account = Account::of(&peer);
    let kept = vec![stream.as_raw_fd()];
    let channel = Channel(stream.into());
    if sessions.values().filter(|&&other| other == account).count() >= MAX_SESSIONS_PER_USER {
        let cause = format!("a user may have {MAX_SESSIONS_PER_USER} steps");
        let _ = channel.send(&Reply::Refused(Failure { cause, remedy: None }));
        return Ok(());
    }
    let session = || session::run(channel, peer.uid(), Audience::Public { may_deny });
    // SAFETY: the daemon has one thread, and the session uses only its channel.
    if let Ok(pid) = unsafe { fork::spawn(kept, session) } {
        sessions.insert(pid, account);
    }
    Ok(())
}

/// Removes the cgroups of sessions that were killed, each once its step has ended.
fn remove_orphans() -> u8 {
    let mut orphans = Orphan::adopt_all();
    while !orphans.is_empty() {
        orphans.retain(Orphan::is_in_use);
        std::thread::sleep(Duration::from_millis(500));
    }
    0
}
