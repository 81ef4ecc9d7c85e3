//! `--gpu-bind`, `--tres-bind` and `--gres-flags`.

use super::list::{List, Notation};
use super::words::{Binding, count};
use crate::limits::{MAX_GPUS, MAX_TASKS};

/// How the network cards' part of `--tres-bind` begins.
pub const NICS: &str = "gres/nic:";

/// `--gpu-bind`.
#[derive(Clone, Debug, PartialEq)]
pub enum GpuBind {
    None,
    Closest,
    /// This many tasks on each GPU.
    Single(usize),
    /// This many GPUs for each task.
    PerTask(usize),
    /// Its members are [`StepIndex`]es.
    List(List),
}

/// A GPU's place among its step's, in ascending node index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StepIndex(pub usize);

/// `--gres-flags`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GresFlags {
    /// Every task's CPUs must be on its GPUs' sockets.
    pub enforce_binding: bool,
    /// Tasks may open each other's GPUs.
    pub task_sharing: bool,
}

/// The binding, if one is named, and whether to report it.
pub fn parse(text: &str) -> Result<(Option<GpuBind>, bool), String> {
    let Binding { verbose, prefer, kind, argument } = Binding::split(text)?;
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

/// `gres/gpu:BINDING`. The job may also bind other resources; a flag may not.
pub fn parse_tres(text: &str, asked: bool) -> Result<(Option<GpuBind>, bool), String> {
    let mut found = None;
    for part in text.split('+') {
        match ["gres/gpu:", "gres:gpu:", "gpu:"].iter().find_map(|name| part.strip_prefix(name)) {
            Some(_) if found.is_some() => return Err("it binds GPUs twice".into()),
            Some(binding) => found = Some(parse(binding)?),
            None if asked && !part.starts_with(NICS) => {
                return Err(format!(
                    "only GPUs and network cards can be bound, not \"{part}\"; write gres/gpu:BINDING"
                ));
            }
            None => {}
        }
    }
    Ok(found.unwrap_or((None, false)))
}

pub fn parse_flags(text: &str) -> Result<GresFlags, String> {
    let (mut flags, mut disabled) = (GresFlags::default(), false);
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
