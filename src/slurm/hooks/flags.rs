//! The options of `srun` as the plugin passes them, and what they say about a step before Slurm has
//! created it.

use steprun_discover::job::gpus_in_tres;
use steprun_plan::limits::MAX_GPUS;
use steprun_plan::request::GpuEntry;

use crate::multinode::outer::variable;

/// The options of `srun`, other than `--tres-per-task`, that can set a step's number of GPUs.
const GPU_COUNTS: [&str; 7] = [
    "gres",
    "gpus",
    "gpus-per-node",
    "gpus-per-socket",
    "gpus-per-task",
    "ntasks-per-gpu",
    "ntasks-per-tres",
];

/// The options that are set in `srun`. Each word is `--NAME=value` if the option is on the command
/// line, and `NAME=value` if an environment variable or another option has set it.
pub struct SrunFlags<'a>(pub &'a [String]);

impl SrunFlags<'_> {
    /// Returns the value of an option, however the option has been set.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.typed(name).or_else(|| self.value_after(name))
    }

    /// Returns the value of an option that is on `srun`'s command line.
    pub fn typed(&self, name: &str) -> Option<&str> {
        self.value_after(&format!("--{name}"))
    }

    pub fn is_set(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    pub fn is_typed(&self, name: &str) -> bool {
        self.typed(name).is_some()
    }

    fn value_after(&self, name: &str) -> Option<&str> {
        self.0.iter().find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
    }

    /// Whether the step is for an existing job. If not, `srun` creates a job too, and its options are
    /// then the request of both the job and the step.
    fn is_in_job(&self) -> bool {
        self.is_set("jobid")
    }

    /// Returns the value of an option that the user has given for this step. Inside a job, Slurm
    /// sets variables that repeat the job's request, and those do not count. `gres` is the
    /// exception, because Slurm never sets `SLURM_GRES`.
    fn given_for_step(&self, name: &str) -> Option<&str> {
        if self.is_in_job() && name != "gres" { self.typed(name) } else { self.get(name) }
    }

    /// Whether the step or its job asks for a number of GPUs for each task.
    pub fn counts_gpus_by_task(&self) -> bool {
        self.is_set("gpus-per-task") || self.get("tres-per-task").and_then(gpus_in_tres).is_some()
    }

    /// Whether the step says which GPUs it wants, even if it says that it wants none.
    pub fn states_gpus(&self) -> bool {
        for name in GPU_COUNTS {
            if let Some(value) = self.given_for_step(name)
                && (name != "gres" || gres_is_about_gpus(value))
            {
                return true;
            }
        }
        if self.given_for_step("tres-per-task").and_then(gpus_in_tres).is_some() {
            return true;
        }
        // With `--exact`, a step takes only as many GPUs as the job's count for each task gives it.
        let is_exact = self.is_typed("exact") || self.is_typed("exclusive");
        is_exact && (self.counts_gpus_by_task() || self.is_set("ntasks-per-gpu"))
    }

    /// Returns the number of GPUs that the step's job has on this node. That is known only if `srun`
    /// runs on a node of that job, and the job is not heterogeneous.
    pub fn gpus_of_job(&self) -> Option<usize> {
        let runs_in_the_job = self.is_in_job()
            && self.get("jobid") == variable("SLURM_JOB_ID").as_deref()
            && variable("SLURM_CPUS_ON_NODE").is_some();
        if !runs_in_the_job || variable("SLURM_HET_SIZE").is_some() {
            return None;
        }
        if let Some(list) = variable("SLURM_JOB_GPUS") {
            return Some(list.split(',').count());
        }
        // In a task of an `srun` that made its own job, `SLURM_JOB_GPUS` is never set. So only
        // outside a step does its absence mean that the job has no GPU.
        if is_one_node_job() && variable("SLURM_STEP_ID").is_none() { Some(0) } else { None }
    }

    pub fn is_on_one_node(&self) -> bool {
        self.get("nodes") == Some("1")
    }

    /// Returns the most tasks that the step can have on any one node, if the options tell.
    pub fn most_tasks(&self) -> Option<usize> {
        if let Some(count) = self.typed("ntasks").or(self.typed("ntasks-per-node")) {
            return count.parse().ok();
        }
        // A count of tasks for each GPU replaces the count that the step inherits from its job.
        if self.is_typed("ntasks-per-gpu") || self.is_typed("ntasks-per-tres") {
            return None;
        }
        self.get("ntasks")?.parse().ok()
    }

    /// Returns the most GPUs that the step can have on any one node, if the options tell.
    pub fn most_gpus(&self) -> Option<usize> {
        let takes_whole_nodes = !self.is_in_job() && self.is_set("exclusive");
        if takes_whole_nodes || self.given_for_step("tres-per-task").is_some() {
            return None;
        }
        let mut given = Vec::new();
        for name in GPU_COUNTS {
            if let Some(value) = self.given_for_step(name) {
                given.push((name, value));
            }
        }
        match given[..] {
            [] if is_one_node_job() => self.gpus_of_job(),
            [("gres", list)] if list.eq_ignore_ascii_case("none") => Some(0),
            // Slurm adds the job's `--gpus-per-node`, from its variable, to the step's `--gres`, so
            // `--gres` alone does not tell the step's number of GPUs.
            [("gres", _)] if self.is_set("gpus-per-node") => None,
            [("gres", list)] => total_gpus(list, GpuEntry::parse),
            [("gpus" | "gpus-per-node", list)] => {
                total_gpus(list, |entry| Some(GpuEntry::parse_unnamed(entry)))
            }
            _ => None,
        }
    }

    /// Whether the step's `--gres` is `none`, or a count of 0 GPUs.
    pub fn asks_for_no_gpu(&self) -> bool {
        let Some(list) = self.get("gres") else { return false };
        list.eq_ignore_ascii_case("none") || total_gpus(list, GpuEntry::parse) == Some(0)
    }
}

fn is_one_node_job() -> bool {
    variable("SLURM_JOB_NUM_NODES").is_some_and(|nodes| nodes == "1")
}

/// Whether a value of `--gres` asks for GPUs, for parts of GPUs, or for nothing at all.
fn gres_is_about_gpus(list: &str) -> bool {
    let list = list.to_lowercase();
    list.split([',', ':', '/', '=']).any(|word| ["gpu", "shard", "mps", "none"].contains(&word))
}

/// Returns the number of GPUs in a comma-separated list, up to the most that a node can have.
/// Returns `None` if an entry is for another resource, since that may be a part of a GPU.
fn total_gpus<'a>(list: &'a str, parse: fn(&'a str) -> Option<GpuEntry<'a>>) -> Option<usize> {
    let mut total: usize = 0;
    for entry in list.split(',') {
        total = total.saturating_add(parse(entry)?.count().ok()?);
    }
    Some(total.min(MAX_GPUS))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_resource_whose_name_only_contains_gpu_is_not_a_gpu() {
        for list in ["gpu", "GPU:2", "nic:1,gres/gpu:a100:1", "shard:2", "mps:50", "none"] {
            assert!(gres_is_about_gpus(list), "{list}");
        }
        for list in ["gpumem:4G", "dumps:1", "nic:1"] {
            assert!(!gres_is_about_gpus(list), "{list}");
        }
    }
}
