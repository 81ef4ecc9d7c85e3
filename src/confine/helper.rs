//! Asking root for a step's cgroups. No request waits for ever.

use std::cell::RefCell;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::errno::Errno;
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, UnixAddr, sockopt};
use nix::sys::time::TimeVal;
use steprun_cgroup::{CgroupSpec, Offer};
use steprun_helper::protocol::{Channel, Reply, Request};

const PATIENCE_SECONDS: u8 = 10;

pub struct Helper {
    /// `None` for a session that root has started for us alone.
    socket: Option<PathBuf>,
    probe: Request,
    channel: RefCell<Option<Channel>>,
}

impl Helper {
    /// `None` if there is no socket.
    pub fn at(socket: &Path, probe: Request) -> Result<Option<(Self, Offer)>> {
        let channel = match connect(socket) {
            Err(error) if error.downcast_ref() == Some(&Errno::ENOENT) => return Ok(None),
            channel => channel?,
        };
        let (helper, offer) = Self::over(channel, probe)?;
        Ok(Some((Self { socket: Some(socket.into()), ..helper }, offer)))
    }

    pub fn over(channel: Channel, probe: Request) -> Result<(Self, Offer)> {
        let Reply::Offer(offer) = ask(&channel, &probe)? else { bail!("it gave a wrong answer") };
        Ok((Self { socket: None, probe, channel: Some(channel).into() }, offer))
    }

    /// Frees a connection, which counts against the user's limit. False for root's own session.
    pub fn disconnect(&self) -> bool {
        self.channel.borrow_mut().take_if(|_| self.socket.is_some());
        self.socket.is_some()
    }

    /// Returns the channel that the cgroups last by, and the answer.
    pub fn create(&self, spec: CgroupSpec) -> Result<(Channel, Reply)> {
        let request = Request::Create(spec);
        let over = |channel| ask(&channel, &request).map(|reply| (channel, reply));
        match (self.channel.take().map(over), &self.socket) {
            (Some(Err(error)), Some(_)) if error.is::<Closed>() => {}
            (Some(outcome), _) => return outcome,
            (None, _) => {}
        }
        // The helper has tired of waiting, or has been restarted.
        let channel = connect(self.socket.as_deref().context("root's session has ended")?)?;
        ask(&channel, &self.probe)?;
        over(channel)
    }
}

fn connect(path: &Path) -> Result<Channel> {
    let socket =
        socket::socket(AddressFamily::Unix, SockType::SeqPacket, SockFlag::SOCK_CLOEXEC, None)?;
    // It also limits `connect`, which waits while the backlog is full.
    socket::setsockopt(&socket, sockopt::SendTimeout, &TimeVal::new(PATIENCE_SECONDS.into(), 0))?;
    socket::connect(socket.as_raw_fd(), &UnixAddr::new(path)?).context("cannot connect")?;
    let peer = socket::getsockopt(&socket, sockopt::PeerCredentials)?.uid();
    ensure!(peer == 0, "it is uid {peer}'s, and not root's");
    Ok(Channel(socket))
}

#[derive(Debug)]
struct Closed;

impl std::fmt::Display for Closed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("it closed the connection")
    }
}

pub fn ask(channel: &Channel, request: &Request) -> Result<Reply> {
    // A helper that has closed the connection may have said why.
    let sent = channel.send(request);
    ensure!(
        !sent.is_err_and(|it| it.downcast_ref() == Some(&Errno::EMSGSIZE)),
        "the request is too large"
    );
    loop {
        let error = match channel.receive(Duration::from_secs(PATIENCE_SECONDS.into())) {
            Ok(Some((Reply::Refused(cause), _))) => bail!(cause),
            Ok(Some((reply, _))) => return Ok(reply),
            Ok(None) => bail!(Closed),
            Err(error) => error,
        };
        match error.downcast_ref() {
            // We were stopped and continued; or it closed with our request unread.
            Some(Errno::EINTR | Errno::ECONNRESET) => {}
            Some(Errno::EAGAIN) => bail!("it did not answer in {PATIENCE_SECONDS} s"),
            _ => return Err(error),
        }
    }
}
