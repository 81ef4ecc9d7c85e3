//! A step's plan as `--dry-run` prints it: as a table, or as JSON.

use serde_json::{Map, Value, json};
use steprun_plan::message::{counted, ranges};
use steprun_plan::node::NodeIndex;
use steprun_plan::policy::DeviceScope;
use steprun_plan::{Allocation, MemoryPolicy, Plan, Task};

use super::columns;

/// The plan in the format of `--dry-run --json`, which `--status-fd` uses too.
pub fn json(allocation: &Allocation, plan: &Plan) -> Value {
    let Plan { hold, confinement, .. } = plan;
    let tasks: Vec<Value> =
        plan.tasks.iter().enumerate().map(|(rank, task)| task_json(rank, task)).collect();
    let notices: Vec<&String> = plan.notices.iter().map(|notice| &notice.text).collect();
    json!({
        "version": 1,
        "job": {"id": allocation.job, "cpus": allocation.cpus, "gpus": allocation.gpus},
        "step": {"cpus": plan.cpus, "gpus": plan.gpus, "memory": plan.memory},
        "hold": {"cpus": hold.cpus, "gpus": hold.gpus, "memory": hold.memory},
        "enforced": {
            "cpus": confinement.cpus,
            "devices": confinement.devices,
            "memory": confinement.memory,
        },
        "tasks": tasks,
        "notices": notices,
    })
}

fn task_json(rank: usize, task: &Task) -> Value {
    let mut set = Map::new();
    let mut unset = Vec::new();
    for (name, value) in &task.env {
        if let Some(value) = value {
            set.insert(name.to_string(), value.as_str().into());
        } else {
            unset.push(name);
        }
    }
    let memory_policy = match &task.memory_policy {
        Some(MemoryPolicy::Bind(nodes)) => json!({"bind": nodes}),
        Some(MemoryPolicy::Prefer(node)) => json!({"prefer": node}),
        None => Value::Null,
    };
    json!({
        "rank": rank,
        "cpus": task.cpus,
        "gpus": task.gpus,
        "numa": task.numa,
        "memory_policy": memory_policy,
        "env": set,
        "unset": unset,
    })
}

/// The plan as a line that sums up the step, followed by a table with a row for each task.
pub fn table(plan: &Plan) -> String {
    let header = ["task", "CPUs", "NUMA", "GPUs", "environment"];
    let rows = plan.tasks.iter().enumerate().map(|(rank, task)| task_row(rank, task));
    summary(plan) + &columns(header, rows)
}

fn task_row(rank: usize, task: &Task) -> [String; 5] {
    let mut numa = list_or_dash(task.numa.iter().copied());
    match &task.memory_policy {
        Some(MemoryPolicy::Bind(nodes)) => {
            numa += &format!(" (memory on {})", ranges(nodes.iter().copied()));
        }
        Some(MemoryPolicy::Prefer(node)) => numa += &format!(" (memory prefers {node})"),
        None => {}
    }
    let mut assignments = Vec::new();
    for (name, value) in &task.env {
        if let Some(value) = value {
            assignments.push(format!("{name}={value}"));
        }
    }
    [rank.to_string(), task.cpus.to_string(), numa, gpu_list(&task.gpus), assignments.join(" ")]
}

/// A line such as `2 tasks on CPUs 0-7, GPUs 0-1; confined by a cpuset and a device filter`.
fn summary(plan: &Plan) -> String {
    let mut text = format!("{} on CPUs {}", counted(plan.tasks.len(), "task"), plan.cpus);
    if plan.gpus.is_empty() {
        text += ", no GPU";
    } else {
        text += &format!(", GPUs {}", gpu_list(&plan.gpus));
    }
    if let Some(memory) = plan.memory {
        text += &format!(", {memory} of memory");
    }
    let mut confined_by = Vec::new();
    if plan.confinement.cpus {
        confined_by.push("a cpuset");
    }
    if plan.confinement.devices != DeviceScope::None {
        confined_by.push("a device filter");
    }
    if plan.confinement.memory.is_some() {
        confined_by.push("a memory limit");
    }
    if !confined_by.is_empty() {
        text += &format!("; confined by {}", confined_by.join(" and "));
    }
    text + "\n"
}

fn gpu_list(gpus: &[NodeIndex]) -> String {
    list_or_dash(gpus.iter().map(|gpu| gpu.0))
}

/// Writes ascending numbers as a list such as `0-3,8`, or as `-` if there are no numbers.
fn list_or_dash(numbers: impl IntoIterator<Item = usize>) -> String {
    let list = ranges(numbers);
    if list.is_empty() { "-".into() } else { list }
}
