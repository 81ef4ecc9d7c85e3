//! Takes a snapshot of what is running on the GPUs, from NVML for NVIDIA's and from sysfs for
//! AMD's.

use steprun_plan::node::{NodeIndex, Vendor};

use super::Machine;
pub use super::driver::snapshot::{Activity, ComputeMode, GpuProcess, UnlistedMemory};
use super::driver::{self, DriverFailure, Patience, Question};

impl Machine {
    /// Whether a driver can be asked about the GPU.
    pub fn can_watch(&self, gpu: NodeIndex) -> bool {
        let gpu = &self[gpu];
        self.live && (self.nvml_knows(gpu) || gpu.vendor == Vendor::Amd && gpu.pci.is_some())
    }

    /// Takes a snapshot of the load, memory and processes of `gpus`, and touches no other GPU. A
    /// GPU that has no driver to ask, as when NVIDIA's library is not installed, shows no activity.
    pub fn activity(&self, gpus: &[NodeIndex]) -> Vec<Result<Activity, DriverFailure>> {
        let watched: Vec<NodeIndex> =
            gpus.iter().copied().filter(|&it| self.can_watch(it)).collect();
        let questions: Vec<Question> =
            watched.iter().map(|&gpu| Question::Activity(self[gpu].clone().into())).collect();
        let mut answers = driver::ask(&questions, Patience::Full)
            .unwrap_or_else(|error| vec![Err(error); watched.len()])
            .into_iter();
        let mut snapshot = Vec::new();
        for gpu in gpus {
            let answer = if watched.contains(gpu) { answers.next() } else { None };
            snapshot.push(match answer {
                None | Some(Err(DriverFailure::NoLibrary)) => Ok(Activity::default()),
                Some(answer) => answer,
            });
        }
        snapshot
    }
}
