//! Checks the GPU binding that Slurm is about to apply to a step's tasks.

use serde::{Deserialize, Serialize};
use steprun_discover::job::gpu_binding_in_tres;
use steprun_plan::InheritedFlag;
use steprun_plan::message::Refusal;
use steprun_plan::request::{Given, GpuBind, Request};

use super::flags::SrunFlags;

/// A step's GPU binding, with what is needed to judge it and to word a refusal.
#[derive(PartialEq, Serialize, Deserialize)]
pub struct Binding {
    /// The binding in the form that `--gpu-bind` takes, such as `map_gpu:0,1`.
    pub text: String,
    /// The name of the option that has set the GPU binding: `gpu-bind` or `tres-bind`.
    flag: String,
    /// Whether the GPU binding is on `srun`'s command line. If not, it comes from a variable, such
    /// as the one that an `#SBATCH` line sets for all the job's steps.
    pub is_typed: bool,
    /// Whether `srun`'s command line sets the number of tasks. A list of GPUs that the step inherits
    /// from its job may then have been written for another number of tasks.
    pub has_own_tasks: bool,
    /// Whether a wrong GPU binding gives only a warning, because `gres.bad_binding` is `warn`.
    pub only_warns: bool,
}

impl Binding {
    /// Returns the step's GPU binding. Returns `None` if the step has no binding, or only the
    /// binding that `--gpus-per-task` implies, which always fits.
    pub fn of(flags: &SrunFlags, only_warns: bool) -> Option<Self> {
        // `srun` copies `--gpu-bind` into `--tres-bind`, so every binding is found in the latter.
        let text = gpu_binding_in_tres(flags.get("tres-bind")?)?;
        let flag = if flags.get("gpu-bind") == Some(&text) { "gpu-bind" } else { "tres-bind" };
        let is_typed = flags.is_typed(flag);
        if !is_typed && text.starts_with("per_task:") && flags.counts_gpus_by_task() {
            return None;
        }
        let has_own_tasks = flags.is_typed("ntasks") || flags.is_typed("ntasks-per-node");
        Some(Self { text, flag: flag.into(), is_typed, has_own_tasks, only_warns })
    }

    /// Returns the binding to check for a step whose `srun` options could not be read. `text` is the
    /// binding that Slurm applies on this node.
    ///
    /// Only a list of GPUs is checked. The list may have been written for the job's number of tasks,
    /// so only the entries that this step uses can be wrong.
    pub fn of_unchecked_step(text: String, only_warns: bool) -> Option<Self> {
        let flag = "tres-bind".into();
        let binding = Self { text, flag, is_typed: false, has_own_tasks: true, only_warns };
        if binding.is_list() == Ok(true) { Some(binding) } else { None }
    }

    /// Parses the GPU binding as steprun parses its own flag of the same name.
    pub fn parse(&self) -> Result<Option<Given<GpuBind>>, Refusal> {
        let (flag, source, value) = match self.flag.as_str() {
            "gpu-bind" => ("gpu-bind", "SLURM_GPU_BIND", self.text.clone()),
            _ => ("tres-bind", "SLURM_TRES_BIND", format!("gres/gpu:{}", self.text)),
        };
        let request = if self.is_typed {
            Request::new(&[(flag, Some(&value))], &[])?
        } else {
            Request::new(&[], &[InheritedFlag { flag, value, source: source.into() }])?
        };
        Ok(request.gpu_bind)
    }

    /// Whether the binding lists each task's GPUs, as `map_gpu` and `mask_gpu` do.
    pub fn is_list(&self) -> Result<bool, Refusal> {
        Ok(self.parse()?.is_some_and(|given| matches!(given.value, GpuBind::List(_))))
    }

    /// Refuses the binding if it does not fit a node that has `tasks` of the step's tasks.
    ///
    /// `gpus` has the numbers by which a list names the step's GPUs on that node. `has_most_tasks`
    /// says that no other node has more tasks, so that a list's extra entries can be of no use.
    pub fn check(&self, tasks: usize, gpus: &[usize], has_most_tasks: bool) -> Result<(), Refusal> {
        let Some(binding) = self.parse()? else { return Ok(()) };
        let is_for_other_tasks = !self.is_typed && self.has_own_tasks;
        // Slurm does not bind a node's only task, so a binding inherited from the job has no effect.
        if is_for_other_tasks && tasks == 1 {
            return Ok(());
        }
        let may_have_spare_entries = is_for_other_tasks || !has_most_tasks;
        steprun_plan::check_gpu_binding(&binding, tasks, gpus, may_have_spare_entries)
    }

    /// Returns the binding with its list of GPUs respelled, if Slurm would misread the list as it is.
    /// Slurm reads the mask `f` as 0, and the number `010` as 8.
    pub fn respelled(&self) -> Option<String> {
        let (kind, list) = self.text.split_once(':')?;
        let is_mask = match kind.rsplit(',').next()? {
            "mask" | "mask_gpu" => true,
            "map" | "map_gpu" => false,
            _ => return None,
        };
        let entries: Vec<String> = list.split(',').map(|entry| respell(entry, is_mask)).collect();
        let respelled = entries.join(",");
        if respelled == list { None } else { Some(format!("{kind}:{respelled}")) }
    }
}

/// Respells one entry of a `map_gpu` or `mask_gpu` list, such as `010` or `f*2`, so that Slurm reads
/// the entry as its author meant it.
fn respell(entry: &str, is_mask: bool) -> String {
    let (number, repeat) = entry.split_at(entry.find('*').unwrap_or(entry.len()));
    let digits = number.trim_start_matches('0');
    // In a list of GPUs, Slurm reads 0, and any number that starts with `0x`, correctly.
    if digits.is_empty() || digits.starts_with(['x', 'X']) {
        return entry.to_owned();
    }
    if !is_mask {
        return format!("{digits}{repeat}");
    }
    // A GPU mask such as `10` could be meant as decimal or as hex, so it is passed to Slurm
    // unchanged.
    if digits.bytes().all(|digit| digit.is_ascii_digit()) {
        return entry.to_owned();
    }
    format!("0x{digits}{repeat}")
}
