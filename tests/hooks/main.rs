//! steprun under every job of a manager: `steprun-starter`, the PBS hook, and what `stepctl check`
//! says of them. The tests of Slurm's plugin are in `tests/slurm`.

mod check;
mod pbs_hook;
mod starter;
mod starter_gridengine;
mod starter_htcondor;
