//! Works out which limits this cluster's Slurm enforces on a step, from Slurm's config and the job.

use nix::sys::sysinfo::sysinfo;
use steprun_discover::slurm_conf;

use super::gpus;
use crate::step::confine::Confiner;
use crate::step::facts::Facts;

/// Whether a Slurm step can open only the GPUs that Slurm gives it. Slurm never denies a GPU that
/// `gres.conf` leaves out, so this is false if the job can open any GPU that is not its own.
pub fn denies_other_gpus(facts: &Facts) -> bool {
    let of_job = gpus::of_job(facts);
    facts.allocation.openable_gpus.iter().all(|gpu| of_job.contains(gpu))
        && slurm_conf::constrains_devices()
}

/// Whether a step's memory limit is left to Slurm. Where swap or `AllowedRAMSpace` would let the
/// step exceed Slurm's limit, steprun sets a limit of its own if it can.
pub fn limits_memory(confiner: &Confiner) -> bool {
    let Some(limit) = slurm_conf::memory_limit() else { return false };
    let has_swap = sysinfo().is_ok_and(|system| system.swap_total() > 0);
    let is_extended = limit.has_allowance || (has_swap && !limit.covers_swap);
    !is_extended || confiner.offer.memory.is_err()
}
