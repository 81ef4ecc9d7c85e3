//! The socket between a caller and the copy that `srun` starts on the caller's own node.
//!
//! The caller sends a [`Handover`] and then its descriptors. The copy answers with [`HOLDS`] once
//! the hold is its own, and at its end with [`ENDED`] and the step's exit status.

use std::io::{self, Read, Write};
use std::os::fd::{OwnedFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

use anyhow::{Context, Result, ensure};
use nix::sys::socket::{getsockopt, sockopt};
use nix::unistd::{Pid, geteuid};
use serde::{Deserialize, Serialize};
use steprun_ledger::Predecessor;
use steprun_plan::Plan;
use steprun_sys::descriptor;

pub(super) const HOLDS: u8 = b'H';
pub(super) const ENDED: u8 = b'E';

/// An admitted step.
#[derive(Serialize, Deserialize)]
pub struct Handover {
    pub plan: Plan,
    /// The name under which the caller and the copy share the step's hold in the ledger.
    pub launch: String,
    pub predecessor: Predecessor,
    /// The number that each of the descriptors which follow is to have in the copy.
    pub(super) descriptors: Vec<RawFd>,
}

impl Handover {
    pub fn new(plan: Plan, launch: String, predecessor: Predecessor) -> Self {
        Self { plan, launch, predecessor, descriptors: Vec::new() }
    }

    /// `sources` are the caller's own numbers for `self.descriptors`.
    pub(super) fn send(&self, mut socket: &UnixStream, sources: &[RawFd]) -> Result<()> {
        let text = serde_json::to_vec(self)?;
        socket.write_all(&text.len().to_ne_bytes())?;
        socket.write_all(&text)?;
        for &number in sources {
            descriptor::send(socket, number)?;
        }
        Ok(())
    }

    fn receive(mut socket: &UnixStream) -> Result<Self> {
        let mut length = [0; size_of::<usize>()];
        socket.read_exact(&mut length)?;
        let mut text = Vec::new();
        socket.take(usize::from_ne_bytes(length) as u64).read_to_end(&mut text)?;
        Ok(serde_json::from_slice(&text)?)
    }
}

pub(super) fn listen(name: &str) -> io::Result<UnixListener> {
    let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

/// The process at the other end. Anyone can reach an abstract socket, so it must be this user's.
pub(super) fn own_peer(socket: &UnixStream) -> Option<Pid> {
    let peer = getsockopt(socket, sockopt::PeerCredentials).ok()?;
    (peer.uid() == geteuid().as_raw() && peer.pid() > 0).then(|| Pid::from_raw(peer.pid()))
}

/// The copy's end of the socket.
pub struct Caller {
    socket: UnixStream,
    pub handover: Handover,
}

impl Caller {
    /// Receives the step, and makes the caller's descriptors this process's own.
    ///
    /// # Safety
    /// No value in this process may own a descriptor yet.
    #[expect(unsafe_code)]
    pub unsafe fn join(name: &str) -> Result<Self> {
        let socket = UnixStream::connect_addr(&SocketAddr::from_abstract_name(name)?)
            .context("cannot reach the steprun that called srun")?;
        ensure!(own_peer(&socket).is_some(), "the socket {name} is not this user's");
        let handover =
            Handover::receive(&socket).context("the steprun that called srun has ended")?;

        // Each descriptor is first put above all the numbers that are wanted, to be in the way of none.
        let least = handover.descriptors.iter().max().map_or(0, |highest| highest + 1);
        let socket = UnixStream::from(descriptor::move_up(OwnedFd::from(socket), least)?);
        for &number in &handover.descriptors {
            let received = descriptor::move_up(descriptor::receive(&socket)?, least)?;
            // SAFETY: only `socket` and `received` own descriptors, and theirs are above `number`.
            unsafe { descriptor::install(&received, number) }?;
        }
        Ok(Self { socket, handover })
    }

    /// Lets the caller give up its share of the hold.
    pub fn say_that_we_hold(&self) {
        self.say(&[HOLDS]);
    }

    pub fn say_status(&self, status: u8) {
        self.say(&[ENDED, status]);
    }

    /// Slurm kills a cancelled job's script, and with it the caller, while the tasks still have
    /// their grace time. So the caller's absence is no error.
    fn say(&self, message: &[u8]) {
        let _ = (&self.socket).write_all(message);
    }
}
