//! A task's connection to `steprun-helper`.
//!
//! The helper confines only the process that asks, so the task itself must send the requests that
//! `stepctl` has written for it.

use std::os::fd::{AsRawFd, OwnedFd};

use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockType, UnixAddr, sockopt};
use nix::sys::time::TimeVal;

const PATIENCE: TimeVal = TimeVal::new(10, 0);

/// Sends each request in turn. Succeeds if the last has moved this process into its cgroup.
pub fn confine(path: &str, requests: &[String]) -> Result<(), String> {
    let helper = connect(path).map_err(|errno| errno.desc())?;
    let peer =
        socket::getsockopt(&helper, sockopt::PeerCredentials).map_err(|errno| errno.desc())?;
    if peer.uid() != 0 {
        return Err(format!("it is uid {}'s, and not root's", peer.uid()));
    }
    let mut reply = String::new();
    for request in requests {
        reply = ask(&helper, request).map_err(|errno| errno.desc())?;
        if let Some((_, cause)) = reply.split_once(r#""body":{"refused":"#) {
            return Err(format!("it says {}", cause.trim_end_matches('}')));
        }
    }
    if !reply.contains(r#""body":"entered""#) {
        return Err("it gave a wrong answer".into());
    }
    Ok(())
}

fn connect(path: &str) -> nix::Result<OwnedFd> {
    let helper =
        socket::socket(AddressFamily::Unix, SockType::SeqPacket, SockFlag::SOCK_CLOEXEC, None)?;
    socket::setsockopt(&helper, sockopt::SendTimeout, &PATIENCE)?;
    socket::setsockopt(&helper, sockopt::ReceiveTimeout, &PATIENCE)?;
    socket::connect(helper.as_raw_fd(), &UnixAddr::new(path)?)?;
    Ok(helper)
}

fn ask(helper: &OwnedFd, request: &str) -> nix::Result<String> {
    let mut reply = [0; 1024];
    socket::send(helper.as_raw_fd(), request.as_bytes(), MsgFlags::MSG_NOSIGNAL)?;
    let length = socket::recv(helper.as_raw_fd(), &mut reply, MsgFlags::empty())?;
    Ok(String::from_utf8_lossy(&reply[..length]).into_owned())
}
