//! How many GPUs a job has on each of its nodes, which no variable says.
//!
//! A step that asks for more than its node has is not refused by Slurm: it waits for ever.

use std::collections::HashMap;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use steprun_discover::brackets::expand;
use steprun_plan::limits::MAX_TASKS;

/// Asks Slurm's controller, once for all the nodes.
pub fn count_by_node(job: &str) -> Result<HashMap<String, usize>> {
    let mut scontrol = Command::new("scontrol");
    scontrol.args(["--details", "show", "job", job]).stdin(Stdio::null());
    let output = scontrol.output().context("cannot run scontrol")?;
    let errors = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "scontrol failed: {}", errors.trim());
    parse(&String::from_utf8_lossy(&output.stdout), job)
}

/// Reads lines such as `Nodes=n[1-2] CPU_IDs=0-1 Mem=64 GRES=gpu:v100:2(IDX:0-1),gpu:a100:0(IDX:)`.
/// For the id of an array's last job, `scontrol` prints all the jobs of the array.
fn parse(text: &str, job: &str) -> Result<HashMap<String, usize>> {
    let mut counts = HashMap::new();
    let mut is_our_job = false;
    for line in text.lines() {
        let Some(first_word) = line.split_whitespace().next() else { continue };
        if let Some(id) = first_word.strip_prefix("JobId=") {
            is_our_job = id == job;
        } else if is_our_job
            && let Some(nodes) = first_word.strip_prefix("Nodes=")
            && let Some((_, resources)) = line.split_once(" GRES=")
        {
            for node in expand(nodes, MAX_TASKS)? {
                counts.insert(node, count_gpus(resources));
            }
        }
    }
    Ok(counts)
}

/// A list of indices has commas too, but none of its pieces starts with `gpu:`.
fn count_gpus(resources: &str) -> usize {
    let mut count = 0;
    for entry in resources.split(',').filter(|entry| entry.starts_with("gpu:")) {
        let without_indices = entry.split('(').next().unwrap_or_default();
        let number = without_indices.rsplit(':').next().unwrap_or_default();
        count += number.trim().parse::<usize>().unwrap_or(0);
    }
    count
}

#[cfg(test)]
mod tests {
    #[test]
    fn sums_the_types_of_each_node_of_our_job_alone() {
        let text = "JobId=7 ArrayJobId=7 ArrayTaskId=2 JobName=a
   NumNodes=4 NumCPUs=8
   JOB_GRES=gpu:v100:5,gpu:a100:2
     Nodes=n[1-2] CPU_IDs=0-1 Mem=64 GRES=gpu:v100:2(IDX:0,2),gpu:a100:1(IDX:3),nic:2(IDX:0-1)
     Nodes=n3 CPU_IDs=0-1 Mem=64 GRES=gpu:1(IDX:0),gpu:a100:0(IDX:)
     Nodes=n4 CPU_IDs=0-1 Mem=64 GRES=

JobId=8 ArrayJobId=7 ArrayTaskId=1 JobName=a
     Nodes=n3 CPU_IDs=2-3 Mem=64 GRES=gpu:3(IDX:1-3)";
        let counts = super::parse(text, "7").unwrap();
        assert_eq!(["n1", "n2", "n3", "n4"].map(|node| counts[node]), [3, 3, 1, 0]);
    }
}
