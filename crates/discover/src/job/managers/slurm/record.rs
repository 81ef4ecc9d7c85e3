//! The one reader of Slurm's own record of a job, as `scontrol --details show job` prints it.
//!
//! The record says which GPUs and other devices the job has on each node, which no variable does.
//! Reading it costs a call to `slurmctld`, so callers first try what the variables can tell.

use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use steprun_plan::request::GpuEntry;

use crate::{host_list, slurm_conf};

/// The generic resources (GRES) that a job has on each of its nodes.
pub struct JobRecord {
    groups: Vec<NodeGroup>,
}

/// Nodes on which the job has the same resources. `scontrol` prints such a group as in
/// `Nodes=n[1-2] CPU_IDs=0-7 Mem=256 GRES=gpu:v100:2(IDX:0-1),nic:1(IDX:0)`.
struct NodeGroup {
    /// The nodes' names, as a Slurm host list.
    nodes: String,
    gres: String,
}

impl JobRecord {
    /// Asks `slurmctld` for the record of the job with this id.
    pub fn read(job: &str) -> Result<Self> {
        let mut scontrol = Command::new("scontrol");
        scontrol.args(["--details", "--", "show", "job", job]).stdin(Stdio::null());
        let output = scontrol.output().context("cannot run scontrol")?;
        let errors = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "scontrol failed: {}", errors.trim());
        Ok(Self::parse(&String::from_utf8_lossy(&output.stdout), job))
    }

    fn parse(text: &str, job: &str) -> Self {
        let mut groups = Vec::new();
        // Given the id of an array's last job, `scontrol` prints all the jobs of the array, so the
        // other jobs' lines must be skipped.
        let mut is_other_job = false;
        for line in text.lines() {
            let Some(first_word) = line.split_whitespace().next() else { continue };
            if let Some(id) = first_word.strip_prefix("JobId=") {
                is_other_job = id != job;
            } else if !is_other_job
                && let Some(nodes) = first_word.strip_prefix("Nodes=")
                && let Some((_, gres)) = line.split_once(" GRES=")
            {
                groups.push(NodeGroup { nodes: nodes.into(), gres: gres.trim().into() });
            }
        }
        Self { groups }
    }

    /// Returns the job's GPUs on `node`, with an entry for each type. Returns `None` if Slurm's
    /// record of the job does not list that node.
    pub fn gpus_on(&self, node: &str) -> Option<Vec<GpuEntry<'_>>> {
        Some(GpuEntry::all_in(&self.group_of(node)?.gres))
    }

    /// Returns how many GPUs the job has on `node`, or `None` if Slurm's record of the job does not
    /// list that node.
    pub fn gpu_count_on(&self, node: &str) -> Option<usize> {
        self.group_of(node).map(NodeGroup::gpu_count)
    }

    /// Whether the job has exactly `count` GPUs on every one of its nodes.
    pub fn has_on_every_node(&self, count: usize) -> bool {
        !self.groups.is_empty() && self.groups.iter().all(|group| group.gpu_count() == count)
    }

    /// Returns the job's devices on `node` that are not GPUs, as entries for `--gres` such as
    /// `nic:1`.
    pub fn other_devices_on(&self, node: &str) -> Vec<&str> {
        self.group_of(node).map(NodeGroup::other_devices).unwrap_or_default()
    }

    /// Returns those entries of [`Self::other_devices_on`] that are the same on all the job's
    /// nodes.
    pub fn other_devices_on_every_node(&self) -> Vec<&str> {
        let mut common = self.groups.first().map(NodeGroup::other_devices).unwrap_or_default();
        for group in &self.groups {
            let devices = group.other_devices();
            common.retain(|entry| devices.contains(entry));
        }
        common
    }

    fn group_of(&self, node: &str) -> Option<&NodeGroup> {
        self.groups.iter().find(|group| host_list::contains(&group.nodes, node).unwrap_or(false))
    }
}

impl NodeGroup {
    fn gpu_count(&self) -> usize {
        let entries = GpuEntry::all_in(&self.gres);
        entries.iter().flat_map(GpuEntry::count).fold(0, usize::saturating_add)
    }

    fn other_devices(&self) -> Vec<&str> {
        let mut devices = Vec::new();
        // `scontrol` prints a list of indices, as in `(IDX:0-1)`, only for a GRES that has device
        // files. The list is empty if the job has no device of that type.
        for text in self.gres.split(')') {
            if let Some((before, indices)) = text.split_once("(IDX:")
                && !indices.is_empty()
                && let Some(entry) = before.rsplit(',').next()
                && !slurm_conf::is_gpu_resource(entry.split(':').next().unwrap_or_default())
            {
                devices.push(entry);
            }
        }
        devices
    }
}

#[cfg(test)]
mod tests {
    use super::JobRecord;

    const ARRAY: &str = "JobId=7 ArrayJobId=7 ArrayTaskId=2 JobName=a
   NumNodes=4 NumCPUs=8
   JOB_GRES=gpu:v100:5,gpu:a100:2
     Nodes=n[1-2] CPU_IDs=0-1 Mem=64 GRES=gpu:v100:2(IDX:0,2),gpu:a100:1(IDX:3),nic:2(IDX:0,1)
     Nodes=n3 CPU_IDs=0-1 Mem=64 GRES=gpu:1(IDX:0),gpu:a100:0(IDX:),disk(CNT:4),fpga:x:0(IDX:)
     Nodes=n4 CPU_IDs=0-1 Mem=64 GRES=

JobId=8 ArrayJobId=7 ArrayTaskId=1 JobName=a
     Nodes=n3 CPU_IDs=2-3 Mem=64 GRES=gpu:3(IDX:1-3),nic:1(IDX:0),fpga:x:1(IDX:0)
     Nodes=n5 CPU_IDs=2-3 Mem=64 GRES=gpu:3(IDX:0-2),nic:1(IDX:1)";

    #[test]
    fn sums_the_types_of_each_node_of_our_job_alone() {
        let record = JobRecord::parse(ARRAY, "7");
        let counts = ["n1", "n2", "n3", "n4", "n5"].map(|node| record.gpu_count_on(node));
        assert_eq!(counts, [Some(3), Some(3), Some(1), Some(0), None]);
        assert!(!record.has_on_every_node(3));
        assert!(JobRecord::parse(ARRAY, "8").has_on_every_node(3));
        assert!(!JobRecord::parse(ARRAY, "9").has_on_every_node(3));
    }

    #[test]
    fn finds_the_devices_that_are_not_gpus() {
        let record = JobRecord::parse(ARRAY, "7");
        assert_eq!(record.other_devices_on("n2"), ["nic:2"]);
        assert!(record.other_devices_on("n3").is_empty());
        assert!(record.other_devices_on_every_node().is_empty());
        assert_eq!(JobRecord::parse(ARRAY, "8").other_devices_on_every_node(), ["nic:1"]);
    }
}
