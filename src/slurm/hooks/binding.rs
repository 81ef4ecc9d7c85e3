//! The GPU binding that Slurm is about to apply.

use serde::{Deserialize, Serialize};
use steprun_discover::job::gpu_binding_in_tres;
use steprun_plan::InheritedFlag;
use steprun_plan::message::Refusal;
use steprun_plan::request::{Given, GpuBind, Request};

use super::flags::Flags;

#[derive(PartialEq, Serialize, Deserialize)]
pub struct Binding {
    /// As `--gpu-bind` takes it.
    pub text: String,
    /// `gpu-bind` or `tres-bind`.
    flag: String,
    /// Otherwise a variable has it, such as the one that `#SBATCH` sets.
    pub is_typed: bool,
    /// A flag sets the number of tasks, and the job's list may have been written for another.
    pub has_own_tasks: bool,
    /// `gres.bad_binding` is "warn".
    pub only_warns: bool,
}

impl Binding {
    /// `None` if there is none, or only the one that `--gpus-per-task` implies, which always fits.
    pub fn of(flags: &Flags, only_warns: bool) -> Option<Self> {
        let text = gpu_binding_in_tres(flags.get("tres-bind")?)?;
        let is_gpu_bind = flags.get("gpu-bind") == Some(&text);
        let flag = if is_gpu_bind { "gpu-bind" } else { "tres-bind" };
        let is_typed = flags.typed(flag).is_some();
        let is_implied = !is_typed && text.starts_with("per_task:") && flags.counts_gpus_by_task();
        let has_own_tasks = flags.typed("ntasks").or(flags.typed("ntasks-per-node")).is_some();
        (!is_implied).then(|| Self { text, flag: flag.into(), is_typed, has_own_tasks, only_warns })
    }

    /// For a step whose options were not read: the list that the node has been told to apply, if
    /// any. It may have been written for the job's tasks, so only an entry in use can be wrong.
    pub fn of_unchecked_step(text: String, only_warns: bool) -> Option<Self> {
        let flag = "tres-bind".into();
        let binding = Self { text, flag, is_typed: false, has_own_tasks: true, only_warns };
        let given = binding.parse().ok()??;
        matches!(given.value, GpuBind::List(_)).then_some(binding)
    }

    pub fn parse(&self) -> Result<Option<Given<GpuBind>>, Refusal> {
        let (flag, source, value) = match self.flag.as_str() {
            "gpu-bind" => ("gpu-bind", "SLURM_GPU_BIND", self.text.clone()),
            _ => ("tres-bind", "SLURM_TRES_BIND", format!("gres/gpu:{}", self.text)),
        };
        let request = match self.is_typed {
            true => Request::new(&[(flag, Some(&value))], &[]),
            false => Request::new(&[], &[InheritedFlag { flag, value, source: source.into() }]),
        };
        Ok(request?.gpu_bind)
    }

    /// On a node where it has `tasks`, and the GPUs that its lists know by the numbers `gpus`.
    /// `has_most_tasks` says that no other node has more.
    pub fn check(&self, tasks: usize, gpus: &[usize], has_most_tasks: bool) -> Result<(), Refusal> {
        let is_for_other_tasks = !self.is_typed && self.has_own_tasks;
        // Slurm binds no lone task, so the job's binding takes nothing from it.
        let Some(binding) = self.parse()?.filter(|_| !(is_for_other_tasks && tasks == 1)) else {
            return Ok(());
        };
        steprun_plan::check_gpu_binding(
            &binding,
            tasks,
            gpus,
            is_for_other_tasks || !has_most_tasks,
        )
    }

    /// `tres_bind`, if Slurm would misread our list in it. It takes `f` for 0, and `010` for 8.
    pub fn respelled(&self, tres_bind: &str) -> Option<String> {
        let (kind, list) = self.text.split_once(':')?;
        let prefix = match kind.rsplit(',').next()? {
            "mask" | "mask_gpu" => "0x",
            "map" | "map_gpu" => "",
            _ => return None,
        };
        let respell = |entry: &str| {
            let (number, repeat) = entry.split_at(entry.find('*').unwrap_or(entry.len()));
            match number.trim_start_matches('0') {
                digits if digits.is_empty() || digits.starts_with(['x', 'X']) => entry.to_owned(),
                // As a mask, it reads two ways, and Slurm's is kept.
                digits if !prefix.is_empty() && digits.bytes().all(|it| it.is_ascii_digit()) => {
                    entry.to_owned()
                }
                digits => format!("{prefix}{digits}{repeat}"),
            }
        };
        let respelled = list.split(',').map(respell).collect::<Vec<_>>().join(",");
        let text = format!("gpu:{kind}:{respelled}");
        (respelled != list).then(|| tres_bind.replacen(&format!("gpu:{}", self.text), &text, 1))
    }
}
