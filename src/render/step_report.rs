//! `--report`: what a step had against what it used on all its nodes, and the advice.

use serde::{Deserialize, Serialize};
use steprun_ledger::Usage;
use steprun_plan::message::{counted, printable};
use steprun_plan::units::Bytes;

use super::advice::{advice, is_idle};
use super::columns;
use super::job_advice::{JobUse, Use};
use super::usage::{
    UNKNOWN, cpu_efficiency, gpu_loads, labelled, percent, share, size, status, time,
};

/// The table of a larger step leaves out the rest of its nodes.
const MAX_ROWS: usize = 16;

/// One node's part of a step.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct NodeUsage {
    pub host: String,
    pub usage: Usage,
    pub of_job: OfJob,
}

/// The resources of which the step had all that its job has on the node, because it did not ask
/// for any of its own. Advice on those is advice on the job's request.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct OfJob {
    pub is_slurm: bool,
    pub cpus: bool,
    pub gpus: bool,
    pub memory_bytes: Option<u64>,
}

/// Whole lines, for standard error. `nodes` are those whose figures are known, of `node_count`.
pub fn text(step: &str, nodes: &[NodeUsage], node_count: usize) -> String {
    let Some(busiest) = busiest(nodes) else { return String::new() };
    let place = match nodes {
        _ if node_count == 1 => String::new(),
        [only] => format!(" on {}, 1 of its {node_count} nodes", printable(&only.host)),
        _ if nodes.len() < node_count => format!(" on {} of its {node_count} nodes", nodes.len()),
        _ => format!(" on {node_count} nodes"),
    };
    let name = printable(&busiest.usage.name);
    let mut text = format!(
        "steprun: step {step} ({name}) ended with status {}{place}\n",
        status(&busiest.usage)
    );
    text += &labelled("time", &time_row(&busiest.usage));
    text += &labelled("CPUs", &cpu_row(nodes));
    text += &labelled("memory", &memory_row(&busiest, nodes.len()));
    if nodes.len() == 1 {
        text += &gpu_rows(&busiest.usage);
    } else {
        text += &gpu_sums(nodes);
    }
    for line in all_advice(&busiest) {
        text += &labelled("advice", &line);
    }
    if nodes.len() > 1 {
        text += &node_table(nodes);
    }
    text
}

/// A node that has, of each resource, the figures of the node that needed the most. Every node of a
/// step asks for the same, so that is what the advice must leave room for.
fn busiest(nodes: &[NodeUsage]) -> Option<NodeUsage> {
    let (first, others) = nodes.split_first()?;
    let mut all = first.clone();
    for node in others {
        let (most, usage) = (&mut all.usage, &node.usage);
        if cpus_per_task(usage) > cpus_per_task(most) {
            most.tasks = usage.tasks;
            most.cpus = usage.cpus;
            most.cpu_seconds = usage.cpu_seconds;
        }
        if usage.peak_memory_bytes > most.peak_memory_bytes {
            all.host = node.host.clone();
            all.of_job.memory_bytes = node.of_job.memory_bytes;
            most.peak_memory_bytes = usage.peak_memory_bytes;
            most.memory_limit_bytes = usage.memory_limit_bytes;
        }
        if busy_gpus(usage) > busy_gpus(most) {
            most.gpus = usage.gpus.clone();
        }
        most.seconds = most.seconds.max(usage.seconds);
        most.waited_seconds = most.waited_seconds.max(usage.waited_seconds);
        most.status = most.status.max(usage.status);
        most.ended_by = most.ended_by.or(usage.ended_by);
        most.oom_kills =
            [most.oom_kills, usage.oom_kills].into_iter().flatten().reduce(u64::saturating_add);
        most.met_memory_limit = most.met_memory_limit.max(usage.met_memory_limit);
    }
    if !others.is_empty() {
        let gpus = nodes.iter().flat_map(|node| &node.usage.gpus);
        let peak = gpus.filter_map(|gpu| gpu.peak_memory_bytes).max();
        for gpu in &mut all.usage.gpus {
            gpu.peak_memory_bytes = peak;
        }
    }
    Some(all)
}

/// The CPU time of each task, on average.
fn cpus_per_task(usage: &Usage) -> Option<f64> {
    Some(usage.cpu_seconds? / usage.tasks.max(1) as f64)
}

