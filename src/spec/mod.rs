//! The flags of `steprun`, parsed once into a [`StepSpec`] that nothing changes afterwards.
//!
//! Each file declares one group of flags. A `StepSpec` says only what was asked for: whatever a
//! step learns or acquires while it runs is kept elsewhere.

mod dependency;
mod ending;
pub mod export_list;
mod help;
mod item;
mod parallel;
mod placeholder;
mod placement;
mod sweep;
pub mod targets;
mod task;
mod time_limit;

use std::ffi::OsString;
use std::os::fd::RawFd;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use steprun_discover::job::ImpliedFlag;
use steprun_plan::message::{Level, Refusal};

pub use self::dependency::{Dependencies, DependencyType};
pub use self::ending::{EndPolicy, EndingFlags};
pub use self::item::{Item, ItemFiles, ItemSpec};
pub use self::parallel::{Mpi, ParallelFlags};
pub use self::placeholder::{
    ItemContent, ItemValues, Placeholder, Placeholders, WordPart, parameter_variable,
};
pub use self::placement::PlacementFlags;
pub use self::sweep::SweepFlags;
pub use self::task::{OpenMode, TaskFlags};
pub use self::time_limit::{AdvanceSignal, TimeLimit, parse_signal};
use crate::config::PolicyFlags;
use crate::render::logger::Logger;

/// Run a command on exactly the GPUs and CPUs that it asks for, or say why not
#[derive(Clone, Debug, Default, clap::Parser)]
#[command(name = "steprun", version, args_override_self = true, infer_long_args = true)]
#[command(help_template = help::TEMPLATE, before_help = help::SHORT, before_long_help = help::LONG)]
#[command(disable_help_flag = true, disable_version_flag = true, args = help::flags())]
#[command(mut_args = help::hide_from_short_help)]
pub struct StepSpec {
    #[command(flatten)]
    pub placement: PlacementFlags,
    #[command(flatten)]
    pub task: TaskFlags,
    #[command(flatten)]
    pub ending: EndingFlags,
    #[command(flatten)]
    pub parallel: ParallelFlags,
    #[command(flatten)]
    pub step: StepFlags,
    #[command(flatten)]
    pub sweep: SweepFlags,
    #[command(flatten)]
    pub policy: PolicyFlags,
    #[command(flatten)]
    pub inputs: InputFlags,
    /// The program that each task runs, and its arguments
    #[arg(trailing_var_arg = true, value_name = "COMMAND", help_heading = "Arguments")]
    #[arg(value_hint = clap::ValueHint::CommandWithArguments)]
    pub command: Vec<OsString>,
    /// The flags that were not typed, but came from Slurm's variables such as `SLURM_LABELIO`.
    #[arg(skip)]
    pub implied: Rc<[ImpliedFlag]>,
}

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Looking and waiting")]
pub struct StepFlags {
    /// Show which CPUs and GPUs each task would get, and run nothing
    #[arg(long)]
    pub dry_run: bool,
    /// With --dry-run, print the tasks' CPUs and GPUs as JSON
    #[arg(long)]
    pub json: bool,
    /// Before running, print each task's CPUs and GPUs, and which limits the kernel enforces
    #[arg(short, long, action = clap::ArgAction::Count, overrides_with = "quiet")]
    pub verbose: u8,
    /// Print none of steprun's notes, and no warnings about a placement that is allowed but slow
    #[arg(short = 'Q', long, overrides_with = "verbose")]
    pub quiet: bool,
    /// When the step ends, print what it had, what it used, and what to ask for next time
    #[arg(long)]
    pub report: bool,
    /// Name the step; stepctl shows the name, and takes the name in place of the step's id
    /// [default: the command's name]
    #[arg(short = 'J', long, value_name = "NAME")]
    pub job_name: Option<String>,
    /// If other steps hold what this step asks for, give up at once, or after waiting SECONDS
    #[arg(short = 'I', long, value_name = "SECONDS", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "0")]
    pub immediate: Option<u32>,
    /// First wait for steps that you started with --async: afterok:STEP, afternotok:STEP or
    /// afterany:STEP, joined by commas if all must be met, or by ? if one is enough
    #[arg(short = 'd', long, value_name = "LIST", conflicts_with = "per_rank")]
    pub dependency: Option<Dependencies>,
}

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Inputs, and calls by a manager")]
pub struct InputFlags {
    /// Show where the tasks would run on the machine that PATH describes, and run nothing; PATH is
    /// JSON, hwloc XML, or a copy of /sys and /proc
    #[arg(long, value_name = "PATH")]
    pub topology: Option<PathBuf>,
    /// Read the job's CPUs, GPUs and memory from this JSON file (- is standard input), and not from
    /// a resource manager's variables
    #[arg(long, value_name = "FILE")]
    pub allocation: Option<PathBuf>,
    /// Read this config file after the site's config file [env: STEPRUN_CONFIG]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Write the tasks' placement and each task's exit status to this file descriptor, as lines of
    /// JSON
    #[arg(long, value_name = "FD")]
    pub status_fd: Option<RawFd>,
}

