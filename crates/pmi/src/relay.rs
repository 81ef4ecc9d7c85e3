//! Lends the launcher's PMI socket to the program that a `--per-rank` steprun becomes.
//!
//! A launcher expects one `init` and one `finalize` on each socket, and steprun has already sent
//! the `init` to meet the other ranks. So the program gets a socket of ours. A small process
//! answers the program's `init`, and carries every other message to the launcher and back.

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

use super::Client;
use super::wire::{Message, Version};

const FAILURE: &str = "cannot pass the launcher's PMI socket on to the program";

/// The two ends of the program's socket.
pub struct Relay {
    ours: UnixStream,
    programs: UnixStream,
    /// Whether to send `finalize` on behalf of a program that ends without using the socket.
    finalizes: bool,
}

impl Relay {
    pub fn new(finalizes: bool) -> Result<Self> {
        let (ours, programs) = UnixStream::pair().context(FAILURE)?;
        Ok(Self { ours, programs, finalizes })
    }

    /// The value of `PMI_FD` for the program.
    pub fn descriptor(&self) -> RawFd {
        self.programs.as_raw_fd()
    }

    /// Starts the relay's process, and leaves the program's end open across `exec`.
    #[expect(unsafe_code)]
    pub fn start(self, launcher: Client) -> Result<()> {
        let kept = vec![self.ours.as_raw_fd(), launcher.descriptor()];
        let relay = || carry(&self.ours, launcher, self.finalizes).is_err().into();
        // By two forks, so that the program has no child that it did not start.
        // SAFETY: this process has one thread, and so has its child. They use only `kept`.
        let middle = unsafe {
            fork::spawn(kept.clone(), || {
                (detach().is_err() || fork::spawn(kept, relay).is_err()).into()
            })
        };
        let end = process::reap(middle.context(FAILURE)?).ok().flatten().map(|reaped| reaped.end);
        // There is no status if the launcher left SIGCHLD ignored.
        ensure!(matches!(end, None | Some(End::Exited(0))), FAILURE);
        fcntl(&self.programs, FcntlArg::F_SETFD(FdFlag::empty())).context(FAILURE)?;
        let _ = self.programs.into_raw_fd();
        Ok(())
    }
}

/// The launcher signals the rank's process group, and waits for the rank's streams to close.
fn detach() -> Result<()> {
    setsid()?;
    chdir("/")?;
    prctl::set_name(c"steprun-pmi")?;
    Ok(fork::silence()?)
}

/// Returns once the program or the launcher has closed its socket.
fn carry(mut program: &UnixStream, launcher: Client, finalizes: bool) -> Result<()> {
    let mut input = Vec::new();
    let first_request = loop {
        if let Some(request) = Message::take(&mut input).map_err(anyhow::Error::msg)? {
            break request;
        }
        let mut bytes = [0; 256];
        let count = program.read(&mut bytes)?;
        if count == 0 {
            // The program does not use MPI.
            return if finalizes { launcher.finalize() } else { Ok(()) };
        }
        input.extend(&bytes[..count]);
    };

    let reply = Message::new(Version::One, "response_to_init");
    let reply = reply.with("pmi_version", "1").with("pmi_subversion", "1");
    if first_request.text("pmi_version") != Some("1") {
        // The launcher speaks PMI-1 on this socket by now, so the program's MPI_Init must fail.
        let remedy = "for_PMI-2_under_steprun_export_MASTER_ADDR_and_MASTER_PORT";
        return Ok(program.write_all(&reply.with("rc", "-1").with("msg", remedy).encode())?);
    }
    program.write_all(&reply.with("rc", "0").encode())?;

    let launcher = &launcher.into_socket();
    loop {
        let mut sockets = [program, launcher].map(|it| PollFd::new(it.as_fd(), PollFlags::POLLIN));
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
