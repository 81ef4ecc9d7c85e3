//! The client's side of a connection to the helper. Both steprun and the Slurm plugin use this code.
//! Every call here has a timeout, so a helper that hangs cannot hang a step.

use std::fmt;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::errno::Errno;
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, UnixAddr, sockopt};
use nix::sys::time::TimeVal;

use crate::{Channel, Reply, Request};

/// How long to wait for the helper to accept a connection, or to answer a request.
const TIMEOUT_SECONDS: u8 = 10;

/// The error of [`ask`] when the helper has closed the connection without a reply.
#[derive(Debug)]
pub struct Closed;

impl fmt::Display for Closed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the helper closed the connection")
    }
}

/// Connects to the helper's socket. Fails unless root listens there, since any other listener
/// could claim to have confined a step.
pub fn connect(path: &Path) -> Result<Channel> {
    let socket =
        socket::socket(AddressFamily::Unix, SockType::SeqPacket, SockFlag::SOCK_CLOEXEC, None)?;
    // The send timeout also limits `connect`, which waits while the listener's backlog is full.
    socket::setsockopt(&socket, sockopt::SendTimeout, &TimeVal::new(TIMEOUT_SECONDS.into(), 0))?;
    socket::connect(socket.as_raw_fd(), &UnixAddr::new(path)?).context("cannot connect")?;
    let peer = socket::getsockopt(&socket, sockopt::PeerCredentials)?.uid();
    ensure!(peer == 0, "the socket is uid {peer}'s, and not root's");
    Ok(Channel(socket))
}

/// Sends a request, and returns the reply that grants it. Any other reply is an error.
pub fn ask(channel: &Channel, request: &Request) -> Result<Reply> {
    // Only an oversized request fails here. After any other failure to send, a helper that has
    // closed the connection may have sent its reason first, and that reason is the better error.
    if let Err(error) = channel.send(request)
        && error.downcast_ref() == Some(&Errno::EMSGSIZE)
    {
        bail!("the request is too large");
    }
    match (request, receive_reply(channel)?) {
        (_, Reply::Refused(failure)) => bail!(failure),
        (Request::Probe { .. }, reply @ Reply::Offer(_))
        | (Request::Create(_), reply @ Reply::Created { .. })
        | (Request::Enter(_), reply @ Reply::Entered) => Ok(reply),
        _ => bail!("the helper gave a wrong answer"),
    }
}

/// Sends each request in turn. Succeeds only if the last request has moved this process into the
/// step's cgroups, which then last for as long as they have a process.
pub fn confine_this_process(socket: &Path, requests: &[Request]) -> Result<()> {
    ensure!(matches!(requests.last(), Some(Request::Enter(_))), "no request enters the cgroups");
    let channel = connect(socket)?;
    for request in requests {
        ask(&channel, request)?;
    }
    Ok(())
}

/// Waits for the helper's reply to the request that was last sent.
fn receive_reply(channel: &Channel) -> Result<Reply> {
    loop {
        let error = match channel.receive(Duration::from_secs(TIMEOUT_SECONDS.into())) {
            Ok(Some((reply, _))) => return Ok(reply),
            Ok(None) => bail!(Closed),
            Err(error) => error,
        };
        match error.downcast_ref() {
            // This process was stopped and continued, or the helper closed the connection with
            // the request unread. In both cases a reply may still be waiting.
            Some(Errno::EINTR | Errno::ECONNRESET) => {}
            Some(Errno::EAGAIN) => bail!("the helper did not answer in {TIMEOUT_SECONDS} s"),
            _ => return Err(error),
        }
    }
}
