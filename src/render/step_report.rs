//! The text of `--report`: what a step had, what the step used, and what to ask for next time.

use serde::{Deserialize, Serialize};
use steprun_ledger::{GpuUsage, Usage};
use steprun_plan::message::{counted, printable};
use steprun_plan::units::Bytes;

use super::advice::{advice, is_idle};
use super::job_advice::{JobUse, Use};
use super::table::columns_within;
use super::usage::{COLUMNS, UNKNOWN, cells, joined, labelled, percent, share, size, status, time};

/// The most nodes that the report's table lists. A last line counts the remaining nodes.
const MAX_NODES_LISTED: usize = 16;

/// A wait for resources that is shorter than this many seconds is not mentioned in the report.
const SHORTEST_REPORTED_WAIT: f64 = 0.1;

/// What a step had and used on one of its nodes.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct NodeUsage {
    pub host: String,
    pub usage: Usage,
    pub of_job: OfJob,
}

/// Says which resources a step inherited whole from its job, because the step's flags did not ask
/// for them. Advice on an inherited resource is advice on the job's request, not on the step's.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct OfJob {
    /// Whether the job is Slurm's, so that advice can be written as `#SBATCH` lines.
    pub is_slurm: bool,
    /// Whether the step inherited all the CPUs that the job has on the node.
    pub cpus: bool,
    /// Whether the step inherited all the GPUs that the job has on the node.
    pub gpus: bool,
    /// The job's memory on the node, if the step had no memory limit of its own.
    pub memory_bytes: Option<u64>,
}

/// Returns the report on the step with the id `step`, as whole lines. The step ran on `node_count`
/// nodes, and `nodes` has the figures of the nodes that have ended, which may be fewer.
pub fn text(step: &str, nodes: &[NodeUsage], node_count: usize) -> String {
    let Some(busiest) = busiest(nodes) else { return String::new() };
    let place = match nodes {
        _ if node_count == 1 => String::new(),
        [only] => format!(" on {}, 1 of its {node_count} nodes", printable(&only.host)),
        _ if nodes.len() < node_count => format!(" on {} of its {node_count} nodes", nodes.len()),
        _ => format!(" on {node_count} nodes"),
    };
    let name = printable(&busiest.usage.name);
    let status = status(&busiest.usage);
    let mut text = format!("steprun: step {step} ({name}) ended with status {status}{place}\n");
    text += &labelled("time", &time_row(&busiest.usage));
    text += &labelled("CPUs", &cpu_row(nodes));
    text += &labelled("memory", &memory_row(&busiest, nodes.len()));
    if nodes.len() == 1 {
        text += &row_for_each_gpu(&busiest.usage);
    } else {
        text += &row_for_all_gpus(nodes);
    }
    for line in all_advice(&busiest) {
        text += &labelled("advice", &line);
    }
    if nodes.len() > 1 {
        text += &node_table(nodes);
    }
    text
}

/// Combines the nodes' figures by taking, for each resource, the node that used the most of that
/// resource. A step asks for the same on every node, so the advice must suit the neediest node.
fn busiest(nodes: &[NodeUsage]) -> Option<NodeUsage> {
    let (first, others) = nodes.split_first()?;
    let mut combined = first.clone();
    for node in others {
        keep_higher_figures(&mut combined, node);
    }
    if !others.is_empty() {
        let peak = all_gpus(nodes).filter_map(|gpu| gpu.peak_memory_bytes).max();
        for gpu in &mut combined.usage.gpus {
            gpu.peak_memory_bytes = peak;
        }
    }
    Some(combined)
}