impl StepSpec {
    /// Works out what the typed flags mean for a sweep. With `--each-line` and no command, `sh` runs
    /// each line.
    pub fn with_sweep_defaults(mut self) -> Self {
        self.sweep.ends_on_failure = self.ending.kill_on_bad_exit == Some(1);
        if self.sweep.each_line.is_some() && self.command.is_empty() && !self.task.multi_prog {
            let mark = self.sweep.placeholder.as_deref().unwrap_or("{}");
            self.command = ["sh", "-c", "--", mark].map(OsString::from).into();
            self.sweep.lines_are_commands = true;
        }
        self
    }

    /// Whether the plan is only to be shown. A step cannot run on a node that `--topology` describes.
    pub fn is_dry_run(&self) -> bool {
        self.step.dry_run || self.inputs.topology.is_some()
    }

    /// Refuses flags that make sense only in a dry run.
    pub fn ensure_can_launch(&self) -> Result<(), Refusal> {
        if self.step.json {
            return Err(Refusal::bad_flag("--json prints the plan of a dry run")
                .remedy("add --dry-run, or use --status-fd"));
        }
        if self.command.is_empty() {
            return Err(Refusal::bad_flag("there is no command to run")
                .detail("put a command after the flags, as in: steprun -G1 python train.py")
                .remedy("--dry-run shows the plan with no command, and -h has more examples"));
        }
        Ok(())
    }

    /// Returns the flags that end the step. `--mpi=torch` implies `--kill-on-bad-exit`, as torchrun
    /// does, because the other tasks would wait for a failed task in their next collective call.
    pub fn ending(&self) -> EndingFlags {
        let mut ending = self.ending.clone();
        if self.parallel.mpi == Mpi::Torch && ending.kill_on_bad_exit.is_none() {
            ending.kill_on_bad_exit = Some(1);
        }
        ending
    }

    /// Returns a logger that prints as much as `--quiet` and `--verbose` ask for.
    pub fn logger(&self) -> Logger {
        let level = if self.step.quiet {
            Level::Warning
        } else if self.step.verbose > 0 || self.is_dry_run() {
            Level::Detail
        } else {
            Level::Note
        };
        Logger { program: "steprun", level }
    }

    /// Returns what `%x` stands for in a file name: `-J`, or else the name of the Slurm job, or else
    /// the step's name.
    pub fn job_name(&self) -> String {
        let is_in_slurm_job = std::env::var_os("SLURM_JOB_ID").is_some_and(|id| !id.is_empty());
        let of_job = std::env::var_os("SLURM_JOB_NAME").unwrap_or_default();
        if self.step.job_name.is_none() && is_in_slurm_job && !of_job.is_empty() {
            return of_job.to_string_lossy().into_owned();
        }
        self.step_name()
    }

    /// Returns the name under which the step is listed: `-J`, or else the name of the program or of
    /// the sweep's file of commands.
    pub fn step_name(&self) -> String {
        if let Some(name) = &self.step.job_name {
            return name.clone();
        }
        let path = match (&self.sweep.each_line, self.command.first()) {
            (Some(file), _) if self.sweep.lines_are_commands && file != Path::new("-") => file,
            (_, Some(program)) => Path::new(program),
            (_, None) => return String::new(),
        };
        path.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }
}
