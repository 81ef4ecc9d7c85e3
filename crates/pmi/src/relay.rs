//! Passes the PMI service of an outer launcher, such as `srun`, on to the program that
//! `steprun --per-rank` execs.
//!
//! A launcher expects one `init` and one `finalize` on each socket, and steprun has already sent
//! the `init` to meet the other ranks. So the program gets a new socket. A small process answers
//! the program's `init`, and carries every other message to the launcher and back.

use std::io::{Read, Write};
use std::os::fd::{AsFd, AsRawFd, IntoRawFd, RawFd};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, ensure};
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::prctl;
use nix::unistd::{chdir, setsid};
use steprun_sys::fork;
use steprun_sys::process::{self, End};

use crate::Client;
use crate::wire::{Message, Version};

const FAILURE: &str = "cannot pass the launcher's PMI socket on to the program";

/// A PMI socket for the program that steprun is about to exec. The process that relays the socket
/// to `srun` or `mpiexec` has not been started yet.
pub struct Relay {
    relays_end: UnixStream,
    programs_end: UnixStream,
    /// Whether to send PMI's `finalize` on behalf of a user's program that ends without using its
    /// PMI socket.
    finalizes: bool,
}

impl Relay {
    pub fn new(finalizes: bool) -> Result<Self> {
        let (relays_end, programs_end) = UnixStream::pair().context(FAILURE)?;
        Ok(Self { relays_end, programs_end, finalizes })
    }

    /// Returns the value of `PMI_FD` for the program that steprun is about to exec.
    pub fn descriptor(&self) -> RawFd {
        self.programs_end.as_raw_fd()
    }

    /// Starts the process that relays PMI messages between `launcher` and the program that steprun
    /// is about to exec. The program's end of its socket is left open across that `exec`.
    #[expect(unsafe_code)]
    pub fn start(self, launcher: Client) -> Result<()> {
        let kept = vec![self.relays_end.as_raw_fd(), launcher.descriptor()];

        // The process that relays PMI is forked by a middle process that exits at once. This
        // process goes on to exec the user's program, which must not find a child that it did not
        // start.
        // SAFETY: this process and the middle process each have one thread. Both children use only
        // the descriptors in `kept`.
        let middle = unsafe {
            fork::spawn(kept.clone(), || {
                if detach().is_err() {
                    return 1;
                }
                let relay = fork::spawn(kept, || {
                    let outcome = carry(&self.relays_end, launcher, self.finalizes);
                    if outcome.is_ok() { 0 } else { 1 }
                });
                if relay.is_ok() { 0 } else { 1 }
            })
        };
        let end = process::reap(middle.context(FAILURE)?).ok().flatten().map(|reaped| reaped.end);
        // The short-lived child that forks the PMI relay process leaves no exit status if `srun` or
        // `mpiexec` has set SIGCHLD to be ignored.
        ensure!(matches!(end, None | Some(End::Exited(0))), FAILURE);

        // The user program's end of the PMI socket must stay open, and must survive the exec.
        fcntl(&self.programs_end, FcntlArg::F_SETFD(FdFlag::empty())).context(FAILURE)?;
        let _ = self.programs_end.into_raw_fd();
        Ok(())
    }
}

/// Detaches this process from the user program's process group and standard streams. `srun` or
/// `mpiexec` sends signals to that group, and waits for those streams to close.
fn detach() -> Result<()> {
    setsid()?;
    chdir("/")?;
    prctl::set_name(c"steprun-pmi")?;
    Ok(fork::silence()?)
}

/// Answers the user program's PMI `init`, and then copies bytes between the program and `srun` or
/// `mpiexec`. Returns once either has closed its socket.
fn carry(mut program: &UnixStream, launcher: Client, finalizes: bool) -> Result<()> {
    let mut input = Vec::new();
    let first_request = loop {
        if let Some(request) = Message::take(&mut input).map_err(anyhow::Error::msg)? {
            break request;
        }
        let mut bytes = [0; 256];
        let count = program.read(&mut bytes)?;
        if count == 0 {
            // The program has ended without using MPI.
            return if finalizes { launcher.finalize() } else { Ok(()) };
        }
        input.extend(&bytes[..count]);
    };

    let reply = Message::new(Version::One, "response_to_init");
    let reply = reply.with("pmi_version", "1").with("pmi_subversion", "1");
    if first_request.text("pmi_version") != Some("1") {
        // The program wants PMI-2, but steprun has already chosen PMI-1 on its socket to `srun` or
        // `mpiexec`. The program's `MPI_Init` must fail, with a message that has no spaces.
        let remedy = "for_PMI-2_under_steprun_export_MASTER_ADDR_and_MASTER_PORT";
        return Ok(program.write_all(&reply.with("rc", "-1").with("msg", remedy).encode())?);
    }
    program.write_all(&reply.with("rc", "0").encode())?;

    let launcher = &launcher.into_socket();
    loop {
        let mut sockets =
            [program, launcher].map(|socket| PollFd::new(socket.as_fd(), PollFlags::POLLIN));
        poll(&mut sockets, PollTimeout::NONE)?;
        let (mut from, mut to) =
            if sockets[0].any() == Some(true) { (program, launcher) } else { (launcher, program) };
        let mut bytes = [0; 4096];
        let count = from.read(&mut bytes)?;
        if count == 0 {
            return Ok(());
        }
        to.write_all(&bytes[..count])?;
    }
}
