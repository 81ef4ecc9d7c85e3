//! The command line of `steprun`. Each stage declares its own flags; this gathers them.

mod go_ahead;
mod placement;
mod sweep;

use std::ffi::OsString;
use std::os::fd::RawFd;
use std::path::{Path, PathBuf};

use clap::ValueEnum;
use steprun_discover::job::ImpliedFlag;
use steprun_plan::message::Level;

pub use self::go_ahead::GoAhead;
pub use self::placement::PlacementFlags;
pub use self::sweep::{Item, Listener, News, Remark, Start, SweepFlags};
use crate::config::{DefaultMpi, PolicyFlags};
use crate::exec::launch::TaskFlags;
use crate::exec::launch::placeholder::ItemFiles;
use crate::exec::supervise::EndingFlags;
use crate::multinode::outer::variable;
use crate::render::logger::Logger;

/// Run one step of a job: each task pinned, confined and on the GPU it named, or none at all
#[derive(Debug, Default, clap::Parser)]
#[command(name = "steprun", version, args_override_self = true, infer_long_args = true)]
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
    /// Those of the flags above that were not typed.
    #[arg(skip)]
    pub implied: Vec<ImpliedFlag>,
    #[arg(skip)]
    pub item: Option<Item>,
    #[arg(skip)]
    pub listener: Listener,
}

#[derive(Debug, Default, clap::Args)]
#[command(next_help_heading = "Looking and waiting")]
pub struct StepFlags {
    /// Print the plan, and start nothing
    #[arg(long)]
    pub dry_run: bool,
    /// With --dry-run, print JSON
    #[arg(long)]
    pub json: bool,
    /// Print the plan and what is enforced, then run
    #[arg(short, long, action = clap::ArgAction::Count, overrides_with = "quiet")]
    pub verbose: u8,
    /// Print no notes, and no warnings about a legal but poor plan
    #[arg(short = 'Q', long, overrides_with = "verbose")]
    pub quiet: bool,
    /// At the end, print what the step held and what it used
    #[arg(long)]
    pub report: bool,
    /// The step's name in `stepctl steps` [default: the command's]
    #[arg(short = 'J', long, value_name = "NAME")]
    pub job_name: Option<String>,
    /// Give up, at once or after this long, if other steps hold what this one asks for
    #[arg(short = 'I', long, value_name = "SECONDS", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "0")]
    pub immediate: Option<u32>,
}

#[derive(Debug, Default, clap::Args)]
#[command(next_help_heading = "Inputs, and calls by a manager")]
pub struct InputFlags {
    /// Plan for a described node: JSON, hwloc XML, or a recorded /sys and /proc tree
    #[arg(long, value_name = "PATH")]
    pub topology: Option<PathBuf>,
    /// Read the job's allocation from this JSON file (- is standard input)
    #[arg(long, value_name = "FILE")]
    pub allocation: Option<PathBuf>,
    /// Read this config file after the site's [env: STEPRUN_CONFIG]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Write the plan and each task's end to this descriptor, as lines of JSON
    #[arg(long, value_name = "FD")]
    pub status_fd: Option<RawFd>,
}

impl StepSpec {
    pub fn is_dry_run(&self) -> bool {
        self.step.dry_run || self.inputs.topology.is_some()
    }

    /// As under torchrun, a failure ends the step: the others would wait in a collective.
    pub fn ending(&self) -> EndingFlags {
        let implied = (self.parallel.mpi == Mpi::Torch).then_some(1);
        EndingFlags {
            kill_on_bad_exit: self.ending.kill_on_bad_exit.or(implied),
            ..self.ending.clone()
        }
    }

    pub fn logger(&self) -> Logger {
        let level = match &self.step {
            step if step.quiet => Level::Warning,
            step if step.verbose > 0 || self.is_dry_run() => Level::Detail,
            _ => Level::Note,
        };
        Logger { program: "steprun", level }
    }