/// A GPU that could not be measured counts as busy.
fn busy_gpus(usage: &Usage) -> usize {
    usage.gpus.iter().filter(|gpu| !is_idle(gpu)).count()
}

fn time_row(usage: &Usage) -> String {
    if usage.waited_seconds < 0.1 {
        return time(usage.seconds);
    }
    format!("{}, after waiting {}", time(usage.seconds), time(usage.waited_seconds))
}

fn cpu_row(nodes: &[NodeUsage]) -> String {
    let usages = nodes.iter().map(|node| &node.usage);
    let cpus = usages.clone().map(|usage| usage.cpus).fold(0, usize::saturating_add);
    let had: f64 = usages.clone().map(|usage| usage.seconds * usage.cpus as f64).sum();
    let used: Option<f64> = usages.map(|usage| usage.cpu_seconds).sum();
    let efficiency = percent(used.and_then(|used| share(used, had)));
    format!("had {cpus}, efficiency {efficiency}, CPU time {}", used.map_or(UNKNOWN.into(), time))
}

fn memory_row(busiest: &NodeUsage, nodes: usize) -> String {
    let usage = &busiest.usage;
    let each = if nodes > 1 { " a node" } else { "" };
    let mut row = match (usage.memory_limit_bytes, busiest.of_job.memory_bytes) {
        (Some(limit), _) => format!("had {}{each}", size(Some(limit))),
        (None, Some(of_job)) => format!("had the job's {}{each}", size(Some(of_job))),
        (None, None) => "no limit".into(),
    };
    row += &format!(", peak {}", size(usage.peak_memory_bytes));
    if nodes > 1 {
        row += &format!(" on {}", printable(&busiest.host));
    }
    if let Some(kills @ 1..) = usage.oom_kills {
        row += &format!(", {kills} killed for lack of it");
    }
    row
}

fn gpu_rows(usage: &Usage) -> String {
    let mut rows = String::new();
    for gpu in &usage.gpus {
        let part =
            gpu.part_bytes.map_or(String::new(), |part| format!("had {}, ", size(Some(part))));
        let row = format!(
            "{part}busy {}, peak memory {}",
            percent(gpu.busy),
            size(gpu.peak_memory_bytes)
        );
        rows += &labelled(&format!("GPU {}", gpu.index), &row);
    }
    rows
}

fn gpu_sums(nodes: &[NodeUsage]) -> String {
    let gpus = Vec::from_iter(nodes.iter().flat_map(|node| &node.usage.gpus));
    if gpus.is_empty() {
        return String::new();
    }
    let loads = Vec::from_iter(gpus.iter().filter_map(|gpu| gpu.busy));
    let busy = percent(share(loads.iter().sum(), loads.len() as f64));
    let peak = size(gpus.iter().filter_map(|gpu| gpu.peak_memory_bytes).max());
    labelled("GPUs", &format!("had {}, busy {busy}, highest peak memory {peak}", gpus.len()))
}

fn node_table(nodes: &[NodeUsage]) -> String {
    let header = ["NODE", "STATUS", "TIME", "CPUS", "CPU USE", "PEAK MEM", "GPU USE"];
    let table = columns(header, nodes.iter().take(MAX_ROWS).map(node_row));
    let mut text = String::from_iter(table.lines().map(|line| format!("  {line}\n")));
    if nodes.len() > MAX_ROWS {
        text += &format!("  and {}\n", counted(nodes.len() - MAX_ROWS, "other node"));
    }
    text
}

fn node_row(NodeUsage { host, usage, .. }: &NodeUsage) -> [String; 7] {
    [
        host.clone(),
        status(usage),
        time(usage.seconds),
        usage.cpus.to_string(),
        percent(cpu_efficiency(usage)),
        size(usage.peak_memory_bytes),
        gpu_loads(usage),
    ]
}

