//! The options that keep a container to the task's CPUs and memory.

use steprun_plan::message::{Notice, Refusal};
use steprun_plan::units::{Bytes, CpuSet};
use steprun_plan::{MemoryPolicy, Task};

use super::command_line::Flag;
use super::engine::Engine;

const CPUS: &[&str] = &["--cpuset-cpus"];
const MEMORY: &[&str] = &["-m", "--memory"];

/// The CPUs and memory that one task's container may use.
pub struct Limits<'a> {
    pub task: &'a Task,
    pub memory: Option<Bytes>,
}

impl Limits<'_> {
    /// Returns the options that apply the task's limits. Where the user has given such an option,
    /// it is kept if it is within the task's limit, and refused otherwise.
    pub fn flags(&self, user_flags: &[Flag], engine: &Engine) -> Result<Vec<Flag>, Refusal> {
        let mut flags = Vec::new();
        let cpus = &self.task.cpus;
        match last_flag(user_flags, CPUS) {
            Some(flag) if !is_within(flag, cpus) => {
                return Err(Refusal::bad_flag(format!(
                    "{flag} is not among the task's CPUs, {cpus}"
                ))
                .remedy("leave it out: the container gets the task's CPUs"));
            }
            None if engine.has_cpusets => flags.push(Flag::new(CPUS[0], cpus.to_string())),
            _ => {}
        }
        if let Some(MemoryPolicy::Bind(nodes)) = &self.task.memory_policy
            && engine.has_cpusets
        {
            let nodes: Vec<String> = nodes.iter().map(usize::to_string).collect();
            flags.push(Flag::new("--cpuset-mems", nodes.join(",")));
        }
        let Some(limit) = self.memory else { return Ok(flags) };
        match last_flag(user_flags, MEMORY) {
            Some(flag)
                if !bytes_in(&flag.text()).is_some_and(|bytes| (1..=limit.0).contains(&bytes)) =>
            {
                let cause = format!("{flag} is not within the task's memory, {}", limit.rounded());
                return Err(Refusal::bad_flag(cause).remedy("leave it out, and give steprun --mem"));
            }
            None if engine.limits_memory => {
                flags.push(Flag::new("--memory", limit.0.to_string()));
                // By default, Docker allows as much swap again as the memory limit.
                if last_flag(user_flags, &["--memory-swap"]).is_none() {
                    flags.push(Flag::new("--memory-swap", limit.0.to_string()));
                }
            }
            _ => {}
        }
        Ok(flags)
    }

    /// Returns a message that names the task's CPU and memory limits that the container engine
    /// cannot enforce, if there are any.
    pub fn shortfall(&self, engine: &Engine, all_cpus: &CpuSet) -> Option<String> {
        // A container that no daemon starts inherits the task's own limits.
        if !engine.is_daemon {
            return None;
        }
        let lacks_cpus = !engine.has_cpusets && self.task.cpus != *all_cpus;
        let lacks_memory = !engine.limits_memory && self.memory.is_some();
        let (what, controllers) = match (lacks_cpus, lacks_memory) {
            (false, false) => return None,
            (true, false) => ("CPUs", "cpuset controller"),
            (false, true) => ("memory", "memory controller"),
            (true, true) => ("CPUs and memory", "cpuset and memory controllers"),
        };
        Some(format!(
            "the container is not kept to the task's {what}: its daemon lacks the {controllers}"
        ))
    }
}

/// Turns the message about an unenforced limit into a refusal if the site requires confinement, and
/// otherwise into a warning.
pub fn warn_or_refuse(shortfall: String, is_required: bool) -> Result<Notice, Refusal> {
    if is_required {
        return Err(Refusal::unconfined(shortfall)
            .remedy("delegate that to the daemon's user, or run the container without a daemon"));
    }
    Ok(Notice::warning(shortfall))
}

fn last_flag<'f>(flags: &'f [Flag], names: &[&str]) -> Option<&'f Flag> {
    flags.iter().rfind(|flag| flag.is(names))
}

fn is_within(flag: &Flag, cpus: &CpuSet) -> bool {
    flag.text().parse::<CpuSet>().is_ok_and(|named| !named.is_empty() && named.is_subset(cpus))
}

/// Reads a size as Docker does: `512m`, `1.5GB`, `2GiB` or a number of bytes.
fn bytes_in(text: &str) -> Option<u64> {
    let text = text.to_ascii_lowercase();
    let text = text.trim_end_matches('b').trim_end_matches('i');
    let number = text.trim_end_matches(char::is_alphabetic);
    let unit = &text[number.len()..];
    let power = ["", "k", "m", "g", "t", "p"].iter().position(|known| *known == unit)?;
    Some((number.trim().parse::<f64>().ok()? * 1024f64.powi(power as i32)) as u64)
}
