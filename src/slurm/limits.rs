//! Which limits this cluster's Slurm enforces on a step, going by its config and by the job.

use nix::sys::sysinfo::sysinfo;
use steprun_discover::slurm_conf;

use crate::step::confine::Confiner;
use crate::step::facts::Facts;

/// Whether a step can open only the GPUs that Slurm gives it. Slurm does not deny a GPU that its
/// `gres.conf` leaves out, so the job must already be denied all that are not its own.
pub fn denies_other_gpus(facts: &Facts) -> bool {
    let allocation = &facts.allocation;
    let numbered = allocation.slurm.as_ref().map_or(&[][..], |job| &job.gpu_ids);
    let is_the_jobs = |gpu| allocation.gpus.contains(gpu) || numbered.iter().any(|it| it.0 == *gpu);
    allocation.openable_gpus.iter().all(is_the_jobs) && slurm_conf::constrains_devices()
}

/// Whether a step's memory limit is left to Slurm. Where swap or an allowance would extend Slurm's
/// limit, steprun adds its own if it can.
pub fn limits_memory(confiner: &Confiner) -> bool {
    let Some(limit) = slurm_conf::memory_limit() else { return false };
    let has_swap = sysinfo().is_ok_and(|system| system.swap_total() > 0);
    let is_extended = limit.has_allowance || (has_swap && !limit.covers_swap);
    !is_extended || confiner.offer.memory.is_err()
}
