//! The task that `stepctl check --live` launches. The task tries to leave its CPUs and to open
//! every GPU, and reports what the kernel allowed.

use std::env;
use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use steprun_discover::gpu_runtime::{CUDA, HIP, RuntimeLibrary, ShownGpu, Unanswered};
use steprun_discover::job::affinity;
use steprun_plan::limits::MAX_CPUS;
use steprun_plan::node::{Vendor, visibility};
use steprun_plan::units::CpuSet;

/// The GPU runtimes that the probe task can ask which GPUs they see, by vendor.
pub const RUNTIMES: [(Vendor, &RuntimeLibrary); 2] = [(Vendor::Nvidia, &CUDA), (Vendor::Amd, &HIP)];

/// Which CPUs and GPUs one task of `stepctl check --live` could reach. The task prints this as a
/// line of JSON.
#[derive(Debug, Serialize, Deserialize)]
pub struct ProbeResult {
    pub rank: usize,
    /// The task's CPU affinity when the task started.
    pub cpus: CpuSet,
    /// The task's CPU affinity after the task asked `sched_setaffinity` for every CPU.
    pub widest_cpus: CpuSet,
    /// For each file that the task tried to open, the `errno`, or `None` if the file opened.
    pub errors: Vec<Option<i32>>,
    /// The GPUs that each vendor's runtime showed to the task, or why the runtime showed none.
    pub answers: Vec<(Vendor, Result<Vec<ShownGpu>, Unanswered>)>,
}

impl ProbeResult {
    /// Runs in a task of `stepctl check --live`, and finds out which CPUs and GPUs the task can
    /// reach. `files` are the device files to try to open.
    pub fn gather(files: &[PathBuf]) -> Result<Self> {
        let rank = env::var("STEPRUN_LOCAL_RANK").context("not started by steprun")?.parse()?;
        let cpus = affinity()?;
        // This asks for every CPU, to see how many the kernel grants. The error is ignored, because
        // `set_affinity` fails whenever the kernel grants fewer CPUs than it was asked for.
        let _ = steprun_sys::placement::set_affinity(&[u64::MAX; MAX_CPUS / 64]);
        let widest_cpus = affinity()?;

        // The GPU runtimes are asked for their GPUs before any device file is opened, because CUDA
        // creates NVIDIA's device files if they are missing.
        let mut answers = Vec::new();
        for (vendor, runtime) in RUNTIMES {
            if visibility::list_variable(vendor).and_then(env::var_os).is_some() {
                answers.push((vendor, runtime.shown_gpus()));
            }
        }
        let mut errors = Vec::new();
        for file in files {
            let opened = File::options().read(true).custom_flags(libc::O_NOCTTY).open(file);
            errors.push(opened.err().and_then(|error| error.raw_os_error()));
        }
        Ok(Self { rank, cpus, widest_cpus, errors, answers })
    }
}
