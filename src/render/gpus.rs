//! The output of `stepctl gpus`: each GPU's memory and load, and who is using the GPU.

use serde::Serialize;
use serde_json::{Value, json};
use steprun_discover::machine::activity::Activity;
use steprun_ledger::StepView;
use steprun_plan::message::counted;
use steprun_plan::node::{Gpu, NodeIndex, named_gpus};
use steprun_plan::units::Bytes;

use super::columns;
use super::steps::{duration, name_with_label, owner, seconds_in_state, seconds_left};

const HEADER: [&str; 6] = ["GPU", "TYPE", "STATE", "MEMORY", "LOAD", "USED BY"];

/// The number of characters in the bar that shows how full a GPU's memory is.
const BAR_WIDTH: usize = 10;

/// Everything that `stepctl gpus` shows about the machine's GPUs at one moment.
pub struct MachineView<'a> {
    pub gpus: Vec<GpuView<'a>>,
    /// The number of steps that are waiting for a GPU.
    pub waiting_steps: usize,
    /// Why this user may use only some of the GPUs, as in `CUDA_VISIBLE_DEVICES is set`.
    pub restriction: &'a str,
}

/// Everything that `stepctl gpus` shows about one GPU.
pub struct GpuView<'a> {
    pub index: NodeIndex,
    pub gpu: &'a Gpu,
    /// Whether a step that is started from where `stepctl` runs could be given this GPU.
    pub is_usable_here: bool,
    /// The driver's figures for the GPU. `None` if the driver failed or could not be asked.
    pub activity: Option<Activity>,
    pub condition: GpuCondition,
    pub holders: Vec<&'a StepView>,
    /// The steps that may run on the GPU without having reserved it.
    pub sharers: Vec<&'a StepView>,
    pub outsiders: Vec<OutsiderView>,
    /// The resource manager that may have given the GPU to another job. That job's steps are not
    /// among `holders`.
    pub manager: Option<&'a str>,
}

/// Whether a GPU is free, in use or unusable, judged from the driver's answer and from what the
/// steps have reserved.
pub enum GpuCondition {
    Free,
    /// A step holds the GPU, or a program outside steprun is using the GPU.
    InUse,
    /// The GPU cannot be used, or the driver did not answer for the GPU. The text gives the cause.
    Fault(String),
    /// This process cannot open the GPU's device file, so the driver was not asked about the GPU.
    OutOfReach,
}

/// A program that uses a GPU without having reserved the GPU through steprun. A field is `None` if
/// neither the driver nor `/proc` gives the value.
#[derive(Serialize)]
pub struct OutsiderView {
    pub pid: Option<u32>,
    pub uid: Option<u32>,
    pub program: Option<String>,
    pub memory_bytes: Option<u64>,
    /// A process outside steprun that uses the GPU, in words: `ada's python, process 4242, 9G`.
    #[serde(skip)]
    pub text: String,
}

impl MachineView<'_> {
    /// A table with a row for each GPU, and lines that sum up the table.
    pub fn text(&self) -> String {
        let usable: Vec<NodeIndex> = self.usable_gpus().map(|gpu| gpu.index).collect();
        let is_restricted = usable.len() < self.gpus.len();
        let mut text = columns(HEADER, self.gpus.iter().flat_map(|gpu| gpu.rows(is_restricted)));
        if is_restricted {
            let which =
                if usable.is_empty() { "this shell may use" } else { "* this shell may use only" };
            text += &format!("{which} {}: {}\n", named_gpus(&usable), self.restriction);
        }
        if let Some(manager) = self.gpus.iter().find_map(|gpu| gpu.manager) {
            text += &format!("{manager} gives the managed GPUs to jobs; ask it which are in use\n");
        }
        let counted_gpus: Vec<&GpuView> =
            self.gpus.iter().filter(|gpu| gpu.manager.is_none()).collect();
        if !counted_gpus.is_empty() || self.gpus.is_empty() {
            let free = counted_gpus.iter().filter(|gpu| gpu.state() == "free").count();
            let total = counted(counted_gpus.len(), "GPU");
            let waiting = counted(self.waiting_steps, "step");
            text += &format!("{free} of {total} free, {waiting} waiting\n");
        }
        text
    }

    /// The output of `stepctl gpus --json`. `gpus` has the GPUs that this user may use, and
    /// `other_gpus` has the rest of the machine's GPUs.
    pub fn json(&self) -> Value {
        let usable: Vec<Value> = self.usable_gpus().map(GpuView::json).collect();
        let others: Vec<Value> =
            self.gpus.iter().filter(|gpu| !gpu.is_usable_here).map(GpuView::json).collect();
        json!({
            "version": 1,
            "waiting_steps": self.waiting_steps,
            "gpus": usable,
            "other_gpus": others,
        })
    }

    fn usable_gpus(&self) -> impl Iterator<Item = &GpuView<'_>> {
        self.gpus.iter().filter(|gpu| gpu.is_usable_here)
    }
}

