//! The processes that compute on a GPU and are in no step.

use steprun_discover::machine::activity::{Activity, GpuProcess};
use steprun_discover::processes::{Process, ancestors};
use steprun_ledger::Outsider;
use steprun_plan::node::NodeIndex;
use steprun_plan::units::Bytes;

use crate::logger::user_name;

/// It outlasts its clients, and has a context on every GPU that they have used.
const MPS_SERVER: &str = "nvidia-cuda-mps";

/// One that computes on a GPU outside steprun. What `/proc` hides of it is `None`.
pub struct OutsideProcess {
    pub pid: u32,
    pub uid: Option<u32>,
    pub program: Option<String>,
    pub bytes: Option<u64>,
}

pub fn among(activity: &Activity) -> Vec<OutsideProcess> {
    let outsider = |&GpuProcess { pid, bytes, .. }: &GpuProcess| {
        let process = Process::with_id(pid);
        let (uid, program) = (
            process.as_ref().and_then(Process::real_uid),
            process.as_ref().map(|it| it.program.clone()),
        );
        let is_in_step = process.is_some_and(|it| it.line().any(|it| it.program == "stepkeeper"))
            || steprun_ledger::is_of_a_holder(pid);
        let counts = !is_in_step && program.as_deref() != Some(MPS_SERVER);
        counts.then_some(OutsideProcess { pid, uid, program, bytes })
    };
    activity.processes.iter().flatten().filter_map(outsider).collect()
}

/// Those that keep a step off `gpu`. A step cannot wait for the process that is waiting for it.
pub fn in_the_way(gpu: NodeIndex, activity: &Activity) -> Vec<Outsider> {
    let mut found = among(activity);
    found.retain(|process| !ancestors().any(|ours| ours.id == process.pid));
    let outsider = |process: &OutsideProcess| {
        let memory = Bytes(process.bytes.or(activity.used_bytes).unwrap_or(u64::MAX));
        Outsider { gpu, memory, text: process.text() }
    };
    found.iter().map(outsider).collect()
}

impl OutsideProcess {
    /// `ada's python, process 4242`.
    pub fn text(&self) -> String {
        match self.uid.map(user_name).zip(self.program.as_ref()) {
            Some((user, program)) => format!("{user}'s {program}, process {}", self.pid),
            None => format!("process {}", self.pid),
        }
    }
}
