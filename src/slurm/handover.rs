//! The socket over which a steprun hands an admitted step to the second steprun that it has `srun`
//! start on the same node.
//!
//! The first sends a [`Handover`] and then its descriptors. The second answers with [`HOLDS`] once
//! it has taken over the step's resources in the ledger, and finally with [`ENDED`] and the exit
//! status.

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

/// The byte by which the steprun that `srun` started says that it now holds the step's resources in
/// the ledger.
pub(super) const HOLDS: u8 = b'H';
/// The byte by which the steprun that `srun` started says that the step has ended. The next byte is
/// the exit status.
pub(super) const ENDED: u8 = b'E';

/// A step that one steprun has planned and admitted, as it is sent to the steprun that `srun`
/// starts to run it.
#[derive(Serialize, Deserialize)]
pub struct Handover {
    pub plan: Plan,
    /// The name under which the step's resources are reserved in the ledger, both for the steprun
    /// that called `srun` and for the steprun that `srun` starts.
    pub launch: String,
    pub predecessor: Predecessor,
    /// The descriptor number that the steprun that `srun` starts must give each of the descriptors
    /// that are sent after this message.
    pub(super) descriptors: Vec<RawFd>,
}

impl Handover {
    pub fn new(plan: Plan, launch: String, predecessor: Predecessor) -> Self {
        Self { plan, launch, predecessor, descriptors: Vec::new() }
    }

    /// Sends the step and then the descriptors `sources`, which become `self.descriptors` in the
    /// receiving steprun.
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

/// Returns the process at the other end of the socket, if that process is this user's. Any user can
/// connect to an abstract socket.
pub(super) fn own_peer(socket: &UnixStream) -> Option<Pid> {
    let peer = getsockopt(socket, sockopt::PeerCredentials).ok()?;
    if peer.uid() != geteuid().as_raw() || peer.pid() <= 0 {
        return None;
    }
    Some(Pid::from_raw(peer.pid()))
}

/// The connection from a steprun that `srun` started to the steprun that called `srun`, and the
/// step that came over that connection.
pub struct Caller {
    socket: UnixStream,
    pub handover: Handover,
}

impl Caller {
    /// Receives the step from the steprun that called `srun`, and makes that steprun's descriptors
    /// this process's own.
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

        // Each received descriptor is first moved above all the wanted numbers, so that installing
        // one descriptor cannot close another.
        let least = handover.descriptors.iter().max().map_or(0, |highest| highest + 1);
        let socket = UnixStream::from(descriptor::move_up(OwnedFd::from(socket), least)?);
        for &number in &handover.descriptors {
            let received = descriptor::move_up(descriptor::receive(&socket)?, least)?;
            // SAFETY: only `socket` and `received` own descriptors, and theirs are above `number`.
            unsafe { descriptor::install(&received, number) }?;
        }
        Ok(Self { socket, handover })
    }

    /// Tells the steprun that called `srun` that this process now holds the step's resources, so
    /// that the other can let go of them.
    pub fn say_that_we_hold(&self) {
        self.say(&[HOLDS]);
    }

    pub fn say_status(&self, status: u8) {
        self.say(&[ENDED, status]);
    }

    /// Writes to the steprun that called `srun`, and ignores a failure. When a job is cancelled,
    /// Slurm kills its script and so that steprun, while the tasks still have their grace time.
    fn say(&self, message: &[u8]) {
        let _ = (&self.socket).write_all(message);
    }
}
