//! Parses `--gpu-bind`, `--nic-bind`, `--tres-bind` and `--gres-flags`.

use super::gpu_entry::strip_gpu_name;
use super::list::{List, Notation};
use super::words::{BindingWords, count};
use crate::limits::{MAX_GPUS, MAX_TASKS};

/// The prefix of the entry in `--tres-bind` that binds network cards.
pub const NIC_PREFIX: &str = "gres/nic:";

/// The value of `--gpu-bind`.
#[derive(Clone, Debug, PartialEq)]
pub enum GpuBind {
    None,
    Closest,
    /// `single:N`: N tasks share each GPU.
    Single(usize),
    /// `per_task:N`: each task has N GPUs of its own.
    PerTask(usize),
    /// `map_gpu` or `mask_gpu`, whose list numbers the step's GPUs from 0 (see [`StepIndex`]).
    List(List),
}

/// A GPU's position among the GPUs of its step, which are ordered by their index on the node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StepIndex(pub usize);

/// The value of `--gres-flags`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GresFlags {
    /// Whether every task's CPUs must be on the same sockets as its GPUs.
    pub enforce_binding: bool,
    /// Whether tasks may open each other's GPUs.
    pub task_sharing: bool,
}

/// Parses the value of `--gpu-bind`. Returns the binding, if any, and whether it has `verbose`.
pub fn parse(text: &str) -> Result<(Option<GpuBind>, bool), String> {
    let BindingWords { verbose, prefer, kind, argument } = BindingWords::split(text)?;
    let binding = match (kind.as_str(), argument, prefer) {
        ("", None, false) => return Ok((None, verbose)),
        ("none", None, false) => GpuBind::None,
        ("closest", None, false) => GpuBind::Closest,
        ("single", Some(tasks), false) => GpuBind::Single(count(tasks, "tasks", MAX_TASKS)?),
        ("per_task", Some(gpus), false) => GpuBind::PerTask(count(gpus, "GPUs", MAX_GPUS)?),
        ("map_gpu" | "map", Some(list), false) => GpuBind::List(List::parse(list, Notation::Map)?),
        ("mask_gpu" | "mask", Some(list), false) => {
            GpuBind::List(List::parse(list, Notation::GpuMask)?)
        }
        _ => {
            return Err("a GPU binding is [verbose,] and one of closest, single:N, per_task:N, \
                        map_gpu:LIST, mask_gpu:LIST and none"
                .into());
        }
    };
    Ok((Some(binding), verbose))
}

/// Parses the `gres/gpu:BINDING` in the value of `--tres-bind`. A binding of anything but GPUs and
/// network cards is an error in a flag (`is_flag`), and is ignored in the job's default.
pub fn parse_tres(text: &str, is_flag: bool) -> Result<(Option<GpuBind>, bool), String> {
    let mut found = None;
    for part in text.split('+') {
        match strip_gpu_name(part).and_then(|rest| rest.strip_prefix(':')) {
            Some(_) if found.is_some() => return Err("the list binds GPUs twice".into()),
            Some(binding) => found = Some(parse(binding)?),
            None if is_flag && !part.starts_with(NIC_PREFIX) => {
                return Err(format!(
                    "only GPUs and network cards can be bound, not \"{part}\"; write gres/gpu:BINDING"
                ));
            }
            None => {}
        }
    }
    Ok(found.unwrap_or((None, false)))
}

/// Parses the value of `--nic-bind`. Returns true for `closest`, and false for `none`.
pub fn parse_nic_binding(text: &str) -> Result<bool, String> {
    match text {
        "closest" => Ok(true),
        "none" => Ok(false),
        _ => Err("write closest or none".into()),
    }
}

/// Parses the value of `--gres-flags`.
pub fn parse_gres_flags(text: &str) -> Result<GresFlags, String> {
    let mut flags = GresFlags::default();
    let mut disabled = false;
    for word in text.split(',') {
        match word.trim().to_ascii_lowercase().as_str() {
            "enforce-binding" => flags.enforce_binding = true,
            "disable-binding" => disabled = true,
            "allow-task-sharing" => flags.task_sharing = true,
            "one-task-per-sharing" | "multiple-tasks-per-sharing" => {
                return Err(format!(
                    "{word} is for shards and MPS, which steprun does not hand out; \
                     share a GPU with --ntasks-per-gpu"
                ));
            }
            _ => {
                return Err(format!(
                    "\"{word}\" is not one of enforce-binding, disable-binding and allow-task-sharing"
                ));
            }
        }
    }
    if disabled && flags.enforce_binding {
        return Err("enforce-binding and disable-binding contradict each other".into());
    }
    Ok(flags)
}
