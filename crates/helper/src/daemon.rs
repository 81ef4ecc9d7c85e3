//! `steprun-helper`: accepts connections, and forks a session for each.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::os::unix::net::UnixListener;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, UnixAddr, sockopt};
use nix::sys::stat::{major, minor};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{Pid, geteuid};
use steprun_cgroup::{Denied, Orphan};
use steprun_sys::fork;

use crate::protocol::{Channel, Reply};
use crate::session::{self, Terms};

const USAGE: &str = "usage: steprun-helper [--listen SOCKET] [--device FILE]...";
const MAX_SESSIONS_PER_USER: usize = 512;

pub fn main() -> u8 {
    run().inspect_err(|error| eprintln!("steprun-helper: error: {error:#}")).map_or(125, |()| 0)
}

fn run() -> Result<()> {
    let (mut path, mut added, mut words) = (None, Denied::new(), std::env::args_os().skip(1));
    while let Some(flag) = words.next() {
        match (flag.to_str(), words.next()) {
            (Some("--help"), _) => return Ok(writeln!(io::stdout(), "{USAGE}")?),
            (Some("--listen"), Some(socket)) => path = Some(socket),
            (Some("--device"), Some(file)) => {
                let device = fs::metadata(&file).ok().filter(|it| it.file_type().is_char_device());
                let device =
                    device.with_context(|| format!("{file:?} is not a character device"))?.rdev();
                added.insert((major(device) as u32, minor(device) as u32));
            }
            _ => bail!("cannot read {flag:?}\n{USAGE}"),
        }
    }
    ensure!(geteuid().is_root(), "only root can make other users' cgroups");
    let listener = listen(path)
        .context("cannot listen; start steprun-helper.socket, or give --listen SOCKET")?;
    serve(&listener.into(), &|devices| ensure_are_gpus(devices, &added))
}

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

/// Otherwise a user could take `/dev/null` or `/dev/urandom` from a setuid program.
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

#[expect(unsafe_code)]
fn serve(listener: &UnixListener, may_deny: &dyn Fn(&Denied) -> Result<()>) -> Result<()> {
    socket::setsockopt(listener, sockopt::PassCred, &true)?;
    SigSet::from(Signal::SIGCHLD).thread_block()?;
    let children = SignalFd::with_flags(&Signal::SIGCHLD.into(), SfdFlags::SFD_NONBLOCK)?;
    let (mut sessions, mut may_have_orphans) = (HashMap::<Pid, Option<u32>>::new(), true);
    loop {
        if may_have_orphans {
            // SAFETY: the daemon has one thread, and this uses no descriptor.
            may_have_orphans = unsafe { fork::spawn(Vec::new(), remove_orphans) }.is_err();
        }
        let mut ready =
            [listener.as_fd(), children.as_fd()].map(|it| PollFd::new(it, PollFlags::POLLIN));
        let _ = (poll(&mut ready, PollTimeout::NONE), children.read_signal());
        while let Ok(end) = waitpid(None, Some(WaitPidFlag::WNOHANG))
            && let Some(pid) = end.pid()
        {
            may_have_orphans |=
                sessions.remove(&pid).is_some() && end != WaitStatus::Exited(pid, 0);
        }
        let Some(Ok((stream, _))) = (ready[0].any() == Some(true)).then(|| listener.accept())
        else {
            continue;
        };
        let peer = socket::getsockopt(&stream, sockopt::PeerCredentials)?;
        // A user namespace gives one user many uids, so all callers from such share one limit.
        let map = |pid: &str| fs::read(format!("/proc/{pid}/uid_map")).ok();
        let account = (map(&peer.pid().to_string()) == map("self")).then_some(peer.uid());
        let (kept, channel) = (vec![stream.as_raw_fd()], Channel(stream.into()));
        if sessions.values().filter(|it| **it == account).count() >= MAX_SESSIONS_PER_USER {
            let _ = channel
                .send(&Reply::Refused(format!("a user may have {MAX_SESSIONS_PER_USER} steps")));
            continue;
        }
        let session = || session::run(channel, peer.uid(), Terms::Public(may_deny));
        // SAFETY: the daemon has one thread, and the session uses only its channel.
        sessions.extend(unsafe { fork::spawn(kept, session) }.map(|pid| (pid, account)));
    }
}

/// Sees to the cgroups of sessions that were killed.
fn remove_orphans() -> u8 {
    let mut orphans = Orphan::adopt_all();
    while !orphans.is_empty() {
        orphans.retain(Orphan::is_in_use);
        std::thread::sleep(Duration::from_millis(500));
    }
    0
}