/// The advice on the step's own flags, and then on the job's.
fn all_advice(NodeUsage { usage, of_job, .. }: &NodeUsage) -> Vec<String> {
    let mut own = usage.clone();
    let mut job = JobUse {
        is_slurm: of_job.is_slurm,
        is_of_one_step: true,
        seconds: usage.seconds,
        has_failed: usage.has_failed(),
        tasks: usage.tasks,
        ..JobUse::default()
    };
    if of_job.gpus {
        job.gpus = Some(Use { had: usage.gpus.len(), used: busy_gpus(usage) });
        own.gpus.clear();
    }
    if let Some(had) = of_job.memory_bytes.map(Bytes) {
        if usage.oom_kills > Some(0) {
            job.exhausted_memory = Some(had);
        }
        job.memory = usage.peak_memory_bytes.map(|peak| Use { had, used: Bytes(peak) });
    }
    if let Some(cpu_seconds) = usage.cpu_seconds
        && of_job.cpus
    {
        job.cpus = Some(Use { had: usage.cpus, used: cpu_seconds / usage.seconds });
    }
    advice(&own).into_iter().chain(job.advice()).collect()
}

#[cfg(test)]
mod tests {
    use steprun_ledger::GpuUsage;
    use steprun_plan::node::NodeIndex;

    use super::*;

    fn gpu(index: usize, busy: Option<f64>) -> GpuUsage {
        let peak_memory_bytes = busy.map(|_| 30 << 30);
        GpuUsage { index: NodeIndex(index), busy, peak_memory_bytes, ..GpuUsage::default() }
    }

    fn assert_is_in_the_manual(printed: &str, expected: &str) {
        assert_eq!(printed, expected);
        assert!(include_str!("../../docs/usage.md").contains(expected));
    }

    #[test]
    fn the_report_sets_what_was_had_against_what_was_used() {
        let usage = Usage {
            name: "train".into(),
            seconds: 185.0,
            waited_seconds: 12.0,
            tasks: 2,
            cpus: 16,
            held_cpus: true,
            cpu_seconds: Some(2664.0),
            memory_limit_bytes: Some(100 << 30),
            held_memory: true,
            peak_memory_bytes: Some(1229 << 20),
            gpus: vec![gpu(0, Some(0.93)), gpu(1, None)],
            ..Usage::default()
        };
        let expected = "steprun: step 3 (train) ended with status 0
  time    3m05s, after waiting 12s
  CPUs    had 16, efficiency 90%, CPU time 44m24s
  memory  had 100G, peak 1.2G
  GPU 0   busy 93%, peak memory 30G
  GPU 1   busy unknown, peak memory unknown
  advice  asked for 100G, used 1.2G: try --mem=2G
";
        let node = NodeUsage { usage, ..NodeUsage::default() };
        assert_is_in_the_manual(&text("3", &[node], 1), expected);
    }

    #[test]
    fn the_advice_on_a_job_leaves_room_for_each_resources_busiest_node() {
        let node = |host: &str, cpu_seconds, peak: u64, loads: [f64; 4]| NodeUsage {
            host: host.into(),
            usage: Usage {
                name: "train".into(),
                seconds: 600.0,
                tasks: 2,
                cpus: 32,
                cpu_seconds: Some(cpu_seconds),
                peak_memory_bytes: Some(peak << 30),
                gpus: (0..4).map(|index| gpu(index, Some(loads[index]))).collect(),
                ..Usage::default()
            },
            of_job: OfJob { is_slurm: true, cpus: true, gpus: true, memory_bytes: Some(200 << 30) },
        };
        let nodes = [
            node("gpu1", 3000.0, 8, [0.9, 0.0, 0.0, 0.0]),
            node("gpu2", 600.0, 20, [0.8, 0.7, 0.0, 0.0]),
        ];
        let expected = "steprun: step srun0 (train) ended with status 0 on 2 nodes
  time    10m00s
  CPUs    had 64, efficiency 9%, CPU time 1h00m
  memory  had the job's 200G a node, peak 20G on gpu2
  GPUs    had 8, busy 30%, highest peak memory 30G
  advice  the job had 4 GPUs a node, and this step used 2: try #SBATCH --gres=gpu:2
  advice  the job had 200G a node, and this step used 20G: try #SBATCH --mem=25G
  advice  the job had 32 CPUs a node, and this step used 5.0: try #SBATCH --cpus-per-task=3, for 2 tasks a node
  NODE  STATUS  TIME    CPUS  CPU USE  PEAK MEM  GPU USE
  gpu1  0       10m00s  32    16%      8G        0:90% 1:0% 2:0% 3:0%
  gpu2  0       10m00s  32    3%       20G       0:80% 1:70% 2:0% 3:0%
";
        assert_is_in_the_manual(&text("srun0", &nodes, 2), expected);
    }
}
