//! The `srun` command that starts copies of this steprun.

use std::process::Command;

use anyhow::{Context, Result};
use steprun_plan::message::Notice;
use steprun_plan::units::Bytes;

use super::gpus::{self, GpuRequest};
use crate::multinode::outer::{SrunHandoff, variable};
use crate::spec::StepSpec;
use crate::step::facts::Facts;

/// `srun` would apply these variables to the copies: it would leave them a part of a node, label
/// their lines twice, or end them early. The copies get them back, for their tasks.
const NOT_FOR_SRUN: &str = "\
    SLURM_NTASKS SLURM_NPROCS SLURM_NTASKS_PER_CORE SLURM_NTASKS_PER_GPU SLURM_NTASKS_PER_NODE \
    SLURM_NTASKS_PER_SOCKET SLURM_NTASKS_PER_TRES SLURM_CPUS_PER_TASK SRUN_CPUS_PER_TASK \
    SLURM_CPUS_PER_GPU SLURM_GPUS SLURM_GPUS_PER_NODE SLURM_GPUS_PER_SOCKET SLURM_GPUS_PER_TASK \
    SLURM_GPU_BIND SLURM_GRES SLURM_STEP_GRES SLURM_GRES_FLAGS SLURM_TRES_PER_TASK SLURM_TRES_BIND \
    SLURM_CPU_BIND SLURM_MEM_BIND SLURM_HINT SLURM_DISTRIBUTION SLURM_DIST_PLANESIZE \
    SLURM_OVERCOMMIT SLURM_EXACT SLURM_EXCLUSIVE SLURM_LABELIO SLURM_REMOTE_CWD SLURM_WORKING_DIR \
    SLURM_OVERLAP SLURM_MEM_PER_GPU SLURM_BCAST SRUN_CONTAINER SRUN_CONTAINER_ID";

/// How [`GpuRequest::Every`] is asked for. Given as a flag, it would make `srun` warn.
const EVERY_GPU: &str = "SLURM_GPUS_PER_SOCKET";

/// Stands for a lone colon in the copies' command line. `srun` would begin another part of the step
/// at the colon, even after `--`.
pub(super) const ESCAPED_COLON: &str = "\u{1}:";

/// In a heterogeneous job, `srun` also reads each variable with this ending for the first part.
const OF_FIRST_PART: &str = "_HET_GROUP_0";

#[derive(Clone)]
pub struct SrunCall {
    flags: Vec<String>,
    gpus: GpuRequest,
    pub handoff: SrunHandoff,
}

impl SrunCall {
    /// A step with a copy on each of `tasks.len()` nodes. `tasks` are those that each copy starts.
    pub fn new(spec: &StepSpec, facts: &Facts, tasks: Vec<usize>) -> Self {
        let mut flags = vec![
            format!("--nodes={}", tasks.len()),
            "--cpu-bind=none".into(),
            "--export=ALL".into(),
            format!("--job-name={}", spec.step_name()),
        ];
        if spec.step.quiet {
            flags.push("--quiet".into());
        }
        let mut handoff = SrunHandoff::new(tasks, &facts.allocation);
        for name in NOT_FOR_SRUN.split_whitespace() {
            handoff.variables.push((name.into(), variable(name)));
        }
        for flag in spec.implied.iter() {
            handoff.variables.push((flag.variable.into(), variable(flag.variable)));
        }
        // `--job-name` changes this variable, which under `srun` only a user's own `-J` does.
        if spec.step.job_name.is_none() {
            handoff.variables.push(("SLURM_JOB_NAME".into(), variable("SLURM_JOB_NAME")));
        }
        Self { flags, gpus: GpuRequest::AsTheJob, handoff }
    }

    /// A step of one copy, which has all that the job has on the node `host` and waits for no
    /// other step. The copy works out its own tasks. `gpus` is the number to ask for, if that may not
    /// be the job's number on this node.
    pub fn on_node(
        spec: &StepSpec,
        facts: &Facts,
        host: &str,
        gpus: Option<usize>,
    ) -> Result<Self> {
        let mut call = Self::new(spec, facts, vec![1]);
        call.share_node(host);
        call.add("--ntasks=1");
        call.keep_narrowing(facts);
        call.ask_for_gpus(&match gpus {
            None => GpuRequest::all(facts, 1)?,
            Some(0) => GpuRequest::None,
            Some(count) => GpuRequest::OnEachNode(format!("gpu:{count}")),
        });
        Ok(call)
    }

    pub fn add(&mut self, flag: impl Into<String>) {
        self.flags.push(flag.into());
    }

    /// Asks for all the job's CPUs on `host`, beside any other step there.
    pub(super) fn share_node(&mut self, host: &str) {
        self.add(format!("--nodelist={host}"));
        for flag in ["--overlap", "--whole", "--mpi=none", "--kill-on-bad-exit=0", "--wait=0"] {
            self.add(flag);
        }
    }

    /// For copies that plan for themselves with all the job's GPUs: gives them the variable by
    /// which the user has narrowed those, which Slurm would overwrite.
    pub(super) fn keep_narrowing(&mut self, facts: &Facts) {
        if let Some(name) = facts.allocation.narrowed_by {
            let value = std::env::var(name).ok();
            self.handoff.variables.push((name.into(), value));
        }
    }

    pub(super) fn ask_for_gpus(&mut self, request: &GpuRequest) {
        self.gpus = request.clone();
    }

    /// For a call whose count may have got too few of the job's GPUs: the same call with no count.
    pub fn with_every_gpu(&self, facts: &Facts) -> Option<Self> {
        let has_count = matches!(self.gpus, GpuRequest::AsTheJob | GpuRequest::OnEachNode(_));
        let may_help = has_count && gpus::count_of_job(facts) > 1;
        may_help.then(|| Self { gpus: GpuRequest::Every, ..self.clone() })
    }

    fn all_flags(&self) -> Vec<String> {
        self.flags.iter().cloned().chain(self.gpus.flag()).collect()
    }

    /// Asks for `limit` on each node. Slurm takes 0 for all of the job's memory, not set aside.
    pub(super) fn ask_for_memory(&mut self, limit: Bytes) {
        self.add(format!("--mem={}", limit.0.div_ceil(1 << 20)));
    }

    /// The line that `--dry-run` and `--verbose` print.
    pub fn description(&self) -> Notice {
        let variable = match self.gpus {
            GpuRequest::Every => format!("{EVERY_GPU}=1 "),
            _ => String::new(),
        };
        let flags = self.all_flags().join(" ");
        Notice::detail(format!("as a Slurm step: {variable}srun {flags} steprun ..."))
    }

    /// The copies get this process's own command line.
    pub fn command(&self, spec: &StepSpec) -> Result<Command> {
        let mut srun = Command::new("srun");
        srun.args(self.all_flags());
        srun.arg(std::env::current_exe().context("cannot find steprun's own program")?);
        // These flags came from variables. They are for the copies to obey, and not for srun.
        for flag in spec.implied.iter() {
            srun.arg(&flag.word).env_remove(flag.variable);
        }
        for word in std::env::args_os().skip(1) {
            srun.arg(if word == ":" { ESCAPED_COLON.into() } else { word });
        }
        for name in NOT_FOR_SRUN.split_whitespace() {
            srun.env_remove(name).env_remove(format!("{name}{OF_FIRST_PART}"));
        }
        if self.gpus == GpuRequest::Every {
            srun.env(EVERY_GPU, "1");
        }
        srun.env(SrunHandoff::VARIABLE, serde_json::to_string(&self.handoff)?);
        Ok(srun)
    }
}
