//! The keeper process starts a step's tasks and supervises them. It is a fork of the launcher, the
//! steprun that the user started.
//!
//! With two processes, a step survives the `SIGKILL` of either one for long enough to end its tasks.
//! The keeper ends by `_exit`, so it never runs the code that follows the fork in the launcher.

mod account;
mod all_nodes;
mod hooks;
mod last_report;
mod outsider_alarm;
mod spawner;
mod start;
mod tasks;

use anyhow::{Result, ensure};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{Pid, getppid, setpgid};
use steprun_ledger::Invocation;
use steprun_sys::process;

pub use self::account::MemoryWarning;
use super::AdmittedStep;
use super::relay::terminal::RawMode;
use super::supervise::descendants::Descendants;
use super::supervise::signals::{CANCEL, Signals};
use crate::containers::Containers;
use crate::exit;
use crate::step::confine::Confined;

/// What steprun sets up before it forks the keeper process, which supervises the tasks and inherits
/// a copy of this value.
///
/// Each field undoes its work when it is dropped, in this order: the terminal is restored, the
/// step's last processes are killed, and then the step's cgroups are removed.
pub(super) struct Prepared<'a> {
    /// The user's terminal, which `--pty` has put in raw mode.
    pub terminal: Option<RawMode>,
    /// A value that, when it is dropped, kills the descendants of the steprun that the user
    /// started. `None` in a sweep, where those descendants belong to many steps.
    pub descendants: Option<Descendants<'a>>,
    pub cgroups: Confined,
    pub launcher: Pid,
    /// The process group of the steprun that the user started, which the user's shell knows as a
    /// job.
    pub launcher_group: Pid,
}

/// What the keeper process, which supervises the tasks, has inherited from its parent steprun. The
/// code that starts the tasks borrows these values.
#[derive(Clone, Copy)]
struct KeeperContext<'a> {
    pub signals: &'a Signals,
    pub cgroups: &'a Confined,
    /// The containers that the step's command starts, if it is `docker run` or the like.
    pub containers: Option<&'a Containers>,
    /// The user's terminal, which `--pty` has put in raw mode.
    pub terminal: Option<&'a RawMode>,
    pub launcher: Pid,
    /// The process group of the steprun that the user started, which the user's shell knows as a
    /// job.
    pub launcher_group: Pid,
    /// How steprun was called, noted before this process enters the directory of `--chdir`.
    pub invocation: Option<&'a Invocation>,
}

/// The main function of the keeper process, which supervises the tasks and exits with the step's
/// status.
///
/// The arguments are copies, made by the fork, of the parent steprun's values. The keeper restores
/// the terminal and releases the step's resources before it exits, because its parent may have been
/// killed or stopped.
pub(super) fn run(
    admitted: AdmittedStep<'_>,
    prepared: Prepared<'_>,
    containers: Option<Containers>,
    signals: &Signals,
) -> ! {
    let step = admitted.step;
    let Prepared { terminal, descendants: of_launcher, cgroups, launcher, launcher_group } =
        prepared;
    // `of_launcher` is the parent process's means of killing its descendants, and must not be
    // dropped in this fork. This process makes another such value for its own children.
    std::mem::forget(of_launcher);
    let invocation = Invocation::of_this_process();
    let context = KeeperContext {
        signals,
        cgroups: &cgroups,
        containers: containers.as_ref(),
        terminal: terminal.as_ref(),
        launcher,
        launcher_group,
        invocation: invocation.as_ref(),
    };
    let outcome = run_tasks(&admitted, context);

    drop(terminal);
    let status = match outcome {
        Ok(status) => status,
        Err(error) => {
            step.logger.error(&error);
            step.observer.error(&error);
            exit::for_error(&error)
        }
    };
    cgroups.leave_to_launcher();
    if containers.is_some() && getppid() == launcher {
        // The steprun that forked this process is alive. It will end the containers and only then
        // release the step's resources, so they must not be released here.
        std::mem::forget(admitted.ticket);
        drop(admitted.peers);
    } else {
        admitted.end_hold(containers);
    }
    // Report the cancellation to the program that follows the step. This process's parent does so
    // as well, because the signal may have reached only one of the two processes.
    if signals.end_origin().is_some() {
        step.observer.cancelled();
    }
    process::exit_now(status)
}

/// Makes this process the keeper, which supervises the step's tasks, and runs those tasks. No
/// process of the step is left when it returns.
fn run_tasks(admitted: &AdmittedStep<'_>, context: KeeperContext<'_>) -> Result<u8> {
    let _descendants = Descendants::adopt(context.signals, admitted.messages())?;
    // With a process group and a name of its own, the process that supervises the tasks survives
    // `kill -9 %1` and `pkill -9 steprun`, which would otherwise kill it together with the steprun
    // that the user started.
    setpgid(Pid::from_raw(0), Pid::from_raw(0))?;
    prctl::set_name(c"stepkeeper")?;
    prctl::set_pdeathsig(Signal::SIGCHLD)?;
    ensure!(getppid() == context.launcher, "the launcher was killed");
    // This process enters the step's cgroups before it opens the tasks' files, so that
    // `-i /dev/nvidia3` is no way past the device filter.
    context.cgroups.move_keeper(None)?;
    tasks::run(admitted, context)
}

/// Runs `work`, which may block on a named pipe or a file server. Only a fatal signal ends a wait
/// for a file server, so while `work` runs, this process is killed if its parent, `launcher`, dies
/// or sends it the `CANCEL` signal.
fn cancellable<T>(launcher: Pid, work: impl FnOnce() -> Result<T>) -> Result<T> {
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    ensure!(getppid() == launcher, "the launcher was killed");
    SigSet::from(CANCEL).thread_unblock()?;
    let result = work();
    SigSet::from(CANCEL).thread_block()?;
    prctl::set_pdeathsig(Signal::SIGCHLD)?;
    result
}
