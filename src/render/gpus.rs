//! `stepctl gpus`: each GPU's memory and load, and who is on it.

use serde_json::{Value, json};
use steprun_discover::machine::activity::Activity;
use steprun_ledger::{StepView, seconds_since_1970};
use steprun_plan::message::counted;
use steprun_plan::node::{Gpu, NodeIndex};
use steprun_plan::units::Bytes;

use super::columns;
use super::steps::{owner, seconds_left};
use super::usage::time;
use crate::step::gpu_state::{GpuState, Outsider};

const BAR_WIDTH: u64 = 10;

pub struct GpuView<'a> {
    pub index: NodeIndex,
    pub gpu: &'a Gpu,
    /// `None` if the driver gave none.
    pub activity: Option<Activity>,
    pub state: GpuState,
    pub holders: Vec<&'a StepView>,
    /// The steps that run on it and do not hold it.
    pub sharers: Vec<&'a StepView>,
    /// The resource manager that may have given the GPU to a job, which this ledger would not show.
    pub manager: Option<&'a str>,
}

impl GpuView<'_> {
    fn part_of(&self, step: &StepView) -> Option<Bytes> {
        step.claim.as_ref()?.parts.get(&self.index).copied()
    }

    fn figure(&self, of: fn(&Activity) -> Option<u64>) -> Option<u64> {
        self.activity.as_ref().and_then(of)
    }

    fn size(&self) -> Option<u64> {
        self.gpu.memory.map(|size| size.0).or(self.figure(|it| it.total_bytes)).filter(|&it| it > 0)
    }

    fn fault(&self) -> Option<&String> {
        match &self.state {
            GpuState::Faulty(cause) | GpuState::Unchecked(cause) => Some(cause),
            GpuState::Sound(_) => None,
        }
    }

    fn state(&self) -> &'static str {
        match &self.holders[..] {
            _ if self.fault().is_some() => "fault",
            [] if self.manager.is_some() => "managed",
            [] if self.state.is_free() => "free",
            [] if !self.state.outsiders().is_empty() => "outsider",
            [] => "held",
            holders if holders.iter().all(|step| self.part_of(step).is_some()) => "shared",
            _ => "held",
        }
    }

    /// `[####      ] 31G/80G`.
    fn memory(&self) -> String {
        match (self.figure(|it| it.used_bytes), self.size()) {
            (Some(used), Some(size)) => {
                let bar = "#".repeat(used.min(size).div_ceil(size.div_ceil(BAR_WIDTH)) as usize);
                let [used, size] =
                    [used, size].map(|it| if it == 0 { "0".into() } else { Bytes(it).rounded() });
                format!("[{bar:10}] {used}/{size}")
            }
            (_, Some(size)) => format!("?/{}", Bytes(size).rounded()),
            _ => "?".into(),
        }
    }

    fn users(&self) -> Vec<String> {
        let step = |step: &StepView, how: String| {
            let since = step.since.map(|it| time(seconds_since_1970().saturating_sub(it) as f64));
            let left = seconds_left(step).map(|it| format!(", {} left", time(it as f64)));
            let times =
                since.map(|it| format!(", {it}")).unwrap_or_default() + &left.unwrap_or_default();
            let sweep = step.sweep.as_ref().map(|id| format!(" of sweep {id}")).unwrap_or_default();
            format!("{}: step {}{sweep} ({}){how}{times}", owner(step), step.id, step.name)
        };
        let part = |it: &StepView| self.part_of(it).map(|part| format!(", {}", part.rounded()));
        let outside = |it: &Outsider| format!("outside steprun: {}", it.text());
        (self.fault().map(|fault| fault.replace('\n', "; ")).into_iter())
            .chain(self.holders.iter().map(|it| step(it, part(it).unwrap_or_default())))
            .chain(self.sharers.iter().map(|it| step(it, ", no hold".into())))
            .chain(self.state.outsiders().iter().map(outside))
            .collect()
    }
}

/// A row for each GPU, and one more for each user of it after the first.
pub fn text(gpus: &[GpuView], waiting: usize) -> String {
    let mut rows = Vec::new();
    for gpu in gpus {
        let mut users = gpu.users().into_iter();
        let load = gpu.figure(|it| it.busy_percent).map_or("?".into(), |it| format!("{it}%"));
        let (kind, first) = (gpu.gpu.kind.clone().unwrap_or("-".into()), users.next());
        rows.push([
            gpu.index.to_string(),
            kind,
            gpu.state().into(),
            gpu.memory(),
            load,
            first.unwrap_or_default(),
        ]);
        rows.extend(users.map(|user| ["", "", "", "", "", &user].map(String::from)));
    }
    let free = gpus.iter().filter(|gpu| gpu.state() == "free").count();
    let total = match gpus.iter().find_map(|gpu| gpu.manager) {
        Some(manager) => {
            format!("{manager} gives the managed GPUs to jobs; ask it which are in use")
        }
        None => format!(
            "{free} of {} free, {} waiting",
            counted(gpus.len(), "GPU"),
            counted(waiting, "step")
        ),
    };
    columns(["GPU", "TYPE", "STATE", "MEMORY", "LOAD", "USED BY"], rows) + &total + "\n"
}

pub fn json(gpus: &[GpuView], waiting: usize) -> Value {
    let gpu = |gpu: &GpuView| {
        let step = |step: &&StepView| {
            let part = gpu.part_of(step).map(|part| part.0);
            json!({"id": step.id, "name": step.name, "uid": step.uid, "since": step.since, "part_bytes": part})
        };
        let outsider = |it: &Outsider| json!({"pid": it.pid, "uid": it.uid, "program": it.program, "memory_bytes": it.bytes});
        json!({
            "index": gpu.index,
            "type": gpu.gpu.kind,
            "uuid": gpu.gpu.uuid,
            "state": gpu.state(),
            "fault": gpu.fault(),
            "memory_bytes": gpu.size(),
            "used_memory_bytes": gpu.figure(|it| it.used_bytes),
            "busy": gpu.figure(|it| it.busy_percent).map(|percent| percent as f64 / 100.0),
            "holders": Vec::from_iter(gpu.holders.iter().map(step)),
            "sharers": Vec::from_iter(gpu.sharers.iter().map(step)),
            "outsiders": Vec::from_iter(gpu.state.outsiders().iter().map(outsider)),
        })
    };
    json!({"version": 1, "waiting_steps": waiting, "gpus": Vec::from_iter(gpus.iter().map(gpu))})
}
