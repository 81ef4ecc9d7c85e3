//! Putting a cgroup v2 device filter in force without displacing anyone else's.
//!
//! A manager may attach its filter so that one beneath it runs instead, as Slurm does. Ours denies
//! only GPUs, so by itself it would give a step every other device that its job was refused.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};

use super::filter::{self, Denied};
use crate::message::Refusal;
use crate::sys::bpf::{self, Descendants, Instruction, ProgramId};

/// Whether the kernel will let a filter be attached beneath `cgroup`.
pub fn probe(cgroup: &Path) -> Result<(), Refusal> {
    let in_force = in_force(cgroup).map_err(|error| {
        Refusal::new(format!("{error:#}"))
            .remedy("it takes CAP_NET_ADMIN, and a kernel with CONFIG_CGROUP_BPF")
    })?;
    if in_force.is_empty() {
        return Ok(());
    }
    // The nearest filter decides.
    let nearest = cgroup.ancestors().find_map(|ancestor| {
        Some((ancestor, bpf::attachment(File::open(ancestor).ok()?.as_fd()).ok()??))
    });
    match nearest {
        Some((ancestor, Descendants::Refused)) => Err(Refusal::new(format!(
            "the device filter of {} allows no other beneath it",
            ancestor.display()
        ))
        .remedy("start steprun outside that cgroup: under Slurm, in the batch script")),
        _ => Ok(()),
    }
}

/// The filters that run for a process in `cgroup`.
pub fn in_force(cgroup: &Path) -> Result<Vec<ProgramId>> {
    let query = || anyhow::Ok(bpf::effective_device_filters(File::open(cgroup)?.as_fd())?);
    query().with_context(|| format!("cannot list the device filters of {}", cgroup.display()))
}

/// Denies `denied` in an empty cgroup, keeping in force both its inherited filters and `carried`.
pub fn deny(cgroup: BorrowedFd<'_>, denied: &Denied, carried: &[ProgramId]) -> Result<()> {
    let in_force = || bpf::effective_device_filters(cgroup).context("cannot list device filters");
    let attach =
        |program: OwnedFd| bpf::attach_device_filter(cgroup, program.as_fd(), Descendants::Add);

    let mut kept = in_force()?;
    kept.extend(carried);
    kept.sort_unstable();
    kept.dedup();

    let ours = load(&filter::program(denied)).context("cannot load the device filter")?;
    attach(ours).context("cannot attach the device filter")?;
    if kept.is_empty() {
        return Ok(());
    }
    let surviving = in_force()?;
    for &id in kept.iter().filter(|id| !surviving.contains(id)) {
        let attached = bpf::open_program(id).and_then(attach);
        attached.with_context(|| format!("cannot keep device filter {id} in force"))?;
    }
    let now = in_force()?;
    ensure!(
        kept.iter().all(|id| now.contains(id)),
        "the step's device filter would displace one that is already in force"
    );
    Ok(())
}

fn load(program: &[Instruction]) -> nix::Result<OwnedFd> {
    match bpf::load_device_filter(program) {
        // Before Linux 5.11, all of root's programs count against its limit on locked memory.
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