impl GpuView<'_> {
    /// The amount of this GPU's memory that `step` holds, if the step holds only a part of the GPU.
    pub fn part_held_by(&self, step: &StepView) -> Option<Bytes> {
        step.claim.as_ref()?.parts.get(&self.index).copied()
    }

    pub fn used_bytes(&self) -> Option<u64> {
        self.activity.as_ref()?.used_bytes
    }

    pub fn busy_percent(&self) -> Option<u64> {
        self.activity.as_ref()?.busy_percent
    }

    pub fn total_bytes(&self) -> Option<u64> {
        let total = match self.gpu.memory {
            Some(Bytes(configured)) => configured,
            None => self.activity.as_ref()?.total_bytes?,
        };
        if total > 0 { Some(total) } else { None }
    }

    fn fault(&self) -> Option<&str> {
        match &self.condition {
            GpuCondition::Fault(cause) => Some(cause),
            _ => None,
        }
    }

    /// The word for the GPU in the `STATE` column of `stepctl gpus`, and in its JSON.
    pub fn state(&self) -> &'static str {
        if self.fault().is_some() {
            return "fault";
        }
        if !self.holders.is_empty() {
            let all_hold_parts = self.holders.iter().all(|step| self.part_held_by(step).is_some());
            return if all_hold_parts { "shared" } else { "held" };
        }
        match self.condition {
            _ if self.manager.is_some() => "managed",
            GpuCondition::Free => "free",
            GpuCondition::OutOfReach => "unseen",
            _ if !self.outsiders.is_empty() => "outsider",
            _ => "held",
        }
    }

    /// The GPU's memory as a bar and as figures, such as `[####      ] 31G/80G`.
    fn memory(&self) -> String {
        let Some(total) = self.total_bytes() else { return "?".into() };
        let Some(used) = self.used_bytes() else { return format!("?/{}", Bytes(total).rounded()) };
        let bytes_per_mark = total.div_ceil(BAR_WIDTH as u64);
        let bar = "#".repeat(used.min(total).div_ceil(bytes_per_mark) as usize);
        let used = if used == 0 { "0".into() } else { Bytes(used).rounded() };
        format!("[{bar:BAR_WIDTH$}] {used}/{}", Bytes(total).rounded())
    }

    /// The lines of the `USED BY` column: the GPU's fault, then each step on the GPU, and then each
    /// process outside steprun that uses it.
    fn users(&self) -> Vec<String> {
        let mut users = Vec::new();
        if let Some(fault) = self.fault() {
            users.push(fault.replace('\n', "; "));
        }
        for step in &self.holders {
            users.push(step_text(step, self.part_held_by(step).map(Bytes::rounded)));
        }
        for step in &self.sharers {
            users.push(step_text(step, Some("no hold".into())));
        }
        for outsider in &self.outsiders {
            users.push(format!("outside steprun: {}", outsider.text));
        }
        users
    }

    /// The GPU's row, and a further row for each of the GPU's users after the first. With
    /// `marks_usable`, a `*` follows the index of a GPU that a step started here could be given.
    fn rows(&self, marks_usable: bool) -> Vec<[String; 6]> {
        let mut users = self.users().into_iter();
        let mark = if marks_usable && self.is_usable_here { "*" } else { "" };
        let mut rows = vec![[
            format!("{}{mark}", self.index),
            self.gpu.kind.clone().unwrap_or("-".into()),
            self.state().into(),
            self.memory(),
            self.busy_percent().map_or("?".into(), |percent| format!("{percent}%")),
            users.next().unwrap_or_default(),
        ]];
        for user in users {
            rows.push(["", "", "", "", "", &user].map(String::from));
        }
        rows
    }

    fn json(&self) -> Value {
        let holders: Vec<Value> = self.holders.iter().map(|step| self.step_json(step)).collect();
        let sharers: Vec<Value> = self.sharers.iter().map(|step| self.step_json(step)).collect();
        json!({
            "index": self.index,
            "type": self.gpu.kind,
            "uuid": self.gpu.uuid,
            "state": self.state(),
            "fault": self.fault(),
            "memory_bytes": self.total_bytes(),
            "used_memory_bytes": self.used_bytes(),
            "busy": self.busy_percent().map(|percent| percent as f64 / 100.0),
            "holders": holders,
            "sharers": sharers,
            "outsiders": self.outsiders,
        })
    }

    fn step_json(&self, step: &StepView) -> Value {
        json!({
            "id": step.id,
            "name": step.name,
            "label": step.label,
            "uid": step.uid,
            "since": step.since,
            "part_bytes": self.part_held_by(step).map(|part| part.0),
        })
    }
}

/// Describes a step on a GPU, as in `ada: step 3 (train), 12G, 3m05s, 56m55s left`. `share` says
/// how much of the GPU the step holds, if the step does not hold the whole GPU.
fn step_text(step: &StepView, share: Option<String>) -> String {
    let mut text = format!("{}: step {}", owner(step), step.id);
    if let Some(sweep) = &step.sweep {
        text += &format!(" of sweep {sweep}");
    }
    text += &format!(" ({})", name_with_label(step));
    if let Some(share) = share {
        text += &format!(", {share}");
    }
    if let Some(seconds) = seconds_in_state(step) {
        text += &format!(", {}", duration(seconds));
    }
    if let Some(seconds) = seconds_left(step) {
        text += &format!(", {} left", duration(seconds));
    }
    text
}
