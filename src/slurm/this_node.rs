//! The caller of a step on this node alone: it has `srun` start a copy, hands the admitted step to
//! that copy, and passes signals on to it until `srun` has ended.
//!
//! The step overlaps all others as far as Slurm knows, because the ledger keeps steps apart.

use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::{Context, Result};
use nix::poll::{PollFd, PollFlags};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::termios::{SetArg, tcgetattr, tcsetattr};
use nix::unistd::Pid;
use steprun_ledger::Ticket;
use steprun_plan::Plan;
use steprun_plan::policy::DeviceScope;
use steprun_sys::{descriptor, process};

use super::call::SrunCall;
use super::gpus::{self, GpuRequest, Mask};
use super::handover::{self, ENDED, HOLDS, Handover};
use super::limits;
use crate::exec::launch::streams::{copy_of, pipe};
use crate::exec::relay;
use crate::exec::relay::input::Feeder;
use crate::exec::supervise::signals::{self, Signals};
use crate::exit;
use crate::multinode::outer::SrunHandoff;
use crate::spec::StepSpec;
use crate::spec::targets::{Target, Targets};
use crate::step::confine::{Confiner, SlurmLimits};
use crate::step::facts::Facts;

/// How long the relay of a terminal's input gets to put back the lines that no task has read.
const FEEDER_PATIENCE: Duration = Duration::from_secs(1);

/// What Slurm can enforce for any step on this node.
pub fn limits(facts: &Facts, confiner: &Confiner) -> SlurmLimits {
    SlurmLimits {
        devices: gpus::can_mask(facts) && limits::denies_other_gpus(facts),
        memory: limits::limits_memory(confiner),
    }
}

/// A name that no other step on this host has, for the step's socket and its shared hold.
pub fn launch_name() -> String {
    let now = UNIX_EPOCH.elapsed().unwrap_or_default();
    format!("steprun-{}-{}", std::process::id(), now.as_nanos())
}

/// The call that gets Slurm to enforce its part of `plan`.
pub fn call(spec: &StepSpec, facts: &Facts, confiner: &Confiner, plan: &Plan) -> Result<SrunCall> {
    let mut call = SrunCall::new(spec, facts, vec![plan.tasks.len()]);
    call.handoff.limits = confiner.by_slurm;
    // Tasks are not to take the step for one of several nodes, or see the mask below.
    for name in [SrunHandoff::VARIABLE, "SLURMD_TRES_BIND"] {
        call.handoff.variables.push((name.into(), None));
    }
    let host = facts.allocation.slurm.as_ref().map_or("", |job| &job.node_name);
    call.share_node(host);
    // The copy reads the caller's own standard input.
    call.add("--input=none");
    if let Some(limit) = plan.memory.filter(|_| facts.config.confine.memory) {
        call.ask_for_memory(limit);
    }

    let of_job = gpus::count_of_job(facts);
    let may_deny = facts.config.confine.devices != DeviceScope::None;
    let is_filtered_by_slurm =
        plan.confinement.devices == DeviceScope::Step && confiner.offer.devices.is_err();
    if plan.gpus.is_empty() && of_job > 0 && may_deny {
        call.add("--ntasks=1");
        call.ask_for_gpus(&GpuRequest::None);
    } else if plan.gpus.len() < of_job && is_filtered_by_slurm {
        // A count would give every overlapping step the job's first GPUs, so the step's own are
        // named by a mask. Slurm ignores the mask of a node's only task, so it is asked for a
        // second, which ends at once.
        let mask = Mask::of(plan, facts);
        call.add("--ntasks=2");
        call.add("--overcommit");
        call.ask_for_gpus(&match GpuRequest::all_here(facts)? {
            GpuRequest::AsTheJob => GpuRequest::OnEachNode(format!("gpu:{of_job}")),
            request => request,
        });
        call.add(format!("--tres-bind=gres/gpu:mask_gpu:{:#x}", mask.bits));
        // Under a mask, Slurm counts this variable from 0 and not in the node's numbers.
        call.handoff.variables.push(("SLURM_STEP_GPUS".into(), Some(mask.ids)));
    } else {
        call.add("--ntasks=1");
        call.ask_for_gpus(&GpuRequest::all_here(facts)?);
    }
    Ok(call)
}

