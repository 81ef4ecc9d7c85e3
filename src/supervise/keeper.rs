//! The keeper: a fork of the launcher that starts and supervises the tasks in its stead.
//!
//! Each of the two outlives a `SIGKILL` of the other, ends the tasks, and only then lets go of
//! the hold and the cgroups. Meanwhile the launcher only passes signals on.

use anyhow::{Result, bail, ensure};
use nix::sys::prctl;
use nix::sys::signal::Signal;
use nix::unistd::{Pid, getpid, getppid, getsid, setpgid};

use super::signals::{self, Signals};
use crate::relay::terminal::RawMode;
use crate::sys::process::{self, End};

/// In the keeper. Comes after any change of user, which would undo it.
pub fn take_post(launcher: Pid) -> Result<()> {
    // Out of reach of `kill -9 %1` and `pkill -9 steprun`, which would take both of us.
    if getsid(None)? != getpid() {
        setpgid(Pid::from_raw(0), Pid::from_raw(0))?;
    }
    prctl::set_name(c"stepkeeper")?;
    prctl::set_pdeathsig(Signal::SIGCHLD)?;
    ensure!(getppid() == launcher, "the launcher was killed");
    Ok(())
}

/// In the launcher. Returns the keeper's exit status.
pub fn attend(keeper: Pid, signals: &Signals, terminal: Option<&RawMode>) -> Result<u8> {
    loop {
        match signals.wait(None, None)? {
            None => {}
            Some(libc::SIGCHLD) => match process::reap_if_ended(keeper)?.map(|reaped| reaped.end) {
                None => {}
                Some(End::Exited(status)) => return Ok(status),
                Some(End::Killed(signal)) => {
                    bail!(
                        "the step's keeper was killed by {}, so its tasks were ended",
                        signals::name(signal)
                    )
                }
            },
            Some(libc::SIGTSTP) => {
                process::signal(keeper, libc::SIGTSTP);
                terminal.inspect(|terminal| terminal.leave());
                signals::suspend();
                terminal.inspect(|terminal| terminal.enter());
            }
            Some(signal) => process::signal(keeper, signal),
        }
    }
}