/// For each resource of which `node` used more than `combined` shows, copies the figures of `node`
/// into `combined`.
fn keep_higher_figures(combined: &mut NodeUsage, node: &NodeUsage) {
    let most = &mut combined.usage;
    let usage = &node.usage;
    if cpu_seconds_per_task(usage) > cpu_seconds_per_task(most) {
        most.tasks = usage.tasks;
        most.cpus = usage.cpus;
        most.cpu_seconds = usage.cpu_seconds;
    }
    if usage.peak_memory_bytes > most.peak_memory_bytes {
        combined.host = node.host.clone();
        combined.of_job.memory_bytes = node.of_job.memory_bytes;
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
    if let Some(kills) = usage.oom_kills {
        most.oom_kills = Some(most.oom_kills.unwrap_or(0).saturating_add(kills));
    }
    most.met_memory_limit = most.met_memory_limit.max(usage.met_memory_limit);
}

fn cpu_seconds_per_task(usage: &Usage) -> Option<f64> {
    Some(usage.cpu_seconds? / usage.tasks.max(1) as f64)
}

/// Counts the GPUs that the step kept busy. A GPU whose load could not be measured counts as busy.
fn busy_gpus(usage: &Usage) -> usize {
    usage.gpus.iter().filter(|gpu| !is_idle(gpu)).count()
}

fn all_gpus(nodes: &[NodeUsage]) -> impl Iterator<Item = &GpuUsage> {
    nodes.iter().flat_map(|node| &node.usage.gpus)
}

fn time_row(usage: &Usage) -> String {
    if usage.waited_seconds < SHORTEST_REPORTED_WAIT {
        return time(usage.seconds);
    }
    format!("{}, after waiting {}", time(usage.seconds), time(usage.waited_seconds))
}

fn cpu_row(nodes: &[NodeUsage]) -> String {
    let mut cpus: usize = 0;
    let mut available_seconds = 0.0;
    for NodeUsage { usage, .. } in nodes {
        cpus = cpus.saturating_add(usage.cpus);
        available_seconds += usage.seconds * usage.cpus as f64;
    }
    let used_seconds: Option<f64> = nodes.iter().map(|node| node.usage.cpu_seconds).sum();
    let efficiency = percent(used_seconds.and_then(|used| share(used, available_seconds)));
    let cpu_time = used_seconds.map_or(UNKNOWN.into(), time);
    format!("had {cpus}, efficiency {efficiency}, CPU time {cpu_time}")
}

fn memory_row(busiest: &NodeUsage, node_count: usize) -> String {
    let usage = &busiest.usage;
    let each = if node_count > 1 { " a node" } else { "" };
    let mut row = match (usage.memory_limit_bytes, busiest.of_job.memory_bytes) {
        (Some(limit), _) => format!("had {}{each}", size(Some(limit))),
        (None, Some(of_job)) => format!("had the job's {}{each}", size(Some(of_job))),
        (None, None) => "no limit".into(),
    };
    row += &format!(", peak {}", size(usage.peak_memory_bytes));
    if node_count > 1 {
        row += &format!(" on {}", printable(&busiest.host));
    }
    if let Some(kills @ 1..) = usage.oom_kills {
        row += &format!(", {kills} killed for lack of it");
    }
    row
}

fn row_for_each_gpu(usage: &Usage) -> String {
    let mut rows = String::new();
    for gpu in &usage.gpus {
        let mut row = String::new();
        if gpu.part_bytes.is_some() {
            row += &format!("had {}, ", size(gpu.part_bytes));
        }
        row += &format!("busy {}, peak memory {}", percent(gpu.busy), size(gpu.peak_memory_bytes));
        rows += &labelled(&format!("GPU {}", gpu.index), &row);
    }
    rows
}

fn row_for_all_gpus(nodes: &[NodeUsage]) -> String {
    let count = all_gpus(nodes).count();
    if count == 0 {
        return String::new();
    }
    let loads: Vec<f64> = all_gpus(nodes).filter_map(|gpu| gpu.busy).collect();
    let busy = percent(share(loads.iter().sum(), loads.len() as f64));
    let peak = size(all_gpus(nodes).filter_map(|gpu| gpu.peak_memory_bytes).max());
    labelled("GPUs", &format!("had {count}, busy {busy}, highest peak memory {peak}"))
}

fn node_table(nodes: &[NodeUsage]) -> String {
    let header = joined(&[&["NODE"], &COLUMNS]);
    let rows = nodes.iter().take(MAX_NODES_LISTED).map(node_row);
    let mut text = String::new();
    // The table of `--report` goes to standard error, so it is not wrapped to the width of standard
    // output.
    for line in columns_within(None, header, rows).lines() {
        text += &format!("  {line}\n");
    }
    if nodes.len() > MAX_NODES_LISTED {
        text += &format!("  and {}\n", counted(nodes.len() - MAX_NODES_LISTED, "other node"));
    }
    text
}

fn node_row(NodeUsage { host, usage, .. }: &NodeUsage) -> [String; 7] {
    joined(&[std::slice::from_ref(host), &cells(usage)])
}

/// Returns the advice on the step's own flags, followed by the advice on the job's request.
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

    fn node_usage(host: &str, cpu_seconds: f64, peak_gib: u64, loads: [f64; 4]) -> NodeUsage {
        NodeUsage {
            host: host.into(),
            usage: Usage {
                name: "train".into(),
                seconds: 600.0,
                tasks: 2,
                cpus: 32,
                cpu_seconds: Some(cpu_seconds),
                peak_memory_bytes: Some(peak_gib << 30),
                gpus: (0..4).map(|index| gpu(index, Some(loads[index]))).collect(),
                ..Usage::default()
            },
            of_job: OfJob { is_slurm: true, cpus: true, gpus: true, memory_bytes: Some(200 << 30) },
        }
    }

    #[test]
    fn the_advice_on_a_job_leaves_room_for_each_resources_busiest_node() {
        let nodes = [
            node_usage("gpu1", 3000.0, 8, [0.9, 0.0, 0.0, 0.0]),
            node_usage("gpu2", 600.0, 20, [0.8, 0.7, 0.0, 0.0]),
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
