//! The flags that choose a step's nodes, and say how its tasks find each other.

use clap::ValueEnum;

use crate::config::DefaultMpi;

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Parallel programs")]
pub struct ParallelFlags {
    /// Choose the protocol by which the tasks of a parallel program find each other: pmi2, pmix,
    /// torch (the variables of torchrun) or none [default: whichever the program's MPI library
    /// uses]
    #[arg(long, value_name = "TYPE", default_value = "auto", hide_default_value = true)]
    #[arg(value_parser = Mpi::parse)]
    pub mpi: Mpi,
    /// Run on these nodes of the job, given as a list such as gpu[1-4]
    #[arg(short = 'w', long, value_name = "NODES")]
    pub nodelist: Option<String>,
    /// Keep the step off these nodes of the job, given as a list such as gpu[1-4]
    #[arg(short = 'x', long, value_name = "NODES")]
    pub exclude: Option<String>,
    /// Refuse to run unless steprun is inside the job with this id
    #[arg(long, value_name = "ID")]
    pub jobid: Option<String>,
    /// Wrap one rank that mpirun or srun has started: bind the rank to its CPUs and GPUs, and then
    /// become the rank's program
    #[arg(long)]
    pub per_rank: bool,
}

/// The value of `--mpi`: the protocol by which the tasks of a parallel program find each other.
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

    /// Returns the type that `--mpi` names or, if it names none, the site's default.
    pub fn or(self, default: DefaultMpi) -> Self {
        match (self, default) {
            (Self::Auto, DefaultMpi::None) => Self::None,
            (Self::Auto, DefaultMpi::Pmi2) => Self::Pmi2,
            (Self::Auto, DefaultMpi::Pmix) => Self::Pmix,
            _ => self,
        }
    }
}
