//! Starts a step on this node as a Slurm step. This process has `srun` start a second steprun,
//! hands the admitted step to it, and passes signals on until `srun` has ended.
//!
//! The Slurm step is started with `--overlap`, because steprun's ledger already keeps steps apart.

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
use steprun_plan::message::Refusal;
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

/// How long the process that relays a terminal's input is given, at the step's end, to put back the
/// lines that no task has read.
const FEEDER_PATIENCE: Duration = Duration::from_secs(1);

/// Returns the limits that Slurm can enforce on a step on this node.
pub fn limits(facts: &Facts, confiner: &Confiner) -> SlurmLimits {
    SlurmLimits {
        devices: gpus::can_mask(facts) && limits::denies_other_gpus(facts),
        memory: limits::limits_memory(confiner),
    }
}

/// Returns a name that no other step on this host has. It names the socket to the steprun that
/// `srun` starts, and the ledger entry that this process shares with that steprun.
pub fn launch_name() -> String {
    let now = UNIX_EPOCH.elapsed().unwrap_or_default();
    format!("steprun-{}-{}", std::process::id(), now.as_nanos())
}

/// Builds the call of `srun` under which Slurm enforces as much of `plan` as it can.
pub fn call(spec: &StepSpec, facts: &Facts, confiner: &Confiner, plan: &Plan) -> SrunCall {
    let mut call = SrunCall::new(spec, facts, vec![plan.tasks.len()]);
    call.handoff.limits = confiner.by_slurm;
    // The tasks must not inherit these variables. They would make a task think that the step has
    // several nodes, or show it the GPU mask that steprun gives `srun`.
    for name in [SrunHandoff::VARIABLE, "SLURMD_TRES_BIND"] {
        call.handoff.variables.push((name.into(), None));
    }
    let host = facts.allocation.slurm.as_ref().map_or("", |job| &job.node_name);
    call.share_node(host);
    // The steprun that `srun` starts is handed this process's own standard input, so `srun` must
    // not read from it.
    call.add("--input=none");
    if facts.config.confine.memory
        && let Some(limit) = plan.memory
    {
        call.ask_for_memory(limit);
    }

    let of_job = gpus::count_of_job(facts);
    let is_filtered_by_slurm =
        plan.confinement.devices == DeviceScope::Step && confiner.offer.devices.is_err();
    if GpuRequest::should_be_none(plan, facts) {
        call.add("--ntasks=1");
        call.ask_for_gpus(GpuRequest::None);
    } else if plan.gpus.len() < of_job && is_filtered_by_slurm {
        // Asking `srun` for a count of GPUs would give every overlapping step the job's first GPUs,
        // so the step asks for all the GPUs and selects its own with a mask. Slurm ignores the mask
        // if a node has only one task, so a second task is started, which exits at once.
        let mask = Mask::of(plan, facts);
        call.add("--ntasks=2");
        call.add("--overcommit");
        call.ask_for_gpus(GpuRequest::all_here_for_mask(facts));
        call.add(format!("--tres-bind=gres/gpu:mask_gpu:{:#x}", mask.bits));
        // Under a `mask_gpu` binding, Slurm numbers the GPUs in SLURM_STEP_GPUS from 0. The tasks
        // should see the node's numbers.
        call.handoff.variables.push(("SLURM_STEP_GPUS".into(), Some(mask.ids)));
    } else {
        call.add("--ntasks=1");
        call.ask_for_gpus(GpuRequest::all_here(facts));
    }
    call
}

/// How an attempt to run a step through `srun` ended.
pub enum SrunOutcome {
    /// The step ran or was cancelled, and steprun should exit with this status.
    Ended(u8),
    /// `srun` ended before the steprun that it starts had taken the step, so no task has started.
    NotStarted,
    /// The steprun that `srun` started has printed why it cannot take the step, and has ended. No
    /// task has started.
    Declined,
}

