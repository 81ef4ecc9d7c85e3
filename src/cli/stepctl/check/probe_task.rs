//! The task that `stepctl check --live` launches. It tries what it should not be able to do.

use std::env;
use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use steprun_discover::gpu_runtime::{CUDA, HIP, Runtime, ShownGpu, Unanswered};
use steprun_discover::job::affinity;
use steprun_plan::limits::MAX_CPUS;
use steprun_plan::node::{Vendor, visibility};
use steprun_plan::units::CpuSet;

/// The runtimes that can be asked.
pub const RUNTIMES: [(Vendor, &Runtime); 2] = [(Vendor::Nvidia, &CUDA), (Vendor::Amd, &HIP)];

#[derive(Debug, Serialize, Deserialize)]
pub struct ProbeResult {
    pub rank: usize,
    pub cpus: CpuSet,
    /// Its CPUs after it asked the kernel for every one.
    pub widest_cpus: CpuSet,
    /// For each file, the error number from opening it, if there was one.
    pub errors: Vec<Option<i32>>,
    pub answers: Vec<(Vendor, Result<Vec<ShownGpu>, Unanswered>)>,
}

impl ProbeResult {
    pub fn gather(files: &[PathBuf]) -> Result<Self> {
        let rank = env::var("STEPRUN_LOCAL_RANK").context("not started by steprun")?.parse()?;
        let cpus = affinity()?;
        // This reports an error whenever the kernel grants less than all.
        let _ = steprun_sys::placement::set_affinity(&[u64::MAX; MAX_CPUS / 64]);
        let widest_cpus = affinity()?;

        // The runtimes come first, because NVIDIA's makes device files that are missing.
        let is_present = |vendor| visibility::list_variable(vendor).and_then(env::var_os).is_some();
        let present = RUNTIMES.iter().filter(|(vendor, _)| is_present(*vendor));
        let answers = present.map(|(vendor, runtime)| (*vendor, runtime.shown_gpus())).collect();
        let open = |file| File::options().read(true).custom_flags(libc::O_NOCTTY).open(file);
        let errors = files.iter().map(|file| open(file).err()?.raw_os_error()).collect();
        Ok(Self { rank, cpus, widest_cpus, errors, answers })
    }
}
