//! Asks Flux where it has placed a job's tasks and GPUs. A task's variables give only the job's
//! totals.

use std::ops::RangeInclusive;
use std::thread;
use std::time::{Duration, Instant};

use serde_json::Value;
use steprun_discover::flux_command;
use steprun_plan::message::Refusal;

use super::{Outer, number, variable};

/// How long Flux may take to start the job's tasks on every node, and to answer a question.
const PATIENCE: Duration = Duration::from_secs(60);
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// Fills in this node's number in the Flux job, and its count of tasks. Both stay unknown if they
/// do not follow from the job's totals and Flux cannot be asked, as in a container that has no
/// `flux` command.
pub(super) fn count_tasks(outer: &mut Outer) -> Result<(), Refusal> {
    outer.nodes = number(&["FLUX_JOB_NNODES"])?.filter(|&nodes| nodes > 0);
    if outer.nodes == Some(1) {
        outer.node_rank = Some(0);
        outer.local_size = outer.size;
    } else if outer.nodes.is_some() && outer.nodes == outer.size {
        // Flux puts at least one task on each node of a job.
        outer.local_size = Some(1);
    } else if let Some(task_map) = task_map(outer.local_rank == Some(0))
        && let Some((node, tasks)) = node_of_task(&task_map, outer.rank)
    {
        outer.node_rank = Some(node);
        outer.local_size = Some(tasks);
    }
    Ok(())
}

/// Whether Flux confirms that `list`, the value of a variable such as `CUDA_VISIBLE_DEVICES`, names
/// exactly the GPUs that the job has on this node.
pub(super) fn names_all_gpus(outer: &Outer, list: &str) -> bool {
    let Some(node) = outer.node_rank else { return false };
    let Some(resources) = job_info("R") else { return false };
    match (gpus_of_node(&resources, node), IdSet::parse(list)) {
        (Some(granted), Some(listed)) => granted.has_same_ids(&listed),
        _ => false,
    }
}

fn job_info(key: &str) -> Option<String> {
    flux_command::ask(&["job", "info", &variable("FLUX_JOB_ID")?, key], PATIENCE).ok()
}

/// Returns the job's task map in its raw form. Flux logs the map once every task has started.
///
/// `flux job taskmap JOBID` waits for the same event, but waits forever if this node's copy of the
/// log is stale (see [`refresh_event_log`]). So steprun reads the log itself, and uses that command
/// only to convert the map.
fn task_map(is_first_on_node: bool) -> Option<String> {
    let deadline = Instant::now() + PATIENCE;
    let mut pause = FIRST_PAUSE;
    while Instant::now() < deadline {
        for line in job_info("guest.exec.eventlog")?.lines() {
            let event: Value = serde_json::from_str(line).ok()?;
            if event["name"] == "shell.start" {
                let map = event["context"].get("taskmap")?.to_string();
                return flux_command::ask(&["job", "taskmap", "--to=raw", &map], PATIENCE).ok();
            }
        }
        thread::sleep(pause);
        if is_first_on_node && pause > FIRST_PAUSE {
            refresh_event_log();
        }
        pause = LONGEST_PAUSE.min(pause * 2);
    }
    None
}

/// Writes a key to the job's key-value store, to bring this node's copy of the event log up to
/// date. In Flux 0.88, a broker that first reads the store just as the store changes can miss that
/// change, and keeps its stale copy until the next change.
fn refresh_event_log() {
    // FLUX_KVS_NAMESPACE names the job's own store. Without it, the key would be written to the
    // store of the whole Flux instance.
    if variable("FLUX_KVS_NAMESPACE").is_some() {
        let _ = flux_command::ask(&["kvs", "put", "steprun.refresh=1"], PATIENCE);
    }
}

/// Returns the number of the node that has task `rank`, and how many tasks that node has.
/// A raw task map (Flux's RFC 34) lists each node's tasks, as in `0-1;2`.
fn node_of_task(task_map: &str, rank: usize) -> Option<(usize, usize)> {
    for (node, tasks) in task_map.split(';').enumerate() {
        let tasks = IdSet::parse(tasks)?;
        if tasks.contains(rank) {
            return Some((node, tasks.len()));
        }
    }
    None
}

/// Returns the GPUs of the job's node number `node`, from the job's resource set (Flux's RFC 20).
/// The set groups nodes by the ranks of their brokers, and a job numbers its nodes in that order.
fn gpus_of_node(resources: &str, node: usize) -> Option<IdSet> {
    let resources: Value = serde_json::from_str(resources).ok()?;
    let mut runs_of_brokers = Vec::new();
    for group in resources["execution"]["R_lite"].as_array()? {
        for brokers in IdSet::parse(group["rank"].as_str()?)?.ranges {
            runs_of_brokers.push((brokers, group));
        }
    }
    runs_of_brokers.sort_by_key(|(brokers, _)| *brokers.start());
    let mut nodes_so_far = 0;
    for (brokers, group) in runs_of_brokers {
        nodes_so_far += brokers.count();
        if node < nodes_so_far {
            return IdSet::parse(group["children"]["gpu"].as_str()?);
        }
    }
    None
}

/// A set of numbers as Flux writes it, such as `0-3,8`.
struct IdSet {
    ranges: Vec<RangeInclusive<usize>>,
}

impl IdSet {
    fn parse(text: &str) -> Option<Self> {
        let mut ranges = Vec::new();
        for range in text.trim_matches(['[', ']']).split(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let first: u32 = first.parse().ok()?;
            let last: u32 = last.parse().ok()?;
            ranges.push(first as usize..=last as usize);
        }
        Some(Self { ranges })
    }

    fn contains(&self, id: usize) -> bool {
        self.ranges.iter().any(|range| range.contains(&id))
    }

    fn len(&self) -> usize {
        self.ranges.iter().map(|range| range.clone().count()).sum()
    }

    fn has_same_ids(&self, other: &Self) -> bool {
        let mut ids = self.ranges.iter().cloned().flatten();
        self.len() == other.len() && ids.all(|id| other.contains(id))
    }
}
