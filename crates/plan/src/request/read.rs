//! Maps each flag to the parser for its value, and to the field of the request that stores it.

use super::conflicts::contradiction;
use super::gpu_counts::{self, GpuCounts, Gres};
use super::words::{cpu_count, node_count, task_count};
use super::{Given, Memory, Request, cpu_bind, gpu_bind, gpu_part, mem_bind};
use crate::message::Refusal;

/// A flag's value before it is parsed, with where the value came from.
type Text<'a> = Given<&'a str>;

impl Request {
    /// Parses and stores the value of the flag with this long name. The value comes from the
    /// command line or is the job's default.
    pub(super) fn read(&mut self, flag: &str, text: &Text) -> Result<(), Refusal> {
        match flag {
            "nodes" => set(&mut self.nodes, text, node_count)?,
            "ntasks" => set(&mut self.tasks, text, task_count)?,
            "ntasks-per-node" => set(&mut self.tasks_per_node, text, task_count)?,
            "ntasks-per-socket" => set(&mut self.tasks_per_socket, text, task_count)?,
            "ntasks-per-core" => set(&mut self.tasks_per_core, text, task_count)?,
            "ntasks-per-gpu" => set(&mut self.tasks_per_gpu, text, task_count)?,
            "tres-per-task" => {
                let tres = parsed(text, |list| gpu_counts::parse_tres_per_task(list, text.asked))?;
                put(&mut self.cpus_per_task, text, tres.cpus)?;
                put(&mut self.gpus_per_task, text, tres.gpus)?;
            }

            "gres" => match parsed(text, gpu_counts::parse_gres)? {
                Gres::Whole(counts) => put(&mut self.gpus_per_node, text, Some(counts))?,
                Gres::Part(counts, part) => {
                    put(&mut self.gpus_per_node, text, Some(counts))?;
                    put(&mut self.gpu_part, text, Some(part))?;
                }
                Gres::All(all) => put(&mut self.all_gpus, text, Some(all))?,
            },
            "gpu-memory" => set(&mut self.gpu_part, text, gpu_part::parse_memory)?,
            "gpu-list" => set(&mut self.gpu_list, text, gpu_part::parse_list)?,
            "gpus" => set(&mut self.gpus, text, GpuCounts::parse)?,
            "gpus-per-node" => set(&mut self.gpus_per_node, text, GpuCounts::parse)?,
            "gpus-per-socket" => set(&mut self.gpus_per_socket, text, GpuCounts::parse)?,
            "gpus-per-task" => set(&mut self.gpus_per_task, text, GpuCounts::parse)?,
            "gpu-bind" => {
                let (binding, verbose) = parsed(text, gpu_bind::parse)?;
                self.verbose.gpus |= verbose;
                put(&mut self.gpu_bind, text, binding)?;
            }
            "tres-bind" => {
                let (binding, verbose) =
                    parsed(text, |list| gpu_bind::parse_tres(list, text.asked))?;
                self.verbose.gpus |= verbose;
                put(&mut self.gpu_bind, text, binding)?;
                let mut entries = text.value.split('+');
                if let Some(nics) =
                    entries.find_map(|entry| entry.strip_prefix(gpu_bind::NIC_PREFIX))
                {
                    self.read("nic-bind", &text.with(nics))?;
                }
            }
            "nic-bind" => set(&mut self.nic_bind, text, gpu_bind::parse_nic_binding)?,
            "gres-flags" => set(&mut self.gres_flags, text, gpu_bind::parse_gres_flags)?,

            "cpus-per-task" => set(&mut self.cpus_per_task, text, cpu_count)?,
            "cpus-per-gpu" => set(&mut self.cpus_per_gpu, text, cpu_count)?,
            "threads-per-core" => {
                set(&mut self.threads_per_core, text, cpu_count)?;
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

/// Whether a flag that takes no value, such as `--overlap`, is on. The job's environment variable
/// for such a flag can turn it off with `0`, `no` or `false`.
fn is_on(text: &Text) -> bool {
    !matches!(text.value.trim(), "0" | "no" | "false")
}

/// Runs `parse` on a flag's value, and turns its error into a refusal that quotes the flag.
fn parsed<T>(text: &Text, parse: impl Fn(&str) -> Result<T, String>) -> Result<T, Refusal> {
    parse(text.value.trim()).map_err(|cause| {
        let refusal = Refusal::bad_flag(format!("{text}: {cause}"));
        if text.asked {
            refusal
        } else {
            refusal.remedy("correct the value, or override it with its flag")
        }
    })
}

/// Parses a flag's value and stores it in `field`.
fn set<T: PartialEq>(
    field: &mut Option<Given<T>>,
    text: &Text,
    parse: impl Fn(&str) -> Result<T, String>,
) -> Result<(), Refusal> {
    put(field, text, Some(parsed(text, parse)?))
}

/// Stores a flag's value in a `field` of the step's request, in place of the job's default. If
/// another flag has already set the field, the two values must be equal.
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