pub enum Outcome {
    /// With the status for the shell.
    Ended(u8),
    /// `srun` ended before any copy had the step, so no task has started.
    NotStarted,
    /// The copy has said why it cannot take the step, and ended. No task has started.
    Declined,
}

/// Runs the step that `handover` describes. `ticket` is given up once the copy has the hold.
pub fn run(
    spec: &StepSpec,
    targets: &Targets,
    mut call: SrunCall,
    ticket: &mut Option<Ticket>,
    handover: &mut Handover,
) -> Result<Outcome> {
    let listener = handover::listen(&handover.launch);
    let listener = listener.context("cannot make a socket for srun's task")?;
    call.handoff.caller = Some(handover.launch.clone());
    let signals = Signals::block()?;
    let srun = start(call.command(spec)?).context("cannot run srun\nadd --local")?;

    let (socket, copy) = match wait_for_copy(&listener, srun, &signals)? {
        Arrival::Copy(socket, copy) => (socket, copy),
        // A signal has ended the Slurm step, as `scancel` does, so it must not start in another way.
        Arrival::SrunEnded(status) if status > exit::for_signal(0) => {
            return Ok(Outcome::Ended(status));
        }
        Arrival::SrunEnded(_) => {
            // A signal that has come meanwhile, as when the job is cancelled, now ends this process.
            signals.original_mask.thread_set_mask()?;
            return Ok(Outcome::NotStarted);
        }
        Arrival::Interrupted(signal) => {
            drop(listener);
            *ticket = None;
            process::signal(srun, libc::SIGTERM);
            process::reap(srun)?;
            signals.die_if_interrupted();
            return Ok(Outcome::Ended(exit::for_signal(signal)));
        }
    };
    drop(listener);

    let terminal_mode = tcgetattr(io::stdin()).ok().filter(|_| spec.task.pty);
    let typed_input = relay_terminal(spec, targets)?;
    handover.descriptors = descriptor::passed_on()?;
    // That of `--status-fd` has been marked to close on exec, so that no task inherits it.
    handover.descriptors.extend(spec.inputs.status_fd.filter(|&it| it > libc::STDERR_FILENO));
    let mut sources = handover.descriptors.clone();
    if let Some(input) = &typed_input {
        replace_stdin(&mut sources, input.reader.as_raw_fd());
    }
    // A copy that cannot take the step says why, and ends.
    let _ = handover.send(&socket, &sources);
    let feeder = typed_input.map(|input| input.feeder);

    let ending = supervise(&socket, copy, srun, ticket, &signals)?;
    if let Some(feeder) = feeder {
        wait_for_feeder(feeder, &signals)?;
    }
    // A copy that was killed has left the terminal in raw mode.
    if let (Some(mode), None) = (terminal_mode, ending.of_copy) {
        let _ = tcsetattr(io::stdin(), SetArg::TCSANOW, &mode);
    }
    // srun has a status of its own for a step in which the kernel killed anything for memory.
    let status = ending.of_copy.unwrap_or(ending.of_srun);
    if ticket.is_some() && status == exit::REFUSED && signals.end_origin().is_none() {
        signals.original_mask.thread_set_mask()?;
        return Ok(Outcome::Declined);
    }
    *ticket = None;
    if status == exit::for_signal(libc::SIGINT) {
        signals.die_if_interrupted();
    }
    Ok(Outcome::Ended(status))
}

/// `srun` answers `SIGINT` and `SIGTERM` by killing its step, so it gets a process group of its
/// own, which the terminal and `scancel --full` do not signal. When `srun` itself is killed, Slurm
/// kills the step, so it dies with the caller.
#[expect(unsafe_code)]
pub fn tie_to_caller(srun: &mut Command) {
    srun.process_group(0);
    // SAFETY: the closure makes two system calls, and allocates nothing.
    unsafe {
        srun.pre_exec(|| {
            prctl::set_pdeathsig(Signal::SIGKILL)?;
            Ok(SigSet::from(Signal::SIGTTOU).thread_set_mask()?)
        })
    };
}

fn start(mut srun: Command) -> io::Result<Pid> {
    tie_to_caller(&mut srun);
    Ok(Pid::from_raw(srun.stdin(Stdio::null()).spawn()?.id() as i32))
}