    /// Makes these the options of one item of their sweep.
    pub fn take_item(&mut self, mut item: Item) {
        let mut files = self.item_files(item.text.clone());
        // Each job of an array runs the same items, whose file names may not tell the jobs apart.
        let is_in_job_array = variable("SLURM_ARRAY_TASK_ID").is_some();
        files.keeps_earlier_output = item.attempt > 1 || self.sweep.resume || is_in_job_array;
        files.slurm_step = item.slurm_step.clone();
        let placeholder = &files.placeholder;
        let paths =
            self.command.first().into_iter().chain(&self.task.output).chain(&self.task.error);
        item.has_own_paths =
            files.has_own_directory || paths.into_iter().any(|path| placeholder.is_in(path));
        item.is_named = self.step.job_name.is_some();
        self.step.job_name = Some(match &self.step.job_name {
            Some(name) => placeholder.fill(name, &item.text).to_string_lossy().into_owned(),
            None => self.step_name(),
        });
        for word in &mut self.command {
            *word = placeholder.fill(&word, &item.text);
        }
        if let Some(directory) = &mut self.task.chdir {
            *directory = placeholder.fill(&directory, &item.text).into();
        }
        self.task.item = Some(files);
        self.item = Some(item);
    }

    /// How the item with this text names its files. These must still be the whole sweep's options.
    pub fn item_files(&self, text: OsString) -> ItemFiles {
        let placeholder = self.sweep.placeholder();
        ItemFiles {
            has_own_name: self.step.job_name.as_ref().is_some_and(|it| placeholder.is_in(it)),
            has_own_directory: self.task.chdir.as_ref().is_some_and(|it| placeholder.is_in(it)),
            keeps_earlier_output: false,
            slurm_step: None,
            placeholder,
            text,
        }
    }

    /// For `%x`.
    pub fn job_name(&self) -> String {
        let of_job = variable("SLURM_JOB_ID").and(variable("SLURM_JOB_NAME"));
        let is_typed =
            self.step.job_name.is_some() && self.item.as_ref().is_none_or(|it| it.is_named);
        of_job.filter(|_| !is_typed).unwrap_or_else(|| self.step_name())
    }

    pub fn step_name(&self) -> String {
        let of_command =
            || Some(Path::new(self.command.first()?).file_name()?.to_string_lossy().into_owned());
        self.step.job_name.clone().or_else(of_command).unwrap_or_default()
    }
}

#[derive(Debug, Default, clap::Args)]
#[command(next_help_heading = "Parallel programs")]
pub struct ParallelFlags {
    /// What the tasks find each other by: pmi2, pmix, torch or none [default: what their MPI speaks]
    #[arg(long, value_name = "TYPE", default_value = "auto", hide_default_value = true)]
    #[arg(value_parser = Mpi::parse)]
    pub mpi: Mpi,
    /// Run on these of the job's nodes
    #[arg(short = 'w', long, value_name = "NODES")]
    pub nodelist: Option<String>,
    /// Run on none of these nodes
    #[arg(short = 'x', long, value_name = "NODES")]
    pub exclude: Option<String>,
    /// Refuse to run unless this is the job that steprun is in
    #[arg(long, value_name = "ID")]
    pub jobid: Option<String>,
    /// Under mpirun or srun: bind the one rank that this wraps, and become its program
    #[arg(long)]
    pub per_rank: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum Mpi {
    #[default]
    Auto,
    None,
    Pmi2,
    #[value(aliases = ["pmix_v2", "pmix_v3", "pmix_v4", "pmix_v5", "pmix_v6"])]
    Pmix,
    Torch,
}

impl Mpi {
    fn parse(text: &str) -> Result<Self, &'static str> {
        Self::from_str(text, true).map_err(|_| match text {
            "cray_shasta" => {
                "steprun does not serve that\nlet srun do it: `srun --mpi=cray_shasta steprun --per-rank ...`"
            }
            _ => "the types are pmi2, pmix, torch and none",
        })
    }

    pub fn or(self, default: DefaultMpi) -> Self {
        match (self, default) {
            (Self::Auto, DefaultMpi::None) => Self::None,
            (Self::Auto, DefaultMpi::Pmi2) => Self::Pmi2,
            (Self::Auto, DefaultMpi::Pmix) => Self::Pmix,
            _ => self,
        }
    }
}