/// Runs the step that `handover` describes through `srun`, and waits for its end. `ticket` keeps
/// the step's resources reserved, and is dropped once the steprun that `srun` starts has taken them
/// over.
pub fn run(
    spec: &StepSpec,
    targets: &Targets,
    mut call: SrunCall,
    ticket: &mut Option<Ticket>,
    handover: &mut Handover,
) -> Result<SrunOutcome> {
    let listener = handover::listen(&handover.launch);
    let listener = listener.context("cannot make a socket for srun's task")?;
    call.handoff.caller = Some(handover.launch.clone());
    let signals = Signals::block()?;
    let srun = start(call.command(spec)?).map_err(|error| {
        Refusal::cannot_start(format!("cannot run srun: {error}")).remedy("add --local")
    })?;

    let (socket, copy) = match wait_for_copy(&listener, srun, &signals)? {
        Arrival::Copy(socket, copy) => (socket, copy),
        // A signal has ended the Slurm step, as after `scancel`. The step must not be tried again
        // without `srun`.
        Arrival::SrunEnded(status) if status > exit::for_signal(0) => {
            return Ok(SrunOutcome::Ended(status));
        }
        Arrival::SrunEnded(_) => {
            // Signals are unblocked, so that one which came meanwhile, as when the job is
            // cancelled, ends this process.
            signals.original_mask.thread_set_mask()?;
            return Ok(SrunOutcome::NotStarted);
        }
        Arrival::Interrupted(signal) => {
            drop(listener);
            *ticket = None;
            process::signal(srun, libc::SIGTERM);
            process::reap(srun)?;
            signals.die_if_interrupted();
            return Ok(SrunOutcome::Ended(exit::for_signal(signal)));
        }
    };
    drop(listener);

    let terminal_mode = if spec.task.pty { tcgetattr(io::stdin()).ok() } else { None };
    let typed_input = relay_terminal(spec, targets)?;
    handover.descriptors = descriptor::passed_on()?;
    // The descriptor of `--status-fd` is added separately to the descriptors that are handed over,
    // since it has been marked close-on-exec to keep it from the tasks.
    handover.descriptors.extend(spec.inputs.status_fd.filter(|&it| it > libc::STDERR_FILENO));
    let mut sources = handover.descriptors.clone();
    if let Some(input) = &typed_input {
        replace_stdin(&mut sources, input.reader.as_raw_fd());
    }
    // A failure to send needs no message here. If the steprun that `srun` started cannot take the
    // step, it prints the reason itself, and ends.
    let _ = handover.send(&socket, &sources);
    let feeder = typed_input.map(|input| input.feeder);

    let ending = supervise(&socket, copy, srun, ticket, &signals)?;
    if let Some(feeder) = feeder {
        wait_for_feeder(feeder, &signals)?;
    }
    // With `--pty`, if the steprun that `srun` started was killed, it has left the terminal in raw
    // mode, so the mode is restored here.
    if let (Some(mode), None) = (terminal_mode, ending.of_copy) {
        let _ = tcsetattr(io::stdin(), SetArg::TCSANOW, &mode);
    }
    // Prefer the status from the steprun that `srun` started. `srun` reports a status of its own if
    // the OOM killer ended any process of the step.
    let status = ending.of_copy.unwrap_or(ending.of_srun);
    if ticket.is_some() && status == exit::REFUSED && signals.end_origin().is_none() {
        signals.original_mask.thread_set_mask()?;
        return Ok(SrunOutcome::Declined);
    }
    *ticket = None;
    if status == exit::for_signal(libc::SIGINT) {
        signals.die_if_interrupted();
    }
    Ok(SrunOutcome::Ended(status))
}

/// Makes `srun` depend on this process alone.
///
/// `srun` answers `SIGINT` and `SIGTERM` by killing its step, so it gets a process group of its
/// own, which neither the terminal nor `scancel --full` signals. `srun` is also killed if this
/// process dies, and Slurm then kills the step.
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

/// The first thing that happened while this process waited for the steprun that `srun` starts to
/// connect.
enum Arrival {
    /// The steprun that `srun` started has connected, and has this process id.
    Copy(UnixStream, Pid),
    /// `srun` has ended with this status.
    SrunEnded(u8),
    /// This process got this signal, which asks the step to end.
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

/// A process that copies the terminal's input into a pipe, and the end of that pipe from which the
/// step reads.
struct TypedInput {
    feeder: Pid,
    reader: OwnedFd,
}

/// If the step's input is a terminal, starts a child that reads the terminal into a pipe.
///
/// The steprun that `srun` starts is outside the terminal's session, so job control would not stop
/// it from reading the terminal while the step is a background job. Job control does apply to a
/// child of this process.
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
    // SAFETY: these are all the descriptors that `feeder`, the input relay, has.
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

/// The exit statuses of `srun` and of the steprun that it started.
struct ExitStatuses {
    /// The status reported by the steprun that `srun` started, or `None` if that steprun was
    /// killed.
    of_copy: Option<u8>,
    of_srun: u8,
}

/// Passes signals on to the steprun that `srun` started, and returns when `srun` has ended.
fn supervise(
    mut socket: &UnixStream,
    copy: Pid,
    srun: Pid,
    ticket: &mut Option<Ticket>,
    signals: &Signals,
) -> Result<ExitStatuses> {
    socket.set_nonblocking(true)?;
    let mut received = Vec::new();
    let mut is_open = true;
    loop {
        let readable =
            if is_open { Some(PollFd::new(socket.as_fd(), PollFlags::POLLIN)) } else { None };
        let signal = signals.wait(readable, None)?;
        let srun_end = process::reap_if_ended(srun)?;
        match socket.read_to_end(&mut received) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            _ => is_open = false,
        }
        if received.first() == Some(&HOLDS) {
            *ticket = None;
        }
        let of_copy = match received[..] {
            [ENDED, status] | [HOLDS, ENDED, status] => Some(status),
            _ => None,
        };
        if let Some(srun) = srun_end {
            return Ok(ExitStatuses { of_copy, of_srun: exit::for_end(srun.end) });
        }
        // Once the steprun that `srun` started has ended, it must not be signalled, since its
        // process id may have been reused.
        let copy_lives = is_open && of_copy.is_none();
        match signal {
            None | Some(libc::SIGCHLD) => {}
            // A signal that this process ignores, as under `nohup`, is not passed on. The steprun
            // that would get it was started by Slurm, and would not ignore it.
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