enum Arrival {
    Copy(UnixStream, Pid),
    /// With this status.
    SrunEnded(u8),
    /// This signal asked the step to end.
    Interrupted(i32),
}

fn wait_for_copy(listener: &UnixListener, srun: Pid, signals: &Signals) -> Result<Arrival> {
    loop {
        match signals.wait(Some(PollFd::new(listener.as_fd(), PollFlags::POLLIN)), None)? {
            Some(libc::SIGCHLD) => {
                if let Some(reaped) = process::reap_if_ended(srun)? {
                    return Ok(Arrival::SrunEnded(exit::for_end(reaped.end)));
                }
            }
            Some(libc::SIGTSTP) => signals::suspend(),
            Some(signal) if signals::asks_to_end(signal) => {
                return Ok(Arrival::Interrupted(signal));
            }
            _ => {}
        }
        if let Ok((socket, _)) = listener.accept()
            && let Some(copy) = handover::own_peer(&socket)
        {
            return Ok(Arrival::Copy(socket, copy));
        }
    }
}

struct TypedInput {
    feeder: Pid,
    reader: OwnedFd,
}

/// The copy is outside the terminal's session, so it could read the terminal even while the step is
/// a background job. A child of the caller, which job control applies to, reads it into a pipe.
#[expect(unsafe_code)]
fn relay_terminal(spec: &StepSpec, targets: &Targets) -> Result<Option<TypedInput>> {
    let reads_stdin = matches!(targets.input, Target::All | Target::Only(_));
    if !reads_stdin || spec.task.pty || !io::stdin().is_terminal() {
        return Ok(None);
    }
    let (reader, writer): (File, File) = pipe()?;
    let mut feeder = Feeder::new(copy_of(io::stdin())?)?;
    feeder.add(0, writer)?;
    let logger = spec.logger();
    // SAFETY: these are all the descriptors that the feeder has.
    let feeder = unsafe { relay::spawn(logger, feeder.descriptors(), || feeder.run(logger)) }?;
    Ok(Some(TypedInput { feeder, reader: reader.into() }))
}

fn replace_stdin(sources: &mut [RawFd], replacement: RawFd) {
    for number in sources {
        if *number == libc::STDIN_FILENO {
            *number = replacement;
        }
    }
}

fn wait_for_feeder(feeder: Pid, signals: &Signals) -> Result<()> {
    let deadline = Instant::now() + FEEDER_PATIENCE;
    while process::reap_if_ended(feeder)?.is_none() && Instant::now() < deadline {
        signals.wait(None, Some(deadline))?;
    }
    Ok(())
}

struct Ending {
    /// `None` if the copy was killed.
    of_copy: Option<u8>,
    of_srun: u8,
}

/// Passes signals on to the copy, and returns when `srun` has ended.
fn supervise(
    mut socket: &UnixStream,
    copy: Pid,
    srun: Pid,
    ticket: &mut Option<Ticket>,
    signals: &Signals,
) -> Result<Ending> {
    socket.set_nonblocking(true)?;
    let mut heard = Vec::new();
    let mut is_open = true;
    loop {
        let news = is_open.then(|| PollFd::new(socket.as_fd(), PollFlags::POLLIN));
        let signal = signals.wait(news, None)?;
        let srun_end = process::reap_if_ended(srun)?;
        match socket.read_to_end(&mut heard) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            _ => is_open = false,
        }
        if heard.first() == Some(&HOLDS) {
            *ticket = None;
        }
        let of_copy = match heard[..] {
            [ENDED, status] | [HOLDS, ENDED, status] => Some(status),
            _ => None,
        };
        if let Some(srun) = srun_end {
            return Ok(Ending { of_copy, of_srun: exit::for_end(srun.end) });
        }
        // Once the copy has ended, its process id may be another's.
        let copy_lives = is_open && of_copy.is_none();
        match signal {
            None | Some(libc::SIGCHLD) => {}
            // The copy does not inherit our choice to ignore a signal, as under `nohup`.
            Some(signal) if process::is_ignored(signal) => {}
            Some(signal) if copy_lives => signals.forward(copy, signal),
            Some(signal) if signals::asks_to_end(signal) => process::signal(srun, libc::SIGTERM),
            Some(_) => {}
        }
        if signal == Some(libc::SIGTSTP) {
            signals::suspend();
        }
    }
}
