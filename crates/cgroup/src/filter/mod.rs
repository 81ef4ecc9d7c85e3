//! Puts a device filter in force on cgroup v2, where a filter is a BPF program on a cgroup.
//!
//! A manager may attach its own filter so that a filter beneath it runs *instead*, as Slurm does.
//! steprun's filter denies only GPUs, so by itself it would give a step every other device that its
//! job was refused. The filters that were in force before are therefore attached again beside it.

pub(crate) mod program;

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};
use steprun_sys::bpf::{self, Descendants, Instruction, ProgramId};

pub use self::program::program;
use crate::{Denied, Obstacle, obstacle, slurm};

/// Fails if the kernel would not let a filter be attached beneath `cgroup`. Changes nothing.
pub(crate) fn probe(cgroup: &Path) -> Result<(), Obstacle> {
    let inherited = match in_force(cgroup) {
        Ok(filters) => filters,
        Err(error) => {
            let remedy = "it takes CAP_NET_ADMIN, and a kernel with CONFIG_CGROUP_BPF";
            return obstacle(format!("{error:#}"), remedy);
        }
    };
    if inherited.is_empty() {
        return Ok(());
    }
    let Some(closed) = closed_ancestor(cgroup) else { return Ok(()) };
    // A Slurm task's device filter that is only a copy of its Slurm step's filter is no obstacle,
    // since `make_room` will detach it.
    if repeated_slurm_filter(closed).is_some() {
        return Ok(());
    }
    let cause = format!("the device filter of {} allows no other beneath it", closed.display());
    obstacle(cause, "start steprun outside that cgroup: under Slurm, in the batch script")
}

/// Returns the cgroup, at or above `cgroup`, whose device filter forbids any other filter beneath
/// it. As in the kernel, only the nearest cgroup that has a filter decides.
fn closed_ancestor(cgroup: &Path) -> Option<&Path> {
    for ancestor in cgroup.ancestors() {
        let directory = File::open(ancestor).ok()?;
        match bpf::attachment(directory.as_fd()) {
            Ok(Some(Descendants::Refused)) => return Some(ancestor),
            Ok(Some(_)) => return None,
            // This cgroup has no device filter, or the path has gone above the cgroup file system.
            Ok(None) | Err(_) => {}
        }
    }
    None
}

/// Returns the filter on `task`, the cgroup of a Slurm task, if that filter has the same
/// instructions as the filter of the task's step. Slurm attaches such a repeat to a task that is
/// not bound to a subset of its step's GPUs.
fn repeated_slurm_filter(task: &Path) -> Option<ProgramId> {
    // A task's device filter counts as a copy of its step's filter only in a cgroup that Slurm has
    // made, and only if the task has no other filter.
    slurm::trusted_step_of(task)?;
    let own = bpf::own_device_filters(File::open(task).ok()?.as_fd()).ok()?;
    let [filter] = own[..] else { return None };

    // Two programs have the same tag if they have the same instructions. A tag has only 64 bits,
    // which is enough because only root can attach a filter, so no user can look for a collision.
    let tag = bpf::tag(filter).ok()?;
    let above = in_force(task.parent()?).ok()?;
    let is_repeat = above.iter().any(|&other| bpf::tag(other) == Ok(tag));
    if is_repeat { Some(filter) } else { None }
}

/// Lets device filters be attached beneath `cgroup`, if all that forbids it is a Slurm task's
/// filter that is a copy of its Slurm step's filter. Detaching the copy opens no device, because
/// the filter on Slurm's step then runs.
pub(crate) fn make_room(cgroup: &Path) -> Result<()> {
    let Some(task) = closed_ancestor(cgroup) else { return Ok(()) };
    let Some(filter) = repeated_slurm_filter(task) else { return Ok(()) };
    let directory = File::open(task)?;
    let detached = bpf::open_program(filter)
        .and_then(|program| bpf::detach_device_filter(directory.as_fd(), program.as_fd()));
    match detached {
        Ok(()) => Ok(()),
        // Another step in the same Slurm task has just detached the task's device filter.
        Err(Errno::ENOENT) => Ok(()),
        Err(errno) => {
            Err(errno).context("cannot detach the repeated device filter of Slurm's task")
        }
    }
}

/// Returns the device filters that run for a process in `cgroup`, wherever they are attached.
pub(crate) fn in_force(cgroup: &Path) -> Result<Vec<ProgramId>> {
    let filters = File::open(cgroup)
        .map_err(anyhow::Error::from)
        .and_then(|directory| Ok(bpf::effective_device_filters(directory.as_fd())?));
    filters.with_context(|| format!("cannot list the device filters of {}", cgroup.display()))
}

/// Denies the devices `denied` in a cgroup that has no process yet.
///
/// The filters that the cgroup inherits stay in force. So do the filters `carried`, which are those
/// of the cgroup that the step's processes come from, if that is not an ancestor.
pub(crate) fn deny(cgroup: BorrowedFd<'_>, denied: &Denied, carried: &[ProgramId]) -> Result<()> {
    // Note every device filter that must still be in force once the step's own filter is attached.
    let mut to_keep = running_in(cgroup)?;
    to_keep.extend(carried);
    to_keep.sort_unstable();
    to_keep.dedup();

    // Attach the step's filter. `Descendants::Add` means that a filter that is attached beneath it
    // later, as by a nested step, runs as well and not instead.
    if !denied.is_empty() {
        let filter = load(&program(denied)).context("cannot load the device filter")?;
        bpf::attach_device_filter(cgroup, filter.as_fd(), Descendants::Add)
            .context("cannot attach the device filter")?;
    }

    // Attach each device filter that should run and does not. The first filter attached to this
    // cgroup displaces an inherited filter of Slurm's. If this loop attaches that first filter,
    // only its second pass notices that Slurm's filter no longer runs.
    for _ in 0..2 {
        let running = running_in(cgroup)?;
        for &id in to_keep.iter().filter(|id| !running.contains(id)) {
            attach_by_id(cgroup, id)
                .with_context(|| format!("cannot keep device filter {id} in force"))?;
        }
    }

    // Ask the kernel which device filters are really in force, before any process enters the
    // cgroup.
    let running = running_in(cgroup)?;
    let keeps_all = to_keep.iter().all(|id| running.contains(id));
    ensure!(keeps_all, "the step's device filter would displace one that is already in force");
    Ok(())
}

/// Returns the device filters that run for a process in `cgroup`, wherever they are attached.
fn running_in(cgroup: BorrowedFd<'_>) -> Result<Vec<ProgramId>> {
    bpf::effective_device_filters(cgroup).context("cannot list device filters")
}

fn attach_by_id(cgroup: BorrowedFd<'_>, id: ProgramId) -> nix::Result<()> {
    let filter = bpf::open_program(id)?;
    bpf::attach_device_filter(cgroup, filter.as_fd(), Descendants::Add)
}

/// Loads a filter's program into the kernel.
fn load(program: &[Instruction]) -> nix::Result<OwnedFd> {
    match bpf::load_device_filter(program) {
        // Before Linux 5.11, all of root's BPF programs count against this process's limit on
        // locked memory. The limit is lifted only for the call, so that no task inherits the
        // change.
        Err(Errno::EPERM) => {
            let (soft, hard) = getrlimit(Resource::RLIMIT_MEMLOCK)?;
            setrlimit(Resource::RLIMIT_MEMLOCK, RLIM_INFINITY, RLIM_INFINITY)?;
            let loaded = bpf::load_device_filter(program);
            setrlimit(Resource::RLIMIT_MEMLOCK, soft, hard)?;
            loaded
        }
        loaded => loaded,
    }
}
