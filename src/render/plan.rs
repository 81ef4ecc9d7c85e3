//! A plan as `--dry-run` prints it: a table, or JSON.

use serde_json::{Map, Value, json};
use steprun_plan::message::{counted, ranges};
use steprun_plan::node::NodeIndex;
use steprun_plan::policy::DeviceScope;
use steprun_plan::{Allocation, MemoryPolicy, Plan, Task};

use super::columns;

pub fn json(allocation: &Allocation, plan: &Plan) -> Value {
    let task = |(rank, task): (usize, &Task)| {
        let set = task
            .env
            .iter()
            .filter_map(|(name, value)| Some(((*name).to_owned(), value.as_deref()?.into())));
        let unset: Vec<&str> =
            task.env.iter().filter(|(_, value)| value.is_none()).map(|(name, _)| *name).collect();
        let memory_policy = task.memory_policy.as_ref().map(|policy| match policy {
            MemoryPolicy::Bind(nodes) => json!({"bind": nodes}),
            MemoryPolicy::Prefer(node) => json!({"prefer": node}),
        });
        json!({"rank": rank, "cpus": task.cpus, "gpus": task.gpus, "numa": task.numa,
               "memory_policy": memory_policy, "env": set.collect::<Map<_, _>>(), "unset": unset})
    };
    let (hold, confinement) = (&plan.hold, &plan.confinement);
    json!({
        "version": 1,
        "job": {"id": allocation.job, "cpus": allocation.cpus, "gpus": allocation.gpus},
        "step": {"cpus": plan.cpus, "gpus": plan.gpus, "memory": plan.memory},
        "hold": {"cpus": hold.cpus, "gpus": hold.gpus, "memory": hold.memory},
        "enforced": {"cpus": confinement.cpus, "devices": confinement.devices, "memory": confinement.memory},
        "tasks": plan.tasks.iter().enumerate().map(task).collect::<Vec<_>>(),
        "notices": plan.notices.iter().map(|notice| &notice.text).collect::<Vec<_>>(),
    })
}

pub fn table(plan: &Plan) -> String {
    let row = |(rank, task): (usize, &Task)| {
        let set =
            task.env.iter().filter_map(|(name, value)| Some(format!("{name}={}", value.as_ref()?)));
        let mut numa = or_none(ranges(task.numa.iter().copied()));
        match &task.memory_policy {
            Some(MemoryPolicy::Bind(nodes)) => {
                numa += &format!(" (memory on {})", ranges(nodes.iter().copied()))
            }
            Some(MemoryPolicy::Prefer(node)) => numa += &format!(" (memory prefers {node})"),
            None => {}
        }
        [
            rank.to_string(),
            task.cpus.to_string(),
            numa,
            indices(&task.gpus),
            set.collect::<Vec<_>>().join(" "),
        ]
    };
    let heading = ["task", "CPUs", "NUMA", "GPUs", "environment"];
    summary(plan) + &columns(heading, plan.tasks.iter().enumerate().map(row))
}

fn summary(plan: &Plan) -> String {
    let mut text = format!("{} on CPUs {}", counted(plan.tasks.len(), "task"), plan.cpus);
    text += &match plan.gpus.as_slice() {
        [] => ", no GPU".to_owned(),
        gpus => format!(", GPUs {}", indices(gpus)),
    };
    text.extend(plan.memory.map(|memory| format!(", {memory} of memory")));
    let enforced = [
        (plan.confinement.cpus, "a cpuset"),
        (plan.confinement.devices != DeviceScope::None, "a device filter"),
        (plan.confinement.memory.is_some(), "a memory limit"),
    ];
    let enforced: Vec<&str> =
        enforced.into_iter().filter(|(on, _)| *on).map(|(_, part)| part).collect();
    if !enforced.is_empty() {
        text += &format!("; confined by {}", enforced.join(" and "));
    }
    text + "\n"
}

fn indices(gpus: &[NodeIndex]) -> String {
    or_none(ranges(gpus.iter().map(|gpu| gpu.0)))
}

fn or_none(list: String) -> String {
    if list.is_empty() { "-".into() } else { list }
}
