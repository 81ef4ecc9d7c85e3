//! The messages between root's helper and its clients, which are steprun and the Slurm plugin.
//!
//! Each message is one JSON object in one packet of a `SOCK_SEQPACKET` Unix socket. One connection
//! serves one step.

pub mod client;
mod failure;

use std::io::IoSliceMut;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::socket::{self, ControlMessageOwned, MsgFlags, UnixCredentials, sockopt};
use nix::sys::time::TimeVal;
use nix::unistd::Pid;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use steprun_cgroup::{CgroupPaths, CgroupSpec, Denied, Offer, Wanted};

pub use self::failure::Failure;

/// The version of the protocol. A message of any other version is refused. A helper goes on running
/// across an upgrade, so a change that an older helper or client cannot parse needs a new version.
const VERSION: u32 = 1;
/// The largest message that is read. The limit bounds the memory that a user can make root's helper
/// process use.
const MAX_PACKET_BYTES: usize = 128 << 10;
/// How long a client waits, at the end of its step, for the helper to remove the step's cgroups.
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(5);

/// What a client asks of the helper. The variants are in the order in which they must be sent.
///
/// A request is always about the process that sends it. No request names a process, a user or a
/// path, so a client cannot point root's helper at anything but itself.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Request {
    /// Asks which of the `wanted` kinds of confinement the helper can enforce on the sender.
    /// `devices` has every device that the step might later ask to be denied.
    Probe { wanted: Wanted, devices: Denied },
    /// Makes the step's cgroups, which are empty until an `Enter` request.
    Create(CgroupSpec),
    /// Moves the sender into the step's cgroups. 0 means the cgroups that any task of the step may
    /// use, and N means the cgroups of the Nth entry of [`CgroupSpec::task_filters`].
    Enter(usize),
    /// Says that the step is over. The helper removes the cgroups, and then closes the connection.
    Done,
}

/// The helper's answer to a [`Request`].
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    /// The answer to [`Request::Probe`].
    Offer(Offer),
    /// The answer to [`Request::Create`]. The fields are those of `steprun_cgroup::StepCgroups`.
    Created { step: CgroupPaths, may_swap: bool },
    /// The answer to [`Request::Enter`].
    Entered,
    /// The client's request has failed. The helper reads no further request on this connection.
    Refused(Failure),
}

/// A request or a reply, with the version of the protocol that it is written in.
#[derive(Serialize, Deserialize)]
struct Packet<T> {
    version: u32,
    body: Option<T>,
}

/// Reads a request or a reply from the bytes of one packet.
pub fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    // The version is read by itself first. A message of another version is then reported as such,
    // and not as a message with a malformed body.
    let header: Packet<IgnoredAny> =
        serde_json::from_slice(bytes).context("a malformed message")?;
    let version = header.version;
    ensure!(version == VERSION, "a message has version {version}, and its reader {VERSION}");

    let packet: Packet<T> = serde_json::from_slice(bytes)?;
    packet.body.context("a message has no body")
}

/// Returns the text of the packet that carries a request or a reply.
pub fn encode(body: &impl Serialize) -> Result<String> {
    Ok(serde_json::to_string(&Packet { version: VERSION, body: Some(body) })?)
}

/// Either end of a connection between the helper and a client.
pub struct Channel(pub OwnedFd);

impl Channel {
    /// Sends one message. Fails if the socket's buffer is full, so that a peer that never reads
    /// cannot keep the sender waiting.
    pub fn send(&self, body: &impl Serialize) -> Result<()> {
        let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
        socket::send(self.0.as_raw_fd(), encode(body)?.as_bytes(), flags)?;
        Ok(())
    }

    /// Waits for one message, and returns it with the id that the kernel gives for its sender.
    /// Returns `None` if the peer has closed the connection.
    ///
    /// Fails with `EAGAIN` after `timeout`. A timeout of zero waits for ever.
    pub fn receive<T: DeserializeOwned>(&self, timeout: Duration) -> Result<Option<(T, Pid)>> {
        let timeout = TimeVal::new(timeout.as_secs() as _, timeout.subsec_micros() as _);
        socket::setsockopt(&self.0, sockopt::ReceiveTimeout, &timeout)?;

        // At the helper's end, the sender's credentials fill the control buffer. If a client
        // attaches descriptors, the kernel discards them and marks the buffer as cut short.
        let mut bytes = vec![0; MAX_PACKET_BYTES];
        let mut control = nix::cmsg_space!(UnixCredentials);
        let buffers = &mut [IoSliceMut::new(&mut bytes)];
        let flags = MsgFlags::MSG_CMSG_CLOEXEC;
        let packet = socket::recvmsg::<()>(self.0.as_raw_fd(), buffers, Some(&mut control), flags)?;
        let is_cut_short = packet.flags.contains(MsgFlags::MSG_TRUNC);
        ensure!(!is_cut_short, "a message is past the limit of 128 KiB");

        // Only the helper's end has `SO_PASSCRED` set. A client gets 0, which is no process's id.
        let sender = match packet.cmsgs().context("a message has descriptors")?.next() {
            Some(ControlMessageOwned::ScmCredentials(sender)) => Pid::from_raw(sender.pid()),
            _ => Pid::from_raw(0),
        };
        let length = packet.bytes;
        if length == 0 {
            return Ok(None);
        }
        Ok(Some((parse(&bytes[..length])?, sender)))
    }

    /// Tells the helper that the step is over, and waits a few seconds at most for the helper to
    /// remove the step's cgroups. Errors are ignored, since the step has already ended.
    pub fn finish(&self) {
        if self.send(&Request::Done).is_ok() {
            let _ = self.receive::<Reply>(REMOVAL_TIMEOUT);
        }
    }
}
