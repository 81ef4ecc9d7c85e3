//! Builds the `srun` command that starts another steprun, with the same command line, on each of a
//! step's nodes.

use std::process::Command;

use anyhow::{Context, Result};
use steprun_plan::Plan;
use steprun_plan::message::Notice;
use steprun_plan::units::Bytes;

use super::gpus::{self, GpuRequest};
use crate::multinode::outer::{SrunHandoff, variable};
use crate::spec::StepSpec;
use crate::step::facts::Facts;

/// The variables that are hidden from `srun`. It would apply them to the stepruns that it starts,
/// and so give one only part of its node, label lines twice, or end one early. Each of those
/// stepruns gets the variables back, and applies them to its tasks.
const NOT_FOR_SRUN: &str = "\
    SLURM_NTASKS SLURM_NPROCS SLURM_NTASKS_PER_CORE SLURM_NTASKS_PER_GPU SLURM_NTASKS_PER_NODE \
    SLURM_NTASKS_PER_SOCKET SLURM_NTASKS_PER_TRES SLURM_CPUS_PER_TASK SRUN_CPUS_PER_TASK \
    SLURM_CPUS_PER_GPU SLURM_GPUS SLURM_GPUS_PER_NODE SLURM_GPUS_PER_SOCKET SLURM_GPUS_PER_TASK \
    SLURM_GPU_BIND SLURM_GRES SLURM_STEP_GRES SLURM_GRES_FLAGS SLURM_TRES_PER_TASK SLURM_TRES_BIND \
    SLURM_CPU_BIND SLURM_MEM_BIND SLURM_HINT SLURM_DISTRIBUTION SLURM_DIST_PLANESIZE \
    SLURM_OVERCOMMIT SLURM_EXACT SLURM_EXCLUSIVE SLURM_LABELIO SLURM_REMOTE_CWD SLURM_WORKING_DIR \
    SLURM_OVERLAP SLURM_MEM_PER_GPU SLURM_BCAST SRUN_CONTAINER SRUN_CONTAINER_ID";

/// The variable that is set to ask `srun` for every GPU that the job has on each node
/// ([`GpuRequest::Every`]). The equivalent flag would make `srun` print a warning.
const EVERY_GPU: &str = "SLURM_GPUS_PER_SOCKET";

/// The word that stands for a lone colon in the command line of the stepruns that `srun` starts. At
/// a real colon, `srun` would begin another part of a heterogeneous step, even after `--`.
pub(super) const ESCAPED_COLON: &str = "\u{1}:";

/// The suffix under which `srun` also reads each of its variables for the first part of a
/// heterogeneous job.
const OF_FIRST_PART: &str = "_HET_GROUP_0";

/// A call of `srun` that has not been made yet: its flags, and what the stepruns that it starts are
/// told.
#[derive(Clone)]
pub struct SrunCall {
    flags: Vec<String>,
    gpus: GpuRequest,
    pub handoff: SrunHandoff,
}

impl SrunCall {
    /// Begins a call of `srun` that starts one steprun on each of `tasks.len()` nodes. `tasks` has
    /// the number of tasks that each of those stepruns is to start.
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
        // The `--job-name` that steprun gives `srun` changes SLURM_JOB_NAME. Tasks must see the
        // job's name there, as they do under plain `srun`, unless the user gave `-J`.
        if spec.step.job_name.is_none() {
            handoff.variables.push(("SLURM_JOB_NAME".into(), variable("SLURM_JOB_NAME")));
        }
        Self { flags, gpus: GpuRequest::AsTheJob, handoff }
    }

    /// Returns a call of `srun` for each of `hosts`, for a sweep whose items each have `plan`. Each
    /// call starts one steprun, which has all the job's CPUs on its host and waits for no other
    /// step.
    pub fn for_each_host(
        spec: &StepSpec,
        facts: &Facts,
        plan: &Plan,
        hosts: &[String],
    ) -> Result<Vec<Self>> {
        let gpus = GpuRequest::for_each_host(plan, facts, hosts, spec.logger())?;
        let mut calls = Vec::new();
        for (host, gpus) in hosts.iter().zip(gpus) {
            let mut call = Self::new(spec, facts, vec![1]);
            call.share_node(host);
            call.add("--ntasks=1");
            call.keep_narrowing(facts);
            call.ask_for_gpus(gpus);
            calls.push(call);
        }
        Ok(calls)
    }

    pub fn add(&mut self, flag: impl Into<String>) {
        self.flags.push(flag.into());
    }

    /// Asks for all the job's CPUs on `host`, shared with any other Slurm step that runs there.
    pub(super) fn share_node(&mut self, host: &str) {
        self.add(format!("--nodelist={host}"));
        for flag in ["--overlap", "--whole", "--mpi=none", "--kill-on-bad-exit=0", "--wait=0"] {
            self.add(flag);
        }
    }

    /// Passes on, to the stepruns that `srun` starts, a variable such as `CUDA_VISIBLE_DEVICES`
    /// with which the user has narrowed the job's GPUs. Slurm would overwrite that variable.
    pub(super) fn keep_narrowing(&mut self, facts: &Facts) {
        if let Some(name) = facts.allocation.narrowed_by {
            let value = std::env::var(name).ok();
            self.handoff.variables.push((name.into(), value));
        }
    }

    pub(super) fn ask_for_gpus(&mut self, request: GpuRequest) {
        self.gpus = request;
    }

    /// Returns this call of `srun` with [`GpuRequest::Every`] in place of a count of GPUs, to try
    /// if Slurm gave the first call too few. Returns `None` if the change could not help.
    pub fn with_every_gpu(&self, facts: &Facts) -> Option<Self> {
        let has_count = matches!(self.gpus, GpuRequest::AsTheJob | GpuRequest::OnEachNode(_));
        let may_help = has_count && gpus::count_of_job(facts) > 1;
        if may_help { Some(Self { gpus: GpuRequest::Every, ..self.clone() }) } else { None }
    }

    fn all_flags(&self) -> Vec<String> {
        self.flags.iter().cloned().chain(self.gpus.flag()).collect()
    }

    /// Asks for `limit` bytes of memory on each node. Slurm takes 0 to mean that the step may use
    /// all the job's memory, with none set aside for it.
    pub(super) fn ask_for_memory(&mut self, limit: Bytes) {
        self.add(format!("--mem={}", limit.0.div_ceil(1 << 20)));
    }

    /// Returns the `srun` command line as `--dry-run` and `--verbose` print it.
    pub fn description(&self) -> Notice {
        let variable = match self.gpus {
            GpuRequest::Every => format!("{EVERY_GPU}=1 "),
            _ => String::new(),
        };
        let flags = self.all_flags().join(" ");
        Notice::detail(format!("as a Slurm step: {variable}srun {flags} steprun ..."))
    }

    /// Returns the `srun` command to run. Each steprun that it starts gets the same arguments as
    /// this process.
    pub fn command(&self, spec: &StepSpec) -> Result<Command> {
        let mut srun = Command::new("srun");
        srun.args(self.all_flags());
        srun.arg(std::env::current_exe().context("cannot find steprun's own program")?);
        // These flags were implied by `srun`'s input variables. The stepruns that `srun` starts
        // must act on them and `srun` must not, so they move from the environment to those
        // stepruns' arguments.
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
