//! What steprun and root say to each other: one JSON object in each packet of a Unix socket.

pub mod client;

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

const VERSION: u32 = 1;
const MAX_PACKET_BYTES: usize = 128 << 10;

/// In this order. Each is about the process that sends it, and names no process, user or path.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Request {
    /// What can be had, by a step that may deny any of `devices`.
    Probe {
        wanted: Wanted,
        devices: Denied,
    },
    Create(CgroupSpec),
    /// Moves the sender into the step's cgroups: with 0 for all its tasks, with N for task filter N.
    Enter(usize),
    /// Root closes the channel when the cgroups are gone.
    Done,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    Offer(Offer),
    Created {
        step: CgroupPaths,
        may_swap: bool,
    },
    Entered,
    /// Root says no more after this.
    Refused(String),
}

#[derive(Serialize, Deserialize)]
struct Packet<T> {
    version: u32,
    body: Option<T>,
}

pub fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let Packet::<IgnoredAny> { version, .. } =
        serde_json::from_slice(bytes).context("a malformed message")?;
    ensure!(version == VERSION, "a message has version {version}, and its reader {VERSION}");
    serde_json::from_slice::<Packet<T>>(bytes)?.body.context("a message has no body")
}

pub fn encode(body: &impl Serialize) -> Result<String> {
    Ok(serde_json::to_string(&Packet { version: VERSION, body: Some(body) })?)
}

pub struct Channel(pub OwnedFd);

impl Channel {
    /// Never waits: a peer that does not read is an error.
    pub fn send(&self, body: &impl Serialize) -> Result<()> {
        let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
        Ok(socket::send(self.0.as_raw_fd(), encode(body)?.as_bytes(), flags).map(drop)?)
    }

    /// A message and, by the kernel's word, its sender. `None` if the peer has closed the channel.
    /// The error after `patience` is `EAGAIN`. Zero waits for ever.
    pub fn receive<T: DeserializeOwned>(&self, patience: Duration) -> Result<Option<(T, Pid)>> {
        let limit = TimeVal::new(patience.as_secs() as _, patience.subsec_micros() as _);
        socket::setsockopt(&self.0, sockopt::ReceiveTimeout, &limit)?;
        let (mut bytes, mut control) =
            (vec![0; MAX_PACKET_BYTES], nix::cmsg_space!(UnixCredentials));
        let buffers = &mut [IoSliceMut::new(&mut bytes)];
        let flags = MsgFlags::MSG_CMSG_CLOEXEC;
        let packet = socket::recvmsg::<()>(self.0.as_raw_fd(), buffers, Some(&mut control), flags)?;
        let is_cut = packet.flags.contains(MsgFlags::MSG_TRUNC);
        ensure!(!is_cut, "a message is past the limit of 128 KiB");
        let sender = match packet.cmsgs().context("a message has descriptors")?.next() {
            Some(ControlMessageOwned::ScmCredentials(sender)) => Pid::from_raw(sender.pid()),
            _ => Pid::from_raw(0),
        };
        let length = packet.bytes;
        (length > 0).then(|| Ok((parse(&bytes[..length])?, sender))).transpose()
    }

    /// Says that the step is over, and waits a while for its cgroups to go.
    pub fn finish(&self) {
        let _ =
            self.send(&Request::Done).and_then(|()| self.receive::<Reply>(Duration::from_secs(5)));
    }
}
