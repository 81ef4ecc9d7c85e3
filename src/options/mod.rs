//! The command line of `steprun`. Each stage declares its own flags; this gathers them.

mod placement;
mod sweep;

use std::ffi::OsString;
use std::os::fd::RawFd;
use std::path::{Path, PathBuf};

use clap::ValueEnum;
use steprun_discover::job::ImpliedFlag;
use steprun_plan::message::Level;

pub use self::placement::PlacementFlags;
pub use self::sweep::{Item, Listener, News, Start, SweepFlags};
use crate::config::PolicyFlags;
use crate::launch::TaskFlags;
use crate::launch::files::OpenMode;
use crate::logger::Logger;
use crate::supervise::EndingFlags;

/// Run one step of a job: each task pinned, confined and on the GPU it named, or none at all
#[derive(Debug, Default, clap::Parser)]
#[command(name = "steprun", version, args_override_self = true, infer_long_args = true)]
pub struct Options {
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

impl Options {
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
    pub fn take_item(&mut self, item: Item) {
        self.step.job_name = Some(self.step_name());
        self.command = self.command.iter().map(|word| item.fill(word)).collect();
        self.task.open_mode = self.task.open_mode.or(item.is_repeat.then_some(OpenMode::Append));
        self.task.is_item = true;
        self.item = Some(item);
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
    /// Let the tasks find each other: pmi2 for MPICH and its kin, torch as torchrun does, or none
    #[arg(long, value_name = "TYPE", default_value = "none", hide_default_value = true)]
    #[arg(value_parser = Mpi::parse)]
    pub mpi: Mpi,
    /// Under mpirun or srun: bind the one rank that this wraps, and become its program
    #[arg(long)]
    pub per_rank: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum Mpi {
    #[default]
    None,
    Pmi2,
    Torch,
}

impl Mpi {
    fn parse(text: &str) -> Result<Self, &'static str> {
        Self::from_str(text, true).map_err(|_| {
            if text.starts_with("pmix") || text == "cray_shasta" {
                "steprun does not serve that\nlet the MPI's own launcher do it: \
                 `mpirun steprun --per-rank ...` or `srun --mpi=TYPE steprun --per-rank ...`"
            } else {
                "the types are none, pmi2 and torch"
            }
        })
    }
}
