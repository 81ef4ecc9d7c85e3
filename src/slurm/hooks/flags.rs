//! `srun`'s options as the plugin passes them, and what they tell of a step that does not exist yet.

use steprun_discover::job::gpus_in_tres;

use crate::multinode::outer::variable;

const GPU_COUNTS: [&str; 7] = [
    "gres",
    "gpus",
    "gpus-per-node",
    "gpus-per-socket",
    "gpus-per-task",
    "ntasks-per-gpu",
    "ntasks-per-tres",
];

/// Each is `--NAME=value` if a flag gave it, and `NAME=value` if a variable did.
pub struct Flags<'a>(pub &'a [String]);

impl Flags<'_> {
    pub fn get(&self, name: &str) -> Option<&str> {
        self.typed(name).or_else(|| self.value_after(name))
    }

    pub fn typed(&self, name: &str) -> Option<&str> {
        self.value_after(&format!("--{name}"))
    }

    fn value_after(&self, name: &str) -> Option<&str> {
        self.0.iter().find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
    }

    /// Otherwise `srun` makes a job too, and one request is both the job's and the step's.
    pub fn is_in_job(&self) -> bool {
        self.get("jobid").is_some()
    }

    /// As the user gave it. In a job, the variables are the job's, but for `SLURM_GRES`.
    fn own(&self, name: &str) -> Option<&str> {
        if self.is_in_job() && name != "gres" { self.typed(name) } else { self.get(name) }
    }

    pub fn counts_gpus_by_task(&self) -> bool {
        self.get("gpus-per-task").is_some()
            || self.get("tres-per-task").and_then(gpus_in_tres).is_some()
    }

    /// Whether the step says which GPUs it wants, even if that is none.
    pub fn states_gpus(&self) -> bool {
        let is_exact = self.typed("exact").or(self.typed("exclusive")).is_some();
        let is_of_gpus = |name, value: &str| {
            let words = ["gpu", "shard", "mps", "none"];
            name != "gres" || words.iter().any(|word| value.to_lowercase().contains(word))
        };
        GPU_COUNTS.into_iter().any(|name| self.own(name).is_some_and(|it| is_of_gpus(name, it)))
            || self.own("tres-per-task").and_then(gpus_in_tres).is_some()
            || is_exact && (self.counts_gpus_by_task() || self.get("ntasks-per-gpu").is_some())
    }

    /// The job's GPUs on this node, if its script is here and the step is of that job.
    pub fn gpus_of_job(&self) -> Option<usize> {
        let is_ours = self.is_in_job()
            && self.get("jobid") == variable("SLURM_JOB_ID").as_deref()
            && variable("SLURM_CPUS_ON_NODE").is_some()
            && variable("SLURM_HET_SIZE").is_none();
        let count = variable("SLURM_JOB_GPUS").map(|list| list.split(',').count());
        // In a task of a lone srun, the variable is missing whatever the job has.
        let has_none = self.is_one_node_job() && variable("SLURM_STEP_ID").is_none();
        count.or(has_none.then_some(0)).filter(|_| is_ours)
    }

    fn is_one_node_job(&self) -> bool {
        variable("SLURM_JOB_NUM_NODES").is_some_and(|nodes| nodes == "1")
    }

    pub fn is_on_one_node(&self) -> bool {
        self.get("nodes") == Some("1")
    }

    /// The most tasks that it can have on a node.
    pub fn most_tasks(&self) -> Option<usize> {
        let per_gpu = self.typed("ntasks-per-gpu").or(self.typed("ntasks-per-tres"));
        let by_job = || self.get("ntasks").filter(|_| per_gpu.is_none());
        self.typed("ntasks").or(self.typed("ntasks-per-node")).or_else(by_job)?.parse().ok()
    }

    /// The most GPUs that it can have on a node.
    pub fn most_gpus(&self) -> Option<usize> {
        let stated = GPU_COUNTS.into_iter().filter_map(|name| Some((name, self.own(name)?)));
        let is_whole_node = !self.is_in_job() && self.get("exclusive").is_some();
        match stated.collect::<Vec<_>>()[..] {
            _ if is_whole_node || self.own("tres-per-task").is_some() => None,
            [] => self.gpus_of_job().filter(|_| self.is_one_node_job()),
            [("gres", list)] if list.eq_ignore_ascii_case("none") => Some(0),
            // Slurm adds a variable's count to a flag's of another kind.
            [("gres", _)] if self.get("gpus-per-node").is_some() => None,
            [("gres", list)] => list.split(',').map(gpus_in_gres).sum(),
            [("gpus" | "gpus-per-node", list)] => list.split(',').map(count).sum(),
            _ => None,
        }
    }

    pub fn asks_for_no_gpu(&self) -> bool {
        let is_none = |list: &str| {
            list.eq_ignore_ascii_case("none")
                || list.split(',').all(|it| gpus_in_gres(it) == Some(0))
        };
        self.get("gres").is_some_and(is_none)
    }
}

/// `None` for another resource, which may be a part of a GPU.
fn gpus_in_gres(entry: &str) -> Option<usize> {
    let rest =
        entry.trim_start_matches("gres").trim_start_matches([':', '/']).strip_prefix("gpu")?;
    let has_unit = |last: &str| last.starts_with(|first: char| first.is_ascii_digit());
    let is_counted = rest.rsplit(':').next().is_some_and(has_unit);
    (rest.is_empty() || rest.starts_with(':'))
        .then(|| if is_counted { count(rest) } else { Some(1) })?
}

/// Of `[TYPE:]N`.
fn count(entry: &str) -> Option<usize> {
    entry.rsplit([':', '=']).next()?.parse().ok()
}
