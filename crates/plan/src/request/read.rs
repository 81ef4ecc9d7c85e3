//! Which parser reads each flag, and where its value goes.

use super::conflicts::contradiction;
use super::gpu_counts::{self, GpuCounts};
use super::words::{count, node_count};
use super::{Given, Memory, Request, cpu_bind, gpu_bind, gpu_part, mem_bind};
use crate::limits::{MAX_CPUS, MAX_TASKS};
use crate::message::Refusal;

type Text<'a> = Given<&'a str>;

impl Request {
    /// Takes in the value of the flag with this long name, from the user or from the job.
    pub(super) fn read(&mut self, flag: &str, text: &Text) -> Result<(), Refusal> {
        let tasks = |text: &str| count(text, "tasks", MAX_TASKS);
        let cpus = |text: &str| count(text, "CPUs", MAX_CPUS);
        match flag {
            "nodes" => set(&mut self.nodes, text, node_count)?,
            "ntasks" => set(&mut self.tasks, text, tasks)?,
            "ntasks-per-node" => set(&mut self.tasks_per_node, text, tasks)?,
            "ntasks-per-socket" => set(&mut self.tasks_per_socket, text, tasks)?,
            "ntasks-per-core" => set(&mut self.tasks_per_core, text, tasks)?,
            "ntasks-per-gpu" => set(&mut self.tasks_per_gpu, text, tasks)?,
            "tres-per-task" => {
                let tres = parsed(text, |list| gpu_counts::per_task(list, text.asked))?;
                put(&mut self.cpus_per_task, text, tres.cpus)?;
                put(&mut self.gpus_per_task, text, tres.gpus)?;
            }

            "gres" => {
                let (counts, part) = parsed(text, gpu_counts::gres)?;
                put(&mut self.gpus_per_node, text, Some(counts))?;
                put(&mut self.gpu_part, text, part)?;
            }
            "gpu-memory" => set(&mut self.gpu_part, text, gpu_part::memory)?,
            "gpu-list" => set(&mut self.gpu_list, text, gpu_part::list)?,
            "gpus" => set(&mut self.gpus, text, GpuCounts::parse)?,
            "gpus-per-node" => set(&mut self.gpus_per_node, text, GpuCounts::parse)?,
            "gpus-per-socket" => set(&mut self.gpus_per_socket, text, GpuCounts::parse)?,
            "gpus-per-task" => set(&mut self.gpus_per_task, text, GpuCounts::parse)?,
            "gpu-bind" | "tres-bind" => {
                let (binding, verbose) = parsed(text, |binding| match flag {
                    "gpu-bind" => gpu_bind::parse(binding),
                    _ => gpu_bind::parse_tres(binding, text.asked),
                })?;
                self.verbose.gpus |= verbose;
                put(&mut self.gpu_bind, text, binding)?;
                let of_nics = text.value.split('+').find_map(|it| it.strip_prefix(gpu_bind::NICS));
                if let Some(binding) = of_nics.filter(|_| flag == "tres-bind") {
                    self.read("nic-bind", &text.with(binding))?;
                }
            }
            "nic-bind" => set(&mut self.nic_bind, text, |word| match word {
                "closest" | "none" => Ok(word == "closest"),
                _ => Err("write closest or none".into()),
            })?,
            "gres-flags" => set(&mut self.gres_flags, text, gpu_bind::parse_flags)?,

            "cpus-per-task" => set(&mut self.cpus_per_task, text, cpus)?,
            "cpus-per-gpu" => set(&mut self.cpus_per_gpu, text, cpus)?,
            "threads-per-core" => {
                set(&mut self.threads_per_core, text, cpus)?;
                self.one_core_per_socket = false;
            }
            "hint" => {
                let hint = parsed(text, cpu_bind::parse_hint)?;
                put(&mut self.threads_per_core, text, Some(hint.threads_per_core))?;
                self.one_core_per_socket = hint.one_core_per_socket;
            }
            "cpu-bind" => {
                let (binding, verbose) = parsed(text, cpu_bind::parse)?;
                self.verbose.cpus = verbose;
                put(&mut self.cpu_bind, text, binding)?;
            }
            "distribution" => set(&mut self.distribution, text, str::parse)?,

            "mem" => set(&mut self.memory, text, |size| size.parse().map(Memory::Step))?,
            "mem-per-cpu" => set(&mut self.memory, text, |size| size.parse().map(Memory::PerCpu))?,
            "mem-per-gpu" => set(&mut self.memory, text, |size| size.parse().map(Memory::PerGpu))?,
            "mem-bind" => {
                let (binding, verbose) = parsed(text, mem_bind::parse)?;
                self.verbose.memory = verbose;
                put(&mut self.mem_bind, text, binding)?;
            }

            "overcommit" => self.overcommit = is_on(text),
            "omp" => self.omp = is_on(text),
            "overlap" => self.overlap = is_on(text),
            "exact" | "exclusive" => self.exact = is_on(text),
            _ => return Err(Refusal::bad_flag(format!("{text}: there is no flag --{flag}"))),
        }
        Ok(())
    }
}

fn is_on(text: &Text) -> bool {
    !matches!(text.value.trim(), "0" | "no" | "false")
}

fn parsed<T>(text: &Text, parse: impl Fn(&str) -> Result<T, String>) -> Result<T, Refusal> {
    parse(text.value.trim()).map_err(|cause| {
        let refusal = Refusal::bad_flag(format!("{text}: {cause}"));
        if text.asked {
            refusal
        } else {
            refusal.remedy("correct it, or override it with its flag")
        }
    })
}

fn set<T: PartialEq>(
    field: &mut Option<Given<T>>,
    text: &Text,
    parse: impl Fn(&str) -> Result<T, String>,
) -> Result<(), Refusal> {
    put(field, text, Some(parsed(text, parse)?))
}

/// Replaces a default. Two flags for one thing must agree.
fn put<T: PartialEq>(
    field: &mut Option<Given<T>>,
    text: &Text,
    value: Option<T>,
) -> Result<(), Refusal> {
    match (&*field, value) {
        (Some(earlier), Some(value)) if earlier.asked && earlier.value != value => {
            return Err(contradiction(earlier, text));
        }
        (_, Some(value)) => *field = Some(text.with(value)),
        (_, None) => {}
    }
    Ok(())
}
